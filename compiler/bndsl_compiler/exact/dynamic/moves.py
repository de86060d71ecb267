"""A step of the discrete interface as a few *moves*, each of which swaps some old slots for new ones.

Chains that move independently then cost the sum of their tables, and not the product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bndsl_compiler.exact.dynamic.factors import Scope, Sizes, cells
from bndsl_compiler.exact.dynamic.scans import Array

_SMALL_TABLE = 1024  # cells, up to which one larger table beats two smaller ones


@dataclass(frozen=True, slots=True)
class Side:
    """How a message, of shape (states, copies, rows), lines up with a move's table."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # the slots that the table reads and leaves, those that it swaps, and the rest
    kept: int
    swapped: int

    @property
    def is_whole(self) -> bool:
        """Whether the table swaps every slot, in the message's own order."""
        return self.swapped == math.prod(self.shape) and self.order == tuple(range(len(self.order)))

    def gathered(self, message: Array) -> Array:
        """As (kept, swapped, the rest and the copies, rows)."""
        rank, rows = len(self.shape), message.shape[-1]
        if rank > 1:
            message = message.reshape(*self.shape, -1, rows).transpose(*self.order, rank, rank + 1)
        return message.reshape(self.kept, self.swapped, -1, rows)

    def scattered(self, message: Array) -> Array:
        rank, rows = len(self.shape), message.shape[-1]
        if rank > 1:
            message = message.reshape(*(self.shape[axis] for axis in self.order), -1, rows)
            message = message.transpose(*map(self.order.index, range(rank)), rank, rank + 1)
        return message.reshape(math.prod(self.shape), -1, rows)


@dataclass(frozen=True, slots=True)
class Move:
    factors: tuple[int, ...]  # the places of those that make its table
    scope: Scope  # of its table: the slots that are kept, those that are new, and those that are dropped
    source: Side
    target: Side

    @property
    def widest(self) -> int:
        return max(math.prod(self.source.shape), math.prod(self.target.shape))

    def grouped(self, table: Array) -> Array:
        """As (kept, new, dropped, kinds)."""
        return table.reshape(self.source.kept, self.target.swapped, self.source.swapped, -1)


def plan_moves(scopes: Sequence[Scope], before: Scope, after: Scope, sizes: Sizes) -> list[Move]:
    """Between them they take every factor that has a slot which is not in `after`."""
    groups: list[tuple[list[int], Scope]] = []  # factors, and the slots that are dropped
    left, taken = [slot for slot in before if slot not in after], set[int]()
    present = set(before)

    def touching(dropped: Scope) -> list[int]:
        return [place for place, scope in enumerate(scopes) if place not in taken and set(dropped) & set(scope)]

    def slots_of(factors: list[int], dropped: Scope) -> Scope:
        return tuple(dict.fromkeys([*(slot for place in factors for slot in scopes[place]), *dropped]))

    while left:
        slot = min(left, key=lambda slot: cells(set(slots_of(touching((slot,)), ())) - present, sizes) / sizes[slot])
        factors = touching((slot,))
        left.remove(slot)
        taken.update(factors)
        present.update(slots_of(factors, ()))
        merged = (groups[-1][0] + factors, (*groups[-1][1], slot)) if groups else None
        if merged and cells(slots_of(*merged), sizes) <= max(_SMALL_TABLE, cells(slots_of(*groups[-1]), sizes)):
            groups[-1] = merged
        else:
            groups.append((factors, (slot,)))
    moves, source = [], before
    for number, (factors, dropped) in enumerate(groups, 1):
        read, last = slots_of(factors, dropped), number == len(groups)
        kept = tuple(slot for slot in source if slot in read and slot not in dropped)
        new = tuple(slot for slot in (after if last else read) if slot not in source)
        rest = tuple(slot for slot in source if slot not in read)
        target = after if last else (*kept, *new, *rest)
        sides = _side(source, kept, dropped, rest, sizes), _side(target, kept, new, rest, sizes)
        moves.append(Move(tuple(factors), (*kept, *new, *dropped), *sides))
        source = target
    return moves


def whole_move(states: int) -> Move:
    """From any state to any other."""
    side = Side((states,), (0,), 1, states)
    return Move((), (), side, side)


def _side(scope: Scope, kept: Scope, swapped: Scope, rest: Scope, sizes: Sizes) -> Side:
    order = tuple(map(scope.index, (*kept, *swapped, *rest)))
    return Side(tuple(sizes[slot] for slot in scope), order, cells(kept, sizes), cells(swapped, sizes))
