"""Simulates sequences. Steps up to the last evidence are drawn from their posterior, and later ones from the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.dynamic.ancestral_sampling import Columns, draw_columns
from bndsl_compiler.exact.dynamic.timeline import Timeline, given_steps
from bndsl_compiler.exact.dynamic.two_slice import missing_column
from bndsl_compiler.exact.static.simulation import simulate
from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Ints, Parameters
from bndsl_compiler.ir.questions import Evidence, Observation
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.cycles import with_cycles
from bndsl_compiler.ir.transforms.intervene import intervene, intervene_at_some_steps, regime_inputs
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import error


def simulate_series(
    network: Network,
    parameters: Parameters,
    count: int,
    length: int,
    rng: np.random.Generator,
    evidence: Evidence = (),
    inputs: Rows | None = None,
) -> Rows:
    """Draw every variable. Inputs come from the evidence, or else from the sequences of `inputs` in turn.

    With a `length` of 0, the sequences are as long as those of `inputs`.
    """
    width = sum(1 if variable.discrete else variable.size for variable in network.variables.values())
    require_memory(32.0 * count * length * (width + 2), f"simulating {count * length:,} steps")
    bounds = inputs.sequence_bounds if inputs and not length else np.arange(count + 1) * length
    total = int(bounds[-1])
    empty = {name: missing_column(variable, total) for name, variable in network.variables.items()}
    given = dict(with_cycles(network, Rows(total, empty, bounds=bounds)).columns)
    if not total:
        return Rows(0, given, bounds=bounds)
    outside, early = _cells_not_drawn(network, bounds), []
    for item in evidence:
        name, step = (item.origin.template, item.origin.index) if item.origin else (item.name, 0)
        is_input = name in outside and outside[name][max(step - 1, 0)]
        if isinstance(item, Observation) and (item.intervention or is_input):
            column = given[name][..., slice(step - 1, None, length) if step else slice(None)]
            value = np.array(item.value)[..., None]
            np.copyto(column, value, where=~np.isnan(value))
        if not is_input:
            early.append((step, item))
    _take_inputs(network, given, outside, inputs, count, length)
    if observed_steps := [step for step, item in early if not getattr(item, "intervention", False)]:
        last = max(1, *observed_steps)
        _draw_first_steps(network, parameters, given, tuple(i for step, i in early if step <= last), count, last, rng)
    network_with, parameters, columns = _with_given_cells(network, parameters, given)
    columns = draw_columns(network_with, parameters, Rows(total, columns, bounds=bounds), rng)
    return Rows(total, {name: columns[name] for name in network.variables}, bounds=bounds)


def _cells_not_drawn(network: Network, bounds: Ints) -> dict[str, Flags]:
    """Return the rows in which each variable is an input, or a decision that has no policy."""
    timeline = Timeline(network, Rows(int(bounds[-1]), {}, bounds=bounds))
    names = (name for name in network.variables if name not in network.nodes or name in network.open_decisions)
    cells = dict.fromkeys(names, np.ones(timeline.rows.count, dtype=bool))
    for name, steps in given_steps(network):
        cells[name] = timeline.at_steps(steps) | cells.get(name, False)
    return cells


def _take_inputs(
    network: Network, given: Columns, outside: Mapping[str, Flags], inputs: Rows | None, count: int, length: int
) -> None:
    for name, cells in outside.items():
        if not (lacking := is_missing(given[name]) & cells).any():
            continue
        if inputs and name in inputs.columns:
            column, bounds = inputs.columns[name], inputs.sequence_bounds
            if length:
                steps = np.arange(length) * cells[:length] * network.variables[name].dynamic
                if not len(starts := bounds[:-1][np.diff(bounds) > steps.max()]):
                    most = np.diff(bounds).max()
                    message = f"the data gives the input `{name}` for only {most:,} of {steps.max() + 1:,} steps"
                    raise error(message, hint="Lower the length, or give the input as evidence.")
                column = column[..., (np.resize(starts, count)[:, None] + steps).ravel()]
            np.copyto(given[name], column, where=lacking)
        if (is_missing(given[name]) & cells).any():
            which, cell = ("every step", name) if cells.all() else ("each step that is an input", f"{name}[1]")
            hint = f"Give it as evidence, as in `| {cell} = …`, or put a `data` step with that column first."
            raise error(f"to simulate, `{name}` needs a value at {which}", hint=hint)


def _draw_first_steps(
    network: Network,
    parameters: Parameters,
    given: Columns,
    evidence: Evidence,
    count: int,
    steps: int,
    rng: np.random.Generator,
) -> None:
    """Draw the steps up to the last evidence. No later step is its ancestor, so those need no conditioning."""
    unrolled = unroll(network, steps)
    views = {}  # by unrolled name, its cells in every sequence
    for cell, variable in unrolled.variables.items():
        column = given[variable.template].reshape(*given[variable.template].shape[:-1], count, -1)
        views[cell] = column[..., own.index - 1 : own.index] if (own := variable.origin) else column
    drawn = unrolled.nodes.keys() - unrolled.open_decisions
    inputs = Rows(count, {cell: view[..., 0] for cell, view in views.items() if cell not in drawn})
    columns = simulate(unrolled, parameters, count, rng, evidence, inputs).columns
    for cell, view in views.items():
        view[...] = columns[cell][..., None]


def _with_given_cells(network: Network, parameters: Parameters, given: Columns) -> tuple[Network, Parameters, Columns]:
    """Intervene on each variable at the steps for which it already has a value. Return the inputs' columns too."""
    missing = {name: np.atleast_2d(is_missing(column)).any(axis=0) for name, column in given.items()}
    columns = {name: column for name, column in given.items() if not missing[name].any()}
    partial = [name for name in given if name not in columns and not missing[name].all()]
    network, constants = intervene_at_some_steps(intervene(network, columns), partial)
    for name in partial:
        is_set, value = regime_inputs(name)
        columns |= {is_set: np.where(missing[name], 0, 1), value: np.where(missing[name], 0, given[name])}
    nodes = {name: tuple(c for c in cases if c.distribution.role is not GIVEN) for name, cases in network.nodes.items()}
    return replace(network, nodes=nodes), {**parameters, **constants}, columns
