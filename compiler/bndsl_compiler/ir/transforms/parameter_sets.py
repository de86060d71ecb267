"""Lets each row choose among several sets of parameter values, so that one batch answers for all of them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bndsl_compiler.ir.expressions import rewritten
from bndsl_compiler.ir.network import Argument, Case, Entry, Expression, Network, Ref, Role, Term, Variable
from bndsl_compiler.ir.rows import Levels, Rows

SET = "#set"


def indexed_by_set(network: Network, varying: Collection[str], size: int) -> Network:
    """Add the discrete input `SET` as the first index of each varying parameter, whose values gain that axis."""

    def term(term: Term) -> Term:
        return replace(term, indexes=(Ref(SET), *term.indexes)) if term.coefficient in varying else term

    def argument(argument: Argument) -> Argument:
        indexes = (Ref(SET), *argument.indexes) if argument.parameter in varying else argument.indexes
        return replace(argument, indexes=indexes, terms=tuple(map(term, argument.terms)))

    def case(case: Case) -> Case:
        return replace(case, distribution=case.distribution.map_arguments(argument))

    variables = dict(network.variables)
    variables[SET] = Variable(SET, tuple(map(str, range(size))), role=Role.INPUT, auxiliary=True)
    nodes = {name: tuple(map(case, cases)) for name, cases in network.nodes.items()}
    return replace(network, variables=variables, nodes=nodes)


def repeated(network: Network, rows: Rows, size: int) -> Rows:
    """Return the rows once for each set, each time with levels of their own."""
    bounds = np.append(0, np.tile(np.diff(rows.sequence_bounds), size).cumsum()) if network.dynamic else None
    numbers, rows = np.arange(size).repeat(rows.count), rows.take(np.tile(np.arange(rows.count), size), bounds)
    levels = {g: Levels(numbers * len(names) + codes, names * size) for g, (codes, names) in rows.levels.items()}
    return replace(rows, columns={**rows.columns, SET: numbers}, levels=levels)


def with_entries_as_inputs(network: Network, varying: Collection[str]) -> tuple[Network, dict[str, Entry]] | None:
    """Turn each varying entry within a factor, which takes no index, into a numeric input. Return those by name too.

    The result is None if a factor reads a whole vector or matrix that varies.
    """
    names: dict[Entry, str] = {}

    def as_input(entry: Entry) -> Expression:
        return Ref(names.setdefault(entry, f"{SET}{len(names)}")) if entry.parameter in varying else entry

    def case(case: Case) -> Case:
        return replace(case, distribution=case.distribution.map_factors(lambda factor: rewritten(factor, as_input)))

    nodes = {name: tuple(map(case, cases)) for name, cases in network.nodes.items()}
    if any(len(entry.index) < len(network.parameters[entry.parameter].axes) for entry in names):
        return None
    inputs = {name: Variable(name, role=Role.INPUT, auxiliary=True) for name in names.values()}
    changed = replace(network, variables={**network.variables, **inputs}, nodes=nodes)
    return changed, {name: entry for entry, name in names.items()}
