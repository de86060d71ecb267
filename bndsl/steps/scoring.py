"""`score`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bndsl.datasets import Data
from bndsl.display.blocks import Block, Grid, Text, notes
from bndsl.display.numbers import counted, number
from bndsl.steps.result import Result
from bndsl.verdict.record import Sampling, Verdict
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error

if TYPE_CHECKING:
    from bndsl.model import Model


def score(model: Model, data: Data) -> Score:
    model.require_values()
    rows = data.rows
    logliks, approximate = each_loglik(model.network, model.program.parameters, rows)
    if (impossible := np.flatnonzero(np.isneginf(logliks))).size:
        others = f", and so for {counted(impossible.size - 1, 'other')}" if impossible.size > 1 else ""
        hint = "`bndsl predict` gives the reason for each such row."
        raise error(f"this row is impossible under the model{others}", hint=hint, place=rows.place(impossible[0]))
    return Score(model, data, float(logliks.sum() if rows.weights is None else logliks @ rows.weights), approximate)


def each_loglik(network: Network, parameters: Parameters, rows: Rows) -> tuple[Floats, str]:
    """Of each row, unweighted; and the name of the approximation, if it is one."""
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.series import series_logliks

        return series_logliks(network, parameters, rows)
    from bndsl_compiler.exact.static.batch import row_logliks

    return row_logliks(network, parameters, rows), ""


@dataclass(eq=False, repr=False)
class Score(Result):
    """For `aic` and `bic`, lower is better."""

    model: Model
    data: Data
    loglik: float
    approximate: str
    keyword = "score"

    @cached_property
    def free_parameters(self) -> int:
        """How many free numbers the data can identify."""
        from bndsl_compiler.exact.learning.identification import identify

        return identify(self.model.network, self.model.program.parameters, self.data.rows).count

    @property
    def aic(self) -> float:
        return 2 * self.free_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        return math.log(self.data.rows.total_weight) * self.free_parameters - 2 * self.loglik

    def entry(self) -> dict[str, Any]:
        entry = {key: getattr(self, key) for key in ("loglik", "aic", "bic", "free_parameters")}
        return entry | {"rows": self.data.rows.count, "approximate": self.approximate or None}

    def blocks(self) -> list[Block]:
        figures = {"log likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}
        grid = Grid(
            "lr",
            (),
            [(name, f"{value:.2f}" if abs(value) < 1e12 else number(value)) for name, value in figures.items()],
        )
        summary = f"{self.data.summary}; {counted(self.free_parameters, 'identified parameter')}."
        approximate = [Text(f"Approximate: by {self.approximate}.", "inconclusive")] if self.approximate else []
        return [grid, *approximate, *notes([f"{summary} Lower AIC and BIC are better.", *self.data.notes])]

    def columns(self) -> Mapping[str, Any]:
        return {key: [value] for key, value in self.entry().items()}

    def run_sampler(self, sampling: Sampling) -> Verdict:
        from bndsl.verdict.learning import verify_score

        if self.approximate:
            return Verdict(None, f"Not compared, since {self.approximate} is an approximation.")
        return verify_score(self.model.network, self.model.program.parameters, self.data.rows, self.loglik)
