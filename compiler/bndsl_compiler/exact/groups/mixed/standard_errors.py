"""The standard errors of a mixed model, from the observed information by differences of the gradient."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bndsl_compiler.exact.groups.mixed.ascent import NEAR_BOUNDARY
from bndsl_compiler.exact.groups.mixed.gradient import Gradient
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective
from bndsl_compiler.exact.learning.derivatives.information import Inverse
from bndsl_compiler.exact.learning.derivatives.standard_errors import StandardErrors, delta_method
from bndsl_compiler.exact.learning.m_step.scales import at_limit
from bndsl_compiler.ir.results import Fit

_DIFFERENCE = 2e-3  # in rough standard errors
_RIDGE = 1e-4  # a curvature in those units, below which it belongs to parameters that are not identified
_FLAT = "There are no standard errors, since the likelihood is flat at the estimates."


def mixed_standard_errors(model: MixedModel, fit: Fit, unidentified: Collection[str]) -> StandardErrors:
    objective = Objective(model, fit.parameters, fit.restricted_loglik is not None)
    space, gradient, coordinates = objective.space, Gradient(objective), objective.space.coordinates
    point = objective.refined(objective.evaluated(space.start))[0]
    (slope, information), limited = gradient(point), np.zeros(len(space.names), dtype=bool)
    for name, flags in at_limit(model.network, fit.parameters).items():
        limited[coordinates.spans[name]] = coordinates.charts[name].coordinates(flags)
    held = space.bounded & (space.start**2 * information.diagonal() < (NEAR_BOUNDARY / 10) ** 2)
    held[space.rank :] |= limited[space.others]
    live = np.flatnonzero(~held & (information.diagonal() > 0))
    moves = np.diag(information.diagonal() ** -0.5)[live]
    hessian, known = moves @ information @ moves.T, space.rank * model.gaussian  # that block is exact already
    # A Gaussian model's gradient is so precise that a short step to one side will do.
    step = _DIFFERENCE / 20 if model.gaussian else _DIFFERENCE
    for column, move in enumerate(step * moves[known:], known):
        above = gradient(objective.evaluated(point.position + move)).gradient
        below = 2 * slope - above if model.gaussian else gradient(objective.evaluated(point.position - move)).gradient
        hessian[:, column] = moves @ (below - above) / (2 * step)
    hessian[known:, :known] = hessian[:known, known:].T
    eigenvalues, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    if not (kept := eigenvalues > _RIDGE * bool(unidentified)).all() and not unidentified:
        return StandardErrors({name: np.full(np.shape(value), np.nan) for name, value in fit.parameters.items()}, _FLAT)
    directions, sqrt = np.zeros((len(space.names), len(live))), np.zeros((len(space.names),) * 2)
    directions[space.linear], directions[space.others] = space.basis @ moves.T[: space.rank], moves.T[space.rank :]
    sqrt[:, : kept.sum()] = directions @ vectors[:, kept] / np.sqrt(eigenvalues[kept])
    inverses = [Inverse(np.arange(len(sqrt))[None], sqrt[None], 0 * sqrt[None])]
    errors = delta_method(coordinates, np.linalg.norm(directions, axis=1), inverses, unidentified, 0.0)[0]
    return StandardErrors(errors, "", objective.method, coordinates, inverses)
