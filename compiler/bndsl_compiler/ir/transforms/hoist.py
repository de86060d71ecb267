"""Moves the numbers that are written in a network's lines into its parameters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bndsl_compiler.ir.network import Network, Term
from bndsl_compiler.ir.parameters import Kind, Parameter, Parameters


def hoist_numbers(network: Network, parameters: Parameters) -> tuple[Network, Parameters]:
    """Return the same model, in which literals and the numbers of scalar sums are clamped parameters.

    Models that differ only in those numbers then give equal networks, and can share compiled code.
    """
    declared = {name: replace(parameter, literal=False) for name, parameter in network.parameters.items()}
    values = dict(parameters)

    def hoisted(term: Term) -> Term:
        parent = term.parent
        is_scalar = parent is None or parent.component is not None or not network.variables[parent.name].components
        if term.coefficient or not is_scalar or (parent and abs(term.scale) == 1):
            return term
        name = f"number#{len(declared)}"
        declared[name] = Parameter(name, Kind.COEFFICIENT, (), (), np.array(False))
        values[name] = np.array(term.scale)
        return replace(term, scale=1.0, coefficient=name)

    nodes = dict(network.nodes)
    for name, cases in network.nodes.items():
        if not network.variables[name].discrete and not network.variables[name].components:
            nodes[name] = tuple(replace(case, distribution=case.distribution.map_terms(hoisted)) for case in cases)
    utilities = tuple(replace(utility, terms=tuple(map(hoisted, utility.terms))) for utility in network.utilities)
    return replace(network, nodes=nodes, parameters=declared, utilities=utilities), values
