"""Find different parameters with the same likelihood. An answer on which they differ is not identified."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.dispatch import identify, learn
from bndsl_compiler.exact.learning.initialise.random_values import random_values
from bndsl_compiler.exact.learning.source import RowSource
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Kind, Parameters
from bndsl_compiler.ir.priors import without_priors
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error, listing

_AS_GOOD = 1e-6  # a difference in log likelihood per row
_TRIES = 4


class EquivalentFits(NamedTuple):
    fits: list[Parameters]
    exact: bool  # False where EM found them, so that they differ a little in everything
    cause: str


def equivalent_fits(network: Network, rows: Rows | RowSource, fit: Fit) -> list[EquivalentFits]:
    """Refit from perturbed starts. Priors are left out, since they would choose among equally likely values."""
    found = identify(network, fit.parameters, rows)
    network = replace(network, parameters=without_priors(network))
    rng, equivalents = np.random.default_rng(0), []
    for names, start, cause in (
        (found.uninformed, _perturbed, "no row shows some combination of states in {}"),
        (found.unidentified, _unset, "the data cannot settle {}"),
    ):
        if not names:
            continue
        fits: list[Fit] = []
        for _ in range(_TRIES):
            with suppress(Error):  # a start whose variance collapses gives no fit
                values = start(network, fit.parameters, names, rng)
                fits.append(learn(network, values, rows, LearnOptions(restarts=1), rng))
        best = max([fit.loglik, *(other.loglik for other in fits)])
        equals = [other for other in fits if other.loglik >= best - _AS_GOOD * rows.total_weight]
        if len(equals) > 1:
            exact = not any(other.trace for other in equals)
            equivalents.append(
                EquivalentFits([other.parameters for other in equals], exact, cause.format(listing(names)))
            )
    return equivalents


def _perturbed(network: Network, values: Parameters, names: tuple[str, ...], rng: np.random.Generator) -> Parameters:
    """Perturb the parameters. Learning then restores the entries that the rows inform, and keeps the rest."""
    sampled, perturbed = random_values(network, values, names, rng), dict(values)
    for name in names:
        parameter, share = network.parameters[name], rng.uniform(0.1, 0.5)
        if parameter.kind.is_probability:
            moved = (1 - share) * values[name] + share * sampled[name]
        elif parameter.kind is Kind.COEFFICIENT:
            moved = np.where(values[name] == 0, share, values[name] * (1 + share))
        else:
            moved = values[name] * (1 + share)
        perturbed[name] = np.where(parameter.free, moved, values[name])
    return perturbed


def _unset(network: Network, values: Parameters, names: tuple[str, ...], _: np.random.Generator) -> Parameters:
    return {**values, **{name: np.where(network.parameters[name].free, np.nan, values[name]) for name in names}}
