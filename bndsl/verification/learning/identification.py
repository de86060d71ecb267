"""Counts the parameters that the data identifies, as the rank of NumPyro's information."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.groups import Grouping, group_variables
from bndsl_compiler.ir.network import Network, case_parameters, case_terms, expression_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters, Structure
from bndsl_compiler.ir.priors import limitless_shapes, without_priors
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows, is_missing, missing_value
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.posterior.curvature import measure_curvature
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.summands import LEAST_POSSIBLE
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import Error

_MOST_WORK = 1e9
_WORTH_COMPILING = 5e7  # the work that filling a batch with copies of one point may waste
_LARGEST_BLOCK = 1000  # coordinates
_FEWEST_ROWS = 400  # of a simulated data set
_ROWS_PER_COLUMN = 30
_SMALL_RATE, _LARGE_SHAPE = 0.01, 30.0
_NOTICEABLE, _MOST_ENLARGEMENTS = 0.01, 16  # a change in the log likelihood, and the trials to find one
_ROUNDS = 4
_SHIFTS, _MARGIN = 2, 3  # of the grid; the multiple of their largest effect that a singular value must exceed
_SATURATED = 1e3  # a gradient for each row, relative to a typical score
_CONCAVE = ("", "Given", "Within", "Cat", "Bernoulli", "Binomial", "Ordinal", "Poisson", "N")
# Between each pair of thresholds, rounding or a convention decides, and the count is only bounded.
_SINGULAR = (1e-11, 1e-6)  # a singular value of the normalised scores
_USED = (1e-10, 1e-4)  # the gradient of the rows, relative to a typical score


@dataclass(frozen=True, slots=True)
class Identified:
    """Bounds on the number of identified parameters, and on the set of those that are not identified."""

    least: int
    most: int
    surely_unidentified: frozenset[str] = frozenset()
    possibly_unidentified: frozenset[str] = frozenset()


@np.errstate(all="ignore")
def identified(network: Network, parameters: Parameters, sample: Rows, likelihood: Likelihood) -> Identified:
    """Find what the rows alone identify near these values. An entry that no row uses is not counted.

    `likelihood` is that of all the rows, and `sample` is a choice of them.
    """
    plain = {name: replace(p, regularizer=None, ordered=False) for name, p in without_priors(network).items()}
    rng = np.random.default_rng(0)
    if not likelihood.learned:
        return Identified(0, 0)
    values = _off_unit_circle(network, _off_zero(network, parameters, sample, likelihood), sample)
    density = Density(replace(network, parameters=plain), values, likelihood, {})
    found = _of_coordinates(network, values, density, sample, rng) if density.size else Identified(0, 0)
    gradients = likelihood.evaluate({}).gradients if density.bounds else {}
    bounds = sum(int(np.count_nonzero(gradients[name][0] * network.parameters[name].free)) for name in density.bounds)
    return replace(found, least=found.least + bounds, most=found.most + bounds)


def _of_coordinates(
    network: Network, values: Parameters, density: Density, sample: Rows, rng: np.random.Generator
) -> Identified:
    interior = _flattened(density)
    noise = 0.1 * rng.normal(size=density.size)
    if _is_concave(network) and not any(summand.has_latent for summand in density.likelihood.summands):
        return _of_complete_rows(density, interior + noise * density.is_log_scale)
    # Rates and variances get no noise, so that two components of a mixture which coincide still do.
    interior += noise * density.is_of_kind(Kind.PROBABILITY, Kind.PROBABILITIES)
    return _of_incomplete_rows(network, values, density, interior, sample, rng)


def _is_concave(network: Network) -> bool:
    """Return whether complete rows have a log likelihood that is concave in the coefficients, at any values."""
    cases = [case for cases in network.nodes.values() for case in cases]
    read = [network.parameters[name] for case in cases for name in case_parameters(case)]
    in_factors = (
        name for case in cases for factor in case.distribution.factors for name in expression_parameters(factor)
    )
    plain = all(parameter.formula is None for parameter in read) and not any(in_factors)
    return plain and all(case.distribution.family in _CONCAVE for case in cases)


def _flattened(density: Density) -> Floats:
    """Return the point at which each table is halfway to uniform, so that a simulation shows every state."""
    values = dict(density.origin)
    for name, value in values.items():
        parameter = density.network.parameters[name]
        if parameter.kind is Kind.PROBABILITY:
            values[name] = (value + 0.5) / 2
        elif parameter.kind is Kind.PROBABILITIES:
            mass, states = (np.sum(parameter.free * part, axis=-1, keepdims=True) for part in (value, 1))
            values[name] = (value + mass / np.maximum(states, 1)) / 2
    return density.points({name: value[None] for name, value in values.items()})[0]


def _of_complete_rows(density: Density, interior: Floats) -> Identified:
    """Count the probabilities, rates and variances that a row uses, and add the rank of the coefficients' Hessian."""
    is_coefficient = density.is_of_kind(Kind.COEFFICIENT)
    others = int(np.count_nonzero(_gradients(density, interior[None])[0, ~is_coefficient]))
    if not is_coefficient.any():
        return Identified(others, others)
    held = {
        name: p if p.kind is Kind.COEFFICIENT else replace(p, free=p.free & False)
        for name, p in density.network.parameters.items()
    }
    linear = Density(replace(density.network, parameters=held), density.origin, density.likelihood, {})
    curvature = measure_curvature(linear, int(min(_LARGEST_BLOCK, max(1, _MOST_WORK / density.likelihood.work))))
    if curvature.unexamined.any():
        raise Unchecked(f"finding the rank of the information would take too long for {linear.size:,} coefficients")
    count = others + sum(subspace.directions.shape[1] for subspace in curvature.identified)
    flat = np.vstack([subspace.embedded(linear.size) for subspace in curvature.flat])
    weights = np.linalg.norm(flat / curvature.scales, axis=0)
    possibly = linear.names((weights > 1e-9) | curvature.uninformed)
    return Identified(count, count, frozenset(linear.names(weights > 0.01)), frozenset(possibly))


def _of_incomplete_rows(
    network: Network, values: Parameters, density: Density, interior: Floats, rows: Rows, rng: np.random.Generator
) -> Identified:
    """Find the rank of the scores of many data sets with the rows' inputs and missing cells.

    The score of any data set is orthogonal to every direction in which the distribution is constant. So the exact
    engine may simulate the sets: it cannot add to the rank.
    """
    values = with_derived(network.parameters, {**values, **density.values(interior)})
    columns = max(map(len, density.blocks))
    too_long = Unchecked(f"finding the rank of the information would take too long for {columns:,} parameters")
    if columns > _LARGEST_BLOCK:
        raise too_long
    simulated = _simulated(network, values, rows, columns, rng)
    fine_grid = density.likelihood.fine_grid
    first = Likelihood(network, values, simulated, fine_grid=fine_grid)
    if columns * first.work > _MOST_WORK:
        raise too_long
    one_at_a_time = columns * first.work * first.batch > _WORTH_COMPILING

    def scores(data: Rows, count: int, *, of_shift: bool = False) -> Iterator[Floats]:
        """Yield scores, or with `of_shift` the change that a shift of the grid makes to each."""
        for done in range(count):
            report_progress("counting the parameters", done / count)
            if network.grouped:  # other weights would make another design, in which more may be identified
                weighted = data if of_shift else _simulated(network, values, rows, columns, rng)
            else:
                weighted = replace(data, weights=rng.exponential(size=data.count))
            likelihood = Likelihood(network, values, weighted, one_at_a_time=one_at_a_time, fine_grid=fine_grid)
            own = Density(density.network, density.origin, likelihood, {})
            places = np.r_[*(density.slices[name] for name in own.slices)]
            found = np.zeros(density.size)
            found[places] = _gradients(own, interior[None, places])[0]
            if of_shift:
                found[places] -= own.at(interior[None, places], posterior=False, rng=rng).gradients[0]
            yield found

    found = np.array([*scores(simulated, columns + 4)])
    typical = np.sqrt((found**2).mean(axis=0))
    errors = np.where(density.is_log_scale, 0.1, np.divide(1, typical, where=typical > 0, out=np.zeros(density.size)))
    gradients = np.abs(_gradients(density, errors * rng.normal(size=(4, density.size)))).max(axis=0)
    lightest = 1.0 if rows.weights is None else rows.weights[rows.weights > 0].min()
    usage = np.nan_to_num(gradients * np.exp(density.interior_step) / typical / lightest)
    maybe_used, surely_used = (usage > threshold for threshold in _USED)
    # Near its limit a coefficient's score is all but 0, and far larger a step away, so conventions differ on it.
    surely_used &= ~(density.is_of_kind(Kind.COEFFICIENT) & (gradients > _SATURATED * rows.total_weight * typical))
    # A direction may be flat only because the first data set lacks a rare event, so others must confirm it.
    most, weights = _rank(density, found, maybe_used, _SINGULAR[0])
    for _ in range(_ROUNDS):
        if not (nullity := int(maybe_used.sum()) - most):
            break
        count = min(nullity + 1, len(found))
        found = np.vstack([found, *scores(rows, count)])
        found = np.vstack([found, *scores(_simulated(network, values, rows, columns, rng), count)])
        before = most
        most, weights = _rank(density, found, maybe_used, _SINGULAR[0])
        if most == before:
            break
    else:
        most, weights = int(maybe_used.sum()), 0 * weights
    # A coefficient on its way to infinity is still a parameter, however small its gradient has become.
    if (unused := density.is_of_kind(Kind.COEFFICIENT) & ~maybe_used).any():
        most += int(np.count_nonzero(_gradients(density, interior[None])[0, unused]))
    sure = _SINGULAR[1]
    if first.integrates:  # the error of an integral can pass for information
        changes = np.array([*scores(simulated, _SHIFTS, of_shift=True)])
        sure = np.fmax.reduce(_MARGIN * np.abs(changes / typical)[:, surely_used], axis=None, initial=sure)
    least = _rank(density, found, surely_used, sure)[0]
    surely = np.minimum(weights, _rank(density, found, surely_used, _SINGULAR[0])[1]) > 0.01
    possibly = (_rank(density, found, maybe_used, sure)[1] > 1e-6) | ~surely_used
    return Identified(least, most, frozenset(density.names(surely)), frozenset(density.names(possibly)))


def _rank(density: Density, scores: Floats, used: Flags, threshold: float) -> tuple[int, Floats]:
    """Return the rank of the used columns, and each coordinate's weight in their null space."""
    rank, weights = 0, np.zeros(density.size)
    for block in density.blocks:
        if len(places := block[used[block]]):
            # A score without units that is far under 1 may be all rounding error, which must not be scaled up.
            lengths = np.maximum(np.linalg.norm(scores[:, places], axis=0), density.is_log_scale[places])
            _, singular, vectors = np.linalg.svd(scores[:, places] / (lengths + (lengths == 0)), full_matrices=False)
            rank += int((singular > threshold).sum())
            weights[places] = np.linalg.norm(vectors[singular <= threshold], axis=0)
    return rank, weights


def _gradients(density: Density, points: Floats) -> Floats:
    values, gradients = density.at(points, posterior=False)
    if not (np.isfinite(gradients).all() and (values > LEAST_POSSIBLE).all()):
        raise Unchecked("the likelihood has no derivatives near these values")
    return gradients


def _off_zero(network: Network, values: Parameters, rows: Rows, likelihood: Likelihood) -> Parameters:
    """Raise each learned rate and variance a little, since the score of its logarithm vanishes at 0."""
    values = dict(values)
    for name, parameter in network.parameters.items():
        if parameter.kind is Kind.POSITIVE:
            values[name] = np.where(
                parameter.free & (values[name] < _SMALL_RATE), values[name] + _SMALL_RATE, values[name]
            )
    for name in limitless_shapes(network) & values.keys():  # theirs vanishes as they grow
        values[name] = np.where(network.parameters[name].free, np.minimum(values[name], _LARGE_SHAPE), values[name])
    noises = {
        case.distribution.noise.parameter: node
        for node, cases in network.nodes.items()
        for case in cases
        if case.distribution.role is LINEAR_GAUSSIAN and case.distribution.noise.parameter
    }
    for name, node in noises.items():
        if (parameter := network.parameters[name]).free.any() and np.isfinite(values[name]).all():
            if node in rows.columns:
                spread = np.ma.filled(np.ma.masked_invalid(rows.columns[node]).var(axis=1), 0)
                added = 1e-3 * np.where(spread > 0, spread, 1)
            else:
                own = values[name].diagonal(0, -2, -1) if len(parameter.own_axes) == 2 else values[name]
                own = own.reshape(-1, own.shape[-1] if parameter.own_axes else 1).max(axis=0)
                added = 1e-3 * np.where(own > 0, own, 1e-9) ** (2 if parameter.kind is Kind.STD else 1)
            if parameter.structure is Structure.SPHERICAL or not parameter.own_axes:
                added = np.full(added.shape if parameter.own_axes else (), added.mean())
            if node not in rows.columns:
                added = _noticeable(parameter, values, added, likelihood)
            values[name] = _raised(parameter, values[name], added)
    return values


def _noticeable(parameter: Parameter, values: Parameters, added: Floats, likelihood: Likelihood) -> Floats:
    """Enlarge each addition to a hidden node's variance until it changes the likelihood, if any size of it does.

    The node's own spread is no guide: it vanishes with its variance, and a vague first step swamps it.
    """
    before, enlarged = likelihood.loglik(values), np.array(added)
    for place in np.ndindex(added.shape):
        for factor in 100.0 ** np.arange(_MOST_ENLARGEMENTS):
            trial = np.array(added)
            trial[place] *= factor
            if parameter.structure is Structure.SPHERICAL:
                trial[...] = trial[place]
            after = likelihood.loglik({**values, parameter.name: _raised(parameter, values[parameter.name], trial)})
            if abs(after - before) > _NOTICEABLE:
                enlarged[place] = trial[place]
                break
    return enlarged


def _raised(parameter: Parameter, value: Floats, added: Floats) -> Floats:
    if parameter.kind is Kind.STD:
        return np.where(parameter.free, np.sqrt(value**2 + added), value)
    return np.where(parameter.free, value + (np.diag(added) if parameter.own_axes else added), value)


def _off_unit_circle(network: Network, values: Parameters, rows: Rows) -> Parameters:
    """Shrink the weights on hidden series, since a moving average with a unit root has a singular information."""
    shrunk = dict(values)
    for term in (term for cases in network.nodes.values() for case in cases for term in case_terms(case)):
        name, parent = term.coefficient, term.parent
        if name and parent and network.variables[parent.name].dynamic and parent.name not in rows.columns:
            shrunk[name] = values[name] * np.where(network.parameters[name].free, 0.95 ** (1 + parent.lag), 1)
    return shrunk


def _simulated(network: Network, values: Parameters, rows: Rows, columns: int, rng: np.random.Generator) -> Rows:
    """Return new values in the rows' observed cells. A small table of independent rows is first repeated."""
    copies = 1 if network.grouped else math.ceil(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns) / rows.count)
    starts = (rows.sequence_bounds[:-1] + rows.count * np.arange(copies)[:, None]).ravel()
    bounds = np.append(starts, copies * rows.count) if network.dynamic else None
    rows = rows.take(np.tile(np.arange(rows.count), copies), bounds)
    drawn = dict(_drawn(network, values, rows, rng).columns)
    for groups, names in group_variables(network).items():
        # Any data will do, so each level takes its first row's value, and the other cells stay as they were drawn.
        codes, first = Grouping.of(rows, groups)
        drawn |= {name: drawn[name][..., first[codes]] for name in names if name in rows.columns}
    masked = {name: np.where(is_missing(old), missing_value(old), drawn[name]) for name, old in rows.columns.items()}
    return replace(rows, columns=masked)


def _drawn(network: Network, values: Parameters, inputs: Rows, rng: np.random.Generator) -> Rows:
    try:
        if network.dynamic:
            from bndsl_compiler.exact.dynamic.simulation import simulate_series

            return simulate_series(network, values, len(inputs.sequence_bounds) - 1, 0, rng, inputs=inputs)
        from bndsl_compiler.exact.static.simulation import simulate

        return simulate(network, values, inputs.count, rng, inputs=inputs)
    except Error:
        raise Unchecked("no data sets could be simulated to find the rank of the information") from None
