"""The rows' share of Newton's method for a multinomial logistic regression."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions.categorical import Logistic, Softmax
from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.likelihood_rows import Batch, LikelihoodData
from bndsl_compiler.ir.parameters import Floats, Parameters


class SoftmaxRegression(GLMRegression):
    """It has a predictor for each state, and all have the same columns."""

    def __init__(self, design: Design, data: LikelihoodData) -> None:
        super().__init__(design, data)
        first = int(design.active[:, 0].argmax())  # the states after any anchored one are learned
        self._states = slice(
            first - design.layout.size, None
        )  # from the end, since a logistic has no row for its first
        self._binary = (first, design.layout.size) == (1, 2)
        self._family = Logistic() if self._binary else Softmax()

    def start(self, parameters: Parameters, fresh: bool) -> Floats:
        """Return the coefficients with 0 at an anchored state."""
        coefficients = super().start(parameters, fresh)
        return coefficients if self.design.active[0, 0] else coefficients - coefficients[:, :1]

    def _loglik(self, parameters: Parameters) -> float:
        coefficients = self.standardised(parameters)
        logs = ((batch, self._family.log_prob(*self._arguments(batch, coefficients))) for batch in self.batches())
        return float(sum(np.vdot(batch.weights, own) for batch, own in logs))

    def _typical_predictors(self, coefficients: Floats) -> Floats:
        totals = np.zeros(coefficients.shape[:2])
        for batch in self.batches():
            totals[batch.places] += np.vecdot(batch.response, batch.weights)
        logs = np.log(np.where(totals > 0, totals / self.count[:, None], 1.0))
        return logs - logs[:, :1]

    def _add_batch(self, batch: Batch, coefficients: Floats, gradient: Floats, information: Floats) -> float:
        places, weights, learned = batch.places, batch.weights, self._states
        columns = batch.columns if self._learned.all() else batch.columns[:, np.append(True, self._learned)]
        cells, width, side = *columns.shape[:2], gradient.shape[1]
        logs, score, diagonal, rank_one = self._family.expansion(*self._arguments(batch, coefficients))
        gradient[places] += ((weights * score[:, learned]) @ columns.mT).reshape(cells, side)
        if rank_one is not None:
            products = (rank_one[:, learned] * np.sqrt(weights))[:, :, None] * columns[:, None]
            products = products.reshape(cells, side, -1)
            information[places] -= products @ products.mT
        row_weights = diagonal[:, learned] * weights
        for state in range(side // width):
            span = slice(state * width, (state + 1) * width)
            information[places, span, span] += (columns * row_weights[:, state, None]) @ columns.mT
        return float(np.vdot(weights, logs))

    def _arguments(self, batch: Batch, coefficients: Floats) -> tuple[Floats, Floats]:
        """Return the family's linear predictor and response, (cells, size, rows)."""
        own = coefficients[batch.places]
        eta = (own[:, 1:] - own[:, :1] if self._binary else own) @ batch.columns
        return eta, batch.response[:, -eta.shape[1] :]
