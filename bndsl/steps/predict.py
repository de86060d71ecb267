"""The `predict` step: for each row of a table, the posterior of some variables given the row's other cells."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bndsl.core.state import ModelState
from bndsl.data.datasets import DataSource
from bndsl.steps.predictor import Names, Predictor, missing_variables


@dataclass(frozen=True)
class Prediction:
    frame: Any  # of the kind that came in; None where it was written out
    notes: list[str]


def predict(
    model: ModelState,
    source: DataSource,
    names: Names,
    write: Callable[..., None] | None = None,
    keep_observed: bool = False,
) -> Prediction:
    """Predict a table. If `write` is passed, it receives the batches of the result, as `write_batches` would."""
    from bndsl.data.tables.writing import number_types, with_columns, with_numbers

    predictor = Predictor.of(model, names, keep_observed)
    ignored = [] if model.network.dynamic else [t.name for t in predictor.ignored if t.component is None]
    reading: dict[str, Any] = {"absent_ok": True, "keep_rows": True, "ignore": ignored, "known": predictor.training}
    numbers: dict[str, Any] = {}
    if partitions := source.partitions(model, **reading):
        from bndsl.steps.predict_batches import lazy_predictions, partition_predictions

        if not write:
            return Prediction(lazy_predictions(predictor, partitions), predictor.notes)
        frames: Iterable[Any] = partition_predictions(predictor, partitions)
    elif table := source.small_table(model, **reading) if write else source.table(model, **reading):
        predictor.prepare(table, missing_variables(predictor.network, table))
        predictor.used = predictor.values_used(table)
        work, cluster = predictor.posteriors(), None if model.network.groups else source.cluster
        found = cluster.row_marginals(work, table.rows, model.network.dynamic) if cluster else work(table.rows)
        frames = [frame := with_columns(table, predictor.columns(table, found))]
        numbers = number_types(frame, table)
    else:
        from bndsl.steps.predict_batches import file_predictions

        frames, numbers = file_predictions(predictor, partial(source.batches, model, **reading), source.cluster)
    if write:
        from bndsl.data.tables.exporting import export_frame

        write(
            (export_frame(frame, model.network) for frame in frames),
            untyped=predictor.text_columns.untyped,
            numbers=numbers,
        )
    return Prediction(None if write else with_numbers(frame, numbers), predictor.notes)
