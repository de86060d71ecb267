"""The objective of any model as a function of its coordinates, with its gradient.

By Fisher's identity, the gradient is that of the expected complete-data log likelihood, so one E step gives it for
every parameter that a distribution reads. Derived parameters count as free there, and the chain rule leads on to their
sources. The identity fails for a node without noise, and a parameter inside a factor has no sufficient statistics:
those coordinates take central differences of the objective instead.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates, Slopes
from bndsl_compiler.exact.learning.em.gradient import coefficient_gradients, gradient, transforms_of
from bndsl_compiler.exact.learning.m_step import scales
from bndsl_compiler.exact.learning.m_step.design import by_cell
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Problem
from bndsl_compiler.exact.learning.m_step.tables import table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances, penalised, summed
from bndsl_compiler.exact.learning.nonlinear.structure import (
    all_cases,
    has_parametric_factor,
    is_matrix,
    is_valid,
    read_parameters,
    varying_derived,
    with_constant_factors,
    with_freedom,
)
from bndsl_compiler.exact.learning.posterior.priors import general_prior, log_prior
from bndsl_compiler.exact.learning.source import EStep, RowSource
from bndsl_compiler.exact.learning.statistics.layout import layouts
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Case, Network, case_parameters, expression_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters
from bndsl_compiler.ir.priors import bounds, has_correlations, is_narrowed
from bndsl_grammar.diagnostics import Error

_PROBE_FALL = 0.01  # of the objective, over which a curvature is measured
_MOST_PROBES = 24
_MOST_PROBED = 30  # coordinates, for the curvature that a prior adds to that of the rows
_AT_FENCE = 1e-5  # a distance from an end of a prior's range, as a share of the parameter's size
_WORTH_A_PLAN = 6  # parameters, whose differences cost about as much
_MOST_DENSE = 1500  # unknowns in one matrix
_NEAR_BOUNDARY = 1e-4  # the most that the objective falls when a coordinate on the boundary is halved
_FLAT = 1e-7  # the most that it changes along a coordinate that no row informs


class Evaluation(NamedTuple):
    value: float  # -inf where the values are not valid
    gradient: Floats
    information: Floats  # the rough size of the complete-data information's diagonal; 0 where differences are taken


class Surface:
    """The log likelihood plus the log prior. `vanishing` names the variances that are too near 0 for the identity.

    An objective whose E step has only roughly its gradient is taken wholly `by_differences`.
    """

    def __init__(
        self,
        network: Network,
        values: Parameters,
        source: RowSource,
        vanishing: Collection[str] = (),
        by_differences: bool = False,
    ) -> None:
        self.network, self.source, self.vanishing, self.by_differences = network, source, vanishing, by_differences
        self.approximate = ""  # the E step's method, once it has run and unless it is exact
        self.barrier = 0.0  # the weight of a log barrier, which keeps the derived values off their bounds
        declared, read, varying = network.parameters, read_parameters(network), varying_derived(network.parameters)
        parametric = [case for case in all_cases(network) if has_parametric_factor(case, values)]
        noiseless = [case for case in all_cases(network) if _is_noiseless(declared, values, case, vanishing)]
        factors = [factor for case in parametric for factor in case.distribution.factors]
        opaque = {name for factor in factors for name in expression_parameters(factor)}
        beside = {name for case in parametric for name in case_parameters(case)} - opaque
        # With the factors' values written in, the identity serves the parameters beside them, at the price of a plan.
        count = sum(declared[name].free.size if name in varying else declared[name].free.sum() for name in beside)
        self._replanned = count > _WORTH_A_PLAN and not any(is_matrix(factor, values) for factor in factors)
        opaque |= set() if self._replanned else beside
        opaque |= {name for case in noiseless for name in case_parameters(case)}
        opaque |= read if by_differences else set()
        self.differenced = {name for name in with_sources(declared, opaque) if declared[name].any_free}
        self._derived = (read & varying) - opaque
        self._sources = with_sources(declared, self._derived) - self.differenced
        self._checked = [
            p for name, p in declared.items() if (name in read and name in varying) or (p.any_free and _may_break(p))
        ]
        self.walled = [
            p for p in self._checked if p.formula is not None and p.kind is not Kind.COEFFICIENT and len(p.own_axes) < 2
        ]
        self.prior = general_prior(network)  # the M step has the slopes of the conjugate ones
        self._in_prior = self.prior.names if self.prior else set()
        # No chart keeps these within their prior's range, so they too need the barrier.
        self.fenced = {name: p for name, p in declared.items() if p.any_free and is_narrowed(p)}
        self.fenced = {name: p for name, p in self.fenced.items() if p.ordered or has_correlations(p)}
        self._relaxed = with_freedom(network, self._derived, self._in_prior - with_sources(declared, read))
        self._maximiser = Maximiser(self._relaxed, values)
        self._regularized = any(parameter.regularizer for parameter in declared.values())
        self._problem: Problem | None = None  # of complete rows
        self.counts: Mapping[str, Floats] = {}  # of their tables
        if not (parametric or self.differenced or self._regularized) and (statistics := source.complete(self._relaxed)):
            certain = {key for key, layout in layouts(self._relaxed).items() if layout.case in noiseless}
            statistics = replace(
                statistics, scatters={k: own for k, own in statistics.scatters.items() if k not in certain}
            )
            self._problem = self._maximiser.problem(statistics)
            self._constant = float(np.nan_to_num(-statistics.log_factors / 2))
            self.counts = self._problem.counts

    @property
    def complete(self) -> bool:
        """Whether one set of sufficient statistics serves at all values."""
        return self._problem is not None

    @property
    def has_exact_units(self) -> bool:
        """Whether the complete-data information is the objective's own."""
        return self.complete and not (self._derived or self.prior)

    def value(self, values: Parameters) -> float:
        """Return the objective, or -inf where the values are not valid."""
        with suppress(Error, np.linalg.LinAlgError):
            if all(is_valid(parameter, values[parameter.name]) for parameter in self._checked):
                return self._with_prior(self._loglik(values), values)
        return -math.inf

    def evaluated(self, coordinates: Coordinates, point: Floats, steps: Floats, least: float = -math.inf) -> Evaluation:
        """Return the objective and, if it is above `least`, its gradient. `steps` are those of the differences."""
        values, found = coordinates.values(point), np.zeros((2, len(point)))
        differenced = coordinates.of(self.differenced)
        value, slopes = (self.value(values), {}) if differenced.all() else self.slopes(values)
        if not value > least:
            return Evaluation(value, *(found + np.nan))
        for name, chart in coordinates.charts.items():
            if name in slopes and name not in self.differenced:
                found[:, coordinates.spans[name]] = chart.pulled(point[coordinates.spans[name]], slopes[name])
        for name, own in self.prior.gradient(values).items() if self.prior else ():
            if name in coordinates.charts and name not in self.differenced:
                chart, span = coordinates.charts[name], coordinates.spans[name]
                if self.barrier and name in self.fenced:
                    own = own + self.barrier * (1 / _gaps(chart.parameter, values[name])).sum(axis=0)
                slope = by_cell(chart.parameter, own[0])
                slope = np.stack([0 * slope, slope], axis=1) if chart.parameter.kind is Kind.PROBABILITY else slope
                found[0, span] += chart.pulled(point[span], (slope, np.zeros(slope.shape)))[0]
        if len(sources := np.flatnonzero(coordinates.of(self._sources))):
            rates = coordinates.rates(point, np.arange(len(point)) == sources[:, None])
            for name in self._derived:
                parameter, rate, (slope, information) = self.network.parameters[name], rates[name], slopes[name]
                if self.barrier and parameter in self.walled:
                    slack = _slack(parameter, values[name])
                    slope = slope + self.barrier / np.where(slack > 0, slack, np.inf).reshape(slope.shape)
                rate = np.stack([-rate, rate], axis=-1) if parameter.kind is Kind.PROBABILITY else rate
                rate = rate.reshape(len(sources), -1)
                found[:, sources] += rate @ slope.ravel(), rate**2 @ information.ravel()
        for place in np.flatnonzero(differenced & (steps > 0)).tolist():
            below, above = self._beside(coordinates, point, place, steps[place])
            sides = [side for side in (above - value, value - below) if math.isfinite(side)]
            found[0, place] = sum(sides) / max(len(sides), 1) / steps[place]
        return Evaluation(value, *found)

    def units(self, coordinates: Coordinates, point: Floats) -> Floats:
        """Return the rough standard error of each coordinate if the others were known, or 0 where there is none."""
        value, _, information = self.evaluated(coordinates, point, np.zeros(len(point)))
        units = np.where(information > 0, information, np.inf) ** -0.5
        for place in np.flatnonzero(coordinates.of(self.differenced)).tolist() if math.isfinite(value) else ():
            units[place] = self._probed(coordinates, point, place, value, 0.01 * abs(point[place]) or 0.01)
        # The diagonal misleads where a coefficient's uses cancel, as in `phi·(Y[t-1] - mu)`, and near a boundary.
        doubtful = ~coordinates.bounded | (np.abs(point) < 3 * units)
        for place in np.flatnonzero(coordinates.of(self._sources) & doubtful & (units > 0)).tolist():
            units[place] = self._probed(coordinates, point, place, value, 0.1 * units[place]) or units[place]
        in_prior = coordinates.of(self._in_prior - self.differenced) & math.isfinite(value)
        for place in np.flatnonzero(in_prior & ((units == 0) | (in_prior.sum() <= _MOST_PROBED))).tolist():
            step = 0.1 * units[place] or 0.01 * abs(point[place]) or 0.01
            units[place] = self._probed(coordinates, point, place, value, step) or units[place]
        return units

    def at_fence(self, values: Parameters) -> list[str]:
        """Return those of `fenced` that have an entry next to an end of its prior's range."""
        gaps = {name: np.abs(_gaps(parameter, values[name])).min() for name, parameter in self.fenced.items()}
        return [name for name, gap in gaps.items() if gap < _AT_FENCE * np.abs(values[name]).max()]

    def at_limit(self, coordinates: Coordinates) -> Flags:
        """Flag the coordinates of a shape that has run off towards another family, and the bounds of a `Uniform`."""
        flags = coordinates.of(set(self._maximiser.bounds))
        for name, entries in self._maximiser.unknowns.at_limit(coordinates.values(coordinates.origin)).items():
            if name in coordinates.charts:
                flags[coordinates.spans[name]] = coordinates.charts[name].coordinates(entries)
        return flags

    def exact_information(self, coordinates: Coordinates) -> tuple[Flags, Floats] | None:
        """Return the coordinates whose information at a maximum the M step knows, and that matrix.

        They are those that it solves for together, if the rows are complete and no variance changes their maximum.
        """
        maximiser, unknowns = self._maximiser, self._maximiser.unknowns
        if not self._problem or self._derived or self.prior or maximiser.alternates:
            return None
        if not 0 < unknowns.count <= _MOST_DENSE:
            return None
        values, known = coordinates.values(coordinates.origin), coordinates.of(set(unknowns.ids))
        jacobian, places = np.zeros((unknowns.count + 1, known.sum())), known.cumsum() - 1
        for name, ids in unknowns.ids.items():
            chart, span = coordinates.charts[name], coordinates.spans[name]
            rate = scales.slope(chart.parameter.kind, values[name])
            jacobian[ids.ravel(), places[span][:, None]] = chart.jacobian() / np.where(rate > 0, rate, np.inf).ravel()
        return known, jacobian[:-1].T @ maximiser.information(self._problem, values) @ jacobian[:-1]

    def _probed(self, coordinates: Coordinates, point: Floats, place: int, value: float, step: float) -> float:
        """Search for a step over which the objective's second difference is small, but well above rounding."""
        wanted, limit, unit = max(_PROBE_FALL, 1e-8 * abs(value)), math.inf, 0.0
        for _ in range(_MOST_PROBES):
            fall = abs(2 * value - sum(self._beside(coordinates, point, place, step)))
            if wanted / 30 < fall < wanted * 30:
                return step / math.sqrt(fall)
            if fall > wanted:
                limit = step
            elif limit < math.inf:
                unit = step  # the objective is flat or straight up to the edge of the valid values
            step *= min(max(math.sqrt(wanted / fall), 0.01), 100) if fall else 100
            if step >= limit / 2:
                if unit:
                    break
                step = limit / 10
        return unit

    def _beside(self, coordinates: Coordinates, point: Floats, place: int, step: float) -> tuple[float, float]:
        move = step * (np.arange(len(point)) == place)
        return self.value(coordinates.values(point - move)), self.value(coordinates.values(point + move))

    @cached_property
    def _e_step(self) -> EStep:
        return self.source.expectation(self._relaxed)

    @cached_property
    def _without_statistics(self) -> EStep:
        """With nothing to learn, an E step is the log likelihood, planned once."""
        return self.source.expectation(with_freedom(self.network, (), self.network.parameters))

    def _loglik(self, values: Parameters) -> float:
        if self._problem:
            return self._maximiser.loglik(self._problem, values) + self._constant
        statistics = (self._e_step if self._regularized else self._without_statistics)(values)
        self.approximate = statistics.approximate
        return statistics.objective

    def _with_prior(self, loglik: float, values: Parameters) -> float:
        value = loglik + log_prior(self.network, values)
        for parameter in self.walled if self.barrier else ():
            slack = _slack(parameter, values[parameter.name])
            value += self.barrier * float(np.log(slack[slack > 0]).sum())
        for name, parameter in self.fenced.items() if self.barrier else ():
            gaps = np.abs(_gaps(parameter, values[name]))
            value += self.barrier * float(np.log(gaps[gaps < np.inf]).sum())
        return value if math.isfinite(value) else -math.inf

    def slopes(self, values: Parameters) -> tuple[float, dict[str, Slopes]]:
        """Return the objective, and its slopes in the values of the parameters that are not `differenced`."""
        with suppress(Error, np.linalg.LinAlgError):
            if all(is_valid(parameter, values[parameter.name]) for parameter in self._checked):
                maximiser, problem = self._maximiser, self._problem
                if problem:
                    loglik = self._loglik(values)
                else:
                    if self._replanned:
                        maximiser = Maximiser(with_constant_factors(self._relaxed, values), values)
                    e_step = self.source.expectation(maximiser.network) if self._replanned else self._e_step
                    statistics = e_step(values)
                    problem, loglik = maximiser.problem(statistics), statistics.objective
                    self.approximate = statistics.approximate
                return self._with_prior(loglik, values), dict(self._by_identity(maximiser, problem, values))
        return -math.inf, {}

    def _by_identity(self, maximiser: Maximiser, problem: Problem, values: Parameters) -> Iterator[tuple[str, Slopes]]:
        """Yield the slopes in the values themselves. EM's are in square roots, logs or Cholesky factors."""
        learned = {name: p for name, p in maximiser.learned.items() if name not in self.differenced}
        matrices = {name for name, p in learned.items() if p.kind is Kind.VARIANCE and len(p.own_axes) == 2}
        residuals = maximiser.residuals(problem, values) if matrices else {}
        for name in matrices:
            counts, squares = penalised(learned[name], summed(learned[name], residuals[name]))
            precision = np.linalg.inv(covariances(learned[name], values[name]))
            diagonal, share = precision.diagonal(axis1=1, axis2=2), 2 * len(counts) if learned[name].tied else 2
            slope = precision @ squares @ precision - counts[..., None] * precision
            yield name, (slope / share, (counts * diagonal)[..., None] * diagonal[:, None] / share)
        transforms = transforms_of(maximiser, values)
        transforms = {name: transforms[name] for name in learned if name not in matrices}
        found = gradient(maximiser, transforms, problem, values, coefficient_gradients(maximiser, problem, values))
        for name, (slope, scale) in found.items():
            parameter, value = learned[name], values[name]
            if name in maximiser.unknowns.scaled:
                rate = scales.slope(parameter.kind, value).reshape(slope.shape)
                slope, scale = (own / np.where(rate > 0, rate, np.inf) for own in (slope, scale))
                if parameter.kind is Kind.PROBABILITY:
                    slope, scale = (np.stack([0 * own, own], axis=1) for own in (slope, scale))
            elif parameter.kind is not Kind.COEFFICIENT and name not in maximiser.bounds:
                if parameter.kind.is_variance:
                    slope, scale = (np.diagonal(own, axis1=1, axis2=2) for own in (slope, scale))
                roots = table_rows(parameter, value) if parameter.kind.is_probability else value.reshape(slope.shape)
                factor = 1.0 if parameter.kind is Kind.STD else 0.5 / np.sqrt(np.where(roots > 0, roots, np.inf))
                slope, scale = slope * factor, scale * factor
            yield name, (slope, scale * scale * (len(scale) if parameter.tied else 1))


class Regular(NamedTuple):
    surface: Surface  # which stays accurate beside a vanishing variance
    units: Floats  # 0 on the boundary, and where no row informs a coordinate
    boundary: Flags


def at_maximum(surface: Surface, coordinates: Coordinates, wanted: Flags | bool = True) -> Regular:
    """Find which of the `wanted` coordinates are on the boundary at their origin."""
    origin = coordinates.origin
    units = surface.units(coordinates, origin) * wanted
    boundary = (coordinates.bounded & (origin == 0)) | surface.at_limit(coordinates)
    variances = coordinates.of({name for name, p in coordinates.declared.items() if p.kind.is_variance})
    # As a variance vanishes, so does its unit. Anything else is far from the boundary if many units away.
    # Each test reads the whole model, so where there would be many, trust the units as far as they deserve.
    reach = 0.5 if surface.has_exact_units and (np.abs(origin) < 3 * units).sum() > _MOST_PROBED else 3
    near = (np.abs(origin) < reach * units) | (variances & (not surface.complete))
    shares = coordinates.of({name for name, p in coordinates.declared.items() if p.kind.is_probability})
    flat = np.zeros(len(origin), dtype=bool)
    if len(doubtful := np.flatnonzero(coordinates.bounded & wanted & near & ~boundary)):
        top = surface.value(coordinates.values(origin))
        for place in doubtful:
            halved = np.where(np.arange(len(origin)) == place, origin / 2, origin)
            boundary[place] = surface.value(coordinates.values(halved)) > top - _NEAR_BOUNDARY
            if boundary[place] and not variances[place]:
                # A boundary has a slope that leads to it. The parameters of a state that is never entered have none.
                further = origin.copy()
                further[place] += min(units[place], 1.0) if shares[place] else units[place]
                flat[place] = abs(surface.value(coordinates.values(further)) - top) < _FLAT
    if vanishing := [name for name, span in coordinates.spans.items() if (boundary & variances)[span].any()]:
        surface = Surface(
            surface.network, coordinates.values(origin), surface.source, vanishing, surface.by_differences
        )
        units = surface.units(coordinates, origin) * wanted
    return Regular(surface, np.where(boundary, 0.0, units), boundary & ~flat)


def _slack(parameter: Parameter, value: Floats) -> Floats:
    return table_rows(parameter, value) if parameter.kind.is_probability else np.atleast_1d(value)


def _gaps(parameter: Parameter, value: Floats) -> Floats:
    """Return each free entry less each end of its prior's range."""
    return np.where(parameter.free, value - np.array(bounds(parameter)), np.inf)


def _may_break(parameter: Parameter) -> bool:
    """Return whether the chart may leave the valid values, as it may around fixed entries."""
    return parameter.ordered or (
        parameter.kind is Kind.VARIANCE and len(parameter.own_axes) == 2 and not parameter.free.all()
    )


def _is_noiseless(
    declared: Mapping[str, Parameter], values: Parameters, case: Case, vanishing: Collection[str]
) -> bool:
    if case.distribution.role is not LINEAR_GAUSSIAN:
        return False
    noise = case.distribution.noise
    if not noise.scale or not with_sources(declared, [noise.parameter]).isdisjoint(vanishing):
        return True
    return not covariance_sqrt(covariances(declared[noise.parameter], values[noise.parameter])).any(axis=1).all()
