"""Summarises a mixture of Gaussians by its moments, its components and the probability of a range."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import moment_match
from bndsl_compiler.exact.static.inference import Mixture
from bndsl_compiler.ir.limits import MIXTURE_COMPONENTS
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.results import Components, Moments

_ALIKE = 2.0**-36  # components are one where they differ by less than this share of their own stds
_ON_THRESHOLD = 1e-15  # relative: a point mass at 0.1 + 0.2 is not above 0.3
_erfc = np.vectorize(math.erfc, otypes=[float])


def row_moments(mixture: Mixture) -> Moments:
    """Return the mean (size, rows) and the covariance (size, size, rows)."""
    return Moments(*moment_match(mixture.weights, mixture.gaussians.mean, _covs(mixture)))


def whole_mixture(mixture: Mixture) -> Moments:
    """Return the moments of the only row, and its distinct components where there are not too many to list."""
    weights, means, covs = mixture.weights[:, 0], mixture.gaussians.mean[..., 0], mixture.gaussians.cov[:, 0]
    sqrts = mixture.gaussians.cov_sqrt[:, 0]
    if len(weights) == 1:
        return Moments(means[0], covs[0], Components(np.ones(1), means, covs, cov_sqrts=sqrts))
    moments = row_moments(mixture)
    kept = np.flatnonzero(weights)
    means, covs = means[kept % len(means)], covs[kept % len(covs)]
    _, first, groups = np.unique(_signatures(means, covs), return_index=True, return_inverse=True)
    components = None
    if len(first) <= MIXTURE_COMPONENTS:
        weights = np.bincount(groups, weights[kept]).astype(float)
        order = np.lexsort((means[first, 0], -weights))
        listed = first[order]
        components = Components(weights[order], means[listed], covs[listed], cov_sqrts=sqrts[kept[listed] % len(sqrts)])
    return Moments(moments.mean[..., 0], moments.cov[..., 0], components)


def tail_probabilities(mixture: Mixture, within: Range) -> Floats:
    """Return the probability that a scalar lies in a range, (rows,)."""
    means, stds = mixture.gaussians.mean[:, 0], np.sqrt(_covs(mixture)[:, 0, 0])
    return np.minimum((mixture.weights * range_probabilities(means, stds, within)).sum(axis=0), 1.0)


@np.errstate(all="ignore")
def range_probabilities(means: Floats, stds: Floats, within: Range) -> Floats:
    """Return each Gaussian's probability of a range, as a difference within the smaller tail to keep its digits."""
    points = means
    for end in filter(math.isfinite, (within.low, within.high)):
        points = np.where(np.abs(means - end) <= _ON_THRESHOLD * abs(end), end, points)
    low, high = ((end - means) / np.where(stds > 0, stds, 1.0) / math.sqrt(2) for end in (within.low, within.high))
    mirrored = low + high < 0
    spread = _erfc(np.where(mirrored, -high, low))
    if math.isfinite(within.high - within.low):
        spread = spread - _erfc(np.where(mirrored, -low, high))
    return np.where(stds > 0, spread / 2, within.contains(points))


def _covs(mixture: Mixture) -> Floats:
    """Return the covariances, (c, size, size, rows)."""
    covs = mixture.gaussians.cov.transpose(0, 2, 3, 1)
    return mixture.system.by_row(covs) if mixture.system else covs


def _signatures(means: Floats, covs: Floats) -> np.ndarray:
    """Return for each component bytes that it shares only with those which differ from it by rounding."""
    stds = np.sqrt(np.diagonal(covs, axis1=1, axis2=2))
    units = np.ldexp(1.0, np.frexp(stds)[1])
    coarse_means = np.where(stds > 0, np.round(means / units / _ALIKE), means)
    coarse_covs = np.round(covs / units[:, :, None] / units[:, None, :] / _ALIKE).reshape(len(covs), -1)
    signatures = np.concatenate([units, coarse_means, coarse_covs], axis=1) + 0.0  # no negative zero
    return np.ascontiguousarray(signatures).view(f"V{signatures[0].nbytes}")[:, 0]
