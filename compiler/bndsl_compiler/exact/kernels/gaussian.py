"""Conditioning of a linear Gaussian system in square-root form, for static networks, the Kalman filter and GPB2.

The system has k scalar variables, parents first:

    x = offset + weights · x + noise_sqrt · ε,    ε ~ N(0, I).

The first n are its incoming state, with the prior x[:n] = mean + cov_sqrt · u and u ~ N(0, I). Each variable is held
as its mean and its loadings on (u, ε). To observe one is to reflect those standard normals so that it loads on only
one of them, which is then known. This is the array form of the square-root filter (Kailath, Sayed and Hassibi, Linear
Estimation, 2000, chapter 12). No covariance is inverted or subtracted, so a variance may be huge, tiny or zero.

`update_cov_sqrt` does not read the observed values, so one call serves all rows with the same missing variables.
`update_mean` then does one row. Both treat u as n more variables, after the k, since a smoother needs its posterior.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

LOG_SQRT_2PI = math.log(math.tau) / 2
_ROUNDING = 2e-14  # a loading below this share of the terms that it was summed from is zero
_SCALE_GROWTH = 1e3  # how far a scale may exceed that of the parents, so that a long chain cannot inflate it
_ON_POINT_MASS = 1e-12  # relative to the terms of a residual; it allows for data written with 13 significant digits
_INHERITED = 1e-14  # relative to earlier terms, whose rounding error is still in the predicted value
_CANCELLED = 1e-15
_LARGEST_TERM = 1e140  # whose square leaves room for sums


class Workspace(NamedTuple):
    """The arrays of one update, with k + n variables on the last axis."""

    values: Floats  # (k,) the observations, with NaN for a missing one
    mean: Floats  # (k + n,)
    terms: Floats  # (k,) the size of the terms that were summed in each offset
    innovations: Floats  # (k,) the standardised residuals; 0 for a missing value or a point mass
    gains: Floats  # (k, k + n) the loadings on each innovation; the diagonal is the predictive standard deviation
    onward: Floats  # (outgoing, k + n) the loadings on the next u, which lies behind the outgoing state
    loadings: Floats  # (k, k + n) the loadings on the other standard normals, of which no later data can tell
    scales: Floats  # (k + n,) the size of the terms that were summed in each variable's loadings
    constant: Flags  # (k,) whether a variable has no variance, given the observations before it
    parents: Ints  # (k, 2) the range in which its weights are not zero
    moved: Ints  # (k, 2) the range in which its gains are not zero
    rounding: Floats  # (k, k) the covariance of the means' rounding errors, in units of ε; (0, 0) if not tracked


def workspace(size: int, incoming: int, outgoing: int, track_rounding: bool) -> Workspace:
    total, tracked = size + incoming, size * track_rounding
    vectors = np.full(size, np.nan), *(np.zeros(length) for length in (total, size, size))
    matrices = (np.zeros((count, total)) for count in (size, outgoing, size))
    ranges = np.zeros((2, size, 2), dtype=np.int64)
    arrays = *vectors, *matrices, np.zeros(total), np.zeros(size, dtype=bool), *ranges, np.zeros((tracked, tracked))
    return Workspace._make(arrays)


@in_place_kernel
def update_cov_sqrt(
    weights: Floats,
    noise_sqrt: Floats,
    singular: Flags,
    cov_sqrt: Floats,
    reported: Ints,
    tolerance: float,
    work: Workspace,
) -> float:
    """Fill in the gains and loadings, and return the log of the density's normalising constant.

    A variable whose noise is `singular` is a point mass if its standard deviation is below `tolerance` of its scale.
    The first `reported` variables are the outgoing state. Their loadings on the next u form its new `cov_sqrt`.
    """
    values, gains, onward, loadings, scales = work.values, work.gains, work.onward, work.loadings, work.scales
    size, incoming, log_normaliser, any_singular = len(weights), len(cov_sqrt), 0.0, False
    for column in range(size):
        any_singular |= singular[column]
        for i in range(size + incoming):
            loadings[column][i] = gains[column][i] = 0.0
        for i in range(incoming, size):
            loadings[column][i] = noise_sqrt[i][column]
    for column in range(incoming):
        loadings[column][size + column] = 1.0
        for i in range(incoming):
            loadings[column][i] = cov_sqrt[i][column]

    for i in range(size):
        first, last = work.parents[i][0], work.parents[i][1] = _support(weights, i, i, -1)
        direct, inherited = _norm(loadings, i) if any_singular else 0.0, 0.0
        for parent in range(first, last):
            weight = weights[i][parent]
            if weight != 0:
                for column in range(size):
                    loadings[column][i] += weight * loadings[column][parent]
                if any_singular:
                    direct += abs(weight) * _norm(loadings, parent)
                    inherited += abs(weight) * scales[parent]
        for column in range(size if any_singular else 0):
            direct = max(direct, abs(noise_sqrt[i][column]))
        scales[i] = min(max(direct, inherited), _SCALE_GROWTH * direct)
        observed = not math.isnan(values[i])
        floor = (tolerance if observed else _ROUNDING) * max(direct, inherited) if singular[i] else 0.0
        work.constant[i] = singular[i] and _norm(loadings, i) <= floor
        if observed or work.constant[i]:
            std = _split_off(loadings, i, floor, gains, i)
            if std != 0:
                log_normaliser -= math.log(std) + LOG_SQRT_2PI
            work.moved[i][0], work.moved[i][1] = _support(gains, i, size + incoming, i)
            scales[i] = 0.0

    for place in range(len(onward)):
        _split_off(loadings, reported[place], _ROUNDING * scales[reported[place]], onward, place)
    if any_singular:
        _drop_rounding(loadings, scales)
        _drop_rounding(onward, scales)
    return log_normaliser


@in_place_kernel
def update_mean(weights: Floats, singular: Flags, work: Workspace) -> tuple[float, float]:
    """Turn `work.mean` from the incoming mean, the offsets and n zeros into the posterior mean.

    Returns the sum of the squared innovations, and how many observations lie on point masses: -inf if one misses.
    """
    values, mean, gains, rounding = work.values, work.mean, work.gains, work.rounding
    parents, moved, innovations = work.parents, work.moved, work.innovations
    squares = point_masses = 0.0
    for i in range(len(weights)):
        predicted, terms, inherited, value = mean[i], 0.0, 0.0, values[i]
        for parent in range(parents[i][0], parents[i][1]):
            predicted += weights[i][parent] * mean[parent]
        if singular[i] or len(rounding):
            terms = abs(mean[i]) + work.terms[i]
            for parent in range(parents[i][0], parents[i][1]):
                terms += abs(weights[i][parent] * mean[parent])
                _add_error(rounding, i, weights[i][parent], parent)
            if len(rounding):
                inherited = math.sqrt(abs(rounding[i][i]))
                if math.isnan(value) and parents[i][1] - parents[i][0] + (mean[i] != 0 or work.terms[i] != 0) > 1:
                    rounding[i][i] += _square(terms)  # only a sum can cancel
        innovations[i] = 0.0
        if math.isnan(value):
            mean[i] = 0.0 if work.constant[i] and abs(predicted) < _INHERITED * terms else predicted
            continue
        std = gains[i][i]
        if std == 0:
            missed = abs(value - predicted) > _ON_POINT_MASS * (terms + abs(value)) + _INHERITED * inherited
            point_masses += -math.inf if missed else 1.0
        else:
            innovations[i] = innovation = (value - predicted) / std
            squares += innovation * innovation
            for j in range(moved[i][0], moved[i][1]):
                gain = gains[i][j] / std if singular[i] or len(rounding) else 0.0
                # Where nothing is left of the old mean, its rounding error must not be left either.
                replaced = singular[i] and abs(mean[j] - gain * predicted) < _CANCELLED * abs(mean[j])
                mean[j] = gain * value if replaced else mean[j] + gains[i][j] * innovation
                if j != i and j < len(rounding):
                    _add_error(rounding, j, -gain, i)
                    rounding[j][j] += _square(gain * (value if replaced else terms + abs(value)))
        mean[i] = value
        _add_error(rounding, i, -1.0, i)
    return squares, point_masses


class Batch(NamedTuple):
    """Systems for c combinations of discrete states and p patterns of rows. An axis of length 1 is broadcast."""

    weights: Floats  # (c, p, k, k)
    noise_sqrt: Floats  # (c, p, k, k)
    singular: Flags  # (c, p, k)
    offsets: Floats  # (c, k, rows)
    terms: Floats  # (c, k, rows), as in `Workspace`
    values: Floats  # (k - n, rows)
    patterns: Ints  # (rows,)
    mean: Floats  # (c, n, rows), of the incoming state
    cov_sqrt: Floats  # (c, p, n, n)
    rounding: Floats  # (c, rows, n, n)


class Posteriors(NamedTuple):
    """What `condition_batch` finds. The variables are those that it is asked to report, the outgoing ones first."""

    log_density: Floats  # (c, rows)
    point_masses: Floats  # (c, rows), as from `update_mean`
    mean: Floats  # (c, variables, rows)
    onward: Floats  # (c, p, outgoing, variables)
    loadings: Floats  # (c, p, k, variables), with the rows of zeros last
    rounding: Floats  # (c, rows, outgoing, outgoing)


@in_place_kernel
def condition_batch(
    batch: Batch, rows: Ints, reported: Ints, tolerance: float, work: Workspace, found: Posteriors
) -> int:
    """Condition the `rows`, which are sorted by pattern. Returns how many rows of `found.loadings` are in use."""
    offsets, terms, values, mean = batch.offsets, batch.terms, work.values, work.mean
    size, incoming, width, start = len(values), len(batch.mean[0]), 0, 0
    while start < len(rows):
        pattern, stop = batch.patterns[rows[start]], start + 1
        while stop < len(rows) and batch.patterns[rows[stop]] == pattern:
            stop += 1
        for c in range(len(found.mean)):
            weights = batch.weights[_at(len(batch.weights), c)][_at(len(batch.weights[0]), pattern)]
            cov_sqrt = batch.cov_sqrt[_at(len(batch.cov_sqrt), c)][_at(len(batch.cov_sqrt[0]), pattern)]
            own_c, own_p = _at(len(batch.singular), c), _at(len(batch.singular[0]), pattern)
            noise_sqrt, singular, log_normaliser = batch.noise_sqrt[own_c][own_p], batch.singular[own_c][own_p], 0.0
            for place in range(start, stop):
                row = rows[place]
                own, own_row = _at(len(offsets), c), _at(len(offsets[0][0]), row)
                for i in range(incoming):
                    values[i], mean[size + i] = math.nan, 0.0
                    mean[i] = batch.mean[_at(len(batch.mean), c)][i][row]
                for i in range(incoming, size):
                    values[i], mean[i] = batch.values[i - incoming][row], offsets[own][i][own_row]
                    work.terms[i] = terms[own][i][own_row] if len(terms) else 0.0
                if place == start:
                    log_normaliser = update_cov_sqrt(weights, noise_sqrt, singular, cov_sqrt, reported, tolerance, work)
                if len(work.rounding):
                    load_rounding(batch.rounding[c][row], work.rounding)
                squares, found.point_masses[c][row] = update_mean(weights, singular, work)
                found.log_density[c][row] = log_normaliser - squares / 2
                for i in range(len(reported)):
                    found.mean[c][i][row] = mean[reported[i]]
                if len(work.rounding):
                    save_rounding(work.rounding, reported, found.rounding[c][row])
            _take_columns(work.onward, reported, found.onward[c][pattern], False)
            width = max(width, _take_columns(work.loadings, reported, found.loadings[c][pattern], True))
        start = stop
    return width


@in_place_kernel
def _take_columns(matrix: Floats, columns: Ints, out: Floats, skip_zeros: bool) -> int:
    """Copy some columns, perhaps without the rows in which they are all zero. Returns the number of rows."""
    count = 0
    for row in range(len(matrix)):
        used = not skip_zeros
        for place in range(len(columns)):
            out[count][place] = matrix[row][columns[place]]
            used |= matrix[row][columns[place]] != 0
        count += used
    return count


@in_place_kernel
def load_rounding(incoming: Floats, rounding: Floats) -> None:
    for i in range(len(rounding)):
        for j in range(len(rounding)):
            rounding[i][j] = incoming[i][j] if max(i, j) < len(incoming) else 0.0


@in_place_kernel
def save_rounding(rounding: Floats, outgoing: Ints, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            out[i][j] = rounding[outgoing[i]][outgoing[j]]


@in_place_kernel
def _split_off(loadings: Floats, i: int, floor: float, out: Floats, row: int) -> float:
    """Move to `out[row]` all loadings on the standard normal that lies along variable i, and return its own.

    This is a Householder reflection. It pivots on the largest loading, which keeps the digits of a small noise beside
    a huge prior (Powell and Reid, 1969). A variable whose standard deviation is at most `floor` loses its loadings.
    """
    size, total = len(loadings), len(loadings[0])
    norm, pivot = _norm(loadings, i), 0
    for j in range(total):
        out[row][j] = 0.0
    if norm <= floor:
        for column in range(size):
            loadings[column][i] = 0.0
        return 0.0
    for column in range(size):
        if loadings[column][i] != 0:
            share = loadings[column][i] / norm
            if abs(loadings[column][i]) > abs(loadings[pivot][i]):
                pivot = column
            for j in range(total):
                out[row][j] += share * loadings[column][j]
    sign, length = 1.0 if loadings[pivot][i] > 0 else -1.0, norm + abs(loadings[pivot][i])
    for column in range(size):
        if column != pivot and loadings[column][i] != 0:
            share = loadings[column][i] / length
            for j in range(total):
                loadings[column][j] -= share * (out[row][j] + sign * loadings[pivot][j])
            loadings[column][i] = 0.0
    for j in range(total):
        loadings[pivot][j] = 0.0
    out[row][i] = norm
    return norm


@in_place_kernel
def _norm(loadings: Floats, i: int) -> float:
    total = 0.0
    for column in range(len(loadings)):
        total += loadings[column][i] * loadings[column][i]
    return math.sqrt(total)


@in_place_kernel
def _support(matrix: Floats, row: int, stop: int, ignored: int) -> tuple[int, int]:
    """The range of the entries before `stop` that are not zero; (0, 0) if there are none."""
    first = last = 0
    for j in range(stop):
        if matrix[row][j] != 0 and j != ignored:
            first, last = first if last else j, j + 1
    return first, last


@in_place_kernel
def _drop_rounding(loadings: Floats, scales: Floats) -> None:
    for column in range(len(loadings)):
        for i in range(len(scales)):
            if abs(loadings[column][i]) < _ROUNDING * scales[i]:
                loadings[column][i] = 0.0


@in_place_kernel
def _add_error(rounding: Floats, i: int, weight: float, source: int) -> None:
    """Update the covariance of the errors for error[i] += weight · error[source]."""
    if i < len(rounding) and weight != 0:
        for j in range(len(rounding)):
            rounding[i][j] += weight * rounding[source][j]
        for j in range(len(rounding)):
            rounding[j][i] += weight * rounding[j][source]


@in_place_kernel
def _square(term: float) -> float:
    return term * term if abs(term) < _LARGEST_TERM else _LARGEST_TERM * _LARGEST_TERM


@in_place_kernel
def _at(length: int, index: int) -> int:
    return index if length > 1 else 0
