"""Lowers the arguments of priors that read parameters to derived parameters, and so declares the hyperparameters."""

from __future__ import annotations

from contextlib import suppress

from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.formulas import Formula
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.mentions import mention, names_in
from bndsl_compiler.check.priors import reads_parameters, written_prior
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.check.values import Nested, nested_sizes
from bndsl_compiler.ir.network import Operation, Ref
from bndsl_compiler.ir.parameters import Kind, Parameter
from bndsl_compiler.ir.priors import hyperparameters, is_covariance, with_hyperparameters
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error


def declare_hyperparameters(tree: syntax.File, shapes: Shapes, diagnostics: Diagnostics) -> None:
    """Fill `shapes.prior_arguments`. A prior waits until a distribution or another prior has used its parameter."""
    lines = [s for s in tree.statements if isinstance(s, syntax.Prior) and reads_parameters(s.value)]
    pending = [(found.name, line) for line in lines for found in map(mention, line.targets) if found]
    while ready := [pair for pair in pending if pair[0] in shapes.parameters]:
        pending = [pair for pair in pending if pair[0] not in shapes.parameters]
        for name, line in ready:
            with suppress(Error):  # `Settings` reports a call that is wrong
                written = written_prior(line.value)
                for place, (node, kind) in enumerate(written.arguments):
                    with diagnostics.collect():
                        if reads_parameters(node) and shapes.parameters[name].formula is None:
                            derived = _lowered(shapes.parameters[name], written.family, place, node, kind, shapes)
                            shapes.prior_arguments[name, node.span.start] = derived
    for line in lines:  # these may have had no chance to be declared
        shapes.scope.in_invalid_lines |= names_in(line.value) - shapes.parameters.keys()


def _lowered(parameter: Parameter, family: str, place: int, node: syntax.Expression, kind: Kind, shapes: Shapes) -> str:
    scope, name, span = shapes.scope, parameter.name, node.span
    if family == "LKJ" or (family == "InvWishart" and not (place and parameter.own_axes)):
        raise error(f"this argument of `{family}` cannot read a parameter", span, "Write a number.")
    parts = list(syntax.walk(node))
    indexes = {id(index) for part in parts if isinstance(part, syntax.Index) for index in part.indexes}
    indexes |= {id(part.key) for part in parts if isinstance(part, syntax.Entry)}
    for part in parts:
        if isinstance(part, syntax.Name) and part.text in scope.variables and id(part) not in indexes:
            hint = f"A prior reads only numbers and parameters. To make `{name}` a variable, write `{name} ~ …`."
            raise error(f"{quoted(part.span)} is a variable, so the prior of `{name}` cannot read it", part.span, hint)
    new = names_in(node) - shapes.parameters.keys()
    for other in new:  # a normal prior is truncated to the range that the place gives
        if scope.kinds_of_priors.get(other) is Kind.COEFFICIENT:
            del scope.kinds_of_priors[other]
    formula = Formula(Line(scope, name), shapes, [Ref(axis.variable) for axis in parameter.indexes], named=True)
    axes = parameter.own_axes[:1] if is_covariance(parameter) and family != "InvWishart" else parameter.own_axes
    if isinstance(node, Nested) and (count := len(nested_sizes(node)) - len(axes)) + bool(not axes) > 0:
        over = (syntax.Name(axis.variable, span=span) for axis in parameter.indexes[: max(count, 1)])
        node = syntax.Index(node, tuple(over), span=span)
    has_table = any(scope.kinds_of_priors.get(other) is Kind.PROBABILITIES for other in new)
    shaped = family == "InvWishart" or has_table or formula.shape(node)
    expression = formula.lower(node, axes if shaped else (), Kind.VARIANCE if family == "InvWishart" else kind)
    if kind is Kind.STD:
        expression = Operation("*", (expression, Operation("abs", (expression,))))  # a negative one stays invalid
    return shapes.derive(None, expression, Kind.COEFFICIENT, parameter.indexes, axes, name, span)


def check_no_cycle(parameter: Parameter, declared: dict[str, Parameter]) -> None:
    if parameter.general_prior and parameter.name in with_hyperparameters(declared, hyperparameters(parameter)):
        hint = "A prior may read other parameters, but their priors must not lead back to it."
        raise error(f"the prior of `{parameter.name}` depends on itself", parameter.general_prior.span, hint)
