"""Which parameters of a mixed model the data identifies, by the rank of the derivatives of the data's distribution."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.groups.mixed.mode import Design
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective
from bndsl_compiler.exact.groups.mixed.responses import is_gaussian
from bndsl_compiler.exact.groups.mixed.starts import with_usual_variances
from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters

_DIFFERENCE = 1e-5  # relative
_NULL, _INVOLVED = 1e-6, 1e-4  # a singular value of columns of length 1; a coordinate's share of a null direction


def identify_mixed(model: MixedModel, values: Parameters) -> Identification:
    """A variance of 0 would have no derivative in its root, so the effects' variances take ordinary values."""
    objective = Objective(model, with_usual_variances(model, values, {p.name for _, p in model.variances}))
    space, rates = objective.space, _rates(objective)
    informed = (lengths := np.linalg.norm(rates, axis=1)) > 0
    # In their basis, the fixed effects that it keeps are independent however nearly collinear they are.
    change, linear = np.eye(len(rates)), np.flatnonzero(space.linear)
    change[np.ix_(linear, linear[space.basis.any(axis=1)])] = space.basis
    columns = (change := change[:, informed]).T @ rates
    sizes = np.linalg.norm(columns, axis=1)
    _, singular, directions = np.linalg.svd(np.linalg.qr(columns.T / sizes, mode="r"))
    null = directions[np.count_nonzero(singular > _NULL) :]
    shares = np.abs(null / sizes @ change.T) * lengths

    def names(flags: Flags) -> tuple[str, ...]:
        return tuple(dict.fromkeys(space.names[place] for place in np.flatnonzero(flags)))

    return Identification(int(informed.sum()) - len(null), names((shares > _INVOLVED).any(axis=0)), names(~informed))


def _rates(objective: Objective) -> Floats:
    """Return the derivatives in each coordinate of the mean, the covariance, and the responses' own likelihoods.

    A random vector times the covariance tells as much as the matrix, and a likelihood is seen at random predictors.
    """
    model, space, rng = objective.model, objective.space, np.random.default_rng(0)
    probe, centre = rng.normal(size=model.rows.count), objective.design(space.start)[0]
    shifts = np.linalg.norm(centre.loadings, axis=0) * rng.uniform(-1, 1, len(probe))

    def features(design: Design, move: Floats | float = 0.0) -> Floats:
        found = np.zeros((3, len(probe)))
        found[0], found[1] = design.offset + shifts + move, design.gathered(design.scattered(probe))
        for span, response in model.spans:
            logs, _, bend = response.expansion(design.values, found[0, span])
            if response.number is not None and is_gaussian(response.case, response.number):
                found[1, span] += probe[span] / (bend * model.weights[span])
                found[2, span] = (model.weights[span] != 1) / bend
            else:
                found[0, span], found[2, span] = 0.0, logs
        return found

    found, step = np.zeros((len(space.names), 3, len(probe))), _DIFFERENCE * np.abs(centre.offset + shifts).max() or 1.0
    found[space.linear] = space.raw_columns[:, None] * (features(centre, step) - features(centre, -step))
    for place, own in enumerate(space.others, space.rank):
        size = np.abs(space.coordinates.origin[space.coordinates.spans[space.names[own]]]).max() or 1.0
        size = abs(space.start[place]) if space.bounded[place] else size
        move = _DIFFERENCE * size * (np.arange(len(space.start)) == place)
        found[own] = features(objective.design(space.start + move)[0]) - features(
            objective.design(space.start - move)[0]
        )
    sizes = np.linalg.norm(features(centre) - np.eye(3, 1) * centre.offset, axis=1, keepdims=True)
    return np.nan_to_num(found / np.where(sizes > 0, sizes, 1.0)).reshape(len(found), 3 * len(probe))
