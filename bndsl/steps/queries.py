"""The code shared by `query`, `joint` and `map`: one set of evidence, on a static or unrolled network."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bndsl.core.state import ModelState, prepared
from bndsl.engines.choice import DETERMINISTIC, NOT_RUN, choose
from bndsl.engines.protocol import Engine, QuestionKind, Task
from bndsl.render.arviz import LabelledDraws
from bndsl.render.blocks import Block, Text, notes
from bndsl.render.distributions import probability_panel, sampled_blocks
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.caveats import Caveats
from bndsl.steps.result import Result, strict_json
from bndsl.verification.problem import Problem
from bndsl.verification.record import EVIDENCE, Verdict
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Axis, Floats
from bndsl_compiler.ir.questions import Question, intervened
from bndsl_compiler.ir.steps import LearnStep, QueryStep, RandomStep
from bndsl_grammar.diagnostics import Diagnostic, Error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINT_ESTIMATES = "This uses the point estimates of the learned parameters."


def require_values_of_queries(model: ModelState) -> None:
    """Raise an error for each question that needs an unset value and comes before `learn` or `random`."""
    diagnostics: list[Diagnostic] = []
    for step in model.program.steps:
        if isinstance(step, LearnStep | RandomStep):
            break
        if isinstance(step, QueryStep):
            try:
                prepared(model, step.question)
            except Error as failure:
                diagnostics += failure.at(step.span).diagnostics
    if diagnostics:
        raise Error(*diagnostics)


@dataclass(eq=False, repr=False)
class QuestionResult(Result):
    """The base class of the results of `query`, `joint` and `map`.

    Attributes:
        method: The name of the inference method that gave the answer.
    """

    kind: ClassVar[QuestionKind]

    keyword: QuestionKind
    model: ModelState
    network: Network
    question: Question
    exact: Any
    method: str
    has_chains = True

    @classmethod
    def ask(cls, model: ModelState, question: Question, engines: Sequence[Engine] = DETERMINISTIC) -> Any:
        """Answer the question with the first engine that accepts it. If that is the sampler, return `Sampled`."""
        network, parameters = prepared(model, question)
        plan = choose(network, Task(cls.kind, question), engines)
        exact, method = plan.run(parameters)
        if exact is None:
            why = ""
            if plan.refusal:
                why = f"Left to the sampler: {plan.refusal.error.diagnostics[0].message}."
                why += " `--engine both` runs it." * (method == NOT_RUN)
            sampled = Sampled(cls.kind, model, network, question, None, method, why)
            return sampled.noted(Caveats(model, question))
        result = cls(cls.kind, model, network, question, exact, method)
        return result.noted(Caveats(model, question, answer=partial(cls._numbers, question=question)))

    @classmethod
    def _numbers(cls, model: ModelState, question: Question) -> Any:
        return strict_json(cls.ask(model, question).entry()["exact"])

    @property
    def log_evidence(self) -> float:
        """The log probability or density of the evidence."""
        return self.exact.log_evidence

    @property
    def problem(self) -> Problem:
        return Problem(self.model, QueryStep(self.keyword, self.question))

    def own_notes(self) -> list[str]:
        return [POINT_ESTIMATES] if self.model.program.learned else []

    @property
    def notes(self) -> list[str]:
        """The caveats on this result. That it uses the point estimates of learned parameters comes last."""
        return [*self._model_notes(), *self.own_notes()]

    def chains(self, draws: Mapping[str, Any]) -> LabelledDraws:
        for name in dict.fromkeys(target.name for target in self.question.targets):
            variable, values = self.network.variables[name], np.asarray(draws[name])
            if variable.states:
                indicators = values[..., None] == np.arange(variable.size)
                yield name, indicators.astype(np.int8), [Axis(name, variable.states)]
            elif variable.components:
                yield name, values, [Axis(name, variable.components)]
            else:
                yield name, values[..., 0], []

    def _continuous_draws(self, verdict: Verdict | None) -> dict[str, Floats]:
        """Return the sampler's values of each continuous target, by the label of each component."""
        found: dict[str, Floats] = {}
        for target in self.question.targets:
            variable = self.network.variables[target.name]
            if verdict and target.name in verdict.draws and not variable.discrete and not target.range:
                labels = (
                    dict(enumerate(variable.labels)) if target.component is None else {target.component: target.label}
                )
                found |= {label: verdict.draws[target.name][..., i] for i, label in labels.items()}
        return found

    def _closing(self, verdict: Verdict | None) -> list[Block]:
        """Return the lines below the tables: the log evidence, if anything is observed, and the notes."""
        evidence = f"log evidence {number(self.log_evidence, 1e-2)}"
        if (sampled := sampled_values(verdict).get(EVIDENCE)) is not None:
            evidence += f" (MCMC {number(sampled, 1e-2)})"
        given = {item.name for item in self.question.evidence}.difference(intervened(self.question.evidence))
        observed = any(name in self.network.nodes for name in given)  # an input has no probability
        return notes([evidence] * observed + self.own_notes())


def sampled_values(verdict: Verdict | None) -> dict[tuple[str, str], float]:
    """Return the sampler's estimates, by subject and quantity."""
    return {key: e.value for key, e in verdict.estimates.items() if e.value is not None} if verdict else {}


@dataclass(eq=False, repr=False)
class Sampled(QuestionResult):
    """The result of a question that is left to the sampler. Its estimates are in its verdict."""

    why: str = ""

    def entry(self) -> dict[str, Any]:
        return {"log_evidence": None, "exact": None}

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        blocks: list[Block] = [Text(self.why, "inconclusive")] if self.why else []
        if not verdict or not verdict.estimates:
            return blocks
        estimates = {key: (estimate.value, estimate.se) for key, estimate in verdict.estimates.items()}
        evidence = estimates.pop(EVIDENCE, None)
        closing = [f"log evidence {number(evidence[0], 1e-2)} ± {evidence[1]:.4f}"] if evidence else []
        return [*blocks, *sampled_blocks(estimates, self._numeric_labels), *notes(closing + self.own_notes())]

    @cached_property
    def _numeric_labels(self) -> set[str]:
        variables = self.network.variables
        numeric = (target for target in self.question.targets if not (variables[target.name].discrete or target.range))
        return {label for target in numeric for label in target.labels(variables[target.name])}

    def columns(self) -> Mapping[str, Any]:
        return {}

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.density import density_panel

        tables: dict[str, dict[str, float]] = {}
        for (subject, quantity), value in sampled_values(verdict).items():
            if subject not in self._numeric_labels and (subject, quantity) != EVIDENCE:
                tables.setdefault(subject, {})[quantity] = value
        draws = self._continuous_draws(verdict)
        densities = [density_panel(label, None, values) for label, values in draws.items() if np.ptp(values)]
        return [*(probability_panel(subject, probs) for subject, probs in tables.items()), *densities]

    def plot(
        self, only: str | Sequence[str] | None = None, *, verdict: Verdict | None = None, **options: Any
    ) -> Figure:
        """Plot the sampler's estimates. Without a `verdict`, this runs the sampler."""
        return super().plot(only, verdict=verdict or self.verify(), **options)
