"""Splits a table into folds. A weight is a frequency, so a row of weight 10 is split as ten rows would be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from bndsl.core.state import ModelState
from bndsl_compiler.exact.learning.api import subsequences, without_learned_values
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import counted, error

_MAX_COPIES = 2_000_000  # the most extra copies that are shuffled individually
_LARGEST_COUNT = 2.0**53


def fold_start(model: ModelState, rows: Rows) -> tuple[Parameters, LearnOptions]:
    """Return the values that each fold's fit starts from, and its options.

    Learned values may have seen the held-out rows, so no fold starts from them.
    """
    earlier: Any = model.training
    written, options = (
        (earlier.start, earlier.options) if earlier else (model.program, LearnOptions(reml=model.program.reml))
    )
    return without_learned_values(model.network, written.parameters, written.learned, rows), options


class Folds:
    """An assignment of units to folds. `folds` is their number, or a label for each row.

    A unit is a sequence, or a row of a static model. A unit of weight w is assigned as ceil(w) separate copies.
    In a grouped table, the levels of the first group are assigned whole.
    """

    def __init__(self, rows: Rows, dynamic: bool, folds: Any, seed: int) -> None:
        self._rows, self._dynamic, self._rng = rows, dynamic, np.random.default_rng(seed)
        self._bounds = rows.sequence_bounds if dynamic else np.arange(rows.count + 1)
        units = len(self._bounds) - 1
        self._weights = np.ones(units) if rows.weights is None else rows.weights[self._bounds[:-1]]
        self._copies: tuple[Ints, Floats, Ints] | None = None  # the unit, the weight and the fold of each
        if isinstance(folds, Integral) and rows.levels:
            self.count = int(folds)
            self._copies = np.arange(units), self._weights, self._by_level()
        elif isinstance(folds, Integral):
            self.count = int(folds)
            self._assign()
        else:
            numbers = self._labelled(folds)
            self.count, self._copies = int(numbers.max()) + 1, (np.arange(units), self._weights, numbers)

    @property
    def row_folds(self) -> Ints | None:
        """The fold of each row, or None if some row is not in exactly one fold."""
        if self._copies is None or not np.array_equal(self._copies[0], np.arange(len(self._weights))):
            return None
        return self._copies[2].repeat(np.diff(self._bounds))

    def held_out(self) -> Iterator[Floats]:
        """Yield, for each fold, the weight of each row in it."""
        return (weights.repeat(np.diff(self._bounds)) for weights in self._held_out())

    def splits(self) -> Iterator[tuple[Rows, Rows]]:
        """Yield the training rows and the held-out rows of each fold."""
        for held_out in self._held_out():
            yield self._part(self._weights - held_out), self._part(held_out)

    def _assign(self) -> None:
        counts = np.ceil(self._weights)
        if not 2 <= self.count <= (total := int(counts.sum())):
            hint = "A sequence stays whole, so split the rows with `by`, or use fewer folds." if self._dynamic else ""
            whole = counted(total, "sequence" if self._dynamic else "row")
            raise error(f"{whole} cannot be split into {counted(self.count, 'fold')}", hint=hint)
        if total <= len(counts) + _MAX_COPIES:
            units = np.arange(len(counts)).repeat(counts.astype(int))
            earlier = np.arange(total) - (counts.cumsum() - counts)[units]
            weights = np.minimum(self._weights[units] - earlier, 1)
            self._copies = units, weights, self._rng.permutation(total) % self.count

    def _by_level(self) -> Ints:
        # A group that is an input too has fixed effects, which a fit without that level could not learn.
        group, (codes, _) = min(self._rows.levels.items(), key=lambda item: item[0] in self._rows.columns)
        levels = Grouping.of_codes(codes[self._bounds[:-1]])
        if not 2 <= self.count <= levels.size:
            message = f"{counted(levels.size, 'level')} of `{group}` cannot be split into {counted(self.count, 'fold')}"
            raise error(message, hint="The levels of the first group stay whole. Use fewer folds.")
        return (self._rng.permutation(levels.size) % self.count)[levels.codes]

    def _labelled(self, labels: Any) -> Ints:
        bounds = self._bounds
        if np.shape(labels) != (bounds[-1],) or len(np.unique(labels)) < 2:
            raise error(f"`folds` must be a whole number, or {counted(bounds[-1], 'label')} of at least two kinds")
        numbers = np.unique(labels, return_inverse=True)[1]
        if (numbers != numbers[bounds[:-1]].repeat(np.diff(bounds))).any():
            raise error("all the rows of a sequence must be in one fold")
        return numbers[bounds[:-1]]

    def _held_out(self) -> Iterator[Floats]:
        """Yield, for each fold, the weight of each unit in it."""
        if self._copies is not None:
            units, weights, folds = self._copies
            for fold in range(self.count):
                yield np.bincount(units[folds == fold], weights[folds == fold], len(self._weights)).astype(float)
            return
        # Too many to shuffle: each copy draws its fold independently, which leaves the sizes all but equal.
        size = np.maximum(self._weights / _LARGEST_COUNT, 1)
        whole, rest = np.divmod(self._weights, size)
        left, fold_of_rest = whole.astype(np.int64), self._rng.integers(self.count, size=len(rest))
        for fold in range(self.count):
            drawn = self._rng.binomial(left, 1 / (self.count - fold))
            left = left - drawn
            yield drawn * size + rest * (fold_of_rest == fold)

    def _part(self, weights: Floats) -> Rows:
        chosen = np.flatnonzero(weights > 0)
        lengths = np.diff(self._bounds)[chosen]
        part = subsequences(self._rows, self._bounds[chosen], lengths) if self._dynamic else self._rows.take(chosen)
        return part if part.weights is None else replace(part, weights=weights[chosen].repeat(lengths))
