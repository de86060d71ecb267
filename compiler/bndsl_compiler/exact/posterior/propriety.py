"""Finds the entries that no row informs, and refuses a posterior that cannot be normalised."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.mode import Mode
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior
from bndsl_compiler.ir.priors import hyperparameters
from bndsl_grammar.diagnostics import Error, error, listing

_FAR, _FAR_LOG = 1e5, 25.0  # standard deviations, and the change in a logarithm
_HEAVY = -6.0  # the log of the share of the mass that lies so far out, above which it cannot be ignored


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


def require_proper(density: Density, mode: Mode, units: Floats, priors: Mapping[str, GeneralPrior]) -> None:
    """Look far along each coordinate that has an improper prior, both alone and with the others following it."""
    space, covariance = density.space, mode.basis @ mode.basis.T
    improper, sds = np.isin(space.names, density.prior.improper), np.sqrt(covariance.diagonal())
    if mode.flat is not None and (involved := np.abs(mode.flat / units) > 0.01 * np.abs(mode.flat / units).max()).any():
        if (involved & improper).any():
            cause = "the rows do not determine them" if involved.sum() > 1 else "the rows do not bound it"
            raise _improper(space.labels(involved), cause, space.names[involved & improper], priors)
    if not improper.any():
        return
    places, alone = np.flatnonzero(improper), np.diag(np.linalg.norm(np.linalg.inv(mode.basis), axis=0) ** -1)
    directions = np.vstack([sign * own[places] for own in (alone, covariance / sds[:, None]) for sign in (1, -1)])
    lengths = np.minimum(_FAR, _FAR_LOG / np.abs(directions * space.logarithmic).max(axis=1))
    shares = density(mode.centre + lengths[:, None] * directions) - mode.log_density + np.log(lengths)
    if (heavy := (shares > _HEAVY).reshape(4, -1)).any():
        flags = np.isin(np.arange(len(sds)), places[heavy.any(axis=0)])
        if space.logarithmic[flags].all():
            cause = (
                "it does not fall off towards " + ("infinity" if heavy[::2].any() else "0") + ", as with too few rows"
            )
        else:
            cause = "it does not fall off towards infinity, as under separation, or where a hidden state may be empty"
        raise _improper(space.labels(flags), cause, space.names[flags], priors)


def _improper(labels: list[str], cause: str, names: np.ndarray, priors: Mapping[str, GeneralPrior]) -> Error:
    owners = list(dict.fromkeys(names.tolist()))
    hint = f"Give {listing(owners)} a proper prior, in place of {priors[owners[0]].text}."
    return error(f"the posterior is improper in {listing(labels)}: {cause}", priors[owners[0]].span, hint)
