"""Splits a dynamic network into parts that are independent given the data, and finds the interface of each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bndsl_compiler.exact.dynamic.structure import Structure
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Ints


@dataclass(frozen=True, slots=True)
class Part:
    names: tuple[str, ...]  # of its nodes, parents first
    choices: tuple[str, ...]  # its latent discrete variables
    discrete: tuple[Ref, ...]  # the interface: the slots that a step takes from the one before it
    continuous: tuple[Ref, ...]
    states: int  # of the discrete interface


@lru_cache(maxsize=8)
def independent_parts(structure: Structure) -> tuple[Part, ...]:
    """Return the connected components. The nodes that touch no latent variable make one part together."""
    groups = linked(structure, list(structure.phases), structure.latent)
    observed = [name for group in groups if structure.latent.isdisjoint(group) for name in group]
    groups = [group for group in groups if not structure.latent.isdisjoint(group)]
    return tuple(part_of(structure, group) for group in (observed, *groups) if group)


def part_of(structure: Structure, names: Sequence[str]) -> Part:
    read = structure.slots_read(names)
    interface = tuple(dict.fromkeys(_at_lag(slot, lag) for slot in read for lag in range(1, slot.lag + 1)))
    discrete = tuple(slot for slot in interface if structure.is_discrete(slot.name))
    return Part(
        names=tuple(names),
        choices=tuple(name for name in names if name in structure.latent and structure.is_discrete(name)),
        discrete=discrete,
        continuous=tuple(slot for slot in interface if not structure.is_discrete(slot.name)),
        states=math.prod(map(structure.size, discrete)),
    )


def handed_on(interface: Iterable[Ref]) -> tuple[Ref, ...]:
    """Return the next step's interface, with lags counted from this step."""
    return tuple(_at_lag(slot, slot.lag - 1) for slot in interface)


def _at_lag(slot: Ref, lag: int) -> Ref:
    return slot if lag == slot.lag else Ref(slot.name, lag, None, slot.component)


def slot_states(slices: TwoSlice, slots: Sequence[Ref], numbers: Ints) -> dict[Ref, Ints]:
    """Return the state of each discrete slot, from the number of their combination."""
    states = {}
    for slot in reversed(slots[1:]):
        numbers, states[slot] = np.divmod(numbers, slices.size(slot))
    return states | dict.fromkeys(slots[:1], numbers)


def state_number(slices: TwoSlice, slots: Sequence[Ref], states: Mapping[Ref, Ints]) -> Ints:
    number = np.zeros(1, dtype=int)
    for slot in slots:
        number = number * slices.size(slot) + states[slot]
    return number


def linked(structure: Structure, names: Sequence[str], links: set[str]) -> list[list[str]]:
    """Group the nodes, in order, so that each is with the `links` that it reads."""
    parents = {name: {slot.name: None for slot in structure.slots_read([name])} for name in names}
    reads = ((parent, name) for name in names for parent in parents[name] if parent in links)
    return connected_components(names, reads)
