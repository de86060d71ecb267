"""The sort keys that order a hidden variable's states, and the loadings that choose a hidden Gaussian's sign.

Each state is evaluated with the child's other parents at their means, so that only the effect of the state counts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import applicable_cases
from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.likelihood_rows import LikelihoodData
from bndsl_compiler.exact.learning.m_step.tables import table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.learning.statistics.layout import Layout, layouts
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.exact.node_scope import node_scope_of, numeric_mixture, table
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LIKELIHOOD, LINEAR_GAUSSIAN, TABLE, Link
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, is_missing
from bndsl_compiler.ir.transforms.unroll import cases_at
from bndsl_grammar.diagnostics import Error

_TIE = 1e-4  # in standard deviations; EM leaves equal values at most about this far apart
_MOST_ROWS = 200  # over which a child outside the Gaussian family is averaged
_CENTRED = 0.25  # standard deviations from 0, within which the sign of a parent's mean is sampling noise


@dataclass(frozen=True, eq=False)
class SortKey:
    """One number for each state, in units of the child's standard deviation."""

    title: str
    values: Floats

    @property
    def ranks(self) -> Ints:
        """The dense ranks of the values, where nearly equal values tie."""
        order = np.argsort(self.values)
        return np.append(0, (np.diff(self.values[order]) > _TIE).cumsum())[np.argsort(order)]


@dataclass(frozen=True, eq=False)
class _CaseSummary:
    """The expected counts and moments of one case. The columns are its regressors, then a Gaussian's own components."""

    number: int
    layout: Layout
    cells: Ints
    counts: Floats  # (cells,)
    mean: Floats  # (columns,)
    variance: Floats  # (columns,)

    @property
    def columns(self) -> list[object]:
        """Return a key for each column, which is the same in every case of the node."""
        refs, factors = self.layout.continuous, self.layout.factors
        return [
            (None if ref is None else refs[ref], None if factor is None else factors[factor])
            for ref, factor in self.layout.columns
        ]


def sort_keys(
    network: Network, values: Parameters, statistics: Statistics, rows: Rows, variable: Variable
) -> Iterator[SortKey]:
    """Yield each child's means, slopes and variances in turn, and last the probabilities of the states themselves."""
    for child in _children(network, variable.name):
        distributions = [case.distribution for case in network.nodes[child]]
        if any(own.role is LIKELIHOOD and own.link is not Link.SOFTMAX for own in distributions):
            with suppress(Error):  # a state that does not occur in a row may have no valid distribution there
                yield from _likelihood_keys(network, values, rows, variable, child)
        elif summaries := list(_summaries(network, statistics, child)):
            yield from _child_keys(network, values, variable, child, summaries)
    tables = (counts for (node, _), counts in statistics.counts.items() if node == variable.name)
    frequencies = sum((counts.reshape(-1, variable.size).sum(axis=0) for counts in tables), np.zeros(variable.size))
    yield SortKey("their probability", frequencies / (frequencies.sum() or 1))


def loadings(
    network: Network, values: Parameters, statistics: Statistics, name: str, component: int
) -> Iterator[tuple[str, float]]:
    """Yield the non-negligible weights on one component of a hidden variable, each with its child's label."""
    for child in _children(network, name):
        labels = network.variables[child].labels
        for summary in sorted(_summaries(network, statistics, child), key=lambda summary: -summary.counts.sum()):
            layout, design = summary.layout, Design(summary.layout, summary.cells, {})
            gaussian = layout.case.distribution.role is LINEAR_GAUSSIAN
            units = np.sqrt(summary.variance[design.width - 1 :]) if gaussian else np.ones(layout.height)
            for column, (place, _) in enumerate(layout.columns[: design.width - 1]):
                if place is not None and (ref := layout.continuous[place]).name == name and ref.component == component:
                    weights = summary.counts @ design.matrix(values)[:, :, 1 + column] / summary.counts.sum()
                    for row in np.flatnonzero(np.abs(weights) * np.sqrt(summary.variance[column]) > 10 * _TIE * units):
                        yield labels[row % len(labels)], float(weights[row])


def _children(network: Network, name: str) -> list[str]:
    """Return the children in the order of their lines, with hidden ones last because their own labels are arbitrary."""
    children = [child for child in network.variables if child != name and name in network.parents[child]]
    lines = {child: span.start if (span := network.nodes[child][0].span) else 0 for child in children}
    return sorted(children, key=lambda child: (network.variables[child].hidden, lines[child]))


def _summaries(network: Network, statistics: Statistics, node: str) -> Iterator[_CaseSummary]:
    for number in range(len(network.nodes[node])):
        if (layout := layouts(network).get(key := (node, number))) is None:
            continue
        if key in statistics.counts and (counts := statistics.counts[key].ravel()).any():
            cells = np.flatnonzero(counts)
            yield _CaseSummary(number, layout, cells, counts[cells], np.zeros(0), np.zeros(0))
        elif scatter := statistics.scatter(key):
            mean = scatter.weight @ scatter.mean / scatter.weight.sum()
            squares = (scatter.sqrt**2).sum(axis=(0, 1)) + scatter.weight @ (scatter.mean - mean) ** 2
            yield _CaseSummary(number, layout, scatter.cells, scatter.count, mean, squares / scatter.weight.sum())
        elif key in statistics.likelihoods and len((softmax := LikelihoodData(statistics.likelihoods[key])).cells):
            yield _CaseSummary(number, layout, softmax.cells, softmax.count, softmax.mean, softmax.spread**2)


def _child_keys(
    network: Network, values: Parameters, variable: Variable, child: str, summaries: list[_CaseSummary]
) -> Iterator[SortKey]:
    moments = _pooled_moments(summaries)
    sums: dict[tuple[str, object], Floats] = {}
    totals = np.zeros(variable.size)
    for summary in summaries:
        for state in _states_of_case(network, variable, child, summary.number):
            totals[state] += summary.counts.sum()
            for key, by_cell in _cell_statistics(
                network, values, summary, _in_state(summary, variable, state), moments
            ):
                sums.setdefault(key, np.zeros((variable.size, by_cell.shape[1])))[state] += summary.counts @ by_cell
    averages = {key: total / np.maximum(totals, 1e-300)[:, None] for key, total in sums.items()}
    # States that differ only in their slopes on centred parents have means that differ only by sampling noise.
    intercepts = averages.pop(("intercept", None), None)
    if intercepts is not None and np.ptp(intercepts, axis=0).max() <= _TIE:
        gradients = [
            c for (kind, c), found in averages.items() if kind == "slope" and np.ptp(found, axis=0).max() > _TIE
        ]
        if all(abs(moments[column][0]) < _CENTRED * moments[column][1] for column in gradients):
            del averages["mean", None]
    labels = network.variables[child].labels
    for kind in ("mean", "probabilities", "slope", "variance", "correlations"):
        for found in (found for (own, _), found in averages.items() if own == kind):
            for number, key_values in enumerate(found.T):
                title = f"the {kind} of `{labels[number] if found.shape[1] == len(labels) else child}`"
                yield SortKey(title + (_counting(network.variables[child]) if kind == "mean" else ""), key_values)


def _counting(child: Variable) -> str:
    return f", counting its states from `{child.states[0]}` up to `{child.states[-1]}`" if child.states else ""


def _likelihood_keys(network: Network, values: Parameters, rows: Rows, variable: Variable, child: str) -> list[SortKey]:
    """Average the child's mean and variance in each state over the rows, with what they lack filled in."""
    own, cases, steps = network.variables[child], network.nodes[child], rows.step_numbers
    step = min(max((case.steps.stop for case in cases if case.steps), default=1), steps.max())
    scope = node_scope_of(network, child, cases_at(cases, step) if own.dynamic else cases)
    columns, rng = dict(rows.columns), np.random.default_rng(0)
    for parent in (network.variables[name] for name in network.parents[child]):
        if parent.discrete:
            column = columns.get(parent.name, np.full(rows.count, MISSING_STATE))
            columns[parent.name] = np.where(is_missing(column), rng.integers(parent.size, size=rows.count), column)
        else:
            column = columns.get(parent.name, np.zeros((parent.size, rows.count)))
            columns[parent.name] = np.where(
                is_missing(column), np.nan_to_num(np.nanmean(column, axis=1))[:, None], column
            )
    at = np.flatnonzero(steps >= step)
    reader = Reader(replace(rows, columns=columns), at[:: 1 + len(at) // _MOST_ROWS])
    everywhere, moments = np.ones(reader.count, dtype=bool), []
    for state in range(variable.size):
        states = {ref: state * everywhere if ref.name == variable.name else reader.cells(ref) for ref in scope.discrete}
        if own.discrete:
            probabilities, numbers = table(scope, values, states, reader).mean(axis=0), np.arange(own.size)
            moments.append((mean := probabilities @ numbers, probabilities @ (numbers - mean) ** 2))
            continue
        mixture = numeric_mixture(scope, values, states, reader, 1.0 * everywhere, everywhere)
        found = mixture.moments()
        centres = found.mean if np.isfinite(found.mean).all() else mixture.quantile(np.array([0.5]))
        moments.append((centres.mean(), found.cov.mean()))
    means, variances = np.array(moments).T
    unit = np.sqrt(np.median(variances)) if 0 < np.median(variances) < np.inf else np.abs(means).max() or 1.0
    return [
        SortKey(f"the mean of `{child}`{_counting(own)}", means / unit),
        SortKey(f"the variance of `{child}`", np.log(np.clip(variances, 1e-300, 1e300))),
    ]


def _pooled_moments(summaries: list[_CaseSummary]) -> dict[object, tuple[float, float]]:
    """Return the mean and the standard deviation of each column, over all of a node's cases."""
    parts = defaultdict(list)
    for summary in summaries:
        for column, mean, variance in zip(summary.columns, summary.mean, summary.variance, strict=True):
            parts[column].append((summary.counts.sum(), mean, variance))
    pooled = {}
    for column, (counts, means, variances) in ((column, np.array(part).T) for column, part in parts.items()):
        mean = np.average(means, weights=counts)
        pooled[column] = float(mean), float(np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts)))
    return pooled


def _states_of_case(network: Network, variable: Variable, child: str, number: int) -> list[int]:
    """Return the variable's states in which the child's case can apply."""
    states: set[int] = set()
    for refs, numbers in applicable_cases(network, child):
        for state in range(variable.size):
            if np.any(numbers[tuple(state if ref.name == variable.name else slice(None) for ref in refs)] == number):
                states.add(state)
    return sorted(states)


def _in_state(summary: _CaseSummary, variable: Variable, state: int) -> Design:
    layout = summary.layout
    if not layout.scope:
        return Design(layout, summary.cells, {})
    states = zip(layout.scope, np.unravel_index(summary.cells, layout.shape), strict=True)
    changed = [np.full_like(own, state) if ref.name == variable.name else own for ref, own in states]
    return Design(layout, np.ravel_multi_index(changed, layout.shape), {})


def _cell_statistics(
    network: Network,
    values: Parameters,
    summary: _CaseSummary,
    design: Design,
    moments: Mapping[object, tuple[float, float]],
) -> Iterator[tuple[tuple[str, object], Floats]]:
    """Yield each kind of statistic with shape (cells, values). A discrete child's mean is that of its state's index."""
    distribution, size = summary.layout.case.distribution, summary.layout.size
    if distribution.role is TABLE:
        rows = table_rows(network.parameters[distribution.table.parameter], values[distribution.table.parameter])[
            design.places(distribution.indexes)
        ]
        probabilities = rows[:, ::-1] if distribution.success == 0 else rows
    else:
        means, stds = np.array([moments[column] for column in summary.columns]).reshape(-1, 2).T
        regressors, matrix = design.width - 1, design.matrix(values)
        units = np.where(stds > 0, stds, 1)[regressors:] if distribution.role is LINEAR_GAUSSIAN else np.ones(size)
        mean = matrix @ np.append(1, means[:regressors]) / units
        yield ("intercept", None), matrix[:, :, 0] / units
        for column in range(regressors):
            yield ("slope", summary.columns[column]), matrix[:, :, 1 + column] * stds[column] / units
        if distribution.role is LINEAR_GAUSSIAN:
            noise = distribution.noise
            matrices = covariances(network.parameters[noise.parameter], values[noise.parameter])
            matrices = noise.scale * matrices[design.places(noise.indexes)]
            variances = np.maximum(matrices.diagonal(axis1=1, axis2=2), 1e-150)
            correlations = matrices / np.sqrt(variances[:, :, None] * variances[:, None, :])
            yield ("mean", None), mean
            yield ("variance", None), np.log(variances) * np.ones(size)
            if matrices.shape[-1] > 1:
                yield ("correlations", None), correlations.reshape(len(matrices), -1)
            return
        probabilities = np.exp(mean - np.logaddexp.reduce(mean, axis=1, keepdims=True))
    yield ("mean", None), probabilities @ np.arange(size)[:, None]
    yield ("probabilities", None), probabilities
