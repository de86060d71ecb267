"""The Hessian of the objective at the learned values, by central differences of its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.unchecked import Unchecked

_DIFFERENCE = 1e-3  # of a direction, which is about one standard error long
_COLUMNS_AT_ONCE = 128
_GRADIENT_DIRECTIONS = 8  # the directions that stand in for a Hessian which would cost too much
_UNINFORMED = 0.05  # the information, in rows, below which a probability or variance is unused or at its boundary
_WEAK = 1e-3  # below this eigenvalue of the scaled Hessian, only a trial step can tell a maximum from a ridge
_WEAK_IN_SAMPLE = 0.05  # a sample's own maximum is elsewhere, which bends its ridges
_LONGEST = 1e11  # relative to the scales; a longer step would be lost to rounding
_ROUNDS = 6


@dataclass(frozen=True, slots=True, eq=False)
class Subspace:
    """A set of directions that involve only the coordinates of one block."""

    indices: Ints
    directions: Floats  # (indices, directions)

    def embedded(self, size: int) -> Floats:
        """Return the directions in all the coordinates, of shape (directions, size)."""
        steps = np.zeros((self.directions.shape[1], size))
        steps[:, self.indices] = self.directions.T
        return steps


@dataclass(frozen=True, slots=True, eq=False)
class Curvature:
    """The directions in which the objective falls, and the others. Each list has an item for each block."""

    objective: Floats  # (blocks,)
    gradient: Floats
    identified: list[Subspace]  # the directions that the data determines, each one standard error long
    flat: list[Subspace]  # those that it leaves unidentified, or in which the objective is convex
    doubtful: list[Subspace]  # the steps along those that may raise the objective
    uninformed: Flags  # coordinates about which the data has almost no information; they are in no list
    unexamined: Flags  # coordinates that were examined at most along the gradient
    information: Floats  # the diagonal of the negative Hessian, in absolute value

    @property
    def scales(self) -> Floats:
        """Each coordinate's standard error, were the others known."""
        return np.where(self.uninformed | self.unexamined, 1, self.information) ** -0.5


def measure_curvature(density: Density, most: int, sample: Density | None = None) -> Curvature:
    """Analyse the objective at the origin, in every direction of the blocks that have at most `most` coordinates.

    The Hessian is that of `sample`, if there is one. The gradient and every trial step use all the rows.
    """
    is_log_scale = density.is_log_scale
    cheap = sample or density
    (objective,), (gradient,) = density.at(np.zeros((1, density.size)), posterior=False)
    if not np.isfinite(gradient).all():
        raise Unchecked("the objective has no derivatives there")
    lengths = _first_lengths(density)
    subspaces = [
        Subspace(block, np.diag(lengths[block]))
        if len(block) <= most
        else _gradient_directions(density, block, gradient * lengths**2, gradient, min(most, _GRADIENT_DIRECTIONS))
        for block in density.blocks
    ]
    uninformed, unexamined = np.zeros((2, density.size), dtype=bool)
    information = np.zeros(density.size)
    identified, flat, doubtful = [], [], []
    for number, (subspace, hessian) in enumerate(zip(*_scaled_hessians(cheap, subspaces), strict=True)):
        block, directions = subspace.indices, subspace.directions
        diagonal = np.abs(hessian.diagonal())
        squares = (directions[is_log_scale[block]] ** 2).sum(axis=0)
        kept = diagonal > _UNINFORMED * squares
        if len(block) <= most:
            uninformed[block] = ~kept
            information[block] = np.nan_to_num(diagonal) / directions.diagonal() ** 2
        unexamined[block] = len(block) > most
        scale = np.maximum(diagonal, squares)[kept] ** -0.5
        if not np.isfinite(scaled := hessian[np.ix_(kept, kept)] * scale * scale[:, None]).all():
            raise Unchecked("the objective has no second derivatives there")
        eigenvalues, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
        units = directions[:, kept] * scale @ vectors
        strong = np.abs(eigenvalues) > (_WEAK_IN_SAMPLE if sample else _WEAK)
        steps = units / np.sqrt(np.where(strong, np.abs(eigenvalues), 1))
        curved = eigenvalues > 0
        if not strong.all():
            units[:, ~strong], steps[:, ~strong] = _refined(cheap, Subspace(block, steps), eigenvalues, strong)
            trials = Subspace(block, steps[:, ~strong]).embedded(density.size)
            gains = density.at(np.vstack([trials, -trials]), posterior=False).values[:, number] - objective[number]
            bends = -gains.reshape(2, -1).sum(axis=0)  # 1, where the objective is quadratic
            curved[~strong] = (bends > 0.1) & (bends < 10)
        identified.append(Subspace(block, steps[:, curved]))
        flat.append(Subspace(block, units[:, ~curved]))
        doubtful.append(Subspace(block, steps[:, ~curved & (strong | (np.abs(gradient[block] @ steps) > 0.01))]))
    if sample:
        unexamined |= uninformed & (np.abs(gradient) > _UNINFORMED * is_log_scale)
    return Curvature(objective, gradient, identified, flat, doubtful, uninformed, unexamined, information)


def hessian_products(
    density: Density, point: Floats, subspaces: Sequence[Subspace], *, posterior: bool
) -> list[Floats]:
    """Multiply the negative Hessian by the directions. The blocks are independent, so each evaluation serves all."""
    count = max(subspace.directions.shape[1] for subspace in subspaces)
    steps, products = np.zeros((2, count, density.size))
    for subspace in subspaces:
        steps[: subspace.directions.shape[1], subspace.indices] = _DIFFERENCE * subspace.directions.T
    for start in range(0, count, _COLUMNS_AT_ONCE):
        report_progress("computing the Hessian", start / count)
        some = steps[start : start + _COLUMNS_AT_ONCE]
        ahead, behind = np.split(density.at(point + np.vstack([some, -some]), posterior=posterior).gradients, 2)
        products[start : start + _COLUMNS_AT_ONCE] = (behind - ahead) / (2 * _DIFFERENCE)
    return [products[: subspace.directions.shape[1], subspace.indices].T for subspace in subspaces]


def _first_lengths(density: Density) -> Floats:
    """Guess each coordinate's standard error. A coefficient's has its units."""
    largest = [np.abs(density.origin[name]).max() or 1.0 for name in density.transforms]
    sizes = np.repeat(largest, [transform.size for transform in density.transforms.values()])
    return np.where(density.is_log_scale, 0.1, 0.02 * sizes)


def _scaled_hessians(density: Density, subspaces: list[Subspace]) -> tuple[list[Subspace], list[Floats]]:
    """Rescale each direction that has units until it is about one standard error long, and return the Hessians."""
    origin, is_log_scale = np.zeros(density.size), density.is_log_scale
    products = hessian_products(density, origin, subspaces, posterior=False)
    for _ in range(_ROUNDS):
        again = []
        for subspace, product in zip(subspaces, products, strict=True):
            curvature = np.nan_to_num(np.abs((subspace.directions * product).sum(axis=0)), nan=np.inf)
            unitless = subspace.directions[is_log_scale[subspace.indices]].any(axis=0)
            wrong = ~unitless & ((curvature < 1e-3) | (curvature > 1e3))
            again.append(wrong)
            subspace.directions[:, wrong] *= curvature[wrong].clip(1e-10, 1e20) ** -0.5
        if not any(map(np.any, again)):
            break
        rescaled = [Subspace(s.indices, s.directions[:, wrong]) for s, wrong in zip(subspaces, again, strict=True)]
        found = hessian_products(density, origin, rescaled, posterior=False)
        for product, wrong, columns in zip(products, again, found, strict=True):
            product[:, wrong] = columns
    return subspaces, [subspace.directions.T @ product for subspace, product in zip(subspaces, products, strict=True)]


def _refined(density: Density, subspace: Subspace, eigenvalues: Floats, strong: Flags) -> tuple[Floats, Floats]:
    """Measure the weak directions again with ever longer steps, since rounding hides their curvature from short ones.

    Return them as units, and as steps that are conjugate to the strong directions and one standard error long.
    """
    others, signs = subspace.directions[:, strong], np.sign(eigenvalues[strong])[:, None]
    units = steps = subspace.directions[:, ~strong]
    weak, mixing = eigenvalues[~strong], np.eye(units.shape[1])
    for done in range(_ROUNDS + 1):
        growth = np.minimum(np.abs(weak).clip(1e-6, 1) ** -0.5, _LONGEST / np.linalg.norm(mixing, axis=0))
        steps, mixing = steps * growth, mixing * growth
        if done == _ROUNDS or growth.max() < 3:
            break
        (products,) = hessian_products(
            density, np.zeros(density.size), [Subspace(subspace.indices, steps)], posterior=False
        )
        if not np.isfinite(products).all():
            break
        cross = others.T @ products
        hessian = steps.T @ products - cross.T @ (signs * cross)
        weak, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        steps, mixing = (steps - others @ (signs * cross)) @ vectors, mixing @ vectors
    return units @ mixing / np.linalg.norm(mixing, axis=0), steps


def _gradient_directions(density: Density, block: Ints, ascent: Floats, gradient: Floats, count: int) -> Subspace:
    """Return `count` or fewer directions of ascent, each restricted to a set of parameters."""
    owners = np.repeat(np.arange(len(density.transforms)), [t.size for t in density.transforms.values()])[block]
    directions = ascent[block, None] * (owners[:, None] % count == np.arange(count))
    slopes = gradient[block] @ directions
    return Subspace(block, directions[:, slopes > 0] / np.sqrt(slopes[slopes > 0]))
