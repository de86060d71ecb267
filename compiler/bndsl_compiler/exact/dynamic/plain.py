"""The Kalman filter on covariances themselves, which is several times as fast as on their roots.

It subtracts, so it is used only where no subtraction can cancel much: where one system holds at every step, whichever
cells are empty, and every direction of a step's Gaussian owes a fair share of its variance to that step's own noise.
In place of `u`, the smoother carries the gradient and the Hessian of the later rows' log likelihood (Bryson-Frazier).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.dynamic.blocks import Block, System
from bndsl_compiler.exact.dynamic.conditioning import MOST_CANCELLED, Gains, Linear, Moments
from bndsl_compiler.exact.dynamic.matrices import (
    congruence,
    product,
    sandwich,
    squared,
    times,
    transposed,
    triangular_inverse,
)
from bndsl_compiler.exact.dynamic.scans import FORGETFUL, JOINED, Arrays, Lanes, centred_agree, covariances_agree
from bndsl_compiler.exact.dynamic.slices import Some, some
from bndsl_compiler.ir.parameters import Flags, Floats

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

    def hindsight(self, innovations: Floats) -> Hindsight:
        whitening = self.whitening * self.seen[:, None]
        pull, precision = times(transposed(whitening), innovations), squared(transposed(whitening))
        design, transition = (self.block.reach(self.system, p) for p in (self.block.observed, self.block.handed_on))
        return Hindsight(transposed(np.concatenate([-design, transition])), self.correction, pull, precision)

    def conversions(self) -> tuple[Linear, Linear]:
        """From `u` after the last step, and to `u` before the first."""
        inverse, zero = transposed(triangular_inverse(self.last_root())), np.zeros((1, 1))
        identity = np.eye(len(inverse))[..., None]
        return Linear(zero, inverse, -squared(inverse)), Linear(zero, transposed(self.root), identity)

    def agree(self, one: Floats, other: Floats) -> bool:
        """Of filtered means, which may be far larger than their deviations."""
        return bool((np.abs(one - other) <= self._tolerances).all())

    @cached_property
    def _tolerances(self) -> Floats:
        return JOINED * np.sqrt(np.diagonal(self.covs).min(axis=0))[:, None]


@dataclass(frozen=True, eq=False)
class Hindsight:
    """The smoother's steps, in factors: these take less room and less work than their products."""

    reach: Floats  # from the residuals and the next interface, back to the interface
    correction: Floats
    pull: Floats  # the residuals, times their precision
    precision: Floats

    def guess(self, lanes: Lanes, gradient: Floats, hessian: Floats) -> tuple[Moments, Moments] | None:
        """The gradients before and after each step, and the Hessians, if the lanes forget their start."""
        gradients = lanes.guess(self._gradient, (self.correction, self.pull), gradient, True, centred_agree)
        steps = self.correction, self.precision
        hessians = gradients and lanes.guess(self._hessian, steps, hessian, True, covariances_agree)
        return (gradients, hessians) if gradients and hessians else None

    def multiplied(self) -> Linear:
        design, transition = np.split(self.reach, [len(self.pull)], axis=1)
        loadings = product(design, transposed(self.correction)) + transition
        return Linear(-times(design, self.pull), loadings, sandwich(design, -self.precision, np.zeros((1, 1, 1))))

    def _gradient(self, step: Arrays, gradient: Floats) -> Floats:
        correction, pull = step
        return times(self.reach, np.concatenate([times(transposed(correction), gradient) - pull, gradient]))

    def _hessian(self, step: Arrays, hessian: Floats) -> Floats:
        correction, precision = step
        mixed = product(transposed(correction), hessian)
        cells, count = len(mixed), self.reach.shape[1]
        joint = np.empty((count, count, hessian.shape[-1]))
        np.subtract(product(mixed, correction), precision, out=joint[:cells, :cells])
        joint[:cells, cells:], joint[cells:, :cells], joint[cells:, cells:] = mixed, transposed(mixed), hessian
        return self._moved(joint)

    @cached_property
    def _moved(self) -> Callable[[Floats], Floats]:
        return congruence(self.reach)


def plain_updates(block: Block, system: System, at: Some, root: Floats, lanes: Lanes) -> PlainUpdate | None:
    """None where digits might be lost, or where the lanes do not forget their start."""
    if system.loadings.shape[-1] > 1 or lanes.length < FORGETFUL / 4:
        return None
    size, observed, seen = block.size, len(block.observed), some(block.seen, at)
    reach, noises = np.split(system.loadings[block.observed + block.handed_on], [size], axis=1)
    noise, moved = squared(noises), congruence(reach)
    if (inherited := _inherited_share(reach[..., 0], noise[..., 0])) is None:
        return None
    lower, covs = np.zeros((observed + size, observed, lanes.size)), np.empty((size, size, lanes.size))

    def advance(cov: Floats, places: slice) -> Floats:
        joint = moved(cov)
        joint += noise
        for cell in range(observed):
            column = joint[cell:, cell] * (seen[cell, places] / np.sqrt(joint[cell, cell]))
            joint[cell + 1 :, cell + 1 :] -= column[1:, None] * column[1:]
            lower[cell:, cell, places] = column
        covs[..., places] = cov = joint[observed:, observed:]
        return cov

    first, rounds = squared(root), _ROUNDS * max(1, FORGETFUL // lanes.length)
    if not (inherited @ first.ravel() <= MOST_CANCELLED):
        return None
    if not lanes.run(advance, np.repeat(first, lanes.width, axis=-1), covariances_agree, rounds):
        return None
    if not (inherited @ covs.reshape(size * size, -1)).max() <= MOST_CANCELLED:
        return None
    lower[:observed] *= seen[:, None]
    return PlainUpdate(lower, observed, block, system, seen, covs, root, lanes)


def _inherited_share(reach: Floats, noise: Floats) -> Floats | None:
    """The weights on a covariance's entries that give trace(noise⁻¹ · reach · covariance · reachᵀ)."""
    deviations = np.sqrt(np.diagonal(noise))
    if not deviations.all():
        return None
    correlations, reach = noise / np.outer(deviations, deviations), reach / deviations[:, None]
    if np.linalg.eigvalsh(correlations)[0] < 1 / MOST_CANCELLED:
        return None
    return (reach.T @ np.linalg.solve(correlations, reach)).ravel()
