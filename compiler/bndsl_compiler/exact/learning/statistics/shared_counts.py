"""Counts the cells of many plain tables quickly, by summing one contingency table of several families at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.statistics.layout import Key, Layout
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.ir.distributions import TABLE
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.rows import MISSING_STATE, Rows

_MOST_CELLS = 2**12  # of one contingency table, whose cells are then numbered in 16 bits
_FEWEST_ROWS = 10_000  # below which nothing is gained


def add_plain_tables(statistics: Statistics, cases: Mapping[Key, Layout], rows: Rows) -> set[Key]:
    """Add the small tables that have no guard or missing value, and return their keys."""
    if rows.count < _FEWEST_ROWS:
        return set()
    plain = {key: layout for key, layout in cases.items() if _is_plain(layout, rows)}
    names = {ref.name for layout in plain.values() for ref in layout.scope}
    narrow = {name: rows.columns[name].astype(np.int16) for name in names}
    whole = {name for name, states in narrow.items() if states.min() != MISSING_STATE}
    plain = {key: layout for key, layout in plain.items() if all(ref.name in whole for ref in layout.scope)}
    for group, sizes in _groups(plain):
        cells: NDArray[np.int16] = np.zeros(rows.count, dtype=np.int16)
        for ref, size in sizes.items():
            cells *= size
            cells += narrow[ref.name]
        counts = np.bincount(cells, rows.weights, math.prod(sizes.values())).astype(float).reshape(*sizes.values())
        for key in group:
            axes = [list(sizes).index(ref) for ref in cases[key].scope]
            statistics.add_counts(key, np.einsum(counts, list(range(counts.ndim)), axes))
    return set(plain)


def _is_plain(layout: Layout, rows: Rows) -> bool:
    if layout.case.distribution.role is not TABLE or layout.case.guard or layout.cell_count > _MOST_CELLS:
        return False
    return min(layout.shape) > 1 and all(ref.name in rows.columns for ref in layout.scope)


def _groups(cases: Mapping[Key, Layout]) -> Iterator[tuple[list[Key], dict[Ref, int]]]:
    """Yield groups of cases, with the number of states of each variable of their contingency table."""
    group: list[Key] = []
    sizes: dict[Ref, int] = {}
    for key, layout in cases.items():
        own = dict(zip(layout.scope, layout.shape, strict=True))
        if math.prod((sizes | own).values()) > _MOST_CELLS:
            yield group, sizes
            group, sizes = [], {}
        group.append(key)
        sizes |= own
    if group:
        yield group, sizes
