"""Keeps a run of EM on the invertible side of a moving average, by reflecting its zeros in the unit circle."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from bndsl_compiler.exact.learning.canonical.invertibility import Filter
from bndsl_compiler.exact.learning.em.iteration import Run
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error

# How far outside the unit circle each reflection puts a moving average's zeros. On the circle the gradient is 0.
_MARGINS = (0.0, 0.02, 0.0, 0.0)


def better_reflection(
    ma_filters: Sequence[Filter], run: Run, options: LearnOptions, tie: float, report: Callable[[Run], None]
) -> Run:
    """Return the better of a run and its reflection. One that starts lower gets three steps in which to overtake."""
    for ma_filter in ma_filters:
        if (reflected := _reflected_run(ma_filter, run, tie)) and reflected.trace:
            run = reflected
        elif reflected:
            with suppress(Error):
                reflected.iterate(min(3, options.iterations), options.tolerance, report)
                if reflected.point.objective > run.point.objective + tie:
                    run = reflected
    return run


def invertible_run(ma_filter: Filter, best: Run, options: LearnOptions, tie: float) -> Run:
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


def _reflected_run(ma_filter: Filter, run: Run, tie: float, margin: float = 0.0) -> Run | None:
    """Start a run from the invertible equivalent fit. It inherits the trace if it fits at least as well."""
    with suppress(Error, np.linalg.LinAlgError):
        if values := ma_filter.invertible_equivalent(run.point.parameters, margin):
            return run.branch(values, tie)
    return None
