"""Weighted scores of each row: derivatives of the log density of a node, averaged over the posterior of its family.

With the posterior as the weights they are, by Fisher's identity, the gradient of each row's log likelihood. With signed
weights they are the covariance of the score with an answer, which is the derivative of that answer.

A parameter's scores have the shape (rows, cells, entries), where a cell is a combination of its indexes and the entries
are those of `own_entries`. A table has expected counts in their place, which are its scores times its probabilities.
A score is NaN where the identity fails: at a rate of 0, where a node has no noise or too little to resolve, where a
parameter moves a threshold, and for a parameter within a factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.node_scope import NodeScope, States, case_numbers, component_refs, linear_gaussian
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.blocks import column_of
from bndsl_compiler.exact.static.equations import possible
from bndsl_compiler.exact.static.factors import filled_parents, scope_states
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.plan import JointQuery
from bndsl_compiler.exact.static.slopes import argument_slopes
from bndsl_compiler.ir.distributions import LIKELIHOOD, LINEAR_GAUSSIAN, TABLE
from bndsl_compiler.ir.network import Case, Ref, Term, expression_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters, Structure

SMALL_RATE = 1e-8  # below this, a score is lost to rounding
_LARGEST_MEAN, _LARGEST_STD = 1e7, 1e4  # of a node's terms, in standard deviations of its noise


class Tilt(NamedTuple):
    """Weights that also depend on a Gaussian X, through some f(X). The query's last column is X.

    Each is the posterior times the expectation of a derivative of f, by which Stein's lemma gives E[f(X)·score].
    """

    slope: Floats
    curvature: Floats


class _Part(NamedTuple):
    """The mean, a square root of the covariance, or the covariance with X, of a Gaussian node's family."""

    regressors: Floats  # (*batch, width, 1 + parents), with the constant first
    residuals: Floats  # (*batch, width, size), times the precision of the noise


_Use = tuple[str, tuple[Ref, ...], Floats]  # a parameter, its indexes there, and its scores (*batch, entries)
_Products = Sequence[tuple[Floats, _Part, _Part]]  # a weighted sum of products of parts is a second moment


def family_query(family: NodeScope) -> JointQuery:
    """Return the query whose answer `node_scores` needs."""
    name, discrete = family.variable.name, tuple(ref.name for ref in family.discrete)
    if family.variable.discrete:
        return JointQuery((*discrete, name))
    if family.is_likelihood:
        return JointQuery(discrete)
    own = [(name, component) for component in range(family.variable.size)]
    return JointQuery(discrete, (*map(column_of, family.continuous), *own))


def own_entries(parameter: Parameter) -> tuple[Ints, ...]:
    """Return the entries of one cell that can vary independently, as an array of indexes for each of its own axes."""
    shape = parameter.shape[len(parameter.indexes) :]
    if parameter.structure is Structure.SPHERICAL and parameter.kind.is_variance:
        return (np.zeros(1, dtype=int),) * len(shape)
    if parameter.kind is Kind.VARIANCE and shape:
        return np.triu_indices(shape[0]) if parameter.structure is Structure.FULL else np.diag_indices(shape[0])
    return tuple(np.indices(shape).reshape(len(shape), math.prod(shape)))


@np.errstate(all="ignore")
def node_scores(
    inference: Inference,
    number: int,
    family: NodeScope,
    parameters: Parameters,
    wanted: Container[str],
    weights: Floats,
    tilt: Tilt | None = None,
) -> list[tuple[str, Floats]]:
    """Return the scores of each use of a `wanted` parameter. The `weights` are over the scope of query `number`."""
    plan, rows, network = inference.plan, inference.given, family.network
    states = scope_states(plan.queries[number].discrete, plan.sources[number].scope, network, rows)
    reader = filled_parents(family, Reader(rows)) if family.is_likelihood else Reader(rows)
    needed = possible(states, rows)
    # The gradient is in the weights of the node's linear predictor: (*batch, size, 1 + parents).
    if plan.queries[number].columns:
        products, precision = _gaussian_products(inference, number, family, parameters, states, needed, weights, tilt)
        gradient = _summed(products, lambda left, right: left.residuals.mT @ right.regressors)
    elif family.is_likelihood:
        values = np.array([np.ones(rows.count), *map(reader.cells, family.continuous)]).T[:, None]

    places = {ref: place for place, ref in enumerate(family.continuous, 1)}

    def of_terms(terms: Sequence[Term], gradient: Floats, applies: Flags) -> Iterator[_Use]:
        for term in (term for term in terms if term.coefficient in wanted):
            refs = component_refs(network, term.parent) if term.parent else []
            scores = term.scale * gradient.take([places[ref] for ref in refs] or [0], axis=-1)
            if term.factor is not None:
                scores = scores * reader.evaluate(term.factor, term.span, applies, parameters)[:, None, None]
            yield str(term.coefficient), term.indexes, scores.reshape(*scores.shape[:-2], -1)

    def of_likelihood(case: Case, applies: Flags) -> Iterator[_Use]:
        found = argument_slopes(family, case, parameters, states, reader, applies)
        for argument, slopes in zip(case.distribution.arguments, found, strict=True):
            slopes = np.where(weights[..., None] == 0, 0.0, weights[..., None] * slopes)
            if argument.terms:
                yield from of_terms(argument.terms, slopes[..., None] * values, applies)
            elif argument.parameter in wanted:
                kind = network.parameters[argument.parameter].kind
                if kind in (Kind.POSITIVE, Kind.PROBABILITY):
                    value = parameters[argument.parameter][tuple(states[ref] for ref in argument.indexes)][..., None]
                    slopes = np.where(value < SMALL_RATE, np.nan, slopes)
                    slopes = slopes * value * [0.0, 1.0] if kind is Kind.PROBABILITY else slopes  # as a table's counts
                yield argument.parameter, argument.indexes, slopes

    def uses(case: Case, applies: Flags) -> Iterator[_Use]:
        distribution = case.distribution
        if distribution.role is LIKELIHOOD:
            yield from of_likelihood(case, applies)
        elif distribution.role is LINEAR_GAUSSIAN:
            yield from of_terms(distribution.terms, gradient, applies)
            if (noise := distribution.noise).parameter in wanted:
                scores = noise.scale * _noise_scores(network.parameters[noise.parameter], products, precision)
                if noise.factor is not None:
                    factor = reader.evaluate(noise.factor, case.span, applies, parameters)
                    scores = scores * (factor[:, None] if factor.ndim == 1 else np.nan)
                yield noise.parameter, noise.indexes, scores
        elif distribution.role is TABLE and (table := distribution.table).parameter in wanted:
            own = states[Ref(family.variable.name)][..., None] == np.arange(family.variable.size)
            yield table.parameter, table.indexes, weights[..., None] * (own if distribution.success else own[..., ::-1])

    found = []
    numbers = case_numbers(family, states)
    for place, case in enumerate(family.cases):
        for name in (name for factor in case.distribution.factors for name in expression_parameters(factor)):
            if name in wanted:
                found.append((name, unknown_scores(network.parameters[name], weights.shape[-1])))
        applies = numbers == place
        for name, indexes, scores in uses(case, applies & needed):
            scores = np.where(applies[..., None], scores, 0.0) if len(family.cases) > 1 else scores
            scores = _by_cell(network.parameters[name], [states[ref] for ref in indexes], scores, weights.shape)
            if network.parameters[name].kind is Kind.STD:  # the chain rule from the variance
                scores *= 2 * parameters[name].reshape(scores.shape[1], -1)[:, : scores.shape[2]]
            found.append((name, scores))
    return found


def _gaussian_products(
    inference: Inference,
    number: int,
    family: NodeScope,
    parameters: Parameters,
    states: States,
    needed: Flags,
    weights: Floats,
    tilt: Tilt | None,
) -> tuple[_Products, Floats]:
    """Return the weighted second moments of a Gaussian's family, and the precision of its noise."""
    offset, matrix, noise_sqrt = linear_gaussian(family, parameters, states, Reader(inference.given), needed)
    singular = ~noise_sqrt.any(axis=-2, keepdims=True).all(axis=-1, keepdims=True)
    noise_sqrt = np.where(singular, np.eye(family.variable.size), noise_sqrt)
    units = np.abs(noise_sqrt).max(axis=-1, keepdims=True)
    whitener = np.linalg.inv(noise_sqrt / units) / units.mT
    precision = whitener.mT @ whitener
    stds = precision.diagonal(axis1=-2, axis2=-1)[..., None, :] ** -0.5
    count = len(family.continuous)
    gaussians, system = inference.gaussians(number)

    def part(values: Floats, constant: float, largest: float) -> _Part:
        """`values` has the shape (combinations, rows, width, the query's columns)."""
        values = values.reshape(*(weights.shape[:-1] if len(values) > 1 else ()), *values.shape[1:])
        parents, own = values[..., :count], values[..., count : count + family.variable.size]
        unresolved = np.abs(own) + _times(np.abs(parents), np.abs(matrix)) > largest * stds
        residuals = _times(own - _times(parents, matrix) - constant * offset[..., None, :], precision)
        residuals = np.where(singular | unresolved.any(axis=-1, keepdims=True), np.nan, residuals)
        return _Part(np.concatenate([np.full((*parents.shape[:-1], 1), constant), parents], axis=-1), residuals)

    cov_sqrt = gaussians.cov_sqrt.mT
    cov_sqrt = cov_sqrt[:, system.patterns] if system and cov_sqrt.shape[1] > 1 else cov_sqrt
    mean, spread = part(gaussians.mean.mT[:, :, None], 1.0, _LARGEST_MEAN), part(cov_sqrt, 0.0, _LARGEST_STD)
    products = [(weights, mean, mean), (weights, spread, spread)]
    if tilt:
        cross = part(cov_sqrt[..., -1:].mT @ cov_sqrt, 0.0, math.inf)
        products += [(tilt.slope, cross, mean), (tilt.slope, mean, cross), (tilt.curvature, cross, cross)]
    return products, precision


def _times(vectors: Floats, matrices: Floats) -> Floats:
    """Multiply (*batch, width, j) by (*batch, i, j), in one product where all the rows have the same matrix."""
    if matrices.shape[-3] > 1 or not vectors.size:
        return vectors @ matrices.mT
    product = vectors.reshape(*vectors.shape[:-3], -1, vectors.shape[-1]) @ matrices[..., 0, :, :].mT
    return product.reshape(*product.shape[:-2], *vectors.shape[-3:-1], -1)


def _summed(products: _Products, product: Callable[[_Part, _Part], Floats]) -> Floats:
    return reduce(np.add, (weights[..., None, None] * product(left, right) for weights, left, right in products))


def _noise_scores(parameter: Parameter, products: _Products, precision: Floats) -> Floats:
    """Return the scores of the entries of a covariance, or of the squares of standard deviations."""
    full = parameter.kind is Kind.VARIANCE and parameter.own_axes and parameter.structure is Structure.FULL
    i, j = own_entries(parameter) if full else np.diag_indices(precision.shape[-1])
    squares = _summed(products, lambda a, b: (a.residuals[..., i] * b.residuals[..., j]).sum(axis=-2, keepdims=True))
    scores = (squares[..., 0, :] - products[0][0][..., None] * precision[..., i, j]) * np.where(i == j, 0.5, 1.0)
    single = not parameter.own_axes or parameter.structure is Structure.SPHERICAL
    return scores.sum(axis=-1, keepdims=True) if single else scores


def unknown_scores(parameter: Parameter, rows: int) -> Floats:
    """Return NaN in the shape of a parameter's scores."""
    entries = 2 if parameter.kind is Kind.PROBABILITY else len(own_entries(parameter)[0]) if parameter.own_axes else 1
    return np.full((rows, math.prod(parameter.shape[: len(parameter.indexes)]), entries), np.nan)


def _by_cell(parameter: Parameter, indexes: Sequence[Ints], scores: Floats, batch: tuple[int, ...]) -> Floats:
    """Sum scores, (*batch, entries), into the cells that the `indexes` choose."""
    scores, shape = np.broadcast_to(scores, (*batch, scores.shape[-1])), parameter.shape[: len(indexes)]
    if not indexes:
        return scores.reshape(-1, batch[-1], 1, scores.shape[-1]).sum(axis=0)
    total = np.zeros((batch[-1], math.prod(shape), scores.shape[-1]))
    cells = np.broadcast_to(np.ravel_multi_index(tuple(indexes), shape), batch)
    np.add.at(total, (np.arange(batch[-1]), cells), scores)
    return total
