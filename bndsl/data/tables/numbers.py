"""Parsing cells as numbers, with decimal commas and thousands marks."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl.data.tables.cells import (
    Column,
    Mask,
    as_array,
    cell_text,
    factorise,
    is_text,
    missing_cells,
    missing_spellings,
)
from bndsl.data.tables.raw_table import RawTable, TablePass, quote
from bndsl.data.tables.schema import TableSchema
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import Diagnostic


def _number_pattern(mark: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    return rf"^[+-]?(?:(?:{grouped})(?:[{mark}]\d*)?|(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][+-]?\d+)?)$"


_OTHER = {".": ",", ",": "."}
_NUMBER_PATTERN = {mark: _number_pattern(mark, other) for mark, other in _OTHER.items()}
_AMBIGUOUS = {mark: rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$" for mark in _OTHER}
_WITH_A_UNIT = (
    r"^[-+(]?(?:[A-Z]{0,2}\p{Sc}|[A-Z]{3} ) ?-?[\d.,' ]*\d[^\d]*$|^[-+]?[\d.,' ]*\d ?[%‰°\p{Sc}\p{L}][^\d]*[23]?$"
)
_MARK_NAMES = {".": "point", ",": "comma"}


def _normalise_digits(text: Any) -> Any:
    return text.str.normalize("NFKC").str.strip_chars().str.replace_all("−", "-", literal=True)


def detect_decimal_mark(text: Any) -> str | None:
    """Return the decimal mark of the first cell that is a number under exactly one of the two marks."""
    for cell in text[:16].to_list():  # these nearly always decide it
        if (
            cell
            and len(cell) < 40
            and len(marks := [mark for mark in ".," if re.match(_NUMBER_PATTERN[mark], cell)]) == 1
        ):
            return marks[0]
    if (cells := _with_marks(text)).is_empty():
        return None
    point, comma = (cells.str.contains(_NUMBER_PATTERN[mark]).to_numpy() for mark in ".,")
    return None if (point == comma).all() else "." if point[np.argmax(point != comma)] else ","


def _with_marks(text: Any) -> Any:
    return _normalise_digits(text.filter(text.str.contains("[.,．，]")))


@dataclass
class _DecimalEvidence:
    """The evidence that one column's cells give about their decimal mark."""

    certain: set[str] = field(default_factory=set)  # the marks of unambiguous cells, such as `1,5`
    grouped: set[str] = field(default_factory=set)  # the marks of cells with thousands marks too, such as `1.234,5`
    ambiguous: set[str] = field(default_factory=set)  # the marks in cells with two readings, such as `1.234`
    whole: bool = False  # a cell such as `950`, beside which `1.200` may well be a whole number

    def add(self, text: Any) -> None:
        cells = _with_marks(text)
        fits = {mark: cells.str.contains(_NUMBER_PATTERN[mark]) for mark in _OTHER}
        for mark, other in _OTHER.items():
            sure = cells.filter(fits[mark] & ~fits[other])
            self.certain.update(mark if len(sure) else "")
            self.grouped.update(mark if sure.str.contains(other, literal=True).any() else "")
            self.ambiguous.update(mark if cells.str.contains(_AMBIGUOUS[mark]).any() else "")
        self.whole |= bool(text.str.contains(r"^\s*[-+−]?\d{2,3}\s*$").any())

    @property
    def mark(self) -> str | None:
        """The mark, if it is certain. One `1,5` among cells such as `1.234` proves nothing, since it may be a typo."""
        marks = [mark for mark in self.certain if _OTHER[mark] not in self.ambiguous or mark in self.grouped]
        return marks[0] if len(marks) == 1 else None


@dataclass
class NumberParser:
    """Parses one table's numbers. Each column has one decimal mark in each file, for all its blocks."""

    schema: TableSchema
    scan: TablePass
    marks: dict[tuple[str, int], str] = field(default_factory=dict)  # by file and position
    _matrix: tuple[Any, bool] = (None, False)  # the last matrix checked, and whether it is finite

    def read(self, raw: RawTable, position: int, diagnostics: list[Diagnostic]) -> tuple[Floats, bool]:
        """Return the column, with NaN for a missing cell, and whether it is known to be complete."""
        column = raw.column(position)
        array = as_array(column)
        if array is not None and array.ndim == 1 and array.dtype.kind != "M":
            values = array.astype(float, copy=False)
        elif is_text(column):
            values = self._parse(column, raw, position, diagnostics)
        else:
            values = self._read_objects(column, raw, position, diagnostics)
        return self._finish(values, raw, position, diagnostics)

    def read_vector(
        self, raw: RawTable, position: int, size: int, diagnostics: list[Diagnostic]
    ) -> tuple[Floats, bool]:
        """Like `read`, for a column that holds whole vectors. The result has the shape (components, rows)."""
        column = raw.column(position)
        array = column if isinstance(column, np.ndarray) else column.to_numpy()
        with suppress(TypeError, ValueError):
            if array.dtype == object:
                array = np.array([np.full(size, np.nan) if _is_missing_cell(cell) else cell for cell in array], float)
            if array.shape == (raw.count, size) and array.dtype.kind in "biuf":
                values, complete = self._finish(array.astype(float, copy=False), raw, position, diagnostics)
                return values.T, complete
        if size == 1 or not raw.count:
            values, complete = self.read(raw, position, diagnostics) if raw.count else (np.empty(0), True)
            return values.reshape(size, raw.count), complete
        name = raw.names[position]
        hint = f"Give an array of shape (rows, {size}), or one column for each component."
        diagnostics.append(
            Diagnostic(f"column {quote(name)} needs {size} numbers in each row", None, hint, raw.header_place)
        )
        return np.zeros((size, raw.count)), True

    def _finish(
        self, values: Floats, raw: RawTable, position: int, diagnostics: list[Diagnostic]
    ) -> tuple[Floats, bool]:
        """Replace numeric markers of a missing value by NaN, and report infinite values."""
        for marker in self.missing_numbers:
            if (marked := values == marker).any():
                values = np.where(marked, np.nan, values)
        if self._matrix_is_finite(values, raw) or _is_finite(values):
            return values, True
        infinite: Any = np.isinf(values)
        if infinite.any():
            rows = infinite.reshape(raw.count, -1).any(axis=1)
            diagnostics += raw.cell_diagnostics(position, rows, "is not a finite number")
        return values, False

    def _matrix_is_finite(self, values: Floats, raw: RawTable) -> bool:
        """Check the whole row-major matrix that a column views, which is far faster than a pass for each column."""
        matrix = values.base
        if values.flags.forc or not isinstance(matrix, np.ndarray) or matrix.dtype != float or raw.origin:
            return False
        if self._matrix[0] is not matrix:
            self._matrix = matrix, matrix.size <= 2 * raw.count * len(raw.names) and _is_finite(matrix)
        return self._matrix[1]

    @cached_property
    def missing_numbers(self) -> list[float]:
        numbers = []
        for marker in self.schema.options.missing:
            with suppress(ValueError):
                numbers.append(float(marker))
        return numbers

    def _read_objects(self, column: Column, raw: RawTable, position: int, diagnostics: list[Diagnostic]) -> Floats:
        coded = factorise(column)
        values, texts = np.full(len(coded.values), np.nan), np.full(len(coded.values), None, object)
        for code, value in enumerate(coded.values):
            if isinstance(value, float | np.floating | np.bool_) or (isinstance(value, int) and abs(value) < 1e308):
                values[code] = value
            else:
                texts[code] = cell_text(value) or None
        if not any(texts):
            return values[coded.codes]
        import polars as pl

        parsed = self._parse(pl.Series(texts[coded.codes].tolist(), dtype=pl.String), raw, position, diagnostics)
        return np.where(np.isnan(parsed), values[coded.codes], parsed)

    def _parse(self, text: Any, raw: RawTable, position: int, diagnostics: list[Diagnostic]) -> Floats:
        mark = self._decimal_mark(self._without_missing(text), raw, position)
        values: NDArray[Any] = np.full(len(text), np.nan)
        unparsed = text.is_not_null().to_numpy()
        if mark == ".":
            plain = text.cast(float, strict=False)
            if plain.null_count() == text.null_count():
                return plain.to_numpy()
            values, unparsed = plain.to_numpy(writable=True), unparsed & plain.is_null().to_numpy()
        cells = _normalise_digits(text.filter(unparsed))
        missing = missing_cells(cells, self.schema.options.missing).to_numpy()
        ambiguous = cells.str.contains("|".join(_AMBIGUOUS.values())).to_numpy() & (mark is None) & ~missing
        mark = mark or "."
        digits = cells.str.replace_all(f"[{_OTHER[mark]} '’]", "").str.replace(",", ".", literal=True)
        good = cells.str.contains(_NUMBER_PATTERN[mark]).to_numpy() & ~missing
        values[unparsed] = np.where(good, digits.cast(float, strict=False).to_numpy(), np.nan)
        bad = ~missing & np.isnan(values[unparsed])
        mixed = bad & cells.str.contains(_NUMBER_PATTERN[_OTHER[mark]]).to_numpy()

        def report(which: Mask, problem: str, hint: str) -> None:
            rows = np.zeros(len(text), bool)
            rows[unparsed] = which
            diagnostics.extend(raw.cell_diagnostics(position, rows, problem, hint))

        if ambiguous.any():
            first = cells[int(ambiguous.argmax())]
            readings = f"{first.replace(',', '').replace('.', '')} or {first.replace(',', '.')}"
            hint = 'Name the decimal mark: `decimal "."` or `decimal ","` in `data`, or `--decimal`.'
            if self.schema.options.decimal:
                hint = "The `decimal` clause was written for another table. Give `--decimal .` or `--decimal ,`."
            report(np.arange(len(cells)) == ambiguous.argmax(), f"could be {readings}", hint)
        if self.schema.options.decimal == mark:
            hint = f"If the file has that mark throughout, give `--decimal {_OTHER[mark]}`, or change the clause."
            report(mixed, f'is not a number under `decimal "{mark}"`', hint)
        else:
            problem = f"is not a number where others have decimal {_MARK_NAMES[mark]}s"
            report(mixed, problem, "Use one decimal mark in the column.")
        with_unit = bad & ~mixed & cells.str.contains(_WITH_A_UNIT).to_numpy()
        hint = "Write the number alone, with no unit or sign such as `%` or `$`. In Excel, format the cells as General."
        report(with_unit, "is not a plain number", hint)
        hint = 'If it marks a missing value, name it with `missing "…"` in `data`.'
        if np.isnan(values).all():
            hint = f"If the column holds categories, use the variable as an index, as in `b[Q]`. {hint}"
        report(bad & ~mixed & ~with_unit, "is not a number", hint)
        return values

    def _without_missing(self, text: Any) -> Any:
        """Drop markers of a missing value, such as `-99.9`, which say nothing about the other cells."""
        if not any(re.search("[.,]", marker) for marker in missing_spellings(self.schema.options.missing)):
            return text
        return text.filter(~missing_cells(_normalise_digits(text), self.schema.options.missing))

    def _decimal_mark(self, text: Any, raw: RawTable, position: int) -> str | None:
        """Return the decimal mark, or None if the cells are ambiguous and nothing decides between their readings."""
        stated, key = self.schema.options.decimal, (_file_of(raw), position)
        # A file that commas separate is seldom like the one for which `decimal ","` was written.
        suspect = stated == raw.separator == "," and "decimal" in self.schema.inherited
        if stated and not suspect:
            return stated
        mark = stated or self.marks.get(key) or detect_decimal_mark(text)
        others = _OTHER[mark] if mark else ".,"
        cells = _normalise_digits(text.filter(text.str.contains(f"[{others}．，]")))
        if cells.str.contains("|".join(_AMBIGUOUS[other] for other in others)).any():
            mark = self._resolve_ambiguous(text, raw, position)
            if not mark or (stated and mark != stated):
                return None
        if mark:
            self.marks[key] = mark
        return mark or "."

    def _resolve_ambiguous(self, text: Any, raw: RawTable, position: int) -> str | None:
        """Return the mark that the whole column shows, or else the one that the model's other columns show."""
        columns = self._evidence[_file_of(raw)]
        if (own := columns.get(position)) is None:
            own = _DecimalEvidence()
            own.add(text)
        if own.mark:
            return own.mark
        others = {column.mark for column in columns.values() if column.mark}
        if len(others) == 1 and own.certain <= others and others != {raw.separator}:
            return others.pop()
        # Another file of a glob may have been saved another way, so its commas only cast doubt.
        commas = any("," in column.certain for found in self._evidence.values() for column in found.values())
        if commas or "," in own.certain | own.ambiguous:
            return None
        return "." if raw.separator == "," or not (raw.separator or own.whole) else None

    @cached_property
    def _evidence(self) -> dict[str, dict[int, _DecimalEvidence]]:
        """The evidence of each numeric column that the model uses, by file and position."""
        import polars as pl

        files: dict[str, dict[int, _DecimalEvidence]] = defaultdict(dict)
        for raw in self.scan():
            mapping = self.schema.map_columns(raw)
            used = [position for label, position in mapping.labels.items() if label in self.schema.continuous]
            for position in {*used, *(p for clause, p in mapping.clauses.items() if clause == "weight")}:
                column = raw.column(position)
                if not is_text(column):
                    values = factorise(column).values if as_array(column) is None else []
                    column = pl.Series([value for value in values if isinstance(value, str)], dtype=pl.String)
                files[_file_of(raw)].setdefault(position, _DecimalEvidence()).add(self._without_missing(column))
        return files


def _file_of(raw: RawTable) -> str:
    """Return the block's file. The partitions of a frame have no header lines, and count as one file."""
    return raw.origin if raw.header_line else ""


def _is_finite(values: Floats) -> bool:
    """Test for both NaN and infinity in one pass. A huge number gives a false alarm."""
    flat = values.ravel("K") if values.ndim > 1 else values
    return math.isfinite(np.vdot(flat, flat))  # which, unlike `@`, does not warn of overflow


def _is_missing_cell(cell: object) -> bool:
    return np.ndim(cell) == 0 and not cell_text(cell)  # type: ignore[arg-type]
