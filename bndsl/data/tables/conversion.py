"""Encoding the cells of a raw table as the numeric columns of `Rows`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bndsl.data.tables.numbers import NumberParser
from bndsl.data.tables.raw_table import RawTable, TablePass, raise_diagnostics
from bndsl.data.tables.schema import ColumnMapping, TableSchema, normalise
from bndsl.data.tables.states import StateReader, find_states
from bndsl.data.tables.summaries import SummaryDetector, refuse_repeated_header
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import Diagnostic

if TYPE_CHECKING:
    from bndsl.data.tables.notation import NumberRewriter


@dataclass
class EncodedBlock:
    """One block of a table, with its columns encoded as numbers and state indexes."""

    raw: RawTable
    mapping: ColumnMapping
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    complete: set[str] = field(default_factory=set)  # the variables that are known to have no missing cell
    weights: Floats | None = None
    new_states: dict[str, dict[int, str]] = field(default_factory=dict)  # as in `ParsedTable`, by raw row


class Converter:
    """Encodes the blocks of one table in turn. Decimal marks and undeclared states are chosen once for all blocks."""

    def __init__(self, schema: TableSchema, scan: TablePass) -> None:
        self.schema, self.scan, self.numbers = schema, scan, NumberParser(schema, scan)
        self.states = find_states(schema, scan)
        self.readers = {
            v.name: StateReader(v.name, v.states or self.states[v.name], schema.options.missing, found=not v.states)
            for v in schema.observed
            if v.discrete
        }
        self._last: EncodedBlock | None = None
        self._declared = {normalise(state) for variable in schema.observed for state in variable.states or ()}
        self._summaries = SummaryDetector(self._declared)

    def convert(self, raw: RawTable) -> EncodedBlock:
        if self._last and self._last.raw.origin == raw.origin:
            block = EncodedBlock(raw, self._last.mapping)
        else:
            block, self._summaries = EncodedBlock(raw, self.schema.map_columns(raw)), SummaryDetector(self._declared)
        diagnostics: list[Diagnostic] = []
        # One large array gets huge pages from the system, and is filled several times as fast as many small ones.
        names = [name for name in self.readers if name in block.mapping.labels]
        states = dict(zip(names, np.empty((len(names), raw.count), dtype=np.int64), strict=True))
        for variable in self.schema.observed:
            self._read_variable(variable, block, states, diagnostics)
        if (position := block.mapping.clauses.get("weight")) is not None:
            block.weights, _ = self.numbers.read(raw, position, diagnostics)
            diagnostics += raw.cell_diagnostics(position, block.weights < 0, "is negative", "A weight is a frequency.")
        refuse_repeated_header(raw, self.schema, block.mapping, suspect=bool(diagnostics))
        raise_diagnostics(diagnostics)
        if raw.count:
            numbers = {name: column[0] for name, column in block.columns.items() if column.ndim > 1}
            self._summaries.refuse(raw, numbers | ({} if block.weights is None else {"": block.weights}))
        if self.schema.keep_rows and raw.header_line:
            block.raw = self._rewriter.rewrite(raw, block.mapping)
        self._last = block
        return block

    @cached_property
    def _rewriter(self) -> NumberRewriter:
        from bndsl.data.tables.notation import NumberRewriter

        return NumberRewriter(self.schema, self.scan, self.numbers)

    def _read_variable(
        self, variable: Variable, block: EncodedBlock, states: dict[str, NDArray[Any]], diagnostics: list[Diagnostic]
    ) -> None:
        raw, mapping, name = block.raw, block.mapping, variable.name
        if name in mapping.vectors:
            column, complete = self.numbers.read_vector(raw, mapping.vectors[name], variable.size, diagnostics)
        elif mapping.labels.keys().isdisjoint(variable.labels):
            return
        elif variable.discrete and self.schema.keep_rows:
            column, complete = states[name], False
            block.new_states[name] = self.readers[name].read_known(raw, mapping.labels[name], states[name])
        elif variable.discrete:
            complete = self.readers[name].read(raw, mapping.labels[name], states[name], diagnostics)
            column = states[name]
        elif len(variable.labels) == 1:
            values, complete = self.numbers.read(raw, mapping.labels[variable.labels[0]], diagnostics)
            column = values[None]
        else:
            parts = [
                self.numbers.read(raw, mapping.labels[label], diagnostics)
                if label in mapping.labels
                else (np.full(raw.count, np.nan), False)
                for label in variable.labels
            ]
            column = np.stack([values for values, _ in parts])
            complete = all(full for _, full in parts)
        column.setflags(write=False)  # it may be a view of the user's own array
        block.columns[name] = column
        if complete:
            block.complete.add(name)
