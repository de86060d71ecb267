"""The log likelihood of a Gaussian network as a function of its coordinates, with its gradient and information."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels import kalman_score as kernels
from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.m_step.variances import covariances, free_pattern, in_whole_blocks
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score, Unsuitable
from bndsl_compiler.exact.learning.scoring.static import StaticScore
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows

# The filter's work grows with the coordinates and an E step's does not, so a series with many must be short.
_FEW_COORDINATES, _MAX_OPERATIONS = 12, 5e7


class Likelihood(NamedTuple):
    coordinates: Coordinates
    score: Callable[[Floats], Score | None]  # of the numbers; None where an observation has no density


def gaussian_likelihood(maximiser: Maximiser, supplied: Parameters, rows: Rows) -> Likelihood | None:
    """Return the likelihood if the objective is just a Gaussian density whose derivatives are affordable."""
    network = maximiser.network
    if any(case.distribution.role is not LINEAR_GAUSSIAN for cases in network.nodes.values() for case in cases):
        return None
    if not maximiser.learned or any(p.prior or p.regularizer for p in maximiser.learned.values()):
        return None
    coordinates = Coordinates(maximiser, supplied)
    for name in coordinates.correlated & maximiser.learned.keys():
        parameter = network.parameters[name]
        if not in_whole_blocks(free_pattern(parameter), covariances(parameter, supplied[name])).all():
            return None
    with suppress(Unsuitable):
        equations = Equations(network, rows, coordinates)
        weights = np.ones(rows.count) if rows.weights is None else rows.weights
        score = _SeriesScore if network.dynamic else StaticScore
        return Likelihood(coordinates, score(equations, weights, coordinates))
    return None


class _SeriesScore:
    def __init__(self, equations: Equations, weights: Floats, coordinates: Coordinates) -> None:
        depths = np.zeros(equations.variables, dtype=np.int64)
        for parent, lag, *_ in equations.terms:
            if parent >= 0:
                depths[parent] = max(depths[parent], lag + 1)
        self._size, self._count = int(depths.sum()) + 1, coordinates.count + 1
        self._model = kernels.Model(
            np.array(equations.lines, dtype=np.int64),
            np.array(equations.terms, dtype=np.int64),
            np.array(equations.scales, dtype=float),
            coordinates.ids.astype(np.int64),
            np.column_stack([depths.cumsum() - depths, depths]),
            equations.steps.astype(np.int64),
            np.array(weights, dtype=float),
            np.array(equations.observed),
            np.array(equations.applies),
            np.array(equations.multipliers),
            np.array(equations.cells, dtype=np.int64),
        )
        observing = len(equations.observed) * (self._size**2 + self._count)
        self._operations = len(weights) * self._count * (observing + len(equations.terms) * self._size)
        if coordinates.count > _FEW_COORDINATES and self._operations > _MAX_OPERATIONS:
            raise Unsuitable

    def __call__(self, numbers: Floats) -> Score | None:
        size, count = self._size, self._count
        shapes = (size, count), (size, size, count), (size, count), (count,), (len(self._model.slots),)
        state, totals, lower = kernels.State(*map(np.zeros, shapes)), np.zeros(count), np.zeros((count - 1, count - 1))
        cancelled = run_kernel(2 * self._operations, kernels.kalman_score, self._model, numbers, state, totals, lower)
        if cancelled == np.inf:
            return None
        return Score(float(totals[0]), totals[1:], lambda: lower + lower.T - np.diag(lower.diagonal()), cancelled)
