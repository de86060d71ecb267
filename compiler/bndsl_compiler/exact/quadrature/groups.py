"""Integrates a group of sites against the Gaussian posterior of their parents, in each configuration and row.

The sites read their parents x only through linear predictors. So the integral runs over z = whitener · (x - mean),
which is standard normal and has one axis for each predictor that the earlier ones do not determine.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.quadrature.integrand import Factor, Integrand, Nodes, log_sums
from bndsl_compiler.exact.quadrature.methods import Effort, cruder
from bndsl_compiler.exact.quadrature.peaks import find_peaks
from bndsl_compiler.exact.quadrature.plan import Group
from bndsl_compiler.exact.quadrature.rules import integrate
from bndsl_compiler.exact.quadrature.sites import Configurations, NodeSite
from bndsl_compiler.exact.static.observation_pattern import Column
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows

_DEPENDENT = 1e-10  # a predictor adds no axis if the earlier ones leave less than this share of its terms
_FEW_AXES = 4
_PROBES = np.linspace(-12, 12, 25)  # standard deviations


class Priors(NamedTuple):
    """The posterior of some components given all but the sites, in each possible configuration of each row."""

    configurations: Ints  # (integrals,), the flat index in the scope
    places: Ints  # (integrals,), the row
    states: Mapping[str, Ints]  # of the scope
    mean: Floats  # (integrals, size)
    cov_sqrt: Floats  # (integrals, size, any width)


class GroupPosterior:
    """`matters` flags the rows in which each site counts. The nodes also resolve the moments of a `watched` site."""

    def __init__(
        self,
        group: Group,
        priors: Priors,
        network: Network,
        parameters: Parameters,
        rows: Rows,
        matters: Mapping[str, Flags],
        effort: Effort,
        watched: Sequence[NodeSite] = (),
    ) -> None:
        self.group, self.priors, self._network = group, priors, network
        count, columns = len(priors.places), group.query.columns
        names = {name for site in group.sites for name in (site.name, *network.parents[site.name])}
        own = replace(rows, columns={name: rows.columns[name] for name in names & rows.columns.keys()}, likelihoods={})
        own = own.take(priors.places)
        own = replace(own, columns={**own.columns, **priors.states}, lines=None if rows.lines is None else own.lines)
        self.rows = with_values(network, own, columns, priors.mean.T)
        given = Configurations(
            self.rows, {column: place for place, column in enumerate(columns)}, parameters, priors.cov_sqrt
        )
        factors = [f for site in group.sites for f in site.factors(given, matters[site.name][priors.places])]
        cases = [case for site in watched for case in site.cases(given)]
        squares = [case.factor(case.log_square, np.ones(count, dtype=bool)) for case in cases]
        self.whitener, ranks, loaded = _axes([*factors, *squares], priors.cov_sqrt)
        parts, self.errors, self.method = [], np.zeros(count), ""
        for rank in np.unique(ranks).tolist():
            index = np.flatnonzero(ranks == rank)
            whole = Integrand([f._replace(loadings=f.loadings[..., :rank]) for f in loaded], np.arange(count), rank)
            nodes, self.errors[index], method = _integrated(whole.take(index), len(factors), effort)
            parts.append(nodes.of_owners(index)._replace(z=np.pad(nodes.z, ((0, 0), (0, ranks.max() - rank)))))
            self.method = cruder(self.method, method if rank else "")
        each = [site.densities(given) for site in group.sites if isinstance(site, NodeSite)]
        counts = [np.broadcast_to(one, count) for one in each if one is not None]
        self.densities = np.sum(counts, axis=0) if counts else None  # as in `LogTable`
        self.owners, self.z, log_weights = Nodes.joined(parts)
        with np.errstate(divide="ignore"):
            self.log_integrals = log_sums(self.owners, log_weights, count)
        self.weights = np.exp(log_weights - self.log_integrals[self.owners])  # each integral's add up to 1

    def average(self, values: Floats) -> Floats:
        """Return each integral's posterior mean of a value at the nodes."""
        return np.bincount(self.owners, self.weights * values, len(self.log_integrals)).astype(float, copy=False)

    @cached_property
    def moments(self) -> tuple[Floats, Floats]:
        """The posterior mean (integrals, axes) and covariance of z."""
        count, size = self.whitener.shape[:2]
        mean, cov = np.zeros((count, size)), np.zeros((count, size, size))
        for axis in range(size):
            mean[:, axis] = self.average(self.z[:, axis])
        centred = self.z - mean[self.owners]
        if size > _FEW_AXES:
            for owner, run in _runs(self.owners):
                cov[owner] += centred[run].T * self.weights[run] @ centred[run]
            return mean, cov
        for i, j in zip(*np.triu_indices(size), strict=True):
            cov[:, i, j] = cov[:, j, i] = self.average(centred[:, i] * centred[:, j])
        return mean, cov

    def completed(self, shares: Floats, spread: bool = False) -> tuple[Rows, Ints]:
        """Return a row for each node, with the parents at their mean given z, and the integral that it belongs to.

        The weights of an integral add up to its share. With `spread`, a node becomes two sigma points for each
        direction that z leaves free. They have the parents' mean and covariance, and leave the predictors as they are.
        """
        sqrt, weights = self.priors.cov_sqrt, self.weights * shares[self.owners]
        axes = self.whitener @ sqrt
        kept = np.flatnonzero(weights > (1e-11 * shares[self.owners] if spread else 0))
        owners, weights, gains = self.owners[kept], weights[kept], sqrt @ axes.mT
        values, z = self.priors.mean[owners], self.z[kept]
        if z.shape[1] > _FEW_AXES:
            for owner, run in _runs(owners):
                values[run] += z[run] @ gains[owner].T
        else:
            for axis in range(z.shape[1]):
                values += gains[owners, :, axis] * z[:, axis, None]
        if spread:
            units = np.linalg.norm(sqrt, axis=2, keepdims=True)
            left = (sqrt - gains @ axes) / np.where(units > 0, units, 1.0)
            if np.abs(left).max(initial=0) > 1e-6:
                variances, directions = np.linalg.eigh(left @ left.mT)
                free = (variances > 1e-12).sum(axis=1)
                steps = (units * directions * np.sqrt(np.abs(variances) * free[:, None])[:, None])[..., ::-1]
                copies = np.maximum(2 * free, 1)[owners]
                node, copy = ragged_range(copies)
                owners, weights = owners[node], (weights / copies)[node]
                values = values[node] + steps[owners, :, copy // 2] * (1 - 2 * (copy % 2))[:, None]
        rows = replace(self.rows.take(owners), weights=weights)
        return with_values(self._network, rows, self.group.query.columns, values.T), owners


def with_values(network: Network, rows: Rows, columns: Sequence[Column], values: Floats) -> Rows:
    """Return the rows with these components set, from (columns, rows)."""
    filled = {
        name: rows.columns[name].copy()
        if name in rows.columns
        else np.full((network.variables[name].size, rows.count), np.nan)
        for name in {name for name, _ in columns}
    }
    for (name, component), cells in zip(columns, values, strict=True):
        filled[name][component] = cells
    return replace(rows, columns={**rows.columns, **filled})


def ragged_range(counts: Ints) -> tuple[Ints, Ints]:
    """Return the pairs (i, j) for each j below counts[i]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _runs(owners: Ints) -> Iterator[tuple[int, slice]]:
    """Yield the stretches of nodes that belong to one integral. With many axes, a matrix product for each pays."""
    for start, stop in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)), len(owners)]):
        yield owners[start], slice(start, stop)


def _axes(factors: Sequence[Factor], cov_sqrt: Floats) -> tuple[Floats, Ints, list[Factor]]:
    """Return the whitener (integrals, axes, parents), each integral's number of axes, and the factors in terms of z.

    This is Gram-Schmidt orthogonalisation of the predictors in their order, so the loadings are lower triangular.
    """
    count, size, width = cov_sqrt.shape
    weights = np.concatenate([factor.loadings for factor in factors], axis=1)
    vectors = np.concatenate([weights @ cov_sqrt, weights], axis=2)  # the second part follows the steps of the first
    least = _DEPENDENT * np.linalg.norm(np.abs(weights) @ np.abs(cov_sqrt), axis=2)
    most = min(weights.shape[1], size, width)
    basis, loadings = np.zeros((count, most, width + size)), np.zeros((*weights.shape[:2], most))
    ranks = np.zeros(count, dtype=int)
    for number in range(weights.shape[1]):
        vector, used = vectors[:, number], int(ranks.max())
        for _ in range(2 if used else 0):  # twice, to stay orthogonal
            along = np.einsum("iaw,iw->ia", basis[:, :used, :width], vector[:, :width])
            vector = vector - np.einsum("ia,iaw->iw", along, basis[:, :used])
            loadings[:, number, :used] += along
        lengths = np.linalg.norm(vector[:, :width], axis=1)
        new = np.flatnonzero((lengths > least[:, number]) & (ranks < most))
        basis[new, ranks[new]], loadings[new, number, ranks[new]] = vector[new] / lengths[new, None], lengths[new]
        ranks[new] += 1
    loadings[np.abs(loadings) <= least[..., None]] = 0.0
    parts = np.split(loadings, np.cumsum([factor.offset.shape[1] for factor in factors])[:-1], axis=1)
    loaded = [factor._replace(loadings=part) for factor, part in zip(factors, parts, strict=True)]
    return basis[:, : ranks.max(), width:], ranks, loaded


@np.errstate(all="ignore")
def _integrated(whole: Integrand, likelihoods: int, effort: Effort) -> tuple[Nodes, Floats, str]:
    """Integrate the first factors. Any others are second moments, which the rule must resolve as well.

    It is then adapted to the likelihood times 1 + moment / its rough average, and that is divided out of the weights.
    """
    integrand = replace(whole, factors=whole.factors[:likelihoods])
    if len(whole.factors) == likelihoods or not whole.dimensions:
        return integrate(integrand, effort)
    peaks, tilts = find_peaks(integrand), []
    for square in whole.factors[likelihoods:]:
        centre = square.predictors(peaks.mode[..., None])
        probes = centre + np.linalg.norm(square.loadings @ peaks.root, axis=2, keepdims=True) * _PROBES
        logs = square.log(whole.sources, probes) - _PROBES**2 / 2
        averages = np.zeros(whole.sources.max() + 1)
        averages[whole.sources] = np.nan_to_num(np.logaddexp.reduce(logs, axis=1), neginf=0.0)
        best = np.where(logs.max(axis=1) > -np.inf, logs.argmax(axis=1), len(_PROBES) // 2)
        apart = np.concatenate([centre, np.take_along_axis(probes, best[:, None, None], axis=2)], axis=2)
        apart[np.abs(_PROBES[best]) < 3] = np.nan  # a rule centred on one of two distant peaks would miss the other
        tilts.append(Factor(partial(_log_tilt, square, averages), square.offset, square.loadings, apart))
    nodes, errors, method = integrate(replace(whole, factors=[*integrand.factors, *tilts]), effort)
    added = sum(f.log(whole.sources[nodes.owners], f.take(nodes.owners).predictors(nodes.z[..., None])) for f in tilts)
    return nodes._replace(log_weights=nodes.log_weights - np.ravel(added)), errors, method


def _log_tilt(square: Factor, averages: Floats, sources: Ints, predictors: Floats) -> Floats:
    return np.logaddexp(0.0, square.log(sources, predictors) - averages[sources, None])
