"""The M step of a probability table: normalised counts. A Bernoulli's p is treated as the row [1 - p, p]."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import all_free, by_cell, per_parameter
from bndsl_compiler.exact.learning.statistics.layout import Layout
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter
from bndsl_grammar.diagnostics import error


def table_rows(parameter: Parameter, value: Floats) -> Floats:
    """Return the table with the shape (cells, states)."""
    cells = by_cell(parameter, value)
    return np.stack([1 - cells, cells], axis=1) if parameter.kind is Kind.PROBABILITY else cells


def from_table_rows(parameter: Parameter, rows: Floats) -> Floats:
    return (rows[:, 1] if parameter.kind is Kind.PROBABILITY else rows).reshape(parameter.shape)


@per_parameter
def free_states(parameter: Parameter) -> Flags:
    free = by_cell(parameter, parameter.free)
    return np.stack([free, free], axis=1) if parameter.kind is Kind.PROBABILITY else free


def counts_by_row(layout: Layout, counts: Floats) -> Floats:
    """Return a case's counts in the shape of its parameter's `table_rows`."""
    rows = counts.reshape(-1, layout.size)
    return rows[:, ::-1] if layout.case.distribution.success == 0 else rows


def pseudo_counts(parameter: Parameter) -> Floats:
    """Return what the prior adds to each count."""
    free = free_states(parameter)
    if not (prior := parameter.prior):
        return np.zeros(free.shape)
    arguments = [by_cell(parameter, argument) for argument in prior.arguments]
    if prior.family == "Beta" and parameter.kind is Kind.PROBABILITY:
        arguments = [np.stack(arguments[::-1], axis=1)]
    added = np.where(free, arguments[0] - 1, 0.0)
    if (added < 0).any():
        message = f"the prior of `{parameter.name}` has no mode, since an argument of `{prior.family}` is below 1"
        hint = "`learn` adds each argument less 1 to its count: write 1.5 to add a half. `infer` needs no mode."
        raise error(message, prior.span, hint)
    return added


def total_counts(parameter: Parameter, counts: Floats | None) -> Floats:
    """Return the counts of the free entries plus the prior's pseudocounts. Tied rows each hold the sum of all."""
    free = free_states(parameter)
    counts = np.zeros(free.shape) if counts is None else counts
    if parameter.tied or not all_free(parameter):
        counts = (counts.sum(axis=0, keepdims=True) if parameter.tied else counts) * free
    return counts + pseudo_counts(parameter) if parameter.prior else counts


def shared_out(parameter: Parameter, value: Floats, counts: Floats) -> Floats:
    """Share what each row's fixed entries leave among its free ones, by their counts. A row with no count stays."""
    if all_free(parameter) and (totals := counts.sum(axis=1, keepdims=True)).min() > 0:
        return from_table_rows(parameter, counts / totals)
    free, rows = free_states(parameter), table_rows(parameter, value)
    counts = counts * free
    totals = counts.sum(axis=1, keepdims=True)
    left = np.maximum(1 - np.where(free, 0.0, rows).sum(axis=1, keepdims=True), 0)
    shares = left * counts / np.where(totals > 0, totals, 1.0)
    return from_table_rows(parameter, np.where(free & (totals > 0), shares, rows))
