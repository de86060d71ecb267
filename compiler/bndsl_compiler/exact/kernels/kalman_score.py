"""The log likelihood of a Gaussian series with its score and information, from a differentiated Kalman filter.

The filter takes one scalar equation at a time, so it is as sparse as the model. With innovations v and their variances
F, the information is Σ v'·v'ᵀ/F + F'·F'ᵀ/(2F²) (Harvey, Forecasting, Structural Time Series Models and the Kalman
Filter, 1989, section 3.4.6). The last axis of each moment holds its value, and then its p derivatives.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

KNOWN, NOISE = -1, -2  # in place of a term's parent: the term adds to the mean, or to the variance


class Model(NamedTuple):
    """Scalar equations. A term's weight is scale · multiplier · numbers[start + stride · cell]."""

    lines: Ints  # (lines, 5): variable, place in `observed` or -1, case, first term, last term + 1
    terms: Ints  # (terms, 6): parent, lag, place in `multipliers`, place in `cells`, start, stride
    scales: Floats  # (terms,)
    ids: Ints  # (numbers,) the coordinate of each number, or -1
    slots: Ints  # (variables, 2): the first place in the state of a variable's latest values, and how many it keeps
    steps: Ints  # (T,) counted from 1 in each sequence
    weights: Floats  # (T,)
    observed: Floats  # (any, T), with NaN for a missing value
    applies: Flags  # (cases, T)
    multipliers: Floats  # (any, T)
    cells: Ints  # (any, T)


class State(NamedTuple):
    """The moments of the n values in the state. One more place at the end is for a variable that nothing reads."""

    mean: Floats  # (n + 1, 1 + p)
    cov: Floats  # (n + 1, n + 1, 1 + p)
    row: Floats  # (n + 1, 1 + p) the covariances of the newest variable
    gain: Floats  # (1 + p,)
    peaks: Floats  # (variables,) the largest terms that each variance has been computed from


@in_place_kernel
def kalman_score(model: Model, numbers: Floats, state: State, totals: Floats, information: Floats) -> float:
    """Add the log likelihood and its gradient to `totals`, and the information to a lower triangle.

    Return the largest ratio of a variance's terms to what subtraction left of it, or infinity for a point mass.
    """
    mean, cov, row, gain, peaks = state
    lines, terms, slots = model.lines, model.terms, model.slots
    n, size, cancelled = len(mean) - 1, len(gain), 1.0
    for t in range(len(model.steps)):
        step = model.steps[t]
        for line in range(len(lines)):
            variable, first, last = lines[line][0], lines[line][3], lines[line][4]
            y = model.observed[lines[line][1]][t] if lines[line][1] >= 0 else math.nan
            if not model.applies[lines[line][2]][t] or (math.isnan(y) and not slots[variable][1]):
                continue
            own, peak = _slot(slots, variable, step) if slots[variable][1] else n, 0.0
            for i in range(n + 1):
                for d in range(size):
                    row[i][d] = 0.0
            for d in range(size):
                mean[own][d] = 0.0
            for sweep in range(2):  # the variance needs the finished covariances with the parents
                for term in range(first, last):
                    parent, place = terms[term][0], terms[term][4] + terms[term][5] * model.cells[terms[term][3]][t]
                    scale = model.scales[term] * model.multipliers[terms[term][2]][t]
                    weight, moved = scale * numbers[place], 1 + model.ids[place]
                    source = _slot(slots, parent, step - terms[term][1]) if parent >= 0 else n
                    if parent >= 0 and sweep:
                        peak += weight * weight * peaks[parent]
                        for d in range(size):
                            row[n][d] += weight * row[source][d]
                            mean[own][d] += weight * mean[source][d]
                        if moved:
                            row[n][moved] += scale * row[source][0]
                            mean[own][moved] += scale * mean[source][0]
                    elif parent >= 0:
                        for i in range(n):
                            for d in range(size):
                                row[i][d] += weight * cov[source][i][d]
                        for i in range(n if moved else 0):
                            row[i][moved] += scale * cov[source][i][0]
                    elif sweep and parent == NOISE:
                        row[n][0], peak = row[n][0] + weight, peak + weight
                        row[n][moved] += scale if moved else 0.0
                    elif sweep:
                        mean[own][0] += weight
                        mean[own][moved] += scale if moved else 0.0
            peaks[variable] = max(peaks[variable], row[n][0])
            if not math.isnan(y):
                if not row[n][0] > 0:
                    return math.inf
                cancelled = max(cancelled, peak / row[n][0], abs(y) / math.sqrt(row[n][0]))
                _observe(y, own, model.weights[t], state, totals, information)
            if own < n:
                for d in range(size):
                    row[own][d] = row[n][d]
                known = not math.isnan(y)
                for i in range(n):
                    for d in range(size):
                        cov[own][i][d] = cov[i][own][d] = 0.0 if known else row[i][d]
        if t + 1 < len(model.steps) and model.steps[t + 1] == 1:
            for i in range(n):
                for j in range(n):
                    for d in range(size):
                        cov[i][j][d] = 0.0
    return cancelled


@in_place_kernel
def _observe(y: float, own: int, weight: float, state: State, totals: Floats, information: Floats) -> None:
    """Condition the state on the newest variable, whose mean is in the place `own`."""
    mean, cov, row, gain, _ = state
    n, size = len(mean) - 1, len(gain)
    precision, innovation = 1 / row[n][0], y - mean[own][0]
    square = innovation * innovation * precision
    totals[0] -= weight * (LOG_SQRT_2PI + (math.log(row[n][0]) + square) / 2)
    for d in range(1, size):
        of_mean, of_variance = weight * precision * mean[own][d], weight * precision * row[n][d] / 2
        totals[d] += of_mean * innovation + of_variance * (square - 1)
        for e in range(1, d + 1):
            information[d - 1][e - 1] += of_mean * mean[own][e] + of_variance * precision * row[n][e]
    for i in range(n):
        if i == own:
            continue
        value = gain[0] = row[i][0] * precision
        mean[i][0] += value * innovation
        for d in range(1, size):
            gain[d] = (row[i][d] - value * row[n][d]) * precision
            mean[i][d] += gain[d] * innovation - value * mean[own][d]
        for j in range(i + 1):
            other = row[j][0]
            cov[i][j][0] = cov[j][i][0] = cov[i][j][0] - value * other
            for d in range(1, size):
                cov[i][j][d] = cov[j][i][d] = cov[i][j][d] - gain[d] * other - value * row[j][d]
    mean[own][0] = y
    for d in range(1, size):
        mean[own][d] = 0.0


@in_place_kernel
def _slot(slots: Ints, variable: int, step: int) -> int:
    """Return where the state holds a variable's value at a step. Its places are reused in rotation."""
    return int(slots[variable][0] + step % slots[variable][1])
