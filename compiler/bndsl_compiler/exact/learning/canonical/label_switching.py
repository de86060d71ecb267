"""Resolves label switching and the signs of hidden Gaussians, so that no seed or start changes the fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import permutations

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import (
    Move,
    permutation,
    reanchored,
    sign_flip,
    state_axes,
)
from bndsl_compiler.exact.learning.canonical.sort_keys import SortKey, loadings, sort_keys
from bndsl_compiler.exact.learning.canonical.symmetries import MAX_ENUMERATED_STATES, Symmetries, transposition
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.initialise.starts import never_observed
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.nonlinear.structure import skeleton
from bndsl_compiler.exact.learning.notes import open_signs
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Ints, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import listing


class Labelling:
    """Orders exchangeable states and chooses free signs. The results are `point` and `notes`.

    Where there are expressions, `model` has them, and the objective is that of its `skeleton`.
    """

    def __init__(self, objective: Objective, sample: Rows, point: Point, model: Network | None = None) -> None:
        network, supplied = model or objective.maximiser.network, objective.supplied
        self.point, self._objective, self._sample, self._model = point, objective, sample, model
        self.notes: list[Note] = []
        hidden = [v.name for v in never_observed(network, sample) if v.name not in sample.likelihoods]
        self._symmetries = Symmetries(network, hidden, (supplied, blank(network, supplied)))
        self._network = self._symmetries.network
        for variable in self._symmetries.continuous:
            self._choose_signs(variable)
        for group in self._symmetries.groups:
            self._order_states(group)

    @property
    def _plain(self) -> Network:
        return skeleton(self._network, self.point.parameters) if self._model else self._network

    def _choose_signs(self, variable: Variable) -> None:
        chosen, values = {}, self.point.parameters
        for component, label in enumerate(variable.labels):
            equivalent = self._equivalent(sign_flip(self._network, variable.name, component), values)
            if not equivalent:
                continue
            if first := next(loadings(self._plain, values, self.point.statistics, variable.name, component), None):
                chosen[label], values = first[0], values if first[1] > 0 else equivalent
        if chosen and (values is self.point.parameters or self._accept(values)):
            self.notes.append(open_signs(variable.name, chosen))

    def _order_states(self, group: list[Variable]) -> None:
        network, names, lead = self._network, frozenset(v.name for v in group), group[0]
        if len(set(signatures := self._symmetries.signatures(group))) == lead.size:
            return

        def permuted(order: Ints) -> Parameters | None:
            if (signatures[order] != signatures).any():
                return None
            return self._equivalent(permutation(network, names, order), self.point.parameters)

        values, statistics = self.point.parameters, self.point.statistics
        declared = [
            SortKey(name, np.argsort(np.argsort(values[name].reshape(-1, lead.size).mean(axis=0))).astype(float))
            for name, parameter in network.parameters.items()
            if parameter.ordered and len(parameter.axes) - 1 in state_axes(parameter, names)
        ]
        found = (
            key for variable in group for key in sort_keys(self._plain, values, statistics, self._sample, variable)
        )
        if not (keys := declared or [key for key in found if key.ranks.any()]):
            return
        ranks = np.argsort(np.lexsort([key.ranks for key in reversed(keys)]))
        order, classes = _best_order(ranks, lambda order: permuted(order) is not None)
        if not classes:
            return
        if (order != np.arange(lead.size)).any():
            equivalent = permuted(order)
            if not (equivalent and self._accept(equivalent)):
                return
        title = listing([v.name for v in group if not v.auxiliary] or [lead.name])
        for states in () if declared else classes:
            labels = [(lead.states or ())[state] for state in states]
            which = "the states" if len(states) == lead.size else f"the states {listing(labels)}"
            deciding = next((key for key in keys if np.ptp(key.ranks[states])), keys[0])
            rising = (np.diff(ranks[order[states]]) > 0).all()
            how = "in rising order" if rising else "as nearly as the model allows in rising order"
            text = (
                f"Nothing in the model tells {which} of {title} apart, so their names were assigned "
                f"{how} of {deciding.title}."
            )
            self.notes.append(Note(text, variables=tuple(v.name for v in group if not v.auxiliary)))

    def _equivalent(self, moves: list[Move] | None, before: Parameters) -> Parameters | None:
        """Return the moved values, or None if a constraint, a supplied value or a prior breaks the symmetry."""
        if (values := self._symmetries.apply(moves, before)) is None:
            return None
        same_prior = math.isclose(log_prior(self._network, values), log_prior(self._network, before), abs_tol=1e-9)
        return values if same_prior else None

    def _accept(self, equivalent: Parameters) -> bool:
        """Adopt the values if an E step confirms the objective. A row outside the sample may observe the variable."""
        objective, values = (
            self._objective,
            with_derived(self._network.parameters, reanchored(self._network, equivalent)),
        )
        if self._model:
            objective = replace(objective, maximiser=Maximiser(skeleton(self._model, values), values))
        point = Point(objective, values)
        before, after = self.point.statistics.objective, point.statistics.objective
        if same := math.isclose(after, before, rel_tol=1e-8, abs_tol=1e-6):
            self.point = point
        return same


def _best_order(ranks: Ints, allowed: Callable[[Ints], bool]) -> tuple[Ints, list[list[int]]]:
    """Return the allowed permutation that puts the lowest ranks first, and the classes of exchangeable states."""
    states = np.arange(len(ranks))

    classes: list[list[int]] = []
    for state in states.tolist():
        if (own := next((own for own in classes if allowed(transposition(len(ranks), own[0], state))), None)) is None:
            classes.append([state])
        else:
            own.append(state)
    order = states.copy()
    for own in classes:
        order[own] = sorted(own, key=ranks.__getitem__)
    if len(classes) > 1 and 2 < len(states) <= MAX_ENUMERATED_STATES:
        orders = np.array([order for order in map(np.array, permutations(states)) if allowed(order)])
        order = min(orders, key=lambda order: ranks[order].tolist())
        classes = [list(own) for own in dict.fromkeys(tuple(np.unique(places).tolist()) for places in orders.T)]
    return order, [own for own in classes if len(own) > 1]
