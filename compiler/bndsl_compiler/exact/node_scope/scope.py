"""A node with its parents, and the choice among its cases."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.network import Case, Network, Ref, Term, Variable, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

States = Mapping[Ref, Ints]


@dataclass(frozen=True, slots=True, eq=False)
class NodeScope:
    """A node, with its discrete and continuous parents."""

    network: Network
    variable: Variable
    cases: tuple[Case, ...]
    discrete: tuple[Ref, ...]
    continuous: tuple[Ref, ...]  # one for each component that a term multiplies, inputs too; a scalar's is number 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.network.variables[ref.name].size for ref in self.discrete)

    @property
    def is_likelihood(self) -> bool:
        return any(case.distribution.role is LIKELIHOOD for case in self.cases)

    def grid(self) -> States:
        """Return every combination of the discrete parents' states, as a batch of shape (*shape, rows)."""
        return dict(zip(self.discrete, np.indices((*self.shape, 1), sparse=True), strict=False))

    def states_in(self, reader: Reader) -> States:
        """Return the discrete parents' own states in each of the reader's rows."""
        return {ref: reader.cells(ref) for ref in self.discrete}


def node_scope_of(network: Network, name: str, cases: Sequence[Case] | None = None) -> NodeScope:
    """Return a node's scope. In a dynamic network, pass the `cases` that hold at a step."""
    cases = network.nodes[name] if cases is None else tuple(cases)
    discrete = (ref for case in cases for ref in case_refs(case) if network.variables[ref.name].states is not None)
    continuous = term_columns(network, (term for case in cases for term in case_terms(case)))
    return NodeScope(network, network.variables[name], cases, tuple(dict.fromkeys(discrete)), continuous)


def term_columns(network: Network, terms: Iterable[Term]) -> tuple[Ref, ...]:
    """Return the components that the terms multiply, each once."""
    return tuple(dict.fromkeys(ref for term in terms if term.parent for ref in component_refs(network, term.parent)))


def component_refs(network: Network, ref: Ref) -> tuple[Ref, ...]:
    if ref.component is not None:
        return (ref,)
    return _components(ref.name, ref.lag, ref.step, network.variables[ref.name].size)


@lru_cache(maxsize=2**15)
def _components(name: str, lag: int, step: int | None, size: int) -> tuple[Ref, ...]:
    """Plans look these up often, which is quickest where equal references are the same object."""
    return tuple(Ref(name, lag, step, component) for component in range(size))


def case_numbers(scope: NodeScope, states: States) -> Ints:
    """Return the number of the case that applies, of shape (*batch)."""
    numbers = np.full(1, len(scope.cases) - 1)
    for number in reversed(range(len(scope.cases) - 1)):
        holds = np.ones(1, dtype=bool)
        for condition in scope.cases[number].guard:
            holds = holds & np.isin(states[condition.ref], condition.states)
        numbers = np.where(holds, number, numbers)
    return numbers


def by_case(
    scope: NodeScope,
    states: States,
    needed: Flags | bool,
    of_case: Callable[[Case, Flags | bool], tuple[Floats, ...]],
    own_axes: tuple[int, ...],
) -> tuple[Floats, ...]:
    """Return arrays from the case that applies in each part of the batch, all with as many batch axes as the states."""
    if len(scope.cases) == 1:
        chosen = of_case(scope.cases[0], needed)
    else:
        numbers, chosen = case_numbers(scope, states), ()
        for number, case in enumerate(scope.cases):
            if (applies := numbers == number).any():
                found = of_case(case, applies & needed)
                chosen = tuple(
                    np.where(applies.reshape(applies.shape + (1,) * axes), new, old)
                    for axes, new, old in zip(own_axes, found, chosen or found, strict=True)
                )
    rank = max((np.ndim(states[ref]) for ref in scope.discrete), default=1)
    return tuple(array[(None,) * (rank + axes - array.ndim)] for axes, array in zip(own_axes, chosen, strict=True))


def indexed(values: Floats, indexes: Sequence[Ref], states: States) -> Floats:
    return values[tuple(states[ref] for ref in indexes)] if indexes else values[None]
