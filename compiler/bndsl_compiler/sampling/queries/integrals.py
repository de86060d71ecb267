"""Posterior expectations to a small relative error, each as the ratio of two integrals with a proposal of its own.

Draws from the posterior seldom meet a rare event, or the far tail that makes up a large variance. A sampler that is
adapted to the posterior times the quantity does (Rainforth and others, 2020).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.sampling.queries.adaptation import adapted_proposal, effective_share
from bndsl_compiler.sampling.queries.importance import IMPOSSIBLE_RANK, ImportanceSampler, ImportanceWeights
from bndsl_compiler.sampling.queries.lattice import POINTS, REPLICATES, relative_weights, replicates
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_REPLICATES = 64
_FINE_ERROR, _ROUGH_ERROR = 0.0015, 0.01  # relative
_LEAST_SIZE = 1000  # the effective sample size
_SPARE_SHARE = 0.2  # of the work, which may go to more precision than is needed
_MOST_WORK = 1e10  # array elements, for all the integrals of one question
_DRAWS_TO_ADAPT, _WORK_OF_A_DRAW = 2**16, 500  # roughly, beyond what the model itself takes


class _Integral(NamedTuple):
    rank: int  # as of an importance weight
    log_value: float
    error: float  # relative


@dataclass(eq=False)
class Integrals:
    posterior: ImportanceSampler
    rng: np.random.Generator
    budget: float = _MOST_WORK

    @property
    def has_time(self) -> bool:
        return self.budget > (1 - _SPARE_SHARE) * _MOST_WORK

    def expectation(self, weighted: QueryProblem) -> tuple[float, float]:
        """Return the posterior mean of the factors that `weighted` adds to the question, and its standard error."""
        self._spend(self.posterior, _DRAWS_TO_ADAPT)
        top, bottom = self._integral(ImportanceSampler(weighted, adapted_proposal(weighted, self.rng))), self._evidence
        if top.rank > bottom.rank:
            return 0.0, 0.0
        if top.rank < bottom.rank or top.log_value - bottom.log_value > 700:
            raise Unchecked("importance sampling does not converge")
        value = math.exp(top.log_value - bottom.log_value)
        return value, value * math.hypot(top.error, bottom.error)

    @cached_property
    def _evidence(self) -> _Integral:
        return self._integral(self.posterior)

    def _integral(self, sampler: ImportanceSampler) -> _Integral:
        parts: list[ImportanceWeights] = []
        count, error = 0, math.inf
        while count < _MOST_REPLICATES and error > (_FINE_ERROR if self.has_time else _ROUGH_ERROR):
            more = max(count, REPLICATES)
            self._spend(sampler, more * POINTS)
            parts += [batch.weights for batch in replicates(sampler, more, self.rng)]
            rank, peak, weights = relative_weights(ImportanceWeights.joined(parts))
            if rank >= IMPOSSIBLE_RANK:
                return _Integral(IMPOSSIBLE_RANK, -math.inf, 0.0)
            means, count = weights.mean(axis=1), len(weights)
            error = float(means.std(ddof=1) / means.mean()) / math.sqrt(count)
        if not weights.size * effective_share(weights) >= _LEAST_SIZE:
            raise Unchecked("importance sampling does not converge")
        return _Integral(rank, peak + math.log(means.mean()), error)

    def _spend(self, sampler: ImportanceSampler, draws: int) -> None:
        self.budget -= sampler.work(draws) + _WORK_OF_A_DRAW * draws
        if self.budget < 0:
            raise Unchecked("sampling for each of so many numbers would take too long")
