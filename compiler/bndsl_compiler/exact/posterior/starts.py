"""Finds values from which to seek the posterior's mode: those of `learn`, if it has any."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.api import RowSource, learn, random_values
from bndsl_compiler.exact.learning.nonlinear.structure import read_parameters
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
