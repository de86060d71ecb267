"""Builds the syntax tree from what lark matched: one method for each rule or alias of the grammar."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.quoting import name_text, unquote
from bndsl_grammar.spans import Span
from bndsl_grammar.syntax import Expression
from bndsl_grammar.tokens import COMPARATORS, PLAIN_STATE, Token

# What a rule matched, in order: tokens, nodes, tuples of nodes, and None for a part in `[ ]` that is absent.
Parts = Sequence[Any]


def cover(parts: Parts) -> Span:
    first = parts[0].span
    return Span(first.source, first.start, parts[-1].span.end)


class TreeBuilder:
    """Statements are built without a span: the parser gives them that of their tokens."""

    def declaration(self, parts: Parts) -> syntax.Statement:
        return syntax.Declaration(parts[0], parts[2])

    def marked_declaration(self, parts: Parts) -> syntax.Statement:
        return syntax.Declaration(parts[1], parts[2], parts[0].kind)

    def distribution(self, parts: Parts) -> syntax.Statement:
        target, guard, _, value = parts
        if guard == (syntax.Name("otherwise"),):
            return syntax.Distribution(target, value, otherwise=True)
        return syntax.Distribution(target, value, guard or ())

    def assignment(self, parts: Parts) -> syntax.Statement:
        return syntax.Assignment(parts[0], parts[2])

    def logical(self, parts: Parts) -> syntax.Statement:
        return syntax.Logical(parts[0], parts[2])

    def prior(self, parts: Parts) -> syntax.Statement:
        return syntax.Prior(parts[1], parts[3])

    def decision(self, parts: Parts) -> syntax.Statement:
        return syntax.Decision(parts[1], parts[2], parts[3] or ())

    def utility(self, parts: Parts) -> syntax.Statement:
        return syntax.Utility(parts[1], parts[3])

    def command(self, parts: Parts) -> syntax.Statement:
        keyword, arguments, *rest = parts
        evidence = next((part for part in rest if isinstance(part, tuple)), ())
        clauses = tuple(part for part in rest if isinstance(part, syntax.Clause))
        return syntax.Command(keyword.text, arguments or (), evidence, clauses)

    def clause(self, parts: Parts) -> syntax.Clause:
        keyword, items = parts
        return syntax.Clause(keyword.text, items, span=cover((keyword, items[-1])))

    def second(self, parts: Parts) -> Any:
        return parts[1]

    def listed(self, parts: Parts) -> tuple[Expression, ...]:
        return tuple(parts[::2])

    def logic(self, parts: Parts) -> Expression:
        return syntax.Logic(parts[1].kind, tuple(parts[::2]), span=cover(parts))

    def denial(self, parts: Parts) -> Expression:
        return syntax.Logic("not", (parts[1],), span=cover(parts))

    def relation(self, parts: Parts) -> Expression:
        left, sign, right = parts
        return syntax.Relation(left, COMPARATORS.get(sign.text, sign.kind), right, span=cover(parts))

    def conditional(self, parts: Parts) -> Expression:
        return syntax.Conditional(parts[0], parts[2], span=cover(parts))

    def range(self, parts: Parts) -> Expression:
        return syntax.Range(parts[0], parts[2], span=cover(parts))

    def sum(self, parts: Parts) -> Expression:
        return syntax.Sum(tuple(parts[::2]), ("+", *[sign.kind for sign in parts[1::2]]), span=cover(parts))

    def product(self, parts: Parts) -> Expression:
        return syntax.Product(tuple(parts[::2]), ("*", *[sign.kind for sign in parts[1::2]]), span=cover(parts))

    def power(self, parts: Parts) -> Expression:
        return syntax.Power(parts[0], parts[2], span=cover(parts))

    def signed(self, parts: Parts) -> Expression:
        sign, operand = parts
        if sign.kind == "+":
            operand.span = cover(parts)
            return operand
        if isinstance(operand, syntax.Number) and operand.text[0] != "-":
            return syntax.Number(f"-{operand.text}", span=cover(parts))
        return syntax.Negative(operand, span=cover(parts))

    def group(self, parts: Parts) -> Expression:
        parts[1].span = cover(parts)
        return parts[1]

    def name(self, parts: Parts) -> syntax.Name:
        return syntax.Name(name_text(parts[0].text), span=parts[0].span)

    def number(self, parts: Parts) -> Expression:
        return syntax.Number(parts[0].text.replace("−", "-"), span=parts[0].span)

    def numbers(self, parts: Parts) -> Expression:
        texts = parts[0].text[1:-1].replace("−", "-").replace(",", " ").split()
        return syntax.NumberList(tuple(texts), span=parts[0].span)

    def states(self, parts: Parts) -> Expression:
        source, start, end = parts[0].span
        items = []
        for found in re.compile(PLAIN_STATE).finditer(source.text, start, end):
            word, span = found[0], Span(source, *found.span())
            kind = syntax.String if word[0] == '"' else syntax.Number if word[0] in "-0123456789" else syntax.Name
            items.append(kind(unquote(word) if kind is syntax.String else word, span=span))
        return syntax.Set(tuple(items), span=parts[0].span)

    def string(self, parts: Parts) -> Expression:
        return syntax.String(unquote(parts[0].text), span=parts[0].span)

    def unknown(self, parts: Parts) -> Expression:
        return syntax.Unknown(span=parts[0].span)

    def list(self, parts: Parts) -> Expression:
        items = tuple(parts[1:-1:2])
        if items and all(isinstance(item, syntax.Number) for item in items):
            return syntax.NumberList(tuple(item.text for item in items), span=cover(parts))
        return syntax.List(items, span=cover(parts))

    def set(self, parts: Parts) -> Expression:
        return syntax.Set(tuple(parts[1:-1:2]), span=cover(parts))

    def map(self, parts: Parts) -> Expression:
        return syntax.Map(tuple(parts[1:-1:2]), span=cover(parts))

    def entry(self, parts: Parts) -> syntax.Entry:
        return syntax.Entry(parts[0], parts[2], span=cover(parts))

    def call(self, parts: Parts) -> Expression:
        arguments, keywords = [], []
        for item in parts[2:-1:2]:
            if isinstance(item, syntax.Relation) and item.operator == "=":
                keywords.append(item)
            elif keywords:
                message = f"this argument follows `{keywords[-1].span.text}`, so it needs a name too"
                raise error(message, item.span, "Put the arguments with no name first.")
            else:
                arguments.append(item)
        return syntax.Call(self.name(parts), tuple(arguments), tuple(keywords), span=cover(parts))

    def lookup(self, parts: Parts) -> Expression:
        return syntax.Index(parts[0], tuple(parts[2:-1:2]), span=cover(parts))

    def reference(self, parts: Parts) -> Expression:
        node: Expression = self.name(parts)
        for part in parts[1:]:
            if not isinstance(part, Token):
                node = syntax.Index(node, part.items, span=cover((node, part)))
        for part in parts[1:]:
            if isinstance(part, Token):
                node = syntax.Component(node, name_text(part.text[1:]), span=cover(parts))
        return node
