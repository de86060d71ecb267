"""Newton's method with step halving for one GLM, in its standardised coefficients. It gives up when in doubt."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Unknowns
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.ir.parameters import Floats

LONGEST_STEP = 3.0  # of a scaled parameter, whose log likelihood may be nearly linear far from its maximum
ROUGH_STEP = 0.5  # a rough M step goes on after a longer one, which may lead to a limit or a collapse
_STEPS, _HALVINGS = 20, 10
_EXACT, _NEAR = 1e-7, 0.1  # the step at which a fit ends, and at which that of a part of the rows does
_FAR = 0.2  # a longer step shows that the maximum is still far
_MOST_INFLATION = 1e8  # of a coefficient's variance, by collinearity or by separated states


class Newton:
    """Each cell moves freely, or else all move together along `steps`, of shape (cells, active, directions)."""

    def __init__(self, glm: GLMRegression, unknowns: Unknowns, steps: Floats | None = None) -> None:
        self._glm, self._steps, terms = glm, steps, glm.design.learned_terms()
        self._scaled = [own.rows.start for own in terms if own.term.coefficient in unknowns.scaled]
        self._units = glm.units[glm.design.active_entries[0], 0]
        self.value: float | None = None  # of the `Expansion` at the maximum, once that has been reached

    def maximum(self, start: Callable[[GLMRegression], Floats], fresh: bool, rough: bool) -> Floats | None:
        """Return the best coefficients. A `fresh` start on many rows first moves to the maximum of a part of them."""
        thin = self._glm.thinned() if fresh else None
        near = self._climbed(thin, start(thin), _NEAR, rough=False, far=True) if thin else None
        found = None if near is None else self._climbed(self._glm, near, _EXACT, rough, far=False)
        return self._climbed(self._glm, start(self._glm), _EXACT, rough, fresh) if found is None else found

    def _climbed(
        self, glm: GLMRegression, coefficients: Floats, tolerance: float, rough: bool, far: bool
    ) -> Floats | None:
        """While the maximum is `far`, leave out the curvature between a spread and a location, which misleads there."""
        (rows, columns), scaled = glm.design.active_entries, self._scaled
        least, far = glm.count[:, None] / self._units**2, far and bool(scaled)
        last = 0.0  # the size of the previous step, if it was a whole Newton step
        value, gradient, information = glm.expansion(coefficients)
        for _ in range(_STEPS):
            information = information * (rows[:, None] == rows) if far else information
            if (change := self._change(gradient, information, least)) is None:
                return None
            step, move = np.zeros(coefficients.shape), _largest(change / self._units)
            step[:, rows, columns] = change
            # Convergence is quadratic, so the last two steps foretell the next.
            if not far and (move < tolerance or (move < 1e-4 and move**3 < 1e-9 * last**2)):
                if glm is self._glm:  # a step this short leaves no more than rounding to the cubic term
                    self.value = value + float(np.vdot(gradient, change)) / 2
                return coefficients + step
            longest = _largest(step.take(scaled, axis=1)) if scaled else 0.0
            if longest > LONGEST_STEP:
                step *= LONGEST_STEP / longest
            halvings = 0
            while (trial := glm.expansion(moved := coefficients + step)).value < value - 1e-14 * abs(value):
                if (halvings := halvings + 1) == _HALVINGS:
                    return None
                step /= 2
            coefficients, (value, gradient, information) = moved, trial
            last, far = 0.0 if halvings or far else move, far and move > _FAR
            if rough and longest < ROUGH_STEP:
                return coefficients
        return None

    def _change(self, gradient: Floats, information: Floats, least: Floats) -> Floats | None:
        """Return the step of the active coefficients. `least` is the information that a regular problem would have."""
        if (steps := self._steps) is None:
            inverse = _inverse(information, least, self._glm.concave)
            return None if inverse is None else np.vecdot(inverse, gradient[:, None])
        flat = steps.reshape(gradient.size, -1)
        reduced = flat.T @ (information @ steps).reshape(flat.shape)
        # The smallest cell sets the scale, since a direction may concern that cell alone.
        inverse = _inverse(reduced[None], (least * self._units**2).min(keepdims=True), self._glm.concave)
        return None if inverse is None else steps @ (inverse[0] @ (gradient.ravel() @ flat))


def _inverse(information: Floats, least: Floats, concave: bool) -> Floats | None:
    """Invert the information, with its negative curvatures turned. Return None if it is nearly singular."""
    scale = np.maximum(np.abs(information.diagonal(axis1=1, axis2=2)), least)
    try:
        if concave:
            inverse = np.linalg.inv(information)
        else:
            units = scale[..., None] ** -0.5
            eigenvalues, vectors = np.linalg.eigh(information * units * units.mT)
            inverse = (vectors * units / np.abs(eigenvalues)[:, None]) @ (vectors * units).mT
    except np.linalg.LinAlgError:
        return None
    return np.asarray(inverse) if _largest(inverse.diagonal(axis1=1, axis2=2) * scale) < _MOST_INFLATION else None


def _largest(values: Floats) -> float:
    """Return the largest magnitude, or NaN. On a few numbers, `argmax` is several times as fast as `max`."""
    sizes = np.abs(values)
    return float(sizes.item(sizes.argmax()))
