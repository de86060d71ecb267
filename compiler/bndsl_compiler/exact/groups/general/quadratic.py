"""Decides from the graph whether the log likelihood is quadratic in the numeric group variables."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bndsl_compiler.exact.quadrature.gaps import may_be_censored
from bndsl_compiler.exact.static.relevance import rows_observing
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.rows import Rows, lacking


def quadratic_given(network: Network, rows: Rows, numeric: Collection[str]) -> dict[str, Flags] | None:
    """Flag the rows' missing states that must be enumerated to make it so, or return None if none would do.

    Every node that the variables reach in the moral graph, through missing numbers, must be a linear Gaussian.
    A node with nothing observed at or below it does not count. Discrete group variables are always enumerated.
    """
    variables, bounds = network.variables, rows.sequence_bounds

    def anywhere(flags: Flags) -> Flags:
        """In a dynamic network, flag the sequences that have a flag."""
        return np.logical_or.reduceat(flags, bounds[:-1][np.diff(bounds) > 0]) if network.dynamic else flags

    missing = {name: anywhere(lacking(rows, name) | may_be_censored(network, name, rows)) for name in network.nodes}
    matters = {name: flags & False for name, flags in missing.items()}
    for name in network.nodes.keys() & {*rows.columns, *rows.likelihoods}:
        shown = anywhere(rows_observing({name}, rows))
        for ancestor in reachable([name], network.parents) & matters.keys():
            matters[ancestor] |= shown
    gaussian = {n for n, cases in network.nodes.items() if all(c.distribution.role is LINEAR_GAUSSIAN for c in cases)}
    reached, grew = {name: flags & (name in numeric) for name, flags in missing.items()}, True
    while grew:
        grew = False
        for name in network.nodes:
            family = [member for member in (name, *network.parents[name]) if member in reached]
            touched = matters[name] & np.logical_or.reduce([reached[m] for m in family if not variables[m].discrete])
            if name not in gaussian and touched.any():
                return None
            for member in family:
                if (new := touched & missing[member] & ~reached[member]).any():
                    reached[member], grew = reached[member] | new, True
    states = {n: own for n, own in reached.items() if variables[n].discrete and not variables[n].groups and own.any()}
    # A row of weight 2 stands for two rows, whose states may differ.
    if states and (
        network.dynamic or (rows.weights is not None and any(np.any(rows.weights[f] != 1) for f in states.values()))
    ):
        return None
    return states if gaussian.issuperset(numeric) and not rows.ranges else None
