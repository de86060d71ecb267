"""A block of a table's raw cells, as its source holds them, and the diagnostics that point at them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bndsl.data.tables.cells import Column, Mask, cell_at, empty_cells, without_extension
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Ints
from bndsl_grammar.diagnostics import Diagnostic, Error

_DIAGNOSTICS_IN_A_COLUMN = 3
_DIAGNOSTICS = 20


@dataclass(frozen=True, eq=False)
class RawTable:
    """Consecutive rows of one file or frame, before they are parsed."""

    names: tuple[str, ...]  # as written, so perhaps empty or repeated
    column: Callable[[int], Column]  # by position
    count: int
    frame: Any  # the user's own frame or dict; for a file, a polars frame whose columns are in the order of `names`
    origin: str = ""  # the file's name
    lines: Ints | None = None  # each row's line in the file
    header_line: int | None = None
    notes: tuple[str, ...] = ()
    separator: str = ""  # of a text file with several columns
    verbatim: frozenset[int] = frozenset()  # the columns whose text is never converted to numbers
    numeric: frozenset[int] = frozenset()  # the numeric columns, which `frame` holds in plain notation

    @property
    def header_place(self) -> str:
        return f"{self.origin}:{self.header_line}" if self.header_line else self.origin

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"{self.origin}:{self.lines[row]}"

    def empty_rows(self) -> Mask:
        empty = np.ones(self.count, bool)
        for position in range(len(self.names)):
            empty &= empty_cells(self.column(position))
            if not empty.any():
                break
        return empty

    def cell_diagnostics(self, position: int, bad: Mask, problem: str, hint: str = "") -> list[Diagnostic]:
        """Report the first few `bad` cells. `problem` ends the sentence "column `x` holds `y`, which …"."""
        rows, diagnostics = np.flatnonzero(bad), []
        for row in rows[:_DIAGNOSTICS_IN_A_COLUMN]:
            cell = cell_at(self.column(position), row)
            held = f"holds {quote(cell)}" if cell else "has an empty cell"
            diagnostics.append(
                Diagnostic(f"column {quote(self.names[position])} {held}, which {problem}", place=self.place(row))
            )
        if diagnostics:
            more = len(rows) - len(diagnostics)
            count = f"The column has {more:,} more such {'cell' if more == 1 else 'cells'}.\n" if more else ""
            diagnostics[-1] = Diagnostic(diagnostics[-1].message, hint=count + hint, place=diagnostics[-1].place)
        return diagnostics

    def cell_error(self, position: int, row: int, problem: str, hint: str = "") -> Error:
        return Error(*self.cell_diagnostics(position, np.arange(self.count) == row, problem, hint))


TablePass = Callable[[], Iterator[RawTable]]  # starts a new pass over the whole table


def polars_columns(frame: Any) -> Callable[[int], Column]:
    """Return a getter of unnamed columns, since polars takes a name such as `^a$` for a pattern."""
    return cache(lambda position: without_extension(frame.to_series(position).alias("")))


def raw_file_block(
    frame: Any, names: Sequence[str], origin: str, lines: Ints, header_line: int | None, notes: tuple[str, ...] = ()
) -> RawTable:
    return RawTable(tuple(names), polars_columns(frame), frame.height, frame, origin, lines, header_line, notes)


class LargeTable(Error):
    """A table would take more memory than the limit."""


@dataclass
class MemoryBudget:
    """Tracks the memory that a table takes as it is read. Unless it is read `whole`, only one batch counts."""

    whole: bool
    spent: float = 0

    def spend(self, size: float, origin: str, still_to_come: float = 0) -> None:
        self.spent = size + (self.spent if self.whole else 0)
        try:
            require_memory(self.spent + (still_to_come if self.whole else 0), f"the table `{origin}`")
        except Error as refusal:
            raise LargeTable(*refusal.diagnostics) from None


def raise_diagnostics(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        raise Error(*diagnostics[:_DIAGNOSTICS])


def quote(text: str) -> str:
    """Quote a user's text for a message, shortened and with unprintable characters escaped."""
    text = text if len(text) <= 60 else text[:60] + "…"
    return "`" + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) + "`"
