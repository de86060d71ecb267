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
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_compiler.sampling.densities import alternatives, censored_side, log_density, log_state_probability
from bndsl_compiler.sampling.executables import padded_size
from bndsl_compiler.sampling.static.factorisation import FactorSpec, observed_mask
from bndsl_compiler.sampling.static.quadrature import MOST_DIMENSIONS, Integrand, log_integral
from bndsl_compiler.sampling.summands import IMPOSSIBLE, Arrays
from bndsl_compiler.sampling.unchecked import Unchecked

ABRUPT = ("Within", "Uniform")  # their densities jump, which defeats the rule
_UNSEEN_COUNT = 40  # a sum runs to at least this, plus twice the largest count in the rows
_SHORTENED = 0.8
_TRANSFORMS = {
    Support.REAL: dist.transforms.IdentityTransform(),
    Support.POSITIVE: dist.transforms.ExpTransform(),
    Support.NON_NEGATIVE: dist.transforms.ExpTransform(),
    Support.UNIT: dist.transforms.SigmoidTransform(),
}
LOG_SQRT_2PI = math.log(2 * math.pi) / 2


def with_dimensions(network: Network, spec: FactorSpec, parts: Iterable[Rows]) -> FactorSpec:
    """Size the sums over the counts, and the grid over the directions in which a row's density is not Gaussian."""
    for name in spec.nodes:
        if any(case.distribution.family in ABRUPT for case in network.nodes[name]):
            missing = next(one for one in (name, *network.parents[name]) if one in spec.integrated)
            raise Unchecked(f"NumPyro cannot integrate over the missing values of `{missing}`, as a density jumps")
    largest = {name: 0.0 for name in spec.integrated if network.variables[name].is_count}
    continuous, size = [name for name in spec.integrated if name not in largest], 0
    for rows in parts:
        masks = (~observed_mask(network, rows, name) | bool(censoring_of(network, name)) for name in continuous)
        size = max(size, int(np.max(sum(flags.sum(axis=0) for flags in masks))))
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
    local: Network, spec: FactorSpec, run: Callable[..., None], values: Arrays, is_observed: Arrays, shifts: Array
) -> Array:
    """Return one row's log density, with its missing numbers integrated or summed out.

    To shift the grid's first copy also cuts the sums short, so that the change shows whether they were long enough.
    """

    def given(counts: Any) -> Array:
        function = _integrand(local, spec, run, values, is_observed, dict(zip(dict(spec.counts), counts, strict=True)))
        return log_integral(function, spec.size, spec.dimensions, shifts) if spec.size else function(jnp.zeros(0))[0]

    if not (lengths := [length for _, length in spec.counts]):
        return given(jnp.zeros(0))
    combinations = np.indices(lengths, float).reshape(len(lengths), -1).T
    left_out = (combinations > _SHORTENED * np.array(lengths)).any(axis=1) & shifts[0].any()
    return jax.nn.logsumexp(jnp.where(left_out, IMPOSSIBLE, jax.vmap(given)(combinations)))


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
    local: Network, spec: FactorSpec, run: Callable[..., None], values: Arrays, is_observed: Arrays, counts: Arrays
) -> Integrand:
    """Return the integrand for one row. The row's missing numbers take the first coordinates, in order.

    A missing linear Gaussian is its mean plus noise. A node that can be censored always takes a coordinate. Any that
    are not used are standard normal.
    """
    seen = [is_observed.get(name, np.zeros(local.variables[name].size, bool)) for name in spec.continuous]
    seen = [own & (not censoring_of(local, name)) for name, own in zip(spec.continuous, seen, strict=True)]
    missing = ~jnp.hstack([np.zeros(0, bool), *seen])
    placing = missing[:, None] & (jnp.cumsum(missing)[:, None] - 1 == np.arange(spec.size))
    all_linear = _is_linear(local, spec.continuous)

    def at(point: Array) -> Array:
        pieces = jnp.split((placing * point).sum(axis=1), np.cumsum([len(own) for own in seen], dtype=int))
        noise = dict(zip(spec.continuous, pieces, strict=False))
        quadratic: list[Array] = []
        rest: list[Array] = []

        def choose(name: str, distribution: Any) -> Array:
            variable, value = local.variables[name], values[name]
            if variable.discrete:
                rest.append(jnp.where(value < 0, 0, log_state_probability(distribution, value)))
                return jnp.maximum(value, 0)
            observed = is_observed.get(name, np.zeros(variable.size, bool))
            if _is_linear(local, [name]):
                value, logs = gaussian_components(distribution, value, observed, noise.get(name))
                (quadratic if all_linear else rest).append(logs)
            elif name in spec.integrated:
                side = censored_side(distribution) * observed[0]
                is_exact = observed[0] & (side == 0)
                if name in counts:
                    drawn, allowed = counts[name], side * (counts[name] - value[0]) >= 0
                    log_weight = jnp.where(jnp.where(is_exact, drawn == 0, allowed), 0, IMPOSSIBLE)
                else:
                    (own,) = noise[name]
                    drawn, log_jacobian = on_support(variable, distribution, own, value[0], side)
                    unused = -(own**2) / 2 - LOG_SQRT_2PI if censoring_of(local, name) else 0
                    log_weight = jnp.where(is_exact, unused, log_jacobian)
                value = jnp.where(is_exact, value, drawn)
                rest.append(log_density(distribution, value[0], recorded=False) + log_weight)
            else:
                rest.append(jnp.where(observed[0], log_density(distribution, value[0]), 0))
            return value if variable.components else value[0]

        run(choose)
        quadratic.append(jnp.where(placing.any(axis=0), 0, -(point**2) / 2 - LOG_SQRT_2PI).sum())
        return jnp.stack([sum([*quadratic, *rest]), sum(rest, 0.0)])

    return at


def gaussian_components(distribution: Any, value: Array, observed: Array, noise: Array | None) -> tuple[Array, Array]:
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
        logs -= score**2 / 2 + jnp.log(std) + (observed[k] | (noise is not None)) * LOG_SQRT_2PI
    return jnp.stack(components), logs


def on_support(
    variable: Variable, distribution: Any, coordinate: Array, bound: Array, side: Array
) -> tuple[Array, Array]:
    """Map a coordinate, in roughly standard units, onto the variable's support. Return the log Jacobian too.

    Unless `side` is 0, only the part of the support on that side of the `bound` is reached.
    """
    first = jax.lax.stop_gradient(next(alternatives(distribution)).distribution)
    transform = _TRANSFORMS[variable.support]
    if isinstance(first, dist.LogNormal if variable.support is not Support.REAL else dist.Normal | dist.StudentT):
        centre, scale = first.loc, first.scale
    else:
        centre, scale = transform.inv(first.mean), first.mean if variable.support is Support.REAL else 1.0
    beyond = transform.inv(jnp.where(side == 0, 0.5, bound)) + side * scale * jax.nn.softplus(coordinate)
    place = jnp.where(side == 0, centre + scale * coordinate, beyond)
    value, log_slope = transform(place), jnp.log(scale) + abs(side) * jax.nn.log_sigmoid(coordinate)
    return value, transform.log_abs_det_jacobian(place, value) + log_slope
