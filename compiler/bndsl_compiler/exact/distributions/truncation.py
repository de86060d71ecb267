"""The moments of a truncated family, where the range is so narrow or so far out that their closed form cancels."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions.base import Eta, Numeric, quietly
from bndsl_compiler.ir.parameters import Floats

_CANCELLED = 1e-4  # a variance this much smaller than the terms that it comes from has lost digits
_NODES = 64
_REACH = 60.0  # in units of the distance over which the density falls by a factor of e


@quietly
def truncated_moments(family: Numeric, eta: Eta, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the variance given that low < Y ≤ high, where either bound may be infinite."""
    whole, (mean, variance) = family.moments(eta), family.moments_between(eta, low, high)
    uncut = (low == -np.inf) & (high == np.inf)
    mean, variance = np.where(uncut, whole[0], np.clip(mean, low, high)), np.where(uncut, whole[1], variance)
    mean, variance = (np.array(array) for array in np.broadcast_arrays(mean, variance))
    doubtful = ~uncut & ~family.is_point(eta) & (variance < _CANCELLED * (mean**2 + whole[1]))
    if doubtful.any():
        low, high, *own = (np.broadcast_to(array, mean.shape)[doubtful][:, None] for array in (low, high, *eta))
        found = _from_the_heavier_end(family, own, low, high)
        mean[doubtful], variance[doubtful] = np.where(np.isnan(found), (mean[doubtful], variance[doubtful]), found)
    return mean, variance


def _from_the_heavier_end(family: Numeric, eta: Eta, low: Floats, high: Floats) -> Floats:
    """Sum a count's terms, or apply a Gauss-Legendre rule. The result is NaN unless that finds all of the mass."""
    low, high = (np.floor(low) + 1, np.floor(high)) if family.whole else (low, high)
    mass = family.log_between(eta, low - family.whole, high)
    at_low, at_high = (np.fmax(family.log_prob(eta, end), -np.inf) for end in (low, high))
    end, side = np.where(at_low >= at_high, low, high), np.where(at_low >= at_high, 1.0, -1.0)
    if family.whole:
        steps = np.arange(float(_NODES))
        widths = 1.0 * (steps <= high - low)
    else:
        nodes, weights = np.polynomial.legendre.leggauss(_NODES)
        half = np.minimum(high - low, _REACH * np.exp(mass - np.maximum(at_low, at_high))) / 2
        steps, widths = half * (nodes + 1), half * weights
    probs = widths * np.exp(family.log_prob(eta, end + side * steps) - mass)
    total = probs.sum(axis=1, keepdims=True)
    shift = (probs * steps).sum(axis=1, keepdims=True) / total
    variance = (probs * (steps - shift) ** 2).sum(axis=1, keepdims=True) / total
    return np.where(np.abs(total - 1) < 1e-7 + 1e-14 * np.abs(mass), (end + side * shift, variance), np.nan)[..., 0]
