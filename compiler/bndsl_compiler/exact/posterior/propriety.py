"""Finds the entries that no row informs and the heavy tails, and refuses a posterior that cannot be normalised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from bndsl_compiler.exact.learning.api import RowSource, identify
from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.diagnostics import log_sum
from bndsl_compiler.exact.posterior.mode import Mode
from bndsl_compiler.exact.posterior.proposals import Proposal
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Ints, Kind
from bndsl_compiler.ir.priors import hyperparameters
from bndsl_grammar.diagnostics import Diagnostic, Error, listing

_FAR, _FAR_LOG = 1e5, 25.0  # standard deviations, and the change in a logarithm
_HEAVY = -6.0  # the log of the share of the mass that lies so far out, above which it cannot be ignored
_LIGHT = -100.0  # the same, below which a tail has several moments
_TAIL, _THIN = 10.0, -9.0  # the same for a tail that is worth stretching
_PLATEAU = -8.0  # the log of its height beside the mode, above which it is an error
_PLATEAU_DRAWS = 64
_MERGING = 15.0  # standard deviations: states that are farther apart have no real mass where they merge
_ROOT_2PI = np.log(2 * np.pi) / 2


class Improper(Error):
    """The posterior cannot be normalised."""


def uninformed(density: Density, point: Floats) -> Flags:
    """Flag the coordinates with an improper prior on which nothing depends."""
    space = density.space
    read = with_sources(space.declared, (name for p in space.declared.values() for name in hyperparameters(p)))
    flags = np.isin(space.names, list(set(density.prior.improper) - read))
    top = density.logliks(point[None])[0] if flags.any() else 0.0
    for steps in (0.5 + 0 * point, np.where(space.logarithmic, 50.0, -1e6 * (1 + np.abs(point)))):
        if flags.any():
            flags[flags] = np.abs(density.logliks(point + np.diag(steps)[flags]) - top) <= 1e-12 * abs(top)
    return flags


def require_proper(density: Density, mode: Mode, units: Floats) -> None:
    """Look for a direction with no curvature, and far along each coordinate that has an improper prior."""
    space, improper = density.space, np.isin(density.space.names, density.prior.improper)
    shares = np.zeros(len(units)) if mode.flat is None else np.abs(mode.flat / units)
    if ((involved := shares > 0.01 * shares.max()) & improper).any():
        cause = "the rows do not determine them" if involved.sum() > 1 else "the rows do not bound it"
        raise _improper(space.labels(involved), cause, space.names[involved & improper], space.priors)
    if (flags := np.asarray(_far_shares(density, mode, improper, _FAR).max(axis=0) > _HEAVY)).any():
        scales = space.logarithmic[flags].all()
        cause = "with too few rows or levels" if scales else "under separation, or where a hidden state may be empty"
        raise _improper(space.labels(flags), f"it does not fall off, as {cause}", space.names[flags], space.priors)


def ridge(network: Network, source: RowSource, density: Density, mode: Mode) -> list[str]:
    """Return the parameters that the rows do not determine. It is an error if no proper prior does either.

    A curved ridge has a curvature along every straight line, so only the rank of the information shows it.
    """
    space, improper = density.space, density.prior.improper
    try:
        names = [n for n in identify(network, space.values(mode.centre), source).unidentified if n in space.names]
    except Error:
        return []
    if names and all(name in improper for name in names):
        cause = "the rows do not determine them, so it has a level ridge"
        raise _improper(names, cause, np.array(names), space.priors)
    return names


def plateau_notes(density: Density, mode: Mode, proposal: Proposal, rng: np.random.Generator) -> list[str]:
    """Where a hidden state may be empty, its parameters have a plateau, which only a proper prior keeps finite.

    Any mixture has one. It is an error if a prior of a reasonable width would put a real share of the mass there,
    and a note however low it is.
    """
    space, points = density.space, proposal.draw(_PLATEAU_DRAWS, rng)
    flat = [name for name in density.prior.improper if space.declared[name].kind is Kind.COEFFICIENT]
    chosen, logs = np.isin(space.names, flat), space.sets(points)[1] - proposal.log_density(points)
    volume, seen = np.log(len(points)) + mode.log_mass + len(chosen) * _ROOT_2PI, np.zeros(len(chosen), dtype=bool)
    for place in np.flatnonzero(chosen):
        alone, step = np.arange(len(chosen)) == place, _FAR * np.linalg.norm(mode.basis[place])
        far = points + (move := alone * (_FAR_LOG / 2 if space.logarithmic[place] else step))
        if log_sum(np.fmax(density(far) - space.sets(far)[1] + logs, -np.inf)) - volume > _PLATEAU:
            cause = "the rows allow a hidden state to be empty, and then nothing bounds it"
            raise _improper(space.labels(alone), cause, space.names[alone], space.priors)
        seen[place] = np.ptp(density.logliks(mode.centre + np.outer([1, 1.2], move))) < 0.01
    note = "A hidden state could be empty, so a flat prior leaves {} a low, endless tail, which the draws leave out."
    return [note.format(listing(space.labels(seen)))] if seen.any() else []


def short_of_plateaus(density: Density, modes: Sequence[Mode]) -> Floats:
    """Return bounds (2, coordinates) within which states can merge, but an empty one cannot follow an endless tail."""
    improper, centres = np.isin(density.space.names, density.prior.improper), np.array([m.centre for m in modes])
    reach = np.where(improper, _MERGING * np.linalg.norm(modes[0].basis, axis=1), np.inf)
    high = centres.max(axis=0) + np.where(improper & density.space.logarithmic, np.minimum(reach, 1.5), reach)
    return np.array([np.where(density.space.logarithmic, -np.inf, centres.min(axis=0) - reach), high])


def heavy_tailed(density: Density, mode: Mode) -> Ints:
    """Return the places of the coordinates along which the density falls far more slowly than a Gaussian's."""
    every = np.ones(len(mode.centre), dtype=bool)
    return np.flatnonzero((_far_shares(density, mode, every, _TAIL) > _THIN).any(axis=0))


def with_moments(density: Density, mode: Mode) -> set[str]:
    """Return the free parameters whose tails fall so fast that their moments surely exist.

    A coefficient's tail is also heavy where that of a scale is.
    """
    space, shares = density.space, _far_shares(density, mode, np.ones(len(mode.centre), dtype=bool), _FAR)
    signed = np.array([space.declared[name].kind is Kind.COEFFICIENT for name in space.names])
    bounded = np.array([space.declared[name].kind.is_probability for name in space.names])
    heavy = (np.where(signed, shares.max(axis=0), shares[::2].max(axis=0)) > _LIGHT) & ~bounded
    free = (p for p in space.declared.values() if p.any_free and p.name not in space.names[heavy])
    return {p.name for p in free if p.kind is not Kind.COEFFICIENT or not (heavy & ~signed).any()}


def _far_shares(density: Density, mode: Mode, chosen: Flags, distance: float) -> Floats:
    """Return roughly the log of the share of the mass at a distance along the chosen coordinates, (4, coordinates).

    Each moves up and down, first alone and then with the others following it.
    """
    shares, covariance = np.full((4, len(chosen)), -np.inf), mode.basis @ mode.basis.T
    if chosen.any():
        alone = np.diag(1 / np.linalg.norm(np.linalg.inv(mode.basis), axis=0))
        together = covariance / np.sqrt(covariance.diagonal())[:, None]
        directions = np.vstack([sign * own[chosen] for own in (alone, together) for sign in (1, -1)])
        lengths = np.minimum(distance, _FAR_LOG / np.abs(directions * density.space.logarithmic).max(axis=1))
        logs = density(mode.centre + lengths[:, None] * directions) - mode.log_density
        shares[:, chosen] = (logs + np.log(lengths)).reshape(4, -1)
    return shares


def _improper(labels: list[str], cause: str, names: np.ndarray, priors: Mapping[str, GeneralPrior]) -> Error:
    owners = list(dict.fromkeys(names.tolist()))
    prior = priors[owners[0]]
    default = "the default flat prior" if prior.family == "Flat" else f"the default, {prior.text}"
    hint = f"Give {listing(owners)} a proper prior, in place of {default if prior.default else prior.text}."
    return Improper(Diagnostic(f"the posterior is improper in {listing(labels)}: {cause}", prior.span, hint))
