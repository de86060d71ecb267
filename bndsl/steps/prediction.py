"""`predict`: for each row of a table, the posterior of some variables given the row's other cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bndsl.datasets import DataSource
from bndsl.marginals import user_marginal
from bndsl.steps.series import marginal_columns
from bndsl_compiler.check.python_values import targets_from_names
from bndsl_compiler.exact.static.batch import row_marginals
from bndsl_compiler.exact.static.clashes import row_problem
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Flags, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_grammar.diagnostics import error, listing

if TYPE_CHECKING:
    from bndsl.model import Model

_MOST_DIAGNOSED = 200  # finding which cells clash takes a few queries for each row


@dataclass(frozen=True)
class Prediction:
    frame: Any  # of the kind that came in
    notes: list[str]


def predict(model: Model, source: DataSource, names: str | Sequence[str] | None) -> Prediction:
    from bndsl.tables.writing import with_columns

    model.require_values()
    network, parameters = model.acting
    targets = targets_from_names(network, names, "predict") if names else ()
    if inputs := [target.name for target in targets if network.variables[target.name].role is Role.INPUT]:
        raise error(f"{listing(inputs)} cannot be predicted: an input has no distribution")
    whole = [] if network.dynamic else [target.name for target in targets if target.component is None]
    _, data = source.read(model, absent_ok=True, keep_rows=True, ignore=whole)
    assert data.table
    # In a series, a target with gaps is to be filled in, so its other rows are evidence.
    hidden = [
        t
        for t in targets
        if not (network.dynamic and t.name in data.rows.columns and _empty(data.rows.columns[t.name]).any())
    ]
    rows = without_targets(data.rows, hidden)
    columns, notes = predicted_columns(network, parameters, rows, targets or _unknown(network, rows))
    if absent := [name for name in data.table.absent if name not in {target.name for target in targets}]:
        notes.insert(0, f"The data has no column for {listing(absent)}, taken as empty.")
    return Prediction(with_columns(data.table, columns), [*data.table.notes, *notes])


def row_posteriors(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Given each row's cells; in a series, given its whole sequence."""
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.series import smooth_series

        return smooth_series(network, parameters, rows, targets)
    return row_marginals(network, parameters, rows, targets)


def predicted_columns(
    network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]
) -> tuple[dict[str, Any], list[str]]:
    found = row_posteriors(network, parameters, rows, targets)
    columns: dict[str, Any] = marginal_columns(
        {t.label: user_marginal(network, t, found.marginals[t.label]) for t in targets}
    )
    impossible = np.flatnonzero(np.isneginf(found.logliks))
    problems: list[str | None] = [None] * rows.count
    for count, row in enumerate(impossible.tolist()):
        diagnosed = count < _MOST_DIAGNOSED and not network.dynamic
        problems[row] = (diagnosed and row_problem(network, parameters, rows, row)) or "impossible under the model"
    columns |= {"loglik": np.where(np.isneginf(found.logliks), np.nan, found.logliks), "problem": problems}
    notes = []
    if impossible.size:
        verb = "row is" if impossible.size == 1 else "rows are"
        notes.append(f"{impossible.size:,} {verb} impossible under the model: see the column `problem`.")
    if found.approximate:
        columns["approximate"] = [found.approximate] * rows.count
        notes.append(f"Approximate: by {found.approximate}.")
    return columns, notes


def without_targets(rows: Rows, targets: Sequence[Target]) -> Rows:
    columns = dict(rows.columns)
    for target in targets:
        if target.component is None:
            columns.pop(target.name, None)
        elif target.name in columns:
            columns[target.name] = columns[target.name].copy()
            columns[target.name][target.component] = np.nan
    return replace(rows, columns=columns)


def _unknown(network: Network, rows: Rows) -> tuple[Target, ...]:
    """The variables that some row leaves empty."""
    return tuple(
        Target(name, name)
        for name, variable in network.variables.items()
        if variable.role is Role.CHANCE and not variable.auxiliary
        if name not in rows.columns or _empty(rows.columns[name]).any()
    )


def _empty(column: Any) -> Flags:
    return column == MISSING_STATE if column.ndim == 1 else np.isnan(column)
