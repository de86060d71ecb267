"""Fast clusterings that initialise EM. Features have shape (features, rows).

Each tries several random seedings side by side and keeps the best. Errors are rounded, so that a change of units cannot
break a tie differently.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

_SUBSAMPLE_ROWS = 2000
_MIXTURE_TRIES, _MIXTURE_STEPS = 8, 25
_PRIOR_SQUARES = 0.03  # added to the sums of squares of each cluster, in standardised units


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
    best = distances.min(axis=1).mean(axis=1).round(9).argmin()
    return _squared_distances(centres[best], features).argmin(axis=0)


def mixture_clusters(features: Floats, regressors: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return each row's cluster in a mixture of Gaussian regressions, by the best of several short runs of EM.

    Unlike k-means, it finds clusters that differ in shape, spread or slope. A weak prior keeps any from collapsing.
    """
    columns = np.concatenate([np.ones((1, features.shape[1])), regressors, features])
    points, own = columns[:, _subsample(features, count, rng)[: max(600, 8 * count * len(columns))]], -len(features)
    products, size = (points[:, None] * points).reshape(-1, points.shape[1]), len(columns)
    seeds = _k_means_plus_plus(points, count, rng, _MIXTURE_TRIES, 2)
    shares = 1.0 * (_squared_distances(seeds, points).argmin(axis=1)[:, None] == np.arange(count)[:, None])
    if len(regressors):  # half of the tries start from regressions through a few random rows
        shares[::2] = rng.random(shares[::2].shape) < (size + 1) / points.shape[1]
    logliks = np.full(_MIXTURE_TRIES, -np.inf)
    for step in range(_MIXTURE_STEPS):
        moments = (shares @ products.T).reshape(-1, count, size, size) + _PRIOR_SQUARES * np.eye(size)
        sizes = moments[..., :1, :1]
        whiten = np.linalg.inv(np.linalg.cholesky(moments / sizes))[..., own:, :]
        offsets = np.log(sizes[..., 0]) + np.log(whiten[..., own:].diagonal(0, 2, 3)).sum(axis=2, keepdims=True)
        logs = offsets - (whiten.mT @ whiten).reshape(-1, count, size**2) @ products / 2
        peaks = logs.max(axis=1, keepdims=True)
        totals = (shares := np.exp(np.maximum(logs - peaks, -50))).sum(axis=1, keepdims=True)
        shares /= totals
        before, logliks = logliks, (np.log(totals) + peaks).sum(axis=(1, 2)).round(6)
        if step > 1 and (logliks + 30 * (logliks - before)).max() < logliks.max() + 1:
            break
    best = logliks.argmax()
    return np.asarray((offsets[best] - ((whiten[best] @ columns) ** 2).sum(axis=1) / 2).round(9).argmax(axis=0))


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
