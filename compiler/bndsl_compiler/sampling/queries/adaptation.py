"""Fits a proposal to the posterior where the exact engine offers none, by the cross-entropy method with tempering.

If one component is not enough, it is split into a mixture, as in population Monte Carlo (Cappé and others, 2008).
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.queries.importance import IMPOSSIBLE_RANK, Batch, ImportanceSampler, ImportanceWeights
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.proposal import NoiseProposal, Proposal

_DRAWS, _MOST_ROUNDS, _FINAL_ROUNDS, _MIXTURE_ROUNDS = 8192, 40, 3, 6
_MOST_WORK = 5e9  # array elements
_LEAST_SHARE, _GOOD_SHARE = 0.1, 0.5  # effective sample sizes, over the number of draws
_FEWEST_KEPT = 50
_NEAREST_SHARE = 0.03  # of the draws, which lead towards a range that too few of them reach
_MOST_COMPONENTS, _DRAWS_FOR_A_DIMENSION = 12, 10
_WIDE_SHARE = 0.1
_PSEUDOCOUNT = 1.0
_PENALTY = 50.0  # the log weight that a draw loses for each contradiction, and for a rank above the lowest


def adapted_proposal(problem: QueryProblem, rng: np.random.Generator) -> Proposal:
    """Move the proposal towards its own weighted draws, round by round, until the weights are even enough."""
    sampler = ImportanceSampler(problem, Proposal())
    free = [name for name in problem.free if name in sampler.upstream and problem.is_discrete(name)]
    size = sum(sampler.numeric.values())
    noise = NoiseProposal(np.zeros((1, size)), np.eye(size)[None]) if sampler.weighs_noise else None
    proposal = Proposal(tilts={name: np.ones((1, problem.free[name])) for name in free}, noise=noise)
    if not (free or noise):
        return proposal
    count = min(_DRAWS, sampler.batch_size)
    untempered = 0  # the rounds whose weights needed no tempering
    for done in range(int(np.clip(_MOST_WORK / (1 + sampler.work(count)), 1, _MOST_ROUNDS))):
        report_progress("adapting the sampler", done / _MOST_ROUNDS)
        batch = Batch(ImportanceSampler(problem, proposal), count, rng)
        relaxed = _relaxed(batch.weights)
        weights, power = _tempered(relaxed)
        if power == 1 and relaxed is batch.weights and relaxed.ranks.min() < IMPOSSIBLE_RANK:
            untempered += 1
        proposal = _refitted(proposal, batch, weights[None], moving=relaxed is not batch.weights)
        if untempered >= (1 if effective_share(weights) > _GOOD_SHARE and done else _FINAL_ROUNDS):
            break
    if noise and (share := _efficiency(batch.weights)) < _GOOD_SHARE:
        proposal = _mixture(problem, proposal, batch, share, rng)
    return _widened(proposal)


def _widened(proposal: Proposal) -> Proposal:
    """Add a wide component with no tilts, for a light mode that was lost. Under rare evidence, the prior misses it."""
    if (noise := proposal.noise) is None:
        return proposal
    wide = np.linalg.cholesky(noise.scales[:1] @ noise.scales[:1].mT + np.eye(noise.means.shape[1]))
    return Proposal(
        tilts={name: np.vstack([tilt, np.ones(tilt.shape[1])]) for name, tilt in proposal.tilts.items()},
        noise=NoiseProposal(np.vstack([noise.means, noise.means[0]]), np.vstack([noise.scales, wide])),
        shares=np.append((1 - _WIDE_SHARE) * proposal.shares, _WIDE_SHARE),
    )


def _mixture(problem: QueryProblem, single: Proposal, batch: Batch, least: float, rng: np.random.Generator) -> Proposal:
    """Return a mixture, if one has an efficiency above the `least`. Its first component covers all the others."""
    weights, noise = _tempered(_relaxed(batch.weights))[0], np.hstack([*batch.noise.values()])
    affordable = int(effective_share(weights) * batch.count) // (_DRAWS_FOR_A_DIMENSION * noise.shape[1])
    if affordable < 2:
        return single
    best = proposal = single
    parts = _clusters(noise, weights, min(affordable, _MOST_COMPONENTS), rng)
    for _ in range(_MIXTURE_ROUNDS):
        proposal = _refitted(proposal, batch, weights * np.vstack([np.ones(batch.count), parts]))
        batch = Batch(ImportanceSampler(problem, proposal), batch.count, rng)
        if (share := _efficiency(batch.weights)) > least:
            best, least = proposal, share
        if share > _GOOD_SHARE:
            break
        weights, parts = _tempered(_relaxed(batch.weights))[0], batch.responsibilities[1:]
        parts = parts / (parts.sum(axis=0) + 1e-300)
    return best


def _clusters(noise: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Assign the draws to centres that are seeded as in k-means++. Return indicators of shape (clusters, draws)."""
    distances: list[Floats] = []
    chances = weights
    while len(distances) < count and chances.any():
        centre = noise[rng.choice(len(noise), p=chances / chances.sum())]
        distances.append(((noise - centre) ** 2).sum(axis=1))
        chances = weights * np.min(distances, axis=0)
    return np.eye(len(distances))[:, np.argmin(distances, axis=0)]


def _efficiency(weights: ImportanceWeights) -> float:
    rank, logs = weights.at_lowest_rank()
    return effective_share(np.exp(logs - logs.max())) if rank < IMPOSSIBLE_RANK else 0.0


def _relaxed(weights: ImportanceWeights) -> ImportanceWeights:
    """Widen the ranges until enough draws lie in them, as the cross-entropy method does for a rare event."""
    if not (level := np.quantile(weights.shortfalls, _NEAREST_SHARE)):
        return weights
    near = (weights.shortfalls > 0) & (weights.shortfalls <= level)
    return weights._replace(ranks=weights.ranks - IMPOSSIBLE_RANK * near)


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


def _refitted(proposal: Proposal, batch: Batch, weights: Floats, moving: bool = False) -> Proposal:
    """Match each component to the frequencies and moments of the draws, under weights of shape (components, draws).

    While the proposal is `moving`, the scatter is taken about its old mean, so that it cannot shrink before it arrives.
    """
    totals = weights.sum(axis=1)
    weights = weights * (totals / ((weights**2).sum(axis=1) + 1e-300))[:, None]  # they sum to the effective size
    sizes = weights.sum(axis=1)[:, None]
    tilts = {}
    for name, tilt in proposal.tilts.items():
        occupied = np.array([np.bincount(batch.values[name], own, tilt.shape[1]) for own in weights])
        proposed = np.matvec(batch.tilted[name], weights if batch.tilted[name].shape[-1] > 1 else sizes)
        tilts[name] = tilt * (occupied + _PSEUDOCOUNT) / (proposed + _PSEUDOCOUNT)
    if (old := proposal.noise) is None:
        return Proposal(tilts=tilts)
    noise = np.hstack([*batch.noise.values()])
    means = (weights @ noise + 1e-9 * old.means) / (sizes + 1e-9)
    offsets = (noise - centre for centre in (old.means if moving else means))
    scatters = np.array([(own * offset.T) @ offset for own, offset in zip(weights, offsets, strict=True)])
    prior_count = 2.0 * noise.shape[1]
    covs = (scatters + prior_count * old.scales @ old.scales.mT) / (sizes[..., None] + prior_count)
    shares = np.append(totals[0] / 8, totals[1:] + totals[0] / 100)
    return Proposal(tilts=tilts, noise=NoiseProposal(means, np.linalg.cholesky(covs)), shares=shares / shares.sum())
