"""Small matrices, one for each step. Steps are on the last axis, which has length 1 where all are alike."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.dynamic.slices import some
from bndsl_compiler.ir.parameters import Floats

_CACHED_STEPS = 2048
_LARGE = 16**3  # multiplications, from which a call of BLAS for each step pays


def times(matrices: Floats, vectors: Floats) -> Floats:
    """(..., i, j, steps) by (..., j, steps)."""
    if matrices.shape[-2] == 1:
        return matrices[..., 0, :] * vectors
    if matrices.shape[-1] == 1:
        return matrices[..., 0] @ vectors
    return np.einsum("...ijn,...jn->...in", matrices, vectors)


def product(left: Floats, right: Floats) -> Floats:
    """(..., i, j, steps) by (..., j, k, steps)."""
    if left.shape[-1] == 1 and right.size:
        flat = left[..., 0] @ right.reshape(*right.shape[:-2], -1)
        return flat.reshape(*flat.shape[:-1], *right.shape[-2:])
    if right.shape[-1] == 1 and left.size:
        return right[..., None, :, :, 0].swapaxes(-1, -2) @ left
    if left.shape[-3] * left.shape[-2] * right.shape[-2] >= _LARGE:
        left, right = (np.ascontiguousarray(np.moveaxis(side, -1, -3)) for side in (left, right))
        return np.moveaxis(left @ right, -3, -1)
    if (steps := max(left.shape[-1], right.shape[-1])) <= 2 * _CACHED_STEPS:
        return np.einsum("...ijn,...jkn->...ikn", left, right)
    found = np.empty((*np.broadcast_shapes(left.shape[:-3], right.shape[:-3]), left.shape[-3], right.shape[-2], steps))
    for start in range(0, steps, _CACHED_STEPS):
        at = slice(start, start + _CACHED_STEPS)
        np.einsum("...ijn,...jkn->...ikn", some(left, at), some(right, at), out=found[..., at])
    return found


def transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-2, -3)


def squared(roots: Floats) -> Floats:
    return product(roots, transposed(roots))


def sandwich(outer: Floats, inner: Floats) -> Floats:
    return product(product(outer, inner), transposed(outer))


def lengths(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("...jn,...jn->...n", rows, rows))


def close(one: Floats, other: Floats, tolerance: float) -> bool:
    """Of symmetric matrices, in the units of their diagonals."""
    scales = np.sqrt(np.abs(np.diagonal(other))).T
    return bool((np.abs(one - other) <= tolerance * scales * scales[:, None]).all())


def triangular_inverse(lower: Floats) -> Floats:
    """With 1 in place of each zero on the diagonal."""
    inverse = np.zeros(lower.shape)
    for place in range(lower.shape[-2]):
        row, pivot = inverse[..., place, : place + 1, :], lower[..., place, place, None, :]
        if place:
            row[..., :-1, :] = -times(transposed(inverse[..., :place, :place, :]), lower[..., place, :place, :])
        row[..., -1, :] = 1.0
        row /= pivot + (pivot == 0)
    return inverse
