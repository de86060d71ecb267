"""The expected utilities of an influence diagram, from the conditional distributions of the NumPyro model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, term_refs
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.transforms.censoring import uncensored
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
    """An influence diagram over discrete variables alone."""

    sizes: Mapping[str, int]
    chances: Mapping[str, Table]  # each scope ends with the table's own variable
    sees: Mapping[str, Scope]  # by decision
    utilities: list[Table]
    evidence: Mapping[str, int]  # states that every decision knows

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
        chances = {}
        for name in sizes:
            if name not in sees:
                conditional = Conditional.of_node(network, name, {})
                scope, probs = narrowed(conditional.site.scope, *conditional.read(parameters))
                chances[name] = Table.of_probs((*scope, name), probs)
        means = _Means(network, parameters)
        for name, term in terms:
            means.substitute(Conditional.of_utility(network, name, term), {(): np.ones((1, 1))})
        for name in reversed(nodes):
            if name in means.weights:
                means.substitute(Conditional.of_node(network, name, {}), means.weights.pop(name))
        return cls(sizes, chances, sees, means.tables, {})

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
        return [*self.chances.values(), *self.utilities, *observed]


def narrowed(scope: Scope, array: NDArray[Any]) -> tuple[Scope, NDArray[Any]]:
    """Drop the variables on which an array of shape (rows, *scope, ...) does not depend."""
    for axis, name in reversed(list(enumerate(scope, 1))):
        if (array == array.take([0], axis)).all():
            scope, array = tuple(other for other in scope if other != name), array.take(0, axis)
    return scope, array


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
            wider = union([scope, site.scope])
            weight = aligned(weight, scope, wider)
            self.tables.append(Table.of_values(*narrowed(wider, np.vecdot(weight, aligned(offset, site.scope, wider)))))
            passed = (weight[..., None] * aligned(slopes, site.scope, wider)).sum(-2)
            end = 0
            for parent in site.linear:
                start, end = end, end + self.network.variables[parent].size
                own, array = narrowed(wider, passed[..., start:end])
                if array.any():
                    key = tuple(sorted(own))
                    self.weights[parent][key] = self.weights[parent].get(key, 0) + aligned(array, own, key)
