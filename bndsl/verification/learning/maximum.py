"""Checks that a fit is a local maximum of NumPyro's objective."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from bndsl.verification.agreement import MEAN_TOLERANCE
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.rounded import at_nearby_maximum, beyond_rounding
from bndsl.verification.loglik import is_sampled
from bndsl.verification.record import Status, Verdict, finite_or_none
from bndsl_compiler.ir.parameters import Parameters, entry_label
from bndsl_compiler.ir.results import Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_compiler.sampling.posterior.ascent import (
    Ascent,
    from_boundary,
    from_level_pairs,
    from_zero_variances,
    line_search,
    linear_step,
    newton_step,
    tightened_bound,
)
from bndsl_compiler.sampling.posterior.transforms import is_singular
from bndsl_compiler.sampling.summands import LAPLACE
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing

_DEFAULTS = LearnOptions()
_CLOSED_FORM_TOLERANCE = 1e-4  # in standard errors
_NEAR = MEAN_TOLERANCE**2 / 2  # the gain of a step of that many standard errors
_SLOW_EM = 1e3  # EM's remaining gain may be this many times that of its last step


@np.errstate(all="ignore")
def check_maximum(analysis: FitAnalysis, start: Parameters, options: LearnOptions = _DEFAULTS) -> Verdict:
    """Judge the gradient and Hessian, for a fit from the values `start`.

    It disagrees only if a step actually reaches a higher objective. If none does, but some direction could not be
    examined, raise `Unchecked`.
    """
    density = analysis.density
    if density.likelihood.method == LAPLACE and analysis.fit.method is Method.EM:
        raise Unchecked("EM with Laplace's method stops near the maximum of that approximation, and not at it")
    verdict = _judged(analysis, start, options) if density.size else Verdict(Status.AGREE, "no value that can move")
    if verdict.status is not Status.AGREE:
        return verdict
    if (ascent := from_zero_variances(density, start)).gain > _NEAR + analysis.rounding_error:
        return _fault(analysis, options, ascent, "a step away from 0")
    if density.level and (ascent := from_level_pairs(density)).gain > _NEAR + analysis.rounding_error:
        return _fault(analysis, options, ascent, "a step that parts equal values")
    if density.bounds:
        gain, name, index = tightened_bound(density)
        if gain > _NEAR + analysis.rounding_error:
            label = entry_label(density.network.parameters[name], index)
            return Verdict(Status.DISAGREE, f"the fit is not a maximum: moving `{label}` raises it by {gain:.2g}")
    if density.size and (names := density.names(analysis.curvature.unexamined)):
        raise Unchecked(f"the Hessian costs too much, and the maximum in {listing(names)} was sought only uphill")
    declared = density.network.parameters
    singular = (name for name, value in density.origin.items() if is_singular(declared[name], value))
    if names := [name for name in singular if name not in density.of_effects]:
        raise Unchecked(f"the likelihood has no derivatives where {listing(names)} is singular")
    return verdict


def _judged(analysis: FitAnalysis, start: Parameters, options: LearnOptions) -> Verdict:
    """Try a Newton step, then the directions that are not concave, and then steps away from the boundary."""
    density, curvature = analysis.density, analysis.curvature
    iterated = analysis.fit.iterations > 0
    least = _NEAR if iterated else _CLOSED_FORM_TOLERANCE**2 / 2  # the gain that counts as a fault
    least *= 1 + density.size * is_sampled(analysis.fit.approximate)  # each coordinate has a Monte Carlo error
    newton = newton_step(curvature.identified, curvature.gradient)
    predicted = float(newton @ curvature.gradient) / 2
    json = {
        "gradient": finite_or_none(math.sqrt(2 * abs(predicted))),
        "gain": finite_or_none(predicted),
        "saddle": False,
    }

    def fault(ascent: Ascent, step: str, hint: str = "") -> Verdict:
        return replace(_fault(analysis, options, ascent, step, hint), json=json)

    if predicted > least and analysis.is_rounded and (maximum := at_nearby_maximum(analysis)) is not analysis:
        if stray := beyond_rounding(analysis.written, maximum, math.sqrt(2 * least)):
            return replace(_not_a_maximum(analysis, options, stray), json=json)
        # Where the maximum is a ridge, the answer may stand for another of its points, so only the gain can judge it.
        if not any(map(np.any, maximum.unidentified.values())):
            return _judged(maximum, start, options)
    if predicted > least:  # only now is it worth measuring what the rounding of the values explains
        least = (least**0.5 + analysis.rounding_error**0.5) ** 2
    if predicted > least:
        ascent = line_search(density, curvature, newton[None], least)
        json["gain"] = finite_or_none(ascent.gain)
        if ascent.gain > least:
            return fault(ascent, "a Newton step")
    least = max(least, _NEAR)
    hint = "; try other starting values, or more `restarts`" if iterated else ""
    doubtful = np.vstack([subspace.embedded(density.size)[:2] for subspace in curvature.doubtful])
    if (ascent := line_search(density, curvature, np.vstack([doubtful, -doubtful]), least)).gain > least:
        json["saddle"] = True
        return fault(ascent, "a step from this saddle or ridge", hint)
    linear = linear_step(density, curvature)
    if linear @ curvature.gradient > least:
        ascent = line_search(density, curvature, linear[None], least)
        if ascent.gain > least:
            return fault(ascent, "a step along the gradient")
    if (ascent := from_boundary(density, curvature, start)).gain > least:
        return fault(ascent, "a step away from 0", hint)
    return Verdict(Status.AGREE, "a maximum there" if iterated else "a zero gradient", json=json)


def _fault(analysis: FitAnalysis, options: LearnOptions, ascent: Ascent, step: str, hint: str = "") -> Verdict:
    reason = f"{step} raises the objective by {ascent.gain:.2g}, and takes {_largest_move(analysis, ascent)}"
    return _not_a_maximum(analysis, options, reason, hint)


def _not_a_maximum(analysis: FitAnalysis, options: LearnOptions, reason: str, hint: str = "") -> Verdict:
    if analysis.fit.iterations and analysis.density.size and _tolerance_explains(analysis, options):
        return Verdict(Status.INCONCLUSIVE, f"learning stopped short: {reason}; try a lower `tolerance`")
    return Verdict(Status.DISAGREE, f"the fit is not a maximum: {reason}{hint}")


def _tolerance_explains(analysis: FitAnalysis, options: LearnOptions) -> bool:
    """Return whether EM, with a looser tolerance than the default, could have stopped here."""
    curvature, rows = analysis.curvature, analysis.rows.total_weight
    # One step of EM gains at least about this, since complete rows would hold at most this information.
    information = np.maximum(curvature.information, rows * analysis.density.is_log_scale)
    gain = (curvature.gradient**2 / np.where(information > 0, 2 * information, np.inf)).max()
    return options.tolerance > _DEFAULTS.tolerance and gain <= _SLOW_EM * options.tolerance * rows


def _largest_move(analysis: FitAnalysis, ascent: Ascent) -> str:
    """Name the entry that moves furthest, relative to its standard error, with both of its values."""
    density = ascent.density
    scales = analysis.curvature.scales if density is analysis.density else np.ones(density.size)
    alone = np.arange(density.size) == np.abs(ascent.point / scales).argmax()
    (name,) = density.names(alone)
    origin, partly, moved = density.values(np.stack([0 * ascent.point, alone * ascent.point, ascent.point]))[name]
    index = np.unravel_index(np.abs(partly - origin).argmax(), origin.shape)
    before, after = analysis.fit.parameters[name][index], moved[index]
    digits = int(np.clip(3 - np.log10(abs(after - before) / max(abs(before), abs(after), 1e-300)), 4, 15))
    label = entry_label(density.network.parameters[name], tuple(map(int, index)))
    return f"`{label}` from {before:.{digits}g} to {after:.{digits}g}"
