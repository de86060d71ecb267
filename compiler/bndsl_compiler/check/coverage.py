"""The lines of a variable must cover every step and every combination of states exactly once."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bndsl_compiler.check.members import cells_of
from bndsl_compiler.ir.network import Condition, Ref, Variable, ref_label
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Span


class Heading(NamedTuple):
    """The left-hand side of a line."""

    steps: range | None
    guard: tuple[Condition, ...]
    otherwise: bool
    span: Span
    members: tuple[Condition, ...] = ()  # those that it is for, if not all


_Open = tuple[Heading, dict[Ref, tuple[int, ...]]]  # a line, and those of its conditions that are still undecided
_Combination = tuple[tuple[Ref, int], ...]


def by_step(headings: Sequence[Heading]) -> Iterator[tuple[int | None, list[Heading]]]:
    """Yield the lines that hold together, with their first step. That is None for `[t]` lines and static nodes."""
    ends = sorted({end for heading in headings if heading.steps for end in (heading.steps.start, heading.steps.stop)})
    groups: dict[int | None, list[Heading]] = defaultdict(list)
    for heading in headings:
        steps = heading.steps
        for start in ends[bisect_left(ends, steps.start) : bisect_left(ends, steps.stop)] if steps else [None]:
            groups[start].append(heading)
    yield from groups.items()


def by_members(
    name: str, headings: Sequence[Heading], plates: Sequence[str], variables: Mapping[str, Variable]
) -> list[list[Heading]]:
    """Return the lines for each set of members, with the smaller sets first: those override the sets around them."""
    groups: dict[tuple[Condition, ...], list[Heading]] = defaultdict(list)
    for heading in headings:
        groups[heading.members].append(heading)
    if len(groups) < 2:
        return list(groups.values())
    cells = {members: set(cells_of(members, plates, variables)) for members in groups}
    ordered = sorted(groups, key=lambda members: len(cells[members]))
    inner: dict[tuple[tuple[int, ...], range | None], Heading] = {}
    for members in ordered:
        for steps, heading in {heading.steps: heading for heading in groups[members]}.items():
            met = {id(other): other for cell in cells[members] if (other := inner.get((cell, steps)))}
            for other in met.values():
                if not cells[other.members] <= cells[members]:
                    raise _twice(name, other, heading, "", " for some members")
            inner |= {(cell, steps): heading for cell in cells[members]}
    return [groups[members] for members in ordered]


def check_coverage(name: str, headings: Sequence[Heading], variables: Mapping[str, Variable], complete: bool) -> None:
    """Check the lines of one step. Unless they are known to be `complete`, only overlaps are errors."""
    rest = [heading for heading in headings if heading.otherwise]
    if len(rest) > 1:
        raise _twice(name, rest[0], rest[1], "")
    if any(not variables[condition.ref.name].states for heading in headings for condition in heading.guard):
        return
    lines = [(h, {c.ref: c.states for c in h.guard}) for h in headings if not h.otherwise]
    gaps_matter = complete and not rest
    pending: list[tuple[_Combination, list[_Open]]] = [((), lines)]
    while pending:
        combination, lines = pending.pop()
        if not lines and gaps_matter:
            case = _describe(combination, variables)
            hint = f"Add a line `{name} | {case} ~ …`, or `{name} | otherwise ~ …`."
            raise error(f"`{name}` has no distribution where {case}", headings[0].span, hint)
        settled = next((line for line in lines if not line[1]), None)
        if settled and len(lines) > 1:
            other, conditions = next(line for line in lines if line is not settled)
            example = combination + tuple((ref, states[0]) for ref, states in conditions.items())
            raise _twice(name, settled[0], other, _describe(example, variables))
        if not settled and (gaps_matter or len(lines) > 1):
            pending += reversed(list(_split(combination, lines, variables)))


def _split(
    combination: _Combination, lines: list[_Open], variables: Mapping[str, Variable]
) -> Iterator[tuple[_Combination, list[_Open]]]:
    """Decide the variable that most lines test. States that every line treats alike make one branch."""
    [(ref, _)] = Counter(ref for _, conditions in lines for ref in conditions).most_common(1)
    untested = [line for line in lines if ref not in line[1]]
    holding = defaultdict(list)
    for number, (_, conditions) in enumerate(lines):
        for state in conditions.get(ref, ()):
            holding[state].append(number)
    branches: dict[tuple[int, ...], int] = {}
    for state in range(variables[ref.name].size):
        branches.setdefault(tuple(holding.get(state, ())), state)
    for numbers, state in branches.items():
        kept = [(lines[n][0], {r: states for r, states in lines[n][1].items() if r != ref}) for n in numbers]
        yield (*combination, (ref, state)), kept + untested


def _describe(combination: _Combination, variables: Mapping[str, Variable]) -> str:
    def equation(ref: Ref, state: int) -> str:
        variable = variables[ref.name]
        return f"{ref_label(variable, ref)} = {(variable.states or ())[state]}"

    return ", ".join(equation(ref, state) for ref, state in combination)


def _twice(name: str, one: Heading, other: Heading, case: str, where: str = "") -> Error:
    first, second = sorted((one.span, other.span), key=lambda span: span.start)
    fix = "Make the cases exclude each other; `otherwise` takes the rest." if case else "Keep one of the two lines."
    where = f" where {case}" if case else where
    return error(f"`{name}` is defined twice{where}", second, f"Line {first.line} defines it too. {fix}")
