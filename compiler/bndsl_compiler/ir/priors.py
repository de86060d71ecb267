"""The default priors of the Bayesian check and of the generated module, which are weak and free of units.

They shape the posterior alone. They never touch the learned values.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Prior, Structure
from bndsl_compiler.ir.results import Fit

_LIMITLESS = {"StudentT": 0, "NegBinomial": 1}  # the argument's position


def weak_priors(network: Network, fit: Fit) -> dict[str, Prior]:
    """Return a prior for each learned variance or limitless shape that has none. All other default priors are flat.

    In closed form a variance's prior is worth no rows, which makes credible intervals the classical ones. Elsewhere
    the likelihood may not rule out a variance of 0, so the prior is worth one row at the learned value.
    """
    return shape_priors(network) | {
        name: variance_prior(parameter, fit.parameters[name], float(fit.iterations > 0 or bool(parameter.regularizer)))
        for name, parameter in network.parameters.items()
        if parameter.kind.is_variance and parameter.free.any() and not parameter.prior
    }


def limitless_shapes(network: Network) -> set[str]:
    """Return Student's degrees of freedom and negative binomial shapes, whose likelihood levels off as they grow."""
    distributions = (case.distribution for cases in network.nodes.values() for case in cases)
    return {one.arguments[_LIMITLESS[one.family]].parameter for one in distributions if one.family in _LIMITLESS}


def shape_priors(network: Network) -> dict[str, Prior]:
    """Make one over the square root of each limitless shape half normal, since a flat prior gives no posterior."""
    shapes = limitless_shapes(network)
    return {
        name: Prior("InvGamma", (np.full(parameter.shape, 0.5),) * 2)
        for name, parameter in network.parameters.items()
        if name in shapes and parameter.free.any() and not parameter.prior
    }


def is_full_covariance(parameter: Parameter) -> bool:
    """Return whether each of its matrices is either learned in every entry, or not at all."""
    if len(parameter.own_axes) != 2 or parameter.kind is not Kind.VARIANCE or parameter.structure is not Structure.FULL:
        return False
    return bool((parameter.free.all(axis=(-2, -1)) == parameter.free.any(axis=(-2, -1))).all())


def variance_prior(parameter: Parameter, value: Floats, rows: float) -> Prior:
    """Return the conjugate prior that is worth this many rows at `value`. With no rows it is improper."""
    if is_full_covariance(parameter):
        return Prior("InvWishart", (np.full(value.shape[:-2], value.shape[-1] - 1 + rows), rows * value))
    variance = value**2 if parameter.kind is Kind.STD else value
    return Prior("InvGamma", (np.full(value.shape, rows / 2), rows * variance / 2))
