"""Expectations that have no closed form, by likelihood weighting on scrambled Sobol points.

All rows share the points, so the difference between two rows has far less error than either has alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtri

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.evaluation import log_probabilities, log_probability, numeric_value, numpy_model
from bndsl_compiler.sampling.quantiles import moments, range_probability, truncated_value
from bndsl_compiler.sampling.summation.conditionals import NeedsIntegral, NoClosedForm, is_known
from bndsl_compiler.sampling.summation.factors import of_values
from bndsl_compiler.sampling.summation.inference import expectations
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.unchecked import Unchecked

REPLICATES = 16
MOST_DRAWS = 2**23  # of all nodes in all rows

_FEWEST_POINTS, _MOST_POINTS = 16, 2**13  # in each replicate
_STANDARD_ERRORS = 8
_MISSED = 1e-3  # the share of an expectation that may lie where no point fell
_DRAWS_AT_ONCE = 2**18
_LEAST_SHARE = 0.01  # the effective sample size, over the number of points


def replicated_expectations(query: Query, targets: Sequence[Target], draws: int = MOST_DRAWS) -> Floats:
    """Return the targets' expectations, of shape (replicates, rows, quantities). A closed form has one replicate."""
    try:
        return np.hstack([expectations(query, target) for target in targets])[None]
    except NeedsIntegral as reason:
        needed = ancestors(query.network, [*(t.name for t in targets), *query.known, *query.likelihoods, *query.ranges])
        variables = {name: variable for name, variable in query.network.variables.items() if name in needed}
        nodes = {name: cases for name, cases in query.network.nodes.items() if name in needed}
        points = min(_MOST_POINTS, draws // (REPLICATES * query.rows * len(nodes)))
        if points < _FEWEST_POINTS:
            raise Unchecked(f"{reason}, and integrating so many rows would take too long") from None
    query = replace(query, network=Network(variables, nodes, query.network.parameters))
    uniforms = _sobol_points(sum(variables[name].size for name in nodes), points.bit_length() - 1)
    step, parts = max(1, _DRAWS_AT_ONCE // len(uniforms)), []
    for start in range(0, query.rows, step):
        known = {name: values[start : start + step] for name, values in query.known.items() if len(values) > 1}
        parts.append(_simulated(query.given(known), targets, uniforms))
    return np.concatenate(parts, axis=1)


def simulation_error(replicates: Floats) -> Floats:
    """Return a bound on the error of the replicates' mean, which fails about once in a million times."""
    if len(replicates) == 1:
        return np.zeros(replicates.shape[1:])
    return _STANDARD_ERRORS * replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates)) + _MISSED * abs(replicates[0])


@lru_cache(maxsize=2)
def _sobol_points(size: int, log_count: int) -> Floats:
    """Return points in the unit cube, one replicate after another."""
    from scipy.stats import qmc

    rng = np.random.default_rng(0)
    return np.vstack([qmc.Sobol(size, rng=rng).random_base2(log_count) for _ in range(REPLICATES)]) + 2.0**-31


@np.errstate(all="ignore")
def _simulated(query: Query, targets: Sequence[Target], uniforms: Floats) -> Floats:
    """Run the model on arrays of shape (points, rows). A target below all the evidence gives its conditional mean."""
    network, shape = query.network, (len(uniforms), query.rows)
    upstream = ancestors(network, [*query.known, *query.likelihoods, *query.ranges])
    columns = iter(uniforms.T[..., None])
    logs, found = np.zeros(shape), {}

    def shaped(name: str, values: Any) -> Any:
        return values if network.variables[name].discrete or network.variables[name].components else values[..., 0]

    def choose(name: str, site: Any) -> Any:
        variable = network.variables[name]
        if variable.components and (name in query.known or name in query.ranges):
            raise Unchecked(f"simulation cannot be conditioned on the vector `{name}`")
        if variable.discrete:
            probs = np.exp(log_probabilities(site)) * query.likelihoods.get(name, 1)
            if name in query.known:
                probs = probs * np.eye(variable.size)[query.known[name]]
            totals = probs.cumsum(-1)
            logs[...] += np.log(totals[..., -1])
            value = (totals[..., :-1] <= next(columns)[..., None] * totals[..., -1:]).sum(-1)
        elif name in query.known:
            value = query.known[name]
            logs[...] += log_probability(site, value[:, 0])
        elif name in query.ranges:
            drawn, log_mass = truncated_value(site, query.within(name), ndtri(next(columns)))
            logs[...] += np.where(query.within(name).contains(drawn), log_mass, -np.inf)
            value = drawn[..., None]
        else:
            value = numeric_value(site, ndtri(np.stack([next(columns) for _ in range(variable.size)], axis=-1)))
            value = value if variable.components else value[..., None]
        for target in (target for target in targets if target.name == name):
            if name in upstream or variable.components:
                found[target] = of_values(network, target, value)
            elif variable.discrete:
                found[target] = probs
            else:
                found[target] = (range_probability(site, target.range) if target.range else moments(site)[0])[..., None]
        return shaped(name, value)

    inputs = network.variables.keys() - network.nodes.keys()
    if missing := sorted(inputs - query.known.keys()):
        raise NoClosedForm(f"nothing gives the input `{missing[0]}`")
    found |= {t: of_values(network, t, query.known[t.name]) for t in targets if is_known(query.known, t.name)}
    numpy_model(network, query.parameters, {name: shaped(name, query.known[name]) for name in inputs})(choose)
    weights = np.exp(logs - logs.max(axis=0))
    if not (weights.mean(axis=0) ** 2 >= _LEAST_SHARE * (weights**2).mean(axis=0)).all():
        raise Unchecked("the evidence is too improbable to be simulated")
    values = np.concatenate([np.broadcast_to(found[t], (*shape, found[t].shape[-1])) for t in targets], axis=-1)
    weights, values = (array.reshape(REPLICATES, -1, *array.shape[1:]) for array in (weights[..., None], values))
    sums, totals = np.where(weights > 0, weights * values, 0).sum(axis=1), weights.sum(axis=1)
    ratio = sums.sum(axis=0) / totals.sum(axis=0)
    if not np.isfinite(ratio).all():
        raise Unchecked("the simulated answer is not finite")
    return ratio + (sums - ratio * totals) / totals.mean(axis=0)  # each replicate's deviation, to first order
