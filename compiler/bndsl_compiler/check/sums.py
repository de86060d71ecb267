"""Expands an expression into summands, each linear in one variable."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from bndsl_compiler.check.comparisons import is_comparison
from bndsl_compiler.check.constants import calculate, constant, finite, function_of, only_argument, unknown_function
from bndsl_compiler.check.derived import is_condition
from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.lines import Line, Resolved
from bndsl_compiler.check.lists import cells, masked, split_list
from bndsl_compiler.check.members import added, aggregate_argument
from bndsl_compiler.check.mentions import Mention, WithMembers, counts_from_t, is_word, mention
from bndsl_compiler.ir.network import Expression, Operation, Ref, Role, StepNumber
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.printer import print_state
from bndsl_grammar.spans import Span

_MOST_SUMMANDS = 100_000


class Coefficient(NamedTuple):
    """A multiplier that is not known from the row alone: a parameter, a list or map, or arithmetic on them."""

    node: syntax.Expression
    value: str | syntax.Expression | None = None  # a name, or numbers written in place; None for arithmetic
    indexes: tuple[Ref, ...] = ()
    squared: bool = False  # `node` is the square of `value`
    follows_parent: bool = False  # written `X·W`
    by_row: bool = False  # arithmetic that reads an input too

    @property
    def span(self) -> Span:
        return self.node.span

    @property
    def plain(self) -> bool:
        return self.value is not None and not self.squared


class CheckedTerm(NamedTuple):
    span: Span
    scale: float = 1.0
    coefficients: tuple[Coefficient, ...] = ()  # in the order written, since they may be matrices
    parent: Ref | None = None  # never a scalar input: that is a factor
    factors: tuple[Expression, ...] = ()  # arithmetic on inputs alone

    @property
    def known(self) -> bool:
        return not self.coefficients and self.parent is None

    @property
    def fixed(self) -> list[Coefficient]:
        """The coefficients that are the same in every row."""
        return [coefficient for coefficient in self.coefficients if not coefficient.by_row]

    @property
    def varying(self) -> list[Coefficient]:
        return [coefficient for coefficient in self.coefficients if coefficient.by_row]

    @property
    def linear(self) -> bool:
        """Whether it is linear in its parameter."""
        return len(self.coefficients) < 2 and all(coefficient.plain for coefficient in self.coefficients)

    @property
    def by_row(self) -> bool:
        return bool(self.parent or self.factors or self.varying)


def expand(node: syntax.Expression, line: Line) -> list[CheckedTerm]:
    match node:
        case syntax.Number():
            return [CheckedTerm(node.span, constant(node))]
        case syntax.Negative(operand):
            return negated(expand(operand, line))
        case syntax.Sum(terms, signs):
            parts = zip(signs, gather(lambda term: expand(term, line), terms), strict=True)
            return [summand for sign, part in parts for summand in (negated(part) if sign == "-" else part)]
        case syntax.Product():
            return _product(node, line)
        case syntax.Power():
            return [_power(node, line)]
        case syntax.Call(syntax.Name("sum")):
            return [of_variable(ref, node.span, line) for ref in line.summed_refs(only_argument(node))]
        case syntax.Call(syntax.Name("count")):
            return expand(count_as_number(node, line), line)
        case syntax.Call() if function := function_of(node):
            return [_applied(function, [expand(only_argument(node), line.within(function))], node)]
    found = mention(node)
    if found and line.names_variable(found):
        return [of_variable(line.ref(found), node.span, line)]
    if line.dynamic and is_word(node, "t"):
        return [CheckedTerm(node.span, factors=(StepNumber(),))]
    if line.is_pi(node):
        return [CheckedTerm(node.span, math.pi)]
    return [CheckedTerm(node.span, coefficients=(_parameter(node, found, line),))] if found else _list(node, line)


def count_as_number(call: syntax.Call, line: Line) -> syntax.Expression:
    """Return a `count` as a number. In a utility, which is additive, each member has a term of its own."""
    if line.counter:
        return as_number(line.counter(line, call), call.span, line)
    test = aggregate_argument(call)
    if not line.utility or not isinstance(test, syntax.Relation) or is_comparison(test):
        raise unknown_function(call)
    conditions = [own.condition(test) for own in line.each_member(call)]
    ones = [int(state in conditions[0].states) for state in range(line.variable(conditions[0].ref).size)]
    return added([as_number(condition.ref, call.span, line, ones) for condition in conditions], call.span)


def as_number(ref: Ref, span: Span, line: Line, numbers: Sequence[int] = ()) -> syntax.Expression:
    """Return a map from each state of a variable to a number, which by default is that state's own."""
    states = line.variable(ref).states or ("",)  # they may wait for data
    pairs = zip(states, numbers or range(len(states)), strict=True)
    table = syntax.Map(tuple(syntax.Entry(syntax.String(s), syntax.Number(str(n))) for s, n in pairs), span=span)
    return syntax.Index(table, (Resolved(ref.name, ref, span=span),), span=span)


def as_product(parts: Sequence[tuple[str, syntax.Expression]], span: Span, line: Line) -> CheckedTerm:
    """Multiply the parts that `multipliers` yields into one summand, without multiplying out their sums."""
    product = CheckedTerm(span)
    for (sign, node), part in zip(parts, gather(lambda part: expand(part[1], line), parts), strict=True):
        if sign == "/":
            product = _divided(product, part, node, span)
        else:
            product = _times(product, part[0] if len(part) == 1 else _applied("", [part], node), span)
    return product


def multipliers(node: syntax.Expression, sign: str = "*") -> Iterator[tuple[str, syntax.Expression]]:
    """Yield the factors of nested products, each with "*" or "/"."""
    if not isinstance(node, syntax.Product):
        yield sign, node
        return
    if "%" in node.operators:
        hint = "Use it as an index, which gives each state a number of its own: `season[t % 12]`."
        raise error(f"{quoted(node.span)} is a cycle of states, so it cannot be used as a number", node.span, hint)
    for inner, factor in zip(node.operators, node.factors, strict=True):
        yield from multipliers(factor, "*" if inner == sign else "/")


def product_of(coefficients: Sequence[Coefficient]) -> syntax.Expression:
    nodes = tuple(coefficient.node for coefficient in coefficients)
    span = Span(nodes[0].span.source, min(n.span.start for n in nodes), max(n.span.end for n in nodes))
    return nodes[0] if len(nodes) == 1 else syntax.Product(nodes, ("*",) * len(nodes), span=span)


def negated(summands: list[CheckedTerm]) -> list[CheckedTerm]:
    return [summand._replace(scale=-summand.scale) for summand in summands]


def misplaced(node: syntax.Expression) -> Error:
    """Return the error for an expression that is not arithmetic."""
    if isinstance(node, syntax.Call):
        return unknown_function(node)
    if isinstance(node, syntax.Unknown):
        return error("`?` stands only in the value of a parameter", node.span, "Write a name here to learn it.")
    hint = "Write a number, a list, a map, a parameter or a continuous variable."
    if is_condition(node):
        hint += _counting(node.span.text) if any(isinstance(part, WithMembers) for part in syntax.walk(node)) else ""
    return error(f"{quoted(node.span)} cannot stand in a distribution or a utility", node.span, hint)


def _counting(condition: str) -> str:
    return f" To count the members of a plate, write `count({condition})` in place of `sum`."


def _parameter(node: syntax.Expression, found: Mention, line: Line) -> Coefficient:
    timed = (isinstance(index, syntax.Range) or counts_from_t(index) for index in found.indexes)
    numbered = line.dynamic and [type(index) for index in found.indexes] == [syntax.Number]
    if found.component is not None or numbered or (any(timed) and "t" not in line.scope.variables):
        raise line.undefined(found)
    return Coefficient(node, found.name, line.discrete_refs(found.indexes))


def _list(node: syntax.Expression, line: Line) -> list[CheckedTerm]:
    """Expand a list. Each entry that reads a variable becomes a summand of its own, times a list of zeros and ones."""
    if not (parts := split_list(node)):
        raise misplaced(node)
    value, refs = parts[0], line.discrete_refs(parts[1])
    written = list(dict.fromkeys(cell for cell in cells(value) if not isinstance(cell, syntax.Unknown)))
    entries = dict(zip(written, gather(lambda cell: expand(cell, line), written), strict=True))
    varying = [cell for cell in written if any(summand.by_row for summand in entries[cell])]

    def part(chosen: syntax.Expression | None, named: bool = False) -> CheckedTerm:
        kept = masked(value, chosen, varying) if varying else value
        indexed = replace(node, base=kept) if isinstance(node, syntax.Index) else kept
        return CheckedTerm(node.span, coefficients=(Coefficient(indexed, None if named else kept, refs),))

    named = any(not summand.known for cell in written if cell not in varying for summand in entries[cell])
    scaled = (_times(part(cell), s, node.span) for cell in varying for s in _merged(entries[cell], cell))
    return [part(None, named), *scaled]


def of_variable(ref: Ref, span: Span, line: Line) -> CheckedTerm:
    variable = line.variable(ref)
    if variable.counts:
        return _list(as_number(ref, span, line), line)[0]
    if variable.discrete:
        hint = f"Use it as an index, which gives each state a number of its own: `b[{span.text}]`."
        if variable.plates:
            hint += _counting(f"{span.text} = {print_state((variable.states or ('a',))[-1])}")
        if variable.unordered and variable.role is Role.INPUT:
            hint += " It has states because a line indexes by it or tests it."
        raise error(f"`{ref.name}` is discrete, so it cannot be used as a number", span, hint)
    if variable.role is Role.INPUT and (variable.components is None or ref.component is not None):
        return CheckedTerm(span, factors=(ref,))
    return CheckedTerm(span, parent=ref)


def _merged(summands: list[CheckedTerm], node: syntax.Expression) -> list[CheckedTerm]:
    """Merge a sum of numbers and inputs into one summand, and return any other sum as it is."""
    merges = len(summands) > 1 and all(summand.known for summand in summands)
    return [_applied("", [summands], node)] if merges else summands


def _product(node: syntax.Product, line: Line) -> list[CheckedTerm]:
    next(multipliers(node))  # refuses a cycle
    parts = gather(lambda factor: _merged(expand(factor, line), factor), node.factors)
    product = parts[0]
    for sign, factor, part in zip(node.operators[1:], node.factors[1:], parts[1:], strict=True):
        if sign == "/":
            product = [_divided(summand, part, factor, node.span) for summand in product]
            continue
        if (count := len(product) * len(part)) > _MOST_SUMMANDS:
            message = f"this product has {count:,} terms, and the limit is {_MOST_SUMMANDS:,}"
            raise error(message, node.span, "Give one of its sums a variable of its own.")
        product = [_times(left, right, node.span) for left in product for right in part]
    return product


def _divided(summand: CheckedTerm, divisor: list[CheckedTerm], node: syntax.Expression, span: Span) -> CheckedTerm:
    _require_no_parent(divisor, span)
    if not any(part.by_row or part.coefficients for part in divisor):
        number = finite(sum(part.scale for part in divisor), span)
        return summand._replace(span=span, scale=calculate("/", (summand.scale, number), span))
    inverse = syntax.Product((syntax.Number("1", span=node.span), node), ("*", "/"), span=node.span)
    return _times(summand, _applied("/", [[CheckedTerm(span)], divisor], inverse), span)


def _times(left: CheckedTerm, right: CheckedTerm, span: Span) -> CheckedTerm:
    if left.parent and right.parent:
        raise not_linear(span, right.parent)
    later = tuple(c._replace(follows_parent=True) for c in right.coefficients) if left.parent else right.coefficients
    scale = finite(left.scale * right.scale, span)
    return CheckedTerm(
        span, scale, left.coefficients + later, left.parent or right.parent, left.factors + right.factors
    )


def _power(node: syntax.Power, line: Line) -> CheckedTerm:
    base, exponent = expand(node.base, line), expand(node.exponent, line)
    first = base[0]
    is_square = [summand[1:] for summand in exponent] == [CheckedTerm(node.span, 2.0)[1:]]
    if not (is_square and len(base) == 1 and first.coefficients and first.linear and not first.parent):
        return _applied("^", [base, exponent], node)
    (root,) = first.coefficients
    square = root._replace(node=replace(node, base=root.node), squared=True)
    factors = (Operation("^", (balanced("*", first.factors), 2.0)),) if first.factors else ()
    return CheckedTerm(node.span, finite(first.scale * first.scale, node.span), (square,), factors=factors)


def _applied(operator: str, operands: list[list[CheckedTerm]], node: syntax.Expression) -> CheckedTerm:
    """Return the one summand that `node` is: an operator applied to sums or, with no operator, one sum."""
    summands = [summand for operand in operands for summand in operand]
    _require_no_parent(summands, node.span)
    if not all(summand.known for summand in summands):
        return CheckedTerm(node.span, coefficients=(Coefficient(node, by_row=any(s.by_row for s in summands)),))
    values = tuple(_known(operand, node.span) for operand in operands)
    value = operate(operator, values, node.span) if operator else values[0]
    return CheckedTerm(node.span, value) if isinstance(value, float) else CheckedTerm(node.span, factors=(value,))


def _known(summands: list[CheckedTerm], span: Span) -> Expression:
    parts = [balanced("*", (() if s.scale == 1 and s.factors else (s.scale,)) + s.factors) for s in summands]
    numbers = [part for part in parts if isinstance(part, float)]
    return finite(sum(numbers), span) if len(numbers) == len(parts) else balanced("+", parts)


def operate(sign: str, operands: tuple[Expression, ...], span: Span) -> Expression:
    numbers = tuple(operand for operand in operands if isinstance(operand, float))
    return calculate(sign, numbers, span) if len(numbers) == len(operands) else Operation(sign, operands)


def balanced(sign: str, operands: Sequence[Expression]) -> Expression:
    """Join the operands in a balanced tree, since the back ends walk it by recursion."""
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    return Operation(sign, (balanced(sign, operands[:middle]), balanced(sign, operands[middle:])))


def not_linear(span: Span, parent: Ref) -> Error:
    advice = (
        f"If `{parent.name}` is always observed, replace its distribution by `input {parent.name}`. "
        f"Otherwise add a column for {quoted(span)} to the table, and give that the distribution."
    )
    hint = f"Only scalar inputs can be multiplied, divided or transformed. {lag_as_input(parent) or advice}"
    return error(f"{quoted(span)} is not linear", span, hint)


def lag_as_input(parent: Ref) -> str:
    """Say how to make an input of a lag, which leaves the variable its distribution. It is empty if there is no lag."""
    if not parent.lag:
        return ""
    column = f"{parent.name}_lag{parent.lag}"
    return (
        f"If `{parent.name}` is always observed, copy `{parent.name}[t-{parent.lag}]` to a column `{column}` of the "
        f"table, with 0 where it does not exist. Then declare `input {column}`, and write `{column}[t]` here."
    )


def _require_no_parent(summands: Iterable[CheckedTerm], span: Span) -> None:
    for summand in summands:
        if summand.parent:
            raise not_linear(span, summand.parent)
