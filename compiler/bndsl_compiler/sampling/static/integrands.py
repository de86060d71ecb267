"""The density of nodes that share missing numbers and are not all linear Gaussian, as a function of those numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN, Link, Support
from bndsl_compiler.ir.network import Case, Network, Variable
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.densities import alternatives, log_density, log_state_probability
from bndsl_compiler.sampling.executables import padded_size
from bndsl_compiler.sampling.static.factorisation import FactorSpec, observed_mask
from bndsl_compiler.sampling.static.quadrature import MOST_DIMENSIONS, Integrand, log_integral
from bndsl_compiler.sampling.summands import IMPOSSIBLE, Arrays
from bndsl_compiler.sampling.unchecked import Unchecked

_ABRUPT = ("Within", "Uniform")  # their densities jump, which defeats the rule
_UNSEEN_COUNT, _SHORTENED = 40, 0.8
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def with_dimensions(network: Network, spec: FactorSpec, parts: Iterable[Rows]) -> FactorSpec:
    """Size the sums over the counts, and the grid over the directions in which a row's density is not Gaussian."""
    for name in spec.nodes:
        if any(case.distribution.family in _ABRUPT for case in network.nodes[name]):
            missing = next(one for one in (name, *network.parents[name]) if one in spec.integrated)
            raise Unchecked(f"NumPyro cannot integrate over the missing values of `{missing}`, as a density jumps")
    largest = {name: 0.0 for name in spec.integrated if network.variables[name].is_count}
    continuous, size = [name for name in spec.integrated if name not in largest], 0
    for rows in parts:
        size = max(size, int(np.max(sum((~observed_mask(network, rows, name)).sum(0) for name in continuous))))
        for name in largest:
            largest[name] = np.fmax.reduce(rows.columns.get(name, _UNSEEN_COUNT), axis=None, initial=largest[name])
    counts = tuple((name, padded_size(int(2 * value + _UNSEEN_COUNT))) for name, value in largest.items())
    dimensions = size
    if size and _is_linear(network, continuous):
        cases = [(name, case) for name in spec.nodes for case in network.nodes[name] if not _is_linear(network, [name])]
        predictors: dict[str, int] = {}
        for name, case in cases:
            predictors[name] = max(predictors.get(name, 0), _predictors(network, name, case, continuous))
        read = {term.parent.name for _, case in cases for term in case.distribution.terms if term.parent}
        components = sum(network.variables[name].size for name in read.intersection(continuous))
        dimensions = max(1, min(size, sum(predictors.values()), components))
    if dimensions > MOST_DIMENSIONS:
        raise Unchecked(f"NumPyro would take too long to integrate over {dimensions} missing numbers in a row")
    return replace(spec, counts=counts, size=size, dimensions=dimensions)


def log_marginal(
    local: Network, spec: FactorSpec, run: Callable[..., None], values: Arrays, is_observed: Arrays, shift: Array
) -> Array:
    """Return one row's log density, with its missing numbers integrated or summed out.

    A `shift` of the grid also cuts the sums short, so that the change shows whether they were long enough.
    """

    def integrated(values: Arrays, is_observed: Arrays) -> Array:
        function = _integrand(local, spec, run, values, is_observed)
        return log_integral(function, spec.size, spec.dimensions, shift) if spec.size else function(jnp.zeros(0))[0]

    def given_counts(counts: Array) -> Array:
        filled, skipped = dict(values), jnp.array(False)
        for (name, length), count in zip(spec.counts, counts, strict=True):
            observed = is_observed.get(name, np.zeros(1, bool))
            filled[name] = jnp.where(observed, values[name], count)
            skipped |= jnp.where(observed[0], count > 0, (count > _SHORTENED * length) & shift.any())
        known = {name: np.ones(1, bool) for name, _ in spec.counts}
        return jnp.where(skipped, 2 * IMPOSSIBLE, integrated(filled, {**is_observed, **known}))

    if not spec.counts:
        return integrated(values, is_observed)
    combinations = np.indices([length for _, length in spec.counts], float).reshape(len(spec.counts), -1).T
    return jax.nn.logsumexp(jax.vmap(given_counts)(combinations))


def _is_linear(network: Network, names: Iterable[str]) -> bool:
    return all(case.distribution.role is LINEAR_GAUSSIAN for name in names for case in network.nodes[name])


def _predictors(network: Network, name: str, case: Case, missing: Collection[str]) -> int:
    """Count the sums of terms through which a line reads the missing numbers."""
    return sum(
        network.variables[name].size - 1 if argument.link is Link.SOFTMAX else 1
        for argument in case.distribution.arguments
        if any(term.parent and term.parent.name in missing for term in argument.terms)
    )


def _integrand(
    local: Network, spec: FactorSpec, run: Callable[..., None], values: Arrays, is_observed: Arrays
) -> Integrand:
    """Return the integrand for one row. The row's missing numbers take the first coordinates, in order.

    A missing linear Gaussian is its mean plus noise. Any coordinates that are left over are standard normal.
    """
    seen = [is_observed.get(name, np.zeros(local.variables[name].size, bool)) for name in spec.continuous]
    missing = ~jnp.hstack([np.zeros(0, bool), *seen])
    placing = missing[:, None] & (jnp.cumsum(missing)[:, None] - 1 == np.arange(spec.size))
    all_linear = _is_linear(local, spec.continuous)

    def at(point: Array) -> Array:
        pieces = jnp.split((placing * point).sum(axis=1), np.cumsum([len(own) for own in seen], dtype=int))
        noise = dict(zip(spec.continuous, pieces, strict=False))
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
        return jnp.stack([sum([*quadratic, *rest]), sum(rest, 0.0)])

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
