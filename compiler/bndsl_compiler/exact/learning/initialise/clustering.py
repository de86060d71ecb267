"""Fast clusterings that initialise EM. Features have shape (features, rows).

Each tries several random seedings side by side and keeps the best. Errors are rounded, so that a change of units cannot
break a tie differently.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

_SUBSAMPLE_ROWS = 2000


def residuals(features: Floats, regressors: Floats) -> Floats:
    """Return the residuals of a least-squares regression of the features on centred regressors."""
    if not len(regressors):
        return features
    weights = np.linalg.lstsq(regressors @ regressors.T, regressors @ features.T, rcond=1e-10)[0]
    return features - weights.T @ regressors


def k_means(features: Floats, count: int, rng: np.random.Generator, thorough: bool) -> Ints:
    """Return each row's cluster, by Lloyd's algorithm from k-means++ seeds.

    If `thorough`, it is the best of three runs. Otherwise it is two iterations, which gives more varied starts.
    """
    points = features[:, _subsample(features, count, rng)]
    centres = _k_means_plus_plus(points, count, rng, *((3, 4) if thorough else (1, 1)))
    for _ in range(10 if thorough else 2):
        distances = _squared_distances(centres, points)
        members = distances.argmin(axis=1)[:, None] == np.arange(count)[:, None]
        sizes, before = members.sum(axis=2, keepdims=True), centres
        centres = np.where(sizes > 0, members @ points.T / np.maximum(sizes, 1), centres)
        if (centres == before).all():
            break
    return _squared_distances(centres[_best_try(distances)], features).argmin(axis=0)


def k_regressions(features: Floats, regressors: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return each row's cluster, by clusterwise linear regression. Each regression starts from a few random rows."""
    design = np.concatenate([np.ones((1, features.shape[1])), regressors])
    chosen = _subsample(features, count, rng)
    inputs, outputs = design[:, chosen], features[:, chosen]
    members = rng.random((5, count, len(chosen))).argsort(axis=2) <= len(design)
    for _ in range(8):
        weighted = members[:, :, None] * inputs
        fits = np.linalg.solve(weighted @ inputs.T + 1e-3 * np.eye(len(design)), weighted @ outputs.T).mT
        errors = _squared_errors(fits, inputs, outputs)
        members = errors.argmin(axis=1)[:, None] == np.arange(count)[:, None]
    return _squared_errors(fits[_best_try(errors)], design, features).argmin(axis=0)


def _best_try(errors: Floats) -> int:
    """Return the try whose clusters fit best, from errors of shape (tries, clusters, rows)."""
    return int(errors.min(axis=1).mean(axis=1).round(9).argmin())


def _squared_errors(fits: Floats, inputs: Floats, outputs: Floats) -> Floats:
    return np.asarray(((outputs - fits @ inputs) ** 2).sum(axis=-2).round(9))


def _subsample(features: Floats, count: int, rng: np.random.Generator) -> Ints:
    return rng.permutation(features.shape[1])[: max(_SUBSAMPLE_ROWS, 20 * count)]


def _squared_distances(centres: Floats, points: Floats) -> Floats:
    """Return shape (..., rows), for centres of shape (..., features)."""
    squares = (centres**2).sum(axis=-1, keepdims=True) - 2 * centres @ points + (points**2).sum(axis=0)
    return np.maximum(squares, 0).round(9)


def _k_means_plus_plus(points: Floats, count: int, rng: np.random.Generator, tries: int, candidates: int) -> Floats:
    """Choose centres of shape (tries, count, features), by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    A point is sampled with probability proportional to its squared distance from the nearest centre so far.
    """
    seeds, each = [rng.integers(points.shape[1], size=tries)], np.arange(tries)
    nearest = _squared_distances(points.T[seeds[0]], points)[:, None]
    for _ in range(count - 1):
        cumulative = nearest.cumsum(axis=2)
        sampled = (cumulative >= rng.random((tries, candidates, 1)) * cumulative[..., -1:]).argmax(axis=2)
        trials = np.minimum(nearest, _squared_distances(points.T[sampled], points))
        best = trials.sum(axis=2).round(6).argmin(axis=1)
        seeds.append(sampled[each, best])
        nearest = trials[each, best, None]
    return points.T[np.transpose(seeds)]
