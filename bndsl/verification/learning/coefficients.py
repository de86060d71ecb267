"""Checks the rest of the coefficient table: the derived parameters, the standard errors and Wald's intervals."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.special import expit, logit, ndtri

from bndsl.verification.agreement import difference
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.learning.delta_method import error_ranges
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.rounded import at_nearby_maximum
from bndsl.verification.loglik import is_sampled
from bndsl.verification.record import Status, Verdict
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Operation
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, entry_label

_ROUNDING = 1e-9  # this and the others are relative
_TOLERANCE, _BY_MONTE_CARLO, _ON_FEWER_ROWS = 0.01, 0.05, 0.15
_WIDEST = 1.25  # the ratio of the ends of a range that is still a check
_CORNERS = 16
_NO_FALL = 1e-3  # of the objective
_SIDES = {"lower": -ndtri(0.975), "upper": ndtri(0.975)}
_DERIVED_KINDS = {"exp": Kind.POSITIVE, "logistic": Kind.PROBABILITY}  # by the outermost function
_UNSETTLED = "NumPyro's Hessian does not settle this standard error"


def check_derived(analysis: FitAnalysis, answer: Answer) -> Verdict:
    """Recompute the derived parameters with the generated module."""
    claims = [(p, part) for p, part in _parts(analysis, answer) if p.formula is not None]
    found = analysis.derived(analysis.fit.parameters) if claims else {}
    for parameter, part in claims:
        claimed, value = part.numbers(parameter.shape), np.asarray(found[parameter.name])
        excess = np.abs(claimed - np.nan_to_num(value, nan=np.inf)) - rounding(claimed) - _ROUNDING * np.abs(claimed)
        if (excess > 0).any() and (wrong := excess > _rounding_error(analysis, parameter, value)).any():
            return _fault("", parameter, wrong, value, claimed)
    return Verdict(None, "")


def check_errors(analysis: FitAnalysis, errors: Answer, intervals: Answer) -> Verdict:
    """Compare the standard errors with the inverse of NumPyro's Hessian, and the intervals with those."""
    if not (errors.has_number or intervals.has_number):
        return Verdict(None, "")
    fault = next(_faults(analysis, analysis, errors, intervals), None)
    if fault and analysis.is_rounded:
        fault = next(_faults(analysis, at_nearby_maximum(analysis), errors, intervals), None)
    return fault or Verdict(None, "")


def _faults(analysis: FitAnalysis, maximum: FitAnalysis, errors: Answer, intervals: Answer) -> Iterator[Verdict]:
    ranges = error_ranges(maximum) if maximum.density.size else {}
    sampled = bool(ranges) and maximum.samples_the_hessian
    tolerance = _ON_FEWER_ROWS if sampled else _BY_MONTE_CARLO if is_sampled(analysis.fit.approximate) else _TOLERANCE
    for parameter in {p.name: p for part in (errors, intervals) for p, _ in _parts(analysis, part)}.values():
        name, shape = parameter.name, parameter.shape
        least, most = ranges.get(name, (np.zeros(shape),) * 2)
        claimed = errors[name].numbers(shape)
        ends = {side: intervals[name][side].numbers(shape) for side in _SIDES}
        low, high = least * (1 - tolerance), most * (1 + tolerance)
        wrong = (claimed + rounding(claimed) < low) | (claimed - rounding(claimed) > high)
        stated = np.isfinite([claimed, *ends.values()]).any(axis=0)
        unsettled = wrong.any() and (sampled or _is_undetermined(maximum, parameter))
        doubtful = stated & ((most > _WIDEST * least) | (wrong & unsettled))
        if (wrong & ~doubtful).any():
            yield _fault("the standard error of ", parameter, wrong & ~doubtful, most, claimed)
        if doubtful.any():
            for part in (errors[name], intervals[name]):
                part.unchecked(_UNSETTLED)
        # An interval must follow from the answer's own standard error, where it gives one.
        low = np.where(np.isnan(claimed), low, claimed - rounding(claimed))
        high = np.where(np.isnan(claimed), high, claimed + rounding(claimed))
        value = np.asarray(analysis.fit.parameters[name])
        nearby = value, value - rounding(value), value + rounding(value), np.asarray(maximum.fit.parameters[name])
        for side, end in ends.items():
            possible = [_wald_end(parameter, *pair, _SIDES[side]) for pair in product(nearby, (low, high))]
            slack = rounding(end) + _ROUNDING * (np.abs(end) + np.abs(value))
            inside = (end >= np.fmin.reduce(possible) - slack) & (end <= np.fmax.reduce(possible) + slack)
            if (wrong := np.isfinite(end) & ~inside & ~(doubtful & np.isnan(claimed))).any():
                expected = _wald_end(parameter, value, (low + high) / 2, _SIDES[side])
                yield _fault(f"the {side} end of the interval of ", parameter, wrong, expected, end)


def _wald_end(parameter: Parameter, value: Floats, error: Floats, z: float) -> Floats:
    """Move by `z` standard errors: of its log odds for a probability, and of its logarithm for a positive number."""
    kind, formula = parameter.kind, parameter.formula
    if formula is not None:
        kind = _DERIVED_KINDS.get(formula.operator if isinstance(formula, Operation) else "", Kind.COEFFICIENT)
    if kind is Kind.COEFFICIENT:
        return value + z * error
    if kind.is_probability:
        return np.asarray(expit(logit(value) + z * error / (value * (1 - value))))
    diagonal = np.eye(value.shape[-1], dtype=bool) if kind is Kind.VARIANCE and parameter.own_axes else True
    return np.where(diagonal, np.exp(np.log(value) + z * error / value), value + z * error)


def _is_undetermined(analysis: FitAnalysis, parameter: Parameter) -> bool:
    """Return whether a ridge or a boundary involves the parameter, so that two measures of the Hessian may differ."""
    if not (density := analysis.density).size:
        return False
    sources = with_sources(analysis.network.parameters, [parameter.name]) & density.transforms.keys()
    curvature, blocks = analysis.curvature, {density.block_of[name] for name in sources}
    near_boundary = curvature.uninformed & (curvature.information > 1e-6)
    if any(curvature.flat[k].directions.size or near_boundary[density.blocks[k]].any() for k in blocks):
        return True
    # A coefficient on its way to infinity loses nothing over a standard error, which would usually cost a half.
    tried = density.is_of_kind(Kind.COEFFICIENT) & density.is_named(sources) & ~curvature.uninformed
    if not len(steps := (np.flatnonzero(tried)[:, None] == np.arange(density.size)) * curvature.scales):
        return False
    falls = curvature.objective - density.at(np.vstack([steps, -steps]), posterior=False).values
    return bool((np.abs(falls.sum(axis=1)) < _NO_FALL).any())


def _rounding_error(analysis: FitAnalysis, parameter: Parameter, value: Floats) -> Floats:
    """Return how far the rounding of the values that it reads can move a derived parameter."""
    rng, values, changes = np.random.default_rng(0), analysis.fit.parameters, []
    learned = {name: own for name, own in values.items() if analysis.network.parameters[name].any_free}
    for _ in range(_CORNERS):
        slack = {name: rounding(own) + 1e-13 * np.abs(own) for name, own in learned.items()}
        moved = {name: own + slack[name] * rng.choice([-1, 1], np.shape(own)) for name, own in learned.items()}
        changes.append(np.abs(analysis.derived({**values, **moved})[parameter.name] - value))
    return np.asarray(2 * np.nan_to_num(changes).max(axis=0))


def _parts(analysis: FitAnalysis, answer: Answer) -> list[tuple[Parameter, Answer]]:
    declared = analysis.network.parameters
    return [(declared[name], part) for name, part in answer.items() if name in declared and not declared[name].literal]


def _fault(what: str, parameter: Parameter, wrong: Flags, found: Floats, claimed: Floats) -> Verdict:
    index = tuple(map(int, np.argwhere(wrong)[0]))
    both = difference(float(found[index]), float(claimed[index]))
    return Verdict(Status.DISAGREE, f"{what}`{entry_label(parameter, index)}` is {both}")
