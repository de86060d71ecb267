"""Chooses the window of a series that NumPyro can afford to check, for both marginals and paths."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import counted


@dataclass(frozen=True, eq=False)
class Window:
    """A range of consecutive rows, treated as a data set of its own."""

    source: Rows
    rows: Rows
    indices: Ints  # of its rows in the source
    cut: bool = False  # whether it is a part of one sequence, rather than whole ones

    @property
    def whole(self) -> bool:
        return self.rows.count == self.source.count

    def describe(self) -> str:
        if self.whole:
            return f"all {counted(self.rows.count, 'step')}"
        return f"steps {self.indices[0] + 1:,} to {self.indices[-1] + 1:,} of {self.source.count:,}, taken alone"

    def json(self, loglik: float) -> dict[str, Any]:
        window = None if self.whole else [int(self.indices[0]) + 1, int(self.indices[-1]) + 1]
        return {"mcmc_loglik": loglik, "mcmc_window": window}

    def position(self, row: int) -> tuple[int, str]:
        """Return a row's step in its sequence, and a phrase that names the sequence if there are several."""
        place, bounds = self.indices[row], self.source.sequence_bounds
        sequence = np.searchsorted(bounds, place, "right")
        return int(place - bounds[sequence - 1]) + 1, f" of sequence {sequence:,}" if len(bounds) > 2 else ""


def choose_window(rows: Rows, most: int, *, at_end: bool = False) -> Window:
    """Take the first sequences that fit in `most` rows or, if none does, the start or end of the first."""
    bounds, most = rows.sequence_bounds, max(1, most)
    if rows.count <= most:
        return Window(rows, rows, np.arange(rows.count))
    if bounds[1] <= most:
        bounds = bounds[bounds <= most]
        return Window(rows, rows.take(slice(bounds[-1]), bounds), np.arange(bounds[-1]))
    indices = np.arange(most) + (bounds[1] - most if at_end else 0)
    return Window(rows, rows.take(indices), indices, cut=True)
