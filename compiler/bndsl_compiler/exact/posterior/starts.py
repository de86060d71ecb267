"""Finds values from which to seek the posterior's mode: those of `learn`, if it has any."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.starts import starting_values
from bndsl_compiler.exact.learning.api import RowSource, learn, random_values
from bndsl_compiler.exact.learning.nonlinear.structure import read_parameters
from bndsl_compiler.exact.learning.source import decisions_as_inputs
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error


class Start(NamedTuple):
    values: Parameters
    fit: Fit | None  # of the model, or else of its likelihood alone
    failure: Error | None = None  # why the model itself has no fit


def find_start(
    network: Network, supplied: Parameters, source: RowSource, options: LearnOptions, rng: np.random.Generator
) -> Start:
    """A posterior may be proper and have no mode, as in a funnel, or under a Dirichlet with an argument below 1."""
    if values := _without_learning(network, supplied, source, rng):
        return Start(values, None)
    try:
        return Start((fit := learn(network, supplied, source, options, rng)).parameters, fit)
    except Error as failure:
        declared, refusal = network.parameters, failure
    unknown = (name for name, p in declared.items() if p.formula is None and np.isnan(supplied[name][~p.free]).any())
    if not source.total_weight > 0 or any(unknown):
        raise refusal
    values = random_values(network, supplied, (), rng)
    for name, parameter in declared.items():
        if parameter.anchored is not None:
            values = {**values, name: np.where(parameter.anchored & np.isnan(supplied[name]), 0.0, values[name])}
    read = with_sources(declared, read_parameters(network))
    if any(parameter.has_prior for parameter in declared.values()):
        plain = replace(network, parameters={name: p.without_prior() for name, p in declared.items() if name in read})
        with suppress(Error):
            fit = learn(plain, {name: supplied[name] for name in plain.parameters}, source, options, rng)
            values = with_derived(declared, {**values, **fit.parameters})
            return Start(values, replace(fit, parameters=values), refusal)
    return Start(with_derived(declared, values), None, refusal)


def _without_learning(
    network: Network, supplied: Parameters, source: RowSource, rng: np.random.Generator
) -> Parameters | None:
    """Return a rough start for a plain mixed model, if no default prior needs its fit. That would double the time."""
    free = [parameter for parameter in network.parameters.values() if parameter.any_free]
    if not network.grouped or any(
        p.kind.is_variance and not (p.prior or (p.general_prior and p.general_prior.family)) for p in free
    ):
        return None
    with suppress(Error):
        model = MixedModel.of(decisions_as_inputs(network), supplied, source.gathered("a mixed model"))
        if model and model.effects.size and all(p.kind.is_variance or p.name in model.fixed_effects for p in free):
            return starting_values(model, supplied, rng)[0]
    return None
