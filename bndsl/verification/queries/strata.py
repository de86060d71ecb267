"""The NumPyro model's own mixture for numeric targets, with a component for each configuration of states."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.quantiles import in_range, moments, range_probability
from bndsl_compiler.sampling.queries.conditioning import (
    Block,
    Gaussian,
    block_of,
    conditional_gaussians,
    conditioning_work,
    find_blocks,
)
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.tables import why_no_tables
from bndsl_compiler.sampling.tails import intersection

_FEW_CONFIGURATIONS, _MOST_CONFIGURATIONS = 64, 2**16
_MOST_WORK, _MOST_NUMBERS = 1e10, 2**25  # array elements that are processed, and that are kept


class Strata:
    """The posterior of some numeric variables in each configuration of the `switches`."""

    def __init__(self, problem: QueryProblem, switches: tuple[str, ...], block: Block, names: Sequence[str]) -> None:
        self.problem, self.switches, self.block, self.names = problem, switches, block, names
        self.count = int(_configurations(problem, switches))
        self._states = problem.configurations(switches)

    def components(self, targets: Sequence[Target]) -> tuple[Floats, Floats]:
        """Return the means and the covariances of the stacked targets, with a first axis of configurations."""
        parts = [self._gaussian(target) for target in targets]
        cov_sqrt = np.hstack([part.cov_sqrt for part in parts])
        return np.hstack([part.mean for part in parts]), cov_sqrt @ cov_sqrt.mT

    def scale(self, targets: Sequence[Target]) -> Floats:
        """Return, for each component of the targets, the size of the numbers from which it is computed."""
        return np.hstack([np.nan_to_num(self._gaussian(target).scale, posinf=0).max(axis=0) for target in targets])

    def tail(self, target: Target, tail: Range) -> Floats:
        """Return the probability of the tail of a scalar or of one component, in each configuration."""
        if site := self._sites.get(target.name):
            given = self.problem.ranges.get(target.name, {0: Range()})[0]
            both, whole = (range_probability(site, bounds) for bounds in (intersection(tail, given), given))
            return np.broadcast_to(np.nan_to_num(both / whole), self.count)
        mean, cov_sqrt, scale = (array[:, 0] for array in self._gaussian(target))
        std = np.linalg.norm(cov_sqrt, axis=-1)
        low, high = (tail.low - mean) / std, (tail.high - mean) / std
        probs = np.where(low < 0, ndtr(high) - ndtr(low), ndtr(-low) - ndtr(-high))
        return np.nan_to_num(np.where(std > 0, probs, in_range(mean, tail, scale)))

    def _gaussian(self, target: Target) -> Gaussian:
        if target.name in self._gaussians:
            found = self._gaussians[target.name]
        else:
            if target.name in self._sites:
                mean, variance = (moment[..., None] for moment in self._moments[target.name])
            else:
                mean, variance = self.problem.observed[target.name], np.zeros(1)
            mean = np.broadcast_to(mean, (self.count, np.shape(mean)[-1]))
            cov_sqrt = np.zeros((*mean.shape, max(1, self.block.size)))
            cov_sqrt[..., 0] = np.sqrt(variance)
            found = Gaussian(mean, cov_sqrt, np.abs(mean))
        return found if target.component is None else Gaussian(*(array[:, [target.component]] for array in found))

    @cached_property
    def _gaussians(self) -> dict[str, Gaussian]:
        names = [name for name in self.names if name in self.block.spans]
        return conditional_gaussians(self.problem, self.block, names, self._states, self.count) if names else {}

    @cached_property
    def _moments(self) -> dict[str, tuple[Floats, Floats]]:
        return {name: moments(site, self.problem.ranges.get(name, {}).get(0)) for name, site in self._sites.items()}

    @cached_property
    def _sites(self) -> dict[str, Any]:
        """The distribution of each variable that is neither Gaussian nor observed."""
        problem = self.problem
        wanted = problem.free.keys() & (self.names - problem.gaussians.keys())
        found: dict[str, Any] = {}

        def choose(name: str, distribution: Any) -> Any:
            if name in wanted:
                found[name] = distribution
            return self._states[name] if name in self._states else problem.fixed(name)

        if wanted:
            problem.run(choose)
        return found


def find_strata(problem: QueryProblem, groups: Sequence[Sequence[Target]]) -> list[Strata | None]:
    """Return the strata of each group of numeric targets, or None if they cannot be listed. Groups may share them."""
    whole = {name: block for block in find_blocks(problem, problem.network.nodes) for name in block.spans}
    keys: list[tuple[str, ...] | None] = []
    nodes: dict[tuple[str, ...], set[str]] = {}
    names: dict[tuple[str, ...], dict[str, None]] = {}
    for targets in groups:
        free = problem.free.keys() & {target.name for target in targets}
        blocks = {whole[name] for name in free & whole.keys()}
        if _configurations(problem, {name for block in blocks for name in block.switches}) > _FEW_CONFIGURATIONS:
            # Other targets below these may have joined blocks that are otherwise apart.
            blocks = {b for b in find_blocks(problem, problem.upstream(free)) if not free.isdisjoint(b.spans)}
        others = free - whole.keys()
        switches = {name for block in blocks for name in block.switches}
        switches |= {parent for name in others for parent in problem.network.parents[name] if parent in problem.free}
        most = _MOST_CONFIGURATIONS if others.isdisjoint(problem.ranges) else _FEW_CONFIGURATIONS
        if (others and len(free) > 1) or _configurations(problem, switches) > most or why_no_tables(problem, free):
            keys.append(None)
            continue
        key = tuple(sorted(switches))
        keys.append(key)
        nodes.setdefault(key, set()).update(*(block.spans for block in blocks))
        names.setdefault(key, {}).update(dict.fromkeys(target.name for target in targets))
    found: dict[tuple[str, ...] | None, Strata] = {}
    for key, own in nodes.items():
        block = block_of(problem, (name for name in problem.gaussians if name in own))
        count = int(_configurations(problem, key))
        width = sum(problem.network.variables[name].size for name in names[key])
        kept = max(count * width, block.size) * max(width, block.size)
        if conditioning_work(problem, [block], count) <= _MOST_WORK and kept <= _MOST_NUMBERS:
            found[key] = Strata(problem, key, block, list(names[key]))
    return [found.get(key) for key in keys]


def _configurations(problem: QueryProblem, switches: Iterable[str]) -> float:
    return math.prod(float(problem.free[name]) if problem.is_discrete(name) else math.inf for name in switches)
