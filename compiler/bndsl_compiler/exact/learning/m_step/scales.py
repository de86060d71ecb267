"""Decides how each parameter of a likelihood node is maximised: in closed form, or by Newton's method.

Newton's method takes a bare argument on an unconstrained scale, where it is an intercept under a link.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, Link, Support
from bndsl_compiler.ir.network import Distribution, Network, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters

LINKS = {
    Kind.COEFFICIENT: Link.IDENTITY,
    Kind.POSITIVE: Link.LOG,
    Kind.VARIANCE: Link.LOG,
    Kind.STD: Link.LOG,
    Kind.PROBABILITY: Link.LOGIT,
}
HUGE = 1e300  # stands for an infinite logarithm, so that it can be multiplied by 0
# The arguments whose growth without bound leads to another family, which is named.
LIMITING_FAMILIES = {("NegBinomial", "shape"): "Poisson", ("StudentT", "df"): "Gaussian"}
_CEILING, _FLOOR = math.log(1e8), math.log(1e-12)


class Limits(NamedTuple):
    """Where Newton's method stops a parameter whose likelihood rises for ever towards a proper distribution."""

    low: float = -math.inf
    high: float = math.inf


@np.errstate(all="ignore")
def unconstrained(kind: Kind, value: Floats) -> Floats:
    """Return a positive number's log, the log of a variance or a probability's logit."""
    if kind is Kind.COEFFICIENT:
        return value
    logs = np.log(value / (1 - value) if kind is Kind.PROBABILITY else value * value if kind is Kind.STD else value)
    return np.asarray(np.minimum(np.maximum(logs, -HUGE), HUGE))


def constrained(kind: Kind, position: Floats) -> Floats:
    if kind is Kind.PROBABILITY:
        return np.asarray(1 / (1 + np.exp(-position)))
    return position if kind is Kind.COEFFICIENT else np.asarray(np.exp(position / 2 if kind is Kind.STD else position))


def slope(kind: Kind, value: Floats) -> Floats:
    """Return the derivative of `constrained` at a value."""
    if kind is Kind.PROBABILITY:
        return value * (1 - value)
    return np.ones_like(value) if kind is Kind.COEFFICIENT else value / 2 if kind is Kind.STD else value


def in_order(value: Floats, free: Flags) -> Floats:
    """Return values that rise along the last axis. A row that does not gets free entries between its fixed ones."""
    rows, places = value.reshape(-1, value.shape[-1]).copy(), np.arange(value.shape[-1])
    for row, fixed in zip(rows, ~free.reshape(rows.shape), strict=True):
        if (np.diff(row) > 0).all():
            continue
        if fixed.any():
            known = places[fixed]
            row[:] = np.interp(places, known, row[fixed]) + places - np.clip(places, known[0], known[-1])
        else:
            row[:] = np.sort(row) + (places - places.mean()) / 2
    return rows.reshape(value.shape)


def conjugate_parameter(network: Network, distribution: Distribution) -> str:
    """Return a Poisson's bare rate or a Binomial's bare probability, whose maximum has a closed form, or else ""."""
    argument = distribution.arguments[-1]
    if distribution.censoring or not argument.parameter:
        return ""
    found = distribution.family, network.parameters[argument.parameter].kind
    plain = argument.scale == 1 and argument.factor is None
    closed = found == ("Poisson", Kind.POSITIVE) or (found == ("Binomial", Kind.PROBABILITY) and plain)
    return argument.parameter if closed else ""


@lru_cache(maxsize=8)
def scaled_parameters(network: Network) -> Mapping[str, Limits]:
    """Return the learned parameters, other than coefficients, that some use leaves with no closed form."""
    found: dict[str, Limits] = {}
    for cases in network.nodes.values():
        for distribution in (case.distribution for case in cases):
            if distribution.role is not LIKELIHOOD or conjugate_parameter(network, distribution):
                continue
            family = FAMILIES[distribution.family]
            for argument, signature in zip(distribution.arguments, family.arguments, strict=True):
                parameter = network.parameters.get(argument.parameter)
                if not parameter or not parameter.any_free or parameter.kind is Kind.COEFFICIENT:
                    continue
                limits = Limits()
                if (distribution.family, signature.name) in LIMITING_FAMILIES:
                    limits = Limits(high=_CEILING)
                elif parameter.kind is Kind.PROBABILITY:
                    limits = Limits(_FLOOR, -_FLOOR)
                elif family.support is Support.COUNT:
                    limits = Limits(low=_FLOOR if argument.factor is None else 2 * _FLOOR)
                other = found.get(parameter.name, limits)
                found[parameter.name] = Limits(min(limits.low, other.low), max(limits.high, other.high))
    return found


def at_limit(network: Network, parameters: Parameters) -> dict[str, Flags]:
    """Flag the learned entries that have reached one of their `Limits`, in each parameter that has any."""
    found = {}
    for name, limits in scaled_parameters(network).items():
        if limits != Limits():
            position = unconstrained((parameter := network.parameters[name]).kind, parameters[name])
            if (flags := ((position < limits.low + 1) | (position > limits.high - 1)) & parameter.free).any():
                found[name] = np.asarray(flags)
    return found


@lru_cache(maxsize=8)
def learned_bounds(network: Network) -> frozenset[str]:
    """Return the learned parameters of uniform distributions, whose likelihood has no derivative at its maximum."""
    cases = (case for own in network.nodes.values() for case in own if case.distribution.family == "Uniform")
    return frozenset(name for case in cases for name in case_parameters(case) if network.parameters[name].any_free)
