"""The levels that tie rows together, and the variables that have one value for each level.

A *grouping* is the groups in one variable's brackets: `("school",)`, or `("school", "year")` for their combinations.
Without its groups, a network describes one row whose levels are all new, and the engines for rows read it so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Levels, Rows, is_missing
from bndsl_grammar.diagnostics import error

Groups = tuple[str, ...]


class Grouping(NamedTuple):
    """The levels that occur in some rows, numbered from 0 in the order of their names."""

    codes: Ints  # (rows,): each row's level
    first: Ints  # (levels,): each level's first row

    @classmethod
    def of(cls, rows: Rows, groups: Groups) -> Grouping:
        own = [rows.levels[group] for group in groups]
        return reduce(
            lambda outer, inner: cls.of_codes(outer.codes * len(inner.names) + inner.codes),
            own[1:],
            cls.of_codes(own[0].codes),
        )

    @classmethod
    def of_codes(cls, codes: Ints) -> Grouping:
        if (size := int(codes.max(initial=-1)) + 1) > 4 * len(codes):
            return cls(*np.unique(codes, return_index=True, return_inverse=True)[:0:-1])
        first = np.full(size, -1)
        first[codes[::-1]] = np.arange(len(codes))[::-1]
        return cls(((first >= 0).cumsum() - 1)[codes], first[first >= 0])

    @property
    def size(self) -> int:
        return len(self.first)


def group_variables(network: Network) -> dict[Groups, list[str]]:
    """Return the nodes of each grouping. Parents come first."""
    found: dict[Groups, list[str]] = {}
    for name in network.nodes:
        if groups := network.variables[name].groups:
            found.setdefault(groups, []).append(name)
    return found


def outer_groups(network: Network, names: Iterable[str]) -> list[str]:
    """Return the groups that these variables read: through the variables of those, or as inputs."""
    parents = (parent for name in names for parent in network.parents[name])
    return [group for p in parents for group in ((p,) if p in network.groups else network.variables[p].groups)]


def latent_variables(network: Network, rows: Rows) -> list[str]:
    """Return the group variables that some level does not show. Parents come first."""
    grouped = (name for name in network.nodes if network.variables[name].groups)
    return [name for name in grouped if name not in rows.columns or is_missing(rows.columns[name]).any()]


def level_names(rows: Rows, groups: Groups, at: Ints) -> list[str]:
    """Name the levels of some rows, as in `308` or `north, 2024`. A level that the table leaves blank has no name."""
    parts = [[rows.levels[group].names[code] for code in rows.levels[group].codes[at].tolist()] for group in groups]
    return [", ".join(names) if all(names) else "" for names in zip(*parts, strict=True)]


def with_levels_completed(network: Network, rows: Rows, by: Sequence[str] = ()) -> Rows:
    """Copy what a level or a sequence holds constant to all its rows, and refuse whatever varies there.

    A row whose level is still unknown then gets a new one, with no name. The engines expect rows of this form.
    `by` holds the columns that tell the sequences apart, for a hint.
    """
    blank = Levels(np.full(rows.count, MISSING_STATE), ())
    levels = {group: rows.levels.get(group, blank) for group in network.groups}
    rows = replace(rows, levels=levels, columns=(columns := dict(rows.columns)))

    def settle(group: str, within: Grouping, unit: str, rule: str, hint: str) -> None:
        names = levels[group].names
        codes = _constant(levels[group].codes, within, rows, names.__getitem__, f"`{group}`", unit, rule, hint)
        levels[group] = Levels(codes, names)

    def fill(groups: Groups, within: Ints) -> None:
        for group in groups:
            if (lacking := levels[group].codes < 0).any():
                (codes, names), new = levels[group], Grouping.of_codes(within[lacking])
                levels[group] = Levels(codes.copy(), names + ("",) * new.size)
                levels[group].codes[lacking] = len(names) + new.codes

    units = rows.sequence_numbers if network.dynamic else np.arange(rows.count)
    if network.dynamic:
        for group in network.groups if rows.count else ():
            ids = ", ".join(f'"{column}"' for column in (group, *by))
            hint = f'If no sequence runs on into another `{group}`, tell them apart: `data "…" by {ids}`.'
            settle(group, Grouping.of_codes(units), "sequence", "must be the same throughout a sequence", hint)
    for inner, outer in _nestings(network):
        fill(inner, units)
        within, both = Grouping.of(rows, inner), ", ".join((outer, *inner))
        hint = f"If `{inner[0]}` is numbered afresh in each `{outer}`, index by both: `[{both}]`."
        settle(outer, within, f"`{', '.join(inner)}`", f"must be the same throughout a `{', '.join(inner)}`", hint)
        fill((outer,), within.codes)
    fill(network.groups, units)
    for (name, groups), reader in dict(_constant_columns(network)).items():
        if name in columns:
            variable, unit, within = network.variables[name], f"`{', '.join(groups)}`", Grouping.of(rows, groups)
            text = variable.states.__getitem__ if variable.states else "{:.15g}".format
            rule, hint = f"has one value for each {unit}", "Correct one of the rows, or let it vary by row."
            if reader != name:
                span, written = network.nodes[reader][0].span, network.variables[reader].written_name
                where = f", in line {span.line} of the model" if span else ""
                hint = f"`{written}[{', '.join(groups)}]` reads it{where}."
                hint += f" If `{name}` varies by row, move its term to the response's line. Otherwise correct the row."
            parts = zip(np.atleast_2d(columns[name]), variable.labels, strict=True)
            filled = [_constant(part, within, rows, text, f"`{label}`", unit, rule, hint) for part, label in parts]
            columns[name] = np.reshape(filled, columns[name].shape)
    return rows


def level_inputs(network: Network) -> list[tuple[str, Groups]]:
    """Return each input that describes the levels of a grouping, with that grouping."""
    return [(name, groups) for name, groups in dict(_constant_columns(network)) if name not in network.nodes]


def merged_levels(parts: Sequence[Levels]) -> Levels:
    """Concatenate the levels of several tables, matching them by name. One with no name becomes unknown again."""
    numbers = {"": MISSING_STATE}
    codes = [
        np.array([*(numbers.setdefault(name, len(numbers) - 1) for name in part.names), MISSING_STATE])[part.codes]
        for part in parts
    ]
    return Levels(np.concatenate(codes), tuple(numbers)[1:])


def _nestings(network: Network) -> Iterator[tuple[Groups, str]]:
    """Yield each grouping with each group that it must lie in, the innermost first."""
    variables, found = network.variables, dict[tuple[Groups, str], None]()
    for name in reversed(list(network.nodes)):
        inner = variables[name].groups
        for parent in network.parents[name] if inner else ():
            if parent in network.nodes:
                found |= {(inner, outer): None for outer in variables[parent].groups if outer not in inner}
    return iter(found)


def _constant_columns(network: Network) -> Iterator[tuple[tuple[str, Groups], str]]:
    """Yield each variable with each grouping that holds it constant, and whose that is: its own, or a reader's."""
    for name, variable in network.variables.items():
        if variable.groups:
            yield (name, variable.groups), name
            yield from (((p, variable.groups), name) for p in network.parents[name] if p not in network.nodes)


def _constant(
    values: NDArray[Any],
    within: Grouping,
    rows: Rows,
    text: Callable[[Any], str],
    label: str,
    unit: str,
    rule: str,
    hint: str,
) -> NDArray[Any]:
    """Return the values with each level's missing cells filled from its other rows."""
    shown, source = np.flatnonzero(~is_missing(values)), within.first.copy()
    source[within.codes[shown[::-1]]] = shown[::-1]
    filled = values[source := source[within.codes]]
    for row in shown[filled[shown] != values[shown]][:1].tolist():
        there = f"`{text(filled[row])}` for the same {unit} at {rows.place(int(source[row]))}"
        raise error(f"{label} {rule}, but is `{text(values[row])}` here and {there}", None, hint, rows.place(row))
    return filled
