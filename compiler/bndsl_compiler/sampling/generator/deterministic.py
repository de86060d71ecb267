"""Finds the nodes that their parents determine. As sample sites, they would keep MCMC from moving those parents."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum

import numpy as np

from bndsl_compiler.ir.distributions import GIVEN, TABLE
from bndsl_compiler.ir.network import Distribution, Network
from bndsl_compiler.ir.parameters import Kind, Parameters


class Determined(Enum):
    ALWAYS = "always"
    SOMETIMES = "sometimes"  # in some cases or directions, or by values that the module's caller may replace


def determined_nodes(network: Network, parameters: Parameters) -> dict[str, Determined]:
    found = {}
    for name, cases in network.nodes.items():
        if network.variables[name].discrete and not network.parents[name]:
            continue
        kinds = {_of(c.distribution, network, parameters) for c in cases if c.distribution.role is not GIVEN}
        if any(kinds):
            found[name] = Determined.ALWAYS if kinds == {Determined.ALWAYS} else Determined.SOMETIMES
    return found


def random_sources(network: Network, determined: Mapping[str, Determined], name: str) -> list[str]:
    """Return the nearest ancestors that are random."""
    reached = list(network.parents[name])
    for parent in reached:
        if determined.get(parent) is Determined.ALWAYS:
            reached += [other for other in network.parents[parent] if other not in reached]
    return [other for other in reached if other in network.nodes and determined.get(other) is not Determined.ALWAYS]


def _of(distribution: Distribution, network: Network, parameters: Parameters) -> Determined | None:
    if distribution.family == "Within":
        return Determined.ALWAYS
    if distribution.role is not TABLE and distribution.family not in ("N", "Normal"):
        return None
    argument = distribution.arguments[-1]
    if argument.parameter not in parameters:
        return None
    parameter, values = network.parameters[argument.parameter], np.asarray(parameters[argument.parameter])
    if distribution.role is TABLE:
        everywhere = somewhere = np.isin(argument.scale * values, (0, 1)).all()
    elif parameter.kind is not Kind.STD and len(parameter.own_axes) == 2 and np.isfinite(values).all():
        scales = np.sqrt(np.abs(np.diagonal(values, axis1=-2, axis2=-1)))
        products = scales[..., None] * scales[..., None, :]
        ranks = np.linalg.matrix_rank(values / np.where(products > 0, products, 1))
        everywhere, somewhere = (ranks == 0).all(), (ranks < values.shape[-1]).any()
    else:
        variances = np.diagonal(values, axis1=-2, axis2=-1) if len(parameter.own_axes) == 2 else values
        everywhere, somewhere = (variances == 0).all(), (variances == 0).any()
    if everywhere and parameter.literal and parameter.formula is None:
        return Determined.ALWAYS
    return Determined.SOMETIMES if somewhere else None
