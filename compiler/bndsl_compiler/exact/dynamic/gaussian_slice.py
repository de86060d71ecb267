"""The Gaussian nodes of one time slice, as a linear system on the state that the slice before it passes on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Penalties, Request
from bndsl_compiler.exact.dynamic.parts import handed_on
from bndsl_compiler.exact.dynamic.structure import Phase
from bndsl_compiler.exact.dynamic.two_slice import Group, RowIndex, TwoSlice, assembled, count_of, take_rows
from bndsl_compiler.exact.gaussian.conditioning import State, condition, log_density, no_state
from bndsl_compiler.exact.gaussian.systems import Equation, Member, System, equation_of, noise_penalty, system_of
from bndsl_compiler.exact.kernels.kalman import OVERFLOW, SERIES_TOLERANCE
from bndsl_compiler.exact.node_scope import States, component_refs, noise_cov_sqrts
from bndsl_compiler.exact.precision import keys_of, perturbed
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters


class Prior(NamedTuple):
    """The incoming state of each row: mean + cov_sqrt · u, where u is standard normal."""

    mean: Floats  # (n, rows)
    cov_sqrt: Floats  # (n, n, rows), lower triangular
    rounding: Floats  # (n, n, rows) as in `Workspace`; empty where no observation can be a point mass


class Update(NamedTuple):
    """Reported variables = mean + onward · the next u + cov_sqrt · noise, for c combinations of discrete states."""

    logs: Floats  # (c, rows) the log density, less any penalty
    point_masses: Floats  # (c or 1, rows or 1) how many observations lie on one
    mean: Floats  # (c, variables, rows)
    onward: Floats  # (c, variables, n, rows or 1)
    cov_sqrt: Floats  # (c, variables, any width, rows or 1)
    rounding: Floats  # (n, n, rows) or empty


class GaussianSlice:
    """Its variables, or `slots`, are the `size` of the incoming state, and then every component of its nodes."""

    def __init__(self, slices: TwoSlice, names: Sequence[str], interface: tuple[Ref, ...] = ()) -> None:
        self.slices, self.names, self.size = slices, tuple(names), len(interface)
        own = (slot for name in names for slot in component_refs(slices.network, Ref(name)))
        self.slots = (*interface, *own)
        self.places = {slot: place for place, slot in enumerate(self.slots)}
        self.outgoing = [self.places[slot] for slot in handed_on(interface)]
        flags = {slot: self._seen(slot) for slot in self.slots[self.size :] if slot.name in slices.observed}
        flags = {slot: seen for slot, seen in flags.items() if seen.any()}
        self.observed = [self.places[slot] for slot in flags]
        self.values: Floats = np.empty((len(flags), slices.rows.count))  # with NaN for a missing value
        for row, (slot, seen) in zip(self.values, flags.items(), strict=True):
            row[:] = np.where(seen, slices.rows.columns[slot.name][slot.component], np.nan)
        self._members: dict[Phase, Member] = {}

    def wanted(self, request: Request) -> list[int]:
        """Return the places of the hidden slots that a request is about."""
        names = request.names.intersection(self.names)
        read = {self.places.get(slot) for slot in self.slices.slots_read(sorted(names))} if request.families else ()
        names &= self.slices.latent
        return [p for p, slot in enumerate(self.slots) if p in read or (p >= self.size and slot.name in names)]

    def may_be_point_mass(self, parameters: Parameters) -> bool:
        """Whether an observation can lack noise of its own."""
        network = self.slices.network
        for name in {self.slots[place].name for place in self.observed}:
            for case in (case for phase in self.slices.phases[name] if phase for case in phase.family.cases):
                noise, size = case.distribution.noise, network.variables[name].size
                if noise.factor is not None or not noise_cov_sqrts(network, noise, size, parameters).any(axis=-2).all():
                    return True
        return False

    def _equations(
        self, parameters: Parameters, penalties: Penalties, hidden: States, group: Group
    ) -> tuple[list[Equation], list[Ints], Floats]:
        """Return the equations of a group of rows, their observed discrete parents, and the rows' penalty.

        The `hidden` discrete slots have states of the shape (c, 1), or one for each row.
        """
        (places, reader, phases), slices = group, self.slices
        equations, keys, penalty = [], [], np.zeros(1)
        for name, phase in zip(self.names, phases, strict=True):
            if not phase:  # nothing reads the node in these rows, so any distribution will do
                noise = np.eye(slices.size(Ref(name)))[None, None]
                equations.append(Equation([], np.zeros((1, noise.shape[-1], 1)), noise[..., :0], noise, False))
                continue
            states, needed = slices.states(phase, reader, hidden, places), slices.needed[name][reader.at]
            equations.append(equation_of(self._member(phase), parameters, states, reader, needed))
            keys += [numbers for ref, numbers in states.items() if ref.name not in slices.latent]
            if penalties and name in slices.counted:
                penalty = penalty + noise_penalty(phase.family, penalties, states) * slices.counted[name][reader.at]
        return equations, keys, penalty

    def update(
        self,
        parameters: Parameters,
        penalties: Penalties,
        hidden: States,
        at: RowIndex,
        wanted: Sequence[int],
        trial: int,
        prior: Prior | None = None,
    ) -> Update:
        """Condition each of the rows `at`. It reports the outgoing state, the `wanted` slots and the incoming u.

        In a `trial`, the log densities are perturbed by their rounding error.
        """
        reported = [*self.outgoing, *wanted, *range(len(self.slots), len(self.slots) + self.size)]
        parts = []
        for places, system, state, penalty in self._systems(parameters, penalties, hidden, at, prior):
            found = condition(system, state, reported, self.size, SERIES_TOLERANCE)
            logs, point_masses = found.log_density, np.zeros((1, 1))
            if logs.min() < OVERFLOW:
                logs = np.maximum(logs, OVERFLOW)
            if found.point_masses is not None and found.point_masses.any():
                logs, point_masses = np.where(found.point_masses < 0, -np.inf, logs), np.maximum(found.point_masses, 0)
            if penalty.any():
                logs = logs - penalty
            if trial:
                keys = system.keys() + keys_of(state.mean, (1,)) + system.by_row(keys_of(state.cov_sqrt, (2, 3)))
                logs = perturbed(logs, trial, keys)
            onward, cov_sqrt = (system.by_row(part.transpose(0, 2, 3, 1)) for part in (found.onward, found.cov_sqrt))
            rounding = found.rounding[0].T if prior and found.rounding is not None else np.zeros((0, 0, logs.shape[1]))
            parts.append((places, Update(logs, point_masses, found.mean, onward, cov_sqrt, rounding)))
        return parts[0][1] if len(parts) == 1 else _joined(parts, count_of(at))

    def log_density(self, parameters: Parameters, hidden: States, at: RowIndex) -> Floats | None:
        """Return `update(…).logs` where every variable is observed, or None if one of them lacks noise."""
        combinations, parts = max(map(len, hidden.values()), default=1), []
        for group in self.slices.split(self.names, at):
            (places, reader, _), (equations, keys, _) = group, self._equations(parameters, {}, hidden, group)
            if (system := system_of(equations, self.values[:, reader.at], keys, combinations)).singular:
                return None
            parts.append((places, log_density(system)))
        logs = assembled(parts, count_of(at))
        return np.maximum(logs, OVERFLOW) if logs.min() < OVERFLOW else logs

    def _systems(
        self, parameters: Parameters, penalties: Penalties, hidden: States, at: RowIndex, prior: Prior | None
    ) -> Iterator[tuple[RowIndex, System, State, Floats]]:
        combinations = 1 if prior else max(map(len, hidden.values()), default=1)
        for group in self.slices.split(self.names, at):
            equations, keys, penalty = self._equations(parameters, penalties, hidden, group)
            places, reader, _ = group
            values = observed = self.values[:, reader.at]
            if len(observed) < len(self.slots) - self.size:
                values = np.full((len(self.slots) - self.size, reader.count), np.nan)
                values[[place - self.size for place in self.observed]] = observed
            if prior is None:
                system = system_of(equations, values, keys, combinations)
                yield places, system, no_state(system, system.singular and system.observes_singular), penalty
                continue
            mean, cov_sqrt, rounding = (take_rows(array, places)[None] for array in prior)
            errors = np.moveaxis(rounding, -1, 1) if rounding.size else None
            system = System(equations, values, ~np.isnan(values), np.arange(reader.count), 1, self.size)
            yield places, system, State(mean, np.moveaxis(cov_sqrt, -1, 1), errors), penalty

    def _member(self, phase: Phase) -> Member:
        if phase not in self._members:
            refs = list(enumerate(phase.family.continuous))
            inner = {place: self.places[phase.slots[ref]] for place, ref in refs if ref in phase.slots}
            outer = [pair for pair in refs if pair[0] not in inner]
            self._members[phase] = Member(phase.family, list(inner), list(inner.values()), outer)
        return self._members[phase]

    def _seen(self, slot: Ref) -> Flags:
        seen = self.slices.observed[slot.name][slot.component]
        return seen if self.slices.network.variables[slot.name].dynamic else seen & (self.slices.timeline.steps == 1)


def _joined(parts: list[tuple[RowIndex, Update]], count: int) -> Update:
    width = max(part.cov_sqrt.shape[2] for _, part in parts)
    padded = [part._replace(cov_sqrt=_widened(part.cov_sqrt, width)) for _, part in parts]
    places = [own for own, _ in parts]
    return Update._make(
        assembled(list(zip(places, arrays, strict=True)), count) for arrays in zip(*padded, strict=True)
    )


def _widened(cov_sqrt: Floats, width: int) -> Floats:
    extra = width - cov_sqrt.shape[2]
    return np.pad(cov_sqrt, ((0, 0), (0, 0), (0, extra), (0, 0))) if extra else cov_sqrt
