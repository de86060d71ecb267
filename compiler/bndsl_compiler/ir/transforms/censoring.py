"""Resolves censoring against evidence or rows, and moves Gaussians between their two roles in inference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from bndsl_compiler.ir.distributions import GIVEN, LINEAR_GAUSSIAN, Link
from bndsl_compiler.ir.network import Case, Censoring, Distribution, Network, Term
from bndsl_compiler.ir.questions import Evidence, Likelihood, Observation, Within
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.intervene import apply_do, intervene

_Clauses = tuple[tuple[Censoring, ...], ...]  # for each case of a node


def settled(network: Network, evidence: Evidence) -> tuple[Network, Evidence]:
    """Return the network and the evidence that a question means, after `do`. Steps that are given become inputs.

    A value is exact unless the evidence makes a condition of censoring hold, and then it is a range. Censoring is left
    only where it differs between a node's cases.
    """
    network = apply_do(network, evidence)
    censored, given = _special_nodes(network)
    network = intervene(network, given) if given else network
    if not censored:
        return network, evidence
    possible, items = _possible_states(network, evidence), list(evidence)
    clauses: dict[str, _Clauses] = {name: ((),) * len(network.nodes[name]) for name in censored}
    for place, item in enumerate(evidence):
        if isinstance(item, Observation) and item.name in clauses and isinstance(item.value, tuple):
            holding = tuple(_first_holding(case, possible) for case in network.nodes[item.name])
            if not all(holding) or len({clause.below for (clause,) in holding}) > 1:
                clauses[item.name] = holding
            else:
                clause = holding[0][0]
                compared, limit = network.variables[clause.condition.ref.name].compares or ("", Range())
                bound = limit if compared == item.name else Range.tail("<=" if clause.below else ">=", item.value[0])
                items[place] = Within(item.name, bound, 0, item.text, item.span, item.origin)
    return _with_clauses(network, tuple(clauses.items())), tuple(items)


def uncensored(network: Network, observed: Iterable[str] = ()) -> Network:
    """Remove the censoring of every node that is not `observed`, since it concerns only a recorded value."""
    names = sorted(set(_special_nodes(network)[0]).difference(observed))
    return (
        _with_clauses(network, tuple((name, ((),) * len(network.nodes[name])) for name in names)) if names else network
    )


def censoring_of(network: Network, name: str) -> list[Censoring]:
    return [clause for case in network.nodes.get(name, ()) for clause in case.distribution.censoring]


def comparisons(network: Network) -> list[tuple[str, str, Range]]:
    """Return each condition such as `censored if y >= 60`: its auxiliary input, what it compares, and the range."""
    return [(name, *variable.compares) for name, variable in network.variables.items() if variable.compares]


def with_limits(network: Network, rows: Rows) -> Rows:
    """Write the column of each comparison that censors. A value beyond its own limit is known only to reach that."""
    if not (found := comparisons(network)):
        return rows
    columns = dict(rows.columns)
    for flag, name, within in found:
        holds = within.contains(columns[name][0]) if name in columns else np.zeros(rows.count, dtype=bool)
        columns[flag] = holds.astype(int)
        if name in network.nodes and holds.any():
            columns[name] = np.where(holds, min(within.low, within.high, key=abs), columns[name])
    return replace(rows, columns=columns)


@lru_cache(maxsize=16)
def as_likelihoods(network: Network, names: frozenset[str]) -> Network:
    """Give these scalar nodes the likelihood role, where they are linear Gaussians."""

    def converted(case: Case) -> Case:
        is_linear = case.distribution.role is LINEAR_GAUSSIAN
        return replace(case, distribution=replace(case.distribution, family="Normal")) if is_linear else case

    return replace(network, nodes={**network.nodes, **{n: tuple(map(converted, network.nodes[n])) for n in names}})


@lru_cache(maxsize=16)
def _special_nodes(network: Network) -> tuple[list[str], list[str]]:
    """Return the nodes that are censored, and those that are given."""
    given = [name for name, cases in network.nodes.items() if cases[0].distribution.role is GIVEN]
    return [name for name in network.non_gaussian if censoring_of(network, name)], given


def _possible_states(network: Network, evidence: Evidence) -> Mapping[str, set[int]]:
    possible: dict[str, set[int]] = {}
    for item in evidence:
        if isinstance(item, Likelihood):
            states = {state for state, weight in enumerate(item.weights) if weight}
        elif isinstance(item, Observation) and not isinstance(item.value, tuple):
            states = {item.value}
        else:
            continue
        possible[item.name] = possible.get(item.name, states) & states
    values = {item.name: item.value for item in evidence if isinstance(item, Observation)}
    for flag, name, within in comparisons(network):
        if name in values:
            possible[flag] = {int(within.contains(np.array(values[name]))[0])}
    return possible


def _first_holding(case: Case, possible: Mapping[str, set[int]]) -> tuple[Censoring, ...]:
    for clause in case.distribution.censoring:
        if possible.get(clause.condition.ref.name, {-1}).issubset(clause.condition.states):
            return (clause,)
    return ()


@lru_cache(maxsize=16)
def _with_clauses(network: Network, changes: tuple[tuple[str, _Clauses], ...]) -> Network:
    nodes = dict(network.nodes)
    for name, clauses in changes:
        changed = [replace(case.distribution, censoring=own) for case, own in zip(nodes[name], clauses, strict=True)]
        changed = [*map(_linear, changed)] if all(map(_is_linear, changed)) else changed
        nodes[name] = tuple(replace(case, distribution=one) for case, one in zip(nodes[name], changed, strict=True))
    return replace(network, nodes=nodes)


def _is_linear(distribution: Distribution) -> bool:
    if distribution.family != "Normal" or distribution.censoring:
        return False
    mean, variance = distribution.arguments
    unscaled = mean.scale == 1 and mean.factor is None
    return mean.link is Link.IDENTITY and bool(variance.parameter) and (unscaled or bool(mean.parameter))


def _linear(distribution: Distribution) -> Distribution:
    mean, variance = distribution.arguments
    terms = (Term(mean.scale, mean.parameter, mean.indexes, factor=mean.factor),) if mean.parameter else mean.terms
    return Distribution.gaussian(terms, variance)
