"""The expected utilities of an influence diagram, from the conditional distributions of the NumPyro model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, term_refs
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.transforms.censoring import uncensored
from bndsl_compiler.sampling.summation.blocks import integrated_blocks
from bndsl_compiler.sampling.summation.conditionals import Conditional, perturbed
from bndsl_compiler.sampling.summation.elimination import Elimination, Scope, Table, aligned, require_room, union


class Policy(NamedTuple):
    scope: Scope
    actions: Ints  # (rows, *scope)


class StrategyValue(NamedTuple):
    """The expected utility of a strategy, and that of each action in each situation of a decision.

    Arrays have a first axis of rows. In a situation that cannot arise, the utilities are 0.
    """

    expected_utility: Floats
    log_chances: dict[str, Floats]  # by decision: of each situation
    utilities: dict[str, Floats]  # by decision: of each situation and action


@dataclass(frozen=True, eq=False)
class Diagram:
    """An influence diagram whose tables are over discrete variables alone."""

    sizes: Mapping[str, int]
    chances: list[Table]
    sees: Mapping[str, Scope]  # by decision
    utilities: list[Table]
    # Of each chance variable, integrated ones included, and of each utility under its number.
    parents: Mapping[str | int, Scope]
    evidence: Mapping[str, int] = field(default_factory=dict)  # states that every decision knows
    # Where tables are integrated numerically: independent estimates of `chances` and `utilities`.
    estimates: Sequence[tuple[list[Table], list[Table]]] = ()
    integrated: float = 0.0  # the size of the utilities that are integrated means

    @classmethod
    def of(cls, network: Network, parameters: Parameters, also: Collection[str] = ()) -> Diagram:
        """Read the decisions, the utilities, the discrete variables `also`, and their ancestors."""
        network = uncensored(network)
        terms = [(utility.name, term) for utility in network.utilities for term in utility.terms]
        read = [ref.name for _, term in terms for ref in term_refs(term)]
        needed = ancestors(network, [*network.open_decisions, *also, *read])
        nodes = [name for name in network.nodes if name in needed]
        sizes = {name: network.variables[name].size for name in nodes if network.variables[name].discrete}
        sees = {name: network.parents[name] for name in sizes if name in network.open_decisions}
        numbers = (name for name in nodes if name not in sizes)
        wanted = {*read, *(parent for name in numbers for parent in network.parents[name])}
        blocks = list(integrated_blocks(network, parameters, nodes, wanted))
        parents: dict[str | int, Scope] = {name: network.parents[name] for block in blocks for name in block.nodes}
        means = _Means(network, parameters)
        for name, term in terms:
            means.substitute(Conditional.of_utility(network, name, term), {(): np.ones((1, 1))})
        for name in reversed(nodes):
            if name in means.weights and name not in parents:
                means.substitute(Conditional.of_node(network, name, {}), means.weights.pop(name))
        chances, utilities = [], means.tables
        parents |= enumerate(table.scope for table in utilities)
        for name in sizes:
            if name not in sees and name not in parents:
                conditional = Conditional.of_node(network, name, {})
                parents[name], probs = narrowed(conditional.site.scope, *conditional.read(parameters))
                chances.append(Table.of_probs((*parents[name], name), probs))
        closed = len(utilities)
        for block in blocks:
            chances.append(Table.of_probs(block.scope, block.probs))
            for name, mean in block.means.items():
                for scope, weight in means.weights[name].items():
                    parents[len(utilities)] = (*scope, name)
                    utilities.append(_expected(scope, weight, block.scope, mean))
        estimates = [(_row(chances, row), _row(utilities, row)) for row in range(len(blocks[0].probs) if blocks else 1)]
        size = float(sum(np.abs(table.values[0]).max() for table in utilities[closed:]))
        return cls(sizes, estimates[0][0], sees, estimates[0][1], parents, estimates=estimates[1:], integrated=size)

    @property
    def replicates(self) -> list[Diagram]:
        """The diagram of each independent estimate. Their spread measures the error of what this one gives."""
        return [replace(self, chances=own[0], utilities=own[1], estimates=()) for own in self.estimates]

    @property
    def span(self) -> float:
        """A bound on the difference between any two expected utilities."""
        return float(sum(np.ptp(table.values) for table in self.utilities))

    def value(self, policies: Mapping[str, Policy]) -> float:
        plan = self.plan({name: policy.scope for name, policy in policies.items()})
        return float(self.evaluate(plan, policies, ()).expected_utility[0])

    def perturbed(self, rng: np.random.Generator) -> Diagram:
        return replace(self, utilities=[u._replace(values=perturbed(u.values, rng)) for u in self.utilities])

    def plan(self, scopes: Mapping[str, Scope]) -> Elimination:
        """Plan the evaluation of policies with these scopes."""
        families = [(*scopes[name], name) for name in self.sees]
        plan = Elimination([*families, *(table.scope for table in self._tables())], self.sizes)
        require_room(plan.cells)
        return plan

    def evaluate(
        self, plan: Elimination, policies: Mapping[str, Policy], wanted: Collection[str], log_lapse: float = -np.inf
    ) -> StrategyValue:
        """Evaluate a strategy, and the options of the `wanted` decisions. `log_lapse` weighs the actions not chosen."""
        tables = []
        for name in self.sees:
            scope, actions = policies[name]
            logs = np.where(actions[..., None] == np.arange(self.sizes[name]), 0.0, log_lapse)
            tables.append(Table((*scope, name), logs, np.zeros((1, *logs.shape[1:]))))
        numbers = {name: number for number, name in enumerate(self.sees) if name in wanted}
        total, others = plan.run([*tables, *self._tables()], numbers.values())
        log_chances, utilities = {}, {}
        for name, number in numbers.items():
            logs, values = others[number][1:]
            log_chances[name] = logs[..., 0] - aligned(total.logs, (), policies[name].scope)
            utilities[name] = np.where(logs == -np.inf, 0, values)
        return StrategyValue(total.values, log_chances, utilities)

    def _tables(self) -> list[Table]:
        observed = (Table.of_probs((name,), np.eye(self.sizes[name])[[i]]) for name, i in self.evidence.items())
        return [*self.chances, *self.utilities, *observed]


def narrowed(scope: Scope, array: NDArray[Any]) -> tuple[Scope, NDArray[Any]]:
    """Drop the variables on which an array of shape (rows, *scope, ...) does not depend."""
    for axis, name in reversed(list(enumerate(scope, 1))):
        if (array == array.take([0], axis)).all():
            scope, array = tuple(other for other in scope if other != name), array.take(0, axis)
    return scope, array


def _row(tables: Sequence[Table], row: int) -> list[Table]:
    return [Table(scope, *(a[row : row + 1] if len(a) > 1 else a for a in arrays)) for scope, *arrays in tables]


def _expected(scope: Scope, weight: Floats, own: Scope, mean: Floats) -> Table:
    """Return the utility of a variable, from the utility of each unit and from its mean, each over its scope."""
    wider = union([scope, own])
    return Table.of_values(*narrowed(wider, np.vecdot(aligned(weight, scope, wider), aligned(mean, own, wider))))


class _Means:
    """Replaces the continuous variables of a linear utility by their conditional means, children first."""

    def __init__(self, network: Network, parameters: Parameters) -> None:
        self.network, self.parameters = network, parameters
        self.tables: list[Table] = []
        # The utility of one unit of each component, as a sum of arrays of shape (1, *scope, components).
        self.weights: dict[str, dict[Scope, Floats]] = defaultdict(dict)

    def substitute(self, conditional: Conditional, weights: Mapping[Scope, Floats]) -> None:
        site = conditional.site
        offset, slopes, *_ = conditional.read(self.parameters)
        if site.name in site.network.non_gaussian:  # its second array is its mean, and it has no linear parents
            offset, slopes = slopes[..., None], np.zeros((*slopes.shape, 1, 0))
        for scope, weight in weights.items():
            self.tables.append(_expected(scope, weight, site.scope, offset))
            wider = union([scope, site.scope])
            passed = (aligned(weight, scope, wider)[..., None] * aligned(slopes, site.scope, wider)).sum(-2)
            end = 0
            for parent in site.linear:
                start, end = end, end + self.network.variables[parent].size
                own, array = narrowed(wider, passed[..., start:end])
                if array.any():
                    key = tuple(sorted(own))
                    self.weights[parent][key] = self.weights[parent].get(key, 0) + aligned(array, own, key)
