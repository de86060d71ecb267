"""The same inference on many rows: their likelihoods, their marginals, and the E step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from bndsl_compiler.exact.static.chunks import map_chunks
from bndsl_compiler.exact.static.expectation import Expectation
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.knowledge import knowledge_of
from bndsl_compiler.exact.static.mixtures import row_moments, tail_chances
from bndsl_compiler.exact.static.plan import Plan, plan_inference, plan_marginals
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import Moments, RowMarginals
from bndsl_compiler.ir.rows import Rows

__all__ = ["Expectation", "row_logliks", "row_marginals"]


def row_logliks(network: Network, parameters: Parameters, rows: Rows) -> Floats:
    """The log likelihood of each row's cells, unweighted; -inf for a row that is impossible."""
    if not rows.count:
        return np.zeros(0)
    plan = plan_inference(network, knowledge_of(network, rows), rows=rows.count)

    def logliks(chunk: Rows) -> Floats:
        return np.broadcast_to(Inference(plan, parameters, chunk).collect().log_total, chunk.count)

    return np.concatenate(list(map_chunks(logliks, rows, plan.chunk_rows, "scoring")))


def row_marginals(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Each target's marginal, given each row's cells."""
    found = {target.label: _unfilled(network, target, rows.count) for target in targets}
    logliks = np.empty(rows.count)
    plans = plan_marginals(network, knowledge_of(network, rows), tuple(targets), rows.count) if rows.count else []
    for share, plan in plans:
        start = 0
        for chunk in map_chunks(partial(_marginals, plan, parameters, share), rows, plan.chunk_rows, "predicting"):
            part = slice(start, start := start + len(chunk.logliks))
            logliks[part] = chunk.logliks
            for label, marginal in chunk.marginals.items():
                for whole, piece in zip(_arrays(found[label]), _arrays(marginal), strict=True):
                    whole[..., part] = piece
    if (impossible := logliks == -np.inf).any():
        for array in (array for marginal in found.values() for array in _arrays(marginal)):
            array[..., impossible] = np.nan
    return RowMarginals(found, logliks)


def _marginals(plan: Plan, parameters: Parameters, targets: Sequence[Target], rows: Rows) -> RowMarginals:
    inference = Inference(plan, parameters, rows)
    collected = inference.collect()
    beliefs = collected.beliefs()
    found: dict[str, Floats | Moments] = {}
    for number, target in enumerate(targets):
        if plan.wants[number].discrete:
            found[target.label] = inference.chances(number, beliefs)
        else:
            mixture = inference.mixture(number, beliefs)
            found[target.label] = tail_chances(mixture, target.tail) if target.tail else row_moments(mixture)
    return RowMarginals(found, np.broadcast_to(collected.log_total, rows.count))


def _unfilled(network: Network, target: Target, count: int) -> Floats | Moments:
    variable = network.variables[target.name]
    size = variable.size if target.component is None else 1
    if variable.discrete or target.tail:
        return np.empty(count if target.tail else (size, count))
    return Moments(np.empty((size, count)), np.empty((size, size, count)))


def _arrays(marginal: Floats | Moments) -> tuple[Floats, ...]:
    return (marginal.mean, marginal.cov) if isinstance(marginal, Moments) else (marginal,)
