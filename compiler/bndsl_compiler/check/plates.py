"""Reads the `plate` lines, and sets the plates in each pair of brackets apart from the time."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bndsl_compiler.check.derived import derived_parameters
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.domains import Domains
from bndsl_compiler.check.members import Bindings, defined_members, with_sums_written_out
from bndsl_compiler.check.mentions import Mention, WithMembers, counts_from_t, mention
from bndsl_compiler.check.scope import Definition
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.network import Role, Variable
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error


@dataclass(eq=False, repr=False)
class PlatedFile(syntax.File):
    """A file in whose model lines `X[i, t]` has become `X[t]`, with `i` kept on the name.

    Each `sum` over a plate is written out.
    """

    plates: Mapping[str, Variable] = field(default_factory=dict)  # each as an input whose states are its members
    plates_of: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of each variable and utility that has any


def read_plates(tree: syntax.File) -> syntax.File:
    """Return a `PlatedFile`, if the file has plates. The errors that it finds join those of the tree.

    After such an error it has no statements, since every line of the plate would only repeat the error.
    """
    lines = [statement for statement in tree.statements if isinstance(statement, syntax.Plate)]
    if any(isinstance(s, syntax.Broken) and re.match(r"plate\s+[\w`]", s.span.text) for s in tree.statements):
        return replace(tree, statements=())
    if not lines:
        return tree
    diagnostics, plates, domains = Diagnostics(tree.diagnostics), dict[str, Variable](), Domains()
    for line in lines:
        for target in line.targets:
            with diagnostics.collect():
                plate = _plate(target, line.members, plates, domains)
                plates[plate.name] = plate
    if len(diagnostics.found) > len(tree.diagnostics):
        return replace(tree, statements=(), diagnostics=tuple(diagnostics.found))
    brackets = _Brackets(tree, plates, diagnostics)
    statements = tuple(map(brackets.rewritten, tree.statements))
    if len(diagnostics.found) > len(tree.diagnostics):
        statements = ()
    return PlatedFile(statements, tree.comments, tuple(diagnostics.found), plates, brackets.plates_of, span=tree.span)


def _plate(node: syntax.Expression, members: syntax.Expression, known: Mapping[str, Any], domains: Domains) -> Variable:
    if not isinstance(node, syntax.Name) or node.text == "t":
        raise error(f"{quoted(node.span)} cannot name a plate", node.span, "Write it as in `plate i : 1..200`.")
    if node.text in known:
        raise error(f"the plate `{node.text}` is declared twice", node.span, "Keep one declaration.")
    if not isinstance(members, syntax.Range | syntax.Set):
        hint = "Write a range or a set, as in `1..200` or `{north, south}`."
        raise error(f"{quoted(members.span)} does not list the members of `{node.text}`", members.span, hint)
    states = domains.read(members, "members").states
    return Variable(node.text, states, role=Role.INPUT, auxiliary=True, span=node.span, plates=(node.text,))


def is_time(index: syntax.Expression) -> bool:
    return counts_from_t(index.first if isinstance(index, syntax.Range) else index) or (
        isinstance(index, syntax.Range) and counts_from_t(index.last)
    )


class _Brackets:
    """Finds the plate that each place in a name's brackets belongs to, from the lines that name one there."""

    def __init__(self, tree: syntax.File, plates: Mapping[str, Variable], diagnostics: Diagnostics) -> None:
        self._plates, self._diagnostics = plates, diagnostics
        formulas = {id(line) for line in derived_parameters(tree, Diagnostics()).values()}
        lines = [s for s in tree.statements if isinstance(s, Definition | syntax.Utility | syntax.Declaration)]
        heads = [found for line in lines if id(line) not in formulas for found in _targets(line)]
        self._variables = {found.name for found in heads}
        defined = (found for line in lines if not isinstance(line, syntax.Declaration) for found in _targets(line))
        self._whole = {found.name for found in defined if not found.indexes or is_time(found.indexes[0])}
        self._owners: dict[str, list[str]] = defaultdict(list)
        for name, plate in plates.items():
            for member in plate.states or ():
                self._owners[member].append(name)
            if name in self._variables:
                diagnostics.add(f"`{name}` is both a plate and a variable", plate.span, "Rename one of the two.")
        uses = (mention(node) for line in lines for node in syntax.walk(line) if isinstance(node, syntax.Index))
        mentions = [*heads, *(found for found in uses if found and found.name not in self._whole)]
        self._places: dict[str, dict[int, Mention]] = defaultdict(dict)
        for plate_of in (self._named_plate, self._plate_of_member):
            for found in mentions:
                for place, index in enumerate(found.indexes):
                    if name := plate_of(index):
                        self._places[found.name].setdefault(place, found._replace(name=name))
        self.plates_of: dict[str, tuple[str, ...]] = {}
        for name in self._variables & self._places.keys():
            with diagnostics.collect():
                self.plates_of[name] = self._in_order(name)
        self._templates = {**{name: Variable(name, plates=own) for name, own in self.plates_of.items()}, **plates}

    def _named_plate(self, index: syntax.Expression) -> str:
        return index.text if isinstance(index, syntax.Name) and index.text in self._plates else ""

    def _plate_of_member(self, index: syntax.Expression) -> str:
        label = index.text if isinstance(index, syntax.Name | syntax.String) and not is_time(index) else ""
        owners = () if label in self._variables else self._owners.get(label, ())
        return owners[0] if len(owners) == 1 else ""

    def _in_order(self, name: str) -> tuple[str, ...]:
        found = self._places[name]
        last = found[max(found)]
        if len(found) <= max(found):
            hint = f"Write the plates first, as in `{name}[{last.name}, t]`."
            raise error(f"in {quoted(last.span)}, something other than a plate comes before one", last.span, hint)
        plates = tuple(found[place].name for place in range(len(found)))
        if len(set(plates)) < len(plates):
            hint = "Give the second its own name, with the same members: `plate i, j : 1..10`."
            raise error(f"{quoted(last.span)} lists a plate twice", last.span, hint)
        check_copies(math.prod(self._plates[plate].size for plate in plates), last)
        return plates

    def rewritten(self, statement: syntax.Statement) -> syntax.Statement:
        if isinstance(statement, Definition | syntax.Utility | syntax.Declaration):
            with self._diagnostics.collect(statement.span):
                statement = self._changed(statement)
                if not isinstance(statement, syntax.Declaration) and (targets := _targets(statement)):
                    statement = with_sums_written_out(statement, self._bindings(targets[0]), self._templates)
        return statement

    def _bindings(self, target: Mention) -> Bindings:
        if target.name not in self._variables:  # a derived parameter
            return {plate: plate for plate in map(self._named_plate, target.indexes) if plate}
        return defined_members(target, self.plates_of.get(target.name, ()), self._templates)[1]

    def _changed(self, node: Any) -> Any:
        if isinstance(node, tuple):
            return tuple(map(self._changed, node))
        if not isinstance(node, syntax.Node) or isinstance(node, syntax.Name | syntax.Number | syntax.NumberList):
            return node
        node = type(node)(*map(self._changed, node.parts), span=node.span)
        if not (isinstance(node, syntax.Index) and isinstance(node.base, syntax.Name)):
            return node
        name = node.base.text
        if name not in self._variables:
            return replace(node, indexes=tuple(self._of_parameter(name, node.indexes)))
        members, rest = split_brackets(node, self.plates_of.get(name, ()))
        if name in self._places and name not in self.plates_of:  # it has been reported
            return node
        if stray := next(filter(None, map(self._named_plate, rest)), None):
            hint = f"Leave `{stray}` out here, or write it in the line that defines `{name}`, before any time."
            raise error(f"`{name}` has no value for each `{stray}` in this place", node.span, hint)
        base = WithMembers(name, members, span=node.base.span if rest else node.span)
        return node if not members else replace(node, base=base, indexes=rest) if rest else base

    def _of_parameter(self, name: str, indexes: Sequence[syntax.Expression]) -> Iterator[syntax.Expression]:
        """Mark each index that is one member of a plate: `bias[3]` reads the plate's input at its third member."""
        for place, index in enumerate(indexes):
            plate = self._places.get(name, {}).get(place)
            is_label = isinstance(index, syntax.Number | syntax.String) or (
                type(index) is syntax.Name and index.text not in self._variables and index.text not in self._plates
            )
            yield WithMembers(plate.name, (index,), span=index.span) if plate and is_label else index


def split_brackets(
    node: syntax.Index, plates: tuple[str, ...]
) -> tuple[tuple[syntax.Expression, ...], tuple[syntax.Expression, ...]]:
    """Return the indexes that belong to a variable's plates, and the rest. It may leave out all of its plates."""
    if not plates or is_time(node.indexes[0]):
        return (), node.indexes
    members = node.indexes[: len(plates)]
    if len(members) < len(plates) or any(map(is_time, members)):
        name = node.base.span.text
        hint = f"Give one for each, as in `{name}[{', '.join(plates)}]`."
        raise error(
            f"`{name}` has {counted(len(plates), 'plate')}, and {quoted(node.span)} gives fewer", node.span, hint
        )
    return members, node.indexes[len(plates) :]


def check_copies(count: int, found: Mention) -> None:
    if count > limits.MEMBERS:
        message = f"{quoted(found.span)} stands for {count:,} copies, and the limit is {limits.MEMBERS:,}"
        raise error(message, found.span, "Use fewer members. Many like units are better kept as rows, with a `group`.")


def _targets(line: Definition | syntax.Utility | syntax.Declaration) -> list[Mention]:
    return list(filter(None, map(mention, line.targets if isinstance(line, syntax.Declaration) else (line.target,))))
