"""The two-slice temporal Bayesian network (2TBN) of a model, given which values are missing from the data.

A *slot* is a latent variable, or a component of one, at a lag. A step reads latent values only through slots, so a
latent static variable is copied from step to step, and so is one at a fixed step such as `X[1]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.dynamic.timeline import Timeline, lines_at
from bndsl_compiler.exact.node_scope import NodeScope, States, node_scope_of, term_columns
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExactInSeries
from bndsl_compiler.exact.static.likelihoods import describe_missing_parent
from bndsl_compiler.ir.distributions import UNDECIDED
from bndsl_compiler.ir.network import Case, Network, Ref, Role, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.intervene import deterministic_copy
from bndsl_compiler.ir.transforms.unroll import step_name
from bndsl_grammar.diagnostics import Diagnostic, error

RowIndex = slice | Ints  # some rows, or some places in an array
_EVERY = slice(None)


@dataclass(frozen=True, slots=True, eq=False)
class Phase:
    """The cases of a node that apply together at some steps."""

    family: NodeScope
    numbers: tuple[int, ...]  # of those cases, among all of the node's; none where it is only copied
    slots: Mapping[Ref, Ref]  # the slot of each reference to a latent variable


Group = tuple[RowIndex, Reader, list[Phase | None]]


class TwoSlice:
    """Says what each node reads at each step, and what is latent. It reads no parameters, so it outlives an EM step."""

    def __init__(self, network: Network, rows: Rows, wanted: Mapping[str, Flags]) -> None:
        """`wanted` holds, for each target, the rows in which it is asked for."""
        if absent := network.non_gaussian.keys() - rows.columns.keys():
            rows = replace(rows, columns={**rows.columns, **dict.fromkeys(absent, np.full((1, rows.count), np.nan))})
        self.timeline = Timeline(network, rows)
        self.observed = {name: _observed(column) for name, column in rows.columns.items() if name in network.variables}
        self.needed = self.timeline.needed(self._sources(wanted))
        self.counted = self.needed  # the rows in which a softmax or regularized node counts in learning
        self.latent = {name for name, needed in self.needed.items() if (needed & ~self.complete(name)).any()}
        self.latent |= set(rows.likelihoods)
        self.latent -= network.non_gaussian.keys()  # a count is read from the rows, and never held in a slot
        columns = {name: _filled(rows.columns[name], observed) for name, observed in self.observed.items()}
        self.rows = replace(rows, columns=columns)
        self.constants: dict[str, Floats] = {}
        self._variables, self._parameters = dict(network.variables), dict(network.parameters)
        self.network = Network(self._variables, network.nodes, self._parameters)
        self._require_inputs()
        self.holders: dict[str, str] = {}  # each variable that keeps a fixed step, and whose
        self._held: dict[str, set[int]] = {}
        own = {name: self._node_phases(name) for name in network.nodes if self._counts(name)}
        self.phases: dict[str, list[Phase | None]] = {}  # by node, parents first, and then by epoch
        for name, phases in own.items():
            self.phases[name] = phases
            self.phases |= dict(self._holder(name, step) for step in sorted(self._held.get(name, ())))
        self._require_observed_parents()
        self._slots_read: dict[tuple[str, ...], tuple[Ref, ...]] = {}
        self._splits: dict[tuple[int | str, ...], list[Group]] = {}

    def complete(self, name: str) -> Flags:
        """Return the rows in which every component of a variable is observed."""
        if name not in self.observed:
            return np.zeros(self.timeline.rows.count, dtype=bool)
        observed = self.observed[name]
        return observed if observed.ndim == 1 else np.logical_and.reduce(observed)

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

    def with_constants(self, parameters: Parameters) -> Parameters:
        return {**parameters, **self.constants}

    def split(self, names: Sequence[str], at: RowIndex) -> Iterable[Group]:
        """Group the rows `at` by the nodes' phases. Give each group's places in `at`, its reader and its phases."""
        if not isinstance(at, slice):
            return self._split(names, at)
        if (key := (at.start, at.stop, *names)) not in self._splits:
            self._splits[key] = list(self._split(names, at))
        return self._splits[key]

    def _split(self, names: Sequence[str], at: RowIndex) -> Iterator[Group]:
        groups: dict[tuple[Phase | None, ...], list[int]] = {}
        for epoch in range(len(self.timeline.epoch_starts)):
            groups.setdefault(tuple(self.phases[name][epoch] for name in names), []).append(epoch)
        if len(groups) == 1:
            yield _EVERY, Reader(self.rows, at), list(*groups)
            return
        epochs, count = self.timeline.epochs[at], len(self.timeline.epoch_starts)
        for phases, members in groups.items():
            chosen = epochs == members[0] if len(members) == 1 else np.bincount(members, minlength=count)[epochs]
            if len(places := chosen.nonzero()[0]) == len(epochs):
                yield _EVERY, Reader(self.rows, at), list(phases)
                return
            if len(places):
                yield *self._among(at, places), list(phases)

    def _among(self, at: RowIndex, places: Ints) -> tuple[RowIndex, Reader]:
        """Neighbouring places become a slice, which indexes with no copy."""
        first, stop = int(places[0]), int(places[-1]) + 1
        if not isinstance(at, slice):
            return places, Reader(self.rows, at[places])
        if stop - first > len(places):
            return places, Reader(self.rows, at.start + places)
        return slice(first, stop), Reader(self.rows, slice(at.start + first, at.start + stop))

    def states(self, phase: Phase, reader: Reader, assumed: States, places: RowIndex = _EVERY) -> dict[Ref, Ints]:
        """Return the states of a node and its discrete parents, from the data or as `assumed` for the slots."""
        family, own = phase.family, Ref(phase.family.variable.name)
        slots = {own: own, **phase.slots}
        return {
            ref: take_rows(assumed[slots[ref]], places) if ref.name in self.latent else reader.cells(ref)
            for ref in ((*family.discrete, own) if family.variable.discrete else family.discrete)
        }

    def _sources(self, wanted: Mapping[str, Flags]) -> dict[str, Flags]:
        """Return, for each variable, the rows in which it is asked for or has evidence."""
        sources = {name: own if own.ndim == 1 else np.logical_or.reduce(own) for name, own in self.observed.items()}
        soft = {name: (weights != 1).any(axis=0) for name, weights in self.timeline.rows.likelihoods.items()}
        for name, marked in (*wanted.items(), *soft.items()):
            sources[name] = marked | sources.get(name, False)
        return sources

    def _counts(self, name: str) -> bool:
        """A decision that the data gives, and that has no policy, is as good as an input."""
        undecided = any(case.distribution.role is UNDECIDED for case in self.network.nodes[name])
        return bool(self.needed[name].any()) and not (undecided and name not in self.latent)

    def _node_phases(self, name: str) -> list[Phase | None]:
        cases, starts = self.network.nodes[name], self.timeline.epoch_starts
        phases: list[Phase | None] = []
        distinct: dict[Any, Phase] = {}
        families: dict[tuple[int, ...], NodeScope] = {}
        for epoch, (step, stop) in enumerate(zip(starts, [*starts[1:], self.timeline.longest + 1], strict=True)):
            if not (lines := lines_at(self.network, name, step)):
                carried = name in self.latent and not self._variables[name].dynamic
                phases.append(distinct.setdefault((), self._copy(name, Ref(name, 1))) if carried else None)
                continue
            numbers = tuple(number for number, case in enumerate(cases) if any(case is line for line in lines))
            if numbers not in families:
                families[numbers] = node_scope_of(self.network, name, lines)
            family = families[numbers]
            refs = (*family.discrete, *family.continuous) if self.is_gaussian(name) else family.discrete
            slots = {ref: self._slot(ref, step, stop) for ref in refs if ref.name in self.latent}
            read = {ref.name for case in lines for ref in case_refs(case)}
            if read <= self.observed.keys() | {ref.name for ref in slots} or self._used(name, epoch):
                phases.append(distinct.setdefault((numbers, *slots.values()), Phase(family, numbers, slots)))
            else:
                phases.append(None)  # nothing needs it in this epoch, and so nothing supplies its parents
        return phases

    def _used(self, name: str, epoch: int) -> bool:
        return bool(self.needed[name][self.timeline.epochs == epoch].any())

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
        self.needed[holder] = np.ones(self.rows.count, dtype=bool)
        following, keeping = self._copy(holder, Ref(name)), self._copy(holder, Ref(holder, 1))
        return holder, [following if start <= step else keeping for start in self.timeline.epoch_starts]

    def _copy(self, name: str, source: Ref) -> Phase:
        copy, literal, value = deterministic_copy(self._variables[name], source)
        self._parameters[literal.name], self.constants[literal.name] = literal, value
        family = node_scope_of(self.network, name, [Case(copy)])
        return Phase(family, (), {ref: ref for ref in (*family.discrete, *family.continuous)})

    def _require_inputs(self) -> None:
        for name, variable in self._variables.items():
            if variable.role is Role.INPUT and name in self.latent:
                row = int((self.needed[name] & ~self.complete(name)).argmax())
                hint = f"Fill it in, or give `{name}` a distribution in place of `input`."
                raise error(f"the input `{name}` has no value", variable.span, hint, self.rows.place(row))

    def _require_observed_parents(self) -> None:
        """Refuse a missing continuous parent of a likelihood node, and a missing count that another node reads."""
        counts = self.network.non_gaussian
        for name, phases in self.phases.items():
            if name in counts and not self._variables[name].dynamic:  # nothing would carry it from step to step
                self._require_observed(name, Ref(name, component=0), self.needed[name], self.network.nodes[name][0])
            lines = ((epoch, case) for epoch, phase in enumerate(phases) if phase for case in phase.family.cases)
            for epoch, case in lines if counts or not self.is_gaussian(name) else ():
                for ref in term_columns(self.network, case_terms(case)):
                    if ref.name in counts or (ref.name in self.latent and not self.is_gaussian(name)):
                        self._require_observed(name, ref, self.needed[name] & (self.timeline.epochs == epoch), case)

    def _require_observed(self, name: str, parent: Ref, readers: Flags, case: Case) -> None:
        missing = self.timeline.read_by(parent, readers)
        if parent.name in self.observed:
            missing = missing & ~self.observed[parent.name][parent.component]
        if missing.any():
            row = int(missing.argmax())
            message = f"there is no exact answer, since {describe_missing_parent(self.network, name, parent)}"
            hint = f"In a series, `{parent.name}` must be observed there."
            raise NotExactInSeries(Diagnostic(message, case.span, hint), row, self.rows.place(row), parent.lag)


def take_rows(values: NDArray[Any], places: RowIndex | None) -> NDArray[Any]:
    """Index the last axis, unless it has length 1 and so stands for all rows."""
    if places is None or values.shape[-1] == 1:
        return values
    return values[..., places] if isinstance(places, slice) else values.take(places, axis=-1)


def assembled(parts: Sequence[tuple[RowIndex, NDArray[Any]]], count: int) -> NDArray[Any]:
    """Put the arrays of the groups from `TwoSlice.split` back in the order of the rows."""
    if len(parts) == 1:
        return parts[0][1]
    shapes = {values.shape[:-1] for _, values in parts}
    whole = np.empty((*(np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()), count))
    for places, values in parts:
        whole[..., places] = values
    return whole


def count_of(at: RowIndex) -> int:
    return at.stop - at.start if isinstance(at, slice) else len(at)


def _observed(column: NDArray[Any]) -> Flags:
    return column != MISSING_STATE if column.ndim == 1 else ~np.isnan(column)


def _filled(column: NDArray[Any], observed: Flags) -> NDArray[Any]:
    """Replace missing values by zeros, so that what is masked later stays finite."""
    return column if observed.all() else np.where(observed, column, 0)


def pieces(start: int, stop: int, most: int) -> list[slice]:
    """Cut a range into pieces of nearly equal size, none longer than `most`."""
    if stop - start <= most:
        return [slice(start, stop)] * (stop > start)
    edges = np.linspace(start, stop, 1 + -(-(stop - start) // most)).astype(int).tolist()
    return [slice(*pair) for pair in pairwise(edges)]


def relabelled(codes: Ints) -> tuple[Ints, Ints]:
    """Return what `np.unique` does with its inverse, but without sorting where the codes are small."""
    if codes.max(initial=0) > 4 * len(codes):
        return np.unique(codes, return_inverse=True)
    used = np.bincount(codes) > 0
    return np.flatnonzero(used), (np.cumsum(used) - 1)[codes]


def distinct_columns(cells: np.ndarray) -> tuple[np.ndarray, Ints]:
    """Return the distinct columns of flags or state numbers, and which of them each column is."""
    labels = np.zeros(cells.shape[1], dtype=int)
    for row in cells:
        if (largest := int(row.max())) != row.min():
            labels = relabelled(labels * (largest + 1) + row)[1]
    return cells[:, examples(labels)], labels


def examples(labels: Ints) -> Ints:
    """Return an index at which each label occurs."""
    places = np.zeros(labels.max() + 1, dtype=int)
    places[labels] = np.arange(len(labels))
    return places
