"""Builds the posterior's density from a start, and finds its modes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import relabelled_into_order
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.posterior.choice import Choice
from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.labels import Labels
from bndsl_compiler.exact.posterior.likelihoods import Stacked, some_of
from bndsl_compiler.exact.posterior.mode import Mode, axis_units, find_mode
from bndsl_compiler.exact.posterior.propriety import heavy_tailed, require_proper, uninformed, with_moments
from bndsl_compiler.exact.posterior.space import Space
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Kind, Parameters
from bndsl_grammar.diagnostics import error

_MOST_COORDINATES = 2000
_WIDEST_LOG = 2.0  # the longest unit of a logarithm
_LADDER = np.append(0, np.outer([1, -1], [1, 2, 4, 6, 8, 11, 14, 18, 22, 27, 33, 40]))
_GUESSES, _MOST_RIVALS = 64, 6
_LOW, _LIGHT = 20.0, 7.0  # how far below the best a rival's log density may be, and its log mass


def density_of(network: Network, choice: Choice, priors: Mapping[str, GeneralPrior], integrate: bool = True) -> Density:
    """Return the density of the coordinates that are neither integrated out nor uninformed."""
    likelihood = choice.likelihood(priors if integrate else {})
    own = {name: prior for name, prior in priors.items() if name not in likelihood.integrated}
    space = Space(network.parameters, choice.point, own)
    if len(space.names) > _MOST_COORDINATES:
        message = f"this posterior has no closed form, and {len(space.names):,} parameters are too many to sample"
        raise error(message, hint=f"The limit is {_MOST_COORDINATES:,}. Fix or tie some, or use `learn`.")
    density = Density(space, JointPrior(network.parameters, own), likelihood, choice.read, choice.sloped)
    point = space.point(choice.point)
    if isinstance(likelihood, Stacked):
        likelihood.check(space.sets(point + np.outer([0, 1e-3], np.abs(point) + space.logarithmic))[0])
        density.width = likelihood.width
    if (held := uninformed(density, point)).any() and likelihood.integrated:
        return density_of(network, choice, priors, integrate=False)
    space.active = ~held
    return density


def first_mode(density: Density, values: Parameters, guess: bool, rng: np.random.Generator) -> Mode | None:
    """Return None if no values are found under which the rows are possible. If `guess`, the values are only random."""
    space, point = density.space, density.space.point(values)
    if guess or not np.isfinite(density(point[None])[0]):
        sets, nearby = density.prior.draws(values, _GUESSES, rng), rng.normal(size=(_GUESSES, len(point)))
        points = [point, 0 * point, *(point + nearby), *(0.1 * nearby)]
        for number in range(_GUESSES):
            with suppress(np.linalg.LinAlgError):
                points.append(space.point(some_of(sets, number)))
        if not np.isfinite((logs := density(np.array(points))).max()):
            return None
        point = points[logs.argmax()]
    for _ in range(1 + bool(space.hierarchical)):
        point = _pulled(density, point) if space.hierarchical else point
        mode, units = _climbed(density, point)
        point = mode.centre
    require_proper(density, mode, units)
    mode = mode if mode.flat is None else mode._replace(basis=np.diag(units))
    density.with_moments = with_moments(density, mode)
    if not len(places := heavy_tailed(density, mode)):
        return mode
    space.stretches = places, point[places], 2 * np.linalg.norm(mode.basis[places], axis=1)
    return _climbed(density, np.where(np.isin(np.arange(len(point)), places), 0.0, point))[0]


def all_modes(
    network: Network, density: Density, first: Mode, labels: Labels, rivals: Sequence[Parameters]
) -> list[Mode]:
    """Return the modes that have a real share of the mass, the largest first."""
    space, modes = density.space, [first]

    def is_new(point: Floats) -> bool:
        return all(np.linalg.norm(np.linalg.solve(mode.basis, point - mode.centre)) > 1 for mode in modes)

    def placed(values: Parameters) -> Floats:
        return space.point(labels.restored(relabelled_into_order(network, values)))

    own = ({name: values.get(name, value) for name, value in space.values(first.centre).items()} for values in rivals)
    points = [placed(values) for values in (*own, *labels.rivals) if all(np.isfinite(v).all() for v in values.values())]
    logs = density(np.array(points)) if points else np.zeros(0)
    for number in np.argsort(-logs)[:_MOST_RIVALS]:
        if logs[number] > first.log_density - _LOW and is_new(points[number]):
            centre = placed(space.values(_climbed(density, points[number])[0].centre))
            if is_new(centre) and (mode := _climbed(density, centre)[0]).flat is None and is_new(mode.centre):
                modes += [mode] if density.labelled(mode.centre[None])[0] else []
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _LIGHT]


def _units(density: Density, point: Floats, of_likelihood: bool = False) -> tuple[Floats, Floats]:
    logarithmic = density.space.logarithmic
    steps = np.where(logarithmic, 0.1, 0.01 * np.abs(point) + 1e-3)
    most = np.where(logarithmic, _WIDEST_LOG, 1e20 * steps)
    return axis_units(density.logliks if of_likelihood else density, point, steps, most)


def _climbed(density: Density, point: Floats) -> tuple[Mode, Floats]:
    """Return a mode, and the units of the coordinates. A start at a boundary is first moved to the right magnitude."""
    space, units, moved = density.space, _units(density, point)[0], False
    for place in np.flatnonzero(space.logarithmic & (units >= _WIDEST_LOG)):
        if space.declared[space.names[place]].kind is not Kind.PROBABILITIES:
            trials = point + np.outer(_LADDER, np.arange(len(point)) == place)
            point, moved = trials[density(trials).argmax()], True
    units = np.nan_to_num(_units(density, point)[0] if moved else units, posinf=1.0)
    density.use_slopes(point, np.diag(units))
    return find_mode(density, point, np.diag(units)), units


def _pulled(density: Density, point: Floats) -> Floats:
    """Measure the likelihood's pull on each coordinate at a point, and return that point in the new coordinates."""
    space, values = density.space, density.space.values(point)
    space.pulls, pulls = None, np.zeros((2, len(space.active)))
    units, slopes = _units(density, point := space.point(values), of_likelihood=True)
    pulls[:, space.active] = units**-2, point / units**2 + slopes
    space.pulls = pulls
    return space.point(values)
