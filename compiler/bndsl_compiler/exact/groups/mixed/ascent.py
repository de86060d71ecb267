"""One climb of a mixed model's objective: Fisher scoring, corrected by limited-memory BFGS."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.groups.mixed.gradient import Gradient, Slopes
from bndsl_compiler.exact.groups.mixed.objective import Objective, Point
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.em.quasi_newton import Secants
from bndsl_compiler.exact.learning.m_step.scales import scaled_parameters
from bndsl_compiler.ir.parameters import Floats, Kind
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.steps import LearnOptions

NEAR_BOUNDARY = 1e-2  # in standard errors
_MEMORY, _MOST_TRIALS = 50, 30
_FAR, _FAR_STEPS = 0.5, 10  # a larger promised gain, in the first steps, means that the objective is not yet quadratic
_LINEAR_GAIN = 0.85  # a step that gains a larger share of what its slope predicts is lengthened
_MOST_ROWS = 100  # the tolerance is for each row, up to so many
_ACCURACIES = (1e-2, 1e-4)  # of the log likelihood, in the stages before the last
_ROUNDING = 1e-6  # a climb that can go no further has converged if its next step promises less
_LEAST_INFORMATION = 1e-8  # of that at the start; next to a variance of 0, rounding would promise any gain
_ROUGH = 0.05  # a rule with a larger error cannot place the maximum
_SHRUNK = 1e-6  # a response's standard deviation, as a share of its start, that may be collapsing


class Ascent:
    def __init__(self, objective: Objective, options: LearnOptions) -> None:
        self.objective, self._space, self._iterations = objective, objective.space, options.iterations
        self._tolerance = options.tolerance * min(objective.model.weights.sum(), _MOST_ROWS)
        self.point, self._gradient = objective.evaluated(objective.space.start, with_fixed=True), Gradient(objective)
        self.trace: list[float] = []  # the objective before each step
        self.converged = False
        self.error: float | None = None  # of the quadrature
        self._sloped: tuple[Point, Slopes] | None = None
        network, self._ceilings = objective.model.network, np.full(len(self.point.position), np.inf)
        for place in range(self._space.rank, len(self._ceilings)):
            limits = scaled_parameters(network).get(name := self._space.name_at(place))
            if limits and network.parameters[name].kind is Kind.POSITIVE:
                self._ceilings[place] = math.exp(limits.high / 2)

    @property
    def information(self) -> Floats:
        """The diagonal, at or just before the present point."""
        return (self._sloped[1] if self._sloped else self._slopes).information.diagonal()

    @property
    def too_rough(self) -> bool:
        return (self.error or 0.0) > _ROUGH

    def run(self) -> None:
        """Climb by Laplace's method, then by ever finer quadrature, and settle on any boundary."""
        objective = self.objective
        for accuracy in _ACCURACIES if objective.integrates else ():
            self._climb(max(self._tolerance, accuracy))
            self.point, self.error = objective.refined(self.point, accuracy)
        self._climb(self._tolerance)
        while objective.integrates:
            order, (self.point, self.error) = objective.order, objective.refined(self.point, lower=False)
            if objective.order == order:
                break
            self._climb(self._tolerance)
        self.converged &= not self.too_rough
        if self.converged:
            self._settle()
        # A finer rule may lower the objective, and then the steps under the cruder one are no part of the climb.
        floors = np.minimum.accumulate([self.point.value, *self.trace[::-1]])[:0:-1]
        self.trace = [value for value, floor in zip(self.trace, floors, strict=True) if value <= floor]

    @property
    def _slopes(self) -> Slopes:
        """At the present point. A shape that has reached its ceiling, and would go on, is held."""
        point = self.point
        if not self._sloped or self._sloped[0] is not point:
            gradient, information = self._gradient(point)
            if not self._sloped:
                self._least = _LEAST_INFORMATION * information.diagonal()
            shrunk = ~self._space.bounded | (np.abs(point.position) < np.abs(self._space.start))
            information += np.diag(shrunk * np.maximum(self._least - information.diagonal(), 0.0))
            free = (np.abs(point.position) < self._ceilings) | (gradient * point.position < 0)
            self._sloped = point, Slopes(gradient * free, information * free * free[:, None])
        return self._sloped[1]

    def _climb(self, tolerance: float) -> None:
        secants, self.converged = Secants(_MEMORY), False
        while len(self.trace) < self._iterations:
            report_progress(f"step {len(self.trace) + 1}, objective {self.point.value:.8g}")
            if self._space.whitenings and len(secants) > 2 + len(self._space.others):
                secants = self._realigned()
            before, (gradient, information) = self.point, self._slopes
            weights = secants.weights(gradient) if len(secants) else None
            direction = _solved(information, gradient - (0.0 if weights is None else weights @ secants.changes[:, 1]))
            direction = direction if weights is None else secants.corrected(direction, weights)
            promised = float(direction @ gradient) / 2
            if found := self._line_search(direction, promised, 1 if promised < tolerance else _MOST_TRIALS):
                self.trace.append(before.value)
                self.point = found
            elif promised >= tolerance and len(secants):
                secants = self._realigned()
                continue
            if promised < tolerance or not found:
                rounding = _ROUNDING + 1e-12 * abs(before.value)
                self.converged = bool(promised < max(tolerance, rounding, min(30 * (self.error or 0.0), _ROUGH)))
                return
            if promised > _FAR and len(self.trace) < _FAR_STEPS:
                secants = Secants(_MEMORY)
            else:
                secants.add(np.array([found.position - before.position, gradient - self._slopes.gradient]))
            self._check_collapse()

    def _realigned(self) -> Secants:
        """Turn the covariances' axes, which makes the earlier steps meaningless."""
        if self._space.whitenings:
            self.point = self.objective.evaluated(self._space.realigned(self.point.position))
        return Secants(_MEMORY)

    def _line_search(self, direction: Floats, promised: float, trials: int) -> Point | None:
        here, length, best = self.point, 1.0, None
        for _ in range(trials):
            position = here.position + length * direction
            if promised > _FAR:  # scoring is exact in a variance rather than its root, if the design is balanced
                growth = np.sqrt(np.maximum(1 + 2 * length * direction / here.position, 0.01))
                position = np.where(self._space.bounded & (here.position != 0), here.position * growth, position)
            found = self.objective.at(position.clip(-self._ceilings, self._ceilings), self.objective.model.gaussian)
            share = (found.value - here.value) / (2 * length * promised) if found and promised > 0 else -math.inf
            if found and found.value > (best or here).value:
                best = found
                if length < 1 or share < _LINEAR_GAIN or promised > _FAR:
                    break
                length *= 4
            elif best or not length * promised > 1e-15 * abs(here.value):
                break
            else:
                length *= max(0.1, 0.5 / (1 - share))
        return best

    def _settle(self) -> None:
        """Put exactly at 0 each standard deviation that the climb has brought next to it."""
        information = self.information
        if self._space.whitenings and self._gradient.poorly_learned:
            self._realigned()
            information = self._slopes.information.diagonal()
        small = (self.point.position**2 * information < NEAR_BOUNDARY**2) & (information > 0)
        for place in np.flatnonzero(self._space.bounded & small):
            found = self.objective.at(self.point.position * (np.arange(len(self._ceilings)) != place))
            if found and found.value > self.point.value - max(self._tolerance, 1e-13 * abs(found.value), 1e-7):
                self.point = found

    def _check_collapse(self) -> None:
        """Refuse a response's variance whose every fall still raises the likelihood."""
        space, position, network = self._space, self.point.position, self.objective.model.network
        for place in np.flatnonzero(space.bounded & (np.abs(position) < _SHRUNK * np.abs(space.start))).tolist():
            if self._slopes.gradient[place] * position[place] < -0.5:
                raise diagnostics.collapse(network.parameters[space.name_at(place)], 0, network)


def _solved(information: Floats, gradient: Floats) -> Floats:
    """Solve in the directions that have information, whatever their units."""
    scales = np.where((diagonal := information.diagonal()) > 0, diagonal, np.inf) ** -0.5
    eigenvalues, vectors = np.linalg.eigh(information * scales * scales[:, None])
    return scales * (vectors @ ((gradient * scales) @ vectors / np.where(eigenvalues > 1e-13, eigenvalues, np.inf)))
