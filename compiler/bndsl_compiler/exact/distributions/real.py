"""The distributions of numbers of either sign: Gaussian, Student's t and uniform."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.distributions.base import Eta, Expansion, Numeric, quietly, weighted_moments
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.distributions.special import (
    LOG_SQRT_2PI,
    antilog,
    log_gamma_ratio,
    log_gamma_ratio_slopes,
    log_incomplete_beta,
    times,
)
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.ranges import Range

_ROUNDING = 1e-12  # a value this near a point mass, in proportion, is at it


class Normal(Numeric):
    """The arguments are the mean and the variance. A variance of 0 makes a point mass."""

    scales = (Scale.REAL, Scale.LOG)

    def valid(self, eta: Eta) -> Flags:
        return np.isfinite(eta[0]) & (eta[1] < np.inf)

    def is_point(self, eta: Eta) -> Flags:
        return eta[1] == -np.inf

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        logs = -0.5 * (_standardised(eta, y) ** 2 + eta[1]) - LOG_SQRT_2PI
        if (points := self.is_point(eta)).any():
            return np.where(points, np.where(np.abs(y - eta[0]) <= _ROUNDING * np.abs(eta[0]), 0.0, -np.inf), logs)
        return logs

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        precision, residual = np.exp(-eta[1]), y - eta[0]
        slope = residual * precision
        half = 0.5 * slope * residual
        return Expansion.of(-half - 0.5 * eta[1], (slope, half - 0.5), (precision, slope, half))

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        from scipy.special import log_ndtr

        z = _standardised(eta, y)
        if (points := self.is_point(eta)).any():
            z = np.where(points, np.where(y >= eta[0], np.inf, -np.inf), z)
        return log_ndtr(-z if upper else z)

    @quietly
    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        from scipy.special import erfcx, log_ndtr

        unit = np.exp(-0.5 * eta[1]) * (-1 if below else 1)
        z = np.maximum((y - eta[0]) * unit, -1e100)
        hazard = math.sqrt(2 / math.pi) / erfcx(z / math.sqrt(2))
        bend = hazard * (hazard - z)
        mixed = (bend * z + hazard) / 2
        return Expansion.of(
            log_ndtr(-z), (hazard * unit, hazard * z / 2), (bend * unit**2, mixed * unit, mixed * z / 2)
        )

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return eta[0], antilog(eta[1])

    @quietly
    def moments_between(self, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        mass, a, b = self.log_between(eta, low, high), _standardised(eta, low), _standardised(eta, high)
        at_a, at_b = (np.exp(-0.5 * z**2 - LOG_SQRT_2PI - mass) for z in (a, b))
        shift = np.where(self.is_point(eta), 0.0, at_a - at_b)
        spread = np.fmax(1 + times(at_a, a) - times(at_b, b) - shift**2, 0.0)
        return eta[0] + np.exp(eta[1] / 2) * shift, np.exp(eta[1]) * spread

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        from scipy.special import ndtri

        return eta[0] + times(np.exp(eta[1] / 2), ndtri(level))

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean, variance = weighted_moments(y, weights)
        return mean, math.log(variance)


def _standardised(eta: Eta, y: Floats) -> Floats:
    return (y - eta[0]) * np.exp(-0.5 * eta[1])


class StudentT(Numeric):
    """The arguments are the degrees of freedom, the location and the scale."""

    scales = (Scale.LOG, Scale.REAL, Scale.LOG)

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        return self._log_standard(np.exp(eta[0]), (y - eta[1]) * np.exp(-eta[2])) - eta[2]

    def _log_standard(self, df: Floats, z: Floats) -> Floats:
        return log_gamma_ratio(df / 2, np.array(0.5)) - LOG_SQRT_2PI - (df + 1) / 2 * np.log1p(z * z / df)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        df, unit, half = np.exp(eta[0]), np.exp(-eta[2]), np.array(0.5)
        z = (y - eta[1]) * unit
        square = z * z
        logs, inverse = np.log1p(square / df), 1 / (df + square)
        share, rest, weight, slope = square * inverse, df * inverse, (df + 1) * inverse, z * unit
        pull, change = weight * square, rest * (1 - square) * inverse
        first, second = log_gamma_ratio_slopes(df / 2, half)
        return Expansion.of(
            log_gamma_ratio(df / 2, half) - eta[2] - (df + 1) / 2 * logs,
            (first + (pull - df * logs) / 2, weight * slope, pull - 1),
            (
                df * (logs / 2 - share) + pull * rest / 2 - second,
                change * slope,
                change * square,
                weight * (rest - share) * unit**2,
                2 * weight * rest * slope,
                2 * pull * rest,
            ),
        )

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        df, z = np.exp(eta[0]), (y - eta[1]) * np.exp(-eta[2])
        ratio = z * z / df
        outer = log_incomplete_beta(df / 2, np.array(0.5), 1 / (1 + ratio), 1 / (1 + 1 / ratio)) - math.log(2)
        return np.where((z > 0) == upper, outer, np.log1p(-np.exp(outer)))

    @quietly
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        df = np.exp(eta[0])
        return np.where(df > 1, eta[1], np.nan), np.where(df > 2, np.exp(2 * eta[2]) * df / (df - 2), np.inf)

    @quietly
    def moments_between(self, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Both come from integration by parts. Where that divides by 0, at df = 1 or 2, they are the limits."""
        df, scale, mass = np.exp(eta[0]), np.exp(eta[2]), self.log_between(eta, low, high)
        a, b = (low - eta[1]) / scale, (high - eta[1]) / scale
        at_a, at_b = (
            np.where(np.isinf(z), 0.0, (df + z * z) * np.exp(self._log_standard(df, z) - mass)) for z in (a, b)
        )
        cauchy = (np.log1p(b * b) - np.log1p(a * a)) / (2 * math.pi * np.exp(mass))
        first = np.where(np.abs(df - 1) < 1e-8, cauchy, (at_a - at_b) / (df - 1))
        limit = (np.arcsinh(b / math.sqrt(2)) - np.arcsinh(a / math.sqrt(2))) / np.exp(mass) - 2
        second = np.where(np.abs(df - 2) < 1e-8, limit, (df + times(at_a, a) - times(at_b, b)) / (df - 2))
        endless = np.isinf(a) | np.isinf(b)
        mean = np.where(endless & (df <= 1), a + b, eta[1] + scale * first)
        return mean, np.where(endless & (df <= 2), np.inf, scale**2 * np.maximum(second - first**2, 0.0))

    @quietly
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        from scipy.special import stdtrit

        return eta[1] + np.exp(eta[2]) * np.where(level > 0, stdtrit(np.exp(eta[0]), level), -np.inf)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        """Quartiles stand in for the moments, which outliers would spoil."""
        weights, spread = np.broadcast_to(weights, y.shape), math.sqrt(weighted_moments(y, weights)[1])
        if not (kept := weights > 0).any():
            return math.log(5), 0.0, 0.0
        low, median, high = np.quantile(y[kept], [0.25, 0.5, 0.75], weights=weights[kept], method="inverted_cdf")
        return math.log(5), float(median), math.log((high - low) / 1.45 or spread)


class Uniform(Numeric):
    """The arguments are the two ends, which both belong to the support."""

    scales = (Scale.REAL, Scale.REAL)

    def valid(self, eta: Eta) -> Flags:
        return super().valid(eta) & (eta[0] < eta[1])

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        return np.where((eta[0] <= y) & (y <= eta[1]), -np.log(eta[1] - eta[0]), -np.inf)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        height = 1 / (eta[1] - eta[0])
        return Expansion.of(self.log_prob(eta, y), (height, -height), (-(height**2), height**2, -(height**2)))

    @quietly
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        return np.log(np.clip((eta[1] - y if upper else y - eta[0]) / (eta[1] - eta[0]), 0.0, 1.0))

    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        return self._between(eta, -math.inf, y) if below else self._between(eta, y, math.inf)

    def range_expansion(self, eta: Eta, within: Range) -> Expansion:
        return self._between(eta, within.low, within.high)

    @quietly
    def _between(self, eta: Eta, low: Floats | float, high: Floats | float) -> Expansion:
        length, height = np.maximum(np.minimum(eta[1], high) - np.maximum(eta[0], low), 0.0), 1 / (eta[1] - eta[0])
        left, right = (eta[0] > low) / length, (eta[1] < high) / length
        triangle = left**2 - height**2, height**2 - left * right, right**2 - height**2
        return Expansion.of(np.log(length * height), (height - left, right - height), triangle)

    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        return (eta[0] + eta[1]) / 2, (eta[1] - eta[0]) ** 2 / 12

    def moments_between(self, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.moments((np.maximum(eta[0], low), np.minimum(eta[1], high)))

    def quantile(self, eta: Eta, level: Floats) -> Floats:
        return eta[0] + level * (eta[1] - eta[0])

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        y = y[np.broadcast_to(weights, y.shape) > 0]
        low, high = (float(y.min()), float(y.max())) if y.size else (0.0, 1.0)
        return (low, high) if low < high else (low - 0.5, high + 0.5)
