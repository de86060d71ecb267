"""Builds the rows of a forecast: each sequence's data, and then future steps that hold only their inputs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.dynamic.timeline import Timeline
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, is_missing
from bndsl_grammar.diagnostics import error


def extended(network: Network, rows: Rows, names: set[str], horizon: int) -> tuple[Rows, Flags, Ints]:
    """Return the longer rows, which of them lie ahead, and the row of the data that each copies or follows.

    Where the model has inputs, the trailing rows that hold nothing else are already steps ahead.
    """
    timeline, variables = Timeline(network, rows), network.variables
    columns = {name: c for name, c in rows.columns.items() if variables[name].dynamic and not variables[name].period}
    inputs = {name for name in columns if variables[name].role is not Role.CHANCE}
    observed = np.zeros(rows.count, dtype=bool) if inputs else np.ones(rows.count, dtype=bool)
    for name, column in columns.items():
        if name not in inputs:
            observed |= column != MISSING_STATE if column.ndim == 1 else ~np.isnan(column).all(axis=0)
    past = np.maximum.reduceat(timeline.steps * observed, timeline.starts)
    lengths = past + (horizon or max(1, int((timeline.lengths - past).min())))
    require_memory(64.0 * sum(v.size for v in variables.values()) * lengths.sum(dtype=float), "this forecast")
    bounds = np.append(0, lengths.cumsum())
    steps = np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)
    added = steps >= np.repeat(timeline.lengths, lengths)
    origins = np.minimum(np.repeat(timeline.starts, lengths) + steps, np.repeat(rows.sequence_bounds[1:] - 1, lengths))
    longer = replace(rows, weights=None).take(origins, bounds)
    for name, column in longer.columns.items():
        if variables[name].dynamic:
            column[..., added] = MISSING_STATE if column.ndim == 1 else np.nan
    for weights in longer.likelihoods.values():
        weights[:, added] = 1.0
    ahead = steps >= np.repeat(past, lengths)
    if inputs and added.any():
        _require_inputs(Timeline(network, longer), inputs, names, ahead, added)
    return longer, ahead, origins


def trailing_rows(network: Network, rows: Rows) -> Flags:
    """Flag the rows that come after all the evidence of their sequence."""
    evidence = [(weights != 1).any(axis=0) for weights in rows.likelihoods.values()]
    for name, column in rows.columns.items():
        if name in network.nodes and name not in network.open_decisions and network.variables[name].dynamic:
            evidence.append(np.atleast_2d(~is_missing(column)).any(axis=0))
    return ~Timeline(network, rows).up_to_last(np.any([np.zeros(rows.count, bool), *evidence], axis=0))


def _require_inputs(timeline: Timeline, inputs: set[str], names: set[str], ahead: Flags, added: Flags) -> None:
    needed = timeline.needed(dict.fromkeys(names, ahead))
    for name, variable in timeline.network.variables.items():
        if name in inputs and variable.role is Role.INPUT and (lacking := needed[name] & added).any():
            row = int(lacking.argmax())
            message = f"the forecast needs the input `{name}` at step {timeline.steps[row]:,}, past the end of the data"
            hint = "Add a row for each step ahead that holds only the inputs, or lower `horizon`."
            raise error(message, hint=hint, place=timeline.rows.place(row))
