"""Lays the two-slice temporal Bayesian network of `structure.py` over the rows of a series."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.dynamic.structure import Pattern, Phase, structure_of
from bndsl_compiler.exact.dynamic.timeline import Timeline, given_steps
from bndsl_compiler.exact.node_scope import States, term_columns
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExactInSeries
from bndsl_compiler.exact.static.likelihoods import describe_missing_parent
from bndsl_compiler.ir.distributions import UNDECIDED
from bndsl_compiler.ir.network import Case, Condition, Network, Ref, Role, Variable, case_terms
from bndsl_compiler.ir.parameters import Flags, Ints, Parameters
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.cycles import with_cycles
from bndsl_compiler.ir.transforms.intervene import regime_inputs
from bndsl_grammar.diagnostics import Diagnostic, error

RowIndex = slice | Ints  # some rows, or some places in an array
_EVERY = slice(None)
Group = tuple[RowIndex, Reader, list[Phase | None]]


class TwoSlice:
    """Says what each node reads at each step, and what is latent. It reads no parameters, so it outlives an EM step."""

    def __init__(self, network: Network, rows: Rows, wanted: Mapping[str, Flags], exact: bool = True) -> None:
        """`wanted` holds, for each target, the rows in which it is asked for.

        Unless `exact`, a likelihood node may have Gaussian parents that are not observed, which no engine here allows.
        """
        rows = _with_empty_columns(network, with_cycles(network, rows))
        self.timeline = Timeline(network, rows)
        self.observed = {name: _observed(column) for name, column in rows.columns.items() if name in network.variables}
        self.needed = self.timeline.needed(self._sources(wanted))
        self.counted = self.needed  # the rows in which a softmax or regularized node counts in learning
        latent = {name for name, needed in self.needed.items() if (needed & ~self.complete(name)).any()}
        latent = latent.union(rows.likelihoods) - network.non_gaussian.keys()  # a count is never held in a slot
        columns = {name: _filled(rows.columns[name], observed) for name, observed in self.observed.items()}
        columns |= {regime_inputs(name)[1]: columns[name] for name, _ in given_steps(network)}
        self.rows = replace(rows, columns=columns)
        self._require_inputs(latent)
        self.structure = own = structure_of(network, self._pattern(latent))
        self.network, self.latent, self.phases, self.slots_read = own.network, own.latent, own.phases, own.slots_read
        self.size, self.is_discrete, self.is_gaussian = own.size, own.is_discrete, own.is_gaussian
        self.needed |= {holder: np.ones(rows.count, dtype=bool) for holder in own.holders}
        self._require_observed_parents(exact)
        self._splits: dict[tuple[int | str, ...], list[Group]] = {}

    def complete(self, name: str) -> Flags:
        """Return the rows in which every component of a variable is observed."""
        if name not in self.observed:
            return np.zeros(self.timeline.rows.count, dtype=bool)
        observed = self.observed[name]
        return observed if observed.ndim == 1 else np.logical_and.reduce(observed)

    def with_constants(self, parameters: Parameters) -> Parameters:
        return {**parameters, **self.structure.constants}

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
        censoring = [
            (own.condition.ref.name, self.timeline.read_by(own.condition.ref, sources[name] & applies))
            for name, case, applies in self._censored_cases()
            for own in case.distribution.censoring
        ]
        for name, marked in (*wanted.items(), *soft.items(), *censoring):
            sources[name] = marked | sources.get(name, False)
        return sources

    def _censored_cases(self) -> Iterator[tuple[str, Case, Flags]]:
        network = self.timeline.network
        for name in network.non_gaussian:
            censored = (case for case in network.nodes[name] if case.distribution.censoring)
            yield from ((name, case, self.timeline.applying(name, case)) for case in censored)

    def may_be_censored(self, name: str) -> Flags:
        """Return the rows in which a recorded value is, or for all that is observed may be, only a bound."""
        found = np.zeros(self.rows.count, dtype=bool)
        for _, case, applies in (own for own in self._censored_cases() if own[0] == name):
            reader = Reader(self.timeline.rows, rows := np.flatnonzero(applies))

            def may_hold(condition: Condition, reader: Reader = reader) -> Flags:
                return np.isin(reader.cells(condition.ref), (MISSING_STATE, *condition.states))

            holds = np.any([may_hold(own.condition) for own in case.distribution.censoring], axis=0)
            guard = [may_hold(condition) for condition in case.guard if condition.ref.name in self.observed]
            found[rows] |= np.all([holds, *guard], axis=0)
        return found

    def _pattern(self, latent: set[str]) -> Pattern:
        timeline, needed = self.timeline, []
        for name, cases in timeline.network.nodes.items():
            epochs = timeline.in_epochs(self.needed[name])
            # A decision that the data gives, and that has no policy, is as good as an input.
            if any(epochs) and (name in latent or all(case.distribution.role is not UNDECIDED for case in cases)):
                needed.append((name, epochs))
        steps = *timeline.epoch_starts, min(timeline.longest + 1, timeline.epoch_starts[-1] + 2)
        return Pattern(steps, frozenset(self.observed), frozenset(latent), tuple(needed))

    def _require_inputs(self, latent: set[str]) -> None:
        for name, variable in self.timeline.network.variables.items():
            if variable.role is Role.INPUT and name in latent:
                row = int((self.needed[name] & ~self.complete(name)).argmax())
                hint = f"Fill it in, or give `{name}` a distribution in place of `input`."
                raise error(f"the input `{name}` has no value", variable.span, hint, self.rows.place(row))
        for name, steps in given_steps(self.timeline.network):
            if (missing := self.needed[name] & self.timeline.at_steps(steps) & ~self.complete(name)).any():
                row = int(missing.argmax())
                message = f"`{name}[{self.timeline.steps[row]}]` is an input, and has no value"
                hint = "Fill it in, or give those steps a distribution in place of `input`."
                raise error(message, self.timeline.network.variables[name].span, hint, self.rows.place(row))

    def _require_observed_parents(self, exact: bool) -> None:
        """Refuse a missing continuous parent of a likelihood node, and a missing count that another node reads."""
        counts = self.network.non_gaussian
        for name, phases in self.phases.items():
            if name in counts and not self.network.variables[name].dynamic:  # nothing would carry it from step to step
                self._require_observed(name, Ref(name, component=0), self.needed[name], self.network.nodes[name][0])
            lines = ((epoch, case) for epoch, phase in enumerate(phases) if phase for case in phase.family.cases)
            for epoch, case in lines if counts or not self.is_gaussian(name) else ():
                for ref in term_columns(self.network, case_terms(case)):
                    if ref.name in counts or (exact and ref.name in self.latent and not self.is_gaussian(name)):
                        self._require_observed(name, ref, self.needed[name] & (self.timeline.epochs == epoch), case)

    def _require_observed(self, name: str, parent: Ref, readers: Flags, case: Case) -> None:
        missing = self.timeline.read_by(parent, readers)
        if parent.name in self.observed:
            bounds = self.may_be_censored(parent.name) & (parent != Ref(name, component=0))
            missing = missing & (bounds | ~self.observed[parent.name][parent.component])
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


def _with_empty_columns(network: Network, rows: Rows) -> Rows:
    """Add the columns that are read even where they hold nothing, and that the data lacks."""
    cases = (case for name in network.non_gaussian for case in network.nodes[name])
    names = {own.condition.ref.name for case in cases for own in case.distribution.censoring}
    names.update(network.non_gaussian, dict(given_steps(network)))
    empty = {name: missing_column(network.variables[name], rows.count) for name in names - rows.columns.keys()}
    return replace(rows, columns={**rows.columns, **empty}) if empty else rows


def missing_column(variable: Variable, count: int) -> NDArray[Any]:
    return np.full(count, MISSING_STATE) if variable.discrete else np.full((variable.size, count), np.nan)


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
