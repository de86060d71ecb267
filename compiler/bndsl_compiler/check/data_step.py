"""Checking the `data` step: a path, and the clauses that say how its table is read."""

from __future__ import annotations

import re
from datetime import UTC, datetime

from bndsl_compiler.check.commands import CommandParts
from bndsl_compiler.check.constants import constant
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.evidence import read_place
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.steps import DataStep, TableOptions
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

_SINGLE = tuple(clause for clause in syntax.DATA_CLAUSES if clause not in ("by", "missing"))


def check_data(command: syntax.Command, network: Network) -> DataStep:
    """Check a `data` line. One with only clauses gets an empty path: it applies to every table, and is not run."""
    parts = CommandParts.of(command, clauses=("with", "by", "missing", *_SINGLE))
    path = parts.exactly_one("the path of a file") if parts.arguments or not parts.clauses else None
    if path and not (isinstance(path, syntax.String) and path.text):
        raise error("`data` needs the path of a file, in quotes", path.span, 'Write it as in `data "rows.csv"`.')
    items = {keyword: item for keyword in _SINGLE if (item := parts.clause_item(keyword))}
    if every := items.get("every"):
        if "time" not in items:
            raise error("`every` needs a column of times", every.span, 'Add one, as in `time "date" every month`.')
        if isinstance(every, syntax.Number) and constant(every) <= 0:
            raise error("the time between steps must be positive", every.span, "Write a number above 0, or a unit.")
    if "format" in items and "time" not in items:
        raise error("`format` needs a column of times", items["format"].span, 'Add one, as in `time "date"`.')
    for keyword, item in items.items():
        check_clause(keyword, _text(item), item.span)
    columns = _columns(parts.clauses.get("with", ()), network)
    missing = tuple(map(_text, parts.clauses.get("missing", ())))
    by = tuple(map(_text, parts.clauses.get("by", ()))) or None
    options = TableOptions(columns, by, missing=missing, **{keyword: _text(item) for keyword, item in items.items()})
    return DataStep(_text(path) if path else "", options, span=command.span)


def check_clause(keyword: str, text: str, span: Span | None = None) -> None:
    """Refuse a value of `decimal`, `encoding` or `format` with which no table could be read."""
    if not text:  # it cancels the clause
        return
    if keyword == "decimal" and text not in (".", ","):
        hint = 'Write `decimal "."` or `decimal ","`. The separator between cells is found by itself.'
        raise error(f"`{text}` is not a decimal mark", span, hint)
    if keyword == "encoding":
        try:
            "a".encode(text)
        except (LookupError, ValueError):
            hint = 'Use a name such as "utf-8", "cp1250", "cp1252", "gbk" or "shift_jis".'
            raise error(f"there is no text encoding `{text}`", span, hint) from None
    if keyword == "format" and not _is_time_format(text):
        hint = 'Use the codes of `strptime`, each at most once, as in `format "%d/%m/%y %H:%M"`.'
        raise error(f"`{text}` is not a format of times", span, hint)


def _is_time_format(text: str) -> bool:
    try:
        datetime.strptime(datetime(2000, 1, 1, tzinfo=UTC).strftime(text), text)
    except (ValueError, re.error):
        return False
    return "%" in text.replace("%%", "")


def _columns(items: tuple[syntax.Expression, ...], network: Network) -> dict[str, str]:
    columns: dict[str, str] = {}
    diagnostics = Diagnostics()
    for item in items:
        with diagnostics.collect():
            if not isinstance(item, syntax.Relation) or item.operator != "=":
                raise error(f"{quoted(item.span)} names no column", item.span, 'Write `with x = "Column"`.')
            if isinstance(item.left, syntax.Name) and item.left.text in network.groups:
                columns[item.left.text] = _text(item.right)
                continue
            place = read_place(item.left, network)
            variable, label = place.variable, place.label(place.variable.name)
            if place.steps:
                raise error("a column holds every step", place.span, f"Write `{label}` with no time index.")
            if variable.hidden:
                hint = "Remove `hidden` from its declaration, or remove this item."
                raise error(f"`{variable.name}` is hidden, so it has no column", place.span, hint)
            if variable.components and place.component is None:
                hint = f'Name the column of each component, as in `{variable.labels[0]} = "Column"`.'
                raise error(f"`{label}` is a vector, so it has a column for each component", place.span, hint)
            if label in columns:
                raise error(f"`{label}` is given a column twice", place.span, "Keep one of them.")
            columns[label] = _text(item.right)
    diagnostics.raise_any()
    return columns


def _text(node: syntax.Expression) -> str:
    if isinstance(node, syntax.String | syntax.Name | syntax.Number):
        return node.text
    raise error(f"{quoted(node.span)} needs quotes", node.span, 'Write text in double quotes, as in `"Column"`.')
