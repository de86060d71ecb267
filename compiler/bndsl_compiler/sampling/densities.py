"""The log density of a numeric site of the generated model, with a gradient that stays finite at its edges."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, xlog1py, xlogy

from bndsl_compiler.sampling.generator.helpers import log_tail, within_support
from bndsl_compiler.sampling.summands import IMPOSSIBLE, POINT_MASS

_SAME = 1e-12  # for matching a point mass, relative to its place


class Alternative(NamedTuple):
    """One case of a site. The first whose condition holds applies, and the last one's always does."""

    holds: Any
    distribution: Any  # of one of NumPyro's own classes
    above: Any = None  # where the recorded value is a lower bound, if it ever is
    below: Any = None


def alternatives(distribution: Any) -> Iterator[Alternative]:
    """Take apart the module's `Cases` and `Censored`. Each module has its own copy of those classes."""
    cases = [(True, distribution)]
    if hasattr(distribution, "parts"):
        cases = list(zip(distribution.conditions, distribution.parts, strict=True))
    for holds, part in cases:
        if hasattr(part, "above"):
            yield Alternative(holds, part.base_dist, part.above, part.below)
        else:
            yield Alternative(holds, part)


def log_density(distribution: Any, value: Array) -> Array:
    """Return the log density or probability of a recorded scalar, with `IMPOSSIBLE` and `POINT_MASS` for infinities."""
    logs = None
    for holds, plain, above, below in reversed(list(alternatives(distribution))):
        own = _uncensored(plain, value)
        for censored, side in ((below, -1), (above, 1)):
            own = own if censored is None else jnp.where(censored, log_tail(plain, value, side), own)
        logs = own if logs is None else jnp.where(holds, own, logs)
    assert logs is not None
    return jnp.where(logs < IMPOSSIBLE, IMPOSSIBLE, logs)


def _uncensored(distribution: Any, value: Array) -> Array:
    """NumPyro's binomial is clipped and has no gradient at even odds, and its log beta function has only 7 digits."""
    match distribution:
        case dist.Normal(loc=mean, scale=std):
            hit = jnp.where(abs(value - mean) <= _SAME * abs(mean), POINT_MASS, IMPOSSIBLE)
            return jnp.where(std == 0, hit, dist.Normal(mean, jnp.where(std == 0, 1, std)).log_prob(value))
        case dist.Poisson(rate=rate):
            return _log_power(rate, value) - rate - gammaln(value + 1)
        case dist.NegativeBinomial2(concentration=shape, rate=rate):
            ways = gammaln(value + shape) - gammaln(shape) - gammaln(value + 1)
            return ways - xlog1py(shape, 1 / rate) - xlog1py(value, rate)
        case dist.BinomialLogits(total_count=trials, logits=logits):
            return _log_choices(trials, value) + value * logits - trials * jax.nn.softplus(logits)
        case dist.BinomialProbs(total_count=trials, probs=probs):
            return _log_choices(trials, value) + _log_power(probs, value) + _log_power(1 - probs, trials - value)
    return jnp.asarray(within_support(distribution, value))


def _log_power(base: Array, exponent: Array) -> Array:
    return jnp.where(base == 0, IMPOSSIBLE * (exponent > 0), xlogy(1.0 * exponent, jnp.where(base == 0, 1, base)))


def _log_choices(trials: Array, value: Array) -> Array:
    trials = jax.lax.stop_gradient(trials)
    return gammaln(trials + 1.0) - gammaln(value + 1.0) - gammaln(trials - value + 1.0)
