"""Simulates tables of whole levels with the design of a real one, whose scores show what that design identifies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.dynamic.simulation import simulate_series
from bndsl_compiler.exact.groups.general.copies import connected
from bndsl_compiler.exact.groups.general.parts import bounds_of, parts_of, with_own_levels
from bndsl_compiler.exact.quadrature.groups import ragged_range
from bndsl_compiler.exact.static.simulation import simulate
from bndsl_compiler.ir.groups import Grouping, group_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows, is_missing, missing_value
from bndsl_grammar.diagnostics import Error

_LEAST_ROWS = 512  # in a set, so that rare states occur


def simulated_tables(
    network: Network, parameters: Parameters, rows: Rows, sets: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Yield tables that together cover the data. Each is made of whole sets of rows that share no level with others."""
    components = connected([Grouping.of(rows, groups).codes for groups in group_variables(network)])
    sizes, order = np.bincount(components), np.argsort(components, kind="stable")
    each = max(-(-len(sizes) // sets), int(np.ceil(_LEAST_ROWS / sizes.mean())))
    for number, chosen in enumerate(np.resize(rng.permutation(len(sizes)), (sets, each))):
        report_progress("finding what the data identifies", number / sets)
        copies, places = ragged_range(sizes[chosen])
        index = order[(sizes.cumsum() - sizes)[chosen][copies] + places]
        pattern = rows.take(index, bounds_of(rows, index) if network.dynamic else None)
        table = with_own_levels(pattern, copies)
        try:
            table = _with_new_values(network, parameters, table, rng)
        except Error:  # a vague start overflows a link; any possible values will do, so take the data's own
            if not network.dynamic:
                raise
        yield table


def _with_new_values(network: Network, parameters: Parameters, pattern: Rows, rng: np.random.Generator) -> Rows:
    drawn = dict(pattern.columns)  # a node's own cells serve where it is an input, as in `input y[1]`
    for part in parts_of(network, frozenset(name for name, v in network.variables.items() if v.groups)):
        every = np.arange(pattern.count)
        codes, first = Grouping.of(pattern, part.groups) if part.groups else (every, every)
        inputs = part.take(replace(pattern, columns=drawn), first)
        if part.network.dynamic:
            found = simulate_series(part.network, parameters, len(inputs.sequence_bounds) - 1, 0, rng, inputs=inputs)
        else:
            found = simulate(part.network, parameters, inputs.count, rng, inputs=inputs)
        drawn |= {name: found.columns[name][..., codes] for name in part.network.nodes}
    columns = {n: np.where(is_missing(own), missing_value(own), drawn[n]) for n, own in pattern.columns.items()}
    return replace(pattern, columns=columns)
