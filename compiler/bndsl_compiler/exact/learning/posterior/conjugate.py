"""The conjugate posterior of the learned parameters (Murphy, 2012, sections 3.4 and 7.6).

It needs complete rows, and no softmax or log link. Each coefficient must have known noise variances, or else a flat
prior and one learned variance. Tables are then Dirichlet, rates gamma, variances inverse Wishart, and coefficients
Gaussian given the variances.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.learning.m_step.coefficients import NormalPrior, weighted_cases
from bndsl_compiler.exact.learning.m_step.design import Design, Unknowns, by_cell
from bndsl_compiler.exact.learning.m_step.least_squares import LeastSquares
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.tables import free_states, table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances, free_pattern, is_diagonal, pseudo_rows, summed
from bndsl_compiler.exact.learning.nonlinear.structure import expression_sources
from bndsl_compiler.exact.learning.posterior.conjugate_families import (
    Dirichlets,
    Gammas,
    InverseWisharts,
    PosteriorSummary,
    student_marginals,
)
from bndsl_compiler.exact.learning.source import RowSource, source_of
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Kind, Parameter, Parameters, Structure
from bndsl_compiler.ir.priors import hyperparameters, is_full_covariance, weak_priors
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows

_LARGEST_SYSTEM = 2000  # coefficients that are correlated with each other
_GAMMAS: Mapping[str, Callable[..., tuple[Floats | float, Floats]]] = {  # each family's shape and rate
    "GammaByRate": lambda shape, rate: (shape, rate),
    "Gamma": lambda shape, mean: (shape, shape / mean),
    "ExponentialByRate": lambda rate: (1.0, rate),
    "Exponential": lambda mean: (1.0, 1 / mean),
}


class _NotConjugate(Exception):
    pass


@dataclass(frozen=True, slots=True, eq=False)
class _Pairing:
    """The learned noise variance that goes with a coefficient, and its cell for each cell of the coefficient."""

    variance: str
    cells: Ints


@dataclass(frozen=True, eq=False)
class ConjugatePosterior:
    """Dirichlet tables, gamma rates, inverse Wishart variances, and Gaussian coefficients about `centre`."""

    tables: Mapping[str, Dirichlets]
    rates: Mapping[str, Gammas]
    variances: Mapping[str, InverseWisharts]
    unknowns: Unknowns
    centre: Parameters
    systems: Sequence[
        tuple[Ints, Floats]
    ]  # some unknowns, and a square root of their covariance at the fitted variances
    pairings: Mapping[str, _Pairing]

    @np.errstate(all="ignore")
    def marginals(self) -> dict[str, PosteriorSummary]:
        found = {
            name: posterior.marginals()
            for posteriors in (self.tables, self.rates, self.variances)
            for name, posterior in posteriors.items()
        }
        scales = np.full(self.unknowns.count + 1, np.nan)
        for members, cov_sqrt in self.systems:
            scales[members] = np.linalg.norm(cov_sqrt, axis=1)
        for name, ids in self.unknowns.ids.items():
            scale, dof = scales[ids], np.full(ids.shape, np.inf)
            if pairing := self.pairings.get(name):
                posterior = self.variances[pairing.variance]
                squares, fitted = (matrix.diagonal(axis1=1, axis2=2) for matrix in (posterior.scale, posterior.fitted))
                own, ratio = (
                    _by_entry(array[pairing.cells], ids) for array in (posterior.dof, squares / posterior.dof / fitted)
                )
                scale, dof = np.where(np.isnan(own), scale, scale * np.sqrt(ratio)), np.where(np.isnan(own), dof, own)
            found[name] = student_marginals(self.centre[name], scale, dof)
        return found

    @np.errstate(all="ignore")
    def interior(self) -> tuple[Parameters, float]:
        """Return values near the centre, and their log density if no coefficient is paired with a learned variance."""
        own = {
            n: p.interior() for posteriors in (self.tables, self.rates, self.variances) for n, p in posteriors.items()
        }
        logs = [-np.log(np.sqrt(2 * np.pi) * cov_sqrt.diagonal()).sum() for _, cov_sqrt in self.systems]
        values = {**self.centre, **{name: value for name, (value, _) in own.items()}}
        return values, float(sum(logs) + sum(log for _, log in own.values()))

    @np.errstate(all="ignore")
    def draw(self, count: int, rng: np.random.Generator) -> dict[str, Floats]:
        """Sample, with a first axis of draws. An uninformed table row comes from its prior; other such entries stay."""
        draws = {name: table.draw(count, rng) for name, table in self.tables.items()}
        draws |= {name: rate.draw(count, rng) for name, rate in self.rates.items()}
        cov_sqrts = {name: posterior.sample_cov_sqrts(count, rng) for name, posterior in self.variances.items()}
        draws |= {name: posterior.values(cov_sqrts[name]) for name, posterior in self.variances.items()}
        noise, steps = rng.normal(size=(count, self.unknowns.count + 1)), np.zeros((count, self.unknowns.count + 1))
        for name, pairing in self.pairings.items():
            fitted = self.variances[pairing.variance].fitted.diagonal(axis1=1, axis2=2)
            cov_sqrt = (cov_sqrts[pairing.variance] / np.sqrt(fitted)[..., None])[:, pairing.cells]
            ids = self.unknowns.ids[name].reshape(len(pairing.cells), cov_sqrt.shape[-1], -1)
            paired = pairing.cells >= 0
            noise[:, ids[paired]] = cov_sqrt[:, paired] @ noise[:, ids[paired]]
        for members, cov_sqrt in self.systems:
            steps[:, members] = noise[:, members] @ cov_sqrt.T
        return draws | {name: self.centre[name] + steps[:, ids] for name, ids in self.unknowns.ids.items()}


def conjugate_posterior(network: Network, rows: Rows | RowSource, fit: Fit) -> ConjugatePosterior | None:
    """Return the posterior under the model's priors and `weak_priors`, or None. `regularize` plays no part."""
    if (statistics := source_of(rows).complete(network)) is None:
        return None
    try:
        return _posterior(network, statistics, fit)
    except _NotConjugate:
        return None


def _posterior(network: Network, statistics: Statistics, fit: Fit) -> ConjugatePosterior:
    learned = {name: parameter for name, parameter in network.parameters.items() if parameter.any_free}
    if any(parameter.ordered for parameter in learned.values()) or expression_sources(network):
        raise _NotConjugate
    if not all(_is_conjugate(parameter) for parameter in learned.values()):
        raise _NotConjugate
    # The M step knows no general prior, and refuses a Dirichlet that has no mode.
    plain = {name: p.without_prior() for name, p in learned.items() if p.general_prior or p.kind.is_probability}
    without = replace(network, parameters={**network.parameters, **plain}) if plain else network
    maximiser = Maximiser(without, values := fit.parameters)
    if maximiser.needs_newton or maximiser.bounds:
        raise _NotConjugate
    unknowns, problem = maximiser.unknowns, maximiser.problem(statistics)
    regressions = _regressions(network, statistics, values, unknowns)
    priors = [NormalPrior(learned[name], ids) for name, ids in unknowns.ids.items() if learned[name].prior]
    step, systems = _solved(
        [*(r for r in regressions if len(r.design.learned_columns)), *priors], values, unknowns.count
    )
    centre = {**values, **{name: values[name] + change for name, change in unknowns.spread(step).items()}}
    pairings = _pairings(learned, regressions, unknowns)
    residuals, weak = maximiser.residuals(problem, centre), weak_priors(network, fit)
    paired: dict[str, dict[str, _Pairing]] = {}
    for name, pairing in pairings.items():
        paired.setdefault(pairing.variance, {})[name] = pairing
    tables, rates, variances = {}, {}, {}
    for name, parameter in learned.items():
        if parameter.kind.is_probability:
            tables[name] = _dirichlets(parameter, values[name], problem.counts.get(name))
        elif parameter.kind is Kind.POSITIVE:
            rates[name] = _gammas(parameter, values[name], *map(np.asarray, problem.rate_statistics(parameter)))
        elif parameter.kind.is_variance:
            total = summed(parameter, residuals[name])
            used = _degrees_used(parameter, paired.get(name, {}), unknowns, total.magnitude.shape)
            informed = (total.counts > 0) | (parameter.prior is not None)
            declared = replace(parameter, prior=parameter.prior or weak[name], regularizer=None)
            counts, squares = pseudo_rows(declared)
            counts = np.where(informed[:, None], counts + total.counts[:, None] - used, np.nan)
            variances[name] = _inverse_wisharts(parameter, values[name], counts, squares + total.squares)
    return ConjugatePosterior(tables, rates, variances, unknowns, centre, systems, pairings)


def _is_conjugate(parameter: Parameter) -> bool:
    if not (prior := parameter.general_prior):
        return True
    if hyperparameters(parameter) or prior.half or parameter.kind.is_variance:
        return False
    families = {Kind.POSITIVE: tuple(_GAMMAS), Kind.PROBABILITY: ("Beta",), Kind.PROBABILITIES: ("Dirichlet",)}
    return prior.family in ("Flat", *families.get(parameter.kind, ()))


def _regressions(network: Network, statistics: Statistics, values: Parameters, unknowns: Unknowns) -> list[Regression]:
    cases, found = learned_layouts(network), []
    weighted = weighted_cases(network, values, cases)
    for key, layout in cases.items():
        distribution = layout.case.distribution
        if distribution.role is LINEAR_GAUSSIAN and (scatter := statistics.scatter(key)):
            variance = network.parameters[distribution.noise.parameter]
            known = not variance.any_free
            coupled = known and not is_diagonal(variance, values[variance.name])
            found.append(Regression(network, Design(layout, scatter.cells, unknowns.ids), scatter, known, coupled))
            if (key in weighted and not known) or np.isnan(found[-1].loglik(values)):
                raise _NotConjugate
    return found


def _solved(
    parts: Sequence[Regression | NormalPrior], values: Parameters, count: int
) -> tuple[Floats, list[tuple[Ints, Floats]]]:
    """Return the step to the coefficients' posterior mean, and each independent system's covariance factor."""
    if not parts or not count:
        return np.zeros(count), []
    ids, heights = zip(*(part.block_ids() for part in parts), strict=True)
    blocks, targets = zip(*(part.equations(values) for part in parts), strict=True)
    plan = LeastSquares(ids, heights, count)
    solution = plan.solve(blocks, targets)
    if solution.undetermined.any() or np.bincount(plan.systems).max() > _LARGEST_SYSTEM:
        raise _NotConjugate
    pieces = defaultdict(list)
    for batch, height, matrices in zip(ids, heights, blocks, strict=True):
        for unknown_ids, matrix in zip(batch, matrices.reshape(len(batch), height, -1), strict=True):
            if unknown_ids.max() >= 0:
                pieces[plan.systems[unknown_ids.max()]].append(
                    (unknown_ids[unknown_ids >= 0], matrix[:, unknown_ids >= 0])
                )
    systems = []
    for system in pieces.values():
        members = np.unique(np.concatenate([unknown_ids for unknown_ids, _ in system]))
        stacked = np.vstack([matrix @ (unknown_ids[:, None] == members) for unknown_ids, matrix in system])
        triangle = np.asarray(np.linalg.qr(stacked, mode="r"))
        # With a positive diagonal, the components of a vector get square roots that differ only in scale.
        systems.append((members, np.linalg.inv(triangle * np.sign(triangle.diagonal())[:, None])))
    return solution.values, systems


def _pairings(
    learned: Mapping[str, Parameter], regressions: Sequence[Regression], unknowns: Unknowns
) -> dict[str, _Pairing]:
    """Pair each coefficient with its noise variance. A cell that no row observes gets the cell -1."""
    pairings: dict[str, _Pairing] = {}
    for regression in regressions:
        noise, design = regression.noise, regression.design
        for term, _, places, _ in design.learned_terms() if noise.parameter in learned else ():
            name = str(term.coefficient)
            cells = np.full(np.prod(unknowns.ids[name].shape[: len(term.indexes)], dtype=int), -1)
            pairing = pairings.setdefault(name, _Pairing(noise.parameter, cells))
            paired = design.places(noise.indexes) * (not learned[noise.parameter].tied)
            pairing.cells[slice(None) if learned[name].tied else places] = paired[0] if learned[name].tied else paired
    return pairings


def _degrees_used(
    parameter: Parameter, pairings: Mapping[str, _Pairing], unknowns: Unknowns, shape: tuple[int, ...]
) -> Floats:
    """Count the degrees of freedom that the coefficients take from each cell and component of a variance."""
    used = np.zeros(shape)
    for name, pairing in pairings.items():
        ids = unknowns.ids[name].reshape(len(pairing.cells), shape[1], -1)
        numbers, first = np.unique(np.where(pairing.cells[:, None, None] >= 0, ids, -1), return_index=True)
        cell, component, _ = np.unravel_index(first[numbers >= 0], ids.shape)
        np.add.at(used, (pairing.cells[cell], component), 1)
    return used[:1] if parameter.tied else used


def _dirichlets(parameter: Parameter, value: Floats, counts: Floats | None) -> Dirichlets:
    free = free_states(parameter)
    counts = np.zeros(free.shape) if counts is None else counts
    counts = (counts.sum(axis=0) if parameter.tied else counts) * free
    informed, prior = np.asarray(counts.any(axis=1, keepdims=True)), parameter.prior or parameter.general_prior
    arguments = [by_cell(parameter, np.asarray(argument)) for argument in prior.arguments] if prior else []
    alpha = np.stack(arguments[::-1], axis=1) if len(arguments) == 2 else arguments[0] if arguments else 1.0
    return Dirichlets(parameter, table_rows(parameter, value), free, counts + alpha * free, informed | bool(prior))


def _gammas(parameter: Parameter, value: Floats, events: Floats, exposure: Floats) -> Gammas:
    prior = parameter.general_prior
    shape, rate = _GAMMAS[prior.family](*prior.arguments) if prior and prior.arguments else (1.0, 0.0)
    return Gammas(parameter, value, np.asarray(events + shape), np.asarray(exposure + rate * parameter.free))


def _inverse_wisharts(parameter: Parameter, value: Floats, counts: Floats, squares: Floats) -> InverseWisharts:
    """Return the inverse Wisharts with density proportional to |Σ|^(-counts/2) · exp(-tr(Σ⁻¹·squares)/2)."""
    size, fitted = counts.shape[1], covariances(parameter, value)
    full = is_full_covariance(parameter)
    if not (full or is_diagonal(parameter, value)):
        raise _NotConjugate
    if parameter.structure is Structure.SPHERICAL:
        counts = counts.sum(axis=1, keepdims=True)
        squares = squares.trace(axis1=1, axis2=2)[:, None, None] * np.eye(size)
    dof = np.where(free_pattern(parameter).diagonal(axis1=1, axis2=2), counts - 2 * (size if full else 1), np.nan)
    if (dof <= 0).any() or (full and (np.linalg.eigvalsh(fitted)[:, 0] <= 0)[np.isnan(dof[:, 0])].any()):
        raise _NotConjugate
    return InverseWisharts(parameter, full, fitted, dof, squares)


def _by_entry(by_component: Floats, ids: Ints) -> Floats:
    """Broadcast from (the coefficient's cells, components or 1) to the coefficient's shape."""
    cells, size = by_component.shape
    return np.broadcast_to(by_component[..., None], (cells, size, ids.size // (cells * size))).reshape(ids.shape)
