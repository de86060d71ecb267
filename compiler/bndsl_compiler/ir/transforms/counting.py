"""Lowers `count`, `any` and `all` to a chain of running totals, each of which stops at the threshold.

The tables then grow with the members and the threshold, and not with 2 to the power of the members.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Case, Distribution, Network, Ref, Variable
from bndsl_compiler.ir.parameters import Axis, Floats, Ints, Kind, Parameter
from bndsl_compiler.ir.rows import Rows, is_missing

_BYTES_FOR_A_CELL = 24
_LARGEST_DIGIT = 12


class _Number(NamedTuple):
    """A whole number that some variables determine."""

    parents: tuple[Ref, ...]
    values: Ints  # for each combination of their states

    def plus(self, other: _Number) -> _Number:
        return _Number(self.parents + other.parents, np.add.outer(self.values, other.values))

    def mapped(self, function: Callable[[Ints], Ints]) -> _Number:
        return _Number(self.parents, function(self.values))


_ZERO = _Number((), np.array(0))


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
            self._lowered(variable, case, [None] if case.steps else own_steps) if case.distribution.counts else case
            for case in cases
        )

    def _lowered(self, variable: Variable, case: Case, idle: Sequence[range | None]) -> Case:
        """Return the case as a table over the last total. At the `idle` steps, every total is 0."""

        def held(number: _Number) -> _Number:
            name, size = f"{variable.name}#+{len(self.variables)}", max(2, int(number.values.max(initial=0)) + 1)
            link = self.variables[name] = Variable(
                name,
                _numerals(size),
                hidden=True,
                auxiliary=True,
                dynamic=variable.dynamic,
                span=case.span,
                groups=variable.groups,
            )
            own = [Case(self._table(link, number), (), case.steps, case.span)]
            off = [Case(self._table(link, _ZERO), (), steps, case.span) for steps in idle]
            self.nodes[name] = tuple(own + off if case.steps else off + own)
            return _Number((Ref(name),), np.arange(size))

        count = case.distribution
        addends = [_Number(term.indexes, self.values[str(term.coefficient)].astype(int)) for term in count.terms]
        outcomes = np.arange(len(addends) + 1)
        if count.range:
            outcomes = np.where(count.range.contains(outcomes.astype(float)), count.success, 1 - count.success)
        if _threshold(outcomes[::-1]) < _threshold(outcomes):  # it is cheaper to count those that fail
            addends, outcomes = [one.mapped(lambda ones: 1 - ones) for one in addends], outcomes[::-1]
        most = _threshold(outcomes)
        total = (_in_one_digit if most <= _LARGEST_DIGIT else _in_two_digits)(addends, most, held)
        return replace(case, distribution=self._table(variable, total.mapped(lambda n: outcomes.take(n, mode="clip"))))

    def _table(self, variable: Variable, number: _Number) -> Distribution:
        """Return the table that makes the number the variable's state. Equal tables are shared."""
        states = np.asarray(number.values)
        if (key := (variable.size, states.shape, states.tobytes())) not in self._tables:
            hint = "Compare the count with a number, as in `count(…) >= 3`."
            require_memory(states.size * variable.size * _BYTES_FOR_A_CELL, "this count", variable.span, hint)
            name = self._tables[key] = f"{variable.name}#+{len(self._tables)}"
            pairs = zip(number.parents, states.shape, strict=True)
            indexes = tuple(Axis(ref.name, self._labels(ref, size)) for ref, size in pairs)
            value = self.values[name] = 1.0 * np.equal.outer(states, np.arange(variable.size))
            own_axes, fixed = (Axis(variable.name, variable.states or ()),), np.zeros(value.shape, bool)
            self.declared[name] = Parameter(
                name, Kind.PROBABILITIES, indexes, own_axes, fixed, literal=True, span=variable.span
            )
        return Distribution.categorical(self._tables[key], number.parents)

    def _labels(self, ref: Ref, size: int) -> tuple[str, ...]:
        known = self.variables.get(ref.name)
        return known.states or () if known else _numerals(size)


def _in_one_digit(addends: Sequence[_Number], most: int, held: Callable[[_Number], _Number]) -> _Number:
    """Add up numbers that are 0 or 1, and stop at `most`. `held` gives a number a variable of its own."""
    total = _ZERO
    for addend in addends:
        total = held(total.plus(addend).mapped(partial(np.minimum, most)))
    return total


def _in_two_digits(addends: Sequence[_Number], most: int, held: Callable[[_Number], _Number]) -> _Number:
    """Do the same a batch at a time, with a low and a high digit, since one table would be the square of `most`."""
    base, low, high = round((4 * most) ** (1 / 3)), _ZERO, _ZERO
    for start in range(0, len(addends), base):
        both = low.plus(_in_one_digit(addends[start : start + base], base, held))
        low, carry = held(both.mapped(lambda n: n % base)), held(both.mapped(lambda n: n // base))
        high = held(high.plus(carry).mapped(partial(np.minimum, -(-most // base))))
    return high.mapped(lambda n: n * base).plus(low)


@lru_cache(maxsize=64)
def _numerals(size: int) -> tuple[str, ...]:
    return tuple(map(str, range(size)))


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
