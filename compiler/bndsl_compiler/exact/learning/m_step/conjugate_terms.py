"""What tables, Gaussians and priors say of a probability or a variance that Newton's method must maximise."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.m_step.scales import unconstrained
from bndsl_compiler.ir.parameters import Floats, Ints, Kind, Parameter, Parameters


class ConjugateTerms:
    """The terms a·log(1 - p) + b·log p of a probability, or -(a·log v + b/v) / 2 of a variance, for each cell.

    Tied cells each hold the sum of all.
    """

    def __init__(self, parameter: Parameter, ids: Ints, a: Floats, b: Floats) -> None:
        numbers, first = np.unique(ids, return_index=True)
        kept = (numbers >= 0) & (a.ravel()[first] + b.ravel()[first] > 0)
        self.parameter, self.ids, self._entries = parameter, numbers[kept], first[kept]
        self._a, self._b = a.ravel()[self._entries], b.ravel()[self._entries]

    def block_ids(self) -> tuple[Ints, int]:
        return self.ids[:, None], 1

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        _, gradient, information = self._expansion(parameters)
        weights = np.sqrt(np.maximum(information, 1e-12 * self._a))
        return weights, gradient / weights

    def loss(self, parameters: Parameters) -> float:
        return -float(self._expansion(parameters)[0].sum())

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        return self.ids, *self._expansion(parameters)[1:]

    def _expansion(self, parameters: Parameters) -> tuple[Floats, Floats, Floats]:
        kind, a, b = self.parameter.kind, self._a, self._b
        position = unconstrained(kind, parameters[self.parameter.name].ravel()[self._entries])
        if kind is Kind.PROBABILITY:
            p = 1 / (1 + np.exp(-position))
            return b * position - (a + b) * np.logaddexp(0, position), b - (a + b) * p, (a + b) * p * (1 - p)
        squares = b * np.exp(-position) / 2
        return -a * position / 2 - squares, squares - a / 2, squares
