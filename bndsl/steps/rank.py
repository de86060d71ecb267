"""The `rank` step: which variable to observe next, by mutual information or by value of information."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bndsl.core.state import ModelState, prepared
from bndsl.render.blocks import Bar, Block, Grid, Text, notes
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.caveats import Caveats
from bndsl.steps.derived import verify_parts
from bndsl.steps.joint import JointPosterior
from bndsl.steps.query import query
from bndsl.steps.result import Result
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.questions import Observation, Question, Target
from bndsl_compiler.ir.steps import RankStep
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import error, listing


def rank(model: ModelState, step: RankStep) -> Ranking:
    if step.about is None:
        return _by_utility(model, step.question).noted(Caveats(model))
    asked = replace(step.question, targets=(step.about, *step.question.targets))
    return _by_information(model, step.about, step.question).noted(Caveats(model, asked))


@dataclass(eq=False, repr=False)
class Ranking(Result, Mapping[str, float]):
    """The result of `rank`: a mapping from each candidate to the value of observing it, best first.

    Attributes:
        unit: `"bits"` for mutual information, or `"utility"` for the gain in expected utility.
    """

    scores: dict[str, float]
    unit: str
    check: Callable[[Sampling], Verdict]
    integrated: Sequence[str] = ()  # the candidates whose information has no closed form
    remarks: Sequence[str] = ()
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
        return {"exact": self.scores, **details}

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        most = max(filter(math.isfinite, self.scores.values()), default=0) or 1
        remarks = dict.fromkeys(self.integrated, "integrated numerically")
        rows = [
            (name, number(score, digits=4), Bar(min(score / most, 1)), Text(remarks.get(name, ""), "quiet"))
            for name, score in self.scores.items()
        ]
        return [Grid("lrll", ("", self.unit, "", ""), rows), *notes(self.remarks)]

    def columns(self) -> Mapping[str, Any]:
        return {"candidate": list(self.scores), self.unit: list(self.scores.values())}

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.bars import bar_panel

        return [bar_panel(f"What each is worth, in {self.unit}", self)]

    def run_sampler(self, sampling: Sampling) -> Verdict:
        return self.check(sampling)


def _by_information(model: ModelState, about: Target, question: Question) -> Ranking:
    from bndsl_compiler.exact.analysis.api import given_state, mutual_information

    network, parameters = prepared(model, replace(question, targets=(about, *question.targets)))
    found = mutual_information(network, parameters, about, question)

    def check(sampling: Sampling) -> Verdict:
        if network.variables[about.name].discrete:
            probs = query(model, replace(question, targets=(about,)))[about.label].probs
            asked = {
                f"| {about.label} = {s}": given_state(question, about.name, i) for i, s in enumerate(probs) if probs[s]
            }
            return verify_parts({label: query(model, q) for label, q in asked.items()}, sampling)
        best_first = sorted(question.targets, key=lambda target: -found[target.label].bits)
        pairs = {f"(with {t.label})": replace(question, targets=(about, t)) for t in best_first}
        return verify_parts({label: JointPosterior.ask(model, q) for label, q in pairs.items()}, sampling)

    integrated = [label for label, information in found.items() if information.integrated]
    return Ranking({label: information.bits for label, information in found.items()}, "bits", check, integrated)


def _by_utility(model: ModelState, question: Question) -> Ranking:
    from bndsl_compiler.exact.decisions.api import informed_strategy

    model.require_values()
    network, parameters = unroll(model.network, question.length), model.program.parameters
    states = _known_states(network, question)
    query(replace(model, strategy=None), replace(question, targets=()))  # refuses impossible evidence
    chance_nodes = [t.name for t in question.targets if network.variables[t.name].role is Role.CHANCE]
    candidates = [name for name in chance_nodes if network.variables[name].discrete]
    if not candidates:
        raise error("a decision can see only discrete variables, and no candidate is one")
    before = informed_strategy(network, parameters, (), states)
    after = {name: informed_strategy(network, parameters, [name], states) for name in candidates}
    remarks = [f"With none of them, the best expected utility is {number(before.utility, digits=7)}."]
    if left_out := [name for name in chance_nodes if name not in after]:
        remarks.append(f"A decision cannot see the continuous {listing(left_out)}.")
    if not all(informed.strategy.optimal for informed in (before, *after.values())):
        remarks.append("Not every strategy behind these figures was proved optimal.")

    def check(sampling: Sampling) -> Verdict:
        from bndsl.verification.decisions import verify_strategy

        name = max(after, key=lambda name: after[name].utility)
        verdict = verify_strategy(after[name].network, after[name].parameters, after[name].strategy, sampling)
        return replace(verdict, reason=f"with `{name}` observed, {verdict.reason}")

    gains = {name: informed.utility - before.utility for name, informed in after.items()}
    gains = {name: gain if gain > 1e-12 * abs(before.utility) else 0.0 for name, gain in gains.items()}
    return Ranking(gains, "utility", check, remarks=remarks)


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
