"""`predict`: for each row of a table, the posterior of some variables given the row's other cells."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bndsl.datasets import DataSource
from bndsl.marginals import user_marginal
from bndsl.steps.series import marginal_columns
from bndsl_compiler.check.python_values import targets_from_names
from bndsl_compiler.exact.learning.complete import observed_cells
from bndsl_compiler.exact.static.batch import row_marginals
from bndsl_compiler.exact.static.clashes import row_problem
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error, listing
from bndsl_grammar.records import Record

if TYPE_CHECKING:
    from bndsl.model import Model
    from bndsl.tables.reading import Table

Names = str | Sequence[str] | None

_MOST_DIAGNOSED = 200  # finding which cells clash takes a few queries for each row


class Prediction(Record):
    frame: Any  # of the kind that came in; None where it was written out
    notes: list[str]


def predict(
    model: Model, source: DataSource, names: Names, write: Callable[[Iterable[Any]], None] | None = None
) -> Prediction:
    """`write` takes the result as polars frames, in place of returning it; a large table then comes in batches."""
    from bndsl.tables.sources import as_polars
    from bndsl.tables.writing import with_columns

    predictor = Predictor.of(model, names)
    ignored = [] if model.network.dynamic else [t.name for t in predictor.asked if t.component is None]
    reading: dict[str, Any] = {"absent_ok": True, "keep_rows": True, "ignore": ignored}
    if partitions := source.partitions(model, **reading):
        from bndsl.scale.predicting import lazy_predictions, partition_predictions

        if not write:
            return Prediction(lazy_predictions(predictor, partitions), predictor.notes)
        frames: Iterable[Any] = partition_predictions(predictor, partitions)
    elif table := source.small_table(model, **reading) if write else source.table(model, **reading):
        predictor.prepare(table, gaps_in(predictor.network, table.rows))
        work, cluster = predictor.posteriors(), source.cluster
        found = cluster.row_marginals(work, table.rows, model.network.dynamic) if cluster else work(table.rows)
        frames = [frame := with_columns(table, predictor.columns(table.rows, found))]
    else:
        from bndsl.scale.predicting import file_predictions

        frames = file_predictions(predictor, partial(source.batches, model, **reading), source.cluster)
    if write:
        write(map(as_polars, frames))
    return Prediction(None if write else frame, predictor.notes)


@dataclass(eq=False)
class Predictor:
    """Answers a table, whole or batch after batch."""

    network: Network
    parameters: Parameters
    asked: Sequence[Target]
    targets: Sequence[Target] = ()  # those asked, or else the variables with empty cells
    withheld: Sequence[Target] = ()  # the targets whose own cells are no evidence
    table_notes: Sequence[str] = ()
    impossible: int = 0  # of the rows so far
    approximate: str = ""

    @staticmethod
    def of(model: Model, names: Names) -> Predictor:
        model.require_values()
        network, parameters = model.acting
        targets = targets_from_names(network, names, "predict") if names else ()
        if inputs := [target.name for target in targets if network.variables[target.name].role is Role.INPUT]:
            raise error(f"{listing(inputs)} cannot be predicted: an input has no distribution")
        return Predictor(network, parameters, targets)

    def prepare(self, table: Table, gaps: Collection[str]) -> None:
        """`gaps` are the variables that some row of the whole table leaves empty."""
        variables = self.network.variables.values()
        unknown = (v.name for v in variables if v.role is Role.CHANCE and not v.auxiliary and v.name in gaps)
        self.targets = self.asked or tuple(Target(name, name) for name in unknown)
        # In a series, a target with gaps is to be filled in, so its other rows are evidence.
        self.withheld = [target for target in self.asked if not (self.network.dynamic and target.name in gaps)]
        self.table_notes = list(table.notes)
        if absent := [name for name in table.absent if name not in {target.name for target in self.asked}]:
            if not table.rows.columns and table.unused_columns:
                hint = f"If a column has another name, say so: `--with {absent[0]}=COLUMN`, or `columns=` in Python."
                raise error(
                    f"the data has no column for {listing(absent, 'or')}, so nothing is known of any row", hint=hint
                )
            self.table_notes.append(f"The data has no column for {listing(absent)}, taken as empty.")
        if self.network.dynamic and (whole := [t.label for t in self.withheld if t.name in table.rows.columns]):
            self.table_notes.append(
                f"{listing(whole)} had no gaps to fill, and was predicted from the other columns alone."
            )

    def posteriors(self) -> Callable[[Rows], RowMarginals]:
        """The heavy part, which may be done elsewhere."""
        return partial(_posteriors, self.network, self.parameters, self.withheld, self.targets)

    def columns(self, rows: Rows, found: RowMarginals) -> dict[str, Any]:
        network, rows = self.network, without_targets(rows, self.withheld)
        columns: dict[str, Any] = marginal_columns(
            {t.label: user_marginal(network, t, found.marginals[t.label]) for t in self.targets}
        )
        problems: list[str | None] = [None] * rows.count
        for row in np.flatnonzero(np.isneginf(found.logliks)).tolist():
            diagnosed = self.impossible < _MOST_DIAGNOSED and not network.dynamic
            cause = diagnosed and row_problem(network, self.parameters, rows, row)
            problems[row] = cause or "impossible under the model"
            self.impossible += 1
        columns |= {"loglik": np.where(np.isneginf(found.logliks), np.nan, found.logliks), "problem": problems}
        if found.approximate:
            self.approximate, columns["approximate"] = found.approximate, [found.approximate] * rows.count
        return columns

    @property
    def notes(self) -> list[str]:
        notes = list(self.table_notes)
        if self.impossible:
            verb = "row is" if self.impossible == 1 else "rows are"
            notes.append(f"{self.impossible:,} {verb} impossible under the model: see the column `problem`.")
        return [*notes, f"Approximate: by {self.approximate}."] if self.approximate else notes


def _posteriors(
    network: Network, parameters: Parameters, withheld: Sequence[Target], targets: Sequence[Target], rows: Rows
) -> RowMarginals:
    with steady_sums(rows.count):
        return row_posteriors(network, parameters, without_targets(rows, withheld), targets)


def row_posteriors(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Given each row's cells; in a series, given its whole sequence."""
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.series import smooth_series

        return smooth_series(network, parameters, rows, targets)
    return row_marginals(network, parameters, rows, targets)


def without_targets(rows: Rows, targets: Sequence[Target]) -> Rows:
    columns = dict(rows.columns)
    for target in targets:
        if target.component is None:
            columns.pop(target.name, None)
        elif target.name in columns:
            columns[target.name] = columns[target.name].copy()
            columns[target.name][target.component] = np.nan
    return replace(rows, columns=columns)


def gaps_in(network: Network, rows: Rows) -> set[str]:
    """The variables that some row leaves empty."""
    full = {name for name, column in rows.columns.items() if observed_cells(column).all()}
    return network.variables.keys() - full
