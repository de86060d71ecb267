"""Split a table's rows by their missing values, where one plan for all the rows would be wasteful.

One missing value makes a discrete variable unobserved in every row of a plan. That is usually cheap, but a node with
many such parents would pay for all their combinations in each row, although each row is missing only one or two.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.static.errors import TooLarge
from bndsl_compiler.exact.static.observation_pattern import ObservationPattern, pattern_of_rows
from bndsl_compiler.exact.static.plan import Plan
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows

_CELLS_WORTH_A_NODE = 100_000  # the time that each node of an extra plan costs, measured in table entries
_LEAST_SHARE = 0.4  # a split must involve this fraction of a row's table entries
_LEAST_CELLS = 256


class RowGroup(NamedTuple):
    places: Ints  # the positions of its rows in the whole table
    rows: Rows
    plan: Plan


def plan_row_groups(
    network: Network,
    rows: Rows,
    planner: Callable[[ObservationPattern, int], Sequence[Plan]],
    stays_whole: Callable[[Plan, Rows], bool] = lambda *_: False,
) -> Iterator[RowGroup]:
    """Yield each group of rows once for each plan that `planner` makes from its pattern and its number of rows.

    A group `stays_whole` if the caller can run its plans without paying for every combination in each row.
    """
    pending = [(np.arange(rows.count), rows)] if rows.count else []
    while pending:
        index, group = pending.pop()
        pattern = pattern_of_rows(network, group)
        observed_counts = {
            name: int(np.count_nonzero(group.columns[name] != MISSING_STATE))
            for name in sorted((pattern.observed - pattern.always_observed) & group.columns.keys())
            if network.variables[name].discrete and group.columns[name].max() != MISSING_STATE
        }
        try:
            plans = planner(pattern, group.count)
            name = "" if all(stays_whole(plan, group) for plan in plans) else _best_split(plans, observed_counts)
        except TooLarge as refusal:
            if not (
                name := max(
                    sorted(observed_counts.keys() & refusal.variables), key=observed_counts.__getitem__, default=""
                )
            ):
                raise
        if name:
            missing = group.columns[name] == MISSING_STATE
            pending += [(index[side], group.take(side)) for side in (np.flatnonzero(missing), np.flatnonzero(~missing))]
        else:
            yield from (RowGroup(index, group, plan) for plan in plans)


def _best_split(plans: Sequence[Plan], observed_counts: dict[str, int]) -> str:
    """Return the variable that saves the most when the rows that observe it are split off, or "" if none pays."""
    touched: Counter[str] = Counter()
    for plan in plans:
        for clique in plan.tree.cliques:
            touched.update(dict.fromkeys(clique.scope, math.prod(clique.shape)))
        for block, cells in plan.block_cells.items():
            touched.update(dict.fromkeys(block.scope, cells))
    least = max(_LEAST_CELLS, _LEAST_SHARE * sum(plan.cells for plan in plans))
    savings = {name: count * touched[name] // 2 for name, count in observed_counts.items() if touched[name] >= least}
    name = max(savings, key=savings.__getitem__, default="")
    nodes = sum(len(plan.factors) + sum(len(block.members) for block in plan.groups) for plan in plans)
    return name if name and savings[name] > _CELLS_WORTH_A_NODE * nodes else ""
