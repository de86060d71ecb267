"""Posterior probabilities of discrete states, by variable elimination over the generated model's densities.

Draws cannot tell 9e-6 from 9e-5, nor prove that some states are the most probable. Sums can.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.elimination_order import elimination_order
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.tables import block_tables, log_table, node_tables
from bndsl_compiler.sampling.summation.elimination import UNIT, Elimination, Scope, Table, product, require_room, union
from bndsl_compiler.sampling.unchecked import Unchecked

_CHEAP_CELLS, _MOST_CELLS = 2**21, 2**28  # of one elimination, and of all those for one question
_UNRESOLVED = -1e11  # a log weight whose rounding error would show in a probability


class Summation:
    """Sums over the states of these variables, and of all the discrete ones upstream of them or of the evidence."""

    def __init__(self, problem: QueryProblem, names: Iterable[str]) -> None:
        self.problem, self.nodes = problem, problem.upstream(names)
        self.sizes = {name: variable.size for name, variable in problem.network.variables.items()}
        self.failure = ""  # why `marginals` left a scope out

    def marginals(self, scopes: Collection[Scope]) -> dict[Scope, Floats]:
        """Return the posterior table of each scope, flattened, as far as that is affordable."""
        found: dict[Scope, Floats] = {(): np.ones(1)}
        wanted, budget = [scope for scope in dict.fromkeys(scopes) if scope], _MOST_CELLS
        try:
            jobs = sorted(self._split(wanted, self._plan(wanted)), key=lambda job: job[1].cells) if wanted else []
            for part, plan in jobs:
                report_progress("summing", len(found) / (1 + len(wanted)))
                _require_affordable(plan.cells, budget)
                budget -= plan.cells
                found |= self._run(part, plan)
        except Unchecked as failure:
            self.failure = str(failure)
        return found

    def probability(self, states: Mapping[str, int]) -> float:
        """Return the posterior probability that the variables have these states."""
        if any(self.problem.observed.get(name, state) != state for name, state in states.items()):
            return 0.0
        tables = [_sliced(table, states) for table in self._tables(states)]
        return math.exp(self._eliminated(tables) - self._log_total)

    def greatest_probability(self, names: Collection[str]) -> float:
        """Return the posterior probability of the most probable states of these variables."""
        return math.exp(self._eliminated(self._tables(names), names) - self._log_total)

    @property
    def error(self) -> float:
        """The relative rounding error of those two probabilities, which grows as the evidence moves far out."""
        return 1e-14 * abs(self._log_total)

    @cached_property
    def _factors(self) -> tuple[dict[str, Table], list[Table]]:
        nodes = node_tables(self.problem, self.nodes - self.problem.gaussians.keys())
        blocks = block_tables(self.problem, list(nodes.values()))
        # The evidence may be so far out that a constant would swamp the other logarithms.
        upstream = self.problem.upstream()
        weighing = [*(table for name, table in nodes.items() if name in upstream), *blocks]
        rest = {name: table for name, table in nodes.items() if name not in upstream}
        return rest, [table._replace(logs=table.logs - table.logs.max()) for table in weighing]

    def _tables(self, names: Iterable[str]) -> list[Table]:
        """Return the tables that matter to these variables. The others sum to 1."""
        (rest, weighing), needed = self._factors, self.problem.upstream(names)
        return [*weighing, *(table for name, table in rest.items() if name in needed)]

    @cached_property
    def _log_total(self) -> float:
        return _resolved(self._eliminated(self._tables(())))

    def _plan(self, scopes: Sequence[Scope]) -> Elimination:
        return Elimination([*scopes, *(table.scope for table in self._tables(union(scopes)))], self.sizes)

    def _split(self, scopes: Sequence[Scope], plan: Elimination) -> Iterator[tuple[Sequence[Scope], Elimination]]:
        """Halve the scopes for as long as that saves work, since each half needs only its own ancestors."""
        if len(scopes) > 1 and plan.cells > _CHEAP_CELLS:
            halves = [(half, self._plan(half)) for half in (scopes[: len(scopes) // 2], scopes[len(scopes) // 2 :])]
            if sum(own.cells for _, own in halves) < plan.cells or plan.cells > _MOST_CELLS // 4:
                for half in halves:
                    yield from self._split(*half)
                return
        yield scopes, plan

    def _run(self, scopes: Sequence[Scope], plan: Elimination) -> dict[Scope, Floats]:
        wanted = [self._possible_states(scope) for scope in scopes]
        total, others = plan.run([*wanted, *self._tables(union(scopes))], range(len(wanted)))
        _resolved(total.logs[0])
        logs = (table.logs + others[number].logs for number, table in enumerate(wanted))
        return {scope: _normalised(own.ravel()) for scope, own in zip(scopes, logs, strict=True)}

    def _possible_states(self, scope: Scope) -> Table:
        """Return a table of ones, with zeros where an observed variable has another state."""
        probs = np.zeros([self.sizes[name] for name in scope])
        probs[tuple(self.problem.observed.get(name, slice(None)) for name in scope)] = 1
        return log_table(scope, np.log(probs))

    def _eliminated(self, tables: Sequence[Table], maximised: Collection[str] = ()) -> float:
        """Sum out the other variables, then maximise over these, by bucket elimination. Return the logarithm."""
        order = elimination_order([table.scope for table in tables], self.sizes, last=maximised)
        _require_affordable(sum(order.values()), _MOST_CELLS)
        positions = {name: position for position, name in enumerate(order)}
        buckets = [UNIT] * (len(order) + 1)

        def add(table: Table) -> None:
            at = min(map(positions.__getitem__, table.scope), default=-1)
            scope = tuple(sorted(union([buckets[at].scope, table.scope]), key=positions.__getitem__))
            buckets[at] = product(buckets[at], table, scope)

        for table in tables:
            add(table)
        for at, name in enumerate(order):
            (_, *rest), (logs,), _ = buckets[at]
            add(log_table(tuple(rest), (np.maximum if name in maximised else np.logaddexp).reduce(logs)))
        return float(buckets[-1].logs[0])


def _sliced(table: Table, states: Mapping[str, int]) -> Table:
    index = tuple(states.get(name, slice(None)) for name in table.scope)
    return log_table(tuple(name for name in table.scope if name not in states), table.logs[0][index])


def _normalised(logs: Floats) -> Floats:
    probs = np.exp(logs - logs.max())
    return probs / probs.sum()


def _resolved(log_total: float) -> float:
    if not log_total > _UNRESOLVED:
        raise Unchecked("sums lose their precision on evidence so far from the model's means")
    return log_total


def _require_affordable(cells: int, budget: int) -> None:
    if cells > budget:
        raise Unchecked("summing over NumPyro's densities would take too long")
    require_room(cells)
