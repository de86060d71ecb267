"""Data meets a model: the table is read, and the model takes from it the states that it did not declare."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bndsl.display.numbers import counted
from bndsl_compiler.check.program import Schema, check
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import DataStep, TableOptions
from bndsl_grammar.diagnostics import error, listing

if TYPE_CHECKING:
    from bndsl.model import Model
    from bndsl.tables.reading import Table

_TABLE_OPTIONS = tuple(option.name for option in fields(TableOptions))


@dataclass(frozen=True, eq=False)
class DataSource:
    """A table that is yet to be read."""

    source: Any  # a path, a frame or a dict of arrays
    options: TableOptions
    inherited: bool = False  # the options were written for another table

    @staticmethod
    def of_step(model: Model, step: DataStep) -> DataSource:
        # Joining would turn a URL into a local path, and hide why it is refused.
        return DataSource(step.path if "://" in step.path else model.folder / step.path, step.options)

    @staticmethod
    def chosen(model: Model, source: Any, options: Mapping[str, Any]) -> DataSource:
        """The caller's table, or else the file's first, read as the file's first `data` step says but for `options`."""
        if unknown := [name for name in options if name not in _TABLE_OPTIONS]:
            hint = f"The options for reading a table are {listing(_TABLE_OPTIONS)}."
            raise error(f"there is no option {listing(unknown, 'or')}", hint=hint)
        step = next((step for step in model.program.steps if isinstance(step, DataStep)), None)
        written = step.options if step else TableOptions()
        given = {name: value for name, value in options.items() if value is not None}
        if "missing" in given:
            marks = given["missing"]
            given["missing"] = tuple(map(str, marks if isinstance(marks, list | tuple | set) else [marks]))
        if "every" in given:
            given["every"] = str(given["every"])
        if source is not None:
            return DataSource(source, replace(written, **given), inherited=step is not None and not given)
        if step is None:
            raise no_data()
        return replace(DataSource.of_step(model, step), options=replace(written, **given))

    def read(self, model: Model, absent_ok: bool = False, **reading: Any) -> tuple[Model, Data]:
        from bndsl.tables.reading import read_table

        table = read_table(
            self.source, model.network, self.options, absent_ok=absent_ok, inherited=self.inherited, **reading
        )
        if table.states or not model.unset.keys().isdisjoint(table.unused_columns):
            model = with_schema(model, Schema(table.states, tuple(table.unused_columns)))
        return model, Data(table.rows, table)


@dataclass(frozen=True, eq=False)
class Data:
    rows: Rows
    table: Table | None = None  # None where the rows were simulated
    truth: Parameters | None = None  # what they were simulated from

    @cached_property
    def summary(self) -> str:
        rows = self.rows
        text = counted(rows.count, "row")
        if rows.bounds is not None and len(rows.bounds) > 2:
            text += f" in {counted(len(rows.bounds) - 1, 'sequence')}"
        if rows.weights is not None:
            text += f", of weight {rows.total_weight:,.10g} in all"
        return text

    @property
    def missing(self) -> dict[str, int]:
        return {label: count for label, count in self.table.missing.items() if count} if self.table else {}

    @property
    def notes(self) -> list[str]:
        counts = ", ".join(f"{label} {count:,}" for label, count in self.missing.items())
        return [*([f"Missing cells: {counts}."] if counts else []), *(self.table.notes if self.table else ())]


def with_schema(model: Model, schema: Schema) -> Model:
    """The model checked again, in the light of its data."""
    program = check(model.tree, replace(schema, states={**model.found_states, **schema.states}))
    if not schema.states:
        return model
    return replace(model, program=program, found_states={**model.found_states, **schema.states})


def no_data() -> Exception:
    hint = 'Put `data "file.csv"` or `simulate 1000` before it, or give a table: `--data FILE`, or a frame in Python.'
    return error("this step needs data, and there is none", hint=hint)
