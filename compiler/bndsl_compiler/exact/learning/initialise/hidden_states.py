"""Imputation of hidden discrete variables, by clustering their children in one of several ways."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.initialise.features import Draft, residuals, standardised
from bndsl_compiler.exact.learning.initialise.k_means import k_means
from bndsl_compiler.exact.learning.initialise.mixture import mixture_clusters
from bndsl_compiler.ir.network import Variable, case_refs
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.rows import is_missing

_MAX_MIXTURE_COLUMNS = 16


def clusters(draft: Draft, variable: Variable, count: int, attempt: int, among: Flags | None = None) -> Ints:
    """Cluster the rows `among`, in another way at each attempt. The other rows get arbitrary clusters."""
    rng, chosen = draft.rng, slice(None) if among is None else among
    features, earlier, others = draft.groups(variable)
    found = np.zeros(draft.rows.count, dtype=int)
    if variable.groups and attempt % 3 < 2 and len(profiles := residuals(draft.profiles(variable), earlier)):
        profiles = standardised(profiles) * rng.uniform(0.2, 1, (len(profiles), 1)) if attempt else profiles
        found[chosen] = k_means(profiles[:, chosen], count, rng, thorough=attempt < 2)
        return draft.shared(variable, found)
    attempt //= 3 if variable.groups else 1
    if among is not None:
        features, earlier, others = (_centred_among(part, among) for part in (features, earlier, others))
    features = residuals(features, earlier)
    ways = _ways(draft, variable, len(features), len(others))
    way = ways[attempt % len(ways)]
    features = _transformed(draft, variable, way, features, others)
    if smoothed := variable.dynamic and way in ("level", "spread", "moments"):
        features = _moving_average(features, int(rng.integers(6 if way == "spread" else 2, 16)))
    if way == "mixture":
        found[chosen] = mixture_clusters(features[:, chosen], others[:, chosen], count, rng)
    else:
        features = draft.shared(variable, features)[:, chosen]
        found[chosen] = k_means(features, count, rng, thorough=smoothed or (way == "location" and attempt < 3))
    return draft.shared(variable, found)


def matched_to_labels(clusters: Ints, labels: Ints, size: int, rng: np.random.Generator) -> Ints:
    """Keep the observed labels, and elsewhere use the clusters, each matched greedily to a label."""
    observed, names = ~is_missing(labels), np.full(size, -1)
    pairs, counts = np.unique(np.stack([clusters[observed], labels[observed]], axis=1), axis=0, return_counts=True)
    for cluster, label in pairs[np.argsort(-counts, kind="stable")]:
        if names[cluster] < 0 and label not in names:
            names[cluster] = label
    names[names < 0] = rng.permutation(np.setdiff1d(np.arange(size), names))
    return np.where(observed, labels, names[clusters])


def _ways(draft: Draft, variable: Variable, features: int, regressors: int) -> list[str]:
    """Return the ways of clustering that suit a variable, the most promising first."""
    network, children = draft.network, draft.children[variable.name]
    gaussian = not any(network.variables[name].discrete or name in network.non_gaussian for name in children)
    mixture = ["mixture"] if features + regressors <= _MAX_MIXTURE_COLUMNS and (gaussian or regressors) else []
    # A Gaussian mixture of regressions may take the ends of another family's range for its clusters.
    slopes = ["slopes"] if regressors and not network.non_gaussian.keys().isdisjoint(children) else []
    if not variable.dynamic:
        return [
            *mixture,
            *slopes,
            *mixture,
            "location",
            "projection",
            "moments",
            "parents",
            *mixture,
            "whitened",
            "moments",
        ]
    first = ["location", *slopes, *(mixture if regressors else []), *(["spread"] if gaussian else [])]
    return [*first, "level", "moments", "projection", "parents", *mixture, "level", "whitened", "moments"]


def _transformed(draft: Draft, variable: Variable, way: str, features: Floats, regressors: Floats) -> Floats:
    """Return features in which the states differ in location, if they differ in this way."""
    rng = draft.rng
    if way == "parents":
        parents = (ref for case in draft.network.nodes[variable.name] for ref in case_refs(case))
        return np.concatenate([features * rng.uniform(0, 1), regressors, draft.features(parents)])
    if way == "projection":
        return rng.standard_normal((max(1, len(features) // 2), len(features))) @ features
    if way == "whitened":
        variances, directions = np.linalg.eigh(features @ features.T / features.shape[1])
        return (directions / np.sqrt(np.maximum(variances, 1e-3))) @ directions.T @ features
    if way == "spread":
        return np.abs(residuals(features, regressors))
    if way in ("moments", "slopes"):
        features = residuals(features, regressors)
        products = (features[:4, None] * regressors[:4]).reshape(-1, features.shape[1])
        parts = features, 1.5 * np.abs(features), np.sign(products) * np.sqrt(np.abs(products))
        return parts[2] if way == "slopes" else np.concatenate([part * rng.uniform(0.2, 1) for part in parts])
    return features


def _centred_among(features: Floats, among: Flags) -> Floats:
    """Return the features centred on some rows, and 0 in the others."""
    return (features - features[:, among].mean(axis=1, keepdims=True)) * among


def _moving_average(features: Floats, width: int) -> Floats:
    sums = features.take(np.arange(features.shape[1] + width) - width // 2 - 1, axis=1, mode="wrap").cumsum(axis=1)
    return (sums[:, width:] - sums[:, :-width]) / width
