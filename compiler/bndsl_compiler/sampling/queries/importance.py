"""Importance sampling: draws from a proposal, weighted by the density of the generated model.

The ancestors of the evidence are proposed in one run of the model, with provisional values for the Gaussian nodes.
Those that read the states are then conditioned given them. A last run weighs the draw, and samples the remaining
nodes forwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.sampling.evaluation import log_probability, numeric_value, of_states, probabilities
from bndsl_compiler.sampling.queries.conditioning import (
    BATCH_NUMBERS,
    Block,
    condition_noise,
    conditioning_work,
    find_blocks,
)
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.proposal import INFORMED_SHARE, Proposal, draw_states

IMPOSSIBLE_RANK = 2**32

_TOTAL_FLOOR = 0.05  # shared among the states that are proposed, so that a rare cause is found
_SOFTMAX_FLOOR = 0.03  # for each state of a softmax node, since the evidence may move its parents far
_LARGEST_BATCH = 2**14
_WORK_OF_A_STATE, _WORK_OF_A_COMPONENT = 30, 60  # in array elements, for each draw


class ImportanceWeights(NamedTuple):
    ranks: Ints  # the number of densities, plus `IMPOSSIBLE_RANK` for each contradiction; a lower one always outweighs
    logs: Floats  # of the model's density over the proposal's
    controls: Floats  # the informed proposal's density over the whole proposal's, whose mean is known to be 1

    @classmethod
    def joined(cls, parts: Iterable[ImportanceWeights]) -> ImportanceWeights:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class ImportanceSampler:
    problem: QueryProblem
    proposal: Proposal

    @cached_property
    def upstream(self) -> set[str]:
        """The nodes that are proposed or observed. The others cannot affect the weights."""
        return self.problem.upstream()

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = find_blocks(self.problem, self.upstream)
        return [block for block in blocks if not self.problem.observed.keys().isdisjoint(block.spans)]

    @cached_property
    def numeric(self) -> dict[str, int]:
        """The numeric nodes upstream that need noise, with their numbers of components."""
        problem = self.problem
        free = {name for name in self.upstream & problem.free.keys() if not problem.is_discrete(name)}
        linked = {name for block in self.blocks if not free.isdisjoint(block.spans) for name in block.spans}
        return {name: problem.network.variables[name].size for name in sorted(free | linked)}

    @cached_property
    def needs_provisional(self) -> bool:
        """Whether the weights depend on the noise, which happens only through softmax nodes and counts."""
        nodes, parents = self.problem.likelihood_nodes & self.upstream, self.problem.network.parents
        unknown = self.numeric.keys() & self.problem.free.keys()
        return any(not unknown.isdisjoint([name, *parents[name]]) for name in nodes)

    @cached_property
    def floor(self) -> float:
        return _TOTAL_FLOOR / max(1, sum(size for name, size in self.problem.free.items() if name in self.upstream))

    @cached_property
    def batch_size(self) -> int:
        variables, parents = self.problem.network.variables, self.problem.network.parents
        widest = max((variables[name].size for name in variables if parents[name]), default=1)
        width = 4 * widest + len(variables) // 4 + sum(self.problem.gaussians.values())
        return int(np.clip(4 * BATCH_NUMBERS // width, 1, _LARGEST_BATCH))

    def work(self, draws: int) -> float:
        """Return roughly how many array elements this many draws take."""
        problem = self.problem
        states = sum(n if problem.network.parents[name] else 2 for name, n in problem.free.items())
        each = _WORK_OF_A_STATE * states + _WORK_OF_A_COMPONENT * sum(problem.gaussians.values())
        batches = -(-draws // self.batch_size)
        return draws * each + batches * conditioning_work(problem, self.blocks, min(draws, self.batch_size))

    def batches(self, draws: int, rng: np.random.Generator) -> Iterator[Batch]:
        for start in range(0, draws, self.batch_size):
            yield Batch(self, min(self.batch_size, draws - start), rng)


class Batch:
    """Weighted draws. `values` has each variable's states, of shape (draws,), or its values, (draws, components)."""

    @np.errstate(all="ignore")
    def __init__(self, sampler: ImportanceSampler, count: int, rng: np.random.Generator) -> None:
        problem, proposal = sampler.problem, sampler.proposal
        self._sampler, self._problem, self._rng = sampler, problem, rng
        self.count, self.values = count, dict(problem.observed)
        self.tilted: dict[str, Floats] = {}  # the probabilities with which `tilts` propose each state
        self._log_model, self._log_informed, self._log_defensive = np.zeros((3, count))
        self._ranks = np.zeros(count, int)
        self._informed = rng.random(count) < INFORMED_SHARE

        self._from_tables: dict[str, Ints] = {}
        for table in proposal.tables:
            self._from_tables |= table.draw(self._from_tables, count, rng)
        self.noise = self._draw_noise()
        self._conditioned = dict(self.noise)
        self._condition([block for block in sampler.blocks if not block.switches])
        if not sampler.upstream.isdisjoint(problem.free.keys() - problem.gaussians.keys()):
            problem.run(self._propose)
        for table in proposal.tables:
            self._log_informed += table.log_probability(self.values)
        self._condition([block for block in sampler.blocks if block.switches])
        problem.run(self._weigh)
        for name, weights in problem.likelihoods.items():
            self._add(np.log(weights[self.values[name]]))

        informed, defensive = np.log([INFORMED_SHARE, 1 - INFORMED_SHARE])
        log_proposal = np.logaddexp(informed + self._log_informed, defensive + self._log_defensive)
        controls = np.exp(self._log_informed - log_proposal)
        self.weights = ImportanceWeights(self._ranks, self._log_model - log_proposal, controls)

    def column(self, name: str) -> Any:
        variable, values = self._problem.network.variables[name], self.values[name]
        if variable.discrete:
            return np.broadcast_to(values, self.count).astype(np.min_scalar_type(-variable.size))
        return np.broadcast_to(values, (self.count, variable.size))

    def _draw_noise(self) -> dict[str, Floats]:
        numeric, steered = self._sampler.numeric, self._sampler.proposal.noise
        noise = self._rng.standard_normal((self.count, sum(numeric.values())))
        if steered:
            noise = np.where(self._informed[:, None], steered.mean + noise @ steered.cov_sqrt.T, noise)
            self._log_informed += steered.log_ratio(noise)
        return dict(zip(numeric, np.hsplit(noise, np.cumsum([*numeric.values()], dtype=int)), strict=False))

    def _propose(self, name: str, distribution: Any) -> Any:
        problem = self._problem
        if name not in problem.free:
            return problem.fixed(name)
        if name in self._sampler.upstream and problem.is_discrete(name):
            self.values[name] = self._propose_states(name, probabilities(distribution))
            return self.values[name]
        if name not in self._sampler.upstream or not self._sampler.needs_provisional:
            return problem.fixed(name)
        values = problem.clamped(name, problem.unshaped(name, numeric_value(distribution, self._conditioned[name])))
        if name not in problem.gaussians:  # a count keeps its value while the Gaussians are conditioned
            self.values[name] = values
            self._log_model -= np.nan_to_num(log_probability(distribution, values[:, 0]), neginf=0)
        return problem.shaped(name, values)

    def _propose_states(self, name: str, probs: Floats) -> Ints:
        problem, uniforms = self._problem, self._rng.random(self.count)
        if name in problem.likelihood_nodes:
            probs = probs + _SOFTMAX_FLOOR
        else:
            probs = probs + self._sampler.floor * (probs > 0)
        defensive = _normalised(probs * problem.likelihoods[name][:, None] if name in problem.likelihoods else probs)
        states = draw_states(defensive, uniforms)
        if name in self._from_tables:
            states = np.where(self._informed, self._from_tables[name], states)
        elif name in (tilts := self._sampler.proposal.tilts):
            self.tilted[name] = _normalised(defensive * tilts[name][:, None])
            states = np.where(self._informed, draw_states(self.tilted[name], uniforms), states)
        logs = np.log(of_states(defensive, states))
        self._log_defensive += logs
        if name not in self._from_tables:
            self._log_informed += np.log(of_states(self.tilted[name], states)) if name in self.tilted else logs
        return states

    def _condition(self, blocks: Sequence[Block]) -> None:
        if blocks:
            problem = self._problem
            switches = {name: problem.shaped(name, self.values[name]) for block in blocks for name in block.switches}
            moved, log_density, densities, misses = condition_noise(problem, blocks, switches, self.noise, self.count)
            self._conditioned |= moved
            self._add(log_density)
            self._ranks += densities + IMPOSSIBLE_RANK * misses

    def _weigh(self, name: str, distribution: Any) -> Any:
        problem = self._problem
        if name in self._sampler.upstream and name not in problem.gaussians:
            self._add(log_probability(distribution, problem.shaped(name, self.values[name])))
        elif problem.is_discrete(name):
            self.values[name] = draw_states(probabilities(distribution), self._rng.random(self.count))
        elif name in problem.free:
            noise = self._conditioned.get(name)
            noise = self._rng.standard_normal((self.count, problem.free[name])) if noise is None else noise
            self.values[name] = problem.clamped(name, problem.unshaped(name, numeric_value(distribution, noise)))
        return problem.shaped(name, self.values[name])

    def _add(self, logs: Floats) -> None:
        possible = logs > -np.inf
        self._log_model += np.where(possible, logs, 0)
        if not possible.all():
            self._ranks += IMPOSSIBLE_RANK * ~possible


def _normalised(weights: Floats) -> Floats:
    """Scale each column to sum to 1. One that is all zero, where the draw is impossible anyway, becomes uniform."""
    totals = weights.sum(axis=0)
    return weights / totals if totals.all() else np.where(totals > 0, weights / totals, 1 / len(weights))
