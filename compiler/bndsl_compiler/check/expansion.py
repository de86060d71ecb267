"""Expands the plates of a checked network, and restates what a step says of them in terms of their members."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product, zip_longest
from typing import Any

from bndsl_compiler.check.comparisons import is_comparison, is_constant
from bndsl_compiler.check.completion import used_parameters
from bndsl_compiler.check.diagnostics import Diagnostics, gather, quoted
from bndsl_compiler.check.members import chosen_members
from bndsl_compiler.check.mentions import Mention, mention
from bndsl_compiler.check.ordering import in_order
from bndsl_compiler.check.plates import split_brackets
from bndsl_compiler.check.scope import Scope
from bndsl_compiler.check.states import chosen_states
from bndsl_compiler.check.values import Nested, ValueReader, nested_sizes
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Member, Network, Template, Variable, copies
from bndsl_compiler.ir.parameters import Axis, Parameters, Part
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error


def expanded(
    template: Network, values: Parameters, scope: Scope, diagnostics: Diagnostics
) -> tuple[Network, Parameters]:
    """Return the network with a copy of each variable for each member. After an error, the copies have no lines."""
    from bndsl_compiler.ir.transforms.plates import expand_plates

    network = None
    with diagnostics.collect(next(iter(template.variables.values())).span):
        if not diagnostics.failed:
            network, values = expand_plates(template, values)
            network = replace(network, nodes=in_order(network.nodes, network.variables, diagnostics))
    if network is None:
        return _without_lines(template), values
    if scope.left_out:
        _require_unread(network, scope, diagnostics)
    variables = dict(network.variables)
    for found in scope.hidden_members:
        for name in member_names(found.name, found.members, template):
            variables[name] = replace(variables[name], hidden=True)
    starts = scope.stationary.items()
    scope.stationary = {c.name: start for name, start in starts for c in copies(scope.variables[name], scope.variables)}
    return replace(network, variables=variables), values


def _require_unread(network: Network, scope: Scope, diagnostics: Diagnostics) -> None:
    """A map may leave out only the members whose entries no line reads."""
    read = set[tuple[str, str, str | None]]()  # a parameter, a plate, and a member or None for all of them
    for name in with_sources(network.parameters, used_parameters(network)):
        parameter = network.parameters[name]
        whole, index = (parameter.part.whole, parameter.part.index) if parameter.part else (parameter, ())
        read |= {
            (whole.name, axis.variable, None if at is None or whole.tied else axis.labels[at])
            for axis, at in zip_longest(whole.indexes, index)
        }
    for name, plate, labels, problem in scope.left_out:
        if any((name, plate, label) in read for label in (None, *labels)):
            with diagnostics.collect():
                raise problem


def _without_lines(template: Network) -> Network:
    """Return just enough for the steps to be checked."""
    variables = {
        copy.name: replace(variable, name=copy.name, plates=(), member=copy if copy.labels else None)
        for variable in template.variables.values()
        for copy in (() if variable.auxiliary else copies(variable, template.variables))
    }
    return replace(template, variables=variables, nodes={}, template=Template(template, {}))


def member_names(name: str, indexes: Sequence[syntax.Expression], template: Network) -> list[str]:
    """Return the copies that a variable's brackets name. With no indexes, that is all of them."""
    return [Member(name, labels).name for labels in product(*(a.labels for a in member_axes(name, indexes, template)))]


def member_axes(name: str, indexes: Sequence[syntax.Expression], template: Network) -> list[Axis]:
    plates = [template.variables[plate] for plate in template.variables[name].plates]
    chosen = zip(indexes or [syntax.Name(plate.name) for plate in plates], plates, strict=True)
    return [Axis(p.name, tuple((p.states or ())[at] for at in chosen_members(index, p))) for index, p in chosen]


def for_members(command: syntax.Command, network: Network) -> syntax.Command:
    """Return the command with an item for each member, wherever an item names several."""
    if not network.template:
        return command
    lists = [command.arguments, command.evidence, *(clause.items for clause in command.clauses)]
    arguments, evidence, *others = gather(lambda items: each_member(items, network, items is command.evidence), lists)
    for one, other in (pair for items in others for pair in pairwise(items) if command.keyword == "data"):
        if one.span == other.span:
            hint = 'Name the column of each member, as in `Pump[1] = "Column"`.'
            raise error(f"{quoted(one.span)} gives several members one column", one.span, hint)
    clauses = tuple(replace(clause, items=items) for clause, items in zip(command.clauses, others, strict=True))
    return replace(command, arguments=arguments, evidence=evidence, clauses=clauses)


def once_for_each_item(problem: Error, network: Network) -> Error:
    """Keep the first of the errors that the members of one item have given."""
    if not network.template:
        return problem
    return Error(*reversed({diagnostic.span: diagnostic for diagnostic in reversed(problem.diagnostics)}.values()))


def each_member(items: Iterable[syntax.Expression], network: Network, is_evidence: bool = True) -> tuple[Any, ...]:
    if not network.template:
        return tuple(items)
    return tuple(one for some in gather(lambda item: list(_item(item, network, is_evidence)), items) for one in some)


def _item(node: syntax.Expression, network: Network, is_evidence: bool = False) -> Iterator[syntax.Expression]:
    match node:
        case syntax.Call(syntax.Name("do")):
            yield replace(node, keywords=each_member(node.keywords, network))
        case syntax.Chain((low, subject, high)):
            yield from (replace(node, operands=(low, one, high)) for one in _item(subject, network))
        case syntax.Relation(left, _, right) if is_comparison(node) and is_constant(left):
            yield from (replace(node, right=one) for one in _item(right, network))
        case syntax.Relation(left, "=", right) if isinstance(right, Nested) and (split := _split(left, network)):
            pairs = zip(_item(left, network), _values(right, *split), strict=True)
            yield from (replace(node, left=one, right=v) for one, v in pairs if v != syntax.Unknown())
        case syntax.Relation(left) if is_evidence and is_comparison(node) and (count := _count_in(left, network)):
            states = tuple(syntax.Number(str(state)) for state in chosen_states(count, node))
            if not states:
                raise error(
                    f"{quoted(node.span)} is impossible", node.span, f"`{count.name}` runs from 0 to {count.size - 1}."
                )
            yield from _item(replace(node, operator="in", right=syntax.Set(states)), network)
        case syntax.Relation(left):
            yield from (replace(node, left=one) for one in _item(left, network))
        case syntax.Component(base):
            yield from (replace(node, base=one) for one in _item(base, network))
        case _:
            yield from _named(node, network)


def _count_in(node: syntax.Expression, network: Network) -> Variable | None:
    variable = network.written.variables.get(found.name) if (found := mention(node)) else None
    return variable if variable and variable.counts else None


def _named(node: syntax.Expression, network: Network) -> Iterator[syntax.Expression]:
    found, template = mention(node), network.written
    if found and (variable := template.variables.get(found.name)) and variable.plates:
        if variable.is_plate:
            hint = f"Name a variable that has one value for each `{found.name}`."
            raise error(f"`{found.name}` is a plate, not a variable", node.span, hint)
        members, rest = _brackets(node, variable)
        for name in member_names(found.name, members, template):
            one = syntax.Name(name, span=node.span)
            yield syntax.Index(one, rest, span=node.span) if rest else one
    elif found and found.name in template.parameters and found.name not in network.parameters:
        yield from _parts(found, network)
    else:
        yield node


def _parts(found: Mention, network: Network) -> Iterator[syntax.Expression]:
    """Name the members' own parameters, for `random`, `learned` and `note`."""
    whole, span = network.written.parameters[found.name], found.span
    if len(found.indexes) != len(whole.indexes):
        parts = (name for name, p in network.parameters.items() if p.part and p.part.whole.name == whole.name)
        yield from (syntax.Name(name, span=span) for name in parts)
        return
    plates = [own if (own := network.written.variables[axis.variable]).is_plate else None for axis in whole.indexes]
    pairs = list(zip(found.indexes, plates, strict=True))
    index = tuple(chosen_members(node, plate)[0] * (not whole.tied) if plate else None for node, plate in pairs)
    name, rest = syntax.Name(Part(whole, index).name, span=span), tuple(node for node, plate in pairs if not plate)
    yield syntax.Index(name, rest, span=span) if rest else name


def _brackets(node: Any, variable: Variable) -> tuple[tuple[syntax.Expression, ...], tuple[syntax.Expression, ...]]:
    node = node.base if isinstance(node, syntax.Component) else node
    return split_brackets(node, variable.plates) if isinstance(node, syntax.Index) else ((), ())


def _split(node: syntax.Expression, network: Network) -> tuple[list[Axis], int] | None:
    """Return the plates along which a subject has several members, and the depth of one member's value."""
    found = mention(node)
    variable = network.written.variables.get(found.name) if found else None
    if not (found and variable and variable.plates):
        return None
    members = _brackets(node, variable)[0]
    several = [isinstance(index, syntax.Range) or index in [*map(syntax.Name, variable.plates)] for index in members]
    axes = member_axes(found.name, members, network.written)
    axes = [axis for axis, kept in zip(axes, several or [True] * len(axes), strict=True) if kept]
    return (axes, int(bool(variable.components and found.component is None))) if axes else None


def _values(node: syntax.Expression, axes: Sequence[Axis], depth: int) -> list[syntax.Expression]:
    """Return each member's value. One that has no level for the plate serves for all of its members."""
    if not axes:
        return [node]
    items: Sequence[syntax.Expression] = [node] * len(axes[0].labels)
    if isinstance(node, Nested) and len(nested_sizes(node)) > depth:
        items = ValueReader(quoted(node.span)).items(node, axes[0])
    return [value for item in items for value in _values(item, axes[1:], depth)]
