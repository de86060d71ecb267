"""Splits a row's likelihood into the connected components of its factor graph, given which values are missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.graph import ancestors, connected_components
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, is_missing
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_compiler.sampling.elimination_order import elimination_order

_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class FactorSpec:
    """One node, or a set of nodes that are coupled by missing numbers."""

    nodes: tuple[str, ...]  # in topological order
    parents: tuple[str, ...]  # their parents outside the factor
    scope: tuple[str, ...]  # its discrete variables, parents included, that are missing in some row
    has_latent: bool  # whether it integrates over a missing Gaussian, or over a part of one
    integrated: tuple[str, ...] = ()  # the nodes with missing numbers, where those need quadrature
    counts: tuple[tuple[str, int], ...] = ()  # those of them that are counts, each with how many values are summed
    size: int = 0  # the most of the others' numbers that one row misses
    dimensions: int = 0  # of the grid

    @property
    def continuous(self) -> tuple[str, ...]:
        return tuple(name for name in self.integrated if name not in dict(self.counts))


@dataclass(frozen=True, slots=True)
class FactorComponent:
    """A set of factors that are connected by discrete variables which are missing in some row."""

    factors: tuple[FactorSpec, ...]
    order: tuple[str, ...]  # the elimination order of those variables
    cells: int  # the total size of the clique tables for one row
    parameters: frozenset[str]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node for factor in self.factors for node in factor.nodes)


@dataclass(frozen=True, slots=True)
class Missingness:
    """The pattern of a table's missing cells, which decides how its likelihood factorises. Each field holds nodes."""

    observed: frozenset[str]  # in some row
    missing: frozenset[str]  # in some row, at least in part
    partial: frozenset[str]  # vectors of which some row observes only a part
    latent: frozenset[str]  # missing or censored in a row that observes a descendant

    @staticmethod
    def of(network: Network, parts: Iterable[Rows]) -> Missingness:
        observed, missing, partial, latent = set(), set(), set(), set()
        for rows in parts:
            has_evidence, whole = rows_with_evidence(network, rows), {}
            for name in network.nodes:
                mask = observed_mask(network, rows, name)
                whole[name], some = mask.min(axis=0), mask.max(axis=0)
                observed |= {name} if some.any() else set()
                missing |= set() if whole[name].all() else {name}
                partial |= {name} if (some != whole[name]).any() else set()
                whole[name] &= ~censored_rows(network, rows, name)
                parents = whole.keys() & network.parents[name]
                latent |= {parent for parent in parents if (has_evidence[name] & ~whole[parent]).any()}
        return Missingness(*map(frozenset, (observed, missing, partial, latent)))


def factorise(
    network: Network, cells: Missingness, refine: Callable[[FactorSpec], FactorSpec]
) -> list[FactorComponent]:
    """Return the connected components of the factors. `refine` completes each factor that needs quadrature."""
    factors = [refine(spec) if spec.integrated else spec for spec in factor_specs(network, cells)]
    return [_component(network, group) for group in linked_groups({factor: factor.scope for factor in factors})]


def factor_specs(network: Network, cells: Missingness) -> list[FactorSpec]:
    """Return the factors, leaving out barren nodes and decisions that have no policy."""
    relevant = ancestors(network, cells.observed) - network.open_decisions
    has_evidence = [name for name in network.nodes if name in relevant]
    missing = relevant & cells.missing
    discrete = {name for name, variable in network.variables.items() if variable.discrete}
    read = {parent for name in has_evidence for parent in network.parents[name]}
    latent = cells.latent - discrete
    factors = []
    for nodes in linked_groups({node: {node, *network.parents[node]} & latent for node in has_evidence}):
        parents = tuple(dict.fromkeys(p for node in nodes for p in network.parents[node] if p not in nodes))
        scope = tuple(name for name in (*parents, *nodes) if name in missing and name in discrete)
        spec = FactorSpec(tuple(nodes), parents, scope, len(nodes) > 1 or nodes[0] in cells.partial)
        if nodes[1:] and any(name in discrete or name in network.non_gaussian for name in nodes):
            # A missing state that nothing reads sums to 1, which spares a table over all the items of a test.
            scope = tuple(name for name in scope if name in read)
            spec = replace(spec, scope=scope, integrated=tuple(name for name in nodes if name in latent))
        factors.append(spec)
    return factors


def observed_mask(network: Network, rows: Rows, name: str) -> Flags:
    """Return which values are observed, of shape (components, rows). A discrete variable has one component."""
    variable = network.variables[name]
    if name not in rows.columns:
        return np.zeros((1 if variable.discrete else variable.size, rows.count), dtype=bool)
    return np.atleast_2d(~is_missing(rows.columns[name]))


def censored_rows(network: Network, rows: Rows, name: str) -> Flags:
    """Flag the rows in which the node's recorded value may be only a bound."""
    flags = np.zeros(rows.count, dtype=bool)
    for condition in (one.condition for one in censoring_of(network, name)):
        flags |= np.isin(rows.columns.get(condition.ref.name, MISSING_STATE), (MISSING_STATE, *condition.states))
    return flags


def rows_with_evidence(network: Network, rows: Rows) -> dict[str, Flags]:
    """Return, for each node, the rows in which it or one of its descendants is observed."""
    has_evidence = {name: observed_mask(network, rows, name).max(axis=0) for name in network.nodes}
    for name in reversed(list(network.nodes)):
        for parent in has_evidence.keys() & network.parents[name]:
            has_evidence[parent] |= has_evidence[name]
    return has_evidence


def linked_groups(links: Mapping[_Item, Iterable[str]]) -> list[list[_Item]]:
    """Return the connected components of items that share links, in their original order."""
    holders: dict[str, _Item] = {}
    edges = ((holders.setdefault(name, item), item) for item, names in links.items() for name in names)
    return connected_components(links, edges)


def _component(network: Network, factors: Sequence[FactorSpec]) -> FactorComponent:
    sizes = {name: network.variables[name].size for factor in factors for name in factor.scope}
    cells = elimination_order((factor.scope for factor in factors), sizes)
    cases = (case for factor in factors for node in factor.nodes for case in network.nodes[node])
    parameters = frozenset(with_sources(network.parameters, (name for case in cases for name in case_parameters(case))))
    return FactorComponent(tuple(factors), tuple(cells), 1 + sum(cells.values()), parameters)
