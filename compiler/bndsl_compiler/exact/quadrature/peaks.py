"""Laplace's approximation to each integrand of a batch, by Newton's method on central differences."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.quadrature.integrand import Factor, Integrand
from bndsl_compiler.ir.parameters import Floats, Ints

_DIFFERENCE = 0.03  # standard deviations: wide enough for the rounding in the likelihood of a large count
_LEAST_CURVATURE = 0.25  # of the prior's, where a likelihood is not log-concave
_LENGTHS = np.array([1.0, 4.0, 1 / 4, 1 / 16])
_MOST_STEPS = 60
_NEAR = 1e-4  # the squared length of a last step, in standard deviations


class Peaks(NamedTuple):
    """A Gaussian for each integral: z = mode + root · u, where u is standard normal."""

    mode: Floats  # (integrals, dimensions)
    root: Floats  # (integrals, dimensions, dimensions), lower triangular

    def take(self, index: Ints | slice) -> Peaks:
        return Peaks(self.mode[index], self.root[index])

    def points(self, u: Floats) -> Floats:
        """Map points (integrals or none, dimensions, n) to z."""
        return self.mode[..., None] + (self.root * u if self.mode.shape[1] == 1 else self.root @ u)

    @property
    def log_volume(self) -> Floats:
        return np.log(np.diagonal(self.root, axis1=1, axis2=2)).sum(axis=1, keepdims=True)


def find_peaks(whole: Integrand) -> Peaks:
    """Find each mode and the curvature there. Factors that jump are left out."""
    whole, size = whole.smooth_part(), whole.dimensions
    peaks = Peaks(np.zeros((len(whole), size)), np.tile(np.eye(size), (len(whole), 1, 1)))
    active = np.arange(len(whole) if whole.factors else 0)
    for _ in range(_MOST_STEPS):
        if not len(active):
            break
        integrand, here = whole.take(active), peaks.take(active)
        gradient, precision = -here.mode, np.tile(np.eye(size), (len(active), 1, 1))
        for factor in integrand.factors:
            slope, curvature = _derivatives(factor, integrand.sources, here)
            gradient, precision = gradient + slope, precision - curvature
        usable = np.isfinite(precision.sum(axis=(1, 2)) + gradient.sum(axis=1))
        root = _inverse_root(np.where(usable[:, None, None], precision, np.eye(size)))
        whitened = np.where(usable[:, None], gradient, 0.0)[:, None] @ root
        step, decrement = (root @ whitened.mT)[..., 0], (whitened**2).sum(axis=(1, 2))
        lengths, far = np.ones(len(active)), np.flatnonzero(decrement > _NEAR)
        lengths[far] = _line_search(integrand.take(far), here.mode[far], step[far])
        peaks.mode[active], peaks.root[active] = here.mode + lengths[:, None] * step, root
        active = active[(decrement > _NEAR) & (lengths > 0)]
    return peaks


def _derivatives(factor: Factor, sources: Ints, here: Peaks) -> tuple[Floats, Floats]:
    """Return the gradient and the Hessian of a log factor in z, from differences in its own predictors."""
    size = factor.offset.shape[1]
    steps = _DIFFERENCE * np.linalg.norm(factor.loadings @ here.root, axis=2, keepdims=True)
    logs = factor.log(sources, factor.predictors(here.mode[..., None]) + steps * stencil(size))
    ahead, behind = np.split(logs[:, 1:] - logs[:, :1], 2, axis=1)
    second, (first, other) = ahead + behind, np.triu_indices(size, 1)
    hessian = second[:, :size, None] * np.eye(size)
    hessian[:, first, other] = hessian[:, other, first] = (second[:, size:] - second[:, first] - second[:, other]) / 2
    scaled = factor.loadings / np.where(steps > 0, steps, 1.0)
    return ((ahead - behind)[:, None, :size] / 2 @ scaled)[:, 0], scaled.mT @ hessian @ scaled


@cache
def stencil(size: int) -> Floats:
    """Return the centre, a step along each axis and each pair of axes, and then the same steps backwards."""
    axes, (first, other) = np.eye(size), np.triu_indices(size, 1)
    ahead = np.hstack([axes, axes[:, first] + axes[:, other]])
    return np.hstack([np.zeros((size, 1)), ahead, -ahead])


def _inverse_root(precision: Floats) -> Floats:
    """Return the Cholesky factor of the inverse, by QR so that no digit of a narrow direction is lost."""
    if precision.shape[1] == 1:
        return np.maximum(precision, _LEAST_CURVATURE) ** -0.5
    values, vectors = np.linalg.eigh(precision)
    scaled = vectors * np.maximum(values, _LEAST_CURVATURE)[:, None] ** -0.5
    root = np.asarray(np.linalg.qr(scaled.mT, mode="r")).mT
    return np.asarray(root * np.sign(np.diagonal(root, axis1=1, axis2=2))[:, None])


def _line_search(integrand: Integrand, z: Floats, step: Floats) -> Floats:
    """Return the multiple of each step that climbs most, or 0 if none that is tried climbs."""
    lengths, pending = np.zeros(len(z)), np.arange(len(z))
    for attempt in range(8):
        if not len(pending):
            break
        tried = np.append(0.0, _LENGTHS / 256**attempt)
        best = integrand.take(pending).log(z[pending, :, None] + step[pending, :, None] * tried).argmax(axis=1)
        lengths[pending], pending = tried[best], pending[best == 0]
    return lengths
