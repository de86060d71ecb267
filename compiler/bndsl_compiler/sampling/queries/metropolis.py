"""The independence Metropolis-Hastings sampler (Tierney, 1994). Its proposals are made and weighed in advance."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.queries.adaptation import effective_share
from bndsl_compiler.sampling.queries.importance import IMPOSSIBLE_RANK, ImportanceSampler, ImportanceWeights
from bndsl_compiler.sampling.unchecked import Unchecked

# By variable: states of the shape (chains, draws), or values of the shape (chains, draws, components).
Draws = Mapping[str, NDArray[Any]]

CHAINS, DRAWS = 128, 250

_WARM_UP, _ADAPTED_WARM_UP = 20, 150  # the exact posterior's proposals are accepted seven times in eight
_FEWEST_CHAINS = 16
_MOST_WORK = 3e10  # array elements
_MOST_BYTES = 256 * 2**20  # of draws, past which a run is not doubled
_UNRESOLVED = -1e14  # a log weight whose rounding error is as large as the tolerance on a probability


class Run(NamedTuple):
    draws: Draws
    length: int  # of each chain
    log_evidence: Floats  # (chains,): the log of the mean weight, plus each chain's relative deviation from it
    efficiency: float  # the effective share of the proposals, which is near 1 where the chains mix at once


def runs(sampler: ImportanceSampler, rng: np.random.Generator, draws: int | None = None) -> Iterator[Run]:
    """Yield a run, then extend it to twice the length while that is affordable. Raise `Unchecked` if there is none."""
    if sampler.work(CHAINS * DRAWS) > _MOST_WORK:
        raise Unchecked(f"the {len(sampler.problem.network.nodes):,} nodes that matter would take too long to sample")
    warm_up = _ADAPTED_WARM_UP if sampler.proposal.tilts or sampler.proposal.noise else _WARM_UP
    length = draws or DRAWS
    variables = (sampler.problem.network.variables[name] for name in sampler.problem.names)
    if 2 * CHAINS * (warm_up + length) * sum(1 if v.discrete else 8 * v.size for v in variables) > memory_limit():
        raise Unchecked("the draws of so many targets would take more memory than `--memory` allows")
    proposals, weights = _propose(sampler, warm_up + length, rng)
    visited: Ints = np.arange(CHAINS)[None]
    while True:
        visited = _extended(visited, weights, rng)
        run = _kept(sampler, proposals, weights, visited[warm_up:])
        yield run
        size = sum(column.nbytes for column in run.draws.values())
        if sampler.work(2 * CHAINS * length) > _MOST_WORK or size > _MOST_BYTES:
            return
        more, more_weights = _propose(sampler, length, rng)
        proposals = {name: np.concatenate([column, more[name]]) for name, column in proposals.items()}
        weights = ImportanceWeights.joined([weights, more_weights])
        length *= 2


def _propose(sampler: ImportanceSampler, steps: int, rng: np.random.Generator) -> tuple[Draws, ImportanceWeights]:
    """Return the proposals of all chains, one step after another along the first axis."""
    columns: dict[str, list[NDArray[Any]]] = {name: [] for name in sampler.problem.names}
    weights, done = [], 0
    for batch in sampler.batches(steps * CHAINS, rng):
        done += batch.count
        report_progress("sampling", done / (steps * CHAINS))
        weights.append(batch.weights)
        for name, parts in columns.items():
            parts.append(batch.column(name))
    return {name: np.concatenate(parts) for name, parts in columns.items()}, ImportanceWeights.joined(weights)


def _extended(visited: Ints, weights: ImportanceWeights, rng: np.random.Generator) -> Ints:
    """Accept or reject each further proposal. `visited` numbers the proposal that each chain holds at each step."""
    ranks, logs = weights.ranks, weights.logs
    numbers = np.arange(len(ranks)).reshape(-1, CHAINS)[len(visited) :]
    thresholds = logs[numbers] + rng.exponential(size=numbers.shape)
    steps = list(visited)
    for new, rank, threshold in zip(numbers, ranks[numbers], thresholds, strict=True):
        old = steps[-1]
        accepted = np.where(rank == ranks[old], threshold >= logs[old], rank < ranks[old])
        steps.append(np.where(accepted, new, old))
    return np.array(steps)


def _kept(sampler: ImportanceSampler, proposals: Draws, weights: ImportanceWeights, visited: Ints) -> Run:
    """Leave out the chains that began above the lowest rank, since they had not reached the posterior's support."""
    best, logs = weights.at_lowest_rank()
    in_support = weights.ranks[visited[0]] == best
    if best >= IMPOSSIBLE_RANK or in_support.sum() < _FEWEST_CHAINS:
        raise Unchecked("the sampler found too few draws that fit the evidence")
    if not logs.max() > _UNRESOLVED and any(map(sampler.problem.is_discrete, sampler.problem.free)):
        raise Unchecked("the sampler loses its precision on evidence so far from the model's means")
    relative = np.exp(logs - logs.max())
    index = visited.T[in_support]
    draws = {name: column[index] for name, column in proposals.items()}
    log_evidence = logs.max() + _log_mean_weight(relative, weights.controls, in_support)
    return Run(draws, len(visited), log_evidence, effective_share(relative))


def _log_mean_weight(weights: Floats, controls: Floats, kept: Flags) -> Floats:
    """Return the log of the mean weight, plus each kept chain's relative deviation from it, to first order.

    Dividing by the mean of the controls removes all variance if the informed proposal is the posterior, and leaves
    the estimate consistent if it is not.
    """
    tops, bottoms = (array.reshape(-1, CHAINS).mean(axis=0) for array in (weights, controls))
    errors = (tops / tops.mean() - bottoms / bottoms.mean())[kept]
    return np.log(tops.mean() / bottoms.mean()) + errors - errors.mean()
