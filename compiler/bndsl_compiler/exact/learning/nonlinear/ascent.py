"""One run of the direct search: BFGS with a line search that backs off from invalid values, ending in Newton steps."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.information import Information
from bndsl_compiler.exact.learning.derivatives.surface import Evaluation, Surface
from bndsl_compiler.exact.learning.em.quasi_newton import Secants
from bndsl_compiler.ir.parameters import Floats, Parameter, Parameters
from bndsl_compiler.ir.progress import report_progress

_MEMORY = 50
_MOST_FOR_NEWTON = 40  # coordinates
_DIFFERENCE = 1e-4  # in units
_FAR = 10  # after a larger gain, the units and the curvature are out of date
_MOST_TRIALS = 30  # in one line search
_LINEAR_GAIN = 0.75  # a step that gains a larger share of what its slope predicts is lengthened
_LEAST_CURVATURE = 1e-8
_ROUNDING = 1e-6  # a run that can go no further has converged if its next step promises less


class Ascent:
    """It goes in rounds. Each takes new coordinates, in units of their rough standard errors where it starts."""

    def __init__(self, surface: Surface, declared: Mapping[str, Parameter], values: Parameters) -> None:
        self._surface, self._declared = surface, declared
        self.values, self.objective = values, surface.value(values)
        self.trace: list[float] = []  # the objective before each step
        self.converged = False

    def run(self, steps: int, tolerance: float, newton: bool = False) -> None:
        """Go on until a step promises less than `tolerance`, or no step gains, or there are `steps` in total.

        With `newton`, the promise must be that of a Newton step, which sees along the valleys that BFGS may miss.
        """
        self.objective, self.converged = self._surface.value(self.values), False
        with_curvature = newton
        while len(self.trace) < steps and math.isfinite(self.objective):
            before = self.objective
            promised = self._round(steps, tolerance, with_curvature)
            gain = self.objective - before
            if promised < tolerance and gain < (_ROUNDING if newton else _FAR):
                self.converged = True
            elif gain <= tolerance and with_curvature and len(self.trace) < steps:
                # An approximate E step's gradient is not quite that of its objective.
                self.converged = promised < _ROUNDING + 1e-12 * abs(before) or bool(self._surface.approximate)
            else:
                with_curvature = newton or gain < _FAR or len(self.trace) > 3 * self._round_length
                continue
            return

    def _round(self, steps: int, tolerance: float, with_curvature: bool) -> float:
        """Return the gain that the last direction promised."""
        surface, coordinates = self._surface, Coordinates(self._declared, self.values)
        point, start = coordinates.origin, self.objective
        self._coordinates, self._units = coordinates, (units := surface.units(coordinates, point))
        live, secants = np.flatnonzero(units), Secants(_MEMORY)
        self._round_length = len(live) + 3
        current = surface.evaluated(coordinates, point, _DIFFERENCE * units)
        inverse, escape = None, np.zeros(len(point))
        if with_curvature and 0 < len(live) <= _MOST_FOR_NEWTON:
            (information,) = Information(surface, coordinates, units, [live[None]]).matrices(point, accurate=False)
            eigenvalues, vectors = np.linalg.eigh(information[0])
            inverse = np.zeros((len(point), len(point)))
            inverse[np.ix_(live, live)] = vectors / np.maximum(np.abs(eigenvalues), _LEAST_CURVATURE) @ vectors.T
            if eigenvalues[0] < -1e-3 and np.abs(current.gradient * units).max() < 1e-3:  # a saddle point
                escape[live] = vectors[:, 0]
        promised = 0.0
        for count in range(min(steps - len(self.trace), 10 * self._round_length)):
            if count >= self._round_length and self.objective - start > _FAR:
                break
            report_progress(f"BFGS step {len(self.trace) + 1}, objective {self.objective:.8g}")
            slope = np.nan_to_num(current.gradient * units)
            weights = secants.weights(slope) if len(secants) else None
            direction = slope if weights is None else slope - weights @ secants.changes[:, 1]
            direction = direction if inverse is None else inverse @ direction
            direction = direction if weights is None else secants.corrected(direction, weights)
            promised = float(direction @ slope) / 2
            if not (found := self._line_search(point, current, direction + escape * (not count), promised < tolerance)):
                break
            step, current = found
            point = point + step * units
            self.trace.append(self.objective)
            self.values, self.objective = coordinates.values(point), current.value
            secants.add(np.array([step, slope - current.gradient * units]))
            if promised < tolerance:
                break
        return promised

    def _line_search(
        self, point: Floats, current: Evaluation, direction: Floats, is_last: bool
    ) -> tuple[Floats, Evaluation] | None:
        """Shorten the step until it gains, or lengthen it while the gain is linear."""
        units, best, length = self._units, None, 1.0
        slope = float(direction @ np.nan_to_num(current.gradient * units))
        for _ in range(1 if is_last else _MOST_TRIALS):
            least = best[1].value if best else current.value
            trial = self._surface.evaluated(
                self._coordinates, point + length * direction * units, _DIFFERENCE * units, least
            )
            ratio = (trial.value - current.value) / max(length * slope, 1e-300)
            if trial.value > least and np.isfinite(trial.gradient).all():
                best = length * direction, trial
                if length < 1 or ratio < _LINEAR_GAIN:
                    break
                length *= 4
            elif best or length * slope < 1e-15 * abs(current.value):
                break
            else:
                length *= max(0.1, 0.5 / (1 - min(ratio, 0.0)))
        return best
