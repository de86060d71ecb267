"""The junction tree algorithm for one row at a time, over only the cells that agree with the row's observed states.

Every table and message is an operand of one clique, and lies in one flat array. An operand's cell is found from the
states by its strides. A clique's own message is its first operand; then come its tables, its children's messages, and
the marginals that it gives.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.kernels.compilation import in_place_kernel, kernel
from bndsl_compiler.ir.parameters import Floats, Ints

Indexes = NDArray[np.uint32]  # unsigned, which spares compiled code a test for a negative index at each look-up

_TINY = 1e-250  # a smaller product might go on to underflow


class Cliques(NamedTuple):
    """The cliques come children first. An array of starts has one more entry, for the end."""

    sizes: Indexes  # (variables,)
    axis_starts: Indexes  # of each clique, in the next array
    axes: Indexes  # variables: those that it eliminates, then its separator
    eliminated: Indexes
    cell_starts: Indexes  # of each clique's potential
    operand_starts: Indexes  # (cliques · 3 + 1,): its message and tables, its children, its marginals
    offsets: Indexes  # (operands,): of the first cell, among the values or for a marginal among the results
    place_starts: Indexes  # of each operand, in `Work.places`
    senders: Indexes  # (operands,): a message's clique, or a marginal's variable
    stride_starts: Indexes  # of each operand, in the next array
    axis_strides: Indexes  # along each axis of its clique
    term_starts: Indexes  # of each operand, in the next two arrays
    variables: Indexes  # its own variables, with those that every row observes
    strides: Indexes


class Work(NamedTuple):
    values: Floats  # the tables, then the messages; on the way back, a message becomes its separator's belief
    # The next two hold, from the start of each clique or operand, an entry for each cell that agrees with the row.
    potentials: Floats  # of the eliminated variables given the separator
    places: Indexes  # of the operand's cell
    states: Indexes  # (variables,), with 0 for a missing one
    free: Indexes  # the axes of one clique whose variables are missing
    counts: Indexes  # (cliques,): the cells that agree with the row
    runs: Indexes  # (cliques,): how many of those share the states of the separator


@kernel
def propagate(tree: Cliques, work: Work, cells: Ints, marginals: Floats, logliks: Floats) -> bool:
    """Fill `marginals`, (states · rows,), from `cells`, (rows · variables,). Return False if it would underflow."""
    width, rows = len(tree.sizes), len(logliks)
    for row in range(rows):
        for variable in range(width):
            work.states[variable] = max(cells[row * width + variable], 0)
        loglik, scale = 0.0, 1.0
        for clique in range(len(tree.eliminated)):
            total = _collect(tree, work, cells, row * width, clique)
            if total < 0:
                return False
            if total == 0:
                loglik = -math.inf
                break
            if total < 1e-100 or scale < 1e-100:
                loglik, scale = loglik + math.log(scale), 1.0
            scale *= total
        logliks[row] = loglik + math.log(scale)
        if len(marginals) and loglik > -math.inf:
            for clique in range(len(tree.eliminated) - 1, -1, -1):
                _distribute(tree, work, cells, row * width, clique, marginals, row, rows)
    return True


@in_place_kernel
def _collect(tree: Cliques, work: Work, cells: Ints, first: int, clique: int) -> float:
    """Send the clique's message, scaled to a sum of 1. Return the scale, or -1 if a product is too small.

    Where all of a separator is observed, its message is just 1, and is left out.
    """
    free, run, count = _free_axes(tree, work, cells, first, clique)
    work.counts[clique], work.runs[clique] = count, run
    start = tree.cell_starts[clique]
    own, children = tree.operand_starts[3 * clique], tree.operand_starts[3 * clique + 1]
    potentials, values, places, least = work.potentials, work.values, work.places, 1.0
    for cell in range(count):
        potentials[start + cell] = 1.0
    for operand in range(own + 1, tree.operand_starts[3 * clique + 2]):
        if operand < children or work.counts[tree.senders[operand]] > work.runs[tree.senders[operand]]:
            at, smallest = _find_places(tree, work, clique, operand, free), 1.0
            for cell in range(count):
                value = values[places[at + cell]]
                potentials[start + cell] *= value
                smallest = min(smallest, value if value > 0 else 1.0)
            least *= smallest
    total = 0.0
    for cell in range(count):
        total += potentials[start + cell]
    if least < _TINY:
        return -1.0
    if total == 0:
        return 0.0
    if count > run:
        at = _find_places(tree, work, clique, own, free)
        for head in range(0, count, run):
            part = 0.0
            for cell in range(start + head, start + head + run):
                part += potentials[cell]
            values[places[at + head]], inverse = part / total, 1 / part if part else 0.0
            for cell in range(start + head, start + head + run):
                potentials[cell] *= inverse
    else:
        for cell in range(count):
            potentials[start + cell] /= total
    for operand in range(tree.operand_starts[3 * clique + 2], tree.operand_starts[3 * clique + 3]):
        if cells[first + tree.senders[operand]] < 0:
            _find_places(tree, work, clique, operand, free)
    return total


@in_place_kernel
def _distribute(
    tree: Cliques, work: Work, cells: Ints, first: int, clique: int, marginals: Floats, row: int, rows: int
) -> None:
    potentials, values, places = work.potentials, work.values, work.places
    start, count = tree.cell_starts[clique], work.counts[clique]
    if count > work.runs[clique]:
        at = tree.place_starts[tree.operand_starts[3 * clique]]
        for cell in range(count):
            potentials[start + cell] *= values[places[at + cell]]
    for operand in range(tree.operand_starts[3 * clique + 1], tree.operand_starts[3 * clique + 2]):
        if work.counts[tree.senders[operand]] > work.runs[tree.senders[operand]]:
            at = tree.place_starts[operand]
            for cell in range(count):
                values[places[at + cell]] = 0.0
            for cell in range(count):
                values[places[at + cell]] += potentials[start + cell]
    for operand in range(tree.operand_starts[3 * clique + 2], tree.operand_starts[3 * clique + 3]):
        state, at = cells[first + tree.senders[operand]], tree.place_starts[operand]
        if state >= 0:
            marginals[(tree.offsets[operand] + state) * rows + row] = 1.0
        else:
            for cell in range(count):
                marginals[places[at + cell] * rows + row] += potentials[start + cell]


@in_place_kernel
def _free_axes(tree: Cliques, work: Work, cells: Ints, first: int, clique: int) -> tuple[int, int, int]:
    """List the missing axes. Return their number, and the cells of the eliminated ones and of all."""
    start, free, run, count = tree.axis_starts[clique], 0, 1, 1
    for axis in range(tree.axis_starts[clique + 1] - start):
        if cells[first + tree.axes[start + axis]] < 0:
            work.free[free], free, count = axis, free + 1, count * tree.sizes[tree.axes[start + axis]]
            run = count if axis < tree.eliminated[clique] else run
    return free, run, count


@in_place_kernel
def _find_places(tree: Cliques, work: Work, clique: int, operand: int, free: int) -> int:
    """Fill in an operand's places, and return where they start. The first free axis varies fastest."""
    places, at, place, count = work.places, tree.place_starts[operand], tree.offsets[operand], 1
    for term in range(tree.term_starts[operand], tree.term_starts[operand + 1]):
        place += tree.strides[term] * work.states[tree.variables[term]]
    places[at] = place
    for number in range(free):
        axis = work.free[number]
        stride = tree.axis_strides[tree.stride_starts[operand] + axis]
        longer = count * tree.sizes[tree.axes[tree.axis_starts[clique] + axis]]
        for cell in range(at + count, at + longer):
            places[cell] = places[cell - count] + stride
        count = longer
    return at
