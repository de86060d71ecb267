"""Plan exact inference: prune the barren nodes, group the Gaussian ones into blocks, and build the junction tree.

A plan depends on the graph and on the observation pattern, never on numbers, so it can be run many times.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from bndsl_compiler.exact.node_scope import node_scope_of
from bndsl_compiler.exact.static.blocks import Block, Blocks, column_of
from bndsl_compiler.exact.static.errors import NotExact, TooLarge
from bndsl_compiler.exact.static.factors import DiscreteFactor, plan_factor
from bndsl_compiler.exact.static.filtering import STAGE_SIZE, Stage, plan_stages
from bndsl_compiler.exact.static.junction_tree import BYTES_FOR_A_CELL, Scope, Tree, plan_tree
from bndsl_compiler.exact.static.observation_pattern import Column, ObservationPattern, fix_decisions
from bndsl_compiler.exact.static.relevance import require_inputs
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.transforms.censoring import as_likelihoods, censoring_of, uncensored
from bndsl_grammar.diagnostics import Diagnostic

_CHUNK_CELLS = 9 * 2**19  # long calls let threads overlap; but a chunk must fit in what `reuse_memory` keeps
_HEAVY_CELLS = 2**26  # above this size, check whether separate plans for the targets are cheaper
_FEWEST_ROWS, _MOST_ROWS = 64, 2**16


class JointQuery(NamedTuple):
    """Discrete variables and continuous components whose joint posterior is wanted."""

    discrete: Scope = ()
    columns: tuple[Column, ...] = ()
    count_node: str = ""  # a numeric likelihood node whose marginal is wanted; `discrete` then holds its parents


class AnswerSource(NamedTuple):
    """Where a query's answer is found: Gaussians from `block`, weighted by the tree's belief over `scope`."""

    scope: Scope  # the block's scope, then the other queried variables that are not always observed
    block: Block | None = None  # None where every row observes all the queried components
    group: int = 0


@dataclass(frozen=True, eq=False)
class Plan:
    network: Network
    pattern: ObservationPattern
    queries: Sequence[JointQuery]
    sources: list[AnswerSource]
    # The tree's potentials come from the next two fields, in order, and its log potentials from the two after them.
    factors: list[DiscreteFactor]
    soft: list[str]  # discrete variables that are missing in some rows, or have a likelihood
    likelihood_factors: list[DiscreteFactor]
    evidence_blocks: list[Block]
    groups: dict[Block, list[list[int]]]  # for every block, the components that are wanted together
    maximised: Scope
    tree: Tree
    block_cells: dict[Block, int]  # for one row
    must_observe: list[tuple[str, Ref]]  # each node and parent that `require_observed_parents` must check
    targets: tuple[Target, ...] = ()  # in a plan of marginals, one for each query

    @property
    def cells(self) -> int:
        """The number of table entries that one row needs."""
        return self.tree.cells + sum(self.block_cells.values())

    @cached_property
    def stages(self) -> dict[Block, list[Stage]]:
        return {block: plan_stages(block.members, groups) for block, groups in self.groups.items()}

    @property
    def chunk_rows(self) -> int:
        """The rows in a chunk: enough to amortise each NumPy call, and few enough to stay in the CPU's cache."""
        cells = self._working_cells
        room = memory_limit() // (4 * BYTES_FOR_A_CELL * cells)
        return max(1, min(room, _MOST_ROWS, max(_FEWEST_ROWS, _CHUNK_CELLS // cells)))

    @property
    def chunk_size(self) -> int:
        """The approximate number of bytes that one chunk needs."""
        return self.chunk_rows * self._working_cells * BYTES_FOR_A_CELL

    @cached_property
    def _working_cells(self) -> int:
        sources = [factor.source for factor in (*self.factors, *self.likelihood_factors)]
        return self.cells + sum(1 if isinstance(source, str) else source.variable.size for source in sources)


def joint_query(network: Network, targets: Iterable[Target]) -> JointQuery:
    discrete: list[str] = []
    columns: list[Column] = []
    for target in targets:
        variable = network.variables[target.name]
        if variable.states is not None:
            discrete.append(target.name)
        else:
            components = range(variable.size) if target.component is None else [target.component]
            columns += [(target.name, component) for component in components]
    return JointQuery(tuple(discrete), tuple(columns))


def plan_inference(
    network: Network,
    pattern: ObservationPattern,
    queries: Sequence[JointQuery] = (),
    maximised: Scope = (),
    rows: int = 1,
) -> Plan:
    """Plan for about `rows` rows. Raise `TooLarge`, naming the variables, if one row would not fit in memory."""
    network = _with_ranges(fix_decisions(network, pattern), pattern)
    always, variables = pattern.always_observed, network.variables
    relevant = ancestors(network, [*pattern.observed, *queried_names(queries, maximised)])
    require_inputs(network, relevant, pattern)
    counts = network.non_gaussian.keys() & relevant
    factors, likelihood_factors, continuous = list[DiscreteFactor](), list[DiscreteFactor](), []
    for name in filter(relevant.__contains__, network.nodes):
        if variables[name].states is None and name not in counts:
            continuous.append(name)
        else:
            factor = plan_factor(network, name, pattern)
            (likelihood_factors if factor.is_likelihood else factors).append(factor)
    soft = sorted(
        [n for n in pattern.observed if variables[n].discrete and (n not in always or n in pattern.with_likelihood)]
    )
    must_observe = _must_observe(network, likelihood_factors, continuous if counts else [], queries, pattern)
    if counts:  # the Gaussian blocks read counts from the rows, and never hold them
        pattern = pattern._replace(always_observed=always | {(name, 0) for name in counts})
    observed, groups, sources = _plan_continuous(network, continuous, pattern, queries)
    scopes = [factor.scope for factor in factors] + [() if name in always else (name,) for name in soft]
    scopes += [factor.scope for factor in likelihood_factors] + [block.scope for block in observed]
    sizes = {name: len(states) for name in relevant if (states := variables[name].states)}
    maximised = tuple(name for name in maximised if name not in always)
    tree = plan_tree(scopes, sizes, list(dict.fromkeys([source.scope for source in sources])), maximised, rows)
    cells = _block_cells(groups, pattern, rows, tree.cells)
    return Plan(
        network,
        pattern,
        queries,
        sources,
        factors,
        soft,
        likelihood_factors,
        observed,
        groups,
        maximised,
        tree,
        cells,
        must_observe,
    )


def plan_marginals(
    network: Network,
    pattern: ObservationPattern,
    targets: tuple[Target, ...],
    rows: int = 1,
    beside: Target | None = None,
) -> list[Plan]:
    """Return one plan for all the targets, or several if subsets of them prune to much cheaper trees.

    With `beside`, each query is for the joint posterior of that and a target.
    """
    network = _with_ranges(uncensored(network, pattern.observed), pattern)

    def plan_for(subset: tuple[Target, ...]) -> Plan:
        queries = [joint_query(network, [beside, t]) if beside else marginal_query(network, pattern, t) for t in subset]
        return replace(plan_inference(network, pattern, queries, rows=rows), targets=subset)

    def cells_for(subset: tuple[Target, ...]) -> float:
        with suppress(TooLarge):
            return plan_for(subset).cells
        return math.inf

    plans, pending = [], [targets]
    while pending:
        subset = pending.pop()
        halves = [subset[len(subset) // 2 :], subset[: len(subset) // 2]]
        try:
            plan = plan_for(subset)
            if len(subset) < 2 or plan.cells < _HEAVY_CELLS or 2 * sum(map(cells_for, halves)) > plan.cells:
                plans.append(plan)
                continue
        except TooLarge:
            if len(subset) < 2:
                raise
            if subset is targets:  # try the deepest alone first, so that a hopeless question is refused at once
                depths = {name: depth for depth, name in enumerate(network.nodes)}
                plan_for((max(targets, key=lambda target: depths.get(target.name, -1)),))
        pending += halves
    return plans


def queried_names(queries: Sequence[JointQuery], maximised: Scope) -> list[str]:
    discrete = [name for query in queries for name in query.discrete]
    counts = [query.count_node for query in queries if query.count_node]
    return [*maximised, *discrete, *counts, *[name for query in queries for name, _ in query.columns]]


def marginal_query(network: Network, pattern: ObservationPattern, target: Target) -> JointQuery:
    if target.name in network.non_gaussian and not _is_known(network, pattern, Ref(target.name)):
        return JointQuery(
            tuple(ref.name for ref in node_scope_of(network, target.name).discrete), count_node=target.name
        )
    return JointQuery((target.name,)) if network.variables[target.name].discrete else joint_query(network, [target])


def _must_observe(
    network: Network,
    likelihoods: list[DiscreteFactor],
    gaussians: list[str],
    queries: Sequence[JointQuery],
    pattern: ObservationPattern,
) -> list[tuple[str, Ref]]:
    """List the values that may be unknown but cannot be integrated out, each after the node that needs it."""
    scopes = [factor.source for factor in likelihoods if not isinstance(factor.source, str)]
    pairs = [(scope.variable.name, ref) for scope in scopes for ref in scope.continuous]
    if counts := network.non_gaussian:
        pairs += [(n, ref) for n in gaussians for ref in node_scope_of(network, n).continuous if ref.name in counts]
        pairs += [(n, Ref(n, component=0)) for query in queries for n, _ in query.columns if n in counts]
    return [(name, ref) for name, ref in pairs if not _is_known(network, pattern, ref)]


def _is_known(network: Network, pattern: ObservationPattern, ref: Ref) -> bool:
    return column_of(ref) in pattern.always_observed and not censoring_of(network, ref.name)


def _with_ranges(network: Network, pattern: ObservationPattern) -> Network:
    """Make a likelihood node of each Gaussian that is known to lie in a range, since it is Gaussian no longer."""
    names = frozenset(name for name in pattern.ranged if name in network.nodes and name not in network.non_gaussian)
    for name in sorted(names):
        if network.variables[name].components:
            raise NotExact(
                Diagnostic(f"there is no exact answer, since the evidence on the vector `{name}` is a range")
            )
    return as_likelihoods(network, names) if names else network


def _plan_continuous(
    network: Network, names: list[str], pattern: ObservationPattern, queries: Sequence[JointQuery]
) -> tuple[list[Block], dict[Block, list[list[int]]], list[AnswerSource]]:
    """Return the evidence blocks, each block's groups of queried components, and the source of each answer."""
    always = pattern.always_observed
    sources = [AnswerSource(tuple(filterfalse(always.__contains__, dict.fromkeys(q.discrete)))) for q in queries]
    if not names:
        return [], {}, sources
    informed = ancestors(network, pattern.observed)
    blocks = Blocks({name: node_scope_of(network, name) for name in names}, informed, pattern)
    groups: dict[Block, list[list[int]]] = {block: [] for block in blocks.of_evidence}
    unknown = {
        n: columns for n, query in enumerate(queries) if (columns := [c for c in query.columns if c not in always])
    }
    holders = blocks.holding([{name for name, _ in columns} for columns in unknown.values()])
    for (number, columns), block in zip(unknown.items(), holders, strict=True):
        own = groups.setdefault(block, [])
        sources[number] = AnswerSource(tuple(dict.fromkeys(block.scope + sources[number].scope)), block, len(own))
        own.append([block.numbers[column] for column in columns])
    return blocks.of_evidence, groups, sources


def _block_cells(
    groups: dict[Block, list[list[int]]], pattern: ObservationPattern, rows: int, tree_cells: int
) -> dict[Block, int]:
    """Return each block's entries per row. A covariance that all rows subset counts only against the limit."""
    whole, each_row = {}, {}
    for block, wanted in groups.items():
        means = block.combinations * len(block.numbers)
        width = block.width + max(map(len, wanted), default=0)
        whole[block] = means * (2 * width + 1) + block.combinations * sum(map(len, wanted)) * (width + 4)
        has_missing = any(
            column[0] in pattern.observed and column not in pattern.always_observed for column in block.numbers
        )
        outer = sum(len(member.outer) for member in block.members)
        if rows == 1:
            each_row[block] = whole[block]
        elif has_missing or block.fixed or block.has_factors:
            each_row[block] = max(whole[block], means * (min(len(block.numbers), width + STAGE_SIZE) + outer))
        else:
            each_row[block] = means + outer
    if (cells := tree_cells + sum(whole.values())) * BYTES_FOR_A_CELL > memory_limit():
        worst = max(whole, key=whole.__getitem__)
        raise TooLarge(worst.scope or [m.family.variable.name for m in worst.members], cells, cells * BYTES_FOR_A_CELL)
    return each_row
