"""The gradient of the log likelihood, from the statistics that an E step expects (Fisher's identity)."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.design import by_cell, learned_entries
from bndsl_compiler.exact.learning.maximisation import Maximiser
from bndsl_compiler.exact.learning.statistics import Statistics
from bndsl_compiler.exact.learning.tables import free_states, from_table_rows, table_rows
from bndsl_compiler.exact.learning.variances import Residuals, covariances, free_pattern, summed
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters, Structure


def coordinates(parameter: Parameter) -> Flags:
    """Entries that decide all the others, one for each degree of freedom."""
    chosen = by_cell(parameter, learned_entries(parameter)).copy()
    if parameter.kind is Kind.PROBABILITIES:
        chosen &= chosen.cumsum(axis=1) > 1
    elif parameter.kind is not Kind.COEFFICIENT and chosen.ndim == 3:
        chosen = np.triu(free_pattern(parameter))
    if parameter.structure is Structure.SPHERICAL:
        chosen &= (chosen.reshape(len(chosen), -1).cumsum(axis=1) == 1).reshape(chosen.shape)
    if parameter.tied:
        chosen &= chosen.cumsum(axis=0) == 1
    return chosen.reshape(parameter.shape)


def gradient(
    maximiser: Maximiser, statistics: Statistics, parameters: Parameters
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """At each parameter's `coordinates`: a multiple of the slope, and how large complete rows would make that.

    The maximiser must weigh all its cases.
    """
    problem, unknowns = maximiser.problem(statistics), maximiser.unknowns
    slope, squares = np.zeros(unknowns.count + 1), np.zeros(unknowns.count + 1)
    for part in problem.parts.values():
        if len(part.design.slot_columns):
            (ids, height), (blocks, targets) = part.block_ids(), part.equations(parameters)
            blocks = blocks.reshape(len(ids), height, -1)
            np.add.at(slope, ids, (targets.reshape(len(ids), 1, height) @ blocks)[:, 0])
            np.add.at(squares, ids, (blocks**2).sum(axis=1))
    slopes, sizes = unknowns.spread(slope[:-1]), unknowns.spread(np.sqrt(squares[:-1]))
    residuals = maximiser.residuals(problem, parameters)
    for name, parameter in maximiser.network.parameters.items():
        if name not in slopes and parameter.free.any():
            if parameter.kind in (Kind.PROBABILITIES, Kind.CHANCE):
                slopes[name], sizes[name] = _of_table(
                    parameter, parameters[name], problem.counts.get(name, np.zeros(1))
                )
            else:
                slopes[name], sizes[name] = _of_variance(
                    parameter, parameters[name], summed(parameter, residuals[name])
                )
    return slopes, sizes


def _of_table(parameter: Parameter, value: Floats, counts: Floats) -> tuple[Floats, Floats]:
    free = free_states(parameter)
    counts = (counts.sum(axis=0, keepdims=True) if parameter.tied else counts) * free
    shares = table_rows(parameter, value) * free
    expected = np.nan_to_num(shares / shares.sum(axis=1, keepdims=True)) * counts.sum(axis=1, keepdims=True)
    return from_table_rows(parameter, counts - expected), from_table_rows(parameter, np.sqrt(expected))


def _of_variance(parameter: Parameter, value: Floats, residuals: Residuals) -> tuple[Floats, Floats]:
    matrices, counts = covariances(parameter, value), residuals.counts[:, None, None]
    units = np.sqrt(matrices.diagonal(axis1=1, axis2=2))
    scale = np.where((scale := units[:, :, None] * units[:, None, :]) > 0, scale, np.inf)
    inverse = np.linalg.pinv(np.nan_to_num(matrices / scale), hermitian=True)
    slopes = inverse @ (residuals.squares / scale) @ inverse - counts * inverse
    if parameter.structure is Structure.SPHERICAL:
        slopes = slopes.trace(axis1=1, axis2=2)[:, None, None] + np.zeros_like(slopes)
    roots = np.sqrt(inverse.diagonal(axis1=1, axis2=2))
    both = np.stack([slopes, np.sqrt(counts) * roots[:, :, None] * roots[:, None, :]])
    both = both if len(parameter.own_axes) == 2 else both.diagonal(axis1=2, axis2=3)
    return both[0].reshape(parameter.shape), both[1].reshape(parameter.shape)
