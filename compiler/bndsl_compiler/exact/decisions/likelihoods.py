"""A likelihood node in an influence diagram: the table of a discrete one, or the mean of a numeric one.

Both are exact where the node's continuous parents are functions of discrete variables, with no noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from bndsl_compiler.exact.node_scope import NodeScope, linear_gaussian, node_scope_of, numeric_mixture, table
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.static.likelihoods import family_noun
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Diagnostic, error


def expected_values(
    node: NodeScope, parameters: Parameters, require_room: Callable[[Sequence[Ref]], None]
) -> tuple[Sequence[Ref], Floats]:
    """Return the discrete variables that fix a node's distribution, and its table or mean on their grid."""
    parents = _continuous_ancestors(node)
    refs = tuple(dict.fromkeys(ref for scope in (node, *parents) for ref in scope.discrete))
    require_room(refs)
    shape = [node.network.variables[ref.name].size for ref in refs]
    count, columns = math.prod(shape), dict[str, Floats]()
    states = dict(zip(refs, np.indices(shape).reshape(len(refs), count), strict=True))
    reader = Reader(Rows(count, columns), placed=False)
    for parent in parents:
        linear = None if parent.is_likelihood else linear_gaussian(parent, parameters, states)
        if linear is None or linear.cov_sqrt.any():
            raise _random_parent(node, parent.variable.name)
        terms = (linear.weights[..., i] * reader.cells(ref)[:, None] for i, ref in enumerate(parent.continuous))
        columns[parent.variable.name] = np.broadcast_to(sum(terms, linear.offset), (count, parent.variable.size)).T
    if node.variable.discrete:
        values = table(node, parameters, states, reader)
    else:
        ones = np.ones(count)
        values = numeric_mixture(node, parameters, states, reader, ones, ones > 0).moments().mean.T
        if not np.isfinite(values).all():
            message = f"the expected utility is undefined, since `{node.variable.name}` has no finite mean"
            raise error(message, node.cases[0].span, "A `StudentT` has a mean only where its `df` is above 1.")
    return refs, np.broadcast_to(values, (count, node.variable.size)).reshape(*shape, 1, -1)


def _continuous_ancestors(node: NodeScope) -> list[NodeScope]:
    """Return the nodes that reach this one through continuous variables alone, parents first."""
    found, wanted = [], {ref.name for ref in node.continuous}
    for name in filter(wanted.__contains__, reversed(list(node.network.nodes))):
        found.append(node_scope_of(node.network, name))
        wanted.update(ref.name for ref in found[-1].continuous)
    return found[::-1]


def _random_parent(node: NodeScope, parent: str) -> NotExact:
    name = node.variable.name
    message = f"`solve` cannot be exact, since the {family_noun(node.network, name)} node `{name}` reads `{parent}`"
    hint = "Let it read only discrete variables, and numbers that are known, such as `N(3, 0)`."
    return NotExact(Diagnostic(message, node.cases[0].span, hint))
