"""Cells as numbers, with decimal commas and thousands marks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl.tables.cells import MISSING_MARKERS, Column, Mask, as_array, as_coded, cell_text, is_text
from bndsl.tables.grid import Grid, Scan, shown
from bndsl.tables.header import Wanted, loose
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import Fault


def _spelling(mark: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    return rf"^[+-]?(?:(?:{grouped})(?:[{mark}]\d*)?|(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][+-]?\d+)?)$"


_OTHER = {".": ",", ",": "."}
_SPELLING = {mark: _spelling(mark, other) for mark, other in _OTHER.items()}
_TWO_READINGS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_WITH_A_SIGN = (
    r"^[-+(]?(?:[A-Z]{0,2}\p{Sc}|[A-Z]{3} ) ?-?[\d.,' ]*\d[^\d]*$|^[-+]?[\d.,' ]*\d ?[%‰°\p{Sc}\p{L}][^\d]*[23]?$"
)
_MARK_NAMES = {".": "points", ",": "commas"}


def _tidy(text: Any) -> Any:
    return text.str.normalize("NFKC").str.strip_chars().str.replace_all("−", "-", literal=True)


def shown_mark(text: Any) -> str | None:
    """The decimal mark of the first cell that is a number with one mark and not with the other."""
    for cell in text[:16].to_list():  # which nearly always settles it
        if cell and len(cell) < 40 and len(marks := [mark for mark in ".," if re.match(_SPELLING[mark], cell)]) == 1:
            return marks[0]
    if (cells := _with_marks(text)).is_empty():
        return None
    point, comma = (cells.str.contains(_SPELLING[mark]).to_numpy() for mark in ".,")
    return None if (point == comma).all() else "." if point[np.argmax(point != comma)] else ","


def _with_marks(text: Any) -> Any:
    return _tidy(text.filter(text.str.contains("[.,．，]")))


@dataclass
class Numbers:
    """Reads one table's numbers. Each column's decimal mark is settled once in each file, for all its blocks."""

    wanted: Wanted
    scan: Scan
    marks: dict[tuple[str, str], str | None] = field(default_factory=dict)
    _matrix: tuple[Any, bool] = (None, False)  # the last one looked at, and whether it is finite

    def read(self, grid: Grid, position: int, faults: list[Fault]) -> tuple[Floats, bool]:
        """The column, with NaN for a missing cell, and whether it is known to have none."""
        column = grid.column(position)
        array = as_array(column)
        if array is not None and array.ndim == 1 and array.dtype.kind != "M":
            values = array.astype(float, copy=False)
        elif is_text(column):
            values = self._parse(column, grid, position, faults)
        else:
            values = self._read_objects(column, grid, position, faults)
        return self._finish(values, grid, position, faults)

    def read_vector(self, grid: Grid, position: int, size: int, faults: list[Fault]) -> tuple[Floats, bool]:
        """A column that holds whole vectors, as (components, rows)."""
        column = grid.column(position)
        array = column if isinstance(column, np.ndarray) else column.to_numpy()
        with suppress(TypeError, ValueError):
            if array.dtype == object:
                array = np.array([np.full(size, np.nan) if _is_empty(cell) else cell for cell in array], float)
            if array.shape == (grid.count, size) and array.dtype.kind in "biuf":
                values, complete = self._finish(array.astype(float, copy=False), grid, position, faults)
                return values.T, complete
        if size == 1 or not grid.count:
            values, complete = self.read(grid, position, faults) if grid.count else (np.empty(0), True)
            return values.reshape(size, grid.count), complete
        name = grid.names[position]
        hint = f"Give an array of shape (rows, {size}), or one column for each component."
        faults.append(Fault(f"column {shown(name)} needs {size} numbers in each row", None, hint, grid.header_place))
        return np.zeros((size, grid.count)), True

    def _finish(self, values: Floats, grid: Grid, position: int, faults: list[Fault]) -> tuple[Floats, bool]:
        for marker in self._missing_numbers:
            if (marked := values == marker).any():
                values = np.where(marked, np.nan, values)
        if self._matrix_is_finite(values, grid) or _is_finite(values):
            return values, True
        infinite: Any = np.isinf(values)
        faults += grid.cell_faults(position, infinite.reshape(grid.count, -1).any(axis=1), "is not a finite number")
        return values, False

    def _matrix_is_finite(self, values: Floats, grid: Grid) -> bool:
        """For a column of a row-major matrix: one pass over that is far quicker than one for each column."""
        matrix = values.base
        if values.flags.forc or not isinstance(matrix, np.ndarray) or matrix.dtype != float or grid.origin:
            return False
        if self._matrix[0] is not matrix:
            self._matrix = matrix, matrix.size <= 2 * grid.count * len(grid.names) and _is_finite(matrix)
        return self._matrix[1]

    @cached_property
    def _missing_numbers(self) -> list[float]:
        numbers = []
        for marker in self.wanted.options.missing:
            with suppress(ValueError):
                numbers.append(float(marker))
        return numbers

    def _read_objects(self, column: Column, grid: Grid, position: int, faults: list[Fault]) -> Floats:
        coded = as_coded(column)
        values, texts = np.full(len(coded.values), np.nan), np.full(len(coded.values), None, object)
        for code, value in enumerate(coded.values):
            if isinstance(value, float | np.floating | np.bool_) or (isinstance(value, int) and abs(value) < 1e308):
                values[code] = value
            else:
                texts[code] = cell_text(value) or None
        if not any(texts):
            return values[coded.codes]
        import polars as pl

        parsed = self._parse(pl.Series(texts[coded.codes].tolist(), dtype=pl.String), grid, position, faults)
        return np.where(np.isnan(parsed), values[coded.codes], parsed)

    def _parse(self, text: Any, grid: Grid, position: int, faults: list[Fault]) -> Floats:
        mark = self._mark(text, _file_of(grid), loose(grid.names[position]))
        values: NDArray[Any] = np.full(len(text), np.nan)
        left = text.is_not_null().to_numpy()
        if mark == ".":
            plain = text.cast(float, strict=False)
            if plain.null_count() == text.null_count():
                return plain.to_numpy()
            values, left = plain.to_numpy(writable=True), left & plain.is_null().to_numpy()
        cells = _tidy(text.filter(left))
        markers = [marker.strip().lower() for marker in (*MISSING_MARKERS, *self.wanted.options.missing)]
        missing = cells.str.to_lowercase().is_in(markers).to_numpy()
        twofold = cells.str.contains(_TWO_READINGS).to_numpy() & (mark is None) & ~missing
        mark = mark or "."
        digits = cells.str.replace_all(f"[{_OTHER[mark]} '’]", "").str.replace(",", ".", literal=True)
        good = cells.str.contains(_SPELLING[mark]).to_numpy() & ~missing
        values[left] = np.where(good, digits.cast(float, strict=False).to_numpy(), np.nan)
        bad = ~missing & np.isnan(values[left])
        mixed = bad & cells.str.contains(_SPELLING[_OTHER[mark]]).to_numpy()

        def report(which: Mask, problem: str, hint: str) -> None:
            rows = np.zeros(len(text), bool)
            rows[left] = which
            faults.extend(grid.cell_faults(position, rows, problem, hint))

        if twofold.any():
            first = cells[int(twofold.argmax())]
            readings = f"{first.replace(',', '').replace('.', '')} or {first.replace(',', '.')}"
            hint = "The file does not show which mark is decimal. Save its numbers with no thousands marks, and points."
            report(np.arange(len(cells)) == twofold.argmax(), f"could be {readings}", hint)
        report(mixed, f"is not a number where others have decimal {_MARK_NAMES[mark]}", "Use one decimal mark.")
        dressed = bad & ~mixed & cells.str.contains(_WITH_A_SIGN).to_numpy()
        hint = "Write the number alone, with no unit or sign such as `%` or `$`. In Excel, format the cells as General."
        report(dressed, "is not a plain number", hint)
        report(
            bad & ~mixed & ~dressed,
            "is not a number",
            'If it stands for no value, name it with `missing "…"` in `data`.',
        )
        return values

    def _mark(self, text: Any, file: str, name: str) -> str | None:
        """None where the column has cells with two readings, and nothing in its file chooses between them."""
        if (file, name) in self.marks:
            return self.marks[file, name]
        mark = shown_mark(text)
        if mark is None:
            if not _with_marks(text).str.contains(_TWO_READINGS).any():
                return "."  # either would do, so far
            columns = self._survey.get(file, {})
            own, commas = columns.get(name, (None, False))
            others = {mark for mark, _ in columns.values()} - {None}
            # Another file of a glob may have been saved another way, so its commas only cast doubt.
            doubt = commas or any(mark == "," for found in self._survey.values() for mark, _ in found.values())
            mark = own or (others.pop() if len(others) == 1 else None if others or doubt else ".")
        self.marks[file, name] = mark
        return mark

    @cached_property
    def _survey(self) -> dict[str, dict[str, tuple[str | None, bool]]]:
        """For each file's columns of numbers, the mark that each shows and whether it has commas."""
        files: dict[str, dict[str, tuple[str | None, bool]]] = {}
        for file, name, text in self._text_columns():
            found = files.setdefault(file, {})
            mark, commas = found.get(name, (None, False))
            if mark is None:
                found[name] = shown_mark(text), commas or bool(text.str.contains(r"\d,\d").any())
        return files

    def _text_columns(self) -> Iterator[tuple[str, str, Any]]:
        import polars as pl

        for grid in self.scan():
            for position, name in enumerate(grid.names):
                column, label = grid.column(position), self.wanted.label_of(name)
                if not is_text(column):
                    values = as_coded(column).values if as_array(column) is None else []
                    column = pl.Series([value for value in values if isinstance(value, str)], dtype=pl.String)
                # Another column counts only if it holds nothing but numbers, and not a list such as `1,2` among words.
                other = label not in self.wanted.continuous
                if not other or column[:1000].str.contains(r"^[-+−\d\s.,'’]*$|^NA$").all():
                    yield _file_of(grid), loose(name), column


def _file_of(grid: Grid) -> str:
    """The partitions of a frame have no header lines, and count as one file."""
    return grid.origin if grid.header_line else ""


def _is_finite(values: Floats) -> bool:
    """The quickest pass that finds both NaN and infinity. Huge numbers are a false alarm."""
    flat = values.ravel("K") if values.ndim > 1 else values
    with np.errstate(all="ignore"):
        return math.isfinite(flat @ flat)


def _is_empty(cell: object) -> bool:
    return np.ndim(cell) == 0 and not cell_text(cell)  # type: ignore[arg-type]
