"""Reading the domain in a declaration: a set of states, a real scalar or a real vector."""

from __future__ import annotations

from typing import NamedTuple

from bndsl_compiler.check.constants import state_text, whole_number
from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.check.mentions import is_word
from bndsl_compiler.ir import limits
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

_BYTES_FOR_A_LABEL = 512  # the text, and the least that any step allocates for a label


class Domain(NamedTuple):
    states: tuple[str, ...] | None = None
    components: tuple[str, ...] | None = None


class Domains:
    """Reads each domain once, and limits their memory, since a line such as `K : 1..100000` makes many labels."""

    def __init__(self) -> None:
        self._known: dict[syntax.Expression, Domain] = {}
        self._labels = 0

    def read(self, node: syntax.Expression, noun: str = "states") -> Domain:
        if node not in self._known:
            limits.require_memory(self._labels * _BYTES_FOR_A_LABEL, "listing the model's states", node.span)
            domain = self._known[node] = _domain(node, noun)
            self._labels += len(domain.states or domain.components or ())
        return self._known[node]


def _domain(node: syntax.Expression, noun: str) -> Domain:
    match node:
        case syntax.Set(items) if items:
            return Domain(states=distinct_labels(items, limits.STATES, noun, node.span))
        case syntax.Range(first, last):
            start = whole_number(first, f"the first {noun[:-1]}", least=-(10**15))
            end = whole_number(last, f"the last {noun[:-1]}", least=start)
            check_count(end - start + 1, limits.STATES, noun, node.span)
            return Domain(states=tuple(map(str, range(start, end + 1))))
        case syntax.Name("real"):
            return Domain()
        case syntax.Index(base, (syntax.Number() as size,)) if is_word(base, "real"):
            count = whole_number(size, "the number of components")
            check_count(count, limits.COMPONENTS, "components", node.span)
            return Domain(components=tuple(map(str, range(1, count + 1))))
        case syntax.Index(base, items) if is_word(base, "real"):
            if all(isinstance(item, syntax.Number) for item in items):
                raise error("a variable cannot be a matrix", node.span, "Give one size, as in `real[6]`.")
            return Domain(components=distinct_labels(items, limits.COMPONENTS, "components", node.span))
    hint = "Write states, as in `{no, yes}` or `1..3`, or else `real`, `real[3]` or `real[length, width]`."
    raise error(f"{quoted(node.span)} is not a type of variable", node.span, hint)


def distinct_labels(items: tuple[syntax.Expression, ...], limit: int, noun: str, span: Span) -> tuple[str, ...]:
    check_count(len(items), limit, noun, span)
    labels: dict[str, None] = {}
    for item in items:
        if (label := state_text(item)) in labels:
            raise error(f"`{label}` is listed twice", item.span, f"Give the {noun} different names.")
        labels[label] = None
    return tuple(labels)


def check_count(count: int, limit: int, noun: str, span: Span | None) -> None:
    if count > limit:
        owner = "plate" if noun == "members" else "variable"
        raise error(f"this {owner} has {count:,} {noun}, and the limit is {limit:,}", span, f"Use fewer {noun}.")
