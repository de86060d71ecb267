"""Looking up a variable's states and components by name."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from bndsl_compiler.check.constants import constant, state_text
from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Axis
from bndsl_compiler.ir.ranges import Range
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error, listing, outdated
from bndsl_grammar.printer import print_state
from bndsl_grammar.spans import Edit, Span

_TRUE_STATES = ("1", "yes", "true")


def axes_of(variable: Variable) -> tuple[Axis, ...]:
    """Return the axis of a variable's states or components. A scalar has none."""
    labels = variable.states if variable.discrete else variable.components
    return () if labels is None else (Axis(variable.name, labels),)


def true_state(variable: Variable) -> int | None:
    """Return the index of the state named 1, yes or true, if there is one."""
    return next((i for i, state in enumerate(variable.states or ()) if state.lower() in _TRUE_STATES), None)


def sorted_states(states: Collection[str]) -> tuple[str, ...]:
    """Put undeclared states in order: by value if all are integers, and otherwise by code point."""
    integers = all(re.fullmatch(r"[+-]?[0-9]{1,100}", state) for state in states)
    return tuple(sorted(states, key=lambda state: (int(state) if integers else 0, state)))


class _Labels:
    """A key that tells tuples apart by identity, since hashing a long one would cost as much as searching it."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels

    def __hash__(self) -> int:
        return id(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Labels) and other.labels is self.labels


@lru_cache(maxsize=32)
def _indexed(key: _Labels) -> tuple[dict[str, int], SpellChecker]:
    return {label: number for number, label in enumerate(key.labels)}, SpellChecker(key.labels)


def unknown_label(label: str, axis: Axis, span: Span | None, noun: str = "state") -> Error:
    _, speller = _indexed(_Labels(axis.labels))
    hint = speller.suggest(label, f"Its {noun}s are {listing(axis.labels)}.")
    return error(f"`{label}` is not a {noun} of `{axis.variable}`", span, hint)


def state_number(variable: Variable, state: str, span: Span | None) -> int:
    """Return a state's index. Any state is accepted while the variable's states are yet to come from data."""
    if not variable.states:
        return 0
    numbers, _ = _indexed(_Labels(variable.states))
    if state not in numbers:
        raise unknown_label(
            state, Axis(variable.name, variable.states), span, "member" if variable.is_plate else "state"
        )
    return numbers[state]


def component_number(variable: Variable, label: str, span: Span | None) -> int:
    """Return the index of a component, which is given by its name or by its number."""
    name, labels = variable.name, variable.components
    if labels is None:
        hint = f"Write `{name}` alone" + ("." if variable.discrete else f", or declare `{name} : real[…]`.")
        raise error(f"`{name}` is not a vector, so it has no component `{label}`", span, hint)
    numbers, _ = _indexed(_Labels(labels))
    if label in numbers:
        return numbers[label]
    if re.fullmatch("[1-9][0-9]{0,5}", label) and int(label) <= len(labels):
        return int(label) - 1
    raise unknown_label(label, Axis(name, labels), span, "component")


def unexpected_time_index(variable: Variable, span: Span | None) -> Error:
    """Return the error for brackets after a static variable."""
    name = variable.name
    component = f" A component is written `{variable.labels[0]}`." if variable.components else ""
    hint = f"Write `{name}` alone, or define it for each step: `{name}[t] ~ …`.{component}"
    return error(f"`{name}` is defined without a time index, so it takes none", span, hint)


def chosen_states(variable: Variable, relation: syntax.Relation) -> tuple[int, ...]:
    """Return the states for which `Q = a`, `Q != a` or `Q in {a, b}` holds."""
    match relation.operator, relation.right:
        case "=", state:
            return (state_number(variable, state_text(state), state.span),)
        case "!=", state:
            return other_states(variable, (state_number(variable, state_text(state), state.span),))
        case "<" | "<=" | ">" | ">=", bound if variable.counts:
            within = Range.tail(relation.operator, constant(bound))
            return tuple(np.flatnonzero(within.contains(np.arange(variable.size, dtype=float))).tolist())
        case "in", syntax.Set(items) if items:
            return tuple(sorted({state_number(variable, state_text(item), item.span) for item in items}))
        case "in", syntax.Range(first, last):
            start, end = (state_number(variable, state_text(item), item.span) for item in (first, last))
            if variable.unordered:
                _require_numbered(variable, relation.right, variable.states[start : end + 1] if variable.states else ())
            if start <= end:
                return tuple(range(start, end + 1))
    name = variable.name
    hint = f"Write `{name} = state`, `{name} != state` or `{name} in {{state, state}}`."
    raise error(f"{quoted(relation.span)} does not pick states of `{name}`", relation.span, hint)


def _require_numbered(variable: Variable, node: syntax.Expression, covered: tuple[str, ...]) -> None:
    """Refuse a range of undeclared states unless they are integers, whose sorted order is the natural one."""
    assert isinstance(node, syntax.Range)
    if all(re.fullmatch(r"-?[0-9]+", state) for state in variable.states or map(state_text, (node.first, node.last))):
        return
    message = f"no line puts the states of `{variable.name}` in order, so a range of them cannot be read"
    hint = f"Declare them, as in `{variable.name} : {{a, b, c}}`, or list those that are meant: `in {{a, b}}`."
    if not covered:
        raise error(message, node.span, hint)
    edit = Edit(node.span.start, node.span.end, f"{{{', '.join(map(print_state, covered))}}}")
    raise outdated(message, node.span, hint, listing(covered), edit)


def other_states(variable: Variable, states: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(range(variable.size)).difference(states)))
