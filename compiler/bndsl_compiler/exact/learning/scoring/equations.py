"""A Gaussian network and its rows as scalar equations: variable = Σ weight · parent + independent noise.

Correlated noise becomes further hidden variables, one for each column of its Cholesky factor but the last.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import GIVEN
from bndsl_compiler.ir.network import Case, Expression, Network, Ref, Term
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error


class Unsuitable(Exception):
    """The model and its rows cannot be written as these equations."""


class _Term(NamedTuple):
    """Its weight is a scale · multipliers[multiplier] · numbers[start + stride · cells[cell]]. Each default gives 1."""

    parent: int  # a variable, KNOWN or NOISE
    lag: int = 0
    multiplier: int = 0
    cell: int = 0
    start: int = 0
    stride: int = 0


_ScaledTerm = tuple[tuple[int, ...], float]  # the fields of a `_Term`, and its scale


class TermTable(NamedTuple):
    """The fields of all the terms, each of shape (terms,)."""

    parent: Ints
    lag: Ints
    multiplier: Ints
    cell: Ints
    start: Ints
    stride: Ints


class Score(NamedTuple):
    loglik: float
    gradient: Floats  # (coordinates,)
    information: Callable[[], Floats]  # (coordinates, coordinates), computed only where it is needed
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
        self.terms: list[tuple[int, ...]] = []
        self.scales: list[float] = []
        self.variables = 0  # the number of scalar variables
        self._columns: dict[Hashable, int] = {}  # the place of each multiplier or cell that has been computed
        self._first: dict[str, int] = {}  # the scalar variable of each node's first component
        self._complete: dict[str, list[bool]] = {}  # whether each component is observed in every row
        self._places: list[int] = []  # of each component in `observed`, or -1
        for name in network.nodes:
            self._add_variables(name)
        if not self.observed:
            raise Unsuitable
        for name, cases in network.nodes.items():
            for case, applies in zip(cases, self._rows_of_cases(name, cases), strict=True):
                if applies.any() and case.distribution.role is GIVEN:
                    self._add_given(name, applies)
                elif applies.any():
                    self._add_case(name, case, applies)

    @cached_property
    def term_table(self) -> TermTable:
        return TermTable(*np.fromiter(chain.from_iterable(self.terms), int).reshape(len(self.terms), -1).T)

    def _add_variables(self, name: str) -> None:
        """Add a scalar variable for each component of a node."""
        size, column, rows = self._network.variables[name].size, self._rows.columns.get(name), self._rows.count
        self._first[name] = self.variables
        self.variables += size
        gaps = [rows] * size if column is None else np.isnan(column).sum(axis=1).tolist()
        self._complete[name] = [count == 0 for count in gaps]
        for component, count in enumerate(gaps):
            if column is None or count == rows:
                self._places.append(-1)
            else:
                self._places.append(len(self.observed))
                self.observed.append(column[component])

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
            found[number] = holds
            left = left & ~holds
        return found

    def _add_given(self, name: str, applies: Flags) -> None:
        """Set each component to its recorded value, with no noise and no observation."""
        self.applies.append(applies)
        for i in range(self._network.variables[name].size):
            value = _Term(KNOWN, 0, self._multiplier(Ref(name, component=i), None, applies))
            self._add_line(self._first[name] + i, -1, [(value, 1.0), (_Term(NOISE), 0.0)])

    def _add_case(self, name: str, case: Case, applies: Flags) -> None:
        """Add a line for each component of a node: the terms of its mean, and last its noise."""
        size, noise, coordinates = self._network.variables[name].size, case.distribution.noise, self._coordinates
        self.applies.append(applies)
        means = self._mean_terms(case, size, applies)
        start, side = coordinates.places[noise.parameter].start, coordinates.size(noise.parameter)
        factor, cell = self._multiplier(None, noise.factor, applies), self._cell(noise.indexes, applies)
        if factor and (self.multipliers[factor] < 0)[applies].any():
            raise Unsuitable
        diagonal = (start + i % side * (side + 1) for i in range(size))
        noises = [(_Term(NOISE, 0, factor, cell, entry, side**2), noise.scale) for entry in diagonal]
        if noise.parameter in coordinates.correlated:
            for j in range(size - 1):  # a hidden variable, whose weights are column j of the Cholesky factor
                self._add_line(self.variables, -1, [(_Term(NOISE, multiplier=factor), noise.scale)])
                for i in range(j, size):
                    means[i].append((_Term(self.variables, cell=cell, start=start + i * size + j, stride=size**2), 1.0))
                noises[j] = _Term(NOISE), 0.0
                self.variables += 1
        for i, mean in enumerate(means):
            variable = self._first[name] + i
            self._add_line(variable, self._places[variable], [*mean, noises[i]])

    def _mean_terms(self, case: Case, size: int, applies: Flags) -> list[list[_ScaledTerm]]:
        """Return the terms of the mean of each component."""
        means: list[list[_ScaledTerm]] = [[] for _ in range(size)]
        for term in case.distribution.terms:
            parents, cell = self._parents(term, applies), self._cell(term.indexes, applies)
            width = len(parents)
            for i, mean in enumerate(means):
                if term.coefficient is not None:  # row i of a matrix, as plain tuples since there may be thousands
                    start = self._coordinates.places[term.coefficient].start + i * width
                    mean += [((*parents[j], cell, start + j, size * width), term.scale) for j in range(width)]
                elif width == size:
                    mean.append((_Term(*parents[i]), term.scale))
                else:
                    mean += [(_Term(*parent), term.scale) for parent in parents]
        return means

    def _add_line(self, variable: int, place: int, own: Sequence[_ScaledTerm]) -> None:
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

    def _multiplier(self, known: Ref | None, factor: Expression | None, applies: Flags) -> int:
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

    def _evaluate(self, factor: Expression, applies: Flags) -> Floats:
        try:
            return self._reader(applies).evaluate(factor)
        except (Error, KeyError):  # the E step knows whether these rows matter, and how to report them
            raise Unsuitable from None

    def _reader(self, applies: Flags) -> Reader:
        return Reader(self._rows, np.flatnonzero(applies))
