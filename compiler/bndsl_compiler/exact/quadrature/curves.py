"""The density, distribution function and quantiles of an integrated marginal. Each is a ratio of two likelihoods."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from bndsl_compiler.exact.distributions.base import count_quantile
from bndsl_compiler.exact.quadrature.batch import range_probability, row_logliks
from bndsl_compiler.exact.quadrature.groups import with_values
from bndsl_compiler.exact.quadrature.methods import Effort
from bndsl_compiler.exact.static.observation_pattern import Column
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import Rows

_EFFORT = Effort(200_000)
_DENSITY_NODES = 2e6  # for all the points together
_MOST_STEPS = 100


@dataclass(frozen=True, eq=False)
class IntegratedCurve:
    """The posterior of one numeric component, given the evidence in the only `row`. Nothing is computed until asked."""

    network: Network
    parameters: Parameters
    row: Rows
    column: Column
    log_evidence: float
    mean: float
    variance: float
    error: float  # of the integrals, beyond which a quantile need not be sought

    def pdf(self, x: Floats) -> Floats:
        points, name = np.ravel(x), self.column[0]
        ranges = dict(self.row.ranges)
        inside = ranges.pop(self.column, Range()).contains(points)
        inside &= ~self.network.variables[name].support.excludes(points)
        rows = replace(self.row, ranges=ranges).take(np.zeros(np.count_nonzero(inside), dtype=int))
        rows = with_values(self.network, rows, [self.column], points[None, inside])
        heights = np.zeros(len(points))
        logliks = row_logliks(self.network, self.parameters, rows, Effort.shared(_DENSITY_NODES, rows.count))
        heights[inside] = np.exp(logliks - self.log_evidence)
        return heights.reshape(np.shape(x))

    def cdf(self, x: Floats) -> Floats:
        return np.vectorize(lambda point: self._tails(point)[0], otypes=[float])(x)

    def quantile(self, level: Floats) -> Floats:
        if self.network.variables[self.column[0]].is_count:
            return count_quantile(self.cdf, level, np.array(self.mean), np.array(self.variance))
        return np.vectorize(self._quantile, otypes=[float])(level)

    def _tails(self, x: float) -> tuple[float, float]:
        """Return P(X ≤ x) and P(X > x). The one further from the mean is integrated, so that it keeps its digits."""
        if not math.isfinite(x):
            return float(x > 0), float(x < 0)
        upper = x > self.mean
        target = Target("", *self.column, Range.tail(">" if upper else "<=", x))
        found = range_probability(
            self.network, self.parameters, self.row, target, np.array([self.log_evidence]), _EFFORT
        )
        tail = float(np.ravel(found.marginals[""])[0])
        return (1 - tail, tail) if upper else (tail, 1 - tail)

    def _quantile(self, level: float) -> float:
        """Use the secant method on the normal score of the distribution function, and bisection where that falters."""
        normal, sd = NormalDist(), math.sqrt(self.variance) if math.isfinite(self.variance) else 1.0
        goal, low, high = normal.inv_cdf(level), -math.inf, math.inf
        within = self.row.ranges.get(self.column, Range())
        x, last = (self.mean if math.isfinite(self.mean) else 0.0) + goal * sd, (math.nan, math.nan)
        if not within.low < x < within.high:
            x = (self.mean + (within.low if x <= within.low else within.high)) / 2
        for step in range(_MOST_STEPS if sd else 0):
            below, above = self._tails(x)
            score = normal.inv_cdf(tail) if (tail := min(below, above)) > 0 else -math.inf
            gap = (score if below < above else -score) - goal
            low, high = (low, x) if gap >= 0 else (x, high)
            slope = (gap - last[1]) / (x - last[0]) if x != last[0] else math.nan
            last, x = (x, gap), x - gap / (slope if 0 < slope < math.inf else 1 / sd)
            if abs(gap) < max(1e-6, self.error):
                return x if low <= x <= high else last[0]
            if high - low <= 1e-13 * max(abs(low), abs(high)) < math.inf:  # a point mass
                break
            if math.isinf(high - low):
                x = x if math.isfinite(x) else last[0] - math.copysign(sd * 2**step, gap)
            elif not low < x < high or (step > 6 and step % 2):
                x = (low + high) / 2
        return high if math.isfinite(high) else x
