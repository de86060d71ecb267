"""The log likelihood of a Gaussian series, with its gradient and its Fisher information, from one Kalman filter."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.kernels import kalman_score as kernels
from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score
from bndsl_compiler.ir.parameters import Floats


class SeriesScore:
    def __init__(self, equations: Equations, weights: Floats, coordinates: Coordinates) -> None:
        depths = np.zeros(equations.variables, dtype=np.int64)  # how many values of each variable the state keeps
        for parent, lag, *_ in equations.terms:
            if parent >= 0:
                depths[parent] = max(depths[parent], lag + 1)
        self._size = int(depths.sum()) + 1  # of the state, with its spare place
        self._count = coordinates.count + 1  # a value and its derivatives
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
        self.operations = len(weights) * self._count * (observing + len(equations.terms) * self._size)

    def __call__(self, numbers: Floats) -> Score | None:
        size, count = self._size, self._count
        state = kernels.State(
            mean=np.zeros((size, count)),
            cov=np.zeros((size, size, count)),
            row=np.zeros((size, count)),
            gain=np.zeros(count),
            peaks=np.zeros(len(self._model.slots)),
        )
        totals, lower = np.zeros(count), np.zeros((count - 1, count - 1))
        cancelled = run_kernel(2 * self.operations, kernels.kalman_score, self._model, numbers, state, totals, lower)
        if cancelled == np.inf:
            return None
        return Score(float(totals[0]), totals[1:], lambda: lower + lower.T - np.diag(lower.diagonal()), cancelled)
