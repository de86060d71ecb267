"""Where a model has expressions of its parameters, and the ordinary model that is left when those are held fixed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import numpy as np

from bndsl_compiler.ir.expressions import evaluate, rewritten, with_sources
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Entry,
    Expression,
    Network,
    Operation,
    Term,
    case_parameters,
    expression_parameters,
)
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters
from bndsl_compiler.ir.priors import in_priors

_ROUNDING = 1e-12  # by which a derived value may pass its bounds

Part = TypeVar("Part", Term, Argument)


def is_nonlinear(network: Network, values: Parameters) -> bool:
    """Return whether a distribution reads an expression that the M step cannot maximise."""
    if any(has_parametric_factor(case, values) for case in all_cases(network)):
        return True
    return bool((varying := varying_derived(network.parameters)) and varying & read_parameters(network))


def breaks_order(network: Network, values: Parameters) -> bool:
    return any(p.ordered and p.any_free and (np.diff(values[name]) < 0).any() for name, p in network.parameters.items())


def without_order(network: Network) -> Network:
    """Drop the `ordered` constraints, but for an `Ordinal`'s cuts."""
    ordinals = (case.distribution for case in all_cases(network) if case.distribution.family == "Ordinal")
    cuts = {distribution.arguments[1].parameter for distribution in ordinals}
    loosened = {
        name: replace(p, ordered=False) for name, p in network.parameters.items() if p.ordered and name not in cuts
    }
    return replace(network, parameters={**network.parameters, **loosened})


def expression_sources(network: Network) -> set[str]:
    """Return the free parameters that the distributions read within expressions."""
    declared = network.parameters
    expressions = [factor for case in all_cases(network) for factor in case.distribution.factors]
    formulas = [declared[name].formula for name in read_parameters(network)]
    read = (name for expression in (*expressions, *formulas) for name in expression_parameters(expression))
    return {name for name in with_sources(declared, read) if declared[name].any_free}


def inner_parameters(network: Network) -> set[str]:
    """Return the free parameters that the distributions read only within expressions."""
    plain = {term.coefficient for case in all_cases(network) for term in case.distribution.terms}
    plain |= {argument.parameter for case in all_cases(network) for argument in case.distribution.arguments}
    return expression_sources(network) - plain


def amplitudes(network: Network) -> set[str]:
    """Return the coefficients of the terms that have a parameter in an exponential or a power."""

    def grows(expression: Expression | None) -> bool:
        if not isinstance(expression, Operation) or expression.operator not in ("exp", "^", "*", "/"):
            return False
        if expression.operator in ("exp", "^"):
            return any(expression_parameters(expression.operands[-1]))
        return any(map(grows, expression.operands))

    terms = (term for case in all_cases(network) for term in case.distribution.terms)
    return {term.coefficient for term in terms if term.coefficient and grows(term.factor)}


def skeleton(network: Network, values: Parameters, held: Collection[str] = ()) -> Network:
    """Return the ordinary model that is left when every expression keeps its present value.

    The parameters that are also read directly stay free, unless `held` or in a prior that no M step understands.
    """
    held = {*held, *inner_parameters(network), *in_priors(network.parameters)}
    return with_freedom(with_constant_factors(network, values), (), held)


def with_constant_factors(network: Network, values: Parameters) -> Network:
    """Write the values into the factors. A matrix is replaced by its trace, so the likelihood is then not the same."""

    def constant(entry: Entry) -> Expression:
        return _written(evaluate(entry, values)[..., 0])

    def changed(part: Part) -> Part:
        if part.factor is None:
            return part
        factor = rewritten(part.factor, constant)
        if is_matrix(factor, values):
            axes = map(_written, np.eye(len(evaluate(factor, values, _one))))
            diagonal = [Operation("@", (Operation("@", (axis, factor)), axis)) for axis in axes]
            factor = reduce(lambda total, entry: Operation("+", (total, entry)), diagonal)
        return replace(part, factor=factor)

    nodes = {
        name: tuple(replace(c, distribution=c.distribution.map_terms(changed).map_arguments(changed)) for c in cases)
        for name, cases in network.nodes.items()
    }
    return replace(network, nodes=nodes)


def all_cases(network: Network) -> Iterator[Case]:
    return (case for cases in network.nodes.values() for case in cases)


def read_parameters(network: Network) -> set[str]:
    return {name for case in all_cases(network) for name in case_parameters(case)}


def varying_derived(declared: Mapping[str, Parameter]) -> set[str]:
    """Return the derived parameters that depend on a free one."""
    found: set[str] = set()
    for name, parameter in declared.items():
        if any(source in found or declared[source].any_free for source in expression_parameters(parameter.formula)):
            found.add(name)
    return found


def has_parametric_factor(case: Case, values: Parameters) -> bool:
    """Return whether a factor reads a parameter or is a matrix, so that the M step cannot take the case."""
    return any(any(expression_parameters(factor)) or is_matrix(factor, values) for factor in case.distribution.factors)


def with_freedom(network: Network, freed: Collection[str], held: Collection[str]) -> Network:
    """Return the network with these parameters free or fixed, and with none derived."""

    def changed(name: str, parameter: Parameter) -> Parameter:
        if name in freed or name in held or parameter.formula is not None:
            return replace(parameter, free=np.full(parameter.shape, name in freed and name not in held), formula=None)
        return parameter

    declared = {name: changed(name, p) for name, p in network.parameters.items()}
    same = all(declared[name] is p for name, p in network.parameters.items())  # which keeps what is cached for it
    return network if same else replace(network, parameters=declared)


def is_valid(parameter: Parameter, value: Floats) -> bool:
    """Return whether a value that no chart guarantees meets its parameter's constraints."""
    if not np.isfinite(value).all() or (parameter.ordered and value.ndim and (np.diff(value) < 0).any()):
        return False
    if parameter.kind is Kind.VARIANCE and len(parameter.own_axes) == 2:
        eigenvalues = np.linalg.eigvalsh(value)
        return bool((eigenvalues >= -_ROUNDING * eigenvalues[..., -1:]).all())
    if parameter.kind.is_probability:
        return bool(((value >= 0) & (value <= 1 + _ROUNDING)).all())
    return parameter.kind is Kind.COEFFICIENT or bool((value >= 0).all())


def is_matrix(factor: Expression, values: Parameters) -> bool:
    return evaluate(factor, values, _one).ndim > 1


def _one(_: object) -> Floats:
    return np.ones(1)


def _written(value: Floats) -> Expression:
    return Operation("list", tuple(map(_written, value))) if value.ndim else float(value)
