"""The Kalman filter, in covariance form and in square-root form, and the Rauch-Tung-Striebel (RTS) smoother.

For x_t = A·x_t-1 + noise and y_t = C·x_t + noise, a step regresses (y_t, x_t) jointly on x_t-1, with the matrix
designᵀ = [C·A; A], and then conditions on y_t. The state has n components, y_t has m, and posteriors are returned for
w *reported* variables: the n of x_t, then any others of the step that were asked for.

The covariance form is several times as fast as the square-root form, but it subtracts, so it gives up on a sequence at
the row where too many digits would be lost. `dynamic/kalman.py` then redoes those rows in the square-root form.
Every loop reuses covariances that are in a steady state.

The filters and the smoother take some rows of every sequence, as `Spans`, and continue from its `Carried` state.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.exact.kernels.gaussian import (
    LOG_SQRT_2PI,
    Workspace,
    load_rounding,
    save_rounding,
    update_cov_sqrt,
    update_mean,
)
from bndsl_compiler.exact.kernels.products import multiply, multiply_vector
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

OVERFLOW = -1e300  # stands for any lower log density, which would otherwise become that of an impossible row
SERIES_TOLERANCE = 1e-11  # as in `update_cov_sqrt`; it is wide, since rounding errors build up over the steps
MOST_CANCELLED = 1e5  # the terms of a variance over what subtraction leaves of it
_STEADY = 4e-15  # a relative change in a covariance that is only rounding


class Steps(NamedTuple):
    """The data of the T steps. Steps of one *kind* have the same matrices."""

    values: Floats  # (T, m), with NaN for a missing value
    inputs: Floats  # (T, q) the known numbers that the means are linear in, of which the first is 1
    kinds: Ints  # (T,)
    repeats: Flags  # (T,) whether a step has the kind and the missing values of the step before it


class Equations(NamedTuple):
    """The model as the linear system of `gaussian.py`, with k variables whose offsets are linear in the inputs."""

    weights: Floats  # (kinds, k, k)
    input_weights: Floats  # (kinds, k, q)
    noise_sqrt: Floats  # (kinds, k, k)
    observed: Ints  # (m,)
    reported: Ints  # (w,)


class StateSpace(NamedTuple):
    """The observed and the reported variables are N(designᵀ · state + input_designᵀ · inputs, noise)."""

    design: Floats  # (kinds, n, m + w) the transposed observation and transition matrices, side by side
    input_design: Floats  # (kinds, q, m + w)
    noise: Floats  # (kinds, m + w, m + w)
    observed_as: Ints  # (w,) the place of each reported variable among the observed ones, or -1


class Spans(NamedTuple):
    starts: Ints  # (sequences,)
    stops: Ints
    failures: Ints  # the row at which the covariance form gave up, or -1


class Carried(NamedTuple):
    """The state of each sequence between two steps."""

    vector: Floats  # (sequences, n) the mean, or the smoother's r
    matrix: Floats  # (sequences, n, n) the covariance or its square root, or the smoother's N


class Trace(NamedTuple):
    """What a filter finds. If only the likelihood is needed, the arrays after the first have one row."""

    logliks: Floats  # (T,) log p(y_t | y_1:t-1)
    means: Floats  # (T, w)
    covs: Floats  # (T, w, w)
    innovations: Floats  # (T, m) standardised
    sources: Ints  # (T,) the row of `gains`, or of `Backward`, that holds at each step
    gains: Floats  # (T, m, m + w) in the covariance form, the loadings on each innovation


class Backward(NamedTuple):
    """The matrices of the smoother's steps, which are defined in `rts_smoother`."""

    G: Floats  # (any, n, w)
    Sigma: Floats  # (any, w, w)
    Z: Floats  # (any, m, n)
    F: Floats  # (any, n, n)
    D: Floats  # (any, n, n)


def filter_scratch(n: int, m: int, w: int) -> tuple[Floats, ...]:
    return tuple(map(np.zeros, [(n, m + w), (m + w, m + w), (m, w), (w, w), (m,), (m + w,), (m + w,)]))


def smoother_scratch(n: int, m: int, w: int) -> tuple[Floats, ...]:
    return tuple(map(np.zeros, [(n, w), (n, n), (w, w), (n, n), (m, n), (m + w,), (m + w,)]))


@in_place_kernel
def solve_equations(equations: Equations, model: StateSpace, loadings: Floats) -> None:
    """Fill in the `model` by forward substitution.

    `loadings`, (k, k + q), is room for those of each variable: on the incoming state, the noise, and the inputs.
    """
    k, m = len(loadings), len(equations.observed)
    for kind in range(len(model.noise)):
        design, input_design, noise = model.design[kind], model.input_design[kind], model.noise[kind]
        n, q = len(design), len(input_design)
        for i in range(k):
            own, weights = loadings[i], equations.weights[kind][i]
            multiply_vector(weights, loadings, own, i, k + q)
            if i < n:
                own[i] = 1.0
            for j in range(n, k):
                own[j] += equations.noise_sqrt[kind][i][j]
            for j in range(q):
                own[k + j] += equations.input_weights[kind][i][j]
        for i in range(len(noise)):
            own = loadings[equations.observed[i] if i < m else equations.reported[i - m]]
            for j in range(n):
                design[j][i] = own[j]
            for j in range(q):
                input_design[j][i] = own[k + j]
            for j in range(i + 1):
                other, total = loadings[equations.observed[j] if j < m else equations.reported[j - m]], 0.0
                for column in range(n, k):
                    total += own[column] * other[column]
                noise[i][j] = noise[j][i] = total


@in_place_kernel
def kalman_filter(
    spans: Spans,
    steps: Steps,
    model: StateSpace,
    state: Carried,
    peaks: Floats,
    trace: Trace,
    scratch: tuple[Floats, ...],
) -> None:
    """Find p(x_t | y_1:t) in the covariance form. `peaks`, (sequences, m + w), are each variance's largest terms."""
    half, joint, shifts, filtered, precisions, terms, expected = scratch
    n, m, w, observed_as = len(half), len(shifts), len(filtered), model.observed_as
    for s in range(len(spans.starts)):
        mean, cov, peak, steady, source, log_normaliser = state.vector[s], state.matrix[s], peaks[s], False, 0, 0.0
        for t in range(spans.starts[s], spans.stops[s] if spans.failures[s] < 0 else 0):
            kind, values, row = steps.kinds[t], steps.values[t], t if len(trace.means) > 1 else 0
            design = model.design[kind]
            if not (steady and steps.repeats[t]):
                multiply(cov, design, half, False)
                multiply(design, half, joint, True)
                _add_lower(model.noise[kind], joint)
                source, gains = row, trace.gains[row]
                log_normaliser = _cholesky_rows(joint, values, gains, precisions, terms, expected)
                for i in range(m):
                    for j in range(w):
                        shifts[i][j] = gains[i][m + j]
                _add_symmetric(joint, -1.0, shifts, shifts, filtered)

                _sum_terms(model.noise[kind], design, cov, terms, peak)
                sound = True
                for i in range(m):
                    sound = sound and (math.isnan(values[i]) or MOST_CANCELLED * gains[i][i] * gains[i][i] > peak[i])
                for i in range(w):
                    if observed_as[i] >= 0 and precisions[observed_as[i]]:
                        for j in range(w):
                            filtered[i][j] = filtered[j][i] = 0.0
                    elif terms[m + i] != 0:
                        sound = sound and MOST_CANCELLED * filtered[i][i] >= peak[m + i]
                if not sound:
                    spans.failures[s] = t
                    break
                steady = _unchanged(filtered, cov)
                _copy(filtered, cov)

            gains, innovations, means = trace.gains[source], trace.innovations[row], trace.means[row]
            multiply_vector(steps.inputs[t], model.input_design[kind], expected, len(steps.inputs[t]), m + w)
            multiply_vector(mean, design, terms, n, m + w)
            loglik = log_normaliser
            for i in range(m):
                predicted = expected[i] + terms[i]
                for j in range(i):
                    predicted += gains[j][i] * innovations[j]
                innovations[i] = innovation = (values[i] - predicted) * precisions[i] if precisions[i] else 0.0
                loglik -= innovation * innovation / 2
            multiply_vector(innovations, shifts, means, m, w)
            for i in range(w):
                if observed_as[i] >= 0 and precisions[observed_as[i]]:
                    means[i] = values[observed_as[i]]
                else:
                    means[i] += expected[m + i] + terms[m + i]
            for i in range(n):
                mean[i] = means[i]
            _copy(filtered, trace.covs[row])
            trace.logliks[t], trace.sources[row] = OVERFLOW if loglik < OVERFLOW else loglik, source


@in_place_kernel
def sqrt_kalman_filter(
    spans: Spans,
    steps: Steps,
    model: Equations,
    singular: Flags,
    state: Carried,
    rounding: Floats,
    trace: Trace,
    backward: Backward,
    free_rows: Ints,
    work: Workspace,
) -> None:
    """Find p(x_t | y_1:t) in the square-root form, and the smoother's steps if `backward` has room for them.

    `singular`, (kinds, k), flags the variables whose noise lacks full rank. Each sequence has a `rounding` as in
    `Workspace`, and the number of its next free row of `backward`.
    """
    observed, reported, onward, loadings = model.observed, model.reported, work.onward, work.loadings
    n, m, w, k = len(onward), len(observed), len(reported), len(loadings)
    for s in range(len(spans.starts)):
        mean, cov_sqrt, steady, log_normaliser = state.vector[s], state.matrix[s], False, 0.0
        for t in range(spans.starts[s], spans.stops[s]):
            kind, inputs, row = steps.kinds[t], steps.inputs[t], t if len(trace.means) > 1 else 0
            weights, cov = model.weights[kind], trace.covs[row]
            for i in range(m):
                work.values[observed[i]] = steps.values[t][i]
            if steady and steps.repeats[t]:
                _copy(trace.covs[max(0, row - 1)], cov)
            else:
                noise_sqrt, steady, free = model.noise_sqrt[kind], True, free_rows[s]
                log_normaliser = update_cov_sqrt(
                    weights, noise_sqrt, singular[kind], cov_sqrt, reported, SERIES_TOLERANCE, work
                )
                for i in range(w):
                    for j in range(i + 1):
                        residual = _dot(loadings, reported[i], reported[j])
                        cov[i][j] = cov[j][i] = residual + _dot(onward, reported[i], reported[j])
                        if len(backward.G):
                            backward.Sigma[free][i][j] = backward.Sigma[free][j][i] = residual
                for i in range(n):
                    for j in range(n):
                        change = onward[j][reported[i]] - cov_sqrt[i][j]
                        steady = steady and change * change <= _STEADY * _STEADY * cov[i][i]
                        cov_sqrt[i][j] = onward[j][reported[i]]
                if len(backward.G):
                    G, Z, F, D = backward.G[free], backward.Z[free], backward.F[free], backward.D[free]
                    for i in range(n):
                        for j in range(w):
                            G[i][j] = onward[i][reported[j]]
                        for j in range(m):
                            Z[j][i] = work.gains[observed[j]][k + i]
                        for j in range(n):
                            F[j][i] = onward[j][k + i]
                        for j in range(i + 1):
                            D[i][j] = _dot(loadings, k + i, k + j)
                free_rows[s] += 1

            for i in range(n):
                work.mean[i], work.mean[k + i] = mean[i], 0.0
            for i in range(n, k):
                own = model.input_weights[kind][i]
                offset, terms = own[0], 0.0
                for j in range(1, len(inputs)):
                    offset, terms = offset + own[j] * inputs[j], terms + abs(own[j] * inputs[j])
                work.mean[i], work.terms[i] = offset, terms
            load_rounding(rounding[s], work.rounding)
            squares, point_masses = update_mean(weights, singular[kind], work)
            save_rounding(work.rounding, reported, rounding[s])
            for i in range(m):
                trace.innovations[row][i] = work.innovations[observed[i]]
            for i in range(w):
                trace.means[row][i] = work.mean[reported[i]]
            for i in range(n):
                mean[i] = work.mean[reported[i]]
            loglik, trace.sources[row] = log_normaliser - squares / 2, free_rows[s] - 1
            trace.logliks[t] = -math.inf if point_masses < 0 else OVERFLOW if loglik < OVERFLOW else loglik


@in_place_kernel
def rts_smoother(
    spans: Spans,
    steps: Steps,
    model: StateSpace,
    state: Carried,
    trace: Trace,
    backward: Backward,
    sqrt_form: bool,
    scratch: tuple[Floats, ...],
) -> None:
    """Overwrite the filtered moments with those of p(x_t | y_1:T), from the last row of each span to the first.

    The result is that of the RTS recursion, but the gain J_t = Σ_t|t·Aᵀ·Σ_t+1|t⁻¹ is never formed, so a singular
    covariance does no harm. With z_t the standardised innovations, a vector r and a matrix N are carried backwards:

        mean_t += Gᵀ·r,    cov_t = Σ + Gᵀ·N·G,    r ← Zᵀ·z_t + Fᵀ·r,    N ← D + Fᵀ·N·F.

    For the state, Gᵀ·r is RTS's J_t·(μ_t+1|T - μ_t+1|t), and Gᵀ·N·G is its J_t·(Σ_t+1|T - Σ_t+1|t)·J_tᵀ in the
    covariance form. At the last step r = 0, and N = 0 in the covariance form or I in the square-root form.

    In the covariance form (Bryson and Frazier; Durbin and Koopman, Time Series Analysis by State Space Methods, 2012,
    section 4.4, whose N has the other sign), r and N are the gradient and the Hessian of log p(y_t+1:T | y_1:t) in the
    filtered mean. Σ is the filtered covariance and G its first n rows. Z is C·A standardised like the innovations,
    F = A - gain·Z is the closed-loop transition, and D = -Zᵀ·Z.

    In the square-root form, write x_t = μ_t|t + S_t·u_t, where S_t·S_tᵀ is the filtered covariance and u_t is standard
    normal given y_1:t. Then r = E[u_t | y_1:T] and N = Cov[u_t | y_1:T]. The filter saves two regressions: of the
    reported variables on u_t, with coefficients G and residual covariance Σ; and of u_t-1 on z_t and u_t, with
    coefficients Z and F and residual covariance D.
    """
    NG, NF, smoothed, earlier_N, state_gains, one, other = scratch
    n, m, w = len(NG), len(state_gains), len(smoothed)
    for s in range(len(spans.starts)):
        r, N, source, steady = state.vector[s], state.matrix[s], -1, False
        for t in range(spans.stops[s] - 1, spans.starts[s] - 1 if spans.failures[s] < 0 else spans.stops[s], -1):
            own, mean, cov = trace.sources[t] if sqrt_form else 0, trace.means[t], trace.covs[t]
            G, Sigma = (backward.G[own], backward.Sigma[own]) if sqrt_form else (cov[:n], cov)
            Z, F, D = backward.Z[own], backward.F[own], backward.D[own]
            if trace.sources[t] != source:
                source, steady = trace.sources[t], False
                if not sqrt_form:
                    _closed_loop(model.design[steps.kinds[t]], trace.gains[source], state_gains, Z, F, D, one)
            if not steady:
                multiply(N, G, NG, False)
                _add_symmetric(Sigma, 1.0, G, NG, smoothed)
                amplification, sound = 0.0, True
                for i in range(n):
                    amplification += Sigma[i][i] * abs(N[i][i])
                for i in range(0 if sqrt_form else w):
                    sound = sound and amplification * Sigma[i][i] <= MOST_CANCELLED * smoothed[i][i]
                if not sound:
                    spans.failures[s] = t
                    break
                multiply(N, F, NF, False)
                _add_symmetric(D, 1.0, F, NF, earlier_N)
                steady = steps.repeats[t] and _unchanged(earlier_N, N)
                _copy(earlier_N, N)

            multiply_vector(r, G, one, n, w)
            for i in range(w):
                mean[i] += one[i]
            _copy(smoothed, cov)
            multiply_vector(trace.innovations[t], Z, one, m, n)
            multiply_vector(r, F, other, n, n)
            for i in range(n):
                r[i] = one[i] + other[i]


@in_place_kernel
def simulate_steps(steps: Steps, model: Equations, n: int, first: Flags, drawn: Floats, noise: Floats) -> None:
    """Replace the standard normal noise in `drawn`, (T, k), by the variables. Sequences start at the `first` rows."""
    k = len(noise)
    for t in range(len(drawn)):
        kind, inputs, values = steps.kinds[t], steps.inputs[t], drawn[t]
        for i in range(k):
            noise[i] = values[i]
        for i in range(k):
            total = drawn[t - 1][model.reported[i]] if i < n and not first[t] else 0.0
            for j in range(len(inputs)):
                total += model.input_weights[kind][i][j] * inputs[j]
            for j in range(k):
                total += model.noise_sqrt[kind][i][j] * noise[j]
            for j in range(i):
                total += model.weights[kind][i][j] * values[j]
            values[i] = total


@in_place_kernel
def _cholesky_rows(
    joint: Floats, values: Floats, gains: Floats, precisions: Floats, column: Floats, explained: Floats
) -> float:
    """Set `gains` to the first rows of an upper Cholesky factor, and `precisions` to 1 / their diagonal.

    Both are zero for a missing value. Only the lower triangle of `joint` is read. Returns the log of the normalising
    constant of the values' density.
    """
    log_normaliser = 0.0
    for i in range(len(gains)):
        for earlier in range(i):
            column[earlier] = gains[earlier][i]
        multiply_vector(column, gains, explained, i, len(joint))
        variance, precision = joint[i][i] - explained[i], 0.0
        if variance > 0 and not math.isnan(values[i]):
            precision = 1 / math.sqrt(variance)
            log_normaliser -= math.log(variance) / 2 + LOG_SQRT_2PI
        precisions[i], own = precision, gains[i]
        for j in range(len(joint)):
            own[j] = (joint[j][i] - explained[j]) * precision if j >= i else 0.0
    return log_normaliser


@in_place_kernel
def _sum_terms(noise: Floats, design: Floats, cov: Floats, terms: Floats, peaks: Floats) -> None:
    """Find the size of the terms that each predicted variance was summed from, and raise the `peaks` to them."""
    for i in range(len(terms)):
        terms[i] = noise[i][i]
    for j in range(len(cov)):
        row, variance = design[j], cov[j][j]
        for i in range(len(terms)):
            terms[i] += row[i] * row[i] * variance
    for i in range(len(terms)):
        peaks[i] = max(peaks[i], terms[i])


@in_place_kernel
def _closed_loop(
    design: Floats, gains: Floats, state_gains: Floats, Z: Floats, F: Floats, D: Floats, column: Floats
) -> None:
    """Find the whitened observation matrix Z, F = transition - gain · Z, and the lower triangle of D = -Zᵀ·Z."""
    m, n = len(Z), len(F)
    for i in range(m):
        precision, own = 1 / gains[i][i] if gains[i][i] else 0.0, Z[i]
        for earlier in range(i):
            column[earlier] = gains[earlier][i]
        multiply_vector(column, Z, own, i, n)
        for j in range(n):
            own[j], state_gains[i][j] = (design[j][i] - own[j]) * precision, gains[i][m + j]
    multiply(state_gains, Z, F, False)
    multiply(Z, Z, D, True)
    for i in range(n):
        for j in range(n):
            F[i][j] = design[j][m + i] - F[i][j]
        for j in range(i + 1):
            D[i][j] = -D[i][j]


@in_place_kernel
def _add_symmetric(base: Floats, sign: float, left: Floats, right: Floats, out: Floats) -> None:
    """out = the lower right corner of `base` + sign · leftᵀ · right.

    The result is mirrored, since an unstable transition would let any asymmetry of rounding grow.
    """
    multiply(left, right, out, True)
    corner = len(base) - len(out)
    for i in range(len(out)):
        row, base_row = out[i], base[corner + i]
        for j in range(i + 1):
            row[j] = out[j][i] = base_row[corner + j] + sign * row[j]


@in_place_kernel
def _add_lower(source: Floats, out: Floats) -> None:
    for i in range(len(out)):
        row, source_row = out[i], source[i]
        for j in range(i + 1):
            row[j] += source_row[j]


@in_place_kernel
def _dot(loadings: Floats, i: int, j: int) -> float:
    total = 0.0
    for column in range(len(loadings)):
        total += loadings[column][i] * loadings[column][j]
    return total


@in_place_kernel
def _unchanged(new: Floats, old: Floats) -> bool:
    for i in range(len(old)):
        for j in range(i + 1):
            if not abs(new[i][j] - old[i][j]) <= _STEADY * math.sqrt(abs(old[i][i])) * math.sqrt(abs(old[j][j])):
                return False
    return True


@in_place_kernel
def _copy(source: Floats, out: Floats) -> None:
    """Copy the upper left corner."""
    for i in range(len(out)):
        row, source_row = out[i], source[i]
        for j in range(len(row)):
            row[j] = source_row[j]
