"""Tables going out: a table with new columns, simulated rows, and files."""

from __future__ import annotations

import gzip
import io
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from bndsl.files import PathLike, write_whole
from bndsl.names import unused
from bndsl.tables.cells import library
from bndsl.tables.header import loose
from bndsl.tables.reading import Table
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_grammar.diagnostics import error

if TYPE_CHECKING:
    import polars as pl

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}


def with_columns(table: Table, added: Mapping[str, Any]) -> Any:
    """The table as it came, with new columns whose values are in the order of `table.rows`.

    A new column whose name is taken gets a number: `loglik_2`. Rows that were skipped get empty cells.
    """
    grid, count = table.grids[0], sum(grid.count for grid in table.grids)
    source: Any = _joined_files(table) if grid.origin else grid.frame
    names = _free_names(added, source.columns if grid.origin else grid.names)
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


def _free_names(wanted: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    used = set(taken)
    return [unused(name, used) for name in wanted]


def _in_source_order(values: Any, table: Table, count: int) -> Any:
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


def _joined_files(table: Table) -> pl.DataFrame:
    import polars as pl

    frames, spellings = [], dict[str, str]()
    for grid in table.grids:
        # The files of a glob may spell a name differently; two columns of one file stay two.
        names, keys = _free_names(grid.names), _free_names(map(loose, grid.names))
        names = _free_names(spellings.setdefault(key, name) for key, name in zip(keys, names, strict=True))
        frames.append(grid.frame.rename(dict(zip(grid.frame.columns, names, strict=True))))
    # Beside another file's floats, a long integer such as an identifier would be rounded.
    floats = {column.name for frame in frames for column in frame if column.dtype.is_float()}
    integers = (column for frame in frames for column in frame if column.name in floats and column.dtype.is_integer())
    as_text = {column.name for column in integers if (column.cast(pl.Float64).abs() >= 2**53).any()}
    frames = [frame.cast(dict.fromkeys(as_text.intersection(frame.columns), pl.String)) for frame in frames]
    frame = pl.concat(frames, how="diagonal_relaxed")
    # Every batch must have the same types, whatever its cells.
    return pl.DataFrame(map(_typed, frame)) if table.whole and table.grids[0].header_line else frame


def _typed(column: pl.Series) -> pl.Series:
    """Text as numbers, where writing them gives the same text again."""
    import polars as pl

    for kind in (pl.Int64, pl.Float64) if column.dtype == pl.String and column.count() else ():
        if all(part.cast(kind, strict=False).cast(pl.String).equals(part) for part in (column[:100], column)):
            return column.cast(kind)
    return column


def rows_to_frame(rows: Rows, network: Network) -> pl.DataFrame:
    """Rows as a table that reads back. Several sequences are numbered from 1 in a column `sequence`."""
    import polars as pl

    columns = []
    for name, variable in network.variables.items():
        if variable.auxiliary or name not in rows.columns:
            continue
        values = rows.columns[name]
        if variable.states is None:
            columns += [_series(label, part) for label, part in zip(variable.labels, values, strict=True)]
        else:
            numbers = np.where(values == MISSING_STATE, variable.size, values.astype(np.intp))
            columns.append(pl.Series(name, [*variable.states, None], pl.String).gather(numbers))
    if len(lengths := np.diff(rows.sequence_bounds)) > 1:
        [name] = _free_names(["sequence"], [column.name for column in columns])
        columns.insert(0, pl.Series(name, np.repeat(np.arange(1, len(lengths) + 1), lengths)))
    return pl.DataFrame(columns)


def write_table(frame: pl.DataFrame, path: PathLike | None) -> None:
    """In the format that the extension names. With no path, as CSV on standard output."""
    write_batches([frame], path)


def write_batches(frames: Iterable[pl.DataFrame], path: PathLike | None) -> None:
    """One or more frames as one table, holding one at a time (a workbook aside)."""
    if path is None:
        sys.stdout.flush()
        for data in _delimited(frames, ","):
            sys.stdout.buffer.write(data) if hasattr(sys.stdout, "buffer") else sys.stdout.write(data.decode())
        sys.stdout.flush()
        return
    extension, packed = table_format(path)
    with write_whole(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if packed:  # with no name or time inside, the same table gives the same bytes
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        if extension == ".parquet":
            _write_parquet(_alike(frames), file, temporary.parent)
        elif extension == ".xlsx":
            _write_workbook(_alike(frames), file)
        else:
            file.writelines(_delimited(frames, _SEPARATORS[extension]))


def table_format(path: PathLike) -> tuple[str, bool]:
    """The extension that names the format, and whether gzip packs it. Refuses one that cannot be written."""
    name = Path(path).name.lower()
    extension, packed = Path(name.removesuffix(".gz")).suffix, name.endswith(".gz")
    if extension not in _SEPARATORS and (packed or extension not in (".parquet", ".xlsx")):
        hint = "End its name with `.csv`, `.tsv`, `.csv.gz`, `.tsv.gz`, `.parquet` or `.xlsx`."
        raise error(f"cannot tell in which format to write `{path}`", hint=hint)
    return extension, packed


def _alike(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Each with the columns of the first, in its order."""
    names: Sequence[str] = ()
    for frame in frames:
        names = names or frame.columns
        if odd := set(names) ^ set(frame.columns):
            raise error(f"only some of the files have a column `{min(odd)}`, so they do not make one table")
        yield frame[list(names)]


def _flat(frame: pl.DataFrame) -> pl.DataFrame:
    """With lists and the like, which only Parquet can hold, as text."""
    import polars as pl

    return frame.with_columns(
        pl.Series(column.name, [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
        for column in frame
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration, pl.Object)
    )


def _delimited(frames: Iterable[pl.DataFrame], separator: str) -> Iterator[bytes]:
    import polars as pl

    from bndsl.tables.formulas import escape_cells, escape_text

    for number, frame in enumerate(_alike(frames)):
        header = [pl.DataFrame([list(map(escape_text, frame.columns))], orient="row")] if number == 0 else []
        # In a file of one column, a bare empty cell would look like a blank line.
        empty = '""' if frame.width == 1 else ""
        for part in chain(header, map(escape_cells, _flat(frame).iter_slices(2**16))):
            buffer = io.BytesIO()
            part.write_csv(buffer, include_header=False, separator=separator, null_value=empty)
            yield buffer.getvalue()


def _write_parquet(frames: Iterator[pl.DataFrame], file: IO[bytes], folder: Path) -> None:
    """polars cannot append to a Parquet file, so several frames wait on disk and are then streamed into it."""
    import polars as pl

    first, second = next(frames), next(frames, None)
    if second is None:
        first.write_parquet(file)
        return
    with TemporaryDirectory(dir=folder, prefix=".") as parts:
        scans = []
        for number, frame in enumerate(chain([first, second], frames)):
            frame.write_parquet(part := Path(parts, f"{number}.parquet"), compression="lz4")
            scans.append(pl.scan_parquet(part, glob=False))
        pl.concat(scans, how="vertical_relaxed", parallel=False).sink_parquet(file)


def _write_workbook(frames: Iterator[pl.DataFrame], file: IO[bytes]) -> None:
    from bndsl.tables.workbook import write_workbook

    write_workbook(map(_flat, frames), file)
