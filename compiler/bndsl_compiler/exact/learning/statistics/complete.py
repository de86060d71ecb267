"""Computes sufficient statistics directly from the rows in which a node and all its parents are observed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.statistics.accumulate import accumulate
from bndsl_compiler.exact.learning.statistics.layout import Key, Layout, layouts
from bndsl_compiler.exact.learning.statistics.shared_counts import add_plain_tables
from bndsl_compiler.exact.learning.statistics.shared_gram import add_plain_cases
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.exact.node_scope import case_numbers, node_scope_of
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Case, Network, Ref, case_parameters, case_refs
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.counting import with_totals
from bndsl_compiler.ir.transforms.unroll import cases_at

_CHUNK = 2**17
_MOST_COLUMNS = 64


def complete_statistics(network: Network, rows: Rows) -> Statistics | None:
    """Return the statistics, or None if some missing value has an observed descendant, so that EM is needed."""
    return None if rows.likelihoods else _Collector(network, with_totals(network, rows), whole=True).collect()


def available_statistics(network: Network, rows: Rows) -> Statistics:
    """Return each node's statistics from the rows that observe it and all its parents (available-case analysis)."""
    return _Collector(network, rows, whole=False).collect() or Statistics()


class _Collector:
    def __init__(self, network: Network, rows: Rows, whole: bool) -> None:
        self._network, self._rows, self._whole = network, rows, whole
        self._layouts: Mapping[Key, Layout] = layouts(network)
        self._statistics = Statistics()
        self._gaps: dict[str, bool] = {}

    def collect(self) -> Statistics | None:
        columns = self._rows.columns
        nodes = [name for name in self._network.nodes if name in columns and name not in self._network.open_decisions]
        static = () if self._network.dynamic else nodes
        first_cases = {(name, 0): self._layouts[name, 0] for name in static if (name, 0) in self._layouts}
        done = add_plain_cases(self._statistics, first_cases, self._rows)
        done |= add_plain_tables(self._statistics, first_cases, self._rows)
        for name in nodes:
            if (name, 0) not in done:
                for cases, reader in self._case_groups(name):
                    if not self._add_node(name, cases, reader):
                        return None
        return self._statistics

    def _has_missing(self, name: str) -> bool:
        if name not in self._gaps:
            column = self._rows.columns.get(name)
            self._gaps[name] = column is None or _any_missing(column)
        return self._gaps[name]

    @cached_property
    def _chunks(self) -> list[Rows]:
        if self._rows.count <= _CHUNK:
            return [self._rows]
        return [self._rows.take(slice(start, start + _CHUNK)) for start in range(0, self._rows.count, _CHUNK)]

    @cached_property
    def _steps(self) -> Ints:
        """Each row's step in its sequence, from 1."""
        steps, bounds = np.arange(1, self._rows.count + 1), self._rows.bounds
        return steps if bounds is None else steps - bounds[:-1].repeat(bounds[1:] - bounds[:-1])

    def _case_groups(self, name: str) -> Iterator[tuple[Sequence[Case], Reader]]:
        """Yield the node's cases that hold together, with the rows at which they hold, a chunk at a time."""
        cases, rows = self._network.nodes[name], self._rows
        if not self._network.dynamic:
            yield from ((cases, Reader(chunk)) for chunk in self._chunks)
            return
        if not self._network.variables[name].dynamic:
            groups = [(cases, (self._steps == 1).nonzero()[0])]
        else:
            edges = sorted({1, *(edge for case in cases if case.steps for edge in (case.steps.start, case.steps.stop))})
            groups = [
                (cases_at(cases, first), ((self._steps >= first) & (self._steps < stop)).nonzero()[0])
                for first, stop in zip(edges, [*edges[1:], rows.count + 1], strict=True)
            ]
        for holding, at in groups:
            yield from ((holding, Reader(rows, at[start : start + _CHUNK])) for start in range(0, len(at), _CHUNK))

    def _add_node(self, name: str, cases: Sequence[Case], reader: Reader) -> bool:
        if self._has_missing(name):
            observed = ~is_missing(reader.cells(Ref(name)))
            reader = _narrowed(reader, np.asarray(np.atleast_2d(observed).any(axis=0)))
        guards = list(dict.fromkeys(condition.ref for case in cases for condition in case.guard))
        if (guarded := self._observing(reader, [Ref(name), *guards])) is None:
            return False
        if not cases or not guarded.count:
            return True
        states = {ref: guarded.cells(ref) for ref in guards}
        places = {id(case): place for place, case in enumerate(cases)}
        applying = case_numbers(node_scope_of(self._network, name, cases), states) if cases[1:] else None
        for number, case in enumerate(self._network.nodes[name]):
            if (name, number) not in self._layouts or id(case) not in places:
                continue
            own = guarded if applying is None else _narrowed(guarded, applying == places[id(case)])
            if (whole := self._observing(own, case_refs(case))) is None:
                return False
            if whole.count:
                self._add_case((name, number), whole)
        return True

    def _observing(self, reader: Reader, refs: Iterable[Ref]) -> Reader | None:
        """Keep the rows that observe all the references. Return None if some do not and every row is needed."""
        for ref in dict.fromkeys(ref for ref in refs if self._has_missing(ref.name)):
            if not reader.count:
                break
            if ref.name not in self._rows.columns:
                return None if self._whole else Reader(self._rows, np.arange(0))
            observed = ~is_missing(reader.cells(ref))
            if self._whole and not observed.all():
                return None
            reader = _narrowed(reader, observed if observed.ndim == 1 else np.asarray(observed.all(axis=0)))
        return reader

    def _add_case(self, key: Key, reader: Reader) -> None:
        layout, rows, statistics = self._layouts[key], reader.rows, self._statistics
        distribution, count = layout.case.distribution, reader.count
        # A long sum with nothing to learn is left to the engine, since its moments are quadratic in its terms.
        declared = (self._network.parameters[name] for name in case_parameters(layout.case))
        is_long = len(layout.columns) > _MOST_COLUMNS and all(p.literal and p.formula is None for p in declared)
        if layout.needs_parameters or is_long:
            statistics.log_factors = math.nan
            return
        at = slice(None) if reader.at is None else reader.at
        weights = np.ones(count) if rows.weights is None else rows.weights[at]
        if distribution.role is LINEAR_GAUSSIAN and distribution.noise.factor is not None:
            factor = np.broadcast_to(reader.multiplier(distribution.noise.factor, layout.case.span), count)
            statistics.log_factors += layout.size * float(weights @ np.log(factor)) if factor.all() else math.nan
        censors = (censoring.condition.ref for censoring in distribution.censoring)
        states = {ref: reader.cells(ref) for ref in (*layout.scope, *censors, Ref(key[0]))}
        accumulate(statistics, key, layout, reader, weights, states)


def _any_missing(column: NDArray[Any]) -> bool:
    """Take one pass and no mask: a sum of squares is NaN only if a number is."""
    return (
        math.isnan(np.vdot(column, column)) if column.dtype.kind == "f" else bool(np.count_nonzero(is_missing(column)))
    )


def _narrowed(reader: Reader, kept: Flags) -> Reader:
    if kept.all():
        return reader
    return Reader(reader.rows, reader.indexes()[kept] if kept.any() else np.arange(0))
