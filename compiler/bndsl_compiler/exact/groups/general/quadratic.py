"""Decides from the graph whether the log likelihood is quadratic in the numeric group variables."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.rows import Rows, is_missing


def is_quadratic(network: Network, rows: Rows, discrete: Collection[str], numeric: Collection[str]) -> bool:
    """It is if every node that they reach in the moral graph, through missing values, is a linear Gaussian.

    The `discrete` group variables count as observed, and a node with nothing observed at or below it is left out.
    """
    starts = rows.sequence_bounds[:-1][np.diff(rows.sequence_bounds) > 0] if network.dynamic else None

    def anywhere(flags: Flags) -> Flags:
        """Flag the rows, or the sequences, that have a flag."""
        found = np.asarray(np.atleast_2d(flags).any(axis=0))
        return found if starts is None else np.logical_or.reduceat(found, starts)

    everywhere = np.ones(rows.count, dtype=bool)
    missing = {name: is_missing(rows.columns[name]) if name in rows.columns else everywhere for name in network.nodes}
    matters = {name: anywhere(~flags) | (name in rows.likelihoods) for name, flags in missing.items()}
    for name, shown in list(matters.items()):
        for ancestor in reachable([name], network.parents) & matters.keys() if shown.any() else ():
            matters[ancestor] = matters[ancestor] | shown
    lacking = {name: anywhere(flags) for name, flags in missing.items() if name not in discrete}
    gaussian = {n for n, cases in network.nodes.items() if all(c.distribution.role is LINEAR_GAUSSIAN for c in cases)}
    reached, grew = {name: flags & (name in numeric) for name, flags in lacking.items()}, True
    while grew:
        grew = False
        for name in network.nodes:
            family = [member for member in (name, *network.parents[name]) if member in reached]
            touched = matters[name] & np.logical_or.reduce([reached[member] for member in family])
            if name not in gaussian and touched.any():
                return False
            for member in family:
                if (new := touched & lacking[member] & ~reached[member]).any():
                    reached[member], grew = reached[member] | new, True
    return gaussian.issuperset(numeric)
