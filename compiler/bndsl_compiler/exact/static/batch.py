"""Batched inference: the log likelihood and the marginals of every row of a table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from bndsl_compiler.exact.static.chunks import map_chunks
from bndsl_compiler.exact.static.e_step import Expectation
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.mixtures import row_moments, tail_probabilities
from bndsl_compiler.exact.static.observation_pattern import ObservationPattern
from bndsl_compiler.exact.static.partition import plan_row_groups
from bndsl_compiler.exact.static.plan import Plan, plan_marginals
from bndsl_compiler.exact.static.sparse import SparseTree, sparse_cost
from bndsl_compiler.ir.limits import memory_limit, require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import Moments, RowMarginals
from bndsl_compiler.ir.rows import Rows

__all__ = ["Expectation", "row_logliks", "row_marginals"]


def row_logliks(network: Network, parameters: Parameters, rows: Rows) -> Floats:
    """Return each row's unweighted log likelihood, which is -inf for an impossible row."""
    return row_marginals(network, parameters, rows, ()).logliks


def row_marginals(
    network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target], may_be_sparse: bool = True
) -> RowMarginals:
    """Return each target's marginal in each row. A row too extreme to resolve is marked like an impossible one."""
    numbers = sum(array.size for target in targets for array in arrays_of(_allocate(network, target, 1)))
    require_memory(8 * numbers * rows.count, f"an answer for each of {rows.count:,} rows", hint="Name fewer targets.")
    found = {target.label: _allocate(network, target, rows.count) for target in targets}
    logliks = np.empty(rows.count)
    for index, group, plan in plan_row_groups(
        network,
        rows,
        partial(_cached_plans, network, tuple(targets), memory_limit()),
        stays_whole=lambda plan, group: may_be_sparse and sparse_cost(plan, group) is not None,
    ):
        start, activity = 0, "predicting" if targets else "scoring"
        work, most, size = partial(_marginals, plan, parameters), plan.chunk_rows, plan.chunk_size
        if may_be_sparse and (cost := sparse_cost(plan, group)):
            tree = SparseTree(plan, parameters, cost)
            work, most, size = partial(_sparse_marginals, tree, plan, parameters), tree.chunk_rows, tree.chunk_size
        for chunk in map_chunks(work, group, most, activity, size):
            run = slice(start, start := start + len(chunk.logliks))
            part = run if group is rows else index[run]
            logliks[part] = chunk.logliks
            for label, marginal in chunk.marginals.items():
                for whole, piece in zip(arrays_of(found[label]), arrays_of(marginal), strict=True):
                    whole[..., part] = piece
    if (impossible := logliks == -np.inf).any():
        for array in (array for marginal in found.values() for array in arrays_of(marginal)):
            array[..., impossible] = np.nan
    return RowMarginals(found, logliks)


@lru_cache(maxsize=8)
def _cached_plans(
    network: Network, targets: tuple[Target, ...], memory: int, pattern: ObservationPattern, count: int
) -> list[Plan]:
    """Folds and batches ask for the same few plans many times. A plan also depends on the `memory` allowed."""
    return plan_marginals(network, pattern, targets, count)


def _sparse_marginals(tree: SparseTree, plan: Plan, parameters: Parameters, rows: Rows) -> RowMarginals:
    return tree.marginals(rows) or row_marginals(plan.network, parameters, rows, plan.targets, may_be_sparse=False)


@np.errstate(over="ignore", invalid="ignore")  # these arise in a row so extreme that its likelihood is 0
def _marginals(plan: Plan, parameters: Parameters, rows: Rows) -> RowMarginals:
    inference = Inference(plan, parameters, rows)
    collected = inference.collect()
    inference.require_moderate_links(collected)
    beliefs = collected.beliefs() if plan.targets else {}
    found: dict[str, Floats | Moments] = {}
    for number, target in enumerate(plan.targets):
        if plan.queries[number].count_node:
            marginal = inference.family_mixture(number, beliefs)
            found[target.label] = marginal.probability(target.range) if target.range else marginal.moments()
        elif plan.queries[number].discrete:
            found[target.label] = inference.probabilities(number, beliefs)
        else:
            mixture = inference.mixture(number, beliefs)
            found[target.label] = tail_probabilities(mixture, target.range) if target.range else row_moments(mixture)
    logliks = collected.log_total
    if plan.targets and (unresolved := inference.unresolved(collected)).any():
        logliks = np.where(unresolved, -np.inf, logliks)
    return RowMarginals(found, np.broadcast_to(logliks, rows.count))


def _allocate(network: Network, target: Target, count: int) -> Floats | Moments:
    variable = network.variables[target.name]
    size = variable.size if target.component is None else 1
    if variable.discrete or target.range:
        return np.empty(count if target.range else (size, count))
    return Moments(np.empty((size, count)), np.empty((size, size, count)))


def arrays_of(marginal: Floats | Moments) -> tuple[Floats, ...]:
    return (marginal.mean, marginal.cov) if isinstance(marginal, Moments) else (marginal,)
