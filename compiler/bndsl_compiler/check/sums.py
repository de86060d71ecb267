"""Expands an expression into summands, each linear in one parameter and in one variable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bndsl_compiler.check.constants import FUNCTIONS, calculate, constant, finite, only_argument, unknown_function
from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.mentions import Mention, counts_from_t, is_word, mention
from bndsl_compiler.ir.network import Expression, Operation, Ref, Role, StepNumber
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Span

_MOST_SUMMANDS = 100_000


class Coefficient(NamedTuple):
    """A parameter's name, or a list or map written in place, with its indexes."""

    value: str | syntax.Expression
    indexes: tuple[Ref, ...]
    span: Span
    squared: bool = False
    follows_parent: bool = False  # written `X·W`


class CheckedTerm(NamedTuple):
    span: Span
    scale: float = 1.0
    coefficient: Coefficient | None = None
    parent: Ref | None = None  # never a scalar input: that is a factor
    factors: tuple[Expression, ...] = ()

    @property
    def known(self) -> bool:
        return self.coefficient is None and self.parent is None

    @property
    def factor(self) -> Expression | None:
        return _balanced("*", self.factors) if self.factors else None


def expand(node: syntax.Expression, line: Line) -> list[CheckedTerm]:
    match node:
        case syntax.Number():
            return [CheckedTerm(node.span, constant(node))]
        case syntax.Negative(operand):
            return _negated(expand(operand, line))
        case syntax.Sum(terms, signs):
            parts = zip(signs, gather(lambda term: expand(term, line), terms), strict=True)
            return [summand for sign, part in parts for summand in (_negated(part) if sign == "-" else part)]
        case syntax.Product():
            return _product(node, line)
        case syntax.Power():
            return [_power(node, line)]
        case syntax.Call(syntax.Name("sum")):
            return [_of_variable(ref, node.span, line) for ref in line.summed_refs(only_argument(node))]
        case syntax.Call(function) if function.text in FUNCTIONS:
            argument = _known(expand(only_argument(node), line), node)
            return [_of_known(_operate(function.text, (argument,), node.span), node.span)]
    found = mention(node)
    if found and line.names_variable(found):
        return [_of_variable(line.ref(found), node.span, line)]
    if line.dynamic and is_word(node, "t"):
        return [CheckedTerm(node.span, factors=(StepNumber(),))]
    return [CheckedTerm(node.span, coefficient=_parameter(found, line) if found else _literal(node, line))]


def split_exponentials(node: syntax.Expression, line: Line) -> tuple[list[CheckedTerm], list[CheckedTerm]]:
    """Split a product such as `years·exp(a + b·x)` into the exponent's summands and those of the other factors.

    An exponential of numbers and inputs alone stays among the other factors.
    """
    exponent: list[CheckedTerm] = []
    others: list[tuple[str, syntax.Expression]] = [("*", syntax.Number("1", span=node.span))]
    for operator, factor in _factors(node):
        if isinstance(factor, syntax.Call) and factor.function.text == "exp":
            summands = expand(only_argument(factor), line)
            if not all(summand.known for summand in summands):
                exponent += summands if operator == "*" else _negated(summands)
                continue
        others.append((operator, factor))
    operators, factors = zip(*others, strict=True)
    return exponent, _product(syntax.Product(factors, operators, span=node.span), line)


def _factors(node: syntax.Expression, operator: str = "*") -> Iterator[tuple[str, syntax.Expression]]:
    if not isinstance(node, syntax.Product):
        yield operator, node
        return
    for inner, factor in zip(node.operators, node.factors, strict=True):
        yield from _factors(factor, "*" if inner == operator else "/")


def squared(summand: CheckedTerm, span: Span) -> CheckedTerm:
    coefficient = summand.coefficient
    if summand.parent or (coefficient and coefficient.squared):
        raise _not_linear(span)
    factor = summand.factor
    return CheckedTerm(
        span,
        finite(summand.scale * summand.scale, span),
        coefficient and coefficient._replace(squared=True),
        factors=() if factor is None else (Operation("^", (factor, 2.0)),),
    )


def merged(summands: list[CheckedTerm], node: syntax.Expression) -> list[CheckedTerm]:
    """Merge a sum of numbers and inputs into one summand, and return any other sum as it is."""
    if len(summands) > 1 and all(summand.known for summand in summands):
        return [_of_known(_known(summands, node), node.span)]
    return summands


def _parameter(found: Mention, line: Line) -> Coefficient:
    timed = (isinstance(index, syntax.Range) or counts_from_t(index) for index in found.indexes)
    numbered = line.dynamic and [type(index) for index in found.indexes] == [syntax.Number]
    if found.component is not None or numbered or (any(timed) and "t" not in line.scope.variables):
        raise line.undefined(found)
    return Coefficient(found.name, line.discrete_refs(found.indexes), found.span)


def _literal(node: syntax.Expression, line: Line) -> Coefficient:
    value, indexes = (node.base, node.indexes) if isinstance(node, syntax.Index) else (node, ())
    match value:
        case syntax.List() | syntax.NumberList() | syntax.Map() | syntax.Call(syntax.Name("diag")):
            return Coefficient(value, line.discrete_refs(indexes), node.span)
        case syntax.Call():
            raise unknown_function(value)
        case syntax.Unknown():
            raise error("`?` stands only in the value of a parameter", node.span, "Write a name here to learn it.")
    hint = "Write a number, a list, a map, a parameter or a continuous variable."
    raise error(f"{quoted(node.span)} cannot stand in a distribution or a utility", node.span, hint)


def _of_variable(ref: Ref, span: Span, line: Line) -> CheckedTerm:
    variable = line.variable(ref)
    if variable.discrete:
        hint = f"Use it as an index, which gives each state a number of its own: `b[{span.text}]`."
        raise error(f"`{ref.name}` is discrete, so it cannot be used as a number", span, hint)
    if variable.role is Role.INPUT and (variable.components is None or ref.component is not None):
        return CheckedTerm(span, factors=(ref,))
    return CheckedTerm(span, parent=ref)


def _of_known(known: Expression, span: Span) -> CheckedTerm:
    return CheckedTerm(span, known) if isinstance(known, float) else CheckedTerm(span, factors=(known,))


def _negated(summands: list[CheckedTerm]) -> list[CheckedTerm]:
    return [summand._replace(scale=-summand.scale) for summand in summands]


def _product(node: syntax.Product, line: Line) -> list[CheckedTerm]:
    parts = gather(lambda factor: merged(expand(factor, line), factor), node.factors)
    product = parts[0]
    for sign, part in zip(node.operators[1:], parts[1:], strict=True):
        if sign == "/":
            product = [_divided(summand, _known(part, node), node.span) for summand in product]
            continue
        if (count := len(product) * len(part)) > _MOST_SUMMANDS:
            message = f"this product has {count:,} terms, and the limit is {_MOST_SUMMANDS:,}"
            raise error(message, node.span, "Give one of its sums a variable of its own.")
        product = [_times(left, right, node.span, line) for left in product for right in part]
    return product


def _divided(summand: CheckedTerm, divisor: Expression, span: Span) -> CheckedTerm:
    if isinstance(divisor, float):
        return summand._replace(span=span, scale=calculate("/", (summand.scale, divisor), span))
    return summand._replace(span=span, factors=(*summand.factors, Operation("/", (1.0, divisor))))


def _times(left: CheckedTerm, right: CheckedTerm, span: Span, line: Line) -> CheckedTerm:
    if left.coefficient and right.coefficient:
        raise _two_coefficients(left.coefficient, right.coefficient, line)
    if left.parent and right.parent:
        raise _not_linear(span)
    coefficient = left.coefficient or right.coefficient
    if left.parent and right.coefficient:
        coefficient = right.coefficient._replace(follows_parent=True)
    scale = finite(left.scale * right.scale, span)
    return CheckedTerm(span, scale, coefficient, left.parent or right.parent, left.factors + right.factors)


def _two_coefficients(left: Coefficient, right: Coefficient, line: Line) -> Error:
    suspects = [(c.value, c.span) for c in (right, left) if isinstance(c.value, str) and not c.indexes]
    if not suspects:
        message = f"{quoted(left.span)} and {quoted(right.span)} are both coefficients, so their product is not linear"
        return error(message, right.span, "A term has one coefficient. Give the product a name of its own.")
    name, span = next((suspect for suspect in suspects if line.scope.spell_checker.nearest(suspect[0])), suspects[0])
    hint = f"A term has one coefficient. If `{name}` is a column of the data, add `input {name}`."
    both = "parameters" if isinstance(left.value, str) and isinstance(right.value, str) else "coefficients"
    message = f"{quoted(left.span)} and {quoted(right.span)} are both {both}, and a term cannot multiply two"
    return error(message, span, line.scope.suggest(name, hint))


def _power(node: syntax.Power, line: Line) -> CheckedTerm:
    base, exponent = expand(node.base, line), _known(expand(node.exponent, line), node)
    if exponent == 2.0 and len(base) == 1 and base[0].coefficient:
        return squared(base[0], node.span)
    return _of_known(_operate("^", (_known(base, node), exponent), node.span), node.span)


def _known(summands: list[CheckedTerm], node: syntax.Expression) -> Expression:
    """Return the summands as one scalar that is known in each row."""
    parts: list[Expression] = []
    for summand in summands:
        if summand.coefficient:
            name = summand.coefficient.span.text
            hint = f"Only numbers and inputs can stand there. If `{name}` is a column of the data, add `input {name}`."
            hint = "For the circle's constant, write 3.141592653589793." if name in ("pi", "π") else hint
            message = f"{quoted(node.span)} is not linear in the coefficient {quoted(summand.coefficient.span)}"
            raise error(message, summand.coefficient.span, hint)
        if summand.parent:
            raise _not_linear(node.span)
        scale = () if summand.scale == 1 and summand.factors else (summand.scale,)
        parts.append(_balanced("*", scale + summand.factors))
    numbers = [part for part in parts if isinstance(part, float)]
    return finite(sum(numbers), node.span) if len(numbers) == len(parts) else _balanced("+", parts)


def _operate(sign: str, operands: tuple[Expression, ...], span: Span) -> Expression:
    numbers = tuple(operand for operand in operands if isinstance(operand, float))
    return calculate(sign, numbers, span) if len(numbers) == len(operands) else Operation(sign, operands)


def _balanced(sign: str, operands: Sequence[Expression]) -> Expression:
    """Join the operands in a balanced tree, since the back ends walk it by recursion."""
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    return Operation(sign, (_balanced(sign, operands[:middle]), _balanced(sign, operands[middle:])))


def _not_linear(span: Span) -> Error:
    hint = "A term is a coefficient times one variable. Only scalar inputs can be multiplied, divided or transformed."
    return error(f"{quoted(span)} is not linear", span, hint)
