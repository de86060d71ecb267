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

LONGEST_STEP = 3.0  # of a scaled parameter, whose log likelihood may be nearly linear far from its maximum
ROUGH_STEP = 0.5  # a rough M step goes on after a longer one, which may lead to a limit or a collapse
_NEWTON_STEPS, _HALVINGS = 20, 10
_EXACT, _NEAR = 1e-7, 0.03  # the step at which a fit ends, and at which that of a part of the rows does
_FAR = 0.2  # a longer step shows that the maximum is still far
_MOST_INFLATION = 1e8  # of a coefficient's variance, by collinearity or by separated states


def is_unconstrained(parts: Sequence[Regression | GLMRegression], unknowns: Unknowns) -> bool:
    """Return whether the weights that are learned are the unknowns, one for one."""
    ids: list[Ints] = []
    for part in parts:
        design = part.design
        if isinstance(part, Regression):
            plain, own = design.learns_every_column, design.unknown_ids
        else:
            own, side = part.block_ids()
            one_term_each = set(design.coverage[design.active].tolist()) == {1}
            plain = own.shape[1] == side and one_term_each and bool(design.learned_scales.all())
        if not plain:
            return False
        ids.append(own)
    numbers = np.sort(np.concatenate(ids, axis=None))
    return unknowns.all_free and np.array_equal(numbers, np.arange(unknowns.count))


def best_unconstrained(
    parts: Sequence[Regression | GLMRegression], unknowns: Unknowns, parameters: Parameters, rough: bool
) -> dict[str, Floats] | None:
    """Return the best coefficients, or None if some are in doubt. With `rough`, a GLM takes only one Newton step."""
    values, matrices = np.zeros(unknowns.count + 1), []
    for part in parts:
        matrix = part.least_squares() if isinstance(part, Regression) else _newton(part, unknowns, parameters, rough)
        if matrix is None:
            return None
        design = part.design
        values[design.unknown_ids] = matrix.take(design.learned_columns, axis=2) / design.learned_scales
        matrices.append(matrix)
    best = unknowns.values(values)
    if unknowns.at_limit(best):
        return None
    for part, matrix in zip(parts, matrices, strict=True):
        part.design.remember({**parameters, **best}, matrix)
    return best


def _newton(glm: GLMRegression, unknowns: Unknowns, parameters: Parameters, rough: bool) -> Floats | None:
    """Return the best weights, in the shape of `Design.matrix`."""
    if not glm.columns_vary:
        return None
    design = glm.design
    scaled = [own.rows.start for own in design.learned_terms() if own.term.coefficient in unknowns.scaled]
    if fresh := unknowns.any_unset(design.names, parameters):
        parameters = {**parameters, **unknowns.values(np.zeros(unknowns.count + 1))}
        if len(design.terms) == len(design.learned_terms()):
            design.remember(parameters, np.zeros((len(design.cells), design.layout.height, design.width)))
    thin = glm.thinned() if fresh else None
    start = _maximised(thin, thin.start(parameters, fresh), scaled, _NEAR, rough=False, fresh=True) if thin else None
    found = None if start is None else _maximised(glm, start, scaled, _EXACT, rough, fresh=False)
    found = _maximised(glm, glm.start(parameters, fresh), scaled, _EXACT, rough, fresh) if found is None else found
    return None if found is None else glm.unstandardised(found)


def _maximised(
    glm: GLMRegression, coefficients: Floats, scaled: list[int], tolerance: float, rough: bool, fresh: bool
) -> Floats | None:
    """Take Newton steps, with step halving, from standardised coefficients. `scaled` lists bare predictors."""
    rows, columns = glm.design.active_entries
    units = glm.units[rows, 0]
    least = glm.count[:, None] / units**2
    last = 0.0  # the size of the previous step, unless it was shortened
    value, gradient, information = glm.expansion(coefficients)
    far = bool(scaled) and fresh  # from the maximum, where the curvature between a spread and a location misleads
    for _ in range(_NEWTON_STEPS):
        information = information * (rows[:, None] == rows) if far else information
        if (inverse := _inverse(information, least, glm.concave)) is None:
            return None
        change, step = (inverse @ gradient[..., None])[..., 0], np.zeros(coefficients.shape)
        step[:, rows, columns] = change
        # Convergence is quadratic, so the last two steps foretell the next.
        move = float(np.abs(change / units).max())
        if not far and (move < tolerance or (move < 1e-4 and move**3 < 1e-9 * last**2)):
            return coefficients + step
        longest = float(np.abs(step[:, scaled]).max()) if scaled else 0.0
        for halvings in range(_HALVINGS):
            moved = coefficients + step / (2**halvings * max(1.0, longest / LONGEST_STEP))
            trial = glm.expansion(moved)
            if trial.value >= value - 1e-14 * abs(value):
                break
        else:
            return None
        coefficients = moved
        value, gradient, information = trial
        last, far = 0.0 if halvings or far else move, far and move > _FAR
        if rough and longest < ROUGH_STEP:
            return coefficients
    return None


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
    return np.asarray(inverse) if np.abs(inverse.diagonal(axis1=1, axis2=2) * scale).max() < _MOST_INFLATION else None
