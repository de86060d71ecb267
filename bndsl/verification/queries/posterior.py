"""Draws from the posterior of a question under the NumPyro model, and the probabilities of events given its evidence.

The exact engine's junction tree serves only as a proposal. Its draws are weighted by the NumPyro model's density, and
mixed with others that do not depend on it, so a fault in that engine can slow the sampler but cannot bias it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.exact.static.plan import Plan, plan_inference
from bndsl_compiler.exact.static.relevance import require_inputs
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.sampling.queries.adaptation import adapted_proposal
from bndsl_compiler.sampling.queries.importance import ImportanceSampler, Weights, mean_weight
from bndsl_compiler.sampling.queries.metropolis import Draws, Run, runs
from bndsl_compiler.sampling.queries.problem import QueryProblem, prepare_query
from bndsl_compiler.sampling.queries.proposal import Conditional, Proposal
from bndsl_compiler.sampling.summands import Unchecked
from bndsl_grammar.diagnostics import Error

GROUPS = 16  # of the draws for one event

_MOST_WORK, _WORK_OF_A_CELL = 3e10, 20  # array elements
_MOST_EVENTS = 2**17  # of one table
_FEW_EVENTS = 64  # tables of up to this many share one junction tree
_CELLS_AT_ONCE = 2**23
_LEAST_DRAWS = 2048  # of all events together


def posterior_draws(
    network: Network, parameters: Parameters, question: Question, rng: np.random.Generator, draws: int | None = None
) -> Iterator[Draws]:
    """Yield independent chains of equally weighted draws of the targets' variables, and then the same twice as long.

    The network is static or unrolled, and each chain first keeps `draws`. Nothing is yielded if sampling fails.
    """
    problem = checked_query(network, parameters, question)
    with suppress(Unchecked):
        sampler = ImportanceSampler(problem, exact_proposal(problem) or adapted_proposal(problem, rng))
        yield from (run.draws for run in runs(sampler, rng, draws))


def checked_query(network: Network, parameters: Parameters, question: Question) -> QueryProblem:
    """Prepare a question for the sampler. Raise an error if it lacks an input or a policy."""
    problem = prepare_query(network, parameters, question)
    pattern = pattern_of_rows(problem.network, _rows(problem, {}, 1))
    require_inputs(problem.network, set(problem.network.variables), pattern)
    return problem


def exact_proposal(problem: QueryProblem) -> Proposal | None:
    """Return the exact posterior of the states upstream of the evidence, or None if the exact engine has none."""
    rows = _rows(problem, {}, 1)
    try:
        proposal = _proposal(_plan(problem, rows), problem.parameters, rows)
    except Error:
        return None
    return proposal if proposal.usable.all() else None


@dataclass(frozen=True, eq=False)
class Events:
    """A table of events, each of which gives a state to some discrete variables, and `MISSING_STATE` to the others."""

    states: Mapping[str, Ints]
    count: int

    @classmethod
    def joined(cls, parts: Sequence[Events]) -> Events:
        count, end = sum(part.count for part in parts), 0
        states = {name: np.full(count, MISSING_STATE) for part in parts for name in part.states}
        for part in parts:
            span = slice(end, end := end + part.count)
            for name, column in part.states.items():
                states[name][span] = column
        return cls(states, count)


class EventSampler:
    """Estimates each event's probability as the ratio of two evidences, with and without it.

    Each event has a proposal of its own, so the error is relative however rare the event is.
    """

    def __init__(self, problem: QueryProblem, tables: Sequence[Events]) -> None:
        """Take on as many of the tables as are affordable."""
        self.problem, self.jobs = problem, list[tuple[list[Events], Events, Plan]]()
        self.certain = [table for table in tables if not table.states]
        tables = [table for table in tables if table.states and table.count <= _MOST_EVENTS]
        small, budget = [table for table in tables if table.count <= _FEW_EVENTS], _MOST_WORK
        for parts in filter(None, [small, *([table] for table in tables if table.count > _FEW_EVENTS)]):
            events = Events.joined(parts)
            with suppress(Error):
                plan = _plan(problem, _rows(problem, events.states, events.count))
                sampling = ImportanceSampler(problem, Proposal(), events.states).work(GROUPS * events.count)
                if (work := sampling + _WORK_OF_A_CELL * plan.cells * events.count) <= budget:
                    self.jobs.append((parts, events, plan))
                    budget -= work

    def probabilities(self, run: Run, rng: np.random.Generator, effort: int = 1) -> dict[Events, Floats]:
        """Return the estimates of independent groups, of shape (`GROUPS`, events). `run` gives the evidence."""
        found = {table: np.ones((GROUPS, table.count)) for table in self.certain}
        for parts, events, plan in self.jobs:
            length = effort * -(-_LEAST_DRAWS // (GROUPS * events.count))
            step, columns = max(1, _CELLS_AT_ONCE // plan.cells), []
            for start in range(0, events.count, step):
                report_progress("weighing rare events", start / events.count)
                states = {name: column[start : start + step] for name, column in events.states.items()}
                columns.append(self._estimates(plan, states, min(step, events.count - start), length, run, rng))
            ends = np.cumsum([part.count for part in parts])
            found |= zip(parts, np.hsplit(np.hstack(columns), ends), strict=False)
        return found

    def _estimates(
        self, plan: Plan, states: Mapping[str, Ints], count: int, length: int, run: Run, rng: np.random.Generator
    ) -> Floats:
        proposal = _proposal(plan, self.problem.parameters, _rows(self.problem, states, count))
        batches = ImportanceSampler(self.problem, proposal, states).batches(
            np.tile(np.arange(count), GROUPS * length), rng
        )
        weights = Weights.joined(batch.weights for batch in batches)
        mean = mean_weight(Weights(*(array.reshape(GROUPS, length, count) for array in weights)))
        probs = np.exp(np.minimum(mean.log - run.log_evidence.mean(), 1)) * (1 + mean.errors)
        return np.where(mean.rank == run.rank, probs, mean.rank < run.rank)


def _rows(problem: QueryProblem, states: Mapping[str, Ints], count: int) -> Rows:
    """Return a row for each event, with the evidence."""
    evidence = {name: np.repeat(value[..., None], count, axis=-1) for name, value in problem.observed.items()}
    soft = {name: np.repeat(weights[:, None], count, axis=-1) for name, weights in problem.likelihoods.items()}
    return Rows(count, {**states, **evidence}, likelihoods=soft)


def _plan(problem: QueryProblem, rows: Rows) -> Plan:
    return plan_inference(problem.network, pattern_of_rows(problem.network, rows), rows=rows.count)


def _proposal(plan: Plan, parameters: Parameters, rows: Rows) -> Proposal:
    """Read each clique's table, after the collect pass, as the distribution of its own variables given the others."""
    collected, tables = Inference(plan, parameters, rows, placed=False).collect(), []
    for clique, potential in zip(collected.tree.cliques, collected.potentials, strict=False):
        sizes = list(zip(clique.scope, clique.shape, strict=True))
        own, given = dict(sizes[: clique.eliminated]), dict(sizes[clique.eliminated :])
        tables.append(Conditional(own, given, potential.reshape(math.prod(own.values()), -1, potential.shape[-1])))
    return Proposal(tables[::-1], np.broadcast_to(collected.log_total > -np.inf, rows.count))
