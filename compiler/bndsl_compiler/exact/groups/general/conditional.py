"""The log likelihood of the cells given their numeric group variables, which are functions of standard normal noise."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from bndsl_compiler.exact.groups.general.copies import Copies
from bndsl_compiler.exact.groups.general.noise import gaussian_at, quantile_at
from bndsl_compiler.exact.groups.general.parts import Part, parts_of, with_own_levels
from bndsl_compiler.exact.groups.general.penalty import row_penalty
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.node_scope import NodeScope, linear_gaussian, node_scope_of
from bndsl_compiler.exact.quadrature.batch import row_marginals
from bndsl_compiler.exact.quadrature.groups import ragged_range
from bndsl_compiler.exact.quadrature.methods import cruder
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import Rows

_ROWS_AT_ONCE, _POINTS_AT_ONCE = 2**17, 2**15


class Cells:
    """The rows that each part has in each cell. A *point* is a cell with values of its numeric group variables.

    Where each step `repeats` the same requests, the copied rows are kept.
    """

    def __init__(
        self, network: Network, copies: Copies, numeric: Sequence[str], inner: frozenset[str], repeats: bool
    ) -> None:
        self.copies, self.count = copies, len(copies.originals)
        self.parts = parts_of(network, frozenset(numeric), inner)
        own = {name: part for part in self.parts for name in part.network.nodes}
        self.numeric = {name: (own[name], node_scope_of(own[name].network, name)) for name in numeric}
        self._index, self._lengths, codes = {}, {}, copies.table.codes
        for part in self.parts:
            index = part.counted(copies.rows)
            self._index[part] = index[np.argsort(codes[index], kind="stable")]
            self._lengths[part] = np.bincount(codes[index], minlength=copies.table.size)
        self._starts = {part: lengths.cumsum() - lengths for part, lengths in self._lengths.items()}
        width = 4 + sum(np.size(column) for column in copies.rows.columns.values()) // max(copies.rows.count, 1)
        chunks = memory_limit() // (64 * _ROWS_AT_ONCE * width) if repeats else 0
        self._cached = lru_cache(chunks)(lambda part, key: self.taken(part, np.frombuffer(key, dtype=int)))

    def first_rows(self, part: Part, cells: Ints) -> Rows:
        return self.copies.filled(part, self.copies.table.first[self.copies.originals[cells]], cells)

    def rows(self, part: Part, cells: Ints, values: dict[str, Floats]) -> Iterator[tuple[Rows, Ints]]:
        """Yield a part's completed rows at some points, a chunk at a time, with the point that each belongs to."""
        chunks = self._lengths[part][self.copies.originals[cells]].cumsum() // _ROWS_AT_ONCE
        for start, stop in pairwise([*np.flatnonzero(np.diff(chunks, prepend=-1)), len(cells)]):
            rows, _, points = self._cached(part, cells[start:stop].astype(int).tobytes())
            if rows.count:
                points = points + start
                columns = {name: x.take(points, axis=1) for name, x in values.items() if name in part.network.variables}
                yield replace(rows, columns={**rows.columns, **columns}), points

    def taken(self, part: Part, cells: Ints) -> tuple[Rows, Ints, Ints]:
        """Return a part's rows in some cells, with their places in the table and among those cells."""
        originals, lengths = self.copies.originals[cells], self._lengths[part]
        points, places = ragged_range(lengths[originals])
        index = self._index[part][self._starts[part][originals][points] + places]
        return with_own_levels(self.copies.filled(part, index, cells[points]), points), index, points


class Conditional:
    """The cells at one set of parameters. `approximate` names the crudest method that their rows have needed.

    The `penalties` of regularized variances are taken from the log likelihoods.
    """

    def __init__(self, cells: Cells, parameters: Parameters, penalties: Mapping[str, Floats]) -> None:
        self.cells, self.parameters, self.penalties = cells, parameters, penalties
        self.approximate, self.error = "", 0.0
        self._noisy = {name: self._noisy_components(*own) for name, own in cells.numeric.items()}
        self.noises = tuple(name for name, flags in self._noisy.items() for _ in range(flags.sum()))

    def values(self, cells: Ints, noise: Floats) -> dict[str, Floats]:
        """Return each numeric variable, (components, points), from the noise (noises, points)."""
        found: dict[str, Floats] = {}
        for name, (part, scope) in self.cells.numeric.items():
            rows, own = self.cells.first_rows(part, cells), np.zeros((scope.variable.size, len(cells)))
            own[self._noisy[name]] = noise[[owner == name for owner in self.noises]]
            reader = Reader(replace(rows, columns={**rows.columns, **found}))
            shown = rows.columns.get(name, np.full_like(own, np.nan))
            arguments = scope, self.parameters, reader, own
            drawn = quantile_at(*arguments) if scope.is_likelihood else gaussian_at(*arguments, shown)
            found[name] = np.where(np.isnan(shown), drawn, shown)
        return found

    def logliks(self, cells: Ints, noise: Floats) -> Floats:
        """Return the log likelihood at each point. The density of the noise is not a part of it."""
        if len(cells) > _POINTS_AT_ONCE:
            parts = [slice(start, start + _POINTS_AT_ONCE) for start in range(0, len(cells), _POINTS_AT_ONCE)]
            return np.concatenate([self.logliks(cells[part], noise[:, part]) for part in parts])
        values, total = self.values(cells, noise), np.zeros(len(cells))
        for part in self.cells.parts:
            # What a level shows of a numeric variable is evidence, and the rest of it is in the noise.
            own = part.network.nodes.keys() & values
            if self.penalties or not own or own & self.cells.copies.rows.columns.keys():
                for rows, points in self.cells.rows(part, cells, {n: x for n, x in values.items() if n not in own}):
                    total += sums(points, self.of_rows(part.network, rows, own), len(cells))
        return np.fmax(total, -np.inf)

    def of_rows(self, network: Network, rows: Rows, completed: Collection[str]) -> Floats:
        """Return a weighted term for each row. In a sequence or an inner level, only their sum has a meaning."""
        if network.grouped:
            from bndsl_compiler.exact.groups.general.model import GroupedModel

            solution = GroupedModel(network, rows).solve(self.parameters, self.penalties)
            logliks, (_, method, error) = solution.by_row, solution.total
        else:
            found = _scored(network, self.parameters, rows)
            logliks, method, error = found.logliks, found.approximate, found.error
            if self.penalties:
                logliks = logliks - row_penalty(network, self.penalties, rows, completed)
            logliks = logliks if rows.weights is None else np.where(rows.weights > 0, logliks, 0.0) * rows.weights
        self.approximate, self.error = cruder(self.approximate, method), math.hypot(self.error, error or 0.0)
        return logliks

    def _noisy_components(self, part: Part, scope: NodeScope) -> Flags:
        if scope.is_likelihood:
            return np.ones(1, dtype=bool)
        reader = Reader(self.cells.first_rows(part, np.arange(self.cells.count)))
        sqrt = linear_gaussian(scope, self.parameters, scope.states_in(reader), reader).cov_sqrt
        return np.asarray(sqrt.any(axis=(0, 1)))


def _scored(network: Network, parameters: Parameters, rows: Rows) -> RowMarginals:
    if not network.dynamic:
        return row_marginals(network, parameters, rows, ())
    from bndsl_compiler.exact.dynamic.series import score_series

    return score_series(network, parameters, rows)
