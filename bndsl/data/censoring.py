"""Counts the censored rows of a table, so that a reversed condition shows."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.censoring import censoring_of

if TYPE_CHECKING:
    from bndsl.data.streaming.split import SplitRows


def censored_counts(network: Network, source: Rows | SplitRows) -> dict[str, int]:
    """Return, for each censored variable, the number of rows in which it has a value and a condition holds."""
    if not (names := [name for name in network.non_gaussian if censoring_of(network, name)]):
        return {}
    count, counts = partial(_counts, network, names), Counter[str]()
    for part in [count(source)] if isinstance(source, Rows) else source.map(count):
        counts.update(part)
    return dict(counts)


def _counts(network: Network, names: list[str], rows: Rows) -> dict[str, int]:
    counts = {}
    for name in (name for name in names if name in rows.columns):
        conditions = {clause.condition for clause in censoring_of(network, name)}
        if any(condition.ref.name not in rows.columns for condition in conditions):  # a derived one has no column
            continue
        holding = [np.isin(np.roll(rows.columns[c.ref.name], c.ref.lag), c.states) for c in conditions]
        counts[name] = int(np.count_nonzero(np.any(holding, axis=0) & ~np.isnan(rows.columns[name][0])))
    return counts
