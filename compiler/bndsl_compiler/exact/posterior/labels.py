"""Chooses one of the labellings of hidden states, and of the signs of hidden Gaussians, that a posterior repeats."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import Move, permutation, reanchored, sign_flip
from bndsl_compiler.exact.learning.canonical.symmetries import MAX_ENUMERATED_STATES, Symmetries, transposition
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.initialise.starts import never_observed
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.likelihoods import count_of
from bndsl_compiler.exact.posterior.mode import Mode
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameters, entry_label
from bndsl_compiler.ir.rows import Rows

_CLEAR = 4.0  # standard deviations between two states, beyond which one key is as good as another


class _Rule(NamedTuple):
    """These entries of the flattened values rise. For a sign, the entry -1 stands for 0."""

    entries: Ints
    restore: Callable[[Ints], list[Move] | None]  # takes the order in which they now stand


class Labels:
    """The posterior is `count` copies of its part that keeps the rules, which is the part that holds `mode`.

    `rivals` are the relabellings of the mode that are not copies, as where a prior tells the states apart.
    """

    def __init__(self, network: Network, rows: Rows, density: Density, mode: Mode, rng: np.random.Generator) -> None:
        self._network, self._density, self._rules, self.count = network, density, list[_Rule](), 1
        self.rivals, self.notes, self.has_states = list[Parameters](), list[str](), False
        if not (hidden := [v.name for v in never_observed(network, rows) if v.name not in rows.likelihoods]):
            return
        self._mode, self._free = density.space.values(mode.centre), list(density.space.spans)
        self._symmetries = symmetries = Symmetries(network, hidden, [blank(network, self._mode)])
        # A default prior follows the labels that `learn` chose, so it tells nothing apart.
        self._prior = JointPrior(network.parameters, {n: p for n, p in density.space.priors.items() if not p.default})
        self._near = mode.centre + rng.normal(size=(32, len(mode.centre))) @ mode.basis.T
        self.has_states = bool(symmetries.groups)
        for variable in symmetries.continuous:
            for component in range(variable.size):
                self._choose_sign(variable, component)
        for group in symmetries.groups:
            self._choose_order(group)
        density.rule = self._kept if self._rules else None

    @property
    def rising(self) -> tuple[tuple[tuple[str, int], ...], ...]:
        return tuple(tuple(("", 0) if at < 0 else self._owner(at) for at in entries) for entries, _ in self._rules)

    def restored(self, values: Parameters) -> Parameters:
        """Return the copy of some values that keeps the rules."""
        for entries, restore in self._rules:
            if (np.diff(keys := self._flat(values)[0, entries]) < 0).any():
                values = self._moved(restore(np.argsort(keys)), values) or values
        return values

    def _kept(self, sets: Parameters) -> Flags:
        flat = self._flat(sets, count_of(sets))
        return np.logical_and.reduce([(np.diff(flat[:, entries]) >= 0).all(axis=1) for entries, _ in self._rules])

    def _flat(self, values: Parameters, count: int = 1) -> Floats:
        return np.hstack([*(values[name].reshape(count, -1) for name in self._free), np.zeros((count, 1))])

    def _moved(self, moves: list[Move] | None, values: Parameters) -> Parameters | None:
        after = self._symmetries.apply(moves, values)
        return after and with_derived(self._network.parameters, reanchored(self._symmetries.network, after))

    def _image(self, moves: list[Move] | None) -> Floats | None:
        """Return what a symmetry makes of a point near the mode, flattened. Other moves may give a rival."""
        space, before = self._density.space, self._density.space.values(self._near[0])
        if not (after := self._moved(moves, before)):
            return None
        if not any(space.declared[name].ordered and (np.diff(after[name]) < 0).any() for name in self._free):
            sets = {name: np.stack([before[name], after[name]]) for name in before}
            logs = self._prior.log_density(sets) + self._density.likelihood(sets)
            if math.isclose(*logs, rel_tol=1e-9, abs_tol=1e-3 if self._density.likelihood.approximate else 1e-7):
                return self._flat(after)[0]
            self.rivals.append(self._moved(moves, self._mode) or after)
        return None

    def _choose_sign(self, variable: Variable, component: int) -> None:
        if (image := self._image(moves := sign_flip(self._symmetries.network, variable.name, component))) is None:
            return
        near, centre = self._flat(self._density.space.sets(self._near)[0], len(self._near)), self._flat(self._mode)[0]
        if len(flipped := np.flatnonzero((image == -near[0]) & (image != 0))):
            entry = flipped[np.minimum(np.abs(centre / near.std(axis=0)), _CLEAR)[flipped].argmax()]
            self._rules.append(_Rule(np.array([-1, entry] if centre[entry] > 0 else [entry, -1]), lambda _: moves))
            self.count *= 2
            sign, name = "positive" if centre[entry] > 0 else "negative", variable.labels[component]
            self.notes.append(
                f"The sign of {name} is arbitrary, so the posterior is that with {self._label(entry)} {sign}."
            )

    def _choose_order(self, group: list[Variable]) -> None:
        size, signatures = group[0].size, self._symmetries.signatures(group)
        moves = partial(permutation, self._symmetries.network, frozenset(variable.name for variable in group))
        small = size <= MAX_ENUMERATED_STATES
        swaps = [tuple(transposition(size, *pair).tolist()) for pair in combinations(range(size), 2)]
        orders = list(permutations(range(size)))[1:] if small else swaps
        images = {
            order: self._image(moves(np.array(order))) for order in orders if (signatures[[*order]] == signatures).all()
        }

        def swapped(first: int, second: int) -> Floats | None:
            return images.get(tuple(transposition(size, first, second).tolist()))

        firsts = [next((a for a in range(b) if swapped(a, b) is not None), b) for b in range(size)]
        classes = [[state for state in range(size) if firsts[state] == first] for first in set(firsts)]
        found = 1 + sum(image is not None for image in images.values())
        self.count *= found if small else math.prod(math.factorial(len(states)) for states in classes)
        for states in (states for states in classes if len(states) > 1):
            if (entries := max(self._keys(states, swapped), key=lambda key: key[0], default=(0, None))[1]) is not None:
                ranked = np.argsort(self._flat(self._mode)[0, entries])
                self._rules.append(_Rule(entries[ranked], partial(_reordering, moves, size, np.array(states)[ranked])))
                rule = " < ".join(map(self._label, entries[ranked]))
                name = next((variable.name for variable in group if not variable.auxiliary), group[0].written_name)
                self.notes.append(f"Nothing tells the states of {name} apart, so the posterior is that with {rule}.")

    def _keys(self, states: list[int], swapped: Callable[[int, int], Floats | None]) -> Iterator[tuple[float, Ints]]:
        """Yield an entry for each state, with a score. Like `learn`, it prefers coefficients that rise."""
        near, centre = self._flat(self._density.space.sets(self._near)[0], len(self._near)), self._flat(self._mode)[0]
        images = [own for state in states[1:] if (own := swapped(states[0], state)) is not None]
        others = [own for pair in pairwise(states[1:]) if (own := swapped(*pair)) is not None]
        alone = np.logical_and.reduce([images[0] != near[0], *(np.isclose(near[0], own, 1e-12, 0) for own in others)])
        places = {value: place for place, value in enumerate(near[0].tolist())}
        for first in map(int, np.flatnonzero(alone)):
            if -1 not in (entries := np.array([first, *(places.get(image[first], -1) for image in images)])):
                ranked = entries[np.argsort(centre[entries])]
                gap = (np.diff(centre[ranked]) / np.diff(near[:, ranked]).std(axis=0)).min()
                is_coefficient = self._network.parameters[self._owner(first)[0]].kind is Kind.COEFFICIENT
                yield min(gap, _CLEAR) + 2 * (ranked == entries).all() + is_coefficient, entries

    def _owner(self, entry: int) -> tuple[str, int]:
        ends = np.cumsum([0, *(self._mode[name].size for name in self._free)])
        return self._free[number := ends.searchsorted(entry, "right") - 1], entry - ends[number]

    def _label(self, entry: int) -> str:
        name, place = self._owner(entry)
        return entry_label(
            self._network.parameters[name], tuple(map(int, np.unravel_index(place, self._mode[name].shape)))
        )


def _reordering(moves: Callable[[Ints], list[Move] | None], size: int, states: Ints, order: Ints) -> list[Move] | None:
    whole = np.arange(size)
    whole[states] = states[order]
    return moves(whole)
