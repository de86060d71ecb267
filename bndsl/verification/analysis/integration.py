"""How far the numbers of a decision may differ where its tables are integrated numerically."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.agreement import stated_error
from bndsl.verification.answer import Answer
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.sampling.summation.diagrams import Diagram, Policy, StrategyValue
from bndsl_compiler.sampling.summation.simulation import simulation_error

_Select = Callable[[StrategyValue], Floats]

_LEAST_ERROR = 5e-6  # of a probability, by the exact engine's quadrature
_MISSED = 1e-4  # the share of an expectation that may lie where no point fell
_ROUGH = 0.02  # an error that no longer counts as a check: of a probability, or of the utilities' span
_NOTHING = Answer(None)


class IntegrationErrors:
    """Bounds on errors, which are all 0 for a diagram in closed form. A part whose bound is wide becomes unchecked."""

    def __init__(self, diagram: Diagram, answer: Answer, evaluate: Callable[[Diagram], StrategyValue] | None = None):
        self.diagram = diagram
        self.replicates = [evaluate(own) for own in diagram.replicates] if evaluate else []
        self._admitted = max(stated_error(answer), _LEAST_ERROR) if diagram.estimates else 0.0
        # A constant added to the utilities adds no error.
        self._scale = diagram.span + diagram.integrated if diagram.estimates else 0.0

    def of_strategy(self, policies: Mapping[str, Policy], part: Answer = _NOTHING) -> float:
        values = np.array([own.value(policies) for own in self.diagram.replicates] or [0.0])
        error = float(simulation_error(values, 0.0)) + _MISSED * self._scale
        _require_close(part, error > self._widest)
        return error + self._admitted * self._scale

    def of_chances(self, chances: _Select, part: Answer) -> Floats:
        found, error = self._estimate(chances, _MISSED)
        _require_close(part, error > _ROUGH * found + self._admitted)
        return error + self._admitted

    def of_options(self, chances: _Select, utilities: _Select, part: Answer = _NOTHING) -> Floats:
        """Bound the utility of each option in each situation. It is unbounded where too few points met that."""
        if not self.replicates:
            return np.zeros(1)
        (chance, chance_error), (found, error) = self._estimate(chances, _MISSED), self._estimate(utilities, 0.0)
        met = (chance_error < chance)[..., None]
        error = np.where(met, error + _MISSED * self._scale, np.inf)
        _require_close(part, (error > self._widest) & ~np.isnan(part.numbers(found.shape)))
        return error + self._admitted * self._scale / np.where(met, chance[..., None], 1)

    @property
    def _widest(self) -> float:
        return _ROUGH * (self.diagram.span or self._scale)

    def _estimate(self, select: _Select, missed: float) -> tuple[Floats, Floats]:
        values = np.array([select(own) for own in self.replicates] or [np.zeros(())])
        return values.mean(axis=0), simulation_error(values, missed)


def _require_close(part: Answer, rough: ArrayLike) -> None:
    if np.any(rough):
        part.unchecked("NumPyro could integrate the tables only roughly")
