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
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.unchecked import Unchecked

_DRAWS, _MOST_DRAWS = 2**13, 2**17
_WANTED_SIZE, _LEAST_SIZE = 10_000, 1000  # effective sample sizes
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
        drawn, size = 0, 0.0
        while size < _WANTED_SIZE and drawn < _MOST_DRAWS:
            self._spend(sampler, more := max(drawn, _DRAWS))
            parts += [batch.weights for batch in sampler.batches(more, self.rng)]
            weights, drawn = ImportanceWeights.joined(parts), drawn + more
            if (rank := int(weights.ranks.min())) >= IMPOSSIBLE_RANK:
                return _Integral(IMPOSSIBLE_RANK, -math.inf, 0.0)
            logs = np.where(weights.ranks == rank, weights.logs, -np.inf)
            relative = np.exp(logs - logs.max())
            size = drawn * effective_share(relative)
        if not size >= _LEAST_SIZE:
            raise Unchecked("importance sampling does not converge")
        return _Integral(rank, logs.max() + math.log(relative.mean()), math.sqrt(max(0, 1 / size - 1 / drawn)))

    def _spend(self, sampler: ImportanceSampler, draws: int) -> None:
        self.budget -= sampler.work(draws) + _WORK_OF_A_DRAW * draws
        if self.budget < 0:
            raise Unchecked("sampling for each of so many numbers would take too long")
