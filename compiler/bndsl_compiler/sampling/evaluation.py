"""Runs the generated NumPyro model on NumPy arrays, a batch of draws at a time.

The module's expressions broadcast over leading axes and need no gradients here, so NumPy can stand in for `jax.numpy`.
Nothing is then compiled, whatever the size of the model. Only the methods of a count's distribution run under JAX.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling import counts
from bndsl_compiler.sampling.executables import compiled, double_precision
from bndsl_compiler.sampling.gaussians import assign, from_noise
from bndsl_compiler.sampling.source import numpyro_source
from bndsl_compiler.sampling.summands import IMPOSSIBLE

Choose = Callable[[str, Any], Any]  # returns a site's values, given its name and its distribution

_COUNTS_AT_ONCE = 1024  # always the same, so that each method compiles once


def numpy_model(network: Network, parameters: Parameters, inputs: dict[str, Any]) -> Callable[..., None]:
    """Return a function that runs the model of a static network once.

    Sites broadcast over the leading axes of the values that are chosen for their parents. Utilities have the shape
    of the inputs' leading axes, or of `rows`.
    """
    model = _load(numpyro_source(network, parameters))
    values = {name: parameters[name] for name, parameter in network.parameters.items() if not parameter.literal}

    def run(choose: Choose, rows: int | None = None) -> None:
        with double_precision(), assign(choose), np.errstate(all="ignore"):
            model(inputs, values, rows)

    return run


def probabilities(distribution: Any) -> Floats:
    """Return the probabilities of a discrete site, of shape (states, draws) or (states, 1)."""
    from_logits = isinstance(distribution, dist.CategoricalLogits)
    probs = np.exp(log_probabilities(distribution)) if from_logits else distribution.probs
    return np.ascontiguousarray(np.atleast_2d(probs).T)


def log_probabilities(distribution: Any) -> Floats:
    """Return the log probabilities of a discrete site, of shape (..., states)."""
    if isinstance(distribution, dist.CategoricalLogits):
        return distribution.logits - np.logaddexp.reduce(distribution.logits, axis=-1, keepdims=True)
    return np.log(distribution.probs)


def of_states(table: Floats, states: Any) -> Floats:
    """Return each draw's entry of a table of shape (states, draws) or (states, 1)."""
    return table[states, np.arange(table.shape[1])]


def log_probability(distribution: Any, values: Any) -> Floats:
    """Return the log probability of each draw's state or count."""
    if isinstance(distribution, dist.CategoricalLogits):
        return of_states(np.atleast_2d(log_probabilities(distribution)).T, values)
    if isinstance(distribution, dist.CategoricalProbs):
        return np.log(of_states(np.atleast_2d(distribution.probs).T, values))
    logs = _on_counts(counts.count_log_prob, distribution, values)
    return np.where(logs > IMPOSSIBLE, logs, -np.inf)


def numeric_value(distribution: Any, noise: Any) -> Any:
    """Return a numeric site's value for standard normal noise of shape (..., components)."""
    if isinstance(distribution, dist.MultivariateNormal):
        return distribution.loc + np.matvec(distribution.scale_tril, noise)
    if isinstance(distribution, dist.Normal):
        return from_noise(distribution, noise)
    return _on_counts(_from_noise, distribution, noise[..., 0])


def count_moments(distribution: Any) -> tuple[Floats, Floats]:
    return _on_counts(_mean, distribution, 0.0), _on_counts(_variance, distribution, 0.0)


def count_tail(distribution: Any, tail: Range) -> Floats:
    return _on_counts(_tail, distribution, tail.threshold, tail.operator)


def _from_noise(distribution: Any, noise: Any) -> Any:
    """A count with a huge variance is normal to within a skewness of 1e-4, and its `cdf` takes too long to invert."""
    huge = ~(distribution.variance < 1e8)
    inverted = counts.count_from_noise(jax.tree.map(lambda array: jnp.where(huge, 1.0, array), distribution), noise)
    return jnp.where(huge, jnp.round(distribution.mean + jnp.sqrt(distribution.variance) * noise), inverted)


def _mean(distribution: Any, _: Any) -> Any:
    return distribution.mean


def _variance(distribution: Any, _: Any) -> Any:
    return distribution.variance


def _tail(distribution: Any, threshold: Any, operator: str) -> Any:
    """Far above the mean, where 1 - cdf has no digits left, sum the probabilities by the midpoint rule."""
    probs = counts.count_tail(distribution, operator, threshold, threshold, False)
    if "<" in operator:
        return probs
    last = jnp.floor(threshold) if operator == ">" else jnp.ceil(threshold) - 1
    step = jnp.maximum(1, jnp.sqrt(distribution.variance) // 128)
    points = last + (step + 1) / 2 + step * np.arange(512)[:, None]
    return jnp.where(probs > 1e-9, probs, step * jnp.exp(counts.count_log_prob(distribution, points)).sum(axis=0))


def _on_counts(method: Callable[..., Any], distribution: Any, values: Any, *static: str) -> Floats:
    """Return `method(distribution, values, *static)`, computed by JAX in chunks of one size."""
    names = tuple(distribution.arg_constraints)
    arrays = np.broadcast_arrays(np.asarray(values, float), *(getattr(distribution, name) for name in names))
    size, function = arrays[0].size, compiled(_applied, method, static, type(distribution), names)
    chunks = zip(*(np.resize(array, (-(-size // _COUNTS_AT_ONCE), _COUNTS_AT_ONCE)) for array in arrays), strict=True)
    return np.concatenate([function(*chunk) for chunk in chunks])[:size].reshape(arrays[0].shape)


def _applied(method: Any, static: Any, family: type, names: tuple[str, ...], values: Any, *arguments: Any) -> Any:
    return method(family(**dict(zip(names, arguments, strict=True))), values, *static)


@lru_cache(maxsize=8)
def _load(source: str) -> Callable[..., Any]:
    module: dict[str, Any] = {"__name__": "numpyro_model"}
    exec(compile(source, "<NumPyro model>", "exec", dont_inherit=True), module)
    module["jnp"], module["special"] = np, special
    module["jax"] = _overridden(jax, lax=_overridden(jax.lax, scan=_scan))
    module["dist"] = _overridden(dist, MultivariateNormal=_MultivariateNormal)
    module["numpyro"] = _overridden(numpyro, plate_stack=lambda *_: nullcontext())  # broadcasting does its work
    return module["model"]


def _overridden(module: ModuleType, **names: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | names)


def _scan(step: Callable[..., Any], carry: Any, items: Any) -> tuple[Any, Any]:
    outputs = []
    for item in items:
        carry, output = step(carry, item)
        outputs.append(output)
    return carry, np.stack(outputs)


class _MultivariateNormal(dist.MultivariateNormal):
    """NumPyro's own constructor turns its arguments into JAX arrays, which compiles for each shape."""

    def __init__(self, loc: Any, scale_tril: Any) -> None:
        self.loc, self.scale_tril = loc, scale_tril
        batch_shape = np.broadcast_shapes(np.shape(loc)[:-1], scale_tril.shape[:-2])
        dist.Distribution.__init__(self, batch_shape, scale_tril.shape[-1:])
