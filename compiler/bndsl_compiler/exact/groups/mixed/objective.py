"""The log likelihood of a mixed model as a function of its free parameters, with its gradient.

The derivatives in the offsets and loadings are exact. What is left of the chain rule needs no factorisation, so central
differences carry them on to any parameter, however the model's expressions use it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.groups.mixed.integrals import GaussHermite, Integral, Laplace
from bndsl_compiler.exact.groups.mixed.mode import Design, find_mode
from bndsl_compiler.exact.groups.mixed.model import MixedModel, Predictors
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.m_step.design import learned_entries
from bndsl_compiler.exact.learning.nonlinear.structure import is_valid
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import expression_parameters
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_grammar.diagnostics import Error

LAPLACE = "Laplace's method"
_ORDERS = (3, 5, 7, 10, 14, 20, 28, 40, 60, 100, 160)
_MOST_NODES = 2e7  # of all the observations together
_SMALL_ERROR = 1e-7  # of the log likelihood, for each 100 levels
_COLLINEAR = 1e-9  # the share of a column that the earlier ones leave
_DIFFERENCE = 1e-3  # in rough standard errors


@dataclass(frozen=True, eq=False)
class Point:
    position: Floats  # the fixed effects in their basis, and then the coordinates of the other parameters
    value: float  # -inf where the values are not valid
    integral: Integral
    predictors: Predictors
    sqrts: dict[str, Floats]  # of each effect's covariance, by level


class Slopes(NamedTuple):
    gradient: Floats
    information: Floats  # a positive semidefinite estimate of minus the Hessian


class Objective:
    """The log likelihood, or with `reml` the restricted one, plus the log prior."""

    def __init__(self, model: MixedModel, values: Parameters, reml: bool = False) -> None:
        self.model, self.reml, self.order = model, reml, 0  # with no order of quadrature, it is Laplace's method
        declared = model.network.parameters
        self.coordinates = coordinates = Coordinates(declared, values)
        self.linear = coordinates.of(model.fixed_effects)
        self.others = np.flatnonzero(~self.linear)
        self.names = [name for name, span in coordinates.spans.items() for _ in coordinates.origin[span]]
        self._numbers, ends = dict[str, Ints](), np.append(0, self.linear.cumsum())
        for name in model.fixed_effects:
            span, chart = coordinates.spans[name], coordinates.charts[name]
            numbered = chart.value(np.arange(ends[span.start], ends[span.stop], dtype=float))
            self._numbers[name] = np.where(learned_entries(declared[name]), numbered, -1).astype(np.intp)
        read = {
            name for term in model.terms for name in (term.coefficient, *expression_parameters(term.factor)) if name
        }
        self._in_predictors = {n for n in with_sources(declared, read) - model.fixed_effects if declared[n].any_free}
        self._checked = [p for p in declared.values() if (p.formula is not None or p.any_free) and p.own_axes]
        self._checked += [p for p in declared.values() if p.formula is not None and not p.own_axes]
        self._has_prior = any(parameter.prior for parameter in declared.values())
        predictors = model.predictors(values)
        self.raw_columns = self._raw_columns(values, predictors)
        self._choose_basis(values)
        self._first = predictors, self.basis.T @ self.raw_columns
        self.start = np.append(np.zeros(self.rank), coordinates.origin[self.others])
        self._steps = 1e-4 * np.where(self.start[self.rank :], np.abs(self.start[self.rank :]), 1.0)
        self._noise = np.zeros(model.effects.size)
        self._constant: float | None = None

    def _choose_basis(self, values: Parameters) -> None:
        """Make the columns orthonormal. A coefficient whose column the earlier ones span keeps its value."""
        count, declared, rows = len(self.raw_columns), self.model.network.parameters, []
        for name, numbers in self._numbers.items():
            if prior := declared[name].prior:
                learned, first = np.unique(numbers, return_index=True)
                mean, variance, value = (a.ravel()[first[learned >= 0]] for a in (*prior.arguments, values[name]))
                rows.append(
                    np.column_stack([np.eye(count)[learned[learned >= 0]], mean - value]) / variance[:, None] ** 0.5
                )
        priors = np.vstack([np.zeros((0, count + 1)), *rows])
        stacked = np.vstack(
            [(self.raw_columns * np.sqrt(self.model.weights)).T, priors[:, :-1], np.zeros((count, count))]
        )
        whole, kept = np.asarray(np.linalg.qr(stacked, mode="r")), list(range(count))
        while True:
            triangle = np.asarray(np.linalg.qr(whole[:, kept], mode="r")) if len(kept) < count else whole
            spanned = np.abs(triangle.diagonal()) <= _COLLINEAR * np.linalg.norm(triangle, axis=0)
            if not spanned.any():
                break
            del kept[spanned.argmax()]
        self.rank, self.basis = len(kept), np.zeros((count, len(kept)))
        self.basis[kept] = np.linalg.inv(triangle)
        self._prior_rows = np.column_stack([priors[:, :-1] @ self.basis, priors[:, -1]])
        self._log_volume = float(np.log(np.abs(triangle.diagonal())).sum())

    def point_of(self, position: Floats) -> Floats:
        """Return the coordinates at a position."""
        point = self.coordinates.origin.copy()
        point[self.linear] += self.basis @ position[: self.rank]
        point[self.others] = position[self.rank :]
        return point

    def values(self, position: Floats) -> Parameters:
        return self.coordinates.values(self.point_of(position))

    def at(self, position: Floats, with_fixed: bool = False) -> Point | None:
        """Return None where the values are not valid. `with_fixed` moves the fixed effects to their joint mode."""
        with suppress(Error, np.linalg.LinAlgError):
            return point if math.isfinite((point := self.evaluated(position, with_fixed)).value) else None
        return None

    def evaluated(self, position: Floats, with_fixed: bool = False) -> Point:
        design, predictors, sqrts = self.design(position)
        if not all(is_valid(parameter, design.values[parameter.name]) for parameter in self._checked):
            raise np.linalg.LinAlgError("the values are not valid")
        mode = find_mode(design, position[: self.rank], self._noise, with_fixed)
        integral: Integral = GaussHermite(mode, self.order) if self.order else Laplace(mode, self.reml)
        if self._constant is None:
            logs = (r.logliks(design.values, mode.predictor[s]) @ self.model.weights[s] for s, r in self.model.spans)
            self._constant = float(sum(logs) - mode.expansion[0].sum())
        position, value = np.append(mode.fixed, position[self.rank :]), integral.value + self._constant
        if self._has_prior:  # the mode counts the coefficients' priors, but without their constants
            value += (
                log_prior(self.model.network, self.values(position)) + mode.prior_residuals @ mode.prior_residuals / 2
            )
        self._noise = self._noise if self.model.gaussian else mode.noise
        return Point(position, float(value - self.reml * self._log_volume), integral, predictors, sqrts)

    def design(self, position: Floats) -> tuple[Design, Predictors, dict[str, Floats]]:
        effects, values = self.model.effects, self._with_others(position[self.rank :])
        predictors, columns = self._predictors(values)
        sqrts = {name: effects.conditional(name, values).cov_sqrt for name in effects.places}
        loadings = np.empty(predictors.weights.shape)
        for name, place in effects.places.items():
            loadings[place] = np.einsum("ijn,in->jn", effects.by_row(name, sqrts[name]), predictors.departures[place])
        return Design(self.model, values, predictors.offset, loadings, columns, self._prior_rows), predictors, sqrts

    def loglik(self, point: Point) -> float:
        """Return the ordinary log likelihood."""
        return point.value - self.restriction(point) - log_prior(self.model.network, self.values(point.position))

    def restriction(self, point: Point) -> float:
        """Return what REML adds to the log likelihood."""
        return float(point.integral.restriction - self.reml * self._log_volume)

    @property
    def method(self) -> str:
        return "" if self.model.gaussian or not self.model.effects.size else QUADRATURE if self.order else LAPLACE

    def refined(self, point: Point) -> tuple[Point, float | None]:
        """Raise the order of quadrature, where it applies, until it is accurate at this point. Return its error."""
        effects = self.model.effects
        if not self.method or len({id(grouping) for grouping in effects.groupings.values()}) > 1:
            return point, None
        size, errors = len(effects.cliques), dict[int, float]()
        orders = [order for order in _ORDERS if order**size * self.model.rows.count <= _MOST_NODES or order**size < 30]
        if len(orders) < 2:
            return point, None
        last, small = math.inf, _SMALL_ERROR * max(effects.size / size / 100, 1.0)
        for order in orders[max(min(np.searchsorted(orders, self.order), len(orders) - 1) - 1, 0) :]:
            errors[order] = abs(last - (last := GaussHermite(point.integral.mode, order).value))
            if errors[order] < small:
                break
        if order != self.order:
            self.order = order
            point = self.evaluated(point.position)
        return point, errors[order]

    def slopes(self, point: Point) -> Slopes:
        mode, rank, size = point.integral.mode, self.rank, len(point.position)
        gradient, information = np.zeros(size), np.zeros((size, size))
        gradient[:rank], information[:rank, :rank] = mode.fixed_gradient(point.integral.adjoints[0]), mode.absorbed[2]
        parts, centre = list(self._parts(point)), point.position[rank:]
        bounded = self.coordinates.bounded[self.others]
        for _ in range(8):  # until each step suits its coordinate's standard error
            steps = np.where(bounded, 1e-4 * np.abs(centre), self._steps)
            beside = [[self._with_others(centre + sign * move) for sign in (-1, 1)] for move in np.diag(steps)]
            own = [part.slopes(mode.design.values, beside, steps) for part in parts]
            gradient[rank:], information[rank:, rank:] = sum(o[0] for o in own), sum(o[1] for o in own)
            wanted = _DIFFERENCE / np.sqrt(np.nan_to_num(information.diagonal()[rank:], nan=np.inf))
            wanted = np.where(bounded | np.isinf(wanted), steps, np.clip(wanted, steps / 1e3, steps * 1e3))
            self._steps = np.where(bounded, self._steps, wanted)
            if ((steps <= 30 * wanted) & (wanted <= 30 * steps)).all():
                break
        return Slopes(gradient, information)

    def _parts(self, point: Point) -> Iterator[_Part]:
        model, integral, weights = self.model, point.integral, self.model.weights
        for span, response in model.spans:
            terms = partial(integral.terms, span, response)
            yield _Part(self._reading(response.other_parameters), terms, partial(_of_rows, weights[span]))
        for name, read in model.noise_parameters.items():
            effect = _EffectSlopes(model, point, name)
            yield _Part(self._reading(read), effect.covariance, effect.slopes)
        yield _Part(self._reading(self._in_predictors), self._stacked_predictors, partial(self._of_predictors, point))
        if self._has_prior:
            names = {name for name, parameter in model.network.parameters.items() if parameter.prior}
            yield _Part(self._reading(names), lambda values: np.array([log_prior(model.network, values)]), _of_prior)

    def _stacked_predictors(self, values: Parameters) -> Floats:
        predictors, columns = self._predictors(values)
        return np.vstack([predictors.offset, columns, predictors.departures])

    def _of_predictors(self, point: Point, rates: Floats, _: Floats) -> Slopes:
        mode, effects = point.integral.mode, self.model.effects
        by_offset, by_loading, by_column = point.integral.adjoints
        offsets, columns, departures = rates[:, 0], rates[:, 1 : 1 + self.rank], rates[:, 1 + self.rank :]
        offsets, loadings = offsets + mode.fixed @ columns, np.empty(departures.shape)
        for name, place in effects.places.items():
            loadings[:, place] = np.einsum(
                "ijn,kin->kjn", effects.by_row(name, point.sqrts[name]), departures[:, place]
            )
        gradient = offsets @ by_offset + (loadings * by_loading).sum(axis=(1, 2))
        gradient += 0.0 if by_column is None else (columns * by_column).sum(axis=(1, 2))
        moved, bend = offsets + (loadings * mode.noise[effects.cliques]).sum(axis=1), np.abs(mode.bend)
        spread = np.einsum("jin,ian,kan->jk", loadings * bend, point.integral.covariances, loadings)
        return Slopes(gradient, (moved * bend) @ moved.T + spread)

    def _reading(self, parameters: set[str] | frozenset[str]) -> Ints:
        """Return those of the other coordinates on which these parameters depend."""
        sources = with_sources(self.model.network.parameters, parameters)
        return np.flatnonzero([self.names[place] in sources for place in self.others])

    def _with_others(self, others: Floats) -> Parameters:
        return self.values(np.append(np.zeros(self.rank), others))

    def _predictors(self, values: Parameters) -> tuple[Predictors, Floats]:
        if not self._in_predictors:
            return self._first
        return (found := self.model.predictors(values)), self.basis.T @ self._raw_columns(values, found)

    def _raw_columns(self, values: Parameters, predictors: Predictors) -> Floats:
        return self.model.columns(values, predictors.departures, self._numbers, int(self.linear.sum()))


class _Part(NamedTuple):
    """Some numbers through which the objective depends on the coordinates at `places`."""

    places: Ints
    numbers: Callable[[Parameters], Floats]
    pulled: Callable[[Floats, Floats], Slopes]  # from their first and second derivatives in each of those coordinates

    def slopes(self, values: Parameters, beside: list[list[Parameters]], steps: Floats) -> Slopes:
        found = Slopes(np.zeros(len(steps)), np.zeros((len(steps), len(steps))))
        if len(places := self.places[steps[self.places] > 0]):
            below, above = (np.array([self.numbers(beside[place][side]) for place in places]) for side in (0, 1))
            step = steps[places].reshape(-1, *[1] * (below.ndim - 1))
            own = self.pulled((above - below) / (2 * step), (above + below - 2 * self.numbers(values)) / step**2)
            found.gradient[places], found.information[places[:, None], places] = own
        return found


def _of_rows(weights: Floats, rates: Floats, bends: Floats) -> Slopes:
    found = Slopes(rates[:, 0] @ weights, (rates[:, -1] * weights) @ rates[:, -1].T)
    return found if rates.shape[1] > 1 else _at_least(*found, -bends[:, 0] @ weights)


def _of_prior(rates: Floats, bends: Floats) -> Slopes:
    return Slopes(rates[:, 0], np.diag(np.abs(bends[:, 0])))


def _at_least(gradient: Floats, information: Floats, curvatures: Floats) -> Slopes:
    return Slopes(gradient, information + np.diag(np.maximum(curvatures - information.diagonal(), 0.0)))


@dataclass(frozen=True, eq=False)
class _EffectSlopes:
    """The derivatives through one effect's covariance, which is smooth where its square root is not."""

    model: MixedModel
    point: Point
    name: str

    def covariance(self, values: Parameters) -> Floats:
        return (sqrt := self.model.effects.conditional(self.name, values).cov_sqrt) @ sqrt.mT

    def slopes(self, rates: Floats, bends: Floats) -> Slopes:
        """The information is Fisher's, as if the levels' posteriors were independent."""
        effects, inverse = self.model.effects, self._inverse
        place, first = effects.places[self.name], effects.groupings[self.name].first
        learned = np.eye(inverse.shape[-1]) - self.point.integral.covariances[place, place][..., first].T
        scaled, gradient = learned @ (inverse @ rates @ inverse.mT), self._gradient()
        information = np.einsum("jlab,klba->jk", scaled, scaled) / 2
        return _at_least((rates * gradient).sum(axis=(1, 2, 3)), information, -(bends * gradient).sum(axis=(1, 2, 3)))

    def _gradient(self) -> Floats:
        """Return the gradient in each level's covariance, in the directions that keep its rank."""
        effects, sqrt = self.model.effects, self.point.sqrts[self.name]
        place, grouping = effects.places[self.name], effects.groupings[self.name]
        left, right = self.point.predictors.departures[place], self.point.integral.adjoints[1][place]
        by_sqrt = (left @ right.T)[None]
        if len(sqrt) > 1:
            by_sqrt = np.array([[sums(grouping.codes, a * b, grouping.size) for a in left] for b in right]).T
        twice = by_sqrt @ self._inverse
        return (twice + twice.mT - (sqrt @ self._inverse).mT @ twice) / 2

    @cached_property
    def _inverse(self) -> Floats:
        """A generalised inverse of the square root, whose rank does not depend on the units."""
        sds = np.linalg.norm(sqrt := self.point.sqrts[self.name], axis=2, keepdims=True)
        scales = np.divide(1.0, sds, out=np.zeros(sds.shape), where=sds > 0)
        return (sqrt * scales if sqrt.shape[1] == 1 else np.linalg.pinv(sqrt * scales)) * scales.mT
