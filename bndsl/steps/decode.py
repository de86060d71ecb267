"""The `decode` step: the most probable path of discrete variables, by the Viterbi algorithm."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bndsl.render.blocks import Bar, Block, Cell, Grid, Spark, notes, without_repeats
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.series import SeriesResult, sparkline
from bndsl.verification.record import Verdict
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.results import Path
from bndsl_grammar.diagnostics import counted

_MIN_VISIBLE = 1 / 7  # a terminal draws eight heights


class Decoding(SeriesResult):
    """The result of `decode`: a mapping from each target to the list of its states along the most probable path."""

    exact: Path

    @property
    def loglik(self) -> float:
        """The log likelihood of the data."""
        return self.exact.loglik

    def __getitem__(self, label: str) -> list[str]:
        return np.array(self.network.variables[label].states, dtype=object)[self.exact.states[label]].tolist()

    def entry(self) -> dict[str, Any]:
        return self._entry(self.loglik, dict(self)) | {"log_prob": self.exact.log_prob}

    def columns(self) -> Mapping[str, Any]:
        return self._with_index(dict(self))

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.series import StepAxis, path_panel

        steps, variables = StepAxis.of(self.index), self.network.variables
        return [path_panel(label, variables[label].states or (), self.exact.states[label], steps) for label in self]

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        rows: list[Sequence[Cell]] = []
        for label in self:
            for i, state in enumerate(self.network.variables[label].states or ()):
                visits = self.exact.states[label] == i
                rows.append((label, state, _visits_spark(visits), f"{visits.sum():,}", Bar(visits.mean(), 10)))
        boundaries = self.data.rows.sequence_bounds[1:-1] - 1  # between sequences
        changes = sum(
            int(np.count_nonzero(np.delete(np.diff(path), boundaries))) for path in self.exact.states.values()
        )
        path = f"{counted(changes, 'change')} of state; the path's log probability is {number(self.exact.log_prob)}"
        found = verdict and verdict.estimates.get(("path", "log probability"))
        path += f" ({'MCMC' if found.se else 'NumPyro'}: {number(found.value)})." if found else "."
        grid = Grid("lllrl", ("", "", "path", "steps", ""), without_repeats(rows))
        return [grid, *notes([path]), *self._summary(self.loglik)]


def _visits_spark(visits: Flags) -> Spark:
    """Return a sparkline in which every visit is visible, however rare the state."""
    return Spark([max(height, _MIN_VISIBLE) if height else 0.0 for height in sparkline(visits, 0, 1).heights])
