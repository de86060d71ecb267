"""The penalty of `regularize` in each row, as far as the row's own states decide it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from bndsl_compiler.exact.learning.statistics.informed import informed_rows
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.rows import Rows


def row_penalty(network: Network, penalties: Mapping[str, Floats], rows: Rows, completed: Collection[str]) -> Floats:
    """A `completed` node counts in every row. A case that needs a missing state is left to the E step."""
    total, steps = np.zeros(rows.count), rows.step_numbers
    for name, pending in informed_rows(network, rows).items():
        pending = (pending | (name in completed)) & (
            network.variables[name].dynamic | (steps == 1) | (not network.dynamic)
        )
        for case in network.nodes[name]:
            noise = case.distribution.noise if case.distribution.role is LINEAR_GAUSSIAN else None
            refs = [*(condition.ref for condition in case.guard), *(noise.indexes if noise else ())]
            if any(ref.name not in rows.columns for ref in refs):
                break
            at = np.flatnonzero(
                pending & (case.steps is None or (steps >= case.steps.start) & (steps < case.steps.stop))
            )
            for condition in case.guard:
                at = at[np.isin(Reader(rows, at).cells(condition.ref), condition.states)]
            pending[at] = False
            if noise and noise.parameter in penalties:
                states = [Reader(rows, at).cells(ref) for ref in noise.indexes]
                total[at] += penalties[noise.parameter][tuple(states)] * np.all(np.array(states) >= 0, axis=0)
    return total
