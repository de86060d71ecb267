"""The posterior precision of the levels' standard normal noise: the identity plus a small block for each cell.

The grouping with the most coordinates is block diagonal, and is eliminated first. Its Schur complement is dense within
each connected component of the levels. Arrays have any leading axes, then one of cells, and then a cell's coordinates.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
from scipy.sparse import csr_array

from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.sampling.groups.partitions import joined, part_sums, ranks
from bndsl_compiler.sampling.matrices import logdet_and_inverse

_LARGE, _SPARSE = 2**18, 16  # entries; entries for each that is not 0


class Pattern:
    """The layout of the precision. `levels` holds, for each of a cell's coordinates, the level of every cell."""

    def __init__(self, levels: Sequence[Ints], cells: int) -> None:
        self.components = reduce(joined, levels) if levels else np.arange(cells)  # of each cell
        self.count = int(self.components.max()) + 1
        # Each level's prior is shared out among its cells.
        self.shares = np.array([1 / np.bincount(own)[own] for own in levels]).reshape(-1, cells).T
        alike = [[k for k, other in enumerate(levels) if np.array_equal(own, other)] for own in levels]
        first = max(alike, key=lambda own: len(own) * (levels[own[0]].max() + 1), default=[])
        rest = [k for k in range(len(levels)) if k not in first]
        inner = ranks(levels[first[0]], self.components) if first else np.zeros(cells, int)
        coordinates = np.array([levels[k] + k * cells for k in rest], int).reshape(-1, cells).T
        outer = ranks(coordinates, self.components[:, None]).reshape(coordinates.shape)
        sizes = np.zeros((self.count, 2), int)
        np.maximum.at(sizes, self.components, np.column_stack([inner, outer.max(axis=1, initial=-1)]) + 1)
        kinds = (np.frexp(sizes)[1] @ [64, 1])[self.components]
        members = (np.flatnonzero(kinds == kind) for kind in np.unique(kinds))
        self.batches = [_Batch(own, self.components[own], inner[own], outer[own], first, rest) for own in members]
        self.entries = sum(batch.entries for batch in self.batches)
        self.operations = sum(4 * batch.entries * batch.shape[-1] for batch in self.batches)

    def sums(self, values: Floats) -> Floats:
        """Add up a number for each cell within each component."""
        return part_sums(values, self.components, self.count)


class _Batch:
    """Components of a similar size, padded to the same."""

    def __init__(self, cells: Ints, components: Ints, inner: Ints, outer: Ints, first: list[int], rest: list[int]):
        self.cells, self.first, self.rest = cells[:, None], np.array(first, int), np.array(rest, int)
        self.components, number = np.unique(components, return_inverse=True)
        count, levels, width, dense = (
            len(self.components),
            int(inner.max()) + 1,
            len(first),
            int(outer.max(initial=-1)) + 1,
        )
        self.shape, self.entries = (count, levels, width, dense), count * (levels * width + dense) * dense
        self.inner = (number * levels + inner)[:, None] * width + np.arange(width)
        self.outer = number[:, None] * dense + outer
        # For the two diagonal parts and the part between them: the entries of a cell's block, and where they go.
        self.parts = [
            ((cells[:, None, None], rows[:, None], columns), places[..., None] * size + along[..., None, :], shape)
            for rows, columns, places, size, along, shape in (
                (self.first, self.first, self.inner, width, np.arange(width), (count, levels, width, width)),
                (self.first, self.rest, self.inner, dense, outer, self.shape),
                (self.rest, self.rest, self.outer, dense, outer, (count, dense, dense)),
            )
        ]


class Precision:
    """The factorised precision. Where it is singular, the log determinant is NaN."""

    def __init__(self, pattern: Pattern, blocks: Floats) -> None:
        self.blocks, self._lead = blocks, blocks.shape[:-3]
        self.log_dets = np.zeros((*self._lead, pattern.count))  # of each component
        self._factors = []
        for batch in pattern.batches:
            own, between, dense = (self._added(blocks[..., *at], places, shape) for at, places, shape in batch.parts)
            own_log_dets, own_inverse = logdet_and_inverse(own + np.eye(own.shape[-1]))
            gains = own_inverse @ between
            schur = dense + np.eye(dense.shape[-1]) - _product(_stacked(between).mT, _stacked(gains))
            log_dets, inverse = logdet_and_inverse(schur)
            self.log_dets[..., batch.components] = log_dets + own_log_dets.sum(axis=-1)
            self._factors.append((batch, own_inverse, gains, inverse))

    def solve(self, right: Floats) -> Floats:
        """Solve for the sum of the cells' vectors, and return each cell's part of the solution."""
        found = np.zeros(right.shape)
        for batch, own_inverse, gains, inverse in self._factors:
            first, rest = (..., batch.cells, batch.first), (..., batch.cells, batch.rest)
            inner = self._added(right[first], batch.inner, batch.shape[:3])
            outer = self._added(right[rest], batch.outer, batch.shape[::3])
            outer = np.matvec(inverse, outer - np.vecmat(_stacked(inner[..., None])[..., 0], _stacked(gains)))
            inner = np.matvec(own_inverse, inner) - np.matvec(gains, outer[..., None, :])
            found[first], found[rest] = self._taken(inner, batch.inner), self._taken(outer, batch.outer)
        return found

    @cached_property
    def cov_sqrts(self) -> Floats:
        """The Cholesky factor of each cell's part of the inverse."""
        covs = np.zeros(self.blocks.shape)
        for batch, own_inverse, gains, inverse in self._factors:
            between = -_product(_stacked(gains), inverse).reshape(gains.shape)
            parts = own_inverse - between @ gains.mT, between, inverse
            for part, ((cells, rows, columns), places, _) in zip(parts, batch.parts, strict=True):
                covs[..., cells, rows, columns] = covs[..., cells, columns, rows] = self._taken(part, places)
        return cholesky(covs)

    def _added(self, values: Floats, places: Ints, shape: tuple[int, ...]) -> Floats:
        return part_sums(values, places, int(np.prod(shape))).reshape(*self._lead, *shape)

    def _taken(self, values: Floats, places: Ints) -> Floats:
        return values.reshape(*self._lead, -1)[..., places]


def cholesky(matrices: Floats) -> Floats:
    """Factor many small matrices. One that is not positive definite gets NaN, where NumPy would refuse them all."""
    found = np.zeros(matrices.shape)
    for k in range(matrices.shape[-1]):
        column = matrices[..., k:, k] - (found[..., k:, :k] * found[..., k, None, :k]).sum(axis=-1)
        found[..., k:, k] = column / np.sqrt(column[..., :1])
    return found


def _product(left: Floats, right: Floats) -> Floats:
    """Multiply stacks of matrices. Where many levels cross, `left` is a single matrix, and mostly zeros."""
    if left.size > _LARGE and left.size == left.shape[-2] * left.shape[-1] > _SPARSE * np.count_nonzero(left):
        return (csr_array(left.reshape(left.shape[-2:])) @ right.reshape(right.shape[-2:])).reshape(
            *left.shape[:-1], -1
        )
    return left @ right


def _stacked(by_level: Floats) -> Floats:
    *lead, levels, width, columns = by_level.shape
    return by_level.reshape(*lead, levels * width, columns)
