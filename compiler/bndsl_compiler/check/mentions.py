"""Reading the forms in which a variable is written: `X`, `X.2`, `X[t-1]`, `X[1..4]` and `X[3].px`."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

from bndsl_compiler.check.constants import whole_number
from bndsl_compiler.check.diagnostics import quoted
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

AGGREGATES = ("sum", "count", "any", "all")


@dataclass(eq=False, repr=False)
class WithMembers(syntax.Name):
    """A name with the indexes of its plates, which `plates.read_plates` has taken out of its brackets."""

    members: tuple[syntax.Expression, ...]


class Mention(NamedTuple):
    name: str
    indexes: tuple[syntax.Expression, ...]
    component: str | None
    span: Span
    members: tuple[syntax.Expression, ...] = ()


def mention(node: syntax.Node) -> Mention | None:
    """Split a name with indexes and a component into its parts. Any other expression gives None."""
    span, component = node.span, None
    if isinstance(node, syntax.Component):
        component, node = node.label, node.base
    node, indexes = (node.base, node.indexes) if isinstance(node, syntax.Index) else (node, ())
    if isinstance(node, syntax.Name):
        return Mention(node.text, indexes, component, span, node.members if isinstance(node, WithMembers) else ())
    return None


def is_aggregate(node: object, words: Container[str] = AGGREGATES) -> TypeGuard[syntax.Call]:
    return isinstance(node, syntax.Call) and node.function.text in words


def is_word(node: syntax.Node, word: str) -> bool:
    return isinstance(node, syntax.Name) and node.text == word


def counts_from_t(node: syntax.Expression) -> bool:
    return is_word(node.terms[0] if isinstance(node, syntax.Sum) else node, "t")


def lag_of(node: syntax.Expression) -> int:
    """Return the lag of an index such as `t` or `t-2`."""
    match node:
        case syntax.Name():
            return 0
        case syntax.Sum((_, lag), ("+", "-")):
            return whole_number(lag, "a lag", least=0)
    hint = "A step can depend on itself and on earlier ones: write `t`, `t-1`, `t-2` and so on."
    raise error(f"{quoted(node.span)} is not this step or an earlier one", node.span, hint)


def time_index(found: Mention) -> syntax.Expression:
    """Return the index in a variable's brackets, which must be a time."""
    index, *others = found.indexes
    if others or (isinstance(index, syntax.Name | syntax.Index) and not is_word(index, "t")):
        hint = f"Write a time, as in `{found.name}[t]` or `{found.name}[1]`. If this is a parameter, rename it."
        if isinstance(index, syntax.Name) and index.text != "t":
            hint += f" If rows share it by the column `{index.text}`, add the line `group {index.text}`."
            hint += f" To repeat it within a row, add one such as `plate {index.text} : 1..10`."
        message = f"`{found.name}` is a variable, so only a time, a group or a plate is allowed in its brackets"
        raise error(message, found.span, hint)
    return index


def numbered_steps(index: syntax.Expression) -> range:
    """Return the steps of an index such as `4` or `1..4`."""
    ends = (index.first, index.last) if isinstance(index, syntax.Range) else (index, index)
    if any(map(counts_from_t, ends)):
        hint = (
            "A line defines `[t]` or numbered steps, such as `[1]` or `[1..4]`; a question asks about numbered steps."
        )
        raise error(f"{quoted(index.span)} is not allowed here", index.span, hint)
    first, last = (whole_number(end, "the number of a step") for end in ends)
    if first > last:
        raise error(f"the range {quoted(index.span)} is empty", index.span, "Write the earlier step first.")
    return range(first, last + 1)


def defined_steps(target: Mention) -> range | None:
    """Return the steps that a line defines, or None for `[t]` and for a static variable."""
    if not target.indexes or is_word(index := time_index(target), "t"):
        return None
    return numbered_steps(index)


def names_in(node: syntax.Node) -> set[str]:
    return {part.text for part in syntax.walk(node) if isinstance(part, syntax.Name)}
