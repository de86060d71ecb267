"""The errors for arguments that define no distribution, or none that floats can hold. Each names its row."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.reading import Reader, first_value
from bndsl_compiler.ir.distributions import FAMILIES
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

_LARGEST_COUNT = 1e15  # floats cannot hold every whole number far above this
_LARGEST = 1e150  # whose square is still a float
_LINK_HINT = "Check the coefficients inside `exp`, and the units of the variables that they multiply."


def valid_eta(name: str, family: str, eta: Eta, reader: Reader, needed: Flags, span: Span | None) -> Eta:
    """Return the arguments of the node `name`, with harmless values in place of invalid ones that are not `needed`."""
    valid = UNIVARIATE[family].valid(eta)
    if valid.all():
        return eta
    if (wrong := ~valid & needed).any():
        problem, hint = _problem(name, family, [first_value(argument, wrong) for argument in eta])
        raise error(problem, span, hint, reader.place(wrong))
    return [np.where(valid, argument, float(number)) for number, argument in enumerate(eta)]


def require_moderate(name: str, family: str, eta: Eta, reader: Reader, needed: Flags | bool, span: Span | None) -> None:
    """Refuse an argument so large that the moments and the samples would overflow."""
    for number, (signature, scale) in enumerate(zip(FAMILIES[family].arguments, NUMERIC[family].scales, strict=True)):
        limit = _LARGEST_COUNT if NUMERIC[family].whole and not number else _LARGEST
        if scale is Scale.LOG and (wrong := (eta[number] >= math.log(limit)) & needed).any():
            problem = f"the {signature.name} of `{name}` overflows: it is above {limit:g}"
            raise error(problem, span, _LINK_HINT, reader.place(wrong))


def require_trials(
    name: str, y: Floats, trials: Floats, reader: Reader, needed: Flags | bool, span: Span | None
) -> None:
    """Refuse a count that is above its number of trials in every state of its row."""
    if not (excess := (y > trials) & needed).any():
        return
    beyond, fitting = (flags.reshape(-1, flags.shape[-1]).any(axis=0) for flags in (excess, ~excess & needed))
    if (wrong := excess & beyond & ~fitting).any():
        problem = f"`{name}` is {first_value(y, wrong):g}, which is more than its {first_value(trials, wrong):g} trials"
        raise error(problem, span, "Correct the count, or the number of trials.", reader.place(wrong))


def _problem(name: str, family: str, eta: list[float]) -> tuple[str, str]:
    """Return a message and a hint for the first argument that is invalid beside harmless others."""
    numerics, hint = UNIVARIATE[family], "Check the parameters and the inputs in this argument."
    if family == "Uniform" and np.isfinite(eta).all():
        return f"the low end of `{name}` is {eta[0]:g}, which is not below its high end, {eta[1]:g}", hint
    for number, (signature, scale) in enumerate(zip(FAMILIES[family].arguments, numerics.scales, strict=True)):
        value, subject = eta[number], f"the {signature.name} of `{name}`"
        if math.isfinite(value) or numerics.valid([np.array(value if i == number else i) for i in range(len(eta))]):
            continue
        if scale is Scale.LOGIT:
            return f"{subject} is not between 0 and 1", "Write it inside `logistic(…)`, or check what multiplies it."
        if scale is Scale.REAL or value == math.inf:
            return f"{subject} overflows", _LINK_HINT
        return f"{subject} is {'negative' if math.isnan(value) else '0, and must be above 0'}", hint
    return f"the number of trials of `{name}` is {eta[0]:g}, which is not a whole number from 0 up", hint
