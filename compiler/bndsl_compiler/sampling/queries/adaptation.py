"""Fits a proposal to the posterior where the exact engine offers none, by the cross-entropy method with tempering."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.queries.importance import IMPOSSIBLE_RANK, Batch, ImportanceSampler, ImportanceWeights
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.proposal import NoiseProposal, Proposal

_DRAWS, _MOST_ROUNDS, _FINAL_ROUNDS = 8192, 40, 3
_MOST_WORK = 5e9  # array elements
_LEAST_SHARE, _GOOD_SHARE = 0.1, 0.5  # effective sample sizes, over the number of draws
_FEWEST_KEPT = 50
_PSEUDOCOUNT = 1.0
_PENALTY = 50.0  # the log weight that a draw loses for each contradiction, and for a rank above the lowest


def adapted_proposal(problem: QueryProblem, rng: np.random.Generator) -> Proposal:
    """Move the proposal towards its own weighted draws, round by round, until the weights are even enough."""
    sampler = ImportanceSampler(problem, Proposal())
    free = [name for name in problem.free if name in sampler.upstream and problem.is_discrete(name)]
    size = sum(sampler.numeric.values())
    noise = NoiseProposal(np.zeros(size), np.eye(size)) if sampler.needs_provisional else None
    proposal = Proposal(tilts={name: np.ones(problem.free[name]) for name in free}, noise=noise)
    if not (free or noise):
        return proposal
    count = min(_DRAWS, sampler.batch_size)
    untempered = 0  # the rounds whose weights needed no tempering
    for done in range(int(min(_MOST_ROUNDS, _MOST_WORK / (1 + sampler.work(count))))):
        report_progress("adapting the sampler", done / _MOST_ROUNDS)
        batch = Batch(ImportanceSampler(problem, proposal), count, rng)
        weights, power = _tempered(batch.weights)
        if power == 1 and batch.weights.ranks.min() < IMPOSSIBLE_RANK:
            untempered += 1
        proposal = _refitted(proposal, batch, weights * effective_share(weights) * count / weights.sum())
        if untempered >= (1 if effective_share(weights) > _GOOD_SHARE and done else _FINAL_ROUNDS):
            break
    return proposal


def effective_share(weights: Floats) -> float:
    """Return Kish's effective sample size, over the number of draws."""
    return float(weights.mean() ** 2 / (weights**2).mean())


def _tempered(weights: ImportanceWeights) -> tuple[Floats, float]:
    """Raise the weights to the highest power, up to 1, that leaves enough useful draws. Return them and that power.

    Draws of a higher rank count only while there are too few of the lowest, and so lead towards the evidence.
    """
    excess = weights.ranks - weights.ranks.min()
    kept = excess <= np.sort(excess)[:_FEWEST_KEPT][-1]
    logs = np.where(excess > 0, np.minimum(weights.logs, weights.logs[excess == 0].max()), weights.logs)
    logs = np.where(kept, logs - _PENALTY * (excess // IMPOSSIBLE_RANK + (excess > 0)), -np.inf)
    logs = logs - logs.max()
    power = 1.0
    while effective_share(np.exp(power * logs)) < min(_LEAST_SHARE, kept.mean() / 2):
        power *= 0.7
    return np.exp(power * logs), power


def _refitted(proposal: Proposal, batch: Batch, weights: Floats) -> Proposal:
    """Match the weighted draws' frequencies and moments. The weights sum to the effective sample size."""
    tilts = {}
    for name, tilt in proposal.tilts.items():
        probs = batch.tilted[name]
        occupied = np.bincount(batch.values[name], weights, len(tilt))
        proposed = probs @ weights if probs.shape[1] > 1 else probs[:, 0] * weights.sum()
        tilts[name] = tilt * (occupied + _PSEUDOCOUNT) / (proposed + _PSEUDOCOUNT)
    if (old := proposal.noise) is None:
        return Proposal(tilts=tilts)
    noise = np.hstack([*batch.noise.values()])
    mean = weights @ noise / weights.sum()
    prior_count = 2.0 * noise.shape[1]
    scatter = (weights * (noise - mean).T) @ (noise - mean) + prior_count * old.cov_sqrt @ old.cov_sqrt.T
    return Proposal(tilts=tilts, noise=NoiseProposal(mean, np.linalg.cholesky(scatter / (weights.sum() + prior_count))))
