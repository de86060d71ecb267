"""Checks the right-hand side of one line, which is a distribution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from bndsl_compiler.check.constants import finite, function_of, only_argument
from bndsl_compiler.check.diagnostics import Diagnostics, gather, quoted
from bndsl_compiler.check.formulas import parameter_of
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.mentions import mention
from bndsl_compiler.check.naming import spread_named
from bndsl_compiler.check.products import Products
from bndsl_compiler.check.shapes import Axes, Shapes
from bndsl_compiler.check.signatures import gaussian_arguments, matched_arguments
from bndsl_compiler.check.splitting import split_by_indexes
from bndsl_compiler.check.success import success_state
from bndsl_compiler.check.sums import (
    CheckedTerm,
    Coefficient,
    as_product,
    balanced,
    expand,
    lag_as_input,
    multipliers,
    negated,
    product_of,
)
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, Link, Signature, Support
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Condition,
    Distribution,
    Expression,
    Operation,
    Ref,
    Term,
    Variable,
    ref_label,
)
from bndsl_compiler.ir.parameters import Axis, Kind
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error, outdated
from bndsl_grammar.spans import Edit

_NOT_NEGATIVE = (Support.COUNT, Support.POSITIVE, Support.NON_NEGATIVE, Support.UNIT)
_FITTING_SUPPORTS = {Kind.PROBABILITY: (Support.UNIT,), Kind.POSITIVE: _NOT_NEGATIVE, Kind.VARIANCE: _NOT_NEGATIVE}


class RightSide:
    def __init__(self, line: Line, shapes: Shapes, own_axes: Axes = ()) -> None:
        self.line, self.shapes, self.own_axes = line, shapes, own_axes
        self.products = Products(line, shapes, own_axes)

    def distribution(self, call: syntax.Call, variable: Variable, censored: bool = False) -> Distribution:
        word = call.function.text
        family = FAMILIES[name := DISTRIBUTION_WORDS[word]]
        if variable.discrete != (family.support is Support.STATES):
            kind, others = ("discrete", "`Cat` or `Bernoulli`") if variable.discrete else ("continuous", "`N`")
            hint = f"Use {others}, or change the line that makes it {kind}."
            raise error(f"`{variable.name}` is {kind}, so it cannot have `{word}`", call.function.span, hint)
        if variable.components and (name != "N" or censored):
            message = f"`{variable.name}` is a vector, so it cannot {'be censored' if censored else f'have `{word}`'}"
            raise error(message, call.function.span, "Give each component a variable of its own.")
        if name in ("N", "LogNormal"):
            return self._gaussian(call, "Normal" if censored and name == "N" else name)
        success = 1
        if name == "Bernoulli":
            success, call = success_state(variable, call), replace(call, keywords=())
        name, nodes = matched_arguments(call)
        pairs = zip(nodes, FAMILIES[name].arguments, strict=True)
        distribution = Distribution(name, tuple(gather(lambda pair: self._argument(*pair, variable), pairs)), success)
        if name == "Uniform":
            _check_bounds(distribution, call)
        return distribution

    def bernoulli(self, node: syntax.Expression, success: int) -> Distribution:
        return Distribution("Bernoulli", (self._constrained(node, FAMILIES["Bernoulli"].arguments[0]),), success)

    def exactly(self, node: syntax.Expression) -> Distribution:
        """Return the distribution of a variable that is this sum, with no noise."""
        return Distribution.gaussian(self.products.terms(node), self._noise(syntax.Number("0", span=node.span), False))

    def cases(self, distribution: Distribution, guard: tuple[Condition, ...] = ()) -> list[Case]:
        """Return one case, or one for each state of the variables that index a parameter within a factor."""
        return split_by_indexes(distribution, guard, self.products.factors.refs, self.line)

    def _argument(self, node: syntax.Expression, signature: Signature, variable: Variable) -> Argument:
        if signature.name == "cuts":
            return self._cuts(node, variable)
        if signature.name == "trials":
            return self._trials(node)
        if signature.constraint is Kind.COEFFICIENT:
            return self._linked(node, signature) or Argument(terms=self.products.terms(node))
        if isinstance(node, syntax.Call) and node.function.text == "softmax" and Link.SOFTMAX in signature.links:
            return Argument(terms=self.products.terms(only_argument(node)), link=Link.SOFTMAX)
        argument = self._constrained(node, signature)
        if not variable.discrete and (not variable.is_count or signature.name == "shape"):
            self._require_interior(argument, node, signature)
        return argument

    def _require_interior(self, argument: Argument, node: syntax.Expression, signature: Signature) -> None:
        """Refuse a number at the end of its range, where only a state or a count still has a distribution."""
        what, written = (
            f"the {signature.name} of `{self.line.name}`",
            self.shapes.values.get(argument.parameter, np.nan),
        )
        if not argument.scale or not np.all(written):
            raise error(f"{what} cannot be 0", node.span, "Write a number above 0.")
        if signature.constraint is Kind.PROBABILITY and argument.factor is None and np.any(written == 1):
            raise error(f"{what} cannot be 1", node.span, "Write a number below 1.")

    def _of_variable(self, node: syntax.Expression, signature: Signature) -> Argument | None:
        """Read a multiple of a variable whose own distribution keeps it in range, such as `years·r` for a Gamma `r`."""
        parts, variables = list(multipliers(node)), self.line.scope.variables
        named = (variables.get(found.name) for sign, part in parts if sign == "*" and (found := mention(part)))
        supports = _FITTING_SUPPORTS.get(signature.constraint, ())
        if self.own_axes or not any(variable and variable.support in supports for variable in named):
            return None
        whole = as_product(parts, node.span, self.line)
        self._check_multiplier(whole._replace(parent=None), node, signature)
        factor = self.products.factor(whole, whole.coefficients, Kind.POSITIVE)
        return Argument(terms=(Term(whole.scale, None, (), whole.parent, factor, node.span),))

    def _linked(self, node: syntax.Expression, signature: Signature, of_variables: bool = False) -> Argument | None:
        """Read a product such as `years·exp(a + b·x)`. With `of_variables`, a link of inputs alone does not count."""
        parts = list(multipliers(node))
        sums = self._sums_by_link(parts, signature)
        with_parents = [link for link in sums if any(s.parent for summands in sums[link].values() for s in summands)]
        link = next(iter(with_parents if with_parents or of_variables else sums), None)
        if link is None:
            return None
        if self.own_axes:
            hint = "Give each component a variable of its own."
            raise error(f"`{self.line.name}` is a vector, so it cannot have a link of a variable", node.span, hint)
        rest = as_product([part for at, part in enumerate(parts) if at not in sums[link]], node.span, self.line)
        self._check_multiplier(rest, node, signature)
        kind = Kind.COEFFICIENT if signature.constraint is Kind.COEFFICIENT else Kind.POSITIVE
        terms = tuple(gather(self.products.term, chain(*sums[link].values())))
        factor = self.products.factor(rest, rest.coefficients, kind)
        return Argument(scale=rest.scale, factor=factor, terms=terms, link=link)

    def _sums_by_link(
        self, parts: Sequence[tuple[str, syntax.Expression]], signature: Signature
    ) -> dict[Link, dict[int, list[CheckedTerm]]]:
        """Return the sums under each link, by their place in a product. Only those under `exp` can be added up."""
        sums: dict[Link, dict[int, list[CheckedTerm]]] = {}
        for place, (sign, part) in enumerate(parts):
            link = next((link for link in signature.links if link.value and link.value == function_of(part)), None)
            if link and isinstance(part, syntax.Call) and (link is Link.LOG or (sign == "*" and link not in sums)):
                summands = expand(only_argument(part), self.line)
                if not all(summand.known for summand in summands):
                    sums.setdefault(link, {})[place] = summands if sign == "*" else negated(summands)
        return sums

    def _constrained(self, node: syntax.Expression, signature: Signature) -> Argument:
        """Read an argument that must be positive, or be one or several probabilities."""
        if by_row := self._of_variable(node, signature) or self._linked(node, signature):
            return by_row
        kind, summands = signature.constraint, expand(node, self.line)
        weighted = [summand for summand in summands if summand.coefficients]
        is_predictor = isinstance(node, syntax.Sum) and all(summand.linear for summand in summands)
        is_predictor &= kind is not Kind.PROBABILITIES  # a mixture of tables
        if any(summand.parent for summand in summands) or (
            is_predictor and (len(weighted) > 1 or any(summand.factors for summand in weighted))
        ):
            raise self._needs_a_link(node, signature)
        whole = self._whole(node, summands)
        if kind is Kind.PROBABILITIES and whole.by_row:
            raise self._needs_a_link(node, signature)
        if kind.is_probability and not whole.by_row and (whole.scale != 1 or not whole.coefficients):
            written = Coefficient(node, None if whole.coefficients else node)  # a table has no scale
            return Argument(*parameter_of(written, kind, self.own_axes, self.line, self.shapes))
        self._check_multiplier(whole, node, signature)
        if kind is Kind.PROBABILITY and not whole.fixed:
            one = self.shapes.literal(np.array(1.0), kind, (), (), self.line.name, node.span)
            return Argument(one, (), whole.scale, self.products.factor(whole, whole.varying, kind))
        return self.products.scaled(whole, kind, self.own_axes)

    def _whole(self, node: syntax.Expression, summands: list[CheckedTerm]) -> CheckedTerm:
        return summands[0] if len(summands) == 1 else as_product(list(multipliers(node)), node.span, self.line)

    def _check_multiplier(self, whole: CheckedTerm, node: syntax.Expression, signature: Signature) -> None:
        if whole.parent:
            raise self._needs_a_link(node, signature)
        if whole.scale < 0 and signature.constraint is not Kind.COEFFICIENT:
            message = f"the {signature.name} of `{self.line.name}` cannot be negative"
            raise error(message, node.span, "Write 0 or more.")

    def _needs_a_link(self, node: syntax.Expression, signature: Signature) -> Error:
        kind, text = signature.constraint, " ".join(node.span.text.split())
        if kind is Kind.PROBABILITIES:
            hint = "Write numbers or parameters, as in `p[A, B]`. For continuous parents, use `Cat(softmax(b + V·X))`."
        elif any(function_of(part) for _, part in multipliers(node)):
            hint = "Only numbers, parameters and inputs may multiply a link. Put the variable inside it."
        elif kind is Kind.PROBABILITY:
            hint = f"It may lie outside 0 to 1. Write `logistic({text})` or `Phi({text})`."
        else:
            hint = f"It may be negative. Write `exp({text})`."
            if isinstance(node, syntax.Sum):
                hint = f"It may be negative. For effects that multiply, write `exp({text})`. {self._as_a_sum(node)}"
        role = "used as a probability" if kind.is_probability else f"the {signature.name} of `{self.line.name}`"
        return error(f"{quoted(node.span)} cannot be {role}", node.span, hint)

    def _as_a_sum(self, node: syntax.Sum) -> str:
        """Say how to keep the model in which the effects add up."""
        parents = [summand.parent for summand in expand(node, self.line) if summand.parent]
        hint = "For effects that add, keep each term positive, as in `exp(a) + exp(b)·x`"
        return f"{hint}, where `x` must be an input. {lag_as_input(parents[0])}".strip() if parents else f"{hint}."

    def _trials(self, node: syntax.Expression) -> Argument:
        summands = expand(node, self.line)
        number = 0.0 if any(summand.by_row for summand in summands) else sum(summand.scale for summand in summands)
        unknown = any(s.coefficients or (s.parent and not self.line.variable(s.parent).is_count) for s in summands)
        if unknown or number < 0 or number % 1:
            hint = "Write a whole number, an input or a count. If it is a column of the data, declare it with `input`."
            raise error(f"{quoted(node.span)} cannot be the number of trials of `{self.line.name}`", node.span, hint)
        return Argument(terms=tuple(map(self.products.term, summands)))

    def _cuts(self, node: syntax.Expression, variable: Variable) -> Argument:
        name, states = variable.name, variable.states or ()
        if len(states) == 1 or (variable.unordered and not all(state.lstrip("+-").isdecimal() for state in states)):
            hint = f"Declare them from the lowest to the highest, as in `{name} : {{low, medium, high}}`."
            raise error(f"`Ordinal` needs two or more states of `{name}`, in a known order", hint=hint)
        (first, *others), axis = expand(node, self.line), Axis(name, tuple(map("|".join, pairwise(states))))
        if any(summand.by_row for summand in (first, *others)):
            hint = "Write a parameter, a list, or arithmetic on them. Variables belong in the first argument."
            raise error(f"{quoted(node.span)} cannot be the cuts of `{name}`", node.span, hint)
        if not others and not first.coefficients:
            written = Coefficient(node, node)
        elif not others and first.scale == 1 and first.linear:
            written = first.coefficients[0]
        else:
            written = Coefficient(node)
        cuts, indexes = parameter_of(written, Kind.COEFFICIENT, (axis,), self.line, self.shapes)
        self.shapes.parameters[cuts] = replace(self.shapes.parameters[cuts], ordered=True)
        return Argument(cuts, indexes)

    def _gaussian(self, call: syntax.Call, family: str) -> Distribution:
        mean, spread, is_std = gaussian_arguments(call)
        signatures = FAMILIES["Normal"].arguments
        diagnostics = Diagnostics()
        with diagnostics.collect(call.span):
            centre = self._linked(mean, signatures[0], family == "N") or Argument(terms=self.products.terms(mean))
        with diagnostics.collect(call.span):
            if linked := self._of_variable(spread, signatures[1]) or self._linked(spread, signatures[1], family == "N"):
                noise = _squared(linked, spread) if is_std else linked
            else:
                noise = self._noise(spread, is_std)
            if not call.keywords and not linked:
                self._require_variance(noise, spread)
        diagnostics.raise_any()
        has_link = noise.terms or centre.link is not Link.IDENTITY
        return Distribution("Normal" if family == "N" and has_link else family, (centre, noise))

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

    def _noise(self, node: syntax.Expression, is_std: bool) -> Argument:
        signature = Signature("standard deviation" if is_std else "variance", Kind.VARIANCE)
        summands = expand(node, self.line)
        if any(summand.parent for summand in summands):
            raise self._needs_a_link(node, signature)
        whole, square = self._whole(node, summands), self.own_axes * 2
        self._check_multiplier(whole, node, signature)
        if is_std and whole.fixed:
            return _squared(self.products.scaled(whole, Kind.STD, self.own_axes), node)
        if is_std:
            std = _squared(
                Argument(scale=whole.scale, factor=self.products.factor(whole, whole.varying, Kind.STD)), node
            )
            return Argument(self.products.number(std.scale, Kind.VARIANCE, square, whole), factor=std.factor)
        shape = self.products.factors.shape(product_of(whole.varying)) if square and whole.varying else ()
        if shape or (shape is None and not whole.fixed):
            matrix = self.products.factors.lower(product_of(whole.coefficients), square, Kind.VARIANCE)
            identity = self.products.number(1.0, Kind.VARIANCE, square, whole)
            return Argument(identity, (), whole.scale, balanced("*", (*whole.factors, matrix)))
        if [coefficient.squared for coefficient in whole.fixed] == [True]:
            root = parameter_of(whole.fixed[0], Kind.STD, self.own_axes, self.line, self.shapes)
            return Argument(*root, whole.scale, self.products.factor(whole, whole.varying, Kind.VARIANCE))
        return self.products.scaled(whole, Kind.VARIANCE, square)


def _squared(std: Argument, node: syntax.Expression) -> Argument:
    """Turn a standard deviation into a variance. A `Kind.STD` parameter is squared by the engines."""
    if std.terms and std.link is not Link.LOG:
        hint = "Write it as `exp` of a sum, or use `var =`."
        raise error(f"{quoted(node.span)} cannot be a standard deviation", node.span, hint)
    terms = tuple(replace(term, scale=2 * term.scale) for term in std.terms)
    factor = None if std.factor is None else Operation("^", (std.factor, 2.0))
    return replace(std, scale=finite(std.scale * std.scale, node.span), factor=factor, terms=terms)


def _check_bounds(uniform: Distribution, call: syntax.Call) -> None:
    if all(not term.coefficient and not term.parent and term.factor is None for term in uniform.terms):
        low, high = (sum(term.scale for term in argument.terms) for argument in uniform.arguments)
        if low >= high:
            raise error(f"`Uniform` cannot run from {low:g} to {high:g}", call.span, "Write the lower bound first.")


def _multiplied_inputs(factor: Expression | None) -> Iterator[Ref]:
    if isinstance(factor, Ref):
        yield factor
    elif isinstance(factor, Operation) and factor.operator == "*":
        for operand in factor.operands:
            yield from _multiplied_inputs(operand)
