"""Forward-backward and Viterbi over a stretch of steps of the discrete interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.dynamic.factors import Factor
from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, best, log_sum, relative
from bndsl_compiler.exact.dynamic.messages import Logarithms, Scaled, Scan, Transition, moved
from bndsl_compiler.exact.dynamic.moves import Move
from bndsl_compiler.exact.dynamic.scans import Array, pointer_scan
from bndsl_compiler.exact.dynamic.slices import Some, count_of, some
from bndsl_compiler.ir.parameters import Floats, Ints

_SAFE = 1e-290  # a chance this large has lost no digit to what underflowed beside it
_CHUNK_CELLS = 2**18
_COMMON = 64  # rows of one kind, from which their pairs are summed in one product


class Stretch:
    """Runs forward when it is made. Scaled chances are tried first, and kept only if none that matters underflowed."""

    def __init__(
        self,
        moves: Sequence[Move],
        tables: Sequence[Factor],
        emission: Factor,
        count: int,
        start: Logs,
        reduce: Reduction | None = None,
    ) -> None:
        """`start` has the shape (states, 1). With `reduce`, all is done in logs."""
        self.moves, self.tables, self.count = moves, tables, count
        transitions = [_transition(move, table, count) for move, table in zip(moves, tables, strict=True)]
        logs = emission.logs.reshape(len(start), -1)
        real = not any(map(np.iscomplexobj, (start, logs, *(table.logs for table in tables))))
        if not (reduce is None and real and self._run_scaled(transitions, logs, emission.kinds, start)):
            self._run(Logarithms(reduce or log_sum), transitions, some(logs, emission.kinds), start)
            self.logliks = self._totals.real
        last = self.numbers.to_logs(self._predicted[:, -1:]) + some(
            logs, [-1] if emission.kinds is None else emission.kinds[-1:]
        )
        self.end: Logs = relative(last, self.numbers.reduce(last, 0))

    def messages(self) -> Array:
        """Before the first step and after each, given the rows so far, as `numbers` holds them."""
        return self._filtered

    def look_back(self, last: Floats | None, weights: Floats | float, smooth: bool = True) -> Floats | None:
        """Take in the posterior after the last step, if more steps follow; return that before the first."""
        numbers, before = self.numbers, None
        ahead = numbers.over(self._emissions, self._totals)
        if smooth and self.moves:
            if type(numbers) is Scaled and not self._predicted.all():
                ahead = ahead * (self._predicted > 0)  # or what cannot happen might crowd out what can
            first = ahead[:, -1:]
            if last is not None:
                first = numbers.over(numbers.from_logs(np.log(last)), self._predicted[:, -1:])
            first = numbers.over(first, numbers.total(first))
            emissions = np.concatenate([ahead[:, -2::-1], self._filtered[:, :1]], axis=1)
            found = Scan(numbers, [each.backwards() for each in reversed(self._transitions)], emissions, first)
            backwards = found.normalised()
            before, ahead = numbers.chances(backwards[:, -1:]), np.concatenate([backwards[:, -2::-1], first], axis=1)
        joint = numbers.times(self._predicted, ahead)
        scale = numbers.over(numbers.from_logs(np.log(weights)), numbers.total(joint))
        self.posterior = numbers.chances(numbers.times(joint, scale))  # after each step, times the weights
        self._ahead = ahead, scale
        return before

    def pairs(self) -> Iterator[tuple[Factor, Some, Floats]]:
        """After `look_back`: each table that is wanted, some rows, and the posterior of its scope there."""
        if not any(table.wanted for table in self.tables):
            return
        numbers, transitions = self.numbers, self._transitions
        for at in self._chunks():
            kinds = [None if each.kinds is None else each.kinds[at] for each in transitions]
            sources = [self._filtered[:, None, at]]
            for transition, own in zip(transitions[:-1], kinds, strict=False):
                sources.append(moved(numbers, transition, own, sources[-1]))
            ahead = numbers.times(*(some(array, at) for array in self._ahead))[:, None]
            for transition, table, own in reversed(list(zip(transitions, self.tables, kinds, strict=True))):
                sides = transition.source.gathered(sources.pop()), transition.target.gathered(ahead)
                if table.wanted:
                    for places, chances in self._pairs(transition, table.summable, own, at, *sides):
                        yield table, places, chances.reshape(*table.logs.shape[:-1], -1)
                if sources:
                    ahead = moved(numbers, transition.backwards(), own, ahead)

    def path(self, last: int | None) -> Ints:
        """After a run with `log_max`: the best state before the first step and after each."""
        states = len(self.end)
        pointers = np.empty((states, self.count), dtype=np.min_scalar_type(states))
        for at in self._chunks():
            message = self._filtered[:, None, at]
            origins = np.broadcast_to(np.arange(states)[:, None, None], message.shape)
            for transition in self._transitions:
                table = some(transition.table, None if transition.kinds is None else transition.kinds[at])
                options = table[:, :, :, None] + transition.source.gathered(message)[:, None]
                chosen = best(options, 2)
                message = transition.target.scattered(np.take_along_axis(options, chosen[:, :, None], 2)[:, :, 0])
                origins = transition.target.scattered(
                    np.take_along_axis(transition.source.gathered(origins), chosen, 1)
                )
            pointers[:, at] = origins[:, 0]
        return pointer_scan(pointers[:, ::-1], int(best(self.end[:, 0], 0)) if last is None else last)[::-1].astype(int)

    def _run(self, numbers: Scaled, transitions: list[Transition], emissions: Array, start: Array) -> None:
        self.numbers, self._transitions = numbers, transitions
        self._emissions = emissions = np.broadcast_to(emissions, (len(start), self.count))
        if transitions:
            scan = Scan(numbers, transitions, emissions, start)
            filtered, self._totals, self._predicted = scan.normalised(), scan.totals(), scan.predicted()
        else:
            filtered = self._predicted = np.broadcast_to(start, emissions.shape)
            self._totals = emissions[0]
        self._filtered = np.concatenate([start, filtered], axis=1)

    def _run_scaled(self, transitions: list[Transition], logs: Floats, kinds: Ints | None, start: Floats) -> bool:
        if not transitions:
            return False
        emissions, shifts = _scaled(logs, kinds)
        scaled = []
        for transition in transitions:
            table, shift = _scaled(transition.table, None)
            scaled.append(transition.with_table(table))
            shifts = shifts + some(shift, transition.kinds)
        self._run(Scaled(), scaled, emissions, np.exp(start))
        self.logliks = np.log(self._totals) + shifts
        if self._predicted.min() * self._totals.min() >= _SAFE:
            return True
        if not self._totals.min() >= _SAFE:
            return False
        alive = (self._predicted > 0) & (some(logs, kinds) > -np.inf)
        possible = np.concatenate([start > -np.inf, alive[:, :-1]], axis=1)[:, None].astype(float)
        for transition in transitions:
            possible = moved(
                self.numbers, transition.with_table(1.0 * (transition.table > -np.inf)), transition.kinds, possible
            )
        return not ((possible[:, 0] > 0) & (self._predicted * np.append(1.0, self._totals[:-1]) < _SAFE)).any()

    def _chunks(self) -> Iterator[slice]:
        widest = max((move.widest * move.source.swapped for move in self.moves), default=1)
        size = max(_COMMON, _CHUNK_CELLS // widest) if type(self.numbers) is Scaled else 1 + _CHUNK_CELLS // widest
        return (slice(start, min(start + size, self.count)) for start in range(0, self.count, size))

    def _pairs(
        self, transition: Transition, summable: bool, kinds: Ints | None, at: slice, source: Array, target: Array
    ) -> Iterator[tuple[Some, Floats]]:
        table, pairs = transition.table, self.numbers.pairs
        if not summable:
            yield at, pairs(some(table, kinds), source, target, False)
            return
        kinds = np.zeros(count_of(at), dtype=int) if kinds is None else kinds
        counts = np.bincount(kinds)
        for kind in np.flatnonzero(counts >= _COMMON):
            places = np.flatnonzero(kinds == kind)
            chosen = None if len(places) == len(kinds) else places
            yield at.start + places[:1], pairs(table[..., kind, None], some(source, chosen), some(target, chosen), True)
        if len(rare := np.flatnonzero(counts[kinds] < _COMMON)):
            yield at.start + rare, pairs(some(table, kinds[rare]), source[..., rare], target[..., rare], False)


def _transition(move: Move, table: Factor, count: int) -> Transition:
    kinds = np.arange(count) if table.kinds is None and table.logs.shape[-1] > 1 else table.kinds
    return Transition(move.source, move.target, move.grouped(table.logs), kinds)


def _scaled(logs: Floats, kinds: Ints | None) -> tuple[Floats, Floats]:
    """The chances of each row over their largest, and the log of that."""
    shifts = logs.reshape(-1, logs.shape[-1]).max(axis=0)
    values = relative(logs, shifts)
    return some(np.exp(values, out=values), kinds), some(shifts, kinds)
