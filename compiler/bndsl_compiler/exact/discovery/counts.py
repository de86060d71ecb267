"""Multinomial log likelihoods from contingency tables, for one family or for every extra parent at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

_BUNDLE_STATES = 72


@dataclass(frozen=True, slots=True, eq=False)
class _Bundle:
    """Several variables coded as one, so that a single pass over the rows counts them all."""

    members: list[int]
    codes: Ints  # (rows,)
    indicators: Floats  # (the bundle's states, the members' states)
    starts: Ints  # where each member's states begin


class Counts:
    def __init__(self, columns: Mapping[int, Ints], sizes: Mapping[int, int], weights: Floats | None, rows: int):
        self._columns, self._sizes, self._weights, self._rows = columns, sizes, weights, rows
        groups: list[list[int]] = []
        states = _BUNDLE_STATES
        for variable in sorted(columns, key=sizes.__getitem__):
            if (states := states * sizes[variable]) > _BUNDLE_STATES or not groups:
                groups.append([])
                states = sizes[variable]
            groups[-1].append(variable)
        self._bundles = [self._bundle(group) for group in groups]
        self.variables = [variable for group in groups for variable in group]
        self.starts = np.cumsum([0, *map(sizes.__getitem__, self.variables)])[:-1]  # of each one's states

    def _bundle(self, members: list[int]) -> _Bundle:
        shape = [self._sizes[member] for member in members]
        states = np.indices(shape).reshape(len(shape), -1)
        indicators = np.hstack([np.eye(size)[own] for size, own in zip(shape, states, strict=True)])
        codes = np.ravel_multi_index([self._columns[member] for member in members], shape)
        return _Bundle(members, codes, indicators, np.cumsum([0, *shape[:-1]]))

    def cells(self, variables: Iterable[int]) -> tuple[Ints, int]:
        """Number each row's configuration of states. Return those numbers, and a bound that is at most the rows."""
        codes, count = np.zeros(self._rows, np.intp), 1
        for variable in sorted(variables):
            codes *= self._sizes[variable]
            codes += self._columns[variable]
            if (count := count * self._sizes[variable]) > self._rows:
                distinct, codes = np.unique(codes, return_inverse=True)
                count = len(distinct)
        return codes, count

    def loglik(self, child: int, parents: Iterable[int]) -> float:
        (codes, count), size = self.cells(parents), self._sizes[child]
        table = np.bincount(codes * size + self._columns[child], self._weights, count * size).reshape(count, size)
        return float(_x_log_x(table).sum() - _x_log_x(table.sum(axis=1)).sum())

    def logliks_with_each(self, child: int, parents: Iterable[int], out: Floats) -> None:
        """Write to `out` the log likelihood with each discrete variable as one more parent."""
        (codes, count), size = self.cells(parents), self._sizes[child]
        codes, width = codes + count * self._columns[child], 0
        for bundle in self._bundles:
            if len(bundle.indicators) != width:
                width = len(bundle.indicators)
                spaced = codes * width
            joint = np.bincount(spaced + bundle.codes, self._weights, size * count * width).reshape(-1, width)
            tables = joint @ bundle.indicators
            by_state = _x_log_x(tables).sum(axis=0) - _x_log_x(tables.reshape(size, count, -1).sum(axis=0)).sum(axis=0)
            out[bundle.members] = np.add.reduceat(by_state, bundle.starts)

    def sums_with_each(self, cells: Ints, count: int, terms: Floats) -> Floats:
        """Sum `terms`, (k, rows), by cell and by state of each variable: (k, cells, the states of all `variables`)."""
        sums = []
        for bundle in self._bundles:
            width = len(bundle.indicators)
            codes = cells * width + bundle.codes
            joint = np.array([np.bincount(codes, term, count * width) for term in terms])
            sums.append(joint.reshape(-1, width) @ bundle.indicators)
        return np.hstack(sums).reshape(len(terms), count, -1)


def _x_log_x(counts: Floats | Ints) -> Floats:
    return counts * np.log(counts + (counts == 0))  # 0·log 0 counts as 0·log 1
