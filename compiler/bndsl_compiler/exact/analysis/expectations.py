"""Answer one question in one batch, for many sets of parameters and many rows of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.static.batch import row_marginals
from bndsl_compiler.exact.static.conflicts import impossible_row
from bndsl_compiler.exact.static.observation_pattern import evidence_row
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import listening, report_progress
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.results import Marginal, Moments
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.intervene import apply_do
from bndsl_compiler.ir.transforms.parameter_sets import SET, indexed_by_set

_ROWS_AT_ONCE = 2**17
_NUMBERS_AT_ONCE = 2**22


def expectation(marginal: Marginal) -> Floats:
    """Return a mean, the probability of each state, or a tail probability."""
    return marginal.mean if isinstance(marginal, Moments) else np.asarray(marginal)


def expectations(
    network: Network, sets: Sequence[Parameters], question: Question, inputs: Rows | None = None
) -> dict[str, Floats]:
    """Return each target's expectation, averaged over the rows of `inputs`, with a leading axis for the sets.

    The set that a row uses is one more discrete input, which indexes every parameter that varies.
    """
    row, inputs = evidence_row(question.evidence)[0], inputs or Rows(1, {})
    varying = {name for name, value in sets[0].items() if any(other[name] is not value for other in sets[1:])}
    numbers = sum(sets[0][name].size for name in varying)
    size = max(1, min(len(sets), _ROWS_AT_ONCE // inputs.count, _NUMBERS_AT_ONCE // max(numbers, 1)))
    indexed = indexed_by_set(apply_do(network, question.evidence), varying, size)
    found = []
    for start in range(0, len(sets), size):
        report_progress("Answering for each posterior sample", start / len(sets))
        chosen = [sets[min(start + i, len(sets) - 1)] for i in range(size)]
        parameters = {**sets[0], **{name: np.stack([one[name] for one in chosen]) for name in varying}}
        rows = inputs.take(np.tile(np.arange(inputs.count), size))
        columns = {name: np.repeat(cells, rows.count, axis=-1) for name, cells in row.columns.items()}
        columns |= {**rows.columns, SET: np.arange(size).repeat(inputs.count)}
        likelihoods = {name: np.repeat(cells, rows.count, axis=-1) for name, cells in row.likelihoods.items()}
        rows = replace(rows, columns=columns, likelihoods=likelihoods)
        with listening(None):
            by_row = row_marginals(indexed, parameters, rows, question.targets)
        if by_row.logliks.min() == -np.inf:
            raise impossible_row(indexed, parameters, rows, int(by_row.logliks.argmin()))
        found.append({label: _averaged(expectation(m), size, inputs.weights) for label, m in by_row.marginals.items()})
    return {label: np.concatenate([part[label] for part in found])[: len(sets)] for label in found[0]}


def _averaged(values: Floats, size: int, weights: Floats | None) -> Floats:
    return np.moveaxis(np.average(values.reshape(*values.shape[:-1], size, -1), -1, weights), -1, 0)
