"""Forward-backward and Viterbi over a stretch of steps of the discrete interface. Its arrays are folded in lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.dynamic.factors import Factor
from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, best, log_sum, relative
from bndsl_compiler.exact.dynamic.messages import SAFE, Logarithms, Scaled, carry, lanes_for, moved
from bndsl_compiler.exact.dynamic.moves import Move
from bndsl_compiler.exact.dynamic.scans import Array, Lanes, followed
from bndsl_compiler.exact.dynamic.slices import pieces, some
from bndsl_compiler.exact.dynamic.transitions import Kinds, Transition
from bndsl_compiler.exact.dynamic.underflow import doubtful_steps, lost_a_state
from bndsl_compiler.exact.exponentials import exponentiate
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
        self.lanes = lanes = lanes_for(count, len(start)) if moves else Lanes(count, 1)
        transitions = [_transition(move, table, lanes) for move, table in zip(moves, tables, strict=True)]
        logs = emission.logs.reshape(len(start), -1)
        start = start.astype(np.result_type(start, logs, *(table.logs for table in tables)))
        if reduce or np.iscomplexobj(start) or not moves or not self._run_scaled(transitions, emission, start):
            emissions = np.broadcast_to(some(logs, emission.kinds_at(lanes.steps)), (len(start), lanes.size))
            self._run(Logarithms(reduce or log_sum), transitions, emissions.astype(start.dtype, order="C"), start)
        final = some(logs, emission.kinds_at(slice(count - 1, count)))
        last = self.numbers.to_logs(self._predicted[:, [lanes.last]]) + final
        self.end: Logs = relative(last, self.numbers.reduce(last, 0))

    def logliks(self) -> Floats:
        """Of each step, given those before it."""
        lanes = self.lanes
        if not self.numbers.linear:
            return lanes.unfolded(self._scales.real)
        sums = np.ones(len(self._after)) @ self._after
        totals = sums * self._scales
        totals[lanes.width :] /= sums[: -lanes.width]
        return lanes.unfolded(np.log(totals) + self._shifts) + self._table_levels()

    def loglik(self) -> float:
        """Their sum, at less cost."""
        lanes = self.lanes
        if not self.numbers.linear:
            return float(self.logliks().sum())
        scales = sum(np.log(lanes.by_rank(self._scales)[ranks]).sum() for ranks in self._scaled_ranks())
        shifts = self._shifts.sum() - self._shifts[lanes.padding].sum()
        levels = np.broadcast_to(self._table_levels(), lanes.count).sum()
        return float(scales + shifts + levels + np.log(self._after[:, lanes.last].sum()))

    def messages(self) -> Array:
        """After a run with `reduce`: the logs before each step, given the rows so far."""
        return self.lanes.unfolded(self._before)

    def look_back(self, last: Floats | None, weights: Floats | None, smooth: bool = True) -> Floats | None:
        """Take in the posterior after the last step, if more steps follow; return that before the first.

        With no `weights`, a step's posterior sums to 1 only as closely as the lanes joined.
        """
        numbers, lanes, before = self.numbers, self.lanes, None
        for ranks in self._scaled_ranks():
            emissions = lanes.by_rank(self._emissions)[:, ranks]
            numbers.over(emissions, lanes.by_rank(self._scales)[ranks], emissions)
        ahead = self._emissions if self._smallest > 0 else numbers.possible(self._emissions, self._predicted)
        ahead[:, lanes.padding] = numbers.from_logs(np.array(-np.inf))
        del self._emissions
        if smooth and self.moves:
            ahead, before = self._run_back(ahead, last)
        self._ahead = ahead
        if weights is None and smooth and numbers.linear:
            return before
        scale = numbers.from_logs(np.zeros(1) if weights is None else np.log(lanes.folded(weights)))
        scale = numbers.over(scale, numbers.inner(self._predicted, ahead))
        scale[lanes.padding] = numbers.from_logs(np.array(-np.inf))
        numbers.times(ahead, scale, out=ahead)
        return before

    def posterior(self) -> Floats:
        """Once, after `look_back`: of the state after each step, times the weights."""
        joint = self.numbers.times(self._predicted, self._ahead, out=self._predicted)
        return self.lanes.unfolded(self.numbers.chances(joint))

    def pairs(self) -> Iterator[tuple[Factor, Ints, Floats]]:
        """Once, after `posterior`: each table that is wanted, some steps, and the posterior of its scope there."""
        numbers, transitions = self.numbers, self._transitions
        summed = numbers.linear and all(table.summable for table in self.tables)
        for at in self._chunks(summed) if any(table.wanted for table in self.tables) else ():
            sources = [self._before[:, None, at]]
            for transition in transitions[:-1]:
                sources.append(numbers.move(transition, at, sources[-1]))
            ahead = self._ahead[:, None, at]
            for transition, table in zip(reversed(transitions), reversed(self.tables), strict=True):
                sides = transition.source.gathered(sources.pop()), transition.target.gathered(ahead)
                if sources:
                    ahead = numbers.move(transition.backwards(), at, ahead)
                if table.wanted and (found := list(self._pairs(transition, table.summable, at, *sides))):
                    steps, chances = (np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True))
                    yield table, steps, chances.reshape(*table.logs.shape[:-1], -1)

    def path(self, last: int | None) -> Ints:
        """After a run with `log_max`: the best state before the first step and after each."""
        states = len(self.end)
        pointers = np.empty((states, self.lanes.size), dtype=np.min_scalar_type(states))
        for at in self._chunks(False):
            message = self._before[:, None, at]
            origins = np.broadcast_to(np.arange(states)[:, None, None], message.shape)
            for each in self._transitions:
                options = each.tables(at)[:, :, :, None] + each.source.gathered(message)[:, None]
                chosen = best(options, 2)
                message = each.target.scattered(np.take_along_axis(options, chosen[:, :, None], 2)[:, :, 0])
                origins = each.target.scattered(np.take_along_axis(each.source.gathered(origins), chosen, 1))
            pointers[:, at] = origins[:, 0]
        last = int(best(self.end[:, 0], 0)) if last is None else last
        return followed(self.lanes.unfolded(pointers)[:, ::-1], last)[::-1].astype(int)

    def _table_levels(self) -> Floats:
        """The logs of what the tables were divided by, in each step."""
        return sum(map(some, self._levels, [table.kinds for table in self.tables]), np.zeros(1))

    def _scaled_ranks(self) -> tuple[slice, slice]:
        """After which a message is divided by its sum: the last, and every so many before it."""
        return slice(self.numbers.period - 1, -1, self.numbers.period), slice(-1, None)

    def _run(self, numbers: Scaled, transitions: list[Transition], emissions: Array, start: Array) -> None:
        self.numbers, self._transitions, self._emissions, self._start = numbers, transitions, emissions, start
        lanes, self._smallest = self.lanes, 0.0  # of the predicted chances, where that is known
        if not transitions:
            self._before = self._predicted = np.zeros(emissions.shape, start.dtype)
            self._scales = emissions[0].copy()
            return
        self._predicted = np.empty_like(emissions)
        messages = np.empty((len(start), lanes.width + lanes.size), start.dtype)
        self._before, self._after = messages[:, : lanes.size], messages[:, lanes.width :]
        self._scales = np.full(lanes.size, numbers.from_logs(np.zeros(())), start.dtype)
        scaled = {rank for ranks in self._scaled_ranks() for rank in range(lanes.length)[ranks]}
        emissions, predicted = emissions[:, None], self._predicted[:, None]  # with the messages' axis of copies
        before, after = self._before[:, None], self._after[:, None]

        def step(message: Array, places: slice) -> tuple[Array, Array | None]:
            rank = places.start // lanes.width
            if message.shape[1] > 1:
                joint = numbers.times(moved(numbers, transitions, places, message), emissions[..., places])
            else:
                if not rank:
                    before[..., places] = message
                message = moved(numbers, transitions, places, message, predicted[..., places])
                joint = numbers.times(message, emissions[..., places], after[..., places])
            if rank not in scaled:
                return joint, None
            self._scales[places] = (totals := numbers.total(joint))[0]
            return numbers.over(joint, totals, joint), totals

        self._forgetful = carry(numbers, lanes, step, start[:, None])

    def _run_back(self, ratios: Array, last: Floats | None) -> tuple[Array, Floats]:
        """Each step's posterior over its prediction, from those ratios in the filter; and the posterior before all.

        A ratio has the mean 1 under the prediction, and a step keeps that so. Only a lane's start needs scaling.
        """
        numbers, lanes = self.numbers, self.lanes
        transitions, ahead = [each.backwards() for each in reversed(self._transitions)], np.empty_like(self._predicted)
        predicted, final = self._predicted[:, [lanes.last]], ratios[:, [lanes.last]]
        if last is None:
            final = numbers.over(final, numbers.inner(predicted, final))
        else:
            final = numbers.over(numbers.from_logs(np.log(last)), predicted)

        def step(message: Array, places: slice) -> tuple[Array, Array | None]:
            out = ahead[:, None, places] if message.shape[1] == 1 else None
            joint, totals = numbers.times(message, ratios[:, None, places], out), None
            if places.stop == lanes.last + 1:  # the padding after it counts for nothing
                joint[..., -1] = final
            if places.stop > lanes.size - lanes.width:
                totals = numbers.total(numbers.times(joint, self._predicted[:, None, places]))
                if places.stop > lanes.last + 1:  # that lane starts later, from `final`
                    totals[..., -1] = numbers.from_logs(np.zeros(()))
                numbers.over(joint, totals, joint)
            return moved(numbers, transitions, places, joint, None if out is None else np.empty_like(message)), totals

        ones = numbers.from_logs(np.zeros((len(ahead), 1, 1), ahead.dtype))
        carry(numbers, lanes, step, ones, backwards=True, forgetful=self._forgetful)
        before = numbers.times(self._start, moved(numbers, transitions, slice(0, 1), ahead[:, None, :1])[:, 0])
        return ahead, numbers.chances(numbers.over(before, numbers.total(before)))

    def _run_scaled(self, transitions: list[Transition], emission: Factor, start: Floats) -> bool:
        lanes, logs = self.lanes, emission.logs.reshape(len(start), -1)
        if emission.kinds is None and logs.shape[1] > 1:
            emissions, shifts = _scaled(lanes.folded(logs))
        else:
            kinds = np.zeros(lanes.size, dtype=int) if emission.kinds is None else lanes.folded(emission.kinds)
            emissions, shifts = (array.take(kinds, axis=-1) for array in _scaled(logs.copy()))
        scaled, levels = zip(*map(_shrinking, transitions), strict=True)
        self._run(Scaled(), list(scaled), emissions, np.exp(start))
        self._predicted[:, lanes.padding] = self._scales[lanes.padding] = 1.0
        self._shifts, self._levels, self._smallest = shifts, levels, self._predicted.min()
        # A message only shrinks until it is scaled, so no step's sum is less than this.
        least = min(self._scales.min(), self._after[:, lanes.last].sum())
        if not least >= SAFE:
            return False
        if self._smallest * least >= SAFE:
            return True
        doubts = doubtful_steps(lanes, self._predicted, self._after.sum(axis=0) * self._scales, self._scales)
        return not lost_a_state(doubts, lanes, self._predicted, transitions, emission, start)

    def _chunks(self, summed: bool) -> list[slice]:
        widest = max((move.widest * (1 if summed else 4 * move.source.swapped) for move in self.moves), default=1)
        return pieces(0, self.lanes.size, max(4 * _COMMON if summed else 1, _CHUNK_CELLS // widest))

    def _pairs(
        self, transition: Transition, summable: bool, at: slice, source: Array, target: Array
    ) -> Iterator[tuple[Ints, Floats]]:
        """Steps, each with its posterior or with the sum over its kind within `at`. It overwrites `target`."""
        table, kinds, lanes, pairs = transition.table, transition.kinds, self.lanes, self.numbers.pairs
        together = summable and kinds.usual is not None
        if together:
            places = kinds.others[slice(*np.searchsorted(kinds.others, [at.start, at.stop]))]
        else:
            places = np.arange(at.start, at.stop)
            places = places[lanes.step_at(places) < lanes.count]
        own, steps, among = kinds.at(places), lanes.step_at(places), places - at.start
        own = np.zeros_like(places) if own is None else own
        counts = np.bincount(own) * summable
        if (rare := counts[own] < _COMMON).any():
            yield steps[rare], pairs(some(table, own[rare]), *_taken(among[rare], source, target), False)
        for kind in np.flatnonzero(counts >= _COMMON):
            alike = np.flatnonzero(own == kind)
            yield steps[alike[:1]], pairs(table[..., kind, None], *_taken(among[alike], source, target), True)
        if together:
            target[..., among] = self.numbers.from_logs(np.array(-np.inf))
            yield np.array([kinds.example]), pairs(table[..., kinds.usual, None], source, target, True)


def _transition(move: Move, table: Factor, lanes: Lanes) -> Transition:
    kinds = Kinds(lanes, table.logs.shape[-1], table.kinds)
    return Transition(move.source, move.target, move.grouped(table.logs), kinds)


def _taken(places: Ints, source: Array, target: Array) -> tuple[Array, Array]:
    return source[..., places], target[..., places]


def _scaled(logs: Floats) -> tuple[Floats, Floats]:
    """The chances of each kind over their largest, in place of the logs, and the log of that."""
    shifts = logs.reshape(-1, logs.shape[-1]).max(axis=0)
    logs -= shifts if shifts.min() > -np.inf else np.where(shifts > -np.inf, shifts, 0.0)
    return exponentiate(logs), shifts


def _shrinking(transition: Transition) -> tuple[Transition, Floats]:
    """From logs to chances that never raise the sum of a message; and the log of what each kind was divided by."""
    table, shifts = _scaled(transition.table.copy())
    growth = np.maximum(table.sum(axis=1).max(axis=(0, 1)), 1.0)
    return transition.with_table(table / growth), shifts + np.log(growth)
