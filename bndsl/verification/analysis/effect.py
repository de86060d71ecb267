"""The check of `effect`: compares the outcomes under each intervention and their differences, and samples them too."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bndsl.verification.agreement import stated_error
from bndsl.verification.analysis.identifiability import wrong_identified
from bndsl.verification.analysis.interventions import Interventions
from bndsl.verification.answer import Answer
from bndsl.verification.comparison import Comparison, or_unchecked
from bndsl.verification.problem import Problem
from bndsl.verification.queries.sampling import query_draws
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Observation
from bndsl_compiler.sampling.summation.factors import of_values
from bndsl_compiler.sampling.summation.simulation import simulation_error

_MOST_SAMPLED = 8  # settings
_ROUGH = 0.02  # the error of an integral, relative to its size and its outcome's scale
_NON_GAUSSIAN, _OTHERWISE = (1e-7, 1e-14), (1e-9, 0.0)  # the relative and absolute error of an expectation


@or_unchecked
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    interventions = Interventions.of(problem)
    given_start = answer["start"].number()
    start = interventions.start(given_start)
    replicates = interventions.replicated_levels(start)
    comparison = Comparison(lambda rng: interventions.levels(start, rng) if rng else replicates.mean(axis=0))
    answer.ignore("error_estimate")
    claims = answer["exact"] or answer["approximate"]
    cause, names, described = interventions.cause, interventions.names, interventions.quantities

    def under(setting: int) -> str:
        return f"`{cause} = {names[setting]}`" if interventions.is_discrete else f"`{cause} + {setting}`"

    comparison.compare(np.array(given_start), lambda _: start, f"the starting value of `{cause}`")
    relative, absolute = _NON_GAUSSIAN if interventions.network.non_gaussian else _OTHERWISE
    allowed = relative * abs(comparison.found) + absolute
    if admitted := stated_error(answer):
        allowed += admitted * interventions.stds(start)
    errors, change_errors = simulation_error(replicates), simulation_error(replicates[:, 1:] - replicates[:, :1])
    if errors.any() and (errors > _ROUGH * interventions.stds(start) + _ROUGH * abs(comparison.found)).any():
        claims.unchecked("NumPyro could integrate the outcomes only roughly")
    changes = np.array([read_outcomes(interventions, claims[name]) for name in names[1:]]).reshape(-1, len(described))
    comparison.compare(
        changes,
        lambda levels: levels[1:] - levels[0],
        lambda i, j: f"the effect of {under(i + 1)} on `{described[j]}`",
        allowed[1:] + allowed[0] + change_errors,
    )
    given = np.array([read_outcomes(interventions, answer["levels"][name]) for name in names])
    allowed += errors
    comparison.compare(given, lambda levels: levels, lambda i, j: f"`{described[j]}` under {under(i)}", allowed)
    if answer["identified"] and not comparison.faults:
        fault = wrong_identified(answer["identified"], problem.model.training, interventions, start)
        if fault:
            comparison.faults.append(fault)
    sampled = None if comparison.faults else _sampled_changes(interventions, start, sampling)
    found, errors = sampled or (comparison.found[1:] - comparison.found[0], np.zeros(changes.shape))
    mcmc: dict[str, Any] = {}
    for i, j in np.ndindex(changes.shape):
        comparison.show(names[i + 1], described[j], found[i, j], changes[i, j], errors[i, j])
        estimate = {"change": float(found[i, j]), "se": float(errors[i, j])}
        mcmc.setdefault(names[i + 1], {})[described[j]] = estimate
    return comparison.verdict(json={"mcmc": mcmc if sampled else None})


def read_outcomes(interventions: Interventions, answer: Answer) -> Floats:
    """Read the quantities of all the outcomes under one setting."""
    targets = interventions.question.targets
    numbers = []
    for target in targets:
        part = answer[target.label] if len(targets) > 1 else answer
        variable = interventions.network.variables[target.name]
        if variable.states:
            numbers += [part[state].number() for state in variable.states]
        else:
            numbers += list(part.numbers((len(target.labels(variable)),)))
    return np.array(numbers)


def _sampled_changes(interventions: Interventions, start: float, sampling: Sampling) -> tuple[Floats, Floats] | None:
    """Sample each `do` with common random numbers. Return the mean changes and their standard errors, if it can."""
    network, question = interventions.network, interventions.question
    if interventions.inputs[0] or not 1 < len(interventions.names) <= _MOST_SAMPLED:
        return None
    means = []
    for [value] in interventions.values(start):
        setting = Observation(interventions.cause, tuple(value) if value.ndim else int(value), intervention=True)
        asked = replace(question, evidence=(*question.evidence, setting))
        rng = np.random.default_rng(sampling.seed)
        if (draws := next(query_draws(network, interventions.parameters, asked, rng, sampling.draws), None)) is None:
            return None
        by_target = [[of_values(network, t, chain).mean(0) for chain in draws[t.name]] for t in question.targets]
        means.append(np.hstack(by_target))
    chains = min(map(len, means))
    changes = np.array([own[:chains] - means[0][:chains] for own in means[1:]])
    return changes.mean(1), changes.std(1, ddof=1) / math.sqrt(chains)
