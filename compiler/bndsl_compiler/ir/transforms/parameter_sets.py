"""Lets each row choose among several sets of parameter values, so that one batch answers for all of them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from bndsl_compiler.ir.network import Argument, Case, Network, Ref, Role, Term, Variable

SET = "#set"


def indexed_by_set(network: Network, varying: Collection[str], size: int) -> Network:
    """Add the discrete input `SET` as the first index of each varying parameter, whose values gain that axis."""

    def term(term: Term) -> Term:
        return replace(term, indexes=(Ref(SET), *term.indexes)) if term.coefficient in varying else term

    def argument(argument: Argument) -> Argument:
        indexes = (Ref(SET), *argument.indexes) if argument.parameter in varying else argument.indexes
        return replace(argument, indexes=indexes, terms=tuple(map(term, argument.terms)))

    def case(case: Case) -> Case:
        return replace(case, distribution=case.distribution.map_arguments(argument))

    variables = dict(network.variables)
    variables[SET] = Variable(SET, tuple(map(str, range(size))), role=Role.INPUT, auxiliary=True)
    nodes = {name: tuple(map(case, cases)) for name, cases in network.nodes.items()}
    return replace(network, variables=variables, nodes=nodes)
