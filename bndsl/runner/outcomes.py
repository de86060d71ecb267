"""The results of a run's steps, with their verdicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bndsl.core.state import ModelState
from bndsl.render.blocks import Block, Text
from bndsl.render.terminal import plain_text
from bndsl.runner.comparison import comparison_blocks
from bndsl.steps.result import Result, strict_json
from bndsl.verification.record import Sampling, Status, Verdict, worst
from bndsl_compiler.ir.network import success_states
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.steps import Step
from bndsl_grammar.diagnostics import Error


@dataclass(eq=False)
class Outcome:
    """One step's result and, once the sampler has run, its verdict."""

    step: Step
    result: Result
    verdict: Verdict | None = None

    @property
    def title(self) -> str:
        if self.step.span is None:
            return self.result.keyword
        text = " ".join(self.step.span.text.split())
        return text if len(text) <= 200 else f"{text[:200]}…"

    @property
    def status(self) -> Status | None:
        return self.verdict.status if self.verdict else None

    def exact_blocks(self) -> list[Block]:
        blocks = self.result.shown()
        return [Text(self.title, "heading"), *blocks] if blocks else []

    def sampler_blocks(self) -> list[Block]:
        return [Text(self.title, "heading"), *comparison_blocks(self.verdict)] if self.verdict else []

    def verify(self, sampling: Sampling) -> None:
        report_progress(f"Starting the sampler for `{self.title[:40]}`")
        try:
            self.verdict = self.result.run_sampler(sampling)
        except Error as failure:
            raise failure.at(self.step.span) from None

    def to_dict(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"step": self.result.keyword, "line": self.step.span and self.step.span.line}
        entry |= {"verdict": self.status and self.status.value, **self.result.entry(), "notes": self.result.notes}
        if self.verdict:
            entry |= {"reason": self.verdict.reason, **self.verdict.json}
            entry["unchecked"] = [asdict(part) for part in self.verdict.unchecked]
        elif "exact" in entry:
            entry["mcmc"] = None
        return strict_json(entry)


@dataclass(eq=False, repr=False)
class RunLog:
    """The outcomes of a run, and the model as its last step left it. `bndsl.Run` adds the report."""

    model: ModelState
    outcomes: list[Outcome]
    preface: Sequence[Block] = ()

    @property
    def results(self) -> list[Any]:
        """The result of each step that has one, in order."""
        return [outcome.result for outcome in self.outcomes]

    @property
    def verdict(self) -> Status | None:
        """The worst status among the steps that MCMC checked, or None if it checked none."""
        return worst(outcome.status for outcome in self.outcomes)

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `bndsl run --json` prints."""
        verdict = self.verdict and self.verdict.value
        success = [
            {"variable": name, "line": line, "state": state}
            for name in self.model.network.variables
            for line, state in success_states(self.model.network, name).items()
        ]
        return {"steps": [outcome.to_dict() for outcome in self.outcomes], "success": success, "verdict": verdict}

    def __repr__(self) -> str:
        exact = [block for outcome in self.outcomes for block in outcome.exact_blocks()]
        return plain_text([*self.preface, *exact, *(b for outcome in self.outcomes for b in outcome.sampler_blocks())])
