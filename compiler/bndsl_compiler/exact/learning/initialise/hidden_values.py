"""Imputation of hidden continuous variables, by least squares or by the principal components of their children."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.initialise.features import Draft, logs_of, residuals, standardised, stds
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, LINEAR_GAUSSIAN, Link, Support
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Distribution, Ref, Term, Variable, case_terms
from bndsl_compiler.ir.parameters import Floats, Parameters

_SPREAD = 0.7  # the noise on the logs of the features' random weights
_LEAST_SHARE = 1e-4  # of a variance that counts as unexplained


class _Loadings(NamedTuple):
    matrix: Floats
    factor: Floats  # of the last term that has one
    by_row: Floats  # (child's size, size, rows), with each term's own factor; only of a group variable


class ValueImputer:
    def __init__(self, draft: Draft, supplied: Parameters) -> None:
        self._draft, self._network, self._supplied = draft, draft.network, supplied
        self._unexplained: dict[str, Floats] = {}  # children's residuals after hidden parents of known weight

    def values(self, variable: Variable, attempt: int) -> Floats:
        """Impute a continuous variable by its children's principal components, plus noise.

        If its weights in the children are known, least squares is used instead.
        """
        rng, count = self._draft.rng, self._draft.rows.count
        noise = rng.standard_normal((variable.size, count)) * (rng.uniform(0.2, 1) if attempt else 0.4)
        if loadings := self._known_loadings(variable):
            return (self._by_level if variable.groups else self._least_squares)(variable, loadings, noise)
        features, earlier, others = self._draft.groups(variable)
        features = residuals(features, np.concatenate([earlier, others]))
        if not self._network.dynamic and len(features) > variable.size:
            return _factor_scores(features, variable.size, attempt, rng) * self._noise_stds(variable)
        if variable.dynamic and (attempt or len(features) < variable.size):
            features = np.concatenate([np.roll(features, -lead, axis=1) for lead in range(variable.size + 1)])
        features = self._draft.shared(variable, features)
        directions = _principal_axes(features @ features.T)[1][:, : variable.size]
        noise[: directions.shape[1]] += standardised(directions.T @ features)
        return self._draft.shared(variable, standardised(noise)) * self._noise_stds(variable)

    def _least_squares(self, variable: Variable, loadings: dict[str, _Loadings], noise: Floats) -> Floats:
        """Solve the children's equations for the variable in each row, add noise, and keep their residuals."""
        targets, matrices = [], []
        for child, (matrix, factor, _) in loadings.items():
            column = self._unexplained.setdefault(child, self._response(child))
            if self._learns_intercept(child):
                column = self._unexplained[child] = column - column.mean(axis=1, keepdims=True)
            units = stds(column)
            targets.append(column * factor / ((factor**2).mean() or 1.0) / units)
            matrices.append(matrix / units)
        scales = np.abs(np.concatenate(matrices)).max(axis=0)
        scales = np.where(scales > 0, scales, scales.max())
        estimate = np.linalg.pinv(np.concatenate(matrices) / scales) @ np.concatenate(targets) / scales[:, None]
        innovations = np.diff(estimate, prepend=estimate[:, :1]) if variable.dynamic else estimate
        spread = innovations.std(axis=1, keepdims=True)
        estimate = self._draft.shared(variable, estimate + noise * np.where(spread > 0, spread, spread.max()))
        for child, (matrix, factor, _) in loadings.items():
            self._unexplained[child] = self._unexplained[child] - matrix @ estimate * factor
        return estimate

    def _by_level(self, variable: Variable, loadings: dict[str, _Loadings], noise: Floats) -> Floats:
        """Regress the children on their weights in each level, leaving to the hidden states what they can explain."""
        draft, designs, responses = self._draft, [], []
        above = ancestors(self._network, [variable.name])
        for child, (_, _, design) in loadings.items():
            column, parents = self._unexplained.setdefault(child, self._response(child)), self._network.parents[child]
            if self._learns_intercept(child):
                others = (name for name in parents if name not in above and name != child)
                column = residuals(column - column.mean(axis=1, keepdims=True), draft.features(map(Ref, others)))
            designs.append(design / stds(column)[..., None])
            responses.append(column / stds(column))
        estimate = draft.level_slopes(
            variable, np.concatenate(designs), np.concatenate(responses), draft.shared(variable, noise)
        )
        if not self._learns_intercept(variable.name):
            states = (Ref(name) for name, other in draft.hidden.items() if other.discrete and other.groups)
            estimate = residuals(estimate - estimate.mean(axis=1, keepdims=True), draft.features(states))
        for child, (_, _, design) in loadings.items():
            self._unexplained[child] = self._unexplained[child] - (design * estimate).sum(axis=1)
        return estimate

    def _known_loadings(self, variable: Variable) -> dict[str, _Loadings]:
        """Return the weight matrix and each row's factor, for the children whose weights on it are known."""
        loadings, reader = {}, Reader(self._draft.rows)
        for child in self._draft.children[variable.name]:
            cases, size = self._network.nodes[child], self._network.variables[child].size
            case = next((case for case in cases if case.steps is None), cases[0])
            matrix, factor = np.zeros((size, variable.size)), np.ones(1)
            design = np.zeros((size, variable.size, reader.count * bool(variable.groups)))
            for term in _location_terms(case.distribution):
                if term.parent and term.parent.name == variable.name:
                    own = list(range(variable.size)) if term.parent.component is None else [term.parent.component]
                    weights = np.eye(size) if len(own) == size else np.ones((size, len(own)))
                    if term.coefficient:
                        weights = self._supplied[term.coefficient].reshape(-1, size, len(own))[0]
                    matrix[:, own] += term.scale * weights
                    factor = factor if term.factor is None else reader.evaluate(term.factor, needed=False)
                    if variable.groups:
                        design[:, own] += term.scale * weights[..., None] * (1.0 if term.factor is None else factor)
            if child in self._draft.columns and (matrix := np.nan_to_num(matrix)).any():
                loadings[child] = _Loadings(matrix, factor, np.nan_to_num(design))
        return loadings

    def _response(self, name: str) -> Floats:
        """Return a child's values on the scale of its linear predictor."""
        column, support = self._draft.columns[name], self._network.variables[name].support
        return column if support is Support.REAL else logs_of(column, support)

    def _learns_intercept(self, name: str) -> bool:
        terms = (term for case in self._network.nodes[name] for term in case_terms(case) if term.parent is None)
        return any(term.coefficient and np.isnan(self._supplied[term.coefficient]).any() for term in terms)

    def _noise_stds(self, variable: Variable) -> Floats:
        """Return the standard deviations of the variable's noise where they are known, and 1 elsewhere."""
        distribution = self._network.nodes[variable.name][-1].distribution
        if distribution.role is not LINEAR_GAUSSIAN:
            return np.ones((variable.size, 1))
        name = distribution.noise.parameter
        variances = covariances(self._network.parameters[name], self._supplied[name])[0].diagonal()[:, None]
        return np.sqrt(np.where(variances > 0, variances * (distribution.noise.scale or 1.0), 1.0))


def _location_terms(distribution: Distribution) -> tuple[Term, ...]:
    """Return the terms of a sum that the values, or their logs, scatter about, if there is one."""
    if distribution.role not in (LINEAR_GAUSSIAN, LIKELIHOOD):
        return ()
    family = FAMILIES[distribution.family]
    plain = family.support is Support.REAL or distribution.family == "LogNormal"
    names = (
        ("mean", "location") if plain else ("mean", "rate") if family.support is Support.COUNT else ("mean", "scale")
    )
    for argument, signature in zip(distribution.arguments, family.arguments, strict=True):
        if signature.name in names and argument.link is (Link.IDENTITY if plain else Link.LOG):
            return argument.terms
    return ()


def _principal_axes(cov: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues in falling order, and eigenvectors whose signs do not depend on rounding."""
    variances, axes = np.linalg.eigh(cov)
    reference = np.cos(np.arange(len(cov)))  # any direction to which no axis is likely to be orthogonal
    axes = axes * np.where(reference @ axes < 0, -1, 1)
    return variances[::-1], axes[:, ::-1]


def _factor_scores(features: Floats, size: int, attempt: int, rng: np.random.Generator) -> Floats:
    """Return principal components of weighted features, with about the noise of their posterior.

    The first attempt weights each feature by how well the others predict it, as Jöreskog (1967) starts a factor
    analysis. The second weights all alike, and later ones at random. Each tends to another maximum.
    """
    cov = features @ features.T / features.shape[1]
    if attempt == 0:
        weights = np.sqrt(np.linalg.inv(cov + _LEAST_SHARE * np.eye(len(cov))).diagonal())
    else:
        weights = np.exp(rng.normal(0, _SPREAD if attempt > 1 else 0, len(cov)))
    variances, axes = _principal_axes(cov * weights * weights[:, None])
    unexplained = max(variances[size:].mean(), _LEAST_SHARE * variances[0], 1e-12)
    noise_stds = np.sqrt(unexplained / np.maximum(variances[:size, None], unexplained))
    scores = standardised((axes[:, :size].T * weights) @ features)
    return standardised(scores + noise_stds * rng.standard_normal(scores.shape))
