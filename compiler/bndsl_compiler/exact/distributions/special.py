"""Special functions in logs, which keep their digits where SciPy's underflow or cancel.

SciPy is imported only where it is needed, so that a model without these families starts quickly.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bndsl_compiler.ir.parameters import Floats

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

_UNDERFLOW = 1e-250  # a smaller probability is found from its continued fraction
_FRACTION_TERMS = 60  # that far into a tail, a few would do
_STIRLING = 100.0  # from here on, three terms of Stirling's series are exact to rounding


def logistic(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def antilog(logs: Floats) -> Floats:
    """Return exp, but prefer a short decimal that has the very same log, so that a rate of 9 has the mean 9."""
    found = np.exp(logs)
    unit = 10.0 ** (12 - np.floor(np.log10(found)))
    short = np.round(found * unit) / unit
    return np.where(np.log(short) == logs, short, found)


def softplus(x: Floats) -> Floats:
    """Return log(1 + exp(x))."""
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def log1mexp(x: Floats) -> Floats:
    """Return log(1 - exp(x)), after Mächler (2012)."""
    return np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def log_difference(larger: Floats, smaller: Floats) -> Floats:
    """Return log(exp(larger) - exp(smaller)), which is -inf unless that is positive."""
    return np.where(larger > smaller, larger + log1mexp(smaller - larger), -np.inf)


def times(count: Floats, logs: Floats) -> Floats:
    """Return count · logs, where 0 · ∞ is 0."""
    return count * logs if np.isfinite(logs).all() else np.where(count == 0, 0.0, count * logs)


def of_counts(function: Callable[[Floats], Floats], y: Floats) -> Floats:
    """Apply a costly function to counts: once for each whole number up to the largest, where those are fewer."""
    if np.size(y) < 64 or not (y.min() >= 0 and (top := y.max()) < y.size / 2):
        return function(y)
    return function(np.arange(top + 1)).take(y.astype(np.intp))


def log_factorial(y: Floats) -> Floats:
    """Return log y! for whole numbers."""
    from scipy.special import gammaln

    return of_counts(lambda counts: gammaln(counts + 1), y)


def trigamma(x: Floats) -> Floats:
    """Return ψ′(x) by recurrence and the asymptotic series, several times as fast as SciPy's `polygamma`."""
    if np.size(x) < 32:  # where the calls cost more than the arithmetic
        from scipy.special import zeta

        return zeta(2, x)
    near, r = sum(1 / (x + step) ** 2 for step in range(12)), 1 / (x + 12)
    s = r * r
    return near + r + s / 2 + r * s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * 5 / 66))))


def log_gamma_ratio(k: Floats, y: Floats) -> Floats:
    """Return log Γ(k + y) - log Γ(k) - y·log k, which tends to 0 as k grows."""
    from scipy.special import gammaln

    direct = gammaln(k + y) - gammaln(k) - y * np.log(k)
    if np.all(k < _STIRLING):
        return direct
    series = (k + y - 0.5) * np.log1p(y / k) - y + _stirling(k + y, 0) - _stirling(k, 0)
    return np.where(k < _STIRLING, direct, series)


def log_gamma_ratio_slopes(k: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the first two derivatives of `log_gamma_ratio` in log k."""
    from scipy.special import digamma

    total = k + y
    first, second = k * (digamma(total) - digamma(k)) - y, k * k * (trigamma(total) - trigamma(k)) + y
    if not np.all(k < _STIRLING):
        slope = k * (np.log1p(y / k) + _stirling(total, 1) - _stirling(k, 1)) - y + y / (2 * total)
        bend = y * (y - (k + total) / (2 * total)) / total + k * k * (_stirling(total, 2) - _stirling(k, 2))
        first, second = np.where(k < _STIRLING, first, slope), np.where(k < _STIRLING, second, bend)
    return first, first + second


def _stirling(x: Floats, order: int) -> Floats:
    """Return a derivative of the error in Stirling's formula for log Γ(x)."""
    a, b, c = ((1 / 12, 1 / 360, 1 / 1260), (-1 / 12, -1 / 120, -1 / 252), (1 / 6, 1 / 30, 1 / 42))[order]
    return (a - (b - c / x**2) / x**2) / x ** (order + 1)


def log_incomplete_gamma(a: Floats, x: Floats, upper: bool) -> Floats:
    """Return the log of the regularised incomplete gamma function: P(a, x), or Q(a, x) if `upper`."""
    from scipy.special import gammainc, gammaincc, gammaln

    def far(a: Floats, x: Floats) -> Floats:
        if upper:  # DLMF 8.9.2, contracted
            fraction = _continued(lambda n: n * (a - n), lambda n: x + 2 * n + 1 - a)
        else:  # DLMF 8.9.1
            fraction = _continued(lambda n: -(a + n // 2) * x if n % 2 else n // 2 * x, lambda n: a + n)
        return a * np.log(x) - x - gammaln(a) - np.log(fraction)

    own, other = (gammaincc, gammainc) if upper else (gammainc, gammaincc)
    return _log_probability(own, other, far, a, x)


def log_incomplete_beta(a: Floats, b: Floats, x: Floats, rest: Floats) -> Floats:
    """Return the log of the regularised incomplete beta function. `rest` is 1 - x, with its own digits."""
    from scipy.special import betainc, betaincc, betaln

    def near(a: Floats, b: Floats, x: Floats, rest: Floats) -> Floats:
        found, small = np.empty(x.shape), x <= 0.5
        found[small], found[~small] = (
            betainc(a[small], b[small], x[small]),
            betaincc(b[~small], a[~small], rest[~small]),
        )
        return found

    def far(a: Floats, b: Floats, x: Floats, rest: Floats) -> Floats:
        def numerator(n: int) -> Floats:  # DLMF 8.17.22
            m = n // 2
            return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n))

        fraction = _continued(numerator, lambda _: np.ones(1))
        return a * np.log(x) + b * np.log(rest) - np.log(a) - betaln(a, b) - np.log(fraction)

    return _log_probability(near, lambda a, b, x, rest: near(b, a, rest, x), far, a, b, x, rest)


def _log_probability(
    probability: Callable[..., Floats], complement: Callable[..., Floats], far: Callable[..., Floats], *parts: Floats
) -> Floats:
    """Return the log of a probability, from its `complement` near 1, and from the log `far` near 0."""
    shape = np.broadcast(*parts).shape
    flat = [np.broadcast_to(part, shape).ravel() for part in parts]
    probs = probability(*flat)
    logs = np.log(probs)
    if (large := probs > 0.99).any():
        logs[large] = np.log1p(-complement(*(part[large] for part in flat)))
    if (small := probs < _UNDERFLOW).any():
        logs[small] = np.fmax(far(*(part[small] for part in flat)), -np.inf)
    return logs.reshape(shape)


def _continued(numerator: Callable[[int], Floats], denominator: Callable[[int], Floats]) -> Floats:
    """Return b₀ + a₁ / (b₁ + a₂ / (b₂ + …)), from the inside out."""
    value = denominator(_FRACTION_TERMS)
    for n in range(_FRACTION_TERMS, 0, -1):
        value = denominator(n - 1) + numerator(n) / value
    return value
