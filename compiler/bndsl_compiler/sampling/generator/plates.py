"""Writes the plates and the groups of a network as NumPyro plates.

The rows, or a group's levels, are the last batch axis. Each of the model's plates has one axis before that.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.network import Case, Entry, Expression, Network, Ref, Term, Variable, case_refs, term_refs
from bndsl_compiler.ir.transforms.unroll import Copier
from bndsl_compiler.sampling.generator.text import call, indented, mapping, string, strings


def has_vector_form(network: Network) -> bool:
    """Return whether each variable's members can be one site. Otherwise each member is a site of its own."""
    template = network.written
    places = {name: place for place, name in enumerate(template.nodes)}

    def given(own: Network) -> set[str]:  # these differ where `stationary` has been worked out for each member
        lines = (case for cases in own.nodes.values() for case in cases if case.distribution.role is GIVEN)
        return {case.span.text for case in lines if case.span}

    def reads_ahead(name: str, case: Case) -> bool:  # as where one member reads another
        now = (ref for ref in case_refs(case) if not (ref.lag or ref.step))
        return any(places.get(ref.name, -1) >= places[name] for ref in now)

    return not (
        any(reads_ahead(name, case) for name, cases in template.nodes.items() for case in cases)
        or any(utility.members for utility in template.utilities)
        or bool(template.open_decisions) != bool(network.open_decisions)  # each member has its own policy
        or given(template) != given(network)
    )


def plate_constants(network: Network) -> list[str]:
    variables = network.variables.values()
    if not (plates := [variable for variable in variables if variable.is_plate]):
        return []
    plated = ((v.name, strings(v.plates)) for v in variables if v.plates and not v.is_plate)
    return [f"PLATES = {mapping((plate.name, _members(plate)) for plate in plates)}", f"PLATED = {mapping(plated)}"]


def _members(plate: Variable) -> str:
    labels = plate.states or ()
    numbered = len(labels) > 3 and labels == tuple(map(str, range(1, len(labels) + 1)))
    return f"tuple(map(str, range(1, {len(labels) + 1})))" if numbered else strings(labels)


def at_members(value: str, ref: Ref, variable: Variable) -> str:
    """Return the text of a variable at the members that a reference names."""
    if ref.members == variable.plates or not ref.members:
        return value
    if variable.is_plate:
        return str(ref.members[0])
    indexes = (string(member) if isinstance(member, str) else str(member) for member in ref.members)
    return call("member", value, string(ref.name), "shape", *indexes)


def batch_shape(plates: Sequence[str], rows: str = "shape") -> str:
    return call("along", rows, *map(string, plates)) if plates else rows


def in_plates(network: Network, plates: Sequence[str], lines: list[str]) -> list[str]:
    contexts = (
        call("numpyro.plate", string(name), str(network.variables[name].size), f"dim=axis({string(name)}, shape)")
        for name in plates
    )
    return [f"with {', '.join(contexts)}:", *indented(lines)] if plates else lines


def gathered(terms: Sequence[Term], network: Network) -> Iterator[tuple[Term, Collection[str]]]:
    """Yield each term with the plates over which it is summed. Terms that run through whole plates become one."""
    if not any(ref.members for term in terms for ref in term_refs(term)):
        yield from ((term, ()) for term in terms)
        return
    alike: dict[tuple[Term, tuple[str, ...]], list[tuple[Term, tuple[object, ...]]]] = {}
    for term in terms:
        general = _General(network)
        key = general.term(term)
        fixed = {plate: used for plate, used in general.used.items() if used != {plate}}
        plain = all(len(used) == 1 and isinstance(min(used), int) for used in fixed.values())
        cell = tuple(min(used) for used in fixed.values()) if plain else ()
        alike.setdefault((key, tuple(fixed)) if plain else (term, ()), []).append((term, cell))
    for (key, plates), found in alike.items():
        size = math.prod(network.variables[plate].size for plate in plates)
        if plates and len(found) == len({cell for _, cell in found}) == size:
            yield key, plates
        else:
            yield from ((term, ()) for term, _ in found)


@dataclass
class _General(Copier):
    """Restates a term for every member of its plates, and records the members that it had."""

    network: Network
    used: dict[str, set[int | str]] = field(default_factory=dict)

    def ref(self, ref: Ref) -> Ref:
        plates = self.network.variables[ref.name].plates
        for plate, member in zip(plates, ref.members, strict=False):
            self.used.setdefault(plate, set()).add(member)
        return replace(ref, members=plates)

    def state(self, ref: Ref) -> None:
        return None

    def slice(self, parameter: str, states: Sequence[int | None]) -> str:
        return parameter

    def expression(self, expression: Expression) -> Expression:
        if not isinstance(expression, Entry):
            return super().expression(expression)
        return replace(expression, index=tuple(self.ref(i) if isinstance(i, Ref) else i for i in expression.index))
