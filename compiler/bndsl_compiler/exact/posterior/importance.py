"""Adaptive importance sampling with Pareto-smoothed weights, and the integral of the density by bridge sampling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.posterior.diagnostics import effective_size, log_sum, pareto_smoothed, pareto_threshold
from bndsl_compiler.exact.posterior.mode import Target
from bndsl_compiler.exact.posterior.proposals import Guard, Guarded, Proposal
from bndsl_compiler.exact.posterior.summaries import weighted_sizes
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import report_progress

_PILOT, _MOST_PILOTS, _MOST_COMPONENTS = 512, 12, 6
_GOOD, _POOR = 0.6, 0.04  # effective draws for each draw: enough to stop adapting, and too few to go on
_LOWERED = 0.07  # from the first of those, after each pilot
_GAUSSIAN = 0.75  # the efficiency of a Laplace approximation that needs no scouts
_WIDTHS, _SCOUTED, _MOST_SCOUTED = (1.7, 3.0), 3, 20  # of the scouts; for so many pilots, and so many coordinates
_MOST_FAILURES = 3  # of proposals whose pilots were good
_POWER, _TEMPERED = 0.3, 6  # of the density that a guard is fitted to, and the pilots for that
_CALL = 2048  # points between reports of progress


class Sample(NamedTuple):
    points: Floats  # (draws, size)
    weights: Floats
    diagnostics: Mapping[str, float]
    log_integral: tuple[float, float] | None = None  # with its standard error
    chains: int = 0


class _Weighed(NamedTuple):
    points: Floats
    logs: Floats  # of the density
    ratios: Floats  # the logs of its ratios to the proposal

    @property
    def efficiency(self) -> float:
        return float(np.nan_to_num(np.exp(2 * log_sum(self.ratios) - log_sum(2 * self.ratios)) / len(self.ratios)))


def importance_sample(
    target: Target, proposal: Proposal, wanted: int, wary: bool, rng: np.random.Generator, guard: Guard | None = None
) -> tuple[Sample | None, Proposal]:
    """Return the sample, or None if no proposal is good enough; and the best proposal.

    A proposal's own draws cannot show a shoulder that it misses. So if the posterior is not nearly Gaussian, or there
    is reason to be `wary`, wider copies of the proposal scout for one, and it is judged on all the draws so far.
    A `guard` gives a share of the final draws.
    """
    size, history = proposal.centres.shape[1], list[tuple[Proposal, _Weighed]]()
    best, failures, count = (proposal, 0.0), 0, _PILOT * (1 + size // 12)
    for number in range(_MOST_PILOTS):
        found = _weighed(target, proposal, count, rng)
        if number < _SCOUTED and size <= _MOST_SCOUTED and (wary or number or found.efficiency < _GAUSSIAN):
            for scout in (Proposal(proposal.shares, proposal.centres, width * proposal.bases) for width in _WIDTHS):
                history.append((scout, _weighed(target, scout, _PILOT, rng)))
        points, logs, weights = _pooled([*history, (proposal, found)])
        ratios = np.where(weights > 0, np.exp(logs - proposal.log_density(points) - log_sum(found.ratios)), 0.0)
        efficiency = float(np.nan_to_num(np.minimum(found.efficiency, 1 / (count * (weights @ ratios)))))
        # The bar falls until a proposal that is no worse than those before it clears it.
        if efficiency > max(_GOOD - _LOWERED * number, _POOR, 0.7 * best[1]):
            if guard:
                guarded = Guarded(proposal, guard)
                first = _weighed(target, guarded, count, rng)
                sample = _extended(target, guarded, first, wanted, wanted / efficiency, rng)[1]
            else:
                found, sample = _extended(target, proposal, found, wanted, wanted / efficiency, rng)
            if sample:
                return sample, proposal
            failures += 1
        history.append((proposal, found))
        best = max(best, (proposal, min(efficiency, found.efficiency)), key=lambda pair: pair[1])
        if failures == _MOST_FAILURES or (number > 3 and best[1] < _POOR * min(size / 20, 1)):
            break
        proposal = _adapted(history)
    return None, best[0]


def defensive(target: Target, proposal: Proposal, box: Floats, rng: np.random.Generator) -> Guard | None:
    """Return a proposal for a power of the density, in which shoulders and tails are large.

    It is fitted within a `box` (2, size). There is none if that power is nearly Gaussian too, or has many coordinates.
    """
    if proposal.centres.shape[1] > _MOST_SCOUTED:
        return None
    proposal, history = Proposal(proposal.shares, proposal.centres, proposal.bases / _POWER**0.5), []
    for number in range(_TEMPERED):
        points, logs, _ = _weighed(target, proposal, 2 * _PILOT, rng)
        logs = np.where(Guard(proposal, box).holds(points), _POWER * logs, -np.inf)
        found = _Weighed(points, logs, logs - proposal.log_density(points))
        if found.efficiency > _GOOD:
            if not number:
                return None
            break
        history.append((proposal, found))
        proposal = _adapted(history)
    return Guard(proposal, box, float(Guard(proposal, box).holds(proposal.draw(16 * _PILOT, rng)).mean()))


def bridged(target: Target, proposal: Proposal, sample: Sample, rng: np.random.Generator) -> tuple[float, float]:
    """Return the log of the integral and its error, from chains (Meng and Wong, 1996; Frühwirth-Schnatter, 2004).

    The first half of each chain fits the proposal, and the second half is one side of the bridge.
    """
    chains, size = sample.points.reshape(sample.chains, -1, sample.points.shape[1]), sample.points.shape[1]
    early, late = (half.reshape(-1, size) for half in np.array_split(chains, 2, axis=1))
    for _ in range(2):
        proposal = proposal.refitted(early, np.full(len(early), 1 / len(early)))
    ours, theirs = target(late) - proposal.log_density(late), _weighed(target, proposal, len(late), rng).ratios
    total = float(np.median(ours))
    for _ in range(200):
        above, below = 1 / (1 + np.exp(total - theirs)), 1 / (1 + np.exp(ours - total))
        total += (change := float(np.log(above.mean() / below.mean())))
        if not abs(change) > 1e-8:
            break
    effective = effective_size(below.reshape(1, sample.chains, -1))[0]
    return total, math.sqrt(above.var() / above.mean() ** 2 / len(above) + below.var() / below.mean() ** 2 / effective)


def _extended(
    target: Target, proposal: Proposal | Guarded, found: _Weighed, wanted: int, fewest: float, rng: np.random.Generator
) -> tuple[_Weighed, Sample | None]:
    """Draw until every coordinate has this effective size, unless the weights turn out to be too uneven."""
    while (efficiency := found.efficiency) > _POOR and (count := len(found.points)) * _POOR < max(wanted, _PILOT):
        logs, (shape,) = pareto_smoothed(found.ratios[None])
        size = weighted_sizes(found.points.T, weights := np.exp(logs[0])).min()
        size = min(size, wanted * count / fewest)
        if size >= wanted and shape < pareto_threshold(count):
            total = float(log_sum(found.ratios)) - math.log(count), math.sqrt((1 / efficiency - 1) / count)
            diagnostics, kept = {"pareto_k": float(shape), "efficiency": efficiency}, weights > 1e-12 / count
            return found, Sample(found.points[kept], weights[kept] / weights[kept].sum(), diagnostics, total)
        if size >= max(wanted, 4 * _PILOT):
            break
        more = count * min(1.06 * wanted / size - 1, 4) if size < wanted else count
        later = _weighed(target, proposal, 128 * math.ceil(more / 128), rng, count)
        found = _Weighed(*map(np.concatenate, zip(found, later, strict=True)))
    return found, None


def _pooled(history: Sequence[tuple[Proposal, _Weighed]]) -> tuple[Floats, Floats, Floats]:
    """Return all the draws, their log densities, and their weights under the mixture (Cornuet and others, 2012)."""
    points, logs, _ = map(np.concatenate, zip(*(own for _, own in history), strict=True))
    mixture = log_sum(np.column_stack([one.log_density(points) + math.log(len(own.points)) for one, own in history]))
    return points, logs, np.nan_to_num(np.exp(logs - mixture - log_sum(logs - mixture)))


def _adapted(history: Sequence[tuple[Proposal, _Weighed]]) -> Proposal:
    """Fit the last proposal to all the draws so far, and perhaps add a component where it falls shortest."""
    (proposal, _), (points, logs, weights) = history[-1], _pooled(history)
    if not weights.any():
        return Proposal(proposal.shares, proposal.centres, proposal.bases / 10)
    components, size = proposal.centres.shape
    while 1 / (weights @ weights) < min(3 * size + 10, (weights > 0).sum() / 2):  # tempered, to move by steps
        weights = weights**0.7 / (weights**0.7).sum()
    proposal = proposal.refitted(points, weights)
    if components == _MOST_COMPONENTS or 1 / (weights @ weights) < (components + 1) * size * (size + 3):
        return proposal
    shortest = points[(np.log(weights) + logs - proposal.log_density(points)).argmax()]
    return proposal.extended(shortest).refitted(points, weights)


def _weighed(
    target: Target, proposal: Proposal | Guarded, count: int, rng: np.random.Generator, done: int = 0
) -> _Weighed:
    points, logs, step = proposal.draw(count, rng), np.empty(count), min(_CALL, 32 * 2 ** target.width.bit_length())
    for start in range(0, count, step):
        report_progress("importance sampling", (done + start) / (done + count) if done else None)
        some = points[start : start + step]
        logs[start : start + step] = np.where(target.labelled(some), target(some), -np.inf)
    return _Weighed(points, logs, logs - proposal.log_density(points))
