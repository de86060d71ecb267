"""Sums of products over many rows, in a form that lets other threads run meanwhile."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats

_LOCKED = 500  # cells of a result, up to which `matmul` keeps Python's lock, however long its sums
_BRIEF = 2**16  # multiplications, for which that does no harm


def summed_products(left: Floats, right: Floats) -> Floats:
    """Multiply (..., i, rows) by (..., j, rows) to give (..., i, j). A small result is summed over blocks of rows."""
    rows = left.shape[-1]
    cells = np.broadcast(left[..., :1, :1], right[..., :1, :1]).size * left.shape[-2] * right.shape[-2]
    if cells > _LOCKED or cells * rows < _BRIEF:
        return left @ right.mT
    blocks = _LOCKED // cells + 1
    rest = rows % blocks
    one, other = (side[..., rest:].reshape(*side.shape[:-1], blocks, -1).swapaxes(-2, -3) for side in (left, right))
    return (one @ other.mT).sum(axis=-3) + left[..., :rest] @ right[..., :rest].mT
