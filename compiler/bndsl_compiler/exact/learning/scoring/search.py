"""Fisher scoring with bounds on the variances, a backtracking line search and Levenberg-Marquardt damping.

Scoring converges only linearly, since the information is not the Hessian. So near a maximum, BFGS updates correct it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.scoring.equations import Score
from bndsl_compiler.exact.learning.scoring.likelihood import Likelihood
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters

_MOST_CANCELLED = 1e13  # beyond this, a score has too few digits to steer by
_MOST_STEPS, _MOST_DAMPING = 300, 1e4
_REDUNDANT = 1e-11  # the share of a coordinate's information that the others leave unexplained
_FLOOR = 1e-8  # in standard errors: a variance whose best value is 0 stops here
_NEAR = 2.0  # the predicted gain below which the log likelihood is taken to be nearly quadratic
_FEW = 50  # coordinates, whose information is cheap enough to compute in every step


class Stalled(Exception):
    """Scoring finds no regular maximum from this start."""


class _Curvature(NamedTuple):
    information: Floats  # scaled to a unit diagonal
    scales: Floats  # about 1 / standard error
    held: Flags  # the variances that are at their bounds
    moving: Ints
    factor: Floats


class Scoring:
    """The search from one start. `predicted` is the rise in the log likelihood that the next step should bring."""

    def __init__(self, likelihood: Likelihood, start: Parameters) -> None:
        self.coordinates, self._score_of = likelihood
        self.numbers = self.coordinates.numbers_of(start)
        self._position, self._positive = self.coordinates.position(self.numbers), self.coordinates.positive
        if not ((self._position[self._positive] > 0).all() and (score := self._evaluate(self.numbers))):
            raise Stalled
        self.score, self._steps, self._damping = score, 0, 0.0
        self._changes: list[tuple[Floats, Floats, float]] = []  # steps, the falls in the gradient, and their products
        self._kept = np.full(len(self._position), 0.1)  # the share of each variance that a step must keep
        self._plan(np.zeros(len(self._position), dtype=bool))

    @property
    def rounding(self) -> float:
        """Return roughly the rounding error of the log likelihood."""
        return 1e-15 * (self.score.cancelled + 4 * abs(self.score.loglik))

    @property
    def singular(self) -> bool:
        """Return whether some direction has no information, as when a parameter is not identified."""
        return len(self._curvature.moving) + int(self._curvature.held.sum()) < len(self._position)

    @property
    def vanishing(self) -> Flags:
        """Flag the variances whose best value is 0."""
        return self._curvature.held & (self._position * self._curvature.scales < 1e-2)

    def settled(self, gain: float) -> bool:
        """Return whether no step can gain this much. A damped step says nothing of that."""
        return not self._damping and self.predicted < max(gain, 1e-14 * self.score.cancelled * self.rounding)

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or self._damping > _MOST_DAMPING:
            raise Stalled
        before, length = self.score, 1.0
        slope = float(before.gradient @ self._direction)
        for _ in range(12):
            numbers = self.coordinates.moved(self.numbers, position := self._position + length * self._direction)
            score = self._evaluate(numbers)
            gain = score.loglik - before.loglik if score else -math.inf
            if score and gain >= 0.05 * length * slope - self.rounding:
                break
            length *= min(max(0.1, 0.5 / (1 - gain / (length * slope))), 0.5) if slope > 0 else 0.1
        else:
            raise Stalled
        move, fall = position - self._position, before.gradient - score.gradient
        self.numbers, self._position, self.score = numbers, position, score
        held, near = self._curvature.held, self.predicted < _NEAR
        if length < 0.3:
            self._damping, self._changes = max(30 * self._damping, 1e-6), []
        elif length == 1:
            self._damping = self._damping / 10 if self._damping > 1e-7 else 0.0
        if near and (product := float(move @ fall)) > 0:
            self._changes = [*self._changes[-9:], (move, fall, product)]
        else:
            self._changes = []
        self._kept = np.where(held & (length == 1), np.maximum(self._kept**2, 1e-4), 0.1)
        if self._changes and length == 1 and len(move) > _FEW and not self._damping and self._aim():
            return
        self._plan(held)

    def _evaluate(self, numbers: Floats) -> Score | None:
        score = self._score_of(numbers)
        sound = score and score.cancelled < _MOST_CANCELLED and math.isfinite(score.loglik + score.gradient.sum())
        return score if sound else None

    def _plan(self, held: Flags) -> None:
        """Maximise the quadratic model within the bounds by the active-set method, starting from the `held` ones."""
        information = self.score.information()
        scales = np.sqrt(information.diagonal())
        scales = np.where(scales > 0, scales, 1.0)
        information /= scales
        information /= scales[:, None]
        for attempt in range(20):
            self._curvature = _Curvature(information, scales, held, *self._factor(information, held))
            if self._aim(release=attempt < 4):
                return
            held, self._changes = self._wanted, []
        raise Stalled

    def _factor(self, information: Floats, held: Flags) -> tuple[Ints, Floats]:
        """Return the coordinates that move, and their Cholesky factor. Pivoting leaves out any that are redundant."""
        from scipy.linalg.lapack import dpstrf

        matrix = information.copy()
        matrix.ravel()[:: len(matrix) + 1] += self._damping
        matrix[held], matrix[:, held] = 0.0, 0.0
        factor, order, rank, _ = dpstrf(matrix.T, _REDUNDANT, lower=True, overwrite_a=True)
        return order[:rank] - 1, np.asfortranarray(factor[:rank, :rank])

    def _aim(self, release: bool = True) -> bool:
        """Set the direction by the two-loop recursion. Return False if other variances should be held."""
        from scipy.linalg.lapack import dpotrs

        information, scales, held, moving, factor = self._curvature
        position, gradient, free = self._position, self.score.gradient, ~held
        least = np.maximum(self._kept * position, np.minimum(position, _FLOOR / scales)) - position
        forced = least * held
        rest = (gradient - scales * (information[:, held] @ (scales * least)[held])) * free
        weights = []
        for move, fall, product in reversed(self._changes):
            weights.append(move @ rest / product)
            rest -= weights[-1] * fall * free
        direction = np.zeros(len(rest))
        if len(moving):
            direction[moving] = dpotrs(factor, (rest / scales)[moving], lower=True)[0] / scales[moving]
        for move, fall, product in self._changes:
            direction += (weights.pop() - fall @ direction / product) * move * free
        self._direction = direction = direction + forced
        pressed = gradient[held] < scales[held] * (information[held] @ (scales * direction))
        self._wanted = self._positive & (direction < least)
        self._wanted[held] = pressed | (not release)
        self.predicted = abs(float(gradient @ direction)) / 2
        return bool((self._wanted == held).all())
