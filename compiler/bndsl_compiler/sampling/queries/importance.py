"""Importance sampling: draws from a proposal, weighted by the density of the generated model.

The ancestors of the evidence are proposed in one run of the model, each number as a function of standard normal noise.
Gaussian nodes are conditioned as soon as all that they read is known, and have provisional values until then. A last
run weighs the draw, and samples the remaining nodes forwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.evaluation import Threshold, log_probability, numeric_value, of_states, probabilities
from bndsl_compiler.sampling.quantiles import in_range, truncated_value
from bndsl_compiler.sampling.queries.conditioning import (
    BATCH_NUMBERS,
    Block,
    condition_noise,
    conditioning_work,
    find_blocks,
)
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.proposal import INFORMED_SHARE, Proposal, draw_states
from bndsl_compiler.sampling.summands import POINT_MASS

IMPOSSIBLE_RANK = 2**32

_TOTAL_FLOOR = 0.05  # shared among the states that are proposed, so that a rare cause is found
_LINK_FLOOR = 0.03  # for each state of a node under a link, since the evidence may move its parents far
_LARGEST_BATCH = 2**14
_WORK_OF_A_STATE, _WORK_OF_A_COMPONENT, _WORK_OF_A_QUANTILE = 30, 60, 1000  # in array elements, for each draw


class ImportanceWeights(NamedTuple):
    ranks: Ints  # the number of densities, plus `IMPOSSIBLE_RANK` for each contradiction; a lower one always outweighs
    logs: Floats  # of the model's density over the proposal's
    controls: Floats  # the informed proposal's density over the whole proposal's, whose mean is known to be 1
    shortfalls: Floats  # how far the draw is from the ranges that the evidence sets; any is one contradiction

    def at_lowest_rank(self) -> tuple[int, Floats]:
        """Return the lowest rank, and the log weights, with -inf for the draws of any higher one."""
        rank = int(self.ranks.min())
        return rank, np.where(self.ranks == rank, self.logs, -np.inf)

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
    def weighs_noise(self) -> bool:
        """Whether the weights depend on the noise, as they do unless all that is unknown is linear and Gaussian."""
        problem = self.problem
        nodes, unknown = problem.likelihood_nodes & self.upstream, self.numeric.keys() & problem.free.keys()
        read = {other for name in nodes for other in (name, *problem.network.parents[name])}
        return not unknown.isdisjoint([*read, *problem.ranges, *problem.centres])

    @cached_property
    def held(self) -> set[str]:
        """The numbers that keep their proposed values, since Gaussian nodes are conditioned given them."""
        return {name for block in self.blocks for name in block.switches if not self.problem.is_discrete(name)}

    @cached_property
    def pivots(self) -> dict[str, str]:
        """For an observed sum with no noise and no Gaussian term, its last term, which must make up the difference."""
        problem, network, found = self.problem, self.problem.network, {}
        for block in self.blocks:
            name, *others = block.spans
            noises = [problem.parameters.get(case.distribution.noise.parameter, 1) for case in network.nodes[name]]
            if block.switches and not others and block.size == 1 and not any(map(np.any, noises)):
                last = network.variables[max(block.switches, key=list(network.nodes).index)]
                if not (last.discrete or last.is_count):
                    found[last.name] = name
        return found

    @cached_property
    def truncated(self) -> dict[str, Range]:
        """The scalars that are drawn within the range that the evidence sets. Any other may miss its range."""
        conditioned, variables = {name for block in self.blocks for name in block.spans}, self.problem.network.variables
        scalars = (name for name in self.problem.ranges if name not in conditioned and not variables[name].components)
        return {name: self.problem.ranges[name][0] for name in scalars}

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
        each += _WORK_OF_A_QUANTILE * len(problem.network.non_gaussian.keys() & problem.free)
        if noise := self.proposal.noise:
            each += noise.scales.size // 4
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
        self.tilted: dict[str, Floats] = {}  # the probabilities with which each component's `tilts` propose each state
        self._log_model, self._log_defensive, self._shortfalls = np.zeros((3, count))
        self._log_informed = np.log(proposal.shares)[:, None].repeat(count, axis=1)  # (components, draws)
        self._ranks = np.zeros(count, int)
        uniforms = rng.random(count) / INFORMED_SHARE
        self._informed, self._components = uniforms < 1, proposal.shares.cumsum()[:-1].searchsorted(uniforms)

        self._from_tables: dict[str, Ints] = {}
        for table in proposal.tables:
            self._from_tables |= table.draw(self._from_tables, count, rng)
        self.noise = self._draw_noise()
        self._conditioned, self._waiting = dict(self.noise), sampler.blocks
        self._provisional: set[str] = set()  # the nodes whose values will change when the last blocks are conditioned
        self._condition()
        if sampler.held or any(map(problem.is_discrete, sampler.upstream & problem.free.keys())):
            problem.run(self._propose)
        for table in proposal.tables:
            self._log_informed += table.log_probability(self.values)
        self._condition()
        problem.run(self._weigh)
        self._weigh_evidence()

        log_informed = np.logaddexp.reduce(self._log_informed)
        self.responsibilities = np.nan_to_num(np.exp(self._log_informed - log_informed))  # of each component
        informed, defensive = np.log([INFORMED_SHARE, 1 - INFORMED_SHARE])
        log_proposal = np.logaddexp(informed + log_informed, defensive + self._log_defensive)
        ranks, controls = self._ranks + IMPOSSIBLE_RANK * (self._shortfalls > 0), np.exp(log_informed - log_proposal)
        self.weights = ImportanceWeights(ranks, self._log_model - log_proposal, controls, self._shortfalls)

    def column(self, name: str) -> Any:
        variable, values = self._problem.network.variables[name], self.values[name]
        if variable.discrete:
            return np.broadcast_to(values, self.count).astype(np.min_scalar_type(-variable.size))
        return np.broadcast_to(values, (self.count, variable.size))

    def _draw_noise(self) -> dict[str, Floats]:
        numeric, steered = self._sampler.numeric, self._sampler.proposal.noise
        noise = self._rng.standard_normal((self.count, sum(numeric.values())))
        if steered:
            noise = np.where(self._informed[:, None], steered.draw(noise, self._components, self._rng), noise)
            self._log_informed += steered.log_ratios(noise)
        return dict(zip(numeric, np.hsplit(noise, np.cumsum([*numeric.values()], dtype=int)), strict=False))

    def _propose(self, name: str, distribution: Any) -> Any:
        problem, sampler = self._problem, self._sampler
        if name not in problem.free or name not in sampler.upstream:
            return problem.fixed(name)
        may_move = not self._provisional.isdisjoint(problem.network.parents[name])
        if problem.is_discrete(name):
            is_settled = isinstance(distribution, Threshold) and not may_move
            floor = _LINK_FLOOR if name in problem.likelihood_nodes and not is_settled else 0
            self.values[name] = self._propose_states(name, probabilities(distribution), floor)
            return self.values[name]
        if not sampler.weighs_noise:
            return problem.fixed(name)
        if name in sampler.pivots:
            self._solve(name, sampler.pivots[name])
            self._add(None if may_move else log_probability(distribution, self.values[name][:, 0]))
            return self.values[name][:, 0]
        if self._waits(name):
            self._condition()
        values, log_mass = self._from_noise(name, distribution)
        if name in sampler.held:
            self.values[name] = values
            self._add(log_mass)
            if may_move:  # `_weigh` adds the density at the parents' final values
                self._log_model -= np.nan_to_num(log_probability(distribution, values[:, 0]), neginf=0)
        elif may_move or self._waits(name):
            self._provisional.add(name)
        return problem.shaped(name, values)

    def _propose_states(self, name: str, probs: Floats, floor: float) -> Ints:
        problem, uniforms = self._problem, self._rng.random(self.count)
        probs = np.nan_to_num(probs) + floor if floor else probs + self._sampler.floor * (probs > 0)
        defensive = _normalised(probs * problem.likelihoods[name][:, None] if name in problem.likelihoods else probs)
        states = draw_states(defensive, uniforms)
        if name in self._from_tables:
            states = np.where(self._informed, self._from_tables[name], states)
        elif name in (tilts := self._sampler.proposal.tilts):
            self.tilted[name] = np.array([_normalised(defensive * tilt[:, None]) for tilt in tilts[name]])
            for component, tilted in enumerate(self.tilted[name]):
                own = self._informed & (self._components == component)
                states = np.where(own, draw_states(tilted, uniforms), states)
        logs = np.log(of_states(defensive, states))
        self._log_defensive += logs
        if name in self.tilted:
            self._log_informed += np.log([of_states(tilted, states) for tilted in self.tilted[name]])
        elif name not in self._from_tables:
            self._log_informed += logs
        return states

    def _from_noise(self, name: str, distribution: Any) -> tuple[Floats, Floats | None]:
        """Return a numeric node's values, and the log probability of the range to which they were confined."""
        problem, noise = self._problem, self._conditioned.get(name)
        noise = self._rng.standard_normal((self.count, problem.free[name])) if noise is None else noise
        if name in self._sampler.truncated:
            values, log_mass = truncated_value(distribution, self._sampler.truncated[name], noise[:, 0])
            return values[:, None], log_mass
        return problem.clamped(name, problem.unshaped(name, numeric_value(distribution, noise))), None

    def _solve(self, pivot: str, total: str) -> None:
        """Give the pivot the value at which the total is as observed, and weigh by the Jacobian of that change."""
        problem, means = self._problem, []

        def choose(name: str, distribution: Any) -> Any:
            if name == total:
                means.append(distribution.loc)
            if name == pivot:
                return np.array(1j)  # the total's imaginary part is then its slope
            return problem.shaped(name, self.values[name]) if name in self.values else problem.fixed(name)

        problem.run(choose)
        slope = np.where(means[0].imag == 0, np.nan, means[0].imag)
        self.values[pivot] = np.broadcast_to((problem.observed[total] - means[0].real) / slope, self.count)[:, None]
        self._add(-np.log(np.abs(slope)))
        self._ranks += 1

    def _waits(self, name: str) -> bool:
        return any(name in block.spans for block in self._waiting)

    def _condition(self) -> None:
        """Condition the blocks whose switches all have their values."""
        ready = {block: None for block in self._waiting if self.values.keys() >= set(block.switches)}
        self._waiting = [block for block in self._waiting if block not in ready]
        if ready:
            problem = self._problem
            switches = {name: problem.shaped(name, self.values[name]) for block in ready for name in block.switches}
            moved, logs, densities, misses = condition_noise(problem, list(ready), switches, self.noise, self.count)
            self._conditioned |= moved
            self._add(logs)
            self._ranks += densities + IMPOSSIBLE_RANK * misses

    def _weigh(self, name: str, distribution: Any) -> Any:
        problem, sampler = self._problem, self._sampler
        if name in sampler.held:
            if not self._provisional.isdisjoint(problem.network.parents[name]):
                self._add(log_probability(distribution, self.values[name][:, 0]))
        elif name in problem.free and not problem.is_discrete(name):
            self.values[name], log_mass = self._from_noise(name, distribution)
            self._add(log_mass)
        elif name not in sampler.upstream:
            self.values[name] = draw_states(probabilities(distribution), self._rng.random(self.count))
        elif isinstance(distribution, Threshold):
            missed = of_states(probabilities(distribution), self.values[name]) == 0
            self._fall_short(distribution.value, distribution.range, missed)
        elif name not in problem.gaussians:
            logs = log_probability(distribution, problem.shaped(name, self.values[name]))
            on_point_mass = logs > POINT_MASS / 2
            self._add(np.where(on_point_mass, 0, logs))
            self._ranks += ~on_point_mass & (name in problem.network.non_gaussian)
        return problem.shaped(name, self.values[name])

    def _weigh_evidence(self) -> None:
        problem = self._problem
        for name, weights in problem.likelihoods.items():
            self._add(np.log(weights[self.values[name]]))
        for name, ranges in problem.ranges.items():
            for component, own in ranges.items():
                values = self.values[name][..., component]
                self._fall_short(values, own, ~in_range(values, own, 0 if name in self._sampler.truncated else None))
        for name, (component, centre) in problem.centres.items():
            self._add(2 * np.log(np.abs(self.values[name][..., component] - centre)))

    def _fall_short(self, values: Floats, bounds: Range, missed: Flags) -> None:
        """Record how far the draws that miss are from the nearer end of the range, in units of the typical distance."""
        distances = np.fmin(np.abs(values - bounds.low), np.abs(values - bounds.high))
        unit = np.nanmedian(distances)
        self._shortfalls += np.where(missed, 1e-9 + np.fmin(distances / (unit or 1), 1e9), 0)

    def _add(self, logs: Floats | None) -> None:
        if logs is None:
            return
        possible = logs > -np.inf
        self._log_model += np.where(possible, logs, 0)
        if not possible.all():
            self._ranks += IMPOSSIBLE_RANK * ~possible


def _normalised(weights: Floats) -> Floats:
    """Scale each column to sum to 1. One that is all zero, where the draw is impossible anyway, becomes uniform."""
    totals = weights.sum(axis=0)
    return weights / totals if totals.all() else np.where(totals > 0, weights / totals, 1 / len(weights))
