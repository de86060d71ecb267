"""Turns the posterior of a node and its parents into expected sufficient statistics.

The static E step, the dynamic E step and complete rows all end here. A complete row is a posterior with one state.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.statistics.layout import Key, Layout
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.exact.node_scope import States, argument_multiplier
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LIKELIHOOD, TABLE, Link
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Floats, Ints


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
    if layout.case.distribution.role is LIKELIHOOD:
        offset = np.zeros((0, reader.count))
        if layout.case.distribution.link is Link.SOFTMAX:
            own = _flattened(states[Ref(key[0])], combinations)
            cells, weights, response = _by_own_state(cells, own, layout.size, weights)
        else:
            response = reader.cells(Ref(key[0]))[None]
            if (multiplier := argument_multiplier(layout.case, reader, weights > 0)).size > 1 or multiplier[0] != 1:
                offset = np.broadcast_to(np.log(np.where(multiplier > 0, multiplier, 1.0)), (1, reader.count))
                if (silent := (multiplier == 0) & (weights > 0)).any():  # no parameter bears on these rows
                    weights, statistics.log_factors = np.where(silent, 0.0, weights), math.nan
        cells = _squeezed(cells)
        statistics.add_likelihood(key, layout, weights, response, mean[0], offset, cells=cells, factors=factors)
    else:
        statistics.add_gaussian(
            key, layout, weights, mean, cov, cells=_squeezed(cells), factors=factors, cov_sum=cov_sum
        )


def _flattened(states: Ints, combinations: tuple[int, ...]) -> Ints:
    """Return the states with the shape (combinations, rows or 1)."""
    if states.shape[:-1] != combinations:
        states = np.broadcast_to(states, (*combinations, states.shape[-1]))
    return states.reshape(-1, states.shape[-1])


def _squeezed(cells: Ints) -> Ints:
    return cells[:, 0] if cells.shape[1] == 1 else cells


def _by_own_state(cells: Ints, own: Ints, size: int, weights: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the distinct cells of a softmax node, their weights, and the share of each of its own states."""
    count = weights.shape[1]
    if len(cells) == 1:
        return cells, weights, np.equal(own, np.arange(size)[:, None], out=np.empty((1, size, count)))
    _, first, groups = np.unique(cells[:, 0], return_index=True, return_inverse=True)
    places = (groups[:, None] * size + own) * count + np.arange(count)
    sums = np.bincount(places.ravel(), weights.ravel(), len(first) * size * count)
    by_state = sums.astype(float, copy=False).reshape(-1, size, count)
    totals = by_state.sum(axis=1)
    return cells[first], totals, by_state / np.where(totals > 0, totals, 1.0)[:, None]
