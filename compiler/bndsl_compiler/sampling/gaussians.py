"""Integrates the Gaussians out of a generated model, given its discrete states.

With the states fixed, the continuous values are an affine function of one standard normal for each component.
Autodiff finds that function, and conditioning is a projection. All is for one row: `jax.vmap` adds rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

# Below this share of its own scale, a spread or a difference is rounding.
_ROUNDING = 1e-11


class Conditioned(NamedTuple):
    """Standard normal noise, given some affine functions of it."""

    log_density: Array  # of the given values that are densities
    densities: Array  # how many are; a hit on a point mass is not one, and outweighs any
    misses: Array  # how many miss a point mass, which is impossible
    mean: Array  # (noise,)
    basis: Array  # (given, noise): orthonormal directions in which no spread is left, or zeros

    def project(self, noise: Array) -> Array:
        """Takes the given directions out of the last axis."""
        return noise - (noise @ self.basis.T) @ self.basis


class Integral(NamedTuple):
    log_evidence: Array  # of the discrete states and the given components together; -inf if impossible
    densities: Array
    means: dict[str, Array]  # given the evidence; each of shape (components,)
    roots: dict[str, Array]  # (components, noise); the covariance of two variables is `roots[a] @ roots[b].T`


class assign(Messenger):
    """Runs a generated model with each sample site's value taken from `choose(name, distribution)`."""

    def __init__(self, choose: Callable[[str, Any], Array]) -> None:
        super().__init__()
        self.choose = choose

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            msg["value"], msg["stop"] = self.choose(msg["name"], msg["fn"]), True


def from_noise(distribution: Any, noise: Array) -> Array:
    """A Gaussian site's value, for standard normal noise of shape (components,)."""
    if isinstance(distribution, dist.Normal):
        return distribution.loc + distribution.scale * noise[0]
    return distribution.loc + (distribution.scale_tril * noise).sum(-1)


def condition(means: Array, slopes: Array, own: Array, values: Array, given: Array) -> Conditioned:
    """Condition on `means + slopes @ noise == values`, in the rows that are `given`, taken in order.

    Rows are in the model's order. `own` is each one's slope on its own noise; unless that is 0, the row is a density.
    """
    scales = jnp.sqrt(jax.lax.stop_gradient(slopes**2).sum(-1))

    def take(result: Conditioned, row: tuple[Array, ...]) -> tuple[Conditioned, None]:
        index, mean, slope, own, value, given, scale = row
        shift = slope * result.mean
        miss = jnp.where(given, value, 0) - mean - shift.sum()
        # A second pass restores the digits that the first loses to cancellation.
        left = slope - (result.basis * (result.basis * slope).sum(-1, keepdims=True)).sum(0)
        left = left - (result.basis * (result.basis * left).sum(-1, keepdims=True)).sum(0)
        variance = (left**2).sum()
        density = given & ((own != 0) | (variance > (_ROUNDING * scale) ** 2))
        deviation = jnp.sqrt(jnp.where(density, variance, 1))
        score, direction = jnp.where(density, miss, 0) / deviation, jnp.where(density, left, 0) / deviation
        missed = given & ~density & (abs(miss) > _ROUNDING * (abs(value) + abs(mean) + abs(shift).sum()))
        return Conditioned(
            result.log_density - score**2 / 2 - jnp.log(deviation) - density * math.log(2 * math.pi) / 2,
            result.densities + density,
            result.misses + missed,
            result.mean + score * direction,
            result.basis.at[index].set(direction),
        ), None

    nothing = jnp.zeros((), int)
    start = Conditioned(jnp.zeros(()), nothing, nothing, jnp.zeros(slopes.shape[1]), jnp.zeros_like(slopes))
    return jax.lax.scan(take, start, (jnp.arange(len(means)), means, slopes, own, values, given, scales))[0]


def integrate(
    run: Callable[[], Any], states: Mapping[str, Array], values: Mapping[str, Array], given: Mapping[str, Array]
) -> Integral:
    """The likelihood of one row of a static model, and the moments of its continuous variables given that row.

    `run()` calls the model with the row's inputs and every parameter. `states` has every discrete node.
    `values` and `given` have every continuous node, each of shape (components,); a value that is not given may be NaN.
    A gate's continuous parents must be given.
    """
    order: list[str] = []
    log_chances = []

    def as_given(name: str, distribution: Any) -> Array:
        if name in states:
            log_chances.append(jnp.log(distribution.probs[states[name]]))
            return jnp.asarray(states[name])
        order.append(name)
        return jnp.where(given[name], values[name], 0).reshape(distribution.event_shape)

    with assign(as_given):
        run()
    if not order:
        return Integral(sum(log_chances, jnp.zeros(())), jnp.zeros((), int), {}, {})
    places, size = {}, 0
    for name in order:
        places[name] = slice(size, size := size + len(values[name]))

    def stacked(noise: Array) -> tuple[Array, Array]:
        parts = []

        def choose(name: str, distribution: Any) -> Array:
            if name in states:
                return jnp.asarray(states[name])
            parts.append(from_noise(distribution, noise[places[name]]))
            return parts[-1]

        with assign(choose):
            run()
        return (jnp.hstack(parts),) * 2

    slopes, means = jax.jacfwd(stacked, has_aux=True)(jnp.zeros(size))
    seen, mask = (jnp.hstack([columns[name] for name in order]) for columns in (values, given))
    noise = condition(means, slopes, jnp.diagonal(slopes), seen, mask)
    mean, root = means + slopes @ noise.mean, noise.project(slopes)
    return Integral(
        jnp.where(noise.misses > 0, -jnp.inf, sum(log_chances, noise.log_density)),
        noise.densities,
        {name: mean[place] for name, place in places.items()},
        {name: root[place] for name, place in places.items()},
    )
