"""The members of plates: those that a line defines, and those over which `sum`, `count`, `any` and `all` run."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import product
from types import MappingProxyType
from typing import Any

from bndsl_compiler.check.constants import only_argument, state_text
from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.check.mentions import Mention, WithMembers, is_aggregate, mention
from bndsl_compiler.check.states import state_number
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.network import Condition, Ref, Variable
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error, listing
from bndsl_grammar.spans import Span

# What each plate, and each range of members that is being summed, stands for within a line: one member, counted from
# 0, or the name of a plate that the line repeats over.
Index = str | syntax.Expression
Bindings = Mapping[Index, int | str]

_WIDEST_SUM = 8


def chosen_members(node: syntax.Expression, plate: Variable) -> Sequence[int]:
    """Return the members that an index names: one, a range of them, or with the plate's own name all of them."""
    if isinstance(node, syntax.Name) and node.text == plate.name:
        return range(plate.size)
    ends = (node.first, node.last) if isinstance(node, syntax.Range) else (node, node)
    if not all(isinstance(end, syntax.Name | syntax.Number | syntax.String) for end in ends):
        hint = f"Write `{plate.name}` or one of its members. For a chain in which each reads the last, use time."
        raise error(f"{quoted(node.span)} is not a member of `{plate.name}`", node.span, hint)
    first, last = (state_number(plate, state_text(end), end.span) for end in ends)
    if first > last:
        raise error(f"the range {quoted(node.span)} is empty", node.span, "Write the earlier member first.")
    return range(first, last + 1)


def defined_members(
    target: Mention, plates: Sequence[str], variables: Mapping[str, Variable]
) -> tuple[tuple[Condition, ...], Bindings]:
    """Return the members that a line is for, unless it is for all, and the meaning of its plates within it."""
    conditions, bound = [], dict[Index, int | str](zip(plates, plates, strict=True))
    for node, name in zip(target.members, plates, strict=False):
        if isinstance(node, syntax.Name) and node.text != name and _is_plate(node.text, variables):
            hint = f"Write `{name}` here, as its other lines do."
            raise error(f"`{target.name}` runs over `{name}`, not `{node.text}`", node.span, hint)
        chosen = chosen_members(node, variables[name])
        if len(chosen) < variables[name].size:
            conditions.append(Condition(Ref(name, members=(name,)), tuple(chosen)))
            bound[name] = chosen[0] if len(chosen) == 1 else name
    return tuple(conditions), bound


def cells_of(
    members: Iterable[Condition], plates: Sequence[str], variables: Mapping[str, Variable]
) -> Iterator[tuple[int, ...]]:
    """Yield each combination of the members of these plates that the conditions allow."""
    chosen = {condition.ref.name: condition.states for condition in members}
    return product(*(chosen.get(plate, range(variables[plate].size)) for plate in plates))


def resolved_members(found: Mention, bound: Bindings, variables: Mapping[str, Variable]) -> tuple[int | str, ...]:
    """Return what a reference has for each of its variable's plates. With no brackets, it has the plates themselves."""
    plates = variables[found.name].plates
    nodes = found.members or tuple(syntax.Name(plate, span=found.span) for plate in plates)
    return tuple(_resolved(n, variables[p], found, bound, variables) for n, p in zip(nodes, plates, strict=True))


def _resolved(
    node: syntax.Expression, plate: Variable, found: Mention, bound: Bindings, variables: Mapping[str, Variable]
) -> int | str:
    index: Index = node
    if isinstance(node, syntax.Name) and _is_plate(node.text, variables):
        index = node.text
        if index != plate.name and variables[index].states != plate.states:
            hint = f"Write `{plate.name}`, or give the two plates the same members."
            raise error(f"`{found.name}` runs over `{plate.name}`, not `{index}`", node.span, hint)
    elif not isinstance(node, syntax.Range):
        return chosen_members(node, plate)[0]
    if index not in bound:
        first = (plate.states or ())[0]
        hint = (
            f"Name one member, such as `{first}`; combine them with `sum`, `count`, `any` or `all`; or put "
            f"`{index if isinstance(index, str) else plate.name}` in the brackets of what this line defines."
        )
        raise error(f"{quoted(found.span)} stands for several members, and one is needed here", found.span, hint)
    return bound[index]


def aggregated(call: syntax.Call, bound: Bindings, variables: Mapping[str, Variable]) -> dict[Index, Condition]:
    """Return the plates that a `sum`, `count`, `any` or `all` runs over, each with the members that it takes.

    They are those in its argument that the line does not repeat over or, if there are none, all those in it.
    Where its only plates lie within another such function, it takes the first that the line does not repeat over.
    """
    argument = aggregate_argument(call)
    own = dict(_indexes(argument, variables, nested=False))
    repeated = {index for index, meaning in bound.items() if isinstance(meaning, str)}
    found = _without(own, bound) or _without(own, repeated)
    inner = _without(dict(_indexes(argument, variables, nested=True)), bound)
    if not found and len(inner) > 1:
        found = dict([next(iter(inner.items()))])
    if not found and not _has_steps(argument):
        found = own
    plates = list(found.values())
    if len(set(plates)) < len(plates):
        hint = "Give each range a `sum` of its own."
        raise error(f"{quoted(call.span)} takes different members of {listing(sorted(set(plates)))}", call.span, hint)
    over = _with_members(found, variables)
    _check_size(math.prod(len(own.states) for own in over.values()), call.span)
    return over


def _with_members(indexes: Mapping[Index, str], variables: Mapping[str, Variable]) -> dict[Index, Condition]:
    nodes = {index: syntax.Name(index) if isinstance(index, str) else index for index in indexes}
    return {i: Condition(Ref(p), tuple(chosen_members(nodes[i], variables[p]))) for i, p in indexes.items()}


def each_cell(over: Mapping[Index, Condition]) -> Iterator[dict[Index, int]]:
    return (dict(zip(over, cell, strict=True)) for cell in product(*(plate.states for plate in over.values())))


def with_sums_written_out(
    node: Any, bound: Bindings, variables: Mapping[str, Variable], chosen: Mapping[Index, int] = MappingProxyType({})
) -> Any:
    """Replace each `sum` over plates by its terms. `chosen` holds the member that each enclosing sum has reached."""
    if isinstance(node, tuple):
        return tuple(with_sums_written_out(part, bound, variables, chosen) for part in node)
    if isinstance(node, syntax.Name):
        return _at_members(node, variables, chosen) if chosen else node
    if not isinstance(node, syntax.Node) or isinstance(node, syntax.Number | syntax.NumberList):
        return node
    if is_aggregate(node) and (over := aggregated(node, bound, variables)):
        bound = {**bound, **{index: plate.ref.name for index, plate in over.items()}}
        chosen = {index: member for index, member in chosen.items() if index not in over}
        if node.function.text == "sum":
            term = node if _has_steps(argument := aggregate_argument(node)) else argument
            terms = [with_sums_written_out(term, bound, variables, {**chosen, **cell}) for cell in each_cell(over)]
            return added(terms, node.span)
    return type(node)(*with_sums_written_out(node.parts, bound, variables, chosen), span=node.span)


def each_member_of(node: syntax.Expression, bound: Bindings, variables: Mapping[str, Variable]) -> list[Any]:
    """Return an expression once for each member of the plates in it that the line does not repeat over."""
    over = _with_members(_without(dict(_indexes(node, variables, nested=False)), bound), variables)
    return [with_sums_written_out(node, bound, variables, cell) for cell in each_cell(over)]


def _at_members(node: syntax.Name, variables: Mapping[str, Variable], chosen: Mapping[Index, int]) -> syntax.Name:
    plates = variables[node.text].plates if node.text in variables else ()
    written = node.members if isinstance(node, WithMembers) else [syntax.Name(p, span=node.span) for p in plates]
    members = []
    for member, plate in zip(written, plates, strict=True):
        index = member.text if isinstance(member, syntax.Name) else member
        labels = variables[index if isinstance(index, str) and index in chosen else plate].states or ()
        members.append(syntax.String(labels[chosen[index]], span=member.span) if index in chosen else member)
    return WithMembers(node.text, tuple(members), span=node.span) if plates else node


def added(terms: Sequence[syntax.Expression], span: Span) -> syntax.Expression:
    """Join the terms in a shallow tree of sums, since a long formula would be too deep to walk by recursion."""
    if len(terms) == 1:
        return terms[0]
    size = math.ceil(len(terms) / _WIDEST_SUM)
    parts = tuple(added(terms[start : start + size], span) for start in range(0, len(terms), size))
    return syntax.Sum(parts, ("+",) * len(parts), span=span)


def _has_steps(node: syntax.Expression) -> bool:
    found = mention(node)
    return bool(found and found.indexes and isinstance(found.indexes[0], syntax.Range))


def aggregate_argument(call: syntax.Call) -> syntax.Expression:
    """Return the one argument. The parser files `Pump[i] = failed` under the keywords."""
    return call.keywords[0] if len(call.keywords) == 1 and not call.arguments else only_argument(call)


def _indexes(node: object, variables: Mapping[str, Variable], nested: bool) -> Iterator[tuple[Index, str]]:
    """Yield each plate and each range of members in an expression, with the plate that it belongs to."""
    if isinstance(node, syntax.Name) and (variable := variables.get(node.text)):
        written = node.members if isinstance(node, WithMembers) else map(syntax.Name, variable.plates)
        for member, plate in zip(written, variable.plates, strict=True):
            if isinstance(member, syntax.Range):
                yield member, plate
            elif isinstance(member, syntax.Name) and _is_plate(member.text, variables):
                yield member.text, member.text
    elif isinstance(node, syntax.Relation) and node.operator in ("=", "!=", "in"):  # a state may be named like a plate
        yield from _indexes(node.left, variables, nested)
    elif isinstance(node, tuple) or (isinstance(node, syntax.Node) and (nested or not is_aggregate(node))):
        for part in node if isinstance(node, tuple) else node.parts[isinstance(node, syntax.Call | syntax.Entry) :]:
            yield from _indexes(part, variables, nested)


def _without(indexes: Mapping[Index, str], others: Container[Index]) -> dict[Index, str]:
    return {index: plate for index, plate in indexes.items() if index not in others}


def _is_plate(name: str, variables: Mapping[str, Variable]) -> bool:
    return name in variables and variables[name].is_plate


def _check_size(count: int, span: Span) -> None:
    if count > limits.MEMBERS:
        raise error(
            f"{quoted(span)} has {count:,} terms, and the limit is {limits.MEMBERS:,}", span, "Use fewer members."
        )
