"""An upper bound on every completion of a partial strategy: what the decisions could earn if they saw more."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.decisions.diagram import Diagram
from bndsl_compiler.exact.decisions.factors import Factor, Scope, cells, union
from bndsl_compiler.ir.parameters import Flags, Floats

_ROUNDING = 1e-14


class _Operation(NamedTuple):
    """Add some tables, then average over a chance variable or maximise over a decision."""

    operands: tuple[tuple[int, tuple[int, ...]], ...]  # each table's number, and the shape that aligns it
    axis: int
    chances: Floats | None  # of the variable, given the others; None for a decision


class Relaxation:
    """Variable elimination from the last decision to the first, each maximised over whatever is still in play.

    Before that, it sums out all that it can within `window` cells, so a wider window gives a tighter bound.
    A *slot* is one action in one situation of one decision. Where each situation allows one action, the bound is exact.
    Chances do not depend on the slots, so they are worked out here, once.
    """

    def __init__(self, diagram: Diagram, window: int) -> None:
        self._diagram = diagram
        self.decisions = sorted(diagram.decisions, reverse=True)
        self.starts = np.cumsum([0, *(np.prod(diagram.policy_shape(v)) for v in self.decisions)])
        self._scopes = [(*diagram.decisions[v], v) for v in self.decisions] + [u.scope for u in diagram.utilities]
        self._chances = dict(enumerate(diagram.chances.values()))
        self._chances_of = _index((number, factor.scope) for number, factor in self._chances.items())
        self._tables_of = _index(enumerate(self._scopes))
        self._operations: list[_Operation] = []
        self.cells = self.widest = 1
        self._remaining = set(diagram.chances)
        effects = _by_last_cause(diagram)
        first_observer = {v: decision for decision in self.decisions for v in diagram.decisions[decision]}
        for decision in self.decisions:
            self._average_all(effects[decision])
            while unseen := [
                v for v in self._clique(decision) if v in self._remaining and first_observer.get(v, math.inf) > decision
            ]:
                if (cheapest := min(map(self._cost, unseen)))[0] > window:
                    break
                self._average(-cheapest[1])
            self._maximise(decision)
        self._average_all(self._remaining)

    @property
    def calls(self) -> int:
        return sum(len(operation.operands) + 2 for operation in self._operations)

    def bounds(self, allowed: Flags) -> Floats:
        """From the slots that each partial strategy allows, (slots, strategies)."""
        penalties = np.where(allowed, 0.0, -np.inf)
        tables = dict(enumerate(np.split(penalties, self.starts[1:-1])))
        tables |= {len(tables) + i: utility.values for i, utility in enumerate(self._diagram.utilities)}
        for number, (operands, axis, chances) in enumerate(self._operations, len(tables)):
            total = reduce(np.add, (tables.pop(operand).reshape(shape) for operand, shape in operands))
            tables[number] = total.max(axis) if chances is None else (total * chances).sum(axis)
        return sum((table.reshape(-1) for table in tables.values()), np.zeros(allowed.shape[1]))

    def _clique(self, variable: int) -> Scope:
        chances = (self._chances[number].scope for number in self._chances_of[variable])
        return union([*chances, *(self._scopes[number] for number in self._tables_of[variable])])

    def _cost(self, variable: int) -> tuple[int, int]:
        """Its table's cells; in a tie, the later variable goes first."""
        return cells(self._clique(variable), self._diagram.sizes), -variable

    def _average_all(self, variables: set[int]) -> None:
        pending = variables & self._remaining
        queue = sorted(map(self._cost, pending))
        while pending:
            cost = heappop(queue)
            if (variable := -cost[1]) in pending and cost == self._cost(variable):
                neighbours = self._clique(variable)
                pending.remove(variable)
                self._average(variable)
                for neighbour in pending.intersection(neighbours):
                    heappush(queue, self._cost(neighbour))

    def _average(self, variable: int) -> None:
        self._remaining.remove(variable)
        clique = self._clique(variable)
        scope, joint = self._take_chances(variable)
        margin = joint.sum(axis=scope.index(variable), keepdims=True)
        self._put_chance(variable, scope, margin)
        if self._tables_of[variable]:
            conditional = np.divide(joint, margin, out=np.zeros(joint.shape), where=margin > 0)
            self._record(variable, clique, Factor(scope, conditional).spread(clique)[..., None])

    def _maximise(self, decision: int) -> None:
        if self._chances_of[decision]:
            # Its effects are summed out, so these chances vary with it only where some other chance is 0.
            scope, joint = self._take_chances(decision)
            self._put_chance(decision, scope, joint.max(axis=scope.index(decision), keepdims=True))
        self._record(decision, self._clique(decision), None)

    def _take_chances(self, variable: int) -> Factor:
        numbers = sorted(self._chances_of[variable])
        factors = [self._chances[number] for number in numbers]
        scope = union([[variable], *(factor.scope for factor in factors)])
        self._diagram.require_room(self._clique(variable), 8)
        for number, factor in zip(numbers, factors, strict=True):
            for v in factor.scope:
                self._chances_of[v].remove(number)
        ones = np.ones([self._diagram.sizes[v] for v in scope])
        return Factor(scope, reduce(np.multiply, (factor.spread(scope) for factor in factors), ones))

    def _put_chance(self, variable: int, scope: Scope, values: Floats) -> None:
        """Only ratios of chances are ever used, so it is scaled against underflow."""
        values = values.squeeze(scope.index(variable)) / values.max()
        factor = Factor(tuple(v for v in scope if v != variable), values).narrowed(_ROUNDING)
        for v in factor.scope:
            self._chances_of[v].add(len(self._chances))
        self._chances[len(self._chances)] = factor

    def _record(self, variable: int, clique: Scope, chances: Floats | None) -> None:
        sizes, operands = self._diagram.sizes, []
        self._diagram.require_room(clique, 8)
        for number in sorted(self._tables_of[variable]):
            scope = self._scopes[number]
            operands.append((number, (*(sizes[v] if v in scope else 1 for v in clique), -1)))
            for v in scope:
                self._tables_of[v].remove(number)
        self._operations.append(_Operation(tuple(operands), clique.index(variable), chances))
        self._scopes.append(tuple(v for v in clique if v != variable))
        for v in self._scopes[-1]:
            self._tables_of[v].add(len(self._scopes) - 1)
        self.cells += cells(clique, sizes) * (len(operands) + 1)
        self.widest = max(self.widest, cells(clique, sizes))


def _by_last_cause(diagram: Diagram) -> dict[int, set[int]]:
    """The variables, grouped by the last decision among their ancestors."""
    last: dict[int, int] = {}
    groups: dict[int, set[int]] = defaultdict(set)
    for v in sorted(diagram.parents):
        last[v] = v if v in diagram.decisions else max((last[parent] for parent in diagram.parents[v]), default=-1)
        groups[last[v]].add(v)
    return groups


def _index(scopes: Iterable[tuple[int, Scope]]) -> dict[int, set[int]]:
    """For each variable, the numbers of the scopes that hold it."""
    index: dict[int, set[int]] = defaultdict(set)
    for number, scope in scopes:
        for variable in scope:
            index[variable].add(number)
    return index
