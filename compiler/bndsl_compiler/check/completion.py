"""Computes the derived parameters from the others, and checks the constraints that span a whole value."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.ranges import RULES
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import Network, case_parameters, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span


def used_parameters(network: Network) -> set[str]:
    """Return the parameters on which a distribution or a utility depends. The others are only reported."""
    names = {name for cases in network.nodes.values() for case in cases for name in case_parameters(case)}
    for term in (term for utility in network.utilities for term in utility.terms):
        names.update(expression_parameters(term.factor), [term.coefficient] if term.coefficient else ())
    return with_sources(network.parameters, names)


def completed(network: Network, values: Parameters) -> Parameters:
    """Return the values with the derived ones recomputed. Each that the network uses must lie in its range."""
    declared = network.parameters
    if derived := [name for name, parameter in declared.items() if parameter.formula is not None]:
        if any(variable.states == () for variable in network.variables.values()):
            return values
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


def check_order(parameter: Parameter, value: Floats, span: Span | None) -> None:
    """Refuse an `ordered` value that falls. Entries may be equal, as they are at a boundary."""
    if value.size and (value < np.fmax.accumulate(value, axis=-1)).any():
        hint = "Write its entries from the lowest to the highest."
        raise error(f"{_subject(parameter)} must increase along its last axis, but does not", span, hint)


def _check_range(parameter: Parameter, value: Floats) -> None:
    what, kind = _subject(parameter), parameter.kind
    if not np.isfinite(value).all():
        raise error(f"{what} has no finite value", parameter.span, "Check the values of the parameters that it reads.")
    if rule := RULES[kind]:
        node = syntax.List((), span=parameter.span or syntax.NOWHERE)
        for block in value.reshape(-1, *parameter.shape[len(parameter.indexes) :]):
            is_rounding = kind is Kind.VARIANCE and block.ndim and np.allclose(block, block.T, 1e-9, 0)
            rule(np.asarray((block + block.T) / 2 if is_rounding else block), node, what)


def _subject(parameter: Parameter) -> str:
    return quoted(parameter.span) if parameter.literal and parameter.span else f"`{parameter.name}`"
