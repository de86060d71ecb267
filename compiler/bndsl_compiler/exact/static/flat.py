"""A small junction tree, compiled for one row to index maps on a flat buffer.

All cliques of one height are handled by the same few calls, which repays the compiling when a query is repeated.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.static.propagation import LEAST_TOTAL, SMALLEST
from bndsl_compiler.exact.static.tables import placed
from bndsl_compiler.exact.static.tree import Clique, Scope, Slot, plan_tree
from bndsl_compiler.ir.parameters import Floats, Ints

_CELL_COST = 16  # cliques share their calls here, so a cell counts for more beside a clique


class _Sum(NamedTuple):
    """Adds each of some cells into one of a run of results."""

    cells: Ints
    results: Ints


class _Level(NamedTuple):
    cells: slice  # of its cliques, among those of all
    operands: Ints  # places in the buffer: those of the first cell, then of the second, and so on
    starts: Ints  # where each cell's operands begin
    messages: slice  # where in the buffer its messages go
    shared: Ints  # for each cell, which of those it adds to
    from_parents: _Sum  # the parents' beliefs, summed to the shape of those messages


class FlatTree:
    """The arguments are those of `plan_tree`, but each wanted scope must be of one variable."""

    def __init__(self, scopes: Sequence[Scope], sizes: Mapping[str, int], wanted: Sequence[Scope]) -> None:
        tree = plan_tree(scopes, sizes, wanted, rows=_CELL_COST)
        shapes = [[sizes[name] for name in scope] for scope in scopes]
        cliques, levels = tree.cliques, _by_height(tree.cliques)
        order = [number for level in levels for number in level]
        cell_runs = dict(zip(order, _runs([math.prod(cliques[n].shape) for n in order]), strict=True))
        shared_sizes = [math.prod(cliques[n].shape[cliques[n].eliminated :]) for n in order]
        _, *runs = _runs([1, *map(math.prod, shapes), *shared_sizes])  # the buffer begins with a 1
        table_runs, message_runs = runs[: len(shapes)], dict(zip(order, runs[len(shapes) :], strict=True))
        parents = {slot.number: (number, slot) for number, clique in enumerate(cliques) for slot in clique.children}

        def summing(number: int, slot: Slot, results: Ints) -> _Sum:
            return _Sum(cell_runs[number], _spread(results.reshape(slot.shape), cliques[number]))

        def operands(number: int) -> Ints:
            clique = cliques[number]
            parts = [placed(table_runs[s.number].reshape(*shapes[s.number], 1), s) for s in clique.tables]
            parts += [message_runs[slot.number].reshape(slot.shape) for slot in clique.children]
            return np.stack([_spread(part, clique) for part in parts or [np.zeros(1, dtype=int)]], axis=1)

        self._levels = []
        for level in levels:
            cells, messages = _span([cell_runs[n] for n in level]), _span([message_runs[n] for n in level])
            own = {n: message_runs[n] - messages.start for n in level}
            places = [operands(n) for n in level]
            counts = np.concatenate([np.full(*part.shape) for part in places])
            shared = np.concatenate([np.resize(own[n], len(cell_runs[n])) for n in level])
            from_parents = _joined([summing(*parents[n], own[n]) for n in level if n in parents])
            flat = np.concatenate(places, axis=None)
            self._levels.append(_Level(cells, flat, counts.cumsum() - counts, messages, shared, from_parents))
        homes = sorted((slot, number) for number, clique in enumerate(cliques) for slot in clique.wanted)
        answers = _runs([cliques[number].shape[slot.axes[0]] for slot, number in homes])
        self._wanted = _joined([summing(n, slot, run) for (slot, n), run in zip(homes, answers, strict=True)])
        self._answers = [_span([run]) for run in answers]
        self._cells, self._blank = tree.cells, np.ones(sum(shared_sizes))

    def marginals(self, tables: Sequence[Floats]) -> tuple[list[Floats], float] | None:
        """Each wanted marginal, and the log of the total; None where that is 0 or needs logarithms."""
        buffer = np.concatenate([self._blank[:1], *tables, self._blank], axis=None)
        cells = np.empty(self._cells)
        try:
            with np.errstate(under="raise", over="raise"):
                for level in self._levels:
                    potential = np.multiply.reduceat(buffer[level.operands], level.starts, out=cells[level.cells])
                    buffer[level.messages] = np.bincount(level.shared, potential)
        except FloatingPointError:
            return None
        if not (total := cells[-1]) > LEAST_TOTAL:
            return None
        cells[-1] = 1.0
        np.maximum(buffer, SMALLEST, out=buffer)
        for level in self._levels[-2::-1]:
            sources, results = level.from_parents
            cells[level.cells] *= (np.bincount(results, cells[sources]) / buffer[level.messages])[level.shared]
        found = np.bincount(self._wanted.results, cells[self._wanted.cells]).astype(float, copy=False)
        return [found[answer] for answer in self._answers], math.log(total)


def _by_height(cliques: Sequence[Clique]) -> list[list[int]]:
    heights: list[int] = []
    levels: dict[int, list[int]] = {}
    for number, clique in enumerate(cliques):
        heights.append(1 + max((heights[slot.number] for slot in clique.children), default=0))
        levels.setdefault(heights[-1], []).append(number)
    return list(levels.values())


def _runs(sizes: Sequence[int]) -> list[Ints]:
    """Consecutive numbers, in runs of these sizes."""
    return [np.arange(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _span(runs: Sequence[Ints]) -> slice:
    return slice(int(runs[0][0]), int(runs[-1][-1]) + 1)


def _spread(numbers: Ints, clique: Clique) -> Ints:
    """The number that falls on each of the clique's cells."""
    return (numbers + np.zeros((*clique.shape, 1), dtype=int)).ravel()


def _joined(sums: Sequence[_Sum]) -> _Sum:
    none = np.zeros(0, dtype=int)
    return _Sum(np.concatenate([none, *(s.cells for s in sums)]), np.concatenate([none, *(s.results for s in sums)]))
