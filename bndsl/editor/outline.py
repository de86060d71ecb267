"""What an editor can be told about a text, which may be half written. Places are offsets into that text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from bndsl.display.overview import domain_text, shape_text, shown_parents, standing_text
from bndsl_compiler.check.mentions import mention
from bndsl_compiler.check.program import Schema, check_despite_faults
from bndsl_compiler.ir.network import Role, Variable
from bndsl_compiler.ir.parameters import Parameter
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, Fault
from bndsl_grammar.keywords import OPENERS
from bndsl_grammar.parser import parse
from bndsl_grammar.printer import print_name, print_state
from bndsl_grammar.quoting import name_text
from bndsl_grammar.spans import Source, Span
from bndsl_grammar.tokens import Token, token_lines

_FUNCTIONS = ("N", "Normal", "Cat", "Bernoulli", "NoisyOr", "softmax", "diag", "sum", "do", "likelihood", "real")
_PRIORS = ("Dirichlet", "Beta", "N", "InvGamma", "InvWishart")


class Suggestion(NamedTuple):
    text: str
    kind: Literal["variable", "parameter", "state", "component", "keyword", "function"]
    detail: str = ""


class Outline:
    def __init__(self, text: str) -> None:
        self.source = Source("", text)
        self._tree = parse(self.source)
        program, faults = check_despite_faults(self._tree, Schema())
        self._network, self._values = program.network, program.parameters
        self._variables = {name: v for name, v in program.network.variables.items() if not v.auxiliary}
        self._parameters = {name: p for name, p in program.network.parameters.items() if not p.literal}
        self.faults: tuple[Fault, ...] = ()
        try:
            faults.raise_any()
        except Error as problem:
            self.faults = problem.faults

    def hover(self, offset: int) -> str | None:
        name = self._name_at(offset)
        return f"{print_name(name)} : {self._described(name)}" if name else None

    def definitions(self, offset: int) -> list[Span]:
        """The lines that declare, define or give a value to the name; for a parameter with none, its first use."""
        if (name := self._name_at(offset)) is None:
            return []
        spans = [found.span for node in self._targets() if (found := mention(node)) and found.name == name]
        first_use = self._parameters[name].span if name in self._parameters else None
        return spans or ([first_use] if first_use else [])

    def suggestions(self, offset: int) -> list[Suggestion]:
        line, column = self.source.position(offset)
        typed = self.source.line_text(line)[: column - 1]
        tokens = _tokens(typed)
        if tokens and tokens[-1].kind == "COMMENT":
            return []
        if tokens and tokens[-1].span.end == len(typed):
            if tokens[-1].text.startswith(".") and (variable := self._variable_before(tokens[:-1])):
                return [
                    Suggestion(label if label.isdigit() else print_name(label), "component")
                    for label in variable.components or ()
                ]
            if tokens[-1].kind in ("NAME", "NUMBER", "STRAY"):
                tokens.pop()  # the word being typed, which the editor matches for itself
        if states := self._states_wanted(tokens, offset):
            return [Suggestion(print_state(state), "state") for state in states]
        names = [Suggestion(print_name(name), "variable", self._described(name)) for name in self._variables]
        names += [Suggestion(print_name(name), "parameter", self._described(name)) for name in self._parameters]
        if not tokens:
            return names + [Suggestion(word, "keyword") for word in OPENERS]
        return names + [Suggestion(word, "function") for word in (_PRIORS if tokens[0].text == "prior" else _FUNCTIONS)]

    def _described(self, name: str) -> str:
        if variable := self._variables.get(name):
            traits = {
                "hidden": variable.hidden,
                variable.role.value: variable.role is not Role.CHANCE,
                "at each step": variable.dynamic,
            }
            text = ", ".join([domain_text(variable), *(trait for trait, holds in traits.items() if holds)])
            known = all(parent in self._network.variables for parent in self._network.parents[name])
            parents = shown_parents(self._network, name) if known else []
            return f"{text}; given {', '.join(parents)}" if parents else text
        parameter = self._parameters[name]
        standing = f", {standing_text(parameter, self._values[name])}" if name in self._values else ""
        return f"{parameter.kind.value}, {shape_text(parameter)}{standing}"

    def _name_at(self, offset: int) -> str | None:
        line, column = self.source.position(offset)
        for token in _tokens(self.source.line_text(line)):
            if token.kind == "NAME" and token.span.start < column <= token.span.end + 1:
                name = name_text(token.text)
                return name if name in self._variables or name in self._parameters else None
        return None

    def _targets(self) -> Iterator[syntax.Expression]:
        for statement in self._tree.statements:
            if isinstance(statement, syntax.Declaration):
                yield from statement.targets
            elif isinstance(statement, syntax.Distribution | syntax.Assignment | syntax.Logical | syntax.Decision):
                yield statement.target

    def _states_wanted(self, tokens: list[Token], offset: int) -> list[str]:
        """After `Q =` or within `Q in {…`, those of `Q`; at a key of a parameter's value, those of its axes."""
        kinds = [token.kind for token in tokens]
        if kinds[-1:] in (["{"], [","]) and (brace := _open_brace(kinds)) is not None:
            if brace and tokens[brace - 1].text in ("in", "∈"):
                tokens = tokens[:brace]
            elif parameter := self._parameter_being_set(offset):
                return list(dict.fromkeys(label for axis in parameter.axes for label in axis.labels))
        compares = tokens and tokens[-1].text in ("=", "!=", "≠", "in", "∈")
        variable = self._variable_before(tokens[:-1]) if compares else None
        return list(variable.states or ()) if variable else []

    def _variable_before(self, tokens: list[Token]) -> Variable | None:
        """The variable that these tokens end with, its time index aside."""
        end = len(tokens) - 1
        if tokens and tokens[end].kind == "]":
            end = max((i for i, token in enumerate(tokens) if token.kind == "["), default=0) - 1
        return self._variables.get(name_text(tokens[end].text)) if end >= 0 and tokens[end].kind == "NAME" else None

    def _parameter_being_set(self, offset: int) -> Parameter | None:
        """While its line is unfinished the checker passes over its uses, so the text is read without that line."""
        begun = [statement.span for statement in self._tree.statements if statement.span.start <= offset]
        tokens = _tokens(begun[-1].text) if begun else []
        if [token.kind for token in tokens[:2]] != ["NAME", "="]:
            return None
        rest = Outline(self.source.text[: begun[-1].start] + self.source.text[begun[-1].end :])
        return rest._parameters.get(name_text(tokens[0].text))


def _tokens(line: str) -> list[Token]:
    return next(token_lines(Source("", line), whole_lists=False))


def _open_brace(kinds: list[str]) -> int | None:
    """The place of the innermost bracket that is still open, if it is a brace."""
    depth = 0
    for place in reversed(range(len(kinds))):
        depth += (kinds[place] in (")", "]", "}")) - (kinds[place] in ("(", "[", "{"))
        if depth < 0:
            return place if kinds[place] == "{" else None
    return None
