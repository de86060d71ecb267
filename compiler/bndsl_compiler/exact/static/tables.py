"""Products and sums of tables that broadcast against one clique, each with a last axis of rows."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from bndsl_compiler.exact.static.tree import Slot
from bndsl_compiler.ir.parameters import Floats

_LARGE = 4096  # cells from which it pays to think before summing


def placed(table: Floats, slot: Slot) -> Floats:
    return (table if slot.order is None else table.transpose(slot.order)).reshape(slot.shape)


def combined(operation: np.ufunc, parts: list[Floats], shape: tuple[int, ...]) -> Floats:
    """The product or the sum of the parts, of the clique's whole shape. Small parts meet first."""
    if len(parts) > 2:
        parts.sort(key=attrgetter("size"))
    result = parts[0] if parts else np.full(1, float(operation.identity))
    for part in parts[1:]:
        result = operation(result, part, order="C")
    return result if result.shape[:-1] == shape else np.broadcast_to(result, (*shape, result.shape[-1]))


def summed_to(known: list[Floats], shape: Sequence[int]) -> Floats:
    """A clique's table, `known[0]`, summed over the axes where `shape` is 1. Large sums join `known`."""
    table = known[0]
    if table.size > _LARGE:
        for other in known[1:]:
            if other.size < table.size and all(map(int.__ge__, other.shape, shape)):
                table = other
    axes = tuple([axis for axis, size in enumerate(shape) if size == 1 < table.shape[axis]])
    if not axes:
        return table
    result = np.add.reduce(table, axis=axes, keepdims=True)
    if table.size > _LARGE:
        known.append(result)
    return result
