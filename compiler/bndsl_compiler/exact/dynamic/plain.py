"""The Kalman filter on covariances themselves, which is several times as fast as on their roots.

It subtracts, so it is used only where no subtraction can cancel much: where one system holds at every step, whichever
cells are empty, and every direction of a step's Gaussian owes a fair share of its variance to that step's own noise.
In place of `u`, the smoother carries the gradient and the Hessian of the later rows' log likelihood (Bryson-Frazier).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from bndsl_compiler.exact.dynamic.blocks import Block, System
from bndsl_compiler.exact.dynamic.conditioning import Gains, Linear
from bndsl_compiler.exact.dynamic.matrices import (
    close,
    product,
    sandwich,
    squared,
    times,
    transposed,
    triangular_inverse,
)
from bndsl_compiler.exact.dynamic.scans import FORGETFUL, JOINED, Lanes
from bndsl_compiler.exact.dynamic.slices import Some, some
from bndsl_compiler.ir.parameters import Flags, Floats

_MOST_CANCELLED = 1e3  # the variance that a step inherits, over that of its noise
_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class PlainUpdate(Gains):
    block: Block
    system: System
    seen: Flags
    covs: Floats  # of the interface, after each step
    root: Floats  # before the first
    lanes: Lanes

    def last_root(self) -> Floats:
        return np.asarray(np.linalg.cholesky(self.covs[..., -1]))[..., None]

    def interface(self, means: Floats, places: slice | list[int]) -> Linear:
        return Linear(means[places], self.covs[places], self.covs[places][:, places])

    def explain(self, places: list[int], innovations: Floats, means: Floats) -> Linear:
        """Some slots, given the interface's `means` before each step."""
        block, loadings = self.block, self.system.loadings
        own, rows = loadings[places], loadings[block.observed + block.handed_on + places]
        inherited = product(own[:, : block.size], self.lanes.before(self.covs, squared(self.root)))
        joint = product(inherited, transposed(rows[:, : block.size]))
        joint += product(own[:, block.size :], transposed(rows[:, block.size :]))
        with_cells, with_interface, cov = np.split(joint, [self.observed, self.observed + block.size], axis=1)
        shares = product(with_cells, transposed(self.whitening)) * self.seen
        mean = self.system.offset[places] + times(own[:, : block.size], means) + times(shares, innovations)
        return Linear(mean, with_interface - product(shares, transposed(self.gain)), cov - squared(shares))

    def previous(self, innovations: Floats, closed_loop: Floats) -> Linear:
        design = product(self.whitening, self.block.reach(self.system, self.block.observed))
        design *= self.seen[:, None]
        return Linear(
            times(transposed(design), innovations), transposed(closed_loop), product(transposed(design), -design)
        )

    def conversions(self) -> tuple[Linear, Linear]:
        """From `u` after the last step, and to `u` before the first."""
        inverse, zero = transposed(triangular_inverse(self.last_root())), np.zeros((1, 1))
        return Linear(zero, inverse, -squared(inverse)), Linear(
            zero, transposed(self.root), np.eye(len(inverse))[..., None]
        )


def plain_updates(block: Block, system: System, at: Some, root: Floats, lanes: Lanes) -> PlainUpdate | None:
    """None where digits might be lost, or where the lanes do not forget their start."""
    if system.loadings.shape[-1] > 1 or lanes.length < FORGETFUL / 4:
        return None
    size, observed, seen = block.size, len(block.observed), some(block.seen, at)
    reach, noises = np.split(system.loadings[block.observed + block.handed_on], [size], axis=1)
    noise = squared(noises)
    if (inherited := _inherited_share(reach[..., 0], noise[..., 0])) is None:
        return None
    lower, covs = np.zeros((observed + size, observed, lanes.size)), np.empty((size, size, lanes.size))

    def advance(cov: Floats, places: slice) -> Floats:
        joint = sandwich(reach, cov)
        joint += noise
        for cell in range(observed):
            column = joint[cell:, cell] * (seen[cell, places] / np.sqrt(joint[cell, cell]))
            joint[cell + 1 :, cell + 1 :] -= column[1:, None] * column[1:]
            lower[cell:, cell, places] = column
        cov = joint[observed:, observed:]
        covs[..., places] = cov = (cov + transposed(cov)) / 2
        return cov

    first, rounds = squared(root), _ROUNDS * max(1, FORGETFUL // lanes.length)
    if not (inherited @ first.ravel() <= _MOST_CANCELLED):
        return None
    if not lanes.run(advance, np.repeat(first, lanes.width, axis=-1), partial(close, tolerance=JOINED), rounds):
        return None
    if not (inherited @ covs.reshape(size * size, -1)).max() <= _MOST_CANCELLED:
        return None
    lower[:observed] *= seen[:, None]
    return PlainUpdate(lower, observed, block, system, seen, covs, root, lanes)


def _inherited_share(reach: Floats, noise: Floats) -> Floats | None:
    """The weights on a covariance's entries that give trace(noise⁻¹ · reach · covariance · reachᵀ)."""
    deviations = np.sqrt(np.diagonal(noise))
    if not deviations.all():
        return None
    correlations, reach = noise / np.outer(deviations, deviations), reach / deviations[:, None]
    if np.linalg.eigvalsh(correlations)[0] < 1 / _MOST_CANCELLED:
        return None
    return (reach.T @ np.linalg.solve(correlations, reach)).ravel()
