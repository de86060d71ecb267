"""Plans one step of a discrete chain by the frontier algorithm (Zweig 1996; Murphy 2002).

The distribution over the interface is multiplied by a few small tables in turn, and each old variable is summed out
as soon as no table needs it. A factorial HMM then costs the sum of its transition tables, and not their product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.forward_backward import Schedule
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Ints

Slots = tuple[Ref, ...]
Sizes = Mapping[Ref, int]

_SMALL_TABLE = 1024  # cells, up to which one larger table is faster than two smaller ones


class Transition(NamedTuple):
    """One table, which replaces some slots of the frontier by others."""

    members: list[int]  # the numbers of the factors whose product it is
    scope: Slots  # the slots that it reads and keeps, then those that it sums out, then those that it adds
    shape: tuple[int, int, int]  # the number of cells of each of those three groups


@dataclass(frozen=True, eq=False)
class Frontier:
    transitions: list[Transition]
    schedule: Schedule

    @cached_property
    def plain(self) -> bool:
        """Whether a step is one product of the whole interface with a matrix."""
        products, sources, _ = self.schedule
        return len(products) == 1 and sources.tolist() == list(range(2 * products[0, 2]))

    @cached_property
    def operations(self) -> float:
        """About how many a step takes."""
        products, sources, _ = self.schedule
        return float(products[:, 2] @ products[:, 3] + 10 * len(products) + 4 * len(sources))

    def places(self, columns: Sequence[Ints]) -> Ints:
        """Return `Tables.places`, from the column that each step uses of each transition and then of the emission."""
        places, start = np.empty((len(columns[0]), len(columns)), dtype=np.int64), 0
        for number, transition in enumerate(self.transitions):
            size = math.prod(transition.shape)
            places[:, number] = start + columns[number] * size
            start += (int(columns[number].max()) + 1) * size
        places[:, -1] = columns[-1]
        return places


def cells(slots: Iterable[Ref], sizes: Sizes) -> int:
    return math.prod(sizes[slot] for slot in slots)


def plan_frontier(scopes: Sequence[Slots], before: Slots, after: Slots, sizes: Sizes) -> Frontier:
    """Plan the step from the interface `before` to `after`. Factors that read only `after` are left to the emission."""
    return _planned(tuple(scopes), before, after, tuple(sizes.items()))


@lru_cache(maxsize=8)
def _planned(scopes: tuple[Slots, ...], before: Slots, after: Slots, counts: tuple[tuple[Ref, int], ...]) -> Frontier:
    sizes = dict(counts)
    groups, transitions = _grouped(scopes, before, after, sizes), list[Transition]()
    products, sources, frontier, start = [np.zeros((0, 4), dtype=int)], [], before, 0

    def cells_in_order(order: Slots) -> Ints:
        numbers = np.arange(start, start + cells(frontier, sizes)).reshape([sizes[slot] for slot in frontier])
        return numbers.transpose([frontier.index(slot) for slot in order]).ravel()

    for number, (members, dropped) in enumerate(groups):
        read = _slots_of(scopes, members, dropped)
        kept = tuple(slot for slot in frontier if slot in read and slot not in dropped)
        added = tuple(slot for slot in (after if number == len(groups) - 1 else read) if slot not in frontier)
        rest = tuple(slot for slot in frontier if slot not in read)
        matrices, inputs, outputs = shape = cells(kept, sizes), cells(dropped, sizes), cells(added, sizes)
        transitions.append(Transition(members, (*kept, *dropped, *added), shape))
        own = [(number, matrix * inputs * outputs, inputs, outputs) for matrix in range(matrices)]
        products.append(np.repeat(own, cells(rest, sizes), axis=0))
        sources.append(cells_in_order((*kept, *rest, *dropped)))
        frontier, start = (*kept, *rest, *added), start + len(sources[-1])
    sources.append(cells_in_order(after))
    return Frontier(transitions, Schedule(np.concatenate(products), np.concatenate(sources), cells(after, sizes)))


def dense_frontier(states: int) -> Frontier:
    """The plan of a plain HMM, whose one table has the shape (previous state, state)."""
    previous, state = Ref("state", 1), Ref("state")
    return plan_frontier([(previous, state)], (previous,), (state,), {previous: states, state: states})


def _grouped(scopes: Sequence[Slots], before: Slots, after: Slots, sizes: Sizes) -> list[tuple[list[int], Slots]]:
    """Choose each table's factors and the slots that it sums out, greedily, so that the frontier grows least."""
    groups: list[tuple[list[int], Slots]] = []
    left, taken, present = [slot for slot in before if slot not in after], set[int](), set(before)

    def reading(slot: Ref) -> list[int]:
        return [number for number, scope in enumerate(scopes) if number not in taken and slot in scope]

    def size(members: list[int], dropped: Slots) -> int:
        return cells(_slots_of(scopes, members, dropped), sizes)

    while left:
        slot = min(left, key=lambda s: cells(set(_slots_of(scopes, reading(s), ())) - present, sizes) / sizes[s])
        members = reading(slot)
        left.remove(slot)
        taken.update(members)
        present.update(_slots_of(scopes, members, ()))
        merged = (groups[-1][0] + members, (*groups[-1][1], slot)) if groups else None
        if merged and size(*merged) <= max(_SMALL_TABLE, size(*groups[-1])):
            groups[-1] = merged
        else:
            groups.append((members, (slot,)))
    return groups


def _slots_of(scopes: Sequence[Slots], members: list[int], dropped: Slots) -> Slots:
    return tuple(dict.fromkeys([*(slot for number in members for slot in scopes[number]), *dropped]))
