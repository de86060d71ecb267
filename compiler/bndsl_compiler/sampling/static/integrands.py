"""The density of nodes that share missing numbers and are not all linear Gaussian, as a function of those numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN, Link, Support
from bndsl_compiler.ir.network import Case, Network, Term, Variable
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.densities import alternatives, log_density, log_state_probability
from bndsl_compiler.sampling.static.factorisation import FactorSpec, observed_mask
from bndsl_compiler.sampling.static.quadrature import MOST_DIMENSIONS, Integrand
from bndsl_compiler.sampling.summands import Arrays
from bndsl_compiler.sampling.unchecked import Unchecked

_ABRUPT = ("Within", "Uniform")  # their densities jump, which defeats the rule
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def with_dimensions(network: Network, spec: FactorSpec, parts: Iterable[Rows]) -> FactorSpec:
    """Add the most numbers that one row misses, and the most directions in which its density is not Gaussian."""
    for name in spec.nodes:
        jumps = any(case.distribution.family in _ABRUPT for case in network.nodes[name])
        if jumps or (name in spec.integrated and network.variables[name].is_count):
            missing = next(one for one in (name, *network.parents[name]) if one in spec.integrated)
            raise Unchecked(f"NumPyro cannot integrate over the missing values of `{missing}`")
    counts = (np.vstack([~observed_mask(network, rows, name) for name in spec.integrated]).sum(0) for rows in parts)
    dimensions = size = max(int(count.max(initial=1)) for count in counts)
    if _is_linear(network, spec.integrated):
        others = [network.nodes[name] for name in spec.nodes if not _is_linear(network, [name])]
        predictors = sum(
            max(_predictors(network, spec, name, case) for case in network.nodes[name]) for name in spec.nodes
        )
        terms = (term for cases in others for case in cases for term in case.distribution.terms)
        read = {term.parent.name for term in terms if term.parent and _reads(spec, term)}
        dimensions = max(1, min(size, predictors, sum(network.variables[name].size for name in read)))
    if dimensions > MOST_DIMENSIONS:
        raise Unchecked(f"NumPyro would take too long to integrate over {dimensions} missing numbers in a row")
    return replace(spec, size=size, dimensions=dimensions)


def _is_linear(network: Network, names: Iterable[str]) -> bool:
    return all(case.distribution.role is LINEAR_GAUSSIAN for name in names for case in network.nodes[name])


def _reads(spec: FactorSpec, term: Term) -> bool:
    return bool(term.parent and term.parent.name in spec.integrated)


def _predictors(network: Network, spec: FactorSpec, name: str, case: Case) -> int:
    """Count the sums of terms through which a line that is not linear Gaussian reads the missing numbers."""
    if case.distribution.role is LINEAR_GAUSSIAN:
        return 0
    reading = (one for one in case.distribution.arguments if any(_reads(spec, term) for term in one.terms))
    return sum(network.variables[name].size - 1 if one.link is Link.SOFTMAX else 1 for one in reading)


def integrand(
    local: Network, spec: FactorSpec, run: Callable[..., None], values: Arrays, is_observed: Arrays
) -> Integrand:
    """Return the integrand for one row. The row's missing numbers take the first coordinates, in order.

    A missing linear Gaussian is its mean plus noise. Any coordinates that are left over are standard normal.
    """
    seen = {name: is_observed.get(name, np.zeros(local.variables[name].size, bool)) for name in spec.integrated}
    ends = np.cumsum([local.variables[name].size for name in spec.integrated])
    missing = ~jnp.hstack(list(seen.values()))
    placing = missing[:, None] & (jnp.cumsum(missing)[:, None] - 1 == np.arange(spec.size))
    all_linear = _is_linear(local, spec.integrated)

    def at(point: Array) -> Array:
        noise = dict(zip(spec.integrated, jnp.split((placing * point).sum(axis=1), ends[:-1]), strict=True))
        quadratic, rest = [], []

        def choose(name: str, distribution: Any) -> Array:
            variable, value = local.variables[name], values[name]
            if variable.discrete:
                rest.append(jnp.where(value < 0, 0, log_state_probability(distribution, value)))
                return jnp.maximum(value, 0)
            observed = is_observed.get(name, np.zeros(variable.size, bool))
            if _is_linear(local, [name]):
                value, logs = _gaussian(distribution, value, observed, noise.get(name))
                (quadratic if all_linear else rest).append(logs)
            elif name in noise:
                drawn, log_jacobian = _unconstrained(variable, distribution, noise[name][0])
                value = jnp.where(observed, value, drawn)
                rest.append(log_density(distribution, value[0]) + jnp.where(observed[0], 0, log_jacobian))
            else:
                rest.append(jnp.where(observed[0], log_density(distribution, value[0]), 0))
            return value if variable.components else value[0]

        run(choose)
        quadratic.append(jnp.where(placing.any(axis=0), 0, -(point**2) / 2 - _LOG_SQRT_2PI).sum())
        return jnp.stack([sum([*quadratic, *rest]), sum(rest)])

    return at


def _gaussian(distribution: Any, value: Array, observed: Array, noise: Array | None) -> tuple[Array, Array]:
    """Return the components, and the log density of the observed ones and of the noise that makes the others.

    A node with no `noise` is missing only where nothing reads it.
    """
    is_vector = isinstance(distribution, dist.MultivariateNormal)
    mean = distribution.loc + jnp.zeros(len(value))
    cov_sqrt = distribution.scale_tril if is_vector else jnp.reshape(distribution.scale, (1, 1))
    components, logs = [], jnp.zeros(())
    for k in range(len(value)):
        std = jnp.where(observed[k], cov_sqrt[k, k], 1)
        score = jnp.where(observed[k], (value[k] - mean[k]) / std, 0 if noise is None else noise[k])
        mean += cov_sqrt[:, k] * score
        components.append(jnp.where(observed[k], value[k], mean[k]))
        logs -= score**2 / 2 + jnp.log(std) + (observed[k] | (noise is not None)) * _LOG_SQRT_2PI
    return jnp.stack(components), logs


def _unconstrained(variable: Variable, distribution: Any, coordinate: Array) -> tuple[Array, Array]:
    """Map a coordinate onto the variable's support, roughly in standard units. Return the log Jacobian too."""
    first = jax.lax.stop_gradient(next(alternatives(distribution)).distribution)
    if variable.support is Support.UNIT:
        return jax.nn.sigmoid(coordinate), jax.nn.log_sigmoid(coordinate) + jax.nn.log_sigmoid(-coordinate)
    if variable.support is Support.REAL:
        centre, scale = (
            (first.loc, first.scale) if isinstance(first, dist.Normal | dist.StudentT) else (first.mean,) * 2
        )
        return centre + scale * coordinate, jnp.log(scale)
    centre, scale = (first.loc, first.scale) if isinstance(first, dist.LogNormal) else (jnp.log(first.mean), 1.0)
    return jnp.exp(centre + scale * coordinate), centre + scale * coordinate + jnp.log(scale)
