"""Answer one question in one batch, for many sets of parameters and many rows of inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl_compiler.exact.quadrature.api import row_marginals
from bndsl_compiler.exact.static.conflicts import impossible_row
from bndsl_compiler.exact.static.observation_pattern import evidence_row
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import listening, report_progress
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.results import Marginal, Marginals, Moments, RowMarginals
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.censoring import settled
from bndsl_compiler.ir.transforms.parameter_sets import SET, indexed_by_set

_ROWS_AT_ONCE = 2**17
_NUMBERS_AT_ONCE = 2**22


def expectation(marginal: Marginal) -> Floats:
    """Return a mean, the probability of each state, or a tail probability."""
    return marginal.mean if isinstance(marginal, Moments) else np.asarray(marginal)


def spread(marginal: Marginal) -> Floats:
    """Return the scale against which a difference in the marginal's expectation is judged."""
    if not isinstance(marginal, Moments):
        return np.ones(())
    sds = np.sqrt(np.einsum("ii...->i...", marginal.cov))
    return np.where(np.isfinite(sds), sds, np.abs(marginal.mean))


class Expectations(dict[str, Floats]):
    """Expectations by target, with the method and its estimate of the error where they are not in closed form."""

    approximate = ""
    error: float | None = None

    @classmethod
    def joined(cls, parts: Sequence[Expectations], join: Callable[[list[Floats]], Floats]) -> Expectations:
        found = cls({label: join([part[label] for part in parts]) for label in parts[0]})
        worst = max(parts, key=lambda part: (bool(part.approximate), part.error or 0.0))
        found.approximate, found.error = worst.approximate, worst.error
        return found

    @classmethod
    def of(cls, answer: Marginals | RowMarginals, summary: Callable[[Floats], Floats] = np.asarray) -> Expectations:
        found = cls({label: summary(expectation(marginal)) for label, marginal in answer.marginals.items()})
        found.approximate, found.error = answer.approximate, answer.error
        return found


def expectations(
    network: Network, sets: Sequence[Parameters], question: Question, inputs: Rows | None = None
) -> Expectations:
    """Return each target's expectation, averaged over the rows of `inputs`, with a leading axis for the sets.

    By Bayes' rule, a row counts in proportion to how probable it makes the evidence.

    The set that a row uses is one more discrete input, which indexes every parameter that varies. A parameter within
    a factor takes no index, so then each set has a batch of its own.
    """
    network, evidence = settled(network, question.evidence)
    row, inputs = evidence_row(evidence)[0], inputs or Rows(1, {})
    sets = [with_derived(network.parameters, one) for one in sets]
    varying = {name for name, value in sets[0].items() if any(other[name] is not value for other in sets[1:])}
    numbers = sum(sets[0][name].size for name in varying)
    size = max(1, min(len(sets), _ROWS_AT_ONCE // inputs.count, _NUMBERS_AT_ONCE // max(numbers, 1)))
    factors = (factor for cases in network.nodes.values() for case in cases for factor in case.distribution.factors)
    if any(not varying.isdisjoint(expression_parameters(factor)) for factor in factors):
        varying, size = set(), 1
    indexed, found = indexed_by_set(network, varying, size), []
    for start in range(0, len(sets), size):
        report_progress("Answering for each posterior sample", start / len(sets))
        chosen = [sets[min(start + i, len(sets) - 1)] for i in range(size)]
        parameters = {**chosen[0], **{name: np.stack([one[name] for one in chosen]) for name in varying}}
        rows = inputs.take(np.tile(np.arange(inputs.count), size))
        columns = {name: np.repeat(cells, rows.count, axis=-1) for name, cells in row.columns.items()}
        columns |= {**rows.columns, SET: np.arange(size).repeat(inputs.count)}
        likelihoods = {name: np.repeat(cells, rows.count, axis=-1) for name, cells in row.likelihoods.items()}
        rows = replace(rows, columns=columns, likelihoods=likelihoods, ranges=row.ranges)
        with listening(None):
            by_row = row_marginals(indexed, parameters, rows, question.targets)
        logliks = by_row.logliks.reshape(size, -1)
        peaks = logliks.max(axis=1, keepdims=True)
        if peaks.min() == -np.inf:
            raise impossible_row(indexed, parameters, rows, int(peaks.argmin()) * inputs.count)
        weights = np.exp(logliks - peaks) * (1.0 if inputs.weights is None else inputs.weights)
        found.append(Expectations.of(by_row, partial(_averaged, shares=weights / weights.sum(axis=1, keepdims=True))))
    return Expectations.joined(found, lambda parts: np.concatenate(parts)[: len(sets)])


def _averaged(values: Floats, shares: Floats) -> Floats:
    values = np.where(shares > 0, values.reshape(*values.shape[:-1], *shares.shape), 0.0)
    return np.moveaxis(np.vecdot(values, shares), -1, 0)
