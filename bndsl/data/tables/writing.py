"""Writing tables: adding result columns to a table, converting sampled rows, and saving files."""

from __future__ import annotations

import gzip
import io
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from bndsl.core.files import PathLike, write_whole
from bndsl.core.names import unused
from bndsl.data.tables.cells import iso_text, library, without_extension
from bndsl.data.tables.reading import ParsedTable
from bndsl.data.tables.round_trip import clause_columns, column_names
from bndsl.data.tables.schema import TableSchema, normalise
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.steps import TableOptions
from bndsl_grammar.diagnostics import error

if TYPE_CHECKING:
    import polars as pl

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_NO_OPTIONS = TableOptions()


def with_columns(table: ParsedTable, added: Mapping[str, Any]) -> Any:
    """Return the source table with new columns, whose values are in the order of `table.rows`.

    A new column whose name is taken gets a number, as in `loglik_2`. Rows that were skipped get missing cells.
    """
    raw, count = table.raw_blocks[0], sum(raw.count for raw in table.raw_blocks)
    source: Any = _joined_files(table) if raw.origin else raw.frame
    names = _unique_names(added, source.columns if raw.origin else raw.names)
    columns = {name: _in_source_order(values, table, count) for name, values in zip(names, added.values(), strict=True)}
    if isinstance(source, Mapping):
        return {**source, **columns}
    if library(source) == "pandas":
        import pandas as pd

        return pd.concat([source, pd.DataFrame(columns, index=source.index)], axis=1)
    if library(source) == "polars":
        return source.lazy().collect().hstack([_series(name, values) for name, values in columns.items()])
    import narwhals

    frame = narwhals.from_native(source).lazy().collect()
    series = [narwhals.new_series(name, list(values), backend=frame.implementation) for name, values in columns.items()]
    return frame.with_columns(series).to_native()


def _unique_names(names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    used = set(taken)
    return [unused(name, used) for name in names]


def _in_source_order(values: Any, table: ParsedTable, count: int) -> Any:
    values = np.asarray(values, object) if isinstance(values, list) and not _are_numbers(values) else np.asarray(values)
    if table.source_rows is None:
        return values
    real = table.source_rows >= 0
    result = np.empty(count, values.dtype)
    if np.count_nonzero(real) < count:
        result = np.full(count, np.nan) if values.dtype.kind in "iuf" else np.full(count, None)
    result[table.source_rows[real]] = values[real]
    return result


def _are_numbers(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, int | float) for value in values)


def _series(name: str, values: Any) -> pl.Series:
    import polars as pl

    if values.dtype != object:
        return pl.Series(name, values, nan_to_null=True)
    series = pl.Series(name, values.tolist(), strict=False)
    return series.cast(pl.String) if series.dtype == pl.Null else series


def _joined_files(table: ParsedTable) -> pl.DataFrame:
    import polars as pl

    from bndsl.data.tables.notation import number_type

    frames, spellings = [], dict[str, str]()
    for raw in table.raw_blocks:
        # The files of a glob may spell a name differently; two columns of one file stay two.
        names, keys = _unique_names(raw.names), _unique_names(map(normalise, raw.names))
        names = _unique_names(spellings.setdefault(key, name) for key, name in zip(keys, names, strict=True))
        frames.append(raw.frame.rename(dict(zip(raw.frame.columns, names, strict=True))))
    as_text = _conflicting_columns([frame.schema for frame in frames])
    # Beside another file's floats, a long integer such as an identifier would be rounded.
    floats = {column.name for frame in frames for column in frame if column.dtype.is_float()}
    integers = (column for frame in frames for column in frame if column.name in floats and column.dtype.is_integer())
    as_text |= {column.name for column in integers if (column.cast(pl.Float64).abs() >= 2**53).any()}
    frame = pl.concat([_with_text(frame, as_text) for frame in frames], how="diagonal_relaxed")
    if not table.whole:  # every batch must have the same types, whatever its cells
        return frame
    untyped = table.text_columns.untyped
    return frame.with_columns(c.cast(number_type(c, False)) for c in frame if normalise(c.name) in untyped)


def number_types(frame: Any, table: ParsedTable) -> dict[str, Any]:
    """Return the types of the columns from `with_columns` that are numbers, but which CSV keeps as typed."""
    if not (names := table.text_columns.numbers):
        return {}
    from bndsl.data.tables.notation import number_type

    return {column.name: number_type(column, True) for column in frame if normalise(column.name) in names}


def with_numbers(frame: Any, types: Mapping[str, Any]) -> Any:
    """Cast columns to `types`. Cells such as `NA` become missing."""
    if not types:
        return frame
    return frame.with_columns(frame.get_column(name).cast(kind, strict=False) for name, kind in types.items())


def _conflicting_columns(schemas: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the columns whose types differ between a table's pieces, so that only text holds all their values."""
    import polars as pl

    kinds: dict[str, set[Any]] = {}
    for schema in schemas:
        for name, kind in schema.items():
            if kind != pl.Null:
                family = kind.is_numeric() or (kind.time_zone if kind == pl.Datetime else kind)
                kinds.setdefault(name, set()).add(kind.base_type() if kind.is_nested() else family)
    return {name for name, found in kinds.items() if len(found) > 1}


def _with_text(frame: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
    return frame.with_columns(_as_text(column).alias(column.name) for column in frame if column.name in names)


def _as_text(column: pl.Series) -> pl.Series:
    """Convert a column to unnamed text, since polars takes a name such as `^a$` for a pattern."""
    import polars as pl

    column = without_extension(column.alias(""))
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        return pl.Series("", [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
    return iso_text(column) if column.dtype.is_temporal() else column.cast(pl.String)


def rows_to_frame(rows: Rows, network: Network, options: TableOptions = _NO_OPTIONS) -> pl.DataFrame:
    """Decode rows into a frame that reads back under these options."""
    import polars as pl

    schema, columns = TableSchema(network, options), dict[str, Any]()
    for variable in (variable for variable in schema.variables if variable.name in rows.columns):
        values = rows.columns[variable.name]
        if variable.is_count and not (values >= 2.0**63).any():
            columns[variable.name] = _series(variable.name, values[0]).cast(pl.Int64)
        elif variable.states is None:
            columns |= {label: _series(label, part) for label, part in zip(variable.labels, values, strict=True)}
        else:
            numbers = np.where(is_missing(values), variable.size, values.astype(np.intp))
            columns[variable.name] = pl.Series([*variable.states, None], dtype=pl.String).gather(numbers)
    names = column_names(list(columns), schema)
    levels = {
        options.columns.get(group, group): pl.Series([name or None for name in known], dtype=pl.String).gather(codes)
        for group, (codes, known) in rows.levels.items()
        if group in network.plain_groups
    }
    return pl.DataFrame(
        clause_columns(rows, schema) | levels | {names[label]: column for label, column in columns.items()}
    )


def write_table(frame: pl.DataFrame, path: PathLike | None, options: TableOptions = _NO_OPTIONS) -> None:
    """Write a frame in the format that the extension names or, with no path, as CSV on standard output.

    The file follows the `decimal` and `sheet` of the options that it will be read with.
    """
    write_batches([frame], path, options)


def write_batches(
    frames: Iterable[pl.DataFrame],
    path: PathLike | None,
    options: TableOptions = _NO_OPTIONS,
    untyped: Collection[str] | None = None,
    numbers: Mapping[str, Any] | None = None,
) -> None:
    """Write one or more frames as one table. Except for a workbook, only one frame is held at a time.

    In a workbook, text that spells a number becomes a number in the `untyped` columns, by default all. `numbers` gives
    the types that columns take in a format that has types.
    """
    if path is None:
        sys.stdout.flush()
        for data in _delimited(frames, ",", options):
            sys.stdout.buffer.write(data) if hasattr(sys.stdout, "buffer") else sys.stdout.write(data.decode())
        sys.stdout.flush()
        return
    extension, compressed = table_format(path)
    if extension not in _SEPARATORS:
        frames = (with_numbers(frame, numbers or {}) for frame in frames)
    with write_whole(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if compressed:  # with no name or time inside, the same table gives the same bytes
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        if extension == ".parquet":
            _write_parquet(_with_same_columns(frames), file, temporary.parent)
        elif extension == ".xlsx":
            from bndsl.data.tables.workbook_writing import write_workbook

            write_workbook(map(_without_nested, _with_same_columns(frames)), file, options.sheet, untyped)
        else:
            file.writelines(_delimited(frames, _SEPARATORS[extension], options))


def table_format(path: PathLike) -> tuple[str, bool]:
    """Return the extension that names the format, and whether to compress. Refuse an unknown format."""
    name = Path(path).name.lower()
    extension, compressed = Path(name.removesuffix(".gz")).suffix, name.endswith(".gz")
    if extension not in _SEPARATORS and (compressed or extension not in (".parquet", ".xlsx")):
        hint = "End its name with `.csv`, `.tsv`, `.csv.gz`, `.tsv.gz`, `.parquet` or `.xlsx`."
        raise error(f"cannot tell in which format to write `{path}`", hint=hint)
    return extension, compressed


def _with_same_columns(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield each frame with the columns of the first, in the same order."""
    names: Sequence[str] = ()
    for frame in frames:
        names = names or frame.columns
        if odd := set(names) ^ set(frame.columns):
            raise error(f"only some of the files have a column `{min(odd)}`, so they do not make one table")
        yield frame[list(names)]


def _without_nested(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert lists and other values that only Parquet can hold to text."""
    import polars as pl

    odd = (c for c in frame if c.dtype.is_nested() or c.dtype.is_extension() or c.dtype in (pl.Binary, pl.Object))
    return _with_text(frame, [column.name for column in odd])


def _delimited(frames: Iterable[pl.DataFrame], separator: str, options: TableOptions) -> Iterator[bytes]:
    import polars as pl

    from bndsl.data.tables.formula_escaping import escape_cells, escape_text

    commas = options.decimal == ","
    separator = ";" if commas and separator == "," else separator
    for number, frame in enumerate(_with_same_columns(frames)):
        header = [pl.DataFrame([list(map(escape_text, frame.columns))], orient="row")] if number == 0 else []
        # In a file of one column, a bare empty cell would look like a blank line.
        empty = '""' if frame.width == 1 else ""
        for part in chain(header, map(escape_cells, _without_nested(frame).iter_slices(2**16))):
            buffer = io.BytesIO()
            timed = [c.name for c in part if c.dtype == pl.Duration or getattr(c.dtype, "time_zone", None)]
            part = _with_text(part, timed)
            part.write_csv(buffer, include_header=False, separator=separator, null_value=empty, decimal_comma=commas)
            yield buffer.getvalue()


def _write_parquet(frames: Iterator[pl.DataFrame], file: IO[bytes], folder: Path) -> None:
    """Write the frames as one file. polars cannot append, so they are saved separately and then streamed."""
    import polars as pl

    frames = map(_for_parquet, frames)
    first, second = next(frames), next(frames, None)
    if second is None:
        with _as_os_error():
            first.write_parquet(file)
        return
    with TemporaryDirectory(dir=folder, prefix=".") as parts:
        paths, schemas = list[Path](), []
        for number, frame in enumerate(chain([first, second], frames)):
            paths.append(Path(parts, f"{number}.parquet"))
            schemas.append(frame.schema)
            with _as_os_error():
                frame.write_parquet(paths[-1], compression="lz4")
        with _as_os_error():
            for path in paths if (conflicting := _conflicting_columns(schemas)) else ():
                _with_text(pl.read_parquet(path.read_bytes()), conflicting).write_parquet(path, compression="lz4")
            scans = [pl.scan_parquet(path, glob=False) for path in paths]
            pl.concat(scans, how="vertical_relaxed", parallel=False).sink_parquet(file)


def _for_parquet(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert Python objects, which Parquet lacks, and 128-bit integers, which other programs cannot read."""
    import polars as pl

    for column in frame:
        if column.dtype in (pl.Object, pl.Int128, pl.UInt128):
            text = _as_text(column)
            fits = column.dtype != pl.Object and (text.str.strip_prefix("-").str.len_bytes() <= 38).all()
            frame = frame.with_columns((text.cast(pl.Decimal(38, 0)) if fits else text).alias(column.name))
    return frame


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise polars' errors, such as a full disk, as the `OSError` that `write_whole` reports."""
    from polars.exceptions import PanicException, PolarsError

    try:
        yield
    except (PolarsError, PanicException) as cause:
        raise OSError(str(cause).partition("\n")[0].rpartition("underlying IO error: ")[2]) from None
