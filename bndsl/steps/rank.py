"""The `rank` step: which variable to observe next, by mutual information or by value of information."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bndsl.core.state import ModelState
from bndsl.render.blocks import Bar, Block, Cell, Grid, Text, notes
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.averaging import at_means
from bndsl.steps.caveats import Caveats
from bndsl.steps.levels import pose
from bndsl.steps.query import query
from bndsl.steps.result import Result
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.questions import Observation, Question, Target
from bndsl_compiler.ir.steps import RankStep
from bndsl_grammar.diagnostics import error, listing


def rank(model: ModelState, step: RankStep) -> Ranking:
    model = at_means(model, "rank")
    if step.about is None:
        return _by_utility(model, step).noted(Caveats(model))
    asked = replace(step.question, targets=(step.about, *step.question.targets))
    return _by_information(model, step, step.about).noted(Caveats(model, asked))


@dataclass(eq=False, repr=False)
class Ranking(Result, Mapping[str, float]):
    """The result of `rank`: a mapping from each candidate to the value of observing it, best first.

    Attributes:
        unit: `"bits"` for mutual information, or `"utility"` for the gain in expected utility.
    """

    model: ModelState
    step: RankStep
    scores: dict[str, float]
    unit: str
    integrated: Sequence[str] = ()  # the candidates whose information has no closed form
    remarks: Sequence[str] = ()
    expected_utility: float | None = None  # the best, where no candidate is observed
    approximate: str = ""  # the method behind the posterior of a level, unless that is exact
    keyword = "rank"

    def __post_init__(self) -> None:
        self.scores = dict(sorted(self.scores.items(), key=lambda item: -item[1]))

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def own_notes(self) -> list[str]:
        return list(self.remarks)

    def entry(self) -> dict[str, Any]:
        infinite = [name for name, score in self.scores.items() if score == math.inf]
        details = {"unit": self.unit, "numerical": self.integrated, "infinite": infinite}
        baseline = {} if self.expected_utility is None else {"expected_utility": self.expected_utility}
        method = "numerical integration" if self.integrated else "junction tree"
        answer: dict[str, Any] = {"method": method, "exact": self.scores}
        if self.approximate:
            answer = {"method": self.approximate, "exact": None, "approximate": self.scores}
        return {**answer, "order": list(self.scores), **details, **baseline}

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        most = max(filter(math.isfinite, self.scores.values()), default=0) or 1
        remarks = dict.fromkeys(self.integrated, "integrated numerically")
        checked = (
            {name: e.value for (name, unit), e in verdict.estimates.items() if unit == self.unit} if verdict else {}
        )
        rows: list[Sequence[Cell]] = []
        for name, score in self.scores.items():
            beside = [number(checked[name], most, 4) if name in checked else ""] if checked else []
            bar, remark = Bar(min(score / most, 1)), Text(remarks.get(name, ""), "quiet")
            rows.append((name, number(score, digits=4), *beside, bar, remark))
        how = [f"Computed by {self.approximate}."] * bool(self.approximate)
        header = ("", self.unit, *(["NumPyro"] if checked else []), "", "")
        return [Grid("l" + "r" * (len(header) - 3) + "ll", header, rows), *notes([*self.remarks, *how])]

    def columns(self) -> Mapping[str, Any]:
        return {"candidate": list(self.scores), self.unit: list(self.scores.values())}

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.bars import bar_panel

        return [bar_panel(f"What each is worth, in {self.unit}", self)]

    @property
    def problem(self) -> Problem:
        return Problem(self.model, self.step)


def _by_information(model: ModelState, step: RankStep, about: Target) -> Ranking:
    from bndsl_compiler.exact.analysis.api import mutual_information

    question = step.question
    posed = pose(model, question, needs=replace(question, targets=(about, *question.targets)))
    found = mutual_information(posed.network, posed.parameters, about, posed.question)
    integrated = [label for label, information in found.items() if information.integrated]
    bits = {label: information.bits for label, information in found.items()}
    return Ranking(model, step, bits, "bits", integrated, posed.notes, approximate=posed.approximate)


def _by_utility(model: ModelState, step: RankStep) -> Ranking:
    from bndsl_compiler.exact.decisions.api import informed_strategy

    model.require_values()
    posed = pose(replace(model, strategy=None), step.question)
    network, parameters, question = posed.network, posed.parameters, posed.question
    states = _known_states(network, question)
    query(replace(model, strategy=None), replace(step.question, targets=()))  # refuses impossible evidence
    chance_nodes = [t.name for t in question.targets if network.variables[t.name].role is Role.CHANCE]
    candidates = [name for name in chance_nodes if network.variables[name].discrete]
    if not candidates:
        raise error("a decision can see only discrete variables, and no candidate is one")
    before = informed_strategy(network, parameters, (), states)
    after = {name: informed_strategy(network, parameters, [name], states) for name in candidates}
    remarks = [*posed.notes, f"With none of them, the best expected utility is {number(before.utility, digits=7)}."]
    if left_out := [name for name in chance_nodes if name not in after]:
        remarks.append(f"A decision cannot see the continuous {listing(left_out)}.")
    if not all(informed.strategy.optimal for informed in (before, *after.values())):
        remarks.append("Not every strategy behind these figures was proved optimal.")

    gains = {name: informed.utility - before.utility for name, informed in after.items()}
    least = max(1e-12 * abs(before.utility), before.strategy.error or 0.0)
    gains = {name: gain if gain > least else 0.0 for name, gain in gains.items()}
    integrated = [name for name, informed in after.items() if informed.strategy.approximate]
    return Ranking(model, step, gains, "utility", integrated, remarks, before.utility, posed.approximate)


def _known_states(network: Network, question: Question) -> dict[str, int]:
    states = {}
    for item in question.evidence:
        if not isinstance(item, Observation) or item.intervention or not isinstance(item.value, int):
            hint = "Every decision is taken to see the evidence, so write it as `Q = a`."
            raise error(f"`rank for utility` cannot use `{item.text}`", item.span, hint)
        if any(network.variables[name].role is Role.DECISION for name in ancestors(network, [item.name])):
            hint = "Give only what is known before any decision is made."
            raise error(f"`{item.text}` depends on a decision that is yet to be made", item.span, hint)
        states[item.name] = item.value
    return states
