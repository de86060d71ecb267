"""The E step of a dynamic network, which for a hidden Markov model is that of Baum-Welch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Belief, Request
from bndsl_compiler.exact.dynamic.inference import Inference
from bndsl_compiler.exact.dynamic.structure import Phase
from bndsl_compiler.exact.dynamic.two_slice import RowIndex, TwoSlice, take_rows
from bndsl_compiler.exact.learning.statistics.accumulate import ContinuousPosterior, accumulate
from bndsl_compiler.exact.learning.statistics.layout import Key, Layout
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts, row_penalties
from bndsl_compiler.exact.node_scope import States, case_numbers
from bndsl_compiler.exact.products import summed_products
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.sequences import sequence_groups
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.threads import map_threads
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN, TABLE
from bndsl_compiler.ir.network import Case, Network
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.rows import Rows


class ExactExpectation:
    """It is planned once, and called with the parameters of each EM step to return the expected statistics."""

    def __init__(self, network: Network, rows: Rows) -> None:
        self._groups = [_GroupExpectation(network, group) for group in sequence_groups(without_weightless(rows))]
        self.size = max(group.size for group in self._groups)

    def __call__(self, parameters: Parameters) -> Statistics:
        return reduce(Statistics.merge, map_threads(lambda group: group(parameters), self._groups, self.size))


class _GroupExpectation:
    def __init__(self, network: Network, rows: Rows) -> None:
        self.network, layouts = network, learned_layouts(network)
        self.slices = slices = TwoSlice(network, rows, {})
        names = frozenset(name for name, _ in layouts if name in slices.phases)
        filled = {name for name in names if any(_fills_in(network, case) for case in network.nodes[name])}
        if not all(slices.needed[name].all() for name in filled):
            everywhere = dict.fromkeys(filled, np.ones(slices.rows.count, dtype=bool))
            with suppress(NotExact):  # a softmax node would lack a parent; leaving those rows out is as valid
                self.slices = TwoSlice(network, slices.timeline.rows, everywhere)
                self.slices.counted = slices.needed
        self._inference = Inference(self.slices, Request(names, families=True))
        self.size, self._collector = self._inference.size, Collector(self.slices, layouts)

    def __call__(self, parameters: Parameters) -> Statistics:
        statistics, weights = Statistics(), self.slices.rows.weights
        listener = partial(self._collector.add, statistics)
        logliks, statistics.approximate, _ = self._inference.run(
            parameters, listener, row_penalties(self.network, parameters)
        )
        statistics.objective = float(logliks.sum() if weights is None else logliks @ weights)
        return statistics


def _fills_in(network: Network, case: Case) -> bool:
    """Return whether the case counts in a row with nothing observed at or below it."""
    if case.distribution.role is LINEAR_GAUSSIAN:
        return not network.parameters[case.distribution.noise.parameter].regularizer
    return case.distribution.role is TABLE


class Collector:
    """Adds beliefs about nodes and their parents to the statistics of the cases that have these `layouts`."""

    def __init__(self, slices: TwoSlice, layouts: Mapping[Key, Layout]) -> None:
        self.slices, self.layouts, self._shares = slices, layouts, dict[Hashable, list[_Share]]()

    def add(self, statistics: Statistics, belief: Belief) -> None:
        if (shares := self._shares.get(belief.source)) is None:
            shares = list(self._plan(belief))
            if belief.source:
                self._shares[belief.source] = shares
        for share in shares:
            share.add(statistics, belief)

    def _plan(self, belief: Belief) -> Iterator[_Share]:
        slices = self.slices
        for name in belief.names:
            for places, reader, (phase,) in slices.split([name], belief.at):
                if not (phase and any((name, number) in self.layouts for number in phase.numbers)):
                    continue
                states = slices.states(phase, reader, belief.states, places)
                lines = case_numbers(phase.family, states)
                for line, number in enumerate(phase.numbers):
                    if layout := self.layouts.get((name, number)):
                        counted = (slices.needed if _fills_in(slices.network, layout.case) else slices.counted)[name]
                        if name in slices.network.non_gaussian:
                            counted = counted & slices.observed[name][0]
                        applies, slots = (lines == line) & counted[reader.at], self._slots(layout, phase, belief)
                        yield _Share((name, number), layout, places, reader, states, applies, slots)

    def _slots(self, layout: Layout, phase: Phase, belief: Belief) -> dict[int, int]:
        """Return the place in the belief of each of `layout.continuous` that is hidden."""
        own = phase.family.variable.name
        return {
            place: belief.slots.index(phase.slots.get(ref, ref))
            for place, ref in enumerate(layout.continuous)
            if ref in phase.slots or (ref.name == own and own in self.slices.latent)
        }


class _Share:
    """The part of a belief that goes into the statistics of one case: its `places`, wherever the case `applies`."""

    def __init__(
        self,
        key: Key,
        layout: Layout,
        places: RowIndex,
        reader: Reader,
        states: States,
        applies: Flags,
        slots: dict[int, int],
    ) -> None:
        self._key, self._layout, self._places, self._reader, self._states = key, layout, places, reader, states
        self._applies = None if applies.all() else applies
        self._hidden, self._slots = np.array(list(slots), dtype=int), np.array(list(slots.values()), dtype=int)
        self._observed = [(place, ref) for place, ref in enumerate(layout.continuous) if place not in slots]
        self._pooled = not layout.factors and all(states[ref].shape[-1] == 1 for ref in layout.scope)

    def add(self, statistics: Statistics, belief: Belief) -> None:
        weights = take_rows(belief.weights, self._places)
        if self._applies is not None:
            weights = weights * self._applies
        continuous = self._continuous(belief, weights) if len(self._slots) else None
        accumulate(statistics, self._key, self._layout, self._reader, weights, self._states, continuous)

    def _continuous(self, belief: Belief, weights: Floats) -> ContinuousPosterior:
        size, hidden, slots = len(self._layout.continuous), self._hidden, self._slots
        mean = np.empty((len(belief.mean), size, self._reader.count))
        mean[:, hidden] = take_rows(belief.mean[:, slots], self._places)
        for place, ref in self._observed:
            mean[:, place] = self._reader.cells(ref)
        if pooled := self._pooled and belief.cov.shape[-1] > 1:  # summing first saves a copy of every row's covariance
            spread: Floats = np.zeros(belief.weights.shape)
            spread[:, self._places] = weights
            found = summed_products(belief.cov.reshape(len(belief.cov), -1, spread.shape[1]), spread[:, None])
            found = found.reshape(-1, *belief.cov.shape[1:3], 1)[:, slots[:, None], slots]
        else:
            found = take_rows(belief.cov[:, slots[:, None], slots], self._places)
        cov: Floats = found
        if self._observed:
            cov = np.zeros((len(found), size, size, 1 if pooled else cov.shape[-1]))
            cov[:, hidden[:, None], hidden] = found
        return ContinuousPosterior(mean, None, cov[..., 0]) if pooled else ContinuousPosterior(mean, cov)


def without_weightless(rows: Rows) -> Rows:
    """Drop the sequences of weight 0, which say nothing even if they are impossible."""
    if rows.weights is None or rows.weights.all() or not rows.weights.any():
        return rows
    bounds = rows.sequence_bounds
    lengths = np.diff(bounds)[rows.weights[bounds[:-1]] > 0]
    return rows.take(np.flatnonzero(rows.weights), np.append(0, lengths.cumsum()))
