"""Log weights of histories, along the last axis, and their resampling.

A point mass outweighs any density, so only the histories with the fewest densities keep any weight.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bndsl_compiler.sampling.summands import IMPOSSIBLE

_COUNTLESS = 2**40
_ROUNDS = 6  # of the search for the weight above which a history is sure to be kept
_LOG_DENSITY_COST = 20.0  # any value would leave the resampling unbiased
_LEAST_LOG_SHARE = -600.0


class Weights(NamedTuple):
    logs: Any  # a NumPy or JAX array, like the next
    densities: Any  # the number of densities that were multiplied into each weight

    @property
    def possible(self) -> Array:
        return self.logs > IMPOSSIBLE / 2

    def pooled(self, *, best: Array | bool = False) -> tuple[Weights, Array]:
        """Return the log of the weights' sum (or of their maximum, if `best`), and the normalised weights."""
        densities = jnp.where(self.possible, self.densities, _COUNTLESS)
        fewest = densities.min(-1, keepdims=True)
        logs = jnp.where(self.possible & (densities == fewest), self.logs, IMPOSSIBLE)
        maximum = jax.lax.stop_gradient(logs.max(-1, keepdims=True))
        scaled = jnp.exp(logs - maximum)
        total = scaled.sum(-1, keepdims=True)
        return Weights((maximum + jnp.where(best, 0, jnp.log(total)))[..., 0], fewest[..., 0]), scaled / total


def survival_probs(weights: Weights, capacity: int) -> Array:
    """Return each particle's survival probability under optimal resampling (Fearnhead and Clifford, 2003).

    The probabilities are proportional to the weights but capped at 1, and sum to at most `capacity`.
    """
    logs = weights.logs - _LOG_DENSITY_COST * weights.densities
    shares = weights.possible * jnp.exp(jnp.maximum(logs - logs.max(-1, keepdims=True), _LEAST_LOG_SHARE))

    def raised(_: Array, probs: Array) -> Array:
        sure = probs == 1
        others = jnp.where(sure, 0, shares).sum(-1, keepdims=True)
        scale = (capacity - sure.sum(-1, keepdims=True)) / jnp.where(others > 0, others, 1)
        return jnp.where(sure, 1, jnp.minimum(1, scale * shares))

    probs = jax.lax.fori_loop(0, _ROUNDS, raised, jnp.zeros_like(shares))
    return jnp.where(weights.possible.sum(-1, keepdims=True) <= capacity, weights.possible, probs)
