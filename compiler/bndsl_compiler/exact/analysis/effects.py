"""The change in some outcomes when a cause is set from outside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.analysis.repeats import expectation, expectations
from bndsl_compiler.exact.static.query import marginals
from bndsl_compiler.ir.network import Network, Role, ancestors
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Observation, Question, Target, intervened
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error


@dataclass(frozen=True, eq=False)
class Contrast:
    """Each state of the cause against its first, or one unit of a continuous cause from `base`."""

    network: Network
    cause: str
    question: Question
    data: Rows | None  # supplies the inputs that the evidence does not
    base: float = 0.0

    @cached_property
    def averaged(self) -> tuple[str, ...]:
        """The inputs that take each row's value in turn; a continuous cause among them starts from that value."""
        question, variables = self.question, self.network.variables
        given = {item.name for item in question.evidence}
        needed = ancestors(
            self.network, {t.name for t in question.targets} | given, intervened(question) | {self.cause}
        )
        needed -= given | ({self.cause} if variables[self.cause].discrete else set())
        columns = self.data.columns if self.data else ()
        return tuple(name for name in columns if name in needed and variables[name].role is Role.INPUT)

    @property
    def settings(self) -> list[Observation]:
        variable = self.network.variables[self.cause]
        if variable.states:
            return [Observation(self.cause, i, True, f"do({self.cause} = {s})") for i, s in enumerate(variable.states)]
        return [Observation(self.cause, (x,), True, f"do({self.cause} = {x:g})") for x in (self.base, self.base + 1)]

    def centred(self, parameters: Parameters) -> Contrast:
        """With the unit taken from the cause's own mean, where it has one: a gate's slope depends on the place."""
        variable = self.network.variables[self.cause]
        if variable.discrete or variable.role is Role.INPUT:
            return self
        try:
            question = Question((Target(self.cause, self.cause),), self.question.evidence)
            return replace(
                self, base=float(expectation(marginals(self.network, parameters, question).marginals[self.cause])[0])
            )
        except Error:
            return self

    def levels(self, sets: Sequence[Parameters]) -> dict[str, Floats]:
        """Each outcome's expectation, with first axes for the sets of parameters and for the settings."""
        answers = [self._answer(sets, setting) for setting in self.settings]
        return {label: np.stack([answer[label] for answer in answers], axis=1) for label in answers[0]}

    def questions(self) -> list[Question]:
        """The query under each setting; where inputs are averaged, at those of the first row."""
        first, settings = [], self.settings
        for name in self.averaged:
            assert self.data
            cell = self.data.columns[name][..., 0].tolist()
            if name == self.cause:
                settings = replace(self, base=cell[0]).settings
            else:
                first.append(Observation(name, tuple(cell) if isinstance(cell, list) else cell))
        return [replace(self.question, evidence=(*self.question.evidence, *first, s)) for s in settings]

    def _answer(self, sets: Sequence[Parameters], setting: Observation) -> dict[str, Floats]:
        inputs = self._inputs if self.averaged else None
        if inputs and self.cause in inputs.columns:
            inputs = replace(inputs, columns={**inputs.columns, self.cause: inputs.columns[self.cause] + setting.value})
        question = replace(self.question, evidence=(*self.question.evidence, setting))
        return expectations(self.network, sets, question, inputs)

    @cached_property
    def _inputs(self) -> Rows:
        """The data's distinct rows of inputs, weighted by how often each occurs."""
        assert self.data
        rows = replace(self.data, columns={name: self.data.columns[name] for name in self.averaged}, likelihoods={})
        _, firsts, groups = np.unique(np.vstack(list(rows.columns.values())), True, True, axis=1)
        return replace(rows.take(firsts), weights=np.bincount(groups.ravel(), rows.weights).astype(float))


def hidden_confounders(network: Network, cause: str, outcomes: Sequence[str]) -> list[str]:
    """Hidden variables that tie the cause to a child of it on the way to an outcome.

    With none, the graph alone identifies the effect, whatever the distributions (Tian and Pearl, 2002).
    """
    relevant = ancestors(network, outcomes)
    if cause not in relevant:
        return []
    hidden = {name for name in relevant if network.variables[name].hidden}
    children: dict[str, list[str]] = {name: [] for name in relevant}
    for name in relevant:
        for parent in network.parents[name]:
            children[parent].append(name)

    def reach(start: str, step: dict[str, list[str]]) -> set[str]:
        found, pending = set(), list(step[start])
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += step[name]
        return found

    through_hidden = {name: children[name] if name in hidden or name == cause else [] for name in relevant}
    effects = reach(cause, through_hidden)
    # Seen variables are tied when they share a hidden ancestor by way of hidden variables alone.
    ties = {name: [p for p in network.parents[name] if p in hidden] for name in relevant}
    ties |= {name: ties[name] + children[name] for name in hidden}
    tied = reach(cause, ties)
    return (
        sorted(name for name in tied & hidden if not network.variables[name].auxiliary)
        if tied & effects - hidden
        else []
    )
