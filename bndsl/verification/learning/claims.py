"""Reads a fit from the entry of `learn`, and checks the constraints on its parameters. It does not import JAX."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bndsl.verification.answer import Answer, rounding
from bndsl.verification.problem import Problem
from bndsl_compiler.exact.learning.api import source_of
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters, Structure, entry_label
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions

_ROUNDING = 1e-9  # relative


def claimed_fit(problem: Problem, answer: Answer, options: LearnOptions | None = None) -> Fit:
    """Return the fit that an entry states. Values that meet a constraint but for their rounding are made to meet it.

    `options` are those of the fit, if the step is not `learn` itself.
    """
    reml = (options or problem.step.options).reml
    network, given = problem.model.network, problem.model.program.parameters
    values = claimed_values(network, given, answer["parameters"])
    if not broken_constraint(network, given, values):
        for name, parameter in network.parameters.items():
            free, value = parameter.free, np.where(parameter.free, values[name], given[name])
            if parameter.kind is Kind.PROBABILITIES:
                learned, known = ((value * flags).sum(-1, keepdims=True) for flags in (free, ~free))
                rounded = free & (learned > 0) & (np.abs(learned + known - 1) > 1e-13)
                value = np.where(rounded, value * (1 - known) / (learned + (learned == 0)), value)
            values[name] = value
        values = dict(with_derived(network.parameters, values))
    if not isinstance(converged := answer["converged"].value, bool | np.bool_ | None):
        raise answer["converged"].malformed("true or false")
    if answer["iterations"]:
        iterations = int(answer["iterations"].number())
    else:  # only whether there were any matters, and complete data needs none
        data = None if network.grouped or reml else problem.data
        iterations = int(data is None or source_of(data.source).complete(network) is None)
    approximate = str(answer["approximate"].value or "")
    converged = converged is None or bool(converged)
    loglik, restricted = answer["loglik"].number(), np.nan if reml else None
    method = next((one for one in Method if one == answer["method"].value), Method.EM)
    return Fit(
        values, loglik, iterations, converged, approximate=approximate, method=method, restricted_loglik=restricted
    )


def claimed_values(network: Network, given: Parameters, answer: Answer) -> dict[str, Floats]:
    """Read a value for each parameter. Only the entries that the model fixes may be left out."""
    values = dict(given)
    cases = (case for cases in network.nodes.values() for case in cases)
    used = with_sources(network.parameters, (name for case in cases for name in case_parameters(case)))
    for name, parameter in network.parameters.items():
        if not parameter.literal and parameter.formula is None:
            found = answer[name].numbers(parameter.shape)
            if name in used and (np.isnan(found) & parameter.free).any():
                raise answer[name].malformed("given, with a number for each entry that is learned")
            values[name] = np.where(np.isnan(found), given[name], found)
    return values


def broken_constraint(network: Network, given: Parameters, values: Parameters) -> str:
    """Return a clause on the first constraint of the model that `values` break, or an empty string."""
    for name, parameter in network.parameters.items():
        for broken, expected, why in _constraints(parameter, given[name], values[name]):
            if broken.any():
                index = tuple(np.argwhere(broken)[0])
                wanted = "" if expected is None else f" {np.broadcast_to(expected, broken.shape)[index]:.12g}"
                return f"`{entry_label(parameter, index)}` is {values[name][index]:.12g}, but {why}{wanted}"
    return ""


def _constraints(parameter: Parameter, given: Floats, value: Floats) -> Iterator[tuple[Flags, Floats | None, str]]:
    """Yield the entries that break each constraint, the values that it implies, and words that lead up to them."""
    if parameter.formula is not None:
        return
    free, slack = parameter.free, rounding(value) + _ROUNDING * np.abs(value)

    def equal(flags: Flags, expected: Floats, why: str, allowed: Floats = slack) -> tuple[Flags, Floats, str]:
        return np.asarray(flags & (np.abs(value - expected) > allowed)), expected, why

    yield equal(~free, given, "the model fixes it at")
    if parameter.tied:
        yield equal(free, value[(0,) * len(parameter.indexes)], "it is tied to")
    if parameter.ordered:
        before = np.maximum.accumulate(value - slack, axis=-1)
        yield np.asarray(value + slack < before), np.maximum.accumulate(value, axis=-1), "it is ordered, and follows"
    matrix = parameter.kind is Kind.VARIANCE and len(parameter.own_axes) == 2
    diagonal = np.eye(value.shape[-1], dtype=bool) if matrix else np.ones((), dtype=bool)
    if parameter.kind is not Kind.COEFFICIENT:
        yield np.asarray(diagonal & (value < 0)), None, "it cannot be negative"
    if parameter.kind is Kind.PROBABILITY:
        yield np.asarray(value > 1), None, "a probability is at most 1"
    if parameter.kind is Kind.PROBABILITIES:
        rest = 1 + value - value.sum(-1, keepdims=True)
        yield equal(free, rest, "the other probabilities of its row leave", slack.sum(-1, keepdims=True))
    if parameter.structure is Structure.SPHERICAL and parameter.own_axes:
        first = value[..., :1, :1] if matrix else value[..., :1]
        yield equal(free & diagonal, first, "it is spherical, and its first variance is")
    if matrix and parameter.structure is not Structure.FULL:
        yield equal(free & ~diagonal, np.zeros(()), "off the diagonal it must be")
    if matrix and np.isfinite(value).all():
        scales = np.sqrt(np.abs(value.diagonal(axis1=-2, axis2=-1)))
        scales = np.where(scales > 0, scales, 1)
        products = scales[..., :, None] * scales[..., None, :]
        yield equal(free, value.mT, "by symmetry it must be", slack + _ROUNDING * products)
        allowed = 2 * (slack / products).sum(axis=(-2, -1))
        indefinite = np.linalg.eigvalsh(value / products)[..., 0] < -allowed
        yield free & ~diagonal & indefinite[..., None, None], None, "the matrix is not positive semidefinite"
