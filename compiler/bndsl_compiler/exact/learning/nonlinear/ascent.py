"""One run of the direct search: BFGS with a line search that backs off from invalid values, ending in Newton steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.information import Information
from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.exact.learning.em.quasi_newton import Secants
from bndsl_compiler.exact.learning.nonlinear.structure import amplitudes
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.ir.parameters import Floats, Parameter, Parameters
from bndsl_compiler.ir.progress import report_progress

_MEMORY = 50
_MOST_FOR_NEWTON = 40  # coordinates
_DIFFERENCE = 1e-4  # in units
_CLEAR = 3  # units from 0
_ROUGH_TOLERANCE = 1e-3
_LEAST_STEPS = 5
_FAR = 10  # after a larger gain, the units and the curvature are out of date
_MOST_TRIALS = 30  # in one line search
_LINEAR_GAIN = 0.75  # a step that gains a larger share of what its slope predicts is lengthened
_LEAST_CURVATURE = 1e-8
_FLAT = 1e-4  # a curvature, in units
_ROUNDING = 1e-6  # a run that can go no further has converged if its next step promises less


class _Frame:
    """Coordinates about some values, at first in units of their rough standard errors.

    The multiplier of an exponential or a power, as in `a·exp(r·year)`, moves by its logarithm while it is far from 0.
    That straightens the valley in which it trades off against the exponent. A variance may move in that way too.
    """

    def __init__(self, surface: Surface, declared: Mapping[str, Parameter], values: Parameters) -> None:
        self._surface, self._coordinates = surface, (coordinates := Coordinates(declared, values))
        self._origin, self._units = coordinates.origin, surface.units(coordinates, coordinates.origin)
        self.live = np.flatnonzero(self._units)
        multipliers = coordinates.of(amplitudes(surface.network))
        variances = coordinates.of({name for name, p in declared.items() if p.kind.is_variance}) & coordinates.bounded
        variances &= coordinates.of(surface.differenced) | surface.complete
        logged = (multipliers | variances) & (np.abs(self._origin) > _CLEAR * self._units)
        self._rates = np.where(logged, self._units / self._origin, 0.0)

    def values(self, move: Floats) -> Parameters:
        return self._coordinates.values(self._point(move)[0])

    def along(self, direction: Floats, length: float) -> Parameters:
        return self.values(length * direction)

    def evaluated(self, move: Floats, least: float = -math.inf) -> tuple[float, Floats]:
        """Return the objective and, if it is above `least`, its gradient."""
        point, units = self._point(move)
        value, gradient, _ = self._surface.evaluated(self._coordinates, point, _DIFFERENCE * units, least)
        return value, (gradient * units)[self.live]

    def information(self, gradient: Floats) -> Floats:
        """Return minus the Hessian at the origin, where the gradient is as given."""
        information = Information(self._surface, self._coordinates, self._units, [self.live[None]])
        return information.matrices(self._origin, accurate=False)[0][0] - np.diag(gradient * self._rates[self.live])

    def _point(self, move: Floats) -> tuple[Floats, Floats]:
        """Return the coordinates after a move, and their derivatives in it."""
        moves = np.zeros(len(self._origin))
        moves[self.live] = move
        growth = np.exp(self._rates * moves)
        return np.where(self._rates, self._origin * growth, self._origin + moves * self._units), self._units * growth


class Ascent:
    """It goes in rounds, each in a new frame."""

    def __init__(self, surface: Surface, declared: Mapping[str, Parameter], values: Parameters) -> None:
        self.surface, self._declared = surface, declared
        self.values, self.objective = values, surface.value(values)
        self.trace: list[float] = []  # the objective before each step
        self.converged = False
        self.flat_rays: list[Callable[[float], Parameters]] = []  # on which the last Newton step saw no curvature

    @property
    def rough(self) -> bool:
        """Whether the E step is an approximation whose gradient is not quite that of its objective."""
        return self.surface.approximate not in ("", QUADRATURE)

    def run(self, steps: int, tolerance: float, newton: bool = False) -> None:
        """Go on until a step promises less than `tolerance`, or no step gains, or there are `steps` in total.

        With `newton`, the promise must be that of a Newton step, which sees along the valleys that BFGS may miss.
        """
        self.objective, self.converged = self.surface.value(self.values), False
        if self.rough:
            tolerance = max(tolerance, _ROUGH_TOLERANCE)
        with_curvature = newton
        while len(self.trace) < steps and math.isfinite(self.objective):
            before, frame = self.objective, _Frame(self.surface, self._declared, self.values)
            promised = self._round(frame, steps, tolerance, with_curvature)
            gain = self.objective - before
            if promised < tolerance and gain < (max(_ROUNDING, 10 * tolerance) if newton else _FAR):
                self.converged = True
                return
            if gain <= tolerance and with_curvature and len(self.trace) < steps:
                self.converged = self.rough or promised < _ROUNDING + 1e-12 * abs(before)
                return
            with_curvature = newton or gain < _FAR or len(self.trace) > 3 * (len(frame.live) + 3)

    def _round(self, frame: _Frame, steps: int, tolerance: float, with_curvature: bool) -> float:
        """Take steps of BFGS until the frame is out of date, and return the gain that the last one promised."""
        size, start, secants, promised = len(frame.live), self.objective, Secants(_MEMORY), 0.0
        move, escape, inverse = np.zeros(size), np.zeros(size), None
        gradient = np.nan_to_num(frame.evaluated(move)[1])
        if with_curvature and 0 < size <= _MOST_FOR_NEWTON:
            eigenvalues, vectors = np.linalg.eigh(frame.information(gradient))
            inverse = vectors / np.maximum(np.abs(eigenvalues), _LEAST_CURVATURE) @ vectors.T
            self.flat_rays = [partial(frame.along, flat) for flat in vectors.T[np.abs(eigenvalues) < _FLAT]]
            if eigenvalues[0] < -1e-3 and np.abs(gradient).max() < 1e-3:  # a saddle point
                escape = vectors[:, 0]
        for count in range(min(steps - len(self.trace), 10 * (size + 3))):
            if count >= size + 3 and self.objective - start > _FAR:
                break
            report_progress(f"BFGS step {len(self.trace) + 1}, objective {self.objective:.8g}")
            weights = secants.weights(gradient) if len(secants) else None
            direction = gradient if weights is None else gradient - weights @ secants.changes[:, 1]
            direction = direction if inverse is None else inverse @ direction
            direction = direction if weights is None else secants.corrected(direction, weights)
            promised, direction = float(direction @ gradient) / 2, direction + escape * (not count)
            # Until BFGS has seen some directions, a small promise may only mean a narrow valley.
            is_last = promised < tolerance and (inverse is not None or count > min(size, _LEAST_STEPS))
            trials = 1 if is_last else _MOST_TRIALS
            if not (found := self._line_search(frame, move, direction, 2 * promised, trials)):
                break
            self.trace.append(self.objective)
            step, self.objective, after = found
            secants.add(np.array([step, gradient - after]))
            move, gradient = move + step, after
            if is_last:
                break
        self.values = frame.values(move) if move.any() else self.values
        return promised

    def _line_search(
        self, frame: _Frame, move: Floats, direction: Floats, slope: float, trials: int
    ) -> tuple[Floats, float, Floats] | None:
        """Shorten the step until it gains, or lengthen it while the gain is linear. Return it, with what it reaches."""
        best, least, length = None, self.objective, 1.0
        for _ in range(trials):
            value, gradient = frame.evaluated(move + length * direction, least)
            ratio = (value - self.objective) / max(length * slope, 1e-300)
            if value > least and np.isfinite(gradient).all():
                best, least = (length * direction, value, gradient), value
                if length < 1 or ratio < _LINEAR_GAIN:
                    break
                length *= 4
            elif best or length * slope < (_ROUGH_TOLERANCE / 10 if self.rough else 1e-15 * abs(self.objective)):
                break
            else:
                length *= max(0.1, 0.5 / (1 - min(ratio, 0.0)))
        return best
