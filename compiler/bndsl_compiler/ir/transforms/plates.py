"""Expands the plates of a network, with a copy of each variable for each member, as `unroll` does along time.

The result is the network that the lines would give if they were written out. So a parameter that a plate indexes
becomes one parameter for each member, each of which records the whole that it is a `Part` of.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any

import numpy as np

from bndsl_compiler.ir.expressions import entries, with_derived
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import (
    Along,
    Case,
    Condition,
    Entry,
    Expression,
    Member,
    Network,
    Operation,
    Ref,
    Template,
    Utility,
    Variable,
    case_refs,
    expression_parameters,
    term_refs,
)
from bndsl_compiler.ir.parameters import Axis, Floats, Kind, Parameter, Parameters, Part
from bndsl_compiler.ir.priors import hyperparameters, with_hyperparameters
from bndsl_compiler.ir.transforms.counting import CountChains
from bndsl_compiler.ir.transforms.cycles import uses_of
from bndsl_compiler.ir.transforms.unroll import BYTES_FOR_A_NODE, Copier

Cell = Mapping[str, int]  # a member of each of some plates, counted from 0
_Index = tuple[int | None, ...]  # for each of a parameter's indexes, a member or None


def expand_plates(template: Network, values: Parameters) -> tuple[Network, Parameters]:
    """Return the expanded network, whose nodes are not yet in topological order, and its values."""
    count = sum(math.prod(template.variables[p].size for p in v.plates) for v in template.variables.values())
    require_memory(count * BYTES_FOR_A_NODE, f"a network of {count:,} variables")
    expansion = _Expansion(template, values)
    for variable in template.variables.values():
        for cell in () if variable.is_plate else _cells(variable.plates, template.variables):
            if not (variable.auxiliary and variable.plates):  # those are made once something reads them
                expansion.add(variable, cell)
    utilities = tuple(expansion.utilities())
    expansion.add_auxiliaries(utilities)
    declared = expansion.parameters.declared
    network = replace(
        template, variables=expansion.variables, nodes=expansion.nodes, parameters=declared, utilities=utilities
    )
    found = expansion.parameters.values
    template = _fix_unread(template, network, declared, found)
    literals = {name: values[name] for name, parameter in template.parameters.items() if parameter.literal}
    literals |= {name: found[name] for name, parameter in declared.items() if parameter.literal}
    return replace(network, template=Template(template, literals)), with_derived(declared, found)


def neutral_value(parameter: Parameter) -> float:
    """Return the value of an entry that no line reads. For a covariance, it is that of the diagonal."""
    size = parameter.shape[-1] if parameter.own_axes else 1
    neutral = {Kind.COEFFICIENT: 0.0, Kind.PROBABILITY: 0.5, Kind.PROBABILITIES: 1 / max(size, 1)}
    return neutral.get(parameter.kind, 1.0)


def _fix_unread(
    template: Network, network: Network, declared: dict[str, Parameter], values: dict[str, Floats]
) -> Network:
    """A member that has a line of its own may leave its part of a parameter unread. Hold that at a neutral value.

    Return the template in which it is fixed too.
    """
    wholes = dict(template.parameters)
    read = with_hyperparameters(declared, (name for name, _ in uses_of(network)))
    read |= {name for u in network.utilities for term in u.terms for name in expression_parameters(term.factor)}
    for name, parameter in declared.items():
        if parameter.part and parameter.any_free and name not in read:
            unit = np.eye(parameter.shape[-1]) if parameter.kind is Kind.VARIANCE and parameter.own_axes else 1.0
            if np.isnan(values[name]).any():
                values[name] = np.zeros(parameter.shape) + neutral_value(parameter) * unit
            declared[name] = replace(parameter.without_prior(), free=np.zeros(parameter.shape, bool), anchored=None)
            if (whole := wholes[parameter.part.whole.name]) is parameter.part.whole:
                whole = wholes[whole.name] = replace(whole, free=whole.free.copy())
            whole.free[parameter.part.cut] = False
    return replace(template, parameters=wholes)


def _cells(plates: Sequence[str], variables: Mapping[str, Variable]) -> Iterator[Cell]:
    return (dict(zip(plates, cell, strict=True)) for cell in product(*(range(variables[p].size) for p in plates)))


def _member(name: str, plates: Sequence[str], members: Sequence[int], variables: Mapping[str, Variable]) -> Member:
    return Member(name, tuple([(variables[p].states or ())[m] for p, m in zip(plates, members, strict=True)]))


def _copy(variable: Variable, cell: Cell, variables: Mapping[str, Variable]) -> Variable:
    if not variable.plates:
        return variable
    member = _member(variable.name, variable.plates, [cell.get(plate, 0) for plate in variable.plates], variables)
    return replace(variable, name=member.name, plates=(), member=member)


class _Expansion:
    def __init__(self, template: Network, values: Parameters) -> None:
        self.template, self.parameters = template, _Parameters(template, values)
        self.variables: dict[str, Variable] = {}
        self.nodes: dict[str, tuple[Case, ...]] = {}
        self.auxiliaries: dict[str, tuple[Variable, Cell]] = {}  # the copies that a line has named
        self._chains = CountChains(self.variables, self.nodes, self.parameters.declared, self.parameters.values)
        self._lines: dict[str, _Lines] = {}

    def add(self, variable: Variable, cell: Cell) -> None:
        copy = _copy(variable, cell, self.template.variables)
        if variable.compares:
            name, within = variable.compares
            copy = replace(
                copy, compares=(_copy(self.template.variables[name], cell, self.template.variables).name, within)
            )
        self.variables[copy.name] = copy
        if (cases := self.template.nodes.get(variable.name)) is not None:
            if variable.name not in self._lines:
                self._lines[variable.name] = _Lines(cases)
            own = self._lines[variable.name].at(cell)
            at = _AtMembers(self, cell)
            runs = (at.cases(list(run)) for _, run in groupby(own, lambda case: case.steps))
            self.nodes[copy.name] = self._chains.lowered(copy, [case for run in runs for case in run])

    def add_auxiliaries(self, utilities: Sequence[Utility]) -> None:
        """Add the copies of auxiliary variables that a node or a utility reads, and those that they read in turn."""
        pending = [ref.name for utility in utilities for term in utility.terms for ref in term_refs(term)]
        pending += self.auxiliaries
        while pending:
            if (name := pending.pop()) in self.auxiliaries and name not in self.variables:
                self.add(*self.auxiliaries[name])
                pending += [ref.name for case in self.nodes.get(name, ()) for ref in case_refs(case)]

    def utilities(self) -> Iterator[Utility]:
        by_name: dict[str, list[Utility]] = {}
        for utility in self.template.utilities:
            by_name.setdefault(utility.name, []).append(utility)
        for name, own in by_name.items():
            plates, lines = own[0].plates, _Lines(own)
            for cell in _cells(plates, self.template.variables):
                label = _member(name, plates, list(cell.values()), self.template.variables).name
                for line in lines.at(cell):
                    yield replace(
                        line, name=label, terms=_AtMembers(self, cell).terms(line.terms), plates=(), members=()
                    )


class _Lines:
    """The cases of a node, or the lines of a utility, filed by member so that each finds its own at once."""

    def __init__(self, lines: Sequence[Any]) -> None:
        self._lines = lines
        self._general = [place for place, line in enumerate(lines) if not line.members]
        self._own: dict[tuple[str, int], list[int]] = {}
        for place, line in enumerate(lines):
            for member in line.members[0].states if line.members else ():
                self._own.setdefault((line.members[0].ref.name, member), []).append(place)

    def at(self, cell: Cell) -> list[Any]:
        """Return those that hold for a cell. Of the lines for the same steps, the first overrides the others."""
        places = sorted([*self._general, *(place for key in cell.items() for place in self._own.get(key, ()))])
        lines = (self._lines[place] for place in places)
        holding = [line for line in lines if all(cell[own.ref.name] in own.states for own in line.members[1:])]
        first: dict[range | None, tuple[Condition, ...]] = {}
        return [line for line in holding if first.setdefault(line.steps, line.members) == line.members]


class _AtMembers(Copier):
    """Resolves a line's references to the copies that they mean for one combination of members."""

    def __init__(self, expansion: _Expansion, cell: Cell) -> None:
        self._expansion, self._cell, self._variables = expansion, cell, expansion.template.variables

    def _members(self, ref: Ref) -> list[int]:
        return [member if isinstance(member, int) else self._cell[member] for member in ref.members]

    def ref(self, ref: Ref) -> Ref:
        if not ref.members:
            return ref
        variable, members = self._variables[ref.name], self._members(ref)
        name = _member(ref.name, variable.plates, members, self._variables).name
        if variable.auxiliary:
            self._expansion.auxiliaries[name] = variable, dict(zip(variable.plates, members, strict=True))
        return Ref(name, ref.lag, ref.step, ref.component)

    def state(self, ref: Ref) -> int | None:
        return self._members(ref)[0] if self._variables[ref.name].is_plate else None

    def slice(self, parameter: str, states: Sequence[int | None]) -> str:
        return self._expansion.parameters.at(parameter, tuple(states))

    def expression(self, expression: Expression) -> Expression:
        if not isinstance(expression, Entry):
            return super().expression(expression)
        index = (self._members(part)[0] if isinstance(part, Ref) else part for part in expression.index)
        return self._expansion.parameters.entry(Entry(expression.parameter, tuple(index)))

    def case(self, case: Case) -> Case:
        return replace(super().case(case), steps=case.steps)


class _Parameters:
    """The parameters of the expanded network.

    One that has a plate's axis is split along it. It is kept whole, with a derived parameter for each member, only
    where something joins its members: `ordered`, or a variable that indexes the same axis.
    """

    def __init__(self, template: Network, values: Parameters) -> None:
        self._template, self._whole_values = template, values
        self.declared: dict[str, Parameter] = {}
        self.values: dict[str, Floats] = {}
        self._split = self._split_axes()
        for name, whole in template.parameters.items():
            axes = self._split.get(name, ())
            ranges = (range(len(axis.labels)) if at in axes else [None] for at, axis in enumerate(whole.indexes))
            for index in product(*ranges) if not (whole.literal and axes) else ():
                self.at(name, index)

    def _split_axes(self) -> dict[str, tuple[int, ...]]:
        variables, declared = self._template.variables, self._template.parameters
        split = {
            name: tuple(at for at, axis in enumerate(parameter.indexes) if variables[axis.variable].is_plate)
            for name, parameter in declared.items()
        }
        for name, indexes in uses_of(self._template):
            if indexes and split[name] != tuple(at for at, ref in enumerate(indexes) if variables[ref.name].is_plate):
                split[name] = ()
        before: dict[str, tuple[int, ...]] = {}
        while before != split:
            before = dict(split)
            for name, parameter in reversed(list(declared.items())):
                if parameter.ordered and len(parameter.axes) - 1 in split[name]:
                    split[name] = ()
                split |= dict.fromkeys(hyperparameters(parameter), split[name])
                for entry in entries(parameter.formula) if parameter.formula is not None else ():
                    index = (entry.index[at] for at in split[entry.parameter])
                    if any(isinstance(part, Along) and part.axis not in split[name] for part in index):
                        split[entry.parameter] = ()
        return split

    def at(self, name: str, index: _Index) -> str:
        """Return the name of a parameter at these members, and declare it if it is new."""
        whole, is_split = self._template.parameters[name], bool(self._split[name])
        if whole.tied and is_split:
            index = tuple(member and 0 for member in index)
        index += (None,) * (len(whole.indexes) - len(index))
        part = Part(whole, index) if any(member is not None for member in index) else None
        key = part.name if part else name
        if key not in self.declared:
            self.declared[key] = self._sliced(whole, part) if is_split or not part else self._derived(whole, part)
            self.values[key] = np.array(self._whole_values[name][part.cut if part else ()])
        return key

    def entry(self, entry: Entry) -> Entry:
        axes = self._split[entry.parameter]
        members: Any = tuple(part if at in axes else None for at, part in enumerate(entry.index))
        name = self.at(entry.parameter, members[: max(axes) + 1]) if axes else entry.parameter
        return Entry(name, tuple(part for at, part in enumerate(entry.index) if at not in axes))

    def _sliced(self, whole: Parameter, part: Part | None) -> Parameter:
        index, cut = (part.index, part.cut) if part else ((None,) * len(whole.indexes), ())
        cell = {axis.variable: at for axis, at in zip(whole.indexes, index, strict=True) if at is not None}
        indexes = tuple(self._axis(axis, cell) for axis, at in zip(whole.indexes, index, strict=True) if at is None)
        anchored = None if whole.anchored is None else np.asarray(whole.anchored[cut])
        prior, general = whole.prior, whole.general_prior
        if general and part:
            arguments = (self.at(a, index) if isinstance(a, str) else np.asarray(a[cut]) for a in general.arguments)
            eta = None if general.eta is None else np.asarray(general.eta[cut])
            general = replace(general, arguments=tuple(arguments), eta=eta)
        return replace(
            whole,
            name=part.name if part else whole.name,
            indexes=indexes,
            own_axes=tuple(self._axis(axis, cell) for axis in whole.own_axes),
            free=np.asarray(whole.free[cut]),
            anchored=anchored if anchored is not None and anchored.any() else None,
            tied=whole.tied and bool(indexes),
            formula=None if whole.formula is None else self._formula(whole.formula, index),
            prior=prior and replace(prior, arguments=tuple(np.asarray(a[cut]) for a in prior.arguments)),
            general_prior=general,
            part=part,
        )

    def _derived(self, whole: Parameter, part: Part) -> Parameter:
        entry = Entry(whole.name, tuple(map(Along, range(len(part.index)))))
        plain = Parameter(whole.name, whole.kind, whole.indexes, whole.own_axes, np.zeros(whole.shape, bool))
        return replace(self._sliced(replace(plain, formula=entry, span=whole.span), part), literal=True, part=None)

    def _formula(self, expression: Expression, index: _Index) -> Expression:
        if isinstance(expression, Operation):
            return Operation(expression.operator, tuple(self._formula(one, index) for one in expression.operands))
        if not isinstance(expression, Entry):
            return expression

        def place(part: Any) -> Any:
            if not isinstance(part, Along):
                return part
            return Along(index[: part.axis].count(None)) if index[part.axis] is None else index[part.axis]

        return self.entry(Entry(expression.parameter, tuple(map(place, expression.index))))

    def _axis(self, axis: Axis, cell: Cell) -> Axis:
        """An axis belongs to a variable, which is now one of the copies."""
        variable = self._template.variables.get(axis.variable)
        if variable is None or variable.is_plate:
            return axis
        return Axis(_copy(variable, cell, self._template.variables).name, axis.labels)
