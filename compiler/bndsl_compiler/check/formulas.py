"""Lowers arithmetic on parameters to the formulas of derived parameters, and to factors where it reads inputs too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bndsl_compiler.check.constants import constant, function_of, only_argument, state_text
from bndsl_compiler.check.diagnostics import already_reported, gather, quoted
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.lists import cells, split_list
from bndsl_compiler.check.mentions import Mention, WithMembers, is_aggregate, is_word, mention
from bndsl_compiler.check.shapes import Axes, Shapes, sizes
from bndsl_compiler.check.states import unknown_label
from bndsl_compiler.check.sums import (
    Coefficient,
    as_number,
    balanced,
    count_as_number,
    misplaced,
    multipliers,
    not_linear,
    of_variable,
    operate,
)
from bndsl_compiler.check.terms import Sum
from bndsl_compiler.check.values import Nested, ValueReader, nested_sizes
from bndsl_compiler.ir.network import Along, Entry, Expression, Operation, Ref, StepNumber, Term
from bndsl_compiler.ir.parameters import Axis, Kind
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, counted, error

_REAL = Kind.COEFFICIENT
_SPREADS = {Kind.POSITIVE, Kind.VARIANCE, Kind.STD}


def parameter_of(
    coefficient: Coefficient, kind: Kind, axes: Axes, line: Line, shapes: Shapes
) -> tuple[str, tuple[Ref, ...]]:
    """Return the parameter that holds a coefficient which reads no input, and its indexes. It may be a derived one."""
    name, node = coefficient.value, coefficient.node
    if isinstance(name, str):
        define(name, shapes, kind, axes)
        known = shapes.known(name)
        # A derived parameter may be used as anything, and one scale may serve several families.
        differs = known and known.kind is not kind
        if known and differs and (name in line.scope.formulas or {Kind.POSITIVE} < {kind, known.kind} <= _SPREADS):
            name, node = None, node.base if isinstance(node, syntax.Power) else node
    if name is not None:
        return shapes.use(coefficient, kind, axes, line.name), coefficient.indexes
    formula = Formula(line, shapes)
    expression = formula.lower(node, axes, kind)
    indexes = shapes.index_axes(tuple(formula.refs))
    return shapes.derive(None, expression, kind, indexes, axes, line.name, node.span), tuple(formula.refs)


def define(name: str, shapes: Shapes, kind: Kind = _REAL, axes: Axes | None = None, reported: bool = False) -> None:
    """Lower the line `name := …`, if there is one and this is its first use. `reported` says that it has no use."""
    statement = shapes.scope.formulas.get(name)
    if statement is None or name in shapes.parameters:
        return
    if name in shapes.scope.unresolved:
        raise already_reported()
    if name in shapes.defining:
        raise error(f"`{name}` is derived from itself", statement.span, "Break the cycle of `:=` lines.")
    if settled := shapes.known(name):
        kind, axes = settled.kind, settled.own_axes
    target = mention(statement.target)
    assert target
    line = Line(shapes.scope, name)
    shapes.defining.add(name)
    try:
        refs = [_own_index(index, line) for index in target.indexes]
        if len(set(refs)) < len(refs):
            raise error(f"{quoted(target.span)} lists a variable twice", target.span, "List each variable once.")
        formula = Formula(line, shapes, refs, named=True, reported=reported)
        axes = formula.shape(statement.value) or () if axes is None else axes
        expression = formula.lower(statement.value, axes, kind)
        shapes.derive(name, expression, kind, shapes.index_axes(tuple(refs)), axes, name, statement.span)
    except Error:
        shapes.scope.unresolved.add(name)
        raise
    finally:
        shapes.defining.remove(name)


def _own_index(node: syntax.Expression, line: Line) -> Ref:
    """Read an index of a derived parameter. It runs over states, so a dynamic variable needs no time."""
    variable = line.scope.variables.get(node.text) if isinstance(node, syntax.Name) else None
    return Ref(variable.name) if variable and variable.discrete else line.discrete_ref(node, "an index")


@dataclass(eq=False, repr=False)
class Formula:
    """Lowers expressions. Each `Along` in the results counts in `refs`, the variables that index their parameters.

    `kind` is always the constraint on the value of the node. A parameter that has no use outside expressions takes
    it, as far as it passes down: a summand or a multiplier of a variance cannot be negative.
    """

    line: Line
    shapes: Shapes
    refs: list[Ref] = field(default_factory=list)
    named: bool = False  # of a `:=` line, whose `refs` are fixed and whose indexes may be states
    reported: bool = False  # no distribution reads it

    def lower(self, node: syntax.Expression, axes: Axes = (), kind: Kind = _REAL) -> Expression:
        """Return an expression with these axes. For a vector, it may be a scalar that stands for every entry."""
        self.shapes.has_formulas = True
        match node:
            case syntax.Negative(operand):
                return operate("neg", (self.lower(operand, axes),), node.span)
            case syntax.Sum():
                return self._sum(node, axes, kind)
            case syntax.Product():
                return self._product(node, axes, kind)
        found, written = mention(node), split_list(node)
        own = self.shape(node)
        if own is None:
            own = axes if found or written or len(axes) == 1 else ()
        if own and sizes(own) != sizes(axes) and not written:
            raise self._mismatch(node, own, axes)
        if written and (own or written[1]):
            return self._widened(self._list(node, *written, axes if own else (), kind), own, axes, node)
        return self._widened(self._operand(node, found, axes if own else (), kind), own, axes, node)

    def shape(self, node: syntax.Expression) -> Axes | None:
        """Return the axes of an expression, or None if it is free to take those that its place needs."""
        match node:
            case syntax.Negative(operand) | syntax.Power(operand, _):
                return self.shape(operand)
            case syntax.Call() if function := function_of(node):
                return replace(self, line=self.line.within(function)).shape(only_argument(node))
            case syntax.Sum(terms):
                found = list(map(self.shape, terms))
                return max((axes or () for axes in found), key=len) or (None if None in found else ())
            case syntax.Product():
                found = [self.shape(part) for sign, part in multipliers(node) if sign == "*"]
                return None if None in found and not any(found) else _chained(found)
        if written := split_list(node):
            return self._numbered(nested_sizes(written[0])[len(written[1]) :]) or None
        name = mention(node)
        if name is None or name.name in self.line.scope.variables or self._is_number(node):
            return ()
        count = len(name.indexes) + (name.component is not None)
        if known := self.shapes.known(name.name):
            return known.axes[max(count, len(known.indexes)) :]
        if (statement := self.line.scope.formulas.get(name.name)) and name.name not in self.shapes.defining:
            self.shapes.defining.add(name.name)
            try:
                return replace(self, line=Line(self.line.scope, name.name)).shape(statement.value)
            finally:
                self.shapes.defining.remove(name.name)
        value = self.line.scope.values.get(name.name)
        return (self._numbered(nested_sizes(value)[count:]) if value else ()) or None

    def _is_number(self, node: syntax.Expression) -> bool:
        return self.line.is_pi(node) or (self.line.dynamic and is_word(node, "t"))

    def _numbered(self, shape: Sequence[int]) -> Axes:
        """Make axes that belong to no variable. They are filed under the first one, since every axis needs one."""
        variables = self.line.scope.variables
        owner = self.line.name if self.line.name in variables else next(iter(variables), "")
        return tuple(Axis(owner, tuple(map(str, range(1, size + 1)))) for size in shape)

    def _operand(self, node: syntax.Expression, found: Mention | None, axes: Axes, kind: Kind) -> Expression:
        line = self.line
        if isinstance(node, syntax.Number):
            return constant(node)
        if isinstance(node, syntax.Power):
            is_square = kind is Kind.VARIANCE and node.exponent == syntax.Number("2") and mention(node.base)
            base = self.lower(node.base, axes, Kind.STD if is_square else kind if kind is Kind.PROBABILITY else _REAL)
            if len(axes) == 2:
                raise error(f"{quoted(node.span)} raises a matrix to a power", node.span, "Write a product: `A·A`.")
            return operate("^", (base, self.lower(node.exponent)), node.span)
        if isinstance(node, syntax.Call) and (function := function_of(node)):
            inner, argument = replace(self, line=line.within(function)), only_argument(node)
            if function == "exp" and kind is Kind.PROBABILITY and (rate := _without_minus(argument)):
                return operate("exp", (Operation("neg", (inner.lower(rate, axes, Kind.POSITIVE),)),), node.span)
            if function in ("log", "sqrt") and mention(argument):
                kind = Kind.POSITIVE
            else:
                kind = Kind.VARIANCE if function == "sqrt" and kind in _SPREADS else _REAL
            return operate(function, (inner.lower(argument, axes, kind),), node.span)
        if isinstance(node, syntax.Call) and node.function.text == "sum":
            return balanced("+", [self._input(ref, node) for ref in line.summed_refs(only_argument(node))])
        if is_aggregate(node, ("count",)):
            return self.lower(count_as_number(node, line))
        if found is None:
            raise misplaced(node)
        if line.names_variable(found):
            return self._input(line.ref(found), node)
        if self._is_number(node):
            return math.pi if line.is_pi(node) else StepNumber()
        if not self.reported:
            self.shapes.in_expressions.add(found.name)
        return self._entry(found, axes, kind)

    def _input(self, ref: Ref, node: syntax.Expression) -> Expression:
        if self.line.variable(ref).counts:
            return self.lower(as_number(ref, node.span, self.line))
        if of_variable(ref, node.span, self.line).parent:
            raise not_linear(node.span, ref)
        return ref

    def _entry(self, found: Mention, axes: Axes, kind: Kind) -> Entry:
        name, shapes = found.name, self.shapes
        define(name, shapes, kind, axes, self.reported)
        if not self.named:
            refs = self.line.discrete_refs(found.indexes)
            shapes.read(name, kind, shapes.index_axes(refs), axes, found.span)
            return Entry(name, self._along(refs))
        nodes = [*found.indexes, *([syntax.String(found.component, span=found.span)] if found.component else [])]
        places = [self.refs.index(ref) if (ref := Ref(state_text(node))) in self.refs else None for node in nodes]
        known = shapes.parameters.get(name) or shapes.earlier.get(name)
        plates = {at: node for at, node in enumerate(nodes) if isinstance(node, WithMembers)}  # each at one member
        for at, node in plates.items():
            nodes[at], places[at] = node.members[0], None
        if known is None and places.count(None) > len(plates):
            hint = "Use it in a distribution, with a variable as its index."
            raise error(f"no line says which states `{name}` runs over", found.span, hint)
        if known and not len(known.indexes) <= len(nodes) <= len(known.axes):
            hint = f"Name a state for each, or give `{self.line.name}` the same: `{self.line.name}[Q] := … {name}[Q]`."
            raise error(f"`{name}` has {counted(len(known.indexes), 'index', 'indexes')}", found.span, hint)
        used = [
            known.axes[at]
            if known and place is None
            else shapes.index_axes((Ref(plates[at].text) if place is None else self.refs[place],))[0]
            for at, place in enumerate(places)
        ]
        count = len(known.indexes) if known else len(used)
        shapes.read(name, kind, tuple(used[:count]), (*used[count:], *axes), found.span)
        index = zip(nodes, used, places, strict=True)
        return Entry(name, tuple(self._label(node, axis) if at is None else Along(at) for node, axis, at in index))

    def _label(self, node: syntax.Expression, axis: Axis) -> int:
        """Return the position of a state, or of a component that is given by its name or its number."""
        label = state_text(node)
        if not axis.labels:  # they wait for data
            return 0
        if label in axis.labels:
            return axis.labels.index(label)
        variable = self.line.scope.variables[axis.variable]
        if axis.labels != variable.states and label in map(str, range(1, len(axis.labels) + 1)):
            return int(label) - 1
        noun = "member" if variable.is_plate else "state" if variable.discrete else "component"
        raise unknown_label(label, axis, node.span, noun)

    def _along(self, refs: Sequence[Ref]) -> tuple[Along, ...]:
        self.refs += [ref for ref in refs if ref not in self.refs]
        return tuple(Along(self.refs.index(ref)) for ref in refs)

    def _sum(self, node: syntax.Sum, axes: Axes, kind: Kind) -> Expression:
        is_complement = (
            kind is Kind.PROBABILITY and node.terms[0] == syntax.Number("1") and "+" not in node.operators[1:]
        )
        kind = kind if is_complement or "-" not in node.operators else _REAL
        tracked = set(self.shapes.in_expressions)
        parts = gather(lambda term: self.lower(term, axes, kind), node.terms)
        if kind is _REAL and not self.reported:
            self._record_intercepts(node, parts, tracked)
        total = parts[0]
        for sign, part in zip(node.operators[1:], parts[1:], strict=True):
            total = operate(sign, (total, part), node.span)
        return total

    def _record_intercepts(self, node: syntax.Sum, parts: list[Expression], tracked: set[str]) -> None:
        """Record the parameters that stand alone in a sum such as `a + b[Q]`, since they need a reference level."""
        names = [part.text for part in syntax.walk(node) if isinstance(part, syntax.Name)]
        terms = []
        for sign, part, written in zip(node.operators, parts, node.terms, strict=True):
            if isinstance(part, Entry) and names.count(part.parameter) == 1 and part.parameter not in tracked:
                refs = tuple(self.refs[index.axis] for index in part.index if isinstance(index, Along))
                if len(refs) == len(part.index):
                    terms.append(Term(-1.0 if sign == "-" else 1.0, part.parameter, refs, span=written.span))
                    self.shapes.in_expressions.discard(part.parameter)
        self.shapes.inner_sums.append(Sum(self.line.name, tuple(terms)))

    def _product(self, node: syntax.Product, axes: Axes, kind: Kind) -> Expression:
        """Multiply as matrices do. The last multiplier whose shape is open takes the one that completes the product."""
        signs, nodes = zip(*multipliers(node), strict=True)
        found = [self.shape(part) if sign == "*" else () for sign, part in zip(signs, nodes, strict=True)]
        arrays = [at for at, shape in enumerate(found) if shape]
        open_places = [at for at, shape in enumerate(found) if shape is None]
        known = _chained(found)
        if sizes(known) != sizes(axes) and open_places and (len(known), len(axes)) != (1, 2):
            at = open_places[-1]
            if not arrays:
                found[at] = axes
            elif at > arrays[-1]:
                found[at] = (*known[-1:], *axes[len(known) - 1 :])
            else:
                found[at] = (*axes[: len(axes) - len(known) + 1], *known[:1])
        elif len(arrays) == 1 and sizes(known) == sizes(axes):
            found[arrays[0]] = axes
        total: Expression = 1.0
        own: Axes = ()
        for sign, part, shape in zip(signs, nodes, found, strict=True):
            operand = self.lower(part, shape or (), _kind_of_multiplier(part, shape or (), kind))
            if own and shape and sizes(own)[-1] != sizes(shape)[0]:
                raise self._mismatch(part, shape, (own[-1], *shape[1:]))
            is_first = total == 1.0 and sign == "*"
            total = operand if is_first else operate("@" if own and shape else sign, (total, operand), node.span)
            own = _chained([own, shape])
        if own and sizes(own) != sizes(axes):
            raise self._mismatch(node, own, axes)
        return self._widened(total, own, axes, node)

    def _list(
        self,
        node: syntax.Expression,
        value: syntax.Expression,
        indexes: Sequence[syntax.Expression],
        axes: Axes,
        kind: Kind,
    ) -> Expression:
        refs = tuple(_own_index(i, self.line) for i in indexes) if self.named else self.line.discrete_refs(indexes)
        if self.named and not set(refs) <= set(self.refs):
            raise error(f"`{self.line.name}` lacks an index of {quoted(node.span)}", node.span, "Give it the same.")
        shapes, over, owner = self.shapes, self.shapes.index_axes(refs), self.line.name
        reader = ValueReader(f"this list of `{owner}`", over, axes, unordered=self.line.scope.unordered)
        if not any(cells(value)):
            return Entry(shapes.literal(reader.read(value), _REAL, over, axes, owner, node.span), self._along(refs))
        if not refs:
            return self._stacked(value, axes, kind, reader)
        total = []
        for cell in np.ndindex(*sizes(over)):
            item, unit = value, np.zeros(sizes(over))
            for axis, place in zip(over, cell, strict=True):
                item = reader.items(item, axis)[place] if isinstance(item, Nested) else item
            unit[cell] = 1
            chosen = Entry(shapes.literal(unit, _REAL, over, (), owner, node.span), self._along(refs))
            total.append(Operation("*", (chosen, self.lower(item, axes, kind))))
        return balanced("+", total) if total else 0.0

    def _stacked(self, node: syntax.Expression, axes: Axes, kind: Kind, reader: ValueReader) -> Expression:
        """Lower a list with names in it. Only the diagonal of a covariance is constrained."""
        if not axes:
            return self.lower(node, (), Kind.PROBABILITY if kind.is_probability else kind)
        is_diagonal = isinstance(node, syntax.Call) and len(axes) == 2 and sizes(axes)[0] == sizes(axes)[1]
        outer = only_argument(node) if isinstance(node, syntax.Call) and is_diagonal else node
        rows: list[Expression] = []
        for place, item in enumerate(self._items(outer, axes[0], reader)):
            if len(axes) == 1:
                rows.append(self._stacked(item, (), kind, reader))
                continue
            if is_diagonal:
                entries = [item if at == place else syntax.Number("0") for at in range(sizes(axes)[1])]
            else:
                entries = list(self._items(item, axes[1], reader))
            kinds = [kind if at == place else _REAL for at in range(len(entries))]
            rows.append(Operation("list", tuple(self.lower(e, (), k) for e, k in zip(entries, kinds, strict=True))))
        return Operation("list", tuple(rows))

    def _items(self, node: syntax.Expression, axis: Axis, reader: ValueReader) -> Sequence[syntax.Expression]:
        if not isinstance(node, Nested):
            raise self._mismatch(node, (), (axis,))
        return reader.items(node, axis)

    def _widened(self, expression: Expression, own: Axes, axes: Axes, node: syntax.Expression) -> Expression:
        """Where a matrix is needed, read a scalar as that multiple of the identity."""
        if own or len(axes) < 2:
            return expression
        rows, columns = sizes(axes)
        if rows != columns:
            raise self._mismatch(node, own, axes)
        identity = self.shapes.literal(np.eye(rows), _REAL, (), axes, self.line.name, node.span)
        return Operation("*", (expression, Entry(identity)))

    def _mismatch(self, node: syntax.Expression, own: Axes, axes: Axes) -> Error:
        hint = "A parameter takes its shape from its other uses, or else from its value."
        return error(f"{quoted(node.span)} is {_extent(own)}, but {_extent(axes)} is needed here", node.span, hint)


def _extent(axes: Axes) -> str:
    shape = "×".join(map(str, sizes(axes)))
    return ("a single number", f"a vector of {shape}", f"a {shape} matrix")[min(len(axes), 2)]


def _chained(shapes: Sequence[Axes | None]) -> Axes:
    """Return the axes of a product of matrices, vectors and scalars."""
    total: Axes = ()
    for axes in shapes:
        total = (*total[:-1], *axes[1:]) if total and axes else total or axes or ()
    return total


def _kind_of_multiplier(node: syntax.Expression, axes: Axes, kind: Kind) -> Kind:
    """A multiplier of a probability may exceed 1, unless it is a table or holds a complement such as `1 - p`."""
    if not kind.is_probability or (axes and kind is Kind.PROBABILITIES):
        return kind
    subtracts = any(isinstance(part, syntax.Sum) and "-" in part.operators for part in syntax.walk(node))
    return Kind.PROBABILITY if subtracts else Kind.POSITIVE


def _without_minus(node: syntax.Expression) -> syntax.Expression | None:
    """Return `a·b` for `-a·b`, and None for an expression that does not begin so."""
    match node:
        case syntax.Negative(operand):
            return operand
        case syntax.Number(text) if text.startswith("-"):
            return replace(node, text=text[1:])
        case syntax.Product(factors) if first := _without_minus(factors[0]):
            return replace(node, factors=(first, *factors[1:]))
    return None
