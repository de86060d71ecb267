"""The check of the point: NumPyro's log likelihood equals ours, and it finds no higher ground nearby."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bndsl.verdict.learning_exact import strict
from bndsl.verdict.record import Status, Verdict
from bndsl.verdict.rule import MEAN_TOLERANCE
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_compiler.sampling.posterior.curvature import Peak

_LOGLIK_TOLERANCE = 1e-9  # of the log likelihood's size, or of the number of rows
_MOST_ROUNDING = 1e-3  # for each row
_GRADIENT_TOLERANCE = 1e-4  # in standard errors
_NEAR = MEAN_TOLERANCE**2 / 2  # the gain of a step of that many standard errors
_SLOW_EM = 1e3  # how many of its last steps EM may have had left to climb


def check_loglik(
    function: Callable[[Parameters, np.random.Generator | None], float], values: Parameters, exact: float, rows: float
) -> Verdict:
    found = function(values, None)
    json = {"point": {"loglik": strict(found)}}
    if math.isnan(found):
        return Verdict(Status.INCONCLUSIVE, "NumPyro's log likelihood is not a number", json=json)
    rounding = 0.0
    if math.isfinite(found) and math.isfinite(exact):
        rng, tolerance = np.random.default_rng(0), _LOGLIK_TOLERANCE * max(abs(found), rows)
        equal = abs(found - exact) <= tolerance
        if not equal:  # values far from 0, for their spread, leave both engines fewer digits
            rounding = 10 * max(abs(function(values, rng) - found) for _ in range(4))
            equal = abs(found - exact) <= tolerance + rounding
    else:
        equal = found == exact
    both = f"{found:.12g} in NumPyro and {exact:.12g} in the exact engine"
    if not equal:
        return Verdict(Status.DISAGREE, f"the log likelihood is {both}", json=json)
    if rounding > _MOST_ROUNDING * rows:
        return Verdict(Status.INCONCLUSIVE, f"the log likelihood is {both}, and rounding could explain that", json=json)
    return Verdict(Status.AGREE, "NumPyro finds the same log likelihood", json=json)


def check_peak(peak: Peak, fit: Fit, rows: float) -> Verdict:
    """Nothing disagrees unless a step has really reached a higher objective."""
    gradient = math.sqrt(2 * peak.predicted)
    json = {"gradient": strict(gradient), "gain": strict(peak.gain), "saddle": peak.saddle_gain > _NEAR}
    gain, newton = min(peak.gain, peak.predicted), f"a Newton step raises the objective by {peak.gain:.2g}"
    if not fit.iterations:
        if gain > _GRADIENT_TOLERANCE**2 / 2:
            return Verdict(Status.DISAGREE, f"the whitened gradient is {gradient:.2g}, and {newton}", json=json)
        return Verdict(Status.AGREE, "a zero gradient", json=json)
    last_step = abs(fit.trace[-1] - fit.trace[-2]) if len(fit.trace) > 1 else 0.0
    explained = _SLOW_EM * max(last_step, LearnOptions().tolerance * rows)
    if min(gain, peak.least_em_gain) > explained:
        return Verdict(Status.DISAGREE, f"learning is said to have converged, but {newton}", json=json)
    if peak.saddle_gain > _NEAR:
        status = Status.DISAGREE if peak.saddle_gain > explained and gain < _NEAR else Status.INCONCLUSIVE
        reason = f"the fit is at a saddle, from which a step raises the objective by {peak.saddle_gain:.2g}"
        return Verdict(status, f"{reason}; try other starting values, or more `restarts`", json=json)
    if gain > _NEAR:
        return Verdict(Status.INCONCLUSIVE, f"learning stopped short: {newton}; try a lower `tolerance`", json=json)
    return Verdict(Status.AGREE, "a maximum there" if peak.whole else "no way up from there", json=json)
