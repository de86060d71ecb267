"""The log prior: what priors and `regularize` add to the log likelihood to make the objective."""

from __future__ import annotations

import math
from typing import assert_never

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import by_cell, learned_entries
from bndsl_compiler.exact.learning.m_step.tables import free_states, pseudo_counts, table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances, free_pattern, pseudo_rows
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters, Structure

_log_gamma = np.vectorize(math.lgamma, otypes=[float])


def log_prior(network: Network, parameters: Parameters) -> float:
    """Return the log prior density of the learned parameters, with the entropic terms. Tied cells count once."""
    total = 0.0
    for name, parameter in network.parameters.items():
        if (parameter.prior or (parameter.regularizer and parameter.regularizer.entropic)) and parameter.any_free:
            match parameter.kind:
                case Kind.COEFFICIENT:
                    cells = _normal(parameter, parameters[name])
                case Kind.PROBABILITIES | Kind.PROBABILITY:
                    cells = _dirichlet(parameter, parameters[name])
                case Kind.VARIANCE | Kind.STD:
                    cells = _variance(parameter, parameters[name])
                case Kind.POSITIVE:
                    continue  # the checker allows it no prior
                case _:
                    assert_never(parameter.kind)
            total += float(np.nansum(cells[:1] if parameter.tied else cells))
    return total


def _normal(parameter: Parameter, value: Floats) -> Floats:
    assert parameter.prior
    mean, variance = parameter.prior.arguments
    densities = -(np.log(2 * math.pi * variance) + (value - mean) ** 2 / variance) / 2
    return by_cell(parameter, np.where(learned_entries(parameter), densities, 0.0))


def _dirichlet(parameter: Parameter, value: Floats) -> Floats:
    added, free = pseudo_counts(parameter), free_states(parameter)
    constant = _log_gamma(np.maximum(((added + 1) * free).sum(axis=1), 1)) - _log_gamma(added + 1).sum(axis=1)
    return constant + (added * np.log(np.where(added > 0, table_rows(parameter, value), 1.0))).sum(axis=1)


def _variance(parameter: Parameter, value: Floats) -> Floats:
    counts, squares = pseudo_rows(parameter)
    learned = np.asarray(free_pattern(parameter).any(axis=2))
    size = learned.shape[1]
    matrices = np.where(learned[:, :, None] & learned[:, None, :], covariances(parameter, value), np.eye(size))
    try:
        pivots = np.linalg.cholesky(matrices).diagonal(axis1=1, axis2=2)
    except np.linalg.LinAlgError:
        return np.array([-np.inf])
    traces = np.linalg.solve(matrices, squares).diagonal(axis1=1, axis2=2)
    cells = -((counts * np.log(pivots) + traces / 2) * learned).sum(axis=1)
    if not (prior := parameter.prior):
        return cells
    if prior.family == "InvWishart":
        half = prior.arguments[0].reshape(-1) / 2
        gammas = size * (size - 1) / 4 * math.log(math.pi) + _log_gamma(half[:, None] - np.arange(size) / 2).sum(axis=1)
        constant = half * np.linalg.slogdet(prior.arguments[1].reshape(squares.shape) / 2)[1] - gammas
        return cells + constant * learned.any(axis=1)
    arguments = [by_cell(parameter, argument) for argument in prior.arguments]
    shape, scale = (a.diagonal(axis1=1, axis2=2) if a.ndim == 3 else a.reshape(len(a), -1) for a in arguments)
    constants = (shape * np.log(scale) - _log_gamma(shape)) * learned
    return cells + constants.sum(axis=1) / (size if parameter.structure is Structure.SPHERICAL else 1)
