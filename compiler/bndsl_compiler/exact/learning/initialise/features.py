"""The columns of rows that are being completed, and the features from which a hidden variable is imputed.

Features have shape (features, rows). They are standardised, so no start depends on the units of the data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bndsl_compiler.ir.distributions import Support
from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.network import Network, Ref, Variable, case_refs, case_terms
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.rows import Rows, is_missing

_MAX_FEATURES = 256
_MAX_INDICATORS = 32  # a variable with more states gets random coordinates for each
_COORDINATES = 8
_MAX_SLOPES, _RIDGE = 16, 0.3
_INDICATOR = 1.4  # about √2, so that two states are as far apart as the two values of a standardised coin


class Draft:
    """Rows with their missing cells filled, and with the `states` of the hidden variables that are already imputed."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        hidden: Sequence[Variable],
        states: Mapping[str, Ints],
        rng: np.random.Generator,
    ) -> None:
        self.network, self.rows, self.rng = network, rows, rng
        self.hidden = {variable.name: variable for variable in hidden}
        self.columns: dict[str, np.ndarray] = {n: self._hot_deck(n) for n in rows.columns if n not in self.hidden}
        self.columns |= states
        self.columns |= {v.name: self._observed_part(v) for v in hidden if v.auxiliary and not v.discrete}
        self.children = defaultdict(list)
        for name in network.nodes:
            for parent in network.parents[name]:
                if parent != name and (network.variables[name].discrete or not network.variables[name].auxiliary):
                    self.children[parent].append(name)

    def groups(self, variable: Variable) -> tuple[Floats, Floats, Floats]:
        """Return the features of the children, of their imputed parents of the same type, and of the other parents."""
        children = [name for name in self.children[variable.name] if name in self.columns]
        features = self.features(Ref(name) for name in children or self.columns)
        cases = (case for name in children for case in self.network.nodes[name])
        refs = dict.fromkeys(ref for case in cases for ref in case_refs(case) if ref.name != variable.name)
        variables = self.network.variables
        earlier = [r for r in refs if r.name in self.hidden and variables[r.name].discrete == variable.discrete]
        others = (ref for ref in refs if ref not in earlier and (ref.lag or ref.name not in children))
        if not len(features):
            features = self.rng.standard_normal((1, self.rows.count))
        return features, self.features(earlier), self.features(others)

    def features(self, refs: Iterable[Ref]) -> Floats:
        parts, total = [np.zeros((0, self.rows.count))], 0
        for name, lag in dict.fromkeys((ref.name, ref.lag) for ref in refs if ref.name in self.columns):
            column, size = np.roll(self.columns[name], lag, axis=-1), self.network.variables[name].size
            if column.ndim == 1:
                column = self._state_features(size)[:, column]
                parts.append(column - column.mean(axis=1, keepdims=True))
            else:
                parts.append(standardised(_symmetric(self.network, name, column)))
            if (total := total + len(column)) > _MAX_FEATURES:
                break
        return np.concatenate(parts)[: 4 * _MAX_FEATURES]

    def shared(self, variable: Variable, values: np.ndarray) -> np.ndarray:
        """Give a variable one value for each level or sequence that holds it constant: the mean, or a typical state."""
        if variable.groups:
            codes = Grouping.of(self.rows, variable.groups).codes
            if values.ndim == 1:
                votes = np.bincount(codes * variable.size + values, minlength=(codes.max() + 1) * variable.size)
                return (votes + self.rng.random(len(votes))).reshape(-1, variable.size).argmax(axis=1)[codes]
            return np.array([(np.bincount(codes, own) / np.bincount(codes))[codes] for own in values])
        if variable.dynamic or not self.network.dynamic:
            return values
        starts, lengths = self.rows.sequence_bounds[:-1], np.diff(self.rows.sequence_bounds)
        each = values[starts] if values.ndim == 1 else np.add.reduceat(values, starts, axis=1) / lengths
        return np.repeat(each, lengths, axis=-1)

    def profiles(self, variable: Variable) -> Floats:
        """Return each level's own coefficients, in a regression of the observed descendants on their parents."""
        observed = self.rows.columns.keys() - {variable.name}
        below = reachable([variable.name], self.children, cut=observed) & observed
        shown = [name for name in self.network.nodes if name in below]
        refs = (ref for name in shown for case in self.network.nodes[name] for ref in case_refs(case))
        regressors = self.features(
            ref for ref in refs if ref.name not in self.hidden and (ref.lag or ref.name not in below)
        )
        features = residuals(self.features(map(Ref, shown)), regressors)
        design = np.vstack(
            [np.ones(self.rows.count), *(regressors if len(features) * len(regressors) <= _MAX_SLOPES else ())]
        )
        return np.vstack([design[:0], *(self.level_slopes(variable, design[None], own[None]) for own in features)])

    def level_slopes(
        self, variable: Variable, design: Floats, responses: Floats, noise: Floats | float = 0.0
    ) -> Floats:
        """Regress (responses, rows) on (responses, size, rows) in each level, with the ridge of a part of a row.

        The ridge and the `noise` apply to the whitened design, so that a regressor's origin and units do not matter.
        """
        codes, flat = Grouping.of(self.rows, variable.groups).codes, np.concatenate(list(design), axis=1)
        scales = np.where(flat.any(axis=1), np.sqrt((flat**2).mean(axis=1)), 1.0)[:, None]
        variances, axes = np.linalg.eigh(flat / scales @ (flat / scales).T / flat.shape[1])
        whitener = (axes / np.sqrt(np.where(variances > 1e-12, variances, 1.0))) @ axes.T / scales.T
        design = whitener @ design
        products = np.einsum("kir,kjr->ijr", design, np.concatenate([design, responses[:, None]], axis=1))
        sums = np.array([[np.bincount(codes, own) for own in line] for line in products]).transpose(2, 0, 1)
        slopes = np.linalg.solve(sums[..., :-1] + _RIDGE * np.eye(len(scales)), sums[..., -1:])[codes, :, 0].T
        return whitener.T @ (slopes + noise * stds(slopes))

    def _state_features(self, size: int) -> Floats:
        """Return the features of each state of a discrete variable, (features, states)."""
        if size > _MAX_INDICATORS:
            return self.rng.standard_normal((_COORDINATES, size)) / 3
        return _INDICATOR * np.eye(size)

    def _hot_deck(self, name: str) -> np.ndarray:
        """Fill each missing value from a random row, or in a series by carrying the last observation forward."""
        column = self.rows.columns[name]
        if name not in self.network.nodes or (is_observed := ~is_missing(column)).all():
            return column
        column, series = column.copy(), self.network.variables[name].dynamic
        for values, observed in zip(np.atleast_2d(column), np.atleast_2d(is_observed), strict=True):
            missing, donors = np.flatnonzero(~observed), np.flatnonzero(observed)
            if not len(donors):
                values[:] = self.rng.standard_normal(len(values))
            elif series:
                values[missing] = values[donors[np.maximum(np.searchsorted(donors, missing) - 1, 0)]]
            else:
                values[missing] = values[self.rng.choice(donors, len(missing))]
        return column

    def _observed_part(self, variable: Variable) -> Floats:
        """Impute the copy of a determined lag by the observed values that it adds up, centred."""
        total = np.zeros((variable.size, self.rows.count))
        for term in case_terms(self.network.nodes[variable.name][-1]):
            if (ref := term.parent) and ref.name in self.columns and not term.coefficient:
                own = slice(None) if ref.component is None else [ref.component]
                total += term.scale * np.roll(self.columns[ref.name][own], ref.lag, axis=1)
        return total - total.mean(axis=1, keepdims=True)


def logs_of(column: Floats, support: Support) -> Floats:
    """Return the logs of values from 0 up, with a little added where 0 may occur."""
    if support is Support.POSITIVE:
        return np.log(np.abs(column) + 1e-300)
    return np.log(np.abs(column) + (0.5 if support is Support.COUNT else 1e-3 * np.abs(column).mean() or 1.0))


def _symmetric(network: Network, name: str, column: Floats) -> Floats:
    """Draw in the long tails of a family that is not Gaussian, so that they do not pass for clusters."""
    if name not in network.non_gaussian:
        return column
    match support := network.variables[name].support:
        case Support.COUNT:
            return np.sqrt(np.abs(column))
        case Support.UNIT:
            return logs_of(column, Support.POSITIVE) - logs_of(1 - column, Support.POSITIVE)
        case Support.REAL:
            offsets = column - np.median(column)
            return np.arcsinh(offsets / (3 * np.median(np.abs(offsets)) or np.abs(offsets).max() or 1.0))
    return logs_of(column, support)


def stds(columns: Floats) -> Floats:
    stds = (columns - columns[:, :1]).std(axis=1, keepdims=True)
    return np.where(stds > 0, stds, 1.0)


def standardised(columns: Floats) -> Floats:
    offsets = columns - columns[:, :1]
    return (offsets - offsets.mean(axis=1, keepdims=True)) / stds(columns)


def residuals(features: Floats, regressors: Floats) -> Floats:
    """Return the residuals of a least-squares regression of the features on centred regressors."""
    if not len(regressors):
        return features
    weights = np.linalg.lstsq(regressors @ regressors.T, regressors @ features.T, rcond=1e-10)[0]
    return features - weights.T @ regressors
