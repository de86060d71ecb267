"""Average a network over draws of its parameters, by making the draw a hidden variable that indexes them.

Any engine then answers for the mixture: evidence reweights the draws, and no decision sees them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from bndsl_compiler.ir.expressions import rewritten
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Condition,
    Distribution,
    Entry,
    Expression,
    Network,
    Ref,
    Term,
    Variable,
    expression_parameters,
)
from bndsl_compiler.ir.parameters import Axis, Floats, Kind, Parameter, Parameters
from bndsl_grammar.diagnostics import error

DRAW = "#draw"


def over_draws(
    network: Network, parameters: Parameters, draws: Parameters, weights: Floats, root: str = DRAW
) -> tuple[Network, Parameters]:
    """Return the mixture and its values. `draws` has a first axis of draws, for each parameter that varies."""
    axis, by, table = Axis(root, tuple(map(str, range(len(weights))))), (Ref(root),), f"{root}#weights"
    declared = dict(network.parameters)
    for name, values in draws.items():
        own, fixed = declared[name], np.zeros(values.shape, bool)
        indexes = (axis, *own.indexes)
        declared[name] = Parameter(
            name, own.kind, indexes, own.own_axes, fixed, None, True, own.structure, span=own.span
        )
    declared[table] = Parameter(table, Kind.PROBABILITIES, (), (axis,), np.zeros(len(weights), bool), literal=True)

    def term(term: Term) -> Term:
        if reads_any(term.factor, draws):
            message = "a utility that has a parameter and an input in one expression cannot be averaged over draws"
            raise error(message, term.span, "Give the expression a variable of its own, or use `learn`.")
        return indexed(term)

    def indexed(term: Term) -> Term:
        return replace(term, indexes=by + term.indexes) if term.coefficient in draws else term

    def argument(argument: Argument) -> Argument:
        indexes = by * (argument.parameter in draws) + argument.indexes
        return replace(argument, indexes=indexes, terms=tuple(map(indexed, argument.terms)))

    def cases(case: Case) -> Iterator[Case]:
        """A parameter within an expression takes no index, so then each draw has a case of its own."""
        distribution = case.distribution.map_arguments(argument)
        if not any(reads_any(factor, draws) for factor in distribution.factors):
            yield replace(case, distribution=distribution)
            return
        for draw in range(len(weights)):
            guard = (*case.guard, Condition(by[0], (draw,)))
            yield replace(case, distribution=_in_draw(distribution, draws, draw), guard=guard)

    nodes = {name: tuple(new for case in own for new in cases(case)) for name, own in network.nodes.items()}
    mixture = replace(
        network,
        variables={**network.variables, root: Variable(root, axis.labels, hidden=True, auxiliary=True)},
        nodes={root: (Case(Distribution.categorical(table)),), **nodes},
        parameters=declared,
        utilities=tuple(replace(one, terms=tuple(map(term, one.terms))) for one in network.utilities),
        template=None,
    )
    return mixture, {**parameters, **draws, table: weights}


def reads_any(factor: Expression | None, names: Collection[str]) -> bool:
    return any(name in names for name in expression_parameters(factor))


def _in_draw(distribution: Distribution, varying: Collection[str], draw: int) -> Distribution:
    def entry(entry: Entry) -> Entry:
        return replace(entry, index=(draw, *entry.index)) if entry.parameter in varying else entry

    return distribution.map_factors(lambda factor: rewritten(factor, entry))
