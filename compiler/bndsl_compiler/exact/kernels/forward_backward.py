"""The forward-backward algorithm, as forwards filtering and backwards smoothing (compare Murphy 2012, section 17.4).

With transition matrix A and emission likelihoods b_t, the two passes are

    predicted_t = Aᵀ·α_t-1,    α_t ∝ b_t ⊙ predicted_t,    γ_t = α_t ⊙ A·(γ_t+1 / predicted_t+1),

where α_t is the filtered and γ_t the smoothed distribution. No β is computed, and α_t is stored up to a factor,
which cancels. The two-slice marginal is ξ_t[i, j] = α_t[i]·A[i, j]·γ_t+1[j] / predicted_t+1[j].
A may be a product of several tables: see `Schedule`.

A state has probability zero only if it is impossible or a point mass outweighs it. Sums are taken on probabilities, and
the rare sum that is too small to trust is redone on logarithms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.ir.parameters import Floats, Ints

TINY = 1e-280  # a smaller probability is held as its logarithm
_LOG_TINY = math.log(TINY)
BATCH = 32  # products, whose pairwise posteriors are added up together
_WIDE = 8  # outputs, from which vector instructions repay the cost of starting a vectorised loop
_LEAST_SUM = 1e-20  # a message is normalised only once its sum is below this, or above its inverse
_TRUSTED = 1e-250  # a sum this large loses no digit by leaving out the tiny terms


class Schedule(NamedTuple):
    """The matrix-vector products that make up each step, as `dynamic/frontier.py` plans them.

    Each step has one row of `messages`, whose entries are called cells: α_t-1, and then the output of each product.
    A plain HMM with K states has one product, (0, 0, K, K), the row [α_t-1, predicted_t], and `sources` 0..2K-1.
    Two independent chains of K states have K² joint states and 2K products: the first chain's K×K matrix is applied
    once for each state of the second chain, and then the other way round. `sources` picks the K cells for each.
    """

    products: Ints  # (products, 4): the number of its table, its matrix's start in that table, its inputs, its outputs
    sources: Ints  # (cells,): the cell of each input of each product, and then of each predicted state
    offsets: Ints  # (steps, tables + 1): where each step's tables start, and then its column of the emissions
    states: int


class Probabilities(NamedTuple):
    """Flat arrays of probabilities or likelihoods.

    `densities` counts the Gaussian density factors in each number. An observation on a point mass has infinite density
    and adds none, so a number with fewer outweighs any with more. Most models have no point mass.

    A table has all its probabilities and all their logs. A message keeps a tiny probability in `probs` as its log,
    which is negative. It uses `logs` and `densities` only for an outweighed cell, whose probability is zero. Those
    two arrays of a message, and a table's `densities`, are empty if there is no point mass.
    """

    probs: Floats
    logs: Floats
    densities: Floats


@in_place_kernel
def forward(
    schedule: Schedule,
    transitions: Probabilities,
    emissions: Probabilities,
    messages: Probabilities,
    totals: Floats,
    filtered: Floats,
) -> None:
    """Fill the rows of `messages`, which start with the initial distribution and end with the last filtered one.

    The transition matrices have the shape (inputs, outputs), and the emissions (states, columns). `totals` has
    the shape (2, steps), and p(y_t | y_1:t-1) is totals[0, t] · exp(totals[1, t]).
    `filtered` is scratch space for one row.
    """
    products, sources, offsets, states = schedule
    probs, matrices, likelihoods = messages.probs, transitions.probs, emissions.probs
    columns, previous = len(likelihoods) // states, 1.0
    for step in range(len(offsets)):
        row = step * len(sources)
        read, write = 0, row + states
        for product in range(len(products)):
            matrix = offsets[step][_at(0, products[product][0])] + products[product][1]
            inputs, outputs = products[product][2], products[product][3]
            for i in range(inputs):
                filtered[i] = max(probs[_at(row, sources[_at(read, i)])], 0.0)
            _multiply(filtered, 0, inputs, matrices, matrix, outputs, probs, write)
            for j in range(outputs):
                if not probs[_at(write, j)] >= _TRUSTED:
                    log, densities = -math.inf, 0.0
                    for i in range(inputs):
                        term = _log_product(messages, row + sources[read + i], transitions, matrix + i * outputs + j)
                        log, densities = _log_add(log, densities, *term)
                    _store(messages, write + j, log, densities)
            read, write = read + inputs, write + outputs
        total, column = 0.0, offsets[step][-1]
        for state in range(states):
            predicted, emission = row + sources[_at(read, state)], column + state * columns
            joint = probs[_at(0, predicted)] * likelihoods[_at(0, emission)]
            if joint >= TINY:
                probs[_at(write, state)] = joint
                total += joint
            else:
                _store(messages, write + state, *_log_product(messages, predicted, emissions, emission))
        if _LEAST_SUM < total < 1 / _LEAST_SUM:
            totals[0][step], totals[1][step], previous = total / previous, 0.0, total
        else:
            total, log_scale = _normalise(messages, write, states, total)
            totals[0][step], totals[1][step], previous = total / previous, log_scale, 1.0


@in_place_kernel
def backward(
    schedule: Schedule,
    transitions: Probabilities,
    transposed: Floats,
    messages: Probabilities,
    weights: Floats,
    smooth: bool,
    last: Floats,
    marginals: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    """Add each step's posteriors, times its weight, to `marginals` (states, columns) and to `pairs`.

    `pairs` is laid out like the transitions, and `transposed` holds their matrices as (outputs, inputs). `last` holds
    the posterior of the last state, and is left holding that of the state before the first step, up to a factor.
    If `smooth` is false, the posteriors are the filtered ones. Each of the four rows of `scratch` has room for the
    cells of a step, and for the inputs or outputs of `BATCH` products. Over such a batch, with lefts = weight·α_t and
    ratios = γ_t+1 / predicted_t+1, the sum of the ξ_t is A ⊙ (leftsᵀ·ratios).
    """
    products, sources, offsets, states = schedule
    probs, matrices, cells = messages.probs, transitions.probs, len(sources)
    columns = len(marginals) // states
    posterior, sums, lefts, ratios = scratch[0], scratch[1], scratch[2], scratch[3]
    batch, waiting = (-1, 0, 0), 0
    for state in range(states):
        posterior[state] = last[state]
    for step in range(len(offsets) - 1, -1, -1):
        row, read, write, total = step * cells, cells - states, cells, 0.0
        for state in range(states):
            if not smooth:
                posterior[state] = max(probs[_at(row + cells, state)], 0.0)
            total += posterior[state]
        weight, column = weights[step] / total, offsets[step][-1]  # so that rounding does not build up over the steps
        for state in range(states):
            posterior[_at(0, sources[_at(read, state)])] = posterior[state]
            marginals[_at(column, state * columns)] += weight * posterior[state]
        for product in range(len(products) - 1, -1, -1):
            matrix = offsets[step][_at(0, products[product][0])] + products[product][1]
            inputs, outputs = products[product][2], products[product][3]
            read, write, doubtful = read - inputs, write - outputs, False
            if matrix != batch[0] or waiting == BATCH:
                _add_pairs(lefts, ratios, waiting, matrices, batch, pairs, sums)
                batch, waiting = (matrix, inputs, outputs), 0
            for j in range(outputs):
                predicted = probs[_at(row + write, j)]
                inverse = 1 / predicted if predicted >= _TRUSTED else 0.0
                ratios[_at(waiting * outputs, j)] = posterior[_at(write, j)] * inverse
                doubtful |= predicted < _TRUSTED
            _multiply(ratios, waiting * outputs, outputs, transposed, matrix, inputs, sums, 0)
            for i in range(inputs):
                source = sources[_at(read, i)]
                filtered = max(probs[_at(row, source)], 0.0)
                posterior[_at(0, source)], lefts[_at(i * BATCH, waiting)] = filtered * sums[i], filtered * weight
            waiting += 1
            for j in range(outputs if doubtful else 0):  # the sums that the forward pass took on logarithms
                if posterior[write + j] > 0 and probs[row + write + j] < _TRUSTED:
                    log_predicted, fewest = _log_of(messages, row + write + j)
                    for i in range(inputs):
                        entry = matrix + i * outputs + j
                        log, densities = _log_product(messages, row + sources[read + i], transitions, entry)
                        pair = posterior[write + j] * math.exp(log - log_predicted) if densities == fewest else 0.0
                        posterior[sources[read + i]] += pair
                        pairs[entry] += weight * pair
    _add_pairs(lefts, ratios, waiting, matrices, batch, pairs, sums)
    for state in range(states):
        last[state] = posterior[state]


@in_place_kernel
def _add_pairs(
    lefts: Floats,
    ratios: Floats,
    count: int,
    matrices: Floats,
    batch: tuple[int, int, int],
    pairs: Floats,
    sums: Floats,
) -> None:
    """Add the pairwise posteriors of `count` products that had the same matrix, whose start and shape are `batch`."""
    matrix, inputs, outputs = batch
    for i in range(inputs):
        _multiply(lefts, i * BATCH, count, ratios, 0, outputs, sums, 0)
        for j in range(outputs):
            pairs[_at(matrix + i * outputs, j)] += matrices[_at(matrix + i * outputs, j)] * sums[j]


@in_place_kernel
def outweighs(log: float, densities: float, other_log: float, other_densities: float) -> bool:
    """Return whether one number is larger than another, where a point mass outweighs any density."""
    if densities == other_densities or log == -math.inf or other_log == -math.inf:
        return log > other_log
    return densities < other_densities


@in_place_kernel
def densities_at(numbers: Probabilities, cell: int) -> float:
    return numbers.densities[cell] if len(numbers.densities) else 0.0


@in_place_kernel
def _multiply(
    vector: Floats, read: int, rows: int, matrices: Floats, start: int, columns: int, out: Floats, write: int
) -> None:
    """Multiply a vector by a matrix. A wide one is taken four rows at a time, in vector instructions."""
    if columns < _WIDE:
        for j in range(columns):
            total = 0.0
            for i in range(rows):
                total += vector[_at(read, i)] * matrices[_at(start + j, i * columns)]
            out[_at(write, j)] = total
        return
    for i in range(0, rows - 3, 4):
        row, at = start + i * columns, read + i
        first, second, third, fourth = vector[_at(at, 0)], vector[_at(at, 1)], vector[_at(at, 2)], vector[_at(at, 3)]
        for j in range(columns):
            total = first * matrices[_at(row, j)] + second * matrices[_at(row + columns, j)]
            total += third * matrices[_at(row + 2 * columns, j)] + fourth * matrices[_at(row + 3 * columns, j)]
            out[_at(write, j)] = out[_at(write, j)] + total if i else total
    for i in range(rows - rows % 4, rows):
        first = vector[_at(read, i)]
        for j in range(columns):
            total = first * matrices[_at(start + i * columns, j)]
            out[_at(write, j)] = out[_at(write, j)] + total if i else total


@in_place_kernel
def _at(start: int, offset: int) -> np.uint64:
    """Return start + offset, unsigned: the compiler vectorises a loop only if no index can be negative."""
    return np.uint64(start + offset)


@in_place_kernel
def _normalise(messages: Probabilities, start: int, states: int, total: float) -> tuple[float, float]:
    """Normalise a message whose probabilities add up to `total`. Its true sum was result[0] · exp(result[1])."""
    peak, fewest = 0.0, 0.0
    if not total >= _TRUSTED:
        peak, total = -math.inf, 0.0
        for cell in range(start, start + states):
            log, densities = _log_of(messages, cell)
            if outweighs(log, densities, peak, fewest):
                peak, fewest = log, densities
        if not math.isfinite(peak):
            return 1.0, peak
        for cell in range(start, start + states):
            log, densities = _log_of(messages, cell)
            _store(messages, cell, log - peak, densities - fewest)
            total += max(messages.probs[cell], 0.0)
    log_total = math.log(total)
    for cell in range(start, start + states):
        if messages.probs[cell] > 0:
            messages.probs[cell] *= 1 / total
        else:
            log, densities = _log_of(messages, cell)
            _store(messages, cell, log - log_total, densities)
    return total, peak


@in_place_kernel
def _log_of(messages: Probabilities, cell: int) -> tuple[float, float]:
    prob = messages.probs[cell]
    if prob == 0:
        return messages.logs[cell], messages.densities[cell]
    return math.log(prob) if prob > 0 else prob, 0.0


@in_place_kernel
def _log_product(messages: Probabilities, cell: int, tables: Probabilities, entry: int) -> tuple[float, float]:
    if not tables.logs[entry] > -math.inf:
        return -math.inf, 0.0
    log, densities = _log_of(messages, cell)
    return log + tables.logs[entry], densities + densities_at(tables, entry)


@in_place_kernel
def _log_add(log: float, densities: float, other_log: float, other_densities: float) -> tuple[float, float]:
    if outweighs(other_log, other_densities, log, densities):
        log, densities, other_log, other_densities = other_log, other_densities, log, densities
    if densities == other_densities and other_log > log + _LOG_TINY:
        log += math.log1p(math.exp(other_log - log))
    return log, densities


@in_place_kernel
def _store(messages: Probabilities, cell: int, log: float, densities: float) -> None:
    if densities != 0:
        messages.probs[cell], messages.logs[cell], messages.densities[cell] = 0.0, log, densities
    elif log > _LOG_TINY:
        messages.probs[cell] = math.exp(log)
    else:
        messages.probs[cell] = log
