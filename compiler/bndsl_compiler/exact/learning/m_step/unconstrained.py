"""The M step for cases that can be solved apart: no two share a coefficient, and none is fixed in part or has a prior.

Each cell of such a case is an ordinary regression, or else a small GLM shares weights among its cells. Neither needs
the planning of `least_squares`. Whatever is nearly collinear or does not converge is left to the general solver, which
can say what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Design, Unknowns
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.least_squares import SUSPECT
from bndsl_compiler.exact.learning.m_step.newton import Newton
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_MOST_ENTRIES = 20_000  # of the matrix that maps a GLM's shared unknowns to the weights of its cells


def is_unconstrained(parts: Sequence[Regression | GLMRegression], unknowns: Unknowns) -> bool:
    """Return whether each unknown belongs to one case, and to only one weight unless that case is a small GLM."""
    ids: list[Ints] = []
    for part in parts:
        design = part.design
        if isinstance(part, Regression):
            if not design.learns_every_column:
                return False
            ids.append(design.unknown_ids)
        elif design.one_unknown_each or len(design.cells) * design.active.sum() * len(design.unknowns) < _MOST_ENTRIES:
            ids.append(design.unknowns)
        else:
            return False
    numbers = sorted(number for own in ids for number in own.ravel().tolist())
    return unknowns.all_free and numbers == list(range(unknowns.count))


def best_unconstrained(
    parts: Sequence[Regression | GLMRegression], unknowns: Unknowns, parameters: Parameters, rough: bool
) -> dict[str, Floats] | None:
    """Return the best coefficients, or None if some are in doubt. With `rough`, a GLM takes only one Newton step."""
    positions, matrices = np.zeros(unknowns.count + 1), []
    for part in parts:
        design = part.design
        if isinstance(part, GLMRegression) and not design.one_unknown_each:
            if (found := _shared(part, unknowns, parameters, rough)) is None:
                return None
            positions[design.unknowns] = found
            continue
        matrix = part.least_squares() if isinstance(part, Regression) else _apart(part, unknowns, parameters, rough)
        if matrix is None:
            return None
        positions[design.unknown_ids] = matrix.take(design.learned_columns, axis=2) / design.learned_scales
        matrices.append((design, matrix))
    best = unknowns.values(positions)
    if unknowns.at_limit(best):
        return None
    updated = {**parameters, **best}
    for design, matrix in matrices:
        design.remember(updated, matrix)
    return best


def _apart(glm: GLMRegression, unknowns: Unknowns, parameters: Parameters, rough: bool) -> Floats | None:
    """Return the best weights of each cell, in the shape of `Design.matrix`."""
    if not glm.columns_vary:
        return None
    if fresh := unknowns.any_unset(glm.design.names, parameters):
        parameters = _origin(glm.design, unknowns, parameters)
    newton = Newton(glm, unknowns)
    if (found := newton.maximum(lambda own: own.start(parameters, fresh), fresh, rough)) is None:
        return None
    matrix = glm.unstandardised(found)
    if glm.exact_values and newton.value is not None:
        glm.maximum = matrix, newton.value
    return matrix


def _shared(glm: GLMRegression, unknowns: Unknowns, parameters: Parameters, rough: bool) -> Floats | None:
    """Return the best positions of the case's unknowns. Newton's method works in an orthonormal basis of their span."""
    design, (rows, columns) = glm.design, glm.design.active_entries
    units = glm.units[rows]
    owners = glm.block_ids()[0][..., None] == design.unknowns
    span = (glm.jacobian @ owners / units).reshape(-1, len(design.unknowns))
    if len(span) < span.shape[1]:
        return None
    basis, triangle = np.linalg.qr(span)
    if not (triangle.diagonal() ** 2 > SUSPECT**2 * (span * span).sum(axis=0)).all():
        return None
    fresh = unknowns.any_unset(design.names, parameters)
    zeros = _origin(design, unknowns, parameters)
    origin, steps = glm.start(zeros, fresh=False), basis.reshape(len(design.cells), len(rows), -1) * units

    def coordinates(coefficients: Floats) -> Floats:
        return ((coefficients - origin)[:, rows, columns] / units[:, 0]).ravel() @ basis

    def start(own: GLMRegression) -> Floats:
        projected = origin.copy()
        projected[:, rows, columns] += steps @ coordinates(own.start(zeros if fresh else parameters, fresh))
        return projected

    found = Newton(glm, unknowns, steps).maximum(start, fresh, rough)
    return None if found is None else np.asarray(np.linalg.solve(triangle, coordinates(found)))


def _origin(design: Design, unknowns: Unknowns, parameters: Parameters) -> Parameters:
    """Return the values with every unknown at position 0."""
    zeros = {**parameters, **unknowns.values(np.zeros(unknowns.count + 1))}
    if len(design.terms) == len(design.learned_terms()):
        design.remember(zeros, np.zeros((len(design.cells), design.layout.height, design.width)))
    return zeros
