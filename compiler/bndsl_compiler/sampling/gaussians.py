"""Gaussian conditioning, which marginalises the continuous variables of a generated model given its discrete ones.

With the discrete states fixed, the continuous values are an affine function of standard normal noise (the non-centred
parameterisation). Automatic differentiation finds that function, and conditioning is an orthogonal projection. Every
function handles one row, and `jax.vmap` batches them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

_ROUNDING = 1e-11  # a standard deviation below this fraction of its prior value is rounding error
TOLERANCE = 1e-12  # for matching a point mass, relative to the residual's terms, as in the exact engine


class NoisePosterior(NamedTuple):
    """The posterior of standard normal noise, given observations of some affine functions of it."""

    log_density: Array  # of the observations that have a density
    densities: Array  # the number of such observations; one that matches a point mass outweighs any density
    misses: Array  # the number of observations that miss a point mass, and so are impossible
    mean: Array  # (noise,)
    basis: Array  # (observations, noise): orthonormal directions with no variance left, or zeros

    @classmethod
    def prior(cls, observations: int, noise: int) -> NoisePosterior:
        return cls(
            jnp.zeros(()), jnp.zeros((), int), jnp.zeros((), int), jnp.zeros(noise), jnp.zeros((observations, noise))
        )


class assign(Messenger):
    """An effect handler that takes each sample site's value from `choose(name, distribution)`."""

    def __init__(self, choose: Callable[[str, Any], Array]) -> None:
        super().__init__()
        self.choose = choose

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            site = msg["fn"]
            while isinstance(site, dist.ExpandedDistribution | dist.MaskedDistribution):  # by a plate, or given steps
                site = site.base_dist
            msg["value"], msg["stop"] = self.choose(msg["name"], site), True


def from_noise(distribution: Any, noise: Any) -> Array:
    """Return a Gaussian site's value for standard normal noise of shape (..., components)."""
    if isinstance(distribution, dist.Normal):
        return distribution.loc + distribution.scale * noise[..., 0]
    return distribution.loc + (distribution.scale_tril * noise[..., None, :]).sum(-1)


def condition(
    means: Array,
    jacobian: Array,
    own_std: Array,
    values: Array,
    is_observed: Array,
    count: Array | None = None,
    terms: Array | None = None,
) -> NoisePosterior:
    """Condition on the observed rows of `means + jacobian @ noise == values`, by Gram-Schmidt orthogonalisation.

    Rows are in topological order. `own_std` is each row's coefficient on its own noise; unless that is 0, the row has a
    density. A traced `count` stops after that many rows, which saves time but rules out reverse-mode gradients. `terms`
    is the magnitude of the terms summed into each mean, which bounds its cancellation error.
    """
    scales = jnp.sqrt(jax.lax.stop_gradient(jacobian**2).sum(-1))
    rows = [
        jnp.asarray(column)
        for column in (means, jacobian, own_std, values, is_observed, scales, means if terms is None else terms)
    ]

    def update(index: Array | int, result: NoisePosterior) -> NoisePosterior:
        mean, coefficients, own_std, value, is_observed, scale, size = (column[index] for column in rows)
        shift = coefficients * result.mean
        residual = jnp.where(is_observed, value, 0) - mean - shift.sum()
        # A second pass restores the digits that the first loses to cancellation.
        orthogonal = coefficients - (result.basis * (result.basis * coefficients).sum(-1, keepdims=True)).sum(0)
        orthogonal = orthogonal - (result.basis * (result.basis * orthogonal).sum(-1, keepdims=True)).sum(0)
        variance = (orthogonal**2).sum()
        density = is_observed & ((own_std != 0) | (variance > (_ROUNDING * scale) ** 2))
        std = jnp.sqrt(jnp.where(density, variance, 1))
        z, direction = jnp.where(density, residual, 0) / std, jnp.where(density, orthogonal, 0) / std
        missed = is_observed & ~density & (abs(residual) > TOLERANCE * (abs(value) + abs(size) + abs(shift).sum()))
        return NoisePosterior(
            result.log_density - z**2 / 2 - jnp.log(std) - density * math.log(2 * math.pi) / 2,
            result.densities + density,
            result.misses + missed,
            result.mean + z * direction,
            result.basis.at[index].set(direction),
        )

    start = NoisePosterior.prior(*jacobian.shape)
    if len(means) == 1 and count is None:  # a loop takes far longer to batch and to differentiate
        return update(0, start)
    return jax.lax.fori_loop(0, len(means) if count is None else count, update, start) if len(means) else start
