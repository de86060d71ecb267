"""Checks the right-hand side of one line, which is a distribution or the terms of a utility."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.check.constants import only_argument
from bndsl_compiler.check.diagnostics import Diagnostics, gather, quoted
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.naming import spread_named
from bndsl_compiler.check.shapes import Shapes, reordered
from bndsl_compiler.check.states import axes_of
from bndsl_compiler.check.success import success_state
from bndsl_compiler.check.sums import CheckedTerm, Coefficient, expand, merged, split_exponentials, squared
from bndsl_compiler.ir.distributions import (
    DISTRIBUTION_WORDS,
    FAMILIES,
    LIKELIHOOD,
    LINEAR_GAUSSIAN,
    Link,
    Signature,
    Support,
)
from bndsl_compiler.ir.network import Argument, Distribution, Expression, Operation, Ref, Term, Variable, ref_label
from bndsl_compiler.ir.parameters import Axis, Kind
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error, outdated
from bndsl_grammar.spans import Edit


class RightSide(NamedTuple):
    line: Line
    shapes: Shapes
    own_axes: tuple[Axis, ...] = ()

    def distribution(self, call: syntax.Call, variable: Variable) -> Distribution:
        word = call.function.text
        family = FAMILIES[name := DISTRIBUTION_WORDS[word]]
        if variable.discrete != (family.support is Support.STATES):
            kind, others = ("discrete", "`Cat` or `Bernoulli`") if variable.discrete else ("continuous", "`N`")
            hint = f"Use {others}, or change the line that makes it {kind}."
            raise error(f"`{variable.name}` is {kind}, so it cannot have `{word}`", call.function.span, hint)
        if family.role is LIKELIHOOD and variable.components:
            message = f"`{variable.name}` is a vector, so it cannot have `{word}`"
            raise error(message, call.function.span, "Give each component a variable of its own.")
        if family.role is LINEAR_GAUSSIAN:
            return self._gaussian(call)
        success, (signature,) = 1, family.arguments
        if signature.constraint is Kind.PROBABILITY:
            success, call = success_state(variable, call), replace(call, keywords=())
        elif not call.arguments and [option.left.span.text for option in call.keywords] == [signature.name]:
            call = replace(call, arguments=(call.keywords[0].right,), keywords=())
        return Distribution(name, (self._argument(only_argument(call), signature),), success)

    def bernoulli(self, node: syntax.Expression, success: int) -> Distribution:
        return Distribution("Bernoulli", (self._probabilities(node, Kind.PROBABILITY),), success)

    def terms(self, node: syntax.Expression) -> tuple[Term, ...]:
        return tuple(gather(self._term, expand(node, self.line)))

    def _argument(self, node: syntax.Expression, signature: Signature) -> Argument:
        if signature.constraint is Kind.POSITIVE:
            return self._positive(node, signature.name)
        for link in signature.links:
            if isinstance(node, syntax.Call) and node.function.text == link.value:
                return Argument(terms=self.terms(only_argument(node)), link=link)
        return self._probabilities(node, signature.constraint)

    def _positive(self, node: syntax.Expression, noun: str) -> Argument:
        """Read a positive parameter or `exp(sum)`, either of which numbers and inputs may multiply."""
        exponent, (summand, *others) = split_exponentials(node, self.line)
        name, coefficient = self.line.name, summand.coefficient
        if others or summand.parent or (coefficient and (exponent or coefficient.squared)):
            hint = "Write one parameter, such as `r[Q]`, or `exp(a + b·x)`. Only numbers and inputs may multiply it."
            if others and not exponent:
                hint = f"A sum may be negative. Write `exp({' '.join(node.span.text.split())})`."
            raise error(f"{quoted(node.span)} cannot be the {noun} of `{name}`", node.span, hint)
        if summand.scale < 0:
            raise error(f"the {noun} of `{name}` cannot be negative", node.span, "Write 0 or more.")
        if exponent:
            terms = tuple(gather(self._term, exponent))
            return Argument(scale=summand.scale, factor=summand.factor, terms=terms, link=Link.LOG)
        if coefficient:
            parameter = self.shapes.use(coefficient, Kind.POSITIVE, (), name)
            return Argument(parameter, coefficient.indexes, summand.scale, summand.factor)
        literal = self.shapes.literal(np.array(summand.scale), Kind.POSITIVE, (), (), name, node.span)
        return Argument(literal, factor=summand.factor)

    def _probabilities(self, node: syntax.Expression, kind: Kind) -> Argument:
        summand, *others = merged(expand(node, self.line), node)
        coefficient = summand.coefficient
        if others or summand.parent or summand.factors or (coefficient and (summand.scale != 1 or coefficient.squared)):
            hint = (
                "Write numbers or one parameter, as in `p[A, B]`. For continuous parents, use `Cat(softmax(b + V·X))`."
            )
            raise error(f"{quoted(node.span)} cannot be used as a probability", node.span, hint)
        coefficient = coefficient or Coefficient(node, (), node.span)
        axes = self.own_axes if kind is Kind.PROBABILITIES else ()
        return Argument(self.shapes.use(coefficient, kind, axes, self.line.name), coefficient.indexes)

    def _gaussian(self, call: syntax.Call) -> Distribution:
        mean, spread, is_std = gaussian_arguments(call)
        diagnostics = Diagnostics()
        with diagnostics.collect(call.span):
            terms = self.terms(mean)
        with diagnostics.collect(call.span):
            noise = self._noise(spread, is_std)
            if not call.keywords:
                self._require_variance(noise, spread)
        diagnostics.raise_any()
        return Distribution.gaussian(terms, noise)

    def _require_variance(self, noise: Argument, node: syntax.Expression) -> None:
        """Refuse a second argument with no keyword, which is a variance, if its name says otherwise."""
        parameter = self.shapes.parameters[noise.parameter]
        names = [] if parameter.literal or parameter.kind is Kind.STD else [parameter.name]
        inputs = list(_multiplied_inputs(noise.factor))
        names += [ref_label(self.line.variable(ref), ref) for ref in inputs if inputs.count(ref) == 1]
        for name in names:
            if spread := spread_named(name):
                text = " ".join(node.span.text.split())
                message = f"the second argument of `N` is a variance, but `{name}` is named like a {spread}"
                hint = f"Write `sd = {text}` for a standard deviation, or `var = {text}` for a variance."
                hint += " A precision is 1 divided by the variance." * (spread == "precision")
                edit = Edit(node.span.start, node.span.start, "var = ")
                raise outdated(message, node.span, hint, "a variance", edit)

    def _term(self, summand: CheckedTerm) -> Term:
        parent, factor, coefficient = summand.parent, summand.factor, summand.coefficient
        if parent is None and isinstance(factor, Ref):
            parent, factor = factor, None
        parent_axes = axes_of(self.line.variable(parent)) if parent and parent.component is None else ()
        if coefficient is None:
            if parent and not self._fits_without_weight(parent_axes, summand):
                return Term(0.0, span=summand.span)
            return Term(summand.scale, None, (), parent, factor, summand.span)
        if coefficient.squared:
            hint = "A coefficient cannot be squared here. If it is a column of the data, declare it with `input`."
            raise error(f"{quoted(summand.span)} is not linear", summand.span, hint)
        axes = self.own_axes + parent_axes
        if coefficient.follows_parent and len(axes) == 2:
            hint = "Write the matrix first, as in `W·X`: it has a row for each entry of the result."
            raise error(f"the matrix {quoted(coefficient.span)} stands after its vector", summand.span, hint)
        name = self.shapes.use(coefficient, Kind.COEFFICIENT, axes, self.line.name)
        return Term(summand.scale, name, coefficient.indexes, parent, factor, summand.span)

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

    def _noise(self, node: syntax.Expression, is_std: bool) -> Argument:
        noun, name = "standard deviation" if is_std else "variance", self.line.name
        summand, *others = merged(expand(node, self.line), node)
        if others or summand.parent:
            hint = "Write one number or parameter, such as `v[Q]`. Numbers and inputs may multiply it."
            raise error(f"{quoted(node.span)} cannot be a {noun}", node.span, hint)
        if summand.scale < 0:
            raise error(f"the {noun} of `{name}` cannot be negative", node.span, "Write 0 or more.")
        if is_std:
            summand = squared(summand, node.span)
        if coefficient := summand.coefficient:
            kind, axes = (Kind.STD, self.own_axes) if coefficient.squared else (Kind.VARIANCE, self.own_axes * 2)
            parameter = self.shapes.use(coefficient, kind, axes, name)
            return Argument(parameter, coefficient.indexes, summand.scale, summand.factor)
        axes = self.own_axes * 2
        shape = self.shapes.reserve(f"the variance of `{name}`", axes, node.span) if axes else ()
        value = np.diag(np.full(shape[0], summand.scale)) if shape else np.array(summand.scale)
        return Argument(self.shapes.literal(value, Kind.VARIANCE, (), axes, name, node.span), factor=summand.factor)


def _multiplied_inputs(factor: Expression | None) -> Iterator[Ref]:
    if isinstance(factor, Ref):
        yield factor
    elif isinstance(factor, Operation) and factor.operator == "*":
        for operand in factor.operands:
            yield from _multiplied_inputs(operand)


def gaussian_arguments(call: syntax.Call) -> tuple[syntax.Expression, syntax.Expression, bool]:
    """Return the mean, the spread, and whether the spread is a standard deviation."""
    family = call.function.text
    hint = f"Write `{family}(0, sd = 2)` for a standard deviation, or `{family}(0, var = 4)` for a variance."
    match call.arguments, call.keywords:
        case (mean, variance), () if family == "N":
            return mean, variance, False
        case (_, spread), ():
            message = "`Normal` needs `sd =` or `var =`, since readers take its second argument either way"
            raise error(message, spread.span, hint)
        case (mean,), (syntax.Relation(syntax.Name("sd" | "var" as keyword), _, spread),):
            return mean, spread, keyword == "sd"
        case (_,), (option,):
            raise error(f"{quoted(option.left.span)} is not an option of `{family}`", option.left.span, hint)
    raise error(f"`{family}` takes a mean, and one variance or standard deviation", call.span, hint)
