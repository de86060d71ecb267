"""Tabu search over graphs: add, delete or turn one arrow at a time."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.discovery.graphs import Graph, Parents, Rules, adjacency, distant_ancestors
from bndsl_compiler.exact.discovery.scores import Scores
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.progress import report_progress

_TENURE = 5  # steps for which a pair of variables that was changed is left alone
_PATIENCE = 20  # steps without a better graph, after which a walk ends
_TIE = 1e-5  # gains as close as this are equal, so that rounding never chooses between equivalent graphs
_MOST_SWEEPS = 3  # of shakes over all the variables


def search(scores: Scores, rules: Rules, start: Graph) -> Graph:
    """A walk from `start`; then one from each shake of the best graph, which turns the arrows at one variable."""
    walk = _Walk(scores, rules, start)
    best, top = walk.explore(_PATIENCE)
    for _ in range(_MOST_SWEEPS):
        before = top
        for node in range(len(start)):
            report_progress("improving the graph", node / len(start))
            walk.go_to(best)
            if walk.shake(node):
                graph, total = walk.explore(patience=0)
                if total > top + _TIE:
                    best, top = graph, total
        if top == before:
            break
    walk.go_to(best)
    return walk.explore(_PATIENCE)[0]


class _Walk:
    def __init__(self, scores: Scores, rules: Rules, start: Graph) -> None:
        self._scores, self._rules, count = scores, rules, len(start)
        self._changeable = rules.allowed & ~adjacency(rules.required)
        self._graph = list(start)
        self._own = [0.0] * count  # each family's score
        self._arrows = np.zeros((count, count), bool)  # (child, parent), as are the next two
        self._gains = np.empty((count, count))  # from adding or deleting that arrow
        self._tabu_until = np.zeros((count, count), int)
        self._step = 0
        for child, parents in enumerate(start):
            self._set(child, parents)

    def go_to(self, graph: Graph) -> None:
        self._step += _TENURE + 1
        for child, parents in enumerate(graph):
            if parents != self._graph[child]:
                self._set(child, parents)

    def shake(self, node: int) -> bool:
        """Make the node a parent of its parents, where that can be. Says whether anything changed."""
        parents = [parent for parent in sorted(self._graph[node]) if self._changeable[node, parent]]
        self._change({node: self._graph[node].difference(parents)})
        if self._graph[node].intersection(parents):
            return False
        for parent in parents:
            self._tabu_until[node, parent] = self._tabu_until[parent, node] = self._step + _TENURE
            if self._gains[parent, node] > 0 and not distant_ancestors(tuple(self._graph))[node, parent]:
                self._change({parent: self._graph[parent] | {node}})
        return bool(parents)

    def explore(self, patience: int) -> tuple[Graph, float]:
        """Take the best move, even downhill while patience lasts. Gives the best graph on the way, and its score."""
        best, top, idle = tuple(self._graph), sum(self._own), 0
        while self._move(_TIE) or (idle < patience and self._move(-math.inf)):
            if patience:
                report_progress("searching for a graph")
            idle += 1
            if (total := sum(self._own)) > top + _TIE:
                best, top, idle = tuple(self._graph), total, 0
        return best, top

    def _move(self, least: float) -> bool:
        """The best move that is not tabu, if it gains more than `least`."""
        turns, children, parents, gains = self._moves(least)
        while (most := gains.max(initial=-np.inf)) > least:
            choice = np.argmax(gains >= most - _TIE)
            child, parent = int(children[choice]), int(parents[choice])
            turned = {parent: self._graph[parent] | {child}} if turns[choice] else {}
            if self._change({child: self._graph[child] ^ {parent}} | turned):
                self._step += 1
                self._tabu_until[child, parent] = self._tabu_until[parent, child] = self._step + _TENURE
                return True
            gains[choice] = -np.inf
        return False

    def _moves(self, least: float) -> tuple[Flags, Ints, Ints, Floats]:
        """Whether each turns its arrow, that arrow's child and parent, and its gain: -inf if it is tabu or cyclic."""
        arrows, gains, far = self._arrows, self._gains, distant_ancestors(tuple(self._graph))
        toggled, turned = np.flatnonzero(gains > least - _TIE), np.flatnonzero(arrows)
        children, parents = np.divmod(np.concatenate([toggled, turned]), len(arrows))
        turns = np.arange(len(children)) >= len(toggled)
        barred = np.where(turns, far[children, parents], far[parents, children] | arrows[parents, children])
        barred |= self._tabu_until[children, parents] > self._step
        total = gains[children, parents] + np.where(turns, gains[parents, children], 0)
        return turns, children, parents, np.where(barred, -np.inf, total)

    def _change(self, families: dict[int, Parents]) -> bool:
        scores = self._scores
        if not all(scores.family(*family) > -math.inf and scores.shown(*family) for family in families.items()):
            return False
        for child, parents in families.items():
            self._set(child, parents)
        return True

    def _set(self, child: int, parents: Parents) -> None:
        self._graph[child] = parents
        self._arrows[child] = False
        self._arrows[child, list(parents)] = True
        own = self._scores.family(child, parents)
        if own == -math.inf:  # as where a resample leaves a column constant: the family stays as it started
            self._own[child], self._gains[child] = 0.0, -np.inf
            return
        open_ = self._changeable[child] & (self._arrows[child] | (len(parents) < self._rules.max_parents))
        self._own[child] = own
        self._gains[child] = np.where(open_, self._scores.neighbours(child, parents) - own, -np.inf)
