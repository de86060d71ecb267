"""Checking the `note` and `learned` statements, in which a fitted file keeps what is known about its values."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.check.commands import CommandParts
from bndsl_compiler.check.constants import state_text
from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.check.mentions import mention
from bndsl_compiler.check.states import unknown_label
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Axis, Flags
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error


def check_note(command: syntax.Command, network: Network) -> Note:
    parts = CommandParts.of(command, clauses=("for",))
    text = parts.exactly_one("a sentence")
    if not isinstance(text, syntax.String):
        raise error("`note` needs a sentence, in quotes", text.span, 'Write it as in `note "A rough guess." for mu`.')
    subjects: dict[str, Flags] = {}
    variables = []
    for item in parts.clauses.get("for", ()):
        if isinstance(item, syntax.Name) and item.text in network.variables:
            variables.append(item.text)
            continue
        found = mention(item)
        if not found or found.component or found.name not in network.parameters:
            hint = "Name a parameter, as in `mu` or `T[a, b]`, or a whole variable, or remove this item."
            raise error(f"{quoted(item.span)} is not a parameter of the model", item.span, hint)
        axes = network.parameters[found.name].indexes
        if found.indexes and len(found.indexes) != len(axes):
            hint = f"Give a state for each, or write `{found.name}` alone."
            raise error(f"`{found.name}` has {counted(len(axes), 'index', 'indexes')}", item.span, hint)
        if found.name not in subjects:
            subjects[found.name] = np.zeros([len(axis.labels) for axis in axes], bool)
        if subjects[found.name].size:  # it is empty while states wait for data
            subjects[found.name][tuple(map(_position, found.indexes, axes))] = True
    return Note(text.text, subjects, tuple(variables))


def check_learned(command: syntax.Command, network: Network) -> tuple[list[str], bool]:
    """Return the parameters that were learned, and whether that was by REML."""
    names, parts = [], CommandParts.of(command, options=("reml",))
    for item in parts.at_least_one("a parameter"):
        if not (isinstance(item, syntax.Name) and item.text in network.parameters):
            raise error(f"{quoted(item.span)} is not a parameter of the model", item.span, "Remove this item.")
        names.append(item.text)
    return names, parts.flag("reml")


def _position(node: syntax.Expression, axis: Axis) -> int:
    if (state := state_text(node)) not in axis.labels:
        raise unknown_label(state, axis, node.span)
    return axis.labels.index(state)
