"""A Gaussian network and its rows as scalar equations: variable = Σ weight · parent + independent noise.

Correlated noise becomes further hidden variables, one for each column of its Cholesky factor but the last.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.network import Case, InputExpr, Network, Ref, Term
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error

_Term = tuple[int, int, int, int, int, int]


class Unsuitable(Exception):
    """The model and its rows cannot be written as these equations."""


class Score(NamedTuple):
    loglik: float
    gradient: Floats
    information: Callable[[], Floats]
    cancelled: float  # the factor by which subtraction has magnified rounding errors


class Equations:
    """The tables of `kernels.kalman_score.Model`, which defines `lines` and `terms`, with rows on the last axis."""

    def __init__(self, network: Network, rows: Rows, coordinates: Coordinates) -> None:
        self._network, self._rows, self._coordinates = network, rows, coordinates
        bounds = rows.sequence_bounds if network.dynamic else np.arange(rows.count + 1)
        self.steps: Ints = np.arange(1, rows.count + 1) - np.repeat(bounds[:-1], bounds[1:] - bounds[:-1])
        self.observed: list[Floats] = []  # for each variable that is ever observed, with NaN where it is not
        self.applies: list[Flags] = []  # for each case
        self.multipliers: list[Floats] = [np.ones(rows.count)]
        self.cells: list[Ints] = [np.zeros(rows.count, dtype=np.int64)]
        self.lines: list[tuple[int, int, int, int, int]] = []
        self.terms: list[_Term] = []
        self.scales: list[float] = []
        self._columns: dict[Hashable, int] = {}
        self._first: dict[str, int] = {}
        self._complete: dict[str, list[bool]] = {}
        self.variables, places = 0, []
        for name in network.nodes:
            size, column = network.variables[name].size, rows.columns.get(name)
            self._first[name], self.variables = self.variables, self.variables + size
            gaps = [rows.count] * size if column is None else np.isnan(column).sum(axis=1).tolist()
            self._complete[name] = [not count for count in gaps]
            for component, absent in enumerate(count == rows.count for count in gaps):
                places.append(-1 if absent else len(self.observed))
                if column is not None and not absent:
                    self.observed.append(column[component])
        if not self.observed:
            raise Unsuitable
        for name, cases in network.nodes.items():
            for case, applies in zip(cases, self._rows_of_cases(name, cases), strict=True):
                if applies.any():
                    self._add_case(name, case, applies, places[self._first[name] :])

    @cached_property
    def term_table(self) -> Ints:
        """The `terms` as an array with one row for each field."""
        return np.array(self.terms).T

    def _rows_of_cases(self, name: str, cases: Sequence[Case]) -> list[Flags]:
        """Flag the rows in which each case applies. Cases for particular steps come before those for `[t]`."""
        left = self.steps > 0 if self._network.variables[name].dynamic else self.steps == 1
        found = [left] * len(cases)
        for number in sorted(range(len(cases)), key=lambda number: cases[number].steps is None):
            holds, steps = left, cases[number].steps
            if steps is not None:
                holds = holds & (self.steps >= steps.start) & (self.steps < steps.stop)
            for condition in cases[number].guard:
                holds = holds & np.isin(self._read(condition.ref, holds), condition.states)
            found[number], left = holds, left & ~holds
        return found

    def _add_case(self, name: str, case: Case, applies: Flags, places: Sequence[int]) -> None:
        size, noise, coordinates = self._network.variables[name].size, case.distribution.noise, self._coordinates
        self.applies.append(applies)
        sums: list[list[tuple[_Term, float]]] = [[] for _ in range(size)]
        for term in case.distribution.terms:
            parents, cell = self._parents(term, applies), self._cell(term.indexes, applies)
            width = len(parents)
            for i, own in enumerate(sums):
                if term.coefficient is not None:
                    start = coordinates.places[term.coefficient].start + i * width
                    own += [((*parents[j], cell, start + j, size * width), term.scale) for j in range(width)]
                else:
                    own += [((*p, 0, 0, 0), term.scale) for p in (parents[i : i + 1] if width == size else parents)]
        start, side = coordinates.places[noise.parameter].start, coordinates.size(noise.parameter)
        factor, cell = self._multiplier(None, noise.factor, applies), self._cell(noise.indexes, applies)
        if factor and (self.multipliers[factor] < 0)[applies].any():
            raise Unsuitable
        noises = [((NOISE, 0, factor, cell, start + i % side * (side + 1), side**2), noise.scale) for i in range(size)]
        if noise.parameter in coordinates.correlated:
            shocks, self.variables = self.variables, self.variables + size - 1
            for j in range(size - 1):
                self._add_line(shocks + j, -1, [((NOISE, 0, factor, 0, 0, 0), noise.scale)])
                for i in range(j, size):
                    sums[i].append(((shocks + j, 0, 0, cell, start + i * size + j, size**2), 1.0))
            noises[:-1] = [((NOISE, 0, 0, 0, 0, 0), 0.0)] * (size - 1)
        for i, own in enumerate(sums):
            self._add_line(self._first[name] + i, places[i], [*own, noises[i]])

    def _add_line(self, variable: int, place: int, own: Sequence[tuple[_Term, float]]) -> None:
        self.lines.append((variable, place, len(self.applies) - 1, len(self.terms), len(self.terms) + len(own)))
        self.terms += [term for term, _ in own]
        self.scales += [scale for _, scale in own]

    def _parents(self, term: Term, applies: Flags) -> list[tuple[int, int, int]]:
        """Return the variable, the lag and the multiplier of each component of a term's parent."""
        if not (parent := term.parent):
            return [(KNOWN, 0, self._multiplier(None, term.factor, applies))]
        name, found = parent.name, []
        for j in range(self._network.variables[name].size) if parent.component is None else [parent.component]:
            if name not in self._first or self._complete[name][j]:
                found.append((KNOWN, 0, self._multiplier(Ref(name, parent.lag, parent.step, j), term.factor, applies)))
            elif parent.step is not None:
                raise Unsuitable
            else:
                found.append((self._first[name] + j, parent.lag, self._multiplier(None, term.factor, applies)))
        return found

    def _multiplier(self, known: Ref | None, factor: InputExpr | None, applies: Flags) -> int:
        """Return the place among the `multipliers` of the product of an observed value and arithmetic on inputs."""
        if known is None and factor is None:
            return 0
        if (key := (known, factor, applies.tobytes())) not in self._columns:
            values = self._read(known, applies) if known else applies.astype(float)
            if factor is not None:
                values[applies] *= self._evaluate(factor, applies)
            if not np.isfinite(values).all():
                raise Unsuitable
            self._columns[key] = len(self.multipliers)
            self.multipliers.append(values)
        return self._columns[key]

    def _cell(self, indexes: tuple[Ref, ...], applies: Flags) -> int:
        """Return the place among the `cells` of the number of the combination of these observed states."""
        if not indexes:
            return 0
        if (key := (indexes, applies.tobytes())) not in self._columns:
            cells = self.cells[0]
            for ref in indexes:
                cells = cells * self._network.variables[ref.name].size + self._read(ref, applies)
            self._columns[key] = len(self.cells)
            self.cells.append(cells)
        return self._columns[key]

    def _read(self, ref: Ref, applies: Flags) -> np.ndarray:
        """Return an observed value in the flagged rows, and 0 in the others."""
        if ref.name not in self._rows.columns:
            raise Unsuitable
        found = self._reader(applies).cells(ref)
        if found.dtype.kind != "f" and (found < 0).any():
            raise Unsuitable
        values = np.zeros(len(applies), dtype=found.dtype)
        values[applies] = found
        return values

    def _evaluate(self, factor: InputExpr, applies: Flags) -> Floats:
        try:
            return self._reader(applies).evaluate(factor)
        except (Error, KeyError):  # the E step knows whether these rows matter, and how to report them
            raise Unsuitable from None

    def _reader(self, applies: Flags) -> Reader:
        return Reader(self._rows, np.flatnonzero(applies))
