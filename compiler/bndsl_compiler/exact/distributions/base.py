"""The interfaces that a family implements, according to its role in inference."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from typing import ClassVar, NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.distributions.special import log_difference
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.ranges import Range

# The arguments of a family, each on its unconstrained `Scale`. They need only broadcast with each other and with `y`.
Eta = Sequence[Floats]

LARGEST_COUNT = 2.0**52  # above this, floats cannot hold every whole number
_FEW_COUNTS = 256
_STEP = 4e-3  # of a difference, in units of the distance over which the log density bends

quietly = np.errstate(all="ignore")


class TableFamily(ABC):
    """A family whose parameter is a conditional probability table."""

    @abstractmethod
    def probs(self, values: Floats, success: int) -> Floats:
        """Return the probability of each state, (..., states), from the parameter's values."""


class GLM(ABC):
    """A generalised linear model with a vector of linear predictors (McCullagh and Nelder, 1989).

    The linear predictor `eta` and the response `y` have the shape (..., states, rows). `y` is one-hot or holds
    proportions.
    """

    @abstractmethod
    def log_prob(self, eta: Floats, y: Floats) -> Floats:
        """Return log p(y | eta), of shape (..., 1, rows)."""

    @abstractmethod
    def expansion(self, eta: Floats, y: Floats) -> tuple[Floats, Floats, Floats, Floats | None]:
        """Return `log_prob` up to a term in y alone, its gradient in `eta`, and the Fisher information as d and v.

        The information is diag(d) - v·vᵀ, and `v` is None if it is 0.
        """


class Expansion(NamedTuple):
    """A log probability to second order in `eta`."""

    log_prob: Floats
    score: tuple[Floats, ...]
    information: tuple[tuple[Floats, ...], ...]  # observed: minus the Hessian

    @classmethod
    def of(cls, log_prob: Floats, score: Sequence[Floats], triangle: Sequence[Floats]) -> Expansion:
        """Build one from the upper triangle of the information, row by row."""
        axis = range(len(score))
        entries = dict(zip(combinations_with_replacement(axis, 2), triangle, strict=True))
        return cls(log_prob, tuple(score), tuple(tuple(entries[min(i, j), max(i, j)] for j in axis) for i in axis))


class Univariate(ABC):
    """A family of one number or state, with scalar arguments. No method warns or raises."""

    scales: ClassVar[tuple[Scale, ...]]

    @abstractmethod
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        """Return log p(y | eta), which is -inf outside the support."""

    @abstractmethod
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        """Expand `log_prob`, up to a term in y alone, where y is in the support."""

    @abstractmethod
    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        """Return a rough `eta` for weighted data, by the method of moments."""

    def valid(self, eta: Eta) -> Flags:
        """Flag the arguments that define a distribution."""
        return reduce(np.logical_and, map(np.isfinite, eta))


class Numeric(Univariate):
    """A family of numbers."""

    whole: ClassVar[bool] = False  # of counts

    @abstractmethod
    def log_side(self, eta: Eta, y: Floats, upper: bool) -> Floats:
        """Return log P(Y ≤ y), or log P(Y > y) if `upper`, for any y, and without subtracting from 1."""

    @abstractmethod
    def moments(self, eta: Eta) -> tuple[Floats, Floats]:
        """Return the mean and the variance. Either may be infinite, and a mean that is undefined is NaN."""

    @abstractmethod
    def moments_between(self, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the variance given that low < Y ≤ high."""

    @abstractmethod
    def quantile(self, eta: Eta, level: Floats) -> Floats:
        """Invert the distribution function. At uniform levels, this samples."""

    def is_point(self, eta: Eta) -> Flags:
        """Flag the point masses of a continuous family. There `log_prob` is the log of a probability."""
        return np.zeros(1, dtype=bool)

    def log_cdf(self, eta: Eta, y: Floats) -> Floats:
        return self.log_side(eta, y, False)

    def log_sf(self, eta: Eta, y: Floats) -> Floats:
        return self.log_side(eta, y, True)

    def before(self, eta: Eta, y: Floats) -> Floats:
        """Return x such that Y > x means Y ≥ y."""
        if self.whole:
            return np.ceil(y) - 1
        points = self.is_point(eta)
        return np.where(points, np.nextafter(y, -np.inf), y) if points.any() else y

    def bounds(self, eta: Eta, within: Range) -> tuple[Floats, Floats]:
        """Return a range as low < Y ≤ high."""
        low, high = np.array(within.low), np.array(within.high)
        low = self.before(eta, low) if within.includes_low else low
        return low, high if within.includes_high or math.isinf(high) else self.before(eta, high)

    @quietly
    def log_between(self, eta: Eta, low: Floats, high: Floats) -> Floats:
        """Return log P(low < Y ≤ high), as a difference within the smaller tail."""
        if np.all(high == np.inf):
            return self.log_sf(eta, low)
        below = self.log_cdf(eta, high)
        if np.all(low == -np.inf):
            return below
        above = self.log_sf(eta, low)
        from_above = log_difference(above, self.log_sf(eta, high))
        return np.where(above < below, from_above, log_difference(below, self.log_cdf(eta, low)))

    def log_within(self, eta: Eta, within: Range) -> Floats:
        return self.log_between(eta, *self.bounds(eta, within))

    def log_tail(self, eta: Eta, y: Floats, below: bool) -> Floats:
        """Return the log likelihood of a censored value: log P(Y ≥ y), or log P(Y ≤ y) if `below`."""
        return self.log_cdf(eta, y) if below else self.log_sf(eta, self.before(eta, y))

    def tail_expansion(self, eta: Eta, y: Floats, below: bool) -> Expansion:
        return self._by_differences(lambda moved: self.log_tail(moved, y, below), eta, y)

    def range_expansion(self, eta: Eta, within: Range) -> Expansion:
        end = np.array(within.low if math.isfinite(within.low) else within.high)
        return self._by_differences(
            lambda moved: self.log_within(moved, within), eta, np.round(end) if self.whole else end
        )

    @quietly
    def _by_differences(self, logs: Callable[[Eta], Floats], eta: Eta, y: Floats) -> Expansion:
        """Expand by differences of fourth order, as incomplete gamma and beta functions need. `y` sets the steps."""
        centre, density, axis = logs(eta), self.expansion(eta, y), range(len(eta))
        steps = []
        for i, scale in enumerate(self.scales):
            bend = np.abs(density.information[i][i]) + (density.score[i] ** 2 if scale is Scale.REAL else 1.0)
            steps.append(np.where(np.isfinite(bend), _STEP / np.sqrt(bend), _STEP))

        def along(*moved: int) -> tuple[Floats, Floats]:
            if any(np.isinf(steps[i]).all() for i in moved):  # the density does not depend on it
                return np.zeros(1), np.zeros(1)
            a, b, c, d = (
                logs([eta[i] + by * steps[i] if i in moved else eta[i] for i in axis]) - centre for by in (-2, -1, 1, 2)
            )
            return (8 * (c - b) - (d - a)) / 12, (16 * (b + c) - (a + d)) / 12

        slopes, bends = zip(*map(along, axis), strict=True)
        triangle = [
            (-bends[i] if i == j else (bends[i] + bends[j] - along(i, j)[1]) / 2) / (steps[i] * steps[j])
            for i, j in combinations_with_replacement(axis, 2)
        ]
        return Expansion.of(centre, [slopes[i] / steps[i] for i in axis], triangle)


class SizeBiased(Numeric):
    """A family of numbers from 0 up, whose truncated moments are probabilities of its size-biased distributions."""

    @abstractmethod
    def log_partial_moment(self, eta: Eta, order: int, low: Floats, high: Floats) -> Floats:
        """Return log E[Y^order; low < Y ≤ high]. For a count, the power is the falling factorial."""

    @quietly
    def moments_between(self, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        mass = self.log_between(eta, low, high)
        mean, square = (np.exp(self.log_partial_moment(eta, order, low, high) - mass) for order in (1, 2))
        return mean, np.where(np.isinf(square), np.inf, np.maximum(square + self.whole * mean - mean**2, 0.0))


def weighted_moments(y: Floats, weights: Floats) -> tuple[float, float]:
    """Return a mean, and a variance that is above 0, for a start."""
    if np.shape(weights) != y.shape or not weights.all():
        weights = np.broadcast_to(weights, y.shape)
        y, weights = y[weights > 0], weights[weights > 0]
    if not y.size:
        return 0.5, 1.0
    total = float(weights.sum())
    mean = float(np.vdot(y, weights)) / total
    return mean, float(np.vdot((y - mean) ** 2, weights)) / total or 0.01 * mean**2 or 1.0


@quietly
def count_quantile(cdf: Callable[[Floats], Floats], level: Floats, mean: Floats, variance: Floats) -> Floats:
    """Return the least whole number whose `cdf` reaches `level`, by bisection within Cantelli's bounds."""
    odds = np.clip(level / (1 - level), 1e-18, 1e18)
    low = np.maximum(np.floor(mean - np.sqrt(variance / odds)), 0) - 1
    high = np.ceil(mean + np.sqrt(variance * odds))
    low, high = np.where(high < LARGEST_COUNT, (low, high), np.inf)
    if np.ndim(mean) == 0 and (top := high.max(initial=0.0)) <= _FEW_COUNTS:  # then one call is quicker
        return np.minimum(np.searchsorted(cdf(np.arange(top + 1)), level), high)
    while (unsettled := high - low > 1).any():
        middle = np.where(unsettled, np.floor((low + high) / 2), 0.0)
        reached = cdf(middle) >= level
        low, high = np.where(unsettled & ~reached, middle, low), np.where(unsettled & reached, middle, high)
    return high
