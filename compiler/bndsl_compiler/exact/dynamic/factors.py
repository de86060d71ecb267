"""The factors of a time step: a discrete node's table, a variable's evidence, or the density of some Gaussians."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions import TABLES
from bndsl_compiler.exact.dynamic.beliefs import NO_COV, NO_MEAN, Belief, Penalties, Request
from bndsl_compiler.exact.dynamic.frontier import Slots, cells
from bndsl_compiler.exact.dynamic.gaussian_slice import GaussianSlice
from bndsl_compiler.exact.dynamic.two_slice import RowIndex, TwoSlice, assembled, count_of, take_rows
from bndsl_compiler.exact.gaussian.matrices import gram
from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.node_scope import States, case_numbers, density_counts, log_likelihood, log_table
from bndsl_compiler.exact.static.propagation import LogTable
from bndsl_compiler.ir.distributions import LIKELIHOOD, TABLE
from bndsl_compiler.ir.network import Distribution, Ref
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters


class TableColumns(NamedTuple):
    """The last axis of a table, over the rows `at`. Rows that have the same table share a column."""

    at: slice
    examples: RowIndex  # a row for each column
    of_row: Ints | None  # the column of each row; None where each row has its own

    @property
    def numbers(self) -> Ints:
        return np.arange(count_of(self.at)) if self.of_row is None else self.of_row


def columns_of(factors: Sequence[StepFactor], at: slice) -> TableColumns:
    """Find the columns of the factors' product."""
    if any(factor.by_row for factor in factors):
        return TableColumns(at, at, None)
    return _distinct([mark for factor in factors for mark in factor.marks or ()], at)


def _distinct(marks: Sequence[np.ndarray], at: slice) -> TableColumns:
    first, labels = group_rows([mark[at] for mark in marks], count_of(at))
    return TableColumns(at, at.start + first, labels)


def node_logs(slices: TwoSlice, name: str, parameters: Parameters, assumed: States, at: RowIndex) -> Floats:
    """Return the log probability of a node's assumed or observed state. An observed node is skipped where missing."""
    groups = []
    for places, reader, (phase,) in slices.split([name], at):
        if not phase:
            groups.append((places, np.full(1, -np.log(slices.size(Ref(name))) if name in slices.latent else 0.0)))
            continue
        states, needed = slices.states(phase, reader, assumed, places), slices.needed[name][reader.at]
        if not slices.is_discrete(name):
            observed = slices.observed[name][0][reader.at]
            groups.append((places, log_likelihood(phase.family, parameters, states, reader, observed)))
            continue
        logs, own = log_table(phase.family, parameters, states, reader, needed), states[Ref(name)][..., None]
        rank = max(logs.ndim, own.ndim)
        logs = np.take_along_axis(logs[(None,) * (rank - logs.ndim)], own[(None,) * (rank - own.ndim)], -1)[..., 0]
        groups.append((places, logs if name in slices.latent or needed.all() else np.where(needed, logs, 0.0)))
    return assembled(groups, count_of(at))


def node_point_masses(
    slices: TwoSlice, name: str, parameters: Parameters, assumed: States, at: RowIndex
) -> Floats | None:
    """Return 1 where `node_logs` is of a point mass and 0 elsewhere, or None if it never is."""
    groups = []
    for places, reader, (phase,) in slices.split([name], at) if name in slices.network.non_gaussian else ():
        counts, observed = None, slices.observed[name][0][reader.at]
        if phase:
            states = slices.states(phase, reader, assumed, places)
            counts = density_counts(phase.family, parameters, states, reader, observed)
        groups.append((places, np.zeros(1) if counts is None else 1 - counts))
    return assembled(groups, count_of(at)) if any(own.any() for _, own in groups) else None


class _Lookup:
    """Plans `node_logs` for a node whose cases are all tables, as one index into those tables laid end to end."""

    def __init__(self, slices: TwoSlice, name: str, assumed: States, at: RowIndex) -> None:
        size, latent, groups = slices.size(Ref(name)), name in slices.latent, []
        self._tables, self._others, start = list[Distribution](), np.array([1.0, 1 / size if latent else 1.0]), 2
        for places, reader, (phase,) in slices.split([name], at):
            entries = np.ones(1, dtype=int)
            if phase:
                states = slices.states(phase, reader, assumed, places)
                numbers = case_numbers(phase.family, states)
                for number, case in enumerate(phase.family.cases):
                    self._tables.append(case.distribution)
                    cell, cells = np.zeros(1, dtype=int), 1
                    for ref in (*case.distribution.table.indexes, Ref(name)):
                        cell, cells = cell * slices.size(ref) + states[ref], cells * slices.size(ref)
                    entries, start = np.where(numbers == number, start + cell, entries), start + cells
                entries = entries if latent else entries * slices.needed[name][reader.at]
            groups.append((places, entries))
        self._entries = assembled(groups, count_of(at)).astype(int)

    def logs(self, parameters: Parameters) -> Floats:
        tables = [TABLES[own.family].probs(parameters[own.table.parameter], own.success) for own in self._tables]
        return np.log(np.concatenate([self._others, *tables], axis=None)).take(self._entries)


def evidence_logs(slices: TwoSlice, name: str, at: RowIndex) -> Floats:
    """Return the hard and soft evidence on a latent discrete variable, as logs of shape (states, rows or 1)."""
    logs = np.zeros((slices.size(Ref(name)), 1))
    if name in slices.observed:
        other = slices.observed[name][at] & (slices.rows.columns[name][at] != np.arange(len(logs))[:, None])
        logs = np.where(other, -np.inf, 0.0)
    if name in slices.rows.likelihoods:
        counts = slices.network.variables[name].dynamic | (slices.timeline.steps[at] == 1)
        logs = logs + np.where(counts, np.log(slices.rows.likelihoods[name][:, at]), 0.0)
    return logs


class StepFactor(ABC):
    """A function of the latent discrete slots in `scope`. If `wanted`, the request needs their posterior."""

    informative = True  # False where it is 1 everywhere, and serves only to report a posterior
    marks: list[np.ndarray] | None = None  # rows with equal marks have equal tables; None where all rows may differ

    def __init__(self, slices: TwoSlice, names: Sequence[str], scope: Slots, wanted: bool) -> None:
        self.slices, self.names, self.scope, self.wanted = slices, tuple(names), scope, wanted
        self.sizes = {slot: slices.size(slot) for slot in scope}
        self.shape, self.row_cells = tuple(self.sizes.values()), cells(scope, self.sizes)
        self._continuous: Slots = ()

    @cached_property
    def grid(self) -> States:
        """Every combination of the states, with an axis for each slot and then one for the rows."""
        return dict(zip(self.scope, np.indices((*self.shape, 1), sparse=True), strict=False))

    @cached_property
    def _states(self) -> States:
        """The same, each of shape (combinations, 1)."""
        states = np.indices(self.shape).reshape(len(self.scope), math.prod(self.shape), 1)
        return dict(zip(self.scope, states, strict=True))

    @property
    def by_row(self) -> bool:
        """Whether each row needs a column of its own."""
        return self.marks is None

    @abstractmethod
    def evaluate(
        self, parameters: Parameters, penalties: Penalties, columns: TableColumns
    ) -> tuple[LogTable, tuple[Floats, ...]]:
        """Return the table, (*scope, columns or 1), and the mean and covariance of any wanted Gaussians."""

    def belief(self, columns: TableColumns, posterior: Floats, moments: tuple[Floats, ...]) -> Belief:
        weights = posterior.reshape(-1, posterior.shape[-1])
        (mean, cov), source = moments or (NO_MEAN, NO_COV), (self, columns.at.start)
        return Belief(self.names, columns.examples, weights, self._states, self._continuous, mean, cov, source)

    def _filled(self, logs: Floats) -> Floats:
        return logs if logs.shape[:-1] == self.shape else np.broadcast_to(logs, (*self.shape, logs.shape[-1]))


class _DiscreteFactor(StepFactor):
    def __init__(self, slices: TwoSlice, name: str, scope: Slots, wanted: bool) -> None:
        super().__init__(slices, [name], scope, wanted)
        self._own_columns: dict[int, TableColumns] = {}

    def evaluate(
        self, parameters: Parameters, penalties: Penalties, columns: TableColumns
    ) -> tuple[LogTable, tuple[()]]:
        at, rows, places = columns.at, columns.examples, None
        if columns.of_row is None and self.marks is not None:  # it is cheaper to compute each distinct table once
            if at.start not in self._own_columns:
                self._own_columns[at.start] = _distinct(self.marks, at)
            _, rows, places = self._own_columns[at.start]
        return LogTable(self._filled(take_rows(self._logs(parameters, at.start, rows), places))), ()

    @abstractmethod
    def _logs(self, parameters: Parameters, piece: int, at: RowIndex) -> Floats: ...


class NodeFactor(_DiscreteFactor):
    """The conditional probability table of a discrete node, or the likelihood of a numeric one that is not Gaussian."""

    def __init__(self, slices: TwoSlice, name: str, request: Request) -> None:
        own = (Ref(name),) if name in slices.latent else ()
        super().__init__(slices, name, (*slices.slots_read([name]), *own), request.families and name in request.names)
        phases, self._lookups = slices.phases[name], dict[int, _Lookup]()
        roles = {case.distribution.role for phase in phases if phase for case in phase.family.cases}
        self._tabular = roles <= {TABLE}
        if LIKELIHOOD in roles:
            self.row_cells *= 1 if own else slices.size(Ref(name))
        else:
            self.marks, self.row_cells = self._marks(name), 1

    def _marks(self, name: str) -> list[np.ndarray]:
        slices = self.slices
        phases, count = slices.phases[name], slices.rows.count
        numbers = np.array([phases.index(phase) for phase in phases], np.min_scalar_type(len(phases)))
        observed: dict[Ref, Ints] = {}
        for places, reader, (phase,) in slices.split([name], slice(0, count)):
            for ref in (*phase.family.discrete, Ref(name)) if phase else ():
                if ref.name not in slices.latent:
                    observed.setdefault(ref, np.zeros(count, dtype=int))[places] = reader.cells(ref)
        return [numbers[slices.timeline.epochs], slices.needed[name], *observed.values()]

    def evaluate(
        self, parameters: Parameters, penalties: Penalties, columns: TableColumns
    ) -> tuple[LogTable, tuple[()]]:
        table, _ = super().evaluate(parameters, penalties, columns)
        points = node_point_masses(self.slices, self.names[0], parameters, self.grid, columns.examples)
        return (table if points is None else table._replace(densities=-np.broadcast_to(points, table.values.shape))), ()

    def _logs(self, parameters: Parameters, piece: int, at: RowIndex) -> Floats:
        if not self._tabular:
            return node_logs(self.slices, self.names[0], parameters, self.grid, at)
        if piece not in self._lookups:
            self._lookups[piece] = _Lookup(self.slices, self.names[0], self.grid, at)
        return self._lookups[piece].logs(parameters)


class EvidenceFactor(_DiscreteFactor):
    """The evidence on a latent discrete variable. It also reports the variable's marginal."""

    def __init__(self, slices: TwoSlice, name: str, request: Request) -> None:
        super().__init__(slices, name, (Ref(name),), not request.families and name in request.names)
        self.informative = name in slices.observed or name in slices.rows.likelihoods
        if name not in slices.rows.likelihoods:
            self.marks = [slices.observed[name], slices.rows.columns[name]] if name in slices.observed else []

    @property
    def by_row(self) -> bool:
        return self.wanted or self.marks is None

    def _logs(self, parameters: Parameters, piece: int, at: RowIndex) -> Floats:
        return evidence_logs(self.slices, self.names[0], at)


class GaussianFactor(StepFactor):
    """The density of the observations in a block that reads no latent Gaussian of an earlier step."""

    def __init__(self, slices: TwoSlice, names: Sequence[str], request: Request) -> None:
        scope = tuple(slot for slot in slices.slots_read(names) if slices.is_discrete(slot.name))
        asked = [name for name in names if name in request.names]
        super().__init__(slices, asked, scope, bool(asked))
        self.slice, self.trial = GaussianSlice(slices, names), request.trial
        self._places = self.slice.wanted(request)
        self._continuous = tuple(self.slice.slots[place] for place in self._places)
        gaps = np.isnan(self.slice.values).any()
        self.row_cells *= len(self.slice.slots) ** (2 if gaps else 1)
        complete = len(self.slice.values) == len(self.slice.slots) and not gaps
        self._only_density = complete and not (self._places or self.trial)

    def evaluate(
        self, parameters: Parameters, penalties: Penalties, columns: TableColumns
    ) -> tuple[LogTable, tuple[Floats, ...]]:
        direct = self._only_density and not penalties
        if direct and (logs := self.slice.log_density(parameters, self._states, columns.at)) is not None:
            return LogTable(logs.reshape(*self.shape, -1)), ()
        found = self.slice.update(parameters, penalties, self._states, columns.at, self._places, self.trial)
        arrays = (found.mean, gram(found.cov_sqrt)) if self._places else ()
        moments = tuple(np.broadcast_to(array, (len(found.logs), *array.shape[1:])) for array in arrays)
        densities = -found.point_masses.reshape(*self.shape, -1) if found.point_masses.any() else None
        return LogTable(found.logs.reshape(*self.shape, -1), densities), moments
