"""Tells the `:=` lines of derived parameters from those of derived variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from bndsl_compiler.check.diagnostics import Diagnostics
from bndsl_compiler.check.mentions import is_aggregate, is_word, mention
from bndsl_grammar import syntax


def derived_parameters(tree: syntax.File, diagnostics: Diagnostics) -> dict[str, syntax.Logical]:
    """Return the lines that define a parameter: those of arithmetic that reads no variable but its own indexes."""
    lines: dict[str, list[syntax.Logical]] = defaultdict(list)
    variables: set[str] = set()
    for statement in tree.statements:
        match statement:
            case syntax.Logical(target, value) if (found := mention(target)) and found.component is None:
                lines[found.name].append(statement)
                timed = any(is_word(index, "t") or not isinstance(index, syntax.Name) for index in found.indexes)
                if timed or found.members or is_condition(value):
                    variables.add(found.name)
            case syntax.Declaration(targets):
                variables.update(found.name for found in map(mention, targets) if found)
            case syntax.Distribution(target) | syntax.Decision(target) if found := mention(target):
                variables.add(found.name)
            case syntax.Broken(names):
                variables.update(name.text for name in names[:1])
    readers = defaultdict(list)
    for name in lines.keys() - variables:
        for line in lines[name]:
            for read in set(_names_read(line.value)) - set(_names_read(line.target)):
                readers[read].append(name)
    pending = list(variables & readers.keys())
    while pending:
        reached = readers.pop(pending.pop(), [])
        variables.update(reached)
        pending += reached
    formulas = {name: found for name, found in lines.items() if name not in variables}
    for name, (first, *others) in formulas.items():
        for other in others:
            hint = f"Line {first.span.line} defines it too. Keep one of the two lines."
            diagnostics.add(f"`{name}` is defined twice", other.span, hint)
    return {name: found[0] for name, found in formulas.items()}


def is_condition(node: syntax.Expression) -> bool:
    return isinstance(node, syntax.Logic | syntax.Relation | syntax.Chain) or is_aggregate(node, ("any", "all"))


def _names_read(node: syntax.Expression) -> Iterator[str]:
    """Yield the names in an expression, except those of functions and the keys of maps."""
    parts = list(syntax.walk(node))
    labels = {id(part.parts[0]) for part in parts if isinstance(part, syntax.Call | syntax.Entry)}
    return (part.text for part in parts if isinstance(part, syntax.Name) and id(part) not in labels)
