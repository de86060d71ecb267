"""Lowers the summands of an expression to the terms of a sum, or to a scaled parameter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.formulas import Formula, parameter_of
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.shapes import Axes, Shapes, reordered
from bndsl_compiler.check.states import axes_of
from bndsl_compiler.check.sums import (
    CheckedTerm,
    Coefficient,
    balanced,
    expand,
    product_of,
)
from bndsl_compiler.ir.network import (
    Argument,
    Expression,
    Ref,
    Term,
)
from bndsl_compiler.ir.parameters import Axis, Kind
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error


class Products:
    """For a line whose value has `own_axes`. `factors` lowers the arithmetic that mixes parameters and inputs."""

    def __init__(self, line: Line, shapes: Shapes, own_axes: Axes = ()) -> None:
        self.line, self.shapes, self.own_axes = line, shapes, own_axes
        self.factors = Formula(line, shapes)

    def terms(self, node: syntax.Expression) -> tuple[Term, ...]:
        return tuple(gather(self.term, expand(node, self.line)))

    def term(self, summand: CheckedTerm) -> Term:
        fixed, parent, factor = summand.fixed, summand.parent, self.factor(summand, summand.varying, Kind.COEFFICIENT)
        if parent is None and isinstance(factor, Ref):
            parent, factor = factor, None
        parent_axes = axes_of(self.line.variable(parent)) if parent and parent.component is None else ()
        if not fixed:
            if parent and not self._fits_without_weight(parent_axes, summand):
                return Term(0.0, span=summand.span)
            return Term(summand.scale, None, (), parent, factor, summand.span)
        axes = self.own_axes + parent_axes
        for late in (c for c in fixed if c.follows_parent and len(axes) == 2):
            if (late.plain and len(fixed) == 1) or self.factors.shape(late.node):
                hint = "Write the matrix first, as in `W·X`: it has a row for each entry of the result."
                raise error(f"the matrix {quoted(late.span)} stands after its vector", summand.span, hint)
        name, indexes = self._parameter(fixed, Kind.COEFFICIENT, axes)
        return Term(summand.scale, name, indexes, parent, factor, summand.span)

    def _fits_without_weight(self, parent_axes: tuple[Axis, ...], summand: CheckedTerm) -> bool:
        """Return whether the identity can be the weight. If it cannot, anything but 0 times the parent is an error."""
        size, parent_size = (len(axes[0].labels) if axes else 1 for axes in (self.own_axes, parent_axes))
        name, span = self.line.name, summand.span
        if self.own_axes and parent_axes and reordered(self.own_axes[0], parent_axes[0]):
            message = f"`{name}` and `{parent_axes[0].variable}` have the same components in different orders"
            raise error(message, span, "Declare them in one order, or write the matrix that maps one to the other.")
        if size and size != parent_size and summand.scale != 0:
            message = f"{quoted(span)} has {counted(parent_size, 'entry', 'entries')}, but `{name}` needs {size:,}"
            hint = "Declare both with one size, as in `real[2]`, or multiply by a parameter or a list of weights."
            raise error(message, span, hint)
        return size == parent_size

    def scaled(self, whole: CheckedTerm, kind: Kind, axes: Axes) -> Argument:
        """Return a product as scale · factor · parameter. With no parameter, the scale becomes a literal."""
        factor = self.factor(whole, whole.varying, kind)
        if whole.fixed:
            return Argument(*self._parameter(whole.fixed, kind, axes), whole.scale, factor)
        return Argument(self.number(whole.scale, kind, axes, whole), factor=factor)

    def number(self, number: float, kind: Kind, axes: Axes, whole: CheckedTerm) -> str:
        name = self.line.name
        shape = self.shapes.reserve(f"the variance of `{name}`", axes, whole.span) if axes else ()
        value = np.diag(np.full(shape[0], number)) if shape else np.array(number)
        return self.shapes.literal(value, kind, (), axes, name, whole.span)

    def _parameter(self, coefficients: Sequence[Coefficient], kind: Kind, axes: Axes) -> tuple[str, tuple[Ref, ...]]:
        first, *others = coefficients
        whole = first if first.plain and not others else Coefficient(product_of(coefficients))
        return parameter_of(whole, kind, axes, self.line, self.shapes)

    def factor(self, summand: CheckedTerm, coefficients: Sequence[Coefficient], kind: Kind) -> Expression | None:
        """Return the product of a summand's inputs and these of its coefficients."""
        lowered = (self.factors.lower(product_of(coefficients), (), kind),) if coefficients else ()
        return balanced("*", parts) if (parts := summand.factors + lowered) else None
