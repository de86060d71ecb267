"""Check parameter values that come from Python, as if the file had written them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bndsl_compiler.check.settings import check_constraints, value_reader
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.ir.parameters import Floats, Parameter
from bndsl_compiler.ir.parts import as_written, split
from bndsl_compiler.ir.steps import Program
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.printer import state_node


def changed_values(program: Program, values: Mapping[str, Any]) -> dict[str, Floats]:
    """Return those of `values` that differ from the program's, as arrays of their full shape."""
    network, given = as_written(program.network, program.parameters)
    named = {name: parameter for name, parameter in network.parameters.items() if not parameter.literal}
    unordered = {name for name, variable in network.variables.items() if variable.unordered}
    changed = {}
    for name, value in values.items():
        if name not in named:
            hint = SpellChecker(sorted(named)).suggest(str(name), "`model.parameters` lists them.")
            raise error(f"`{name}` is not a parameter of the model", hint=hint)
        present = given[name]
        if not (isinstance(value, np.ndarray | float) and np.array_equal(value, present, equal_nan=True)):
            if named[name].formula is not None:
                raise error(f"`{name}` is derived, so it cannot be set", hint="Set the parameters that it reads.")
            # An array has the layout of `model.parameters`. A list may assume another order.
            needs_map = () if isinstance(value, np.ndarray) else unordered
            changed[name] = _checked(named[name], _as_syntax(name, value), present, needs_map)
    return split(program.network, changed)


def _checked(parameter: Parameter, node: syntax.Expression, present: Floats, unordered: Container[str]) -> Floats:
    try:
        value = value_reader(parameter, unordered).read(node)
        check_constraints(parameter, value, node.span)
    except Error as problem:  # there is no line to point at
        raise Error(*(replace(diagnostic, span=None) for diagnostic in problem.diagnostics)) from None
    if parameter.free.any() and (value != present)[~parameter.free].any():
        hint = "Keep those numbers, or change the line that has the `?`."
        raise error(f"the new value of `{parameter.name}` changes entries that the model fixes", hint=hint)
    return value


def _as_syntax(name: str, value: Any) -> syntax.Expression:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if hasattr(value, "iloc"):  # a pandas Series or DataFrame: its labels name the states, unless they only count
        items = [value.iloc[row] for row in range(len(value))]
        value = items if type(value.index).__name__ == "RangeIndex" else dict(zip(value.index, items, strict=True))
    elif hasattr(value, "rows"):  # a polars frame, which would be iterated by columns
        value = value.rows()
    if isinstance(value, Mapping):
        return syntax.Map(tuple(syntax.Entry(state_node(str(k)), _as_syntax(name, v)) for k, v in value.items()))
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | set):
        return syntax.List(tuple(_as_syntax(name, item) for item in value))
    if isinstance(value, Real) and np.isfinite(float(value)):
        return syntax.Number(repr(float(value)))
    raise error(f"the value of `{name}` holds {value!r}, which is not a finite number")
