"""Variable elimination over the levels' discrete variables, with the backward pass that gives every factor's marginal.

There may be a variable for each of many levels, so the cliques of one shape and one height in the tree are a batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.static.elimination import eliminate
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.parameters import Floats, Ints

_MOST_CELLS, _CELLS_PER_ENTRY = 2**25, 16  # of all cliques: so many, and so many for each entry of a factor


class TooWide(Exception):
    """The cliques would take too much time or memory."""


class _Inflow(NamedTuple):
    """Factors or messages whose variables have the same axes in their cliques."""

    sources: Ints  # (entries, factors): places in the flat vector
    targets: Ints  # (entries, factors): places in an array of the `shape`
    shape: tuple[int, ...]  # that of the batch, with 1 for the other variables


class _Batch(NamedTuple):
    shape: tuple[int, ...]  # (states of the eliminated variable, *states of its neighbours, cliques)
    messages: Ints  # (*states of the neighbours, cliques): places in the flat vector
    inflows: list[_Inflow]


class Elimination:
    """The plan for factors with these `scopes`, (factors, variables), which are padded with -1.

    All tables lie in one flat vector, each in C order: first the factors, and then each variable's message.
    """

    def __init__(self, scopes: Ints, sizes: Ints) -> None:
        count, padded = len(sizes), np.append(sizes, 1)
        self._given = int(padded[scopes].prod(axis=1).sum())
        most = min(_MOST_CELLS + _CELLS_PER_ENTRY * self._given, memory_limit() // 64)
        cliques, ranks, heights = _cliques(scopes, sizes, most)
        holders = np.empty(count + 1, dtype=int)
        holders[scopes], self._count = np.arange(len(scopes))[:, None], len(scopes)
        width = max(scopes.shape[1], cliques.shape[1])
        scopes = np.vstack([_widened(scopes, width), _widened(cliques[:, 1:], width)])
        entries = padded[scopes].prod(axis=1)
        starts, self._size = entries.cumsum() - entries, int(entries.sum())
        self._constants = starts[constant := scopes[:, 0] < 0]
        self._holders = np.append(np.arange(self._count), holders[:-1])[constant]
        self._batches, numbers, places = list[_Batch](), np.empty(count, int), np.empty(count, int)
        for own in _alike([heights, *padded[cliques].T], count):
            shape = tuple(sizes[cliques[own[0]][cliques[own[0]] >= 0]].tolist())
            numbers[own], places[own] = len(self._batches), np.arange(len(own))
            messages = np.arange(math.prod(shape[1:])).reshape(*shape[1:], 1) + starts[own - count]
            self._batches.append(_Batch((*shape, len(own)), messages, []))
        scopes, starts = scopes[scopes[:, 0] >= 0], starts[scopes[:, 0] >= 0]
        homes = scopes[np.arange(len(scopes)), np.append(ranks, count)[scopes].argmin(axis=1)]
        axes = [np.where(own < 0, -1, (cliques[homes] == own[:, None]).argmax(axis=1)) for own in scopes.T]
        for own in _alike([numbers[homes], *(axis + 1 for axis in axes)], len(scopes)):
            batch, used = self._batches[numbers[homes[own[0]]]], [a[own[0]] for a in axes if a[own[0]] >= 0]
            table = np.arange(math.prod(shape := tuple(batch.shape[axis] for axis in used)))
            sources = table.reshape(shape).transpose(np.argsort(used)).reshape(-1, 1) + starts[own]
            shape = (*(size if axis in used else 1 for axis, size in enumerate(batch.shape[:-1])), batch.shape[-1])
            batch.inflows.append(_Inflow(sources, table[:, None] * shape[-1] + places[homes[own]], shape))

    @np.errstate(divide="ignore", invalid="ignore")
    def run(self, factors: Floats) -> tuple[Floats, Floats]:
        """From the factors' logs, return the log of their summed product, and the probability of each entry.

        That log is an array over the factors, in which one factor of each connected component holds its total.
        """
        logs, probs, conditionals = np.empty(self._size), np.ones(self._size), []
        logs[: self._given] = factors
        for shape, messages, inflows in self._batches:
            table = np.zeros(shape)
            for sources, targets, own in inflows:
                table += sums(targets, logs[sources], math.prod(own)).reshape(own)
            top = np.maximum(table.max(axis=0), -np.finfo(float).max)
            total = (table := np.exp(table - top)).sum(axis=0)
            logs[messages] = top + np.log(total)
            conditionals.append(table / np.where(total > 0, total, 1.0))
        for (_, messages, inflows), belief in zip(self._batches[::-1], conditionals[::-1], strict=True):
            belief *= probs[messages]
            for sources, targets, own in inflows:
                others = tuple(axis for axis, size in enumerate(own) if size == 1)
                probs[sources] = np.ravel(belief.sum(axis=others))[targets]
        return sums(self._holders, logs[self._constants], self._count), probs[: self._given]


def _cliques(scopes: Ints, sizes: Ints, most_cells: int) -> tuple[Ints, Ints, Ints]:
    """Return each variable with its neighbours at its turn, that turn, and its height in the elimination tree."""
    count = len(sizes)
    cliques: Ints = np.arange(count)[:, None]
    ranks, heights = np.arange(count), np.zeros(count, dtype=int)
    if not len(linking := scopes[(scopes >= 0).sum(axis=1) > 1]):
        return cliques, ranks, heights
    if _has_dense_minor(np.array([linking[:, 0], linking.max(axis=1)]), math.log2(most_cells)):
        raise TooWide
    linking = linking[group_rows(list(linking.T + 1), len(linking))[0]]
    found = eliminate([[v for v in scope if v >= 0] for scope in linking.tolist()], sizes.tolist(), (), most_cells)
    if not found.complete or found.cells > most_cells:
        raise TooWide
    cliques = _widened(cliques, 1 + max(len(near) for _, near in found.steps))
    turns = {variable: turn for turn, (variable, _) in enumerate(found.steps)}
    for turn, (variable, near) in enumerate(found.steps):
        ranks[variable] = turn
        if later := sorted(near, key=turns.__getitem__):
            cliques[variable, 1 : 1 + len(later)] = later
            heights[later[0]] = max(heights[later[0]], heights[variable] + 1)
    return cliques, ranks, heights


def _has_dense_minor(edges: Ints, width: float) -> bool:
    """Contract vertices of low degree, and return whether the edges (2, edges) become too many for this treewidth."""
    rng = np.random.default_rng(0)
    while edges.shape[1] > width * (width + 1) / 2:
        edges = np.sort((vertices := Grouping.of_codes(edges.ravel())).codes.reshape(2, -1), axis=0)
        edges = edges[:, group_rows(list(edges), edges.shape[1])[0]]
        if vertices.size > width and edges.shape[1] > width * (vertices.size - (width + 1) / 2):
            return True
        degrees, edges = np.bincount(edges.ravel()), edges[:, rng.permutation(edges.shape[1])]
        into, moves = np.arange(vertices.size), (degrees <= np.median(degrees)) & (rng.random(vertices.size) < 0.7)
        for one, other in (edges, edges[::-1]):
            chosen = moves[one] & ~moves[other]
            into[one[chosen]] = other[chosen]
        edges = into[edges[:, into[edges[0]] != into[edges[1]]]]
    return False


def _widened(scopes: Ints, width: int) -> Ints:
    return np.hstack([scopes, np.full((len(scopes), width - scopes.shape[1]), -1)])


def _alike(keys: Sequence[Ints], count: int) -> Iterator[Ints]:
    """Yield the places that share all their keys, in the order of the keys."""
    if count:
        kinds = group_rows(keys, count)[1]
        yield from np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1])
