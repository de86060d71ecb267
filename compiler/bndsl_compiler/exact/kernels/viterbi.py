"""The Viterbi algorithm, on logarithms, with the same schedule and tables as `forward_backward`."""

from __future__ import annotations

import math

from bndsl_compiler.exact.kernels.compilation import in_place_kernel
from bndsl_compiler.exact.kernels.forward_backward import Schedule, Tables, outweighs
from bndsl_compiler.ir.parameters import Floats, Ints


@in_place_kernel
def viterbi(schedule: Schedule, tables: Tables, scores: Floats, origins: Ints, pointers: Ints) -> int:
    """Fill the back pointers (steps, states) with the best previous state, and return the best last state.

    `scores` (2, cells) holds the log and the number of densities of the best path to each cell. Its first columns are
    those of the states before the first step, and then after the last. `origins` (cells,) is scratch space.
    """
    (products, sources, states), (transitions, emissions, places) = schedule, tables
    logs, densities, best = scores[0], scores[1], 0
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
        for state in range(states):
            logs[state] -= peak  # so that the scores keep their digits in a long series
    return best


@in_place_kernel
def follow(pointers: Ints, path: Ints, backwards: bool) -> None:
    """Fill `path` (steps + 1,) from its first or last state. Each row of `pointers` maps a state to the next one."""
    for count in range(len(pointers)):
        step = len(pointers) - 1 - count if backwards else count
        path[step + 1 - backwards] = pointers[step][path[step + backwards]]
