"""The forward-backward algorithm for an HMM with one transition matrix in each step, on scaled probabilities alone.

With transition matrix A and emission likelihoods b_t, the two passes are (compare Murphy 2012, section 17.4)

    predicted_t = Aᵀ·α_t-1,    α_t ∝ b_t ⊙ predicted_t,    γ_t = α_t ⊙ A·(γ_t+1 / predicted_t+1),

where α_t is the filtered and γ_t the smoothed distribution. No β is computed, and α_t is stored up to a factor,
which cancels. The two-slice marginal is ξ_t[i, j] = α_t[i]·A[i, j]·γ_t+1[j] / predicted_t+1[j].

Dropping a tiny probability does no harm if every state is likely enough at the next step or the one after it, since
the error is then far below rounding. Otherwise the forward pass gives up, and `forward_backward.py` takes over. That
describes the arguments, and takes about three times as long.
"""

from __future__ import annotations

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.exact.kernels.products import add_outer, local_vector, multiply_stored
from bndsl_compiler.ir.parameters import Floats, Ints

LEAST_SUM = 1e-20  # a message is normalised only once its sum is below this, or above its inverse
TINY = 1e-280  # a smaller probability is dropped here, and is held as its logarithm in `forward_backward.py`
_LEAST_LIKELIHOOD = 1e-80  # of a step, relative to that of its best state
_LIKELY = 1e-100  # far above TINY / _LEAST_LIKELIHOOD², to which a dropped probability can grow in two steps
_MOST_UNROLLED = 8  # states


def unrolled(states: int) -> tuple[int, ...]:
    """A tuple's length is part of its type, so numba unrolls the loops over so many states. An empty one fits any."""
    return (0,) * states if states <= _MOST_UNROLLED else ()


@in_place_kernel
def plain_forward(
    size: tuple[int, ...],
    matrices: Floats,
    emissions: Floats,
    places: Ints,
    alphas: Floats,
    predictions: Floats,
    likelihoods: Floats,
    scratch: Floats,
) -> bool:
    """Fill `alphas` (steps + 1, states) from its first row, `predictions`, and p(y_t | y_1:t-1). Return if it could."""
    states, previous, doubtful = len(size) or len(emissions), 1.0, False
    alpha, predicted = local_vector(size, scratch[0]), local_vector(size, scratch[1])
    for state in range(states):
        alpha[state] = alphas[0][state]
    for t in range(len(places)):
        column, total, least = places[t][1], 0.0, 1.0
        multiply_stored(alpha, matrices, places[t][0], predicted, states, states)
        for state in range(states):
            joint = predicted[state] * emissions[state][column]
            alpha[state] = joint if joint >= TINY else 0.0  # arithmetic on subnormal numbers is slow
            total, least = total + joint, min(least, predicted[state])
        if not total > _LEAST_LIKELIHOOD or (doubtful and least < _LIKELY):
            return False
        likelihoods[t], previous, doubtful = total / previous, total, least < _LIKELY
        for state in range(states):
            alphas[t + 1][state], predictions[t][state] = alpha[state], predicted[state]
        if not LEAST_SUM < total < 1 / LEAST_SUM:
            previous = 1.0
            for state in range(states):
                alphas[t + 1][state] = alpha[state] = alpha[state] / total
    return not doubtful


@in_place_kernel
def plain_backward(
    size: tuple[int, ...],
    transposed: Floats,
    places: Ints,
    alphas: Floats,
    predictions: Floats,
    weights: Floats,
    smooth: bool,
    deferred: int,
    marginals: Floats,
    factored: Floats,
    scratch: Floats,
) -> None:
    """Add each step's γ_t to `marginals`, and its ξ_t / A to `factored`, times its weight.

    The sum for the matrix that starts at `deferred` is left to the caller, unless that is -1: `predictions` is
    overwritten so that the sum is alphas[:-1]ᵀ·predictions.
    """
    states, gamma = len(size) or len(marginals), local_vector(size, scratch[0])
    ratios, sums = local_vector(size, scratch[1]), local_vector(size, scratch[2])
    for state in range(states):
        gamma[state] = scratch[0][state]
    for t in range(len(places) - 1, -1, -1):
        predicted, alpha, matrix, column, total = predictions[t], alphas[t], places[t][0], places[t][1], 0.0
        for state in range(0 if smooth else states):
            gamma[state] = alphas[t + 1][state]
        for state in range(states):
            total += gamma[state]
        weight = (weights[t] if len(weights) else 1.0) / total  # so that rounding does not build up over the steps
        for state in range(states):
            marginals[state][column] += weight * gamma[state]
        for state in range(states):
            ratios[state] = gamma[state] * (1 / max(predicted[state], TINY))
        multiply_stored(ratios, transposed, matrix, sums, states, states)
        for state in range(states):
            gamma[state] = alpha[state] * sums[state]
        if matrix != deferred:
            for state in range(states):
                sums[state] = alpha[state] * weight
            add_outer(sums, factored, matrix, ratios, states, states)
        for state in range(states if deferred >= 0 else 0):
            predicted[state] = ratios[state] * weight if matrix == deferred else 0.0
    for state in range(states):
        scratch[0][state] = gamma[state]
