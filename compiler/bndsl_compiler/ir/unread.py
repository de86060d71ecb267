"""The entries of indexed parameters that the guards keep every case from reading."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from bndsl_compiler.ir.network import Case, Network, Ref, expression_parameters, parameter_uses
from bndsl_compiler.ir.parameters import Flags

_MOST_COMBINATIONS = 2**20  # of the states that a node's guards test; with more, every case counts as unguarded


@lru_cache(maxsize=8)
def unread_entries(network: Network) -> Mapping[str, Flags]:
    """Flag them, in each parameter that has any: `rate[off]` if `Z = off` has a line of its own without `rate`."""
    declared, read = network.parameters, dict[str, Flags]()
    for cases in network.nodes.values():
        for case, refs, applies in _reach(network, cases):
            for name, indexes in parameter_uses(case):
                shape = declared[name].shape
                flags = np.asarray(applies.any(axis=tuple(axis for axis, ref in enumerate(refs) if ref not in indexes)))
                states = dict(zip(indexes, np.indices(shape, sparse=True), strict=False))
                read[name] = read.get(name, np.False_) | flags[tuple(states[ref] for ref in refs if ref in indexes)]
    terms = [term for utility in network.utilities for term in utility.terms]
    expressions = [*(parameter.formula for parameter in declared.values()), *(term.factor for term in terms)]
    elsewhere = {term.coefficient for term in terms} | {n for own in expressions for n in expression_parameters(own)}
    return {
        name: np.broadcast_to(~flags, declared[name].shape)
        for name, flags in read.items()
        if not (flags.all() or name in elsewhere)
    }


def _reach(network: Network, cases: Sequence[Case]) -> Iterator[tuple[Case, list[Ref], Flags]]:
    """Yield each case with the variables that the guards test, and the combinations of states in which it applies."""
    refs = list(dict.fromkeys(condition.ref for case in cases for condition in case.guard))
    shape = [network.variables[ref.name].size for ref in refs]
    if math.prod(shape) > _MOST_COMBINATIONS:
        yield from ((case, [], np.ones((), dtype=bool)) for case in cases)
        return
    states, taken = dict(zip(refs, np.indices(shape, sparse=True), strict=True)), dict[object, Flags]()
    for case in cases:
        holds, earlier = np.ones(shape, dtype=bool), taken.get((case.steps, case.members), np.False_)
        for condition in case.guard:
            holds &= np.isin(states[condition.ref], condition.states)
        yield case, refs, holds & ~earlier
        taken[case.steps, case.members] = holds | earlier
