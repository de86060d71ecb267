"""The `score` step: the log likelihood of a table, with AIC and BIC."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bndsl.core.state import ModelState
from bndsl.data.datasets import Data
from bndsl.engines.choice import row_logliks
from bndsl.render.blocks import Block, Grid, Text, notes
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.averaging import at_means
from bndsl.steps.caveats import Caveats
from bndsl.steps.result import Result
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.exact.quadrature.methods import cruder
from bndsl_compiler.exact.static.conflicts import zero_rate_hint
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import GroupedLoglik, RowMarginals
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import ScoreStep
from bndsl_grammar.diagnostics import counted, error

if TYPE_CHECKING:
    from bndsl.steps.group_tables import LevelTable
    from bndsl_compiler.exact.learning.api import Identification

UNTESTED = "Too many parameters depend on unknown values to test which of them the data identifies"


class _Sum(NamedTuple):
    """The log likelihood of one batch of rows."""

    loglik: float
    approximate: str
    error: float | None
    impossible: int
    place: str  # of the first impossible row


def score(model: ModelState, data: Data) -> Score:
    model = at_means(model, "score")
    model.require_values()
    if model.network.grouped:
        return Score(model, data, *_grouped_sum(model.network, model.program.parameters, data.rows)).noted(
            Caveats(model, targets=())
        )
    work, source = partial(_sum, model.network, model.program.parameters), data.source
    sums = [work(source)] if isinstance(source, Rows) else list(source.map(work))
    if impossible := sum(part.impossible for part in sums):
        others = f", and so for {counted(impossible - 1, 'other')}" if impossible > 1 else ""
        hint = "`bndsl predict` gives the reason for each such row." + zero_rate_hint(model.network)
        place = next(part.place for part in sums if part.impossible)
        raise error(
            f"this row is impossible under the model, or so far out that precision is lost{others}",
            hint=hint,
            place=place,
        )
    result = Score(model, data, sum(part.loglik for part in sums), *approximation_of(sums))
    return result.noted(Caveats(model, rows=source if isinstance(source, Rows) else None, targets=()))


def approximation_of(parts: Sequence[_Sum | RowMarginals | GroupedLoglik]) -> tuple[str, float | None]:
    """Return the method and the error estimate of a sum over independent parts of a table."""
    errors = [part.error for part in parts if part.error is not None]
    return reduce(cruder, (part.approximate for part in parts), ""), math.hypot(*errors) if errors else None


def identification(model: ModelState, data: Data) -> Identification:
    from bndsl_compiler.exact.learning.api import identify

    with steady_sums(data.count):
        return identify(model.network, model.program.parameters, data.source)


def _sum(network: Network, parameters: Parameters, rows: Rows) -> _Sum:
    with steady_sums(rows.count):
        found = row_logliks(network, parameters, rows)
        logliks, how = found.logliks, (found.approximate, found.error)
        if (impossible := np.flatnonzero(np.isneginf(logliks))).size:
            return _Sum(-math.inf, *how, impossible.size, rows.place(impossible[0]))
        return _Sum(float(logliks.sum() if rows.weights is None else logliks @ rows.weights), *how, 0, "")


def _grouped_sum(network: Network, parameters: Parameters, rows: Rows) -> GroupedLoglik:
    from bndsl_compiler.exact.groups.api import grouped_loglik

    with steady_sums(rows.count):
        found = grouped_loglik(network, parameters, rows)
    if not found.loglik > -math.inf:
        hint = "A row has a probability of 0, or the rows of one level contradict each other."
        raise error("this table is impossible under the model", hint=hint + zero_rate_hint(network))
    return found


class ByLevel:
    """The part of a result that shows each level of the groups."""

    model: ModelState
    data: Data

    @cached_property
    def groups(self) -> dict[str, LevelTable]:
        """For each unobserved variable of a group, by name, its posterior in every level. It is found on first use."""
        if not self.model.network.grouped:
            return {}
        from bndsl.steps.group_tables import level_tables

        with steady_sums(self.data.count):
            return level_tables(self.model.network, self.model.program.parameters, self.data.rows)

    def _groups_entry(self) -> dict[str, Any]:
        entries = {name: table.entry() for name, table in self.groups.items()}
        return {"groups": entries} if self.model.network.grouped else {}

    def _group_blocks(self) -> list[Block]:
        return [block for table in self.groups.values() for block in table.blocks()]

    def _group_panels(self) -> list[Panel]:
        return [panel for table in self.groups.values() for panel in table.panels()]


def _figure(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 1e12 else number(value)


@dataclass(eq=False, repr=False)
class Score(Result, ByLevel):
    """The result of `score`.

    Attributes:
        loglik: The log likelihood of the data.
        approximate: The name of the approximation used, or an empty string if the value is exact.
        error_estimate: That approximation's estimate of the error in the log likelihood, if it has one.
    """

    model: ModelState
    data: Data
    loglik: float
    approximate: str
    error_estimate: float | None = None
    keyword = "score"

    @property
    def free_parameters(self) -> int:
        """The number of free parameters that the data identifies."""
        return self._identification.count

    @cached_property
    def _identification(self) -> Identification:
        return identification(self.model, self.data)

    @property
    def aic(self) -> float:
        """The Akaike information criterion. Lower is better."""
        return 2 * self.free_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. Lower is better."""
        return math.log(self.data.source.total_weight) * self.free_parameters - 2 * self.loglik

    def own_notes(self) -> list[str]:
        return self.data.notes

    def entry(self) -> dict[str, Any]:
        entry = {key: getattr(self, key) for key in ("loglik", "aic", "bic", "free_parameters")}
        entry["identification_tested"] = self._identification.tested
        entry |= {"rows": self.data.count, "approximate": self.approximate or None, **self._groups_entry()}
        return entry | ({"error_estimate": self.error_estimate} if self.approximate else {})

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        figures = {"log likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}
        estimates = verdict.estimates if verdict else {}
        rows = [
            [name, _figure(value), _figure(estimates[name, ""].value) if (name, "") in estimates else ""]
            for name, value in figures.items()
        ]
        grid = Grid("lrr", ("", "approximate" if self.approximate else "exact", "NumPyro") if estimates else (), rows)
        tested = self._identification.tested
        kind, caveat = ("identified", "") if tested else ("free", f" {UNTESTED}, so all of them were counted.")
        summary = f"{self.data.summary}; {counted(self.free_parameters, f'{kind} parameter')}.{caveat}"
        approximate = [Text(f"Approximate: by {self.approximate}.", "inconclusive")] if self.approximate else []
        return [
            grid,
            *approximate,
            *notes([f"{summary} Lower AIC and BIC are better.", *self.data.notes]),
            *self._group_blocks(),
        ]

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        return self._group_panels()

    def columns(self) -> Mapping[str, Any]:
        return {key: [value] for key, value in self.entry().items() if key != "groups"}

    @property
    def problem(self) -> Problem:
        return Problem(self.model, ScoreStep(), self.data)
