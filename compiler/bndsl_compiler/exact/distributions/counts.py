"""The distributions of counts: Poisson, negative binomial and binomial."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import partial

import numpy as np

from bndsl_compiler.exact.distributions.base import (
    Eta,
    Expansion,
    SizeBiased,
    count_quantile,
    quietly,
    weighted_moments,
)
from bndsl_compiler.exact.distributions.categorical import BinaryLogit
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.distributions.special import (
    antilog,
    log_factorial,
    log_gamma_ratio,
    log_gamma_ratio_slopes,
    log_incomplete_beta,
    log_incomplete_gamma,
    logistic,
    of_counts,
    softplus,
    times,
)
from bndsl_compiler.ir.distributions import Support
from bndsl_compiler.ir.parameters import Flags, Floats

_FEWEST = 1e-3  # the mean to start from where every count is 0


class Count(SizeBiased):
    """A family of whole numbers. Its own methods need to handle only finite whole numbers from 0 up."""

    whole = True

    @abstractmethod
    def _log_mass(self, eta: Eta, y: Floats) -> Floats: ...

    @abstractmethod
    def _log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats: ...

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        logs, outside = self._log_mass(eta, y), Support.COUNT.excludes(y) | np.isinf(y)
        return np.where(outside, -np.inf, logs) if outside.any() else logs

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        ends = (y < 0) | np.isinf(y)
        logs = self._log_side(eta, np.where(ends, 0.0, np.floor(y)), upper)
        return np.where(ends, np.where((y < 0) == upper, 0.0, -np.inf), logs)

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return count_quantile(lambda y: self._cdf(eta, y), level, *self.moments(eta))

    def _cdf(self, eta: Eta, y: Floats) -> Floats:
        return np.exp(self._log_side(eta, y, False))


class Poisson(Count):
    scales = (Scale.LOG,)

    def valid(self, eta: Eta) -> Flags:
        return eta[0] < np.inf

    def _log_mass(self, eta: Eta, y: Floats) -> Floats:
        return times(y, eta[0]) - np.exp(eta[0]) - log_factorial(y)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        rate = np.exp(eta[0])
        return Expansion(y * np.maximum(eta[0], -1e300) - rate, (y - rate,), ((rate,),))

    def _log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return log_incomplete_gamma(y + 1, np.exp(eta[0]), not upper)

    def _cdf(self, eta: Eta, y: Floats) -> Floats:
        from scipy.special import pdtr

        return pdtr(y, np.exp(eta[0]))

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (rate := antilog(eta[0])), rate

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        return order * eta[0] + self.log_between(eta, low - order, high - order)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        return (math.log(weighted_moments(y, weights)[0] or _FEWEST),)


class NegBinomial(Count):
    """The arguments are the mean m and the shape k. The variance is m + m²/k."""

    scales = (Scale.LOG, Scale.LOG)

    def valid(self, eta: Eta) -> Flags:
        return (eta[0] < np.inf) & np.isfinite(eta[1])

    def _log_mass(self, eta: Eta, y: Floats) -> Floats:
        k = np.exp(eta[1])
        ratio = of_counts(partial(log_gamma_ratio, np.reshape(k, ())), y) if k.size == 1 else log_gamma_ratio(k, y)
        return ratio - log_factorial(y) + times(y, eta[0]) - (k + y) * softplus(eta[0] - eta[1])

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        k, odds = np.exp(eta[1]), np.exp(eta[0] - eta[1])
        # With one shape, the gamma functions are needed only once for each count.
        listed = k.size == 1 and y.size > 0 and y.min() >= 0 and y.max() < y.size
        counts, at = (np.arange(y.max() + 1), y.astype(np.intp)) if listed else (y, ...)
        shape = k.reshape(()) if listed else k
        ratio, first, second = (
            part[at] for part in (log_gamma_ratio(shape, counts), *log_gamma_ratio_slopes(shape, counts))
        )
        logs, rest, total = np.log1p(odds), 1 / (1 + odds), k + y
        share = odds * rest
        expected = total * share
        bend = expected * rest
        return Expansion.of(
            ratio + y * np.maximum(eta[0], -1e300) - total * logs,
            (y - expected, first - k * logs + expected),
            (bend, k * share - bend, k * (logs - 2 * share) + bend - second),
        )

    def _log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        k, share, rest = np.exp(eta[1]), logistic(eta[0] - eta[1]), logistic(eta[1] - eta[0])
        return log_incomplete_beta(y + 1, k, share, rest) if upper else log_incomplete_beta(k, y + 1, rest, share)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (mean := antilog(eta[0])), mean + mean**2 / antilog(eta[1])

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        k = np.exp(eta[1])
        growth = np.log1p(order / k)
        mass = self.log_between((eta[0] + growth, eta[1] + growth), low - order, high - order)
        return order * eta[0] + np.log1p((order - 1) / k) + mass

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean, variance = weighted_moments(y, weights)
        mean = mean or _FEWEST
        return math.log(mean), math.log(mean**2 / max(variance - mean, 0.1 * mean))


class Binomial(Count):
    """The arguments are the number of trials, which has no derivative, and the probability."""

    scales = (Scale.REAL, Scale.LOGIT)

    def valid(self, eta: Eta) -> Flags:
        return np.isfinite(eta[0]) & ~Support.COUNT.excludes(eta[0]) & ~np.isnan(eta[1])

    def _log_mass(self, eta: Eta, y: Floats) -> Floats:
        n, logit = eta
        ways = of_counts(partial(_log_ways, np.reshape(n, ())), y) if np.size(n) == 1 else _log_ways(n, y)
        below, above = np.minimum(logit, 0.0), np.maximum(logit, 0.0)
        logs = ways + times(y, below) - times(n - y, above) - n * np.log1p(np.exp(below - above))
        return np.where(y > n, -np.inf, logs)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        n, zero = eta[0], np.zeros(1)
        logs, (score,), ((information,),) = BinaryLogit().expansion(eta[1:], y / np.maximum(n, 1.0))
        return Expansion.of(n * logs, (zero, n * score), (zero, zero, n * information))

    def _log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        p, q, left = logistic(eta[1]), logistic(-eta[1]), np.maximum(eta[0] - y, 1.0)
        logs = log_incomplete_beta(y + 1, left, p, q) if upper else log_incomplete_beta(left, y + 1, q, p)
        return np.where(y >= eta[0], -np.inf if upper else 0.0, logs)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (mean := eta[0] * logistic(eta[1])), mean * logistic(-eta[1])

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        n, logit = eta
        ways = np.log(n if order == 1 else n * (n - 1))
        return ways - order * softplus(-logit) + self.log_between((n - order, logit), low - order, high - order)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        """`y` holds the proportions of successes."""
        return 1.0, *BinaryLogit().start(y, weights)


def _log_ways(n: Floats, y: Floats) -> Floats:
    """Return the log of the binomial coefficient."""
    from scipy.special import betaln

    return -np.log1p(n) - betaln(y + 1, n - y + 1)
