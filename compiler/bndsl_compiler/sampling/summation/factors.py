"""The factors of a static network's posterior, as tables over its unknown discrete variables.

Gaussian nodes that unknown values couple form one factor, which is conditioned once for each combination of their
discrete parents. Every other node is a factor of its own.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.special import ndtr

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.summands import IMPOSSIBLE, POINT_MASS
from bndsl_compiler.sampling.summation.conditionals import Conditional, is_known, perturbed
from bndsl_compiler.sampling.summation.elimination import Scope, Table, aligned, union
from bndsl_compiler.sampling.summation.linear import Conditioned
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.tails import intersection
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_WORK = 2e9  # entries of square roots that observations update, for one row
_PRODUCT_COST = 0.02  # of one term of a matrix product, in those units


class Factor(ABC):
    """The factor of some nodes in the joint distribution of the discrete variables and the evidence."""

    def __init__(self, query: Query, conditionals: Sequence[Conditional]) -> None:
        self.query, self.conditionals = query, conditionals
        self.name = conditionals[0].site.name
        self.variables = query.network.variables
        unknown_state = self.variables[self.name].discrete and self.name not in query.known
        self.scope: Scope = union([*(c.site.scope for c in conditionals), [self.name] if unknown_state else []])
        self.shape = tuple(self.variables[name].size for name in self.scope)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def arrays(self) -> list[list[Floats]]:
        read = (conditional.read(self.query.parameters) for conditional in self.conditionals)
        return [[perturbed(array, self.query.perturbation) for array in arrays] for arrays in read]

    @property
    @abstractmethod
    def table(self) -> Table: ...

    @abstractmethod
    def expectation(self, target: Target) -> Floats:
        """Return the target's expectation given the scope and the evidence, of shape (rows, *scope, quantities)."""

    @abstractmethod
    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        """Return the gradient of an answer in each of `arrays`.

        Over the scope, `rest` is the log of the other factors' share of the posterior, and `excess` is the answer given
        those states less the answer itself. `own` is the quantity that is the answer, if this factor holds it.
        """


class DiscreteFactor(Factor):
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


class ScalarFactor(Factor):
    """A number that is not Gaussian. The first range of its site is the one that the evidence sets."""

    @property
    def variance(self) -> Floats:
        return self.arrays[0][-1]

    @property
    def table(self) -> Table:
        logs, _, mass, *_ = self.arrays[0]
        with np.errstate(divide="ignore"):
            logs = np.where(logs > IMPOSSIBLE, logs, -np.inf) if self.name in self.query.known else np.log(mass)
        return Table(self.scope, logs, np.zeros((1, *self.shape)))

    def expectation(self, target: Target) -> Floats:
        return (self.arrays[0][self._position(target)] / self._mass)[..., None]

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        probs = np.exp(rest + self.table.logs)
        found = [np.zeros(array.shape) for array in self.arrays[0]]
        if self.name in self.query.known:
            found[0] += probs * excess
        else:
            found[2] += probs * (excess - (self.expectation(own[0])[..., 0] if own else 0)) / self._mass
        if own:
            found[self._position(own[0])] += probs / self._mass
        return [found]

    @property
    def _mass(self) -> Floats:
        return np.where(self.arrays[0][2] > 0, self.arrays[0][2], 1)

    def _position(self, target: Target) -> int:
        ranges = self.conditionals[0].site.tails
        return 2 + ranges.index(intersection(ranges[0], target.range)) if target.range else 1


class GaussianFactor(Factor):
    """Linear equations with a constant for each known parent, and then the components of the nodes."""

    def __init__(self, query: Query, conditionals: Sequence[Conditional]) -> None:
        super().__init__(query, conditionals)
        constants = [name for name in union(c.site.linear for c in conditionals) if is_known(query.known, name)]
        names = [*constants, *(conditional.site.name for conditional in conditionals)]
        ends = list(accumulate(self.variables[name].size for name in names))
        spans = [(name, slice(end - self.variables[name].size, end)) for name, end in zip(names, ends, strict=True)]
        self.size = ends[-1]
        self._constants, self._own = dict(spans[: len(constants)]), dict(spans[len(constants) :])

    @property
    def cells(self) -> int:
        return math.prod(self.shape) * self.size**2

    def components(self, target: Target) -> Any:
        index = np.r_[self._own[target.name]]
        return index if target.component is None else index[[target.component]]

    @cached_property
    def conditioned(self) -> Conditioned:
        known = {name: self.query.known[name] for name in (*self._constants, *self._own) if name in self.query.known}
        observations = sum(np.count_nonzero(~np.isnan(known[name][0])) for name in self._own if name in known)
        if self.cells * (observations + self.size * _PRODUCT_COST) > _MOST_WORK:
            raise Unchecked(f"conditioning {self.size:,} coupled Gaussians would take too long")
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
                observed += (span.start + np.flatnonzero(~np.isnan(known[name][0]))).tolist()
        return Conditioned(offset, weights, root, values, observed)

    @property
    def table(self) -> Table:
        logs, point_masses = self.conditioned.log_density, self.conditioned.point_masses
        return Table(self.scope, logs + POINT_MASS * (point_masses - point_masses.max()), np.zeros((1, *self.shape)))

    def expectation(self, target: Target) -> Floats:
        return _tail(target, *self._moments(target))[0] if target.range else self._moments(target)[0]

    def gradients(self, rest: Floats, excess: Floats, own: tuple[Target, int] | None) -> list[list[Floats]]:
        probs = np.exp(rest + self.table.logs)
        component, of_mean, of_variance = 0, 0 * probs, 0 * probs
        if own:
            target, quantity = own
            component, of_mean = self.components(target)[quantity], probs
            if target.range:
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


def of_values(network: Network, target: Target, value: Any) -> Floats:
    """Return the quantities whose expectations the target asks for, in each row of values."""
    variable = network.variables[target.name]
    if variable.discrete:
        return np.eye(variable.size)[value]
    value = value if target.component is None else value[..., [target.component]]
    return _tail(target, value, np.zeros(1))[0] if target.range else value


def _tail(target: Target, mean: Floats, std: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the probability of a Gaussian's range, and its derivatives in the mean and in the variance."""
    assert target.range
    noisy = std > 0
    std = np.where(noisy, std, 1)
    low, high = (np.clip((end - mean) / std, -50, 50) for end in (target.range.low, target.range.high))
    at_low, at_high = (noisy * np.exp(-(z**2) / 2) / (std * math.sqrt(2 * math.pi)) for z in (low, high))
    probs = np.where(low < 0, ndtr(high) - ndtr(low), ndtr(-low) - ndtr(-high))
    of_variance = (at_low * low - at_high * high) / (2 * std)
    return np.where(noisy, probs, target.range.contains(mean)), at_low - at_high, of_variance
