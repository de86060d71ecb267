"""A move of the discrete interface with its numbers: a table for each kind of step, and where each kind lies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.dynamic.moves import Side
from bndsl_compiler.exact.dynamic.scans import Array, Lanes
from bndsl_compiler.exact.dynamic.slices import Some, some
from bndsl_compiler.ir.parameters import Ints

_SAMPLE = 61  # steps, from which the usual kind is guessed


class Kinds:
    """Of the steps in some lanes. Most are often of one `usual` kind, so that one product serves them all."""

    def __init__(self, lanes: Lanes, count: int, in_order: Ints | None) -> None:
        """With no `in_order`, there is one kind, or one for each step."""
        self._lanes, self._count, self._in_order = lanes, count, in_order
        self.usual: int | None = 0 if count == 1 else None
        self.example = 0  # a step of that kind
        self.others: Ints = np.zeros(0, dtype=int)  # the places of the steps that are not usual, rising
        if count > 1 and in_order is not None:
            sample = np.arange(_SAMPLE) * lanes.count // _SAMPLE
            usual = int(np.bincount(in_order[sample]).argmax())
            if len(others := np.flatnonzero(in_order != usual)) < lanes.count / 2:
                self.usual, self.others = usual, np.sort(lanes.places(others))
                self.example = int(sample[(in_order[sample] == usual).argmax()])

    def at(self, places: Some) -> Ints | None:
        """None where there is one kind."""
        if self._count == 1:
            return None
        steps = self._lanes.steps[places]
        return steps if self._in_order is None else self._in_order[steps]

    def others_among(self, places: Some) -> tuple[Ints, Ints] | None:
        """Which of the places are not usual, if any, and their kinds."""
        if not len(self.others):
            return None
        width = self._lanes.width
        if isinstance(places, slice) and places.stop - places.start == width and not places.start % width:
            return self._others_by_rank.get(places.start)
        kinds = self.at(places)
        assert kinds is not None
        among = np.flatnonzero(kinds != self.usual)
        return (among, kinds[among]) if len(among) else None

    @cached_property
    def _others_by_rank(self) -> dict[int, tuple[Ints, Ints]]:
        lanes, kinds = self.others % self._lanes.width, self.at(self.others)
        assert kinds is not None
        starts, firsts = np.unique(self.others - lanes, return_index=True)
        ends = [*firsts[1:].tolist(), len(lanes)]
        runs = zip(starts.tolist(), firsts.tolist(), ends, strict=True)
        return {start: (lanes[first:end], kinds[first:end]) for start, first, end in runs}


@dataclass(frozen=True, eq=False)
class Transition:
    source: Side
    target: Side
    table: Array  # (kept, new, dropped, kinds)
    kinds: Kinds

    def backwards(self) -> Transition:
        return Transition(self.target, self.source, self.table.swapaxes(1, 2), self.kinds)

    def with_table(self, table: Array) -> Transition:
        return replace(self, table=table)

    def tables(self, places: Some) -> Array:
        return some(self.table, self.kinds.at(places))

    @cached_property
    def scaled(self) -> tuple[Transition, float]:
        """From logs: with the chances over their largest, and the log of that."""
        top = np.nan_to_num(self.table.max(), neginf=0.0)
        return self.with_table(np.exp(self.table - top)), top

    @cached_property
    def usual(self) -> Array | None:
        """The table of the usual kind."""
        return None if self.kinds.usual is None else np.ascontiguousarray(self.table[..., self.kinds.usual])

    @cached_property
    def matrix(self) -> Array | None:
        """The same, where it acts on a message just as that lies."""
        whole = self.source.is_whole and self.target.is_whole
        return self.usual[0] if whole and self.usual is not None else None
