"""Splits a grouped network into ordinary networks, each with one row for each level of a grouping, or every row."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.static.relevance import rows_observing
from bndsl_compiler.ir.groups import Grouping, Groups
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import Levels, Rows


class Part(NamedTuple):
    """Some nodes, with their other parents as inputs. Unless it is grouped itself, its rows are independent."""

    network: Network
    groups: Groups  # empty for the nodes that vary by row

    def counted(self, rows: Rows) -> Ints:
        """Return the rows that count: the first of each level, or else all that show something and have weight."""
        if self.groups:
            return np.sort(Grouping.of(rows, self.groups).first)
        if self.network.grouped:
            return np.arange(rows.count)
        counts = rows_observing(set(self.network.nodes), rows) & (rows.weights is None or rows.weights > 0)
        if self.network.dynamic:
            sequences = rows.sequence_numbers
            counts = np.isin(sequences, sequences[counts])
        return np.flatnonzero(counts)

    def take(self, rows: Rows, index: Ints) -> Rows:
        """Return its columns at these rows, which must hold whole sequences. A level has the weight 1."""
        variables, nodes = self.network.variables, self.network.nodes
        own = replace(
            rows,
            columns={name: column for name, column in rows.columns.items() if name in variables},
            weights=None if self.groups else rows.weights,
            likelihoods={name: values for name, values in rows.likelihoods.items() if name in nodes},
            levels=rows.levels if self.network.grouped else {},
        )
        return own.take(index, bounds_of(rows, index) if self.network.dynamic else None)


def bounds_of(rows: Rows, index: Ints) -> Ints:
    """Return the bounds of the whole sequences that lie at `index`."""
    starts = rows.sequence_bounds[np.searchsorted(rows.sequence_bounds, index)] == index
    return np.append(np.flatnonzero(starts), len(index))


def with_own_levels(rows: Rows, copies: Ints) -> Rows:
    """Give each copy of some rows levels of its own."""
    found = {group: Grouping.of_codes(copies * len(names) + codes) for group, (codes, names) in rows.levels.items()}
    return replace(rows, levels={group: Levels(own.codes, ("",) * own.size) for group, own in found.items()})


@lru_cache(maxsize=8)
def parts_of(network: Network, apart: frozenset[str] = frozenset(), inner: frozenset[str] = frozenset()) -> list[Part]:
    """Return a part for each grouping, and last that of the rows and of the `inner` group variables.

    Each group variable in `apart` has a part of its own.
    """
    groups = {name: () if name in inner else network.variables[name].groups for name in network.nodes}
    members: dict[tuple[Groups, str], list[str]] = {}
    for name in sorted(network.nodes, key=lambda name: not groups[name]):
        members.setdefault((groups[name], name if name in apart else ""), []).append(name)
    return [Part(_alone(network, names, bool(own)), own) for (own, _), names in members.items()]


def _alone(network: Network, names: Collection[str], by_level: bool) -> Network:
    nodes = {name: network.nodes[name] for name in names}
    read, variables = {parent for name in names for parent in network.parents[name]}, {}
    for name, variable in network.variables.items():
        if name in nodes:
            variables[name] = replace(variable, groups=()) if by_level else variable
        elif name in read or not (by_level or variable.groups):
            dynamic = variable.dynamic and not by_level
            variables[name] = replace(variable, role=Role.INPUT, hidden=False, dynamic=dynamic, groups=())
    return replace(network, variables=variables, nodes=nodes, utilities=(), groups=())
