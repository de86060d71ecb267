"""The forward-backward algorithm of `plain_hmm.py`, for any discrete interface and numbers of any size.

The transition A may be a product of several matrices, as in a factorial HMM: see `Schedule`.

A state has probability zero only if it is impossible or a point mass outweighs it. Sums are taken on probabilities, and
the rare sum that is too small to trust is redone on logarithms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from bndsl_compiler.exact.kernels.compilation import in_place_kernel, kernel
from bndsl_compiler.exact.kernels.plain_hmm import LEAST_SUM, TINY
from bndsl_compiler.exact.kernels.products import add_outer, multiply_stored
from bndsl_compiler.ir.parameters import Floats, Ints

_LOG_TINY = math.log(TINY)
_TRUSTED = 1e-250  # a sum this large loses no digit by leaving out the tiny terms


class Schedule(NamedTuple):
    """The matrix-vector products that make up a step, as `dynamic/frontier.py` plans them.

    Each step has one row of messages, whose entries are called cells: α_t-1, and then the outputs of each product.
    A plain HMM has one product, and the row [α_t-1, predicted_t]. Two independent chains of K states have K² joint
    states and 2K products: the first chain's K×K matrix is applied once for each state of the second chain, and then
    the other way round. `sources` picks the K cells that each of them reads.
    """

    products: Ints  # (products, 4): the number of its table, its matrix's start in that table, its inputs, its outputs
    sources: Ints  # (cells,): the cell of each input of each product, and then of each predicted state
    states: int


class Product(NamedTuple):
    """One of a step's products. It reads the cells `sources[read : read + inputs]`, and fills those from `write`."""

    step: int
    matrix: int  # where its matrix, of the shape (inputs, outputs), starts among the transitions
    read: int
    inputs: int
    write: int
    outputs: int


class Probabilities(NamedTuple):
    """The flat transition matrices, the emissions (states, columns), or the messages (steps + 1, cells).

    `densities` counts the Gaussian density factors in each number. An observation on a point mass has infinite density
    and adds none, so a number with fewer outweighs any with more. Most models have no point mass.

    A table has all its probabilities and all their logs. A message keeps a tiny probability in `probs` as its log,
    which is negative. It uses `logs` and `densities` only for an outweighed cell, whose probability is zero. Those
    two arrays of a message, and a table's `densities`, are empty if there is no point mass.
    """

    probs: Floats
    logs: Floats
    densities: Floats


class Tables(NamedTuple):
    transitions: Probabilities
    emissions: Probabilities
    places: Ints  # (steps, tables + 1): where each step's transition tables start, and then its column of the emissions


class Posteriors(NamedTuple):
    """Sums over the steps, each times its weight."""

    marginals: Floats  # (states, columns) of γ_t
    factored: Floats  # laid out like the transitions: of ξ_t / A, where the forward pass summed probabilities
    pairs: Floats  # the same: of ξ_t, where it summed logarithms


@in_place_kernel
def forward(
    schedule: Schedule, tables: Tables, messages: Probabilities, totals: Floats, log_scales: Floats, scratch: Floats
) -> None:
    """Fill the rows of `messages`, which start with the initial distribution and end with the last filtered one.

    p(y_t | y_1:t-1) is totals[t] · exp(what is added to log_scales[t]). `scratch` has room for two rows of messages.
    """
    (products, sources, states), (transitions, emissions, places) = schedule, tables
    filtered, predicted, previous = scratch[0], scratch[1], 1.0
    for step in range(len(places)):
        row, alpha, read, write = messages.probs[step], messages.probs[step + 1], 0, states
        for number in range(len(products)):  # predicted_t = Aᵀ·α_t-1
            inputs, outputs = products[number][2], products[number][3]
            matrix, trusted = places[step][products[number][0]] + products[number][1], True
            for i in range(inputs):
                filtered[i] = max(row[sources[read + i]], 0.0)
            multiply_stored(filtered, transitions.probs, matrix, predicted, inputs, outputs)
            for j in range(outputs):
                row[write + j] = predicted[j]
                trusted &= predicted[j] >= _TRUSTED
            if not trusted:
                _predict_on_logs(Product(step, matrix, read, inputs, write, outputs), sources, transitions, messages)
            read, write = read + inputs, write + outputs

        total, column = 0.0, places[step][-1]
        for state in range(states):  # α_t = b_t ⊙ predicted_t
            alpha[state] = joint = row[sources[read + state]] * emissions.probs[state][column]
            if joint >= TINY:
                total += joint
            else:
                log, densities = _log_of(messages, step, sources[read + state])
                densities += emissions.densities[state][column] if len(emissions.densities) else 0.0
                _store(messages, step + 1, state, log + emissions.logs[state][column], densities)
        if LEAST_SUM < total < 1 / LEAST_SUM:
            totals[step], previous = total / previous, total
        else:
            total, log_scale = _normalise(messages, step + 1, states, total)
            totals[step], log_scales[step], previous = total / previous, log_scales[step] + log_scale, 1.0


@in_place_kernel
def backward(
    schedule: Schedule,
    tables: Tables,
    transposed: Floats,
    messages: Probabilities,
    weights: Floats,
    smooth: bool,
    found: Posteriors,
    scratch: Floats,
) -> None:
    """Add each step's posteriors to those `found`, times any `weights`. Unless `smooth`, they are the filtered ones.

    `transposed` is laid out like the transitions, with each matrix as (outputs, inputs). `scratch` has room for three
    rows of messages. Its first starts with the posterior of the last state, and is left holding that of the state
    before the first step, up to a factor.
    """
    (products, sources, states), places = schedule, tables.places
    gamma, ratios, sums = scratch[0], scratch[1], scratch[2]  # gamma holds the posterior of each cell
    for step in range(len(places) - 1, -1, -1):
        row, read, write, total = messages.probs[step], len(sources) - states, len(sources), 0.0
        for state in range(states):
            if not smooth:
                gamma[state] = max(messages.probs[step + 1][state], 0.0)
            total += gamma[state]
        weight, column = (weights[step] if len(weights) else 1.0) / total, places[step][-1]
        for state in range(states):
            gamma[sources[read + state]] = gamma[state]
            found.marginals[state][column] += weight * gamma[state]

        for number in range(len(products) - 1, -1, -1):  # γ_t-1 = α_t-1 ⊙ A·(γ_t / predicted_t)
            inputs, outputs = products[number][2], products[number][3]
            matrix, trusted = places[step][products[number][0]] + products[number][1], True
            read, write = read - inputs, write - outputs
            for j in range(outputs):
                predicted = row[write + j]
                ratios[j] = gamma[write + j] * (1 / predicted) if predicted >= _TRUSTED else 0.0
                trusted &= predicted >= _TRUSTED
            multiply_stored(ratios, transposed, matrix, sums, outputs, inputs)
            for i in range(inputs):
                filtered = max(row[sources[read + i]], 0.0)
                gamma[sources[read + i]], sums[i] = filtered * sums[i], filtered * weight
            add_outer(sums, found.factored, matrix, ratios, inputs, outputs)
            if not trusted:
                product = Product(step, matrix, read, inputs, write, outputs)
                _smooth_on_logs(product, sources, tables.transitions, messages, gamma, weight, found.pairs)


@kernel
def _predict_on_logs(product: Product, sources: Ints, transitions: Probabilities, messages: Probabilities) -> None:
    """Redo the sums of a product that are too small to trust."""
    for j in range(product.outputs):
        if not messages.probs[product.step][product.write + j] >= _TRUSTED:
            log, densities = -math.inf, 0.0
            for i in range(product.inputs):
                term, term_densities = _log_term(product, i, j, sources, transitions, messages)
                if outweighs(term, term_densities, log, densities):
                    log, densities, term, term_densities = term, term_densities, log, densities
                if densities == term_densities and term > log + _LOG_TINY:
                    log += math.log1p(math.exp(term - log))
            _store(messages, product.step, product.write + j, log, densities)


@kernel
def _smooth_on_logs(
    product: Product,
    sources: Ints,
    transitions: Probabilities,
    messages: Probabilities,
    gamma: Floats,
    weight: float,
    pairs: Floats,
) -> None:
    """Share out the posterior of each output that `_predict_on_logs` found."""
    for j in range(product.outputs):
        if gamma[product.write + j] > 0 and messages.probs[product.step][product.write + j] < _TRUSTED:
            log_predicted, fewest = _log_of(messages, product.step, product.write + j)
            for i in range(product.inputs):
                log, densities = _log_term(product, i, j, sources, transitions, messages)
                pair = gamma[product.write + j] * math.exp(log - log_predicted) if densities == fewest else 0.0
                gamma[sources[product.read + i]] += pair
                pairs[product.matrix + i * product.outputs + j] += weight * pair


@kernel
def _normalise(messages: Probabilities, step: int, states: int, total: float) -> tuple[float, float]:
    """Normalise a message whose probabilities add up to `total`. Its true sum was result[0] · exp(result[1])."""
    alpha, peak, fewest = messages.probs[step], 0.0, 0.0
    if not total >= _TRUSTED:
        peak, total = -math.inf, 0.0
        for state in range(states):
            log, densities = _log_of(messages, step, state)
            if outweighs(log, densities, peak, fewest):
                peak, fewest = log, densities
        if not math.isfinite(peak):
            return 1.0, peak
        for state in range(states):
            log, densities = _log_of(messages, step, state)
            _store(messages, step, state, log - peak, densities - fewest)
            total += max(alpha[state], 0.0)
    log_total = math.log(total)
    for state in range(states):
        if alpha[state] > 0:
            alpha[state] *= 1 / total
        else:
            log, densities = _log_of(messages, step, state)
            _store(messages, step, state, log - log_total, densities)
    return total, peak


@in_place_kernel
def outweighs(log: float, densities: float, other_log: float, other_densities: float) -> bool:
    """Return whether one number is larger than another, where a point mass outweighs any density."""
    if densities == other_densities or log == -math.inf or other_log == -math.inf:
        return log > other_log
    return densities < other_densities


@in_place_kernel
def _log_term(
    product: Product, i: int, j: int, sources: Ints, transitions: Probabilities, messages: Probabilities
) -> tuple[float, float]:
    """Return the log of α[i]·A[i, j], and its number of densities."""
    entry = product.matrix + i * product.outputs + j
    if not transitions.logs[entry] > -math.inf:
        return -math.inf, 0.0
    log, densities = _log_of(messages, product.step, sources[product.read + i])
    densities += transitions.densities[entry] if len(transitions.densities) else 0.0
    return log + transitions.logs[entry], densities


@in_place_kernel
def _log_of(messages: Probabilities, step: int, cell: int) -> tuple[float, float]:
    prob = messages.probs[step][cell]
    if prob == 0:
        return messages.logs[step][cell], messages.densities[step][cell]
    return math.log(prob) if prob > 0 else prob, 0.0


@in_place_kernel
def _store(messages: Probabilities, step: int, cell: int, log: float, densities: float) -> None:
    if not log > -math.inf:
        messages.probs[step][cell] = -math.inf
    elif densities != 0:
        messages.probs[step][cell], messages.logs[step][cell], messages.densities[step][cell] = 0.0, log, densities
    else:
        messages.probs[step][cell] = math.exp(log) if log > _LOG_TINY else log
