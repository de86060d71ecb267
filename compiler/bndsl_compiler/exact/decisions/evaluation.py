"""The expected utility of a strategy, and of each option in each situation, on a junction tree."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce

import numpy as np

from bndsl_compiler.exact.decisions.diagram import Diagram
from bndsl_compiler.exact.decisions.effort import Effort
from bndsl_compiler.exact.decisions.factors import Factor, Scope, cells, union
from bndsl_compiler.exact.static.elimination import eliminate
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.parameters import Floats

_ROOT = -1
_COPIES = 16  # of the largest table, at the peak


class Evaluation:
    """Only the messages towards one node are kept, and that node moves: a sweep over all decisions costs one pass.

    A table's last axis holds the first terms of the series of p·exp(u): p, p·u and perhaps p·u²/2.
    Such series multiply as chances multiply and utilities add, with no division.
    """

    def __init__(self, diagram: Diagram, policies: Mapping[int, Floats], effort: Effort, terms: int = 2) -> None:
        self._diagram, self._effort, self._terms = diagram, effort, terms
        self.policies = dict(policies)
        families = [(*parents, v) for v, parents in diagram.parents.items()]
        scopes = families + [utility.scope for utility in diagram.utilities]
        steps = eliminate(scopes, diagram.sizes, (), memory_limit() // (8 * _COPIES)).steps
        steps = [(v, near) for v, near in steps if v in diagram.parents]
        self._cliques = {v: union([near, [v]]) for v, near in steps} | {_ROOT: ()}
        diagram.require_room(max(self._cliques.values(), key=lambda scope: cells(scope, diagram.sizes)), _COPIES)
        self._turns = {v: turn for turn, (v, _) in enumerate(steps)}
        self._above = {v: self._home(near) for v, near in steps}
        self._neighbours: dict[int, list[int]] = defaultdict(list)
        for node, above in self._above.items():
            self._neighbours[node].append(above)
            self._neighbours[above].append(node)
        self._tables: dict[int, list[Factor]] = defaultdict(list)
        for chance in diagram.chances.values():
            self._tables[self._home(chance.scope)].append(self._chance_series(chance))
        for scope, values in diagram.utilities:
            series = np.stack([values**k / math.factorial(k) for k in range(terms)], axis=-1)
            self._tables[self._home(scope)].append(Factor(scope, series))
        self._decisions: dict[int, list[int]] = defaultdict(list)
        for decision, sees in diagram.decisions.items():
            self._decisions[self._home((*sees, decision))].append(decision)
        self._messages: dict[tuple[int, int], Factor] = {}
        for node, _ in steps:
            self._send(node, self._above[node])
        self._focus = _ROOT

    def moments(self) -> Floats:
        """E[U^k] / k! for each of the series' terms."""
        return self._gather(self._focus, ())

    def options(self, decision: int) -> tuple[Floats, Floats]:
        """The chance of each situation, and the expected total after each action in it: NaN if it cannot arise."""
        family = (*self._diagram.decisions[decision], decision)
        self._move(self._home(family))
        series = np.broadcast_to(
            self._gather(self._focus, family, without=decision), (*self._diagram.policy_shape(decision), self._terms)
        )
        chances = series[..., 0]
        return chances[..., 0], np.divide(
            series[..., 1], chances, out=np.full(chances.shape, np.nan), where=chances > 0
        )

    def adopt(self, decision: int, policy: Floats) -> None:
        self._move(self._home((*self._diagram.decisions[decision], decision)))
        self.policies[decision] = policy

    def _home(self, scope: Iterable[int]) -> int:
        return min(scope, key=self._turns.__getitem__, default=_ROOT)

    def _move(self, target: int) -> None:
        descent = []
        while self._focus != target:
            if self._turns.get(self._focus, math.inf) < self._turns.get(target, math.inf):
                self._send(self._focus, self._above[self._focus])
                self._focus = self._above[self._focus]
            else:
                descent.append(target)
                target = self._above[target]
        for node in reversed(descent):
            self._send(self._focus, node)
            self._focus = node

    def _send(self, sender: int, receiver: int) -> None:
        shared = tuple(v for v in self._cliques[sender] if v in self._cliques[receiver])
        self._messages[sender, receiver] = Factor(shared, self._gather(sender, shared, receiver=receiver))

    def _gather(self, node: int, keep: Scope, receiver: int | None = None, without: int | None = None) -> Floats:
        """The product of all that the node knows, but for one message or one policy, summed down to `keep`."""
        clique, sees = self._cliques[node], self._diagram.decisions
        factors = [self._messages[other, node] for other in self._neighbours[node] if other != receiver]
        factors += self._tables[node]
        factors += [
            self._chance_series(Factor((*sees[v], v), self.policies[v])) for v in self._decisions[node] if v != without
        ]
        one = np.eye(1, self._terms).reshape((1,) * len(clique) + (self._terms,))
        product = reduce(_multiply, (factor.spread(clique) for factor in factors), one)
        self._effort.spend(5 * len(factors) + 3, 4 * len(factors) * product.size)
        return product.sum(axis=tuple(axis for axis, v in enumerate(clique) if v not in keep))

    def _chance_series(self, chance: Factor) -> Factor:
        return Factor(chance.scope, chance.values[..., None] * np.eye(1, self._terms)[0])


def _multiply(one: Floats, other: Floats) -> Floats:
    product = one[..., :1] * other
    for k in range(1, one.shape[-1]):
        product[..., k:] += one[..., k : k + 1] * other[..., :-k]
    return product
