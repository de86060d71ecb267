"""Unconstraining transforms for the free entries of a parameter, with the origin at its current value.

They are in NumPy, with their derivatives written out, so that no fitted value enters compiled code. Points and values
have a leading axis of draws.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import assert_never

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Structure
from bndsl_compiler.ir.priors import is_full_covariance
from bndsl_compiler.sampling.matrices import is_definite

_NEAR_ZERO = 1e-30  # stands for a learned probability or rate of 0, which has no logarithm
_NEAR_ONE = 1e-14  # stands for 1 - p where p is 1
_SINGULAR = 1e-14  # an eigenvalue of a correlation matrix
_LEAST_EIGENVALUE = 1e-11  # of a correlation matrix that may be singular
_LEVEL = 1e-9  # a relative difference between neighbours that counts as none
_RARE = 0.01  # relative to the most probable state


class Transform(ABC):
    """A bijection from unconstrained coordinates to one index of a tied parameter, or to all of any other."""

    size: int
    is_log_scale: Flags  # the coordinates that are free of units: logarithms and the like
    interior_step: Floats  # the step that moves a rare state's probability away from 0; 0 for any other coordinate

    def __init__(self, size: int, is_log_scale: Flags | bool) -> None:
        self.size, self.is_log_scale, self.interior_step = size, np.broadcast_to(is_log_scale, size), np.zeros(size)

    @abstractmethod
    def value(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the parameter and the log determinant of the Jacobian, up to a constant."""

    @abstractmethod
    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        """Apply the chain rule to a gradient with respect to `values`, and add that of the log Jacobian if asked."""

    @abstractmethod
    def point(self, values: Floats) -> Floats:
        """Invert the transform."""


def is_singular(parameter: Parameter, value: Floats) -> bool:
    """Return whether it has a learned covariance that is singular, and so has no coordinates."""
    return is_full_covariance(parameter) and bool((parameter.free[..., 0, 0] & ~is_definite(value, _SINGULAR)).any())


def level_pairs(parameter: Parameter, value: Floats) -> Flags:
    """Flag the entries of an ordered parameter that equal the one before, so that the constraint binds."""
    if not (parameter.ordered and value.ndim):
        return np.zeros(value.shape, dtype=bool)
    return np.diff(value, prepend=-np.inf) <= _LEVEL * np.abs(value)


def transform_of(parameter: Parameter, value: Floats, free: Flags, may_be_singular: bool = False) -> Transform:
    if (level := level_pairs(parameter, value)).any() and not parameter.kind.is_probability:
        runs = np.cumsum(~level).reshape(value.shape)  # each moves as one, unless it holds a fixed entry
        moving = free & ~np.isin(runs, runs[~free])
        coordinates = np.where(moving, np.searchsorted(np.unique(runs[moving]), runs), -1)
        positive = np.full(value.shape, parameter.kind is not Kind.COEFFICIENT)
        return _Elementwise(value, coordinates, positive, 0.5 if parameter.kind is Kind.STD else 1.0)
    match parameter.kind:
        case Kind.PROBABILITIES:
            return _Simplex(value, free)
        case Kind.PROBABILITY:
            return _Logit(
                np.stack([np.maximum(1 - value, _NEAR_ONE * free), value], axis=-1), np.stack([free, free], axis=-1)
            )
        case Kind.COEFFICIENT:
            return _Elementwise(value, _numbered(free), np.zeros_like(free))
        case Kind.VARIANCE if is_full_covariance(parameter):
            return (_NearlySingular if may_be_singular else _LogCholesky)(value, np.asarray(free.all(axis=(-2, -1))))
        case Kind.POSITIVE:
            return _Elementwise(np.where(free & (value == 0), _NEAR_ZERO, value), _numbered(free), np.ones_like(free))
        case Kind.VARIANCE | Kind.STD:
            return _variances(parameter, value, free)
        case _:
            assert_never(parameter.kind)


def _numbered(free: Flags) -> Ints:
    """Number the free entries from 0, and give the others -1."""
    return np.where(free, np.cumsum(free).reshape(free.shape) - 1, -1)


def _scatter(points: Floats, coordinates: Ints) -> Floats:
    """Return each entry's coordinate, or 0 where it has none."""
    return np.hstack([points, np.zeros((len(points), 1))]).take(coordinates, axis=1)


def _row_sums(table: Floats) -> Floats:
    """Sum over the last axis, and keep it. Where that axis is short, a product is several times as fast as `sum`."""
    return (table.reshape(-1, table.shape[-1]) @ np.ones(table.shape[-1])).reshape(*table.shape[:-1], 1)


def _variances(parameter: Parameter, value: Floats, free: Flags) -> Transform:
    """Return the transform of a scalar, diagonal, spherical or partly known variance. A variance of 0 stays 0."""
    own_axes = len(parameter.own_axes)
    diagonal = np.broadcast_to(np.eye(value.shape[-1], dtype=bool) if own_axes == 2 else True, value.shape)
    positive = free & diagonal & (value != 0)
    if parameter.structure is Structure.SPHERICAL:
        coordinates = np.where(positive, _numbered(positive.any(axis=tuple(range(-own_axes, 0)), keepdims=True)), -1)
    elif own_axes == 2 and parameter.structure is Structure.FULL:
        coordinates = _numbered(positive | np.tril(free, -1))
        coordinates = np.maximum(coordinates, coordinates.swapaxes(-2, -1))
    else:
        coordinates = _numbered(positive)
    return _Elementwise(value, coordinates, diagonal, 0.5 if parameter.kind is Kind.STD else 1.0)


class _Elementwise(Transform):
    """An elementwise transform, which adds each coordinate to its entries or to the log of their variance."""

    def __init__(self, origin: Floats, coordinates: Ints, positive: Flags, power: float = 1.0) -> None:
        self.origin, self.coordinates, self.positive, self.power = origin, coordinates, positive, power
        order = np.argsort(coordinates, axis=None, kind="stable")
        self._order = order[coordinates.ravel()[order] >= 0]  # the entries that move, by coordinate
        self._starts = np.flatnonzero(np.diff(coordinates.ravel()[self._order], prepend=-1))
        self.indices = self._order[self._starts]
        super().__init__(len(self.indices), positive.ravel()[self.indices])

    def value(self, points: Floats) -> tuple[Floats, Floats]:
        step = _scatter(points, self.coordinates)
        if not self.positive.any():
            return step + self.origin, np.zeros(len(points))
        grown = self.origin * np.exp(self.power * step * self.positive)
        return np.where(self.positive, grown, step + self.origin), points @ self.is_log_scale

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        by_entry = (by_value * np.where(self.positive, self.power * values, 1)).reshape(len(points), -1)
        return np.add.reduceat(by_entry[:, self._order], self._starts, axis=1) + jacobian * self.is_log_scale

    def point(self, values: Floats) -> Floats:
        values, origin = values.reshape(len(values), -1)[:, self.indices], self.origin.ravel()[self.indices]
        ratios = np.divide(values, origin, out=np.ones_like(values), where=self.is_log_scale)
        return np.where(self.is_log_scale, np.log(np.abs(ratios)) / self.power, values - origin)


class _Simplex(Transform):
    """The additive log-ratio transform against the most probable free state. Known probabilities stay fixed."""

    def __init__(self, origin: Floats, free: Flags) -> None:
        self.origin, self.free_mass = origin, (origin * free).sum(axis=-1, keepdims=True)
        self.free = free & (self.free_mass > 0) & (free.sum(axis=-1, keepdims=True) > 1)
        self.pivots = np.arange(origin.shape[-1]) == np.where(free, origin, -1).argmax(axis=-1, keepdims=True)
        self.coordinates = _numbered(self.free & ~self.pivots)
        self.log_odds = self._log_odds(origin)
        self._odds = np.where(self.free | self.pivots, np.exp(self.log_odds), 0)
        self._counts = self.free.sum(axis=-1).ravel()
        log_odds = self.log_odds[self.coordinates >= 0]
        super().__init__(len(log_odds), True)
        self.interior_step = np.maximum(np.log(_RARE) - log_odds, 0)

    def _log_odds(self, probs: Floats) -> Floats:
        log_probs = np.log(np.maximum(probs, _NEAR_ZERO))
        return log_probs - (log_probs * self.pivots).sum(axis=-1, keepdims=True)

    def value(self, points: Floats) -> tuple[Floats, Floats]:
        odds = self._odds * np.exp(_scatter(points, self.coordinates))
        totals = _row_sums(odds)
        log_jacobian = points.sum(axis=1) - np.log(totals).reshape(len(points), -1) @ self._counts
        return np.where(self.free, odds * (self.free_mass / totals), self.origin), log_jacobian

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        by_log = np.where(self.free, values * by_value + jacobian, 0)
        return (by_log - _row_sums(by_log) / self.free_mass * values)[:, self.coordinates >= 0]

    def point(self, values: Floats) -> Floats:
        return (self._log_odds(values) - self.log_odds)[:, self.coordinates >= 0]


class _Logit(_Simplex):
    def value(self, points: Floats) -> tuple[Floats, Floats]:
        probs, log_jacobian = super().value(points)
        return probs[..., 1], log_jacobian

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        both = np.stack([1 - values, values], axis=-1), np.stack([np.zeros_like(by_value), by_value], axis=-1)
        return super().gradient(points, *both, jacobian)

    def point(self, values: Floats) -> Floats:
        return super().point(np.stack([1 - values, values], axis=-1))


class _LogCholesky(Transform):
    """The log-Cholesky transform, relative to the current Cholesky factor. A singular covariance stays fixed."""

    def __init__(self, origin: Floats, free: Flags) -> None:
        self.origin, self.identity = origin, np.eye(origin.shape[-1])
        self.free, self.cov_sqrt, self.scales = self._factors(free)
        self.coordinates = _numbered(np.tril(np.broadcast_to(self.free, origin.shape)))
        powers = self.identity * np.arange(len(self.identity) + 1, 1, -1) / 2  # in the Jacobian
        self._powers = np.broadcast_to(powers, origin.shape)[self.coordinates >= 0]
        super().__init__(int(self.coordinates.max()) + 1, True)

    def _factors(self, free: Flags) -> tuple[Flags, Floats, Floats]:
        """Flag the covariances that move, and return the triangle's left factor and the scales of its columns."""
        free = np.asarray(free & is_definite(self.origin, _SINGULAR))[..., None, None]
        return free, np.linalg.cholesky(np.where(free, self.origin, self.identity)), np.ones(())

    def _triangle(self, points: Floats) -> Floats:
        step = _scatter(points, self.coordinates)
        return np.where(self.identity, np.exp(step / 2), step)

    def value(self, points: Floats) -> tuple[Floats, Floats]:
        cov_sqrt = self.cov_sqrt @ self._triangle(points) * self.scales
        return np.where(self.free, cov_sqrt @ cov_sqrt.mT, self.origin), points @ self._powers

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        triangle = self._triangle(points)
        by_triangle = self.cov_sqrt.mT @ (by_value + by_value.mT) @ self.cov_sqrt @ triangle * self.scales**2
        by_step = by_triangle * np.where(self.identity, triangle / 2, 1)
        return by_step[:, self.coordinates >= 0] + jacobian * self._powers

    def point(self, values: Floats) -> Floats:
        triangle, diagonal = self._triangle_of(np.where(self.free, values, self.identity)), self.identity > 0
        return np.where(diagonal, 2 * np.log(np.where(diagonal, triangle, 1)), triangle)[:, self.coordinates >= 0]

    def _triangle_of(self, values: Floats) -> Floats:
        return np.asarray(np.linalg.solve(self.cov_sqrt, np.linalg.cholesky(values)))


class _NearlySingular(_LogCholesky):
    """The LDL decomposition along the principal axes, whose range can turn even if its rank is low.

    An eigenvalue of 0 becomes a tiny one, and so is treated like any variance at its boundary.
    """

    def _factors(self, free: Flags) -> tuple[Flags, Floats, Floats]:
        origin = np.where(moves := free[..., None, None], self.origin, self.identity)
        sds = np.sqrt(np.maximum(origin.diagonal(0, -2, -1), _NEAR_ZERO))[..., None]
        values, vectors = np.linalg.eigh(np.where(self.identity, 1, origin / sds / sds.mT))
        return moves, sds * vectors[..., ::-1], np.sqrt(np.maximum(values[..., None, ::-1], _LEAST_EIGENVALUE))

    def _triangle_of(self, values: Floats) -> Floats:
        turned = np.linalg.solve(self.cov_sqrt, np.linalg.solve(self.cov_sqrt, values).mT)
        return np.linalg.cholesky(turned + _LEAST_EIGENVALUE * self.identity) / self.scales
