"""The check of `solve`: evaluates the given policy, looks for a better one, and simulates it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl.verification.agreement import difference
from bndsl.verification.analysis.integration import IntegrationErrors
from bndsl.verification.analysis.policies import read_policies, rules_of
from bndsl.verification.answer import Answer
from bndsl.verification.comparison import Comparison, or_unchecked
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.check.utilities import decision_length
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.transforms.policies import with_policies
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_compiler.sampling.policy_simulation import total_utilities
from bndsl_compiler.sampling.summation.diagrams import Diagram, Policy, StrategyValue
from bndsl_compiler.sampling.summation.elimination import UNIT, Scope, Table, product
from bndsl_compiler.sampling.summation.optimum import best_strategy
from bndsl_compiler.sampling.unchecked import Unchecked

_RUNS, _FEWEST_RUNS = 2**16, 2**10
_MOST_DRAWS = 2**24  # of all nodes together
_LOG_ODDS = 20.0  # against a simulation of the right policy being flagged
_NEGLIGIBLE = 1e-12  # the probability of a situation that the rounding of the expected utility would hide


@or_unchecked
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    model = problem.model
    model.require_values()
    network = unroll(model.network, decision_length(model.network, "solve", problem.step.length))
    answer.ignore("nodes", "error_estimate")
    if not isinstance(answer["optimal"].value, bool | np.bool_ | None):
        raise answer["optimal"].malformed("true or false")
    given = read_policies(network, answer)
    diagram = Diagram.of(network, model.program.parameters)
    # What a hand-worked answer leaves out is taken to be chosen as well as it can be.
    policies = given if given.keys() == diagram.sees.keys() else best_strategy(diagram, given, given)[1] | given
    plan = diagram.plan({name: policy.scope for name, policy in policies.items()})
    comparison = Comparison(lambda rng: (diagram.perturbed(rng) if rng else diagram).evaluate(plan, policies, policies))
    errors = IntegrationErrors(diagram, answer, lambda own: own.evaluate(plan, policies, policies))
    error = errors.of_strategy(policies, answer["expected_utility"])
    claimed = comparison.numbers(answer["expected_utility"], _expected_utility, "the expected utility", error)
    for name, options in answer["options"].items():
        _check_options(comparison, errors, network, name, policies[name].scope, options)
    # A policy claims to be optimal unless the answer denies it.
    optimal = bool(answer["optimal"].value if answer["optimal"] else given)
    proof = _check_optimality(comparison, errors, network, policies, answer, optimal)
    totals = _simulate(network, model.program.parameters, policies, sampling)
    mean, se = float(totals.mean()), float(totals.std(ddof=1)) / math.sqrt(totals.size)
    # The empirical Bernstein bound allows for a loss so rare that no run met it.
    reach = diagram.span + sum(1e-9 * abs(table.values).max() * totals.size for table in diagram.utilities)
    allowed = math.sqrt(2 * _LOG_ODDS) * se + 3 * _LOG_ODDS * reach / totals.size + error
    if abs(mean - _expected_utility(comparison.found)) > allowed:
        both = difference(mean, float(claimed))
        comparison.faults.append(f"the mean utility of {totals.size:,} simulated runs is {both}")
    comparison.show("utility", "mean", mean, float(claimed), se)
    verdict = comparison.verdict(proof, {"mcmc": {"expected_utility": mean, "se": se, "draws": totals.size}})
    return replace(verdict, draws={"utility": totals[None]})


def _expected_utility(evaluation: StrategyValue) -> float:
    return float(evaluation.expected_utility[0])


def heeded_options(name: str, scope: Scope, heeds: Scope, evaluation: StrategyValue) -> Table:
    """Return the chance of each situation that a decision `heeds`, and the utility of each option there."""
    utilities = evaluation.utilities[name]
    logs = np.broadcast_to(evaluation.log_chances[name][..., None], utilities.shape)
    return product(Table((*scope, name), logs, utilities), UNIT, (*heeds, name))


def _check_options(
    comparison: Comparison[StrategyValue],
    errors: IntegrationErrors,
    network: Network,
    name: str,
    scope: Scope,
    options: Answer,
) -> None:
    heeds = tuple(options["heeds"].value) if options["heeds"] else network.parents[name]
    heeded = partial(heeded_options, name, scope, heeds)

    def option(*index: int) -> str:
        return f"the utility of `{_states(network, [name], index[-1:])}`{_when(network, heeds, index[:-1])}"

    def situation(*index: int) -> str:
        return f"the probability that `{name}` is decided{_when(network, heeds, index)}"

    def chances(evaluation: StrategyValue) -> Floats:
        return np.exp(heeded(evaluation).logs[0, ..., 0])

    found, utilities = heeded(comparison.found), options["utilities"]
    comparison.numbers(options["chances"], chances, situation, errors.of_chances(chances, options["chances"]))
    arises, given = found.logs[0] > -np.inf, ~np.isnan(utilities.numbers(found.logs[0].shape))
    if not errors.replicates and (stray := np.argwhere(given & ~arises)).size:
        comparison.faults.append(f"{option(*stray[0])} is given, but that situation cannot arise")
    allowed = errors.of_options(chances, lambda evaluation: heeded(evaluation).values[0], utilities)
    comparison.numbers(utilities, lambda own: np.where(arises, heeded(own).values[0], np.nan), option, allowed)


def _check_optimality(
    comparison: Comparison[StrategyValue],
    errors: IntegrationErrors,
    network: Network,
    policies: Mapping[str, Policy],
    answer: Answer,
    optimal: bool,
) -> str:
    """Check `optimal` and `bound` against each change of one policy, and then against the best strategy."""
    bound, found = answer["bound"], comparison.found
    if not optimal and not bound:
        return ""
    value = best = shown = _expected_utility(found)  # `best` is lowered by the error of integration
    claim = answer["optimal"] or answer["policy"] or answer["options"]
    better, error = [], errors.of_strategy(policies, claim if optimal else bound)
    for name, (scope, actions) in policies.items():
        utilities, chances = found.utilities[name], np.exp(found.log_chances[name])
        changes = utilities - np.take_along_axis(utilities, actions[..., None], -1)
        doubts = errors.of_options(partial(_chances, name), partial(_utilities, name)).max(-1, keepdims=True)
        gains = np.maximum(changes - 2 * doubts, 0)
        best = max(best, value + float((chances * gains.max(-1)).sum()))
        shown = max(shown, value + float((chances * changes.max(-1)).sum()))
        gains *= (chances > _NEGLIGIBLE)[..., None]
        if (improves := comparison.exceeds(gains, partial(_utilities, name))).any():
            _, *index, action = np.argwhere(improves)[0]
            change = f"`{_states(network, [name], [action])}`{_when(network, scope, index)}"
            better.append(f"choosing {change} would gain {changes[0, *index, action]:.6g} there")
    try:
        highest, rival = best_strategy(errors.diagram, policies)
        best, shown = max(best, highest - errors.of_strategy(rival, bound)), max(shown, highest)
        proof = "no strategy does better" if optimal else "no strategy exceeds the bound"
    except Unchecked as reason:
        proof = "no change of one policy does better" if optimal else ""
        unproved = f"the proof was not repeated, since {reason}"
        if optimal:
            claim.unchecked(unproved)
        bound.unchecked(unproved)
    if optimal and (comparison.exceeds(best - value - error, _expected_utility) or better):
        worth = [f"it is worth {value:.7g}, and another is worth {shown:.7g}"]
        clauses = better[:1] if f"{value:.7g}" == f"{shown:.7g}" else worth + better[:1]
        comparison.faults.append(f"the policy is not optimal: {', and '.join(clauses)}")
    elif optimal:
        comparison.numbers(bound, _expected_utility, "the bound", error)
    elif comparison.exceeds(best - bound.number() - bound.rounding - error, _expected_utility):
        comparison.faults.append(f"the bound is {bound.number():.7g}, and a strategy is worth {shown:.7g}")
    if not (optimal and bound):  # otherwise the bound has been counted above
        comparison.count += 1
    return proof


def _chances(name: str, evaluation: StrategyValue) -> Floats:
    return np.exp(evaluation.log_chances[name])


def _utilities(name: str, evaluation: StrategyValue) -> Floats:
    return evaluation.utilities[name]


def _states(network: Network, names: Iterable[str], index: Iterable[int]) -> str:
    return ", ".join(f"{n} = {(network.variables[n].states or ())[i]}" for n, i in zip(names, index, strict=True))


def _when(network: Network, scope: Scope, index: Iterable[int]) -> str:
    return f" when `{_states(network, scope, index)}`" if scope else ""


def _simulate(network: Network, parameters: Parameters, policies: Mapping[str, Policy], sampling: Sampling) -> Floats:
    report_progress("simulating the policy")
    acting, tables = with_policies(network, 0, rules_of(policies))
    if sampling.draws:
        runs = 32 * sampling.draws
    else:
        runs = int(np.clip(_MOST_DRAWS // max(len(network.nodes), 1), _FEWEST_RUNS, _RUNS))
    return total_utilities(acting, {**parameters, **tables}, runs, np.random.default_rng(sampling.seed))
