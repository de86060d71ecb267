"""Imputation of missing values and hidden variables, to initialise EM.

Columns are standardised first, so the result does not depend on their units.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from bndsl_compiler.exact.learning.initialise.clustering import k_means, mixture_clusters, residuals
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network, Ref, Variable, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows, is_missing

_MAX_FEATURES = 256
_MAX_MIXTURE_COLUMNS = 16
_MAX_INDICATORS = 32  # a variable with more states gets random coordinates for each


class Imputer:
    """Completes the rows once. `states` gives the hidden discrete variables that are already imputed."""

    def __init__(
        self,
        network: Network,
        supplied: Parameters,
        rows: Rows,
        hidden: Sequence[Variable],
        states: Mapping[str, Ints],
        rng: np.random.Generator,
    ) -> None:
        self._network, self._supplied, self._rows, self._rng = network, supplied, rows, rng
        self._hidden = {variable.name: variable for variable in hidden}
        self.columns: dict[str, np.ndarray] = {n: self._hot_deck(n) for n in rows.columns if n not in self._hidden}
        self.columns |= states
        self.columns |= {v.name: self._observed_part(v) for v in hidden if v.auxiliary and not v.discrete}
        self._unexplained: dict[str, Floats] = {}  # children's residuals after hidden parents of known weight
        self._children = defaultdict(list)
        for name in network.nodes:
            for parent in network.parents[name]:
                if parent != name and (network.variables[name].discrete or not network.variables[name].auxiliary):
                    self._children[parent].append(name)

    def completed(self, attempt: int) -> Rows:
        """Return the rows with every missing or hidden value imputed. Children are imputed before their parents."""
        rows, variables = self._rows, list(reversed(self._hidden.values()))
        if attempt > 1:  # the parents of one child take turns to explain it first
            variables = self._shuffled_siblings(variables)
        for variable in variables:
            name = variable.name
            if name in self._network.non_gaussian:  # it is barren wherever EM is exact, so any value will do
                self.columns[name] = np.ones((1, rows.count))
            elif variable.auxiliary and not variable.discrete:
                continue
            elif not variable.discrete:
                self.columns[name] = self._values(variable, attempt)
            else:
                if name not in self.columns:
                    self.columns[name] = self.clusters(variable, variable.size, attempt)
                if name in rows.columns:
                    labels = rows.columns[name]
                    self.columns[name] = _matched_to_labels(self.columns[name], labels, variable.size, self._rng)
        return replace(rows, columns=self.columns, likelihoods={})

    def clusters(self, variable: Variable, count: int, attempt: int, among: Flags | None = None) -> Ints:
        """Cluster some rows by a variable's children: by location, by regression or by spread, in turn.

        The other rows get arbitrary clusters.
        """
        rng, chosen = self._rng, slice(None) if among is None else among
        features, earlier, others = self._feature_groups(variable)
        if among is not None:
            features, earlier, others = (_centred_among(part, among) for part in (features, earlier, others))
        features = residuals(features, earlier)
        gaussian = all(self._is_gaussian(child) for child in self._children[variable.name])
        mixture = ["mixture"] * bool(len(features) + len(others) <= _MAX_MIXTURE_COLUMNS and (gaussian or len(others)))
        if variable.dynamic:
            ways = ["location", *mixture * bool(len(others)), *["spread"] * gaussian, "level", "moments", "projection"]
        else:
            ways = [*mixture, *mixture, "location", "projection", "moments"]
        ways += ["parents", *mixture, *["level"] * variable.dynamic, "whitened", "moments"]
        way = ways[attempt % len(ways)]
        if way == "parents":
            parents = (ref for case in self._network.nodes[variable.name] for ref in case_refs(case))
            features = np.concatenate([features * rng.uniform(0, 1), others, self._features(parents)])
        elif way == "projection":
            features = rng.standard_normal((max(1, len(features) // 2), len(features))) @ features
        elif way == "whitened":
            variances, directions = np.linalg.eigh(features @ features.T / features.shape[1])
            features = (directions / np.sqrt(np.maximum(variances, 1e-3))) @ directions.T @ features
        elif way == "spread":
            features = np.abs(residuals(features, others))
        elif way == "moments":
            features = residuals(features, others)
            products = (features[:4, None] * others[:4]).reshape(-1, features.shape[1])
            parts = features, 1.5 * np.abs(features), np.sign(products) * np.sqrt(np.abs(products))
            features = np.concatenate([part * rng.uniform(0.2, 1) for part in parts])
        if smoothed := variable.dynamic and way in ("level", "spread", "moments"):
            features = _moving_average(features, int(rng.integers(6 if way == "spread" else 2, 16)))
        found = np.zeros(self._rows.count, dtype=int)
        if way == "mixture":
            found[chosen] = mixture_clusters(features[:, chosen], others[:, chosen], count, rng)
        else:
            features = self.per_sequence(variable, features)[:, chosen]
            found[chosen] = k_means(features, count, rng, thorough=smoothed or (way == "location" and attempt < 3))
        return self.per_sequence(variable, found)

    def _is_gaussian(self, name: str) -> bool:
        return not self._network.variables[name].discrete and name not in self._network.non_gaussian

    def _shuffled_siblings(self, variables: Sequence[Variable]) -> list[Variable]:
        """Shuffle each run of discrete variables that have the same children."""
        runs = groupby(variables, lambda variable: variable.discrete and self._children[variable.name])
        siblings = ((key, list(run)) for key, run in runs)
        return [run[k] for key, run in siblings for k in (self._rng.permutation(len(run)) if key else range(len(run)))]

    def _values(self, variable: Variable, attempt: int) -> Floats:
        """Impute a continuous variable by its children's principal components, plus noise.

        If its weights in the children are known, least squares is used instead.
        """
        rng, count = self._rng, self._rows.count
        noise = rng.standard_normal((variable.size, count)) * (rng.uniform(0.2, 1) if attempt else 0.4)
        if loadings := self._known_loadings(variable):
            return self._least_squares(variable, loadings, noise)
        features, earlier, others = self._feature_groups(variable)
        features = residuals(features, np.concatenate([earlier, others]))
        if variable.dynamic and (attempt or len(features) < variable.size):
            features = np.concatenate([np.roll(features, -lead, axis=1) for lead in range(variable.size + 1)])
        features = self.per_sequence(variable, features)
        directions = np.linalg.eigh(features @ features.T)[1][:, ::-1][:, : variable.size]
        directions = directions * np.where(np.cos(np.arange(len(features))) @ directions < 0, -1, 1)
        noise[: directions.shape[1]] += _standardised(directions.T @ features)
        return self.per_sequence(variable, _standardised(noise)) * self._noise_stds(variable)

    def _observed_part(self, variable: Variable) -> Floats:
        """Impute the copy of a determined lag by the observed values that it adds up, centred."""
        total = np.zeros((variable.size, self._rows.count))
        for term in case_terms(self._network.nodes[variable.name][-1]):
            if (ref := term.parent) and ref.name in self.columns and not term.coefficient:
                own = slice(None) if ref.component is None else [ref.component]
                total += term.scale * np.roll(self.columns[ref.name][own], ref.lag, axis=1)
        return total - total.mean(axis=1, keepdims=True)

    def _least_squares(self, variable: Variable, loadings: dict[str, tuple[Floats, Floats]], noise: Floats) -> Floats:
        targets, matrices = [], []
        for child, (matrix, factor) in loadings.items():
            column = self._unexplained.setdefault(child, self.columns[child])
            if self._learns_intercept(child):
                column = self._unexplained[child] = column - column.mean(axis=1, keepdims=True)
            units = _stds(column)
            targets.append(column * factor / ((factor**2).mean() or 1.0) / units)
            matrices.append(matrix / units)
        scales = np.abs(np.concatenate(matrices)).max(axis=0)
        scales = np.where(scales > 0, scales, scales.max())
        estimate = np.linalg.pinv(np.concatenate(matrices) / scales) @ np.concatenate(targets) / scales[:, None]
        spread = (np.diff(estimate, prepend=estimate[:, :1]) if variable.dynamic else estimate).std(
            axis=1, keepdims=True
        )
        estimate = self.per_sequence(variable, estimate + noise * np.where(spread > 0, spread, spread.max()))
        for child, (matrix, factor) in loadings.items():
            self._unexplained[child] = self._unexplained[child] - matrix @ estimate * factor
        return estimate

    def _known_loadings(self, variable: Variable) -> dict[str, tuple[Floats, Floats]]:
        """Return the weight matrix and each row's factor, for the children whose weights on it are known."""
        loadings, reader = {}, Reader(self._rows)
        for child in self._children[variable.name]:
            cases, size = self._network.nodes[child], self._network.variables[child].size
            case = next((case for case in cases if case.steps is None), cases[0])
            matrix, factor = np.zeros((size, variable.size)), np.ones(1)
            for term in case_terms(case) if case.distribution.role is LINEAR_GAUSSIAN else ():
                if term.parent and term.parent.name == variable.name:
                    own = list(range(variable.size)) if term.parent.component is None else [term.parent.component]
                    weights = np.eye(size) if len(own) == size else np.ones((size, len(own)))
                    if term.coefficient:
                        weights = self._supplied[term.coefficient].reshape(-1, size, len(own))[0]
                    matrix[:, own] += term.scale * weights
                    factor = factor if term.factor is None else reader.evaluate(term.factor, needed=False)
            if child in self.columns and (matrix := np.nan_to_num(matrix)).any():
                loadings[child] = matrix, factor
        return loadings

    def _learns_intercept(self, name: str) -> bool:
        terms = (term for case in self._network.nodes[name] for term in case_terms(case) if term.parent is None)
        return any(term.coefficient and np.isnan(self._supplied[term.coefficient]).any() for term in terms)

    def _noise_stds(self, variable: Variable) -> Floats:
        """Return the standard deviations of the variable's noise where they are known, and 1 elsewhere."""
        distribution = self._network.nodes[variable.name][-1].distribution
        name = distribution.noise.parameter
        variances = covariances(self._network.parameters[name], self._supplied[name])[0].diagonal()[:, None]
        return np.sqrt(np.where(variances > 0, variances * (distribution.noise.scale or 1.0), 1.0))

    def _feature_groups(self, variable: Variable) -> tuple[Floats, Floats, Floats]:
        """Return the features of the children, of their imputed parents of the same type, and of the other parents."""
        children = [name for name in self._children[variable.name] if name in self.columns]
        features = self._features(Ref(name) for name in children or self.columns)
        cases = (case for name in children for case in self._network.nodes[name])
        refs = dict.fromkeys(ref for case in cases for ref in case_refs(case) if ref.name != variable.name)
        variables = self._network.variables
        earlier = [r for r in refs if r.name in self._hidden and variables[r.name].discrete == variable.discrete]
        others = (ref for ref in refs if ref not in earlier and (ref.lag or ref.name not in children))
        if not len(features):
            features = self._rng.standard_normal((1, self._rows.count))
        return features, self._features(earlier), self._features(others)

    def _features(self, refs: Iterable[Ref]) -> Floats:
        parts, total = [np.zeros((0, self._rows.count))], 0
        for name, lag in dict.fromkeys((ref.name, ref.lag) for ref in refs if ref.name in self.columns):
            column, size = np.roll(self.columns[name], lag, axis=-1), self._network.variables[name].size
            if column.ndim == 1:
                many = size > _MAX_INDICATORS
                column = (self._rng.standard_normal((8, size)) / 3 if many else 1.4 * np.eye(size))[:, column]
                parts.append(column - column.mean(axis=1, keepdims=True))
            else:
                parts.append(_standardised(column))
            if (total := total + len(column)) > _MAX_FEATURES:
                break
        return np.concatenate(parts)[: 4 * _MAX_FEATURES]

    def per_sequence(self, variable: Variable, values: np.ndarray) -> np.ndarray:
        """Give a static variable one value for each sequence: the mean, or the first state."""
        if variable.dynamic or not self._network.dynamic:
            return values
        starts, lengths = self._rows.sequence_bounds[:-1], np.diff(self._rows.sequence_bounds)
        each = values[starts] if values.ndim == 1 else np.add.reduceat(values, starts, axis=1) / lengths
        return np.repeat(each, lengths, axis=-1)

    def _hot_deck(self, name: str) -> np.ndarray:
        """Fill each missing value from a random row, or in a series by carrying the last observation forward."""
        column = self._rows.columns[name]
        if name not in self._network.nodes or (is_observed := ~is_missing(column)).all():
            return column
        column, series = column.copy(), self._network.variables[name].dynamic
        for values, observed in zip(np.atleast_2d(column), np.atleast_2d(is_observed), strict=True):
            missing, donors = np.flatnonzero(~observed), np.flatnonzero(observed)
            if not len(donors):
                values[:] = self._rng.standard_normal(len(values))
            elif series:
                values[missing] = values[donors[np.maximum(np.searchsorted(donors, missing) - 1, 0)]]
            else:
                values[missing] = values[self._rng.choice(donors, len(missing))]
        return column


def _matched_to_labels(clusters: Ints, labels: Ints, size: int, rng: np.random.Generator) -> Ints:
    """Keep the observed labels, and elsewhere use the clusters, each matched greedily to a label."""
    observed, names = ~is_missing(labels), np.full(size, -1)
    pairs, counts = np.unique(np.stack([clusters[observed], labels[observed]], axis=1), axis=0, return_counts=True)
    for cluster, label in pairs[np.argsort(-counts, kind="stable")]:
        if names[cluster] < 0 and label not in names:
            names[cluster] = label
    names[names < 0] = rng.permutation(np.setdiff1d(np.arange(size), names))
    return np.where(observed, labels, names[clusters])


def _stds(columns: Floats) -> Floats:
    stds = (columns - columns[:, :1]).std(axis=1, keepdims=True)
    return np.where(stds > 0, stds, 1.0)


def _standardised(columns: Floats) -> Floats:
    offsets = columns - columns[:, :1]
    return (offsets - offsets.mean(axis=1, keepdims=True)) / _stds(columns)


def _centred_among(features: Floats, among: Flags) -> Floats:
    """Return the features centred on some rows, and 0 in the others."""
    return (features - features[:, among].mean(axis=1, keepdims=True)) * among


def _moving_average(features: Floats, width: int) -> Floats:
    sums = features.take(np.arange(features.shape[1] + width) - width // 2 - 1, axis=1, mode="wrap").cumsum(axis=1)
    return (sums[:, width:] - sums[:, :-width]) / width
