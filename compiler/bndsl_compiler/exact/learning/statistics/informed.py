"""Finds what the observed values inform. An E step fills in the rest too, but only from the current parameters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.statistics.layout import Layout
from bndsl_compiler.exact.learning.statistics.scatter import Scatter
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.network import Network, Ref, case_refs
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, is_missing

_NEGLIGIBLE = 1e-5  # of the lightest row


def informed_rows(network: Network, rows: Rows) -> dict[str, Flags]:
    """Flag, for each node, the rows that observe it or a descendant. In a series, any row may inform a parent."""
    informed = {name: np.full(rows.count, name in rows.likelihoods) for name in network.nodes}
    for name in reversed(list(network.nodes)):
        if name in rows.columns:
            informed[name] |= np.atleast_2d(~is_missing(rows.columns[name])).any(axis=0)
        for parent in informed.keys() & network.parents[name]:
            informed[parent] |= informed[name] | network.dynamic
    return informed


def informed_statistics(network: Network, statistics: Statistics, rows: Rows) -> Statistics:
    """Drop the combinations of states that occur only where the node is barren. Return the same object if none do."""
    informed, counts, scatters = informed_rows(network, rows), dict(statistics.counts), dict(statistics.scatters)
    changed = False
    for key, layout in learned_layouts(network).items():
        useful = informed[key[0]] if rows.weights is None else informed[key[0]] & (rows.weights > 0)
        if useful.all():
            continue
        possible = _possible_cells(layout, key[0], _reader(network, layout, key[0], rows, useful))
        if key in counts and counts[key][~possible].any():
            counts[key], changed = counts[key] * possible, True
        elif (scatter := statistics.scatter(key)) and not (kept := possible.ravel()[scatter.cells]).all():
            scatters[key], changed = _only(scatter, kept), True
    return replace(statistics, counts=counts, scatters=scatters) if changed else statistics


def without_negligible(statistics: Statistics, rows: Rows) -> Statistics:
    """Drop the combinations of parent states that have a negligible expected count. If none has, return the argument.

    EM takes such a count towards 0 without reaching it, and the values that it gives there are arbitrary.
    """
    least = _NEGLIGIBLE * (1.0 if rows.weights is None else rows.weights[rows.weights > 0].min())
    counts, scatters, changed = dict(statistics.counts), dict(statistics.scatters), False
    for key, table in counts.items():
        totals = table.sum(axis=-1, keepdims=True)
        if ((totals > 0) & (totals < least)).any():
            counts[key], changed = table * (totals >= least), True
    for key in scatters:
        if (scatter := statistics.scatter(key)) and not (enough := scatter.count >= least).all():
            scatters[key], changed = _only(scatter, enough), True
    return replace(statistics, counts=counts, scatters=scatters) if changed else statistics


def _only(scatter: Scatter, kept: Flags) -> list[Scatter]:
    return [Scatter(*(getattr(scatter, name)[kept] for name in Scatter.__slots__))] if kept.any() else []


def _reader(network: Network, layout: Layout, node: str, rows: Rows, useful: Flags) -> Reader:
    """Return a reader of the `useful` rows at which the case may apply."""
    case = layout.case
    if network.variables[node].dynamic:
        steps = rows.step_numbers
        useful = useful & (steps > max(((ref.step or 1) - 1 + ref.lag for ref in case_refs(case)), default=0))
        if case.steps:
            useful &= (steps >= case.steps.start) & (steps < case.steps.stop)
    at = np.flatnonzero(useful)
    for condition in case.guard:
        at = at[np.isin(_states(Reader(rows, at), condition.ref), (MISSING_STATE, *condition.states))]
    return Reader(rows, at)


def _possible_cells(layout: Layout, node: str, reader: Reader) -> Flags:
    """Flag the cells that the rows allow. A missing value may be any state, and so may the node itself."""
    possible = np.zeros(layout.shape, dtype=bool)
    states = np.full((len(layout.scope), reader.count), MISSING_STATE)
    for axis, ref in enumerate(layout.scope):
        if ref != Ref(node):
            states[axis] = _states(reader, ref)
    patterns = 2 ** np.arange(len(states)) @ (states == MISSING_STATE)
    for pattern in np.unique(patterns):
        alike = states[:, patterns == pattern]
        possible[tuple(slice(None) if own[0] == MISSING_STATE else own for own in alike)] = True
    return possible


def _states(reader: Reader, ref: Ref) -> Ints:
    return reader.cells(ref) if ref.name in reader.rows.columns else np.full(reader.count, MISSING_STATE)
