"""Measures how slowly the density falls far beyond the draws, which decides whether a moment exists.

Draws from a tail are carried out along rays. If the mass falls like the power -1/k of a value's size, that value has
no variance from k = 1/2 and no mean from k = 1. A tail may be heavier along a ray that is not tried.
"""

from __future__ import annotations

from copy import copy

import numpy as np

from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.importance import Sample
from bndsl_compiler.exact.posterior.likelihoods import some_of
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.parameters import Floats, Kind

_NEAR, _FAR = np.log([1e2, 1e4])  # how many times farther out the draws are carried
_LEVELS = np.array([0.005, 0.01, 0.02, 0.98, 0.99, 0.995])  # of the draws that are carried
_MOST_POINTS = 4000
_LOW = -7.0  # the log of a tail's height beside the draws, below which it is a far plateau, and is ignored


def tail_indices(density: Density, sample: Sample, centre: Floats) -> dict[str, Floats]:
    """Return the largest k that is found for each entry, or 0."""
    space, names = density.space, density.space.names
    unbounded = [place for place, name in enumerate(names) if not space.declared[name].kind.is_probability]
    if not (heavy := [place for place in unbounded if names[place] not in density.with_moments]):
        return {}
    points, density = np.vstack([centre, sample.points]), copy(density)
    if space.stretches:
        places, centres, scales = space.stretches
        points[:, places] = centres + scales * np.sinh(points[:, places])
        density.space = space = copy(space)
        space.stretches = None
    centre, points, each, rays = points[0], points[1:], np.eye(len(centre)), []
    # The others may stay, grow with it as in a cone, or shrink to make up for it.
    signed = np.array([space.declared[name].kind is Kind.COEFFICIENT for name in names])
    company = [0 * centre, signed, *(sign * each[heavy].sum(axis=0) for sign in (1, -1)), *each[unbounded]]
    for others in np.array(company, dtype=float):
        rays += [(place, np.where(each[place], 1.0, others)) for place in heavy]
    rays = list({(place, ray.tobytes()): (place, ray) for place, ray in rays}.values())
    rays = rays[: _MOST_POINTS // (3 * len(_LEVELS))]
    orders = {place: np.argsort(points[:, place]) for place, _ in rays}
    ends = {place: own[sample.weights[own].cumsum().searchsorted(_LEVELS)] for place, own in orders.items()}
    starts = np.vstack([points[ends[place]] for place, _ in rays])
    # The sign of a logarithm's move is that of the tail in which its draw lies.
    sides = np.where(space.logarithmic, np.sign(_LEVELS - 0.5)[:, None], 1.0)
    moves = np.vstack([ray * (sides if space.logarithmic[place] else 1 + 0 * sides) for place, ray in rays])

    def carried(distance: float) -> tuple[Floats, Floats]:
        steps = distance * moves
        moved = np.where(space.logarithmic, starts + steps, centre + (starts - centre) * np.exp(steps))
        return moved, density(moved) + steps @ ~space.logarithmic

    (near, higher), (far, lower) = carried(_NEAR), carried(_FAR)
    fall = (higher - lower) / (_FAR - _NEAR)
    if not (kept := (fall > 0.1) & (fall < 8) & (higher + fall * _NEAR - carried(0.0)[1] > _LOW)).any():
        return {}

    def sizes(moved: Floats) -> dict[str, Floats]:
        sets = density.likelihood.completed(some_of(space.sets(moved)[0], kept), np.random.default_rng(0))
        return {name: np.log(np.abs(own)) for name, own in with_derived(space.declared, sets, kept.sum()).items()}

    before, after = sizes(near), sizes(far)
    # A value grows like a power of the distance. Rounding it removes the effect of where the value began.
    growths = {
        name: np.floor(2 * np.nan_to_num(after[name] - before[name]) / (_FAR - _NEAR) + 0.2) / 2 for name in before
    }
    return {name: np.asarray((own.T / fall[kept]).T.max(axis=0)) for name, own in growths.items()}
