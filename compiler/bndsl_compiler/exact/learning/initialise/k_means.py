"""K-means clustering, of features of shape (features, rows).

Several seedings run side by side. Errors are rounded, so that a change of units cannot break a tie differently.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

_SUBSAMPLE_ROWS = 2000


def k_means(features: Floats, count: int, rng: np.random.Generator, thorough: bool) -> Ints:
    """Return each row's cluster, by Lloyd's algorithm from k-means++ seeds.

    If `thorough`, it is the best of three runs. Otherwise it is two iterations, which gives more varied starts.
    """
    points = features[:, rng.permutation(features.shape[1])[: max(_SUBSAMPLE_ROWS, 20 * count)]]
    tries, candidates, iterations = (3, 4, 10) if thorough else (1, 1, 2)
    centres = k_means_plus_plus(points, count, rng, tries, candidates)
    for _ in range(iterations):
        distances = squared_distances(centres, points)
        members = distances.argmin(axis=1)[:, None] == np.arange(count)[:, None]
        sizes = members.sum(axis=2, keepdims=True)
        before = centres
        centres = np.where(sizes > 0, members @ points.T / np.maximum(sizes, 1), centres)
        if (centres == before).all():
            break
    best = distances.min(axis=1).mean(axis=1).round(9).argmin()
    return squared_distances(centres[best], features).argmin(axis=0)


def k_means_plus_plus(points: Floats, count: int, rng: np.random.Generator, tries: int, candidates: int) -> Floats:
    """Choose centres of shape (tries, count, features), by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    A point is sampled with probability proportional to its squared distance from the nearest centre so far.
    """
    each = np.arange(tries)
    seeds = [rng.integers(points.shape[1], size=tries)]
    nearest = squared_distances(points.T[seeds[0]], points)[:, None]
    for _ in range(count - 1):
        cumulative = nearest.cumsum(axis=2)
        sampled = (cumulative >= rng.random((tries, candidates, 1)) * cumulative[..., -1:]).argmax(axis=2)
        trials = np.minimum(nearest, squared_distances(points.T[sampled], points))
        best = trials.sum(axis=2).round(6).argmin(axis=1)
        seeds.append(sampled[each, best])
        nearest = trials[each, best, None]
    return points.T[np.transpose(seeds)]


def squared_distances(centres: Floats, points: Floats) -> Floats:
    """Return shape (..., rows), for centres of shape (..., features)."""
    squares = (centres**2).sum(axis=-1, keepdims=True) - 2 * centres @ points + (points**2).sum(axis=0)
    return np.maximum(squares, 0).round(9)
