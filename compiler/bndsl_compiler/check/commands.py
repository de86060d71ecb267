"""Splitting a step or a setting into its arguments, options and clauses, and rejecting those that it does not take."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from bndsl_compiler.check.constants import whole_number
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error, listing
from bndsl_grammar.printer import print_expression


class CommandParts(NamedTuple):
    command: syntax.Command
    arguments: tuple[syntax.Expression, ...]
    options: dict[str, syntax.Expression]
    clauses: dict[str, tuple[syntax.Expression, ...]]

    @staticmethod
    def of(
        command: syntax.Command, options: Collection[str] = (), clauses: Collection[str] = (), evidence: bool = False
    ) -> CommandParts:
        keyword, diagnostics = command.keyword, Diagnostics()
        arguments: list[syntax.Expression] = []
        chosen: dict[str, syntax.Expression] = {}
        for item in command.arguments:
            if isinstance(item, syntax.Relation) and item.operator == "=" and keyword != "sensitivity":
                with diagnostics.collect():
                    add_option(chosen, item, keyword, options, _equality_hint(item) if evidence else "")
            else:
                arguments.append(item)
        found: dict[str, tuple[syntax.Expression, ...]] = {}
        for clause in command.clauses:
            if clause.keyword not in clauses:
                hint = f"It takes {listing(clauses)}." if clauses else "Remove this part."
                diagnostics.add(f"`{keyword}` takes no `{clause.keyword}`", clause.span, hint)
            found[clause.keyword] = found.get(clause.keyword, ()) + clause.items
        if command.evidence and not evidence:
            diagnostics.add(
                f"`{keyword}` takes no evidence", command.evidence[0].span, "Remove the bar and what follows it."
            )
        diagnostics.raise_any()
        return CommandParts(command, tuple(arguments), chosen, found)

    def at_least_one(self, noun: str) -> tuple[syntax.Expression, ...]:
        if not self.arguments:
            keyword = self.command.keyword
            raise error(f"`{keyword}` needs {noun}", self.command.span, f"Write it after `{keyword}`.")
        return self.arguments

    def exactly_one(self, noun: str) -> syntax.Expression:
        self.at_most(1)
        return self.at_least_one(noun)[0]

    def at_most(self, count: int) -> None:
        if len(self.arguments) > count:
            span = self.arguments[count].span
            if count and span == self.arguments[count - 1].span:  # they are the members of one item
                message = f"`{self.command.keyword}` takes one member, and {quoted(span)} stands for several"
                raise error(message, span, "Name one, as in `Pump[1]`.")
            hint = "Remove it. An option is written as `name = value`."
            raise error(f"`{self.command.keyword}` has no use for {quoted(span)}", span, hint)

    def integer(self, option: str, least: int = 1) -> int | None:
        return whole_number(self.options[option], f"`{option}`", least) if option in self.options else None

    def flag(self, option: str) -> bool:
        match self.options.get(option):
            case None | syntax.Name("false"):
                return False
            case syntax.Name("true"):
                return True
        span = self.options[option].span
        raise error(f"`{option}` cannot be {quoted(span)}", span, "Write `true` or `false`.")

    def clause_item(self, keyword: str) -> syntax.Expression | None:
        items = self.clauses.get(keyword, ())
        if len(items) > 1:
            raise error(f"`{keyword}` takes only one item", items[1].span, "Keep one of them.")
        return items[0] if items else None


def add_option(
    chosen: dict[str, syntax.Expression], item: syntax.Relation, keyword: str, options: Collection[str], hint: str = ""
) -> None:
    name = item.left.text if isinstance(item.left, syntax.Name) else item.left.span.text
    if name not in options:
        known = f"It takes {listing(options)}." if options else "" if hint else "It has no options."
        hint = SpellChecker(options).suggest(name, f"{known} {hint}".strip())
        raise error(f"`{name}` is not an option of `{keyword}`", item.left.span, hint)
    if name in chosen:
        raise error(f"`{name}` is set twice", item.left.span, "Keep one of them.")
    chosen[name] = item.right


def _equality_hint(item: syntax.Relation) -> str:
    """Say what to write for `A = a` among the targets. A number may be either a state or a count."""
    hint = "Name the variable alone to get each state's probability."
    if isinstance(item.right, syntax.Number):
        tail = f"{print_expression(item.left)} <= {print_expression(item.right)}"
        hint = f"For a count, ask for a tail such as `{tail}`. For states, name the variable alone."
    return f"{hint} Evidence goes after a bar: `| A = a`."
