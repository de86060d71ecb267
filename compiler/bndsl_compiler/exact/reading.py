"""Reads a node's parents from the rows, at any lag, and evaluates arithmetic on inputs and parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.ir.expressions import evaluate
from bndsl_compiler.ir.network import Expression, Ref, StepNumber, input_refs
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Span


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads references at some of the rows. A lag must not reach back past the start of a sequence."""

    rows: Rows
    at: Ints | slice | None = None  # None for every row
    placed: bool = True  # False where the one row is a query's evidence, which has no place in a file

    @property
    def count(self) -> int:
        if isinstance(self.at, slice):
            return self.at.stop - self.at.start
        return self.rows.count if self.at is None else len(self.at)

    def cells(self, ref: Ref) -> NDArray[Any]:
        """Return states or one component, of shape (rows,), or a whole numeric variable, (components, rows)."""
        column = self.rows.columns[ref.name]
        if ref.component is not None:
            column = column[ref.component]
        if ref.step is not None:
            return column[..., self._starts() + ref.step - 1]
        if isinstance(self.at, slice) and self.at.start >= ref.lag:
            return column[..., self.at.start - ref.lag : self.at.stop - ref.lag]
        return column if self.at is None and not ref.lag else column[..., self.indexes() - ref.lag]

    def evaluate(
        self,
        expression: Expression,
        span: Span | None = None,
        needed: Flags | bool = True,
        parameters: Parameters | None = None,
    ) -> Floats:
        """Evaluate a factor, (*own axes, rows or 1). It must be finite wherever it is `needed` (rows last)."""
        values = evaluate(expression, parameters or {}, self._leaf)
        finite = np.isfinite(values)
        if finite.all():
            return values
        if (wrong := np.asarray(~finite.reshape(-1, finite.shape[-1]).all(axis=0)) & needed).any():
            raise self.diagnostic(expression, wrong, "this arithmetic has no finite value", span)
        return np.where(finite, values, 0.0)

    def multiplier(
        self,
        expression: Expression,
        span: Span | None = None,
        needed: Flags | bool = True,
        noun: str = "variance",
        parameters: Parameters | None = None,
    ) -> Floats:
        """Evaluate the scalar factor of an argument that cannot be negative."""
        return self.non_negative(self.evaluate(expression, span, needed, parameters), expression, span, needed, noun)

    def non_negative(
        self, values: Floats, expression: Expression, span: Span | None, needed: Flags | bool, noun: str
    ) -> Floats:
        if (wrong := (values < 0) & needed).any():
            raise self.diagnostic(expression, wrong, f"this {noun} is negative", span)
        return np.maximum(values, 0.0)

    def diagnostic(self, expression: Expression, wrong: Flags, problem: str, span: Span | None) -> Error:
        """Return the error for the first row that is `wrong`, with the inputs that made it so."""
        position = _first_row(wrong)
        inputs = {ref.name: self._leaf(ref)[position] for ref in input_refs(expression)}
        where = " and ".join(f"`{name}` is {value:g}" for name, value in inputs.items())
        if (place := self.place(wrong)) and span:
            problem = f"{problem.replace('this', 'the', 1)} in `{span.text}`"
        hint = "Correct the input, or write an expression that holds for all its values."
        return error(f"{problem} where {where}" if where else problem, span, hint, place)

    def place(self, wrong: Flags) -> str:
        """Return the place of the first row that is `wrong` anywhere in a batch."""
        return self.rows.place(int(self.indexes()[_first_row(wrong)])) if self.placed else ""

    def _leaf(self, leaf: Ref | StepNumber) -> Floats:
        return self.cells(leaf).reshape(-1) if isinstance(leaf, Ref) else self.indexes() - self._starts() + 1.0

    def indexes(self) -> Ints:
        if isinstance(self.at, slice):
            return np.arange(self.at.start, self.at.stop)
        return np.arange(self.rows.count) if self.at is None else self.at

    def _starts(self) -> Ints:
        """Return the first row of each row's sequence."""
        bounds = self.rows.sequence_bounds
        return bounds[np.searchsorted(bounds, self.indexes(), side="right") - 1]


def first_value(values: Floats, wrong: Flags) -> float:
    """Return a value that is `wrong`, from the row that `Reader.place` names."""
    values, wrong = (array[..., _first_row(wrong)] for array in np.broadcast_arrays(values, wrong))
    return float(values[wrong][0])


def _first_row(wrong: Flags) -> int:
    return int(wrong.reshape(-1, wrong.shape[-1]).any(axis=0).argmax())


NO_INPUTS = Reader(Rows(1, {}), placed=False)
