"""Computes the derived parameters from the others, and checks the constraints that span a whole value."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.ranges import RULES
from bndsl_compiler.ir.expressions import evaluate, with_derived
from bndsl_compiler.ir.network import Network, case_parameters, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters
from bndsl_compiler.ir.priors import is_covariance, with_hyperparameters
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

_SLACK = 1e-6


def used_parameters(network: Network) -> set[str]:
    """Return the parameters on which a distribution, a utility or a prior depends. The others are only reported."""
    names = {name for cases in network.nodes.values() for case in cases for name in case_parameters(case)}
    for term in (term for utility in network.utilities for term in utility.terms):
        names.update(expression_parameters(term.factor), [term.coefficient] if term.coefficient else ())
    return with_hyperparameters(network.parameters, names)


def completed(network: Network, values: Parameters) -> Parameters:
    """Return the values with the derived ones recomputed. Each that the network uses must lie in its range."""
    declared = network.parameters
    if derived := [name for name, parameter in declared.items() if parameter.formula is not None]:
        values, used = with_derived(declared, values), used_parameters(network)
        if network.dynamic:
            from bndsl_compiler.ir.transforms.stationary import require_stationary

            require_stationary(network, values)
        for name in derived:
            sources = expression_parameters(declared[name].formula)
            if name in used and not any(np.isnan(values[source]).any() for source in sources):
                _check_range(declared[name], values[name])
    gather(lambda p: check_order(p, values[p.name], p.span), [p for p in declared.values() if p.ordered])
    return values


def check_forms(network: Network, values: Parameters) -> None:
    """Refuse a table that adds up to 1, or a covariance that is symmetric, only at special values of what is free."""
    declared, used = network.parameters, used_parameters(network)
    generic_values = _generic_values(declared, values)
    for name, value in generic_values.items():
        parameter = declared[name]
        if parameter.formula is None or name not in used:
            continue
        if parameter.kind is Kind.PROBABILITIES and (np.abs(value.sum(axis=-1) - 1) > _SLACK).any():
            hint = "Write the last entry as 1 minus the others, as in `[p, 1 - p]`."
            raise error(f"the probabilities of {_subject(parameter)} need not add up to 1", parameter.span, hint)
        if is_covariance(parameter):
            _require_symmetric(value, _subject(parameter), parameter.span)
    for name, cases in network.nodes.items():
        for case in cases if network.variables[name].components else ():
            if case.distribution.family == "N" and (factor := case.distribution.noise.factor) is not None:
                matrix = evaluate(factor, generic_values, lambda _: np.array([0.37]))[..., 0]
                _require_symmetric(np.atleast_2d(matrix), f"the variance of `{name}`", case.span)


def _generic_values(declared: Mapping[str, Parameter], values: Parameters) -> Parameters:
    """Give the free entries values that are in no special relation, and derive the rest."""
    probe, start = dict(values), 0
    for name, parameter in declared.items():
        # Multiples of the golden ratio stand in for random numbers: no two are alike.
        numbers = np.arange(start, start + parameter.free.size).reshape(parameter.shape)
        generic, start = 0.1 + numbers * 0.618034 % 1 / 10, start + parameter.free.size
        if parameter.kind is Kind.PROBABILITIES:
            generic = generic / generic.sum(axis=-1, keepdims=True) if parameter.free.all() else values[name]
        elif is_covariance(parameter):
            generic = generic + generic.mT
        probe[name] = np.where(parameter.free, generic, values[name])
    return with_derived(declared, probe)


def _require_symmetric(matrices: Floats, what: str, span: Span | None) -> None:
    if (np.abs(matrices - matrices.mT) > _SLACK * np.abs(matrices)).any():
        raise error(
            f"{what} is a covariance, but is not symmetric",
            span,
            "Write the same entries on both sides of the diagonal.",
        )


def check_order(parameter: Parameter, value: Floats, span: Span | None) -> None:
    """Refuse an `ordered` value that falls. Entries may be equal, as they are at a boundary."""
    if value.size and (value < np.fmax.accumulate(value, axis=-1)).any():
        hint = "Write its entries from the lowest to the highest."
        raise error(f"{_subject(parameter)} must increase along its last axis, but does not", span, hint)


def _check_range(parameter: Parameter, value: Floats) -> None:
    what = _subject(parameter)
    if not np.isfinite(value).all():
        raise error(f"{what} has no finite value", parameter.span, "Check the values of the parameters that it reads.")
    if rule := RULES[parameter.kind]:
        node = syntax.List((), span=parameter.span or syntax.NOWHERE)
        for block in value.reshape(-1, *parameter.shape[len(parameter.indexes) :]):
            rule(np.asarray((block + block.T) / 2 if is_covariance(parameter) else block), node, what)


def _subject(parameter: Parameter) -> str:
    return quoted(parameter.span) if parameter.literal and parameter.span else f"`{parameter.name}`"
