"""Detection of boundary maxima, where a variance is 0. EM only approaches them, so smaller values are tried."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.degenerate.diagnostics import cell_name
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Maximum
from bndsl_compiler.exact.learning.m_step.variances import (
    covariances,
    free_pattern,
    from_covariances,
    is_bounded,
    summed,
)
from bndsl_compiler.exact.learning.source import EStep
from bndsl_compiler.ir.network import case_parameters
from bndsl_compiler.ir.notes import WHOLE, Note
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters, Structure
from bndsl_grammar.diagnostics import Error, listing

_SHRINKAGE = 0.9  # the fraction of a variance that a trial removes


def with_zero_effects(objective: Objective, point: Point) -> tuple[Point, list[Note]]:
    """Set to 0 each variance of a group variable whose maximum is there. Unlike a row's noise, it may be exactly 0."""
    network, notes = objective.maximiser.network, list[Note]()
    cases = [(network.variables[name], case) for name, cases in network.nodes.items() for case in cases]
    others = {name for variable, case in cases if not variable.groups for name in case_parameters(case)}
    for name, cell, part in list(_vanishing(objective, point)):
        matrices = covariances(parameter := network.parameters[name], point.parameters[name]).copy()
        kept = part.diagonal() <= 0.999 * matrices[cell].diagonal()
        if name in others or kept.all():
            continue
        matrices[slice(None) if parameter.tied else cell] *= np.outer(kept, kept)
        values = {**point.parameters, name: from_covariances(parameter, matrices)}
        with suppress(Error):
            trial = Point(objective, values, replace(point.maximum, parameters=values))
            if trial.objective >= point.objective - 1e-9:
                what = f"{'a variance in ' if kept.any() else ''}`{cell_name(parameter, cell)}`"
                text = f"The maximum has {what} at 0, on the boundary: the data shows no such variation between levels."
                point, notes = trial, [*notes, Note(text, {name: WHOLE})]
    return point, notes


def boundary_notes(objective: Objective, point: Point) -> Iterator[Note]:
    found: dict[str, dict[str, str]] = {"at 0": {}, "singular": {}}
    for variance, cell, part in _vanishing(objective, point) if point.vanishing is None else point.vanishing:
        parameter = objective.maximiser.network.parameters[variance]
        whole = covariances(parameter, point.parameters[variance])[cell]
        name, vanishing = cell_name(parameter, cell), part.diagonal() > 0.999 * whole.diagonal()
        if vanishing.any() and not vanishing.all():
            labels = np.array(parameter.own_axes[0].labels)[vanishing]
            start = f"{name[:-1]}, " if name != variance else f"{name}["
            entries = (f"{start}{', '.join([label] * len(parameter.own_axes))}]" for label in labels)
            found["at 0"] |= dict.fromkeys(entries, variance)
        else:
            found["at 0" if vanishing.all() else "singular"][name] = variance
    for where, names in found.items():
        if names:
            yield Note(
                f"The maximum has {listing(list(names))} {where}, on the boundary: the data is fitted best without "
                "that noise, and `learn` stops just short of it. A `prior` or `regularize` keeps a variance above 0.",
                dict.fromkeys(names.values(), WHOLE),
            )


def _vanishing(objective: Objective, point: Point) -> Iterator[tuple[str, int, Floats]]:
    """Yield the parts of covariances that can mostly be removed at no loss."""
    values, e_step = point.parameters, objective.e_step
    threshold = point.statistics.objective - 1e-6 - 1e-12 * abs(point.statistics.objective)
    for parameter, cell, part in _candidates(objective.maximiser, e_step, point.maximum):
        matrices = covariances(parameter, values[parameter.name]).copy()
        matrices[slice(None) if parameter.tied else cell] -= _SHRINKAGE * part
        with suppress(Error, np.linalg.LinAlgError):
            if e_step({**values, parameter.name: from_covariances(parameter, matrices)}).objective >= threshold:
                yield parameter.name, cell, part


def _candidates(maximiser: Maximiser, e_step: EStep, maximum: Maximum) -> Iterator[tuple[Parameter, int, Floats]]:
    """Yield the components of each covariance that an EM step does not restore once they are halved.

    One E step tests all of them.
    """
    kinds, values = (Kind.VARIANCE, Kind.STD), maximum.parameters
    variances = [p for p in maximiser.learned.values() if p.kind in kinds and not is_bounded(p)]
    halved: Parameters = {**values, **{p.name: _halved(p, values[p.name]) for p in variances}}
    try:
        residuals = maximiser.residuals(maximiser.problem(e_step(halved)), halved) if variances else {}
    except (Error, np.linalg.LinAlgError):
        return
    for parameter in variances:
        sums, free = summed(parameter, residuals[parameter.name]), free_pattern(parameter)
        uninformed = covariances(
            parameter, maximum.uninformed.get(parameter.name, np.zeros(parameter.shape, dtype=bool))
        )
        for cell, matrix in enumerate(covariances(parameter, halved[parameter.name])[: 1 if parameter.tied else None]):
            if sums.counts[cell] > 0 and not uninformed[cell].any():
                for part, factor in _parts(parameter, matrix, free[cell], sums.squares[cell] / sums.counts[cell]):
                    # The M step's relative change to this part is less than one row's contribution.
                    if abs(factor - 1) * sums.counts[cell] < 1:
                        yield parameter, cell, 2 * part


def _halved(parameter: Parameter, value: Floats) -> Floats:
    return np.where(parameter.free, from_covariances(parameter, covariances(parameter, value) / 2), value)


def _parts(parameter: Parameter, matrix: Floats, free: np.ndarray, after: Floats) -> Iterator[tuple[Floats, float]]:
    """Decompose the learned part of a covariance into summands, each with the factor by which an M step scales it."""
    if parameter.structure is Structure.SPHERICAL:
        if matrix.any():
            yield matrix, float(after.trace() / matrix.trace())
        return
    for pattern in np.unique(free[free.diagonal()], axis=0):
        block = np.ix_(pattern, pattern)
        with suppress(np.linalg.LinAlgError):  # a variance of exactly 0 has its own note
            if free[block].all():
                cov_sqrt = np.linalg.cholesky(matrix[block])
                factors, vectors = np.linalg.eigh(np.linalg.solve(cov_sqrt, np.linalg.solve(cov_sqrt, after[block]).T))
                for factor, vector in zip(factors, (cov_sqrt @ vectors).T, strict=True):
                    part = np.zeros_like(matrix)
                    part[block] = np.outer(vector, vector)
                    yield part, float(factor)
