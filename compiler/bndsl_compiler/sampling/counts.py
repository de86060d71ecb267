"""Operations that the samplers need on NumPyro's count distributions, beyond their own methods."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from bndsl_compiler.sampling.summands import IMPOSSIBLE

_LARGEST = 2.0**52


def count_log_prob(distribution: Any, value: Array) -> Array:
    """Return the log probability. It is `IMPOSSIBLE` off a point mass, whose own gradient would be NaN."""
    certain = distribution.variance == 0
    logs = jax.tree.map(lambda argument: jnp.where(certain, 1.0, argument), distribution).log_prob(value)
    logs = jnp.where(certain, jnp.where(value == distribution.mean, 0.0, IMPOSSIBLE), logs)
    return jnp.where(logs > IMPOSSIBLE, logs, IMPOSSIBLE)


def count_from_noise(distribution: Any, noise: Array) -> Array:
    """Invert the distribution function at Φ(noise), by bisection within Cantelli's bounds."""
    level, odds = ndtr(noise), ndtr(noise) / ndtr(-noise)
    mean, variance = distribution.mean, distribution.variance

    def halved(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = jnp.ceil((low + high) / 2)
        reached = (distribution.cdf(middle) >= level) | (middle == high)
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    high = jnp.fmin(jnp.ceil(mean + jnp.sqrt(variance * odds)), _LARGEST)
    low = jnp.fmin(jnp.fmax(jnp.floor(mean - jnp.sqrt(variance / odds)), 0), high) - 1
    return jax.lax.while_loop(lambda bounds: (bounds[1] - bounds[0] > 1).any(), halved, (low, high))[1]


def count_tail(distribution: Any, operator: str, threshold: Any, value: Array, observed: Array | bool) -> Array:
    """Return the tail's probability, which is 0 or 1 where the `value` is `observed`."""
    last = jnp.floor(threshold) if operator in (">", "<=") else jnp.ceil(threshold) - 1
    below = jnp.where(observed, value <= last, jnp.where(last < 0, 0.0, distribution.cdf(jnp.maximum(last, 0))))
    return 1 - below if ">" in operator else below
