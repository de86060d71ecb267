"""Runs the generated NumPyro model on NumPy arrays, a batch of draws at a time.

The module's expressions broadcast over leading axes and need no gradients here, so NumPy can stand in for `jax.numpy`.
Nothing is then compiled, whatever the size of the model. Only a density that is not Gaussian runs under JAX.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.densities import alternatives, log_density
from bndsl_compiler.sampling.executables import compiled, double_precision
from bndsl_compiler.sampling.gaussians import assign, from_noise
from bndsl_compiler.sampling.quantiles import truncated_value
from bndsl_compiler.sampling.source import numpyro_source
from bndsl_compiler.sampling.summands import IMPOSSIBLE

Choose = Callable[[str, Any], Any]  # returns a site's values, given its name and its distribution

_MOST_WRITTEN = 30  # numbers; a longer array is passed to the model, which is quicker than writing it out
_VALUES_AT_ONCE = 1024  # always the same, so that each family's density compiles once


class Threshold(dist.CategoricalProbs):
    """The distribution of a variable such as `Trip := Gauge > 15`, which also shows what it compares."""

    def __init__(self, probs: Floats, value: Floats, bounds: Range) -> None:
        super().__init__(probs)
        self.value, self.range = value, bounds


def numpy_model(network: Network, parameters: Parameters, inputs: dict[str, Any]) -> Callable[..., None]:
    """Return a function that runs the model of a static network once.

    Sites broadcast over the leading axes of the values that are chosen for their parents. Utilities have the shape
    of the inputs' leading axes, or of `rows`.
    """
    if long := {name for name, p in network.parameters.items() if np.size(parameters[name]) > _MOST_WRITTEN}:
        declared = {name: replace(p, literal=False) if name in long else p for name, p in network.parameters.items()}
        network = replace(network, parameters=declared)
    model = _load(numpyro_source(network, {**parameters, **dict.fromkeys(long, np.zeros(()))}, sample_all=True))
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
    """Return the log probability or density of each draw's value, which is taken not to be censored."""
    if isinstance(distribution, dist.CategoricalLogits):
        return of_states(np.atleast_2d(log_probabilities(distribution)).T, values)
    if isinstance(distribution, dist.CategoricalProbs):
        return np.log(of_states(np.atleast_2d(distribution.probs).T, values))
    logs: Any = 0.0
    for case in reversed(list(alternatives(distribution))):
        logs = np.where(case.holds, _log_density(case.distribution, values), logs)
    return np.where(logs > IMPOSSIBLE, logs, -np.inf)


def numeric_value(distribution: Any, noise: Any) -> Any:
    """Return a numeric site's value for standard normal noise of shape (..., components)."""
    if isinstance(distribution, dist.MultivariateNormal):
        return distribution.loc + np.matvec(distribution.scale_tril, noise)
    if isinstance(distribution, dist.Normal):
        return from_noise(distribution, noise)
    return truncated_value(distribution, Range(), noise[..., 0])[0]


def _log_density(distribution: Any, values: Any) -> Floats:
    """Compute the log density of one family by JAX, in chunks of one size."""
    names = tuple(distribution.arg_constraints)
    arrays = np.broadcast_arrays(*(np.asarray(a, float) for a in (values, *(getattr(distribution, n) for n in names))))
    size, function = arrays[0].size, compiled(_rebuilt_density, type(distribution), names)
    chunks = zip(*(np.resize(array, (-(-size // _VALUES_AT_ONCE), _VALUES_AT_ONCE)) for array in arrays), strict=True)
    return np.concatenate([function(*chunk) for chunk in chunks])[:size].reshape(arrays[0].shape)


def _rebuilt_density(family: type, names: tuple[str, ...], values: Any, *arguments: Any) -> Any:
    return log_density(family(**dict(zip(names, arguments, strict=True))), values)


@lru_cache(maxsize=8)
def _load(source: str) -> Callable[..., Any]:
    module: dict[str, Any] = {"__name__": "numpyro_model"}
    exec(compile(source, "<NumPyro model>", "exec", dont_inherit=True), module)
    module["jnp"], module["special"] = np, _SPECIAL
    if within := module.get("within"):
        module["within"] = lambda value, *rest, **named: Threshold(
            within(value, *rest, **named).probs, value, Range(*rest)
        )
    module["jax"] = _overridden(jax, lax=_overridden(jax.lax, scan=_scan))
    module["dist"] = _overridden(dist, MultivariateNormal=_MultivariateNormal)
    module["numpyro"] = _overridden(numpyro, plate_stack=lambda *_: nullcontext())  # broadcasting does its work
    return module["model"]


def _overridden(module: ModuleType, **names: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | names)


def _expit(x: Any) -> Any:
    """SciPy's own refuses the complex numbers that carry derivatives."""
    return 1 / (1 + np.exp(-x)) if np.iscomplexobj(x) else special.expit(x)


_SPECIAL = _overridden(special, expit=_expit)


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
