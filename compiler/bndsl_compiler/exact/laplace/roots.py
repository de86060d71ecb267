"""Square roots of stacks of covariances, and Gauss-Hermite rules. The roots are continuous in their matrices."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

import numpy as np

from bndsl_compiler.ir.parameters import Floats

_ROUNDING = 1e-11  # an eigenvalue of a correlation matrix that stands for 0


def stds_of(covs: Floats) -> Floats:
    return np.sqrt(np.maximum(np.diagonal(covs, axis1=-2, axis2=-1), 0.0))


def symmetric_roots(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the symmetric square roots and their pseudo-inverses, of matrices whose entries are of order 1."""
    values, vectors = eigh(matrices)
    roots = np.sqrt(np.where(values > _ROUNDING, values, 0.0))[..., None, :]
    return (vectors * roots) @ vectors.mT, (vectors * reciprocal(roots)) @ vectors.mT


def roots(covs: Floats, stds: Floats | None = None) -> tuple[Floats, Floats]:
    """Return R with R·Rᵀ = cov, and a generalised inverse of R. Rounding is judged on the scale of the `stds`."""
    stds = stds_of(covs) if stds is None else stds
    scales = reciprocal(stds)
    root, inverse = symmetric_roots(covs * scales[..., None] * scales[..., None, :])
    return root * stds[..., None], inverse * scales[..., None, :]


def eigh(matrices: Floats) -> tuple[Floats, Floats]:
    return (matrices[..., 0], np.ones_like(matrices)) if matrices.shape[-1] == 1 else np.linalg.eigh(matrices)


def reciprocal(values: Floats) -> Floats:
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


@lru_cache(maxsize=16)
def gauss_hermite(dimensions: int, most: int) -> tuple[Floats, Floats]:
    """Return about the `most` nodes (dimensions, nodes) for a standard normal, at least 3 a side, and their weights."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(min(max(3, int(most ** (1 / dimensions) + 1e-9)), 30))
    grid = np.array(list(product(range(len(nodes)), repeat=dimensions))).T
    products = (weights / weights.sum())[grid].prod(axis=0)
    return nodes[grid[:, products > 1e-15]], products[products > 1e-15]
