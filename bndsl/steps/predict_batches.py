"""`predict` on a table that comes in batches: a large file, or a Dask frame."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING, Any, NamedTuple

from bndsl.data.streaming.spilling import TableMetadata, without_rows
from bndsl.data.tables.raw_table import RawTable
from bndsl.data.tables.reading import ParsedTable
from bndsl.data.tables.schema import normalise
from bndsl.data.tables.writing import with_columns
from bndsl.steps.predictor import Predictor, missing_variables, new_state_problems
from bndsl_compiler.exact.quadrature.methods import cruder
from bndsl_compiler.ir.parameters import Flags
from bndsl_compiler.ir.results import RowMarginals

if TYPE_CHECKING:
    from bndsl.data.streaming.cluster import Cluster
    from bndsl.data.streaming.frames import Partitions


class _BatchSummary(NamedTuple):
    """The facts about one batch on which the predictions for all the batches depend."""

    table: ParsedTable
    missing: set[str]
    unanswered: int  # the number of rows with an undeclared state
    used: dict[str, Flags]

    @staticmethod
    def of(predictor: Predictor, table: ParsedTable) -> _BatchSummary:
        missing, unanswered = missing_variables(predictor.network, table), len(new_state_problems(table))
        return _BatchSummary(without_rows(table), missing, unanswered, predictor.values_used(table))


def file_predictions(
    predictor: Predictor, batches: Callable[[], Iterator[ParsedTable]], cluster: Cluster | None
) -> tuple[Iterator[Any], dict[str, Any]]:
    """Return the frames and their `number_types`. A first pass chooses the columns and validates the table."""
    schema = _OutputSchema()
    _prepare(predictor, (_BatchSummary.of(predictor, schema.take(table)) for table in batches()))
    return _answered_batches(predictor, batches, cluster, schema), schema.numbers(predictor.text_columns.numbers)


def _answered_batches(
    predictor: Predictor, batches: Callable[[], Iterator[ParsedTable]], cluster: Cluster | None, schema: _OutputSchema
) -> Iterator[Any]:
    if cluster:
        tables, ahead = tee(batches())
        work = predictor.posteriors()
        found = cluster.map(((work, cluster.sent(partial(getattr, t, "rows"))) for t in ahead), cluster.threads)
        answered: Iterable[tuple[RowMarginals, ParsedTable]] = zip(found, tables, strict=True)
    else:
        answered = ((predictor.posteriors()(table.rows), table) for table in batches())
    for marginals, table in answered:
        yield schema.frame(table, predictor.columns(table, marginals))


def partition_predictions(predictor: Predictor, partitions: Partitions) -> Iterator[Any]:
    """Yield a pandas frame for each partition."""
    for frame, impossible, approximate in partitions.map(_partition_work(predictor, partitions)):
        predictor.impossible += impossible
        predictor.approximate = cruder(predictor.approximate, approximate)
        yield frame


def lazy_predictions(predictor: Predictor, partitions: Partitions) -> Any:
    """Return the predictions as a lazy Dask frame."""
    import dask.dataframe as dd

    work = _partition_work(predictor, partitions)
    frames = [answer[0] for answer in partitions.lazily(work)]
    return dd.from_delayed(frames, work(partitions.header())[0], partitions.divisions)


def _partition_work(predictor: Predictor, partitions: Partitions) -> Callable[[ParsedTable], tuple[Any, int, str]]:
    _prepare(predictor, partitions.map(partial(_BatchSummary.of, predictor)))
    return partial(_predicted_partition, predictor)


def _predicted_partition(predictor: Predictor, table: ParsedTable) -> tuple[Any, int, str]:
    """Return the partition's predictions, the number of its rows that have probability 0, and any approximation."""
    predictor = replace(predictor, impossible=0)
    columns = predictor.columns(table, predictor.posteriors()(table.rows))
    frame = with_columns(table, columns)
    texts = frame.columns[list(columns).index("problem") - len(columns) :]
    frame = frame.astype(dict.fromkeys(texts, "string"))  # one type whatever their cells, as Dask needs
    return frame, predictor.impossible, predictor.approximate


def _prepare(predictor: Predictor, summaries: Iterable[_BatchSummary]) -> None:
    findings, missing, unanswered, used = TableMetadata(), set[str](), 0, dict[str, Flags]()
    for summary in summaries:
        findings.take(summary.table)
        missing |= summary.missing
        unanswered += summary.unanswered
        used |= {name: flags | used.get(name, False) for name, flags in summary.used.items()}
    predictor.prepare(findings.table(predictor.network), missing)
    predictor.unanswered, predictor.used = unanswered, used


@dataclass
class _OutputSchema:
    """The columns of all the files, with the types that they would have if the table were read whole."""

    _headers: dict[Any, RawTable] = field(default_factory=dict)  # one for each set of names and types, with no rows
    _types: dict[str, set[Any]] = field(default_factory=dict)
    _number_types: dict[str, set[Any]] = field(default_factory=dict)  # for all, as a later batch may show it numeric

    def take(self, table: ParsedTable) -> ParsedTable:
        from bndsl.data.tables.notation import number_type

        [grid] = table.raw_blocks
        key = grid.names, tuple(grid.frame.dtypes)
        self._headers.setdefault(
            key, RawTable(grid.names, _no_cells, 0, grid.frame.clear(), grid.origin, None, grid.header_line)
        )
        if grid.header_line:
            untyped = table.text_columns.untyped
            for column in self._widened(replace(table, source_rows=None), {}):
                if column.count():
                    kind = number_type(column, False) if normalise(column.name) in untyped else column.dtype
                    self._types.setdefault(column.name, set()).add(kind)
                    kind = number_type(column, True) if kind == column.dtype else kind
                    self._number_types.setdefault(column.name, set()).add(kind)
        return table

    def frame(self, table: ParsedTable, added: dict[str, Any]) -> Any:
        agreed = {name: kind for name, (kind, *others) in self._types.items() if not others}
        return self._widened(table, added).cast(agreed)

    def numbers(self, names: Collection[str]) -> dict[str, Any]:
        import polars as pl

        return {
            name: pl.Float64 if pl.Float64 in kinds else pl.Int64
            for name, kinds in self._number_types.items()
            if normalise(name) in names and kinds <= {pl.Int64, pl.Float64}
        }

    def _widened(self, table: ParsedTable, added: dict[str, Any]) -> Any:
        return with_columns(replace(table, raw_blocks=(*self._headers.values(), *table.raw_blocks)), added)


def _no_cells(position: int) -> Any:
    return []
