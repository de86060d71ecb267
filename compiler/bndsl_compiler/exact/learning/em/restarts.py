"""EM with random restarts, pruned by successive halving: every start gets a short run, and the best continue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bndsl_compiler.exact.learning.canonical.invertibility import Filter, filters
from bndsl_compiler.exact.learning.degenerate.uninformed import unset
from bndsl_compiler.exact.learning.em.iteration import Run, after_two_em_steps
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.initialise.starts import Starts, never_observed, seldom_observed
from bndsl_compiler.exact.learning.initialise.symmetry import check_symmetry
from bndsl_compiler.exact.threads import MANY_ROWS, map_threads
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error

# The default numbers of starts. Hidden discrete states cause many local maxima, and other unknowns cause few.
_STARTS_WITH_HIDDEN_STATES, _STARTS_OTHERWISE = 10, 3
# Each round's number of runs, step limit and tolerance. The best run is then iterated to convergence.
_ROUNDS = ((math.inf, 15, 1e-4), (3, 150, 1e-7))
# How far outside the unit circle each reflection puts a moving average's zeros. On the circle the gradient is 0.
_MARGINS = (0.0, 0.02, 0.0, 0.0)
_TIE_TOLERANCE = 1e-8  # per row; objectives this close count as equal


def best_of_restarts(objective: Objective, options: LearnOptions, rng: np.random.Generator) -> tuple[Point, Fit]:
    """Return the result of `Run.finish` for the best run."""
    network, supplied, source = objective.maximiser.network, objective.supplied, objective.source
    sample, plain = source.sample(network), options.tolerance == 0
    hidden, imputed = never_observed(network, sample), seldom_observed(network, sample)
    count = 1
    if unset(network, supplied):
        count = options.restarts or (
            _STARTS_WITH_HIDDEN_STATES if any(v.discrete for v in imputed) else _STARTS_OTHERWISE
        )
    ma_filters, tie = (
        list(filters(network, {variable.name for variable in hidden})),
        _TIE_TOLERANCE * source.total_weight,
    )
    starts = Starts(network, supplied, sample)
    halving = _SuccessiveHalving(
        options, objective.e_step.size if sample.count >= MANY_ROWS else math.inf, [] if plain else ma_filters, tie
    )
    for attempt in range(count):
        report_progress("finding starts for EM", attempt / count)
        start = starts.sample(attempt, rng)
        run = Run(objective.for_thread() if halving.size < math.inf else objective, start, plain)
        if not math.isfinite(run.point.objective):
            source.loglik(network, start)  # raises an error that names the impossible row
        halving.runs.append(run)
    check_symmetry(network, supplied, hidden, partial(after_two_em_steps, objective, start))
    # Restarts that the user asks for are each run to the end.
    for runs, steps, tolerance in _ROUNDS if options.restarts is None else [(math.inf, options.iterations, 0)]:
        halving.run_round(runs, steps, tolerance)
    best = halving.run_round(1, options.iterations, 0)[0]
    for ma_filter in ma_filters:
        best = _invertible_run(ma_filter, best, options, tie)
    point, fit = best.finish(options)
    notes = [
        f"The moving average of `{name}` is not invertible: its first steps, a constraint or a prior leave no "
        "invertible one that fits as well."
        for name in dict.fromkeys(
            ma_filter.source for ma_filter in ma_filters if not ma_filter.invertible(point.parameters)
        )
    ]
    if halving.failures:
        notes.append(
            f"{len(halving.failures)} of {count} starts were discarded: {halving.failures[0].diagnostics[0].message}."
        )
    return point, replace(fit, restarts=count, notes=tuple(notes))


def _reflected_run(ma_filter: Filter, run: Run, tie: float, margin: float = 0.0) -> Run | None:
    """Start a run from the invertible equivalent fit. It inherits the trace if it fits at least as well."""
    with suppress(Error, np.linalg.LinAlgError):
        if values := ma_filter.invertible_equivalent(run.point.parameters, margin):
            return run.branch(values, tie)
    return None


def _invertible_run(ma_filter: Filter, best: Run, options: LearnOptions, tie: float) -> Run:
    """Return the run from the invertible equivalent fit if it ends at least as high, and otherwise `best`.

    Further steps may move a zero back inside the unit circle, so the reflection is repeated a few times.
    """
    for attempt, margin in enumerate(_MARGINS, 1):
        if not (reflected := _reflected_run(ma_filter, best, tie, margin)):
            continue
        if options.tolerance and attempt < len(_MARGINS):
            if 0 < len(reflected.trace) < options.iterations - 3:
                reflected.gains.append(math.inf)  # where two zeros now coincide, the reflected fit may not be a maximum
            try:
                reflected.iterate(options.iterations, options.tolerance, lambda _: None)
            except Error:
                break
        if reflected.trace and reflected.point.objective >= best.point.objective - tie:
            best = reflected
        elif not margin:
            break
    return best


@dataclass(eq=False)
class _SuccessiveHalving:
    """The competing runs. Each round advances fewer of them, for more steps."""

    options: LearnOptions
    size: float  # the bytes that an iterating run needs; infinite if runs must not overlap
    ma_filters: Sequence[Filter]
    tie: float
    runs: list[Run] = field(default_factory=list)  # the best first, after each round
    failures: list[Error] = field(default_factory=list)

    def run_round(self, count: float, steps: int, tolerance: float) -> Sequence[Run]:
        """Advance the best runs until `count` have finished the round without failing, and return all, best first."""
        survivors: list[Run] = []
        tolerance = max(tolerance, self.options.tolerance)
        while self.runs and len(survivors) < count:
            batch_size = int(min(count - len(survivors), len(self.runs)))
            batch, self.runs = self.runs[:batch_size], self.runs[batch_size:]
            for outcome in map_threads(partial(self._advance, steps, tolerance), batch, self.size):
                if isinstance(outcome, Error):
                    self.failures.append(outcome)
                else:
                    survivors.append(outcome)
        if not survivors:
            raise self.failures[0]
        self.runs = sorted(survivors, key=lambda run: -run.point.objective) + self.runs
        return self.runs

    def _advance(self, steps: int, tolerance: float, run: Run) -> Run | Error:
        steps = min(steps, self.options.iterations)
        try:
            # A weight whose reciprocal should cross 0 would diverge, so zeros are also reflected along the way.
            while self.ma_filters and len(run.trace) < steps and not run.has_converged(tolerance):
                run.iterate(min(steps, 2 * len(run.trace) + 3), tolerance, self._report)
                for ma_filter in self.ma_filters:
                    run = self._better(run, _reflected_run(ma_filter, run, self.tie), tolerance)
            run.iterate(steps, tolerance, self._report)
        except Error as failure:
            return failure
        return run

    def _better(self, run: Run, reflected: Run | None, tolerance: float) -> Run:
        """Return the better run. A reflected run that starts lower gets three steps in which to overtake."""
        if reflected and not reflected.trace:
            with suppress(Error):
                reflected.iterate(min(3, self.options.iterations), tolerance, self._report)
                if reflected.point.objective > run.point.objective + self.tie:
                    return reflected
            return run
        return reflected or run

    def _report(self, run: Run) -> None:
        fraction = len(run.trace) / self.options.iterations
        if 0 < self.options.tolerance < run.gains[-1] < 1:
            fraction = max(fraction, math.log(run.gains[-1]) / math.log(self.options.tolerance))
        report_progress(f"EM step {len(run.trace) + 1}, objective {run.point.objective:.8g}", fraction)
