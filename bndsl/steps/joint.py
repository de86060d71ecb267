"""The `joint` step: the joint posterior of several targets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bndsl.render.blocks import Block, Grid
from bndsl.render.distributions import probability_grid, probability_panel, probability_rows
from bndsl.render.marginals import Continuous
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.queries import QuestionResult, sampled_values
from bndsl.steps.result import as_columns
from bndsl.verification.record import Verdict
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.results import Joint


class JointPosterior(QuestionResult):
    """The result of `joint`: a table over the discrete targets, and a Gaussian mixture over the continuous ones."""

    kind = "joint"
    exact: Joint

    @property
    def states(self) -> dict[str, tuple[str, ...]]:
        """The states of each discrete target, which label the axes of `probs`."""
        return {t.label: states for t in self.question.targets if (states := self.network.variables[t.name].states)}

    @property
    def probs(self) -> Floats | None:
        """The joint probabilities, with an axis for each discrete target; or None if there is none."""
        return self.exact.probs

    @property
    def labelled_probs(self) -> dict[str, float]:
        """The entries of `probs`, by labels such as `"yes, no"`."""
        return {", ".join(states): p for *states, p in self._combinations()}

    @cached_property
    def continuous(self) -> Continuous | None:
        """The marginal of the continuous targets, stacked in one vector; or None if there is none."""
        labels: list[str] = []
        for target in self.question.targets:
            if not (variable := self.network.variables[target.name]).discrete:
                labels += target.labels(variable)
        return Continuous(self.exact.moments, tuple(labels), vector=True) if self.exact.moments else None

    @property
    def mean(self) -> Floats | None:
        """The mean of the continuous targets, shape (size,), or None."""
        return self.continuous.mean if self.continuous else None

    @property
    def cov(self) -> Floats | None:
        """The covariance of the continuous targets, shape (size, size), or None."""
        return self.continuous.cov if self.continuous else None

    def entry(self) -> dict[str, Any]:
        exact: dict[str, Any] = {"states": self.states, "probs": self.probs} if self.states else {}
        if self.continuous:
            exact |= {"components": self.continuous.labels, **self.continuous.to_dict()}
            exact |= {"mixture": None} if self.model.posterior else {}  # it has a component for each draw
        return self._entry(exact)

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        blocks: list[Block] = []
        sampled, subject = sampled_values(verdict), ", ".join(self.states)
        if self.states:
            probs = probability_rows(self.labelled_probs, subject, sampled)
            blocks.append(probability_grid([subject], probs, sampled, not self.exact.approximate))
        if self.continuous:
            labels, mean, cov = self.continuous.labels, self.continuous.mean, self.continuous.cov
            sds, titles = np.sqrt(np.diag(cov)), ("mean", "MCMC") if sampled else ("mean",)
            means = [(mean[i], sampled.get((label, "mean"), np.nan))[: len(titles)] for i, label in enumerate(labels)]
            rows = [
                (label, *(number(value, sds[i]) for value in means[i]), *map(number, cov[i], sds[i] * sds))
                for i, label in enumerate(labels)
            ]
            header = ("", *titles, *(f"cov {label}" for label in labels))
            blocks.append(Grid("l" + "r" * (len(header) - 1), header, rows))
        return blocks + self._closing(verdict)

    def columns(self) -> Mapping[str, Any]:
        """Return a row for each combination of states, and then one for each continuous component."""
        header = (*self.states, "prob") if self.states else ()
        rows = self._combinations() if self.states else []
        if self.continuous:
            labels, blanks = self.continuous.labels, (None,) * len(header)
            header += ("target", "mean", *(f"cov {label}" for label in labels))
            rows = [(*row, *(None,) * (len(header) - len(row))) for row in rows]
            moments = zip(labels, self.continuous.mean.tolist(), self.continuous.cov.tolist(), strict=True)
            rows += [(*blanks, label, mean, *covariances) for label, mean, covariances in moments]
        return as_columns(header, rows)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        if self.states:
            yield probability_panel(", ".join(self.states), self.labelled_probs)
        if self.continuous:
            yield from self.continuous.panels(self._continuous_draws(verdict))

    def _combinations(self) -> list[tuple[Any, ...]]:
        axes = list(self.states.values())
        entries = np.ndenumerate(np.asarray(self.probs))
        return [(*(states[i] for states, i in zip(axes, index, strict=True)), float(p)) for index, p in entries]
