"""Expectations that have no closed form, by likelihood weighting on scrambled Sobol points.

All rows share the points, so the difference between two rows has far less error than either has alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.evaluation import log_probabilities, log_probability, numeric_value, numpy_model
from bndsl_compiler.sampling.quantiles import moments, range_probability, truncated_value
from bndsl_compiler.sampling.summation.conditionals import NeedsIntegral, NoClosedForm, is_known
from bndsl_compiler.sampling.summation.factors import of_values
from bndsl_compiler.sampling.summation.inference import expectations, require_possible
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.unchecked import Unchecked

REPLICATES = 16
MOST_DRAWS = 2**23  # of all nodes in all rows

_MOST_JOINT_DRAWS = 2**25
_FEWEST_POINTS, _MOST_POINTS = 16, 2**13  # in each replicate
_STANDARD_ERRORS = 8
_MISSED = 1e-3  # the share of an expectation that may lie where no point fell
_DRAWS_AT_ONCE = 2**18
_ONE_ROW = np.ones(1)
_LEAST_SHARE = 0.01  # the effective sample size, over the number of points


def replicated_expectations(
    query: Query, targets: Sequence[Target], draws: int = MOST_DRAWS, shares: Floats = _ONE_ROW
) -> Floats:
    """Return the targets' expectations, of shape (replicates, groups, quantities). A closed form has one replicate.

    A group is a run of rows, whose probabilities before the evidence are `shares`.
    """
    try:
        parts = (expectations(query, target) for target in targets)
        return np.concatenate([_pooled(logs[None], values[None], shares) for logs, values in parts], axis=-1)
    except NeedsIntegral as reason:
        needed = ancestors(query.network, [*(t.name for t in targets), *query.known, *query.likelihoods, *query.ranges])
        variables = {name: variable for name, variable in query.network.variables.items() if name in needed}
        nodes = {name: cases for name, cases in query.network.nodes.items() if name in needed}
        points = min(_MOST_POINTS, draws // (REPLICATES * query.rows * len(nodes)))
        if points < _FEWEST_POINTS:
            raise Unchecked(f"{reason}, and integrating so many rows would take too long") from None
    query = replace(query, network=Network(variables, nodes, query.network.parameters))
    uniforms = sobol_points(sum(variables[name].size for name in nodes), points.bit_length() - 1)
    batches = (_ratios(*_weighed(part, targets, uniforms)) for part in _batches(query, uniforms))
    logs, values = (np.concatenate(own, axis=1) for own in zip(*batches, strict=True))
    return _pooled(logs, values, shares)


def _pooled(logs: Floats, values: Floats, shares: Floats) -> Floats:
    """Apply Bayes' rule to each group of rows, given their log evidence, of shape (replicates, rows)."""
    logs = logs.reshape(len(logs), -1, len(shares), 1)
    peaks = logs.max(axis=2, keepdims=True)
    require_possible(peaks.min())
    weights = np.exp(logs - peaks) * shares[:, None]
    return (weights * np.where(weights > 0, values.reshape(*logs.shape[:3], -1), 0)).sum(axis=2) / weights.sum(axis=2)


@np.errstate(all="ignore")
def joint_expectations(query: Query, scope: Sequence[str], targets: Sequence[Target]) -> tuple[Floats, list[Floats]]:
    """Return the probability of each combination of the scope's states, and each target's mean given it.

    The first axis holds the estimate from all the points, and then that from each replicate. The noise is widened, to
    reach rare states and long tails.
    """
    network = query.network
    shape = [network.variables[name].size for name in scope]
    rows = math.prod(shape)
    points = min(_MOST_POINTS, _MOST_JOINT_DRAWS // (REPLICATES * rows * len(network.nodes)))
    if points < _FEWEST_POINTS:
        raise Unchecked(f"integrating {rows:,} combinations of states would take too long")
    query = query.given(dict(zip(scope, np.indices(shape).reshape(len(shape), rows), strict=True)))
    size = sum(network.variables[name].size for name in _drawn(query, targets))
    noise, width = ndtri(sobol_points(size, points.bit_length() - 1)), math.sqrt(1 + 3 / size)
    weights = np.exp((1 - width**2) * (noise**2).sum(axis=1) / 2).reshape(REPLICATES, -1)
    weights /= weights.sum(axis=1, keepdims=True)
    uniforms, parts = np.minimum(ndtr(width * noise), 1 - 2.0**-53), []
    for part in _batches(query, uniforms):
        logs, values = _weighed(part, targets, uniforms)
        terms = np.exp(logs[..., None]) * np.insert(np.where(logs[..., None] > -np.inf, values, 0), 0, 1, axis=-1)
        parts.append(np.einsum("rp,rp...->r...", weights, terms.reshape(*weights.shape, *terms.shape[1:])))
    sums = np.concatenate(parts, axis=1)
    if not np.isfinite(sums).all():
        raise Unchecked("the simulated answer is not finite")
    sums = np.vstack([sums.mean(axis=0, keepdims=True), sums])
    means = np.nan_to_num(sums[..., 1:] / sums[..., :1])
    ends = np.cumsum([network.variables[target.name].size for target in targets], dtype=int)
    return sums[..., 0], np.split(means, ends, axis=-1)[:-1]


def simulation_error(replicates: Floats, missed: float = _MISSED) -> Floats:
    """Return a bound on the error of the replicates' mean, which fails about once in a million times."""
    if len(replicates) == 1:
        return np.zeros(replicates.shape[1:])
    return _STANDARD_ERRORS * replicates.std(axis=0, ddof=1) / np.sqrt(len(replicates)) + missed * abs(replicates[0])


@lru_cache(maxsize=2)
def sobol_points(size: int, log_count: int) -> Floats:
    """Return points in the unit cube, one replicate after another."""
    from scipy.stats import qmc

    rng = np.random.default_rng(0)
    return np.vstack([qmc.Sobol(size, rng=rng).random_base2(log_count) for _ in range(REPLICATES)]) + 2.0**-31


def _batches(query: Query, uniforms: Floats) -> Iterator[Query]:
    step = max(1, _DRAWS_AT_ONCE // len(uniforms))
    for start in range(0, query.rows, step):
        yield query.given({name: cells[start : start + step] for name, cells in query.known.items() if len(cells) > 1})


def _drawn(query: Query, targets: Sequence[Target]) -> set[str]:
    """Return the unknown nodes whose values are needed. The others give only their conditional expectations."""
    network = query.network
    read = {parent for name in network.nodes for parent in network.parents[name]}
    vectors = (target.name for target in targets if network.variables[target.name].components)
    return {*read, *vectors, *query.likelihoods, *query.ranges} & network.nodes.keys() - query.known.keys()


@np.errstate(all="ignore")
def _weighed(query: Query, targets: Sequence[Target], uniforms: Floats) -> tuple[Floats, Floats]:
    """Run the model. Return log weights of shape (points, rows), and the targets, of shape (points, rows, quantities).

    A target below all the evidence gives its conditional mean.
    """
    network, shape = query.network, (len(uniforms), query.rows)
    upstream = ancestors(network, [*query.known, *query.likelihoods, *query.ranges])
    columns, needed = iter(uniforms.T[..., None]), _drawn(query, targets)
    logs, found = np.zeros(shape), {}

    def shaped(name: str, values: Any) -> Any:
        return values if network.variables[name].discrete or network.variables[name].components else values[..., 0]

    def choose(name: str, site: Any) -> Any:
        variable = network.variables[name]
        if variable.components and (name in query.known or name in query.ranges):
            raise Unchecked(f"simulation cannot be conditioned on the vector `{name}`")
        value: Any = np.zeros(1, int)
        if variable.discrete:
            probs = np.exp(log_probabilities(site)) * query.likelihoods.get(name, 1)
            if name in query.known:
                value = query.known[name]
                probs = probs * np.eye(variable.size)[value]
            totals = probs.cumsum(-1)
            logs[...] += np.log(totals[..., -1])
            if name in needed:
                value = (totals[..., :-1] <= next(columns)[..., None] * totals[..., -1:]).sum(-1)
        elif name in query.known:
            value = query.known[name]
            logs[...] += log_probability(site, value[:, 0])
        elif name in query.ranges:
            drawn, log_mass = truncated_value(site, query.within(name), ndtri(next(columns)))
            logs[...] += np.where(query.within(name).contains(drawn), log_mass, -np.inf)
            value = drawn[..., None]
        elif name in needed:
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
    parts = (np.broadcast_to(found[t], (*shape, found[t].shape[-1])) for t in targets)
    return logs, np.concatenate([np.zeros((*shape, 0)), *parts], axis=-1)


@np.errstate(all="ignore")
def _ratios(logs: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return each replicate's log evidence, up to a constant, and its weighted mean."""
    peaks = logs.max(axis=0)
    weights = np.exp(logs - peaks)
    if not (weights.mean(axis=0) ** 2 >= _LEAST_SHARE * (weights**2).mean(axis=0)).all():
        raise Unchecked("the evidence is too improbable to be simulated")
    weights, values = (array.reshape(REPLICATES, -1, *array.shape[1:]) for array in (weights[..., None], values))
    sums, totals = np.where(weights > 0, weights * values, 0).sum(axis=1), weights.sum(axis=1)
    ratio = sums.sum(axis=0) / totals.sum(axis=0)
    if not np.isfinite(ratio).all():
        raise Unchecked("the simulated answer is not finite")
    deviations = (sums - ratio * totals) / totals.mean(axis=0)  # to first order
    return peaks + np.log(np.maximum(totals[..., 0], 1e-300)), ratio + deviations
