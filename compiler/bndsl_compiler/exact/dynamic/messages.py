"""Messages over the discrete interface, carried through many steps: as scaled chances, or as logs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, chances, log_max, log_sum, relative
from bndsl_compiler.exact.dynamic.moves import Side
from bndsl_compiler.exact.dynamic.scans import FORGETFUL, JOINED, Array, Lanes, by_matrices, prefix_scan
from bndsl_compiler.exact.dynamic.slices import Some, some
from bndsl_compiler.ir.parameters import Floats, Ints

# Over the steps at some places of the lanes: the next messages (states, copies, places), and what they were divided by.
Step = Callable[[Array, slice], tuple[Array, Array]]
SAFE = 1e-290  # a chance this large has lost no digit to what underflowed beside it
_TINY = 1e-308
_LEAP = 50.0  # the log of a posterior over its prediction, up to which a row may leave the logs
_FEW_TERMS = 4  # in a sum of logs, which then costs no more than leaving them
_CHEAP_CELLS = 2**19


@dataclass(frozen=True, eq=False)
class Transition:
    """A move with its numbers."""

    source: Side
    target: Side
    table: Array  # (kept, new, dropped, kinds)
    kinds: Ints | None  # of each step, folded; None where there is one

    def backwards(self) -> Transition:
        return Transition(self.target, self.source, self.table.swapaxes(1, 2), self.kinds)

    def with_table(self, table: Array) -> Transition:
        return replace(self, table=table)

    @cached_property
    def scaled(self) -> tuple[Transition, float]:
        """From logs: with the chances over their largest, and the log of that."""
        top = np.nan_to_num(self.table.max(), neginf=0.0)
        return self.with_table(np.exp(self.table - top)), top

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

    def times(self, one: Array, other: Array, out: Array | None = None) -> Array:
        return np.multiply(one, other, out=out)

    def over(self, values: Array, totals: Array, out: Array | None = None) -> Array:
        return np.divide(values, np.maximum(totals, _TINY), out=out)

    def ratios(self, emissions: Array, totals: Array, predicted: Array) -> Array:
        """Each step's filtered chances over its predicted ones, in place of the emissions."""
        ratios = self.over(emissions, totals, emissions)
        if not predicted.min() > 0:  # what cannot happen must not crowd out what can
            ratios *= predicted > 0
        return ratios

    def total(self, values: Array) -> Array:
        return np.add.reduce(values)

    def inner(self, one: Array, other: Array) -> Array:
        return np.einsum("kn,kn->n", one, other)

    def agree(self, one: Array, other: Array) -> bool:
        return bool((np.abs(one - other) <= JOINED * other + _TINY).all())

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

    def times(self, one: Array, other: Array, out: Array | None = None) -> Array:
        return np.add(one, other, out=out)

    def over(self, values: Array, totals: Array, out: Array | None = None) -> Array:
        return relative(values, totals, out)

    def ratios(self, emissions: Array, totals: Array, predicted: Array) -> Array:
        return emissions + self.over(np.where(predicted.real > -np.inf, 0.0, -np.inf), totals)

    def total(self, values: Array) -> Array:
        return self.reduce(values, 0)[0]

    def inner(self, one: Array, other: Array) -> Array:
        return self.total(one + other)

    def agree(self, one: Array, other: Array) -> bool:
        close = np.abs(one - other) <= JOINED * (1 + np.abs(other.real))
        return bool(np.where(other.real > -np.inf, close, one.real == -np.inf).all())

    def contract(self, transition: Transition, kinds: Ints | None, message: Array) -> Array:
        """Long sums are taken as chances, and only those that may have underflowed are redone."""
        if self._may_leave(transition.table, message):
            (scaled, shift), top = transition.scaled, log_max(message, 1)
            sums = super().contract(scaled, kinds, chances(message, top))
            kept, new, rest, row = lost = np.nonzero(sums < SAFE)
            if len(row) < sums.size / 2:
                found = np.log(sums) + (top + shift)
                table = transition.table[kept, new, :, 0 if kinds is None else kinds[row]]
                found[lost] = log_sum(table + message[kept, :, rest, row], 1)[:, 0]
                return found
        return self.reduce(some(transition.table, kinds)[:, :, :, None] + message[:, None], 2)[:, :, 0]

    def pairs(self, table: Array, source: Array, target: Array, summed: bool) -> Floats:
        mild: Floats | float = 0.0
        if summed and self._may_leave(table, source) and table.max() < _LEAP:
            top = log_max(source, (0, 1, 2))
            leaps = (log_max(target, (0, 1, 2)) + top).ravel() > _LEAP
            sides = chances(source, top), np.exp(np.where(leaps, -np.inf, target + top))
            mild, source, target = super().pairs(np.exp(table), *sides, True), source[..., leaps], target[..., leaps]
        found = chances(table[:, :, :, None] + source[:, None] + target[:, :, None]).sum(axis=3)
        return mild + found.sum(axis=-1, keepdims=True) if summed else found

    def _may_leave(self, table: Array, message: Array) -> bool:
        real = not (np.iscomplexobj(table) or np.iscomplexobj(message))
        return real and self._reduce is log_sum and message.shape[1] > _FEW_TERMS


def moved(numbers: Scaled, transitions: Sequence[Transition], places: Some, message: Array) -> Array:
    for each in transitions:
        kinds = None if each.kinds is None else each.kinds[places]
        message = each.target.scattered(numbers.contract(each, kinds, each.source.gathered(message)))
    return message


def carry(numbers: Scaled, lanes: Lanes, step: Step, first: Array, backwards: bool = False) -> None:
    """Take every step from the right message, given the `first`, of shape (states, 1, 1)."""
    states, few = len(first), len(first) <= numbers.most_states

    def advance(message: Array, places: slice) -> Array:
        return step(message, places)[0]

    if not few or (states > 2 and lanes.length >= FORGETFUL):
        starts = numbers.from_logs(np.zeros((states, 1, lanes.width), first.dtype))
        starts[..., -1 if backwards else 0] = first[..., 0]
        if lanes.run(advance, starts, numbers.agree, 3 if few else 3 + min(12, 1000 // states), backwards):
            return
    if few:
        lanes.run(advance, _transferred(numbers, lanes, step, first, backwards), lambda *_: True, 1, backwards)
    else:
        lanes.run_in_turn(advance, first, backwards)


@lru_cache(maxsize=8)
def lanes_for(count: int, states: int) -> Lanes:
    """Long enough to forget a guess, unless it costs little to carry every state through them."""
    cheap = states <= Logarithms.most_states and count * states**2 < _CHEAP_CELLS
    return Lanes(count, max(4 if cheap else FORGETFUL, round(math.sqrt(count) * min(states, 12) / 24)))


def _transferred(numbers: Scaled, lanes: Lanes, step: Step, first: Array, backwards: bool) -> Array:
    """The message at the start of each lane: carry every state through it, which gives a matrix, and scan those."""
    if lanes.width == 1:
        return first
    messages = np.repeat(numbers.from_logs(np.log(np.eye(len(first))))[..., None], lanes.width, axis=-1)
    order, scales = slice(None, None, -1 if backwards else 1), np.zeros(1)
    for places in lanes.ranks[order]:
        messages, totals = step(messages, places)
        scales = scales + numbers.to_logs(totals)

    def apply(matrices: Logs, logs: Logs) -> Logs:
        logs = numbers.reduce(matrices[:, :, None] + logs[None], 1)[:, 0]
        return relative(logs, log_max(logs, (0, 1)))

    matrices = (numbers.to_logs(messages) + scales)[..., order]
    starts = prefix_scan(by_matrices(apply), (matrices,), numbers.to_logs(first), lanes.width - 1)[..., order]
    return numbers.from_logs(relative(starts, numbers.reduce(starts, 0)))
