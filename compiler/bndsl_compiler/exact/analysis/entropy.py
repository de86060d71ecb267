"""The differential entropy of a Gaussian mixture, whose components may be singular or point masses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.results import Components

_FLAT = 1e-11  # a smaller singular value of a correlation matrix's square root is only rounding error
_SAME = 1e-9
_KNOTS = np.array([-9, -6, -4, -2.5, -1.25, 0, 1.25, 2.5, 4, 6, 9])  # in standard deviations
_CELLS = 2**20
_WORK = 2**27  # the number of density evaluations for one integral


class Entropy(NamedTuple):
    nats: float
    dimensions: float  # the mean dimension of the components' supports
    integrated: bool  # False where it has a closed form


def mixture_entropy(mixture: Components, units: Floats) -> Entropy:
    """Return the entropy, with each coordinate measured in `units`. Entropies in the same units can be subtracted.

    Components with the same affine support share a density there, and the others are mutually singular.
    """
    assert mixture.cov_sqrts is not None
    means, cov_sqrts = (mixture.means - mixture.means[0]) / units, mixture.cov_sqrts / units[:, None]
    groups: list[tuple[Floats, Floats, list[int]]] = []
    for k, cov_sqrt in enumerate(cov_sqrts):
        basis = _span(cov_sqrt)
        for other, origin, members in groups:
            spanning = np.column_stack([basis, means[k] - origin])
            if other.shape == basis.shape and np.allclose(other @ (other.T @ spanning), spanning, 0, _SAME):
                members.append(k)
                break
        else:
            groups.append((basis, means[k], [k]))
    nats, dimensions, integrated = 0.0, 0.0, False
    for basis, origin, members in groups:
        mass = float(mixture.weights[members].sum())
        triangles = np.linalg.qr(cov_sqrts[members].mT @ basis).R.mT
        within = _density_entropy(mixture.weights[members] / mass, (means[members] - origin) @ basis, triangles)
        nats += mass * (within - math.log(mass))
        dimensions += mass * basis.shape[1]
        integrated |= basis.shape[1] > 0 and len(members) > 1
    return Entropy(nats, dimensions, integrated)


def _span(cov_sqrt: Floats) -> Floats:
    """Return an orthonormal basis of the covariance's range."""
    stds = np.linalg.norm(cov_sqrt, axis=1, keepdims=True)
    scale = np.where(stds > 0, stds, 1)
    vectors, values, _ = np.linalg.svd(cov_sqrt / scale, full_matrices=False)
    kept = vectors[:, values > _FLAT]
    return np.eye(len(kept)) if kept.shape[1] == len(kept) else np.linalg.qr(kept * scale)[0]


def _density_entropy(weights: Floats, means: Floats, cov_sqrts: Floats) -> float:
    """Use the closed form for one component, quadrature in one dimension, and otherwise quasi-Monte Carlo.

    The square roots are triangular and invertible.
    """
    count, size = means.shape
    pivots = np.abs(np.einsum("kii->ki", cov_sqrts))
    log_volumes = np.log(math.sqrt(2 * math.pi) * pivots).sum(axis=1)
    if count == 1 or size == 0:
        return float(log_volumes[0]) + size / 2
    whiten, log_peaks = np.linalg.inv(cov_sqrts), np.log(weights) - log_volumes

    def log_density(points: Floats) -> Floats:
        logs = []
        for chunk in np.array_split(points, 1 + points.size * count // _CELLS):
            z = (chunk - means[:, None]) @ whiten.swapaxes(1, 2)
            logs.append(np.logaddexp.reduce(log_peaks[:, None] - (z**2).sum(axis=2) / 2, axis=0))
        return np.concatenate(logs)

    if size == 1:
        return _by_quadrature(log_density, means[:, 0], pivots[:, 0])
    from scipy.special import ndtri

    z = ndtri(_even_points(size, 2 ** int(np.clip(math.log2(_WORK / count**2 / size), 4, 15))))
    # Each component's own density has a known mean, so only what the others add to it is integrated.
    excess = [
        (log_density(mean + z @ cov_sqrt.T) + (z**2).sum(axis=1) / 2).mean()
        for mean, cov_sqrt in zip(means, cov_sqrts, strict=True)
    ]
    return size / 2 - float(weights @ excess)


def _even_points(size: int, count: int) -> Floats:
    """Return a low-discrepancy set in the open unit cube, of shape (count, size)."""
    if size == 2:  # the golden ratio's lattice is as accurate here, and SciPy's `stats` takes long to import
        return (np.arange(count)[:, None] + 0.5) * [1 / count, (math.sqrt(5) - 1) / 2] % 1
    from scipy.stats import qmc

    return np.asarray(qmc.Sobol(size, rng=np.random.default_rng(0)).random(count).clip(1e-16, 1 - 1e-16))


def _by_quadrature(log_density: Callable[[Floats], Floats], means: Floats, stds: Floats) -> float:
    """Integrate by Gauss-Legendre between knots that follow every component, so that no narrow one is missed."""
    knots, widths = (means[:, None] + stds[:, None] * _KNOTS).ravel(), stds.repeat(len(_KNOTS))
    grains = 2.0 ** np.floor(np.log2(widths / 2))  # components of one width share their knots
    knots = np.unique(np.round(knots / grains) * grains)
    nodes, weights = np.polynomial.legendre.leggauss(16)
    halves = np.diff(knots)[:, None] / 2
    logs = log_density((knots[:-1, None] + halves * (1 + nodes)).reshape(-1, 1))
    return -float((halves * weights).ravel() @ (np.exp(logs) * logs))
