"""Unroll a dynamic Bayesian network into a static one, with a copy of each dynamic variable at each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import (
    TIME,
    Argument,
    Case,
    Condition,
    Expression,
    Network,
    Operation,
    Origin,
    Ref,
    StepNumber,
    Term,
    Utility,
    Variable,
    term_refs,
)
from bndsl_compiler.ir.rows import Rows

_BYTES_FOR_A_NODE = 4096


def step_name(name: str, step: int) -> str:
    return Origin(name, TIME, step).name


def cases_at(cases: Sequence[Case], step: int) -> tuple[Case, ...]:
    """Return the cases that hold at a step: its own if it has any, and otherwise those for `[t]`."""
    own = tuple(case for case in cases if case.steps is not None and step in case.steps)
    return own or tuple(case for case in cases if case.steps is None)


@lru_cache(maxsize=4)
def unroll(network: Network, length: int) -> Network:
    """Unroll the first `length` steps. Each copy records its `Origin`, and all copies share the same parameters."""
    if not network.dynamic:
        return network
    require_memory(length * len(network.variables) * _BYTES_FOR_A_NODE, f"unrolling {length:,} steps")
    dynamic = {name for name, variable in network.variables.items() if variable.dynamic}
    variables: dict[str, Variable] = {name: v for name, v in network.variables.items() if name not in dynamic}
    nodes = {name: cases for name, cases in network.nodes.items() if name not in dynamic}
    utilities = []
    for step in range(1, length + 1):
        at = _AtStep(dynamic, step)
        for name, variable in network.variables.items():
            if name in dynamic:
                origin = Origin(name, TIME, step)
                variables[origin.name] = replace(variable, name=origin.name, dynamic=False, origin=origin)
        for name, cases in network.nodes.items():
            if name in dynamic:
                nodes[step_name(name, step)] = tuple(map(at.case, cases_at(cases, step)))
        own = {u.name for u in network.utilities if u.steps is not None and step in u.steps}
        for utility in network.utilities:
            if utility.dynamic and (utility.name not in own if utility.steps is None else step in utility.steps):
                utilities.append(Utility(step_name(utility.name, step), at.terms(utility.terms), span=utility.span))
    last = _AtStep(dynamic, length)
    utilities += [replace(u, terms=last.terms(u.terms)) for u in network.utilities if not u.dynamic]
    in_range = (u for u in utilities if all(ref.name in variables for term in u.terms for ref in term_refs(term)))
    return Network(variables, nodes, network.parameters, tuple(in_range))


def sequences_as_rows(network: Network, rows: Rows, length: int) -> Rows:
    """Return data for the unrolled network, with a row for each sequence of at least `length` steps."""
    bounds = rows.sequence_bounds
    starts = bounds[:-1][bounds[1:] - bounds[:-1] >= length]
    if not len(starts):
        return Rows(0, {})
    columns: dict[str, NDArray[Any]] = {}
    for name, cells in rows.columns.items():
        if network.variables[name].dynamic:
            columns |= {step_name(name, step + 1): cells[..., starts + step] for step in range(length)}
        else:
            columns[name] = cells[..., starts]
    return replace(rows.take(starts), columns=columns, likelihoods={})


@dataclass(frozen=True)
class _AtStep:
    """Resolves a node's references to the copies that they mean at one step."""

    dynamic: set[str]
    step: int

    def ref(self, ref: Ref) -> Ref:
        if ref.name not in self.dynamic:
            return ref
        return Ref(step_name(ref.name, ref.step or self.step - ref.lag), component=ref.component)

    def refs(self, refs: tuple[Ref, ...]) -> tuple[Ref, ...]:
        return tuple(map(self.ref, refs))

    def expression(self, expression: Expression) -> Expression:
        match expression:
            case Ref():
                return self.ref(expression)
            case StepNumber():
                return float(self.step)
            case Operation(operator, operands):
                return Operation(operator, tuple(map(self.expression, operands)))
        return expression

    def factor(self, factor: Expression | None) -> Expression | None:
        return None if factor is None else self.expression(factor)

    def terms(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(
            replace(
                t, indexes=self.refs(t.indexes), parent=t.parent and self.ref(t.parent), factor=self.factor(t.factor)
            )
            for t in terms
        )

    def argument(self, argument: Argument) -> Argument:
        indexes, factor = self.refs(argument.indexes), self.factor(argument.factor)
        return Argument(argument.parameter, indexes, argument.scale, factor, self.terms(argument.terms), argument.link)

    def condition(self, condition: Condition) -> Condition:
        return Condition(self.ref(condition.ref), condition.states)

    def case(self, case: Case) -> Case:
        distribution = case.distribution.map_arguments(self.argument)
        if distribution.censoring:
            censoring = (replace(one, condition=self.condition(one.condition)) for one in distribution.censoring)
            distribution = replace(distribution, censoring=tuple(censoring))
        return Case(distribution, tuple(map(self.condition, case.guard)), span=case.span)
