"""Importance sampling on randomly shifted lattices (L'Ecuyer and Lemieux, 2000).

Each replicate is unbiased, and in few dimensions its error is far below that of as many independent draws.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

import numpy as np
from scipy.special import gammaincinv, ndtri

from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.sampling.queries.adaptation import effective_share
from bndsl_compiler.sampling.queries.importance import IMPOSSIBLE_RANK, Batch, ImportanceSampler, ImportanceWeights
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.unchecked import Unchecked

REPLICATES, POINTS = 16, 2039

_GENERATOR = 1487  # of Korobov's rule with that many points
_COPIES = 4  # of each point, on average, so that resampling adds little error
_LEAST_SHARE = 0.1  # the effective sample size, over the number of points


def replicates(sampler: ImportanceSampler, count: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Yield the weighted points of `count` replicates, one replicate after another."""
    shifts = rng.integers(2**63)
    for start in range(0, count * POINTS, sampler.batch_size):
        numbers = np.arange(start, min(start + sampler.batch_size, count * POINTS))
        points = _Points(numbers, count, np.random.default_rng(shifts))
        yield Batch(sampler, len(numbers), cast(np.random.Generator, points))


def lattice_runs(sampler: ImportanceSampler, rng: np.random.Generator, count: int = REPLICATES) -> Iterator[Run]:
    """Yield replicates that are resampled to equal weights, in the place of chains, and then twice as many."""
    batches: list[tuple[ImportanceWeights, dict[str, Floats]]] = []
    while True:
        for batch in replicates(sampler, count, rng):
            batches.append((batch.weights, {name: batch.column(name) for name in sampler.problem.names}))
        rank, peak, weights = relative_weights(ImportanceWeights.joined(own for own, _ in batches))
        count, means, share = len(weights), weights.mean(axis=1), effective_share(weights)
        if rank >= IMPOSSIBLE_RANK or not (share >= _LEAST_SHARE and means.all()):
            raise Unchecked("importance sampling does not converge")
        length = _COPIES * POINTS
        levels = (np.arange(count * length).reshape(count, length) + rng.random((count, 1))) / length
        index = (weights / (POINTS * means[:, None])).cumsum().searchsorted(levels).clip(max=weights.size - 1)
        draws = {name: np.concatenate([own[name] for _, own in batches])[index] for name in sampler.problem.names}
        yield Run(draws, length, peak + np.log(means.mean()) + means / means.mean() - 1, share)


def relative_weights(weights: ImportanceWeights) -> tuple[int, float, Floats]:
    """Return the lowest rank, its largest log weight, and the weights over that, of shape (replicates, points)."""
    rank, logs = weights.at_lowest_rank()
    return rank, float(logs.max()), np.exp(logs - logs.max()).reshape(-1, POINTS)


class _Points:
    """Stands in for a random generator. Each column that is asked for is the lattice's next coordinate."""

    def __init__(self, numbers: Ints, count: int, rng: np.random.Generator) -> None:
        self._replicates, self._coordinate = np.divmod(numbers, POINTS)
        self._count, self._rng = count, rng

    def random(self, shape: int | tuple[int, int]) -> Floats:
        found = np.empty(shape)
        for column in found.reshape(len(found), -1).T:
            shifted = (self._coordinate / POINTS + self._rng.random(self._count)[self._replicates]) % 1
            column[:] = 1 - abs(2 * shifted - 1)  # folding makes the integrand periodic
            self._coordinate = self._coordinate * _GENERATOR % POINTS
        return found.clip(2.0**-53, 1 - 2.0**-53)

    def standard_normal(self, shape: tuple[int, int]) -> Floats:
        return ndtri(self.random(shape))

    def chisquare(self, df: int, shape: tuple[int, int]) -> Floats:
        return 2 * gammaincinv(df / 2, self.random(shape))
