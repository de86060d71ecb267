"""Describes how a dynamic network will be solved, and at what cost."""

from __future__ import annotations

from collections import Counter

import numpy as np

from bndsl_compiler.exact.dynamic.parts import Part, independent_parts
from bndsl_compiler.exact.dynamic.substitution import substituted
from bndsl_compiler.exact.dynamic.timeline import epoch_starts
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.exact.static.errors import NotExactInSeries
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows


def describe_method(network: Network, parameters: Parameters, rows: Rows | None = None) -> str:
    """Return one sentence. Without `rows`, assume that every variable but the hidden ones is observed."""
    rows = rows or _complete_rows(network)
    try:
        parts = independent_parts(TwoSlice(substituted(network, parameters, rows), rows, {}).structure)
    except NotExactInSeries:
        return _without_closed_form(network, rows)
    methods = Counter(_method(part) for part in parts if part.discrete or part.continuous)
    if not methods:
        return "Each step is solved alone, since no unknown links it to the next; time is linear in the steps."
    listed = " and ".join(method if times == 1 else f"{method} ({times} times)" for method, times in methods.items())
    cost = "time is linear in the steps"
    if any(part.choices and part.continuous for part in parts):
        cost = "that is exact for short series or short gaps, and otherwise approximate (GPB2)"
    return f"{listed[0].upper()}{listed[1:]}; {cost}."


def _without_closed_form(network: Network, rows: Rows) -> str:
    from bndsl_compiler.exact.laplace.model import Model
    from bndsl_compiler.exact.quadrature.methods import LAPLACE

    try:
        Model(network, rows, {})
    except NotExactInSeries as refusal:
        return f"There is none on a series, since {refusal.cause.message.partition('since ')[2]}."
    return f"There is no closed form, so it uses {LAPLACE}; time is linear in the steps."


def _method(part: Part) -> str:
    numbers = f"{len(part.continuous):,} number{'s' * (len(part.continuous) > 1)}"
    if not part.continuous:
        return f"forward-backward over {part.states:,} states"
    return f"a Kalman filter on {numbers}" + " for each history of the hidden states" * bool(part.choices)


def _complete_rows(network: Network) -> Rows:
    count = epoch_starts(network)[-1]
    columns = {
        name: np.broadcast_to(0, count) if variable.discrete else np.broadcast_to(0.0, (variable.size, count))
        for name, variable in network.variables.items()
        if not (variable.hidden or variable.auxiliary)
    }
    return Rows(count, columns)
