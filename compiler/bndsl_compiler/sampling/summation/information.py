"""Mutual information in a static network's posterior, in bits.

Sums over states and the information between jointly Gaussian variables are exact. A mixture is integrated by
randomised quasi-Monte Carlo, with equally many points from each component, so that no small or narrow one is missed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtri, rel_entr

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.summands import CHUNK_CELLS, POINT_MASS
from bndsl_compiler.sampling.summation.conditionals import is_known
from bndsl_compiler.sampling.summation.inference import Posterior, in_batches, require_possible
from bndsl_compiler.sampling.summation.linear import Gaussians, Triangular
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.unchecked import Unchecked

REPLICATES = 16
_POINTS = 1024  # from each component, in each replicate
_WORK = 2**22  # densities in each replicate, past which there are fewer points
_MOST_COMPONENTS = 8192


class Information(NamedTuple):
    bits: float  # infinite where a continuous variable would be determined exactly
    se: float = 0.0
    dimensions: int = 0  # of the integral, or 0 where the result is exact


def mutual_information(
    query: Query, about: Target, candidates: Sequence[Target], rng: np.random.Generator
) -> dict[str, Information]:
    """Return the information that each candidate holds on `about`, by the candidate's label."""
    variables = query.network.variables
    found = {target.label: Information(0.0) for target in candidates}
    if others := [target.label for target in (about, *candidates) if target.name in query.network.non_gaussian]:
        raise Unchecked(f"`{others[0]}` is neither discrete nor Gaussian")
    candidates = [target for target in candidates if not is_known(query.known, target.name)]
    if variables[about.name].discrete:
        return found | _given_each_state(query, about, candidates, rng)
    for target in candidates:
        if variables[target.name].discrete:
            found[target.label] = _given_each_state(query, target, [about], rng)[about.label]
    numeric = [target for target in candidates if not variables[target.name].discrete]
    for batch, posterior in in_batches(numeric, lambda batch: Posterior(query, [about, *batch], together=True)):
        require_possible(posterior.log_evidence[0])
        size = len(about.labels(variables[about.name]))
        found |= {target.label: _between_numbers(*posterior.mixture([about, target]), size, rng) for target in batch}
    return found


def _given_each_state(
    query: Query, discrete: Target, targets: Sequence[Target], rng: np.random.Generator
) -> dict[str, Information]:
    by_state = query.given({discrete.name: np.arange(query.network.variables[discrete.name].size)})
    found = {}
    for batch, posterior in in_batches(targets, partial(Posterior, by_state)):
        require_possible(posterior.log_evidence.max())
        probs = np.exp(posterior.log_evidence - posterior.log_evidence.max())[:, None]
        probs /= probs.sum()
        for target in batch:
            if query.network.variables[target.name].discrete:
                joint = probs * posterior.expectation(target)
                found[target.label] = Information(float(_divergences(joint, probs).sum()))
            else:
                weights, parts = posterior.mixture([target])
                found[target.label] = _state_and_number(probs * weights, parts, rng)
    return found


def _divergences(joint: Floats, probs: Floats) -> Floats:
    """Return, for each column of `joint`, its sum times the divergence of its proportions from `probs`."""
    total = joint.sum(0)
    return total * rel_entr(joint / np.where(total > 0, total, 1), probs).sum(0) / math.log(2)


def _state_and_number(joint: Floats, parts: Gaussians, rng: np.random.Generator) -> Information:
    joint, parts = _distinct(joint, parts)
    if joint.shape[1] == 1:
        return Information(0.0)
    components, probs = Triangular(parts), joint.sum(1, keepdims=True)

    def integrand(points: Floats) -> Floats:
        return _divergences(joint @ _shares(_log_densities(components, points)), probs)

    return _integral(components, integrand, rng)


def _between_numbers(weights: Floats, parts: Gaussians, size: int, rng: np.random.Generator) -> Information:
    """Return the information between the first `size` components of a mixture and the rest."""
    [weights], parts = _distinct(weights, parts)
    spans = slice(None), slice(size), slice(size, None)
    both, *apart = (Triangular(Gaussians(*(array[:, span] for array in parts))) for span in spans)

    def integrand(points: Floats) -> Floats:
        logs = [_log_densities(own, points[:, span]) for own, span in zip((both, *apart), spans, strict=True)]
        joint, one, other = (logsumexp(own + np.log(weights)[:, None], axis=0) for own in logs)
        # A point mass in the joint distribution that neither marginal has makes the information infinite.
        ratio = np.where(joint - one - other > POINT_MASS / 2, np.inf, joint - one - other)
        return weights @ _shares(logs[0]) * ratio / math.log(2)

    if len(weights) == 1:  # the log ratio of Gaussian densities has its expected value at their mean
        return Information(float(integrand(parts.mean)[0]))
    return _integral(both, integrand, rng)


def _distinct(weights: Floats, parts: Gaussians) -> tuple[Floats, Gaussians]:
    """Merge equal components, and drop those of weight 0. Return weights (rows, components), and the components."""
    rows, columns = np.nonzero(weights)
    parts = Gaussians(*(array[rows, columns] for array in parts))
    keys = np.hstack([parts.mean, Triangular(parts).root.reshape(len(rows), -1)])
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    merged = np.zeros((len(weights), len(firsts)))
    np.add.at(merged, (rows, groups), weights[rows, columns])
    return merged, Gaussians(*(array[firsts] for array in parts))


def _log_densities(components: Triangular, points: Floats) -> Floats:
    logs, point_masses = components.log_densities(points)
    return logs + POINT_MASS * point_masses


def _shares(logs: Floats) -> Floats:
    """Return each component's density over the sum of all, which is the density that the points come from."""
    densities = np.exp(logs - logs.max(0))
    return densities / densities.sum(0)


def _integral(components: Triangular, integrand: Callable[[Floats], Floats], rng: np.random.Generator) -> Information:
    mean, root = components.mean, components.root
    count, size = mean.shape
    if count > _MOST_COMPONENTS:
        raise Unchecked(f"a mixture of {count:,} Gaussians would take too long to integrate")
    length = int(np.clip(_WORK // (count**2 * size), 1, _POINTS * size))
    # An evenly spaced coordinate, and then a Kronecker sequence in powers of the generalised golden ratio.
    ratio = np.roots([1, *[0] * (size - 2), -1, -1]).real.max()
    lattice = np.arange(length)[:, None] * np.append(1 / length, ratio ** -np.arange(1.0, size))
    estimates = []
    for _ in range(REPLICATES):
        uniforms = 1 - abs(2 * ((lattice + rng.random((count, 1, size))) % 1) - 1)  # folded, to make it periodic
        points = (mean[:, None] + ndtri(uniforms.clip(1e-16, 1 - 1e-16)) @ root.mT).reshape(-1, size)
        chunks = np.array_split(points, 1 + points.size * count // CHUNK_CELLS)
        estimates.append(sum(integrand(chunk).sum() for chunk in chunks) / length)
    if math.inf in estimates:
        return Information(math.inf)
    return Information(float(np.mean(estimates)), float(np.std(estimates, ddof=1)) / math.sqrt(REPLICATES), size)
