"""The generated model's joint density of the discrete variables and the evidence, as a product of tables."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from bndsl_compiler.ir.network import case_refs
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.evaluation import log_probabilities, log_probability
from bndsl_compiler.sampling.quantiles import range_probability
from bndsl_compiler.sampling.queries.conditioning import Block, conditioning_work, find_blocks, log_densities
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.summation.elimination import Scope, Table, require_room
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_AXES = 28  # NumPy broadcasts up to 32
_MOST_WORK = 3e10  # array elements
_UNDERFLOW = 800  # a log weight that is this much below another is lost beside it


def log_table(scope: Scope, logs: Floats) -> Table:
    return Table(scope, logs[None], np.zeros((1, *logs.shape)))


def why_no_tables(problem: QueryProblem, names: Iterable[str] = ()) -> str:
    """Say why the evidence and these variables need an integral that has no closed form, or return an empty string."""
    network, nodes = problem.network, problem.upstream(names)
    for name in (name for name in network.nodes if name in nodes):
        if name in problem.ranges and name in problem.gaussians:
            return f"the range of `{name}` has no closed form"
        for ref in (ref for case in network.nodes[name] for ref in case_refs(case)):
            is_linear = name in problem.gaussians and ref.name in problem.gaussians
            if ref.name in problem.free and not (is_linear or problem.is_discrete(ref.name)):
                values = problem.observed.get(ref.name)
                if ref.component is None or values is None or np.isnan(values[ref.component]):
                    return f"`{network.variables[name].written_name}` has no closed form unless `{ref.name}` is given"
    return ""


def node_tables(problem: QueryProblem, nodes: set[str]) -> dict[str, Table]:
    """Return the table of each of these nodes, none of which is Gaussian, from one run of the model.

    Each variable's states lie along an axis that the other parents of its children do not use, so a site's
    distribution broadcasts to all the combinations of its parents.
    """
    network, tables = problem.network, {}
    scopes = {name: _discrete_parents(problem, name) for name in network.nodes}
    require_room(sum(_cells(problem, scope) * network.variables[name].size for name, scope in scopes.items()))
    axes = _axes(problem, scopes)

    def choose(name: str, distribution: Any) -> Any:
        if name in nodes and name not in problem.gaussians:
            tables[name] = table(name, distribution)
        return np.arange(problem.free[name]).reshape(-1, *[1] * axes[name]) if name in axes else problem.fixed(name)

    def table(name: str, distribution: Any) -> Table:
        scope = tuple(sorted(scopes[name], key=axes.__getitem__, reverse=True))
        if problem.is_discrete(name):
            logs = log_probabilities(distribution) + np.log(problem.likelihoods.get(name, 1))
            logs = logs if name in problem.free else logs[..., [problem.observed[name]]]
        elif name in problem.free:
            logs = np.log(range_probability(distribution, problem.ranges.get(name, {0: Range()})[0]))[..., None]
        else:
            logs = log_probability(distribution, problem.fixed(name))[..., None]
        grid = np.broadcast_shapes(logs.shape, *((problem.free[n], *[1] * (1 + axes[n])) for n in scope))
        if name in axes:
            scope += (name,)
        return log_table(scope, np.broadcast_to(logs, grid).reshape([problem.free[n] for n in scope]))

    problem.run(choose)
    return tables


def block_tables(problem: QueryProblem, others: Sequence[Table]) -> list[Table]:
    """Return the density of each block's observations given its switches, up to a constant.

    A point mass outweighs any density. So where their number varies, each density is charged more than all the
    tables, these and the `others`, could make up.
    """
    blocks = [block for block in find_blocks(problem, problem.upstream()) if block.switches]
    cells = [_cells(problem, block.switches) for block in blocks]
    require_room(sum(cells))
    if sum(conditioning_work(problem, [block], n) for block, n in zip(blocks, cells, strict=True)) > _MOST_WORK:
        raise Unchecked("conditioning the Gaussian nodes in each configuration would take too long")
    found: dict[Block, tuple[Floats, Ints]] = {}
    for group, switches in _compatible_groups(problem, blocks):
        found |= log_densities(problem, group, switches)
    every = [*(table.logs for table in others), *(logs for logs, _ in found.values())]
    charge = _UNDERFLOW + sum(np.ptp(finite) for logs in every if (finite := logs[np.isfinite(logs)]).size)
    tables = []
    for block, (logs, densities) in found.items():
        logs = logs - charge * (densities - densities[logs > -np.inf].min(initial=densities.max()))
        tables.append(log_table(block.switches, logs.reshape([problem.free[name] for name in block.switches])))
    return tables


def _compatible_groups(problem: QueryProblem, blocks: Sequence[Block]) -> Iterator[tuple[list[Block], dict[str, Ints]]]:
    """Group the blocks whose lists of configurations fit side by side, so that one run of the model serves them all."""
    groups: dict[int, list[tuple[list[Block], dict[str, Ints]]]] = defaultdict(list)
    for block in blocks:
        own = problem.configurations(block.switches)
        alike = groups[_cells(problem, block.switches)]
        for group, columns in alike:
            if all(np.array_equal(columns[name], own[name]) for name in own if name in columns):
                group.append(block)
                columns |= own
                break
        else:
            alike.append(([block], own))
    return (group for alike in groups.values() for group in alike)


def _axes(problem: QueryProblem, scopes: Mapping[str, Scope]) -> dict[str, int]:
    """Colour the free discrete variables greedily, so that no two in one scope share an axis."""
    neighbours: dict[str, set[str]] = defaultdict(set)
    for scope in scopes.values():
        for name in scope:
            neighbours[name].update(scope)
    axes: dict[str, int] = {}
    for name in filter(problem.is_discrete, problem.free):
        taken = {axes.get(other) for other in neighbours[name]}
        axes[name] = next(axis for axis in count() if axis not in taken)
    if max(axes.values(), default=0) >= _MOST_AXES:
        raise Unchecked("too many variables have children in common")
    return axes


def _discrete_parents(problem: QueryProblem, name: str) -> Scope:
    return tuple(p for p in problem.network.parents[name] if p in problem.free and problem.is_discrete(p))


def _cells(problem: QueryProblem, scope: Scope) -> int:
    return math.prod(problem.free[name] for name in scope)
