"""Evaluates sums of terms, and linear Gaussian nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt, is_covariance
from bndsl_compiler.exact.node_scope.scope import (
    NodeScope,
    States,
    by_case,
    component_refs,
    indexed,
    term_columns,
)
from bndsl_compiler.exact.reading import NO_INPUTS, Reader
from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.network import Argument, Case, Network, Ref, Term
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters


class LinearGaussian(NamedTuple):
    """A linear Gaussian: node = offset + weights · continuous parents + cov_sqrt · standard normal noise."""

    offset: Floats  # (*batch, size)
    weights: Floats  # (*batch, size, len(scope.continuous))
    cov_sqrt: Floats  # (*batch, size, size), as from `covariance_sqrt`


def linear_gaussian(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader = NO_INPUTS, needed: Flags | bool = True
) -> LinearGaussian:
    """Return a Gaussian node's distribution. Arithmetic on inputs is checked only where it is `needed`."""
    network, size = scope.network, scope.variable.size

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats, ...]:
        mean, noise = case.distribution.terms, case.distribution.noise
        cov_sqrt = indexed(noise_cov_sqrts(network, noise, size, parameters), noise.indexes, states)
        if noise.factor is not None:
            root = noise_factor_sqrt(case, parameters, reader, applies)
            cov_sqrt = cov_sqrt * root if root.shape[-1] == 1 else root @ cov_sqrt
        return *linear_terms(network, mean, size, scope.continuous, parameters, states, reader, applies), cov_sqrt

    return LinearGaussian(*by_case(scope, states, needed, of_case, (1, 2, 2)))


def noise_cov_sqrts(network: Network, noise: Argument, size: int, parameters: Parameters) -> Floats:
    """Return a square root of the covariance, (*indexes, size, size), with its scale but without its factor."""
    values = parameters[noise.parameter]
    indexes = values.shape[: len(noise.indexes)]
    if values.ndim == len(indexes) + 2:
        sqrts = covariance_sqrt(values)
    else:
        stds = np.abs(values) if network.parameters[noise.parameter].kind is Kind.STD else np.sqrt(values)
        sqrts = stds.reshape(*indexes, 1, 1) if size == 1 else stds.reshape(*indexes, -1, 1) * _identity(size)
    return sqrts if noise.scale == 1 else noise.scale**0.5 * sqrts


def noise_factor_sqrt(case: Case, parameters: Parameters, reader: Reader, needed: Flags | bool) -> Floats:
    """Return a square root of the factor of a Gaussian's covariance: (rows, 1, 1), or (rows, size, size)."""
    factor = case.distribution.noise.factor
    assert factor is not None
    values = reader.evaluate(factor, case.span, needed, parameters)
    if values.ndim == 1:
        return np.sqrt(reader.non_negative(values, factor, case.span, needed, "variance"))[:, None, None]
    matrices = np.moveaxis(values, -1, 0)
    proper = is_covariance(matrices)
    if (wrong := ~proper & needed).any():
        raise reader.diagnostic(factor, wrong, "this covariance is not symmetric and positive semidefinite", case.span)
    return covariance_sqrt(np.where(proper[:, None, None], matrices, 0.0))


def linear_predictor(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool,
    number: int = 0,
) -> Floats:
    """Return the sum of an argument's terms, (*batch, size), with its continuous parents read from the rows."""
    network, argument = scope.network, case.distribution.arguments[number]
    size = 1 if scope.variable.discrete and argument.link is not Link.SOFTMAX else scope.variable.size
    columns = term_columns(network, argument.terms)
    total, weights = linear_terms(network, argument.terms, size, columns, parameters, states, reader, needed)
    if weights.ndim > 3 and weights.shape[-3] == 1 and len(columns) > 2:  # a batch whose rows share their weights
        return total + (weights[..., 0, :, :] @ np.array([reader.cells(ref) for ref in columns])).mT
    for column, ref in enumerate(columns):
        total = total + weights[..., column] * reader.cells(ref)[:, None]
    return total


def linear_terms(
    network: Network,
    terms: Sequence[Term],
    size: int,
    columns: Sequence[Ref],
    parameters: Parameters,
    states: States,
    reader: Reader = NO_INPUTS,
    needed: Flags | bool = True,
) -> tuple[Floats, Floats]:
    """Return a sum of terms as an offset (*batch, size) and weights on the columns (*batch, size, columns)."""
    offset, weights = np.zeros((1, size)), np.zeros((1, size, len(columns)))
    places = {ref: place for place, ref in enumerate(columns)}
    for term in terms:
        own = [places[ref] for ref in component_refs(network, term.parent)] if term.parent else []
        coefficient = term_coefficient(term, size, len(own) or 1, parameters, states)
        if term.factor is not None:
            coefficient = coefficient * reader.evaluate(term.factor, term.span, needed, parameters)[:, None, None]
        if not own:
            offset = offset + coefficient[..., 0]
            continue
        if coefficient.shape[:-2] != weights.shape[:-2]:
            weights = weights + np.zeros((*coefficient.shape[:-1], 1))
        weights[..., own] += coefficient
    return offset, weights


def term_coefficient(term: Term, size: int, width: int, parameters: Parameters, states: States) -> Floats:
    """Return a term's matrix, (*batch, size, width), with its scale but without its factor. It must not be changed."""
    if term.coefficient is None:
        coefficient = (_identity(size) if width == size else np.ones((size, width)))[None]
    else:
        values = parameters[term.coefficient]
        coefficient = indexed(values.reshape(*values.shape[: len(term.indexes)], size, width), term.indexes, states)
    return coefficient if term.scale == 1 else term.scale * coefficient


@lru_cache(maxsize=16)
def _identity(size: int) -> Floats:
    return np.broadcast_to(np.eye(size), (size, size))  # which is read-only
