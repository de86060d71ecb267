"""Undoing label switching, so that true parameter values can be compared with learned ones entry by entry."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import (
    Move,
    case_uses,
    permutation,
    reanchored,
    sign_flip,
    with_held_logits,
)
from bndsl_compiler.exact.learning.canonical.symmetries import MAX_ENUMERATED_STATES, Symmetries, transposition
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.source import decisions_as_inputs
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints, Kind, Parameters

_MAX_SWAPPED_STATES = 12  # above this size, swaps are tried only where the optimal assignment is not a symmetry


def align(network: Network, truth: Parameters, learned: Parameters) -> Parameters:
    """Return values that define the same distribution of the data as `truth`, and lie nearest to `learned`.

    This is a greedy search over the permutations of hidden states and the signs of hidden Gaussians that the model's
    fixed values allow. The result has its anchored entries at 0, as every learned fit has.
    """
    network = decisions_as_inputs(network)
    hidden = [name for name, variable in network.variables.items() if variable.hidden or variable.auxiliary]
    symmetries = Symmetries(network, hidden, [blank(network, truth)])
    best, improved = _anchored(symmetries.network, truth), True
    free = {name: learned[name] for name, parameter in network.parameters.items() if parameter.any_free}

    def candidates() -> Iterator[list[Move] | None]:
        for variable in symmetries.continuous:
            yield from (sign_flip(symmetries.network, variable.name, k) for k in range(variable.size))
        for group in symmetries.groups:
            names, size = frozenset(v.name for v in group), group[0].size
            if size <= MAX_ENUMERATED_STATES:
                orders = list(map(np.array, permutations(range(size))))
            else:
                orders = [_assignment(symmetries.network, names, size, best, learned)]
                allowed = symmetries.apply(permutation(symmetries.network, names, orders[0]), best) is not None
                if size <= _MAX_SWAPPED_STATES or not allowed:
                    orders += [transposition(size, *pair) for pair in combinations(range(size), 2)]
            yield from (permutation(symmetries.network, names, order) for order in orders)

    def distance(values: Parameters) -> float:
        return sum(float(np.abs(values[name] - value).mean()) / _scale(value) for name, value in free.items())

    least = distance(best)
    while improved:
        improved = False
        for moves in candidates():
            if (values := symmetries.apply(moves, best)) is not None:
                values = reanchored(symmetries.network, values)
                if (found := distance(values)) < least - 1e-9:
                    best, least, improved = values, found, True
    return best


def _scale(value: np.ndarray) -> float:
    return float(np.abs(value).mean()) or 1.0


def _anchored(network: Network, truth: Parameters) -> Parameters:
    """Shift the logits of each softmax, and then the terms of each sum, until the anchored entries are 0."""
    uses = [use for cases in network.nodes.values() for case in cases for use in case_uses(case)]
    values = dict(truth)
    for name in {name for name, _, _ in uses} - {name for name, _, of_states in uses if not of_states}:
        if (parameter := network.parameters[name]).kind is Kind.COEFFICIENT and parameter.anchored is not None:
            held = np.where(parameter.anchored, 0.0, truth[name])
            values[name] = with_held_logits(parameter, truth[name], held)
    return reanchored(network, values)


def _assignment(network: Network, names: frozenset[str], size: int, truth: Parameters, learned: Parameters) -> Ints:
    """Match the states by the Hungarian algorithm, on the parameters that have exactly one axis over them."""
    from scipy.optimize import linear_sum_assignment

    costs = np.zeros((size, size))
    for node, cases in network.nodes.items():
        for name, indexes, of_states in (use for case in cases for use in case_uses(case)):
            users = [ref.name for ref in indexes] + ([node] if of_states else [])
            if len(axes := [axis for axis, user in enumerate(users) if user in names]) == 1:
                ours, theirs = (np.moveaxis(v[name], axes[0], 0).reshape(size, -1) for v in (learned, truth))
                costs += np.abs(ours[:, None] - theirs).mean(axis=-1) / _scale(ours)
    return np.asarray(linear_sum_assignment(costs)[1])
