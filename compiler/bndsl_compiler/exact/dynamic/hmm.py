"""Runs the forward-backward and Viterbi kernels over consecutive steps of a hidden Markov model.

Every table is a `LogTable` of shape (*scope, columns). Steps that have the same table share a column.
`start` is the distribution of the state before the first step, of shape (states,).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.frontier import Frontier, dense_frontier
from bndsl_compiler.exact.dynamic.two_slice import take_rows
from bndsl_compiler.exact.exponentials import exponentiate
from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.kernels.forward_backward import Posteriors, Probabilities, Tables, backward, forward
from bndsl_compiler.exact.kernels.plain_hmm import TINY, plain_backward, plain_forward, unrolled
from bndsl_compiler.exact.kernels.viterbi import follow, plain_viterbi, viterbi
from bndsl_compiler.exact.static.propagation import LogTable
from bndsl_compiler.ir.parameters import Floats, Ints

_LOWEST = np.finfo(float).min  # in place of the peak of a column that is all impossible


class HMM(NamedTuple):
    frontier: Frontier
    places: Ints  # as from `Frontier.places`
    tables: Sequence[LogTable]  # of each transition, and then of the emission
    columns: Sequence[Ints | None]  # of each table, at each step; None where each step has its own

    def has_point_masses(self, start: LogTable) -> bool:
        return any(table.densities is not None for table in (*self.tables, start))


def dense_hmm(transitions: LogTable) -> HMM:
    """Return a chain with no emission and a table for each step, of shape (previous state, state, steps)."""
    states, _, steps = transitions.values.shape
    frontier = dense_frontier(states)
    places = frontier.places([np.arange(steps), np.zeros(steps, dtype=int)])
    return HMM(frontier, places, [transitions, LogTable(np.zeros((states, 1)))], [None, None])


class ForwardBackward:
    """The constructor runs the forward pass, which gives `logliks`: log p(y_t | y_1:t-1), of shape (steps,).

    With `only_last`, `filtered` is asked only about the last step, and before the one call of `backward`. That allows
    the faster kernels of a plain HMM.
    """

    def __init__(self, model: HMM, start: LogTable | None = None, only_last: bool = False) -> None:
        self._frontier, self._shapes = model.frontier, [table.values.shape for table in model.tables]
        self._tables, peaks = _laid_out(model, with_probs=True)
        self._operations, states = len(model.places) * model.frontier.operations, model.frontier.schedule.states
        # The first step of a sequence reads no interface, so any distribution will do before it.
        start = start or LogTable(np.full(states, -math.log(states)))
        point_masses, likelihoods = model.has_point_masses(start), None
        if only_last and model.frontier.plain and not point_masses:
            likelihoods = self._plain_forward(start)
        self._plain = likelihoods is not None
        self.logliks: Floats = self._forward(start, point_masses) if likelihoods is None else likelihoods
        for own, columns in zip(peaks, model.columns, strict=True):
            self.logliks += take_rows(own, columns)

    def _plain_forward(self, start: LogTable) -> Floats | None:
        (transitions, emissions, places), states = self._tables, len(start.values)
        self._alphas, self._predictions = np.empty((len(places) + 1, states)), np.empty((len(places), states))
        self._alphas[0], likelihoods = np.exp(start.values), np.empty(len(places))
        arguments = transitions.probs, emissions.probs, places, self._alphas, self._predictions, likelihoods
        if run_kernel(self._operations, plain_forward, unrolled(states), *arguments, np.empty((2, states))):
            return np.log(likelihoods, out=likelihoods)
        del self._alphas, self._predictions
        return None

    def _forward(self, start: LogTable, point_masses: bool) -> Floats:
        schedule, steps = self._frontier.schedule, len(self._tables.places)
        states, cells = schedule.states, len(schedule.sources)
        extra = np.zeros((2, (steps + 1) * point_masses, cells))
        self._messages = probs, logs, densities = Probabilities(np.empty((steps + 1, cells)), extra[0], extra[1])
        probs[0, :states] = np.where((own := np.exp(start.values)) > TINY, own, start.values)
        if start.densities is not None:
            logs[0, :states], densities[0, :states] = start
            probs[0, :states][start.densities != 0] = 0.0
        totals, log_scales, scratch = np.empty(steps), np.zeros(steps), np.empty((2, cells))
        run_kernel(2 * self._operations, forward, schedule, self._tables, self._messages, totals, log_scales, scratch)
        return np.log(totals) + log_scales

    def filtered(self, steps: Ints | int) -> LogTable:
        """Return log p(z_t | y_1:t) after so many steps, of shape (*steps, states)."""
        if self._plain:  # in logs, since a state that has underflowed may matter to the steps that follow
            last = np.log(self._predictions[-1]) + self._tables.emissions.logs[:, self._tables.places[-1, 1]]
            return LogTable(last - np.logaddexp.reduce(last))
        (probs, logs, densities), cells = self._messages, (steps, slice(self._frontier.schedule.states))
        own, counts = probs[cells], None
        values, total = np.where(own > 0, np.log(own), own), np.maximum(own, 0.0).sum(axis=-1, keepdims=True)
        if len(densities):
            values, counts = np.where(own == 0, logs[cells], values), np.where(own == 0, densities[cells], 0.0)
        return LogTable(values - np.log(np.where(total > 0, total, 1.0)), counts)

    def backward(
        self, weights: Floats | None = None, last: Floats | None = None, smooth: bool = True
    ) -> tuple[list[Floats], Floats]:
        """Return the posterior of each table's scope, in the table's shape, and that of the state before all steps.

        A column holds the sum over its steps, each times its weight. If more steps follow, `last` is the posterior
        of the last state. Unless `smooth`, each step's posterior is given only the steps so far.
        """
        schedule, tables = self._frontier.schedule, self._tables
        states, matrices = schedule.states, tables.transitions.probs
        scratch, transposed = np.empty((3, len(schedule.sources))), np.empty(len(matrices))
        if last is None:
            last = self._alphas[-1] if self._plain else np.maximum(self._messages.probs[-1, :states], 0.0)
        scratch[0, :states], weights = last, np.array(() if weights is None else weights, dtype=float)
        spans = list(starmap(slice, pairwise(accumulate(map(math.prod, self._shapes[:-1]), initial=0))))
        for span, transition in zip(spans, self._frontier.transitions, strict=True):
            transposed[span] = matrices[span].reshape(-1, *transition.shape[1:]).mT.ravel()
        found = Posteriors(np.zeros(tables.emissions.probs.shape), np.zeros(len(matrices)), np.zeros(len(matrices)))
        if self._plain:
            size = unrolled(states)
            deferred = -1 if size else int(tables.places[-1, 0])  # with many states, BLAS sums the usual matrix's pairs
            inputs = size, transposed, tables.places, self._alphas, self._predictions, weights, smooth, deferred
            run_kernel(2 * self._operations, plain_backward, *inputs, found.marginals, found.factored, scratch)
            if not size:
                found.factored[deferred : deferred + states**2] = (self._alphas[:-1].T @ self._predictions).ravel()
        else:
            arguments = schedule, tables, transposed, self._messages, weights, smooth, found, scratch
            run_kernel(3 * self._operations, backward, *arguments)
        pairs, first = found.pairs + matrices * found.factored, scratch[0, :states]
        shaped = zip(spans, self._shapes, strict=False)
        posteriors = [pairs[span].reshape(shape[-1], -1).T.reshape(shape) for span, shape in shaped]
        return [*posteriors, found.marginals.reshape(self._shapes[-1])], first / first.sum()


class Viterbi:
    """The constructor runs the forward pass. `scores` is the `start` of any steps that follow.

    `log_joint` is the log of the best path's weight, less that of the best state at the `start`.
    """

    def __init__(self, model: HMM, start: LogTable | None = None) -> None:
        schedule, (tables, peaks) = model.frontier.schedule, _laid_out(model, with_probs=False)
        states, operations = schedule.states, len(model.places) * model.frontier.operations
        scores, start = np.zeros((3, len(schedule.sources))), start or LogTable(np.zeros(states))
        scores[0, :states], scores[1, :states] = start.values, 0.0 if start.densities is None else start.densities
        self._pointers = np.empty((len(model.places), states), dtype=int)
        if model.frontier.plain and not model.has_point_masses(start):
            inputs = unrolled(states), tables.transitions.logs.reshape(-1, states, states), tables.emissions.logs
            self._best, log = run_kernel(operations, plain_viterbi, *inputs, tables.places, scores, self._pointers)
            self.scores = LogTable(scores[0, :states])
        else:
            origins = np.empty(len(schedule.sources), dtype=int)
            self._best, log = run_kernel(4 * operations, viterbi, schedule, tables, scores, origins, self._pointers)
            self.scores = LogTable(*scores[:2, :states])
        for own, columns in zip(peaks, model.columns, strict=True):
            log += (own if columns is None else own.take(columns)).sum()
        self.log_joint = float(log)

    def path(self, last: int | None = None) -> Ints:
        """Return the best state before the first step and after each. If more steps follow, they fix the `last`."""
        path = np.full(len(self._pointers) + 1, self._best if last is None else last)
        run_kernel(5 * len(path), follow, self._pointers, path, True)
        return path


def _laid_out(model: HMM, with_probs: bool) -> tuple[Tables, list[Floats]]:
    """Return the tables as the kernels take them, and the log of what each of their columns has been divided by."""
    *transitions, (logs, densities, _) = scaled = list(map(_scaled, model.tables))
    joined, counts = np.concatenate([own.T for own, _, _ in transitions], axis=None), None
    if any(own is not None for _, own, _ in transitions):
        counts = np.concatenate([(np.zeros(a.shape) if own is None else own).T for a, own, _ in transitions], axis=None)
    numbers = _probabilities(joined, counts, with_probs), _probabilities(logs, densities, with_probs)
    return Tables(*numbers, model.places), [peaks for _, _, peaks in scaled]


def _scaled(table: LogTable) -> tuple[Floats, Floats | None, Floats]:
    """Divide each column by its largest cell. Return logs and densities, (cells, columns), and those cells' logs."""
    logs = weighty = table.values.reshape(-1, table.values.shape[-1])
    if (densities := table.densities) is not None:
        densities = np.where(logs > -np.inf, densities.reshape(len(logs), -1), np.inf)
        densities = np.ascontiguousarray(np.nan_to_num(densities - densities.min(axis=0), posinf=0.0))
        weighty = np.where(densities == 0, logs, -np.inf)
    peaks = weighty.max(axis=0)
    return np.subtract(logs, np.maximum(peaks, _LOWEST), order="C"), densities, peaks


def _probabilities(logs: Floats, densities: Floats | None, with_probs: bool) -> Probabilities:
    probs = nothing = logs[:0]
    if with_probs:
        probs = exponentiate(logs if densities is None else np.where(densities == 0, logs, -np.inf), None)
    return Probabilities(probs, logs, nothing if densities is None else densities)
