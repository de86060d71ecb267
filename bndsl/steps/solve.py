"""The `solve` step: the optimal policies of an influence diagram."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic

import numpy as np

from bndsl.core.state import AnyModel, ModelState, over_posterior
from bndsl.formats.catalogue import HEADING
from bndsl.formats.recall import forgotten_in, recall_note
from bndsl.render.blocks import Block, Cell, Grid, Text, notes
from bndsl.render.numbers import number, probability
from bndsl.render.plots.panel import Panel
from bndsl.steps.averaging import averaged_answer, for_question, monte_carlo_error
from bndsl.steps.caveats import Caveats
from bndsl.steps.intervals import one_by_one, unidentified_blocks
from bndsl.steps.queries import approximation_notes
from bndsl.steps.result import Result, as_columns
from bndsl.steps.training import training_of
from bndsl.verification.answer import Answer
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.check.utilities import decision_length
from bndsl_compiler.exact.decisions.api import best_strategy, expected_utility, option_utilities, utility_std
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.results import Rule, Strategy
from bndsl_compiler.ir.steps import SolveStep
from bndsl_compiler.ir.transforms.policies import with_policies
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import counted, error, listing

_MAX_RULES = 32
_MAX_SITUATIONS = 1_000_000  # in the nested lists of one policy
_TIE = 1e-11


def solve(model: AnyModel, step: SolveStep) -> Solution[AnyModel]:
    length = decision_length(model.network, "solve", step.length)
    model.require_values()
    network = unroll(model.network, length)
    used = for_question(model, Question((), length=length))
    strategy = best_strategy(*over_posterior(used, network, model.program.parameters), step.budget)

    def value(batch: ModelState) -> Floats:
        return np.array(expected_utility(*over_posterior(batch, network, model.program.parameters), strategy.rules))

    if used.posterior:
        method = "branch and bound" if strategy.nodes else "backward induction"
        strategy = replace(strategy, **averaged_answer(used, strategy, method, monte_carlo_error(used, value)))
    solved = replace(model, strategy=with_policies(model.network, length, strategy.rules))
    ambiguity = ""
    if training := training_of(model):
        scales = dict.fromkeys(strategy.rules, np.array(utility_std(network, model.program.parameters, strategy.rules)))
        ambiguity = training.ambiguity(
            one_by_one(lambda values: option_utilities(network, values, strategy.rules)), scales
        )
    return Solution(solved, network, length, strategy, ambiguity).noted(Caveats(model))


def restore(problem: Problem, answer: Answer) -> ModelState:
    """Return the model in which every decision follows the policy that a saved result gives."""
    from bndsl.verification.analysis.policies import read_policies, rules_of

    model = problem.model
    length = decision_length(model.network, "solve", problem.step.length)
    network = unroll(model.network, length)
    policies = read_policies(network, answer)
    if lacking := [name for name in network.nodes if name in network.open_decisions and name not in policies]:
        raise error(f"it has no policy for {listing(lacking)}")
    return replace(model, strategy=with_policies(model.network, length, rules_of(policies)))


@dataclass(eq=False, repr=False)
class Solution(Result, Generic[AnyModel]):
    """The result of `solve`.

    Attributes:
        model: The model in which every decision follows its policy.
        warning: Why the data does not identify the expected utility of some action, or an empty string.
    """

    model: AnyModel
    network: Network  # unrolled
    length: int
    exact: Strategy
    warning: str
    keyword = "solve"

    @property
    def expected_utility(self) -> float:
        """The expected total utility under the policies."""
        return self.exact.expected_utility

    @property
    def optimal(self) -> bool:
        """Whether the strategy was proved optimal."""
        return self.exact.optimal

    @property
    def bound(self) -> float:
        """An upper bound on the expected utility of any strategy."""
        return self.exact.bound

    @property
    def nodes(self) -> int:
        """The number of partial strategies that the search visited."""
        return self.exact.nodes

    @property
    def method(self) -> str:
        """The method that integrated out the continuous variables, or "exact" where none was needed."""
        return self.exact.approximate or "exact"

    @property
    def error_estimate(self) -> float | None:
        """That method's estimate of the error of each probability, and of each mean in standard deviations."""
        return self.exact.error

    @cached_property
    def policy(self) -> dict[str, Any]:
        """Each decision's actions, in lists nested over the states of the variables that it observes.

        A decision with over a million such combinations has None.
        """
        return {name: self._nested_actions(name, rule) for name, rule in self._rules.items()}

    def own_notes(self) -> list[str]:
        """Name any approximation, and the no-forgetting edges that an imported model's author may have assumed."""
        imported = any(comment.text.startswith(f" {HEADING} ") for comment in self.model.tree.comments[:1])
        lacking = forgotten_in(self.network) if imported else {}
        return approximation_notes(self.exact) + ([recall_note(lacking)] if lacking else [])

    def entry(self) -> dict[str, Any]:
        entry = {key: getattr(self, key) for key in ("expected_utility", "optimal", "bound", "nodes", "policy")}
        rules = {
            name: {"heeds": rule.requisite, "chances": rule.probs, "utilities": rule.utilities}
            for name, rule in self._rules.items()
        }
        for name, rule in self._rules.items():
            if self.policy[name] is None:
                rules[name]["actions"] = np.array(self._states(name), dtype=object)[rule.actions[None]].tolist()[0]
        if self.exact.approximate:
            entry |= {"method": self.method, "approximate": self.method, "error_estimate": self.error_estimate}
        return entry | {"options": rules, "warning": self.warning or None}

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        value = f"Expected utility {number(self.expected_utility, digits=3 if self.model.posterior else 7)}"
        if verdict and (mcmc := verdict.json.get("mcmc")):
            value += f" (MCMC {number(mcmc['expected_utility'], 10 * mcmc['se'], 3)} ± {number(mcmc['se'], digits=2)})"
        if not self.optimal:
            bound = f"none can exceed {number(self.bound, self.bound - self.expected_utility, 7)}"
            headline = Text(f"{value}: the best strategy found, not proved optimal; {bound}.", "inconclusive")
            more = f"The search stopped after {counted(self.nodes, 'node')}; `solve budget = …` lets it go on."
            return [headline, *notes([more]), *self._policy_blocks()]
        method = f"a search of {counted(self.nodes, 'node')}" if self.nodes else "backward induction"
        proof = "optimal for these draws of the posterior" if self.model.posterior else "proved optimal"
        return [Text(f"{value}, {proof} by {method}."), *self._policy_blocks()]

    def columns(self) -> Mapping[str, Any]:
        rows = [
            (name, situation, action, i == rule.actions[index], rule.probs[index], rule.utilities[index][i])
            for name, rule in self._rules.items()
            for index, situation in self._situations(rule)
            for i, action in enumerate(self._states(name))
        ]
        return as_columns(("decision", "situation", "action", "chosen", "chance", "expected_utility"), rows)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.bars import policy_panels

        return policy_panels(self.columns())

    @property
    def problem(self) -> Problem:
        return Problem(self.model, SolveStep(length=self.length))

    @property
    def _rules(self) -> dict[str, Rule]:
        variables = self.network.variables
        return {name: rule for name, rule in self.exact.rules.items() if variables[name].role is Role.DECISION}

    def _states(self, name: str) -> tuple[str, ...]:
        return self.network.variables[name].states or ()

    def _nested_actions(self, name: str, rule: Rule) -> Any:
        sizes = {parent: self.network.variables[parent].size for parent in self.network.parents[name]}
        if math.prod(sizes.values()) > _MAX_SITUATIONS:
            return None
        actions = rule.actions.reshape([size if parent in rule.requisite else 1 for parent, size in sizes.items()])
        states = np.array(self._states(name), dtype=object)
        return np.broadcast_to(states[actions], tuple(sizes.values())).tolist()

    def _situations(self, rule: Rule) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yield the index and description of each situation that has a positive probability."""
        for index in map(tuple, np.argwhere(rule.probs > 0)):
            yield index, " and ".join(f"{v} = {self._states(v)[i]}" for v, i in zip(rule.requisite, index, strict=True))

    def _policy_blocks(self) -> list[Block]:
        blocks = [*unidentified_blocks(self.warning), *notes(self.own_notes())]
        for name, rule in self._rules.items():
            situations = list(islice(self._situations(rule), _MAX_RULES))
            ignored = [parent for parent in self.network.parents[name] if parent not in rule.requisite]
            header = ("", "choose", "probability", *(f"if {action}" for action in self._states(name)))
            rows = [self._rule_row(name, rule, *situation) for situation in situations]
            blocks += [Text(f"{name}   ({listing(ignored)} cannot matter)" if ignored else name, "code")]
            blocks += [Grid("llr" + "r" * len(self._states(name)), header, rows)]
            if more := int(np.count_nonzero(rule.probs)) - len(rows):
                blocks += notes([f"`--json` has {counted(more, 'more situation')}."])
        return blocks + notes(["Each `if` column is the expected total utility of that option."] if self._rules else [])

    def _rule_row(self, name: str, rule: Rule, index: tuple[int, ...], situation: str) -> Sequence[Cell]:
        states, chosen, utilities = self._states(name), rule.actions[index], rule.utilities[index]
        gaps = np.abs(utilities - utilities[chosen])
        tied = gaps <= _TIE * np.abs(utilities).max()
        ties = [state for i, state in enumerate(states) if tied[i] and i != chosen]
        choice = states[chosen] + (f" (tie with {', '.join(ties)})" if ties else "")
        nearest = gaps[~tied].min(initial=np.inf)
        figures = (
            Text(number(u, nearest), "plain" if tie else "quiet") for u, tie in zip(utilities, tied, strict=True)
        )
        when = f"when {situation}" if situation else "always"
        return when, Text(choice, "heading"), probability(float(rule.probs[index])), *figures
