"""Enumerates the discrete group variables, by making a copy of the rows for each configuration of their states.

A *block* is the rows that numeric group variables tie together, or without those the rows that share all their levels.
It is a factor over the discrete variables of its levels, and each *copy* of it is one entry of that factor.
A *cell* is the rows of a copy that share all their numeric group variables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.groups.general.elimination import Elimination, TooWide
from bndsl_compiler.exact.groups.general.parts import Part
from bndsl_compiler.exact.quadrature.groups import ragged_range
from bndsl_compiler.ir.groups import Grouping, Groups
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, lacking

_CELL_BYTES = 200


class Copies:
    """Arrays over the cells: `originals` numbers a cell among those of the table, and `copies` gives its copy.

    `discrete` flags the rows in which each variable is to be enumerated. More than `most` rows in all are refused.
    """

    def __init__(
        self, network: Network, rows: Rows, discrete: Mapping[str, Flags], numeric: Sequence[str], most: float
    ) -> None:
        self.rows, self._sizes = rows, {name: network.variables[name].size for name in discrete}
        codes = {name: _codes(rows, network.variables[name].groups) for name in (*discrete, *numeric)}
        # A level ties its rows together only where it lacks the variable, and something reads that.
        read = {parent for parents in network.parents.values() for parent in parents}
        shared = {name: lacking(rows, name) & (name in read) for name in numeric}
        apart = ~np.logical_or.reduce(list(shared.values()))
        keys = [codes[name] * apart if name in discrete else codes[name] for name in codes]
        self.table = table = Grouping.of_codes(group_rows(keys, rows.count)[1])
        self._levels = {
            name: Grouping.of_codes(np.where(flags, codes[name], rows.count + table.codes)[table.first])
            for name, flags in shared.items()
        }
        self.separate = all(own.size == table.size for own in self._levels.values())  # no two cells share a noise
        blocks = np.arange(table.size) if self.separate else connected([own.codes for own in self._levels.values()])
        self.block_rows = table.first[Grouping.of_codes(blocks).first]  # a row of each block
        self.counts = self._plan(blocks, discrete, codes, most)[blocks]  # of the cells that copy each original
        self.originals, self._configurations = ragged_range(self.counts)
        self.copies = self._block_starts[blocks[self.originals]] + self._configurations

    def levels(self, name: str) -> Grouping:
        """Return the cells' levels of a numeric variable. Each copy has levels of its own."""
        return Grouping.of_codes(self._levels[name].codes[self.originals] * self.counts.max() + self._configurations)

    def states(self, name: str, index: Ints, cells: Ints) -> Ints:
        """Return a discrete variable's states at rows of the table, each in the given cell."""
        strides, shown = self._strides[name][index], self.rows.columns.get(name)
        states = self._configurations[cells] // np.maximum(strides, 1) % self._sizes[name]
        return np.where(strides > 0, states, MISSING_STATE if shown is None else shown[index])

    def filled(self, part: Part, index: Ints, cells: Ints) -> Rows:
        """Return a part's columns at rows of the table, with the states that they have in these cells."""
        rows = part.take(self.rows, index)
        states = {name: self.states(name, index, cells) for name in self._sizes if name in part.network.variables}
        return replace(rows, columns={**rows.columns, **states})

    def _plan(self, blocks: Ints, discrete: Mapping[str, Flags], codes: Mapping[str, Ints], most: float) -> Ints:
        """Plan the elimination, and return the number of copies of each block."""
        count, of_row = len(self.block_rows), blocks[self.table.codes]
        sizes, variables, owners = (np.zeros(0, dtype=int) for _ in range(3))
        for name, flags in discrete.items():
            own = Grouping.of_codes(codes[name][flags])
            variables, owners = np.append(variables, len(sizes) + own.codes), np.append(owners, of_row[flags])
            sizes = np.append(sizes, np.full(own.size, self._sizes[name]))
        pairs = Grouping.of_codes(owners * len(sizes) + variables)
        owners, variables = owners[pairs.first], variables[pairs.first]
        counts = np.exp(np.bincount(owners, np.log(sizes[variables]), count).clip(max=100)).round()
        if discrete and (counts[of_row].sum() > most or _CELL_BYTES * counts[blocks].sum() > memory_limit()):
            raise TooWide
        axes = ragged_range(np.bincount(owners, minlength=count))[1]
        scopes = np.full((count, axes.max(initial=0) + 1), -1)
        scopes[owners, axes] = variables
        self.elimination, shapes = Elimination(scopes, sizes), np.append(sizes, 1)[scopes]
        products = shapes[:, ::-1].cumprod(axis=1)[:, ::-1]
        strides, self._strides = (products // shapes)[owners, axes][pairs.codes], {}
        for name, flags in discrete.items():
            self._strides[name] = np.zeros(len(flags), dtype=int)
            self._strides[name][flags], strides = np.split(strides, [flags.sum()])
        self.count, self._block_starts = int(products[:, 0].sum()), products[:, 0].cumsum() - products[:, 0]
        return products[:, 0]


def _codes(rows: Rows, groups: Groups) -> Ints:
    return Grouping.of(rows, groups).codes if groups else np.arange(rows.count)


def connected(levels: Sequence[Ints]) -> Ints:
    """Number the connected components of some rows, where two are linked if they share one of these levels."""
    if all(np.array_equal(own, levels[0]) for own in levels):
        return Grouping.of_codes(levels[0]).codes
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, firsts = len(levels[0]), [grouping.first[grouping.codes] for grouping in map(Grouping.of_codes, levels)]
    edges = np.tile(np.arange(count), len(levels)), np.concatenate(firsts)
    return np.asarray(connected_components(coo_array((np.ones(len(edges[0])), edges), (count, count)))[1], dtype=int)
