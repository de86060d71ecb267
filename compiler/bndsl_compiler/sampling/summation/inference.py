"""Exact inference in a static network, with its Gaussians integrated out and its discrete variables summed out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from bndsl_compiler.ir.graph import ancestors, connected_components
from bndsl_compiler.ir.network import Role, case_parameters
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.summation.conditionals import Conditional, NeedsIntegral, NoClosedForm, is_known
from bndsl_compiler.sampling.summation.elimination import Elimination, Table, aligned, require_room
from bndsl_compiler.sampling.summation.factors import DiscreteFactor, Factor, GaussianFactor, ScalarFactor, of_values
from bndsl_compiler.sampling.summation.linear import Gaussians
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.tails import intersection

_Item = TypeVar("_Item")

_CHEAP_CELLS = 2**21


class Posterior:
    """The posterior of some targets, for each row of known values. `together` puts their Gaussians in one factor."""

    def __init__(self, query: Query, targets: Sequence[Target], together: bool = False) -> None:
        network, known = query.network, query.known
        needed = ancestors(network, [*(target.name for target in targets), *known, *query.likelihoods, *query.ranges])
        nodes = [name for name in network.nodes if name in needed]
        _require_closed_form(query, nodes, targets)
        conditionals = {
            name: Conditional.of_node(network, name, known, _ranges(query, name, targets)) for name in nodes
        }
        gaussians = {name for name in nodes if not (network.variables[name].discrete or name in network.non_gaussian)}
        unknown = {name for name in gaussians if not is_known(known, name)}
        links = [(parent, name) for name in gaussians for parent in network.parents[name] if parent in unknown]
        joined = [target.name for target in targets if together and target.name in unknown]
        links += [(joined[0], name) for name in joined]
        self.query = query
        self.factors: list[Factor] = []
        for group in connected_components(nodes, links):
            members = [conditionals[name] for name in group]
            if group[0] in gaussians:
                self.factors.append(GaussianFactor(query, members))
            elif group[0] in network.non_gaussian:
                self.factors.append(ScalarFactor(query, members))
            else:
                self.factors.append(DiscreteFactor(query, members))
        self.homes = {c.site.name: number for number, f in enumerate(self.factors) for c in f.conditionals}
        self._wanted = {self.homes[target.name] for target in targets if not is_known(known, target.name)}
        sizes = {name: network.variables[name].size for name in needed}
        self._plan = Elimination([factor.scope for factor in self.factors], sizes)
        self.cells = query.rows * (self._plan.cells + sum(factor.cells for factor in self.factors))

    @property
    def log_evidence(self) -> Floats:
        """The log probability of each row's evidence, up to a constant."""
        return np.broadcast_to(self._sums[0].logs, self.query.rows)

    def weights(self, name: str) -> Floats:
        """Return the probabilities of the scope of the variable's factor, of shape (rows, *scope)."""
        number = self.homes[name]
        logs = self._sums[1][number].logs + self._tables[number].logs
        total = aligned(self.log_evidence, (), self.factors[number].scope)
        return np.exp(logs - np.where(total == -np.inf, 0, total))

    def expectation(self, target: Target) -> Floats:
        """Return a mean, a tail probability or the probability of each state, of shape (rows, quantities)."""
        if is_known(self.query.known, target.name):
            found = of_values(self.query.network, target, self.query.known[target.name])
            return np.broadcast_to(found, (self.query.rows, found.shape[1]))
        weights = self.weights(target.name)[..., None]
        parts = weights * np.where(weights > 0, self.factors[self.homes[target.name]].expectation(target), 0)
        return parts.sum(tuple(range(1, parts.ndim - 1)))

    def mixture(self, targets: Sequence[Target]) -> tuple[Floats, Gaussians]:
        """Return the weights and components of Gaussian targets in one factor, with leading axes (rows, components)."""
        factor, weights = self.factors[self.homes[targets[0].name]], self.weights(targets[0].name)
        assert isinstance(factor, GaussianFactor)
        index = np.concatenate([factor.components(target) for target in targets])
        parts = (array.take(index, weights.ndim) for array in factor.conditioned.posterior)
        spread = (np.broadcast_to(part, weights.shape + part.shape[weights.ndim :]) for part in parts)
        flat = weights.reshape(len(weights), -1)
        return flat, Gaussians(*(part.reshape(flat.shape + part.shape[weights.ndim :]) for part in spread))

    def gradients(self, target: Target, quantity: int) -> dict[str, Floats]:
        """Return the gradient of one quantity of the target's expectation, in the entries of each parameter."""
        if is_known(self.query.known, target.name):
            return {}
        home, tables = self.homes[target.name], list(self._tables)
        answer = self.expectation(target)[0, quantity]
        tables[home] = tables[home]._replace(values=self.factors[home].expectation(target)[..., quantity] - answer)
        total, others = self._plan.run(tables, range(len(tables)))
        found: dict[str, Floats] = {}
        for number, (factor, table) in enumerate(zip(self.factors, tables, strict=True)):
            rest = others[number]
            excess = rest.values + table.values - total.values[0]
            own = (target, quantity) if number == home else None
            in_arrays = factor.gradients(rest.logs - total.logs[0], excess, own)
            for conditional, gradients in zip(factor.conditionals, in_arrays, strict=True):
                for name, gradient in conditional.pull_back(self.query.parameters, gradients).items():
                    found[name] = found.get(name, 0) + gradient
        return found

    @cached_property
    def _tables(self) -> list[Table]:
        require_room(self.cells)
        return [factor.table for factor in self.factors]

    @cached_property
    def _sums(self) -> tuple[Table, dict[int, Table]]:
        return self._plan.run(self._tables, self._wanted)


def in_batches(
    items: Sequence[_Item], posterior_of: Callable[[Sequence[_Item]], Posterior]
) -> Iterator[tuple[Sequence[_Item], Posterior]]:
    """Split targets or rows into halves until each part is cheap, and yield each part with its posterior."""
    posterior = posterior_of(items)
    if len(items) == 1 or posterior.cells <= _CHEAP_CELLS:
        yield items, posterior
    else:
        yield from in_batches(items[: len(items) // 2], posterior_of)
        yield from in_batches(items[len(items) // 2 :], posterior_of)


def expectations(query: Query, target: Target) -> tuple[Floats, Floats]:
    """Return each row's log evidence, and the target's expectation there, of shape (rows, quantities)."""

    def of_rows(rows: Sequence[int]) -> Posterior:
        known = {name: values[rows[0] : rows[-1] + 1] for name, values in query.known.items() if len(values) > 1}
        return Posterior(query.given(known), [target])

    found = [(own.log_evidence, own.expectation(target)) for _, own in in_batches(range(query.rows), of_rows)]
    logs, values = map(np.concatenate, zip(*found, strict=True))
    return logs, values


def require_possible(log_evidence: float) -> None:
    if not math.isfinite(log_evidence):
        raise NoClosedForm("the evidence has probability 0 in the NumPyro model")


def _ranges(query: Query, name: str, targets: Sequence[Target]) -> list[Range]:
    """Return the range that the evidence sets for a node, and then its part in each range that is asked about."""
    asked = (target.range for target in targets if target.name == name and target.range)
    return [query.within(name), *(intersection(query.within(name), own) for own in asked)]


def _require_closed_form(query: Query, nodes: Sequence[str], targets: Sequence[Target]) -> None:
    network = query.network
    for name in (target.name for target in targets):
        if network.variables[name].role is Role.INPUT and not is_known(query.known, name):
            raise NoClosedForm(f"nothing gives the input `{name}`")
    whole = {target.name for target in targets if not target.range}
    for name in query.ranges:
        if name in whole or name not in network.non_gaussian:
            raise NeedsIntegral(f"the range of `{name}` leaves no closed form")
    for name in nodes:
        if name in network.open_decisions:
            raise NoClosedForm(f"the decision `{name}` has no policy")
        if any(np.isnan(query.parameters[p]).any() for case in network.nodes[name] for p in case_parameters(case)):
            raise NoClosedForm(f"a parameter of `{name}` has no value")
        for parent in network.parents[name]:
            if parent in network.non_gaussian and parent not in query.known:
                child = network.variables[name].written_name
                raise NeedsIntegral(f"`{child}` has no closed form unless `{parent}` is given")
