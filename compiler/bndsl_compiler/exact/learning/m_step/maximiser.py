"""The M step, as one sweep of conditional maximisation (ECM; Meng and Rubin, 1993). Start at `Maximiser.step`.

From the (expected) sufficient statistics, and without priors, the updates are these, coefficients first:

    coefficients   generalised least squares at the present variances, or Newton's method for a likelihood node,
                   together with its shape, its variance and the like
    tables         θ_jk = N_jk / Σ_k N_jk
    variances      Σ = (sum over rows of E[residual·residualᵀ]) / N, with the new coefficients
    rates          λ = events / exposure
    bounds         the extremes of the rows, for a uniform distribution

A *case* is one of the lines that define a node, and a `Key` is a node with the number of a case. A *cell* is one
combination of the states of its discrete parents, and a `Layout` lists its cells and its continuous columns.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

import numpy as np

from bndsl_compiler.exact.learning.degenerate.variance_collapse import Shrinkage
from bndsl_compiler.exact.learning.m_step.bounds import best_bound, check_bounds, check_widths
from bndsl_compiler.exact.learning.m_step.coefficients import (
    Coefficients,
    NormalPrior,
    Part,
    dense_information,
    weighted_cases,
)
from bndsl_compiler.exact.learning.m_step.conjugate_terms import ConjugateTerms
from bndsl_compiler.exact.learning.m_step.design import Design, Summand, Unknowns, index_shape
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.likelihood_rows import LikelihoodData
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.scales import conjugate_parameter, learned_bounds
from bndsl_compiler.exact.learning.m_step.softmax import SoftmaxRegression
from bndsl_compiler.exact.learning.m_step.tables import (
    counts_by_row,
    free_states,
    from_table_rows,
    shared_out,
    table_rows,
    total_counts,
)
from bndsl_compiler.exact.learning.m_step.univariate import OrdinalRegression, UnivariateRegression
from bndsl_compiler.exact.learning.m_step.variances import (
    Residuals,
    best_variance,
    covariances,
    is_diagonal,
    penalised,
    summed,
)
from bndsl_compiler.exact.learning.statistics.layout import Key, layouts
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, LINEAR_GAUSSIAN, TABLE, Support
from bndsl_compiler.ir.network import Distribution, Network
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters
from bndsl_grammar.diagnostics import error

_REGRESSIONS: Mapping[str, type[GLMRegression]] = {"Cat": SoftmaxRegression, "Ordinal": OrdinalRegression}
_SHARP = 1e6  # a density this far above the scale of its row has collapsed; a location that converges resolves more


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """The sufficient statistics, arranged by the parameters that they inform."""

    counts: Mapping[str, Floats]  # by parameter, as `table_rows`: those of tables and of Binomials
    parts: Mapping[Key, Regression | GLMRegression]
    rates: Mapping[str, Floats]  # by parameter: the events and the exposure of each entry
    table_counts: Mapping[str, Floats]  # the `counts` of tables alone

    def rate_statistics(self, parameter: Parameter) -> Floats:
        """Return (a, b) for each entry of a positive parameter θ, whose log likelihood is a·log θ - b·θ."""
        totals = self.rates.get(parameter.name, np.zeros((2, parameter.free.size)))
        totals = totals.sum(axis=1, keepdims=True) if parameter.tied else totals
        return (totals * parameter.free.ravel()).reshape(2, *parameter.shape)

    def spread(self, node: str, parameters: Parameters) -> Floats:
        """Return a typical variance for each component of a Gaussian node: that of its values, if they vary."""
        spread, magnitude, count = np.zeros(1), np.zeros(1), 0.0
        for (name, _), part in self.parts.items():
            if name == node and isinstance(part, Regression) and part.noise.scale:
                sums = part.residuals(parameters)
                spread, magnitude = spread + sums.spread.sum(axis=0), magnitude + sums.magnitude.sum(axis=0)
                count += sums.counts.sum()
        squares = np.where(spread > 1e-20 * magnitude, spread, magnitude)
        return np.where(squares > 0, squares / (count or 1), 1.0)


@dataclass(eq=False)
class Maximum:
    """The result of an M step, by parameter. An entry that no row or prior informs keeps its value, even NaN."""

    parameters: dict[str, Floats]
    precisions: list[Callable[[], Parameters]] = field(default_factory=list)  # the parts of `precision`
    uninformed: dict[str, Flags] = field(default_factory=dict)
    undetermined: dict[str, Flags] = field(default_factory=dict)  # coefficients of collinear columns
    diverging: dict[str, Flags] = field(default_factory=dict)  # coefficients of a likelihood node with separated states
    collapsed: dict[str, Flags] = field(default_factory=dict)  # singular variances and other spreads, by their cells
    shrinkages: dict[str, Callable[[], Shrinkage]] = field(default_factory=dict)  # how fast EM shrinks each variance
    rank: int = 0  # of the coefficients
    solved: bool = True  # False if Newton's method stopped before it converged
    regular: bool = False  # the likelihood's own information shows that there is nothing to flag

    @property
    def precision(self) -> Parameters:
        """About 1 / standard error, and 0 where an entry is uninformed."""
        return {name: scale for part in self.precisions for name, scale in part().items()}

    def distance(self, parameters: Parameters) -> float:
        """Return the largest difference from other values, in standard errors."""
        gaps = (np.abs(self.parameters[name] - parameters[name]) * scale for name, scale in self.precision.items())
        return max((float(np.fmax.reduce(gap, axis=None, initial=0)) for gap in gaps), default=0.0)


def settled(last_distance: float, distance: float) -> bool:
    """Return whether alternating has stopped moving, or moves only by rounding."""
    return distance < 1e-9 or last_distance <= distance < 1e-4


class Maximiser:
    """The M step of one network, planned from its structure and its fixed values."""

    def __init__(self, network: Network, parameters: Parameters) -> None:
        self.network, self.unknowns = network, Unknowns(network)
        self.learned = {name: parameter for name, parameter in network.parameters.items() if parameter.any_free}
        cases = learned_layouts(network)
        # In a weighted case the best coefficients depend on the variance; in a coupled one it is also not diagonal.
        self._weighted = weighted_cases(network, parameters, cases)
        noises = {key: cases[key].case.distribution.noise.parameter for key in self._weighted}
        self._coupled = {k for k, name in noises.items() if not is_diagonal(network.parameters[name], parameters[name])}
        self.alternates = self.learned.keys() & noises.values()  # the variances that the coefficients depend on
        ids, scaled, self.bounds = self.unknowns.ids, self.unknowns.scaled, learned_bounds(network)
        distributions = [layout.case.distribution for layout in cases.values()]
        self.needs_newton = any(self._needs_newton(own) for own in distributions if own.role is LIKELIHOOD)
        self.alternates |= scaled.keys() & {own.noise.parameter for own in distributions if own.role is LINEAR_GAUSSIAN}
        self.priors = [
            NormalPrior(p, ids[n]) for n, p in self.learned.items() if p.prior and n in ids.keys() - scaled.keys()
        ]
        self._fixed = parameters
        check_bounds(network)
        for parameter in (self.learned[name] for name in scaled):
            if parameter.regularizer and parameter.regularizer.weight and not parameter.regularizer.entropic:
                message = f"`regularize` holds only for linear Gaussians, and another family uses `{parameter.name}`"
                raise error(
                    message, parameter.span, f"A prior keeps it above 0: `prior {parameter.name} ~ InvGamma(1, 0.01)`."
                )
        self._solver = Coefficients(self.unknowns)
        self._designs: dict[Key, Design] = {}

    def problem(self, statistics: Statistics) -> Problem:
        network, cases = self.network, layouts(self.network)
        counts: dict[str, Floats] = {}
        parts: dict[Key, Regression | GLMRegression] = {}
        for key, layout in cases.items():
            distribution = layout.case.distribution
            if distribution.role is TABLE and key in statistics.counts:
                name, rows = distribution.table.parameter, counts_by_row(layout, statistics.counts[key])
                counts[name] = counts.get(name, 0.0) + rows
            elif scatter := statistics.scatter(key):
                design = self._design(key, scatter.cells)
                parts[key] = Regression(network, design, scatter, key in self._weighted, key in self._coupled)
            elif key in statistics.likelihoods and len((data := LikelihoodData(statistics.likelihoods[key])).cells):
                parts[key] = _REGRESSIONS.get(distribution.family, UnivariateRegression)(
                    self._design(key, data.cells), data
                )
        tables, rates = dict(counts), dict[str, Floats]()
        for name, (events, exposure) in self._conjugate_statistics(parts.values()):
            if self.learned[name].kind is Kind.POSITIVE:
                rates[name] = rates.get(name, 0.0) + np.array([events, exposure])
            else:
                counts[name] = counts.get(name, 0.0) + np.stack([exposure - events, events], axis=1)
        return Problem(counts, parts, rates, tables)

    def parts(self, problem: Problem, parameters: Parameters) -> list[Part]:
        """Return every part of the objective that depends on the unknowns."""
        parts: list[Part] = [
            part
            for part in problem.parts.values()
            if len(part.design.learned_columns if isinstance(part, Regression) else part.design.learned_weights)
        ]
        residuals: Mapping[str, list[Residuals]] = {}
        if any(self.learned[name].kind.is_variance for name in self.unknowns.scaled):
            started = {name: self.unknowns.started(name, parameters[name]) for name in self.unknowns.ids}
            residuals = self.residuals(problem, {**parameters, **started})
        for name in self.unknowns.scaled:
            if (parameter := self.learned[name]).kind is Kind.PROBABILITY:
                a, b = total_counts(parameter, problem.counts.get(name)).T
            elif parameter.kind.is_variance:
                a, b = penalised(parameter, summed(parameter, residuals[name]))
            else:
                continue
            if len((terms := ConjugateTerms(parameter, self.unknowns.ids[name], a, b)).ids):
                parts.append(terms)
        return parts + self.priors

    def information(self, problem: Problem, parameters: Parameters) -> Floats:
        """Return the observed information in the unknowns, with the variances of linear Gaussians held fixed."""
        count = self.unknowns.count
        parts = self.parts(problem, parameters)
        return sum((dense_information(part, parameters, count) for part in parts), np.zeros((count, count)))

    def step(self, problem: Problem, parameters: Parameters, *, expected: bool = False, rough: bool = False) -> Maximum:
        """Maximise over each parameter in turn. The caller repeats this where one update changes another's optimum.

        `expected` says that the statistics come from an E step. With `rough`, a GLM takes only one Newton step.
        """
        maximum = Maximum(dict(parameters))
        self._coefficients(problem, maximum, rough)
        residuals = self.residuals(problem, maximum.parameters)
        for name in self.bounds:
            _bound(self.learned[name], problem, maximum)
        if self.bounds:
            check_widths(self.network, self.bounds, problem.parts.values(), maximum.parameters)
        if self.needs_newton:
            self._mark_collapsed(problem, maximum, expected)
        for name, parameter in self.learned.items():
            if name in self.unknowns.scaled:
                continue
            match parameter.kind:
                case Kind.PROBABILITIES | Kind.PROBABILITY:
                    _table(parameter, problem.counts.get(name), maximum)
                case Kind.VARIANCE | Kind.STD:
                    _variance(parameter, summed(parameter, residuals[name]), maximum, expected)
                case Kind.POSITIVE:
                    _rate(parameter, problem.rate_statistics(parameter), maximum)
                case Kind.COEFFICIENT:
                    pass  # all the coefficients were solved together
                case _:
                    assert_never(parameter.kind)
        return maximum

    def residuals(self, problem: Problem, parameters: Parameters) -> Mapping[str, list[Residuals]]:
        """Return the residuals, grouped by the learned variance that they inform."""
        residuals = defaultdict(list)
        for part in problem.parts.values():
            if isinstance(part, Regression) and part.noise.parameter in self.learned and part.noise.scale:
                residuals[part.noise.parameter].append(part.residuals(parameters))
        return residuals

    def loglik(self, problem: Problem, parameters: Parameters) -> float:
        """Return the log likelihood of complete rows, without `Statistics.log_factors`. A point mass gives NaN."""
        total = sum(part.loglik(parameters) for part in problem.parts.values())
        for name, counts in problem.table_counts.items():
            probs = table_rows(self.network.parameters[name], parameters[name])
            total += float(counts[counts > 0] @ np.log(probs[counts > 0]))
        return total

    def _needs_newton(self, distribution: Distribution) -> bool:
        closed = conjugate_parameter(self.network, distribution)
        return distribution.family != "Uniform" and (not closed or closed in self.unknowns.scaled)

    def _conjugate_statistics(self, parts: Iterable[Part]) -> Iterator[tuple[str, Floats]]:
        """Yield each use of a parameter that has a closed form, with the events and the exposure of its entries."""
        for part in parts:
            if isinstance(part, UnivariateRegression):
                distribution = part.design.layout.case.distribution
                name = conjugate_parameter(self.network, distribution)
                if name in self.learned and name not in self.unknowns.scaled:
                    places, size = part.design.places(distribution.arguments[-1].indexes), self.learned[name].free.size
                    sums = part.conjugate_statistics({**self._fixed, name: np.full(self.learned[name].shape, 0.5)})
                    yield name, np.array([np.bincount(places, own, size) for own in sums])

    def _mark_collapsed(self, problem: Problem, maximum: Maximum, expected: bool) -> None:
        """Flag the parameter that sets the spread of each cell whose density has shrunk onto a row."""
        converged = maximum.solved and not maximum.diverging
        for (node, _), part in problem.parts.items():
            numeric = self.network.variables[node].described == "continuous"
            if not (numeric and isinstance(part, UnivariateRegression) and part.design.learned_terms()):
                continue
            exact = converged and not expected and self.network.variables[node].support is Support.REAL
            sharpest = _SHARP**2 if exact else _SHARP if converged else _SHARP / 10
            if (cells := part.sharpness(maximum.parameters) > sharpest).any() and (spread := _spread(part)):
                parameter = self.learned[str(spread.term.coefficient)]
                flags = maximum.collapsed.setdefault(parameter.name, np.zeros(math.prod(index_shape(parameter)), bool))
                flags[slice(None) if parameter.tied else spread.places[cells]] = True
                maximum.diverging.clear()

    def _design(self, key: Key, cells: Ints) -> Design:
        if key not in self._designs or self._designs[key].cells.tobytes() != cells.tobytes():
            self._designs[key] = Design(layouts(self.network)[key], cells, self.unknowns.ids)
        return self._designs[key]

    def _coefficients(self, problem: Problem, maximum: Maximum, rough: bool) -> None:
        unknowns, current = self.unknowns, dict(maximum.parameters)
        parts = self.parts(problem, current)
        if parts and (direct := self._solver.unconstrained(parts, current, rough)):
            current.update(direct)
            maximum.parameters.update(direct)
            maximum.precisions.append(lambda: unknowns.precision(current, self._solver.solution(parts, current).norms))
            maximum.rank = unknowns.count
            return
        used = np.zeros(unknowns.count, dtype=bool)
        if parts and unknowns.count:
            best = self._solver.best(parts, current, rough)
            used, maximum.rank = self._solver.plan(parts).used, best.solution.rank
            maximum.parameters.update(best.parameters)
            maximum.precisions.append(partial(unknowns.precision, best.parameters, best.solution.norms))
            maximum.solved = best.solved
            for found, flags in (
                (maximum.undetermined, best.solution.undetermined),
                (maximum.diverging, best.diverging),
            ):
                if flags.any():
                    found.update((name, entries) for name, entries in unknowns.spread(flags).items() if entries.any())
        else:
            maximum.parameters.update({name: unknowns.started(name, current[name]) for name in unknowns.ids})
        if not used.all():
            for name, uninformed in unknowns.spread(~used).items():
                if uninformed.any():
                    maximum.uninformed[name] = uninformed
                    maximum.parameters[name] = np.where(uninformed, current[name], maximum.parameters[name])


def _spread(part: UnivariateRegression) -> Summand | None:
    """Return the first learned term of the argument that sets a family's spread."""
    signatures = FAMILIES[part.design.layout.case.distribution.family].arguments
    names = [signature.name for signature in signatures]
    number = names.index("shape") if "shape" in names else len(names) - 1
    return next((own for own in part.design.learned_terms() if own.rows.start == number), None)


def _bound(parameter: Parameter, problem: Problem, maximum: Maximum) -> None:
    name, parts = parameter.name, [part for part in problem.parts.values() if isinstance(part, UnivariateRegression)]
    best = best_bound(parameter, parts, maximum.parameters)
    maximum.parameters[name] = np.where(parameter.free & ~np.isnan(best), best, maximum.parameters[name])
    if (uninformed := parameter.free & np.isnan(best)).any():
        maximum.uninformed[name] = np.asarray(uninformed)


def _table(parameter: Parameter, counts: Floats | None, maximum: Maximum) -> None:
    name, free = parameter.name, free_states(parameter)
    counts = total_counts(parameter, counts)
    value = maximum.parameters[name] = shared_out(parameter, maximum.parameters[name], counts)
    totals = counts.sum(axis=1, keepdims=True)
    maximum.precisions.append(
        lambda: {name: from_table_rows(parameter, np.sqrt(totals / np.fmax(table_rows(parameter, value), 1e-12)))}
    )
    if not totals.all() and (uninformed := free & (totals == 0)).any():
        maximum.uninformed[name] = np.asarray(from_table_rows(parameter, 1.0 * uninformed) > 0)


def _rate(parameter: Parameter, statistics: Floats, maximum: Maximum) -> None:
    name, (events, exposure) = parameter.name, statistics
    value = np.where(exposure > 0, events / np.where(exposure > 0, exposure, 1.0), maximum.parameters[name])
    maximum.parameters[name] = value
    maximum.precisions.append(lambda: {name: exposure / np.sqrt(np.maximum(events, 1e-12))})
    if (uninformed := parameter.free & (exposure == 0)).any():
        maximum.uninformed[name] = np.asarray(uninformed)


def _variance(parameter: Parameter, residuals: Residuals, maximum: Maximum, expected: bool) -> None:
    name = parameter.name
    best = best_variance(parameter, maximum.parameters[name], residuals, expected)
    counts = best.counts.reshape(index_shape(parameter) + (1,) * len(parameter.own_axes))

    def precision() -> Parameters:
        units = np.abs(best.value)
        if len(parameter.own_axes) == 2:
            stds = np.sqrt(covariances(parameter, best.value).diagonal(axis1=1, axis2=2))
            units = (stds[:, :, None] * stds[:, None, :]).reshape(parameter.shape)
        return {name: np.sqrt(counts / 2) / np.where(units > 0, units, np.inf)}

    maximum.parameters[name] = best.value
    maximum.precisions.append(precision)
    if not counts.all() and (uninformed := parameter.free & (counts == 0)).any():
        maximum.uninformed[name] = np.asarray(uninformed)
    if best.collapsed.any():
        maximum.collapsed[name] = best.collapsed
    if best.shrinkage:
        maximum.shrinkages[name] = best.shrinkage
