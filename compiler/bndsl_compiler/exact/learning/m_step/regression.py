"""The M step of a linear Gaussian case: least-squares equations for coefficients, and residuals for the variance."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.least_squares import SUSPECT
from bndsl_compiler.exact.learning.m_step.variances import Residuals, covariances, identity_matrix
from bndsl_compiler.exact.learning.statistics.scatter import Scatter, moment_sqrt
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_grammar.diagnostics import error

_LARGEST = 1e120
_NO_NOISE = 1e-16  # stands for a variance of 0 among weights, so that its equations hold to the last digit


class Regression:
    """One Gaussian case and its statistics. If `weighted`, its equations are whitened by the noise covariance."""

    def __init__(self, network: Network, design: Design, scatter: Scatter, weighted: bool, coupled: bool) -> None:
        self.design, self.count = design, scatter.count
        self.noise = design.layout.case.distribution.noise
        self._variance = network.parameters[self.noise.parameter]
        self._places = design.places(self.noise.indexes)
        self._weighted, self._coupled = weighted, coupled
        sqrt = moment_sqrt(scatter)
        largest, *sizes = np.abs(sqrt).max(axis=(0, 1)).tolist()
        if not all(largest / _LARGEST < size < largest * _LARGEST or size == 0 for size in sizes):
            hint = f"Change the units, so that each column's values are between {1 / _LARGEST:g} and {_LARGEST:g}."
            raise error("the values on this line are too large or too small to square", design.layout.case.span, hint)
        self._regressors, self._child = sqrt[:, :, : design.width], sqrt[:, :, design.width :]
        self._last: tuple[Floats, Floats] | None = None

    def block_ids(self) -> tuple[Ints, int]:
        """Return the unknowns of each block of equations, and a block's height."""
        unknown_ids, width = self.design.unknown_ids, self.design.width
        if self._coupled:
            return unknown_ids.reshape(len(unknown_ids), -1), width * unknown_ids.shape[1]
        return unknown_ids.reshape(-1, unknown_ids.shape[2]), width

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        """Return blocks and targets for the change in the coefficients."""
        design = self.design
        blocks = self._regressors[:, : design.width, design.learned_columns] * design.learned_scales
        targets = self._errors(parameters)[1][:, : design.width].mT
        if self._coupled:
            whitener = np.linalg.inv(np.linalg.cholesky(self._weighting(parameters)))
            return whitener[:, :, None, :, None] * blocks[:, None, :, None, :], whitener @ targets
        covariance = self._weighting(parameters) if self._weighted else self._covariance(parameters)
        variances = covariance.diagonal(axis1=1, axis2=2)[:, :, None]
        weights = np.where(variances > 0, variances, self.noise.scale or 1.0) ** -0.5
        return weights[..., None] * blocks[:, None], weights * targets

    def least_squares(self) -> Floats | None:
        """Return the best weights under no constraint, or None if the regressors are nearly collinear."""
        width = self.design.width
        triangle, targets = self._regressors[:, :width], self._child[:, :width]
        if width == 1:
            return targets.mT / triangle
        pivots = triangle.diagonal(axis1=1, axis2=2)
        if not (pivots * pivots > SUSPECT**2 * self._sums[2][..., 0]).all():
            return None
        return np.asarray(np.linalg.solve(triangle, targets)).mT

    def loss(self, parameters: Parameters) -> float:
        """Return minus the log likelihood, up to terms that the coefficients cannot change."""
        return float((self.equations(parameters)[1] ** 2).sum() / 2)

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        """Return the unknowns, with the log likelihood's gradient and information in each. Noiseless parts give 0."""
        design, covariance = self.design, self._covariance(parameters)
        if not len(design.learned_columns):
            return design.unknown_ids, np.zeros(1), np.zeros(1)
        precision = _pseudo_inverse(covariance)
        columns = self._regressors[:, :, design.learned_columns] * design.learned_scales
        information = precision.diagonal(axis1=1, axis2=2)[..., None] * (columns**2).sum(axis=1, keepdims=True)
        return design.unknown_ids, precision @ self._errors(parameters)[1].mT @ columns, information

    def residuals(self, parameters: Parameters) -> Residuals:
        (matrix, errors), scale, (spread, squares, regressors) = self._errors(parameters), self.noise.scale, self._sums
        sums = errors.mT @ errors, squares + (matrix * matrix @ regressors)[..., 0], spread
        return Residuals(self._places, self.count, *(sums if scale == 1 else (own / scale for own in sums)))

    def loglik(self, parameters: Parameters) -> float:
        """Return the log likelihood, or NaN for a singular covariance, whose point masses the engine must handle."""
        covariance = self._covariance(parameters)
        scalar = covariance.shape[1] == 1
        with suppress(np.linalg.LinAlgError):
            sqrt = np.sqrt(covariance) if scalar else np.linalg.cholesky(covariance)
            pivots = sqrt.diagonal(axis1=1, axis2=2)
            if (pivots**2 > 1e-14 * covariance.diagonal(axis1=1, axis2=2)).all():
                errors = self._errors(parameters)[1].mT
                whitened = errors / sqrt if scalar else np.linalg.solve(sqrt, errors)
                return -float(
                    self.count @ np.log(math.sqrt(2 * math.pi) * pivots).sum(axis=1) + (whitened**2).sum() / 2
                )
        return math.nan

    @cached_property
    def _sums(self) -> tuple[Floats, Floats, Floats]:
        """The sums of squares of the node about its mean, of the node, and of the regressors."""
        squares = self._child * self._child
        spread = squares[:, 1:].sum(axis=1)
        return spread, spread + squares[:, 0], (self._regressors * self._regressors).sum(axis=1)[..., None]

    def _errors(self, parameters: Parameters) -> tuple[Floats, Floats]:
        """Return the weights of the mean, and a square root of the residuals' sums of squares."""
        matrix = self.design.matrix(parameters)
        if not self._last or self._last[0] is not matrix:
            self._last = matrix, self._child - self._regressors @ matrix.mT
        return self._last

    def _covariance(self, parameters: Parameters) -> Floats:
        matrices = covariances(self._variance, parameters[self.noise.parameter]).take(self._places, axis=0)
        size, scale = self.design.layout.size, self.noise.scale
        matrices = matrices if matrices.shape[-1] == size else matrices * identity_matrix(size)
        return matrices if scale == 1 else scale * matrices

    def _weighting(self, parameters: Parameters) -> Floats:
        """Return the covariance, made positive definite. The node's own variance stands in until it has a value."""
        covariance = self._covariance(parameters)
        variances, identity = covariance.diagonal(axis1=1, axis2=2), identity_matrix(covariance.shape[-1])
        squares = (self._child**2).sum(axis=0) / self.count.sum()
        spread = np.where(squares[1:].any(axis=0), squares[1:].sum(axis=0), np.where(squares[0] > 0, squares[0], 1.0))
        if (unset := np.isnan(covariance).any(axis=(1, 2))).any():
            covariance[unset] = np.where(np.isnan(variances), spread, variances)[unset, :, None] * identity
        return covariance + np.where(variances > 0, 1e-14 * variances, _NO_NOISE * spread)[..., None] * identity


def _pseudo_inverse(matrices: Floats) -> Floats:
    """Invert covariances that may be singular. The rank is judged on the correlations."""
    variances = matrices.diagonal(axis1=1, axis2=2)
    units = np.sqrt(np.where(variances > 0, variances, np.inf))
    scale = units[:, :, None] * units[:, None, :]
    if np.count_nonzero(matrices) == np.count_nonzero(variances):
        return identity_matrix(units.shape[1]) / scale
    with suppress(np.linalg.LinAlgError):
        if np.abs(inverse := np.linalg.inv(matrices / scale)).max() < 1e10:
            return np.asarray(inverse / scale)
    return np.asarray(np.linalg.pinv(matrices / scale, hermitian=True) / scale)
