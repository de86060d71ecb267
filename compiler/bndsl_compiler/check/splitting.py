"""Splits a line into cases where a variable indexes a parameter within a factor, as in `x/(K[G] + x)`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from bndsl_compiler.check.lines import Line
from bndsl_compiler.ir.expressions import entries, rewritten
from bndsl_compiler.ir.network import Along, Argument, Case, Condition, Distribution, Entry, Expression, Ref, Term
from bndsl_grammar.diagnostics import error

_MOST_CASES = 1000

_Part = TypeVar("_Part", Term, Argument)


def split_by_indexes(
    distribution: Distribution, guard: tuple[Condition, ...], refs: Sequence[Ref], line: Line
) -> list[Case]:
    """Return a case for each combination of the states of those `refs` along which the factors run."""
    places = sorted({place for factor in distribution.factors for place in _places(factor)}) if refs else []
    if plates := {place: refs[place] for place in places if line.variable(refs[place]).is_plate}:
        # Each copy of the line knows its own member, so a plate needs no cases.
        distribution, places = _at_states(distribution, plates), [place for place in places if place not in plates]
    if not places:
        return [Case(distribution, guard)]
    counts = [line.variable(refs[place]).size or 1 for place in places]  # states may still wait for data
    if math.prod(counts) > _MOST_CASES:
        message = f"this line needs {math.prod(counts):,} cases, and the limit is {_MOST_CASES:,}"
        hint = "Where parameters and inputs share a function, each combination of the indexes is a case. Use fewer."
        raise error(message, hint=hint)
    cases = []
    for states in product(*map(range, counts)):
        chosen = dict(zip(places, states, strict=True))
        conditions = tuple(Condition(refs[place], (state,)) for place, state in chosen.items())
        cases.append(Case(_at_states(distribution, chosen), guard + conditions))
    return cases


def _places(factor: Expression) -> Iterator[int]:
    return (index.axis for entry in entries(factor) for index in entry.index if isinstance(index, Along))


def _at_states(distribution: Distribution, states: Mapping[int, int | Ref]) -> Distribution:
    """Replace each index that runs along a variable with that variable's state."""

    def fixed(entry: Entry) -> Entry:
        return replace(entry, index=tuple(states.get(i.axis, i) if isinstance(i, Along) else i for i in entry.index))

    def changed(part: _Part) -> _Part:
        return part if part.factor is None else replace(part, factor=rewritten(part.factor, fixed))

    return distribution.map_terms(changed).map_arguments(changed)
