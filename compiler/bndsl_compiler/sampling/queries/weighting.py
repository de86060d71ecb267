"""Likelihood weighting, for a model too large to compile: its traced operations run one by one, on many draws each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.loading import double_precision
from bndsl_compiler.sampling.queries.draws import MOST_BYTES, Draws, joined, pooled, size_in_bytes
from bndsl_compiler.sampling.queries.problem import FREE, Layout, Problem, Setting
from bndsl_compiler.sampling.queries.proposal import IMPOSSIBLE, first_tuning, propose

GROUPS, DRAWS = 64, 512


class Weighted(NamedTuple):
    draws: Draws  # with one first axis
    ranks: Ints
    log_weights: Floats


class Weighting:
    """Each group of draws is resampled by its weights, and stands for a chain."""

    name, unit = "likelihood weighting", "groups"

    def __init__(self, problem: Problem, rng: np.random.Generator, affordable: float, batch: int) -> None:
        self.problem, self.rng, self.affordable, self.batch = problem, rng, affordable, batch

    def runs(self, draws: int | None) -> Iterator[Draws]:
        wanted, parts = draws or DRAWS, list[Weighted]()
        while True:
            while len(parts) * self.batch < GROUPS * wanted:
                report_progress("weighting draws", len(parts) * self.batch / (GROUPS * wanted))
                parts.append(self._weighted(self.problem.setting))
            run = self._resampled(_concatenated(parts), wanted)
            if run is None:
                return
            yield run
            wanted *= 2
            if wanted > self.affordable * DRAWS or size_in_bytes(run) > MOST_BYTES:
                return

    def confirmation(self, starts: Ints) -> Draws:
        """One Metropolis step from each start, to a draw from the prior."""
        parts = []
        for first in range(0, len(starts), self.batch):
            report_progress("confirming a difference", first / len(starts))
            old = self._weighted(self.problem.setting, starts[first : first + self.batch])
            new = self._weighted(self.problem.setting)
            lucky = -self.rng.exponential(size=self.batch) <= new.log_weights - old.log_weights
            moves = (new.ranks < old.ranks) | ((new.ranks == old.ranks) & lucky)
            parts.append(
                {name: np.where(moves, new.draws[name].T, kept.T).T[:, None] for name, kept in old.draws.items()}
            )
        return pooled(joined(parts, axis=0), 4 * GROUPS)

    def prior_draws(self) -> Draws:
        draws = self._weighted(self.problem.without_given_components()).draws
        return {name: column[None] for name, column in draws.items()}

    def _weighted(self, setting: Setting, starts: Ints | None = None) -> Weighted:
        layout = self.problem.layout
        uniforms = self.rng.random((self.batch, len(layout.discrete)))
        noise = self.rng.standard_normal((self.batch, layout.components))
        starts = np.full(uniforms.shape, FREE, np.int32) if starts is None else starts
        with double_precision():
            results = _forward_runs(layout)(setting, first_tuning(setting, 0.0), uniforms, noise, starts)
            states, values, ranks, log_weights = jax.device_get(results)
        return Weighted(self.problem.columns(states, values), ranks, log_weights)

    def _resampled(self, weighted: Weighted, length: int) -> Draws | None:
        """Systematic resampling, which keeps each draw once where the weights are equal."""
        ranks, log_weights = (array[: GROUPS * length].reshape(GROUPS, length) for array in weighted[1:])
        best = ranks == ranks.min()
        groups = np.flatnonzero(best.any(axis=1))
        if ranks.min() >= IMPOSSIBLE or len(groups) < GROUPS // 4:
            return None
        picks = []
        for group in groups:
            logs = np.where(best[group], log_weights[group], -np.inf)
            totals = np.cumsum(np.exp(logs - logs.max()))
            picks.append(
                group * length
                + totals.searchsorted((np.arange(1, length + 1) - self.rng.random()) / length * totals[-1])
            )
        index = np.stack(picks)
        return {name: column[index] for name, column in weighted.draws.items()}


def _concatenated(parts: list[Weighted]) -> Weighted:
    draws, ranks, log_weights = zip(*parts, strict=True)
    return Weighted(joined(draws, axis=0), np.concatenate(ranks), np.concatenate(log_weights))


@lru_cache(maxsize=2)
def _forward_runs(layout: Layout) -> Callable[..., Any]:
    def forward(*arguments: Any) -> Any:
        draw, _ = propose(layout, *arguments)
        return draw.states, draw.values, draw.rank, draw.log_joint - draw.log_proposal

    # `trace` keeps its work for each shape, and nothing here compiles the whole.
    batched = jax.jit(jax.vmap(forward, in_axes=(None, None, 0, 0, 0)))
    return lambda *arguments: jaxpr_as_fun(batched.trace(*arguments).jaxpr)(*jax.tree.leaves(arguments))
