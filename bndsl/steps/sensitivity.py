"""The `sensitivity` step: the derivatives of a query's answer with respect to the parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bndsl.core.state import ModelState
from bndsl.render.blocks import Bar, Block, Cell, Grid, Text, notes
from bndsl.render.numbers import number, signed
from bndsl.render.plots.panel import Panel
from bndsl.steps.averaging import at_means
from bndsl.steps.caveats import Caveats
from bndsl.steps.levels import pose
from bndsl.steps.result import Result
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.exact.analysis.api import Derivative, derivatives
from bndsl_compiler.ir.parameters import Kind, written_label
from bndsl_compiler.ir.steps import SensitivityStep
from bndsl_grammar.diagnostics import counted, error

_MAX_ROWS = 10


def sensitivity(model: ModelState, step: SensitivityStep) -> Sensitivity:
    model = at_means(model, "sensitivity")
    posed = pose(model, step.question)
    if posed.approximate:
        message = f"`sensitivity` needs a closed form, and the posterior of this level is by {posed.approximate}"
        raise error(message, hint="Leave out the level, or compare queries under other values.")
    if posed.posterior:
        value, partials = derivatives(*model.acting, posed.question, step.state, posed.at)
    else:
        value, partials = derivatives(posed.network, posed.parameters, posed.question, step.state)
    # Rounding must not decide the order of the two entries of one row.
    partials.sort(key=lambda entry: (-float(f"{abs(entry.derivative):.6g}"), entry.derivative < 0))
    labels = [written_label(entry.parameter, entry.index) for entry in partials]
    uses = Counter(labels)  # `2·(X + 3)` has a weight of 2 and an intercept of 6 at one place
    labelled = {
        label if uses[label] == 1 else f"{label} ({number(entry.value, digits=15)})": entry
        for label, entry in zip(labels, partials, strict=True)
    }
    return Sensitivity(model, step, value, labelled, posed.notes).noted(Caveats(model, step.question))


@dataclass(eq=False, repr=False)
class Sensitivity(Result, Mapping[str, float]):
    """The result of `sensitivity`: a mapping from each parameter entry to its derivative, largest magnitude first.

    Attributes:
        value: The answer that was differentiated.
    """

    model: ModelState
    step: SensitivityStep
    value: float
    partials: dict[str, Derivative]
    remarks: list[str]
    keyword = "sensitivity"

    def __getitem__(self, label: str) -> float:
        return self.partials[label].derivative

    def __iter__(self) -> Iterator[str]:
        return iter(self.partials)

    def __len__(self) -> int:
        return len(self.partials)

    def own_notes(self) -> list[str]:
        return self.remarks

    def entry(self) -> dict[str, Any]:
        parameters = {label: entry.value for label, entry in self.partials.items()}
        return {"method": "junction tree", "value": self.value, "exact": dict(self), "parameters": parameters}

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        distinct: dict[Any, str] = {}  # the two entries of a row of two say the same, so only the first is shown
        for label, entry in self.partials.items():
            of_two = entry.parameter.kind is Kind.PROBABILITIES and entry.parameter.shape[-1] == 2
            distinct.setdefault((entry.parameter.name, entry.index[:-1]) if of_two else label, label)
        most = max((abs(entry) for entry in self.values()), default=0) or 1
        estimates = verdict.estimates if verdict else {}
        rows: list[Sequence[Cell]] = []
        for label in list(distinct.values())[:_MAX_ROWS]:
            checked = [estimates[label, "derivative"].value] if estimates else []
            figures = (signed(derivative, most, 4) for derivative in (self[label], *checked))
            rows.append((label, number(self.partials[label].value), *figures, Bar(abs(self[label]) / most)))
        header = ("", "value", "derivative", *(["NumPyro"] if estimates else []), "")
        more = [f"`--json` has all {counted(len(self), 'derivative')}."] if len(self) > len(rows) else []
        beside = f" (NumPyro {number(estimates['answer', ''].value)})" if estimates else ""
        return [
            Text(f"The answer is {number(self.value)}{beside}."),
            Grid("l" + "r" * (len(header) - 2) + "l", header, rows),
            *notes(more + self.remarks),
        ]

    def columns(self) -> Mapping[str, Any]:
        values = [entry.value for entry in self.partials.values()]
        return {"parameter": list(self), "value": values, "derivative": list(self.values())}

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.bars import bar_panel

        return [bar_panel("Derivatives", self)]

    @property
    def problem(self) -> Problem:
        return Problem(self.model, self.step)
