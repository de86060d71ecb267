"""The sparse Cholesky factorisation of the precision of the effects, and the entries of its inverse that rows need.

Unknowns that are not adjacent are eliminated together, in rounds, as in multiple minimum degree (Liu, 1985). Nested
groups leave nothing, and crossed ones leave a dense matrix for LAPACK. The inverse follows by the recursion of
Takahashi, Fagan and Chin (1973).
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

_SMALL = 64  # unknowns, for which a dense matrix is quickest and NumPy alone will do
_WIDE = 6  # pairs for each edge, above which sparse products are quicker than a list of the pairs
_LARGEST_AFTER_WIDE = 4000
_FLOPS_IN_A_PAIR = 2000  # of a dense factorisation, in the same time
_HELD = 2**20  # numbers at a time


class _Round(NamedTuple):
    """An *edge* joins an eliminated unknown, its pivot, to another. A *slot* is a place among the stored entries."""

    pivots: Ints
    slots: Ints  # of each edge, sorted by pivot
    own: Ints  # each edge's pivot
    other: Ints
    pairs: tuple[Ints, Ints, Ints] | None  # two edges of one pivot, and the slot that they update; None if wide


class SparsePattern:
    """The plan for I + Σ blocks, where each row's block lies at its `cliques` (d, rows) among `size` unknowns."""

    def __init__(self, cliques: Ints, size: int) -> None:
        self.size, self.cliques, self.rounds = size, cliques, list[_Round]()
        self.below = np.tril_indices(len(cliques), -1)
        keys, slots = np.unique(self._key(*cliques[np.array(self.below)]), return_inverse=True)
        self.row_slots = size + slots.reshape(-1, cliques.shape[1])
        self._keys, self._slots, self.count = keys, size + np.arange(len(keys)), size + len(keys)
        self._left = np.ones(size, dtype=bool)
        # The unknowns in one place of the cliques are the levels of one effect, which are not adjacent at first.
        self._places = sorted((np.bincount(own, minlength=size) > 0 for own in cliques), key=np.count_nonzero)
        while self._left.sum() > _SMALL and self._eliminate(self._independent()):
            pass
        self.dense = np.flatnonzero(self._left)
        require_memory(24.0 * len(self.dense) ** 2, f"a matrix of {len(self.dense):,} crossed effects", hint=_HINT)
        self.position = self._left.cumsum() - 1
        self.dense_slots = np.append(self.dense, self._slots)
        self.dense_places = tuple(self.position[np.append(self.dense, end)] for end in divmod(self._keys, size))

    def factor(self, blocks: Floats) -> SparseFactor:
        """Factor the matrix of these blocks (d, d, rows). Raise `LinAlgError` unless it is positive definite."""
        entries = sums(self.cliques, blocks.diagonal().T, self.count) + sums(
            self.row_slots, blocks[self.below], self.count
        )
        entries[: self.size] += 1
        return SparseFactor(self, entries)

    def _key(self, one: Ints, other: Ints) -> Ints:
        return np.maximum(one, other).astype(np.int64) * self.size + np.minimum(one, other)

    def _independent(self) -> Flags:
        """Choose the effect that has the most levels or, once those are adjacent, unknowns of low degree."""
        high, low = divmod(self._keys, self.size)
        if self._places and not ((chosen := self._places.pop() & self._left)[high] & chosen[low]).any():
            return chosen
        self._places = []
        degrees = np.bincount(np.append(high, low), minlength=self.size)
        ranks = degrees + np.random.default_rng(0).random(self.size)
        chosen = self._left & (degrees <= np.median(degrees[self._left]))
        chosen[np.where(ranks[high] > ranks[low], high, low)] = False
        return chosen

    def _eliminate(self, chosen: Flags) -> bool:
        """Add a round, if it pays, and return whether another may follow."""
        high, low = divmod(self._keys, self.size)
        edges = np.flatnonzero(touched := chosen[high] | chosen[low])
        own = np.where(chosen[high], high, low)[edges]
        edges, own = edges[order := np.argsort(own, kind="stable")], own[order]
        other, earlier = high[edges] + low[edges] - own, np.arange(len(own)) - np.searchsorted(own, own)
        before, count = float(self._left.sum()), int(earlier.sum())
        after = before - chosen.sum()
        wide = count > _WIDE * len(own) and after <= _LARGEST_AFTER_WIDE and after < 0.9 * before
        if not wide and _FLOPS_IN_A_PAIR * (count - _SMALL**2) > before**3 - after**3:
            return False
        slots, pairs = self._slots[edges], None
        self._keys, self._slots = self._keys[~touched], self._slots[~touched]
        if not wide:
            require_memory(80.0 * count, "the factor of the crossed effects", hint=_HINT)
            first = np.repeat(np.arange(len(own)), earlier)
            second = first + np.arange(count) - np.repeat(earlier.cumsum(), earlier)
            joined = np.append(self._keys, self._key(other[first], other[second]))
            self._keys, places = np.unique(joined, return_inverse=True)
            updated = np.full(len(self._keys), -1)
            updated[places[: len(self._slots)]] = self._slots
            new = np.flatnonzero(updated < 0)
            updated[new] = self.count + np.arange(len(new))
            pairs = first, second, updated[places[len(self._slots) :]]
            self._slots, self.count = updated, self.count + len(new)
        self.rounds.append(_Round(np.flatnonzero(chosen), slots, own, other, pairs))
        self._left &= ~chosen
        return not wide


_HINT = "Leave out the second largest of the crossed groups, or give it fewer effects."


class SparseFactor:
    """L·D·Lᵀ, with each round's columns of L as `multipliers` on its edges."""

    def __init__(self, pattern: SparsePattern, entries: Floats) -> None:
        self._pattern, self._entries, self._multipliers = pattern, entries, list[Floats]()
        matrix = np.zeros((len(pattern.dense),) * 2)
        for step in pattern.rounds:
            if not (entries[step.pivots] > 0).all():
                raise np.linalg.LinAlgError("not positive definite")
            edges = entries[step.slots]
            self._multipliers.append(multipliers := edges / entries[step.own])
            if step.pairs:
                first, second, slots = step.pairs
                entries -= sums(step.other, multipliers * edges, len(entries))
                entries -= sums(slots, multipliers[first] * edges[second], len(entries))
            else:
                matrix = (self._wide(step, -multipliers).T.tocsr() @ self._wide(step, edges)).toarray()
        matrix[pattern.dense_places] += entries[pattern.dense_slots]
        if len(matrix) > _SMALL:
            from scipy.linalg import cholesky

            self._upper = cholesky(matrix.T, overwrite_a=True, check_finite=False)
        else:
            self._upper = np.linalg.cholesky(matrix).T
        entries[pattern.dense] = self._upper.diagonal() ** 2
        self.log_pivots = np.log(entries[: pattern.size])  # each unknown's share of the log determinant
        self.log_det = float(self.log_pivots.sum())

    def solve(self, right: Floats) -> Floats:
        """Solve for one or more columns, (size, ...)."""
        pattern, steps = self._pattern, list(zip(self._pattern.rounds, self._multipliers, strict=True))
        found = right.reshape(pattern.size, right.size // max(pattern.size, 1)).T.copy()
        for step, multipliers in steps:
            for column in found:
                column -= sums(step.other, multipliers * column[step.own], pattern.size)
        if len(pattern.dense) > _SMALL:
            from scipy.linalg import cho_solve

            found[:, pattern.dense] = cho_solve((self._upper, False), found[:, pattern.dense].T, check_finite=False).T
        else:
            found[:, pattern.dense] = found[:, pattern.dense] @ self._small_inverse @ self._small_inverse.T
        for step, multipliers in reversed(steps):
            for column in found:
                column[step.pivots] /= self._entries[step.pivots]
                column -= sums(step.own, multipliers * column[step.other], pattern.size)
        return found.T.reshape(right.shape)

    def covariances(self) -> Floats:
        """Return the inverse at each row's clique, (d, d, rows)."""
        pattern, dense = self._pattern, self._dense_inverse()
        inverse = np.empty(pattern.count)
        inverse[pattern.dense_slots] = dense[pattern.dense_places]
        for step, multipliers in reversed(list(zip(pattern.rounds, self._multipliers, strict=True))):
            if step.pairs:
                first, second, slots = step.pairs
                among, products = inverse[slots], multipliers * inverse[step.other]
                products += sums(first, multipliers[second] * among, len(products))
                products += sums(second, multipliers[first] * among, len(products))
            else:
                products = _sampled_product(self._wide(step, multipliers), dense)
            inverse[step.slots] = -products
            spread = sums(step.own, multipliers * products, pattern.size)
            inverse[step.pivots] = 1 / self._entries[step.pivots] + spread[step.pivots]
        size = len(pattern.cliques)
        found = np.empty((size, *pattern.cliques.shape))
        found[pattern.below] = found[pattern.below[::-1]] = inverse[pattern.row_slots]
        found[np.diag_indices(size)] = inverse[pattern.cliques]
        return found

    @cached_property
    def _small_inverse(self) -> Floats:
        return np.linalg.inv(self._upper)

    def _dense_inverse(self) -> Floats:
        if len(self._upper) <= _SMALL:
            return self._small_inverse @ self._small_inverse.T
        from scipy.linalg.lapack import dpotri

        upper = dpotri(self._upper)[0]
        whole = np.add(upper, upper.T, order="C")
        np.fill_diagonal(whole, upper.diagonal())
        return whole

    def _wide(self, step: _Round, values: Floats) -> Any:
        """Return values on the edges as a matrix, with a row for each pivot and a column for each dense unknown."""
        from scipy.sparse import csr_array

        starts = np.append(np.searchsorted(step.own, step.pivots), len(step.own))
        shape = len(step.pivots), len(self._pattern.dense)
        return csr_array((values, self._pattern.position[step.other], starts), shape)


def sums(index: Ints, values: Floats, size: int) -> Floats:
    """Add up the values that have each index."""
    return np.bincount(index.ravel(), values.ravel(), size).astype(float, copy=False)


def _sampled_product(sparse: Any, dense: Floats) -> Floats:
    """Return the product at the sparse matrix's own entries."""
    step = max(_HELD // len(dense), 1)
    parts = (sparse[start : start + step] for start in range(0, sparse.shape[0], step))
    return np.concatenate(
        [(part @ dense)[np.repeat(np.arange(part.shape[0]), np.diff(part.indptr)), part.indices] for part in parts]
    )
