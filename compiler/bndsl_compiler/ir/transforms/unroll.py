"""Unroll a dynamic Bayesian network into a static one, with a copy of each dynamic variable at each step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from bndsl_compiler.ir.distributions import GIVEN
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
    Role,
    StepNumber,
    Term,
    Utility,
    Variable,
    term_refs,
)
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.cycles import slice_name

BYTES_FOR_A_NODE = 4096


def step_name(name: str, step: int) -> str:
    return Origin(name, TIME, step).name


def cases_at(cases: Sequence[Case], step: int) -> tuple[Case, ...]:
    """Return the cases that hold at a step: its own if it has any, and otherwise those for `[t]`."""
    own = tuple(case for case in cases if case.steps is not None and step in case.steps)
    return own or tuple(case for case in cases if case.steps is None)


@lru_cache(maxsize=4)
def unroll(network: Network, length: int) -> Network:
    """Unroll the first `length` steps. Each copy records its `Origin`, and all copies share the same parameters.

    A step that is given becomes an input. A cycle has no copies, since its state at each step is known.
    """
    if not network.dynamic:
        return network
    require_memory(length * len(network.variables) * BYTES_FOR_A_NODE, f"unrolling {length:,} steps")
    dynamic = {name for name, variable in network.variables.items() if variable.dynamic}
    variables: dict[str, Variable] = {name: v for name, v in network.variables.items() if name not in dynamic}
    nodes = {name: cases for name, cases in network.nodes.items() if name not in dynamic}
    utilities = []
    for step in range(1, length + 1):
        at = _AtStep(network.variables, step)
        for name, variable in network.variables.items():
            if name in dynamic and not variable.period:
                origin = Origin(name, TIME, step)
                variables[origin.name] = replace(variable, name=origin.name, dynamic=False, origin=origin)
        for name, cases in network.nodes.items():
            if name in dynamic:
                copy, lines = step_name(name, step), cases_at(cases, step)
                if lines[0].distribution.role is GIVEN:
                    variables[copy] = replace(variables[copy], role=Role.INPUT)
                else:
                    nodes[copy] = at.cases(lines)
        own = {u.name for u in network.utilities if u.steps is not None and step in u.steps}
        for utility in network.utilities:
            if utility.dynamic and (utility.name not in own if utility.steps is None else step in utility.steps):
                utilities.append(Utility(step_name(utility.name, step), at.terms(utility.terms), span=utility.span))
    last = _AtStep(network.variables, length)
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
        if not network.variables[name].dynamic:
            columns[name] = cells[..., starts]
        elif not network.variables[name].period:
            columns |= {step_name(name, step + 1): cells[..., starts + step] for step in range(length)}
    return replace(rows.take(starts), columns=columns, likelihoods={})


class Copier(ABC):
    """Copies a template's lines to one place along a dimension: a step, or some members of plates."""

    @abstractmethod
    def ref(self, ref: Ref) -> Ref:
        """Return the reference to the copy that is meant."""

    @abstractmethod
    def state(self, ref: Ref) -> int | None:
        """Return the state of an input that the place determines, or None for any other variable."""

    @abstractmethod
    def slice(self, parameter: str, states: Sequence[int | None]) -> str:
        """Return the name of a parameter at these states of its indexes."""

    def indexed(self, parameter: str, indexes: tuple[Ref, ...]) -> tuple[str, tuple[Ref, ...]]:
        """Return the parameter's slice at the states that are known, and the other indexes."""
        others = tuple(self.ref(ref) for ref in indexes if self.state(ref) is None)
        return parameter and self.slice(parameter, list(map(self.state, indexes))), others

    def expression(self, expression: Expression) -> Expression:
        match expression:
            case Ref():
                return self.ref(expression)
            case Operation(operator, operands):
                return Operation(operator, tuple(map(self.expression, operands)))
        return expression

    def factor(self, factor: Expression | None) -> Expression | None:
        return None if factor is None else self.expression(factor)

    def terms(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(map(self.term, terms))

    def term(self, term: Term) -> Term:
        coefficient, indexes = self.indexed(term.coefficient or "", term.indexes)
        parent = term.parent and self.ref(term.parent)
        return Term(term.scale, coefficient or None, indexes, parent, self.factor(term.factor), term.span)

    def argument(self, argument: Argument) -> Argument:
        parameter, indexes = self.indexed(argument.parameter, argument.indexes)
        factor, terms = self.factor(argument.factor), self.terms(argument.terms)
        return Argument(parameter, indexes, argument.scale, factor, terms, argument.link)

    def condition(self, condition: Condition) -> Condition:
        return Condition(self.ref(condition.ref), condition.states)

    def cases(self, cases: Sequence[Case]) -> tuple[Case, ...]:
        """Resolve the cases that the known states leave possible, up to the first that always holds."""
        found = []
        for case in cases:
            if all(self.state(own.ref) in (None, *own.states) for own in case.guard):
                found.append(self.case(case))
                if not found[-1].guard:
                    break
        return tuple(found)

    def case(self, case: Case) -> Case:
        distribution = case.distribution.map_arguments(self.argument)
        if distribution.censoring:
            censoring = (replace(one, condition=self.condition(one.condition)) for one in distribution.censoring)
            distribution = replace(distribution, censoring=tuple(censoring))
        guard = (self.condition(own) for own in case.guard if self.state(own.ref) is None)
        return Case(distribution, tuple(guard), span=case.span)


@dataclass(frozen=True)
class _AtStep(Copier):
    """Resolves a node's references to the copies that they mean at one step."""

    variables: Mapping[str, Variable]
    step: int

    def ref(self, ref: Ref) -> Ref:
        if not self.variables[ref.name].dynamic:
            return ref
        return Ref(step_name(ref.name, ref.step or self.step - ref.lag), component=ref.component)

    def state(self, ref: Ref) -> int | None:
        period = self.variables[ref.name].period
        return (ref.step or self.step - ref.lag) % period if period else None

    def slice(self, parameter: str, states: Sequence[int | None]) -> str:
        return slice_name(parameter, states)

    def expression(self, expression: Expression) -> Expression:
        return float(self.step) if isinstance(expression, StepNumber) else super().expression(expression)
