"""The plan of a junction tree. It reads no numbers, so it outlives an EM step.

Every clique has its axes in the order of elimination, so a message is a sum over leading axes and is never transposed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bndsl_compiler.exact.static.elimination import eliminate
from bndsl_compiler.exact.static.faults import TooLarge
from bndsl_compiler.ir.limits import memory_limit

Scope = tuple[str, ...]

BYTES_FOR_A_CELL = 16  # the cell itself, and its share of messages and temporaries
_MOST_JOINED = 16  # variables of one state add no cells, but an array has only so many axes
_CELLS_WORTH_A_CLIQUE = 256  # a clique's fixed cost in time, as a number of cells


class Slot(NamedTuple):
    """Where a table, with its last axis of rows, lies in a clique."""

    number: int  # of the table, or of the child that sends it
    axes: list[int]  # the clique's axes that it has, rising
    shape: list[int]  # that broadcasts against the clique
    order: list[int] | None = None  # the transposition that puts its axes in the clique's order, if it needs one


@dataclass(slots=True, eq=False)
class Clique:
    scope: Scope
    shape: tuple[int, ...]
    eliminated: int  # this many leading variables go no further; the rest are shared with the parent
    tables: list[Slot] = field(default_factory=list)
    children: list[Slot] = field(default_factory=list)
    wanted: list[Slot] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Tree:
    cliques: list[Clique]  # children first; the last is the root, and has no variables
    scopes: tuple[Scope, ...]  # of its tables
    wanted: tuple[Scope, ...]
    cells: int  # for one row


def plan_tree(
    scopes: Sequence[Scope],
    sizes: Mapping[str, int],
    wanted: Sequence[Scope] = (),
    last: Collection[str] = (),
    rows: int = 1,
) -> Tree:
    """For tables over `scopes`, to give the joint chances of each `wanted` scope, on about so many `rows`.

    The variables `last` are eliminated after all others, as maximising over them requires.
    """
    names = sorted({name for group in (scopes, wanted) for scope in group for name in scope})
    numbers = {name: number for number, name in enumerate(names)}
    counts = [sizes[name] for name in names]
    links = [[numbers[name] for name in scope] for group in (scopes, wanted) for scope in group if len(scope) > 1]
    late = {numbers[name] for name in last}
    steps, cells, complete = eliminate(links, counts, late, memory_limit() // BYTES_FOR_A_CELL, rows)
    if not complete:
        raise TooLarge(sorted(names[v] for v in (steps[-1][0], *steps[-1][1])), cells, cells * BYTES_FOR_A_CELL)
    cliques, homes = _cliques(steps, names, counts, late, _CELLS_WORTH_A_CLIQUE // rows)
    cells = sum([math.prod(clique.shape) for clique in cliques])
    if cells * BYTES_FOR_A_CELL > memory_limit():
        raise TooLarge(sorted(largest_clique(cliques).scope), cells, cells * BYTES_FOR_A_CELL)
    _connect(cliques, homes, scopes, wanted)
    return Tree(cliques, tuple(scopes), tuple(wanted), cells)


def largest_clique(cliques: Sequence[Clique]) -> Clique:
    return max(cliques, key=lambda clique: math.prod(clique.shape))


def _cliques(
    steps: list[tuple[int, set[int]]], names: list[str], sizes: list[int], late: set[int], small: int
) -> tuple[list[Clique], dict[str, int]]:
    """The cliques, and which one eliminates each variable.

    A step joins the clique of the next step that it feeds where that adds no cell, or leaves the clique `small`.
    """
    turns = {variable: turn for turn, (variable, _) in enumerate(steps)}
    feeders: list[list[int]] = [[] for _ in steps]
    groups: dict[int, tuple[list[int], list[int]]] = {}  # by the last turn: the turns eliminated, and those shared
    for turn, (variable, near) in enumerate(steps):
        shared = sorted([turns[u] for u in near])
        own, cells = [turn], sizes[variable] * math.prod([sizes[u] for u in near])
        for feeder in feeders[turn]:
            theirs, their_shared = groups[feeder]
            joined = cells * math.prod([sizes[steps[t][0]] for t in theirs])
            within = len(their_shared) == len(own) + len(shared)
            cheap = joined <= small and len(own) + len(theirs) < _MOST_JOINED
            if (within or cheap) and (steps[feeder][0] in late) == (variable in late):
                own, cells = groups.pop(feeder)[0] + own, joined
        groups[turn] = own, shared
        if shared:
            feeders[shared[0]].append(turn)
    cliques, homes = [], {}
    for number, (own, shared) in enumerate(groups.values()):
        members = [steps[turn][0] for turn in own + shared]
        cliques.append(Clique(tuple([names[v] for v in members]), tuple([sizes[v] for v in members]), len(own)))
        homes.update(dict.fromkeys(cliques[-1].scope[: len(own)], number))
    return [*cliques, Clique((), (), 0)], homes


def _connect(cliques: list[Clique], homes: dict[str, int], scopes: Sequence[Scope], wanted: Sequence[Scope]) -> None:
    """Put each table, message and wanted scope in the first clique that eliminates one of its variables."""

    def place(number: int, scope: Scope) -> tuple[Clique, Slot]:
        clique = cliques[min([homes[name] for name in scope]) if scope else -1]
        axes = [clique.scope.index(name) for name in scope]
        shape = [1] * len(clique.scope) + [-1]
        for axis in axes:
            shape[axis] = clique.shape[axis]
        rising = sorted(axes)
        return clique, Slot(number, rising, shape, None if rising == axes else [*map(axes.index, rising), len(axes)])

    for number, scope in enumerate(scopes):
        clique, slot = place(number, scope)
        clique.tables.append(slot)
    for number, child in enumerate(cliques[:-1]):
        clique, slot = place(number, child.scope[child.eliminated :])
        clique.children.append(slot)
    for number, scope in enumerate(wanted):
        clique, slot = place(number, scope)
        clique.wanted.append(slot)
