"""Fisher scoring with bounds on the variances, a line search and Levenberg-Marquardt damping.

Scoring converges only linearly, since the information is not the Hessian. So near a maximum, BFGS updates correct it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.em.quasi_newton import Secants
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Score
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters

_MOST_CANCELLED = 1e13  # beyond this, a score has too few digits to steer by
_MOST_STEPS, _MOST_DAMPING, _MEMORY = 300, 1e4, 10
_REDUNDANT = 1e-11  # the share of a coordinate's information that the others leave unexplained
_FLOOR = 1e-8  # in standard errors: a variance whose best value is 0 stops here
_ZERO = 1e-2  # in standard errors: a smaller variance is as good as 0
_NEAR = 2.0  # the predicted gain below which the log likelihood is taken to be nearly quadratic
_FEW = 50  # coordinates, whose information is cheap enough to compute in every step


class Stalled(Exception):
    """Scoring finds no regular maximum from this start."""


class Likelihood(NamedTuple):
    coordinates: Coordinates
    score: Callable[[Floats], Score | None]  # of the numbers; None where an observation has no density


class _Curvature(NamedTuple):
    information: Floats  # scaled to a unit diagonal
    scales: Floats  # about 1 / standard error
    held: Ints  # the variances that are at their bounds
    moving: Ints  # the other coordinates, but for any that are redundant
    factor: Floats  # the Cholesky factor of their information


class _Trial(NamedTuple):
    position: Floats
    numbers: Floats
    score: Score


class Scoring:
    """The search from one start."""

    def __init__(self, likelihood: Likelihood, start: Parameters) -> None:
        self.coordinates, self._score_of = likelihood
        self.numbers, self._positive = self.coordinates.numbers_of(start), self.coordinates.positive
        position = self.coordinates.position(self.numbers)
        if not ((position[self._positive] > 0).all() and (trial := self._trial(position))):
            raise Stalled
        self._position, self.numbers, self.score = trial
        self._steps, self._damping, self._secants = 0, 0.0, Secants(_MEMORY)
        self._kept = np.where(self._positive, 0.1, np.nan)  # the share of each variance that a step must keep
        self._plan(np.zeros(0, dtype=int))

    @property
    def rounding(self) -> float:
        """Roughly the rounding error of the log likelihood."""
        return 1e-15 * (self.score.cancelled + 4 * abs(self.score.loglik))

    @property
    def vanishing(self) -> Flags:
        """Flags for the variances whose best value is 0."""
        flags, held = np.zeros(len(self._position), dtype=bool), self._curvature.held
        flags[held] = (self._position * self._curvature.scales)[held] < _ZERO
        return flags

    @property
    def informed(self) -> bool:
        """Whether every coordinate has some information."""
        return bool(self._curvature.information.diagonal().all())

    def open_coordinates(self) -> Flags:
        """Flag the coordinates that take part in some direction with no information."""
        information, _, held, moving, _ = self._curvature
        flags = np.ones(len(information), dtype=bool)
        flags[held] = flags[moving] = False
        for column in information[flags]:
            flags |= np.abs(self._solved(column)) > 1e-4
        return flags

    def settled(self, gain: float) -> bool:
        """Return whether no step can gain this much. A damped step says nothing of that."""
        return not self._damping and self._slope / 2 < max(gain, 1e-14 * self.score.cancelled * self.rounding)

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or self._damping > _MOST_DAMPING:
            raise Stalled
        (trial, length), held = self._line_search(), self._curvature.held
        change = np.array([trial.position - self._position, self.score.gradient - trial.score.gradient])
        as_predicted = abs(trial.score.loglik - self.score.loglik - self._slope / 2) < 0.05 * self._slope
        self._position, self.numbers, self.score = trial
        if length < 0.3:
            self._damping = max(30 * self._damping, 1e-6)
        elif length >= 1:
            self._damping = self._damping / 10 if self._damping > 1e-7 else 0.0
        if len(held):
            change[:, held] = 0.0
        if length < 0.3 or self._slope / 2 > _NEAR:
            self._secants = Secants(_MEMORY)
        else:
            self._secants.add(change)
        kept, self._kept = self._kept, np.where(self._positive, 0.1, np.nan)
        if len(held) and length >= 1:
            self._kept[held] = np.maximum(kept[held] ** 2, 1e-4)
        reusable = (len(self._secants) or as_predicted) and length == 1 and len(kept) > _FEW and not self._damping
        if not (reusable and self._aim(release=True) is held):
            self._plan(held)

    def _line_search(self) -> tuple[_Trial, float]:
        """Backtrack until the step gains enough, or lengthen it while the gain is linear, as near a saddle."""
        length, slope, loglik = 1.0, self._slope, self.score.loglik
        for _ in range(12):
            trial = self._trial(self._position + length * self._direction)
            gain = trial.score.loglik - loglik if trial else -math.inf
            if trial and gain >= 0.05 * length * slope - self.rounding:
                break
            length *= min(max(0.1, 0.5 / (1 - gain / (length * slope))), 0.5) if slope else 0.1
        else:
            raise Stalled
        while length >= 1 and not len(self._curvature.held) and gain > 0.85 * length * slope > 1e3 * self.rounding:
            longer = self._trial(self._position + np.fmax(3 * length * self._direction, self._least))
            if not (longer and longer.score.loglik - loglik > gain):
                break
            trial, gain, length = longer, longer.score.loglik - loglik, 3 * length
        return trial, length

    def _trial(self, position: Floats) -> _Trial | None:
        score = self._score_of(numbers := self.coordinates.moved(self.numbers, position))
        if score and score.cancelled < _MOST_CANCELLED and math.isfinite(score.loglik + score.gradient.sum()):
            return _Trial(position, numbers, score)
        return None

    def _plan(self, held: Ints) -> None:
        """Maximise the quadratic model within the bounds by the active-set method, starting from those `held`."""
        from scipy.linalg.lapack import dpstrf

        information = self.score.information()
        scales = np.sqrt(information.diagonal())
        scales[scales == 0] = 1.0
        information *= 1 / scales
        information *= 1 / scales[:, None]
        for attempt in range(20):
            matrix = information.copy()
            if self._damping:
                matrix.ravel()[:: len(matrix) + 1] += self._damping
            if len(held):
                matrix[held], matrix[:, held] = 0.0, 0.0
            factor, order, rank, _ = dpstrf(matrix.T, _REDUNDANT, lower=True, overwrite_a=True)
            moving, factor = order[:rank] - 1, np.asfortranarray(factor[:rank, :rank])
            self._curvature = _Curvature(information, scales, held, moving, factor)
            if (wanted := self._aim(release=attempt < 4)) is held:
                return
            held, self._secants = wanted, Secants(_MEMORY)
        raise Stalled

    def _aim(self, release: bool) -> Ints:
        """Set the direction, and return the variances to hold: the same array as before if the direction stands."""
        (information, scales, held, *_), secants = self._curvature, self._secants
        position, gradient = self._position, self.score.gradient
        self._least = least = np.maximum(self._kept * position, np.minimum(position, _FLOOR / scales)) - position
        rest = gradient - scales * ((scales * least)[held] @ information[held]) if len(held) else gradient
        if len(secants):
            weights = secants.weights(rest)
            direction = self._solved((rest - weights @ secants.changes[:, 1]) / scales) / scales
            direction = secants.corrected(direction, weights)
        else:
            direction = self._solved(rest / scales) / scales
        wanted = direction < least
        if len(held):
            direction[held] = least[held]
            wanted[held] = not release or gradient[held] < scales[held] * (information[held] @ (scales * direction))
        if len(secants) and gradient @ direction < 0:  # they know nothing of a variance's move to its bound
            self._secants = Secants(_MEMORY)
            return self._aim(release)
        self._direction, self._slope = direction, abs(float(gradient @ direction))
        flagged = wanted.nonzero()[0]
        return held if flagged.tolist() == held.tolist() else flagged

    def _solved(self, vector: Floats) -> Floats:
        from scipy.linalg.lapack import dpotrs

        solution, (*_, moving, factor) = np.zeros(len(vector)), self._curvature
        if len(moving):
            solution[moving] = dpotrs(factor, vector[moving], lower=True)[0]
        return solution
