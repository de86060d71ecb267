"""The Viterbi algorithm, on logarithms, with the same schedule and tables as `forward_backward`."""

from __future__ import annotations

import math

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.exact.kernels.forward_backward import Schedule, Tables, outweighs
from bndsl_compiler.exact.kernels.products import local_vector
from bndsl_compiler.ir.parameters import Floats, Ints


@in_place_kernel
def viterbi(schedule: Schedule, tables: Tables, scores: Floats, origins: Ints, pointers: Ints) -> tuple[int, float]:
    """Fill the back pointers (steps, states) with the best previous state. Return the best last state and its log.

    `scores` (2, cells) holds the log and the number of densities of the best path to each cell. Its first columns are
    those of the states before the first step, and then after the last, relative to the best.
    `origins` (cells,) is scratch space.
    """
    (products, sources, states), (transitions, emissions, places) = schedule, tables
    logs, densities, best, total = scores[0], scores[1], 0, 0.0
    for state in range(states):
        origins[state] = state
    for step in range(len(places)):
        read, write = 0, states
        for number in range(len(products)):
            inputs, outputs = products[number][2], products[number][3]
            matrix = places[step][products[number][0]] + products[number][1]
            for j in range(outputs):
                top, fewest, winner = -math.inf, 0.0, sources[read]
                for i in range(inputs):
                    source, entry = sources[read + i], matrix + i * outputs + j
                    log = logs[source] + transitions.logs[entry]
                    count = densities[source] + (transitions.densities[entry] if len(transitions.densities) else 0.0)
                    if outweighs(log, count, top, fewest):
                        top, fewest, winner = log, count, source
                logs[write + j], densities[write + j], origins[write + j] = top, fewest, origins[winner]
            read, write = read + inputs, write + outputs
        for state in range(states):
            source, column = sources[read + state], places[step][-1]
            logs[state] = logs[source] + emissions.logs[state][column]
            own = emissions.densities[state][column] if len(emissions.densities) else 0.0
            densities[state] = densities[source] + own
            pointers[step][state] = origins[source]
            if not state or outweighs(logs[state], densities[state], logs[best], densities[best]):
                best = state
        peak = logs[best]
        total += peak
        for state in range(states):
            logs[state] -= peak  # so that the scores keep their digits in a long series
    return best, total


@in_place_kernel
def plain_viterbi(
    size: tuple[int, ...], matrices: Floats, emissions: Floats, places: Ints, scores: Floats, pointers: Ints
) -> tuple[int, float]:
    """The same, ten times as fast, for an HMM as in `plain_hmm.py`. `matrices` is (any, states, states).

    `scores` is (3, states), of which the first row holds the logs and the others are scratch space.
    """
    states, total = len(size) or len(emissions), 0.0
    logs, tops, origins = local_vector(size, scores[0]), local_vector(size, scores[1]), local_vector(size, scores[2])
    for j in range(states):
        logs[j] = scores[0][j]
    for t in range(len(places)):
        matrix, column, peak = matrices[places[t][0] // (states * states)], places[t][1], -math.inf
        for j in range(states):
            tops[j], origins[j] = logs[0] + matrix[0][j], 0.0
        for i in range(1, states):
            previous, row = logs[i], matrix[i]
            for j in range(states):  # with no branch, this compiles to vector instructions
                log, top, origin = previous + row[j], tops[j], origins[j]
                tops[j], origins[j] = log if log > top else top, float(i) if log > top else origin
        for j in range(states):
            logs[j], pointers[t][j] = tops[j] + emissions[j][column], int(origins[j])
            peak = max(peak, logs[j])
        total += peak
        for j in range(states):
            logs[j] -= peak
    best = 0
    for j in range(states):
        scores[0][j] = logs[j]
        best = j if logs[j] > scores[0][best] else best
    return best, total


@in_place_kernel
def follow(pointers: Ints, path: Ints, backwards: bool) -> None:
    """Fill `path` (steps + 1,) from its first or last state. Each row of `pointers` maps a state to the next one."""
    for count in range(len(pointers)):
        step = len(pointers) - 1 - count if backwards else count
        path[step + 1 - backwards] = pointers[step][path[step + backwards]]
