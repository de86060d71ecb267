"""The distributions of positive numbers: log-normal, gamma, exponential, Weibull and beta."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.distributions.base import Eta, Expansion, SizeBiased, quietly, weighted_moments
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.distributions.real import Normal
from bndsl_compiler.exact.distributions.special import (
    antilog,
    log1mexp,
    log_incomplete_beta,
    log_incomplete_gamma,
    logistic,
    softplus,
    times,
    trigamma,
)
from bndsl_compiler.ir.parameters import Floats

_NORMAL = Normal()


@quietly
def _log(y: Floats) -> Floats:
    return np.log(np.maximum(y, 0.0))


def _on_support(logs: Floats, y: Floats, high: float = math.inf) -> Floats:
    inside = (y > 0) & (y < high)
    return logs if inside.all() else np.where(inside, logs, -np.inf)


class LogNormal(SizeBiased):
    """The arguments are the mean and the variance of the log."""

    scales = Normal.scales

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        return _on_support(_NORMAL.log_prob(eta, logs := _log(y)) - logs, y)

    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        return _NORMAL.expansion(eta, _log(y))

    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return _NORMAL.log_side(eta, _log(y), upper)

    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        return _NORMAL.tail_expansion(eta, _log(y), below)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        variance = np.exp(eta[1])
        return (mean := np.exp(eta[0] + variance / 2)), mean**2 * np.expm1(variance)

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        shift = order * np.exp(eta[1])
        return order * (eta[0] + shift / 2) + self.log_between((eta[0] + shift, eta[1]), low, high)

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return np.exp(_NORMAL.quantile(eta, level))

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        return _NORMAL.start(_log(y), weights * (y > 0))


class Gamma(SizeBiased):
    """The arguments are the shape, and the mean or else the rate."""

    scales = (Scale.LOG, Scale.LOG)

    def __init__(self, by_rate: bool = False) -> None:
        self._by_rate = by_rate

    def _log_mean(self, eta: Eta) -> Floats:
        return eta[0] - eta[1] if self._by_rate else eta[1]

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        from scipy.special import gammaln

        k, logs = np.exp(eta[0]), _log(y)
        ratio = logs - self._log_mean(eta)
        return _on_support(k * eta[0] - gammaln(k) + k * (ratio - np.exp(ratio)) - logs, y)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        from scipy.special import digamma, gammaln

        k, ratio = np.exp(eta[0]), np.log(y) - self._log_mean(eta)
        bend = k * np.exp(ratio)
        kernel = k * ratio - bend
        logs, of_shape, of_mean = k * eta[0] - gammaln(k) + kernel, k * (eta[0] - digamma(k) + 1) + kernel, bend - k
        own = k * (k * trigamma(k) - 1) - of_shape
        if self._by_rate:
            return Expansion.of(logs, (of_shape + of_mean, -of_mean), (own + k - of_mean, -k, bend))
        return Expansion.of(logs, (of_shape, of_mean), (own, -of_mean, bend))

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return log_incomplete_gamma(np.exp(eta[0]), np.maximum(y, 0.0) * np.exp(eta[0] - self._log_mean(eta)), upper)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (mean := antilog(self._log_mean(eta))), mean**2 / antilog(eta[0])

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        k, log_mean = np.exp(eta[0]), self._log_mean(eta)
        growth = np.log1p(order / k)
        mass = Gamma().log_between((eta[0] + growth, log_mean + growth), low, high)
        return order * log_mean + np.log1p((order - 1) / k) + mass

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        from scipy.special import gammaincinv

        return gammaincinv(np.exp(eta[0]), level) * np.exp(self._log_mean(eta) - eta[0])

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean, variance = weighted_moments(y, weights)
        return math.log(mean**2 / variance), math.log(mean / variance if self._by_rate else mean)


class Weibull(SizeBiased):
    """The arguments are the shape k and the scale s. The cumulative hazard is (y / s)^k."""

    scales = (Scale.LOG, Scale.LOG)

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        logs = _log(y)
        z = np.exp(eta[0]) * (logs - eta[1])
        return _on_support(eta[0] + z - np.exp(z) - logs, y)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        k = np.exp(eta[0])
        z = k * (np.log(y) - eta[1])
        hazard = np.exp(z)
        return self._chained(k, z, eta[0] + z - hazard, 1 - hazard, hazard, 1.0)

    @quietly
    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        k = np.exp(eta[0])
        z = np.maximum(k * (np.log(y) - eta[1]), -1e100)
        return self._chained(k, z, *_extreme_value_tail(z, below), 0.0)

    def _chained(self, k: Floats, z: Floats, logs: Floats, slope: Floats, bend: Floats, jacobian: float) -> Expansion:
        mixed = bend * z - slope
        return Expansion.of(logs, (slope * z + jacobian, -k * slope), (mixed * z, -k * mixed, k * k * bend))

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return _log_extreme_value(np.exp(eta[0]) * (_log(y) - eta[1]), not upper)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        from scipy.special import gammaln

        first, second = (gammaln(1 + order * np.exp(-eta[0])) for order in (1, 2))
        return (mean := np.exp(eta[1] + first)), mean**2 * np.expm1(second - 2 * first)

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        from scipy.special import gammaln

        k = np.exp(eta[0])
        hazards = (np.exp(k * (_log(y) - eta[1])) for y in (low, high))
        return order * eta[1] + gammaln(1 + order / k) + Gamma().log_between([np.log1p(order / k)] * 2, *hazards)

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return np.exp(eta[1]) * (-np.log1p(-level)) ** np.exp(-eta[0])

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean, variance = weighted_moments(_log(y), weights * (y > 0))
        k = math.pi / math.sqrt(6 * variance)
        return math.log(k), mean + np.euler_gamma / k


def _log_extreme_value(z: Floats, below: bool) -> Floats:
    """Return the log probability of a tail, where z is the log of the cumulative hazard."""
    return np.where(z < -40, z, log1mexp(-np.exp(z))) if below else -np.exp(z)


def _extreme_value_tail(z: Floats, below: bool) -> tuple[Floats, Floats, Floats]:
    """Return `_log_extreme_value`, its derivative in z, and minus its second derivative."""
    logs = _log_extreme_value(z, below)
    if not below:
        return logs, logs, -logs
    hazard = np.exp(np.minimum(z, 700.0))
    slope = np.exp(z - hazard - logs)
    return logs, slope, slope * (hazard + slope - 1)


class Exponential(SizeBiased):
    """The argument is the mean, or else the rate."""

    scales = (Scale.LOG,)

    def __init__(self, by_rate: bool = False) -> None:
        self._sign = 1.0 if by_rate else -1.0  # of the log rate

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        log_rate = self._sign * eta[0]
        return np.where(y >= 0, log_rate - times(y, np.exp(log_rate)), -np.inf)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        log_rate = self._sign * eta[0]
        hazard = y * np.exp(log_rate)
        return Expansion(log_rate - hazard, (self._sign * (1 - hazard),), ((hazard,),))

    @quietly
    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        logs, slope, bend = _extreme_value_tail(np.log(y) + self._sign * eta[0], below)
        return Expansion(logs, (self._sign * slope,), ((bend,),))

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return _log_extreme_value(_log(y) + self._sign * eta[0], not upper)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (mean := antilog(-self._sign * eta[0])), mean**2

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        return Gamma().log_partial_moment((np.zeros(()), -self._sign * eta[0]), order, low, high)

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return -np.log1p(-level) * np.exp(-self._sign * eta[0])

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        return (-self._sign * math.log(weighted_moments(y, weights)[0] or 1.0),)


class Beta(SizeBiased):
    scales = (Scale.LOG, Scale.LOG)

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        from scipy.special import betaln

        a, b = map(np.exp, eta)
        return _on_support((a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - betaln(a, b), y, 1.0)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        from scipy.special import betaln, digamma

        (a, b), logs, rest = map(np.exp, eta), np.log(y), np.log1p(-y)
        slope, bend = digamma(a + b), trigamma(a + b)
        of_a, of_b = a * (logs - digamma(a) + slope), b * (rest - digamma(b) + slope)
        triangle = a * a * (trigamma(a) - bend) - of_a, -a * b * bend, b * b * (trigamma(b) - bend) - of_b
        return Expansion.of(a * logs + b * rest - betaln(a, b), (of_a, of_b), triangle)

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        (a, b), y = map(np.exp, eta), np.clip(y, 0.0, 1.0)
        return log_incomplete_beta(b, a, 1 - y, y) if upper else log_incomplete_beta(a, b, y, 1 - y)

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        mean = logistic(eta[0] - eta[1])
        return mean, mean * logistic(eta[1] - eta[0]) / (np.exp(eta[0]) + np.exp(eta[1]) + 1)

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        a, b = map(np.exp, eta)
        moment = sum(np.log((a + step) / (a + b + step)) for step in range(order))
        return moment + self.log_between((np.log(a + order), eta[1]), low, high)

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        from scipy.special import betaincinv

        return betaincinv(np.exp(eta[0]), np.exp(eta[1]), level)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean, variance = weighted_moments(y, weights)
        total = max(mean * (1 - mean) / variance - 1, 0.1)
        return math.log(mean * total), math.log((1 - mean) * total)


_BETA = Beta()


class BetaByMean(SizeBiased):
    """Beta(mean·precision, (1 - mean)·precision), as in beta regression (Ferrari and Cribari-Neto, 2004)."""

    scales = (Scale.LOGIT, Scale.LOG)

    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        return _BETA.log_prob(_log_shapes(eta), y)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        log_prob, (of_a, of_b), ((aa, ab), (_, bb)) = _BETA.expansion(_log_shapes(eta), y)
        up, down = logistic(-eta[0]), -logistic(eta[0])  # the slopes of log a and log b in the logit of the mean
        with_a, with_b = up * aa + down * ab, up * ab + down * bb
        triangle = up * with_a + down * with_b - up * down * (of_a + of_b), with_a + with_b, aa + 2 * ab + bb
        return Expansion.of(log_prob, (up * of_a + down * of_b, of_a + of_b), triangle)

    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return _BETA.log_side(_log_shapes(eta), y, upper)

    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return _BETA.moments(_log_shapes(eta))

    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        return _BETA.log_partial_moment(_log_shapes(eta), order, low, high)

    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return _BETA.quantile(_log_shapes(eta), level)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        log_a, log_b = _BETA.start(y, weights)
        return log_a - log_b, float(np.logaddexp(log_a, log_b))


@quietly
def _log_shapes(eta: Eta) -> Eta:
    return eta[1] - softplus(-eta[0]), eta[1] - softplus(eta[0])
