"""Counts the censored rows of a table, so that a reversed condition shows."""

from __future__ import annotations

from functools import partial

import numpy as np

from bndsl.data.datasets import Data
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.censoring import censoring_of


def censored_counts(network: Network, data: Data) -> dict[str, int]:
    """Return, for each censored variable, the number of rows in which it has a value and a condition holds."""
    if not (names := [name for name in network.non_gaussian if censoring_of(network, name)]):
        return {}
    return dict(data.totals(partial(_counts, network, names)))


def _counts(network: Network, names: list[str], rows: Rows) -> dict[str, int]:
    counts = {}
    for name in (name for name in names if name in rows.columns):
        conditions = {clause.condition for clause in censoring_of(network, name)}
        if any(condition.ref.name not in rows.columns for condition in conditions):  # a derived one has no column
            continue
        holding = [np.isin(np.roll(rows.columns[c.ref.name], c.ref.lag), c.states) for c in conditions]
        counts[name] = int(np.count_nonzero(np.any(holding, axis=0) & ~np.isnan(rows.columns[name][0])))
    return counts
