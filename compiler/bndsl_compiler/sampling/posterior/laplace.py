"""The Laplace approximation of the posterior, and the entries that it leaves out because the data does not fix them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Kind
from bndsl_compiler.ir.priors import limitless_shapes
from bndsl_compiler.sampling.posterior.ascent import newton_step
from bndsl_compiler.sampling.posterior.curvature import Curvature, Subspace, hessian_products
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.unchecked import Unchecked

_LENGTHS = np.array([1.0, 0.3, 0.1, 0.01])


@dataclass(frozen=True, slots=True, eq=False)
class LaplaceApproximation:
    """A Gaussian, whose draws are `mode` plus each block's directions times standard normal noise."""

    mode: Floats
    subspaces: list[Subspace]

    @property
    def sizes(self) -> list[int]:
        return [subspace.directions.shape[1] for subspace in self.subspaces]

    def points(self, noise: Floats) -> Floats:
        """Map whitened coordinates, on the last axis, to the density's."""
        return self.mode + _combinations(self.subspaces, noise, len(self.mode))

    def whitened_gradients(self, gradients: Floats) -> Floats:
        return np.hstack([gradients[:, subspace.indices] @ subspace.directions for subspace in self.subspaces])

    def whitened(self, points: Floats) -> Floats:
        """Invert `points`, by least squares."""
        noise = []
        for subspace in self.subspaces:
            scale = np.linalg.norm(subspace.directions, axis=1)
            scale = np.where(scale > 0, scale, np.inf)[:, None]
            offsets = (points - self.mode)[:, subspace.indices].T
            noise.append(np.linalg.lstsq(subspace.directions / scale, offsets / scale, rcond=0)[0].T)
        return np.hstack(noise)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
        return self.points(rng.normal(size=(*shape, sum(self.sizes))))


def laplace(density: Density, curvature: Curvature, steps: int) -> LaplaceApproximation:
    """Find the posterior mode by Newton's method, and whiten the Hessian there. Flat directions stay at the fit.

    With no `steps`, return the normal approximation at the fit itself.
    """
    interior_step = _interior_step(density, curvature)
    # A probability's prior is always proper, and a rate's posterior is proper once it has some exposure.
    loose = curvature.uninformed & (density.is_of_kind(Kind.PROBABILITY, Kind.PROBABILITIES) | (interior_step > 0))
    point = interior_step * loose
    subspaces = [
        Subspace(block.indices, np.hstack([block.directions, np.eye(len(block.indices))[:, loose[block.indices]]]))
        for block in curvature.identified
    ]
    for _ in range(steps):
        (objective,), (gradient,) = density.at(point[None], posterior=True)
        whitened = []
        products = hessian_products(density, point, subspaces, posterior=True)
        for subspace, product in zip(subspaces, products, strict=True):
            if not np.isfinite(hessian := subspace.directions.T @ product).all():
                raise Unchecked("the posterior has no second derivatives at its mode")
            eigenvalues, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
            directions = subspace.directions @ vectors / np.maximum(abs(eigenvalues), 0.01) ** 0.5
            whitened.append(Subspace(subspace.indices, directions))
        step = newton_step(whitened, gradient)
        better = density.at(point + _LENGTHS[:, None] * step, posterior=True).values > objective
        point = point + step * (_LENGTHS[better.argmax(axis=0)] * better.any(axis=0))[density.owners]
        if np.bincount(density.owners, step * gradient).max() < 0.01:
            break
    return LaplaceApproximation(point, whitened if steps else subspaces)


def unidentified_entries(density: Density, curvature: Curvature) -> dict[str, Flags]:
    """Flag the entries that change along a flat direction, or that no row affects. A value of 0 can be identified."""
    rng, size = np.random.default_rng(0), density.size
    unused = curvature.uninformed & (_interior_step(density, curvature) == 0)
    if len(places := np.flatnonzero(unused & ~density.is_log_scale)):
        # With no noise, a coefficient has a zero Hessian but is certain.
        moved = density.at(1.0 * (places[:, None] == np.arange(size)), posterior=False).values
        unused[places] = (moved - curvature.objective).sum(axis=1) > -1
    noise = rng.normal(size=(8, sum(subspace.directions.shape[1] for subspace in curvature.flat)))
    along = _combinations(curvature.flat, noise, size) + rng.normal(size=(8, size)) * unused
    steps = np.stack([along, rng.normal(size=(8, size)) * curvature.scales])
    values = density.values(np.stack([0.01 * steps, -0.01 * steps]))
    changes = {name: np.abs(there - back).max(axis=1) for name, (there, back) in values.items()}
    return {name: np.asarray(along > 0.01 * anywhere) for name, (along, anywhere) in changes.items()}


def _interior_step(density: Density, curvature: Curvature) -> Floats:
    """Return the step that moves a probability or a rate away from 0, which is 0 for any other coordinate."""
    # The information in a log rate is the expected number of events. Under a flat prior, it is 1 at the mode.
    near_zero = curvature.uninformed & density.is_of_kind(Kind.POSITIVE) & (curvature.information > 0)
    near_zero &= ~density.is_named(limitless_shapes(density.network))  # theirs vanishes as they grow instead
    return density.interior_step - np.log(np.where(near_zero, curvature.information, 1))


def _combinations(subspaces: Sequence[Subspace], noise: Floats, size: int) -> Floats:
    points, start = np.zeros((*noise.shape[:-1], size)), 0
    for subspace in subspaces:
        end = start + subspace.directions.shape[1]
        points[..., subspace.indices] = noise[..., start:end] @ subspace.directions.T
        start = end
    return points
