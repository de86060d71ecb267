"""The table from which a grouped model knows its levels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from bndsl.core.state import ModelState
from bndsl.data.datasets import Data, DataSource
from bndsl.data.tables.joining import join_rows
from bndsl_compiler.ir.groups import Grouping, merged_levels, with_levels_completed
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.levels import KnownLevels, known_levels
from bndsl_grammar.diagnostics import Error, error

_read: WeakKeyDictionary[ModelState, Data] = WeakKeyDictionary()


def level_table(model: ModelState) -> Rows | None:
    """Return the table that `learn` used, or else the run's current one, or else that of the first `data` step."""
    if model.table:
        return model.table.rows
    if not (step := model.table_step):
        return None
    if model not in _read:
        try:
            _read[model] = DataSource.of_step(model, step).read(model, absent_ok=True)[1]
        except Error as failure:
            raise failure.at(step.span) from None
    return _read[model].rows


def levels_of(model: ModelState, question: Question, causes: Collection[str] = ()) -> KnownLevels:
    """Look up the levels of a question in the model's table. Without levels, no table is read."""
    if question.levels and (rows := level_table(model)):
        return known_levels(model.network, rows, question, causes)
    if question.levels and model.program.learned:
        level = question.levels[0]
        message = f"`{level.text}` needs the table that the model learned from, and the model does not name it"
        raise error(message, level.span, 'Add a line such as `data "rows.csv"`, or give `--data FILE`.')
    return KnownLevels(Question(question.targets, question.evidence, question.length), question.levels)


def together(network: Network, training: Rows | None, rows: Rows) -> tuple[Rows, Ints]:
    """Return one table of both, and the place in it of each of `rows`.

    If `rows` repeat the whole training table, in the columns that they have, those rows stand only once.
    """
    if training is None or training is rows:
        return rows, np.arange(rows.count)
    at = repeats(network, training, rows)
    if not len(others := np.flatnonzero(at < 0)):
        return training, at
    at[others] = training.count + np.arange(len(others))
    bounds = np.append(training.sequence_bounds, training.count + rows.sequence_bounds[1:]) if network.dynamic else None
    joined = join_rows([training.take(slice(None)), rows.take(others)])
    return with_levels_completed(network, replace(joined, bounds=bounds)), at


def repeats(network: Network, training: Rows, rows: Rows) -> Ints:
    """Return the training row that each row repeats, or -1. Unless all of those are repeated, none is taken to be."""
    at, count = np.full(rows.count, -1), training.count
    if rows.count < count or not rows.columns.keys() <= training.columns.keys():
        return at
    cells = [merged_levels([training.levels[group], rows.levels[group]]).codes for group in network.groups]
    for name, column in rows.columns.items():
        cells += list(np.atleast_2d(np.concatenate([training.columns[name], column], axis=-1)))
    if network.dynamic:
        same = np.array_equal(training.sequence_bounds, rows.sequence_bounds)
        return np.arange(count) if same and all(np.array_equal(c[:count], c[count:], True) for c in cells) else at
    kinds = np.zeros(count + rows.count, int)
    for column in cells:
        kinds = Grouping.of_codes(kinds * len(kinds) + np.unique(column, return_inverse=True)[1]).codes
    old, new = np.argsort(kinds[:count], kind="stable"), np.argsort(kinds[count:], kind="stable")
    old_kinds, new_kinds = kinds[:count][old], kinds[count:][new]
    places = new_kinds.searchsorted(old_kinds) + np.arange(count) - old_kinds.searchsorted(old_kinds)
    if places.max(initial=0) < rows.count and np.array_equal(new_kinds[places], old_kinds):
        at[new[places]] = old
    return at
