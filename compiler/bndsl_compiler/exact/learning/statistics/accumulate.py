"""Turns the posterior of a node and its parents into expected sufficient statistics.

The static E step, the dynamic E step and complete rows all end here. A complete row is a posterior with one state.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.statistics.layout import Key, Layout
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.exact.node_scope import States, argument_multiplier, censored
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, TABLE
from bndsl_compiler.ir.network import Case, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind


class ContinuousPosterior(NamedTuple):
    """The moments of `layout.continuous` given each combination of states, as `Statistics.add_gaussian` takes them."""

    mean: Floats
    cov: Floats | None = None
    cov_sum: Floats | None = None


def is_counted(layout: Layout) -> bool:
    """Return whether the case's statistics are counts, which can be summed over the rows beforehand."""
    return layout.case.distribution.role is TABLE


def accumulate(
    statistics: Statistics,
    key: Key,
    layout: Layout,
    reader: Reader,
    weights: Floats,
    states: States,
    continuous: ContinuousPosterior | None = None,
) -> None:
    """Add some rows to the statistics of one case.

    `weights` (*combinations, rows) is each row's frequency times the posterior probability that the case applies and
    the discrete variables have these `states`, which broadcast against it. Without `continuous`, the rows give those.
    """
    if layout.case.distribution.family == "Within":  # it has no parameter, and only the engine can score it
        statistics.log_factors = math.nan
        return
    cells: Ints = np.zeros(1, dtype=int)
    for ref, size in zip(layout.scope, layout.shape, strict=True):
        cells = cells * size + states[ref]
    combinations, weights = weights.shape[:-1], weights.reshape(-1, weights.shape[-1])
    cells = _flattened(cells, combinations)
    if is_counted(layout):
        if cells.shape[1] == 1:  # the same in every row
            weights = weights.sum(axis=1)
        counts = np.bincount(cells.ravel(), weights.ravel(), layout.cell_count)
        statistics.add_counts(key, counts.astype(float).reshape(layout.shape))
        return
    values = (reader.evaluate(factor, layout.case.span, weights > 0) for factor in layout.factors)
    factors = [np.broadcast_to(value, reader.count) for value in values]
    mean, cov, cov_sum = continuous or ContinuousPosterior(
        np.array([reader.cells(ref) for ref in layout.continuous]).reshape(1, -1, reader.count)
    )
    if layout.case.distribution.role is not LIKELIHOOD:
        statistics.add_gaussian(
            key, layout, weights, mean, cov, cells=_squeezed(cells), factors=factors, cov_sum=cov_sum
        )
        return
    distribution, own = layout.case.distribution, Ref(key[0])
    if distribution.family == "Bernoulli" and len(weights) == 1:
        response = np.equal(states[own].ravel(), distribution.success, out=np.empty((1, *weights.shape)))
    elif distribution.family == "Ordinal":
        response = np.broadcast_to(_flattened(states[own], combinations), weights.shape)[:, None].astype(float)
    elif distribution.family in ("Cat", "Bernoulli"):
        cells, weights, response = _by_own_state(cells, _flattened(states[own], combinations), layout.size, weights)
        response = response if distribution.family == "Cat" else response[:, distribution.success, None]
    else:
        response = reader.cells(own)[None]
    multipliers, silent = _multipliers(layout.case, reader, weights)
    if silent is not None:
        weights, statistics.log_factors = np.where(silent, 0.0, weights), math.nan
    sides = np.zeros((min(len(distribution.censoring), 1), *weights.shape), dtype=np.int8)
    if distribution.censoring:
        above, below = (_flattened(np.atleast_1d(flags), combinations) for flags in censored(layout.case, states))
        sides[0] = np.where(above, 1, np.where(below, -1, 0))
    cells = _squeezed(cells)
    statistics.add_likelihood(key, layout, weights, response, mean[0], multipliers, sides, cells=cells, factors=factors)


def _multipliers(case: Case, reader: Reader, weights: Floats) -> tuple[Floats, Flags | None]:
    """Return the multipliers of the arguments that have a factor, and flags for any rows that a 0 makes certain.

    No parameter bears on those, as where a count has no exposure.
    """
    found, silent = [], None
    signatures = FAMILIES[case.distribution.family].arguments
    for number, (argument, signature) in enumerate(zip(case.distribution.arguments, signatures, strict=True)):
        if argument.factor is None and argument.scale:
            continue
        multiplier = argument_multiplier(case, reader, needed := weights > 0, number=number)
        if argument.factor is not None:
            found.append(np.broadcast_to(multiplier, reader.count))
        if signature.constraint is not Kind.COEFFICIENT and (zero := (multiplier == 0) & needed).any():
            silent = zero if silent is None else silent | zero
    return np.array(found).reshape(len(found), reader.count), silent


def _flattened(states: NDArray[Any], combinations: tuple[int, ...]) -> NDArray[Any]:
    """Return the states with the shape (combinations, rows or 1)."""
    if states.shape[:-1] != combinations:
        states = np.broadcast_to(states, (*combinations, states.shape[-1]))
    return states.reshape(-1, states.shape[-1])


def _squeezed(cells: Ints) -> Ints:
    return cells[:, 0] if cells.shape[1] == 1 else cells


def _by_own_state(cells: Ints, own: Ints, size: int, weights: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the distinct cells of a discrete node, their weights, and the share of each of its own states."""
    count = weights.shape[1]
    if len(cells) == 1:
        return cells, weights, np.equal(own, np.arange(size)[:, None], out=np.empty((1, size, count)))
    _, first, groups = np.unique(cells[:, 0], return_index=True, return_inverse=True)
    places = (groups[:, None] * size + own) * count + np.arange(count)
    sums = np.bincount(places.ravel(), weights.ravel(), len(first) * size * count)
    by_state = sums.astype(float, copy=False).reshape(-1, size, count)
    totals = by_state.sum(axis=1)
    return cells[first], totals, by_state / np.where(totals > 0, totals, 1.0)[:, None]
