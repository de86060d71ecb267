"""Applies the statements about parameters: values, constraints such as `clamp` and `tied`, and priors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bndsl_compiler.check.commands import CommandParts
from bndsl_compiler.check.completion import check_order
from bndsl_compiler.check.constants import constant
from bndsl_compiler.check.diagnostics import Diagnostics, already_reported, quoted
from bndsl_compiler.check.hyperparameters import check_no_cycle
from bndsl_compiler.check.mentions import mention, names_in
from bndsl_compiler.check.priors import completes, with_prior
from bndsl_compiler.check.ranges import RULES
from bndsl_compiler.check.shapes import KIND_NAMES, Shapes
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.check.values import ValueReader
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Regularizer, Structure
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

_CONSTRAINTS = ("diag", "spherical", "tied", "ordered", "regularize")


class Settings:
    """Applies the statements to `shapes.parameters`, and gives every parameter an entry in `values`."""

    def __init__(self, tree: syntax.File, shapes: Shapes, read: Container[str], diagnostics: Diagnostics) -> None:
        """`read` holds the parameters that the distributions and utilities read."""
        self.scope, self.parameters, self.diagnostics = shapes.scope, shapes.parameters, diagnostics
        self.values = shapes.values
        self.described: set[str] = set()  # named by a value, a setting or a prior, and so no misspelt variable
        commands = [statement for statement in tree.statements if isinstance(statement, syntax.Command)]
        for command in commands:
            if command.keyword in _CONSTRAINTS:
                with diagnostics.collect():
                    self._constrain(command)
        self._valued = self._assign([s for s in tree.statements if isinstance(s, syntax.Assignment)])
        draws = [command for command in commands if command.keyword == "random"]
        self._drawn = (
            set(self.parameters) if any(not c.arguments for c in draws) else set().union(*map(names_in, draws))
        )
        for command in commands:
            if command.keyword == "clamp":
                with diagnostics.collect():
                    self._clamp(command)
        self._set_priors([s for s in tree.statements if isinstance(s, syntax.Prior)], shapes, read)
        for name, parameter in self.parameters.items():
            if name not in self.values:
                self.values[name] = np.full(parameter.shape, np.nan)

    def fix_unused(self, used: Container[str]) -> None:
        """Fix the parameters that only a reported one reads, since no data informs them."""
        for name, parameter in list(self.parameters.items()):
            if name not in used:
                self._update(parameter, free=np.zeros(parameter.shape, bool))

    @cached_property
    def _speller(self) -> SpellChecker:
        return SpellChecker([name for name, parameter in self.parameters.items() if not parameter.literal])

    def _parameter(self, node: syntax.Expression, what: str) -> Parameter:
        """Return the parameter that a statement speaks of."""
        found = mention(node)
        if found is None:
            raise error(f"{quoted(node.span)} is not the name of a parameter", node.span, "Write its name alone.")
        name = found.name
        self.described.add(name)
        if name in self.scope.variables:
            hint = f"Name one of its parameters. Evidence goes in a step, as in `query | {name} = …`."
            raise error(f"`{name}` is a variable, and only a parameter can have {what}", node.span, hint)
        if line := self.scope.formulas.get(name):
            hint = f"Line {line.span.line} computes it. Give {what} to the parameters that it reads."
            raise error(f"`{name}` is derived, so it cannot have {what}", node.span, hint)
        if name not in self.parameters or self.parameters[name].literal:
            if name in self.scope.in_invalid_lines or name in self.scope.unresolved:
                raise already_reported()
            self.scope.in_invalid_lines.add(name)
            hint = "Use it, or remove it. If it is a variable, define it with `~`, or with `:=` for no noise."
            hint = self._speller.suggest(name, hint)
            raise error(f"`{name}` has {what}, but no line uses it", node.span, hint)
        if not isinstance(node, syntax.Name):
            hint = f"Write `{name}` alone. A value for each state is a map: `{name} = {{a: 0, b: 1}}`."
            raise error(f"a part of `{name}` cannot have {what} of its own", node.span, hint)
        return self.parameters[name]

    def _update(self, parameter: Parameter, **changes: Any) -> None:
        self.parameters[parameter.name] = replace(parameter, **changes)

    def _constrain(self, command: syntax.Command) -> None:
        keyword = command.keyword
        parts = CommandParts.of(command, options=("weight", "entropic") if keyword == "regularize" else ())
        regularizer = _regularizer(parts) if keyword == "regularize" else None
        for node in parts.at_least_one("a parameter"):
            with self.diagnostics.collect():
                parameter = self._parameter(node, "a constraint")
                if keyword == "tied":
                    self._update(parameter, tied=bool(parameter.indexes))
                elif keyword == "ordered":
                    _require_orderable(parameter, node.span)
                    self._update(parameter, ordered=True)
                elif not parameter.kind.is_variance:
                    hint = f"To fix some of its entries, give it a value with `?`: `{parameter.name} = diag([?, ?])`."
                    message = f"`{keyword}` is for a variance, and `{parameter.name}` is {KIND_NAMES[parameter.kind]}"
                    raise error(message, node.span, "Use a `prior` instead." if regularizer else hint)
                elif regularizer and parameter.regularizer:
                    raise error(f"`{parameter.name}` is regularized twice", node.span, "Give both options on one line.")
                elif regularizer:
                    self._update(parameter, regularizer=regularizer)
                elif parameter.own_axes and parameter.structure is not Structure.SPHERICAL:
                    self._update(parameter, structure=Structure(keyword))

    def _assign(self, assignments: list[syntax.Assignment]) -> set[str]:
        lines = defaultdict(list)
        for assignment in assignments:
            with self.diagnostics.collect():
                lines[self._parameter(assignment.target, "a value").name].append(assignment)
        for name, written in lines.items():
            with self.diagnostics.collect():
                self._set_value(self.parameters[name], written)
        return set(lines)

    def _set_value(self, parameter: Parameter, lines: list[syntax.Assignment]) -> None:
        """Set a value. Of two lines, the one with `?` says what is fixed, and the complete one fills it in."""
        name = parameter.name
        reader = value_reader(parameter, self.scope.unordered)._replace(
            default=partial(self.scope.default_entry, parameter)
        )
        values = [reader.read(line.value) for line in lines[:2]]
        for line, value in zip(lines, values, strict=False):
            check_constraints(parameter, value, line.value.span)
        patterns = [value for value in values if np.isnan(value).any()]
        wholes = [value for value in values if not np.isnan(value).any()]
        if len(lines) > 2 or len(patterns) > 1 or (len(wholes) > 1 and wholes[0].size):
            hint = f"It has one on line {lines[0].span.line} too. Keep one of them."
            raise error(f"`{name}` is given a value twice", lines[-1].target.span, hint)
        if patterns and wholes and _differ(patterns[0], wholes[0]):
            hint = f"The two must agree wherever the one with `?` has a number. See line {lines[0].span.line}."
            raise error(f"`{name}` is given a value twice, with different numbers", lines[-1].target.span, hint)
        self.values[name] = (wholes or patterns)[0]
        if patterns:
            self._update(parameter, free=np.asarray(np.isnan(patterns[0])))

    def _clamp(self, command: syntax.Command) -> None:
        for node in CommandParts.of(command).at_least_one("a parameter"):
            with self.diagnostics.collect():
                parameter = self._parameter(node, "a constraint")
                name = parameter.name
                unset = np.isnan(self.values[name]).any() if name in self.values else name not in self._valued
                if unset and name not in self._drawn and name not in self.scope.unresolved:
                    hint = f"Give it a whole value, as in `{name} = 0`, or draw one with `random {name}`."
                    raise error(f"`{name}` is clamped, but has no value to keep", node.span, hint)
                self._update(parameter, free=np.zeros(parameter.shape, bool))

    def _set_priors(self, statements: list[syntax.Prior], shapes: Shapes, read: Container[str]) -> None:
        arguments, earlier = shapes.prior_arguments, defaultdict[str, list[syntax.Prior]](list)
        in_priors = with_sources(self.parameters, arguments.values())
        for statement in sorted(statements, key=lambda line: not line.value.span.text.startswith("LKJ")):
            for node in statement.targets:
                with self.diagnostics.collect():
                    parameter = self._parameter(self._whole(node), "a prior")
                    name = parameter.name
                    if not all(completes(statement, other) for other in earlier[name]):
                        raise error(f"`{name}` is given a prior twice", node.span, "Keep one of them.")
                    earlier[name].append(statement)
                    is_hyperparameter = name in in_priors and name not in read
                    parameter = with_prior(statement, parameter, self.scope.unordered, arguments, is_hyperparameter)
                    check_no_cycle(parameter, self.parameters)
                    self.parameters[name] = parameter

    def _whole(self, node: syntax.Expression) -> syntax.Expression:
        """Return `b` for `b[Q]`, if `Q` is its index."""
        if isinstance(node, syntax.Index) and (parameter := self.parameters.get(node.base.span.text)):
            is_whole = [index.span.text for index in node.indexes] == [axis.variable for axis in parameter.indexes]
            return node.base if is_whole else node
        return node


def value_reader(parameter: Parameter, unordered: Container[str] = ()) -> ValueReader:
    rule = RULES[parameter.kind]
    return ValueReader(
        f"`{parameter.name}`", parameter.indexes, parameter.own_axes, rule, unordered, allow_unknown=True
    )


def _require_orderable(parameter: Parameter, span: Span) -> None:
    name, kind = parameter.name, parameter.kind
    if not parameter.axes:
        hint = f"It orders the entries of a parameter such as `{name}[Z]`."
        raise error(f"`ordered` needs several numbers, and `{name}` is one", span, hint)
    if kind is Kind.PROBABILITIES or (kind is Kind.VARIANCE and parameter.own_axes):
        what = KIND_NAMES[kind] if kind is Kind.PROBABILITIES else "a covariance"
        raise error(
            f"`{name}` is {what}, which cannot be `ordered`", span, "Order a mean, a rate or a scalar variance."
        )


def _regularizer(parts: CommandParts) -> Regularizer:
    weight = constant(parts.options["weight"]) if "weight" in parts.options else 0.0
    if weight < 0:
        raise error("`weight` cannot be negative", parts.options["weight"].span, "Write 0 or more.")
    return Regularizer(weight, parts.flag("entropic"))


def check_constraints(parameter: Parameter, value: Floats, span: Span) -> None:
    name, structure = parameter.name, parameter.structure
    if not value.size:
        return
    if parameter.ordered:
        check_order(parameter, value, span)
    if parameter.tied and not _all_alike(value, value[(0,) * len(parameter.indexes)]):
        hint = "Give every state the same value; one number or one `diag([…])` fills them all."
        raise error(f"`{name}` is tied, but its value differs from state to state", span, hint)
    if structure is Structure.FULL:
        return
    variances = value
    if parameter.kind is Kind.VARIANCE:
        variances = np.diagonal(value, axis1=-2, axis2=-1)
        if (np.abs(np.triu(value, 1)) > 0).any():
            hint = "Write `diag([…])` or one number, or remove the constraint."
            raise error(f"`{name}` is `{structure.value}`, but has entries off the diagonal", span, hint)
    if structure is Structure.SPHERICAL and not _all_alike(variances, variances[..., :1]):
        hint = "Write one number, or use `diag` in place of `spherical`."
        raise error(f"`{name}` is `spherical`, but its variances differ", span, hint)


def _all_alike(values: Floats, first: Floats) -> bool:
    return not _differ(values, first) and bool((np.isnan(values) == np.isnan(first)).all())


def _differ(one: Floats, other: Floats) -> bool:
    """Return whether two numbers differ by more than the last digits. NaN differs from nothing."""
    return bool((np.abs(one / 2 - other / 2) > 1e-12 * np.abs(one)).any())
