"""The integral over the effects' noise, and its derivatives in the observations' offsets and loadings."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Protocol

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.groups.mixed.mode import Mode
from bndsl_compiler.exact.groups.mixed.responses import Response
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.quadrature.rules import hermite_grid
from bndsl_compiler.ir.parameters import Floats, Parameters

_THIRD_STEP = 1e-3  # of the difference for a third derivative, in posterior standard deviations
_HELD = 2**17  # nodes of all the observations at a time


class Integral(Protocol):
    mode: Mode
    value: float  # the log of the integral, up to the responses' constant
    restriction: float  # the part of that which REML adds

    @property
    def covariances(self) -> Floats:
        """The inverse curvature in each observation's noise, (d, d, observations)."""

    @property
    def adjoints(self) -> tuple[Floats, Floats, Floats | None]:
        """The derivatives of `value` in the offsets, in the loadings and, under REML, in the columns."""

    def terms(self, span: slice, response: Response, values: Parameters) -> Floats:
        """Return a number for each row, whose derivatives in the response's other parameters are those of `value`.

        It has a first axis. A second number there has derivatives whose products make Fisher's information.
        """

    def posterior(self, span: slice) -> tuple[Floats, Floats, Floats]:
        """Return the weights, means and covariances of a mixture for these observations' noise."""


class Laplace:
    """Laplace's method, which is exact in a Gaussian model. With `reml` it integrates over the fixed effects too."""

    def __init__(self, mode: Mode, reml: bool = False) -> None:
        self.mode, self._reml = mode, reml
        self.value = mode.value - mode.factor.log_det / 2
        self.restriction = 0.0
        if reml:
            self.restriction = (len(mode.fixed) * math.log(2 * math.pi) - np.linalg.slogdet(mode.absorbed[2])[1]) / 2
            self.value += self.restriction

    @cached_property
    def covariances(self) -> Floats:
        return self.mode.factor.covariances()

    @cached_property
    def adjoints(self) -> tuple[Floats, Floats, Floats | None]:
        mode, cliques = self.mode, self.mode.design.model.effects.cliques
        (_, slope, bend), (_, with_noise, with_fixed) = mode.expansion, self._spread
        loadings = -bend * with_noise
        if not mode.design.model.gaussian:
            pull, drift, shift = self._skew
            loadings, slope = loadings + slope * drift[cliques], slope + pull - bend * shift
        return slope, loadings + slope * mode.noise[cliques], None if with_fixed is None else -bend * with_fixed

    def terms(self, span: slice, response: Response, values: Parameters) -> Floats:
        logs, slope, bend = response.expansion(values, self.mode.predictor[span])
        found = logs - self._spread[0][span] * bend / 2
        if not self.mode.design.model.gaussian:
            return (found + self._skew[2][span] * slope)[None]
        if response.number is None:
            return found[None]
        leverages = self._spread[0][span] * self.mode.bend[span] / self.mode.design.model.weights[span]
        return np.array([found, np.log(bend) * np.sqrt(np.abs(1 - leverages) / 2)])

    def posterior(self, span: slice) -> tuple[Floats, Floats, Floats]:
        means = self.mode.noise[self.mode.design.model.effects.cliques[:, span]]
        return np.ones((1, means.shape[1])), means[None], self.covariances[None, ..., span]

    @cached_property
    def _spread(self) -> tuple[Floats, Floats, Floats | None]:
        """Each predictor's posterior variance, and its covariances with its noise and with the fixed effects."""
        design = self.mode.design
        with_noise = matvec(self.covariances, design.loadings)
        variances = (with_noise * design.loadings).sum(axis=0)
        if not self._reml:
            return variances, with_noise, None
        offsets, left, information = self.mode.absorbed
        with_fixed = np.linalg.inv(information) @ left
        for own, at in zip(with_noise, design.model.effects.cliques, strict=True):
            own -= np.einsum("np,pn->n", offsets[at], with_fixed)
        return variances + (with_fixed * left).sum(axis=0), with_noise, with_fixed

    @cached_property
    def _skew(self) -> tuple[Floats, Floats, Floats]:
        """The log determinant's slope in each predictor, and the Newton step on that, in noise and predictors."""
        mode, sds = self.mode, np.sqrt(np.abs(self._spread[0]))
        beside = mode.predictor + _THIRD_STEP * np.array([[-1.0], [1.0]]) * np.minimum(sds, 1e3)
        below, above = mode.design.model.expansion(mode.design.values, beside)[2]
        pull = (below - above) * sds * np.maximum(sds / 1e3, 1.0) / (4 * _THIRD_STEP)
        drift = mode.factor.solve(mode.design.scattered(pull))
        return pull, drift, mode.design.gathered(drift)


class GaussHermite:
    """Adaptive Gauss-Hermite quadrature for each level of a single grouping (Pinheiro and Bates, 1995)."""

    def __init__(self, mode: Mode, order: int) -> None:
        self.mode, self.covariances, self.restriction = mode, mode.factor.covariances(), 0.0
        design, effects = mode.design, mode.design.model.effects
        self._codes, first = next(iter(effects.groupings.values()))
        self._points, log_weights = hermite_grid(order, size := len(effects.cliques))
        self._centres = mode.noise[effects.cliques[:, first]]
        self._sqrts = np.asarray(np.linalg.cholesky(self.covariances[..., first].T), float).transpose(1, 2, 0)
        self._rates = np.einsum("in,ijn->jn", design.loadings, self._sqrts[..., self._codes])
        logs, self._slopes = np.empty((len(log_weights), len(first))), np.empty((len(log_weights), len(self._codes)))
        for nodes in self._chunks():
            own, self._slopes[nodes], _ = design.model.expansion(design.values, self._predictors(nodes, slice(None)))
            places = self._codes + len(first) * np.arange(len(own))[:, None]
            logs[nodes] = sums(places, own, len(own) * len(first)).reshape(len(own), -1)
            logs[nodes] += log_weights[nodes, None] - (self._noise(nodes) ** 2).sum(axis=1) / 2
        self._weights = np.exp(np.fmax(logs - (top := np.nanmax(logs, axis=0)), -np.inf))
        self._weights /= (totals := self._weights.sum(axis=0))
        self.by_level = levels = top + np.log(totals) - size / 2 * math.log(2 * math.pi)
        self.value = float(levels.sum() - (mode.factor.log_det + mode.prior_residuals @ mode.prior_residuals) / 2)

    @cached_property
    def adjoints(self) -> tuple[Floats, Floats, None]:
        slopes, moments = np.zeros(len(self._codes)), np.zeros(self._rates.shape)
        for nodes in self._chunks():
            weighted = _weighted(self._weights[nodes][:, self._codes], self._slopes[nodes])
            slopes += weighted.sum(axis=0)
            moments += self._points[:, nodes] @ weighted
        return slopes, slopes * self._centres[:, self._codes] + matvec(self._sqrts[..., self._codes], moments), None

    def terms(self, span: slice, response: Response, values: Parameters) -> Floats:
        logs = ((nodes, response.expansion(values, self._predictors(nodes, span))[0]) for nodes in self._chunks())
        parts = (_weighted(self._weights[nodes][:, self._codes[span]], own).sum(axis=0) for nodes, own in logs)
        return sum(parts, np.zeros((1, 1)))

    def posterior(self, span: slice) -> tuple[Floats, Floats, Floats]:
        codes, size = self._codes[span], len(self._centres)
        return self._weights[:, codes], self._noise(slice(None))[..., codes], np.zeros((1, size, size, 1))

    def _chunks(self) -> list[slice]:
        step = max(_HELD // len(self._codes), 1)
        return [slice(start, start + step) for start in range(0, self._points.shape[1], step)]

    def _predictors(self, nodes: slice, span: slice) -> Floats:
        return self.mode.predictor[span] + self._points[:, nodes].T @ self._rates[:, span]

    def _noise(self, nodes: slice) -> Floats:
        return self._centres + np.einsum("ijl,jk->kil", self._sqrts, self._points[:, nodes])


def _weighted(weights: Floats, values: Floats) -> Floats:
    """A node with no weight adds nothing, even where a link overflows."""
    return np.where(weights > 0, weights * values, 0.0)
