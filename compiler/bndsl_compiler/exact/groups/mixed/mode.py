"""The mode of the effects' noise, by penalised iteratively reweighted least squares (Bates and others, 2015)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.sparse import SparseFactor, sums
from bndsl_compiler.ir.parameters import Floats, Parameters

_MOST_TRIALS = 200
_QUADRATIC, _SETTLED = 1e-8, 1e-19  # Newton's decrement below which a step needs no test, and below which none is taken


@dataclass(frozen=True, eq=False)
class Design:
    """The predictors at some values. The fixed effects are in a basis that makes their columns orthonormal."""

    model: MixedModel
    values: Parameters
    offset: Floats  # (observations,), where the fixed effects are 0
    loadings: Floats  # (d, observations)
    columns: Floats  # (p, observations)
    prior_rows: Floats  # (priors, p + 1): a normal prior is one more observation, with unit variance and its value last

    def gathered(self, noise: Floats) -> Floats:
        """Multiply the loadings by noise (size, ...), which gives (..., observations)."""
        found = np.zeros((*noise.shape[1:], len(self.offset)))
        for own, at in zip(self.loadings, self.model.effects.cliques, strict=True):
            found += own * noise.T[..., at]
        return found

    def scattered(self, by_observation: Floats) -> Floats:
        """Multiply by the transpose of the loadings."""
        return sums(self.model.effects.cliques, self.loadings * by_observation, self.model.effects.size)


@dataclass(frozen=True, eq=False)
class Mode:
    """The joint log density of the data and the noise, to second order about one point."""

    design: Design
    fixed: Floats
    noise: Floats
    same_curvature: Mode | None = None  # an earlier point of a Gaussian model
    clipped: bool = False  # whether negative curvatures count as 0

    @cached_property
    def predictor(self) -> Floats:
        return self.design.offset + self.fixed @ self.design.columns + self.design.gathered(self.noise)

    @cached_property
    def expansion(self) -> Floats:
        return self.design.model.expansion(self.design.values, self.predictor)

    @cached_property
    def prior_residuals(self) -> Floats:
        return self.design.prior_rows[:, -1] - self.design.prior_rows[:, :-1] @ self.fixed

    @cached_property
    def value(self) -> float:
        total = self.expansion[0].sum() - (self.noise @ self.noise + self.prior_residuals @ self.prior_residuals) / 2
        return float(total) if np.isfinite(total + self.expansion[1:].sum()) else -math.inf

    @property
    def bend(self) -> Floats:
        return np.maximum(self.expansion[2], 0.0) if self.clipped else self.expansion[2]

    @cached_property
    def factor(self) -> SparseFactor:
        if self.same_curvature:
            return self.same_curvature.factor
        loadings = self.design.loadings
        return self.design.model.effects.pattern.factor((self.bend * loadings)[:, None] * loadings)

    @cached_property
    def absorbed(self) -> tuple[Floats, Floats, Floats]:
        """How far the noise offsets each column, (size, p); what is left of the columns; and Xᵀ·V⁻¹·X."""
        if self.same_curvature:
            return self.same_curvature.absorbed
        design, priors = self.design, self.design.prior_rows[:, :-1]
        products = np.array([design.scattered(self.bend * column) for column in design.columns])
        noise = self.factor.solve(products.reshape(len(design.columns), len(self.noise)).T)
        left = design.columns - design.gathered(noise)
        return noise, left, (left * self.bend) @ left.T + noise.T @ noise + priors.T @ priors

    def fixed_gradient(self, slopes: Floats) -> Floats:
        return self.design.columns @ slopes + self.prior_residuals @ self.design.prior_rows[:, :-1]

    def newton_step(self, with_fixed: bool) -> tuple[Floats, Floats, float]:
        """Return the steps of the fixed effects and of the noise, and twice the gain that they promise."""
        gradient = self.design.scattered(self.expansion[1]) - self.noise
        fixed: Floats = np.zeros(len(self.fixed))
        noise = self.factor.solve(gradient)
        promised = float(noise @ gradient)
        if with_fixed:
            offsets, _, information = self.absorbed
            left = self.fixed_gradient(self.expansion[1]) - gradient @ offsets
            fixed = np.asarray(np.linalg.solve(information, left), float)
            noise, promised = noise - offsets @ fixed, promised + abs(float(fixed @ left))
        return fixed, noise, promised


def find_mode(design: Design, fixed: Floats, noise: Floats, with_fixed: bool) -> Mode:
    """Maximise over the noise, and perhaps the fixed effects. Raise `LinAlgError` if there is no mode to be found."""
    point, last = Mode(design, fixed, noise), math.inf
    if not design.model.gaussian and noise.any() and (zero := Mode(design, fixed, 0 * noise)).value > point.value:
        point = zero
    trials, length = _MOST_TRIALS * math.isfinite(point.value), 1.0
    while trials > 0:
        try:
            fixed, noise, promised = point.newton_step(with_fixed)
        except np.linalg.LinAlgError:
            fixed, noise, promised = replace(point, clipped=True).newton_step(with_fixed)
        if design.model.gaussian:
            return Mode(design, point.fixed + fixed, point.noise + noise, point)
        if promised < _SETTLED or last / 10 < promised < _QUADRATIC**1.5:
            return point
        length, least = min(8 * length, 1.0), point.value - _QUADRATIC - 1e-13 * abs(point.value)
        while (trials := trials - 1) > 0:
            if (trial := Mode(design, point.fixed + length * fixed, point.noise + length * noise)).value > least:
                point, last = trial, promised
                break
            length /= 3
    raise np.linalg.LinAlgError("the effects have no mode")
