"""The M step for coefficients under no constraint: every weight is free, is used once, and has no prior.

Each cell of each case is then an ordinary regression, which needs none of the planning of `least_squares`. Whatever is
nearly collinear or does not converge is left to the general solver, which can say what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Unknowns
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_NEWTON_STEPS, _HALVINGS = 20, 10
_MOST_INFLATION = 1e8  # of a coefficient's variance, by collinearity or by separated states


def is_unconstrained(parts: Sequence[Regression | GLMRegression], unknowns: Unknowns) -> bool:
    """Return whether the weights are the unknowns, one for one, but for a softmax's anchored state."""
    ids: list[Ints] = []
    for part in parts:
        first = part.learned_states.start if isinstance(part, GLMRegression) else 0
        if not part.design.learns_every_column or first > 1:
            return False
        ids.append(part.design.unknown_ids[:, first:])
    numbers = np.sort(np.concatenate(ids, axis=None))
    return unknowns.all_free and np.array_equal(numbers, np.arange(unknowns.count))


def best_unconstrained(
    parts: Sequence[Regression | GLMRegression], unknowns: Unknowns, parameters: Parameters, rough: bool
) -> dict[str, Floats] | None:
    """Return the best coefficients, or None if some are in doubt. With `rough`, a GLM takes only one Newton step."""
    values, matrices = np.zeros(unknowns.count + 1), []
    for part in parts:
        matrix = part.least_squares() if isinstance(part, Regression) else _newton(part, parameters, rough)
        if matrix is None:
            return None
        design = part.design
        values[design.unknown_ids] = matrix.take(design.learned_columns, axis=2) / design.learned_scales
        matrices.append(matrix)
    best = {name: np.asarray(values[ids]) for name, ids in unknowns.ids.items()}
    for part, matrix in zip(parts, matrices, strict=True):
        part.design.remember(best, matrix)
    return best


def _newton(glm: GLMRegression, parameters: Parameters, rough: bool) -> Floats | None:
    """Return the best weights by Newton's method with step halving, in the shape of `Design.matrix`."""
    if not glm.columns_vary:
        return None
    states, coefficients = glm.learned_states, glm.start(parameters)
    last = 0.0  # the size of the previous step, unless it was halved
    value, gradient, information = glm.expansion(coefficients)
    for _ in range(_NEWTON_STEPS):
        try:
            inverse = np.linalg.inv(information)
        except np.linalg.LinAlgError:
            return None
        scale = np.maximum(information.diagonal(axis1=1, axis2=2), glm.count[:, None])
        if not np.abs(inverse.diagonal(axis1=1, axis2=2) * scale).max() < _MOST_INFLATION:
            return None
        step = np.zeros(coefficients.shape)
        step[:, states] = (inverse @ gradient[:, states].reshape(len(step), -1, 1)).reshape(step[:, states].shape)
        # Convergence is quadratic, so the last two steps foretell the next.
        if (move := float(np.abs(step).max())) < 1e-7 or (move < 1e-4 and move**3 < 1e-9 * last**2):
            return glm.unstandardised(coefficients + step)
        for halvings in range(_HALVINGS):
            moved = coefficients + step / 2**halvings
            trial = glm.expansion(moved)
            if trial.value >= value - 1e-14 * abs(value):
                break
        else:
            return None
        coefficients = moved
        value, gradient, information = trial
        last = 0.0 if halvings else move
        if rough:
            return glm.unstandardised(coefficients)
    return None
