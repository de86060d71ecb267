"""Forward-backward and Viterbi over a stretch of steps of the discrete interface. Its arrays are folded in lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.dynamic.factors import Factor
from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, best, log_sum, relative
from bndsl_compiler.exact.dynamic.messages import SAFE, Logarithms, Scaled, Transition, carry, lanes_for, moved
from bndsl_compiler.exact.dynamic.moves import Move
from bndsl_compiler.exact.dynamic.scans import Array, Lanes, followed
from bndsl_compiler.exact.dynamic.slices import count_of, pieces, some
from bndsl_compiler.ir.parameters import Floats, Ints

_CHUNK_CELLS = 2**20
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
        self.moves, self.tables = moves, tables
        self._keeps_messages = bool(reduce) or any(table.wanted for table in tables)
        self.lanes = lanes = lanes_for(count, len(start)) if moves else Lanes(count, 1)
        transitions = [_transition(move, table, lanes) for move, table in zip(moves, tables, strict=True)]
        logs = emission.logs.reshape(len(start), -1)
        kinds = _kinds(emission, lanes) if logs.shape[1] > 1 else np.zeros(lanes.size, dtype=int)
        start = start.astype(np.result_type(start, logs, *(table.logs for table in tables)))
        if reduce or np.iscomplexobj(start) or not moves or not self._run_scaled(transitions, logs, kinds, start):
            self._run(Logarithms(reduce or log_sum), transitions, logs.take(kinds, axis=1), start)
            self.logliks = lanes.unfolded(self._totals.real)
        last = self.numbers.to_logs(self._predicted[:, [lanes.last]]) + logs[:, [kinds[lanes.last]]]
        self.end: Logs = relative(last, self.numbers.reduce(last, 0))

    def messages(self) -> Array:
        """After a run with `reduce`: the logs before each step, given the rows so far."""
        return self.lanes.unfolded(self._before)

    def look_back(self, last: Floats | None, weights: Floats | float, smooth: bool = True) -> Floats | None:
        """Take in the posterior after the last step, if more steps follow; return that before the first."""
        numbers, before = self.numbers, None
        ahead = numbers.ratios(self._emissions, self._totals, self._predicted)
        ahead[:, self.lanes.padding] = numbers.from_logs(np.array(-np.inf))
        del self._emissions
        if smooth and self.moves:
            ahead, before = self._run_back(ahead, last)
        ahead = ahead.astype(self._predicted.dtype, copy=False)
        scale = numbers.from_logs(np.log(self.lanes.folded(np.atleast_1d(weights))))
        scale = numbers.over(scale, numbers.inner(self._predicted, ahead))
        scale[self.lanes.padding] = numbers.from_logs(np.array(-np.inf))
        self._ahead = numbers.times(ahead, scale, out=ahead)
        return before

    def posterior(self) -> Floats:
        """Once, after `look_back`: of the state after each step, times the weights."""
        joint = self.numbers.times(self._predicted, self._ahead, out=self._predicted)
        return self.lanes.unfolded(self.numbers.chances(joint))

    def pairs(self) -> Iterator[tuple[Factor, Ints, Floats]]:
        """Once, after `posterior`: each table that is wanted, some steps, and the posterior of its scope there."""
        numbers, transitions = self.numbers, self._transitions
        summed = type(numbers) is Scaled and all(table.summable for table in self.tables)
        for at in self._chunks(summed) if any(table.wanted for table in self.tables) else ():
            sources = [self._before[:, None, at]]
            for transition in transitions[:-1]:
                sources.append(moved(numbers, [transition], at, sources[-1]))
            ahead = self._ahead[:, None, at]
            for transition, table in zip(reversed(transitions), reversed(self.tables), strict=True):
                sides = transition.source.gathered(sources.pop()), transition.target.gathered(ahead)
                if sources:
                    ahead = moved(numbers, [transition.backwards()], at, ahead)
                for places, chances in self._pairs(transition, table.summable, at, *sides) if table.wanted else ():
                    yield table, self.lanes.steps[at.start + places], chances.reshape(*table.logs.shape[:-1], -1)

    def path(self, last: int | None) -> Ints:
        """After a run with `log_max`: the best state before the first step and after each."""
        states = len(self.end)
        pointers = np.empty((states, self.lanes.size), dtype=np.min_scalar_type(states))
        for at in self._chunks(False):
            message = self._before[:, None, at]
            origins = np.broadcast_to(np.arange(states)[:, None, None], message.shape)
            for each in self._transitions:
                table = some(each.table, None if each.kinds is None else each.kinds[at])
                options = table[:, :, :, None] + each.source.gathered(message)[:, None]
                chosen = best(options, 2)
                message = each.target.scattered(np.take_along_axis(options, chosen[:, :, None], 2)[:, :, 0])
                origins = each.target.scattered(np.take_along_axis(each.source.gathered(origins), chosen, 1))
            pointers[:, at] = origins[:, 0]
        last = int(best(self.end[:, 0], 0)) if last is None else last
        return followed(self.lanes.unfolded(pointers)[:, ::-1], last)[::-1].astype(int)

    def _run(self, numbers: Scaled, transitions: list[Transition], emissions: Array, start: Array) -> None:
        self.numbers, self._transitions, self._emissions, self._start = numbers, transitions, emissions, start
        if not transitions:
            self._before = self._predicted = np.zeros(emissions.shape, start.dtype)
            self._totals = emissions[0].copy()
            return
        self._predicted = np.empty(emissions.shape, start.dtype)
        self._before = np.empty_like(self._predicted) if self._keeps_messages else start
        self._totals = np.empty(self.lanes.size, start.dtype)

        def step(message: Array, places: slice) -> tuple[Array, Array]:
            predicted = moved(numbers, transitions, places, message)
            joint = numbers.times(predicted, emissions[:, None, places])
            totals = numbers.total(joint)
            self._predicted[:, places], self._totals[places] = predicted[:, 0], totals[0]
            if self._keeps_messages:
                self._before[:, places] = message[:, 0]
            return numbers.over(joint, totals, joint), totals

        carry(numbers, self.lanes, step, start[:, None])

    def _run_back(self, ratios: Array, last: Floats | None) -> tuple[Array, Floats]:
        """Each step's posterior over its prediction, from those ratios in the filter; and the posterior before all.

        A ratio has the mean 1 under the prediction, and a step keeps that so. Only a lane's start needs scaling.
        """
        numbers, lanes = self.numbers, self.lanes
        transitions, ahead = [each.backwards() for each in reversed(self._transitions)], np.empty_like(self._predicted)
        final, one = ratios[:, [lanes.last]], numbers.from_logs(np.zeros(()))
        if last is not None:
            final = numbers.over(numbers.from_logs(np.log(last)), self._predicted[:, [lanes.last]])

        def step(message: Array, places: slice) -> tuple[Array, Array]:
            out = ahead[:, None, places] if message.shape[1] == 1 else None
            joint, totals = numbers.times(message, ratios[:, None, places], out), one
            if places.stop == lanes.last + 1:  # the padding after it counts for nothing
                joint[..., -1] = final
            if places.stop > lanes.size - lanes.width:
                totals = numbers.total(numbers.times(joint, self._predicted[:, None, places]))
                if places.stop > lanes.last + 1:  # that lane starts later, from `final`
                    totals[..., -1] = one
                numbers.over(joint, totals, joint)
            return moved(numbers, transitions, places, joint), totals

        carry(numbers, lanes, step, numbers.from_logs(np.zeros((len(ahead), 1, 1), ahead.dtype)), backwards=True)
        before = numbers.times(self._start, moved(numbers, transitions, slice(1), ahead[:, None, :1])[:, 0])
        return ahead, numbers.chances(numbers.over(before, numbers.total(before)))

    def _run_scaled(self, transitions: list[Transition], logs: Floats, kinds: Ints, start: Floats) -> bool:
        if kinds is self.lanes.steps:
            emissions, shifts = _scaled(self.lanes.folded(logs))
        elif logs.shape[1] < len(kinds) / 2:
            emissions, shifts = (array.take(kinds, axis=-1) for array in _scaled(logs.copy()))
        else:
            emissions, shifts = _scaled(logs.take(kinds, axis=1))
        scaled = []
        for transition in transitions:
            table, shift = _scaled(transition.table.copy())
            scaled.append(transition.with_table(table))
            shifts += some(shift, transition.kinds)
        self._run(Scaled(), scaled, emissions, np.exp(start))
        lanes, predicted, totals = self.lanes, self._predicted, self._totals
        predicted[:, lanes.padding] = totals[lanes.padding] = 1.0
        self.logliks = lanes.unfolded(np.log(totals) + shifts)
        if not totals.min() >= SAFE:
            return False
        least = SAFE / lanes.before(totals, np.ones(1))
        least[lanes.padding] = 0.0
        if not len(doubtful := np.flatnonzero(predicted.min(axis=0) < least)):
            return True
        earlier = lanes.before(np.arange(lanes.size), np.array([-1]))[doubtful]
        alive = (some(predicted, earlier) > 0) & (some(logs, kinds[earlier]) > -np.inf)
        alive[:, earlier < 0] = start > -np.inf
        allowed = [each.with_table(1.0 * (each.table > -np.inf)) for each in transitions]
        possible = moved(self.numbers, allowed, doubtful, 1.0 * alive[:, None])[:, 0] > 0
        return not (possible & (some(predicted, doubtful) < least[doubtful])).any()

    def _chunks(self, summed: bool) -> list[slice]:
        widest = max((move.widest * (1 if summed else 4 * move.source.swapped) for move in self.moves), default=1)
        return pieces(0, self.lanes.size, max(4 * _COMMON if summed else 1, _CHUNK_CELLS // widest))

    def _pairs(
        self, transition: Transition, summable: bool, at: slice, source: Array, target: Array
    ) -> Iterator[tuple[Ints, Floats]]:
        """Places within `at`, with their posteriors. It overwrites `target`."""
        table, pairs = transition.table, self.numbers.pairs
        kinds = np.zeros(count_of(at), dtype=int) if transition.kinds is None else transition.kinds[at]
        apart = np.ones(self.lanes.size, dtype=bool)
        apart[self.lanes.padding] = False
        counts = np.bincount(kinds) * summable
        if len(rare := np.flatnonzero(apart[at] & (counts[kinds] < _COMMON))):
            yield rare, pairs(some(table, kinds[rare]), some(source, rare), some(target, rare), False)
        for kind in sorted(np.flatnonzero(counts >= _COMMON), key=counts.__getitem__):
            own = kinds == kind
            if counts[kind] > len(kinds) / 2:
                target[..., np.flatnonzero(~own)] = self.numbers.from_logs(np.array(-np.inf))
            places = None if counts[kind] > len(kinds) / 2 else np.flatnonzero(own)
            summed = pairs(table[..., kind, None], some(source, places), some(target, places), True)
            yield own.argmax(keepdims=True), summed


def _transition(move: Move, table: Factor, lanes: Lanes) -> Transition:
    kinds = _kinds(table, lanes) if table.logs.shape[-1] > 1 else None
    return Transition(move.source, move.target, move.grouped(table.logs), kinds)


def _kinds(factor: Factor, lanes: Lanes) -> Ints:
    return lanes.steps if factor.kinds is None else lanes.folded(factor.kinds)


def _scaled(logs: Floats) -> tuple[Floats, Floats]:
    """The chances of each kind over their largest, in place of the logs, and the log of that."""
    shifts = logs.reshape(-1, logs.shape[-1]).max(axis=0)
    logs -= np.where(shifts > -np.inf, shifts, 0.0)
    return np.exp(logs, out=logs), shifts
