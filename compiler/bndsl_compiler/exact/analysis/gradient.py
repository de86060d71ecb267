"""The gradient of an answer in all the parameters, from one run of inference.

An answer is a posterior expectation E[f], so its derivative is the posterior covariance of f with the score. Let g be
the expectation of f given the discrete variables. The junction tree is run again, times the positive and the negative
part of g - E[f], and the difference of the two beliefs weighs each node's scores.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.node_scope import node_scope_of
from bndsl_compiler.exact.static.factors import scope_states
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.junction_tree import Scope
from bndsl_compiler.exact.static.mixtures import range_probabilities
from bndsl_compiler.exact.static.observation_pattern import evidence_row, fix_decisions
from bndsl_compiler.exact.static.plan import marginal_query, plan_inference
from bndsl_compiler.exact.static.propagation import LogTable, collect
from bndsl_compiler.exact.static.scores import Tilt, family_query, node_scores
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, Ref, case_parameters
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters
from bndsl_compiler.ir.questions import Question, Target

# The belief in a cell of probability 0 says nothing of the derivative there. One of these, in its place, does. They are
# far below rounding, and one is used only if the probability of the evidence stays as it was.
_INFINITESIMALS = (1e-150, 1e-290)
_ROUNDING = 8 * float(np.finfo(float).eps)


def answer_gradient(
    network: Network, parameters: Parameters, question: Question, state: int | None, wanted: Container[str]
) -> dict[str, Floats]:
    """Return the partial derivatives, (cells, entries) as in `scores.py`, with NaN where this method has none.

    Each probability counts as a free number. The network must already have the question's interventions.
    """
    (target,), (row, pattern) = question.targets, evidence_row(question.evidence)
    network, asked = fix_decisions(network, pattern), marginal_query(network, pattern, target)
    asked = asked._replace(columns=asked.columns[:1])
    block = plan_inference(network, pattern, [asked]).sources[0].block if asked.columns else None
    linked = {member.family.variable.name for member in block.members} if block else set()
    relevant = ancestors(network, [target.name, *pattern.observed])
    families = [node_scope_of(network, name) for name in network.nodes if name in relevant]
    queries = [family_query(family) for family in families]
    for number in (number for number, family in enumerate(families) if family.variable.name in linked):
        queries[number] = queries[number]._replace(columns=queries[number].columns + asked.columns)
    inference = Inference(plan := plan_inference(network, pattern, [*queries, asked]), parameters, row, placed=False)

    tables, log_tables, least = _without_zeros(inference)
    beliefs, scope = collect(plan.tree, tables, log_tables).beliefs(), plan.sources[-1].scope
    belief = beliefs[scope]
    values, *derivatives = (
        np.broadcast_to(array, belief.shape) for array in _conditional_answer(inference, beliefs, target, state)
    )
    values = np.where(belief > 0, values - values.flat[belief.argmax()], 0.0)
    parts = np.maximum((values - (belief * values).sum()) * [1, -1], 0.0) * (belief > 0)
    with np.errstate(divide="ignore"):
        signed = collect(
            replace(plan.tree, scopes=(*plan.tree.scopes, scope)), tables, [*log_tables, LogTable(np.log(parts))]
        ).beliefs((belief * parts).reshape(-1, 2).sum(axis=0))

    found: dict[str, Floats] = {}
    for number, family in enumerate(families):
        above, below = signed[plan.sources[number].scope].T[:, None]
        weights = np.where(np.abs(above - below) > _ROUNDING * above, above - below, 0.0).T
        tilt = Tilt(*(belief * array for array in derivatives)) if family.variable.name in linked else None
        for name, scores in node_scores(inference, number, family, parameters, wanted, weights, tilt):
            found[name] = found.get(name, 0.0) + scores[0]
    for name, scores in found.items():
        if (kind := network.parameters[name].kind).is_probability:
            probs = (
                np.stack([1 - parameters[name], parameters[name]], -1) if kind is Kind.PROBABILITY else parameters[name]
            )
            scores /= np.where(probs > 0, probs, least).reshape(scores.shape)
    if asked.count_node:  # its own parameters move g itself
        for name in found.keys() & {name for case in network.nodes[target.name] for name in case_parameters(case)}:
            found[name].fill(np.nan)
    return found


def _without_zeros(inference: Inference) -> tuple[list[Floats], list[LogTable], float]:
    """Return the tree's tables with an infinitesimal for each probability of 0, and that number, or else NaN."""
    plan, tables, log_tables = inference.plan, inference.tables, inference.log_tables
    exact, count = inference.collect().log_total, len(plan.factors)
    for least in _INFINITESIMALS:
        lifted, logs = (
            [np.where(table > 0, table, least) for table in tables[:count]] + tables[count:],
            list(log_tables),
        )
        for place, factor in enumerate(plan.likelihood_factors):
            if not isinstance(factor.source, str) and factor.source.variable.discrete:
                logs[place] = LogTable(np.nan_to_num(logs[place].values, neginf=math.log(least)))
        if np.allclose(collect(plan.tree, lifted, logs).log_total, exact, rtol=1e-13, atol=1e-13):
            return lifted, logs, least
    return tables, log_tables, math.nan


@np.errstate(all="ignore")
def _conditional_answer(
    inference: Inference, beliefs: dict[Scope, Floats], target: Target, state: int | None
) -> tuple[Floats, ...]:
    """Return g over the scope of the last query. For a Gaussian, add its first two derivatives in the target's mean."""
    plan, number, tail = inference.plan, len(inference.plan.queries) - 1, target.range
    query, scope = plan.queries[number], plan.sources[number].scope
    shape = beliefs[scope].shape
    if query.count_node:
        return (inference.family_mixture(number, beliefs).by_component(tail).reshape(shape),)
    if query.discrete:
        return (1.0 * (scope_states(query.discrete, scope, plan.network, inference.rows)[Ref(target.name)] == state),)
    gaussians, _ = inference.gaussians(number)
    means, stds = gaussians.mean[:, 0, 0], np.sqrt(gaussians.cov[:, 0, 0, 0])
    means, stds = (np.broadcast_to(array, math.prod(shape)).reshape(shape) for array in (means, stds))
    if not tail:
        return means, np.ones(1), np.zeros(1)
    slopes, curvatures = np.zeros(shape), np.zeros(shape)
    for sign, end in ((1, tail.low), (-1, tail.high)):
        if math.isfinite(end):
            z = (means - end) / stds
            density = sign * np.exp(-(z**2) / 2) / (math.sqrt(2 * math.pi) * stds)
            slopes += np.where(stds > 0, density, 0.0)
            curvatures -= np.where(stds > 0, z * density / stds, 0.0)
    return range_probabilities(means, stds, tail), slopes, curvatures
