"""Messages over the discrete interface, carried through many steps: as scaled chances, or as logs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, chances, log_max, log_sum, relative
from bndsl_compiler.exact.dynamic.moves import Side
from bndsl_compiler.exact.dynamic.scans import Array, Arrays, Lanes, prefix_scan
from bndsl_compiler.exact.dynamic.slices import some
from bndsl_compiler.ir.parameters import Floats, Ints

_JOINED = 1e-12
_TINY = 1e-308
_ROUNDS = 3
_LANE = 64  # steps, within which most chains forget where they began
_CACHED = 2**15  # numbers


@dataclass(frozen=True, eq=False)
class Transition:
    """A move with its numbers."""

    source: Side
    target: Side
    table: Array  # (kept, new, dropped, kinds)
    kinds: Ints | None  # of each step; None where there is one

    def backwards(self) -> Transition:
        kinds = None if self.kinds is None else self.kinds[::-1]
        return Transition(self.target, self.source, self.table.swapaxes(1, 2), kinds)

    def with_table(self, table: Array) -> Transition:
        return replace(self, table=table)

    @cached_property
    def usual(self) -> tuple[int, Array] | None:
        """The kind that most steps have, if there is one, and its table."""
        kind = 0
        if self.kinds is not None:
            counts = np.bincount(self.kinds)
            kind = int(counts.argmax())
            if counts[kind] < len(self.kinds) / 2:
                return None
        return kind, np.ascontiguousarray(self.table[..., kind])


class Scaled:
    """Fast, but small chances may underflow: see `Stretch`."""

    most_states = 32  # for which it pays to carry every start through a lane

    def from_logs(self, logs: Logs) -> Array:
        return np.exp(logs)

    def to_logs(self, values: Array) -> Logs:
        return np.log(values)

    def chances(self, values: Array) -> Floats:
        return values

    def reduce(self, logs: Logs, axis: int) -> Logs:
        return log_sum(logs, axis)

    def times(self, one: Array, other: Array) -> Array:
        return one * other

    def over(self, values: Array, totals: Array) -> Array:
        return values / np.maximum(totals, _TINY)

    def total(self, values: Array) -> Array:
        return values.sum(axis=0)

    def agree(self, one: Array, other: Array) -> bool:
        return bool((np.abs(one - other) <= _JOINED * other + _TINY).all())

    def contract(self, transition: Transition, kinds: Ints | None, message: Array) -> Array:
        if transition.usual is None:
            return np.einsum("koin,kirn->korn", some(transition.table, kinds), message)
        usual, table = transition.usual
        moved = (table @ message.reshape(*message.shape[:2], -1)).reshape(*table.shape[:2], *message.shape[2:])
        if kinds is not None and len(others := (kinds != usual).nonzero()[0]):
            moved[..., others] = np.einsum(
                "koin,kirn->korn", transition.table[..., kinds[others]], message[..., others]
            )
        return moved

    def pairs(self, table: Array, source: Array, target: Array, summed: bool) -> Floats:
        """The chances of a table's cells in each row, or summed over the rows, from the messages on its two sides."""
        if not summed:
            return table * np.einsum("korn,kirn->koin", target, source)
        source, target = (side.reshape(*side.shape[:2], -1) for side in (source, target))
        return table * (target @ source.swapaxes(1, 2))[..., None]


class Logarithms(Scaled):
    most_states = 10

    def __init__(self, reduce: Reduction) -> None:
        self._reduce = reduce

    def from_logs(self, logs: Logs) -> Array:
        return logs

    def to_logs(self, values: Array) -> Logs:
        return values

    def chances(self, values: Array) -> Floats:
        return chances(values)

    def reduce(self, logs: Logs, axis: int) -> Logs:
        return self._reduce(logs, axis)

    def times(self, one: Array, other: Array) -> Array:
        return one + other

    def over(self, values: Array, totals: Array) -> Array:
        return relative(values, totals)

    def total(self, values: Array) -> Array:
        return self.reduce(values, 0)[0]

    def agree(self, one: Array, other: Array) -> bool:
        close = np.abs(one - other) <= _JOINED * (1 + np.abs(other.real))
        return bool(np.where(other.real > -np.inf, close, one.real == -np.inf).all())

    def contract(self, transition: Transition, kinds: Ints | None, message: Array) -> Array:
        return self.reduce(some(transition.table, kinds)[:, :, :, None] + message[:, None], 2)[:, :, 0]

    def pairs(self, table: Array, source: Array, target: Array, summed: bool) -> Floats:
        found = chances(table[:, :, :, None] + source[:, None] + target[:, :, None]).sum(axis=3)
        return found.sum(axis=-1, keepdims=True) if summed else found


def moved(numbers: Scaled, transition: Transition, kinds: Ints | None, message: Array) -> Array:
    return transition.target.scattered(numbers.contract(transition, kinds, transition.source.gathered(message)))


class Scan:
    """At each step: make the moves, multiply by that step's `emissions`, and normalise."""

    def __init__(self, numbers: Scaled, transitions: Sequence[Transition], emissions: Array, first: Array) -> None:
        self.numbers, self.transitions, self.emissions, self.first = numbers, transitions, emissions, first[:, None]
        states, count = emissions.shape
        length, few = max(4, round(math.sqrt(count) / 2)), states <= numbers.most_states
        outputs = None
        if not few or (states > 2 and length >= _LANE):
            outputs = self._by_forgetting(max(length, _LANE))
        if not outputs and few:
            outputs = self._by_transfer(max(length, count * states**2 // _CACHED))
        while not outputs:
            outputs = self._by_forgetting(self.lanes.length * 16)
        self._outputs = outputs

    def normalised(self) -> Array:
        return self.lanes.unfolded(self._outputs, 0)[:, 0]

    def totals(self) -> Array:
        return self.lanes.unfolded(self._outputs, 1)[0]

    def predicted(self) -> Array:
        """After the moves, and before the emissions."""
        return self.lanes.unfolded(self._outputs, 2)[:, 0]

    def _advance(self, length: int) -> Callable[[Array, int], Arrays]:
        numbers, lanes = self.numbers, Lanes(self.emissions.shape[1], length)
        self.lanes, emissions = lanes, lanes.folded(self.emissions[:, None])
        kinds = [None if each.kinds is None else lanes.folded(each.kinds) for each in self.transitions]

        def advance(message: Array, place: int) -> Arrays:
            for transition, folded in zip(self.transitions, kinds, strict=True):
                message = moved(numbers, transition, None if folded is None else folded[place], message)
            joint = numbers.times(message, emissions[place])
            totals = numbers.total(joint)
            return numbers.over(joint, totals), totals, message

        return advance

    def _by_forgetting(self, length: int) -> list[Arrays] | None:
        advance = self._advance(length)
        flat = self.numbers.from_logs(np.zeros((len(self.first), 1, self.lanes.width - 1)))
        return self.lanes.run(advance, np.concatenate([self.first, flat], axis=-1), self.numbers.agree, _ROUNDS)

    def _by_transfer(self, length: int) -> list[Arrays] | None:
        """Carry every state through each lane, which gives a matrix for the lane, and scan those."""
        numbers, advance, states = self.numbers, self._advance(length), len(self.first)
        messages = np.repeat(numbers.from_logs(np.log(np.eye(states)))[..., None], self.lanes.width, axis=-1)
        scales: Logs = np.zeros(1)
        for place in range(self.lanes.length if self.lanes.width > 1 else 0):
            messages, totals, _ = advance(messages, place)
            scales = scales + numbers.to_logs(totals)

        def apply(step: Arrays, logs: Logs) -> Logs:
            logs = numbers.reduce(step[0][:, :, None] + logs[None], 1)[:, 0]
            return relative(logs, log_max(logs, (0, 1)))

        matrices, first = numbers.to_logs(messages) + scales, numbers.to_logs(self.first)
        first = first.astype(np.result_type(first, matrices))
        starts = prefix_scan((matrices[..., :-1],), first, self.lanes.width - 1, lambda a, b: (apply(b, a[0]),), apply)
        starts = numbers.from_logs(relative(starts, numbers.reduce(starts, 0)))
        return self.lanes.run(advance, starts, lambda *_: True, 1)
