"""The marginal of a count: a finite mixture of its family, with a component for each state of its discrete parents."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC
from bndsl_compiler.exact.distributions.base import count_quantile
from bndsl_compiler.ir.limits import MIXTURE_COMPONENTS
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.results import Components, Moments

_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


@dataclass(frozen=True, eq=False)
class CountMixture:
    """A mixture for each row. A row that observes the count has a point mass instead."""

    family: str
    weights: Floats  # (components, rows)
    arguments: Floats  # (components, rows)
    observed: Floats | float = np.nan  # (rows,); NaN where the count is missing

    @classmethod
    def of(cls, components: Components) -> CountMixture:
        assert components.arguments is not None
        return cls(components.family, components.weights[:, None], components.arguments[:, None])

    def moments(self) -> Moments:
        """Return the mean (1, rows) and the variance (1, 1, rows), by the law of total variance."""
        means, variances = NUMERIC[self.family].moments(self.arguments)
        mean = (self.weights * means).sum(axis=0)
        variance = (self.weights * (variances + (means - mean) ** 2)).sum(axis=0)
        missing = np.isnan(self.observed)
        return Moments(np.where(missing, mean, self.observed)[None], np.where(missing, variance, 0.0)[None, None])

    def tail(self, tail: Range) -> Floats:
        """Return the tail's probability in each row."""
        probs = np.minimum((self.weights * NUMERIC[self.family].tail(self.arguments, tail)).sum(axis=0), 1.0)
        return np.where(np.isnan(self.observed), probs, _COMPARISONS[tail.operator](self.observed, tail.threshold))

    # The rest are for a mixture of one row that does not observe the count.

    def listed(self) -> Moments:
        """Return the moments, with the distinct components unless there are too many."""
        kept, moments, components = self.weights[:, 0] > 0, self.moments(), None
        arguments, groups = np.unique(self.arguments[kept, 0], return_inverse=True)
        if len(arguments) <= MIXTURE_COMPONENTS:
            weights = np.bincount(groups, self.weights[kept, 0]).astype(float)
            order = np.argsort(-weights, kind="stable")
            means, variances = NUMERIC[self.family].moments(arguments[order])
            components = Components(
                weights[order], means[:, None], variances[:, None, None], self.family, arguments[order]
            )
        return Moments(moments.mean[..., 0], moments.cov[..., 0], components)

    @np.errstate(all="ignore")
    def pmf(self, y: Floats) -> Floats:
        probs = np.exp(NUMERIC[self.family].log_prob(np.log(self.arguments[:, 0]), y[..., None]))
        return np.where((y < 0) | (y > np.floor(y)) | np.isinf(y), 0.0, probs @ self.weights[:, 0])

    def cdf(self, y: Floats) -> Floats:
        probs = NUMERIC[self.family].cdf(self.arguments[:, 0], np.floor(np.clip(y, 0, 1e300))[..., None])
        return np.where(y < 0, 0.0, np.minimum(probs @ self.weights[:, 0], 1.0))

    def quantile(self, level: Floats) -> Floats:
        moments = self.moments()
        return count_quantile(self.cdf, level, moments.mean[0, 0], moments.cov[0, 0, 0])
