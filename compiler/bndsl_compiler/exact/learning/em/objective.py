"""What the runs of one fit share: the M step, the E step, and the likelihood's own derivatives where there are any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Maximum, Problem
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.exact.learning.scoring.choice import likelihood_for_scoring
from bndsl_compiler.exact.learning.scoring.factors import FactorScore
from bndsl_compiler.exact.learning.scoring.search import Likelihood
from bndsl_compiler.exact.learning.source import EStep, RowSource
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats, Parameters


@dataclass(eq=False)
class Objective:
    """The log likelihood plus the log prior. Each part is planned once, and only if it is used."""

    maximiser: Maximiser
    supplied: Parameters
    source: RowSource

    @cached_property
    def e_step(self) -> EStep:
        return self.source.expectation(self.maximiser.network)

    @cached_property
    def likelihood(self) -> Likelihood | None:
        """None unless Fisher scoring is the optimiser."""
        return likelihood_for_scoring(self.maximiser, self.supplied, self.source)

    @property
    def factors(self) -> FactorScore | None:
        """The likelihood, if it is that of a factor analysis with its weights profiled out."""
        return self.likelihood.score if self.likelihood and isinstance(self.likelihood.score, FactorScore) else None


class Point:
    """Parameter values. Whatever else is asked of them is computed on first use."""

    def __init__(
        self, objective: Objective, values: Parameters | Callable[[], Parameters], maximum: Maximum | None = None
    ) -> None:
        self._objective, self._values = objective, values
        self.m_step: Maximum | None = None  # the M step from this point, once a run has taken it
        self.vanishing: list[tuple[str, int, Floats]] | None = None  # the parts of covariances that are best at 0
        self.sign_notes: list[Note] | None = None  # if the optimiser has chosen the signs of the hidden variables
        if maximum:
            self.maximum = maximum

    @cached_property
    def parameters(self) -> Parameters:
        return self._values() if callable(self._values) else self._values

    @cached_property
    def statistics(self) -> Statistics:
        """The expected sufficient statistics."""
        return self._objective.e_step(self.parameters)

    @cached_property
    def problem(self) -> Problem:
        return self._objective.maximiser.problem(self.statistics)

    @cached_property
    def objective(self) -> float:
        return self.statistics.objective + log_prior(self._objective.maximiser.network, self.parameters)

    @cached_property
    def maximum(self) -> Maximum:
        """These parameters, with the diagnostics of the M step that produced them, or else of one from here."""
        self.m_step = self._objective.maximiser.step(self.problem, self.parameters, expected=True)
        return replace(self.m_step, parameters=dict(self.parameters), collapsed={})
