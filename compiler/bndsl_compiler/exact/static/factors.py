"""Turns discrete nodes and their evidence into factors for the junction tree, sliced at what every row observes."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.node_scope import NodeScope, States, node_scope_of
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.equations import possible
from bndsl_compiler.exact.static.junction_tree import Scope
from bndsl_compiler.exact.static.observation_pattern import ObservationPattern
from bndsl_compiler.exact.static.propagation import LogTable
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameters
from bndsl_compiler.ir.rows import Rows

_ALL = slice(None)
_PROBABILITIES = Kind.PROBABILITIES  # looking up a member of an enum is slow, and a plan does so for each node


class DiscreteFactor(NamedTuple):
    axes: Scope  # the node's discrete parents, then the node if it is discrete
    scope: Scope  # those of them that are missing in some row
    source: str | NodeScope  # a parameter, where that is the table as it stands

    @property
    def is_likelihood(self) -> bool:
        return isinstance(self.source, NodeScope) and self.source.is_likelihood


def plan_factor(network: Network, name: str, pattern: ObservationPattern) -> DiscreteFactor:
    cases, parents = network.nodes[name], network.parents[name]
    case = cases[0]
    table = case.distribution.arguments[0]
    source: str | NodeScope
    is_plain = len(cases) == 1 and not case.guard and len(table.indexes) == len(parents)
    if is_plain and table.parameter and network.parameters[table.parameter].kind is _PROBABILITIES:
        source = table.parameter
    else:
        source = node_scope_of(network, name)
        parents = tuple([ref.name for ref in source.discrete])
    axes = (*parents, name) if network.variables[name].discrete else parents
    return DiscreteFactor(axes, tuple(filterfalse(pattern.always_observed.__contains__, axes)), source)


def factor_tables(factors: Sequence[DiscreteFactor], parameters: Parameters, reader: Reader) -> list[Floats]:
    """Return each factor's probabilities, with the shape (*scope, rows)."""
    rows, tables = reader.rows, []
    states = None
    if rows.count == 1:  # then a plain slice will do
        states = {name: cells.item() for name, cells in rows.columns.items() if cells.ndim == 1}
    for factor in factors:
        axes, scope, source = factor
        if not isinstance(source, str):
            grid = scope_states(axes, scope, source.network, rows)
            tables.append(_over_scope(factor, source, grid, node_scope.table(source, parameters, grid)))
        elif len(scope) == len(axes):
            tables.append(parameters[source][..., None])
        elif states:
            tables.append(parameters[source][(*[_ALL if name in scope else states[name] for name in axes], None)])
        else:
            tables.append(_by_row(factor, parameters[source], rows))
    return tables


def likelihood_table(factor: DiscreteFactor, parameters: Parameters, reader: Reader) -> LogTable:
    """Return a likelihood node's log probabilities or densities, with the shape (*scope, rows)."""
    family, rows = factor.source, reader.rows
    assert isinstance(family, NodeScope)
    name = family.variable.name
    if not family.variable.discrete and name not in rows.columns and (name, 0) not in rows.ranges:
        return LogTable(np.zeros((*(family.network.variables[parent].size for parent in factor.scope), 1)))
    states, filled, needed = _likelihood_inputs(factor, family, reader)
    if family.variable.discrete:
        logs = node_scope.log_table(family, parameters, states, filled, needed)
        return LogTable(_over_scope(factor, family, states, logs))
    if not needed.any():
        return LogTable(_over_scope(factor, family, states, np.zeros(1)))
    logs = _over_scope(factor, family, states, node_scope.log_likelihood(family, parameters, states, filled, needed))
    counts = node_scope.density_counts(family, parameters, states, filled, needed)
    return LogTable(logs, None if counts is None else _over_scope(factor, family, states, counts))


def require_moderate_links(factor: DiscreteFactor, parameters: Parameters, reader: Reader, where: Flags) -> None:
    """Raise an error if a likelihood node's link overflows in one of these rows."""
    if isinstance(family := factor.source, NodeScope) and not family.variable.discrete:
        states, filled, needed = _likelihood_inputs(factor, family, reader)
        node_scope.require_moderate_arguments(family, parameters, states, filled, needed & where)


def evidence_tables(sizes: Mapping[str, int], rows: Rows, always: Container[object]) -> list[Floats]:
    """Return each variable's hard and soft evidence: (states, rows), or (rows,) if it is `always` observed."""
    alike: dict[int, list[str]] = {}
    for name, size in sizes.items():
        if name in rows.columns and name not in always:
            alike.setdefault(size, []).append(name)
    tables: dict[str, Floats] = {}
    for size, names in alike.items():  # a few long calls, between which threads seldom wait for each other
        cells = np.array([rows.columns[name] for name in names], np.min_scalar_type(-size))[:, None]
        allowed = (cells == np.arange(size, dtype=cells.dtype)[:, None]) | (cells < 0)
        tables.update(zip(names, allowed.astype(float), strict=True))
    for name in sizes.keys() & rows.likelihoods.keys():
        weights = rows.likelihoods[name]
        if name in tables:
            tables[name] *= weights
        else:
            tables[name] = weights[rows.columns[name], np.arange(rows.count)] if name in always else weights
    return [tables[name] for name in sizes]


def scope_states(names: Scope, scope: Scope, network: Network, rows: Rows) -> dict[Ref, Ints]:
    """Return states that broadcast against (*scope, rows). Those of variables outside the scope come from the rows."""
    grid = _grid(tuple([network.variables[name].size for name in scope]))
    leading = (None,) * len(scope)
    return {Ref(name): grid[scope.index(name)] if name in scope else rows.columns[name][leading] for name in names}


def filled_parents(family: NodeScope, reader: Reader) -> Reader:
    """Return a reader with 0 for a likelihood node's missing parents, which occur only where the node is barren."""
    rows = reader.rows
    cells = {ref.name: rows.columns[ref.name] for ref in family.continuous}
    filled = {name: np.nan_to_num(column) for name, column in cells.items() if np.isnan(column).any()}
    return replace(reader, rows=replace(rows, columns={**rows.columns, **filled})) if filled else reader


@lru_cache(maxsize=256)
def _grid(shape: tuple[int, ...]) -> tuple[Ints, ...]:
    grid = np.indices((*shape, 1), sparse=True)
    for axis in grid:
        axis.flags.writeable = False
    return grid


def _by_row(factor: DiscreteFactor, table: Floats, rows: Rows) -> Floats:
    given = [name for name in factor.axes if name not in factor.scope]
    table = table.transpose([factor.axes.index(name) for name in (*factor.scope, *given)])
    free, fixed = table.shape[: len(factor.scope)], table.shape[len(factor.scope) :]
    cells = np.ravel_multi_index([rows.columns[name] for name in given], fixed)
    return table.reshape(*free, -1).take(cells, axis=-1)


def _likelihood_inputs(factor: DiscreteFactor, family: NodeScope, reader: Reader) -> tuple[States, Reader, Flags]:
    """Return a likelihood node's states, a reader of its parents, and where its numbers matter."""
    rows = reader.rows
    states = scope_states(factor.axes, factor.scope, family.network, rows)
    needed = possible({ref: states[ref] for ref in family.discrete}, rows)
    if family.variable.discrete:
        for ref in family.continuous:
            needed = needed & ~np.isnan(reader.cells(ref))
    elif (family.variable.name, 0) not in rows.ranges:
        needed = needed & ~np.isnan(node_scope.recorded(family, reader))
    return states, filled_parents(family, reader), needed


def _over_scope(factor: DiscreteFactor, family: NodeScope, states: Mapping[Ref, Ints], table: Floats) -> Floats:
    """Return a node's table at its own states, in the whole shape of the factor's scope."""
    if (own := states.get(Ref(family.variable.name))) is not None:
        table = table[(None,) * (own.ndim + 1 - table.ndim)]
        if family.variable.name in factor.scope:  # then it comes last, and its states need only change places
            table = table[..., 0, :, :].swapaxes(-1, -2)
        else:
            table = np.take_along_axis(table, own[..., None], axis=-1)[..., 0]
    shape = tuple([family.network.variables[name].size for name in factor.scope])
    return table if table.shape[:-1] == shape else np.broadcast_to(table, (*shape, table.shape[-1]))
