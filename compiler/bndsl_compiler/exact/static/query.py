"""Exact answers to `query`, `joint` and `map`: posterior marginals, joint distributions and marginal MAP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from bndsl_compiler.exact.static.conflicts import impossible_evidence, unresolved_evidence
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.mixtures import tail_probabilities, whole_mixture
from bndsl_compiler.exact.static.observation_pattern import (
    ObservationPattern,
    evidence_row,
    pattern_of_evidence,
    row_of,
)
from bndsl_compiler.exact.static.plan import Plan, joint_query, plan_inference, plan_marginals
from bndsl_compiler.exact.static.propagation import Collected
from bndsl_compiler.exact.static.relevance import has_evidence
from bndsl_compiler.exact.static.shortcuts import Shortcut
from bndsl_compiler.ir.limits import memory_limit, require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Evidence, Question, Target
from bndsl_compiler.ir.results import Explanation, Joint, Marginal, Marginals
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.binning import resolved


def marginals(network: Network, parameters: Parameters, question: Question) -> Marginals:
    network, evidence = resolved(network, question)
    pattern, parts = pattern_of_evidence(evidence), []
    for plan, shortcut in _cached_plans(network, pattern, question.targets, memory_limit()):
        quick = shortcut and shortcut.marginals(parameters, evidence)
        part, log_total = quick or _inferred_marginals(plan, parameters, evidence)
        parts.append(part)
    found = part if len(parts) == 1 else {label: one for part in parts for label, one in part.items()}
    return Marginals(found, _log_evidence(log_total, plan))


def joint(network: Network, parameters: Parameters, question: Question) -> Joint:
    network, evidence = resolved(network, question)
    row, pattern = evidence_row(evidence)
    query = joint_query(network, question.targets)
    require_memory(8 * math.prod(network.variables[name].size for name in query.discrete), "this joint table")
    queries = [query._replace(columns=()), query._replace(discrete=())]
    plan = plan_inference(network, pattern, queries)
    inference, collected = run_query(plan, parameters, row, evidence)
    beliefs = collected.beliefs()
    probs = inference.probabilities(0, beliefs)[..., 0] if query.discrete else None
    moments = whole_mixture(inference.mixture(1, beliefs)) if query.columns else None
    return Joint(probs, moments, _log_evidence(collected.log_total[0], plan))


def most_probable(network: Network, parameters: Parameters, question: Question) -> Explanation:
    """Return the marginal MAP assignment: maximise over the targets, with every other variable summed out."""
    network, evidence = resolved(network, question)
    row, pattern = evidence_row(evidence)
    names = tuple(target.name for target in question.targets)
    plan = plan_inference(network, pattern, maximised=names)
    inference, collected = run_query(plan, parameters, row, evidence)

    def explanation(trial: int) -> tuple[dict[str, int], float]:
        peak = inference.collect(set(plan.maximised), trial)
        log_share = peak.log_share(inference.collect(trial=trial) if trial else collected)
        best = {name: int(state[0]) for name, state in peak.best(np.arange(1), {}).items()}
        return best, math.exp(min(0.0, log_share[0]))

    def answers(trial: int) -> list[Floats]:
        best, probability = explanation(trial)
        return [np.array([probability, *(best[name] for name in plan.maximised)])[:, None]]

    if inference.unresolved(collected, answers).any():
        raise unresolved_evidence(evidence)
    best, prob = explanation(0)
    states = {name: best[name] if name in best else int(row.columns[name][0]) for name in names}
    return Explanation(states, prob, _log_evidence(collected.log_total[0], plan))


def run_query(plan: Plan, parameters: Parameters, row: Rows, evidence: Evidence) -> tuple[Inference, Collected]:
    """Run the collect pass on one row. Refuse evidence that is impossible, or whose answer depends on rounding."""
    inference = Inference(plan, parameters, row, placed=False)
    collected = inference.collect()
    if collected.log_total[0] == -math.inf:
        inference.require_moderate_links(collected)
        raise impossible_evidence(plan.network, parameters, evidence)
    if inference.unresolved(collected).any():
        raise unresolved_evidence(evidence)
    return inference, collected


def _inferred_marginals(plan: Plan, parameters: Parameters, evidence: Evidence) -> tuple[Mapping[str, Marginal], float]:
    """Return the marginals by label, and the log of the normalising constant."""
    inference, collected = run_query(plan, parameters, row_of(evidence), evidence)
    beliefs = collected.beliefs()
    found: dict[str, Marginal] = {}
    for number, target in enumerate(plan.targets):
        if plan.queries[number].count_node:
            marginal = inference.family_mixture(number, beliefs)
            found[target.label] = float(marginal.probability(target.range)[0]) if target.range else marginal.listed()
        elif plan.queries[number].discrete:
            found[target.label] = inference.probabilities(number, beliefs)[:, 0]
        elif target.range:
            found[target.label] = float(tail_probabilities(inference.mixture(number, beliefs), target.range)[0])
        else:
            found[target.label] = whole_mixture(inference.mixture(number, beliefs))
    return found, collected.log_total[0]


@lru_cache(maxsize=16)
def _cached_plans(
    network: Network, pattern: ObservationPattern, targets: tuple[Target, ...], memory: int
) -> list[tuple[Plan, Shortcut | None]]:
    """Reuse the plans when the same variables are observed again. The `memory` limit shapes them, so it is a key."""
    plans = plan_marginals(network, pattern, targets)
    return [(plan, Shortcut(plan) if Shortcut.suits(plan) else None) for plan in plans]


def _log_evidence(log_total: float, plan: Plan) -> float:
    """With nothing observed, return exactly 0 rather than the rounding error of a sum of probabilities."""
    return float(log_total) if has_evidence(plan.network, plan.pattern) else 0.0
