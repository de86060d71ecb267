"""The M step of a linear Gaussian case: least-squares equations for coefficients, and residuals for the variance."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.variances import Residuals, covariances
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
        sizes = np.abs(sqrt[:, :, 1:]).max(axis=(0, 1)) / sqrt[:, 0, 0].max()
        if not ((sizes < _LARGEST) & ((sizes > 1 / _LARGEST) | (sizes == 0))).all():
            hint = f"Change the units, so that each column's values are between {1 / _LARGEST:g} and {_LARGEST:g}."
            raise error("the values on this line are too large or too small to square", design.layout.case.span, hint)
        self._regressors, self._child = sqrt[:, :, : design.width], sqrt[:, :, design.width :]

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
        targets = self._errors(design.matrix(parameters))[:, : design.width].mT
        covariance = self._weighting(parameters)
        if self._coupled:
            whitener = np.linalg.inv(np.linalg.cholesky(covariance))
            return whitener[:, :, None, :, None] * blocks[:, None, :, None, :], whitener @ targets
        weights = covariance.diagonal(axis1=1, axis2=2)[:, :, None] ** -0.5
        return weights[..., None] * blocks[:, None], weights * targets

    def loss(self, parameters: Parameters) -> float:
        """Return minus the log likelihood, up to terms that the coefficients cannot change."""
        return float((self.equations(parameters)[1] ** 2).sum() / 2)

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        """Return the unknowns, with the log likelihood's gradient and information in each. Noiseless parts give 0."""
        design, covariance = self.design, self._covariance(parameters)
        if not len(design.learned_columns):
            return design.unknown_ids, np.zeros(1), np.zeros(1)
        units = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
        scale = np.where(units > 0, units, np.inf)[:, :, None] * np.where(units > 0, units, np.inf)[:, None, :]
        precision = np.linalg.pinv(covariance / scale, hermitian=True) / scale
        columns = self._regressors[:, :, design.learned_columns] * design.learned_scales
        information = precision.diagonal(axis1=1, axis2=2)[..., None] * (columns**2).sum(axis=1, keepdims=True)
        return design.unknown_ids, precision @ self._errors(design.matrix(parameters)).mT @ columns, information

    def residuals(self, parameters: Parameters) -> Residuals:
        matrix = self.design.matrix(parameters)
        errors, scale = self._errors(matrix), self.noise.scale
        spread = (self._child[:, 1:] ** 2).sum(axis=1)
        magnitude = spread + self._child[:, 0] ** 2 + (matrix**2 @ (self._regressors**2).sum(axis=1)[..., None])[..., 0]
        return Residuals(self._places, self.count, errors.mT @ errors / scale, magnitude / scale, spread / scale)

    def loglik(self, parameters: Parameters) -> float:
        """Return the log likelihood, or NaN for a singular covariance, whose point masses the engine must handle."""
        covariance = self._covariance(parameters)
        with suppress(np.linalg.LinAlgError):
            sqrt = np.linalg.cholesky(covariance)
            pivots = sqrt.diagonal(axis1=1, axis2=2)
            if (pivots**2 > 1e-14 * covariance.diagonal(axis1=1, axis2=2)).all():
                whitened = np.linalg.solve(sqrt, self._errors(self.design.matrix(parameters)).mT)
                return -float(
                    self.count @ np.log(math.sqrt(2 * math.pi) * pivots).sum(axis=1) + (whitened**2).sum() / 2
                )
        return math.nan

    def _errors(self, matrix: Floats) -> Floats:
        return self._child - self._regressors @ matrix.mT

    def _covariance(self, parameters: Parameters) -> Floats:
        matrices = covariances(self._variance, parameters[self.noise.parameter])[self._places]
        size = self.design.layout.size
        return self.noise.scale * (matrices if matrices.shape[-1] == size else matrices * np.eye(size))

    def _weighting(self, parameters: Parameters) -> Floats:
        """Return the covariance, made positive definite. The node's own variance stands in until it has a value."""
        covariance = self._covariance(parameters)
        variances, identity = covariance.diagonal(axis1=1, axis2=2), np.eye(covariance.shape[-1])
        if not self._weighted:
            return np.where(variances > 0, variances, self.noise.scale or 1.0)[..., None] * identity
        squares = (self._child**2).sum(axis=0) / self.count.sum()
        spread = np.where(squares[1:].any(axis=0), squares[1:].sum(axis=0), np.where(squares[0] > 0, squares[0], 1.0))
        if (unset := np.isnan(covariance).any(axis=(1, 2))).any():
            covariance[unset] = np.where(np.isnan(variances), spread, variances)[unset, :, None] * identity
        return covariance + np.where(variances > 0, 1e-14 * variances, _NO_NOISE * spread)[..., None] * identity
