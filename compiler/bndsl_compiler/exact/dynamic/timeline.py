"""Finds which cases of a network apply in each row of a series, and which values an answer depends on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import count, pairwise

import numpy as np

from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.network import Case, Network, Ref, Role, case_refs
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.unroll import cases_at
from bndsl_grammar.diagnostics import error

_EXACT_ROUNDS = 16


@lru_cache(maxsize=8)
def epoch_starts(network: Network) -> tuple[int, ...]:
    """Return the steps at which the model changes. From one to the next is an *epoch*, whose steps are alike."""
    starts = {1, 2}
    for cases in network.nodes.values():
        for case in cases:
            if case.steps is not None:
                starts |= {case.steps.start, case.steps.stop}
            starts |= {ref.step + later for ref in case_refs(case) if ref.step for later in (0, 1, 2)}
    return tuple(sorted(starts))


def lines_at(network: Network, name: str, step: int) -> tuple[Case, ...]:
    """Return the cases of a node that apply at a step. A static variable is drawn at the first step."""
    return cases_at(network.nodes[name], step) if network.variables[name].dynamic or step == 1 else ()


def given_steps(network: Network) -> Iterator[tuple[str, range]]:
    """Yield the steps that are conditioned on, as in `input Y[1..4]`."""
    for name, cases in network.nodes.items():
        yield from ((name, case.steps) for case in cases if case.steps and case.distribution.role is GIVEN)


def value_refs(network: Network, case: Case) -> Iterator[Ref]:
    """Yield what the node's value depends on. An input that only censors it matters only to an observation."""
    censoring = case.distribution.censoring
    kept = tuple(own for own in censoring if network.variables[own.condition.ref.name].role is not Role.INPUT)
    return case_refs(replace(case, distribution=replace(case.distribution, censoring=kept)) if censoring else case)


class Timeline:
    """Holds the step number and the epoch of each row."""

    def __init__(self, network: Network, rows: Rows) -> None:
        if not rows.count:
            raise error("the data has no rows", place=rows.origin)
        self.network, self.rows = network, rows
        self.starts, self.lengths = rows.sequence_bounds[:-1], rows.sequence_bounds[1:] - rows.sequence_bounds[:-1]
        self.steps = np.arange(1, rows.count + 1) - self.repeated(self.starts)
        self.longest = int(self.lengths.max())
        self.epoch_starts = [step for step in epoch_starts(network) if step <= self.longest]
        spans = [stop - start for start, stop in pairwise([0, *self.epoch_starts[1:], self.longest + 1])]
        self.epochs: Ints = np.arange(len(spans), dtype=np.int32).repeat(spans)[self.steps]

    def repeated(self, values: np.ndarray) -> np.ndarray:
        """Repeat each sequence's value in all of its rows."""
        return values.repeat(self.lengths, axis=-1)

    def at_steps(self, steps: range) -> Flags:
        return (self.steps >= steps.start) & (self.steps < steps.stop)

    def applying(self, name: str, case: Case) -> Flags:
        """Return the rows at whose steps a case is among the node's lines."""
        lines = (lines_at(self.network, name, step) for step in self.epoch_starts)
        return np.array([any(line is case for line in own) for own in lines])[self.epochs]

    def in_epochs(self, marked: Flags) -> tuple[bool, ...]:
        """Return whether each epoch has a row that is marked."""
        count = len(self.epoch_starts)
        if marked.all():
            return (True,) * count
        return tuple((np.bincount(self.epochs[marked], minlength=count) > 0).tolist())

    def needed(self, wanted: Mapping[str, Flags]) -> dict[str, Flags]:
        """Return, for each variable, the rows in which it is `wanted` or is an ancestor of a value that is."""
        nowhere = np.zeros(self.rows.count, dtype=bool)
        needed = {name: wanted.get(name, nowhere) for name in self.network.variables}
        for name, variable in self.network.variables.items():
            if not variable.dynamic:
                needed[name] = self.read_by(Ref(name), needed[name])
        reads = _reads(self.network, len(self.epoch_starts))
        for round_number in count():
            grown = set()
            for (child, ref), holds in reads.items():
                if not needed[ref.name].all():
                    read = self.read_by(ref, needed[child] if holds is None else needed[child] & holds[self.epochs])
                    if (read & ~needed[ref.name]).any():
                        needed[ref.name] = needed[ref.name] | read
                        grown.add(ref.name)
            if not grown:
                break
            if round_number >= _EXACT_ROUNDS:  # a long gap in a chain, which each round would narrow by one step
                needed |= {name: self.up_to_last(needed[name]) for name in grown}
        return needed

    def read_by(self, ref: Ref, readers: Flags) -> Flags:
        """Return the rows that the `readers` reach through a reference."""
        read = np.zeros_like(readers)
        if self.network.variables[ref.name].dynamic and ref.step is None:
            read[: max(0, len(read) - ref.lag)] = readers[ref.lag :]
            return read
        sequences = np.logical_or.reduceat(readers, self.starts)
        if ref.step is None:
            return self.repeated(sequences)
        read[self.starts[sequences] + ref.step - 1] = True
        return read

    def up_to_last(self, marked: Flags) -> Flags:
        """Return the rows of each sequence, up to the last that is marked."""
        return self.steps <= self.repeated(np.maximum.reduceat(self.steps * marked, self.starts))


@lru_cache(maxsize=8)
def _reads(network: Network, epochs: int) -> dict[tuple[str, Ref], Flags | None]:
    """Return in which of the first epochs each node uses each reference, or None for all. Children come first."""
    found: dict[tuple[str, Ref], Flags] = {}
    for name in reversed(list(network.nodes)):
        for epoch, step in enumerate(epoch_starts(network)[:epochs]):
            for case in lines_at(network, name, step):
                for ref in value_refs(network, case):
                    key = name, Ref(ref.name, ref.lag, ref.step)
                    found.setdefault(key, np.zeros(epochs, dtype=bool))[epoch] = True
    return {key: None if holds.all() else holds for key, holds in found.items()}
