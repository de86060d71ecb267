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
from bndsl_compiler.exact.dynamic.conditioning import MOST_CANCELLED, Gains, Linear, Moments, log_kernel, log_normaliser
from bndsl_compiler.exact.dynamic.matrices import (
    congruence,
    product,
    squared,
    times,
    transposed,
    triangular_inverse,
)
from bndsl_compiler.exact.dynamic.scans import FORGETFUL, JOINED, Agree, Arrays, Lanes, centred_agree, covariances_agree
from bndsl_compiler.exact.dynamic.slices import Some, some
from bndsl_compiler.ir.parameters import Flags, Floats

_ROUNDING = 4 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class PlainUpdate(Gains):
    block: Block
    system: System
    seen: Flags
    sharpness: Floats  # 1 over each cell's deviation, given the cells before it; 0 for an empty one
    covs: Floats  # of the interface, after each step
    root: Floats  # before the first
    lanes: Lanes

    def last_root(self) -> Floats:
        return np.asarray(np.linalg.cholesky(self.covs[..., -1]))[..., None]

    def means(self, mean: Floats, at: Some) -> tuple[Floats, Floats, Floats] | None:
        """The interface's means before and after each step, and the innovations, if the lanes forget their start."""
        block, observed = self.block, self.observed
        rows, innovations = block.observed + block.handed_on, np.empty_like(self.sharpness)
        reach, offsets = self.system.loadings[rows, : block.size, 0], self.system.offset[rows]

        def step(arrays: Arrays, before: Floats) -> Floats:
            offset, values, lower, sharpness, found = arrays
            expected = reach @ before
            expected += offset
            for cell in range(observed):
                np.multiply(values[cell] - expected[cell], sharpness[cell], out=found[cell])
                expected[cell + 1 :] += lower[cell + 1 :, cell] * found[cell]
            return expected[observed:]

        arrays = offsets, some(block.values, at), self.lower, self.sharpness, innovations
        means = self.lanes.guess(step, arrays, mean, False, self._agreement(reach))
        return (*means, innovations) if means else None

    def logliks(self, innovations: Floats) -> Floats:
        return log_kernel(innovations) + log_normaliser(self.deviations) - self.system.penalty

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
        reach = self.block.reach(self.system, self.block.observed + self.block.handed_on)
        return Hindsight(transposed(reach), self.lower, self.sharpness, innovations)

    def conversions(self) -> tuple[Linear, Linear]:
        """From `u` after the last step, and to `u` before the first."""
        inverse, zero = transposed(triangular_inverse(self.last_root())), np.zeros((1, 1))
        identity = np.eye(len(inverse))[..., None]
        return Linear(zero, inverse, -squared(inverse)), Linear(zero, transposed(self.root), identity)

    def _agreement(self, reach: Floats) -> Agree:
        """Of filtered means. Those far larger than their deviations meet only to within the rounding of a step."""
        least = JOINED * np.sqrt(np.diagonal(self.covs).min(axis=0))[:, None]
        design, transition = np.split(np.abs(reach), [self.observed])
        last = self.lanes.ranks[-1]
        terms = transition + (np.abs(self.gain[..., last]) * self.sharpness[:, last]).max(axis=-1) @ design
        return lambda one, other: bool((np.abs(one - other) <= least + _ROUNDING * (terms @ np.abs(other))).all())


@dataclass(frozen=True, eq=False)
class Hindsight:
    """The smoother's steps, in factors: these take less room and less work than their products."""

    reach: Floats  # from the cells and the next interface, back to the interface
    lower: Floats
    sharpness: Floats
    innovations: Floats

    def guess(self, lanes: Lanes, gradient: Floats, hessian: Floats) -> tuple[Moments, Moments] | None:
        """The gradients before and after each step, and the Hessians, if the lanes forget their start."""
        steps = self.lower, self.sharpness
        gradients = lanes.guess(self._gradient, (*steps, self.innovations), gradient, True, centred_agree)
        hessians = gradients and lanes.guess(self._hessian, steps, hessian, True, covariances_agree)
        return (gradients, hessians) if gradients and hessians else None

    def multiplied(self) -> Linear:
        gains = Gains(self.lower, len(self.sharpness))
        design, transition = np.split(self.reach, [gains.observed], axis=1)
        whitened = product(design, transposed(gains.whitening * (self.sharpness > 0)[:, None]))
        loadings = transition - product(whitened, transposed(gains.gain))
        return Linear(times(whitened, self.innovations), loadings, -squared(whitened))

    def _gradient(self, step: Arrays, gradient: Floats) -> Floats:
        """Each cell's follows from those of all after it."""
        lower, sharpness, innovations = step
        joint = np.empty((len(lower), gradient.shape[-1]))
        joint[len(sharpness) :] = gradient
        for cell in reversed(range(len(sharpness))):
            later = np.einsum("in,in->n", lower[cell + 1 :, cell], joint[cell + 1 :])
            np.multiply(innovations[cell] - later, sharpness[cell], out=joint[cell])
        return times(self.reach, joint)

    def _hessian(self, step: Arrays, hessian: Floats) -> Floats:
        lower, sharpness = step
        joint = np.empty((len(lower), len(lower), hessian.shape[-1]))
        joint[len(sharpness) :, len(sharpness) :] = hessian
        for cell in reversed(range(len(sharpness))):
            later = slice(cell + 1, None)
            shares = lower[later, cell] * -sharpness[cell]
            joint[later, cell] = np.einsum("ijn,jn->in", joint[later, later], shares, out=joint[cell, later])
            np.subtract(np.einsum("in,in->n", shares, joint[cell, later]), sharpness[cell] ** 2, out=joint[cell, cell])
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
    noise = squared(noises)
    if (inherited := _inherited_share(reach[..., 0], noise[..., 0])) is None:
        return None
    lower, covs = np.zeros((observed + size, observed, lanes.size)), np.empty((size, size, lanes.size))
    sharpness, moved = np.empty((observed, lanes.size)), congruence(reach, noise)

    def advance(cov: Floats, places: slice) -> Floats:
        joint = moved(cov)
        for cell in range(observed):
            own = np.divide(seen[cell, places], np.sqrt(joint[cell, cell]), out=sharpness[cell, places])
            lower[cell:, cell, places] = column = joint[cell:, cell] * own
            joint[cell + 1 :, cell + 1 :] -= column[1:, None] * column[1:]
        covs[..., places] = cov = joint[observed:, observed:]
        return cov

    first = squared(root)
    if not (inherited @ first.ravel() <= MOST_CANCELLED):
        return None
    if not lanes.run(advance, np.repeat(first, lanes.width, axis=-1), covariances_agree, lanes.rounds):
        return None
    if not (inherited @ covs.reshape(size * size, -1)).max() <= MOST_CANCELLED:
        return None
    lower[:observed] *= seen[:, None]
    return PlainUpdate(lower, observed, block, system, seen, sharpness, covs, root, lanes)


def _inherited_share(reach: Floats, noise: Floats) -> Floats | None:
    """The weights on a covariance's entries that give trace(noise⁻¹ · reach · covariance · reachᵀ)."""
    deviations = np.sqrt(np.diagonal(noise))
    if not deviations.all():
        return None
    correlations, reach = noise / np.outer(deviations, deviations), reach / deviations[:, None]
    if np.linalg.eigvalsh(correlations)[0] < 1 / MOST_CANCELLED:
        return None
    return (reach.T @ np.linalg.solve(correlations, reach)).ravel()
