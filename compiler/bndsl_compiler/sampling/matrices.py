"""Tests and inverses of batches of covariance matrices, in NumPy."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats


def is_definite(covs: Floats, margin: float) -> Flags:
    """Flag the covariances whose correlation matrix has no eigenvalue under `margin`."""
    scales = np.sqrt(np.maximum(covs.diagonal(axis1=-2, axis2=-1), np.finfo(float).tiny))
    return np.asarray(np.linalg.eigvalsh(covs / scales[..., None] / scales[..., None, :])[..., 0] > margin)


def logdet_and_inverse(covs: Floats) -> tuple[Floats, Floats]:
    """Return log|cov| and cov⁻¹. A singular covariance gives NaN, rather than an error or an infinite density."""
    sign, logdet = np.linalg.slogdet(covs)
    valid = (sign > 0) & np.isfinite(logdet)
    return np.where(valid, logdet, np.nan), np.linalg.inv(
        np.where(valid[..., None, None], covs, np.eye(covs.shape[-1]))
    )
