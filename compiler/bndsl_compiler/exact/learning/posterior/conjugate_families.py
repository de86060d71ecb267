"""The distributions that make up a conjugate posterior, with their marginals in closed form and their samplers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.learning.m_step.tables import from_table_rows
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Structure
from bndsl_compiler.ir.priors import distinct_entries

_TAILS = (0.025, 0.975)


class PosteriorSummary(NamedTuple):
    """Posterior summaries in the parameter's shape. They are NaN where an entry is fixed, uninformed or has none."""

    mean: Floats
    sd: Floats
    lower: Floats
    upper: Floats
    log_mean: Floats  # of the logarithm of a variance, a standard deviation or a rate, which has every moment
    log_sd: Floats
    moments: Floats  # those below this order are finite


@dataclass(frozen=True, slots=True, eq=False)
class Dirichlets:
    """A Dirichlet for each row of a table, (cells, states). The free states share what the fixed ones leave."""

    parameter: Parameter
    fitted: Floats
    free: Flags
    alpha: Floats  # 0 where not free
    informed: Flags  # (cells, 1): by some row, or by a prior

    def marginals(self) -> PosteriorSummary:
        a, total = self.alpha, self.alpha.sum(axis=1, keepdims=True)
        share = np.where(self.free & self.informed & (a < total), self._share(), np.nan)
        found = [a / total, np.sqrt(a * (total - a) / (total + 1)) / total]
        found += [special.betaincinv(a, total - a, tail) for tail in _TAILS]
        found += [np.full(a.shape, value) for value in (np.nan, np.nan, np.inf)]
        return PosteriorSummary(*(from_table_rows(self.parameter, share * array) for array in found))

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        alpha = self.alpha[:1] if self.parameter.tied else self.alpha
        gammas = rng.gamma(alpha, size=(count, *alpha.shape))
        rows = np.where(self.free, self._share() * gammas / gammas.sum(axis=-1, keepdims=True), self.fitted)
        return (rows[..., 1] if self.parameter.kind is Kind.PROBABILITY else rows).reshape(count, *self.parameter.shape)

    def interior(self) -> tuple[Floats, float]:
        """Return the mean, and its log density."""
        shares, counted = self.alpha / self.alpha.sum(axis=1, keepdims=True), self.free & (self._share() > 0)
        logs = np.where(counted, (self.alpha - 1) * np.log(shares) - special.gammaln(self.alpha), 0.0).sum(axis=1)
        constants = special.gammaln(self.alpha.sum(axis=1)) - (counted.sum(axis=1) - 1) * np.log(self._share()[:, 0])
        logs = (logs + np.where(counted.any(axis=1), constants, 0.0))[: 1 if self.parameter.tied else None]
        rows = np.where(self.free, self._share() * shares, self.fitted)
        return from_table_rows(self.parameter, rows), float(logs.sum())

    def _share(self) -> Floats:
        return (self.fitted * self.free).sum(axis=1, keepdims=True)


@dataclass(frozen=True, slots=True, eq=False)
class Gammas:
    """A gamma distribution for each entry of a rate. Under a flat prior it is Gamma(events + 1, exposure)."""

    parameter: Parameter
    fitted: Floats
    shape: Floats
    exposure: Floats  # 0 where the rate is fixed or uninformed

    def marginals(self) -> PosteriorSummary:
        a, b = self.shape, np.where(self.exposure > 0, self.exposure, np.nan)
        lower, upper = (special.gammaincinv(a, tail) / b for tail in _TAILS)
        log_mean, log_sd = special.digamma(a) - np.log(b), np.sqrt(special.polygamma(1, a)) + 0 * b
        return PosteriorSummary(*map(np.asarray, (a / b, np.sqrt(a) / b, lower, upper, log_mean, log_sd, np.inf * b)))

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        shape = self.shape.max(keepdims=True) if self.parameter.tied else self.shape
        gammas = rng.gamma(shape, size=(count, *shape.shape))
        return np.where(self.exposure > 0, gammas / self.exposure, self.fitted)

    def interior(self) -> tuple[Floats, float]:
        a, b = self.shape, self.exposure
        logs = np.log(b) + (a - 1) * np.log(a) - a - special.gammaln(a)
        return np.where(b > 0, a / b, self.fitted), float(logs[distinct_entries(self.parameter)].sum())


@dataclass(frozen=True, slots=True, eq=False)
class InverseWisharts:
    """A variance of any kind, as a matrix for each cell. Entry i of a diagonal is InvGamma(dof[i]/2, scale[i, i]/2)."""

    parameter: Parameter
    full: bool  # else the matrices are diagonal
    fitted: Floats  # (cells, size, size)
    dof: Floats  # (cells, size); NaN where the variance is fixed or uninformed
    scale: Floats  # (cells, size, size)

    def marginals(self) -> PosteriorSummary:
        power = self._power
        a, b = self.dof / 2, self.scale.diagonal(axis1=1, axis2=2) / 2
        mean, square = (np.where(a > p, b**p * special.poch(a, -p), np.nan) for p in (power, 2 * power))
        found = [mean, mean / np.sqrt(a - 2) if power == 1 else np.sqrt(square - mean**2)]
        found += [(b / special.gammainccinv(a, tail)) ** power for tail in _TAILS]
        found += [power * (np.log(b) - special.digamma(a)), power * np.sqrt(special.polygamma(1, a)), a / power]
        if len(self.parameter.own_axes) < 2:
            return PosteriorSummary(*(array.reshape(self.parameter.shape) for array in found))
        identity, others = np.eye(b.shape[1], dtype=bool), self._covariances()
        matrices = (np.where(identity, own[..., None], other) for own, other in zip(found, others, strict=True))
        return PosteriorSummary(*(matrix.reshape(self.parameter.shape) for matrix in matrices))

    def _covariances(self) -> PosteriorSummary:
        """Return the summaries off the diagonal, where the quantiles have no closed form."""
        none = np.full(self.scale.shape, np.nan)
        dof, diagonal = self.dof[..., None] if self.full else none, self.scale.diagonal(axis1=1, axis2=2)
        spread = dof * self.scale**2 + (dof - 2) * diagonal[:, :, None] * diagonal[:, None, :]
        sd = np.where(dof > 4, np.sqrt(spread / ((dof - 1) * (dof - 4))) / (dof - 2), np.nan)
        return PosteriorSummary(np.where(dof > 2, self.scale / (dof - 2), np.nan), sd, none, none, none, none, dof / 2)

    def sample_cov_sqrts(self, count: int, rng: np.random.Generator) -> Floats:
        """Sample square roots of the covariances, (count, cells, size, size), by Bartlett's decomposition."""
        size, known = self.dof.shape[1], np.isnan(self.dof)
        dof = np.where(known, 1.0, self.dof)[: 1 if self.parameter.tied else None]
        if not self.full:
            dof = dof[:, :1] if self.parameter.structure is Structure.SPHERICAL else dof
            variances = self.scale.diagonal(axis1=1, axis2=2) / rng.chisquare(dof, (count, *dof.shape))
            return np.sqrt(np.where(known, self.fitted.diagonal(axis1=1, axis2=2), variances))[..., None] * np.eye(size)
        squares = rng.chisquare(dof + np.arange(size)[::-1], (count, *dof.shape))
        triangle = np.tril(rng.normal(size=(*squares.shape, size)), -1) + np.sqrt(squares)[..., None] * np.eye(size)
        cov_sqrt = np.linalg.cholesky(np.where(known[..., None], self.fitted, self.scale))
        return np.where(known[..., None], cov_sqrt, cov_sqrt @ np.linalg.inv(triangle).mT)

    def interior(self) -> tuple[Floats, float]:
        """Return the scale over the degrees of freedom, and its log density, which is that of the values as written."""
        size, half, counted = self.dof.shape[1], self.dof / 2, distinct_entries(self.parameter).reshape(self.dof.shape)
        matrices = np.where(self.full or np.eye(size, dtype=bool), self.scale / self.dof[..., None], 0.0)
        matrices = np.where(np.isnan(half)[..., None], np.eye(size), matrices)
        if self.full:
            whole = (half := half[counted[:, 0], 0]) + (size - 1) / 2
            logs = size * (whole * np.log(half) - half) - special.multigammaln(whole, size)
            logs -= (size + 1) / 2 * np.linalg.slogdet(matrices[counted[:, 0]])[1]
        else:
            entries = matrices.diagonal(axis1=1, axis2=2) ** self._power
            logs = (half * (np.log(half) - 1) - special.gammaln(half) - np.log(self._power * entries))[counted]
        return self.values(covariance_sqrt(matrices)[None])[0], float(logs.sum())

    def values(self, cov_sqrts: Floats) -> Floats:
        matrices = np.where(np.isnan(self.dof)[..., None], self.fitted, cov_sqrts @ cov_sqrts.mT)
        if len(self.parameter.own_axes) < 2:
            matrices = matrices.diagonal(axis1=-2, axis2=-1) ** self._power
        return matrices.reshape(len(cov_sqrts), *self.parameter.shape)

    @property
    def _power(self) -> float:
        return 0.5 if self.parameter.kind is Kind.STD else 1.0


def student_marginals(centre: Floats, scale: Floats, dof: Floats) -> PosteriorSummary:
    """Return the summaries of Student's t distribution, which is Gaussian where `dof` is infinite."""
    lower, upper = (centre + scale * special.stdtrit(dof, tail) for tail in _TAILS)
    sd, none = np.where(dof > 2, scale / np.sqrt(1 - 2 / dof), np.nan), np.full(centre.shape, np.nan)
    return PosteriorSummary(np.where(dof > 1, centre + 0 * scale, np.nan), sd, lower, upper, none, none, dof)
