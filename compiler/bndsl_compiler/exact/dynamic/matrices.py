"""Small matrices, one for each step. Steps are on the last axis, which has length 1 where all are alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bndsl_compiler.exact.dynamic.slices import pieces, some
from bndsl_compiler.ir.parameters import Floats

_CACHED_STEPS = 2048
_TINY = 100  # cells of a matrix, up to which one product on the upper triangles beats two on the whole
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
    for at in pieces(0, steps, _CACHED_STEPS):
        np.einsum("...ijn,...jkn->...ikn", some(left, at), some(right, at), out=found[..., at])
    return found


def transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-2, -3)


def squared(roots: Floats) -> Floats:
    return product(roots, transposed(roots))


def sandwich(outer: Floats, inner: Floats, added: Floats, overwrite: bool = False) -> Floats:
    """outer · inner · outerᵀ + added, of which the last two are symmetric. It may `overwrite` the inner one."""
    if (steps := max(outer.shape[-1], inner.shape[-1])) <= 2 * _CACHED_STEPS:
        found = product(product(outer, inner), transposed(outer))
        found += added
        return found
    shape = *outer.shape[:-2], outer.shape[-3], steps
    found = inner if overwrite and inner.shape == shape else np.empty(shape)
    for at in pieces(0, steps, _CACHED_STEPS):
        own = some(outer, at)
        half, extra = product(own, some(inner, at)), np.broadcast_to(some(added, at), found[..., at].shape)
        for row in range(outer.shape[-3]):  # only up to the diagonal
            cells = times(own[..., : row + 1, :, :], half[..., row, :, :])
            np.add(cells, extra[..., row, : row + 1, :], out=found[..., row, : row + 1, at])
            found[..., :row, row, at] = found[..., row, :row, at]
    return found


def congruence(outer: Floats, added: Floats | None = None) -> Callable[[Floats], Floats]:
    """As `sandwich`, without the skew of rounding, which an unstable transition would let grow."""
    rows, columns, _ = outer.shape
    if outer.size > _TINY:

        def in_two_products(inner: Floats) -> Floats:
            half = product(product(outer / 2, inner), transposed(outer))
            whole = half + transposed(half)
            return whole if added is None else np.add(whole, added, out=whole)

        return in_two_products
    (i, j), (k, m), flat = np.triu_indices(rows), np.triu_indices(columns), outer[..., 0]
    weights = flat[np.ix_(i, k)] * flat[np.ix_(j, m)] + (k != m) * flat[np.ix_(i, m)] * flat[np.ix_(j, k)]
    entries, extra = np.empty((rows, rows), dtype=int), None if added is None else added[i, j]
    entries[i, j] = entries[j, i] = np.arange(len(i))

    def on_triangles(inner: Floats) -> Floats:
        triangle = weights @ inner[k, m]
        return (triangle if extra is None else np.add(triangle, extra, out=triangle)).take(entries, axis=0)

    return on_triangles


def squares(rows: Floats) -> Floats:
    return np.square(rows[..., 0, :]) if rows.shape[-2] == 1 else np.einsum("...jn,...jn->...n", rows, rows)


def lengths(rows: Floats) -> Floats:
    return np.sqrt(squares(rows))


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
