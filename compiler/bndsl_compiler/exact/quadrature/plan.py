"""Plans inference with sites. Each group of dependent sites becomes one more table in the junction tree.

The exact engine runs on the network without its sites. It gives the posterior of their Gaussian parents, for each
configuration of the discrete variables. A group's table is the integral of its likelihoods against that.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.exact.node_scope import node_scope_of
from bndsl_compiler.exact.quadrature.methods import Effort
from bndsl_compiler.exact.quadrature.sites import NodeSite, RangeSite, Site
from bndsl_compiler.exact.static.blocks import column_of
from bndsl_compiler.exact.static.junction_tree import Scope, plan_tree
from bndsl_compiler.exact.static.observation_pattern import Column, ObservationPattern, fix_decisions
from bndsl_compiler.exact.static.partition import plan_row_groups
from bndsl_compiler.exact.static.plan import JointQuery, Plan, plan_inference, queried_names
from bndsl_compiler.exact.static.relevance import require_inputs
from bndsl_compiler.ir.graph import ancestors, connected_components, reachable
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Case, Distribution, Network, Role
from bndsl_compiler.ir.parameters import Ints, Kind, Parameter, Parameters
from bndsl_compiler.ir.rows import Rows

_CHUNK_NODES = 2**22


class Group(NamedTuple):
    """Sites whose Gaussian parents are independent of every other site's, given the discrete variables."""

    sites: list[Site]  # those that jump come first, so that each jump depends on few axes
    query: JointQuery  # their discrete variables and Gaussian parents


@dataclass(frozen=True, eq=False)
class IntegralPlan(Plan):
    """Its `network` has no sites. Its `queries` are those asked, each joined with its groups', and then the groups'."""

    whole: Network | None = None
    asked: Sequence[JointQuery] = ()
    site_groups: Sequence[Group] = ()
    informing: Sequence[Sequence[int]] = ()  # for each query that was asked, the groups that bear on its columns
    ones: Parameters | None = None  # the tables that stand in for discrete sites

    def rows_at_once(self, effort: Effort) -> int:
        nodes = 1
        for number, (sites, query) in enumerate(self.site_groups, len(self.asked)):
            configurations = math.prod(self.network.variables[name].size for name in self.sources[number].scope)
            size = min(len(query.columns), 2 * len(sites), 4)
            nodes += min(configurations, 64) * min(40**size, effort.nodes)
        return max(1, min(self.chunk_rows, _CHUNK_NODES // nodes))


def plan_rows(
    network: Network, rows: Rows, queries: Sequence[JointQuery] = (), maximised: Scope = ()
) -> Iterator[tuple[Ints, Rows, IntegralPlan]]:
    """Yield the places of some of the rows, those rows, and their plan."""

    def planner(pattern: ObservationPattern, count: int) -> list[Plan]:
        size = 4 ** ((count - 1).bit_length() // 2)  # rounded, so that the plan is found again
        return [_cached_plan(network, pattern, tuple(rows.ranges), tuple(queries), maximised, size, memory_limit())]

    for places, some, plan in plan_row_groups(network, replace(rows, ranges={}), planner):
        assert isinstance(plan, IntegralPlan)
        yield places, replace(some, ranges=rows.ranges), plan


@lru_cache(maxsize=32)
def _cached_plan(
    network: Network,
    pattern: ObservationPattern,
    ranges: tuple[Column, ...],
    queries: tuple[JointQuery, ...],
    maximised: Scope,
    rows: int,
    memory: int,
) -> IntegralPlan:
    """Plan as `plan_inference` does. `ranges` are the components that lie in a range, which `pattern` leaves out."""
    network = fix_decisions(network, pattern)
    always, queried = pattern.always_observed, queried_names(queries, maximised)
    informed = ancestors(network, [*pattern.observed, *(name for name, _ in ranges)])
    relevant = informed | ancestors(network, queried)
    require_inputs(network, relevant, pattern)
    numeric = {name for name in network.nodes.keys() & relevant if not network.variables[name].discrete}
    gaussians = numeric - network.non_gaussian.keys()
    read = {*queried, *pattern.with_likelihood, *(parent for name in relevant for parent in network.parents[name])}
    sites: list[Site] = [RangeSite(column) for column in ranges if column[0] not in network.non_gaussian]
    links: dict[str, list[str]] = {}
    for name in filter(relevant.__contains__, network.nodes):
        node = node_scope_of(network, name)
        lacking = tuple(c for c in map(column_of, node.continuous) if c[0] in gaussians and c not in always)
        if name in gaussians:
            links[name] = [parent for parent, _ in lacking]
        elif lacking:
            sites.append(NodeSite(node, lacking, node.variable.discrete and name in read and name not in always))
    core = informed | ancestors(network, [site.name for site in sites])
    groups, homes = _groups(sites, {name: links[name] for name in links if name in core})
    informing = [_informing(query, homes, links, always) for query in queries]
    nodes = {site.name: site for site in sites if isinstance(site, NodeSite)}
    extended = [
        _joined(
            [query._replace(count_node="") if query.count_node in nodes else query, *(groups[g].query for g in own)]
        )
        for query, own in zip(queries, informing, strict=True)
    ]
    skeleton, ones = _without(network, nodes.values())
    # A numeric variable that is not Gaussian is missing only where its children are barren, so any value serves them.
    filled = {(name, 0) for name in nodes.keys() & network.non_gaussian.keys()}
    dropped = {name for name, site in nodes.items() if not site.enumerated}
    observed = pattern.observed.union(name for name, _ in ranges if name in network.non_gaussian) - dropped
    above = {parent for name in nodes for parent in network.parents[name] if parent in network.non_gaussian}
    above |= {name for site in sites for name, _ in site.columns}  # which are not barren, so a penalty on them counts
    pattern = pattern._replace(observed=observed | (above - dropped), always_observed=always | filled)
    plan = plan_inference(skeleton, pattern, [*extended, *(group.query for group in groups)], maximised, rows)
    scopes = [factor.scope for factor in plan.factors] + [() if name in always else (name,) for name in plan.soft]
    scopes += [factor.scope for factor in plan.likelihood_factors] + [block.scope for block in plan.evidence_blocks]
    scopes += [source.scope for source in plan.sources[len(queries) :]]
    sizes = {name: network.variables[name].size for name in relevant if network.variables[name].discrete}
    tree = plan_tree(scopes, sizes, list(dict.fromkeys(source.scope for source in plan.sources)), plan.maximised, rows)
    own: dict[str, Any] = {field.name: getattr(plan, field.name) for field in fields(plan)} | {"tree": tree}
    return IntegralPlan(**own, whole=network, asked=queries, site_groups=groups, informing=informing, ones=ones)


def _groups(sites: list[Site], links: Mapping[str, list[str]]) -> tuple[list[Group], dict[str, int]]:
    """Return the groups, and the number of the one that bears on each Gaussian."""
    edges = [(name, parent) for name, parents in links.items() for parent in parents]
    edges += [(site.columns[0][0], name) for site in sites for name, _ in site.columns]
    groups, homes = list[Group](), dict[str, int]()
    for names in map(set, connected_components(links, edges)):
        if own := sorted((site for site in sites if site.columns[0][0] in names), key=lambda site: not site.jumps):
            homes |= dict.fromkeys(names, len(groups))
            groups.append(Group(own, _joined([JointQuery(site.discrete, site.columns) for site in own])))
    return groups, homes


def _informing(
    query: JointQuery, homes: Mapping[str, int], links: Mapping[str, list[str]], always: Collection[object]
) -> list[int]:
    above = reachable([column[0] for column in query.columns if column not in always and column[0] in links], links)
    return sorted({homes[name] for name in above if name in homes})


def _joined(queries: Sequence[JointQuery]) -> JointQuery:
    if len(queries) == 1:
        return queries[0]
    discrete = dict.fromkeys(name for query in queries for name in query.discrete)
    return JointQuery(tuple(discrete), tuple(dict.fromkeys(column for query in queries for column in query.columns)))


def _without(network: Network, sites: Collection[NodeSite]) -> tuple[Network, Parameters]:
    """Make each site an input, or a root with a table of ones if the junction tree needs its states."""
    variables, nodes, declared, ones = dict(network.variables), dict(network.nodes), dict(network.parameters), {}
    for site in sites:
        if site.enumerated:
            ones[name := f"ones for {site.name}\n"] = np.ones(site.node.variable.size)
            declared[name] = Parameter(name, Kind.PROBABILITIES, (), (), np.zeros((), dtype=bool), literal=True)
            nodes[site.name] = (Case(Distribution.categorical(name)),)
        else:
            variables[site.name] = replace(variables[site.name], role=Role.INPUT)
            del nodes[site.name]
    return replace(network, variables=variables, nodes=nodes, parameters=declared), ones
