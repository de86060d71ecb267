"""The M step of a variance or covariance from its residuals, under every constraint and prior."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.degenerate.variance_collapse import Shrinkage, measure_shrinkage
from bndsl_compiler.exact.learning.m_step.design import all_free, by_cell, index_shape, per_parameter
from bndsl_compiler.exact.learning.m_step.patterned import best_patterned
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Structure


class Residuals(NamedTuple):
    """The residual sums of squares and counts, for each cell of a case or of a variance."""

    places: Ints  # (cells,): which cell of the variance
    counts: Floats  # (cells,)
    squares: Floats  # (cells, size, size)
    magnitude: Floats  # (cells, size): the squares of what was subtracted, by which to judge rounding
    spread: Floats  # (cells, size): the node's squares about its mean


class BestVariance(NamedTuple):
    value: Floats
    counts: Floats  # (cells,): the number of rows in each, a prior's included; 0 leaves the cell as it was
    collapsed: Flags  # (cells,): singular, as far as rounding can tell
    shrinkage: Callable[[], Shrinkage] | None  # measured only after an E step, and on demand


@cache
def identity_matrix(size: int) -> Floats:
    matrix = np.eye(size)
    matrix.flags.writeable = False
    return matrix


def covariances(parameter: Parameter, value: Floats | Flags) -> Floats:
    """Return any kind of variance as covariance matrices, (cells, size, size)."""
    cells = by_cell(parameter, value)
    if cells.ndim == 3:
        return cells
    diagonal = cells.reshape(len(cells), -1, 1) ** (2.0 if parameter.kind is Kind.STD else 1.0)
    return diagonal if diagonal.shape[1] == 1 else np.where(identity_matrix(diagonal.shape[1]), diagonal, 0.0)


def from_covariances(parameter: Parameter, matrices: Floats) -> Floats:
    if len(parameter.own_axes) == 2:
        return matrices.reshape(parameter.shape)
    diagonal = matrices.diagonal(axis1=1, axis2=2).reshape(parameter.shape)
    return np.asarray(np.sqrt(diagonal) if parameter.kind is Kind.STD else diagonal.copy())


def widened(parameter: Parameter, value: Floats, added: Floats) -> Floats:
    """Return the value with `added` (cells, size) added to the variance of each component."""
    matrices = covariances(parameter, value)
    return from_covariances(parameter, matrices + added[..., None] * np.eye(matrices.shape[-1]))


@per_parameter
def free_pattern(parameter: Parameter) -> Flags:
    """Return which entries of `covariances` may change."""
    free = covariances(parameter, parameter.free) > 0
    return free if parameter.structure is Structure.FULL else free & np.eye(free.shape[-1], dtype=bool)


def is_diagonal(parameter: Parameter, value: Floats) -> bool:
    """Return whether the covariance is diagonal, and learning will keep it so."""
    if len(parameter.own_axes) < 2 or parameter.structure is not Structure.FULL:
        return True
    return not ((parameter.free | (value != 0)) & ~np.eye(value.shape[-1], dtype=bool)).any()


def summed(parameter: Parameter, parts: Sequence[Residuals]) -> Residuals:
    """Sum the residuals of every use by the variance's own cells. Tied cells each hold the sum of all."""
    cells, size = math.prod(index_shape(parameter)), parameter.shape[-1] if parameter.own_axes else 1
    alone = len(parts) == 1 and not parameter.tied and parts[0].squares.shape == (cells, size, size)
    if alone and parts[0].places.tolist() == list(range(cells)):
        return parts[0]
    totals = [np.zeros((cells, *(size,) * axes)) for axes in (0, 2, 1, 1)]
    for places, counts, squares, magnitude, spread in parts:
        if (used := squares.shape[-1]) != size:  # one number serves every component
            counts, squares = counts * used, squares.trace(axis1=1, axis2=2)[:, None, None]
            magnitude, spread = magnitude.sum(axis=1, keepdims=True), spread.sum(axis=1, keepdims=True)
        for total, part in zip(totals, (counts, squares, magnitude, spread), strict=True):
            np.add.at(total, places, part)
    if parameter.tied:
        totals = [np.repeat(total.sum(axis=0, keepdims=True), cells, axis=0) for total in totals]
    return Residuals(np.arange(cells), *totals)


def is_bounded(parameter: Parameter) -> bool:
    """Return whether a prior or `regularize` keeps the variance above 0, so that the objective has a maximum in it."""
    return bool(parameter.prior or (parameter.regularizer and parameter.regularizer.weight))


def pseudo_rows(parameter: Parameter) -> tuple[Floats, Floats]:
    """Return the prior and the entropic term as pseudo-observations: counts (cells, size) and squares."""
    free = free_pattern(parameter)
    size = free.shape[-1]
    counts, squares = np.zeros(free.shape[:2]), np.zeros(free.shape)
    if (prior := parameter.prior) and prior.family == "InvWishart":
        counts += prior.arguments[0].reshape(-1, 1) + size + 1
        squares += prior.arguments[1].reshape(free.shape)
    elif prior:
        cells = [by_cell(parameter, argument) for argument in prior.arguments]
        shape, scale = (c.diagonal(axis1=1, axis2=2) if c.ndim == 3 else c.reshape(len(c), -1) for c in cells)
        share = 1 / size if parameter.structure is Structure.SPHERICAL else 1
        counts += 2 * (shape + 1) * share
        squares += 2 * share * scale[..., None] * np.eye(size)
    if (regularizer := parameter.regularizer) and regularizer.entropic:
        counts += 1
        squares += regularizer.weight * np.eye(size)
    return counts, squares


def penalised(parameter: Parameter, residuals: Residuals) -> tuple[Floats, Floats]:
    """Return the counts (cells, size) and the squares, with all that the prior and `regularize` add."""
    identity = identity_matrix(residuals.squares.shape[-1])
    counts = residuals.counts[:, None].repeat(len(identity), axis=1)
    if not (parameter.prior or parameter.regularizer):
        return counts, residuals.squares
    more_counts, more_squares = pseudo_rows(parameter)
    weight = parameter.regularizer.weight if parameter.regularizer else 0.0
    return counts + more_counts, residuals.squares + more_squares + weight * counts[..., None] * identity


def best_variance(parameter: Parameter, value: Floats, residuals: Residuals, expected: bool) -> BestVariance:
    """Return the MAP variance. `expected` residuals come from an E step, and so have more rounding error."""
    free = free_pattern(parameter)
    identity, learned = identity_matrix(free.shape[-1]), free.diagonal(axis1=1, axis2=2)
    counts, squares = penalised(parameter, residuals)
    informed = residuals.counts > (-1 if parameter.prior else 0)
    everywhere, bounded = bool(informed.all()), is_bounded(parameter)
    may_collapse = expected and not bounded
    divisor = counts if everywhere else np.where(informed[:, None], counts, 1.0)
    floor = (1e-26 * (not bounded) * residuals.magnitude + 1e-14 * may_collapse * residuals.spread) / divisor
    correlated = len(identity) > 1 and parameter.structure is Structure.FULL
    if parameter.structure is Structure.SPHERICAL:
        best = (squares.trace(axis1=1, axis2=2) / divisor.sum(axis=1))[:, None, None] * identity
        floor = floor.mean(axis=1, keepdims=True)
    else:
        best = ((squares + squares.mT) / 2 if correlated else squares * identity) / divisor[..., None]
    alive, collapsed = best.diagonal(axis1=1, axis2=2) > floor, np.zeros(len(free), dtype=bool)
    if not alive.all():
        alive |= ~learned
        best, collapsed = best * alive[:, :, None] * alive[:, None, :], ~alive.all(axis=1)
    result = best
    if not all_free(parameter):
        current = covariances(parameter, value)
        fixed = current if correlated else np.where(identity, current, 0.0)
        result = np.where(free, best, fixed)
        for cell in np.flatnonzero(informed & ~collapsed & ~in_whole_blocks(free, fixed)) if correlated else ():
            result[cell] = best_patterned(parameter, current[cell], free[cell], best[cell])
    if correlated:
        collapsed |= _singular(
            result, floor, np.asarray(free.any(axis=2)), 1e-16 if bounded else 1e-11 if expected else 1e-14
        )
    if not everywhere:
        result = np.where(informed[:, None, None], result, covariances(parameter, value))
    new = from_covariances(parameter, result)
    new = new if all_free(parameter) else np.where(parameter.free, new, value)

    def shrinkage() -> Shrinkage:
        return measure_shrinkage(
            covariances(parameter, value), result, residuals.spread / divisor, learned, counts[:, 0]
        )

    return BestVariance(new, counts[:, 0] * informed, collapsed & informed, shrinkage if may_collapse else None)


def in_whole_blocks(free: Flags, values: Floats) -> Flags:
    """Flag the cells whose free entries fill diagonal blocks that zeros separate. Each block has a closed form."""
    links = free.astype(float)
    closed = ((links @ links > 0) == free).all(axis=(1, 2))
    return closed & ~(free.any(axis=2, keepdims=True) & ~free & (values != 0)).any(axis=(1, 2))


def _singular(matrices: Floats, floor: Floats, learned: Flags, tolerance: float) -> Flags:
    variances, identity = matrices.diagonal(axis1=1, axis2=2), identity_matrix(matrices.shape[-1])
    with suppress(np.linalg.LinAlgError):  # the usual answer, at a fraction of the cost of eigenvalues
        np.linalg.cholesky(matrices - (floor + tolerance * len(identity) * variances)[..., None] * identity)
        return np.zeros(len(matrices), dtype=bool)
    learned = learned & (variances > 0)
    units = np.sqrt(np.where(learned, variances, 1.0))
    correlations = (matrices - floor[..., None] * identity) / (units[:, :, None] * units[:, None, :])
    if not learned.all():
        correlations = np.where(learned[:, :, None] & learned[:, None, :], correlations, identity)
    return np.linalg.eigvalsh(correlations)[:, 0] < tolerance * len(identity)
