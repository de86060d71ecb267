"""Detection of symmetric starting values, which treat two hidden states or components alike and trap EM at a saddle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.learning.m_step.maximiser import Maximum
from bndsl_compiler.ir.network import Case, Network, Variable, case_terms, parameter_uses
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_grammar.diagnostics import Error, error, listing

_TOLERANCE = 1e-8  # in standard errors

# A parameter that depends on a state or component: its name, and the axis that runs over those, if any.
Piece = tuple[str, int | None]


def check_symmetry(
    network: Network, supplied: Parameters, hidden: Sequence[Variable], after_two_steps: Callable[[], Maximum]
) -> None:
    """Refuse a start whose child parameters are symmetric in a hidden variable, and remain so after two EM steps."""
    children = defaultdict(list)
    for node, cases in network.nodes.items():
        for parent in set(network.parents[node]) - {node}:
            children[parent].append(cases)
    for variable in hidden:
        find = _state_pieces if variable.discrete else _component_pieces
        pieces = [
            [piece for cases in children[variable.name] for piece in find(cases, variable, number)]
            for number in range(variable.size)
        ]
        if variable.discrete:  # a parameter that all the states share cannot distinguish them
            common = set.intersection(*({piece for piece in own if piece[1] is None} for own in pieces))
            pieces = [[piece for piece in own if piece not in common] for own in pieces]
        for first, second in _symmetric_pairs(supplied, pieces, variable):
            both = pieces[first] + ([] if second is None else pieces[second])
            names = [name for name in dict.fromkeys(name for name, _ in both) if _can_differ(network, name, variable)]
            if names and _still_symmetric(after_two_steps(), pieces, first, second):
                raise _symmetry_error(network, variable, names, first, second)


def _state_pieces(cases: Sequence[Case], variable: Variable, state: int) -> Iterator[Piece]:
    guarded = any(condition.ref.name == variable.name for case in cases for condition in case.guard)
    settled = set()  # the steps at which an earlier case always applies in this state
    for case in cases:
        own = [condition for condition in case.guard if condition.ref.name == variable.name]
        if case.steps not in settled and all(state in condition.states for condition in own):
            for name, indexes in parameter_uses(case):
                axes = [axis for axis, ref in enumerate(indexes) if ref.name == variable.name]
                yield from ((name, axis) for axis in axes)
                if guarded and not axes:
                    yield name, None
            if len(own) == len(case.guard):
                settled.add(case.steps)


def _component_pieces(cases: Sequence[Case], variable: Variable, component: int) -> Iterator[Piece]:
    for term in (term for case in cases for term in case_terms(case)):
        if term.parent and term.parent.name == variable.name and term.parent.component in (None, component):
            yield term.coefficient or "", -1 if variable.components and term.parent.component is None else None


def _entries(values: Parameters, pieces: Sequence[Sequence[Piece]], number: int) -> Floats:
    """Return one state's entries as a vector, with NaN for a piece that `values` lacks, such as a bare term."""
    parts = (
        np.nan if name not in values else values[name] if axis is None else values[name].take(number, axis)
        for name, axis in pieces[number]
    )
    return np.concatenate([np.zeros(0), *map(np.ravel, parts)]) + 0.0


def _symmetric_pairs(
    supplied: Parameters, pieces: Sequence[Sequence[Piece]], variable: Variable
) -> Iterator[tuple[int, int | None]]:
    """Yield the pairs that start equal. A component whose weights are 0 equals its own negative, shown as None."""
    first_with: dict[bytes, int] = {}
    for number in range(variable.size):
        if not np.isnan(entries := _entries(supplied, pieces, number)).any():
            if not variable.discrete and not entries.any():
                yield number, None
            elif (earlier := first_with.setdefault(entries.tobytes(), number)) != number:
                yield earlier, number


def _can_differ(network: Network, name: str, variable: Variable) -> bool:
    parameter = network.parameters[name]
    return parameter.any_free and not (parameter.tied and variable.discrete)


def _still_symmetric(maximum: Maximum, pieces: Sequence[Sequence[Piece]], first: int, second: int | None) -> bool:
    values = maximum.parameters
    gaps = _entries(values, pieces, first) - (0 if second is None else _entries(values, pieces, second))
    precision = {name: maximum.precision.get(name, np.zeros_like(values[name])) for name, _ in pieces[first]}
    scales = _entries(precision, pieces, first)
    return bool(scales.any() and (np.abs(gaps) * scales).max() < _TOLERANCE)


def _symmetry_error(
    network: Network, variable: Variable, names: Sequence[str], first: int, second: int | None
) -> Error:
    labels = variable.states or variable.labels
    symmetry = f"0 for `{labels[first]}`"
    if second is not None:
        symmetry = f"the same for {listing([labels[first], labels[second]])} of `{variable.name}`"
    message = f"the start of {listing(names)} is {symmetry}, and by symmetry EM would never leave it"
    hint = f"Change the value of `{names[0]}`, or give it none, and `learn` starts from the data."
    return error(message, network.parameters[names[0]].span, hint)
