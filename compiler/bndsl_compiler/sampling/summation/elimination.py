"""Variable elimination in the expectation semiring, with a backward pass (Li and Eisner, 2009).

A table holds a log weight and a value for each combination of states. Multiplying tables adds both, and summing out a
variable averages the values by their weights. So the total is a log probability and an expectation.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.sampling.elimination_order import elimination_order
from bndsl_compiler.sampling.unchecked import Unchecked

Scope = tuple[str, ...]

_BYTES_PER_CELL = 64


class Table(NamedTuple):
    """Arrays of shape (rows, *scope). The rows are separate problems, and an array that they share has only one."""

    scope: Scope
    logs: Floats
    values: Floats

    @classmethod
    def of_probs(cls, scope: Scope, probs: Floats) -> Table:
        with np.errstate(divide="ignore"):
            return cls(scope, np.log(probs), np.zeros((1, *probs.shape[1:])))

    @classmethod
    def of_values(cls, scope: Scope, values: Floats) -> Table:
        return cls(scope, np.zeros((1, *values.shape[1:])), values)


def union(scopes: Iterable[Iterable[str]]) -> Scope:
    return tuple(dict.fromkeys(name for scope in scopes for name in scope))


def aligned(array: NDArray[Any], scope: Scope, wider: Scope) -> NDArray[Any]:
    """Arrange an array of shape (rows, *scope, ...) so that it broadcasts to (rows, *wider, ...)."""
    axes = {name: axis for axis, name in enumerate(scope, 1)}
    order = (0, *(axes[name] for name in wider if name in axes), *range(1 + len(scope), array.ndim))
    return array.transpose(order)[(slice(None), *(slice(None) if name in axes else None for name in wider))]


def product(one: Table, other: Table, keep: Scope) -> Table:
    """Multiply two tables, and sum out the variables that are not in `keep`."""
    both = union([one.scope, other.scope])
    scope = tuple(name for name in keep if name in both)
    clique = union([scope, both])
    logs = aligned(one.logs, one.scope, clique) + aligned(other.logs, other.scope, clique)
    values = aligned(one.values, one.scope, clique) + aligned(other.values, other.scope, clique)
    if not (summed := tuple(range(1 + len(scope), 1 + len(clique)))):
        return Table(scope, logs, values)
    peak = logs.max(summed, keepdims=True)
    weights = np.exp(logs - np.where(peak == -np.inf, 0, peak))
    total = np.maximum(weights.sum(summed), 1)  # the peak has weight 1, unless every state is impossible
    return Table(scope, peak.reshape(total.shape) + np.log(total), (weights * values).sum(summed) / total)


UNIT = Table((), np.zeros(1), np.zeros(1))


class Elimination:
    """A plan that multiplies tables in pairs, and sums out one variable at a time."""

    def __init__(self, scopes: Sequence[Scope], sizes: Mapping[str, int]) -> None:
        self.sizes, self.count = sizes, len(scopes)
        self.scopes: list[Scope] = [*scopes, ()]  # then those of the products
        self.pairs: list[tuple[int, int]] = []
        self.cells = 0  # of all the products, for one row
        holders: dict[str, set[int]] = defaultdict(set)
        for number, scope in enumerate(scopes):
            for name in scope:
                holders[name].add(number)
        finished = [number for number, scope in enumerate(scopes) if not scope]
        for name in elimination_order(scopes, sizes):
            bucket = holders.pop(name)
            message = self._join(sorted(bucket, key=lambda number: (len(self.scopes[number]), number)), name)
            for other in self.scopes[message]:
                holders[other] -= bucket
                holders[other].add(message)
            if not self.scopes[message]:
                finished.append(message)
        self._join(finished)

    def run(self, tables: Sequence[Table], wanted: Collection[int] = ()) -> tuple[Table, dict[int, Table]]:
        """Return the total, and for each wanted table the product of all the others, summed onto its scope."""
        found = [*tables, UNIT]
        leads_to_wanted = set(wanted)
        for one, other in self.pairs:
            if one in leads_to_wanted or other in leads_to_wanted:
                leads_to_wanted.add(len(found))
            found.append(product(found[one], found[other], self.scopes[len(found)]))
        total = found[-1]
        outside = {len(found) - 1: UNIT}
        for pair in reversed(self.pairs):
            found.pop()
            above = outside.pop(len(found), UNIT)
            for one, other in (pair, pair[::-1]):
                if one in leads_to_wanted:
                    outside[one] = product(above, found[other], self.scopes[one])
        return total, {number: self._spread(outside[number], self.scopes[number]) for number in wanted}

    def _join(self, numbers: Sequence[int], eliminated: str | None = None) -> int:
        joined, *rest = numbers if len(numbers) > 1 else [self.count, *numbers]
        for number in rest:
            clique = union([self.scopes[joined], self.scopes[number]])
            self.cells += math.prod(self.sizes[name] for name in clique)
            self.pairs.append((joined, number))
            self.scopes.append(tuple(name for name in clique if name != eliminated or number != rest[-1]))
            joined = len(self.scopes) - 1
        return joined

    def _spread(self, table: Table, scope: Scope) -> Table:
        shape = tuple(self.sizes[name] for name in scope)
        logs, values = (np.broadcast_to(aligned(a, table.scope, scope), (len(a), *shape)) for a in table[1:])
        return Table(scope, logs, values)


def require_room(cells: int) -> None:
    if cells * _BYTES_PER_CELL > memory_limit():
        raise Unchecked("summing over NumPyro's densities would take more memory than `--memory` allows")
