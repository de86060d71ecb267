"""The search for the highest maximum: EM from fresh starts, and from moves of the best fit so far.

A run ends as soon as it reaches the best maximum again, or rises too slowly ever to reach it. The search ends when the
best maximum has been found again and has withstood enough runs, or when its budget is spent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl_compiler.exact.learning.canonical.invertibility import filters
from bndsl_compiler.exact.learning.degenerate.diagnostics import Collapse, check_positive_start
from bndsl_compiler.exact.learning.degenerate.uninformed import unset
from bndsl_compiler.exact.learning.em.iteration import Run, after_two_em_steps
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.em.reflections import better_reflection, invertible_run
from bndsl_compiler.exact.learning.initialise.factor_starts import FactorStarts
from bndsl_compiler.exact.learning.initialise.starts import Start, Starts, never_observed, seldom_observed
from bndsl_compiler.exact.learning.initialise.symmetry import check_symmetry
from bndsl_compiler.exact.learning.m_step.tables import free_states, table_rows
from bndsl_compiler.ir.network import Network, Variable, case_terms
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error

# The number of runs.
_FIRST_STARTS = 3  # that come before any move
_MOST_TOGETHER = 16  # starts that come before any move, where the user gives their number
_MOST_RUNS = 60
_FEW_RUNS = 4  # the most with no hidden states, and fewer than two lag weights
_MOST_FAILURES = 10  # with no success
_MOST_PATIENCE = 30  # runs that must follow the best
_BOUNDARY_PATIENCE, _SMALL_TABLE = 10, 1000  # the same at a probability of 0, in a table of up to so many rows
_RETURNS = 3  # so many moves that lead back to a maximum count as finding it again
_KEPT_RUNS = 3  # in case the best one fails on its way to convergence

# The number of steps.
_QUICK_STEPS = 15  # of a run where the states are well separated; overlapping states take more, and have more maxima
_PLAIN_STEPS = 3  # so many steps of plain EM count as one accelerated step
_RUN_STEPS = 300  # the most that a run takes during the search
_LEAST_STEPS, _MOST_STEPS, _STEPS_TIMES_ROWS = 250, 2500, 1e7  # the budget of a search
_HORIZON = 50  # a run is given up if it would need more steps than this, at its present gain, to reach the best
_CLOSE_HORIZON = 5  # times that, for a run that is close to the best

# Differences between objectives.
_SAME, _SAME_PER_ROW = 0.01, 1e-4  # objectives that are within both of these belong to one maximum
_CLOSE = 50  # times that: a run this close to the best may be on its way there
_ROUNDING = 1e-8  # per row
_NO_ROWS = 0.1  # a probability that gives fewer rows of the whole table is as good as 0


def best_of_restarts(objective: Objective, options: LearnOptions, rng: np.random.Generator) -> tuple[Point, Fit]:
    """Return the best run's last point and its fit, with notes on how the search went."""
    search = _Search(objective, options, rng)
    search.run()
    point, fit = (best := search.converged_best()).finish(options)
    notes = tuple(search.notes(point, fit.converged))
    return point, replace(fit, restarts=search.count, notes=notes, rivals=search.rivals(best))


def _has_one_maximum(network: Network, imputed: Sequence[Variable], contested: bool = False) -> bool:
    """Return whether one start will do: no state is hidden, and no weight on a hidden series is learned.

    A factor model whose maximum is `contested`, as in a Heywood case, often has others.
    """
    series = {variable.name for variable in imputed if variable.dynamic or contested}
    terms = (term for cases in network.nodes.values() for case in cases for term in case_terms(case))
    weights = (term.coefficient for term in terms if term.coefficient and term.parent and term.parent.name in series)
    return not (any(v.discrete for v in imputed) or any(network.parameters[name].any_free for name in weights))


def _next_reflection(run: Run) -> int:
    """Return the step at which to reflect a moving average's zeros again. The intervals double."""
    return 2 * len(run.trace) + 3


class _Search:
    def __init__(self, objective: Objective, options: LearnOptions, rng: np.random.Generator) -> None:
        self._objective, self._options = objective, options
        self._network = network = objective.maximiser.network
        self._sample = sample = objective.source.sample(network)
        self._hidden, self._imputed = never_observed(network, sample), seldom_observed(network, sample)
        self._has_states = any(variable.discrete for variable in self._imputed)
        self._unique = _has_one_maximum(network, self._imputed)
        self._ma_filters = list(filters(network, {variable.name for variable in self._hidden}))

        factors = objective.factors if options.tolerance else None
        self._starts = FactorStarts(factors, rng) if factors else Starts(network, objective.supplied, sample, rng)
        self._wanted = options.restarts if unset(network, objective.supplied) else 1
        weights = self._starts.weight_count
        self._weight_pairs = weights * (weights - 1)  # the maxima of an ARMA model multiply with its order

        self._rows = rows = objective.source.total_weight
        self._rounding = _ROUNDING * rows
        self._same = max(min(_SAME, _SAME_PER_ROW * rows), self._rounding, 10 * options.tolerance * rows)

        self.count = 0  # of the runs so far
        self._steps = 0  # of all runs
        self._runs: list[Run] = []  # the best few, the best first
        self._failures: list[Error] = []
        self._known: list[tuple[float, Run | Error]] = []  # in a plain mixture, where each maximum of its starts led
        self._best_at = 0  # the count of runs when the best maximum was first reached
        self._arrivals = 0  # at that maximum since then: 1 for a move, and `_RETURNS` for a fresh start
        self._unanimous = True  # whether every fresh start that did not fail has reached it

    @property
    def _found_again(self) -> bool:
        return self._arrivals >= _RETURNS

    def run(self) -> None:
        """After the first starts, every two moves of the best fit are followed by a fresh start."""
        together = min(self._wanted or 1, _MOST_TOGETHER)
        fresh = self._starts.fresh(together)
        moves: Iterator[Start] = iter(())
        while not self._is_over():
            report_progress("finding starts for EM")
            fresh_is_due = self.count < max(_FIRST_STARTS, together) or self.count % 3 == 2
            if fresh_is_due or not self._try_move(moves):
                self._try(next(fresh), is_fresh=True)
            if self._best_at == self.count:
                moves = self._starts.near(self._runs[0].point.parameters)

    def notes(self, point: Point, converged: bool) -> Iterator[str]:
        """Yield what the user should know of a search that ended at this point."""
        sources = (ma_filter.source for ma_filter in self._ma_filters if not ma_filter.invertible(point.parameters))
        for name in dict.fromkeys(sources):
            yield (
                f"The moving average of `{name}` is not invertible: its first steps, a constraint or a prior leave no "
                "invertible one that fits as well."
            )
        if failures := self._failures:
            yield f"{len(failures)} of {self.count} starts were discarded: {failures[0].diagnostics[0].message}."
        if converged and self.count - len(failures) > 1 and not self._found_again:
            yield (
                f"Only one of {self.count} starts reached this maximum, so a higher one may exist. "
                "Try another seed, more `restarts`, or a simpler model."
            )

    def rivals(self, best: Run) -> tuple[Parameters, ...]:
        return tuple(run.point.parameters for run in self._runs if run is not best)

    def converged_best(self) -> Run:
        """Return the best run that reaches convergence, or the limit on its steps, without failing."""
        for run in self._runs:
            if isinstance(best := self._advanced(run, may_stop_early=False), Run):
                return best
            self._failures.append(best)
        if isinstance(self._failures[0], Collapse):
            check_positive_start(self._objective.maximiser.learned.values(), self._objective.supplied)
        raise self._failures[0]

    def _is_over(self) -> bool:
        if self._wanted:
            return self.count >= self._wanted
        if self.count >= (_MOST_RUNS if self._has_states else min(_MOST_RUNS, _FEW_RUNS + 2 * self._weight_pairs)):
            return True
        if not self._runs:
            return self.count >= _MOST_FAILURES
        if self._unique or (self.count >= _FIRST_STARTS and self._steps >= self._budget()):
            return True
        return self._found_again and self.count - self._best_at >= self._patience()

    def _budget(self) -> float:
        """Return the most steps of all runs together.

        Steps cost more on many rows, in a switching model, and where group variables need an approximation.
        """
        if self._network.grouped and self._runs[0].point.statistics.approximate:
            return min(_LEAST_STEPS, 10 * self._options.iterations)
        is_switching = {variable.discrete for variable in self._imputed if variable.dynamic} == {True, False}
        affordable = 0 if is_switching else _STEPS_TIMES_ROWS / max(self._rows, self._sample.count)
        return min(max(_LEAST_STEPS, affordable), _MOST_STEPS, 10 * self._options.iterations)

    def _patience(self) -> float:
        """Return how many runs must follow the best. More states or weights, or other maxima, call for more."""
        share = 0.5 if self._unanimous else 1.0
        if not self._has_states:
            return min(share * self._weight_pairs, _MOST_PATIENCE)
        states = math.prod(v.size for v in self._imputed if v.discrete and not v.auxiliary)
        steps: float = len(self._runs[0].trace)
        if self._starts.best:
            steps += self._starts.best.steps / _PLAIN_STEPS
        patience = share * max(_FIRST_STARTS, states * (states - 1)) * steps / _QUICK_STEPS
        if swaps := self._starts.swap_count:
            patience += _FIRST_STARTS + 2 * swaps
        return min(max(patience, _BOUNDARY_PATIENCE * self._is_on_boundary()), _MOST_PATIENCE)

    def _is_on_boundary(self) -> bool:
        """Return whether the best run has a learned probability of 0. Such a maximum often has others beside it."""
        values, learned = self._runs[0].point.parameters, self._objective.maximiser.learned
        tables = (parameter for parameter in learned.values() if parameter.kind.is_probability)
        rows = (table_rows(table, values[table.name])[free_states(table)] for table in tables)
        is_small = not self._network.dynamic and self._rows <= _SMALL_TABLE
        return is_small and any((own * self._rows < _NO_ROWS).any() for own in rows)

    def _try_move(self, moves: Iterator[Start]) -> bool:
        """Return False if there is no move, or if it gives no values under which the rows are possible."""
        with suppress(Error, StopIteration):
            self._try(next(moves), is_fresh=False)
            return True
        return False

    def _try(self, start: Start, is_fresh: bool) -> None:
        self._record(self._outcome(start), is_fresh)
        if self._best_at == self.count:
            self._starts.best = start.solution

    def _outcome(self, start: Start) -> Run | Error | None:
        """Return where a start leads, or None if it is not worth running."""
        for loglik, earlier in self._known:
            if start.solution and abs(start.solution.loglik - loglik) < self._same:
                return earlier
        if self._starts.is_hopeless(start):
            return None
        try:
            run = self._begun(start.values())
        except Collapse as collapse:
            return collapse
        outcome = self._advanced(run, may_stop_early=not self._unique and self._wanted != 1)
        self._steps += 1 + len(run.trace)
        if start.solution:
            self._known.append((start.solution.loglik, outcome))
        if run.contested:
            self._unique = _has_one_maximum(self._network, self._imputed, contested=True)
        return outcome

    def _begun(self, values: Parameters) -> Run:
        """Return a run from these values. The first one also checks that EM can tell the hidden states apart."""
        objective = self._objective
        run = Run(objective, values, plain=not self._options.tolerance)
        if not math.isfinite(run.point.objective):
            objective.source.loglik(self._network, values)  # raises an error that names the impossible row
        if not self.count:
            stepped = partial(after_two_em_steps, objective, values)
            check_symmetry(self._network, objective.supplied, self._hidden, stepped)
        return run

    def _advanced(self, run: Run, may_stop_early: bool) -> Run | Error:
        """Take a run to convergence or, if `may_stop_early`, until its place beside the best run is clear."""
        options = self._options
        reflect_at = _next_reflection(run)
        limit = min(options.iterations, _RUN_STEPS if may_stop_early else math.inf)
        try:
            while len(run.trace) < limit and not run.has_converged(options.tolerance):
                if may_stop_early and self._is_decided(run):
                    break
                run.iterate(len(run.trace) + 1, options.tolerance, self._report)
                # A weight whose reciprocal should cross 0 would diverge, so zeros are also reflected along the way.
                if options.tolerance and (len(run.trace) >= reflect_at or run.has_converged(options.tolerance)):
                    run = better_reflection(self._ma_filters, run, options, self._rounding, self._report)
                    reflect_at = _next_reflection(run)
        except Error as failure:
            return failure
        if may_stop_early and self._gap(run) > _CLOSE * self._same:
            return run
        for ma_filter in self._ma_filters:
            run = invertible_run(ma_filter, run, options, self._rounding)
        return run

    def _is_decided(self, run: Run) -> bool:
        """Return whether the latest two gains show that a run ends above, at or below the best maximum."""
        if not run.trace:
            return False
        gains = np.diff([*run.trace[-2:], run.point.objective])
        gap = self._gap(run)
        if gap < -self._same:  # it is the new best, which must settle before others are compared with it
            return bool(gains.max() < self._same / 100)
        if gap <= self._same:  # it has reached the best, and is too slow to pass it
            return bool(gains[-1] < 3 * self._same)
        reach = _HORIZON * gains.max()
        return bool(gap > (reach if gap > _CLOSE * self._same else _CLOSE_HORIZON * reach))

    def _gap(self, run: Run) -> float:
        """Return how far a run is below the best."""
        return self._runs[0].point.objective - run.point.objective if self._runs else -math.inf

    def _record(self, outcome: Run | Error | None, is_fresh: bool) -> None:
        self.count += 1
        if isinstance(outcome, Error):
            self._failures.append(outcome)
            return
        gap = self._gap(outcome) if outcome else math.inf
        if gap < -self._same:
            self._best_at = self.count
            self._arrivals = 0
            self._unanimous = not self._runs
        elif gap <= self._same:
            self._arrivals += _RETURNS if is_fresh else 1
        elif is_fresh:
            self._unanimous = False
        if outcome and outcome not in self._runs:
            self._runs = sorted([*self._runs, outcome], key=lambda run: -run.point.objective)[:_KEPT_RUNS]

    def _report(self, run: Run) -> None:
        fraction = len(run.trace) / self._options.iterations
        if 0 < self._options.tolerance < run.gains[-1] < 1:
            fraction = max(fraction, math.log(run.gains[-1]) / math.log(self._options.tolerance))
        report_progress(f"EM step {len(run.trace) + 1}, objective {run.point.objective:.8g}", fraction)
