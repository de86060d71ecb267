"""Operations on batches of small matrices and Gaussians. After the first two, the batch is the last axis."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Ints

_EPSILON = float(np.finfo(float).eps)
_ROUNDING = 1e-10  # in a correlation
_CLEAR_PIVOT = 1e-3  # a component that keeps this share of its std, given those before it, is far from a point mass


def covariance_sqrt(covariance: Floats) -> Floats:
    """Return S with S·Sᵀ = covariance, (..., n, n): the Cholesky factor, or one with a zero column for each lost rank.

    The rank is judged on the correlations, so that units cannot change it.
    """
    stds = np.sqrt(covariance.diagonal(axis1=-2, axis2=-1))
    if np.count_nonzero(covariance) == np.count_nonzero(stds):
        return np.sqrt(covariance)
    with suppress(np.linalg.LinAlgError):
        cholesky = np.linalg.cholesky(covariance)
        if not (cholesky.diagonal(axis1=-2, axis2=-1) < _CLEAR_PIVOT * stds).any():
            return cholesky.astype(float, copy=False)
    units = np.where(stds > 0, stds, 1.0)
    correlations = np.nan_to_num(covariance / units[..., :, None] / units[..., None, :])
    variances, directions = np.linalg.eigh(correlations)
    variances = np.where(variances > 4 * _EPSILON * covariance.shape[-1] * variances[..., -1:], variances, 0.0)
    return stds[..., :, None] * directions * np.sqrt(variances)[..., None, :]


def is_covariance(matrices: Floats) -> Flags:
    """Flag the matrices (..., n, n) that are symmetric and positive semidefinite, up to rounding in any units."""
    stds = np.sqrt(np.abs(matrices.diagonal(axis1=-2, axis2=-1)))
    units = np.where(stds > 0, stds, 1.0)
    scaled = matrices / units[..., :, None] / units[..., None, :]
    symmetric = np.abs(scaled - scaled.mT).max(axis=(-2, -1)) <= _ROUNDING
    return np.asarray(symmetric & (np.linalg.eigvalsh(scaled)[..., 0] >= -_ROUNDING))


def matvec(matrices: Floats, vectors: Floats) -> Floats:
    """Multiply (..., i, j, batch or 1) by (..., j, batch)."""
    if matrices.shape[-2] == 1:
        return matrices[..., 0, :] * vectors
    if matrices.shape[-1] == 1:
        return matrices[..., 0] @ vectors
    return np.einsum("...ijn,...jn->...in", matrices, vectors)


def matmul(left: Floats, right: Floats) -> Floats:
    """Multiply (..., i, j, batch) by (..., j, k, batch)."""
    return np.einsum("...ijn,...jkn->...ikn", left, right)


def gram(matrices: Floats) -> Floats:
    """Return M·Mᵀ."""
    return matmul(matrices, matrices.swapaxes(-2, -3))


def congruence(outer: Floats, inner: Floats) -> Floats:
    """Return outer · inner · outerᵀ."""
    return matmul(matmul(outer, inner), outer.swapaxes(-2, -3))


def moment_match(weights: Floats, means: Floats, covs: Floats) -> tuple[Floats, Floats]:
    """Return the mean and covariance of mixtures, whose c components are on the first axis of each argument."""
    weights = np.broadcast_to(weights, (len(weights), means.shape[-1]))
    # About the heaviest component, so that a value which all of them share comes back with no rounding.
    centre = means[0] if len(means) == 1 else np.take_along_axis(means, weights.argmax(axis=0)[None, None], axis=0)[0]
    offsets = means - centre
    shift = np.einsum("cr,car->ar", weights, offsets)
    offsets -= shift
    cov = np.einsum("cr,cabr->abr", weights, covs) + np.einsum("car,cbr->abr", weights[:, None] * offsets, offsets)
    return centre + shift, (cov + cov.swapaxes(0, 1)) / 2


def moment_match_runs(weights: Floats, means: Floats, covs: Floats, starts: Ints, runs: Ints) -> tuple[Floats, Floats]:
    """As `moment_match`, where the components of each mixture are a run of neighbours in the batch."""
    heaviest = np.arange(len(weights)) * (weights == np.maximum.reduceat(weights, starts)[runs])
    centre = means[..., np.maximum.reduceat(heaviest, starts)]
    centre = centre + np.add.reduceat(weights * (means - centre[..., runs]), starts, axis=-1)
    offsets = means - centre[..., runs]
    cov = np.add.reduceat(weights * (covs + offsets[:, None] * offsets), starts, axis=-1)
    return centre, (cov + cov.swapaxes(0, 1)) / 2
