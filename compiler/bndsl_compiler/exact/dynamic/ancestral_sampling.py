"""Ancestral sampling of a dynamic network: each column is drawn after those of its parents.

All the noise is drawn first, so each value is a function of its parents. Variables that are each other's ancestors
across steps form a cycle, and are drawn together. A compiled loop serves a cycle that is all discrete or all Gaussian.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.dynamic.beliefs import Request
from bndsl_compiler.exact.dynamic.kalman import Kalman
from bndsl_compiler.exact.dynamic.parts import Part, handed_on, part_of, slot_states, state_number
from bndsl_compiler.exact.dynamic.two_slice import RowIndex, TwoSlice, assembled, count_of, pieces
from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.kernels.viterbi import follow
from bndsl_compiler.exact.node_scope import States, linear_gaussian, sample_numeric, table
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error

Columns = dict[str, NDArray[Any]]

_PIECE_CELLS = 2**20
_MOST_STATES = 64  # of an interface for which each step's map from state to state is tabulated
_MANY = 256  # sequences, from which a loop over the steps costs little
_BLOCK = 128  # steps, in the shortest blocks that `_sweep` tries
_SWEEPS = 4


def draw_columns(network: Network, parameters: Parameters, given: Rows, rng: np.random.Generator) -> Columns:
    """Return every column. `given` has a column for each variable that has no node."""
    columns, noises = dict(given.columns), {}
    for name in network.nodes:
        variable = network.variables[name]
        shape = given.count if variable.discrete else (variable.size, given.count)
        columns[name] = np.zeros(shape, dtype=int if variable.discrete else float)
        noises[name] = (
            1 - rng.random(shape) if variable.discrete or name in network.non_gaussian else rng.standard_normal(shape)
        )
    sampler = _Sampler(TwoSlice(network, Rows(given.count, columns, bounds=given.bounds), {}), parameters, noises)
    with np.errstate(all="ignore"):
        for number, names in enumerate(cycles := list(_cycles(network))):
            report_progress("simulating", number / len(cycles))
            sampler.draw(names)
    return columns


def _cycles(network: Network) -> Iterator[list[str]]:
    """Yield the strongly connected components of the nodes, parents first."""
    groups: dict[frozenset[str], list[str]] = {}
    for name in network.nodes:
        groups.setdefault(frozenset(ancestors(network, [name])), []).append(name)
    return (groups[key] for key in sorted(groups, key=len))


class _Sampler:
    """Writes into the columns of `slices`, which treats them all as observed."""

    def __init__(self, slices: TwoSlice, parameters: Parameters, noises: dict[str, Floats]) -> None:
        self.slices, self.parameters, self.noises = slices, parameters, noises
        self.columns, self.timeline, self.count = slices.rows.columns, slices.timeline, slices.rows.count

    def draw(self, names: list[str]) -> None:
        network, name, starts = self.slices.network, names[0], self.timeline.starts
        if not network.variables[name].dynamic:
            self._set(names, starts)
            self.columns[name][...] = self.timeline.repeated(self.columns[name][..., starts])
        elif len(names) == 1 and name not in network.parents[name]:
            for at in pieces(0, self.count, 1 + _PIECE_CELLS // network.variables[name].size):
                self._set(names, at)
        elif len(starts) >= _MANY:
            self._step_by_step(names)
        else:
            self._draw_cycle(names)
        for name in names:
            if not (finite := np.atleast_2d(np.isfinite(self.columns[name])).all(axis=0)).all():
                message = f"`{name}` grows too large to compute by step {self.timeline.steps[finite.argmin()]:,}"
                raise error(message, hint="Look for a weight above 1 on a lag, or lower the length.")

    def _draw_cycle(self, names: list[str]) -> None:
        network, kinds = self.slices.network, set(map(self.slices.is_discrete, names))
        if len(kinds) == 1 and network.non_gaussian.keys().isdisjoint(names):
            loop = Network(network.variables, {name: network.nodes[name] for name in names}, network.parameters)
            others = {name: column for name, column in self.columns.items() if name not in names}
            everywhere = dict.fromkeys(names, np.ones(self.count, dtype=bool))
            slices = TwoSlice(loop, Rows(self.count, others, bounds=self.slices.rows.bounds), everywhere)
            part = part_of(slices.structure, list(slices.phases))
            if part.states <= _MOST_STATES:
                (self._draw_states if part.choices else self._draw_gaussians)(slices, part)
                return
        length = _BLOCK
        while _SWEEPS * length < self.timeline.longest:
            if self._sweep(names, length):
                return
            length *= 16
        self._step_by_step(names)

    def _draw_states(self, slices: TwoSlice, part: Part) -> None:
        parameters, path = slices.with_constants(self.parameters), np.zeros(1, dtype=int)
        row_cells = part.states * max(slices.size(Ref(name)) for name in part.names)
        for at in pieces(0, self.count, 1 + _PIECE_CELLS // row_cells):
            states = slot_states(slices, part.discrete, np.arange(part.states)[:, None])
            for name in part.names:
                states[Ref(name)] = np.zeros(1, dtype=int)
                drawn = self._drawn(slices, parameters, name, states, at).astype(int)
                states[Ref(name)] = np.broadcast_to(drawn, (part.states, count_of(at)))
            successors = np.empty((count_of(at), part.states), dtype=int)
            successors.T[...] = state_number(slices, handed_on(part.discrete), states)
            path = np.full(count_of(at) + 1, path[-1])
            run_kernel(len(path), follow, successors, path, False)
            for name in self.noises.keys() & part.names:
                self.columns[name][at] = np.take_along_axis(states[Ref(name)], path[None, :-1], axis=0)[0]

    def _draw_gaussians(self, slices: TwoSlice, part: Part) -> None:
        drawn = Kalman(slices, part, Request()).simulate(slices.with_constants(self.parameters), self.noises)
        for slot, values in drawn.items():
            self.columns[slot.name][slot.component] = values

    def _sweep(self, names: list[str], length: int) -> bool:
        """Redraw all blocks of `length` steps side by side. Once a sweep changes nothing, every row is right."""
        for _ in range(_SWEEPS):
            before = [self.columns[name].copy() for name in names]
            for place in range(length):
                self._set(names, np.arange(place, self.count, length))
            pairs = zip(before, (self.columns[name] for name in names), strict=True)
            if all((np.abs(old - new) <= 1e-13 * self._spread(new)).all() for old, new in pairs):
                return True
        return False

    def _spread(self, column: Floats) -> Floats:
        """Return, in each row, the mean absolute deviation of its own sequence."""

        def means(values: Floats) -> Floats:
            timeline = self.timeline
            return timeline.repeated(np.add.reduceat(values, timeline.starts, axis=-1) / timeline.lengths)

        return means(np.abs(column - means(column)))

    def _step_by_step(self, names: list[str]) -> None:
        for step in range(self.timeline.longest):
            report_progress("simulating", step / self.timeline.longest)
            self._set(names, self.timeline.starts[self.timeline.lengths > step] + step)

    def _set(self, names: list[str], at: RowIndex) -> None:
        for name in names:
            self.columns[name][..., at] = self._drawn(self.slices, self.parameters, name, {}, at)

    def _drawn(
        self, slices: TwoSlice, parameters: Parameters, name: str, unknowns: States, at: RowIndex
    ) -> NDArray[Any]:
        groups = []
        for places, reader, (phase,) in slices.split([name], at):
            assert phase
            family, states = phase.family, slices.states(phase, reader, unknowns, places)
            noise = self.noises[name][..., reader.at] if name in self.noises else np.ones(1)
            if family.variable.discrete:
                rising = np.moveaxis(table(family, parameters, states, reader).cumsum(axis=-1), -1, 0)
                groups.append((places, (noise * rising[-1] > rising).sum(axis=0)))
                continue
            if name in slices.network.non_gaussian:
                groups.append(
                    (places, sample_numeric(family, parameters, states, replace(reader, placed=False), noise[0])[None])
                )
                continue
            offset, weights, root = (np.moveaxis(a, 0, -1) for a in linear_gaussian(family, parameters, states, reader))
            parents = np.array([reader.cells(ref) for ref in family.continuous]).reshape(-1, noise.shape[-1])
            groups.append((places, offset + matvec(weights, parents) + matvec(root, noise)))
        return assembled(groups, count_of(at))
