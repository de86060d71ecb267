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
_MOST_STEPS = 300
_MEMORY = 10  # steps that the BFGS updates remember
_NEAR = 2.0  # the predicted gain below which the log likelihood is taken to be nearly quadratic
_FEW = 50  # coordinates, whose information is cheap enough to compute in every step
_REDUNDANT = 1e-11  # the share of a coordinate's information that the others leave unexplained
_INVOLVED = 1e-4  # the least weight of a coordinate that takes part in a direction with no information

# The line search. Lengths are shares of the full step, and gains are shares of what the slope predicts.
_MOST_BACKTRACKS = 12
_SUFFICIENT_GAIN = 0.05  # Armijo's condition
_LINEAR_GAIN = 0.85  # a step that gains more is lengthened
_SHORT = 0.3  # a shorter step shows that the quadratic model is poor
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-6, 1e-7, 1e4

# The bounds on the variances.
_FLOOR = 1e-8  # in standard errors: a variance whose best value is 0 stops here
_ZERO = 1e-2  # in standard errors: a smaller variance is as good as 0
_KEPT, _LEAST_KEPT = 0.1, 1e-4  # the share of a variance that one step must keep, at first and at the least
_MOST_ACTIVE_SETS = 20
_RELEASING_SETS = 4  # after so many, variances may only join the active set, so that it cannot cycle


class Stalled(Exception):
    """Scoring finds no regular maximum from this start."""


class Likelihood(NamedTuple):
    coordinates: Coordinates
    score: Callable[[Floats], Score | None]  # of the numbers; None where an observation has no density


class _Curvature(NamedTuple):
    information: Floats  # scaled to a unit diagonal
    scales: Floats  # about 1 / standard error
    held: Ints  # the active set: the variances that the step takes to their bounds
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
        self._positive = self.coordinates.positive
        self.numbers = self.coordinates.numbers_of(start)
        position = self.coordinates.position(self.numbers)
        if not ((position[self._positive] > 0).all() and (trial := self._trial(position))):
            raise Stalled
        self._position, self.numbers, self.score = trial
        self._steps = 0
        self._damping = 0.0
        self._secants = Secants(_MEMORY)
        self._kept = np.where(self._positive, _KEPT, np.nan)  # NaN stands for no bound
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
            flags |= np.abs(self._solved(column)) > _INVOLVED
        return flags

    def settled(self, gain: float) -> bool:
        """Return whether no step can gain this much. A damped step says nothing of that."""
        return not self._damping and self._slope / 2 < max(gain, 1e-14 * self.score.cancelled * self.rounding)

    def step(self) -> None:
        """Move along the direction, and find the next one."""
        self._steps += 1
        if self._steps > _MOST_STEPS or self._damping > _MOST_DAMPING:
            raise Stalled
        held = self._curvature.held
        trial, length = self._line_search()
        as_predicted = abs(trial.score.loglik - self.score.loglik - self._slope / 2) < 0.05 * self._slope
        self._update_secants(trial, length)
        self._update_damping(length)
        self._update_bounds(length)
        self._position, self.numbers, self.score = trial
        is_quadratic = (len(self._secants) or as_predicted) and length == 1 and not self._damping
        keeps_information = is_quadratic and len(self._position) > _FEW
        if not (keeps_information and self._aim(release=True) is held):
            self._plan(held)

    def _update_secants(self, trial: _Trial, length: float) -> None:
        """Record the step for BFGS if it is near a maximum, and otherwise forget the earlier ones."""
        if length < _SHORT or self._slope / 2 > _NEAR:
            self._secants = Secants(_MEMORY)
            return
        change = np.array([trial.position - self._position, self.score.gradient - trial.score.gradient])
        if len(held := self._curvature.held):
            change[:, held] = 0.0
        self._secants.add(change)

    def _update_damping(self, length: float) -> None:
        if length < _SHORT:
            self._damping = max(30 * self._damping, _FIRST_DAMPING)
        elif length >= 1:
            self._damping = self._damping / 10 if self._damping > _LEAST_DAMPING else 0.0

    def _update_bounds(self, length: float) -> None:
        """Let a variance that a full step took to its bound shrink faster in the next step."""
        kept, held = np.where(self._positive, _KEPT, np.nan), self._curvature.held
        if len(held) and length >= 1:
            kept[held] = np.maximum(self._kept[held] ** 2, _LEAST_KEPT)
        self._kept = kept

    def _line_search(self) -> tuple[_Trial, float]:
        """Backtrack until the step gains enough. Return where it ends, and its length."""
        length, slope = 1.0, self._slope
        for _ in range(_MOST_BACKTRACKS):
            trial = self._trial(self._position + length * self._direction)
            gain = trial.score.loglik - self.score.loglik if trial else -math.inf
            if trial and gain >= _SUFFICIENT_GAIN * length * slope - self.rounding:
                return self._lengthened(trial) if length == 1 and not len(self._curvature.held) else (trial, length)
            peak = 0.5 / (1 - gain / (length * slope)) if slope else 0.0  # of the parabola with this slope and gain
            length *= min(max(0.1, peak), 0.5)
        raise Stalled

    def _lengthened(self, trial: _Trial) -> tuple[_Trial, float]:
        """Treble a full step for as long as its gain is linear, as it is near a saddle point."""
        length, loglik = 1.0, self.score.loglik
        while trial.score.loglik - loglik > _LINEAR_GAIN * length * self._slope > 1e3 * self.rounding:
            longer = self._trial(self._position + np.fmax(3 * length * self._direction, self._least))
            if not (longer and longer.score.loglik - loglik > trial.score.loglik - loglik):
                break
            trial, length = longer, 3 * length
        return trial, length

    def _trial(self, position: Floats) -> _Trial | None:
        score = self._score_of(numbers := self.coordinates.moved(self.numbers, position))
        if score and score.cancelled < _MOST_CANCELLED and math.isfinite(score.loglik + score.gradient.sum()):
            return _Trial(position, numbers, score)
        return None

    def _plan(self, held: Ints) -> None:
        """Maximise the quadratic model within the bounds by the active-set method, starting from those `held`."""
        information = self.score.information()
        scales = np.sqrt(information.diagonal())
        scales[scales == 0] = 1.0
        information *= 1 / scales
        information *= 1 / scales[:, None]
        for attempt in range(_MOST_ACTIVE_SETS):
            self._curvature = _Curvature(information, scales, held, *_factorised(information, held, self._damping))
            if (wanted := self._aim(release=attempt < _RELEASING_SETS)) is held:
                return
            held = wanted
            self._secants = Secants(_MEMORY)
        raise Stalled

    def _aim(self, release: bool) -> Ints:
        """Set the direction, and return the variances to hold: the same array as before if the direction stands.

        With `release`, a held variance is let go if the quadratic model rises away from its bound.
        """
        information, scales, held, _, _ = self._curvature
        position, gradient, secants = self._position, self.score.gradient, self._secants
        bounds = np.maximum(self._kept * position, np.minimum(position, _FLOOR / scales))
        self._least = least = bounds - position
        # This is the model's gradient once the held variances have moved to their bounds.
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
        """Divide by the scaled information of the moving coordinates. The others get 0."""
        from scipy.linalg.lapack import dpotrs

        *_, moving, factor = self._curvature
        solution = np.zeros(len(vector))
        if len(moving):
            solution[moving] = dpotrs(factor, vector[moving], lower=True)[0]
        return solution


def _factorised(information: Floats, held: Ints, damping: float) -> tuple[Ints, Floats]:
    """Return the coordinates that are neither held nor redundant and their factor, by Cholesky with pivoting."""
    from scipy.linalg.lapack import dpstrf

    matrix = information.copy()
    if damping:
        matrix.ravel()[:: len(matrix) + 1] += damping
    if len(held):
        matrix[held] = matrix[:, held] = 0.0
    factor, order, rank, _ = dpstrf(matrix.T, _REDUNDANT, lower=True, overwrite_a=True)
    return order[:rank] - 1, np.asfortranarray(factor[:rank, :rank])
