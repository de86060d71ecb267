"""Rows at the foot of a file that sum up the others. It takes both a label and the arithmetic to show one."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from bndsl.tables.cells import Mask, as_coded, cell_at, cell_text, empty_cells
from bndsl.tables.grid import Grid, shown
from bndsl.tables.header import loose
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import error

_TOTALS = r"(sub-?)?totals?|totaal|totale|summe|(ins)?gesamt|итого|всего|合计|总计|合計|합계"
_LABELS = {
    "sum": rf"(.*\s)?({_TOTALS})|sum",
    "whole": r"all(\s\w+)?|overall|alle|ensemble",
    "mean": r"mean|average|avg|mittelwert|moyenne|media|promedio|среднее|平均",
    "deviation": r"s\.?d|std|st(d|andard)?\.?\s?dev(iation)?",
    "variance": r"var(iance)?",
    "other": r"min(imum)?|max(imum)?|median|count|n|se|sem|range",  # these prove nothing, but may stand among the rest
}
_LABEL = re.compile(
    "(?:" + "|".join(f"(?P<{kind}>{words})" for kind, words in _LABELS.items()) + r")(\s*[.:(,].*|\s(all|of|for)\s.*)?"
)
_FOOT = 12  # the most rows of summaries that are looked at
_ENOUGH = 5  # with fewer rows above it, only a row that is called a total is no coincidence


@dataclass
class Summaries:
    """Follows one file, block by block."""

    states: Collection[str]  # a declared state is no label of a summary
    moments: dict[str, Floats] = field(default_factory=dict)  # of each column of numbers, in the earlier blocks

    def refuse(self, grid: Grid, numbers: Mapping[str, Floats]) -> None:
        with np.errstate(all="ignore"):
            for position in range(len(grid.names) if numbers else 0):
                if not (label := cell_at(grid.column(position), grid.count - 1).strip()):
                    self._refuse_unlabelled(grid, position, numbers)
                elif self._kind(label):
                    self._refuse_labelled(grid, position, numbers)
            self.moments = {name: self._so_far(name, values) for name, values in numbers.items()}

    def _kind(self, label: str) -> str:
        match = _LABEL.fullmatch(loose(label)) if len(label) < 80 and loose(label) not in self.states else None
        return next(kind for kind in _LABELS if match[kind]) if match else ""

    def _so_far(self, name: str, values: Floats) -> Floats:
        """The count, the sum and the sum of squares."""
        if np.isnan(total := values.sum()):
            values = values[~np.isnan(values)]
            total = values.sum()
        return np.array([len(values), total, values @ values]) + self.moments.get(name, 0)

    def _refuse_unlabelled(self, grid: Grid, position: int, numbers: Mapping[str, Floats]) -> None:
        if empty_cells(grid.column(position))[:-1].any():
            return
        last, above = grid.count - 1, np.arange(grid.count) < grid.count - 1
        if self._most_agree(numbers, last, above, "sum"):
            hint = "Delete it. If it is an observation, fill in its empty cells."
            raise error("the last row holds the totals of the rows above it", hint=hint, place=grid.place(last))

    def _refuse_labelled(self, grid: Grid, position: int, numbers: Mapping[str, Floats]) -> None:
        codes, labels = as_coded(grid.column(position))
        kinds = [self._kind(cell_text(label)) for label in labels]
        plain = np.array([not kind for kind in kinds])[codes]
        foot = int(np.flatnonzero(plain).max(initial=-1)) + 1
        group = int(np.flatnonzero(~plain[:foot]).max(initial=-1)) + 1  # the rows below the last subtotal
        for row in range(foot, min(foot + _FOOT, grid.count)):
            kind = kinds[codes[row]]
            if kind == "sum":
                found = any(self._is_total(name, values, row, plain, group) for name, values in numbers.items())
            else:  # a word that other rows have too, such as the rating `Average`, is a value
                found = np.count_nonzero(codes == codes[row]) == 1 and self._most_agree(numbers, row, plain, kind)
            if found:
                held = "totals" if kind == "sum" else "summaries"
                message = f"the row {shown(labels[codes[row]].strip())} holds {held} of the rows above it"
                hint = "Delete it, and any other such rows. If it is an observation, move it further up."
                raise error(message, hint=hint, place=grid.place(row))

    def _is_total(self, name: str, values: Floats, row: int, plain: Mask, group: int) -> bool:
        """Of the whole file or of its last group. Published totals are often of figures before rounding."""
        count, total, _ = self._so_far(name, values[plain])
        part = values[group:][plain[group:]]
        sums = [total] * int(count > 1) + [np.nansum(part)] * (len(part) > 1)
        return any(abs(each / values[row] - 1) < 0.01 for each in sums)

    def _most_agree(self, numbers: Mapping[str, Floats], row: int, above: Mask, kind: str) -> bool:
        filled = {name: values for name, values in numbers.items() if abs(values[row]) > 0}
        agreeing = sum(self._agrees(name, values[above], values[row], kind) for name, values in filled.items())
        return 2 * agreeing >= len(filled) > 0

    def _agrees(self, name: str, above: Floats, value: float, kind: str) -> bool:
        count, total, squares = self._so_far(name, above)
        if count < _ENOUGH or (above := above[np.abs(above) > 0]).size < _ENOUGH or above.min() == above.max():
            return False
        variances = (squares - total**2 / count) / np.array([count - 1, count])
        statistics = {
            "whole": [total / count],
            "mean": [total / count],
            "deviation": np.sqrt(variances),
            "variance": variances,
        }
        sums = [total] if abs(value) > np.abs(above).max() else []
        return any(abs(value - each) <= _rounding(value) for each in [*sums, *statistics.get(kind, ())])


def _rounding(value: float) -> float:
    """Half of its last decimal. A whole number is taken to be nearly exact."""
    decimals = len(np.format_float_positional(value, trim="-").partition(".")[2])
    return max(0.51 * 10.0**-decimals, 1e-9 * abs(value)) if decimals else min(0.5, 5e-4 * abs(value))
