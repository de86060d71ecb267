"""Reading raw tables from a path, a glob, a data frame or a dict."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from bndsl.core.files import matching_paths, require_regular_file
from bndsl.data.tables.cells import Column, library
from bndsl.data.tables.levels import arrow_enums, parquet_enums
from bndsl.data.tables.raw_table import MemoryBudget, RawTable, polars_columns, raw_file_block
from bndsl.data.tables.schema import TableSchema
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network
from bndsl_grammar.diagnostics import error, listing

BATCH_CELLS = 2**21
_BATCH_ROWS = 2**17
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_raw_blocks(source: object, schema: TableSchema, *, whole: bool) -> Iterator[RawTable]:
    """Yield at least one block. With `whole`, the caller keeps all blocks, so together they must fit in memory."""
    if not isinstance(source, str | os.PathLike):
        yield raw_frame(components_in_order(source, schema.network))
        return
    budget = MemoryBudget(whole)
    for path in matching_paths(source):
        with _reporting_read_errors(path), require_regular_file(path).open("rb") as file:
            yield from _read_file(file, path, schema, budget)


@contextmanager
def _reporting_read_errors(path: str) -> Iterator[None]:
    from zipfile import BadZipFile

    from polars.exceptions import PanicException, PolarsError

    damage = (OSError, EOFError, zlib.error, BadZipFile, PolarsError, PanicException, RuntimeError, ValueError)
    try:
        yield
    except damage as cause:
        reason = str(cause).partition("\n")[0]
        raise error(f"cannot read the file: {reason}", hint="Is it damaged, or cut short?", place=path) from None


def _read_file(file: IO[bytes], path: str, schema: TableSchema, budget: MemoryBudget) -> Iterator[RawTable]:
    """Detect the format from the first bytes, since extensions are often wrong, and yield the file's blocks."""
    size = max(os.fstat(file.fileno()).st_size, 1)
    stream: Any = gzip.GzipFile(fileobj=file) if _start(file).startswith(b"\x1f\x8b") else file
    start = _start(stream)
    if start in _WORKBOOK_STARTS:
        from bndsl.data.tables.workbook import read_workbook

        yield from read_workbook(_decompress(stream, file, size, path), path, schema, budget)
    elif schema.options.sheet is not None and "sheet" not in schema.inherited:
        raise error("`sheet` is for an Excel workbook, and this file is not one", place=path)
    elif start == b"PAR1" and not path.lower().endswith((".csv", ".tsv", ".txt")):
        yield from _read_parquet(None if stream is file else _decompress(stream, file, size, path), path, budget)
    else:
        from bndsl.data.tables.delimited import read_delimited

        yield from read_delimited(stream, path, schema, budget, lambda: file.tell() / size)


def _start(stream: IO[bytes]) -> bytes:
    start = stream.read(4)
    stream.seek(0)
    return start


def _decompress(stream: IO[bytes], file: IO[bytes], size: int, path: str) -> bytes:
    budget, data = MemoryBudget(whole=True), io.BytesIO()
    while chunk := stream.read(2**24):
        data.write(chunk)
        budget.spend(len(chunk), path, data.tell() * (size / file.tell() - 1))
    return data.getvalue()


def _read_parquet(decompressed: bytes | None, path: str, budget: MemoryBudget) -> Iterator[RawTable]:
    import polars as pl

    source = decompressed or os.path.realpath(path)
    scan = pl.scan_parquet(source, glob=False, hive_partitioning=False)
    schema, count = scan.collect_schema(), scan.select(pl.len()).collect().item()
    pandas = json.loads(pl.read_parquet_metadata(source).get("pandas", "{}"))
    enums, notes = {}, list[str]()
    if coded := [name for name, kind in schema.items() if kind == pl.Categorical]:
        try:
            enums = parquet_enums(source, coded)
        except ImportError:
            if pandas:
                notes.append(f"The levels of {listing(coded)} in {path} were not read, since pyarrow is not installed.")
    if budget.whole or not count:
        budget.spend(count * sum(16 if kind.is_numeric() else 24 for kind in schema.values()), path)
        frames: Any = [scan.collect()]
    else:
        frames = _batches(scan, count, min(BATCH_CELLS, memory_limit() // 64) // len(schema))
    start = 1
    for frame in frames:
        lines = start + np.arange(frame.height)
        frame = _with_range_index(_with_types(frame, enums), pandas, lines - 1, count)
        yield raw_file_block(frame, frame.columns, path, lines, None, tuple(notes))
        start += frame.height


def _with_types(frame: Any, types: Mapping[str, Any]) -> Any:
    return frame.with_columns([frame.get_column(name).cast(str).cast(kind) for name, kind in types.items()])


def _with_range_index(frame: Any, pandas: Mapping[str, Any], rows: Any, count: int) -> Any:
    """Restore a named pandas `RangeIndex` as a column, since Parquet holds it only in the metadata."""
    import polars as pl

    match pandas.get("index_columns"):
        case [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]:
            if name not in frame.columns and len(range(start, stop, step)) == count:
                return frame.insert_column(0, pl.Series(name, start + step * rows))
    return frame


def _batches(scan: Any, count: int, most: int) -> Iterator[Any]:
    """Yield slices of a scan. polars' own batches would read ahead by one row group for each core."""
    rows = min(max(most, 1), _BATCH_ROWS)
    for start in range(0, count, 4 * rows):
        yield from scan.slice(start, 4 * rows).collect().iter_slices(rows)


def raw_frame(source: Any) -> RawTable:
    if library(source) == "dask" and hasattr(source, "compute"):
        source = source.compute()
    if isinstance(source, Mapping):
        return _raw_dict(source)
    if library(source) == "pandas" and source.ndim == 2:
        source = source.copy(deep=False)  # while this is kept, pandas copies an array before the user can change it
        names, columns = source.columns.tolist(), _pandas_columns(source)
        # A named index is a column that `set_index` moved.
        levels = [name for name in source.index.names if name is not None and name not in names]
        columns += [source.index.get_level_values(name).to_series() for name in levels]
        return RawTable(tuple(map(str, names + levels)), columns.__getitem__, len(source), source)
    frame = source if library(source) == "polars" and hasattr(source, "to_series") else as_polars(source)
    return RawTable(tuple(frame.columns), polars_columns(frame), frame.height, source)


def _pandas_columns(frame: Any) -> list[Column]:
    """Return the bare arrays of a frame of numbers, since making a series takes longer than reading a small column.

    pandas has no public way to them: even `dtypes` makes a series. A version without this method gets the series.
    """
    arrays = list(frame._iter_column_arrays()) if hasattr(frame, "_iter_column_arrays") else []
    if arrays and all(isinstance(array, np.ndarray) and array.dtype.kind in "iuf" for array in arrays):
        return arrays
    return [column for _, column in frame.items()]


def as_polars(source: Any) -> Any:
    import narwhals

    source = _with_known_zones(source) if library(source) == "pyarrow" and hasattr(source, "schema") else source
    frame = narwhals.from_native(source, pass_through=True)
    if not isinstance(frame, narwhals.DataFrame | narwhals.LazyFrame):
        hint = "Give a path, a pandas or polars frame, or a dict of columns."
        raise error(f"a `{type(source).__name__}` is not a table", hint=hint)
    frame = (frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame).to_polars()
    return _with_types(frame, arrow_enums([source])) if library(source) == "pyarrow" else frame


def _with_known_zones(table: Any) -> Any:
    """Convert Arrow columns with an offset such as +05:30 to UTC, since polars has no such zone."""
    import pyarrow

    for position, field in enumerate(table.schema):
        if re.fullmatch(r"[+-]\d\d:(?!00)\d\d", getattr(field.type, "tz", None) or ""):
            instants = table[position].cast(pyarrow.timestamp(field.type.unit, "UTC"))
            table = table.set_column(position, field.name, instants)
    return table


def components_in_order(source: Any, network: Network) -> Any:
    """Order a frame's columns by the components' names, where a dict holds a vector as a frame."""
    if not isinstance(source, Mapping):
        return source
    ordered = dict(source)
    for name, values in source.items():
        if name in network.variables and hasattr(values, "columns"):
            components = network.variables[name].components or ()
            named = {c.removeprefix(f"{name}."): c for c in values.columns if isinstance(c, str)}
            if components and named.keys() == set(components):
                ordered[name] = values[[named[component] for component in components]]
            elif named.keys() & set(components):
                raise error(f"`{name}` has the components {listing(components)}, but its frame has {listing(named)}")
    return ordered


def _raw_dict(source: Mapping[Any, Any]) -> RawTable:
    names = tuple(map(str, source))
    columns = [_dict_column(name, values) for name, values in zip(names, source.values(), strict=True)]
    by_length = {len(column): name for name, column in zip(names, columns, strict=True)}
    if len(by_length) > 1:
        lengths = ", ".join(f"`{name}` has {length:,}" for length, name in by_length.items())
        raise error(f"the columns differ in their number of rows: {lengths}")
    return RawTable(names, columns.__getitem__, next(iter(by_length), 0), source)


def _dict_column(name: str, values: Any) -> Column:
    """Copy what the caller could change in place, since a result may read its rows again later."""
    if library(values) == "polars" and hasattr(values, "to_frame"):
        return values
    if library(values) == "pandas" and hasattr(values, "to_frame"):
        return values.to_series() if hasattr(values, "to_series") else values.copy()  # an index, or a series
    if library(values) == "pandas" and getattr(values, "ndim", 0) == 1:  # such as a `Categorical`
        from pandas import Series

        return Series(values, copy=True)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan) if values.dtype.kind in "iuf" else values.tolist()
    if hasattr(values, "__array__") and (array := np.asarray(values)).ndim in (1, 2):
        return np.copy(array[:, 0] if array.shape[1:] == (1,) else array)
    if not isinstance(values, list | tuple | range):
        raise error(f"column {listing([name])} must be a list or an array, with one item for each row")
    # NumPy would make text of a list that mixes text and numbers.
    if values and all(isinstance(value, float) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))
