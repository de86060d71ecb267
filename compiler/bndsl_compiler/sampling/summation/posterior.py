"""The posterior of a static network, with its Gaussians integrated out and its discrete variables summed out.

Gaussian nodes that unknown values couple form one factor, which is conditioned once for each combination of their
discrete parents. Every other node is a factor of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from scipy.special import ndtr

from bndsl_compiler.ir.graph import ancestors, connected_components
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network, Role, case_parameters
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters
from bndsl_compiler.ir.questions import Evidence, Likelihood, Target, intervened
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.sampling.summands import Unchecked
from bndsl_compiler.sampling.summation.conditionals import (
    Conditional,
    Known,
    NoClosedForm,
    is_known,
    parameter_gradients,
    perturbed,
)
from bndsl_compiler.sampling.summation.elimination import Elimination, Scope, Table, aligned, union
from bndsl_compiler.sampling.summation.linear import Conditioned, Gaussians

_Found = TypeVar("_Found")

POINT_MASS = 1e6  # stands for the infinite log density at a point mass
BYTES_PER_CELL = 64
_CHEAP_CELLS = 2**21
_LEAST_RATE = 1e-100  # stands for 0, at which a count's probability has a derivative but its logarithm has none


@dataclass(frozen=True, eq=False)
class Query:
    """A network in which the variables that `do` sets are inputs, and the evidence on it."""

    network: Network
    parameters: Parameters
    known: Known
    likelihoods: Mapping[str, Floats] = field(default_factory=dict)
    perturbation: np.random.Generator | None = None  # see `perturbed`

    @classmethod
    def of(cls, network: Network, parameters: Parameters, evidence: Evidence) -> Query:
        known: dict[str, Any] = {}
        likelihoods: dict[str, Floats] = {}
        for item in evidence:
            if isinstance(item, Likelihood):
                likelihoods[item.name] = likelihoods.get(item.name, 1) * np.array(item.weights)
            elif isinstance(item.value, tuple):
                known[item.name] = np.fmin(known.get(item.name, np.nan), [item.value])
            else:
                known[item.name] = np.array([item.value])
        set_by_hand = intervened(evidence) | (network.open_decisions & known.keys())
        return cls(intervene(network, set_by_hand), parameters, known, likelihoods)

    def given(self, known: Known) -> Query:
        return replace(self, known={**self.known, **known})

    @property
    def rows(self) -> int:
        return max(map(len, self.known.values()), default=1)


class Posterior:
    """The posterior of some targets, for each row of known values. `together` puts their Gaussians in one factor."""

    def __init__(self, query: Query, targets: Sequence[Target], together: bool = False) -> None:
        network, known = query.network, query.known
        needed = ancestors(network, [*(target.name for target in targets), *known, *query.likelihoods])
        nodes = [name for name in network.nodes if name in needed]
        _require_closed_form(query, nodes, targets)
        conditionals = {
            name: Conditional.of_node(network, name, known, [t.tail for t in targets if t.name == name and t.tail])
            for name in nodes
        }
        gaussians = {name for name in nodes if not (network.variables[name].discrete or name in network.non_gaussian)}
        unknown = {name for name in gaussians if not is_known(known, name)}
        links = [(parent, name) for name in gaussians for parent in network.parents[name] if parent in unknown]
        joined = [target.name for target in targets if together and target.name in unknown]
        links += [(joined[0], name) for name in joined]
        self.query, self.factors = query, list[_Factor]()
        for group in connected_components(nodes, links):
            kind = _Gaussian if group[0] in gaussians else _Count if group[0] in network.non_gaussian else _Discrete
            self.factors.append(kind(query, [conditionals[name] for name in group]))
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
        parts = self.weights(target.name)[..., None] * self.factors[self.homes[target.name]].expectation(target)
        return parts.sum(tuple(range(1, parts.ndim - 1)))

    def mixture(self, targets: Sequence[Target]) -> tuple[Floats, Gaussians]:
        """Return the weights and components of Gaussian targets in one factor, with leading axes (rows, components)."""
        factor, weights = self.factors[self.homes[targets[0].name]], self.weights(targets[0].name)
        assert isinstance(factor, _Gaussian)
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
        conditionals, gradients = [], []
        for number, (factor, table) in enumerate(zip(self.factors, tables, strict=True)):
            rest = others[number]
            excess = rest.values + table.values - total.values[0]
            own = (target, quantity) if number == home else None
            conditionals += factor.conditionals
            gradients += factor.gradients(rest.logs - total.logs[0], excess, own)
        return parameter_gradients(conditionals, gradients, self.query.parameters)

    @cached_property
    def _tables(self) -> list[Table]:
        if self.cells * BYTES_PER_CELL > memory_limit():
            raise Unchecked("summing over NumPyro's densities would take more memory than `--memory` allows")
        return [factor.table for factor in self.factors]

    @cached_property
    def _sums(self) -> tuple[Table, dict[int, Table]]:
        return self._plan.run(self._tables, self._wanted)


def with_positive_rates(network: Network, parameters: Parameters) -> Parameters:
    """Raise each rate of 0 by too little to change any answer, which gives its derivative from above."""
    rates = (name for name, parameter in network.parameters.items() if parameter.kind is Kind.POSITIVE)
    return {**parameters, **{name: np.maximum(parameters[name], _LEAST_RATE) for name in rates}}


def in_batches(
    items: Sequence[_Found], posterior_of: Callable[[Sequence[_Found]], Posterior]
) -> Iterator[tuple[Sequence[_Found], Posterior]]:
    """Split targets or rows into halves until each part is cheap, and yield each part with its posterior."""
    posterior = posterior_of(items)
    if len(items) == 1 or posterior.cells <= _CHEAP_CELLS:
        yield items, posterior
    else:
        yield from in_batches(items[: len(items) // 2], posterior_of)
        yield from in_batches(items[len(items) // 2 :], posterior_of)


def expectations(query: Query, target: Target) -> Floats:
    """Return the target's expectation in each row, of shape (rows, quantities)."""

    def of_rows(rows: Sequence[int]) -> Posterior:
        return Posterior(
            query.given({k: v[rows[0] : rows[-1] + 1] for k, v in query.known.items() if len(v) > 1}), [target]
        )

    found = []
    for _, posterior in in_batches(range(query.rows), of_rows):
        require_possible(posterior.log_evidence.min())
        found.append(posterior.expectation(target))
    return np.concatenate(found)


def require_possible(log_evidence: float) -> None:
    if not math.isfinite(log_evidence):
        raise NoClosedForm("the evidence has probability 0 in the NumPyro model")


def _require_closed_form(query: Query, nodes: Sequence[str], targets: Sequence[Target]) -> None:
    network = query.network
    for name in (target.name for target in targets):
        if network.variables[name].role is Role.INPUT and not is_known(query.known, name):
            raise NoClosedForm(f"nothing gives the input `{name}`")
    for name in nodes:
        if name in network.open_decisions:
            raise NoClosedForm(f"the decision `{name}` has no policy")
        if any(np.isnan(query.parameters[p]).any() for case in network.nodes[name] for p in case_parameters(case)):
            raise NoClosedForm(f"a parameter of `{name}` has no value")
        for parent in network.parents[name]:
            if parent in network.non_gaussian and parent not in query.known:
                raise NoClosedForm(f"`{name}` has no closed form unless `{parent}` is given")


def of_values(network: Network, target: Target, value: Any) -> Floats:
    """Return the quantities whose expectations the target asks for, in each row of values."""
    variable = network.variables[target.name]
    if variable.discrete:
        return np.eye(variable.size)[value]
    value = value if target.component is None else value[:, [target.component]]
    return _tail(target, value, np.zeros(1))[0] if target.tail else value


def _tail(target: Target, mean: Floats, std: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a Gaussian's tail probability, and its derivatives in the mean and in the variance."""
    assert target.tail
    sign, noisy = 1 if ">" in target.tail.operator else -1, std > 0
    gap, std = sign * (mean - target.tail.threshold), np.where(noisy, std, 1)
    density = noisy * np.exp(-((gap / std) ** 2) / 2) / (std * math.sqrt(2 * math.pi))
    certain = gap >= 0 if "=" in target.tail.operator else gap > 0
    return np.where(noisy, ndtr(gap / std), certain), sign * density, -density * gap / (2 * std**2)


class _Factor:
    """The factor of some nodes in the joint distribution of the discrete variables and the evidence."""

    def __init__(self, query: Query, conditionals: Sequence[Conditional]) -> None:
        self.query, self.conditionals, self.name = query, conditionals, conditionals[0].site.name
        self.variables = query.network.variables
        unknown_state = self.variables[self.name].discrete and self.name not in query.known
        self.scope: Scope = union([*(c.site.scope for c in conditionals), [self.name] * unknown_state])
        self.shape = tuple(self.variables[name].size for name in self.scope)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def arrays(self) -> list[list[Floats]]:
        read = (conditional.read(self.query.parameters) for conditional in self.conditionals)
        return [[perturbed(array, self.query.perturbation) for array in arrays] for arrays in read]

    @property
    def table(self) -> Table:
        raise NotImplementedError

    def expectation(self, target: Target) -> Floats:
        """Return the target's expectation given the scope and the evidence, of shape (rows, *scope, quantities)."""
        raise NotImplementedError

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        """Return the gradient of an answer in each of `arrays`.

        Over the scope, `rest` is the log of the other factors' share of the posterior, and `excess` is the answer given
        those states less the answer itself. `own` is the quantity that is the answer, if this factor holds it.
        """
        raise NotImplementedError


class _Discrete(_Factor):
    @cached_property
    def _likelihood(self) -> Floats:
        """The weight that the evidence gives to each state, in a shape that broadcasts to the probabilities."""
        size, state = self.variables[self.name].size, self.query.known.get(self.name)
        weights = np.ones((1, size)) if state is None else state[:, None] == np.arange(size)
        return aligned(weights * self.query.likelihoods.get(self.name, 1), (), self.conditionals[0].site.scope)

    @property
    def table(self) -> Table:
        probs = self.arrays[0][0] * self._likelihood
        return Table.of_probs(self.scope, probs.sum(-1) if self.name in self.query.known else probs)

    def expectation(self, target: Target) -> Floats:
        return np.broadcast_to(np.eye(self.shape[-1]), (1, *self.shape, self.shape[-1]))

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        with np.errstate(over="ignore", invalid="ignore"):
            slopes = np.where(excess == 0, 0, np.exp(rest) * excess)
            return [[(slopes[..., None] if self.name in self.query.known else slopes) * self._likelihood]]


class _Count(_Factor):
    @property
    def table(self) -> Table:
        logs = self.arrays[0][0]
        logs = np.where(logs > -1e29, logs, -np.inf) if self.name in self.query.known else np.zeros(logs.shape)
        return Table(self.scope, logs, np.zeros((1, *self.shape)))

    def expectation(self, target: Target) -> Floats:
        return self.arrays[0][self._position(target)][..., None]

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        probs, found = np.exp(rest + self.table.logs), [np.zeros(array.shape) for array in self.arrays[0]]
        found[0] += probs * excess * (self.name in self.query.known)
        if own:
            found[self._position(own[0])] += probs
        return [found]

    def _position(self, target: Target) -> int:
        return 2 + self.conditionals[0].site.tails.index(target.tail) if target.tail else 1


class _Gaussian(_Factor):
    """Its equations have a constant for each known parent, and then the components of its nodes."""

    def __init__(self, query: Query, conditionals: Sequence[Conditional]) -> None:
        super().__init__(query, conditionals)
        constants = [name for name in union(c.site.linear for c in conditionals) if is_known(query.known, name)]
        names = [*constants, *(conditional.site.name for conditional in conditionals)]
        ends = list(accumulate(self.variables[name].size for name in names))
        spans = [(name, slice(end - self.variables[name].size, end)) for name, end in zip(names, ends, strict=True)]
        self.size, self._constants, self._own = ends[-1], dict(spans[: len(constants)]), dict(spans[len(constants) :])

    @property
    def cells(self) -> int:
        return math.prod(self.shape) * self.size**2

    def components(self, target: Target) -> Any:
        index = np.r_[self._own[target.name]]
        return index if target.component is None else index[[target.component]]

    @cached_property
    def conditioned(self) -> Conditioned:
        known = {name: self.query.known[name] for name in (*self._constants, *self._own) if name in self.query.known}
        rows = max(len(array) for array in (*known.values(), *(arrays[0] for arrays in self.arrays)))
        offset, values = np.zeros((2, rows, *self.shape, self.size))
        weights, root = np.zeros((2, *offset.shape, self.size))
        for name, span in self._constants.items():
            offset[..., span] = aligned(known[name], (), self.scope)
        observed = []
        for conditional, arrays in zip(self.conditionals, self.arrays, strict=True):
            name, span = conditional.site.name, self._own[conditional.site.name]
            offset[..., span], weights[..., span, self._parents(conditional)], root[..., span, span] = (
                aligned(array, conditional.site.scope, self.scope) for array in arrays
            )
            if name in known:
                values[..., span] = aligned(known[name], (), self.scope)
                observed += list(span.start + np.flatnonzero(~np.isnan(known[name][0])))
        return Conditioned(offset, weights, root, values, observed)

    @property
    def table(self) -> Table:
        logs, point_masses = self.conditioned.log_density, self.conditioned.point_masses
        return Table(self.scope, logs + POINT_MASS * (point_masses - point_masses.max()), np.zeros((1, *self.shape)))

    def expectation(self, target: Target) -> Floats:
        return _tail(target, *self._moments(target))[0] if target.tail else self._moments(target)[0]

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        probs = np.exp(rest + self.table.logs)
        component, of_mean, of_variance = 0, 0 * probs, 0 * probs
        if own:
            target, quantity = own
            component, of_mean = self.components(target)[quantity], probs
            if target.tail:
                of_mean, of_variance = (probs * slope[..., 0] for slope in _tail(target, *self._moments(target))[1:])
        offset, weights, root = self.conditioned.gradients(probs * excess, component, of_mean, of_variance)
        found = []
        for conditional in self.conditionals:
            span, scope = self._own[conditional.site.name], conditional.site.scope
            parts = offset[..., span], weights[..., span, self._parents(conditional)], root[..., span, span]
            wider = union([scope, self.scope])
            others = tuple(range(1 + len(scope), 1 + len(wider)))
            found.append([aligned(part, self.scope, wider).sum(others) for part in parts])
        return found

    def _moments(self, target: Target) -> tuple[Floats, Floats]:
        posterior, index = self.conditioned.posterior, self.components(target)
        return posterior.mean[..., index], np.linalg.norm(posterior.root[..., index, :], axis=-1)

    def _parents(self, conditional: Conditional) -> Any:
        return np.r_[(slice(0), *(self._constants.get(name) or self._own[name] for name in conditional.site.linear))]
