"""The structure of the two-slice temporal Bayesian network (2TBN) of a model: what each node reads at each step.

A *slot* is a latent variable, or a component of one, at a lag. A step reads latent values only through slots, so a
latent static variable is copied from step to step, and so is one at a fixed step such as `X[1]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.timeline import lines_at
from bndsl_compiler.exact.node_scope import NodeScope, node_scope_of
from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.network import Case, Network, Ref, Role, case_refs
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.transforms.intervene import deterministic_copy, regime_inputs
from bndsl_compiler.ir.transforms.unroll import step_name


class Pattern(NamedTuple):
    """All that the structure takes from the data."""

    steps: tuple[int, ...]  # the first of each epoch, and one more that says whether the last epoch has a second step
    observed: frozenset[str]  # the variables that have a column
    latent: frozenset[str]
    needed: tuple[tuple[str, tuple[bool, ...]], ...]  # the nodes that count, and in which epochs


@dataclass(frozen=True, slots=True, eq=False)
class Phase:
    """The cases of a node that apply together at some steps."""

    family: NodeScope
    numbers: tuple[int, ...]  # of those cases, among all of the node's; none where it is only copied
    slots: Mapping[Ref, Ref]  # the slot of each reference to a latent variable


class Structure:
    """Its `network` is the model's, with a variable for each fixed step that is kept and the `constants` that copy."""

    def __init__(self, network: Network, pattern: Pattern) -> None:
        self._pattern, self.latent = pattern, set(pattern.latent)
        self._variables, self._parameters = dict(network.variables), dict(network.parameters)
        self.network = Network(self._variables, network.nodes, self._parameters)
        self.constants: dict[str, Floats] = {}
        self.holders: dict[str, str] = {}  # each variable that keeps a fixed step, and whose
        self._held: dict[str, set[int]] = {}
        own = {name: self._node_phases(name, needed) for name, needed in pattern.needed}
        self.phases: dict[str, list[Phase | None]] = {}  # by node, parents first, and then by epoch
        for name, phases in own.items():
            self.phases[name] = phases
            self.phases |= dict(self._holder(name, step) for step in sorted(self._held.get(name, ())))
        self._slots_read: dict[tuple[str, ...], tuple[Ref, ...]] = {}

    def size(self, slot: Ref) -> int:
        return self._variables[slot.name].size

    def is_discrete(self, name: str) -> bool:
        return self._variables[name].discrete

    def is_gaussian(self, name: str) -> bool:
        """Whether the node belongs to a Gaussian block. Every other node contributes a table for each row."""
        return not (self.is_discrete(name) or name in self.network.non_gaussian)

    def slots_read(self, names: Iterable[str]) -> tuple[Ref, ...]:
        if (key := tuple(names)) not in self._slots_read:
            phases = dict.fromkeys(phase for name in key for phase in self.phases[name] if phase)
            self._slots_read[key] = tuple(dict.fromkeys(slot for phase in phases for slot in phase.slots.values()))
        return self._slots_read[key]

    def _node_phases(self, name: str, needed: tuple[bool, ...]) -> list[Phase | None]:
        cases = self.network.nodes[name]
        phases: list[Phase | None] = []
        distinct: dict[Any, Phase] = {}
        families: dict[tuple[int, ...], NodeScope] = {}
        for epoch, (step, stop) in enumerate(pairwise(self._pattern.steps)):
            if not (lines := lines_at(self.network, name, step)):
                carried = name in self.latent and not self._variables[name].dynamic
                phases.append(distinct.setdefault((), self._copy(name, Ref(name, 1))) if carried else None)
                continue
            if lines[0].distribution.role is GIVEN:
                phases.append(None if name in self.network.non_gaussian else self._given(name))
                continue
            numbers = tuple(number for number, case in enumerate(cases) if any(case is line for line in lines))
            if numbers not in families:
                families[numbers] = node_scope_of(self.network, name, lines)
            family = families[numbers]
            refs = (*family.discrete, *family.continuous) if self.is_gaussian(name) else family.discrete
            slots = {ref: self._slot(ref, step, stop) for ref in refs if ref.name in self.latent}
            read = {ref.name for case in lines for ref in case_refs(case)}
            if needed[epoch] or read <= self._pattern.observed | {ref.name for ref in slots}:
                phases.append(distinct.setdefault((numbers, *slots.values()), Phase(family, numbers, slots)))
            else:
                phases.append(None)  # nothing needs it in this epoch, and so nothing supplies its parents
        return phases

    def _slot(self, ref: Ref, step: int, stop: int) -> Ref:
        """Return the slot in which the steps from `step` up to `stop` find a latent value."""
        if ref.step is None:
            return ref
        reads = (read for cases in self.network.nodes.values() for case in cases for read in case_refs(case))
        if stop == step + 1 and step - ref.step <= max(1, *(read.lag for read in reads if read.name == ref.name)):
            return Ref(ref.name, step - ref.step, component=ref.component)
        self._held.setdefault(ref.name, set()).add(ref.step)
        return Ref(step_name(ref.name, ref.step), 1, component=ref.component)

    def _holder(self, name: str, step: int) -> tuple[str, list[Phase | None]]:
        """Add a variable that copies `name` up to a step, and then keeps that value."""
        holder = step_name(name, step)
        self._variables[holder] = replace(self._variables[name], name=holder)
        self.latent.add(holder)
        self.holders[holder] = name
        following, keeping = self._copy(holder, Ref(name)), self._copy(holder, Ref(holder, 1))
        return holder, [following if start <= step else keeping for start in self._pattern.steps[:-1]]

    def _given(self, name: str) -> Phase:
        """Return a phase that copies the node's own column, so that its observation has a likelihood of 1."""
        source = regime_inputs(name)[1]
        self._variables[source] = replace(self._variables[name], name=source, role=Role.INPUT)
        copy, literal, value = deterministic_copy(self._variables[source], Ref(source))
        self._parameters[literal.name] = literal
        # A Gaussian of this variance has density 1 at its mean. A point mass would need the slower filter.
        self.constants[literal.name] = value if self.is_discrete(name) else np.array(1 / (2 * math.pi))
        return Phase(node_scope_of(self.network, name, [Case(copy)]), (), {})

    def _copy(self, name: str, source: Ref) -> Phase:
        copy, literal, value = deterministic_copy(self._variables[name], source)
        self._parameters[literal.name], self.constants[literal.name] = literal, value
        family = node_scope_of(self.network, name, [Case(copy)])
        return Phase(family, (), {ref: ref for ref in (*family.discrete, *family.continuous)})


structure_of = lru_cache(maxsize=8)(Structure)  # most series of one model have the same pattern
