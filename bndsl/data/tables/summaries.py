"""Detecting rows that are not observations: a repeated header, and totals or other summaries of the other rows.

A row counts as a summary only if both its label and its numbers say so.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from bndsl.data.tables.cells import (
    as_array,
    cell_at,
    cell_text,
    empty_cells,
    factorise,
    is_text,
    take,
)
from bndsl.data.tables.raw_table import RawTable, quote
from bndsl.data.tables.schema import ColumnMapping, TableSchema, normalise
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_grammar.diagnostics import error

_TOTALS = (
    r"(sub)?total(s|e|t)?|(sub)?totaal|(gesamt|zwischen)?summe|(ins)?gesamt(ergebnis)?|razem|celkem"
    r"|итого?|всего|合计|总计|小计|合計|総計|小計|합계|총계|소계"
)
_LABELS = {
    "sum": rf"(.*[\s-])?({_TOTALS})(\s.*)?|sum",
    "whole": r"all(\s\w+)?|overall|alle|ensemble",
    "mean": r"mean|average|avg|mittel(wert)?|(durch)?schnitt|ø|⌀|gemiddelde"
    r"|moyenne|m[eé]dia|promedio|średnia|průměr|среднее|平均",
    "std": r"s\.?d|std|st(d|andard)?\.?\s?dev(iation)?",
    "variance": r"var(iance)?",
    "other": r"min(imum)?|max(imum)?|median|count|n|se|sem|range",  # these prove nothing, but may stand among the rest
}
_KINDS = "|".join(f"(?P<{kind}>{words})" for kind, words in _LABELS.items())
_LABEL = re.compile(rf"(?i)(?:{_KINDS})(\s*[.:(,].*|\s(all|of|for)\s.*)?")
_MIN_ROWS = 5  # with fewer other rows, only a row labelled as a total counts, since a match may be luck
_HEAD, _FOOT = 2000, 12  # the first rows of a file, and the last of each block, are searched for labels
_MAX_CANDIDATES = 1000  # labelled rows that are followed in each column, besides those at the foot


def refuse_repeated_header(raw: RawTable, schema: TableSchema, mapping: ColumnMapping, suspect: bool) -> None:
    """Refuse a row that repeats the header.

    `suspect` is true if some cell could not be parsed. Otherwise only a column of undeclared states can hide a header.
    """
    states = {mapping.labels[v.name]: v.states for v in schema.observed if v.discrete and v.name in mapping.labels}
    searched = [position for position, declared in states.items() if not declared]
    searched += mapping.labels.values() if suspect else ()
    if not searched or any(as_array(raw.column(position)) is not None for position in mapping.labels.values()):
        return
    names = {position: _bare(name) for position, name in enumerate(raw.names) if name.strip()}
    rows, elsewhere = np.ones(raw.count, bool), {}
    for position in dict.fromkeys([searched[0], *names]):
        codes, values = factorise(raw.column(position))
        elsewhere[position] = np.array([_bare(cell_text(value)) in names.values() for value in values])[codes]
        if not (rows := rows & elsewhere[position]).any():
            return
    for row in np.flatnonzero(rows)[:_MAX_CANDIDATES]:
        cells = {position: cell_at(raw.column(position), row) for position in names}
        if set(map(_bare, cells.values())) != set(names.values()):
            continue
        # Under the header `A,B`, the row `a,b` may well hold states.
        known = [normalise(cells[p]) in map(normalise, declared) for p, declared in states.items() if declared]
        usual = [(elsewhere[p] & ~rows).any() or len(names) == len(cells[p]) == 1 for p in states if not states[p]]
        if len(states) < len(mapping.labels) or not all(known) or not (any(usual) or known):
            hint = "Delete the row. To join files, give a glob such as `parts/*.csv`. If it holds states, declare them."
            raise error("the row repeats the header", hint=hint, place=raw.place(row))


def _bare(cell: str) -> str:
    """Normalise a cell and strip its quotes, which stay in it when a byte order mark precedes them."""
    return normalise(normalise(cell).strip('"'))


@dataclass(frozen=True)
class _LabelledRow:
    """A row whose label is that of a summary."""

    label: str
    kind: str
    place: str
    values: Floats  # one for each column of numbers
    above: Floats  # the moments of the unlabelled rows above it


@dataclass
class SummaryDetector:
    """Checks one file, block by block. The moments are each column's count, sum and sum of squares."""

    states: Collection[str]  # a declared state is no label of a summary
    count: int = 0  # of the rows so far
    moments: Floats | float = 0.0  # of the unlabelled rows so far
    candidates: dict[int, list[_LabelledRow]] = field(
        default_factory=lambda: defaultdict(list)
    )  # by the column of their labels

    def refuse(self, raw: RawTable, numbers: Mapping[str, Floats]) -> None:
        textual = [position for position in range(len(raw.names) if numbers else 0) if _has_words(raw, position)]
        found = {}
        if textual:
            searched = _searched_rows(raw.count, _HEAD - self.count, numbers)
            found = {position: self._labelled(raw, position, searched) for position in textual}
        self.count += raw.count
        if not numbers or not (raw.origin or any(found.values())):  # a frame has no later block to keep the moments for
            return
        labelled = sorted({row for labels in found.values() for row in labels})
        with np.errstate(all="ignore"):
            above = {}
            for start, row in zip([-1, *labelled], [*labelled, raw.count], strict=True):
                parts = [_moments(values[start + 1 : row]) for values in numbers.values()]
                above[row] = self.moments = self.moments + np.array(parts)
            for position, labels in found.items():
                for row, (label, kind) in labels.items():
                    values = np.array([values[row] for values in numbers.values()])
                    self.candidates[position].append(_LabelledRow(label, kind, raw.place(row), values, above[row]))
            for candidates in self.candidates.values():
                _refuse_summaries(candidates, above[raw.count])

    def _labelled(self, raw: RawTable, position: int, searched: Ints) -> dict[int, tuple[str, str]]:
        """Return the label and its kind, by row.

        A blank label counts only if it is the column's only one, at an end.
        """
        column, labels = raw.column(position), {}
        codes, values = factorise(take(column, searched))
        kinds = [self._kind(value) if isinstance(value, str) else "" for value in values]
        fitting = np.flatnonzero(np.array(list(map(bool, kinds)))[codes])
        for at in fitting if len(self.candidates[position]) < _MAX_CANDIDATES else fitting[-_FOOT:]:
            labels[int(searched[at])] = values[codes[at]].strip(), kinds[codes[at]]
        for row in (0, raw.count - 1):
            if not cell_at(column, row).strip() and np.count_nonzero(empty_cells(column)) == 1:
                labels[row] = "", "blank"
        return dict(sorted(labels.items()))

    def _kind(self, label: str) -> str:
        match = _LABEL.fullmatch(label.strip()) if len(label) < 80 else None
        return next(kind for kind in _LABELS if match[kind]) if match and normalise(label) not in self.states else ""


def _has_words(raw: RawTable, position: int) -> bool:
    """Return whether a column may hold labels: it has text, or a blank first or last cell."""
    column = raw.column(position)
    if (array := as_array(column)) is not None:
        return array.ndim == 1 and not (array[0] == array[0] and array[-1] == array[-1])
    if is_text(column):
        return (column.max() or "") >= "A" or not (cell_at(column, 0) and cell_at(column, raw.count - 1))
    return True


def _searched_rows(count: int, head: int, numbers: Mapping[str, Floats]) -> Ints:
    """Choose the rows to search: the first ones, the last ones, and each column's largest, which a total is."""
    if count <= head:
        return np.arange(count)
    largest = [np.argmax(values == np.fmax.reduce(values)) for values in numbers.values()]
    return np.unique(np.r_[: max(head, 0), largest, max(count - _FOOT, 0) : count])


def _moments(values: Floats) -> tuple[float, float, float]:
    if np.isnan(total := values.sum()):
        values = values[~np.isnan(values)]
        total = values.sum()
    return len(values), total, float(values @ values)


def _refuse_summaries(candidates: list[_LabelledRow], whole: Floats) -> None:
    """Refuse summary rows. A label that many rows have, such as the company `Total`, must fit half of them."""
    by_label: dict[str, list[tuple[_LabelledRow, list[Floats]]]] = defaultdict(list)
    edges = [0 * whole, *(candidate.above for candidate in candidates), whole]
    for before, candidate, after in zip(edges, candidates, edges[2:], strict=False):
        groups = [candidate.above - before, after - candidate.above, candidate.above, whole]
        by_label[normalise(candidate.label)].append((candidate, groups))
    for alike in by_label.values():
        if len(alike) == 1:
            found = [candidate for candidate, groups in alike if _is_lone_summary(candidate, groups)]
        else:  # a word that other rows have too, such as the rating `Average`, is a value
            found = [
                candidate for candidate, groups in alike if candidate.kind == "sum" and _is_total(candidate, groups)
            ]
        if 2 * len(found) >= len(alike):
            label, place = found[0].label, found[0].place
            held = "totals" if found[0].kind in ("sum", "blank") else "summaries"
            row = f"the row {quote(label)}" if label else "the row"
            fix = "give it another label, or declare that as a state" if label else "fill in its empty cells"
            hint = f"Delete it, and any other such rows. If it is an observation, {fix}."
            raise error(f"{row} holds {held} of other rows", hint=hint, place=place)


def _is_total(candidate: _LabelledRow, groups: list[Floats]) -> bool:
    """Return whether some column holds a group's sum to 1%, since published totals often precede rounding."""
    return any(((group[:, 0] > 1) & (abs(group[:, 1] / candidate.values - 1) < 0.01)).any() for group in groups)


def _is_lone_summary(candidate: _LabelledRow, groups: list[Floats]) -> bool:
    count, total, squares = groups[-1].T
    if candidate.kind == "sum":
        # A total may also cover rows that the table lacks, or miss some of its rows. It still dwarfs the others.
        dwarfs = (count >= _MIN_ROWS) & (candidate.values > total / 2) & (total > 0) & (candidate.values**2 > squares)
        if dwarfs.any() or _is_total(candidate, groups):
            return True
    filled = np.flatnonzero(abs(candidate.values) > 0)
    agreeing = sum(_agrees(candidate.kind, candidate.values[column], *groups[-1][column]) for column in filled)
    return candidate.kind != "other" and 2 * agreeing >= len(filled) > 0


def _agrees(kind: str, value: float, count: float, total: float, squares: float) -> bool:
    scatter = squares - total**2 / count
    if count < _MIN_ROWS or not scatter > 1e-9 * squares:
        return False
    return any(
        abs(value - statistic) <= _rounding(value) for statistic in _statistics(kind, count, total, squares, scatter)
    )


def _statistics(kind: str, count: float, total: float, squares: float, scatter: float) -> Iterator[float]:
    if total**2 > 2 * squares and total != squares:  # else one or two cells, or a count of ones, make up the sum
        yield total
    if kind in ("sum", "whole", "mean"):
        yield total / count
    if kind in ("std", "variance"):
        yield from ((scatter / divisor) ** (0.5 if kind == "std" else 1) for divisor in (count - 1, count))


def _rounding(value: float) -> float:
    """Return half a unit in the last decimal place. An integer is taken to be nearly exact."""
    decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
    return max(0.51 * 10.0**-decimals, 1e-9 * abs(value)) if decimals else min(0.5, 5e-4 * abs(value))
