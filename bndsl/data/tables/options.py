"""Validating the options for reading a table, which a Python caller may pass as any object."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from bndsl_compiler.check.data_step import check_clause
from bndsl_compiler.ir.steps import TableOptions
from bndsl_grammar.diagnostics import error

_HINTS = {
    "by": 'Name the columns that tell the sequences apart, as in `by="id"` or `by=["patient", "visit"]`.',
    "weight": 'Put the weights in a column of the table, and name it, as in `weight="n"`.',
    "time": 'Put the times in one column of the table, and name it, as in `time="date"`.',
    "sheet": 'Name one, as in `sheet="2024"`.',
    "columns": 'Write `columns={"x": "Column"}`. Columns that the model does not name are ignored.',
}


def checked_options(options: TableOptions) -> TableOptions:
    """Return the options with every name and marker as text."""
    if not isinstance(options.columns, Mapping):
        raise error("`columns` takes a dict from each variable to the name of its column", hint=_HINTS["columns"])
    columns = {str(label): _name("columns", column) for label, column in options.columns.items()}
    given = {option: getattr(options, option) for option in ("weight", "time", "sheet")}
    names: dict[str, Any] = {option: _name(option, value) for option, value in given.items() if value is not None}
    if (by := options.by) is not None:
        names["by"] = tuple(dict.fromkeys(_name("by", column) for column in (by if isinstance(by, tuple) else [by])))
    for option in ("decimal", "format", "encoding"):
        if (value := getattr(options, option)) is not None:
            names[option] = str(value)
            check_clause(option, names[option])
    markers = options.missing if isinstance(options.missing, list | tuple | set) else [options.missing]
    return replace(options, columns=columns, missing=tuple(map(str, markers)), **names)


def _name(option: str, value: object) -> str:
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        return str(value)
    named = "sheet" if option == "sheet" else "column"
    message = f"`{option}` takes the name of one {named}, and was given a value of type `{type(value).__name__}`"
    raise error(message, hint=_HINTS[option])
