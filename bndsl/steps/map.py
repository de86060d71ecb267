"""The `map` step: the most probable states of several discrete targets (marginal MAP)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from bndsl.render.blocks import Block, Grid, Text
from bndsl.render.distributions import probability_panel, probability_rows
from bndsl.render.plots.panel import Panel
from bndsl.steps.queries import QuestionResult, sampled_values
from bndsl.steps.result import as_columns
from bndsl.verification.record import Verdict
from bndsl_compiler.ir.results import Explanation


class MostProbable(QuestionResult):
    """The result of `map`: the jointly most probable states of the targets."""

    kind = "map"
    exact: Explanation

    @property
    def states(self) -> dict[str, str]:
        """The state of each target, by name."""
        return {name: (self.network.variables[name].states or ())[i] for name, i in self.exact.states.items()}

    @property
    def prob(self) -> float:
        """The joint probability of those states, given the evidence."""
        return self.exact.prob

    def entry(self) -> dict[str, Any]:
        return self._entry({"states": self.states, "prob": self.prob})

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        sampled, states = sampled_values(verdict), ", ".join(self.states.values())
        (_, *together), *_ = probability_rows({states: self.prob}, ", ".join(self.states), sampled)
        rows = [*self.states.items(), (Text("together", "quiet"), *together)]
        title = "approximate" if self.exact.approximate else "exact"
        grid = Grid("llrl", ("", title, "MCMC", ""), rows) if sampled else Grid("lll", (), rows)
        return [grid, *self._closing(verdict)]

    def columns(self) -> Mapping[str, Any]:
        return as_columns(("target", "state"), list(self.states.items()))

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        probs = {", ".join(self.states.values()): self.prob, "all others": 1 - self.prob}
        return [probability_panel(", ".join(self.states), probs)]
