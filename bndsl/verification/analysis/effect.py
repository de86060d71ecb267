"""The check of `effect`: the outcomes under each intervention, summed over NumPyro's densities and sampled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bndsl.verification.analysis.comparison import Comparison, or_unchecked
from bndsl.verification.answer import Answer
from bndsl.verification.problem import Problem
from bndsl.verification.queries.posterior import posterior_draws
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Observation, Question, Target
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.ir.transforms.parameter_sets import SET
from bndsl_compiler.ir.transforms.unroll import sequences_as_rows, unroll
from bndsl_compiler.sampling.summation.conditionals import NoClosedForm
from bndsl_compiler.sampling.summation.posterior import Query, expectations, of_values

_MOST_SAMPLED = 8  # settings
_WITH_COUNTS, _OTHERWISE = (1e-7, 1e-14), (1e-9, 0.0)  # the relative and absolute error of an expectation


@dataclass(frozen=True, eq=False)
class Interventions:
    """The settings of the cause that an `effect` compares, and the rows of inputs that it averages over."""

    network: Network  # unrolled
    parameters: Parameters
    cause: str
    question: Question
    data: Rows | None

    @classmethod
    def of(cls, problem: Problem) -> Interventions:
        (network, parameters), question = problem.model.acting, problem.step.question
        data = problem.data.inputs(problem.model.network) if problem.data else None
        if data and network.dynamic:
            data = sequences_as_rows(network, data, question.length)
        return cls(unroll(network, question.length), parameters, problem.step.cause.name, question, data)

    @property
    def names(self) -> Sequence[str]:
        return self.network.variables[self.cause].states or ("+0", "+1")

    @property
    def quantities(self) -> list[str]:
        """The labels of the outcomes' probabilities and means."""
        labels: list[str] = []
        for target in self.question.targets:
            variable = self.network.variables[target.name]
            by_state = [f"{target.label} = {state}" for state in variable.states or ()]
            labels += by_state or ([target.label] if target.tail else target.labels(variable))
        return labels

    def start(self, given: float = math.nan) -> float:
        """Return the mean of a continuous cause, rounded for a count, or else 0. `given` breaks a tie in rounding."""
        variable = self.network.variables[self.cause]
        if variable.discrete or variable.role is Role.INPUT:
            return 0.0
        try:
            query = Query.of(self.network, self.parameters, self.question.evidence)
            inputs, weights = self._inputs(query, [self.cause])
            mean = float(weights @ expectations(query.given(inputs), Target(self.cause, self.cause))[:, 0])
        except NoClosedForm:
            return 0.0
        if not variable.is_count:
            return mean
        return given if given.is_integer() and abs(given - mean) < 0.5 + 1e-9 else float(math.floor(mean + 0.5))

    @cached_property
    def inputs(self) -> tuple[dict[str, Any], Floats]:
        """The distinct rows of the inputs that the outcomes need, and their shares of the data."""
        inputs, weights = self._inputs(self._query, [target.name for target in self.question.targets])
        if self.network.variables[self.cause].discrete:
            inputs.pop(self.cause, None)
        return inputs, weights

    def values(self, start: float) -> list[Any]:
        """Return each setting of the cause. A cause that the data supplies starts from each row's own value."""
        if self.network.variables[self.cause].discrete:
            return list(np.arange(len(self.names))[:, None])
        return [self.inputs[0].get(self.cause, np.array([[start]])) + step for step in (0, 1)]

    def levels(self, start: float, perturbation: np.random.Generator | None = None) -> Floats:
        """Return the expectations of the outcomes, of shape (settings, quantities).

        If the network is indexed by sets of parameters, there is a leading axis for them.
        """
        (inputs, weights), values = self.inputs, self.values(start)
        known = {name: np.concatenate([column] * len(values)) for name, column in inputs.items()}
        known[self.cause] = np.concatenate([np.broadcast_to(v, (len(weights), *v.shape[1:])) for v in values])
        sets = [self.network.variables[SET].size] if SET in self.network.variables else []
        for size in sets:
            known = {name: np.concatenate([column] * size) for name, column in known.items()}
            known[SET] = np.arange(size).repeat(len(values) * len(weights))
        query = replace(self._query.given(known), perturbation=perturbation)
        by_row = np.hstack([expectations(query, target) for target in self.question.targets])
        return weights @ by_row.reshape(*sets, len(values), len(weights), -1)

    @cached_property
    def _query(self) -> Query:
        return Query.of(intervene(self.network, [self.cause]), self.parameters, self.question.evidence)

    def _inputs(self, query: Query, targets: Sequence[str]) -> tuple[dict[str, Any], Floats]:
        observed = {item.name for item in self.question.evidence}
        needed = ancestors(query.network, [*targets, *observed]) - observed
        supplied = self.data.columns.items() if self.data else ()
        columns = {n: cells.T for n, cells in supplied if n in needed and self.network.variables[n].role is Role.INPUT}
        if not columns or not self.data:
            return {}, np.ones(1)
        table = np.column_stack(list(columns.values()))
        _, firsts, groups = np.unique(table, return_index=True, return_inverse=True, axis=0)
        weights = np.bincount(groups.ravel(), self.data.weights)
        return {name: cells[firsts] for name, cells in columns.items()}, weights / weights.sum()


@or_unchecked
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    interventions = Interventions.of(problem)
    start, names = interventions.start(given_start := answer["start"].number()), interventions.names
    comparison = Comparison(partial(interventions.levels, start))
    described = interventions.quantities

    def under(setting: int) -> str:
        discrete = interventions.network.variables[interventions.cause].discrete
        return f"`{interventions.cause} = {names[setting]}`" if discrete else f"`{interventions.cause} + {setting}`"

    comparison.compare(np.array(given_start), lambda _: start, f"the starting value of `{interventions.cause}`")
    relative, absolute = _WITH_COUNTS if interventions.network.non_gaussian else _OTHERWISE
    allowed = relative * abs(comparison.found) + absolute
    changes = np.array([_read(interventions, answer["exact"][name]) for name in names[1:]]).reshape(-1, len(described))
    comparison.compare(
        changes,
        lambda levels: levels[1:] - levels[0],
        lambda i, j: f"the effect of {under(i + 1)} on `{described[j]}`",
        allowed[1:] + allowed[0],
    )
    given = np.array([_read(interventions, answer["levels"][name]) for name in names])
    comparison.compare(given, lambda levels: levels, lambda i, j: f"`{described[j]}` under {under(i)}", allowed)
    sampled = None if comparison.faults else _sampled_changes(interventions, start, sampling)
    found, errors = sampled or (comparison.found[1:] - comparison.found[0], np.zeros(changes.shape))
    mcmc: dict[str, Any] = {}
    for i, j in np.ndindex(changes.shape):
        comparison.show(names[i + 1], described[j], found[i, j], changes[i, j], errors[i, j])
        estimate = {"change": float(found[i, j]), "se": float(errors[i, j])}
        mcmc.setdefault(names[i + 1], {})[described[j]] = estimate
    return comparison.verdict(json={"mcmc": mcmc if sampled else None})


def _read(interventions: Interventions, answer: Answer) -> Floats:
    """Read the quantities of all the outcomes under one setting."""
    targets, numbers = interventions.question.targets, []
    for target in targets:
        part, variable = answer[target.label] if targets[1:] else answer, interventions.network.variables[target.name]
        if variable.states:
            numbers += [part[state].number() for state in variable.states]
        else:
            numbers += list(part.numbers((len(target.labels(variable)),)))
    return np.array(numbers)


def _sampled_changes(interventions: Interventions, start: float, sampling: Sampling) -> tuple[Floats, Floats] | None:
    """Sample each `do` with common random numbers. Return the mean changes and their standard errors, if it can."""
    question, means = interventions.question, []
    if interventions.inputs[0] or not 1 < len(interventions.names) <= _MOST_SAMPLED:
        return None
    for [value] in interventions.values(start):
        setting = Observation(interventions.cause, tuple(value) if value.ndim else int(value), intervention=True)
        asked, rng = replace(question, evidence=(*question.evidence, setting)), np.random.default_rng(sampling.seed)
        runs = posterior_draws(interventions.network, interventions.parameters, asked, rng, sampling.draws)
        if (draws := next(runs, None)) is None:
            return None
        by_chain = (
            [of_values(interventions.network, t, own).mean(0) for own in draws[t.name]] for t in question.targets
        )
        means.append(np.hstack(list(by_chain)))
    chains = min(map(len, means))
    changes = np.array([own[:chains] - means[0][:chains] for own in means[1:]])
    return changes.mean(1), changes.std(1, ddof=1) / math.sqrt(chains)
