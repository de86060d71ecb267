"""Uniform access to one column from any library, as a numeric array or as integer codes of its distinct values.

A column is a NumPy array, a polars series or a pandas series. No library is imported for another's column.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_grammar.diagnostics import error

Column = Any
Mask = NDArray[np.bool_]

MISSING_MARKERS = ("", "NA", "N/A", "NaN", "null", "?", "#N/A")


class CodedColumn(NamedTuple):
    """A factorised column: cell i holds `values[codes[i]]`. The last value is None, so the code -1 means missing."""

    codes: NDArray[np.integer]
    values: list[Any]

    def present(self) -> list[int]:
        """Return the codes that occur in some cell."""
        occurs = np.zeros(len(self.values), bool)
        occurs[self.codes] = True
        return np.flatnonzero(occurs).tolist()


def library(data: object) -> str:
    """Return the package that defines an object's class, or the pandas or polars class that it extends."""
    kind: type = type(data)
    return _library_of(kind)


@lru_cache(maxsize=64)
def _library_of(kind: type) -> str:
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return next((package for package in packages if package in ("pandas", "polars")), packages[0])


def is_text(column: Column) -> bool:
    """Return whether the column is a polars series of strings, as a file's unparsed columns are."""
    return library(column) == "polars" and str(column.dtype) == "String"


def without_extension(column: Column) -> Column:
    """Convert a polars extension type to plain values. A pandas period becomes text such as `2024Q1`."""
    if not column.dtype.is_extension():
        return column
    stored = column.ext.storage()
    if column.dtype.ext_name() != "pandas.period":
        return stored
    try:
        from pandas import PeriodIndex
    except ImportError:
        raise error("the table has a column of periods, which needs pandas", hint="Install pandas.") from None
    counts, frequency = stored.drop_nulls().unique(), json.loads(column.dtype.ext_metadata())["freq"]
    texts = PeriodIndex.from_ordinals(counts.to_numpy(), freq=frequency).astype(str).tolist()
    return stored.replace_strict(counts, texts, default=None, return_dtype=str).cast(str)


def iso_text(column: Column) -> Column:
    """Format a polars series of dates, times or durations as ISO 8601 text."""
    # Before standard time, a zone's offset had seconds.
    zoned = getattr(column.dtype, "time_zone", None)
    if zoned and (column.dt.base_utc_offset().dt.total_seconds() % 60 != 0).any():
        return column.dt.to_string("%Y-%m-%d %H:%M:%S%.f%::z")
    return column.dt.to_string("iso")


def as_array(column: Column) -> NDArray[Any] | None:
    """Return a column of numbers or times as an array, without a copy where possible. Other columns give None."""
    match "numpy" if isinstance(column, np.ndarray) else library(column):
        case "polars":
            kind = column.dtype
            if kind.is_decimal() or str(kind).endswith("128"):
                return column.cast(float).to_numpy()
            naive = kind.is_temporal() and getattr(kind, "time_zone", None) is None
            array = column.to_numpy() if kind.is_numeric() or naive else None
        case "pandas" if isinstance(column.dtype, np.dtype):
            array = column.to_numpy()
        case "pandas":
            array = column.to_numpy(float, na_value=np.nan) if column.dtype.kind in "iuf" else None
        case _:
            array = column
    return array if array is not None and array.dtype.kind in "biufM" else None


def factorise(column: Column, expected: Sequence[str] = ()) -> CodedColumn:
    """Factorise a column. If it holds only the `expected` texts, the search for distinct values is skipped."""
    with suppress(TypeError):  # cells that cannot be hashed, such as lists
        match library(column):
            case "polars":
                return _code_polars(column, expected)
            case "pandas" if column.dtype == object:
                return _code_objects(column.tolist())
            case "pandas" if isinstance(column.dtype, np.dtype) and (coded := _code_small_integers(column.to_numpy())):
                return coded
            case "pandas":
                array = column.array
                codes, values = (array.codes, array.categories) if column.dtype == "category" else array.factorize()
                return CodedColumn(codes, [*np.asarray(values, object if values.dtype.kind != "f" else None), None])
            case _:
                return _code_array(column, expected)
    return _code_objects(list(map(cell_text, column)))


def _code_polars(column: Column, expected: Sequence[str]) -> CodedColumn:
    import polars as pl

    if column.dtype.is_nested() or column.dtype == pl.Object:
        return _code_objects(column.to_list())
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        array = as_array(column)
        # Integers with nulls come as floats, which hold them only up to 2^53.
        as_floats = column.dtype.is_integer() and column.has_nulls()
        exact = array is not None and not (as_floats and (np.abs(array) >= 2**53).any())
        return _code_array(array, ()) if exact else _code_objects(column.to_list())
    values = list(expected)
    known = column.cast(pl.Enum(values), strict=False) if values and column.dtype != pl.Enum else None
    if known is None or known.null_count() != column.null_count():
        listed = column.dtype == pl.Enum
        known = column if listed else column.cast(pl.Enum(column.unique(maintain_order=True).drop_nulls().cast(str)))
        values = known.dtype.categories.to_list()
    codes = known.to_physical().to_numpy()  # with NaN for a null
    return CodedColumn((np.fmin(codes, len(values)) if known.has_nulls() else codes).astype(np.intp), [*values, None])


def _code_array(array: Any, expected: Sequence[str]) -> CodedColumn:
    if array.dtype.kind in "OT" or array.ndim > 1:
        return _code_objects(array.tolist())
    if array.dtype.kind == "U" and expected:
        known = np.sort(expected)
        codes = np.minimum(np.searchsorted(known, array), len(known) - 1)
        if (known[codes] == array).all():
            return CodedColumn(codes, [*known.tolist(), None])
    if coded := _code_small_integers(array):
        return coded
    values, codes = np.unique(array, return_inverse=True)
    return CodedColumn(codes, [*(values if array.dtype.kind in "fM" else values.tolist()), None])


def _code_small_integers(array: NDArray[Any]) -> CodedColumn | None:
    if array.dtype.kind in "iu" and len(array) and (low := int(array.min())) >= 0 and (high := int(array.max())) < 256:
        return CodedColumn(array.astype(np.intp, copy=False) - low, [*range(low, high + 1), None])
    return None


def _code_objects(cells: list[Any]) -> CodedColumn:
    numbers: dict[Any, int] = defaultdict(count().__next__)
    codes = itemgetter(*cells)(numbers) if len(cells) > 1 else [numbers[cell] for cell in cells]
    array = np.frombuffer(bytes(codes), np.uint8) if len(numbers) <= 256 else np.array(codes)  # bytes are quicker
    return CodedColumn(array.astype(np.intp), [*numbers, None])


def cell_text(value: object) -> str:
    """Return a cell as a CSV file would hold it."""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if value is None or (not isinstance(value, Real) and str(value) in ("<NA>", "NaT", "NaN")):
        return ""
    if isinstance(value, float | np.floating) and np.isnan(value):
        return ""
    return without_point_zero(str(value))


def without_point_zero(text: str) -> str:
    """Turn `1.0` into `1`, since a column of integers becomes floats as soon as one cell is missing."""
    whole = re.fullmatch(r"(-?\d+)(?:\.0+|,00?)", text)
    return whole[1] if whole else text


def take(column: Column, rows: int | slice | NDArray[np.integer]) -> Any:
    """Index a column by position, whatever labels its pandas index has."""
    return column.iloc[rows] if library(column) == "pandas" else column[rows]


def cell_at(column: Column, row: int) -> str:
    return cell_text(take(column, int(row)))


def missing_spellings(markers: Sequence[str]) -> list[str]:
    """Return the standard markers of a missing number and the given ones, in lower case."""
    return [marker.strip().lower() for marker in (*MISSING_MARKERS, *markers)]


def missing_cells(stripped: Column, markers: Sequence[str] = ()) -> Column:
    """Return whether each cell is null or marks a missing number, for a polars series of text with no outer spaces."""
    return stripped.str.to_lowercase().is_in(missing_spellings(markers)).fill_null(True)


def empty_cells(column: Column) -> Mask:
    """Return a mask of the cells that hold nothing, not even a marker such as `NA`."""
    if is_text(column):
        return column.is_null().to_numpy() | (column == "").fill_null(False).to_numpy()
    if (array := as_array(column)) is not None:
        empty = np.isnan(array) if array.dtype.kind in "fM" else np.zeros(array.shape, bool)
        return np.asarray(empty.all(axis=1)) if empty.ndim > 1 else empty
    coded = factorise(column)
    return np.array([not cell_text(value) for value in coded.values])[coded.codes]
