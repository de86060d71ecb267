"""The table from which a grouped model knows its levels."""

from __future__ import annotations

from collections.abc import Collection
from weakref import WeakKeyDictionary

from bndsl.core.state import ModelState
from bndsl.data.datasets import Data, DataSource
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
