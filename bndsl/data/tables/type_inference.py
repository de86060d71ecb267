"""Inferring the type of each column without a model: discrete, continuous, or unusable as a variable."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

import numpy as np

from bndsl.data.tables.cells import Column, as_array, factorise, take
from bndsl.data.tables.numbers import NumberParser
from bndsl.data.tables.raw_table import RawTable
from bndsl.data.tables.schema import TableSchema
from bndsl.data.tables.sources import read_raw_blocks
from bndsl.data.tables.states import MAX_FOUND_STATES, state_spelling
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.steps import TableOptions

MAX_CODES = 10  # a numeric column with at most this many distinct values is discrete

_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}\b.*|\d\d?:\d\d(:\d\d.*)?")
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$|^(?i:id)[\W_]")
_DIGITS = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
_SAMPLE = 2000  # rows that are tried first, to recognise a continuous column quickly


@dataclass(frozen=True)
class ColumnType:
    discrete: bool = False
    coded: bool = False  # its states are numbers
    unusable: str = ""  # why it cannot be a variable, such as "a constant"


class TypeInference:
    """Reads the whole table under its own header, and infers the types of its columns."""

    def __init__(self, source: object, options: TableOptions) -> None:
        self._schema = _AnyColumns(Network({}, {}, {}), options)
        self._blocks = list(read_raw_blocks(source, self._schema, whole=True))
        self._numbers = NumberParser(self._schema, self._blocks.__iter__)
        first = self._blocks[0]
        weight = self._schema.map_columns(first).clauses.get("weight")
        self.place, self.rows = first.header_place, sum(raw.count for raw in self._blocks)
        self.unnamed = [position + 1 for position, name in enumerate(first.names) if not name.strip()]
        self.names = [tidy_name(name) for at, name in enumerate(first.names) if name.strip() and at != weight]
        self._positions = [{tidy_name(name): at for at, name in enumerate(raw.names)} for raw in self._blocks]

    def typed(self, name: str) -> ColumnType:
        places = zip(self._blocks, self._positions, strict=True)
        parts = [(raw, positions[name]) for raw, positions in places if name in positions]
        column = parts[0][0].column(parts[0][1])
        array = as_array(column)
        if array is not None and (array.dtype.kind == "M" or array.ndim > 1):
            return ColumnType(unusable="dates or times" if array.ndim == 1 else "several numbers in each cell")
        if array is not None and len(np.unique(array[:_SAMPLE][np.isfinite(array[:_SAMPLE])])) > 2 * MAX_FOUND_STATES:
            return _numeric_type(name, self._values(parts))
        head = self._cells(take(column, slice(_SAMPLE)))
        if len(head) > MAX_FOUND_STATES and _mostly(_DIGITS, head) and not _mostly(_DATE, head):
            return _numeric_type(name, self._values(parts))
        cells = sum((self._cells(raw.column(position)) for raw, position in parts), Counter[str]())
        if len(cells) < 2:
            return ColumnType(unusable="a constant" if cells else "empty")
        if _mostly(_DATE, cells) and not re.fullmatch(r"\d{1,3}(\.\d{3})+(,\d+)?", next(iter(cells))):
            return ColumnType(unusable="dates or times")
        repeated = len(cells) == 2 or 2 * len(cells) <= self._count(cells)
        categorical = str(column.dtype).lower().startswith(("categor", "enum"))
        if categorical or not _mostly(_DIGITS, cells):
            fit = len(cells) <= MAX_FOUND_STATES and (repeated or len(cells) < min(MAX_CODES, cells.total()))
            return ColumnType(discrete=True, unusable="" if fit else "an identifier or free text")
        if len(cells) <= MAX_CODES and repeated:
            return ColumnType(discrete=True, coded=True)
        return _numeric_type(name, self._values(parts))

    def _count(self, cells: Counter[str]) -> float:
        """Return the number of observations. In a table of frequencies a state need not repeat, so it is infinite."""
        return np.inf if self._schema.options.weight and len(cells) <= MAX_CODES else cells.total()

    def _cells(self, column: Column) -> Counter[str]:
        """Count the occurrences of each text, without the missing cells."""
        coded, cells = factorise(column), Counter[str]()
        for value, count in zip(coded.values, np.bincount(coded.codes % len(coded.values)).tolist(), strict=False):
            if count and (text := state_spelling(value, self._schema.options.missing)):
                cells[text.strip()] += count
        return cells

    def _values(self, parts: Sequence[tuple[RawTable, int]]) -> Floats:
        """Return the finite numbers. A bad cell is refused later, when the column is read for the model."""
        values = np.concatenate([self._numbers.read(raw, position, [])[0] for raw, position in parts])
        return values[np.isfinite(values)]


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _mostly(pattern: re.Pattern[str], cells: Mapping[str, int]) -> bool:
    return 2 * sum(count for text, count in cells.items() if pattern.fullmatch(text)) > sum(cells.values())


def _numeric_type(name: str, values: Floats) -> ColumnType:
    if len(values) > MAX_CODES and (values == np.round(values)).all():
        if _IDENTIFIER_NAME.search(name):
            return ColumnType(unusable="an identifier")
        if (np.diff(np.sort(values)) == 1).all():
            return ColumnType(unusable="a running number")
    return ColumnType()


class _AnyColumns(TableSchema):
    def best_row(self, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
        """Take the first row of median width or more as the header. Its score is the number of rows that are split.

        Under a wrong separator, such as a decimal comma, the header is not among those.
        """
        widths = list(map(_width, rows))
        usual = median_high([width for width in widths if width] or [0])
        index = next(index for index, width in enumerate(widths) if width >= usual)
        if index and widths[index - 1] >= max(usual - 1, 2) and any(map(_DIGITS.fullmatch, rows[index])):
            index -= 1  # a header that lacks one name, above a row of data
        return sum(len(row) > 1 for row in rows[index:]), index


def _width(row: Collection[str]) -> int:
    """Count a row's cells up to the last one that is not blank."""
    return max((position + 1 for position, cell in enumerate(row) if cell.strip()), default=0)
