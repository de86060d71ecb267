"""Importance sampling from Laplace's approximation, with randomised Sobol points that are the same on every call.

The proposal has heavier tails than a Gaussian. Where a factor bounds its predictor, each coordinate is drawn from
what the earlier ones leave of its range, as in the simulator of Geweke, Hajivassiliou and Keane.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from bndsl_compiler.exact.quadrature.integrand import Integrand, Nodes, log_normal
from bndsl_compiler.exact.quadrature.methods import Effort
from bndsl_compiler.exact.quadrature.peaks import Peaks, find_peaks
from bndsl_compiler.ir.parameters import Floats, Ints

_REPLICATES = 8  # independent randomisations, whose spread gives the standard error
_BITS = 30
_MOST_NUMBERS = 2**22


def importance_sample(integrand: Integrand, effort: Effort) -> tuple[Nodes, Floats]:
    """Return the weighted draws, and the standard error of each log integral or standardised mean if that is more."""
    size, peaks = integrand.dimensions, find_peaks(integrand)
    points = _sobol(size, max(3, int(np.log2(min(effort.nodes, effort.draws, _MOST_NUMBERS / size) / _REPLICATES))))
    draws = _REPLICATES * points.shape[1]
    shape = (int(integrand.sources.max()) + 1, size, _REPLICATES, 1)
    shifts = np.random.default_rng(0).integers(2**_BITS, size=shape)  # one for each row, so that their errors cancel
    parts, errors, step = [], np.empty(len(integrand)), max(1, _MOST_NUMBERS // 4 // (draws * size))
    for start in range(0, len(integrand), step):
        index = np.arange(start, min(start + step, len(integrand)))
        some, peak = integrand.take(index), peaks.take(index)
        uniform = ((points[:, None] ^ shifts[some.sources]).reshape(len(index), size, draws) + 0.5) / 2**_BITS
        u, log_density = _proposed(some, peak, uniform)
        z = peak.points(u)
        logs = np.fmax(some.log(z) + peak.log_volume - log_density - np.log(draws), -np.inf)
        parts.append(Nodes.of(index, z, logs))
        errors[index] = _standard_errors(u, logs)
    return Nodes.joined(parts), errors


@lru_cache(maxsize=4)
def _sobol(size: int, power: int) -> Ints:
    from scipy.stats import qmc

    points = qmc.Sobol(size, bits=_BITS, seed=0).random_base2(power)
    return np.asarray(points.T * 2**_BITS).astype(np.int64)


def _proposed(integrand: Integrand, peaks: Peaks, uniform: Floats) -> tuple[Floats, Floats]:
    """Return u = sinh(k·v)/k for standard normal v within the bounds, and its log density."""
    from scipy.special import log_ndtr, ndtri, ndtri_exp

    size = integrand.dimensions
    k = 0.5 * size**-0.25  # which keeps the variance that the tails add to the weights the same in any dimension
    v, log_masses = ndtri(uniform), 0.0
    u = np.sinh(k * v) / k
    bounded = [(factor, factor.bounds) for factor in integrand.factors if factor.bounds is not None]
    if bounded:
        slopes = np.concatenate([factor.loadings @ peaks.root for factor, _ in bounded], axis=1)
        gaps = np.concatenate([ends - f.predictors(peaks.mode[..., None]) for f, ends in bounded], axis=1)
        last = np.where(slopes.any(axis=2), size - 1 - (slopes[..., ::-1] != 0).argmax(axis=2), -1)
        for axis in np.unique(last[last >= 0]):
            ends = (gaps[..., None] - (slopes[..., :axis] @ u[:, :axis])[:, :, None]) / slopes[..., axis, None, None]
            applies = (last == axis)[..., None]
            low = np.arcsinh(k * np.where(applies, ends.min(axis=2), -np.inf).max(axis=1)) / k
            high = np.arcsinh(k * np.where(applies, ends.max(axis=2), np.inf).min(axis=1)) / k
            flipped = low + high > 0  # the lower tail keeps its digits
            below, above = log_ndtr(np.where(flipped, -high, low)), log_ndtr(np.where(flipped, -low, high))
            log_mass = np.fmax(above + np.log(-np.expm1(below - above)), -np.inf)
            level = np.where(flipped, 1 - uniform[:, axis], uniform[:, axis])
            drawn = np.where(log_mass > -np.inf, ndtri_exp(np.logaddexp(below, np.log(level) + log_mass)), 0.0)
            v[:, axis], log_masses = np.where(flipped, -drawn, drawn), log_masses + log_mass
            u[:, axis] = np.sinh(k * v[:, axis]) / k
    return u, log_normal(v) - np.log1p((k * u) ** 2).sum(axis=1) / 2 - log_masses


def _standard_errors(u: Floats, logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    weights = (weights / weights.sum(axis=1, keepdims=True))[:, None]
    centred = u - (weights * u).sum(axis=2, keepdims=True)
    moments = weights * centred / np.sqrt((weights * centred**2).sum(axis=2, keepdims=True))
    sums = np.concatenate([weights, moments], axis=1).reshape(len(u), u.shape[1] + 1, _REPLICATES, -1).sum(axis=3)
    variances = _REPLICATES * sums.var(axis=2, ddof=1)
    errors = np.sqrt(np.maximum(variances[:, 0], variances[:, 1:].mean(axis=1)))
    return np.where(logs.max(axis=1) > -np.inf, np.fmin(errors, 1.0), 0.0)
