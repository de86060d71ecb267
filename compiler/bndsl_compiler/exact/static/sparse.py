"""Marginals of many rows of a network of tables, where each row lacks only a few of the variables of a large clique.

`propagation.py` visits every cell of a clique in every row. The kernel here visits only those that a row leaves open.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.kernels.sparse_propagation import Cliques, Work, propagate
from bndsl_compiler.exact.reading import NO_INPUTS
from bndsl_compiler.exact.static.factors import factor_tables
from bndsl_compiler.exact.static.junction_tree import Outline, Scope
from bndsl_compiler.exact.static.plan import Plan
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import MISSING_STATE, Rows

_CELLS_WORTH_AN_OPERAND = 8  # the kernel's fixed cost for a table or a message
_CELLS_WORTH_LOADING, _CELLS_WORTH_LOADING_IN_A_COMMAND = 2e7, 1e9  # less work does not repay loading numba
_MOST_CELLS = 2**22  # of a node's whole table, which is otherwise formed only for each row's own parents
_NUMBERS_AT_ONCE = 2**18
_SAMPLED_ROWS = 256  # from which the cost is estimated
_GROUPS = 3  # of operands in each clique: its own message and tables, the messages that it receives, and its targets


class _Operand(NamedTuple):
    offset: int  # among the values, or for a target among the results
    scope: Scope
    sender: int = 0  # the clique that sends a message, or the variable of a target


def sparse_cost(plan: Plan, rows: Rows) -> float | None:
    """Return the kernel's operations for each row, or None if it does not apply or would save nothing."""
    least = _CELLS_WORTH_LOADING_IN_A_COMMAND if limits.short_lived else _CELLS_WORTH_LOADING
    if plan.cells * rows.count < least or rows.likelihoods or not _has_only_tables(plan):
        return None
    step = 1 + rows.count // _SAMPLED_ROWS
    cost, places = 0.0, 0
    missing = {name: cells[::step] == MISSING_STATE for name, cells in rows.columns.items() if cells.ndim == 1}
    for clique in plan.tree.cliques:
        sizes = zip(clique.scope, clique.shape, strict=True)
        open_cells = math.prod(np.where(missing.get(name, True), size, 1.0) for name, size in sizes)
        operands = 2 + len(clique.tables) + 2 * len(clique.children)
        cost += operands * (_CELLS_WORTH_AN_OPERAND + float(np.mean(open_cells)))
        places += (operands + len(clique.wanted)) * math.prod(clique.shape)
    fits = places < min(limits.memory_limit() / 16, 2**31)
    return cost if fits and cost < 2 * plan.cells else None


def _has_only_tables(plan: Plan) -> bool:
    variables = plan.network.variables
    if plan.likelihood_factors or plan.groups or any(query.count_node or query.columns for query in plan.queries):
        return False
    return all(math.prod(variables[name].size for name in factor.axes) <= _MOST_CELLS for factor in plan.factors)


class SparseTree:
    """A plan and its tables, laid out for the kernel. `cost` is what `sparse_cost` gave."""

    def __init__(self, plan: Plan, parameters: Parameters, cost: float) -> None:
        tree = plan.tree
        self._cost = cost
        self._labels = [target.label for target in plan.targets]
        names = [*(name for factor in plan.factors for name in factor.axes), *(t.name for t in plan.targets)]
        sizes = self._sizes = {name: plan.network.variables[name].size for name in names}
        numbers = {name: number for number, name in enumerate(sizes)}
        tables = factor_tables([factor._replace(scope=factor.axes) for factor in plan.factors], parameters, NO_INPUTS)
        separators = [clique.scope[clique.eliminated :] for clique in tree.cliques]
        offsets = _starts([table.size for table in tables] + [_cells(scope, sizes) for scope in separators])
        self._values = np.concatenate([*tables, np.zeros(offsets[-1] - offsets[len(tables)])], axis=None)
        self._results = _starts([sizes[target.name] for target in plan.targets])
        self.chunk_rows = max(256, _NUMBERS_AT_ONCE // (self._results[-1] + len(sizes)))

        groups: list[list[_Operand]] = []
        for number, clique in enumerate(tree.cliques):
            own = [_Operand(offsets[t], plan.factors[t].axes) for t in clique.tables if t < len(tables)]
            sent, *received = [_Operand(offsets[len(tables) + c], separators[c], c) for c in (number, *clique.children)]
            groups += [[sent, *own], received, []]
        for start, target, source in zip(self._results, plan.targets, plan.sources, strict=False):
            groups[_GROUPS * tree.home(source.scope) + 2].append(_Operand(start, (target.name,), numbers[target.name]))
        self._cliques = _laid_out(tree.outlines, groups, sizes)
        self.chunk_size = 8 * (offsets[-1] + tree.cells + _NUMBERS_AT_ONCE) + 4 * int(self._cliques.place_starts[-1])

    def marginals(self, rows: Rows) -> RowMarginals | None:
        """Return the marginals, or None if some product of probabilities needs logarithms."""
        tree, width = self._cliques, len(self._sizes)
        cells = np.empty((rows.count, width), dtype=np.int64)
        for number, name in enumerate(self._sizes):
            cells[:, number] = rows.columns.get(name, MISSING_STATE)
        work = Work(
            values=self._values.copy(),
            potentials=np.empty(tree.cell_starts[-1]),
            places=np.empty(tree.place_starts[-1], np.uint32),
            states=np.empty(width, np.uint32),
            free=np.empty(width, np.uint32),
            counts=np.empty_like(tree.eliminated),
            runs=np.empty_like(tree.eliminated),
        )
        found, logliks = np.zeros((self._results[-1], rows.count)), np.empty(rows.count)
        operations = self._cost * rows.count + len(work.places)
        if not run_kernel(operations, propagate, tree, work, cells.ravel(), found.ravel(), logliks):
            return None
        return RowMarginals(dict(zip(self._labels, np.split(found, self._results[1:-1]), strict=False)), logliks)


def _laid_out(cliques: Sequence[Outline], groups: Sequence[Sequence[_Operand]], sizes: Mapping[str, int]) -> Cliques:
    numbers = {name: number for number, name in enumerate(sizes)}
    operands = [operand for group in groups for operand in group]
    homes = [cliques[place // _GROUPS].scope for place, group in enumerate(groups) for _ in group]
    strides = [
        {name: _cells(operand.scope[axis + 1 :], sizes) for axis, name in enumerate(operand.scope)}
        for operand in operands
    ]
    lists = {
        "sizes": list(sizes.values()),
        "axis_starts": _starts([len(clique.scope) for clique in cliques]),
        "axes": [numbers[name] for clique in cliques for name in clique.scope],
        "eliminated": [clique.eliminated for clique in cliques],
        "cell_starts": _starts([math.prod(clique.shape) for clique in cliques]),
        "operand_starts": _starts([len(group) for group in groups]),
        "offsets": [operand.offset for operand in operands],
        "place_starts": _starts([_cells(home, sizes) for home in homes]),
        "senders": [operand.sender for operand in operands],
        "stride_starts": _starts([len(home) for home in homes]),
        "axis_strides": [own.get(name, 0) for own, home in zip(strides, homes, strict=True) for name in home],
        "term_starts": _starts([len(own) for own in strides]),
        "variables": [numbers[name] for own in strides for name in own],
        "strides": [stride for own in strides for stride in own.values()],
    }
    return Cliques(**{field: np.array(values, np.uint32) for field, values in lists.items()})


def _cells(scope: Scope, sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[name] for name in scope)


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))
