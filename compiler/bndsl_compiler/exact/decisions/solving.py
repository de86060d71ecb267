"""Solve a LIMID: backward induction where it is valid, then single policy updating, then branch and bound.

The first two follow Lauritzen and Nilsson (2001). Branch and bound proves the strategy optimal, or bounds its regret.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.decisions.branch_and_bound import BranchAndBound
from bndsl_compiler.exact.decisions.budget import Budget
from bndsl_compiler.exact.decisions.evaluation import Evaluation
from bndsl_compiler.exact.decisions.limid import Limid, limid_of
from bndsl_compiler.exact.decisions.potentials import Potential, sorted_potential
from bndsl_compiler.exact.decisions.relaxation import Relaxation
from bndsl_compiler.exact.decisions.relevance import Relevance
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Rule, Strategy
from bndsl_grammar.diagnostics import Error

_ROUNDING = 1e-13  # the error of an expected utility, relative to the expected size of its terms
_RESTARTS = 3
_WINDOW = 128  # table entries: see `Relaxation`

_Policies = dict[int, Floats]


def best_strategy(network: Network, parameters: Parameters, max_nodes: int | None = None) -> Strategy:
    """Solve a static or unrolled network. `max_nodes` limits the nodes that branch and bound visits."""
    budget = Budget(max_nodes)
    diagram = Relevance(limid_of(network, parameters), budget).reduced()
    for decision, sees in diagram.decisions.items():
        diagram.require_room((*sees, decision), 16)
    order = Relevance(diagram, budget).backward_order()
    evaluation = Evaluation(diagram, _uniform(diagram), budget)
    # Every situation that some strategy can reach is reached here, so each gets a sensible action.
    _sweep(evaluation, [*order, *sorted(diagram.decisions.keys() - set(order), reverse=True)])
    policies, gap = evaluation.policies, 0.0
    unsolved = diagram.following({v: policies[v] for v in order})
    parts = list(Relevance(unsolved, budget).independent_parts()) if unsolved.decisions else []
    for done, part in enumerate(parts):
        share = budget.used + (1 - budget.used) / (len(parts) - done)
        found, part_gap = _search(part, {v: policies[v] for v in part.decisions}, budget, share)
        policies, gap = policies | found, gap + part_gap
    return _strategy(network, Evaluation(diagram, policies, budget) if parts else evaluation, gap, budget)


def option_utilities(network: Network, parameters: Parameters, rules: Mapping[str, Rule]) -> dict[str, Floats]:
    """Return each action's expected utility under these rules and parameters, or 0 where its situation cannot arise."""
    evaluation = _evaluation_of(network, parameters, rules)
    return {evaluation.diagram.names[v]: np.nan_to_num(evaluation.options(v)[1]) for v in sorted(evaluation.policies)}


def expected_utility(network: Network, parameters: Parameters, rules: Mapping[str, Rule]) -> float:
    return float(_evaluation_of(network, parameters, rules).moments()[1])


def utility_std(network: Network, parameters: Parameters, rules: Mapping[str, Rule]) -> float:
    """Return the standard deviation of the total utility, with each continuous variable at its conditional mean."""
    _, mean, half_square = _evaluation_of(network, parameters, rules, terms=3).moments().tolist()
    return math.sqrt(max(2 * half_square - mean**2, 0.0))


def _evaluation_of(network: Network, parameters: Parameters, rules: Mapping[str, Rule], terms: int = 2) -> Evaluation:
    diagram = limid_of(network, parameters)
    numbers = {name: number for number, name in enumerate(diagram.names)}
    chosen = {
        numbers[name]: sorted_potential(
            [numbers[v] for v in rule.requisite], np.eye(rule.utilities.shape[-1])[rule.actions]
        )
        for name, rule in rules.items()
    }
    diagram = replace(diagram, decisions={v: policy.scope for v, policy in chosen.items()})
    return Evaluation(diagram, {v: policy.values for v, policy in chosen.items()}, Budget(None), terms)


def _search(diagram: Limid, start: _Policies, budget: Budget, share: float) -> tuple[_Policies, float]:
    """Return the best policies found, and the optimality gap."""
    value, policies = _single_policy_updating(diagram, start, budget)
    rng = np.random.default_rng(0)
    for _ in range(_RESTARTS):
        if budget.may_improve:
            mixed = {v: rng.dirichlet(np.ones(policy.shape[-1]), policy.shape[:-1]) for v, policy in start.items()}
            other_value, other = _single_policy_updating(diagram, mixed, budget)
            if other_value > value + _ROUNDING * abs(value):
                value, policies = other_value, other
    try:
        relaxation = Relaxation(diagram, _WINDOW)
    except Error:  # it does not fit in memory, which leaves only the trivial bound
        return policies, max(sum(float(utility.values.max()) for utility in diagram.utilities) - value, 0.0)
    sizes = replace(diagram, utilities=[Potential(scope, np.abs(values)) for scope, values in diagram.utilities])
    tolerance = _ROUNDING * float(Evaluation(sizes, policies, budget).moments()[1])
    found = BranchAndBound(diagram, relaxation, budget).run(value, tolerance, share)
    final = Evaluation(diagram, found.policies or policies, budget)
    for decision, policy in start.items():
        arises = final.options(decision)[0] > 0
        final.adopt(decision, np.where(arises[..., None], final.policies[decision], policy))
    return final.policies, found.gap


def _single_policy_updating(diagram: Limid, start: _Policies, budget: Budget) -> tuple[float, _Policies]:
    """Update one policy at a time until none gains. Return the expected utility and the policies."""
    evaluation, order = Evaluation(diagram, start, budget), sorted(diagram.decisions, reverse=True)
    while _sweep(evaluation, order) and budget.may_improve:
        pass
    return float(evaluation.moments()[1]), evaluation.policies


def _sweep(evaluation: Evaluation, decisions: Iterable[int]) -> bool:
    """Give each decision its best response to the others, and say if any changed. A tie keeps the current action."""
    changed = False
    for decision in decisions:
        report_progress("Improving the policies")
        current, utilities = evaluation.policies[decision], np.nan_to_num(evaluation.options(decision)[1])
        best = utilities.max(axis=-1, keepdims=True)
        among_best = utilities >= best - _ROUNDING * np.abs(best)
        staying = among_best & (current == 1)
        actions = np.where(staying.any(axis=-1), staying.argmax(axis=-1), among_best.argmax(axis=-1))
        policy = np.eye(current.shape[-1])[actions]
        changed |= not np.array_equal(policy, current)
        evaluation.adopt(decision, policy)
    return changed


def _uniform(diagram: Limid) -> _Policies:
    return {v: np.full(diagram.policy_shape(v), 1 / diagram.sizes[v]) for v in diagram.decisions}


def _strategy(network: Network, evaluation: Evaluation, gap: float, budget: Budget) -> Strategy:
    diagram, mean, rules = evaluation.diagram, float(evaluation.moments()[1]), {}
    for decision in sorted(diagram.decisions):
        name, requisite = diagram.names[decision], [diagram.names[v] for v in diagram.decisions[decision]]
        written = tuple(parent for parent in network.parents[name] if parent in requisite)
        axes = [requisite.index(parent) for parent in written]
        probs, utilities = evaluation.options(decision)
        actions = evaluation.policies[decision].argmax(axis=-1)
        rules[name] = Rule(written, actions.transpose(axes), probs.transpose(axes), utilities.transpose(*axes, -1))
    return Strategy(rules, mean, gap == 0, mean + gap, budget.nodes, diagram.approximate, diagram.error)
