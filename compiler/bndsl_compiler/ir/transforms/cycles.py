"""Cycles, as in `season[t % 12]`: discrete inputs whose state is the remainder of the step number."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Along, Entry, Network, Ref, parameter_uses
from bndsl_compiler.ir.parameters import Parameter, Parameters
from bndsl_compiler.ir.rows import Rows


def with_cycles(network: Network, rows: Rows) -> Rows:
    """Return the rows with the column of each cycle written afresh. Steps count from 1 in each sequence."""
    periods = {name: variable.period for name, variable in network.variables.items() if variable.period}
    if not periods:
        return rows
    steps = rows.step_numbers
    return replace(rows, columns={**rows.columns, **{name: steps % period for name, period in periods.items()}})


def with_cycle_slices(network: Network, values: Parameters) -> tuple[Network, Parameters]:
    """Derive each parameter that a cycle indexes at each state of the cycle. Only an unrolled network reads these."""
    if not any(variable.period for variable in network.variables.values()):
        return network, values
    parameters = dict(network.parameters)
    for name, indexes in dict.fromkeys(uses_of(network)):
        if any(periods := [network.variables[ref.name].period for ref in indexes]):
            for states in product(*(range(period) or [None] for period in periods)):
                parameters[slice_name(name, states)] = _slice(parameters[name], states)
    return replace(network, parameters=parameters), with_derived(parameters, values)


def slice_name(parameter: str, states: Sequence[int | None]) -> str:
    """Return the name of a parameter at these states of its indexes. None stands for every state."""
    if all(state is None for state in states):
        return parameter
    return f"{parameter}#{','.join(':' if state is None else str(state) for state in states)}"


def uses_of(network: Network) -> Iterator[tuple[str, tuple[Ref, ...]]]:
    """Yield each use of a parameter in a node or a utility, with its indexes."""
    yield from (use for cases in network.nodes.values() for case in cases for use in parameter_uses(case))
    yield from ((t.coefficient, t.indexes) for utility in network.utilities for t in utility.terms if t.coefficient)


def _slice(whole: Parameter, states: Sequence[int | None]) -> Parameter:
    kept = [axis for axis, state in enumerate(states) if state is None]
    index = tuple(Along(kept.index(axis)) if state is None else state for axis, state in enumerate(states))
    indexes, own_axes = tuple(whole.axes[axis] for axis in kept), whole.axes[len(states) :]
    fixed = np.zeros([len(axis.labels) for axis in indexes + own_axes], dtype=bool)
    name, formula = slice_name(whole.name, states), Entry(whole.name, index)
    return Parameter(name, whole.kind, indexes, own_axes, fixed, literal=True, formula=formula, span=whole.span)
