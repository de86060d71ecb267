"""Square roots of covariances, which may be singular. Leading axes are a batch."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from bndsl_compiler.ir.parameters import Floats

_EPSILON = float(np.finfo(float).eps)
_CLEAR_PIVOT = 1e-3  # a component that keeps this share of its deviation, given those before it, is far from certain


def covariance_root(covariance: Floats) -> Floats:
    """R with R·Rᵀ = covariance: lower triangular as a rule, but with columns of exact zeros for any rank it lacks.

    The rank is judged on the correlations, so that units cannot change it.
    """
    deviations = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    with suppress(np.linalg.LinAlgError):
        root = np.linalg.cholesky(covariance)
        if not (np.diagonal(root, axis1=-2, axis2=-1) < _CLEAR_PIVOT * deviations).any():
            return root.astype(float, copy=False)
    units = np.where(deviations > 0, deviations, 1.0)
    correlations = np.nan_to_num(covariance / units[..., :, None] / units[..., None, :])
    variances, directions = np.linalg.eigh(correlations)
    variances = np.where(variances > 4 * _EPSILON * covariance.shape[-1] * variances[..., -1:], variances, 0.0)
    return deviations[..., :, None] * directions * np.sqrt(variances)[..., None, :]
