"""Recurrences over many steps with few calls of NumPy. Steps are on the last axis, of length 1 where all are alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.dynamic.slices import some
from bndsl_compiler.ir.parameters import Floats, Ints

Array = NDArray[Any]
Arrays = tuple[Array, ...]
_CHECK_EVERY = 8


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
    return np.einsum("...ijn,...jkn->...ikn", left, right)


def transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-2, -3)


def squared(roots: Floats) -> Floats:
    return product(roots, transposed(roots))


def sandwich(outer: Floats, inner: Floats) -> Floats:
    """outer · inner · outerᵀ, for a symmetric `inner`."""
    return product(outer, transposed(product(outer, inner)))


def prefix_scan(
    steps: Arrays,
    first: Array,
    count: int,
    compose: Callable[[Arrays, Arrays], Arrays],
    apply: Callable[[Arrays, Array], Array],
) -> Array:
    """`first` and the state after each of `count` steps. Pairs of steps are composed, so the work is linear."""
    levels = []
    while count > 1:
        levels.append((steps, count))
        pairs = slice(0, count - 1, 2), slice(1, count, 2)
        earlier, later = (tuple(some(array, half) for array in steps) for half in pairs)
        steps, count = compose(earlier, later), count // 2
    states = np.concatenate([first, apply(steps, first)], axis=-1) if count else first
    for steps, count in reversed(levels):
        coarse, states = states, np.empty((*states.shape[:-1], count + 1), states.dtype)
        states[..., 0::2] = coarse
        even = tuple(some(array, slice(0, count, 2)) for array in steps)
        states[..., 1::2] = apply(even, coarse[..., : (count + 1) // 2])
    return states


def affine_scan(matrices: Floats, offsets: Floats, first: Floats) -> Floats:
    """x ← matrix·x + offset."""

    def apply(step: Arrays, states: Floats) -> Floats:
        return times(step[0], states) + step[1]

    def compose(earlier: Arrays, later: Arrays) -> Arrays:
        return product(later[0], earlier[0]), apply(later, earlier[1])

    return prefix_scan((matrices, offsets), first, offsets.shape[-1], compose, apply)


def covariance_scan(matrices: Floats, noises: Floats, first: Floats, count: int) -> Floats:
    """P ← matrix·P·matrixᵀ + noise."""

    def apply(step: Arrays, states: Floats) -> Floats:
        return sandwich(step[0], states) + step[1]

    def compose(earlier: Arrays, later: Arrays) -> Arrays:
        return product(later[0], earlier[0]), apply(later, earlier[1])

    return prefix_scan((matrices, noises), first, count, compose, apply)


def pointer_scan(pointers: Ints, first: int) -> Ints:
    """state ← pointers[state]."""

    def apply(step: Arrays, states: Ints) -> Ints:
        return np.take_along_axis(step[0], states, axis=0)

    start = np.full((1, 1), first, dtype=pointers.dtype)
    return prefix_scan((pointers,), start, pointers.shape[-1], lambda a, b: (apply(b, a[0]),), apply)[0]


class Lanes:
    """Steps cut into stretches of one length, which advance side by side. The last repeats its final step."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length = count, min(length, count)
        self.width = -(-count // self.length)

    def folded(self, values: Array) -> Array:
        """From (..., steps) to (place in the lane, ..., lanes)."""
        if values.shape[-1] == 1:
            return np.broadcast_to(values, (self.length, *values.shape))
        folded = np.empty((self.length, *values.shape[:-1], self.width), values.dtype)
        in_order, full = np.moveaxis(folded, 0, -1), (self.width - 1) * self.length
        in_order[..., :-1, :] = values[..., :full].reshape(*values.shape[:-1], self.width - 1, self.length)
        in_order[..., -1, :] = values[..., np.minimum(np.arange(full, full + self.length), self.count - 1)]
        return folded

    def unfolded(self, outputs: list[Arrays], which: int) -> Array:
        stacked = np.stack([output[which] for output in outputs], axis=-2)
        return stacked.swapaxes(-1, -2).reshape(*stacked.shape[:-2], self.length * self.width)[..., : self.count]

    def run(
        self,
        advance: Callable[[Array, int], Arrays],
        starts: Array,
        agree: Callable[[Array, Array], bool],
        rounds: int,
    ) -> list[Arrays] | None:
        """The outputs of each place, the first being the state; None if the lanes do not join up within `rounds`.

        All `starts` but the first are guesses. Each round starts a lane where the one before it ended, so a wrong
        guess costs only time, and little of it where the recurrence forgets its start.
        """
        outputs: list[Arrays] = []
        for round_number in range(rounds):
            state = starts
            for place in range(self.length):
                output = advance(state, place)
                state = output[0]
                rejoined = round_number and place % _CHECK_EVERY == 0 and agree(state, outputs[place][0])
                outputs[place : place + 1] = [output]
                if rejoined:
                    return outputs
            if self.width == 1 or agree(state[..., :-1], starts[..., 1:]):
                return outputs
            starts = np.concatenate([starts[..., :1], state[..., :-1]], axis=-1)
        return None
