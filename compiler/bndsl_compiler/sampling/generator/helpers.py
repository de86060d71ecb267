"""Functions and classes that are copied, as text, into each generated module that calls them."""

import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

STATES: dict[str, tuple[str, ...]] = {}
COMPONENTS: dict[str, tuple[str, ...]] = {}
SERIES: tuple[str, ...] = ()
NODES: tuple[str, ...] = ()


def row_shape(data: dict, rows: int | None) -> tuple[int, ...]:
    """Return the batch shape: (rows,), as requested or as the data has it, or () for a single draw."""
    shapes = [
        np.shape(column)[name in SERIES : np.ndim(column) - (name in COMPONENTS)] for name, column in data.items()
    ]
    return np.broadcast_shapes(() if rows is None else (rows,), *shapes)


def observations(data: dict) -> dict:
    """Return, for each variable, the arguments of `numpyro.sample` that observe its column, except missing values."""
    given: dict = defaultdict(dict)
    for name, column in data.items():
        given[name]["obs"] = jnp.asarray(column, int if name in STATES else float)
        if isinstance(column, jax.core.Tracer):
            continue
        missing = np.asarray(column) < 0 if name in STATES else np.isnan(column)
        if name in COMPONENTS:
            if (missing.any(-1) != missing.all(-1)).any():
                raise ValueError(f"NumPyro cannot condition on a part of the vector {name!r}")
            missing = missing.all(-1)
        if missing.any():
            given[name]["obs_mask"] = jnp.asarray(~missing)
    return given


def is_state(value: Any, name: str, *states: str) -> jax.Array:
    return jnp.asarray(sum(value == STATES[name].index(state) for state in states) > 0)


def first_case(*cases: tuple[Any, Any]) -> Any:
    """Return, from pairs (condition, distribution), the first distribution whose condition holds."""
    chosen = cases[-1][1]
    for holds, case in reversed(cases[:-1]):
        if isinstance(case, dist.MultivariateNormal):
            scale_tril = jnp.where(holds[..., None, None], case.scale_tril, chosen.scale_tril)
            chosen = dist.MultivariateNormal(jnp.where(holds[..., None], case.loc, chosen.loc), scale_tril=scale_tril)
        elif isinstance(case, dist.CategoricalProbs | dist.CategoricalLogits):
            chosen = dist.Categorical(jnp.where(holds[..., None], case.probs, chosen.probs))
        else:
            pairs = {name: (getattr(case, name), getattr(chosen, name)) for name in case.arg_constraints}
            chosen = type(case)(**{name: jnp.where(holds, *pair) for name, pair in pairs.items()})
    return chosen


def bernoulli(prob: Any, success: int = 1) -> Any:
    """Return a distribution over two states, of which the one numbered `success` has this probability."""
    prob = jnp.expand_dims(prob, -1)
    return dist.Categorical(jnp.where(np.arange(2) == success, prob, 1 - prob))


def cholesky(covariance: jax.Array) -> jax.Array:
    """Return the Cholesky factor. A component that the earlier ones determine gets a column of zeros."""
    index = jnp.arange(covariance.shape[-1])
    rounding = 8 * len(index) * jnp.finfo(covariance.dtype).eps

    def peel(rest: jax.Array, k: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        pivot = rest[..., k, k, None]
        noisy = pivot > rounding * covariance[..., k, k, None]
        column = jnp.where(noisy & (index >= k), rest[..., k] / jnp.sqrt(jnp.where(noisy, pivot, 1)), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    if len(index) <= 3:  # a short loop compiles faster when it is unrolled
        rest, columns = covariance, []
        for k in range(len(index)):
            rest, column = peel(rest, k)
            columns.append(column)
        return jnp.stack(columns, -1)
    return jnp.moveaxis(jax.lax.scan(peel, covariance, index)[1], 0, -1)


def remember(value: jax.Array, past: jax.Array) -> jax.Array:
    """Return the lagged values for the next step, with the latest first."""
    return jnp.roll(past, 1, axis=0).at[0].set(value)


class Improper(dist.ImproperUniform):
    """A density in proportion to a power of the value, or of its determinant. It is flat where the power is 0."""

    pytree_aux_fields = ("name", "power", "conditioned")

    def __init__(self, name: str, support: Any, shape: tuple[int, ...], given: dict, power: float = 0.0) -> None:
        columns = [given[node] for node in NODES if node in given]
        self.name, self.power, self.conditioned = name, power, bool(columns)
        if power and columns and (len(columns) < len(NODES) or any("obs_mask" in column for column in columns)):
            warnings.warn(
                f"With latent variables or missing values, the data may not keep {name!r} away from 0."
                " For bndsl's own prior, pass `learned=` and start from it, as this module's docstring shows.",
                stacklevel=2,
            )
        batch = len(shape) - support.event_dim
        super().__init__(support, shape[:batch], shape[batch:])

    def log_prob(self, value: Any) -> Any:
        if not self.power:
            return super().log_prob(value)
        return self.power * (jnp.linalg.slogdet(value)[1] if self.event_shape else jnp.log(value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """Return arbitrary values, which serve to start a sampler or to trace the model."""
        if not self.conditioned:
            warnings.warn(
                f"{self.name!r} has no value and no prior that can be drawn from, so its draws are arbitrary."
                " Give it a value or a `prior`, or give `Predictive` its posterior samples.",
                stacklevel=2,
            )
        transform = dist.biject_to(self.support)
        return transform(jax.random.normal(key, transform.inverse_shape(self.shape(sample_shape))))


def fill(known: np.ndarray, drawn: jax.Array) -> jax.Array:
    """Put the drawn numbers, in order, in place of the NaNs."""
    return jnp.asarray(known).at[np.isnan(known)].set(drawn.ravel())


def fill_covariances(site: str, known: np.ndarray, variances: jax.Array) -> jax.Array:
    """Complete covariance matrices from their variances. The unknown entries (NaN) off the diagonal are flat."""
    matrices = jnp.where(np.eye(known.shape[-1]), variances[..., None], np.nan_to_num(known))
    *cells, row, column = np.nonzero(np.tril(np.isnan(known), -1))
    if not len(row):
        return matrices
    scales = jnp.sqrt(variances[*cells, row] * variances[*cells, column])
    drawn = scales * numpyro.sample(site, dist.Uniform(-1, jnp.ones(len(row))).to_event())
    numpyro.factor(f"{site}.jacobian", jnp.log(scales).sum())
    return matrices.at[*cells, row, column].set(drawn).at[*cells, column, row].set(drawn)


def fill_probs(known: np.ndarray, drawn: jax.Array) -> jax.Array:
    """Share what the known probabilities leave among the unknown ones (NaN), in proportion to `drawn`."""
    share = jnp.where(jnp.isnan(known), drawn, 0)
    total = share.sum(-1, keepdims=True)
    left = 1 - jnp.nansum(known, -1, keepdims=True)
    return jnp.nan_to_num(known) + left * share / jnp.where(total > 0, total, 1)
