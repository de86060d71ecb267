"""The M step, as one sweep of conditional maximisation (ECM; Meng and Rubin, 1993). Start at `Maximiser.step`.

From the (expected) sufficient statistics, and without priors, the updates are these, coefficients first:

    coefficients   generalised least squares at the present variances, or Newton's method under a link
    tables         θ_jk = N_jk / Σ_k N_jk
    variances      Σ = (sum over rows of E[residual·residualᵀ]) / N, with the new coefficients
    rates          λ = events / exposure

A *case* is one of the lines that define a node, and a `Key` is a node with the number of a case. A *cell* is one
combination of the states of its discrete parents, and a `Layout` lists its cells and its continuous columns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

import numpy as np

from bndsl_compiler.exact.learning.degenerate.variance_collapse import Shrinkage
from bndsl_compiler.exact.learning.m_step.coefficients import Coefficients, NormalPrior, Part, weighted_cases
from bndsl_compiler.exact.learning.m_step.design import Design, Unknowns, index_shape
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression, LikelihoodData
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.tables import (
    counts_by_row,
    free_states,
    from_table_rows,
    shared_out,
    table_rows,
    total_counts,
)
from bndsl_compiler.exact.learning.m_step.variances import (
    Residuals,
    best_variance,
    covariances,
    is_diagonal,
    summed,
)
from bndsl_compiler.exact.learning.statistics.layout import Key, layouts
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.ir.distributions import TABLE, Link
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """The sufficient statistics, arranged by the parameters that they inform."""

    counts: Mapping[str, Floats]  # by parameter, as `table_rows`
    parts: Mapping[Key, Regression | GLMRegression]

    def rate_statistics(self, parameter: Parameter) -> Floats:
        """Return (a, b) for each entry of a positive parameter θ, whose log likelihood is a·log θ - b·θ."""
        totals = np.zeros((2, parameter.free.size))
        for part in self.parts.values():
            if isinstance(part, GLMRegression) and part.argument.parameter == parameter.name:
                totals += part.rate_statistics(parameter.free.size)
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
    collapsed: dict[str, Flags] = field(default_factory=dict)  # singular variances, by their cells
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
        self.needs_newton = any(layout.case.distribution.link is not Link.IDENTITY for layout in cases.values())
        ids = self.unknowns.ids
        self.priors = [NormalPrior(p, ids[name]) for name, p in self.learned.items() if p.prior and name in ids]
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
                parts[key] = GLMRegression(self._design(key, data.cells), data)
        return Problem(counts, parts)

    def step(self, problem: Problem, parameters: Parameters, *, expected: bool = False, rough: bool = False) -> Maximum:
        """Maximise over each parameter in turn. The caller repeats this where one update changes another's optimum.

        `expected` says that the statistics come from an E step. With `rough`, a GLM takes only one Newton step.
        """
        maximum = Maximum(dict(parameters))
        self._coefficients(problem, maximum, rough)
        residuals = self.residuals(problem, maximum.parameters)
        for name, parameter in self.learned.items():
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
        for name, counts in problem.counts.items():
            probs = table_rows(self.network.parameters[name], parameters[name])
            total += float(counts[counts > 0] @ np.log(probs[counts > 0]))
        return total

    def _design(self, key: Key, cells: Ints) -> Design:
        if key not in self._designs or self._designs[key].cells.tobytes() != cells.tobytes():
            self._designs[key] = Design(layouts(self.network)[key], cells, self.unknowns.ids)
        return self._designs[key]

    def _coefficients(self, problem: Problem, maximum: Maximum, rough: bool) -> None:
        unknowns, current = self.unknowns, dict(maximum.parameters)
        parts: list[Part] = [part for part in problem.parts.values() if len(part.design.learned_columns)]
        parts += self.priors
        if parts and (direct := self._solver.unconstrained(parts, current, rough)):
            current.update(direct)
            maximum.parameters.update(direct)
            maximum.precisions.append(lambda: unknowns.spread(self._solver.solution(parts, current).norms))
            maximum.rank = unknowns.count
            return
        used = np.zeros(unknowns.count, dtype=bool)
        for name in unknowns.ids:
            maximum.parameters[name] = _start(self.learned[name], current[name])
        if parts and unknowns.count:
            best = self._solver.best(parts, maximum.parameters, rough)
            used, maximum.rank = self._solver.plan(parts).used, best.solution.rank
            maximum.parameters.update(best.parameters)
            maximum.precisions.append(partial(unknowns.spread, best.solution.norms))
            maximum.solved = best.solved
            for found, flags in (
                (maximum.undetermined, best.solution.undetermined),
                (maximum.diverging, best.diverging),
            ):
                if flags.any():
                    found.update((name, entries) for name, entries in unknowns.spread(flags).items() if entries.any())
        if not used.all():
            for name, uninformed in unknowns.spread(~used).items():
                if uninformed.any():
                    maximum.uninformed[name] = uninformed
                    maximum.parameters[name] = np.where(uninformed, current[name], maximum.parameters[name])


def _start(parameter: Parameter, value: Floats) -> Floats:
    """Return a coefficient's value, with 0 where it has none or is anchored (held at 0 for identifiability)."""
    held = np.isnan(value) if parameter.anchored is None else np.isnan(value) | parameter.anchored
    return value if parameter.anchored is None and not held.any() else np.where(held, 0.0, value)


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
