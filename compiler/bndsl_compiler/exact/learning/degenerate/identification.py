"""Local identifiability of the free parameters, from the rank of their Fisher information.

What fully observed families identify is counted from their sufficient statistics. For the rest, the score (the gradient
of the log likelihood) is computed on many small simulated data sets with the data's pattern of missing values. Every
score is orthogonal to the directions in which the likelihood is constant, so the scores span exactly the identified
directions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.learning.degenerate.regular_point import regular_point
from bndsl_compiler.exact.learning.degenerate.row_scores import has_row_scores, set_scores
from bndsl_compiler.exact.learning.em.gradient import PositionTransform, gradient, transforms_of
from bndsl_compiler.exact.learning.em.noiseless import Noiseless
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Maximum
from bndsl_compiler.exact.learning.source import (
    LocalRows,
    RowSource,
    check_decisions_observed,
    decisions_as_inputs,
    source_of,
    subsequences,
    without_determined_lags,
)
from bndsl_compiler.exact.learning.statistics.informed import informed_statistics, without_negligible
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows, is_missing, missing_value
from bndsl_grammar.diagnostics import Error

_MAX_TESTED = 1500  # parameters
_MAX_WORK = 20_000  # parameters times nodes, in a series or with noiseless nodes, where each set needs its own E step
_ROWS_IN_A_SET = 32  # so that rare states occur
_SCORES = 2**18  # without discrete variables, a set has fewer rows where they would give more numbers than this
_FIRST_DIRECTIONS, _SHIFT = 16, 1e-13
_CLEAR_INFORMATION = 1e-4  # inverse iteration has converged where the directions that it leaves out have this much
_NO_INFORMATION = 1e-8  # a smaller score, in complete-data standard deviations, is rounding error
_NO_NOISELESS_INFORMATION = 1e-5  # the gradients of a node without noise, or from quadrature, are less accurate


@dataclass(frozen=True, slots=True)
class Identification:
    count: int  # the number of identified free parameters, which AIC and BIC charge for
    unidentified: tuple[str, ...]  # parameters that can change without changing the likelihood
    uninformed: tuple[str, ...] = ()  # parameters with a combination of states that is never observed, and not counted
    tested: bool = True  # False if there were too many parameters to test, so that all were counted


def identify(network: Network, parameters: Parameters, rows: Rows | RowSource) -> Identification:
    """Find what the data alone identifies at these values. Priors and regularisers are ignored."""
    declared, network, source = network, decisions_as_inputs(network), source_of(rows)
    unpenalised = {name: replace(p.without_prior(), regularizer=None) for name, p in network.parameters.items()}
    network = replace(without_determined_lags(network, parameters, source), parameters=unpenalised)
    maximiser = Maximiser(network, parameters)
    transforms = transforms_of(maximiser, parameters)
    if not transforms:
        return Identification(0, ())

    def informed(statistics: Statistics) -> Maximum:
        return maximiser.step(maximiser.problem(statistics), parameters, rough=True)

    def expected() -> Statistics:
        check_decisions_observed(declared, source)
        found = source.expectation(network)(parameters)
        sample = source.sample(network)
        if sample.total_weight >= source.total_weight:
            found = informed_statistics(network, found, sample)
        return without_negligible(found, sample)

    def flagged(name: str, found: Mapping[str, Flags]) -> Flags:
        return transforms[name].entries(found[name]) if name in found else np.zeros((), dtype=bool)

    with np.errstate(all="ignore"):
        complete = source.complete(network)
        statistics = complete or expected()
        whole = informed(statistics)
        informed_entries = {
            name: transform.independent_entries() & ~flagged(name, whole.uninformed)
            for name, transform in transforms.items()
        }
        uninformed = tuple(name for name in transforms if name in whole.uninformed)
        others = sum(
            int(informed_entries[name].sum()) for name in informed_entries if name not in maximiser.unknowns.ids
        )
        by_statistics = Identification(whole.rank + others, tuple(whole.undetermined), uninformed)
        if complete:
            return by_statistics
        direct = informed(source.available(network))
        to_test = {}
        for name, flags in informed_entries.items():
            undetermined = (
                flagged(name, direct.uninformed) | flagged(name, direct.undetermined) | (name in direct.collapsed)
            )
            if (flags & undetermined).any():
                to_test[name] = flags & undetermined
        count = sum(int(flags.sum()) for flags in to_test.values())
        null = None
        if 0 < count <= _MAX_TESTED:
            sample = source.sample(network)
            nearby = regular_point(maximiser, maximiser.problem(statistics), parameters, sample)
            null = _null_space(maximiser, transforms, nearby, sample, to_test)
    if null is None:
        return replace(by_statistics, tested=not count)
    owners = np.repeat(list(to_test), [flags.sum() for flags in to_test.values()])
    involved = set(owners[np.linalg.norm(null, axis=0) > 1e-4].tolist())
    nullity, unidentified = len(null), tuple(name for name in to_test if name in involved)
    return Identification(
        sum(int(flags.sum()) for flags in informed_entries.values()) - nullity, unidentified, uninformed
    )


def _null_space(
    maximiser: Maximiser,
    transforms: dict[str, PositionTransform],
    parameters: Parameters,
    rows: Rows,
    to_test: Mapping[str, Flags],
) -> Floats | None:
    """Return an orthonormal basis of the null space among the tested entries, or None if that is too much work."""
    network, rng = maximiser.network, np.random.default_rng(0)
    count = sum(int(flags.sum()) for flags in to_test.values())
    sets, noiseless = 8 + count * 9 // 8, Noiseless(maximiser, parameters)
    if not (network.dynamic or network.grouped or noiseless.groups) and has_row_scores(network):
        discrete = any(variable.discrete for variable in network.variables.values())
        least = _ROWS_IN_A_SET if discrete else min(max(_SCORES // (sets * count), 2), _ROWS_IN_A_SET)
        simulated, complete, each = simulated_sets(network, parameters, rows, sets, least, rng)
        with suppress(NotExact):
            scores, full = (set_scores(network, parameters, some, each, to_test) for some in (simulated, complete))
            if np.isfinite(information := (full**2 + scores**2).sum(axis=0)).all():
                return _null_directions(scores, information, _NO_INFORMATION)
    if count * len(network.nodes) > _MAX_WORK:
        return None
    gradients, information, approximate = [], np.zeros(count), False
    for part in each_set(network, parameters, rows, sets, rng):
        e_step = LocalRows(part).expectation(network)
        statistics = e_step(parameters)
        problem, approximate = maximiser.problem(statistics), approximate or bool(statistics.approximate)
        found = gradient(maximiser, transforms, problem, parameters, noiseless.gradients(e_step, problem, parameters))
        gradients.append(np.concatenate([found[name][0][flags] for name, flags in to_test.items()]))
        information += np.concatenate([found[name][1][flags] for name, flags in to_test.items()]) ** 2
    least_score = _NO_NOISELESS_INFORMATION if noiseless.groups or approximate else _NO_INFORMATION
    return _null_directions(np.array(gradients), information, least_score)


def _null_directions(scores: Floats, information: Floats, least: float) -> Floats:
    """Return the right singular vectors of the standardised scores whose singular values are below `least`.

    Among many columns, inverse iteration first finds a few directions that hold them all, which is far quicker.
    """
    scaled = np.nan_to_num(scores / np.sqrt(np.where(information > 0, information, np.inf)))
    count, size = scaled.shape[1], _FIRST_DIRECTIONS
    shifted = scaled.T @ scaled + _SHIFT * np.eye(count)
    while True:
        basis = np.eye(count)
        if 4 * size < count:
            basis = np.random.default_rng(0).standard_normal((count, size))
            for _ in range(2):
                basis = np.linalg.qr(np.linalg.solve(shifted, basis))[0]
        _, singular, directions = np.linalg.svd(scaled @ basis, full_matrices=False)
        if len(singular) == count or singular[size // 4] > _CLEAR_INFORMATION:
            return directions[singular < least] @ basis.T
        size *= 4


def simulated_sets(
    network: Network, parameters: Parameters, rows: Rows, sets: int, least: int, rng: np.random.Generator
) -> tuple[Rows, Rows, int]:
    """Return rows that cover the data's inputs and missing values, with new values and random weights.

    Also return them with nothing missing, and how many rows or pieces of a series each set has, at `least` so many.
    """
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.simulation import simulate_series

        cases = [case for cases in network.nodes.values() for case in cases]
        reach = max([case.steps.stop for case in cases if case.steps] + [0])
        window, bounds = 64 + 2 * reach, rows.sequence_bounds
        pieces = np.maximum(np.diff(bounds) // window, 1)
        starts = np.repeat(bounds[:-1], pieces) + window * (
            np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
        )
        lengths = np.diff(starts, append=rows.count)
    else:
        from bndsl_compiler.exact.static.simulation import simulate

        starts, lengths = np.arange(rows.count), np.ones(rows.count, dtype=np.int64)
    each = max(-(-len(starts) // sets), least)
    chosen = np.resize(rng.permutation(len(starts)), each * sets)
    pattern = subsequences(rows, starts[chosen], lengths[chosen])
    if network.dynamic:
        try:
            sampled = simulate_series(network, parameters, len(chosen), 0, rng, inputs=pattern)
        except Error:  # a vague start overflows a link; any possible values will do, so take the data's own
            sampled = pattern = _rotated(rows, starts[chosen], lengths[chosen], rng)
    else:
        sampled = simulate(network, parameters, pattern.count, rng, inputs=replace(pattern, bounds=None))
    columns = {
        name: np.where(is_missing(column), missing_value(column), sampled.columns[name])
        for name, column in pattern.columns.items()
    }
    weights: Floats = np.repeat(rng.exponential(size=len(chosen)), lengths[chosen])
    pattern = replace(pattern, weights=weights, bounds=pattern.sequence_bounds)
    return replace(pattern, columns=columns), replace(pattern, columns=sampled.columns), each


def each_set(
    network: Network, parameters: Parameters, rows: Rows, sets: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Yield the rows of each simulated set in turn, and report the progress."""
    if network.grouped:
        from bndsl_compiler.exact.groups.general.simulation import simulated_tables

        yield from simulated_tables(network, parameters, rows, sets, rng)
        return
    simulated, _, each = simulated_sets(network, parameters, rows, sets, 1 if network.dynamic else _ROWS_IN_A_SET, rng)
    for number in range(sets):
        report_progress("finding what the data identifies", number / sets)
        bounds = simulated.sequence_bounds[number * each : (number + 1) * each + 1]
        yield simulated.take(slice(bounds[0], bounds[-1]), bounds - bounds[0] if network.dynamic else None)


def _rotated(rows: Rows, starts: Ints, lengths: Ints, rng: np.random.Generator) -> Rows:
    """Return pieces of these lengths, each from a random row of the sequence of its start, wrapping round its end."""
    bounds, pieces = rows.sequence_bounds, np.append(0, lengths.cumsum())
    sequences = np.searchsorted(bounds, starts, side="right") - 1
    firsts, sizes = bounds[sequences].repeat(lengths), np.diff(bounds)[sequences].repeat(lengths)
    shifts = rng.integers(rows.count, size=len(starts)).repeat(lengths)
    return rows.take(firsts + (np.arange(pieces[-1]) + shifts) % sizes, pieces)
