"""Early detection of variance collapse, in which a few rows pull a variance to 0 too slowly for EM ever to arrive.

Each row that is fitted exactly removes 1/n of the variance in every EM step, however small it has become, and the
likelihood grows without bound. On the way to a true maximum, many rows shrink the variance and the shrinkage then
stops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats

# A variance has collapsed if it shrank by one of these factors while fewer than that many rows caused it.
_FACTORS, _MAX_ROWS = np.array([[1e3], [1e6]]), np.array([[1.5], [20]])


class Shrinkage(NamedTuple):
    """How fast an EM step shrinks each cell of a covariance along its smallest eigenvector. Shapes are (cells,)."""

    least: Floats  # the smallest eigenvalue, relative to the node's variance
    rows: Floats  # the fraction removed, times the number of rows; infinite if the fraction is half or more


def measure_shrinkage(before: Floats, after: Floats, spread: Floats, learned: Flags, counts: Floats) -> Shrinkage:
    """Measure the shrinkage from the covariances before and after an M step, each of shape (cells, size, size)."""
    kept = learned & (spread > 0) & np.isfinite(before + after).all(axis=2)
    units = np.sqrt(np.where(kept, spread, 1.0))
    both, scale = kept[:, :, None] & kept[:, None, :], units[:, :, None] * units[:, None, :]
    before, after = (np.where(both, matrices / scale, np.eye(kept.shape[1])) for matrices in (before, after))
    if kept.shape[1] == 1:
        return _shrinkage(before[:, 0, 0], after[:, 0, 0], counts)
    least, vectors = (found[..., 0] for found in np.linalg.eigh(before))
    return _shrinkage(least, np.einsum("ki,kij,kj->k", vectors, after, vectors), counts)


def _shrinkage(least: Floats, after: Floats, counts: Floats) -> Shrinkage:
    removed = 1 - after / least
    return Shrinkage(least, np.where(removed < 0.5, counts * removed, np.inf))


class CollapseMonitor:
    """Tracks the shrinkage of each variance over the steps of one EM run."""

    def __init__(self) -> None:
        self._peaks: dict[str, Floats] = {}

    def collapsed(self, shrinkages: Mapping[str, Callable[[], Shrinkage]]) -> Iterator[tuple[str, int]]:
        """Record one step, and yield the name and the cell of each variance that has collapsed."""
        for name, shrinkage in shrinkages.items():
            least, rows = shrinkage()
            peaks = self._peaks[name] = np.where(rows < _MAX_ROWS, np.maximum(self._peaks.get(name, 0), least), 0)
            if (cells := (peaks > _FACTORS * least).any(axis=0) & (rows > 0.5)).any():
                yield name, int(cells.argmax())
