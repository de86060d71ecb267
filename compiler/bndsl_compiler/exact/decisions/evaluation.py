"""Evaluate a strategy by message passing on a junction tree, in the expectation semiring."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce

import numpy as np

from bndsl_compiler.exact.decisions.budget import Budget
from bndsl_compiler.exact.decisions.limid import Limid
from bndsl_compiler.exact.decisions.potentials import Potential, Scope, cells, union
from bndsl_compiler.exact.static.elimination import eliminate
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.parameters import Floats

_ROOT = -1
_COPIES = 16  # at the peak, memory holds this many copies of the largest potential


class Evaluation:
    """The expected utility of a strategy, and of each action in each situation.

    Only the messages towards one clique are kept, and that clique moves, so a sweep over all decisions costs one pass.
    A potential's last axis holds the first terms of the Taylor series of p·exp(u): p, p·u and perhaps p·u²/2.
    When such series are multiplied, probabilities multiply and utilities add, with no division.
    """

    def __init__(self, diagram: Limid, policies: Mapping[int, Floats], budget: Budget, terms: int = 2) -> None:
        self.diagram, self._budget, self._terms = diagram, budget, terms
        self.policies, self._one = dict(policies), np.eye(terms)[0]
        families = [(*parents, v) for v, parents in diagram.parents.items()]
        scopes = families + [utility.scope for utility in diagram.utilities]
        steps = eliminate(scopes, diagram.sizes, (), memory_limit() // (8 * _COPIES)).steps
        steps = [(v, separator) for v, separator in steps if v in diagram.parents]
        self._cliques = {v: union([separator, [v]]) for v, separator in steps} | {_ROOT: ()}
        diagram.require_room(max(self._cliques.values(), key=lambda scope: cells(scope, diagram.sizes)), _COPIES)
        self._ranks = {v: rank for rank, (v, _) in enumerate(steps)}
        self._parent_cliques = {v: self._home(separator) for v, separator in steps}
        self._neighbours: dict[int, list[int]] = defaultdict(list)
        for node, parent in self._parent_cliques.items():
            self._neighbours[node].append(parent)
            self._neighbours[parent].append(node)
        self._tables: dict[int, list[Potential]] = defaultdict(list)
        for cpt in diagram.cpts.values():
            self._tables[self._home(cpt.scope)].append(self._probability_series(cpt))
        for scope, values in diagram.utilities:
            series = np.stack([values**k / math.factorial(k) for k in range(terms)], axis=-1)
            self._tables[self._home(scope)].append(Potential(scope, series))
        self._decisions: dict[int, list[int]] = defaultdict(list)
        for decision, sees in diagram.decisions.items():
            self._decisions[self._home((*sees, decision))].append(decision)
        self._messages: dict[tuple[int, int], Potential] = {}
        for node, _ in steps:
            self._send(node, self._parent_cliques[node])
        self._focus = _ROOT

    def moments(self) -> Floats:
        """Return E[U^k] / k! for each term k of the series."""
        return self._gather(self._focus, ())

    def options(self, decision: int) -> tuple[Floats, Floats]:
        """Return each situation's probability, and each action's expected utility there (NaN at probability 0)."""
        family = (*self.diagram.decisions[decision], decision)
        self._move(self._home(family))
        series = np.broadcast_to(
            self._gather(self._focus, family, without=decision), (*self.diagram.policy_shape(decision), self._terms)
        )
        probs = series[..., 0]
        return probs[..., 0], np.divide(series[..., 1], probs, out=np.full(probs.shape, np.nan), where=probs > 0)

    def adopt(self, decision: int, policy: Floats) -> None:
        """Replace one decision's policy."""
        self._move(self._home((*self.diagram.decisions[decision], decision)))
        self.policies[decision] = policy

    def _home(self, scope: Iterable[int]) -> int:
        return min(scope, key=self._ranks.__getitem__, default=_ROOT)

    def _move(self, target: int) -> None:
        """Send the messages along the path from the current root to `target`, which becomes the root."""
        descent = []
        while self._focus != target:
            if self._ranks.get(self._focus, math.inf) < self._ranks.get(target, math.inf):
                self._send(self._focus, self._parent_cliques[self._focus])
                self._focus = self._parent_cliques[self._focus]
            else:
                descent.append(target)
                target = self._parent_cliques[target]
        for node in reversed(descent):
            self._send(self._focus, node)
            self._focus = node

    def _send(self, sender: int, receiver: int) -> None:
        shared = tuple(v for v in self._cliques[sender] if v in self._cliques[receiver])
        self._messages[sender, receiver] = Potential(shared, self._gather(sender, shared, receiver=receiver))

    def _gather(self, node: int, keep: Scope, receiver: int | None = None, without: int | None = None) -> Floats:
        """Multiply a clique's potentials and messages, except one message or policy, and marginalise onto `keep`."""
        clique, sees = self._cliques[node], self.diagram.decisions
        factors = [self._messages[other, node] for other in self._neighbours[node] if other != receiver]
        factors += self._tables[node]
        factors += [
            self._probability_series(Potential((*sees[v], v), self.policies[v]))
            for v in self._decisions[node]
            if v != without
        ]
        product = reduce(_multiply, (factor.spread(clique) for factor in factors or [Potential((), self._one)]))
        self._budget.spend(5 * len(factors) + 3, 4 * len(factors) * product.size)
        return product.sum(axis=tuple(axis for axis, v in enumerate(clique) if v not in keep))

    def _probability_series(self, cpt: Potential) -> Potential:
        return Potential(cpt.scope, cpt.values[..., None] * self._one)


def _multiply(one: Floats, other: Floats) -> Floats:
    product = one[..., :1] * other
    for k in range(1, one.shape[-1]):
        product[..., k:] += one[..., k : k + 1] * other[..., :-k]
    return product
