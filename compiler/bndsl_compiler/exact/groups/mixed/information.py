"""Which parameters of a mixed model the data identifies, and their standard errors."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bndsl_compiler.exact.groups.mixed.mode import Design
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective, Point
from bndsl_compiler.exact.groups.mixed.responses import is_gaussian
from bndsl_compiler.exact.groups.mixed.search import NEAR_BOUNDARY
from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.exact.learning.derivatives.information import Inverse
from bndsl_compiler.exact.learning.derivatives.standard_errors import StandardErrors, delta_method
from bndsl_compiler.exact.learning.m_step.scales import at_limit
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.results import Fit

_DIFFERENCE = 2e-3  # in rough standard errors
_NULL, _INVOLVED = 1e-6, 1e-4  # a singular value of columns of length 1; a coordinate's share of a null direction


def identify_mixed(model: MixedModel, values: Parameters) -> Identification:
    objective = Objective(model, values)
    informed, null = _ridges(objective)

    def names(flags: Flags) -> tuple[str, ...]:
        return tuple(dict.fromkeys(objective.names[place] for place in np.flatnonzero(flags)))

    return Identification(int(informed.sum()) - null.shape[1], names(null.any(axis=1)), names(~informed))


def mixed_standard_errors(model: MixedModel, fit: Fit, unidentified: Collection[str]) -> StandardErrors:
    """Invert the observed information, which is measured by differences of the gradient."""
    objective = Objective(model, fit.parameters, fit.restricted_loglik is not None)
    coordinates, rank, point = (
        objective.coordinates,
        objective.rank,
        objective.refined(objective.evaluated(objective.start))[0],
    )
    information, size = objective.slopes(point).information, len(coordinates.origin)
    held = coordinates.bounded.copy()
    held[objective.others] &= (objective.start**2 * information.diagonal())[rank:] < NEAR_BOUNDARY**2 / 100
    for name, flags in at_limit(model.network, fit.parameters).items():
        held[coordinates.spans[name]] |= coordinates.charts[name].coordinates(flags)
    live = np.flatnonzero(np.append(np.ones(rank, dtype=bool), ~held[objective.others]) & (information.diagonal() > 0))
    units = information.diagonal()[live] ** -0.5
    hessian = _hessian(objective, point, information, live, units)
    moves = np.array(
        [objective.point_of(move) - objective.point_of(0 * move) for move in np.eye(len(objective.start))[live]]
    )
    moves = moves.reshape(len(live), size).T * units
    null = _ridges(objective)[1] if unidentified else np.zeros((size, 0))
    eigenvalues, vectors = np.linalg.eigh(hessian)
    # The least eigenvalues belong to the ridges that the search could move along.
    flat = np.linalg.matrix_rank(null[objective.others]) if null.size else 0
    if (eigenvalues[flat:] <= 0).any():
        reason = "There are no standard errors, since the likelihood is flat at the estimates."
        return StandardErrors(
            {name: np.full(np.shape(value), np.nan) for name, value in fit.parameters.items()}, reason
        )
    sqrt, ridges, scales = np.zeros((size, size)), np.zeros((size, size)), np.linalg.norm(moves, axis=1)
    sqrt[:, : len(live) - flat] = moves @ vectors[:, flat:] / np.sqrt(eigenvalues[flat:])
    ridges[:, : null.shape[1]] = null / np.linalg.norm(null / np.where(scales > 0, scales, np.inf)[:, None], axis=0)
    inverses = [Inverse(np.arange(size)[None], sqrt[None], np.nan_to_num(ridges, posinf=0.0, neginf=0.0)[None])]
    errors = delta_method(coordinates, scales, inverses, unidentified, _INVOLVED)[0]
    return StandardErrors(errors, "", objective.method, coordinates, inverses)


def _hessian(objective: Objective, point: Point, information: Floats, live: Floats, units: Floats) -> Floats:
    """Return minus the Hessian, in the units. In a Gaussian model the block of the fixed effects is known."""
    found, known = information[np.ix_(live, live)] * units * units[:, None], objective.rank * objective.model.gaussian
    for column in range(known, len(live)):
        move = _DIFFERENCE * units[column] * (np.arange(len(point.position)) == live[column])
        below, above = (
            objective.slopes(objective.evaluated(point.position + sign * move)).gradient for sign in (-1, 1)
        )
        found[:, column] = (below - above)[live] * units / (2 * _DIFFERENCE)
    found[known:, :known] = found[:known, known:].T
    return (found + found.T) / 2


def _ridges(objective: Objective) -> tuple[Flags, Floats]:
    """Flag the coordinates that change the distribution of the data, and return the directions that do not.

    That distribution is known from the mean, the covariance and each response's own likelihood. A random vector times
    the covariance tells as much as the matrix, and a likelihood is seen at random predictors.
    """
    model, coordinates, rank = objective.model, objective.coordinates, objective.rank
    rng, count = np.random.default_rng(0), model.rows.count
    probe, position = rng.normal(size=count), objective.start.copy()
    # A variance of 0 has no derivative in its root, so the test is made nearby.
    zero = rank + np.flatnonzero(
        coordinates.bounded[objective.others] & (np.abs(position[rank:]) < 1e-7 * _size(position[rank:]))
    )
    position[zero] = 1e-2 * _size(position[rank:])
    centre = objective.design(position)[0]
    shifts = np.sqrt((centre.loadings**2).sum(axis=0)) * rng.normal(size=count).clip(-1, 1)

    def features(design: Design, offset: Floats) -> Floats:
        found = np.array([offset, design.gathered(design.scattered(probe)) + 0 * probe, 0 * probe])
        for span, response in model.spans:
            logs, _, bend = response.expansion(design.values, offset[span] + shifts[span])
            if response.number is not None and is_gaussian(response.case, response.number):
                found[1, span] += probe[span] / (bend * model.weights[span])
                found[2, span] = (model.weights[span] != 1) / bend
            else:
                found[0, span], found[2, span] = 0.0, logs
        return found

    def rates(move: Floats, offset: Floats | float = 0.0) -> Floats:
        designs = [objective.design(position + sign * move)[0] if move.any() else centre for sign in (-1, 1)]
        below, above = (features(own, own.offset + sign * offset) for own, sign in zip(designs, (-1, 1), strict=True))
        return above - below

    columns, steps = np.zeros((len(coordinates.origin), 3, count)), np.ones(len(coordinates.origin))
    step = 1e-5 * (np.abs(centre.offset).max() + np.abs(shifts).max() or 1.0)
    columns[objective.linear] = objective.raw_columns[:, None] * rates(0 * position, step) / step
    for place, own in enumerate(objective.others, rank):
        steps[own] = 1e-5 * (abs(position[place]) or _size(position[rank:]))
        columns[own] = rates(steps[own] * (np.arange(len(position)) == place))
    sizes = np.linalg.norm(features(centre, centre.offset + shifts), axis=1, keepdims=True)
    matrix = np.nan_to_num(columns / np.where(sizes > 0, sizes, 1.0)).reshape(len(columns), -1)
    informed = (lengths := np.linalg.norm(matrix, axis=1)) > 0
    # The fixed effects that the basis keeps are independent, however nearly collinear.
    change = np.diag(np.where(informed, 1 / lengths, 0.0))
    kept = np.flatnonzero(objective.linear)[objective.basis.any(axis=1)]
    change[np.ix_(objective.linear, kept)] = objective.basis
    scaled = (change.T @ matrix)[informed]
    change = change[:, informed] / (lengths := np.linalg.norm(scaled, axis=1))
    _, singular, directions = np.linalg.svd(np.linalg.qr((scaled / lengths[:, None]).T, mode="r"))
    null = change @ directions[np.append(singular, np.zeros(len(directions) - len(singular))) < _NULL].T
    shares = np.abs(null) * np.linalg.norm(matrix, axis=1)[:, None]
    return informed, np.where(shares > _INVOLVED * shares.max(axis=0, initial=0.0), null, 0.0) * steps[:, None]


def _size(numbers: Floats) -> float:
    return float(np.abs(numbers).max(initial=0.0)) or 1.0
