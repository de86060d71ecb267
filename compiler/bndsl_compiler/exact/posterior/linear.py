"""Regressions and linear mixed models, from a few cross-products for each level, for many sets of values at once.

The effects of the largest grouping are eliminated level by level. Those of any other, and the coefficients whose priors
are normal or flat, make one small dense system. So only the variances are left, and the rest is drawn exactly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.nonlinear.structure import all_cases
from bndsl_compiler.exact.posterior.charts import Entrywise
from bndsl_compiler.exact.posterior.likelihoods import ROWS_IN_A_CALL, Likelihood, count_of, some_of
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.network import Ref, expression_parameters
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Ints, Kind, Parameters
from bndsl_compiler.ir.priors import hyperparameters
from bndsl_compiler.ir.transforms.parameter_sets import SET, indexed_by_set

_NUMBERS_AT_ONCE, _MOST_NUMBERS = 2**19, 2**25
_SMALL, _MOST_DENSE = 5, 400  # unknowns; for few, a loop over the columns is quicker than LAPACK
_COLLINEAR = 1e-9
_LOG_2PI = math.log(2 * math.pi)


class _Solution(NamedTuple):
    logs: Floats
    dense: Floats  # (sets, n + 1, n + 1): the Cholesky factor of the dense system, with its right side as a last row
    transfer: Floats  # (sets, columns, n + 1): from those unknowns, and 1, to the weights of the columns
    sqrts: Floats  # (q, q, sets, levels or 1): of the covariance of the largest grouping's effects
    factors: Floats  # (q, q, sets, levels): of the precision of their noise
    solved: Floats  # (q, columns, sets, levels): the cross-products, times the inverses of those
    variances: Floats  # (sets, cells)


def linear_likelihood(
    model: MixedModel, point: Parameters, varying: Collection[str], priors: Mapping[str, GeneralPrior]
) -> Linear | None:
    """Return None unless only fixed effects and plain variances vary. Only what has `priors` may be integrated out."""
    responses = [response for _, response in model.spans]
    arguments = [response.case.distribution.arguments for response in responses]
    if not model.gaussian or any(response.number is None for response in responses):
        return None
    if any(mean.scale != 1 or mean.factor is not None or not noise.parameter for mean, noise in arguments):
        return None
    factors = (factor for case in all_cases(model.network) for factor in case.distribution.factors)
    read = {name for factor in factors for name in expression_parameters(factor)}
    if (read | {term.coefficient for term in model.terms} - model.fixed_effects) & set(varying):
        return None
    found = Linear(model, point, varying, priors)
    return found if found.prepared() else None


class Linear(Likelihood):
    """The *columns* are the other groupings' levels, the integrated coefficients, the rest, and minus the residual."""

    def __init__(
        self, model: MixedModel, point: Parameters, varying: Collection[str], priors: Mapping[str, GeneralPrior]
    ) -> None:
        self.model, self._point, self._priors, effects = model, point, priors, model.effects
        declared, noises = model.network.parameters, set().union(*model.noise_parameters.values())
        self._noises, self._indexed = noises & set(varying), indexed_by_set(model.network, noises & set(varying), 1)
        read = with_sources(declared, (name for parameter in declared.values() for name in hyperparameters(parameter)))
        charts = {n: Entrywise(declared[n], point[n], GeneralPrior("Flat", ())) for n in sorted(model.fixed_effects)}
        self._ids, self._first = {n: c.ids for n, c in charts.items()}, {n: c.first for n, c in charts.items()}
        conjugate = (n for n, prior in priors.items() if prior.family in ("Flat", "Normal") and not prior.half)
        self.integrated = [name for name in conjugate if name in self._ids and name not in read]
        widths = {name: place.stop - place.start for name, place in effects.places.items()}
        self._main = max(
            effects.groupings.values(),
            key=lambda grouping: (
                grouping.size * sum(widths[n] for n, own in effects.groupings.items() if own is grouping)
            ),
            default=Grouping(np.zeros(model.rows.count, dtype=np.intp), np.zeros(1, dtype=np.intp)),
        )
        self._inner = [name for name, own in effects.groupings.items() if own is self._main]
        self._outer = {
            name: widths[name] * own.size for name, own in effects.groupings.items() if own is not self._main
        }

    def prepared(self) -> bool:
        """Form the cross-products, unless they would be too large."""
        model, effects, levels = self.model, self.model.effects, self._main.size
        self._r, width = sum(self._outer.values()), sum(ids.max() + 1 for ids in self._ids.values())
        m, predictors = self._r + width + 1, model.predictors(self._point)
        own = [predictors.departures[effects.places[name]] for name in self._inner]
        self._z, residuals = np.vstack([np.zeros((0, model.rows.count)), *own]), self._read_responses(predictors.offset)
        q, cells = len(self._z), len(self._variances)
        if m > _MOST_DENSE or max(m * model.rows.count, cells * (q * levels + m) * (m + q)) > _MOST_NUMBERS:
            return False
        columns, places = [], np.arange(model.rows.count)
        for name in self._outer:
            weights, grouping = predictors.departures[effects.places[name]], effects.groupings[name]
            columns.append(np.zeros((grouping.size, len(weights), len(places))))
            columns[-1][grouping.codes, :, places] = weights.T
        weights = model.weights / self._factors
        fixed = self._fixed_columns(predictors.departures, weights)
        self._x = x = np.vstack([*(own.reshape(-1, len(places)) for own in columns), fixed, -residuals])
        keys, both = self._cells * levels + self._main.codes, np.vstack([self._z, x])
        products = [sums(keys, weights * one * other, cells * levels) for one in self._z for other in both]
        self._by_level = np.reshape(products, (q, q + m, cells, levels))
        self._gram = np.array([x[:, at] * weights[at] @ x[:, at].T for at in self._cells == np.arange(cells)[:, None]])
        self._counts = sums(self._cells, model.weights, cells)
        self._constant = model.weights @ (self._jacobians - (np.log(self._factors) + _LOG_2PI) / 2)
        cost = int((q * levels + m) * (m + q))
        self._most, self.width = max(_NUMBERS_AT_ONCE // cost, 1), max(4 * ROWS_IN_A_CALL // cost, 1)
        return bool(np.isfinite(self._constant))

    def __call__(self, sets: Parameters) -> Floats:
        return np.concatenate([solution.logs for solution in self._solutions(sets)])

    def completed(self, sets: Parameters, rng: np.random.Generator) -> Parameters:
        if not self.integrated:
            return sets
        unknowns = np.vstack([self._drawn(solution, rng) for solution in self._solutions(sets)])
        steps = unknowns[:, self._r : -1] @ self._basis.T
        moved = {name: np.where(self._ids[name] >= 0, steps[:, self._numbers[name]], 0.0) for name in self.integrated}
        return {**sets, **{name: self._point[name] + step for name, step in moved.items()}}

    def by_observation(self, sets: Parameters, rng: np.random.Generator, alone: bool) -> Floats:
        """Return each observation's log density (sets, observations), given a draw of the effects.

        If `alone`, the largest grouping's effects are integrated out instead, given the other observations.
        """
        found, codes = [], self._main.codes
        for solution in self._solutions(sets):
            weights = np.matvec(solution.transfer, self._drawn(solution, rng))
            variances = solution.variances[:, self._cells] * self._factors
            noise = -np.einsum("imsl,sm->isl", solution.solved, weights)
            noise += 0.0 if alone else rng.normal(size=noise.shape)
            rates = _forward(solution.factors, solution.sqrts.swapaxes(0, 1))
            rates = np.einsum("ijsn,jn->isn", rates[..., codes], self._z)
            residuals = weights @ self._x + (rates * noise[..., codes]).sum(axis=0)
            left = 1 - (rates**2).sum(axis=0) / variances if alone else 1.0
            found.append(self._jacobians - (np.log(variances / left) + _LOG_2PI + residuals**2 / variances / left) / 2)
        return np.vstack(found)

    def _read_responses(self, offset: Floats) -> Floats:
        """Return the residuals, and find each observation's variance: a factor times an entry of a parameter."""
        model, count, found = self.model, self.model.rows.count, np.empty(self.model.rows.count)
        self._cells, self._factors, self._jacobians = np.empty(count, dtype=np.intp), np.empty(count), np.zeros(count)
        self._variances: list[tuple[str, int]] = []
        for span, response in model.spans:
            noise, own = response.case.distribution.arguments[1], node_scope.recorded(response.scope, response.reader)
            if node_scope.case_family(response.case) == "LogNormal":
                own, self._jacobians[span] = np.log(own), -np.log(own)
            entries = np.arange(self._point[noise.parameter].size).reshape(self._point[noise.parameter].shape)
            entries, cells = np.unique(entries[*(response.states[ref] for ref in noise.indexes)], return_inverse=True)
            found[span], self._cells[span] = own, len(self._variances) + cells
            self._variances += [(noise.parameter, int(entry)) for entry in entries]
            self._factors[span] = node_scope.argument_multiplier(response.case, response.reader, True, self._point, 1)
        return found - offset

    def _fixed_columns(self, departures: Floats, weights: Floats) -> Floats:
        """The integrated columns are made orthonormal. If they are not determined, none is integrated out."""
        sizes = {name: ids.max() + 1 for name, ids in self._ids.items()}
        names = [*self.integrated, *(name for name in self._ids if name not in self.integrated)]
        starts = dict(zip(names, np.cumsum([0, *(sizes[name] for name in names)]), strict=False))
        self._numbers = {name: np.where(ids >= 0, starts[name] + ids, -1) for name, ids in self._ids.items()}
        columns = self.model.columns(self._point, departures, self._numbers, sum(sizes.values()))
        owners = np.repeat(names, [sizes[name] for name in names])[: (p := sum(sizes[n] for n in self.integrated))]
        scaled = columns[:p] * np.sqrt(weights)
        norms, proper = np.linalg.norm(scaled, axis=1), [self._priors[name].family == "Normal" for name in owners]
        stacked = np.vstack([scaled.T, np.diag(np.where(norms > 0, 1e-3 * norms, 1.0) * proper)])
        triangle = np.asarray(np.linalg.qr(stacked, mode="r"))
        if (np.abs(triangle.diagonal()) <= _COLLINEAR * norms).any():
            self.integrated = []
            return self._fixed_columns(departures, weights)
        self._basis, self._log_volume = np.linalg.inv(triangle), -np.log(np.abs(triangle.diagonal())).sum()
        return np.vstack([self._basis.T @ columns[:p], columns[p:]])

    def _solutions(self, sets: Parameters) -> Iterator[_Solution]:
        for start in range(0, count_of(sets), self._most):
            yield self._solution(some_of(sets, slice(start, start + self._most)))

    def _solution(self, sets: Parameters) -> _Solution:
        count, q, declared = count_of(sets), len(self._z), self.model.network.parameters
        variances = np.column_stack(
            [sets[n].reshape(count, -1)[:, at] ** (1 + (declared[n].kind is Kind.STD)) for n, at in self._variances]
        )
        own = [self._sqrts(name, sets).transpose(2, 3, 0, 1) for name in self._inner]
        sqrts, end = np.zeros((q, q, count, max((sqrt.shape[-1] for sqrt in own), default=1))), 0
        for sqrt in own:
            sqrts[end : end + len(sqrt), end : (end := end + len(sqrt))] = sqrt
        if sqrts.shape[-1] == 1:  # one product then serves all the levels
            scaled = (sqrts / variances).transpose(1, 2, 0, 3).reshape(q, 1, count, q * len(self._gram))
            products = scaled @ self._by_level.swapaxes(0, 1).reshape(q + len(self._x), -1, self._main.size)
        else:
            products = np.einsum("jisl,jmsl->imsl", sqrts, (1 / variances) @ self._by_level)
        factors = _cholesky(np.einsum("ijsl,jksl->iksl", products[:, :q], sqrts) + np.eye(q)[..., None, None])
        solved = _forward(factors, products[:, q:])
        flat = solved.transpose(2, 1, 0, 3).reshape(count, len(self._x), -1)
        gram = np.tensordot(1 / variances, self._gram, 1) - flat @ flat.mT
        transfer, n = self._transfer(sets), self._r + len(self._basis)
        system, logs = transfer.mT @ gram @ transfer + np.diag(np.arange(n + 1) < self._r), np.zeros(count)
        for name in (name for name in self.integrated if self._priors[name].family == "Normal"):
            mean, variance = (self._entries(name, a, sets) for a in self._priors[name].arguments)
            lines = np.zeros((count, mean.shape[1], n + 1 - self._r))
            lines[..., :-1] = self._basis[np.ravel(self._numbers[name])[self._first[name]]]
            lines[..., -1] = self._entries(name, self._point[name], sets) - mean
            system[:, self._r :, self._r :] += (lines / variance[..., None]).mT @ lines
            logs -= (np.log(variance) + _LOG_2PI).sum(axis=1) / 2
        system[:, n, n] += 1  # so that a perfect fit has a factor too
        dense = _dense_cholesky(system)
        pivots = dense.diagonal(axis1=1, axis2=2)
        logs -= np.log(pivots[:, :n]).sum(axis=1) + np.log(factors.diagonal().prod(axis=-1)).sum(axis=1)
        logs -= (pivots[:, n] ** 2 - 1 + np.log(variances) @ self._counts - len(self._basis) * _LOG_2PI) / 2
        return _Solution(logs + self._constant + self._log_volume, dense, transfer, sqrts, factors, solved, variances)

    def _transfer(self, sets: Parameters) -> Floats:
        count, n, end = count_of(sets), self._r + len(self._basis), 0
        transfer = np.tile(np.eye(len(self._x), n + 1) * (np.arange(n + 1) < n), (count, 1, 1))
        transfer[:, -1, -1] = 1.0
        for name, size in self._outer.items():
            sqrts = self._sqrts(name, sets)
            places = np.arange(end, end := end + size).reshape(-1, sqrts.shape[-1])
            transfer[:, places[:, :, None], places[:, None]] = sqrts
        for name in (name for name in self._ids if name not in self.integrated):
            places = self._r + np.ravel(self._numbers[name])[self._first[name]]
            transfer[:, places, -1] = self._entries(name, name, sets) - self._entries(name, self._point[name], sets)
        return transfer

    def _entries(self, name: str, source: Floats | str, sets: Parameters) -> Floats:
        """Return some values at a coefficient's own entries, (sets or 1, entries)."""
        values = sets[source] if isinstance(source, str) else np.asarray(source)[None]
        return values.reshape(len(values), -1)[:, self._first[name]]

    def _sqrts(self, name: str, sets: Parameters) -> Floats:
        """Return square roots of an effect's covariance, (sets or 1, levels or 1, size, size)."""
        effects, values = self.model.effects, {**self._point, **{own: sets[own] for own in self._noises}}
        reader = Reader(effects.rows, effects.groupings[name].first)
        states: dict[Ref, Ints] = {ref: reader.cells(ref) for ref in effects.scopes[name].discrete}
        states[Ref(SET)] = np.arange(count_of(sets))[:, None]
        sqrts = node_scope.linear_gaussian(
            node_scope.node_scope_of(self._indexed, name), values, states, reader
        ).cov_sqrt
        return sqrts[(None,) * (4 - sqrts.ndim)]

    def _drawn(self, solution: _Solution, rng: np.random.Generator) -> Floats:
        """Draw the dense unknowns, with a last entry of 1."""
        dense = solution.dense
        right = rng.normal(size=dense[:, -1, :-1].shape) - dense[:, -1, :-1]
        for i in reversed(range(right.shape[1])):
            right[:, i] = (right[:, i] - np.vecdot(dense[:, i + 1 : -1, i], right[:, i + 1 :])) / dense[:, i, i]
        return np.column_stack([right, np.ones(len(dense))])


def _cholesky(matrices: Floats) -> Floats:
    """Factor (size, size, *batch). One that is not positive definite gets NaN, and does not stop the others."""
    found = np.zeros(matrices.shape)
    for j in range(len(found)):
        column = matrices[j:, j] - np.einsum("ik...,k...->i...", found[j:, :j], found[j, :j]) if j else matrices[:, 0]
        found[j:, j] = column / np.sqrt(column[0])
    return found


def _dense_cholesky(matrices: Floats) -> Floats:
    with suppress(np.linalg.LinAlgError):
        if matrices.shape[1] > _SMALL:
            return np.asarray(np.linalg.cholesky(matrices), float)
    return _cholesky(matrices.transpose(1, 2, 0)).transpose(2, 0, 1)


def _forward(factors: Floats, right: Floats) -> Floats:
    """Solve lower triangular systems (size, size, *batch) for (size, columns, *batch)."""
    found = np.empty((*right.shape[:2], *factors.shape[2:]))
    for i in range(len(found)):
        found[i] = (right[i] - sum(factors[i, j] * found[j] for j in range(i))) / factors[i, i]
    return found
