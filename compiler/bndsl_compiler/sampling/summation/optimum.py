"""The best strategy of an influence diagram, where backward induction applies or the strategies are few.

A decision whose best policy depends on no unsolved policy is solved by policy iteration (Lauritzen and Nilsson, 2001).
The others are split into groups that share no utility, and every strategy of each group is tried.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.graph import children_of, connected_components, reachable
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.summands import CHUNK_CELLS
from bndsl_compiler.sampling.summation.diagrams import Diagram, Policy
from bndsl_compiler.sampling.summation.elimination import Elimination, Scope, aligned
from bndsl_compiler.sampling.unchecked import Unchecked

_LOG_LAPSE = -100.0  # every action is taken this rarely, so that each situation that some strategy reaches is solved
_TIE = 1e-13
_MOST_VISITS = 4e6  # of nodes, in one pass of the analysis of the graph
_MOST_CELLS = 5e7  # for trying the strategies of one group


class _Relevance(NamedTuple):
    requisite: Scope  # the observations that can affect the best choice
    relies_on: set[str]  # the other decisions whose policies can
    utilities: set[int]  # those that the decision affects


def best_strategy(
    diagram: Diagram, start: Mapping[str, Policy], fixed: Collection[str] = ()
) -> tuple[float, dict[str, Policy]]:
    """Return the highest expected utility and its policies. `start` saves work, and holds those that are `fixed`."""
    relevance = _relevance(diagram, {name: start[name].scope for name in fixed})
    scopes = {name: relevance[name].requisite if name in relevance else start[name].scope for name in diagram.sees}
    policies = {name: _on_scope(diagram, start.get(name), scope) for name, scope in scopes.items()}
    solved: set[str] = set()
    while ready := {name for name, own in relevance.items() if name not in solved and own.relies_on <= solved}:
        solved |= ready
    rest = [name for name in relevance if name not in solved]
    holders: dict[int, str] = {}
    links = [(holders.setdefault(utility, name), name) for name in rest for utility in relevance[name].utilities]
    plan = diagram.plan(scopes)
    groups = [_Group(diagram, plan, group, scopes) for group in connected_components(rest, links)]
    for _ in solved:  # each pass settles at least one more decision
        report_progress("solving by backward induction")
        utilities = diagram.evaluate(plan, policies, solved, _LOG_LAPSE).utilities
        improved = {name: _improved(policies[name], utilities[name]) for name in solved}
        if all(np.array_equal(improved[name].actions, policies[name].actions) for name in solved):
            break
        policies |= improved
    for group in groups:
        policies |= group.best(policies)
    return float(diagram.evaluate(plan, policies, ()).expected_utility[0]), policies


def _on_scope(diagram: Diagram, policy: Policy | None, scope: Scope) -> Policy:
    own, actions = policy or Policy((), np.zeros(1, int))
    actions = actions[(slice(None), *(slice(None) if name in scope else 0 for name in own))]
    actions = aligned(actions, tuple(name for name in own if name in scope), scope)
    return Policy(scope, np.broadcast_to(actions, (1, *(diagram.sizes[name] for name in scope))))


def _improved(policy: Policy, utilities: Floats) -> Policy:
    best, current = utilities.max(-1), np.take_along_axis(utilities, policy.actions[..., None], -1)[..., 0]
    return Policy(policy.scope, np.where(current >= best - _TIE * abs(best), policy.actions, utilities.argmax(-1)))


class _Group:
    """Tries every policy of all the decisions but one, which gives its best response to each."""

    def __init__(self, diagram: Diagram, plan: Elimination, names: Sequence[str], scopes: Mapping[str, Scope]) -> None:
        self.diagram, self.plan, self.scopes = diagram, plan, scopes
        sizes = diagram.sizes
        self.shapes = {name: tuple(sizes[seen] for seen in scopes[name]) for name in names}
        log_counts = {name: math.prod(self.shapes[name]) * math.log(sizes[name]) for name in names}
        *self.tried, self.last = sorted(names, key=log_counts.__getitem__)
        if sum(log_counts[name] for name in self.tried) > math.log(_MOST_CELLS / plan.cells):
            raise Unchecked("there are too many strategies to try, and backward induction does not apply")
        self.count = math.prod(sizes[name] ** math.prod(self.shapes[name]) for name in self.tried)

    def best(self, policies: Mapping[str, Policy]) -> dict[str, Policy]:
        values, batch = [], max(1, CHUNK_CELLS // self.plan.cells)
        for first in range(0, self.count, batch):
            report_progress("trying every strategy", first / self.count)
            values.append(self._responses(policies, np.arange(first, min(first + batch, self.count)))[0])
        return self._responses(policies, np.concatenate(values).argmax(0, keepdims=True))[1]

    def _responses(self, policies: Mapping[str, Policy], numbers: Ints) -> tuple[Floats, dict[str, Policy]]:
        """Return the expected utility and the policies of the strategies with these numbers."""
        own, rows = {}, len(numbers)
        for name in self.tried:
            size, situations = self.diagram.sizes[name], math.prod(self.shapes[name])
            numbers, policy = np.divmod(numbers, size**situations)
            actions = policy[:, None] // size ** np.arange(situations) % size
            own[name] = Policy(self.scopes[name], actions.reshape(rows, *self.shapes[name]))
        found = self.diagram.evaluate(self.plan, {**policies, **own}, [self.last])
        utilities = found.utilities[self.last]
        values = np.exp(found.log_chances[self.last]) * utilities.max(-1)
        own[self.last] = Policy(self.scopes[self.last], utilities.argmax(-1))
        return values.reshape(len(values), -1).sum(1), own


def _relevance(diagram: Diagram, fixed: Mapping[str, Scope]) -> dict[str, _Relevance]:
    """Drop irrelevant observations until none is left. Utilities are nodes of the graph too, under their numbers."""
    parents: dict[Any, Scope] = {**diagram.parents, **diagram.sees, **fixed}
    decisions = [name for name in diagram.sees if name not in fixed]
    if len(decisions) * len(parents) > _MOST_VISITS:
        raise Unchecked("there are too many decisions")
    children = children_of(parents)
    found = {}
    changed = True
    while changed:
        changed = False
        for name in reversed(decisions):
            utilities = {node for node in reachable([name], children) if isinstance(node, int)}
            visited, needed = _bayes_ball(parents, children, utilities, {name, *parents[name], *diagram.evidence})
            for seen in parents[name]:
                if seen not in visited or seen in diagram.evidence:
                    children[seen].remove(name)
                    parents[name] = tuple(other for other in parents[name] if other != seen)
                    changed = True
            found[name] = _Relevance(parents[name], needed.intersection(decisions) - {name}, utilities)
    return found


def _bayes_ball(
    parents: Mapping[Any, Scope], children: Mapping[Any, list[Any]], targets: set[int], observed: set[str]
) -> tuple[set[Any], set[Any]]:
    """Return the nodes that the ball visits, and those whose distributions matter to the targets (Shachter, 1998)."""
    visited, went_up, went_down = set(), set(), set()
    pending: list[tuple[Any, bool]] = [(target, True) for target in targets]
    while pending:
        node, from_child = pending.pop()
        visited.add(node)
        if from_child != (node in observed) and node not in went_up:
            went_up.add(node)
            pending += [(parent, True) for parent in parents[node]]
        if node not in observed and node not in went_down:
            went_down.add(node)
            pending += [(child, False) for child in children[node]]
    return visited, went_up
