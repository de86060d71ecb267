"""Picks the sampler that a problem's size allows. Sizes decide, never the clock: one seed gives one output."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.sampling.queries import chains, weighting
from bndsl_compiler.sampling.queries.draws import Sampler
from bndsl_compiler.sampling.queries.problem import Problem

COMPILED_NODES = 300
_CHAIN_CELLS = 1e10
_WEIGHTING_CELLS = 1e9
_BATCH_CELLS = 2**24


def choose_sampler(problem: Problem, rng: np.random.Generator) -> Sampler:
    layout = problem.layout
    slots = len(problem.setting.slots)
    cells = 1 + len(layout.discrete) * layout.most_states + layout.components * (4 + slots * bool(layout.discrete))
    work = cells * 4 + slots**2 * layout.components
    affordable = _CHAIN_CELLS / (work * chains.FORWARD_RUNS)
    if len(layout.discrete) + 3 * len(layout.continuous) <= COMPILED_NODES and affordable >= 1:
        return chains.Chains(problem, rng, affordable)
    batch = 2 ** int(np.log2(np.clip(_BATCH_CELLS / cells, 16, 8192)))
    return weighting.Weighting(problem, rng, _WEIGHTING_CELLS / (cells * weighting.GROUPS * weighting.DRAWS), batch)
