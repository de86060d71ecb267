"""From text to a syntax tree."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, UnexpectedToken

from bndsl_grammar.building import TreeBuilder, cover
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.explaining import stray_fault, unexpected_fault
from bndsl_grammar.keywords import mark_keywords, mark_opener
from bndsl_grammar.quoting import name_text
from bndsl_grammar.spans import Source, Span
from bndsl_grammar.statements import bracket_fault, group_lines
from bndsl_grammar.syntax import NOWHERE, Broken, Command, Comment, Expression, File, Name, Statement
from bndsl_grammar.tokens import Token, token_lines

_QUESTIONS = ("query", "joint", "map", "effect", "rank", "sensitivity")
_END = Token("$END", "", NOWHERE)


def parse(source: Source) -> File:
    """The tree of a file. A syntax fault is not raised: it is among the `faults`, and its statement is `Broken`."""
    lines = list(token_lines(source))
    remarks = [line.pop() for line in lines if line and line[-1].kind == "COMMENT"]
    statements: list[Statement] = []
    faults = []
    for tokens in group_lines(filter(None, lines)):
        mark_opener(tokens)
        try:
            statements.append(_statement(tokens))
        except Error as failure:
            faults += failure.faults
            names = (Name(name_text(token.text), span=token.span) for token in tokens if token.kind == "NAME")
            statements.append(Broken(tuple(names), span=cover(tokens)))
    comments = tuple(Comment(remark.text[1:], span=remark.span) for remark in remarks)
    return File(tuple(statements), comments, tuple(faults), span=Span(source, 0, len(source.text)))


def parse_question(source: Source) -> Command:
    """`A, B | C = c` is a query. With `joint`, `map` or the like before its first target, it is that step."""
    tokens = _all_tokens(source)
    if len(tokens) > 1 and tokens[0].text in _QUESTIONS and tokens[1].kind == "NAME":
        tokens[0].kind = "COMMAND"
    else:
        tokens.insert(0, Token("COMMAND", "query", Span(source, 0, 0)))
    return _statement(tokens)


def parse_evidence(source: Source) -> tuple[Expression, ...]:
    """The items of `C = c, X = 1.5`."""
    tokens, start = _all_tokens(source), Span(source, 0, 0)
    if not tokens:
        return ()
    query = _statement([Token("COMMAND", "query", start), Token("|", "|", start), *tokens])
    if query.clauses:
        clause = query.clauses[0]
        raise error(f"`{clause.keyword}` cannot stand in evidence", clause.span, "Evidence reads `C = c, X = 1.5`.")
    return query.evidence


def _all_tokens(source: Source) -> list[Token]:
    return [token for line in token_lines(source) for token in line if token.kind != "COMMENT"]


def _statement(tokens: list[Token]) -> Any:
    for token in tokens:
        if token.kind == "STRAY":
            raise Error(stray_fault(token))
    if fault := bracket_fault(tokens):
        raise Error(fault)
    mark_keywords(tokens)
    lark, terminals = _grammar()
    feed: Any = lark.parse_interactive().feed_token  # lark reads nothing of a token but its `type`
    for at, token in enumerate([*tokens, _END]):
        token.type = terminals.get(token.kind, token.kind)
        try:
            statement = feed(token)
        except UnexpectedToken:
            raise Error(unexpected_fault(tokens, at)) from None
    return replace(statement, span=cover(tokens))


@cache
def _grammar() -> tuple[Lark, dict[str, str]]:
    """The parser, and its name for each sign and keyword."""
    text = Path(__file__).with_name("bn.lark").read_text(encoding="utf-8")
    lark = Lark(text, start="statement", parser="lalr", lexer="basic", keep_all_tokens=True, transformer=TreeBuilder())
    return lark, {terminal.pattern.value: terminal.name for terminal in lark.terminals}
