"""Given starts that EM can never leave, since they treat two hidden states or components alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.learning.maximisation import Maximum
from bndsl_compiler.ir.network import Bernoulli, Case, Gaussian, Network, Ref, Table, Variable, case_terms
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_grammar.diagnostics import error, listing

_ALIKE = 1e-8  # standard errors


def check_symmetry(
    network: Network, given: Parameters, hidden: Sequence[Variable], after_two_steps: Callable[[], Maximum]
) -> None:
    """Refuse where all that the children learn of a hidden variable starts alike, and is still alike two steps on."""
    if not hidden:
        return
    uses: dict[str, dict[tuple[str, int | None], None]] = {variable.name: {} for variable in hidden}
    for node, cases in network.nodes.items():
        for ref, name, axis in (use for case in cases for use in _uses(network, case)):
            if ref.name in uses and ref.name != node:
                uses[ref.name][name, axis] = None
    for variable in hidden:
        axes = uses[variable.name]
        learned = {name: p for name, _ in axes if name and (p := network.parameters[name]).free.any()}
        names = [name for name, parameter in learned.items() if not (parameter.tied and variable.discrete)]
        if not names or any(not name for name, _ in axes):
            continue
        for first, second in _alike(_slices(given, axes, variable), variable):
            maximum = after_two_steps()
            values = _slices(maximum.parameters, axes, variable)
            precision = {name: maximum.precision.get(name, np.zeros_like(given[name])) for name, _ in axes}
            scales = _slices(precision, axes, variable)
            if scales[first].any() and (np.abs(values[first] - values[second]) * scales[first]).max() < _ALIKE:
                labels = variable.states or variable.labels
                alike = f"the same for {listing([labels[first], labels[second]])} of" if second >= 0 else "0 for"
                which = variable.name if second >= 0 else labels[first]
                message = f"the start of {listing(names)} is {alike} `{which}`, and by symmetry EM would never leave it"
                hint = f"Give `{names[0]}` values that differ, or give it none, and `learn` starts from the data."
                raise error(message, learned[names[0]].span, hint)


def _uses(network: Network, case: Case) -> Iterator[tuple[Ref, str, int | None]]:
    """Each parent, with a parameter and its axis that runs over the parent; no name where something else tells."""
    yield from ((condition.ref, "", None) for condition in case.guard)
    indexed = [(term.coefficient or "", term.indexes) for term in case_terms(case)]
    match case.distribution:
        case Table(name, indexes) | Bernoulli(name, indexes):
            indexed.append((name, indexes))
        case Gaussian(noise=noise):
            indexed.append((noise.parameter, noise.indexes))
    yield from ((ref, name, axis) for name, indexes in indexed for axis, ref in enumerate(indexes))
    for term in case_terms(case):
        if term.parent:
            whole = term.coefficient and term.parent.component is None
            vector = network.variables[term.parent.name].components
            yield term.parent, str(term.coefficient) if whole else "", -1 if vector else None


def _slices(parameters: Parameters, axes: dict[tuple[str, int | None], None], variable: Variable) -> Floats:
    """A row for each state or component, of all the entries that belong to it; then a row of zeros."""
    parts = [parameters[name] if axis is None else np.moveaxis(parameters[name], axis, 0) for name, axis in axes]
    rows = np.concatenate([part.reshape(variable.size, -1) for part in parts], axis=1)
    return np.concatenate([rows, np.zeros_like(rows[:1])])


def _alike(slices: Floats, variable: Variable) -> Iterator[tuple[int, int]]:
    """Pairs of equal rows. A continuous parent with weights of 0 is alike to its own negative."""
    seen = {} if variable.discrete else {slices[-1].tobytes(): -1}
    for number, row in enumerate(slices[:-1] + 0.0):
        if not np.isnan(row).any() and (earlier := seen.setdefault(row.tobytes(), number)) != number:
            yield (earlier, number) if earlier >= 0 else (number, -1)
