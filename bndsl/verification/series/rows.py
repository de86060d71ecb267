"""The rows that a series step answers for: their labels, and the steps ahead of a forecast."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bndsl.data.datasets import Data
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.rows import Rows, is_missing, missing_value


def row_index(data: Data, horizon: int) -> dict[str, Any]:
    """Return the columns that identify each row of an answer. Only a forecast has a `horizon`."""
    bounds, table = data.rows.sequence_bounds, data.table
    lengths = np.full(len(bounds) - 1, horizon) if horizon else np.diff(bounds)
    index: dict[str, Any] = {}
    if len(lengths) > 1:
        names = table.sequences if table and table.sequences else range(1, len(lengths) + 1)
        index["sequence"] = np.repeat(np.array(names, dtype=object), lengths).tolist()
    index["ahead" if horizon else "step"] = (
        1 + np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    )
    if table and table.source_rows is not None and not horizon:
        index["table_row"] = [None if row < 0 else row for row in table.source_rows.tolist()]
    return index


def with_steps_ahead(network: Network, rows: Rows, horizon: int) -> tuple[Rows, Flags]:
    """Return each sequence up to `horizon` steps after its data, and flag those steps. With no horizon, flag all.

    If the rows give inputs, the last rows that give nothing else are the first steps ahead. The exact engine builds
    the same rows with its own code, so that a mistake there shows as a disagreement.
    """
    if not horizon:
        return rows, np.ones(rows.count, bool)
    starts, ends = rows.sequence_bounds[:-1], rows.sequence_bounds[1:]
    series = [name for name in rows.columns if network.variables[name].dynamic and not network.variables[name].period]
    outputs = [name for name in series if network.variables[name].role is Role.CHANCE]
    has_output = np.full(rows.count, outputs == series)
    for name in outputs:
        has_output |= np.atleast_2d(~is_missing(rows.columns[name])).any(axis=0)
    next_rows = np.maximum(starts, np.maximum.reduceat(has_output * np.arange(1, rows.count + 1), starts))
    lengths = next_rows - starts + horizon
    bounds, sequence = np.append(0, lengths.cumsum()), np.arange(len(starts)).repeat(lengths)
    sources = np.arange(bounds[-1]) + (starts - bounds[:-1])[sequence]
    is_new = sources >= ends[sequence]
    longer = rows.take(np.minimum(sources, ends[sequence] - 1), bounds)
    blank = {name: np.where(is_new, missing_value(longer.columns[name]), longer.columns[name]) for name in series}
    steps = np.arange(1, bounds[-1] + 1) - bounds[sequence]
    blank |= {name: steps % variable.period for name, variable in network.variables.items() if variable.period}
    soft = {name: np.where(is_new, 1.0, weights) for name, weights in longer.likelihoods.items()}
    return replace(longer, columns={**longer.columns, **blank}, likelihoods=soft), sources >= next_rows[sequence]
