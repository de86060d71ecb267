"""The design of a linear predictor: a linear function of the coefficients that are learned."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from operator import is_
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.statistics.layout import Layout
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network, Ref, Term, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters

Result = TypeVar("Result")
_ZERO, _ONE = np.zeros(1), np.ones(1)


def per_parameter(function: Callable[[Parameter], Result]) -> Callable[[Parameter], Result]:
    """Cache a function on the parameter, as `cached_property` does. Callers must not change what it returns."""
    key = f"_{function.__name__}"

    @wraps(function)
    def cached(parameter: Parameter) -> Result:
        results: dict[str, Result] = parameter.__dict__
        if key not in results:
            results[key] = function(parameter)
        return results[key]

    return cached


@per_parameter
def all_free(parameter: Parameter) -> bool:
    return bool(parameter.free.all())


def learned_entries(parameter: Parameter) -> Flags:
    return parameter.free if parameter.anchored is None else parameter.free & ~parameter.anchored


def index_shape(parameter: Parameter) -> tuple[int, ...]:
    return parameter.shape[: len(parameter.indexes)]


def by_cell(parameter: Parameter, array: NDArray[Any]) -> NDArray[Any]:
    """Return an array of the parameter's shape, with its indexes as one axis."""
    axes = len(parameter.indexes)
    return array if axes == 1 else array.reshape(math.prod(parameter.shape[:axes]), *array.shape[axes:])


@per_parameter
def _numbered(parameter: Parameter) -> tuple[Ints, int]:
    """Number a coefficient's learned entries from 0, with a hugely negative number elsewhere, and count them."""
    learned = by_cell(parameter, learned_entries(parameter))
    distinct = learned.any(axis=0, keepdims=True) if parameter.tied else learned
    counts = distinct.cumsum().reshape(distinct.shape)
    return np.where(learned, counts - 1, -(2**62)).reshape(parameter.shape), int(counts.max())


class Unknowns:
    """The learned entries of every coefficient, numbered in one sequence. Tied entries share a number."""

    def __init__(self, network: Network) -> None:
        self.ids: dict[str, Ints] = {}  # in each parameter's shape; -1 where an entry is fixed or anchored
        self.count, self.all_free = 0, True  # whether no coefficient is partly fixed
        for name, parameter in network.parameters.items():
            if parameter.kind is Kind.COEFFICIENT and parameter.any_free:
                ids, count = _numbered(parameter)
                self.ids[name] = np.asarray(np.maximum(ids + self.count, -1))
                self.count += count
                self.all_free &= all_free(parameter)

    def spread(self, vector: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Spread a number for each unknown into the shapes of the parameters, with 0 at the other entries."""
        padded = np.concatenate([vector, np.zeros(1, dtype=vector.dtype)])
        return {name: np.asarray(padded[ids]) for name, ids in self.ids.items()}

    def moved(self, parameters: Parameters, step: Floats) -> Parameters:
        padded = np.concatenate([step, _ZERO])
        return {**parameters, **{name: np.asarray(parameters[name] + padded[ids]) for name, ids in self.ids.items()}}


class Design:
    """The design of one case at some of its cells. The mean is `matrix`·[1, regressors]."""

    def __init__(self, layout: Layout, cells: Ints, ids: Mapping[str, Ints]) -> None:
        self.layout, self.cells, self._ids = layout, cells, ids
        self.width = 1 + len(layout.columns) - layout.size * (layout.case.distribution.role is LINEAR_GAUSSIAN)
        self._states = dict(zip(layout.scope, np.unravel_index(cells, layout.shape or (1,)), strict=False))
        self._last: tuple[list[Floats], Floats] | None = None
        self._places: dict[tuple[Ref, ...], Ints] = {}
        self._terms = [
            (term, [0] if columns is None else [1 + column for column in columns], self.places(term.indexes))
            for term, columns in zip(case_terms(layout.case), layout.term_columns, strict=True)
        ]
        self.names = list(dict.fromkeys(term.coefficient for term, _, _ in self._terms if term.coefficient))
        learned = list(self.learned_terms())
        self.learned_columns = np.array([column for _, columns, _ in learned for column in columns], dtype=int)
        self.learned_scales = np.array([term.scale for term, columns, _ in learned for _ in columns])

    @property
    def learns_every_column(self) -> bool:
        """Whether each column has one term, and that term is learned."""
        learned = all(term.coefficient in self._ids and term.scale for term, _, _ in self._terms)
        return learned and sorted(self.learned_columns.tolist()) == list(range(self.width))

    def places(self, indexes: Sequence[Ref]) -> Ints:
        """Return, for each cell, the cell of a parameter that has these indexes."""
        if (places := self._places.get(key := tuple(indexes))) is None:
            places = np.zeros(len(self.cells), dtype=np.int64)
            for ref in indexes:
                places = places * self.layout.shape[self.layout.scope.index(ref)] + self._states[ref]
            self._places[key] = places
        return places

    def learned_terms(self) -> Iterator[tuple[Term, list[int], Ints]]:
        """Yield each term that is learned, with its columns and its coefficient's cell for each cell of the case."""
        return (entry for entry in self._terms if entry[0].coefficient in self._ids)

    @cached_property
    def unknown_ids(self) -> Ints:
        """Return the number of the unknown behind each learned weight, of shape (cells, size, learned columns)."""
        parts = [
            self._ids[str(term.coefficient)].reshape(-1, self.layout.size, len(columns)).take(places, axis=0)
            for term, columns, places in self.learned_terms()
        ]
        return np.concatenate(parts, axis=2) if parts else np.zeros((len(self.cells), self.layout.size, 0), dtype=int)

    def matrix(self, parameters: Parameters) -> Floats:
        """Return the weights on [1, regressors], of shape (cells, size, width)."""
        values = [parameters[name] for name in self.names]
        if self._last and all(map(is_, values, self._last[0])):
            return self._last[1]
        (sources, scales, targets), shape = self._gathering, (len(self.cells), self.layout.size, self.width)
        sums = np.bincount(targets, np.concatenate([_ONE, *values], axis=None)[sources] * scales, math.prod(shape))
        self.remember(parameters, matrix := sums.astype(float, copy=False).reshape(shape))
        return matrix

    def remember(self, parameters: Parameters, matrix: Floats) -> None:
        """Keep the `matrix` of these parameters, since a step asks about each point several times."""
        self._last = [parameters[name] for name in self.names], matrix

    @cached_property
    def _gathering(self) -> tuple[Ints, Floats, Ints]:
        """Each summand's place in [1, coefficients], its scale, and its place in `matrix`."""
        size, starts, count = self.layout.size, dict[str, int](), 1
        entries = np.arange(len(self.cells) * size * self.width).reshape(-1, size, self.width)
        sources, scales, targets = [np.zeros(0, dtype=int)], [np.zeros(0)], [np.zeros(0, dtype=int)]
        for term, columns, places in self._terms:
            block = size * len(columns)
            if (name := term.coefficient) is None:
                own = entries[:, np.arange(size), columns] if len(columns) == size else entries[:, :, columns]
                sources.append(np.zeros(own.size, dtype=int))
            else:
                if name not in starts:
                    sizes = (self.layout.shape[self.layout.scope.index(ref)] for ref in term.indexes)
                    starts[name], count = count, count + block * math.prod(sizes)
                own = entries.take(columns, axis=2)
                sources.append((block * places[:, None] + np.arange(starts[name], starts[name] + block)).ravel())
            targets.append(own.ravel())
            scales.append(np.full(own.size, term.scale))
        return np.concatenate(sources), np.concatenate(scales), np.concatenate(targets)
