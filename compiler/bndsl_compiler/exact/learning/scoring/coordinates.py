"""The learned parameters of a Gaussian network as one vector of coefficients and scalar variances.

A covariance is given by its Cholesky factor, whose entries are coefficients, except that the last is kept squared as a
variance. So the only constraint is that each variance is positive, and a covariance that loses a rank has one at 0.
"""

from __future__ import annotations

from copy import copy

import numpy as np

from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.m_step.variances import (
    covariances,
    free_pattern,
    from_covariances,
    identity_matrix,
    is_diagonal,
)
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters, Structure

_SINGULAR = 1e-14  # a pivot below this share of its variance is a rounding error


class Coordinates:
    """Lays all parameters out as `numbers`, of which the first is 1, and gives each learned one a coordinate.

    The values of the learned ones form a `position`, in which tied entries share a coordinate.
    A variance takes (cells, size, size) numbers, which are a diagonal matrix unless it is `correlated`.
    """

    def __init__(self, maximiser: Maximiser, supplied: Parameters) -> None:
        self._parameters = maximiser.network.parameters
        self.count = maximiser.unknowns.count  # of the coordinates: the coefficients, to which `_numbered` adds
        self.places: dict[str, slice] = {}
        self.correlated: set[str] = set()
        ids, variances, size = [np.full(1, -1)], [], 1
        for name, parameter in self._parameters.items():
            if parameter.kind.is_variance:
                if not is_diagonal(parameter, supplied[name]):
                    self.correlated.add(name)
                own = self._numbered(name)
                variances += (own[:, -1:, -1:] if name in self.correlated else own).diagonal(0, 1, 2).ravel().tolist()
            else:
                own = maximiser.unknowns.ids.get(name, np.full(parameter.shape, -1))
            ids.append(own.ravel())
            self.places[name] = slice(size, size + own.size)
            size += own.size
        self.ids: Ints = np.concatenate(ids)  # the coordinate of each number, or -1
        self.positive = np.bincount([i for i in variances if i >= 0], minlength=self.count) > 0
        self._learned = np.flatnonzero(self.ids >= 0)
        self._sources = self.ids[self._learned]
        self._learned_names = list(maximiser.learned)

    def of_variances(self) -> Coordinates:
        """Return the same layout, with only the scalar variances as coordinates."""
        fewer = copy(self)
        renumbered = np.where(self.positive, self.positive.cumsum() - 1, -1)
        fewer.ids = np.append(renumbered, -1)[self.ids]  # an id of -1 picks the appended -1
        fewer.positive = self.positive[self.positive]
        fewer.count = len(fewer.positive)
        fewer._learned = self._learned[self.positive[self._sources]]
        fewer._sources = fewer.ids[fewer._learned]
        return fewer

    def numbers_of(self, values: Parameters) -> Floats:
        numbers = np.ones(len(self.ids))
        for name, parameter in self._parameters.items():
            value = values[name]
            if parameter.kind.is_variance:
                value = covariances(parameter, value)
                value = _packed(value) if name in self.correlated else value
            elif parameter.anchored is not None:
                value = np.where(parameter.anchored & parameter.free, 0.0, value)
            numbers[self.places[name]] = value.ravel()
        return numbers

    def position(self, numbers: Floats) -> Floats:
        position = np.empty(self.count)
        position[self._sources] = numbers[self._learned]
        return position

    def moved(self, numbers: Floats, position: Floats) -> Floats:
        numbers = numbers.copy()
        numbers[self._learned] = position[self._sources]
        return numbers

    def values(self, numbers: Floats, fixed: Parameters) -> dict[str, Floats]:
        values = dict(fixed)
        for name in self._learned_names:
            parameter, value = self._parameters[name], numbers[self.places[name]]
            if parameter.kind.is_variance:
                lower, variances = self._factors(name, value)
                matrices = lower * variances[:, None]
                if name in self.correlated:
                    matrices = (matrices @ lower.mT + lower @ matrices.mT) / 2
                value = from_covariances(parameter, matrices)
            values[name] = np.where(parameter.free, value.reshape(parameter.shape), fixed[name])
        return values

    def parts(self, numbers: Floats, flagged: Flags) -> list[tuple[str, int, Floats]]:
        """Return the name, the cell and the summand of a covariance that each flagged variance stands for."""
        found = []
        for name in self._learned_names if flagged.any() else ():
            if self._parameters[name].kind.is_variance:
                lower, variances = self._factors(name, numbers[self.places[name]])
                ids = self.ids[self.places[name]].reshape(-1, *lower.shape[1:]).diagonal(axis1=1, axis2=2)
                own = flagged[ids] & (ids >= 0)
                summands = (lower * (variances * own)[:, None]) @ lower.mT
                found += [(name, int(cell), summands[cell]) for cell in np.flatnonzero(own.any(axis=1))]
        return found

    def _factors(self, name: str, own_numbers: Floats) -> tuple[Floats, Floats]:
        """Return L, (cells or 1, size, size), and d, (cells, size), such that the covariance is L·diag(d)·Lᵀ."""
        packed = own_numbers.reshape(-1, self.size(name), self.size(name))
        if name not in self.correlated:
            return identity_matrix(packed.shape[1])[None], packed.diagonal(axis1=1, axis2=2)
        lower, variances = packed.copy(), np.ones(packed.shape[:2])
        lower[:, -1, -1], variances[:, -1] = 1.0, packed[:, -1, -1]
        return lower, variances

    def size(self, variance: str) -> int:
        parameter = self._parameters[variance]
        return parameter.shape[-1] if parameter.own_axes else 1

    def _numbered(self, name: str) -> Ints:
        """Give new coordinates to the free entries of a variance. Return them, with -1 for its other entries."""
        parameter = self._parameters[name]
        free = free_pattern(parameter)
        free = np.tril(free) if name in self.correlated else free
        distinct = np.asarray(free.any(axis=0, keepdims=True)) if parameter.tied else free
        if parameter.structure is Structure.SPHERICAL:
            distinct = np.asarray(distinct.any(axis=(1, 2), keepdims=True))
        counts = distinct.cumsum()
        first = self.count
        self.count += int(counts[-1])
        return np.where(free, counts.reshape(distinct.shape) + (first - 1), -1)


def _packed(matrices: Floats) -> Floats:
    """Return the Cholesky factors of covariances that may be singular, with the last entry squared."""
    rest, packed = matrices.copy(), np.zeros_like(matrices)
    for j in range(matrices.shape[-1]):
        pivots = np.where(rest[:, j, j] > _SINGULAR * matrices[:, j, j], rest[:, j, j], np.inf)
        packed[:, j:, j] = rest[:, j:, j] / np.sqrt(pivots)[:, None]
        rest -= packed[:, :, j, None] * packed[:, None, :, j]
    packed[:, -1, -1] **= 2
    return packed
