"""The Viterbi algorithm, on logarithms, with the same schedule and tables as `forward_backward`."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.kernels.compilation import in_place_kernel, kernel
from bndsl_compiler.exact.kernels.forward_backward import Probabilities, Schedule, densities_at, outweighs
from bndsl_compiler.ir.parameters import Floats, Ints


@kernel
def viterbi(
    schedule: Schedule, transitions: Probabilities, emissions: Probabilities, scores: Floats, pointers: Ints
) -> int:
    """Fill the back pointers (steps, states) with the best previous state, and return the best last state.

    `scores` (2, states) holds the log and the number of densities of the best path to each state. It is updated.
    """
    products, sources, offsets, states = schedule
    columns, best = len(emissions.logs) // states, 0
    logs, densities, origins = np.empty(len(sources)), np.empty(len(sources)), np.empty(len(sources), np.int64)
    for step in range(len(offsets)):
        for state in range(states):
            logs[state], densities[state], origins[state] = scores[0][state], scores[1][state], state
        read, write = 0, states
        for product in range(len(products)):
            matrix = offsets[step][products[product][0]] + products[product][1]
            inputs, outputs = products[product][2], products[product][3]
            for j in range(outputs):
                top, fewest, winner = -math.inf, 0.0, sources[read]
                for i in range(inputs):
                    source, entry = sources[read + i], matrix + i * outputs + j
                    log = logs[source] + transitions.logs[entry]
                    count = densities[source] + densities_at(transitions, entry)
                    if outweighs(log, count, top, fewest):
                        top, fewest, winner = log, count, source
                logs[write + j], densities[write + j], origins[write + j] = top, fewest, origins[winner]
            read, write = read + inputs, write + outputs
        for state in range(states):
            source, entry = sources[read + state], offsets[step][-1] + state * columns
            scores[0][state] = logs[source] + emissions.logs[entry]
            scores[1][state] = densities[source] + densities_at(emissions, entry)
            pointers[step][state] = origins[source]
            if not state or outweighs(scores[0][state], scores[1][state], scores[0][best], scores[1][best]):
                best = state
        peak = scores[0][best]
        for state in range(states):
            scores[0][state] -= peak  # so that the scores keep their digits in a long series
    return best


@in_place_kernel
def follow(pointers: Ints, path: Ints, backwards: bool) -> None:
    """Fill `path` (steps + 1,) from its first or last state. Each row of `pointers` maps a state to the next one."""
    for count in range(len(pointers)):
        step = len(pointers) - 1 - count if backwards else count
        path[step + 1 - backwards] = pointers[step][path[step + backwards]]
