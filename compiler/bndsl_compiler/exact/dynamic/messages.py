"""Messages over the discrete interface, carried through many steps: as scaled chances, or as logs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, chances, log_max, log_sum, relative
from bndsl_compiler.exact.dynamic.scans import CHECK_EVERY, FORGETFUL, JOINED, Array, Lanes, by_matrices, prefix_scan
from bndsl_compiler.exact.dynamic.slices import Some
from bndsl_compiler.exact.dynamic.transitions import Transition
from bndsl_compiler.exact.products import summed_products
from bndsl_compiler.exact.threads import in_turn
from bndsl_compiler.ir.parameters import Floats

# Over the steps at some places of the lanes: the next messages (states, copies, places), and any divisor of them.
Step = Callable[[Array, slice], tuple[Array, Array | None]]
SAFE = 1e-290  # a chance this large has lost no digit to what underflowed beside it
_TINY = 1e-308
_LEAP = 50.0  # the log of a posterior over its prediction, up to which a row may leave the logs
_FEW_TERMS = 4  # in a sum of logs, which then costs no more than leaving them
_BRIEF_STEP = 2**18  # multiplications


class Scaled:
    """Fast, but small chances may underflow: see `underflow`."""

    most_states = 32  # for which it pays to carry every start through a lane
    period = CHECK_EVERY  # steps, after which a message is scaled to a sum of 1
    linear = True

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

    def possible(self, values: Array, predicted: Array) -> Array:
        """In place, with nothing where nothing is predicted: what cannot happen must not crowd out what can."""
        return np.multiply(values, predicted > 0, out=values)

    def total(self, values: Array) -> Array:
        return np.add.reduce(values)

    def inner(self, one: Array, other: Array) -> Array:
        return np.einsum("kn,kn->n", one, other)

    def agree(self, one: Array, other: Array) -> bool:
        return bool((np.abs(one - other) <= JOINED * other + _TINY).all())

    def move(self, transition: Transition, places: Some, message: Array, out: Array | None = None) -> Array:
        if out is None or transition.matrix is None or not self.linear:
            found = transition.target.scattered(self.contract(transition, places, transition.source.gathered(message)))
            return found if out is None else np.positive(found, out=out)
        np.matmul(transition.matrix, message[:, 0], out=out[:, 0])
        if others := transition.kinds.others_among(places):
            among, kinds = others
            out[:, 0, among] = np.einsum("oin,in->on", transition.table[0].take(kinds, -1), message[:, 0, among])
        return out

    def contract(self, transition: Transition, places: Some, message: Array) -> Array:
        if (table := transition.usual) is None:
            return np.einsum("koin,kirn->korn", transition.tables(places), message)
        moved = (table @ message.reshape(*message.shape[:2], -1)).reshape(*table.shape[:2], *message.shape[2:])
        if others := transition.kinds.others_among(places):
            among, kinds = others
            moved[..., among] = np.einsum("koin,kirn->korn", transition.table.take(kinds, -1), message.take(among, -1))
        return moved

    def pairs(self, table: Array, source: Array, target: Array, summed: bool) -> Floats:
        """The chances of a table's cells in each row, or summed over the rows, from the messages on its two sides."""
        if not summed:
            return table * np.einsum("korn,kirn->koin", target, source)
        source, target = (side.reshape(*side.shape[:2], -1) for side in (source, target))
        return table * summed_products(target, source)[..., None]


class Logarithms(Scaled):
    most_states, period, linear = 10, 1, False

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

    def possible(self, values: Array, predicted: Array) -> Array:
        return np.add(values, np.where(predicted.real > -np.inf, 0.0, -np.inf), out=values)

    def total(self, values: Array) -> Array:
        return self.reduce(values, 0)[0]

    def inner(self, one: Array, other: Array) -> Array:
        return self.total(one + other)

    def agree(self, one: Array, other: Array) -> bool:
        close = np.abs(one - other) <= JOINED * (1 + np.abs(other.real))
        return bool(np.where(other.real > -np.inf, close, one.real == -np.inf).all())

    def contract(self, transition: Transition, places: Some, message: Array) -> Array:
        """Long sums are taken as chances, and only those that may have underflowed are redone."""
        if self._may_leave(transition.table, message):
            (scaled, shift), top = transition.scaled, log_max(message, 1)
            sums = super().contract(scaled, places, chances(message, top))
            kept, new, rest, row = lost = np.nonzero(sums < SAFE)
            if len(row) < sums.size / 2:
                found, kinds = np.log(sums) + (top + shift), transition.kinds.at(places)
                table = transition.table[kept, new, :, 0 if kinds is None else kinds[row]]
                found[lost] = log_sum(table + message[kept, :, rest, row], 1)[:, 0]
                return found
        return self.reduce(transition.tables(places)[:, :, :, None] + message[:, None], 2)[:, :, 0]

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


def moved(
    numbers: Scaled, transitions: Sequence[Transition], places: Some, message: Array, out: Array | None = None
) -> Array:
    """`out` serves only a message with no copies."""
    for each in transitions:
        message = numbers.move(each, places, message, out if each is transitions[-1] else None)
    return message


def carry(
    numbers: Scaled, lanes: Lanes, step: Step, first: Array, backwards: bool = False, forgetful: bool = True
) -> bool:
    """Take every step from the right message, given the `first`, of shape (states, 1, 1).

    Unless the chain is known not to be `forgetful`, each lane starts from a guess. The result is whether that served.
    """
    states, few = len(first), len(first) <= numbers.most_states

    def advance(message: Array, places: slice) -> Array:
        return step(message, places)[0]

    if not few or (forgetful and (numbers.linear or lanes.length >= FORGETFUL)):
        starts = numbers.from_logs(np.full((states, 1, lanes.width), -math.log(states), first.dtype))
        starts[..., -1 if backwards else 0] = first[..., 0]
        # So many steps cost about as much as the other way.
        patience = (
            2 * FORGETFUL + lanes.length * states // 4
            if few
            else min(12, 1000 // states) * max(FORGETFUL, lanes.length)
        )
        with in_turn(numbers.linear and states**2 * lanes.width < _BRIEF_STEP):
            if lanes.run(advance, starts, numbers.agree, 2 + max(1, patience // lanes.length), backwards):
                return True
    if few:
        lanes.run(advance, _transferred(numbers, lanes, step, first, backwards), lambda *_: True, 1, backwards)
    else:
        lanes.run_in_turn(advance, first, backwards)
    return False


@lru_cache(maxsize=8)
def lanes_for(count: int, states: int) -> Lanes:
    """Long lanes take many calls, and short ones repeat more of their steps. An odd factor spares the cache."""
    return Lanes(count, CHECK_EVERY * (round(math.sqrt(count * states) / 65) | 1))


def _transferred(numbers: Scaled, lanes: Lanes, step: Step, first: Array, backwards: bool) -> Array:
    """The message at the start of each lane: carry every state through it, which gives a matrix, and scan those."""
    if lanes.width == 1:
        return first
    messages = np.repeat(numbers.from_logs(np.log(np.eye(len(first))))[..., None], lanes.width, axis=-1)
    order, scales = slice(None, None, -1 if backwards else 1), np.zeros(1)
    for places in lanes.ranks[order]:
        messages, totals = step(messages, places)
        if totals is not None:
            scales = scales + numbers.to_logs(totals)

    def apply(matrices: Logs, logs: Logs) -> Logs:
        logs = numbers.reduce(matrices[:, :, None] + logs[None], 1)[:, 0]
        return relative(logs, log_max(logs, (0, 1)))

    matrices = (numbers.to_logs(messages) + scales)[..., order]
    starts = prefix_scan(by_matrices(apply), (matrices,), numbers.to_logs(first), lanes.width - 1)[..., order]
    return numbers.from_logs(relative(starts, numbers.reduce(starts, 0)))
