"""Integrates out the continuous variables that a link, a comparison or a family other than the Gaussian reads.

Nodes that read the same such variable depend on each other, so they form one block with one joint table.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from bndsl_compiler.ir.graph import connected_components, reachable
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.static.factors import subnetwork
from bndsl_compiler.sampling.summation.elimination import Scope, union
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.summation.simulation import joint_expectations


class Block(NamedTuple):
    """Arrays have a first axis with the estimate from all the points, and then that from each replicate."""

    nodes: Sequence[str]
    scope: Scope  # the discrete nodes and their block's discrete parents
    probs: Floats  # (estimates, *scope): of the discrete nodes, given the parents
    means: dict[str, Floats]  # (estimates, *scope, components)


def integrated_blocks(
    network: Network, parameters: Parameters, nodes: Sequence[str], wanted: Collection[str]
) -> Iterator[Block]:
    """Yield the blocks among these nodes, each with the means of its variables that are `wanted`."""
    variables, kept = network.variables, set(nodes)
    numeric = {name: [p for p in network.parents[name] if p in kept and not variables[p].discrete] for name in nodes}
    readers = [name for name in nodes if numeric[name] and (variables[name].discrete or name in network.non_gaussian)]
    members = reachable(readers, numeric)
    links = [(parent, name) for name in members for parent in numeric[name]]
    for group in connected_components([name for name in nodes if name in members], links):
        parents = [name for name in union(network.parents[own] for own in group) if name not in group]
        scope = tuple(name for name in nodes if name in (*parents, *group) and variables[name].discrete)
        shape = tuple(variables[name].size for name in scope)
        targets = [Target(name, name) for name in group if name in wanted and not variables[name].discrete]
        local = subnetwork(network, group, parents)
        probs, means = joint_expectations(Query(local, parameters, {}), scope, targets)
        by_name = {t.name: own.reshape(len(own), *shape, -1) for t, own in zip(targets, means, strict=True)}
        yield Block(group, scope, probs.reshape(len(probs), *shape), by_name)
