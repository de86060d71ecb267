"""Reading a written value, which is a number or nested lists and maps, into an array of a parameter's shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.check.constants import constant, finite, only_argument, state_text
from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.states import unknown_label
from bndsl_compiler.ir.parameters import Axis, Floats
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, counted, error, listing

Nested = syntax.List | syntax.NumberList | syntax.Map

# Checks one value on the own axes, such as a row of probabilities, and returns it as it is to be used.
Validator = Callable[[Floats, syntax.Expression, str], Floats]


class ValueReader(NamedTuple):
    what: str  # the value's name in messages
    indexes: tuple[Axis, ...] = ()
    own_axes: tuple[Axis, ...] = ()
    rule: Validator | None = None
    unordered: Container[str] = ()  # variables for which a list would have no meaning
    allow_unknown: bool = False  # whether `?` is allowed; it is read as NaN
    entrywise: bool = False  # whether one number fills a matrix, rather than its diagonal
    default: Callable[[Axis, list[str], Error], syntax.Expression] | None = None  # for what a map leaves out

    def read(self, node: syntax.Expression) -> Floats:
        return np.array(self._read(node, 0), dtype=np.float64, order="C")

    def _read(self, node: syntax.Expression, depth: int) -> Floats:
        if depth < len(self.indexes) and isinstance(node, Nested):
            axis = self.indexes[depth]
            parts = gather(lambda item: self._read(item, depth + 1), self.items(node, axis))
            return np.array(parts) if axis.labels else np.empty(self._shape(depth))
        block = self._block(node)
        if self.rule and block.size:
            block = self.rule(block, node, self.what)
        if not all(axis.labels for axis in self.own_axes):
            return np.empty(self._shape(depth))
        return block if depth == len(self.indexes) else np.broadcast_to(block, self._shape(depth))

    def _shape(self, depth: int) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.indexes[depth:] + self.own_axes)

    def _block(self, node: syntax.Expression) -> Floats:
        """Read the value for one combination of the indexes."""
        if len(self.own_axes) == 2:
            return self._matrix(node, *self.own_axes)
        return self._vector(node, self.own_axes[0]) if self.own_axes else np.array(self._number(node))

    def _matrix(self, node: syntax.Expression, rows: Axis, columns: Axis) -> Floats:
        shape = len(rows.labels), len(columns.labels)
        size = f"{shape[0]}×{shape[1]}"
        if isinstance(node, Nested):
            items = self.items(node, rows)
            if not self.entrywise and not all(isinstance(item, Nested) for item in items):
                each = f" for each state of {listing(axis.variable for axis in self.indexes)}" if self.indexes else ""
                hint = "Write a list of rows, or `diag([…])` for a diagonal matrix."
                raise error(f"{self.what} needs a {size} matrix{each}, not a list of numbers", node.span, hint)
            return np.array(gather(lambda item: self._vector(item, columns), items))
        if isinstance(node, syntax.Call) and node.function.text == "diag":
            if shape[0] != shape[1]:
                raise error(f"{self.what} is {size}, but `diag` makes a square matrix", node.span, "Write its rows.")
            return np.diag(self._vector(only_argument(node), rows))
        number = self._number(node)
        if self.entrywise or number == 0 or math.isnan(number) or not all(shape):
            return np.full(shape, number)
        if shape[0] != shape[1]:
            hint = "Write its rows. Only 0 fills a matrix that is not square."
            raise error(f"{self.what} is a {size} matrix, so one number cannot stand for it", node.span, hint)
        return np.diag(np.full(shape[0], number))

    def _vector(self, node: syntax.Expression, axis: Axis) -> Floats:
        if isinstance(node, syntax.NumberList):
            self._check_list(node, len(node.texts), axis)
            numbers = list(map(float, node.texts))
            finite(max(map(abs, numbers)), node.span)
            return np.array(numbers)
        if isinstance(node, Nested):
            return np.array(gather(self._number, self.items(node, axis)))
        return np.full(len(axis.labels), self._number(node))

    def _number(self, node: syntax.Expression) -> float:
        if isinstance(node, syntax.Unknown):
            if self.allow_unknown:
                return math.nan
            hint = "Give the list a name, and write its value on a line of its own: `w = [1, ?]`."
            raise error("`?` is allowed only in the value of a parameter", node.span, hint)
        if isinstance(node, Nested) or (isinstance(node, syntax.Call) and node.function.text == "diag"):
            axes = self.indexes + self.own_axes
            extent = f"runs over {listing(axis.variable for axis in axes)} only" if axes else "is a single number"
            hint = "A value has one level for each index, and one for a variable declared as a vector: `X : real[2]`."
            raise error(f"{self.what} {extent}, so {quoted(node.span)} has a level too many", node.span, hint)
        return constant(node)

    def items(self, node: Nested, axis: Axis) -> Sequence[syntax.Expression]:
        """Return the items of a list or a map, in the order of the axis."""
        if not isinstance(node, syntax.Map):
            items = node.items
            self._check_list(node, len(items), axis)
            return items
        labels = set(axis.labels)
        entries: dict[str, syntax.Expression] = {}
        for entry in node.entries:
            key = state_text(entry.key)
            if key in entries:
                raise error(f"`{key}` is listed twice", entry.key.span, "Give each key one value.")
            if labels and key not in labels:
                raise unknown_label(key, axis, entry.key.span)
            entries[key] = entry.value
        if missing := [label for label in axis.labels if label not in entries]:
            hint = f"A map over `{axis.variable}` needs every one of {listing(axis.labels)}."
            problem = error(f"{self.what} has no entry for {listing(missing)}", node.span, hint)
            if not self.default:
                raise problem
            entries |= dict.fromkeys(missing, self.default(axis, missing, problem))
        return [entries[label] for label in axis.labels or entries]

    def _check_list(self, node: Nested, length: int, axis: Axis) -> None:
        name = axis.variable
        if name in self.unordered or not axis.labels:
            hint = f"Declare them, as in `{name} : {{a, b}}`, or write a map, as in `{{a: 0.3, b: 0.7}}`."
            raise error(f"no line puts the states of `{name}` in order, so a list cannot be read", node.span, hint)
        if length != len(axis.labels):
            message = (
                f"{self.what} has {counted(length, 'entry', 'entries')} here, but `{name}` needs {len(axis.labels):,}"
            )
            raise error(message, node.span, f"Write one for each of {listing(axis.labels)}, in that order.")


def nested_sizes(node: syntax.Expression) -> tuple[int, ...]:
    """Return the length of each level of a written value."""
    match node:
        case syntax.NumberList(texts):
            return (len(texts),)
        case syntax.List(items):
            return (len(items), *max(map(nested_sizes, items), key=len, default=()))
        case syntax.Map(entries):
            return (len(entries), *max((nested_sizes(entry.value) for entry in entries), key=len))
        case syntax.Call(syntax.Name("diag")):
            return (nested_sizes(only_argument(node))[:1] or (1,)) * 2
    return ()
