"""The interfaces that a family implements, according to its role in inference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.ranges import Range

_LARGEST_COUNT = 2.0**52  # above this, floats cannot hold every whole number


class TableFamily(ABC):
    """A family whose parameter is a conditional probability table."""

    @abstractmethod
    def probs(self, values: Floats, success: int) -> Floats:
        """Return the probability of each state, (..., states), from the parameter's values."""


class GLM(ABC):
    """A family in the likelihood role: a generalised linear model (McCullagh and Nelder, 1989).

    The linear predictor `eta` and the response `y` have the shape (..., size, rows). The size is the number of states
    for a discrete variable, whose `y` is one-hot or holds proportions, and is 1 for a numeric one.
    """

    @abstractmethod
    def log_prob(self, eta: Floats, y: Floats) -> Floats:
        """Return log p(y | eta), of shape (..., 1, rows)."""

    @abstractmethod
    def expansion(self, eta: Floats, y: Floats) -> tuple[Floats, Floats, Floats, Floats | None]:
        """Return `log_prob` up to a term in y alone, its gradient in `eta`, and the Fisher information as d and v.

        The information is diag(d) - v·vᵀ, and `v` is None if it is 0.
        """


class CountGLM(GLM):
    """A GLM for whole numbers, whose one `argument` is exp(eta)."""

    @abstractmethod
    def moments(self, argument: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the variance."""

    @abstractmethod
    def cdf(self, argument: Floats, y: Floats) -> Floats:
        """Return P(Y ≤ y), for whole numbers y ≥ 0."""

    @abstractmethod
    def sf(self, argument: Floats, y: Floats) -> Floats:
        """Return P(Y > y) for whole numbers y ≥ 0, without subtracting from 1."""

    @abstractmethod
    def rate_statistics(self, offset: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return (a, b) such that, where the argument is θ·exp(offset), `log_prob` is a·log θ - b·θ + constant."""

    def tail(self, argument: Floats, tail: Range) -> Floats:
        last = np.floor(tail.threshold) if tail.operator in (">", "<=") else np.ceil(tail.threshold) - 1
        if last < 0:
            return np.full(argument.shape, float(tail.operator[0] == ">"))
        return (self.sf if tail.operator[0] == ">" else self.cdf)(argument, last)

    def sample(self, argument: Floats, uniform: Floats) -> Floats:
        """Sample by inverting the distribution function. The result is infinite where the argument overflows."""
        return count_quantile(lambda y: self.cdf(argument, y), uniform, *self.moments(argument))


@np.errstate(all="ignore")
def count_quantile(cdf: Callable[[Floats], Floats], level: Floats, mean: Floats, variance: Floats) -> Floats:
    """Return the least whole number whose `cdf` reaches `level`, by bisection within Cantelli's bounds."""
    odds = np.clip(level / (1 - level), 1e-18, 1e18)
    low = np.maximum(np.floor(mean - np.sqrt(variance / odds)), 0) - 1
    high = np.ceil(mean + np.sqrt(variance * odds))
    low, high = np.where(high < _LARGEST_COUNT, (low, high), np.inf)
    while (unsettled := high - low > 1).any():
        middle = np.where(unsettled, np.floor((low + high) / 2), 0.0)
        reached = cdf(middle) >= level
        low, high = np.where(unsettled & ~reached, middle, low), np.where(unsettled & reached, middle, high)
    return high
