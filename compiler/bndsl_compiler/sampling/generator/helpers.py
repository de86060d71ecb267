"""Functions that are copied, as text, into each generated module that calls them."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

STATES: dict[str, tuple[str, ...]] = {}
COMPONENTS: dict[str, tuple[str, ...]] = {}
SERIES: tuple[str, ...] = ()


def row_shape(data: dict, rows: int | None) -> tuple[int, ...]:
    """(rows,), as asked for or as the data has it; () for a single draw."""
    shapes = [
        np.shape(column)[name in SERIES : np.ndim(column) - (name in COMPONENTS)] for name, column in data.items()
    ]
    return np.broadcast_shapes(() if rows is None else (rows,), *shapes)


def observations(data: dict) -> dict:
    """For each variable, the arguments of `numpyro.sample` that condition on its column and draw its empty cells."""
    given: dict = defaultdict(dict)
    for name, column in data.items():
        given[name]["obs"] = jnp.asarray(column, int if name in STATES else float)
        if isinstance(column, jax.core.Tracer):
            continue
        empty = np.asarray(column) < 0 if name in STATES else np.isnan(column)
        if name in COMPONENTS:
            if (empty.any(-1) != empty.all(-1)).any():
                raise ValueError(f"NumPyro cannot condition on a part of the vector {name!r}")
            empty = empty.all(-1)
        if empty.any():
            given[name]["obs_mask"] = jnp.asarray(~empty)
    return given


def is_state(value: Any, name: str, *states: str) -> jax.Array:
    return jnp.asarray(sum(value == STATES[name].index(state) for state in states) > 0)


def first_case(*cases: tuple[Any, Any]) -> Any:
    """Of pairs (condition, distribution), the first distribution whose condition holds."""
    chosen = cases[-1][1]
    for holds, case in reversed(cases[:-1]):
        if isinstance(case, dist.Normal):
            chosen = dist.Normal(jnp.where(holds, case.loc, chosen.loc), jnp.where(holds, case.scale, chosen.scale))
        elif isinstance(case, dist.MultivariateNormal):
            scale_tril = jnp.where(holds[..., None, None], case.scale_tril, chosen.scale_tril)
            chosen = dist.MultivariateNormal(jnp.where(holds[..., None], case.loc, chosen.loc), scale_tril=scale_tril)
        else:
            chosen = dist.Categorical(jnp.where(holds[..., None], case.probs, chosen.probs))
    return chosen


def bernoulli(chance: Any, success: int = 1) -> Any:
    """Two states, of which the one numbered `success` has this chance."""
    chance = jnp.expand_dims(chance, -1)
    return dist.Categorical(jnp.where(np.arange(2) == success, chance, 1 - chance))


def cholesky(covariance: jax.Array) -> jax.Array:
    """The lower triangular root. A component that the earlier ones determine gets a column of zeros."""
    index = jnp.arange(covariance.shape[-1])
    rounding = 8 * len(index) * jnp.finfo(covariance.dtype).eps

    def peel(rest: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        pivot = rest[..., k, k, None]
        noisy = pivot > rounding * covariance[..., k, k, None]
        column = jnp.where(noisy & (index >= k), rest[..., k] / jnp.sqrt(jnp.where(noisy, pivot, 1)), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    return jnp.moveaxis(jax.lax.scan(peel, covariance, index)[1], 0, -1)


def remember(value: jax.Array, past: jax.Array) -> jax.Array:
    """The past as the next step sees it: the latest value first."""
    return jnp.roll(past, 1, axis=0).at[0].set(value)


def fill_chances(known: jax.Array, drawn: jax.Array) -> jax.Array:
    """Share what the known chances leave among the unknown ones (NaN), in proportion to `drawn`."""
    share = jnp.where(jnp.isnan(known), drawn, 0)
    total = share.sum(-1, keepdims=True)
    left = 1 - jnp.nansum(known, -1, keepdims=True)
    return jnp.nan_to_num(known) + left * share / jnp.where(total > 0, total, 1)
