"""The forward algorithm, as a `scan` that sums out past discrete states and marginalises past Gaussians.

It is the HMM forward algorithm if the state is discrete, and a Kalman filter if it is continuous. A switching model
keeps one Gaussian for each history of discrete states, or resamples the histories as a Rao-Blackwellised particle
filter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.sampling.series.conditionals import StepConditional, StepModel
from bndsl_compiler.sampling.series.kalman import Branch, kalman_step
from bndsl_compiler.sampling.series.packing import SeriesRow
from bndsl_compiler.sampling.series.subnetworks import Subnetwork, TimedVariable
from bndsl_compiler.sampling.series.weights import Weights, survival_probs
from bndsl_compiler.sampling.summands import IMPOSSIBLE, Arrays

_FEW_HISTORIES = 32  # up to here, comparing all pairs is faster than a binary search


class FilteredMixture(NamedTuple):
    """The filtered distribution, a mixture of Gaussians. Each array starts with the axes (states, histories)."""

    weights: Weights
    mean: Any
    cov_sqrt: Any


class StepRecord(NamedTuple):
    """One row's record for smoothing. Arrays start with the axes (outgoing states, branches that lead to them)."""

    branches: Branch  # whose weights include the past
    destinations: Array  # the history that each branch went into
    shares: Array  # its share of that history
    probs: Array  # (states, histories): of the new belief


@dataclass(frozen=True)
class BranchOrder:
    """Orders branches by their outgoing states, then by the dropped states, and then by their history."""

    subnet: Subnetwork
    maximised: Collection[str] = ()  # their dropped states come first

    def grouped(self, array: Array) -> Array:
        """Rearrange the axes (states, histories, choices) into (outgoing states, branches)."""
        sizes, order = self._axes()
        own = array.shape[3:]
        apart = array.reshape(*sizes, math.prod(own)).transpose(*order, len(order))
        return apart.reshape(len(array), self.subnet.branches // len(array), *own)

    def ungrouped(self, array: Array) -> Array:
        """Rearrange the axes (outgoing states, branches) into (states, histories, choices)."""
        sizes, order = self._axes()
        own, histories = array.shape[2:], self.subnet.histories
        apart = array.reshape(*(sizes[axis] for axis in order), math.prod(own))
        back = apart.transpose(*np.argsort(order).tolist(), len(order))
        return back.reshape(len(array), histories, array.shape[1] // histories, *own)

    def _axes(self) -> tuple[list[int], list[int]]:
        subnet = self.subnet
        axes: list[TimedVariable | None] = [*subnet.states, None, *subnet.choices]
        dropped = sorted(subnet.dropped, key=lambda timed: timed.name not in self.maximised)
        order = [axes.index(timed) for timed in (*(timed.source for timed in subnet.states), *dropped, None)]
        return [*subnet.sizes(subnet.states), subnet.histories, *subnet.sizes(subnet.choices)], order


def forward(
    step_model: StepModel,
    values: Arrays,
    penalties: Arrays,
    rows: SeriesRow,
    belief: FilteredMixture,
    uniforms: Array | None = None,
    maximised: Collection[str] = (),
    best: Array | bool = False,
) -> tuple[FilteredMixture, tuple[Array, StepRecord]]:
    """Advance the belief over the rows. Return it with each row's term of the log likelihood, and its record.

    If `best`, the variables in `maximised` are maximised over, as in the Viterbi algorithm. A subnetwork that resamples
    needs one uniform variate for each row.
    """
    subnet, start = step_model.subnet, initial_belief(step_model.subnet)
    grouping = BranchOrder(subnet, maximised)

    def branches_from(belief: FilteredMixture, row: SeriesRow, steps: StepConditional) -> Branch:
        cells, is_observed = step_model.evidence(row)
        states, choices = steps.log_prob.shape

        def along(step: StepConditional, mean: Array, cov_sqrt: Array) -> Branch:
            return kalman_step(subnet, step, cells, is_observed, mean, cov_sqrt)

        of_history = _mapped(along, choices, (0, None, None))
        of_state = _mapped(of_history, subnet.histories, (None, 0, 0))
        return _mapped(of_state, states, (0, 0, 0))(steps, belief.mean, belief.cov_sqrt)

    def prepare(row: SeriesRow) -> StepConditional | Branch:
        """Compute all that does not depend on the belief, so that the sequential loop has little left to do."""
        steps = step_model.conditionals(values, penalties, row)
        return steps if subnet.continuous else branches_from(start, row, steps)

    def advance(
        belief: FilteredMixture, now: tuple[SeriesRow, Array | None, StepConditional | Branch]
    ) -> tuple[FilteredMixture, tuple[Array, StepRecord]]:
        row, uniform, prepared = now
        belief = jax.tree.map(partial(jnp.where, row.step == 1), start, belief)
        branches = prepared if isinstance(prepared, Branch) else branches_from(belief, row, prepared)
        logs, densities = (weights[..., None] for weights in belief.weights)
        branches = branches._replace(log_weight=logs + branches.log_weight, densities=densities + branches.densities)
        belief, loglik, record = _reduced(grouping, jax.tree.map(grouping.grouped, branches), row.merges, uniform, best)
        return belief, (loglik, record)

    each = rows, uniforms, jax.vmap(prepare)(rows)
    if subnet.states or subnet.continuous:
        return jax.lax.scan(advance, belief, each)
    return belief, jax.vmap(partial(advance, belief))(each)[1]


def initial_belief(subnet: Subnetwork) -> FilteredMixture:
    """Return the initial belief. Lagged variables take their first state, which nothing reads; others are uniform."""
    sizes, count = subnet.sizes(subnet.states), sum(subnet.sizes(subnet.continuous))
    logs = np.full((*sizes, subnet.histories), IMPOSSIBLE)
    even = -sum(math.log(size) for timed, size in zip(subnet.states, sizes, strict=True) if timed.step)
    logs[(*(0 if timed.lag else slice(None) for timed in subnet.states), 0)] = even
    shape = math.prod(sizes), subnet.histories
    weights = Weights(logs.reshape(shape), np.zeros(shape, int))
    return FilteredMixture(weights, np.zeros((*shape, count)), np.zeros((*shape, count, count)))


def _reduced(
    grouping: BranchOrder, branches: Branch, merges: Array, uniform: Array | None, best: Array | bool
) -> tuple[FilteredMixture, Array, StepRecord]:
    """Reduce the branches to the next belief, and return it with its log normaliser and the step's record."""
    subnet = grouping.subnet
    weights = Weights(branches.log_weight, branches.densities)
    reduction = _merged(grouping, weights, best)
    if subnet.histories > 1:
        reduction = jax.tree.map(partial(jnp.where, merges), reduction, _resampled(subnet, weights, uniform))
    kept, picks, destinations, shares = reduction
    total, probs = Weights(*(array.ravel() for array in kept)).pooled(best=best)
    densities = jnp.where(kept.possible, kept.densities - total.densities, 0)
    mean, cov_sqrt = (_picked(array, picks) for array in (branches.mean, branches.cov_sqrt))
    belief = FilteredMixture(Weights(kept.logs - total.logs, densities), mean, cov_sqrt)
    return belief, total.logs, StepRecord(branches, destinations, shares, probs.reshape(picks.shape))


def _merged(grouping: BranchOrder, weights: Weights, best: Array | bool) -> tuple[Weights, Array, Array, Array]:
    """Merge all branches into the first history. Their Gaussians are equal, so this is exact."""
    subnet = grouping.subnet
    total, shares = weights.pooled()
    if grouping.maximised:
        summed = math.prod(subnet.sizes(timed for timed in subnet.dropped if timed.name not in grouping.maximised))
        alike = Weights(*(array.reshape(len(array), -1, summed) for array in weights))
        total = alike.pooled()[0].pooled(best=best)[0]
    first = np.arange(subnet.histories) == 0
    kept = Weights(jnp.where(first, total.logs[:, None], IMPOSSIBLE), first * total.densities[:, None])
    return kept, first * shares.argmax(-1)[:, None], jnp.zeros(shares.shape, int), shares


def _resampled(subnet: Subnetwork, weights: Weights, uniform: Array | None) -> tuple[Weights, Array, Array, Array]:
    """Make each possible branch a history or, if there are too many, resample them systematically."""
    probs = survival_probs(weights, subnet.histories) if subnet.resamples else weights.possible.astype(float)
    counts = jnp.floor(probs.cumsum(-1) + (0 if uniform is None else uniform)).astype(int)
    counts = jnp.minimum(jax.lax.cummax(counts, axis=1) if subnet.resamples else counts, subnet.histories)
    ranks = np.arange(1, subnet.histories + 1)
    search = partial(jnp.searchsorted, method="compare_all" if subnet.histories <= _FEW_HISTORIES else "scan")
    picks = jnp.minimum(jax.vmap(search, (0, None))(counts, ranks), counts.shape[1] - 1).astype(int)
    logs = _picked(weights.logs - jnp.log(jnp.where(probs > 0, probs, 1)), picks)
    kept = Weights(jnp.where(ranks <= counts[:, -1:], logs, IMPOSSIBLE), _picked(weights.densities, picks))
    return kept, picks, jnp.maximum(counts - 1, 0), (jnp.diff(counts, prepend=0) > 0).astype(float)


def _mapped(function: Callable[..., Branch], count: int, axes: tuple[int | None, ...]) -> Callable[..., Branch]:
    """Apply `jax.vmap`, except that over a single item only the axes change, which is far quicker to trace."""

    def of_one(*arguments: Any) -> Branch:
        pairs = zip(arguments, axes, strict=True)
        own = (whole if axis is None else jax.tree.map(lambda array: array[0], whole) for whole, axis in pairs)
        return jax.tree.map(lambda array: array[None], function(*own))

    return of_one if count == 1 else jax.vmap(function, axes)


def _picked(array: Array, picks: Array) -> Array:
    return array if array.shape[1] == 1 else jax.vmap(lambda branches, own: branches[own])(array, picks)
