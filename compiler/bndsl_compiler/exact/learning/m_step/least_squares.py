"""Least squares over many small blocks of equations that share some unknowns.

Unknowns that no block links are solved apart, by QR, all systems of one shape in one batch. A large system whose
blocks each touch few of its unknowns is solved as a sparse one. So the cost is linear in the states and the nodes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bndsl_compiler.exact.learning.statistics.scatter import triangle_of
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

_SINGULAR = 2e-13  # a singular value of unit columns that rounding alone explains
SUSPECT = 1e-5  # a pivot small enough to call for the singular values
_INVOLVED = 1e-7  # an unknown's least share in a direction that the equations leave open
_SPARSE = 40  # a system is sparse if its matrix would be this many times as large as its blocks
_DAMPING = 1e-13  # of the sparse factors; refinement takes it out again


@dataclass(frozen=True, slots=True, eq=False)
class LeastSquaresSolution:
    values: Floats  # the shortest solution, in units of `norms`; 0 for an unknown in no equation
    norms: Floats  # of each unknown's column
    undetermined: Flags  # in some equation, but not settled by them
    rank: int


class LeastSquares:
    """A solver that is planned from `ids`: the unknowns (blocks, width) of each batch of blocks, with -1 for none."""

    def __init__(self, ids: Sequence[Ints], heights: Sequence[int], count: int) -> None:
        require_memory(64 * sum(i.size * h for i, h in zip(ids, heights, strict=True)), "learning the coefficients")
        leaders = [batch.max(axis=1) for batch in ids]
        row_leaders = np.concatenate([np.repeat(leader, h) for leader, h in zip(leaders, heights, strict=True)])
        widths = np.concatenate([np.full(len(i) * h, i.shape[1]) for i, h in zip(ids, heights, strict=True)])
        columns = np.concatenate([np.repeat(i, h, axis=0).ravel() for i, h in zip(ids, heights, strict=True)])
        self._kept = np.flatnonzero(columns >= 0)
        self._rows = np.repeat(np.arange(len(widths)), widths)[self._kept]
        self._columns = columns[self._kept]
        self._count = count
        self.used = np.bincount(self._columns, minlength=count) > 0
        unknown_ids = np.concatenate([batch[batch >= 0] for batch in ids])
        links = np.concatenate([np.repeat(top, (i >= 0).sum(axis=1)) for top, i in zip(leaders, ids, strict=True)])
        self.systems = connected(unknown_ids, links, count)
        self._lay_out(np.where(row_leaders >= 0, self.systems[row_leaders], count))

    def _lay_out(self, row_systems: Ints) -> None:
        """Give each entry of a dense system its place in one buffer, systems of one shape side by side."""
        count = self._count
        widths = np.bincount(self.systems[self.used], minlength=count + 1)
        heights = np.maximum(np.bincount(row_systems, minlength=count + 1), widths + 1)
        entries = np.bincount(self.systems[self._columns], minlength=count + 1)
        sparse = (widths > 200) & (heights * widths > _SPARSE * entries)
        dense = (widths > 0) & ~sparse
        self._sparse = np.flatnonzero(sparse[self.systems])
        local_columns, local_rows = _ranks(self.systems), _ranks(row_systems)
        starts, self._size = np.zeros(count + 1, dtype=np.int64), 0
        self._batches: list[tuple[int, int, Ints]] = []
        by_system = np.argsort(self.systems, kind="stable")
        for height, width in sorted(set(zip(heights[dense].tolist(), widths[dense].tolist(), strict=True))):
            chosen = dense & (heights == height) & (widths == width)
            unknowns = by_system[chosen[self.systems[by_system]]].reshape(-1, width)
            starts[chosen] = self._size + np.arange(len(unknowns)) * height * (width + 1)
            self._batches.append((self._size, height, unknowns))
            self._size += len(unknowns) * height * (width + 1)
        row_starts = starts[row_systems] + local_rows * (widths[row_systems] + 1)
        in_dense = dense[row_systems]
        self._places = np.where(in_dense[self._rows], row_starts[self._rows] + local_columns[self._columns], self._size)
        self._target_places = np.where(in_dense, row_starts + widths[row_systems], self._size)

    def solve(self, blocks: Sequence[Floats], targets: Sequence[Floats]) -> LeastSquaresSolution:
        """Minimise |blocks·x - targets|, from batches of shape (blocks, height, width) and (blocks, height)."""
        entries = np.concatenate([block.ravel() for block in blocks])[self._kept]
        target = np.concatenate([part.ravel() for part in targets])
        norms = np.sqrt(np.bincount(self._columns, entries * entries, self._count))
        units = np.where(norms > 0, norms, 1.0)
        entries = entries / units[self._columns]
        buffer = np.bincount(self._places, entries, self._size + 1).astype(float, copy=False)
        buffer[self._target_places] = target
        values, undetermined, rank = np.zeros(self._count), np.zeros(self._count, dtype=bool), 0
        for start, height, unknowns in self._batches:
            shape = (len(unknowns), height, unknowns.shape[1] + 1)
            systems = buffer[start : start + shape[0] * height * shape[2]].reshape(shape)
            values[unknowns], undetermined[unknowns], found = _solve_dense(systems)
            rank += found
        if len(self._sparse):
            from scipy.sparse import csc_array

            matrix = csc_array((entries, (self._rows, self._columns)), shape=(len(target), self._count))
            values[self._sparse], undetermined[self._sparse], found = _solve_sparse(matrix[:, self._sparse], target)
            rank += found
        return LeastSquaresSolution(values / units, norms, undetermined, rank)


def connected(first: Ints, second: Ints, count: int) -> Ints:
    """Label the connected components of `count` items by their least item, given the edges (first, second)."""
    labels = np.arange(count)
    while (apart := labels[first] != labels[second]).any():
        first, second = first[apart], second[apart]
        np.minimum.at(labels, np.maximum(labels[first], labels[second]), np.minimum(labels[first], labels[second]))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels


def _ranks(labels: Ints) -> Ints:
    """Return each item's place among those of its label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), dtype=np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _solve_dense(systems: Floats) -> tuple[Floats, Flags, int]:
    """Solve a batch of systems by QR, or by SVD where one is nearly singular. The last column is the target."""
    if systems.shape[2] == 2 and (products := systems.mT[:, :1] @ systems)[:, 0, 0].min() > SUSPECT**2:
        return products[:, :, 1] / products[:, :, 0], np.zeros((len(systems), 1), dtype=bool), len(systems)
    reduced = triangle_of(systems)
    triangle, target = reduced[:, :-1, :-1], reduced[:, :-1, -1:]
    undetermined = np.zeros(target.shape[:2], dtype=bool)
    rank = undetermined.size
    suspect = np.flatnonzero(np.abs(triangle.diagonal(axis1=1, axis2=2)).min(axis=1) < SUSPECT)
    if len(suspect):
        left, singular, right = np.linalg.svd(triangle[suspect])
        null = singular < _SINGULAR
        shortest = right.mT @ (left.mT @ target[suspect] / np.where(null, np.inf, singular)[..., None])
        undetermined[suspect] = (np.abs(right) * null[..., None]).max(axis=1) > _INVOLVED
        deficient = null.any(axis=1)
        triangle[suspect[deficient]], target[suspect[deficient]] = np.eye(null.shape[1]), shortest[deficient]
        rank -= int(null.sum())
    return np.asarray(np.linalg.solve(triangle, target)[..., 0], dtype=float), undetermined, rank


def _solve_sparse(matrix: Any, target: Floats) -> tuple[Floats, Flags, int]:
    """Solve the normal equations with iterative refinement. A random probe reveals the null space."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    size, gram = matrix.shape[1], matrix.T @ matrix

    def factors(damping: float) -> Any:
        damped = (gram + damping * eye_array(size)).tocsc()
        return splu(damped, permc_spec="COLAMD", diag_pivot_thresh=0, options={"SymmetricMode": True})

    factored = factors(_DAMPING)
    solutions = np.stack([np.zeros(size), np.random.default_rng(0).uniform(1, 2, size)], axis=1)
    targets = np.stack([target, np.zeros_like(target)], axis=1)
    for _ in range(8):
        solutions += factored.solve(matrix.T @ (targets - matrix @ solutions))
    undetermined = np.abs(solutions[:, 1]) > _INVOLVED
    # A pivot that grows with the damping consists of nothing else.
    lost = (factors(8 * _DAMPING).U.diagonal() > 2 * factored.U.diagonal()).sum() if undetermined.any() else 0
    return solutions[:, 0], undetermined, size - int(lost)
