"""Takes apart the lists and maps that stand in an expression."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bndsl_grammar import syntax


def cells(node: syntax.Expression) -> Iterator[syntax.Expression]:
    """Yield the entries of nested lists and maps, except those of lists of plain numbers."""
    match node:
        case syntax.List(items) | syntax.Call(syntax.Name("diag"), items):
            for item in items:
                yield from cells(item)
        case syntax.Map(entries):
            for entry in entries:
                yield from cells(entry.value)
        case syntax.NumberList() | syntax.Number():
            pass
        case _:
            yield node


def split_list(node: syntax.Expression) -> tuple[syntax.Expression, tuple[syntax.Expression, ...]] | None:
    """Return the list, map or `diag` that the node is, and its indexes. Any other expression gives None."""
    value, indexes = (node.base, node.indexes) if isinstance(node, syntax.Index) else (node, ())
    match value:
        case syntax.List() | syntax.NumberList() | syntax.Map() | syntax.Call(syntax.Name("diag")):
            return value, indexes
    return None


def masked(
    node: syntax.Expression, chosen: syntax.Expression | None, varying: Sequence[syntax.Expression]
) -> syntax.Expression:
    """Return a list with 1 for the `chosen` entry and 0 elsewhere, or else with 0 for the `varying` entries."""
    match node:
        case syntax.List() | syntax.NumberList():
            return syntax.List(tuple(masked(item, chosen, varying) for item in node.items), span=node.span)
        case syntax.Call(syntax.Name("diag"), items):
            return replace(node, arguments=tuple(masked(item, chosen, varying) for item in items))
        case syntax.Map(entries):
            return replace(node, entries=tuple(replace(e, value=masked(e.value, chosen, varying)) for e in entries))
    return syntax.Number(str(int(node == chosen)), span=node.span) if chosen or node in varying else node
