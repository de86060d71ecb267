"""Reads the `group` lines, and the groups in the brackets of variables."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from bndsl_compiler.check.commands import CommandParts
from bndsl_compiler.check.derived import derived_parameters
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.mentions import mention
from bndsl_compiler.check.scope import Definition
from bndsl_compiler.ir.groups import Groups
from bndsl_compiler.ir.network import Network, Role, case_refs
from bndsl_grammar import syntax


@dataclass
class Grouped:
    """A file without the groups in its brackets, so that `u[Subject]` is checked like any other variable."""

    tree: syntax.File
    groups: Groups = ()
    of_variable: dict[str, Groups] = field(default_factory=dict)

    def applied(self, network: Network, diagnostics: Diagnostics) -> Network:
        """Mark the group variables, and refuse one that depends on something that varies within its level."""
        if not self.groups:
            return network
        variables = {
            name: replace(variable, groups=self.of_variable.get(variable.written_name, ()))
            for name, variable in network.variables.items()
        }
        for name, variable in variables.items():
            unit = f"`{', '.join(variable.groups)}`"
            is_factor = variable.role is Role.INPUT and variable.discrete and not (variable.dynamic or variable.groups)
            if name in self.groups and not is_factor:
                hint = f"Only an input with states, as in `b[{name}]`, can be a group too. Otherwise rename one."
                hint += f' To read one column twice, map it: `data "…" with {name}2 = "{name}"`.'
                diagnostics.add(f"`{name}` is both a group and a variable", variable.span, hint)
            elif variable.groups and (variable.dynamic or variable.role is Role.DECISION):
                what = "a time index" if variable.dynamic else "`decision`"
                hint = f"Remove {unit} from its brackets. Each row or sequence already has its own `{name}`."
                diagnostics.add(f"a variable of a group cannot also have {what}", variable.span, hint)
            for case in network.nodes.get(name, ()) if variable.groups else ():
                read = (variables[ref.name] for ref in case_refs(case))
                for parent in dict.fromkeys(v.name for v in read if v.role is not Role.INPUT and not v.groups):
                    message = f"`{variable.written_name}` has one value for each {unit}, but `{parent}` varies by row"
                    hint = f"If `{parent}` is the same within a level, define it as `{parent}[{unit[1:-1]}]`."
                    diagnostics.add(message, case.span, hint)
        for name in network.parameters.keys() & set(self.groups):
            hint = f"A group only indexes variables, as in `u[{name}]`."
            diagnostics.add(f"`{name}` is a group, so it has no value here", network.parameters[name].span, hint)
        return replace(network, variables=variables, groups=self.groups)


def read_groups(tree: syntax.File) -> Grouped:
    """The errors that it finds join those of the tree."""
    commands = [s for s in tree.statements if isinstance(s, syntax.Command) and s.keyword == "group"]
    if not commands:
        return Grouped(tree)
    diagnostics, groups = Diagnostics(tree.diagnostics), list[str]()
    for command in commands:
        with diagnostics.collect():
            for node in CommandParts.of(command).at_least_one("the name of a column"):
                if not isinstance(node, syntax.Name):
                    hint = "Write it as in `group school, class`. A name with spaces goes in back quotes."
                    diagnostics.add(f"{quoted(node.span)} is not the name of a group", node.span, hint)
                elif node.text in groups:
                    diagnostics.add(f"the group `{node.text}` is declared twice", node.span, "Keep one declaration.")
                else:
                    groups.append(node.text)
    stripper = _Stripper(tuple(groups), tree, diagnostics)
    statements = tuple(map(stripper.stripped, tree.statements))
    tree = replace(tree, statements=statements, diagnostics=tuple(diagnostics.found))
    return Grouped(tree, tuple(groups), {name: own for name, own in stripper.of_variable.items() if own})


class _Stripper:
    def __init__(self, groups: Groups, tree: syntax.File, diagnostics: Diagnostics) -> None:
        self._groups, self._diagnostics = groups, diagnostics
        self.of_variable: dict[str, Groups] = {}
        defined = [s.target for s in tree.statements if isinstance(s, Definition)]
        declared = [target for s in tree.statements if isinstance(s, syntax.Declaration) for target in s.targets]
        self._variables = {found.name for found in map(mention, defined + declared) if found}
        self._inputs = self._variables & set(groups)  # the groups that may index a parameter too
        self._plated = any(isinstance(s, syntax.Plate) for s in tree.statements)
        formulas = derived_parameters(tree, Diagnostics()) if self._inputs else {}
        for found in filter(None, map(mention, defined)):
            if found.name in formulas and self._inputs.issuperset(self._among(found.indexes)):
                self._variables.discard(found.name)
            else:
                self.of_variable[found.name] = self.of_variable.get(found.name) or self._among(found.indexes)

    def stripped(self, node: Any) -> Any:
        if isinstance(node, tuple):
            return tuple(map(self.stripped, node))
        if not isinstance(node, syntax.Node) or isinstance(node, syntax.Name | syntax.Number | syntax.NumberList):
            return node
        node = type(node)(*map(self.stripped, node.parts), span=node.span)
        if not (isinstance(node, syntax.Index) and (own := self._among(node.indexes))):
            return node
        name = node.base.text if isinstance(node.base, syntax.Name) else ""
        if name not in self._variables and not (own := tuple(group for group in own if group not in self._inputs)):
            return node
        self._check(node, name, own)
        rest = tuple(index for index in node.indexes if not self._among((index,)))
        for index in rest if name in self._variables else ():
            word = index.text if isinstance(index, syntax.Name) else "t"
            if word != "t" and (word in self._variables or not self._plated):
                hint = f"Add it to the groups: `group {', '.join((word, *self._groups))}`."
                hint += " It can be an input as well." * (word in self._variables)
                self._diagnostics.add(f"`{word}` is not a group, so it cannot index `{name}`", index.span, hint)
                rest = tuple(other for other in rest if other is not index)
        return replace(node, indexes=rest) if rest else replace(node.base, span=node.span)

    def _among(self, indexes: tuple[syntax.Expression, ...]) -> Groups:
        names = {index.text for index in indexes if isinstance(index, syntax.Name)}
        return tuple(group for group in self._groups if group in names)

    def _check(self, node: syntax.Index, name: str, own: Groups) -> None:
        written = ", ".join(own)
        if name not in self._variables:
            name = name or "u"
            hint = (
                f"For a random effect, add `hidden {name}` and a line such as `{name}[{written}] ~ N(0, tau)`. "
                f"For a fixed effect of each level, add `input {written}`."
            )
            self._diagnostics.add(f"{quoted(node.span)} has a group's index, but no distribution", node.span, hint)
        elif (defined := self.of_variable.setdefault(name, own)) != own:
            each = f"`{', '.join(defined)}`" if defined else "row"
            hint = (
                f"Write `{name}[{', '.join(defined)}]`." if defined else f"Write `{name}[{written}]` in its own line."
            )
            self._diagnostics.add(f"`{name}` has one value for each {each}, not each `{written}`", node.span, hint)
