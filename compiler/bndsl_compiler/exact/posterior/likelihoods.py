"""The log likelihood of any model, for many sets of values at once.

The rows are repeated for each set, and an input says which set a row uses. Every engine then does the batch in one run.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.exact.quadrature.methods import cruder
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import listening
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.parameter_sets import indexed_by_set, repeated, with_entries_as_inputs
from bndsl_grammar.diagnostics import Error

_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 2**16, 2**20
ROWS_IN_A_CALL = 2**13  # that take about as long as the overhead of one

# An engine is planned for some rows. It then gives terms by row, which add up to the log likelihood, and its method.
Engine = Callable[[Network, Rows], Callable[[Parameters], tuple[Floats, str]]]


class Likelihood:
    """*Sets* hold a value of every parameter, with a first axis over them."""

    approximate = ""
    width = 1  # about how many sets cost no more together than a call's overhead
    integrated: Collection[str] = ()  # the parameters that it integrates out, under their priors

    def __call__(self, sets: Parameters) -> Floats:
        raise NotImplementedError

    def completed(self, sets: Parameters, rng: np.random.Generator) -> Parameters:
        """Draw the `integrated` parameters given the others."""
        return sets


def count_of(sets: Parameters) -> int:
    return len(next(iter(sets.values())))


def some_of(sets: Parameters, index: slice | np.ndarray | int) -> dict[str, Floats]:
    return {name: np.asarray(values[index]) for name, values in sets.items()}


class Looped(Likelihood):
    """One set at a time, on the objective of `learn`. It needs no rows in memory, and has a gradient."""

    def __init__(self, surface: Surface) -> None:
        self.surface = surface

    def __call__(self, sets: Parameters) -> Floats:
        with listening(None):
            logs = np.array([self.surface.value(some_of(sets, number)) for number in range(count_of(sets))])
        self.approximate = cruder(self.approximate, self.surface.approximate)
        return logs


class _Plan(NamedTuple):
    network: Network
    rows: Rows
    run: Callable[[Parameters], tuple[Floats, str]] | None  # None where each batch brings its own columns


class Stacked(Likelihood):
    """The rows' weights multiply their terms, unless the engine has `weighed` them."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        point: Parameters,
        varying: Collection[str],
        engine: Engine,
        most: int = _ROWS_AT_ONCE,
        weighed: bool = False,
    ) -> None:
        self._network, self._rows, self._point, self._varying, self._engine = network, rows, point, varying, engine
        self._weights = None if weighed else rows.weights
        self._plans, self._plain = dict[int, _Plan](), engine(network, rows)
        self._with_inputs, numbers = with_entries_as_inputs(network, varying), sum(point[n].size for n in varying)
        most = min(most // rows.count, _NUMBERS_AT_ONCE // max(numbers, 1), 2048) if self._with_inputs else 1
        self._most = 2 ** (max(most, 1).bit_length() - 1)
        self.width = max(1, min(self._most, ROWS_IN_A_CALL // rows.count))

    def check(self, sets: Parameters) -> None:
        """Go one set at a time unless a stack of these gives the same, as an approximation or a limit may prevent."""
        alone = self._totals(np.vstack([self.by_row(some_of(sets, slice(n, n + 1))) for n in range(count_of(sets))]))
        with suppress(Error, np.linalg.LinAlgError):
            if self._most == 1 or np.allclose(self._totals(self._stack(sets)), alone, rtol=1e-9, atol=1e-3):
                return
        self._most = self.width = 1

    def __call__(self, sets: Parameters) -> Floats:
        starts = range(0, count_of(sets), self._most)
        return np.concatenate([self._totals(self.by_row(some_of(sets, slice(n, n + self._most)))) for n in starts])

    def by_row(self, sets: Parameters) -> Floats:
        """Return the terms (sets, rows). A batch that an engine refuses is halved, until the invalid sets are alone."""
        if (count := count_of(sets)) <= self._most:
            with suppress(Error, np.linalg.LinAlgError):
                return self._stack(sets)
            if count == 1:
                return np.full((1, self._rows.count), -np.inf)
        half = 2 ** ((count - 1).bit_length() - 1)
        return np.vstack([self.by_row(some_of(sets, part)) for part in (slice(half), slice(half, None))])

    def _totals(self, terms: Floats) -> Floats:
        return terms.sum(axis=1) if self._weights is None else terms @ self._weights

    def _stack(self, sets: Parameters) -> Floats:
        if (count := count_of(sets)) == 1:
            run, values = self._plain, {**self._point, **some_of(sets, 0)}
        else:
            assert self._with_inputs
            chosen = np.minimum(np.arange(size := 2 ** (count - 1).bit_length()), count - 1)
            network, rows, planned = self._plan(size)
            values = {**self._point, **{name: sets[name][chosen] for name in self._varying}}
            entries = self._with_inputs[1].items()
            cells = {name: values[own.parameter][:, *cast(tuple[int], own.index)] for name, own in entries}
            columns = {**rows.columns, **{name: own.repeat(self._rows.count)[None] for name, own in cells.items()}}
            run = planned or self._engine(network, replace(rows, columns=columns))
        with listening(None):
            terms, method = run(values)
        self.approximate = cruder(self.approximate, method)
        return np.fmax(terms.reshape(-1, self._rows.count)[:count], -np.inf)

    def _plan(self, size: int) -> _Plan:
        if size not in self._plans:
            assert self._with_inputs
            network = indexed_by_set(self._with_inputs[0], self._varying, size)
            rows = repeated(network, self._rows, size)
            self._plans[size] = _Plan(network, rows, None if self._with_inputs[1] else self._engine(network, rows))
        return self._plans[size]
