"""Limited-memory BFGS on top of any approximation to the inverse Hessian.

EM's own step is one such approximation (Jamshidian and Jennrich, 1997), and Fisher scoring's is another. Both are
invariant to the units of the data, and so the corrected steps are too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats

_MEMORY = 50


class Secants:
    """The latest steps, with the two loops of L-BFGS written as products (Byrd, Nocedal and Schnabel, 1994).

    Each change is a stack of vectors: a step, the fall in the gradient along it, and any others that the caller keeps.
    """

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.changes = np.zeros((0, 2, 0))  # (steps, vectors, coordinates)
        self._inverse = np.zeros((0, 0))  # of the upper triangle of the steps' products with the falls

    def __len__(self) -> int:
        return len(self.changes)

    def add(self, change: Floats) -> None:
        """Record a change, unless it shows no curvature."""
        if not (product := float(change[0] @ change[1])) > 0:
            return
        first = 1 if len(self) == self._memory else 0  # a full memory drops its oldest step
        changes = np.concatenate([self.changes[first:], change[None]]) if len(self) else change[None]
        inverse = np.zeros((len(changes), len(changes)))
        inverse[:-1, :-1] = self._inverse[first:, first:]
        inverse[-1, -1] = 1 / product
        inverse[:-1, -1] = inverse[:-1, :-1] @ (changes[:-1, 0] @ change[1]) / -product
        self.changes, self._inverse = changes, inverse

    def weights(self, gradient: Floats) -> Floats:
        """Return the first loop's weights. The gradient less these multiples of the falls is to be preconditioned."""
        return self._inverse @ (self.changes[:, 0] @ gradient)

    def corrected(self, preconditioned: Floats, weights: Floats) -> Floats:
        """Return the direction, by the second loop."""
        rest = weights / self._inverse.diagonal() - self.changes[:, 1] @ preconditioned
        return preconditioned + rest @ self._inverse @ self.changes[:, 0]


class Iterate(NamedTuple):
    """A point of EM's search. Each field has shape (coordinates,)."""

    position: Floats
    gradient: Floats
    em_step: Floats  # approximately the gradient times the inverse of the complete-data information


class QuasiNewton:
    def __init__(self) -> None:
        self._last: Floats | None = None
        self.reset()

    def direction(self, current: Iterate) -> Floats:
        """Return an ascent direction, with the EM step as the preconditioned gradient."""
        secants, last = self._secants, self._last
        # With the position negated, one subtraction gives the step and the falls in the other two.
        self._last = np.array(current) * [[-1.0], [1.0], [1.0]]
        if last is not None:
            secants.add(last - self._last)
        if len(secants):
            weights = secants.weights(current.gradient)
            direction = secants.corrected(current.em_step - weights @ secants.changes[:, 2], weights)
            if direction @ current.gradient > 0:
                return direction
            self.reset()
        return current.em_step

    def reset(self) -> None:
        self._secants = Secants(_MEMORY)
