"""The rows of a likelihood node, arranged in batches for the passes of Newton's method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.statistics.scatter import padded_groups
from bndsl_compiler.exact.learning.statistics.sufficient import LikelihoodRows
from bndsl_compiler.ir.parameters import Floats, Ints

_BLOCK = 2**14  # rows at a time


def joined(parts: Sequence[LikelihoodRows]) -> LikelihoodRows:
    if len(parts) == 1:
        return parts[0]
    fields = ([getattr(part, name) for part in parts] for name in LikelihoodRows.__slots__)
    return LikelihoodRows(*(np.concatenate(arrays, axis=-1) for arrays in fields))


class LikelihoodData:
    """A node's rows, some in memory and others fetched for each pass, with the mean and spread of their columns."""

    def __init__(self, parts: Sequence[LikelihoodRows | Callable[[], LikelihoodRows]]) -> None:
        held = [part for part in parts if isinstance(part, LikelihoodRows) and len(part.cells)]
        self.held = [joined(held)] if held else []
        self.stored = [part for part in parts if not isinstance(part, LikelihoodRows)]
        totals: NDArray[Any] = np.zeros(0)  # the weight of each cell
        self.size = 0  # the number of rows
        origin: Any = None  # the first row, since sums about it lose few digits
        sums = squares = np.zeros(1)
        for rows in chain(self.held, (fetch() for fetch in self.stored)):
            origin = origin if self.size else rows.columns[:, :1].copy()
            self.size += len(rows.cells)
            for start in range(0, len(rows.cells), _BLOCK):
                offsets = rows.columns[:, start : start + _BLOCK] - origin
                sums, squares = sums + np.add.reduce(offsets, 1), squares + np.vecdot(offsets, offsets)
            one_cell = len(totals) <= 1 and not np.count_nonzero(rows.cells)
            own = rows.weights.sum(keepdims=True) if one_cell else np.bincount(rows.cells, rows.weights, len(totals))
            own[: len(totals)] += totals
            totals = own
        self.cells = totals.nonzero()[0]
        if self.size:
            shift = sums / self.size
            self.count, self.mean = totals[self.cells], origin[:, 0] + shift
            self.spread = np.sqrt(np.maximum(squares / self.size - shift * shift, 0.0))


class Batch(NamedTuple):
    """The rows of some cells that are censored alike, padded to one length with rows of weight 0."""

    places: Ints | slice  # (cells,): among the cells that have rows
    side: int  # as in `LikelihoodRows.sides`
    columns: Floats  # (cells, width, rows): the constant 1, and the standardised columns
    weights: Floats  # (cells, 1, rows)
    response: Floats  # (cells, size, rows)
    multipliers: Floats  # (cells, arguments with a factor, rows)


def batches(rows: LikelihoodRows, cells: Ints, centre: Floats, scale: Floats) -> Iterator[Batch]:
    """Standardise the columns, and group the rows. `cells` lists those that have rows."""
    factors = 1 / np.where(scale > 0, scale, 1)[:, None]
    for side, arrays, own in _by_side(rows):
        if len(cells) == 1:
            groups: Any = [(slice(1), [array[None] for array in arrays])]
        else:
            groups = (
                (np.searchsorted(cells, chosen), _padded(arrays, members, real))
                for chosen, members, real in padded_groups(own)
            )
        for places, grouped in groups:
            for start in range(0, grouped[0].shape[-1], _BLOCK):
                columns, *others = [array[..., start : start + _BLOCK] for array in grouped]
                standard = np.empty((len(columns), 1 + len(centre), columns.shape[-1]))
                standard[:, 0] = 1.0
                centred = np.subtract(columns, centre[:, None], out=standard[:, 1:])
                centred *= factors
                yield Batch(places, side, standard, *others)


def thinned(whole: Iterable[Batch], step: int) -> list[Batch]:
    """Keep one row in each `step`, and join the batches of the same cells."""
    found = []
    for _, alike in groupby(
        whole,
        lambda batch: (str(batch.places) if isinstance(batch.places, slice) else batch.places.tobytes(), batch.side),
    ):
        parts = [(batch[:2], [array[..., ::step].copy() for array in batch[2:]]) for batch in alike]
        columns = zip(*(arrays for _, arrays in parts), strict=True)
        found.append(Batch(*parts[0][0], *(np.concatenate(arrays, axis=-1) for arrays in columns)))
    return found


def _by_side(rows: LikelihoodRows) -> Iterator[tuple[int, Sequence[Floats], Ints]]:
    arrays = rows.columns, rows.weights[None], rows.response, rows.multipliers
    if not len(rows.sides):
        yield 0, arrays, rows.cells
        return
    for side in (0, 1, -1):
        if len(at := np.flatnonzero(rows.sides[0] == side)):
            yield side, [array.take(at, axis=1) for array in arrays], rows.cells[at]


def _padded(arrays: Sequence[Floats], members: Ints, real: np.ndarray) -> list[Floats]:
    columns, weights, *others = (array.take(members, axis=1).swapaxes(0, 1) for array in arrays)
    return [columns, weights * real[:, None], *others]
