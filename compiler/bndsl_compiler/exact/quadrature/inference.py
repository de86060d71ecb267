"""Runs a plan with sites on a batch of rows. A single query is a batch of one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce

import numpy as np

from bndsl_compiler.exact.distributions.mixture import FamilyMixture
from bndsl_compiler.exact.gaussian.matrices import moment_match
from bndsl_compiler.exact.node_scope import numeric_mixture, recorded
from bndsl_compiler.exact.quadrature.gaps import gaussian_ranges, relevant_rows
from bndsl_compiler.exact.quadrature.groups import GroupPosterior, Priors, ragged_range
from bndsl_compiler.exact.quadrature.methods import Effort, cruder
from bndsl_compiler.exact.quadrature.plan import IntegralPlan
from bndsl_compiler.exact.quadrature.sites import NodeSite
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.blocks import Block
from bndsl_compiler.exact.static.equations import possible
from bndsl_compiler.exact.static.factors import scope_states
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.junction_tree import Scope
from bndsl_compiler.exact.static.propagation import LogTable
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.results import Moments
from bndsl_compiler.ir.rows import Rows

Beliefs = dict[Scope, Floats]

_LIKELY = 1e-7  # the weight of a node at which an overflowing link is an error


class Integration(Inference):
    """A site counts in the rows that observe something at or below it, and in all of them if that is `queried`."""

    plan: IntegralPlan

    def __init__(
        self,
        plan: IntegralPlan,
        parameters: Parameters,
        rows: Rows,
        effort: Effort,
        queried: Collection[str] = (),
        placed: bool = True,
        penalty: Callable[[Block], Floats] | None = None,
    ) -> None:
        assert plan.whole and plan.ones is not None
        self.network, self.count = plan.whole, rows.count
        sites = {site.name: site for group in plan.site_groups for site in group.sites if isinstance(site, NodeSite)}
        taken = {*gaussian_ranges(self.network, rows), *((name, 0) for name in sites)}
        absent = np.zeros((1, rows.count))
        filled = {
            n: np.nan_to_num(rows.columns.get(n, absent)) for n in sites.keys() & self.network.non_gaussian.keys()
        }
        ranges = {column: within for column, within in rows.ranges.items() if column not in taken}
        skeleton = replace(rows, columns={**rows.columns, **filled}, ranges=ranges)
        super().__init__(plan, {**parameters, **plan.ones}, skeleton, placed, penalty)
        self.matters = relevant_rows(self.network, rows, queried)
        self._watched = {query.count_node: sites[query.count_node] for query in plan.asked if query.count_node in sites}
        rows = rows.take(slice(None)) if placed else replace(rows, lines=None)
        self.posteriors: list[GroupPosterior] = []
        for number, group in enumerate(plan.site_groups, len(plan.asked)):
            priors, watched = self._priors(number), [site for site in self._watched.values() if site in group.sites]
            found = GroupPosterior(group, priors, self.network, parameters, rows, self.matters, effort, watched)
            self.posteriors.append(found)
            logs, densities = self._dense(number, priors, found.log_integrals, -np.inf), found.densities
            self.log_tables.append(
                LogTable(logs, None if densities is None else self._dense(number, priors, densities, np.inf))
            )

    @property
    def method(self) -> str:
        return reduce(cruder, (posterior.method for posterior in self.posteriors), "")

    def errors(self, beliefs: Beliefs) -> Floats:
        """Return each row's error estimate: that of its integrals, averaged over their configurations."""
        total = np.zeros(self.count)
        for number, posterior in enumerate(self.posteriors):
            total += np.bincount(posterior.priors.places, self.shares(number, beliefs) * posterior.errors, self.count)
        return total

    def group_of(self, name: str) -> tuple[int, GroupPosterior]:
        return next(pair for pair in enumerate(self.posteriors) if name in (site.name for site in pair[1].group.sites))

    def shares(self, group: int, beliefs: Beliefs) -> Floats:
        """Return the belief in the configuration of each of a group's integrals."""
        return self._at(len(self.plan.asked) + group, self.posteriors[group].priors, beliefs)

    def conditional_moments(self, number: int) -> tuple[Floats, Floats]:
        """Return a query's mean (c, size, rows) and covariance (c, size, size, rows) in each configuration."""
        priors, mean, noise, links = self._regression(number)
        cov = noise @ noise.mT
        for posterior, index, gains in links:
            z_mean, z_cov = posterior.moments
            mean, cov = mean + np.einsum("isa,ia->is", gains, z_mean[index]), cov + gains @ z_cov[index] @ gains.mT
        dense = (self._dense(number, priors, part, 0.0) for part in (mean, cov))
        means, covs = (part.reshape(-1, self.count, *[mean.shape[1]] * axes) for axes, part in enumerate(dense, 1))
        return np.moveaxis(means, 1, -1), np.moveaxis(covs, 1, -1)

    def moments(self, number: int, beliefs: Beliefs) -> Moments:
        """Return the mean (size, rows) and the covariance of a query's Gaussians, or of its numeric site."""
        if self.plan.asked[number].count_node:
            return self._site_moments(*self.site_by_node(number, beliefs))
        weights = beliefs[self.plan.sources[number].scope]
        weights = np.broadcast_to(weights, (*weights.shape[:-1], self.count)).reshape(-1, self.count)
        return Moments(*moment_match(weights, *self.conditional_moments(number)))

    def gaussians_by_node(self, number: int, beliefs: Beliefs) -> tuple[Floats, Floats, Floats]:
        """Return weights, and the means and variances (nodes, size) of a query that only one group informs."""
        priors, mean, noise, [(posterior, index, gains)] = self._regression(number)
        counts = np.bincount(posterior.owners, minlength=len(posterior.errors))
        own, step = ragged_range(counts[index])
        nodes = np.argsort(posterior.owners, kind="stable")[(counts.cumsum() - counts)[index[own]] + step]
        means = np.concatenate([posterior.z[nodes[own == i]] @ gains[i].T + mean[i] for i in range(len(mean))])
        return self._at(number, priors, beliefs)[own] * posterior.weights[nodes], means, (noise**2).sum(axis=2)[own]

    def site_by_node(self, number: int, beliefs: Beliefs) -> tuple[Floats, FamilyMixture, Ints]:
        """Return each node's weight, a queried numeric site's distribution there, and the row of the table."""
        site = self._watched[self.plan.asked[number].count_node]
        group, posterior = self.group_of(site.name)
        rows, owners = posterior.completed(self.shares(group, beliefs))
        assert rows.weights is not None
        reader, ones = Reader(rows, placed=posterior.rows.lines is not None), np.ones(rows.count)
        states, missing = site.node.states_in(reader), np.isnan(recorded(site.node, reader))
        each = numeric_mixture(site.node, self._parameters, states, reader, ones, missing, rows.weights > _LIKELY)
        return rows.weights, each, posterior.priors.places[owners]

    @np.errstate(all="ignore")
    def _site_moments(self, weights: Floats, by_node: FamilyMixture, places: Ints) -> Moments:
        each = by_node.moments()
        mean = np.bincount(places, weights * each.mean[0], self.count)
        squares = weights * (each.cov[0, 0] + (each.mean[0] - mean[places]) ** 2)
        variance = np.where(np.isfinite(mean), np.bincount(places, squares, self.count), np.inf)
        return Moments(mean.astype(float)[None], variance[None, None])

    def _regression(self, number: int) -> tuple[Priors, Floats, Floats, list[tuple[GroupPosterior, Ints, Floats]]]:
        """Write a query's columns as a mean, noise that no site informs, and gains on the z of each group.

        With the gains comes the group's integral for each of the query's configurations.
        """
        plan, priors, links = self.plan, self._priors(number), []
        columns = plan.queries[number].columns
        own = [columns.index(column) for column in plan.asked[number].columns]
        noise = priors.cov_sqrt[:, own]
        for group in plan.informing[number]:
            posterior, query = self.posteriors[group], len(plan.asked) + group
            numbers = self._dense(query, posterior.priors, np.arange(len(posterior.errors)), 0)
            index = numbers[(*(priors.states[name] for name in plan.sources[query].scope), priors.places)]
            parents = [columns.index(column) for column in posterior.group.query.columns]
            axes = posterior.whitener[index] @ priors.cov_sqrt[:, parents]
            links.append((posterior, index, gains := noise @ axes.mT))
            noise = noise - gains @ axes
        return priors, priors.mean[:, own], noise, links

    def _priors(self, number: int) -> Priors:
        scope, block, _ = self.plan.sources[number]
        shape = (*(self.network.variables[name].size for name in scope), self.count)
        allowed = np.broadcast_to(possible(scope_states(scope, scope, self.network, self.rows), self.rows), shape)
        configurations, places = np.nonzero(allowed.reshape(-1, self.count))
        states = dict(zip(scope, np.unravel_index(configurations, shape[:-1]) if scope else (), strict=True))
        (mean, cov_sqrt), system = self.gaussians(number)
        combinations = configurations // (allowed.size // self.count // (block.combinations if block else 1))
        patterns = system.patterns[places] if system else places
        return Priors(
            configurations,
            places,
            states,
            mean[combinations % len(mean), :, places % mean.shape[-1]],
            cov_sqrt[combinations % len(cov_sqrt), patterns % cov_sqrt.shape[1]],
        )

    def _dense(self, number: int, priors: Priors, values: np.ndarray, elsewhere: float) -> np.ndarray:
        """Lay out a value for each possible configuration as (*scope, rows, ...)."""
        shape = [self.network.variables[name].size for name in self.plan.sources[number].scope]
        dense = np.full((*shape, self.count, *values.shape[1:]), elsewhere)
        dense[(*priors.states.values(), priors.places)] = values
        return dense

    def _at(self, number: int, priors: Priors, beliefs: Beliefs) -> Floats:
        belief = beliefs[self.plan.sources[number].scope]
        return belief[(*priors.states.values(), priors.places % belief.shape[-1])]
