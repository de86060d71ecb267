"""Enumerates the discrete group variables, by making a copy of the rows for each configuration of their states.

A *block* is the rows that numeric group variables tie together, or without those the rows that share all their levels.
It is a factor over the discrete variables of its levels, and each *copy* of it is one entry of that factor.
A *cell* is the rows of a copy that share all their numeric group variables.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.groups.general.elimination import Elimination, TooWide
from bndsl_compiler.exact.groups.general.parts import Part
from bndsl_compiler.exact.quadrature.groups import ragged_range
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_grammar.diagnostics import Diagnostic, listing

_MOST_ROWS, _COPIES_OF_EACH = 2**22, 1024  # in all the copies: so many, or so many for each row
_CELL_BYTES = 200


class Copies:
    """Arrays over the cells: `originals` numbers a cell among those of the table, and `copies` gives its copy."""

    def __init__(self, network: Network, rows: Rows, discrete: Sequence[str], numeric: Sequence[str]) -> None:
        self.rows, self._sizes = rows, {name: network.variables[name].size for name in discrete}
        groupings = {name: Grouping.of(rows, network.variables[name].groups) for name in (*discrete, *numeric)}
        groups = tuple({group: None for name in numeric or discrete for group in network.variables[name].groups})
        self.table = table = Grouping.of(rows, groups) if groups else Grouping.of_codes(np.arange(rows.count) * 0)
        self._levels = {name: groupings[name].codes[table.first] for name in numeric}
        blocks = connected(list(self._levels.values())) if numeric and discrete else np.arange(table.size)
        blocks = blocks if discrete else 0 * blocks
        try:
            self.counts = self._plan(blocks, {name: groupings[name] for name in discrete})[blocks]
        except TooWide:
            message = f"summing over {listing(list(discrete))} would take too long, since too many levels are tied"
            message += f" together by {listing(list(numeric))}" if numeric else " together"
            hint = "Leave out one of the groups, or make the one with the fewest levels an `input`."
            raise NotExact(Diagnostic(message, network.variables[discrete[0]].span, hint)) from None
        self.starts = self.counts.cumsum() - self.counts  # of the cells that copy each original
        self.originals, self._configurations = ragged_range(self.counts)
        self.copies = self._block_starts[blocks[self.originals]] + self._configurations

    def levels(self, name: str) -> Grouping:
        """Return the cells' levels of a numeric variable. Each copy has levels of its own."""
        return Grouping.of_codes(self._levels[name][self.originals] * self.counts.max() + self._configurations)

    def states(self, name: str, index: Ints, cells: Ints) -> Ints:
        """Return a discrete variable's states at rows of the table, each in the given cell."""
        states = self._configurations[cells] // self._strides[name][index] % self._sizes[name]
        if name not in self.rows.columns:
            return states
        return np.where((shown := self.rows.columns[name][index]) == MISSING_STATE, states, shown)

    def filled(self, part: Part, index: Ints, cells: Ints) -> Rows:
        """Return a part's columns at rows of the table, with the states that they have in these cells."""
        rows = part.take(self.rows, index)
        states = {name: self.states(name, index, cells) for name in self._sizes if name in part.network.variables}
        return replace(rows, columns={**rows.columns, **states})

    def _plan(self, blocks: Ints, groupings: dict[str, Grouping]) -> Ints:
        """Plan the elimination, and return the number of copies of each block."""
        rows, count, of_row = self.rows, int(blocks.max()) + 1, blocks[self.table.codes]
        sizes, members, unknown = [np.zeros(0, dtype=int)], [np.zeros(0, dtype=int)], {}
        for name, grouping in groupings.items():
            lacking = np.flatnonzero(rows.columns.get(name, np.full(rows.count, MISSING_STATE)) == MISSING_STATE)
            own = Grouping.of_codes(grouping.codes[lacking])
            unknown[name] = lacking
            members.append(sum(map(len, sizes)) + own.codes)
            sizes.append(np.full(own.size, self._sizes[name]))
        padded, variables = np.concatenate([*sizes, [1]]), np.concatenate(members)
        owners = of_row[np.concatenate([variables[:0], *unknown.values()])]
        pairs = Grouping.of_codes(owners * len(padded) + variables)
        owners, variables = owners[pairs.first], variables[pairs.first]
        counts = np.exp(np.bincount(owners, np.log(padded[variables]), count).clip(max=100))
        too_long = counts[of_row].sum() > max(_MOST_ROWS, _COPIES_OF_EACH * rows.count)
        if groupings and (too_long or _CELL_BYTES * counts[blocks].sum() > memory_limit()):
            raise TooWide
        axes = ragged_range(np.bincount(owners, minlength=count))[1]
        scopes = np.full((count, axes.max(initial=0) + 1), -1)
        scopes[owners, axes] = variables
        self.elimination = Elimination(scopes, padded[:-1])
        products = padded[scopes][:, ::-1].cumprod(axis=1)[:, ::-1]
        strides, self._strides = (products // padded[scopes])[owners, axes][pairs.codes], {}
        for name, lacking in unknown.items():
            self._strides[name] = np.ones(rows.count, dtype=int)
            self._strides[name][lacking], strides = strides[: len(lacking)], strides[len(lacking) :]
        self.count, self._block_starts = int(products[:, 0].sum()), products[:, 0].cumsum() - products[:, 0]
        return products[:, 0]


def connected(levels: Sequence[Ints]) -> Ints:
    """Number the connected components of some rows, where two are linked if they share one of these levels."""
    if all(np.array_equal(own, levels[0]) for own in levels):
        return Grouping.of_codes(levels[0]).codes
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, firsts = len(levels[0]), [grouping.first[grouping.codes] for grouping in map(Grouping.of_codes, levels)]
    edges = np.tile(np.arange(count), len(levels)), np.concatenate(firsts)
    return np.asarray(connected_components(coo_array((np.ones(len(edges[0])), edges), (count, count)))[1], dtype=int)
