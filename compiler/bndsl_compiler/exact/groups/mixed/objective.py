"""The log likelihood of a mixed model as a function of its free parameters."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.groups.mixed.integrals import GaussHermite, Integral, Laplace
from bndsl_compiler.exact.groups.mixed.mode import Design, find_mode
from bndsl_compiler.exact.groups.mixed.model import MixedModel, Predictors
from bndsl_compiler.exact.groups.mixed.space import Space
from bndsl_compiler.exact.learning.nonlinear.structure import is_valid
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE, QUADRATURE
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_grammar.diagnostics import Error

_ORDERS = (3, 5, 7, 10, 14, 20, 28, 40, 60, 100, 160)
_CHEAP_NODES, _MOST_NODES = 5e4, 2e7  # of all the observations together
_SMALL_ERROR, _LARGE_ERROR = 1e-7, 1e-3  # of the log likelihood: what a cheap rule must reach, and what any should


@dataclass(frozen=True, eq=False)
class Point:
    position: Floats
    value: float
    integral: Integral
    predictors: Predictors
    sqrts: dict[str, Floats]  # of each effect's covariance, by level


class Objective:
    """The log likelihood, or with `reml` the restricted one, plus the log prior."""

    def __init__(self, model: MixedModel, values: Parameters, reml: bool = False) -> None:
        self.model, self.space, self.reml = model, Space(model, values), reml
        self.order = 0  # of the quadrature; with none, it is Laplace's method
        declared, effects = model.network.parameters.values(), model.effects
        self._checked = [
            p for p in declared if p.formula is not None or (p.own_axes and p.any_free and not p.free.all())
        ]
        self._has_prior = any(parameter.has_prior for parameter in declared)
        self._noise = np.zeros(effects.size)  # the last mode, from which the next is sought
        self._constant: float | None = None
        size, count = len(effects.cliques), model.rows.count
        self._orders = [order for order in _ORDERS if order**size * count <= _MOST_NODES or order**size < 30]
        # Without two orders there would be no estimate of the error.
        self.integrates = not model.gaussian and len(set(map(id, effects.groupings.values()))) == 1 < len(self._orders)

    @property
    def method(self) -> str:
        return "" if self.model.gaussian else QUADRATURE if self.order else PLAIN_LAPLACE

    def at(self, position: Floats, with_fixed: bool = False) -> Point | None:
        """Return None where the values are not valid. `with_fixed` moves the fixed effects to their joint mode."""
        with suppress(Error, np.linalg.LinAlgError):
            return point if math.isfinite((point := self.evaluated(position, with_fixed)).value) else None
        return None

    def evaluated(self, position: Floats, with_fixed: bool = False) -> Point:
        model, rank, (design, predictors, sqrts) = self.model, self.space.rank, self.design(position)
        if not all(is_valid(parameter, design.values[parameter.name]) for parameter in self._checked):
            raise np.linalg.LinAlgError("the values are not valid")
        mode = find_mode(design, position[:rank], self._noise, with_fixed)
        integral: Integral = GaussHermite(mode, self.order) if self.order else Laplace(mode, self.reml)
        if self._constant is None:
            logs = (r.logliks(design.values, mode.predictor[span]) @ model.weights[span] for span, r in model.spans)
            self._constant = float(sum(logs) - mode.expansion[0].sum())
        position = np.concatenate([mode.fixed, position[rank:]])
        value = integral.value + self._constant - self.reml * self.space.log_volume
        if self._has_prior:  # the mode has counted the coefficients' priors, but without their constants
            value += self._log_prior(position) + float(mode.prior_residuals @ mode.prior_residuals) / 2
        self._noise = self._noise if model.gaussian else mode.noise
        return Point(position, float(value), integral, predictors, sqrts)

    def design(self, position: Floats) -> tuple[Design, Predictors, dict[str, Floats]]:
        effects, space = self.model.effects, self.space
        predictors, columns = space.predictors(values := space.with_others(position[space.rank :]))
        sqrts = {name: effects.conditional(name, values).cov_sqrt for name in effects.places}
        loadings = self.model.loadings(predictors.departures, sqrts)
        return Design(self.model, values, predictors.offset, loadings, columns, space.prior_rows), predictors, sqrts

    def loglik(self, point: Point) -> float:
        """Return the ordinary log likelihood."""
        return point.value - self.restriction(point) - self._log_prior(point.position)

    def restriction(self, point: Point) -> float:
        """Return what REML adds to the log likelihood."""
        return float(point.integral.restriction - self.reml * self.space.log_volume)

    def refined(self, point: Point, accuracy: float = 0.0, lower: bool = True) -> tuple[Point, float | None]:
        """Choose the order of quadrature, where it applies, that is accurate at this point. Return its error too."""
        if not self.integrates:
            return point, None
        size, last, error = len(self.model.effects.cliques), math.inf, math.inf
        for order in self._orders[0 if lower else self._orders.index(self.order) - 1 :]:
            error = abs(last - (last := GaussHermite(point.integral.mode, order).value))
            dear = order**size * self.model.rows.count / _CHEAP_NODES
            if error < max(accuracy, min(_SMALL_ERROR * max(dear, 1.0) ** 2, _LARGE_ERROR)):
                break
        if order != self.order:
            self.order = order
            point = self.evaluated(point.position)
        return point, error

    def _log_prior(self, position: Floats) -> float:
        return log_prior(self.model.network, self.space.values(position)) if self._has_prior else 0.0
