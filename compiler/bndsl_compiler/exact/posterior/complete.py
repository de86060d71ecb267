"""The log likelihood of complete rows for many sets of values, which needs no inference and no copy of the rows."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.posterior.likelihoods import Stacked, count_of
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.network import Network, Ref, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_compiler.ir.transforms.parameter_sets import SET, indexed_by_set


def is_complete(network: Network, rows: Rows, varying: Collection[str]) -> bool:
    """Whether each row shows every node that has a column, and its parents. No node is a vector; no factor varies."""
    shown = [name for name in network.nodes if name in rows.columns]
    parents = {parent for name in shown for parent in network.parents[name]}
    factors = (factor for name in shown for case in network.nodes[name] for factor in case.distribution.factors)
    return (
        not (rows.likelihoods or rows.ranges or any(network.variables[name].components for name in shown))
        and all(name in rows.columns and not is_missing(rows.columns[name]).any() for name in {*shown, *parents})
        and not any(censoring_of(network, name) for name in parents)
        and not any(name in varying for factor in factors for name in expression_parameters(factor))
    )


class Broadcast(Stacked):
    """The sets are one more axis of each node's batch."""

    @cached_property
    def _scopes(self) -> list[node_scope.NodeScope]:
        network = indexed_by_set(self._network, self._varying, self._most)
        return [node_scope.node_scope_of(network, name) for name in network.nodes if name in self._rows.columns]

    def _stack(self, sets: Parameters) -> Floats:
        if (count := count_of(sets)) == 1:
            return super()._stack(sets)
        values, reader = {**self._point, **{name: sets[name] for name in self._varying}}, Reader(self._rows)
        total, numbers = np.zeros((count, reader.count)), np.arange(count)[:, None]
        for scope in self._scopes:
            states = {ref: numbers if ref.name == SET else reader.cells(ref) for ref in scope.discrete}
            if scope.variable.discrete:
                table = node_scope.log_table(scope, values, states, reader)
                table = np.broadcast_to(table, (*total.shape, scope.variable.size))
                total += table[:, np.arange(reader.count), reader.cells(Ref(scope.variable.name))]
            else:
                total += node_scope.log_likelihood(scope, values, states, reader)
        return np.fmax(total, -np.inf)
