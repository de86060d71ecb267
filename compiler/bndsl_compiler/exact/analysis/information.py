"""Mutual information: how much observing one variable would tell about another."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.analysis.entropy import Entropy, mixture_entropy
from bndsl_compiler.exact.static.factors import scope_states
from bndsl_compiler.exact.static.mixtures import whole_mixture
from bndsl_compiler.exact.static.observation_pattern import ObservationPattern, evidence_row
from bndsl_compiler.exact.static.plan import plan_marginals
from bndsl_compiler.exact.static.query import marginals, run_query
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.limits import MIXTURE_COMPONENTS
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.questions import Observation, Question, Target
from bndsl_compiler.ir.results import Components, Marginal, Moments
from bndsl_compiler.ir.transforms.censoring import settled
from bndsl_grammar.diagnostics import error


class Information(NamedTuple):
    bits: float  # infinite where a continuous variable would be determined exactly
    integrated: bool = False  # True where it was integrated numerically


def mutual_information(
    network: Network, parameters: Parameters, about: Target, question: Question
) -> dict[str, Information]:
    """Return the mutual information of `about` with each of the question's targets, conditional on its evidence."""
    for target in (about, *question.targets):
        if family := network.non_gaussian.get(target.name):
            hint = "Name the candidates, and leave this variable out."
            raise error(f"`rank` has no entropy for `{target.label}`, which is {family}", hint=hint)
    network, evidence = settled(network, question.evidence)
    question = replace(question, evidence=evidence)
    everything = replace(question, targets=tuple(dict.fromkeys([about, *question.targets])))
    before = marginals(network, parameters, everything).marginals
    if network.variables[about.name].discrete:
        return _from_states(network, parameters, about, question, before)
    return _with_continuous(network, parameters, about, question, before)


def _given_state(question: Question, name: str, state: int) -> Question:
    others = (item for item in question.evidence if not (isinstance(item, Observation) and item.name == name))
    return replace(question, evidence=(*others, Observation(name, state)))


def _from_states(
    network: Network, parameters: Parameters, discrete: Target, question: Question, before: Mapping[str, Marginal]
) -> dict[str, Information]:
    """Use I(X; Y) = H(Y) - H(Y | X) for a discrete X. One query for each of its states serves all the targets."""
    probs = np.asarray(before[discrete.label])
    states = np.flatnonzero(probs).tolist()
    if len(states) == 1:
        return {target.label: Information(0.0) for target in question.targets}
    after = [marginals(network, parameters, _given_state(question, discrete.name, s)).marginals for s in states]
    found = {}
    for target in question.targets:
        own, given = before[target.label], [answer[target.label] for answer in after]
        found[target.label] = _entropy_lost(target, _entropy(target, own, own), own, given, probs[states])
    return found


def _entropy_lost(
    target: Target, whole: Entropy, before: Marginal, after: Sequence[Marginal], probs: Floats
) -> Information:
    if len(after) == 1:
        return Information(0.0)
    parts = [_entropy(target, marginal, before) for marginal in after]
    nats = whole.nats - float(probs @ [part.nats for part in parts])
    return Information(_bits(nats), any(entropy.integrated for entropy in (whole, *parts)))


def _with_continuous(
    network: Network, parameters: Parameters, about: Target, question: Question, before: Mapping[str, Marginal]
) -> dict[str, Information]:
    """One run of inference gives the joint posterior of a continuous variable with each of the targets."""
    (row, pattern), found, own = evidence_row(question.evidence), dict[str, Information](), before[about.label]
    entropy = _entropy(about, own, own)
    connected = _connected(network, pattern, about.name)
    targets = tuple(target for target in question.targets if target.name in connected)
    for plan in plan_marginals(network, pattern, targets, beside=about):
        inference, collected = run_query(plan, parameters, row, question.evidence)
        beliefs = collected.beliefs()
        for number, target in enumerate(plan.targets):
            report_progress("Ranking", len(found) / len(targets))
            marginal, scope = before[target.label], plan.sources[number].scope
            if isinstance(marginal, Moments):
                both = whole_mixture(inference.mixture(number, beliefs))
                found[target.label] = _shared(
                    entropy, _entropy(target, marginal, marginal), _entropy(target, both, both)
                )
                continue
            (states,) = scope_states((target.name,), scope, network, row).values()
            joints = [joint for s in range(np.size(marginal)) if (joint := beliefs[scope] * (states == s)).any()]
            after = [whole_mixture(inference.mixture(number, {scope: joint / joint.sum()})) for joint in joints]
            found[target.label] = _entropy_lost(about, entropy, own, after, np.array([j.sum() for j in joints]))
    return {target.label: found.get(target.label, Information(0.0)) for target in question.targets}


def _connected(network: Network, pattern: ObservationPattern, name: str) -> set[str]:
    """Return the variables that stay connected to this one when each observed variable is cut from its children."""
    always = pattern.always_observed
    cut = {n for n, v in network.variables.items() if n in always or all((n, i) in always for i in range(v.size))}
    edges = ((parent, child) for child in network.nodes for parent in network.parents[child] if parent not in cut)
    return next(set(names) for names in connected_components(network.variables, edges) if name in names)


def _shared(one: Entropy, other: Entropy, both: Entropy) -> Information:
    """Use I(X; Y) = H(X) + H(Y) - H(X, Y) for two continuous variables."""
    if both.dimensions < one.dimensions + other.dimensions - 1e-12:
        return Information(math.inf)
    return Information(_bits(one.nats + other.nats - both.nats), both.integrated or one.integrated or other.integrated)


def _entropy(target: Target, marginal: Marginal, reference: Marginal) -> Entropy:
    """Return the entropy, in units of the standard deviations of `reference`."""
    if isinstance(marginal, Moments) and isinstance(reference, Moments):
        stds = np.sqrt(reference.cov.diagonal())
        return mixture_entropy(_listed(target, marginal), np.where(stds > 0, stds, 1))
    probs = np.asarray(marginal)
    probs = probs[probs > 0]
    return Entropy(-float(probs @ np.log(probs)), 0, False)


def _listed(target: Target, moments: Moments) -> Components:
    if moments.curves:
        hint = "Name the candidates, and leave this variable out."
        raise error(f"`rank` has no entropy for `{target.label}`, which is not Gaussian under this evidence", hint=hint)
    if moments.components is None:
        message = f"`rank` cannot integrate over `{target.label}`, a mixture of over {MIXTURE_COMPONENTS:,} Gaussians"
        raise error(message, hint="List the other candidates, or give some of its discrete ancestors.")
    return moments.components


def _bits(nats: float) -> float:
    return 0.0 if nats < 1e-14 else nats / math.log(2)
