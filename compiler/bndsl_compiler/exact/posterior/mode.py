"""The mode of a density and its Laplace approximation, by Newton's method in coordinates that it keeps whitening."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bndsl_compiler.exact.posterior.diagnostics import log_sum
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.progress import report_progress

_STEP = 0.05  # of the differences, in standard deviations
_MOST_PROBES, _MOST_STEPS = 16, 60
_LEAST_BEND = 1e-3  # so that a direction's length grows about 30 times in a step, at most
_FLAT_STEPS = 5  # in a row, after which a direction has no curvature to be found
_LENGTHS = np.array([4, 2, 1, 0.5, 0.2, 0.05, 0.01, 1e-3])


class Target(Protocol):
    """A log density of unconstrained coordinates. It is -inf where they are not valid."""

    @property
    def width(self) -> int:
        """About how many points cost no more together than a call's overhead."""

    @property
    def sloped(self) -> bool:
        """Whether a gradient costs much less than its differences."""

    def __call__(self, points: Floats, /) -> Floats: ...

    def gradient(self, points: Floats, basis: Floats, /) -> tuple[Floats, Floats]:
        """Return the log densities, and their slopes along the columns of the basis, which whitens the density."""

    def labelled(self, points: Floats, /) -> Flags:
        """Flag the points that have the chosen one of several equivalent labellings."""


class Mode(NamedTuple):
    centre: Floats
    basis: Floats  # a square root of the covariance
    log_density: float
    flat: Floats | None = None  # a direction with no curvature

    @property
    def log_mass(self) -> float:
        return self.log_density + float(np.linalg.slogdet(self.basis)[1])


def shares_of(modes: Sequence[Mode]) -> Floats:
    return np.exp((masses := np.array([mode.log_mass for mode in modes])) - log_sum(masses))


def axis_units(target: Callable[[Floats], Floats], point: Floats, steps: Floats, most: Floats) -> tuple[Floats, Floats]:
    """Return each coordinate's standard deviation if the others were known, and the slope along it.

    The search starts at `steps`, and ends at `most`. The first result is infinite where nothing changes at all.
    """
    top, steps, pending = target(point[None])[0], steps.copy(), np.arange(len(point))
    units, slopes = steps.copy(), np.zeros(len(point))
    for _ in range(_MOST_PROBES):
        moves = np.eye(len(point))[pending] * steps[pending, None]
        below, above = target(point + np.concatenate([-moves, moves])).reshape(2, -1) - top
        # Beside a wall, the other side must serve.
        fall = np.abs(np.where(np.isfinite(below + above), below + above, np.maximum(below, above)))
        wanted = np.minimum(steps[pending] * np.clip(np.sqrt(0.1 / fall), 0.01, 100), most[pending])
        level = np.maximum(np.abs(below), np.abs(above)) <= 1e-13 * abs(top)
        units[pending] = np.where(level, np.inf, np.minimum(3 * wanted, most[pending]))
        slopes[pending] = np.where(np.isfinite(below + above), (above - below) / (2 * steps[pending]), 0.0)
        unsettled = np.abs(np.log(wanted / steps[pending])) > 1.5
        steps[pending] = wanted
        if not len(pending := pending[unsettled]):
            break
    return units, slopes


def find_mode(target: Target, point: Floats, basis: Floats) -> Mode:
    """Climb from a point. Against a wall, or at a kink, the result is only a start for adaptation."""
    top, flat_steps, stalls = float(target(point[None])[0]), 0, 0
    for _ in range(_MOST_STEPS):
        report_progress("finding the posterior's mode")
        slope, bend = _derivatives(target, point, basis, top)
        bends, axes = np.linalg.eigh(bend)
        sizes = np.maximum(np.abs(bends), _LEAST_BEND)
        basis, slope = basis @ axes / np.sqrt(sizes), slope @ axes / np.sqrt(sizes)
        if slope @ slope < 0.01 and 0.3 < bends[0] <= bends[-1] < 3:
            break
        moves = _LENGTHS[:, None] * slope
        if bends[0] < -_LEAST_BEND:  # a saddle may have no slope
            moves = np.vstack([moves, np.outer([1, -1, 0.2, -0.2], np.eye(len(point))[0])])
        logs = target(trials := point + moves @ basis.T)
        if (gain := logs.max() - top) > 1e-6:
            point, top = trials[logs.argmax()], float(logs.max())
        flat_steps = flat_steps + 1 if np.abs(bends).min() < _LEAST_BEND else 0
        stalls = 0 if gain > 1e-3 else stalls + 1
        if flat_steps >= _FLAT_STEPS and stalls:
            return Mode(point, basis, top, basis[:, np.abs(bends).argmin()])
        if stalls > _FLAT_STEPS:
            break
    return Mode(point, basis, top)


def _derivatives(target: Target, point: Floats, basis: Floats, top: float) -> tuple[Floats, Floats]:
    """Return the gradient and minus the Hessian along the basis. What a wall hides is taken from the identity."""
    size, moves = len(point), _STEP * basis.T
    if target.sloped:
        slopes = target.gradient(point + np.vstack([np.zeros(size), moves / 10]), basis)[1]
        slope, bend = slopes[0], (slopes[0] - slopes[1:]) / (_STEP / 10)
    else:
        first, second = np.triu_indices(size, 1)
        moves = np.vstack([moves, moves[first] + moves[second]])
        below, above = target(point + np.vstack([-moves, moves])).reshape(2, -1) - top
        falls, below, above = -(below + above) / _STEP**2, below[:size], above[:size]
        bend = np.diag(falls[:size])
        bend[first, second] = bend[second, first] = (falls[size:] - falls[first] - falls[second]) / 2
        inwards = np.where(above > -math.inf, 1, -1) * np.maximum(np.maximum(below, above), 0.0)
        slope = np.where(np.isfinite(falls[:size]), (above - below) / 2, inwards) / _STEP
    bend = (bend + bend.T) / 2
    return np.where(np.isfinite(slope), slope, 0.0), np.where(np.isfinite(bend), bend, np.eye(size))
