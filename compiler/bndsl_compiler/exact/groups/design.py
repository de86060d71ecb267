"""Lay out rows in levels, and draw each group variable once for each level."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.api import subsequences
from bndsl_compiler.exact.static.simulation import simulate
from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.groups import Grouping, group_variables, outer_groups
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Ints, Parameters
from bndsl_compiler.ir.questions import Evidence, Observation, intervened
from bndsl_compiler.ir.rows import Levels, Rows
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.ir.transforms.levels import dependents
from bndsl_grammar.diagnostics import error

_LEAST_UNITS = 4  # in each combination of levels of a balanced design


def draw_levels(
    network: Network,
    parameters: Parameters,
    count: int,
    length: int,
    rng: np.random.Generator,
    evidence: Evidence,
    inputs: Rows | None,
    ids: Collection[str] = (),
) -> tuple[Network, Rows, dict[str, Levels]]:
    """Return the network whose inputs include the group variables, its inputs, and each unit's levels.

    A unit is a row, or a sequence of `length` steps. The groups in `ids` name the sequences.
    """
    require_memory(32.0 * count * (length or 1) * len(network.variables), f"simulating {count:,} rows or sequences")
    below, set_by_do = dependents(network), intervened(evidence)
    for item in evidence:
        variable = network.variables[item.origin.template if item.origin else item.name]
        cases = network.nodes.get(variable.name, ())
        if item.origin and any(c.distribution.role is GIVEN and item.origin.index in (c.steps or ()) for c in cases):
            continue
        if item.name not in set_by_do and variable.role is Role.CHANCE and (variable.groups or variable.name in below):
            message = f"rows that share their levels cannot be simulated given `{item.text}`"
            raise error(message, item.span, "Set it with `do`, or simulate without it and select the rows.")
    rows = _units(network, count, length, rng, inputs)
    starts = rows.sequence_bounds[:-1] if network.dynamic else np.arange(count)
    units, lengths = rows.take(starts), np.diff(starts, append=rows.count)
    in_table = units.levels and all(any(level.names) for level in units.levels.values())
    states = {group: units.columns[group] for group in network.groups if group in units.columns}
    for item in evidence:
        if isinstance(item, Observation) and item.name in network.groups:
            states[item.name] = np.full(count, item.value)
    if not in_table or any(Grouping.of(units, (group,)).size < count for group in ids):
        units = replace(units, levels=balanced_levels(network, count, ids, states))
    of_inputs = {group: Levels(codes, network.variables[group].states or ()) for group, codes in states.items()}
    units = replace(units, levels={**units.levels, **of_inputs})
    static = [name for name, variable in network.variables.items() if not variable.dynamic]
    columns = {name: units.columns[name] for name in static if name in units.columns and name not in network.nodes}
    shared = [name for name in network.variables if network.variables[name].groups]
    for name in sorted(shared, key=[*network.variables.keys() - network.nodes.keys(), *network.nodes].index):
        levels, family = Grouping.of(units, network.variables[name].groups), [name, *network.parents[name]]
        for given in columns.keys() & family:
            columns[given] = columns[given][..., levels.first[levels.codes]]
        if name in network.nodes:
            alone = intervene(network, network.nodes.keys() - {name})
            alone = replace(alone, variables={other: alone.variables[other] for other in family}, utilities=())
            parents = Rows(levels.size, {given: columns[given][..., levels.first] for given in columns.keys() & family})
            own = tuple(item for item in evidence if item.name in family)
            columns[name] = simulate(alone, parameters, levels.size, rng, own, parents).columns[name][..., levels.codes]
    columns = {**rows.columns, **{name: cells.repeat(lengths, axis=-1) for name, cells in columns.items()}}
    return intervene(network, shared), replace(rows, columns=columns), dict(units.levels)


def balanced_levels(
    network: Network, count: int, ids: Collection[str] = (), states: Mapping[str, Ints] | None = None
) -> dict[str, Levels]:
    """Give each group about √count levels, in each level of any group that it lies in, and cross the groups fully.

    `states` holds the given levels of the groups that are inputs too.
    """
    groups = [group for group in network.groups if group not in ids]
    each = max(2, int(min(count**0.5, (count / _LEAST_UNITS) ** (1 / max(len(groups), 1))) + 1e-9))
    cells = np.arange(count) * min(each ** len(groups), count) // count
    digits = {group: cells // each ** min(i, 30) % each for i, group in enumerate(reversed(groups))}
    digits |= dict.fromkeys(ids, np.arange(count)) | dict(states or {})
    outer = {group: {group} for group in network.groups}
    for _ in network.groups:
        for inner, names in group_variables(network).items():
            above = set(outer_groups(network, names))
            outer[inner[-1]] = outer[inner[-1]].union(*(outer[group] for group in above - set(inner)))
    rows, levels = (
        Rows(count, {}, levels={g: Levels(codes, ("",) * (codes.max() + 1)) for g, codes in digits.items()}),
        {},
    )
    for group in network.groups:
        found = Grouping.of(rows, tuple(other for other in network.groups if other in outer[group]))
        levels[group] = Levels(found.codes, tuple(map(str, range(1, found.size + 1))))
    return levels


def _units(network: Network, count: int, length: int, rng: np.random.Generator, inputs: Rows | None) -> Rows:
    """Choose the table's rows or sequences, as a simulation of independent ones would."""
    if not (inputs and inputs.count):
        return Rows(count * (length or 1), {}, bounds=np.arange(count + 1) * length if network.dynamic else None)
    if network.dynamic:
        starts, lengths = inputs.sequence_bounds[:-1], np.diff(inputs.sequence_bounds)
        chosen = np.resize(np.flatnonzero(lengths >= min(length, lengths.max())), count)
        inputs = subsequences(inputs, starts[chosen], np.full(count, min(length, lengths.max())))
    elif inputs.count != count or inputs.weights is not None:
        probs = None if inputs.weights is None else inputs.weights / inputs.total_weight
        inputs = inputs.take(rng.choice(inputs.count, count, p=probs))
    return replace(inputs, weights=None)
