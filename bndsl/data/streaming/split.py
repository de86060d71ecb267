"""Rows that are split into parts on disk or on workers. Each part is processed alone, and results merge in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from bndsl.data.streaming.store import DiskStore
from bndsl.data.tables.joining import join_rows
from bndsl_compiler.exact.learning.api import EStep, LikelihoodRows, LocalRows, Statistics, joined, sample_indexes
from bndsl_compiler.ir.limits import memory_limit, require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows, is_missing

Result = TypeVar("Result")

_LIKELIHOOD_BYTES = 2**23


class PartStore(Protocol):
    """The storage of the parts."""

    def map(self, works: Iterable[Callable[[Rows], Result]]) -> Iterator[Result]:
        """Apply the first function to the first part, and so on. The functions may have to be pickled."""


class PartSummary(NamedTuple):
    """The size and contents of a part, known without fetching it."""

    rows: int
    weight: float | None  # None where the rows have no weights
    sizes: dict[str, int]  # the bytes of each column
    observed: frozenset[str]  # the variables that are observed in some row

    @staticmethod
    def of(rows: Rows) -> PartSummary:
        observed = frozenset(name for name, column in rows.columns.items() if not is_missing(column).all())
        sizes = {name: column.nbytes for name, column in rows.columns.items()}
        return PartSummary(rows.count, None if rows.weights is None else rows.total_weight, sizes, observed)


@dataclass(frozen=True, eq=False)
class SplitRows:
    """A `RowSource` whose parts hold whole sequences. No part is empty."""

    parts: PartStore
    summaries: Sequence[PartSummary]
    original: Rows | None = None  # where the parts were cut from rows in memory

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file or a connection cannot be copied, so a copy holds the rows themselves."""
        return _identity, (self.gathered("copying a model with its data"),)

    @property
    def count(self) -> int:
        return sum(summary.rows for summary in self.summaries)

    @property
    def total_weight(self) -> float:
        return float(sum(summary.rows if summary.weight is None else summary.weight for summary in self.summaries))

    @property
    def weighted(self) -> bool:
        return any(summary.weight is not None for summary in self.summaries)

    def size(self, names: Collection[str] | None = None) -> int:
        """Return the bytes that these columns, by default all, take in memory with each row's line and weight."""
        cells = (size for e in self.summaries for name, size in e.sizes.items() if names is None or name in names)
        return sum(cells) + 8 * self.count * (1 + self.weighted)

    def map(self, work: Callable[[Rows], Result]) -> Iterator[Result]:
        return self.parts.map([work] * len(self.summaries))

    def gathered(self, purpose: str, names: Collection[str] | None = None) -> Rows:
        """Return all the rows in memory, if they fit. With `names`, keep only those columns."""
        if self.original is not None:
            return self.original
        hint = "Only `learn`, `predict` and a plain `score` work on a part of the table at a time."
        require_memory(2 * self.size(names), f"holding all {self.count:,} rows at once, for {purpose},", hint=hint)
        return join_rows(list(self.map(partial(_columns, names))))

    def complete(self, network: Network) -> Statistics | None:
        return _merged(self.map(partial(_call_locally, "complete", (network,))))

    def available(self, network: Network) -> Statistics:
        return _merged(self.map(partial(_call_locally, "available", (network,)))) or Statistics()

    def expectation(self, network: Network) -> EStep:
        observed = frozenset[str]().union(*(summary.observed for summary in self.summaries))
        return _SplitEStep(self, network, observed)

    def loglik(self, network: Network, parameters: Parameters) -> float:
        return sum(self.map(partial(_call_locally, "loglik", (network, parameters))))

    def sample(self, network: Network) -> Rows:
        if self.original is not None:
            return LocalRows(self.original).sample(network)
        starts = np.cumsum([0, *(summary.rows for summary in self.summaries)])
        chosen = sample_indexes(self.count)
        shares = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
        works = [partial(Rows.take, index=share - start) for share, start in zip(shares, starts, strict=False)]
        return join_rows(list(self.parts.map(works)))


@dataclass(eq=False)
class _SplitEStep:
    """The E step over all parts. Each part is planned again at each iteration, since a plan holds its rows."""

    rows: SplitRows
    network: Network
    observed: frozenset[str]

    def __call__(self, parameters: Parameters) -> Statistics:
        return _merged(self.rows.map(partial(_expect, self.network, self.observed, parameters))) or Statistics()


def _identity(rows: Rows) -> Rows:
    return rows


def _columns(names: Collection[str] | None, rows: Rows) -> Rows:
    return replace(
        rows, columns={name: cells for name, cells in rows.columns.items() if names is None or name in names}
    )


def _call_locally(method: str, arguments: tuple[Any, ...], rows: Rows) -> Any:
    with np.errstate(all="ignore"):  # as in `learn`, whose setting does not reach another machine
        return getattr(LocalRows(rows), method)(*arguments)


def _expect(network: Network, observed: frozenset[str], parameters: Parameters, rows: Rows) -> Statistics:
    with np.errstate(all="ignore"):
        return LocalRows(rows, observed).expectation(network)(parameters)


def _merged(parts: Iterable[Statistics | None]) -> Statistics | None:
    """Sum the parts' statistics. A softmax node's statistics are its rows, so most of those are kept on disk."""
    total, bytes_left, store = Statistics(), min(_LIKELIHOOD_BYTES, memory_limit() // 16), None
    for part in parts:
        if part is None:
            return None
        for key, pieces in part.likelihoods.items():
            rows = joined([piece for piece in pieces if isinstance(piece, LikelihoodRows)])
            bytes_left -= rows.nbytes
            if bytes_left < 0 and len(rows.cells):
                store = store or DiskStore()
                part.likelihoods[key] = [store.append(rows)]
        total.merge(part)
    return total
