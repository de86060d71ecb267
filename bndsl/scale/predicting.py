"""`predict` on a table that comes in batches: a large file, or a Dask frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import tee
from typing import TYPE_CHECKING, Any, NamedTuple

from bndsl.scale.spilling import Findings, without_rows
from bndsl.steps.prediction import Predictor, gaps_in
from bndsl.tables.grid import Grid
from bndsl.tables.reading import Table
from bndsl.tables.writing import with_columns
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.results import RowMarginals

if TYPE_CHECKING:
    from bndsl.scale.cluster import Cluster
    from bndsl.scale.frames import Partitions


class _Glance(NamedTuple):
    """What one batch shows that the answers for all of them depend on."""

    table: Table
    gaps: set[str]

    @staticmethod
    def at(network: Network, table: Table) -> _Glance:
        return _Glance(without_rows(table), gaps_in(network, table.rows))


def file_predictions(
    predictor: Predictor, batches: Callable[[], Iterator[Table]], cluster: Cluster | None
) -> Iterator[Any]:
    """A first pass settles the columns, and finds the table's faults before anything is written."""
    shape = _Shape()
    _prepare(predictor, (_Glance.at(predictor.network, shape.take(table)) for table in batches()))
    if cluster:
        tables, ahead = tee(batches())
        work = predictor.posteriors()
        found = cluster.map(((work, cluster.sent(partial(getattr, t, "rows"))) for t in ahead), cluster.threads)
        answered: Iterable[tuple[RowMarginals, Table]] = zip(found, tables, strict=True)
    else:
        answered = ((predictor.posteriors()(table.rows), table) for table in batches())
    for marginals, table in answered:
        yield shape.frame(table, predictor.columns(table.rows, marginals))


def partition_predictions(predictor: Predictor, partitions: Partitions) -> Iterator[Any]:
    """A pandas frame for each partition."""
    for frame, impossible in partitions.map(_partition_work(predictor, partitions)):
        predictor.impossible += impossible
        yield frame


def lazy_predictions(predictor: Predictor, partitions: Partitions) -> Any:
    """A Dask frame, which is worked out when it is computed."""
    import dask.dataframe as dd

    work = _partition_work(predictor, partitions)
    frames = [answer[0] for answer in partitions.lazily(work)]
    return dd.from_delayed(frames, work(partitions.header())[0], partitions.frame.divisions)


def _partition_work(predictor: Predictor, partitions: Partitions) -> Callable[[Table], tuple[Any, int]]:
    _prepare(predictor, partitions.map(partial(_Glance.at, predictor.network)))
    return partial(_predicted_partition, predictor)


def _predicted_partition(predictor: Predictor, table: Table) -> tuple[Any, int]:
    """With the number of its impossible rows."""
    predictor = replace(predictor, impossible=0)
    columns = predictor.columns(table.rows, predictor.posteriors()(table.rows))
    frame = with_columns(table, columns)
    problem = frame.columns[list(columns).index("problem") - len(columns)]
    return frame.astype({problem: "string"}), predictor.impossible  # one type whatever its cells, as Dask needs


def _prepare(predictor: Predictor, glances: Iterable[_Glance]) -> None:
    findings, gaps = Findings(), set[str]()
    for glance in glances:
        findings.take(glance.table)
        gaps |= glance.gaps
    predictor.prepare(findings.table(predictor.network), gaps)


@dataclass
class _Shape:
    """The columns of all the files, with the types that they would have if the table were read whole."""

    _headers: dict[Any, Grid] = field(default_factory=dict)  # one for each set of names and types, with no rows
    _types: dict[str, set[Any]] = field(default_factory=dict)

    def take(self, table: Table) -> Table:
        [grid] = table.grids
        key = grid.names, tuple(grid.frame.dtypes)
        self._headers.setdefault(
            key, Grid(grid.names, _no_cells, 0, grid.frame.clear(), grid.origin, None, grid.header_line)
        )
        if grid.header_line:
            for column in self._widened(replace(table, whole=True, source_rows=None), {}):
                if column.count():
                    self._types.setdefault(column.name, set()).add(column.dtype)
        return table

    def frame(self, table: Table, added: dict[str, Any]) -> Any:
        agreed = {name: kind for name, (kind, *others) in self._types.items() if not others}
        return self._widened(table, added).cast(agreed)

    def _widened(self, table: Table, added: dict[str, Any]) -> Any:
        return with_columns(replace(table, grids=(*self._headers.values(), *table.grids)), added)


def _no_cells(position: int) -> Any:
    return []
