"""Evaluates the arguments of a likelihood node, on their unconstrained scales."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bndsl_compiler.exact.distributions import UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.links import Scale, to_eta
from bndsl_compiler.exact.distributions.validity import valid_eta
from bndsl_compiler.exact.node_scope.linear import (
    linear_predictor,
)
from bndsl_compiler.exact.node_scope.scope import (
    NodeScope,
    States,
    indexed,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import FAMILIES, LINEAR_GAUSSIAN, Link
from bndsl_compiler.ir.network import Case
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters


@np.errstate(all="ignore")
def case_eta(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool = True,
    predictors: Mapping[int, Floats] | None = None,
) -> Eta:
    """Return the arguments of a likelihood on their unconstrained scales, each (*batch), and check them.

    A softmax's logits and an `Ordinal`'s cuts have one more axis. `predictors`, by the number of the argument, stand in
    for its sum of terms, and then nothing is checked.
    """
    name, eta, unknown = case_family(case), [], np.zeros(1, dtype=bool)
    for number, argument in enumerate(case.distribution.arguments):
        multiplier = argument_multiplier(case, reader, needed, parameters, number)
        if predictors and number in predictors:
            value = predictors[number]
        else:
            value = argument_value(scope, case, parameters, states, reader, needed, number)
        if argument.link is Link.SOFTMAX or (name, number) == ("Ordinal", 1):
            eta.append(value * multiplier[:, None] if argument.scale != 1 or argument.factor is not None else value)
        else:
            eta.append(to_eta(_scale(name, number), argument.link, value, multiplier))
            unknown = unknown | np.isnan(value)
    if predictors or name not in UNIVARIATE or name == "Ordinal":
        return eta
    return valid_eta(scope.variable.name, name, eta, reader, needed & ~unknown, case.span)


def argument_value(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool,
    number: int,
) -> Floats:
    """Return an argument before its link and its multiplier: a sum of terms, or a parameter, squared if it is a std."""
    argument = case.distribution.arguments[number]
    if argument.parameter:
        value = indexed(parameters[argument.parameter], argument.indexes, states)
        return value**2 if scope.network.parameters[argument.parameter].kind is Kind.STD else value
    total = linear_predictor(scope, case, parameters, states, reader, needed, number)
    return total if argument.link is Link.SOFTMAX else total[..., 0]


def argument_multiplier(
    case: Case, reader: Reader, needed: Flags | bool, parameters: Parameters | None = None, number: int = 0
) -> Floats:
    """Return the scale times the factor of one of a case's arguments, (rows or 1,)."""
    argument, name = case.distribution.arguments[number], case_family(case)
    if argument.factor is None:
        return np.full(1, argument.scale)
    values = argument.scale * reader.evaluate(argument.factor, case.span, needed, parameters)
    if _scale(name, number) is Scale.REAL:
        return values
    return reader.non_negative(values, argument.factor, case.span, needed, FAMILIES[name].arguments[number].name)


def case_family(case: Case) -> str:
    """Return the key of a case's numerics. A linear Gaussian case of a likelihood node has those of "Normal"."""
    return "Normal" if case.distribution.role is LINEAR_GAUSSIAN else case.distribution.family


def _scale(family: str, number: int) -> Scale:
    return UNIVARIATE[family].scales[number] if family in UNIVARIATE else Scale.REAL
