"""Lowers `count`, `any` and `all` to a chain of running totals, each of which stops at the threshold.

The tables then grow with the members and the threshold, and not with 2 to the power of the members.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Case, Distribution, Network, Ref, Variable
from bndsl_compiler.ir.parameters import Axis, Floats, Ints, Kind, Parameter
from bndsl_compiler.ir.rows import Rows, is_missing

_BYTES_FOR_A_CELL = 24


@dataclass(eq=False)
class CountChains:
    """Adds the chains to the parts of a network that is being built."""

    variables: dict[str, Variable]
    nodes: dict[str, tuple[Case, ...]]
    declared: dict[str, Parameter]
    values: dict[str, Floats]
    _tables: dict[tuple[object, ...], str] = field(default_factory=dict)

    def lowered(self, variable: Variable, cases: Sequence[Case]) -> tuple[Case, ...]:
        own_steps = list(dict.fromkeys(case.steps for case in cases if case.steps))
        return tuple(
            self._chain(variable, case, [None] if case.steps else own_steps) if case.distribution.counts else case
            for case in cases
        )

    def _chain(self, variable: Variable, case: Case, idle: Sequence[range | None]) -> Case:
        """Return the case as a table over the last total. At the `idle` steps, every total is 0."""
        distribution = case.distribution
        addends = [(term.indexes, self.values[str(term.coefficient)].astype(int)) for term in distribution.terms]
        outcomes = np.arange(len(addends) + 1)
        if distribution.range:
            outcomes = np.where(
                distribution.range.contains(1.0 * outcomes), distribution.success, 1 - distribution.success
            )
        if _threshold(outcomes[::-1]) < _threshold(outcomes):  # it is cheaper to count those that fail
            addends, outcomes = [(refs, 1 - ones) for refs, ones in addends], outcomes[::-1]
        most = _threshold(outcomes)
        cells = sum(ones.size * min(at + 2, most + 1) ** 2 for at, (_, ones) in enumerate(addends))
        hint = "Compare the count with a number nearer to 0, or to the number of members, or use fewer members."
        what = f"counting up to {most:,} of {len(addends):,} members"
        require_memory(cells * _BYTES_FOR_A_CELL, what, case.span, hint)
        total: tuple[Ref, ...] = ()
        reached = np.array(0)
        for refs, ones in addends:
            size = min(reached.size, most) + 1
            name = f"{variable.name}#+{len(self.variables)}"
            link = replace(variable, name=name, states=tuple(map(str, range(size))), member=None, counts=False)
            self.variables[name] = link = replace(link, hidden=True, auxiliary=True, derived=False, unordered=False)
            own = [replace(case, distribution=self._table(link, total + refs, np.add.outer(reached, ones)), guard=())]
            off = [Case(self._table(link, (), np.array(0)), (), steps, case.span) for steps in idle]
            self.nodes[name] = tuple(own + off if case.steps else off + own)
            total, reached = (Ref(name),), np.arange(size)
        return replace(case, distribution=self._table(variable, total, outcomes[reached]))

    def _table(self, variable: Variable, parents: tuple[Ref, ...], states: Ints) -> Distribution:
        """Return the table that puts the variable in these states, or in its last. Equal tables are shared."""
        key = variable.states, states.shape, states.tobytes()
        if key not in self._tables:
            name = self._tables[key] = f"{variable.name}#+{len(self._tables)}"
            pairs = zip(parents, states.shape, strict=True)
            indexes = tuple(Axis(ref.name, self._labels(ref, size)) for ref, size in pairs)
            value = self.values[name] = np.eye(variable.size)[np.minimum(states, variable.size - 1)]
            own_axes, fixed = (Axis(variable.name, variable.states or ()),), np.zeros(value.shape, bool)
            self.declared[name] = Parameter(
                name, Kind.PROBABILITIES, indexes, own_axes, fixed, literal=True, span=variable.span
            )
        return Distribution.categorical(self._tables[key], parents)

    def _labels(self, ref: Ref, size: int) -> tuple[str, ...]:
        known = self.variables.get(ref.name)
        return known.states or () if known else tuple(map(str, range(size)))


def with_totals(network: Network, rows: Rows) -> Rows:
    """Add a column for each auxiliary variable of a plate that complete columns determine, such as a running total."""
    if not network.template or network.dynamic:
        return rows
    columns, tables = dict(rows.columns), network.template.literals
    above = reachable(columns.keys() & network.nodes.keys(), network.parents)
    for name, (case, *others) in network.nodes.items():
        if network.variables[name].auxiliary and name in above and not others and case.distribution.family == "Cat":
            table = case.distribution.arguments[0]
            parents = [columns.get(ref.name) for ref in table.indexes]
            if table.parameter in tables and all(own is not None and not is_missing(own).any() for own in parents):
                states = tables[table.parameter].argmax(axis=-1).astype(np.int32)
                columns[name] = np.broadcast_to(states[tuple(parents)], rows.count)
    return replace(rows, columns=columns)


def _threshold(outcomes: Ints) -> int:
    """Return the least count, from 1 up, beyond which the outcome does not change."""
    return int(np.flatnonzero(outcomes[1:] != outcomes[:-1]).max(initial=0)) + 1
