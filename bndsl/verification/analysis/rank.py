"""The check of `rank`: each candidate's mutual information or value of information, and their order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy.special import stdtrit

from bndsl.verification.analysis.integration import IntegrationErrors
from bndsl.verification.answer import Answer
from bndsl.verification.comparison import Comparison, or_unchecked
from bndsl.verification.levels import posed
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Status, Verdict
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Role
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Observation, Target
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_compiler.sampling.summation.diagrams import Diagram, Policy
from bndsl_compiler.sampling.summation.elimination import union
from bndsl_compiler.sampling.summation.information import REPLICATES, Information, mutual_information
from bndsl_compiler.sampling.summation.optimum import best_strategy
from bndsl_compiler.sampling.summation.query import Query
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing

_SIGNIFICANCE = 1e-7
_ACCURACY = (1e-8, 1e-5, 5e-3)  # in bits: of a difference of entropies, with an integral in 0, 1 or more dimensions
_BY_QUADRATURE = 1e-3  # in bits, where the posterior of a level has no closed form
_MOST_ERROR = 0.02  # in bits: three standard errors of an integral that still count as a check


@or_unchecked
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    unit = "bits" if problem.step.about else "utility"
    if answer["unit"] and answer["unit"].value != unit:
        raise answer["unit"].malformed(f'"{unit}"')
    given = {label: part.number() for label, part in _scores(answer).items() if part}
    for item in answer["infinite"]:
        if str(item.value) in given:
            raise item.malformed("a candidate that has no other score")
        given[str(item.value)] = math.inf
    candidates = _candidates(problem)
    if unknown := [label for label in given if label not in candidates]:
        raise _scores(answer)[unknown[0]].malformed("the score of a candidate")
    order_alone = bool(answer["order"]) and not given
    asked = dict.fromkeys(candidates, math.nan) if order_alone else given
    targets, scores = [candidates[label] for label in asked], np.array(list(asked.values()))
    if problem.step.about:
        verdict = _check_information(problem, targets, scores, answer, sampling)
    else:
        verdict = _check_values(problem, targets, scores, answer)
    if verdict.status is not Status.DISAGREE and (fault := _order_fault(answer["order"], candidates, given)):
        return replace(verdict, status=Status.DISAGREE, reason=fault)
    return _with_order(verdict, answer["order"]) if order_alone and verdict.status is not Status.DISAGREE else verdict


def _scores(answer: Answer) -> Answer:
    return answer["approximate"] or answer["exact"]


def _candidates(problem: Problem) -> dict[str, Target]:
    """Return the candidates by label. A decision can see only a discrete chance variable."""
    targets = problem.step.question.targets
    if not problem.step.about:
        variables = unroll(problem.model.network, problem.step.question.length).variables
        targets = [t for t in targets if variables[t.name].discrete and variables[t.name].role is Role.CHANCE]
    return {target.label: target for target in targets}


def _order_fault(answer: Answer, candidates: Iterable[str], scores: Mapping[str, float]) -> str:
    order = [str(item.value) for item in answer]
    if answer and sorted(order) != sorted(candidates):
        return "the order does not list each candidate exactly once"
    if not scores:
        return ""
    if lacking := [label for label in order if label not in scores]:
        return f"the result leaves out the score of {listing(lacking)}"
    for a, b in pairwise(order):
        if scores[a] < scores[b]:
            return f"`{a}` ({scores[a]:.6g}) is ranked above `{b}` ({scores[b]:.6g})"
    return ""


def _with_order(verdict: Verdict, answer: Answer) -> Verdict:
    """Judge an order that has no scores by NumPyro's. Candidates that tie may stand in either order."""
    found = {label: estimate for (label, _), estimate in verdict.estimates.items()}
    order = [label for item in answer if (label := str(item.value)) in found]
    if len(order) < len(answer) or any(3 * found[label].se > _MOST_ERROR for label in order):
        answer.unchecked("NumPyro could not compute every score closely")
    for a, b in combinations(order, 2):
        if found[a].value + (found[a].tolerance or 0) < found[b].value - (found[b].tolerance or 0):
            both = f"{found[a].value:.6g} and {found[b].value:.6g}"
            reason = f"`{a}` is ranked above `{b}`, but NumPyro scores them {both}"
            return replace(verdict, status=Status.DISAGREE, reason=reason)
    return replace(verdict, status=Status.AGREE, reason="the order is that of the scores from NumPyro's densities")


def _check_information(
    problem: Problem, targets: list[Target], scores: Floats, answer: Answer, sampling: Sampling
) -> Verdict:
    query = Query.of(*posed(problem).model, posed(problem).question.evidence)

    def recompute(perturbation: np.random.Generator | None) -> list[Information]:
        rng = np.random.default_rng(sampling.seed)
        found = mutual_information(replace(query, perturbation=perturbation), problem.step.about, targets, rng)
        return [found[target.label] for target in targets]

    comparison = Comparison(recompute)
    t_quantile = -stdtrit(REPLICATES - 1, _SIGNIFICANCE / (2 * max(len(targets), 1)))
    allowed = np.array([t_quantile * found.se + _ACCURACY[min(found.dimensions, 2)] for found in comparison.found])
    # Entropies lose digits as a correlation nears 1.
    allowed += np.minimum(1e-14 * 2.0 ** np.array([found.bits for found in comparison.found]), _MOST_ERROR)
    allowed += _BY_QUADRATURE * bool(answer["approximate"])
    comparison.compare(
        scores, lambda found: [own.bits for own in found], lambda i: f"the information in `{targets[i].label}`", allowed
    )
    for target, found, score, error in zip(targets, comparison.found, scores, allowed, strict=True):
        comparison.show(target.label, "bits", found.bits, score, found.se, error)
        if 3 * found.se > _MOST_ERROR:
            _scores(answer)[target.label].unchecked("its integral could be estimated only roughly")
    return comparison.verdict()


def _check_values(problem: Problem, targets: list[Target], scores: Floats, answer: Answer) -> Verdict:
    problem.model.require_values()
    asked = posed(replace(problem, model=replace(problem.model, strategy=None)))
    (network, values), question = asked.model, asked.question
    names = [target.name for target in targets]
    evidence: dict[str, Any] = {e.name: e.value for e in question.evidence if isinstance(e, Observation)}
    if len(evidence) < len(question.evidence) or network.open_decisions & ancestors(network, evidence):
        raise Unchecked("the evidence must be states that are known before any decision")
    plain = replace(Diagram.of(network, values, [*names, *evidence]), evidence=evidence)

    errors = IntegrationErrors(plain, answer)
    strategies: dict[str, dict[str, Policy]] = {}  # the best with each candidate, and under "" with none

    def recompute(perturbation: np.random.Generator | None) -> Floats:
        """Return the best expected utility with no candidate, and then with each."""
        diagram = plain.perturbed(perturbation) if perturbation else plain
        before, policies = best_strategy(diagram, {})
        found, strategies[""] = [before], policies
        for name in names:
            upstream = ancestors(network, [name])
            sees = {own: seen if own in upstream else union([seen, [name]]) for own, seen in diagram.sees.items()}
            try:
                value, strategies[name] = best_strategy(replace(diagram, sees=sees), policies)
                found.append(value)
            except Unchecked as reason:
                _scores(answer)[name].unchecked(str(reason))
                found.append(math.nan)
        return np.array(found)

    comparison = Comparison(recompute)
    before, *after = comparison.found
    error = errors.of_strategy(strategies[""], answer["expected_utility"])
    given = comparison.numbers(answer["expected_utility"], lambda found: found[0], "the best expected utility", error)
    comparison.show("utility", "mean", before, given, allowed=error)
    allowed = np.array(
        [error + errors.of_strategy(strategies.get(n, strategies[""]), _scores(answer)[n]) for n in names]
    )
    comparison.compare(
        scores,
        lambda found: found[1:] - found[0],
        lambda i: f"the value of `{names[i]}`",
        1e-11 * abs(before) + allowed,
    )
    for name, value, score, own in zip(names, after, scores, allowed, strict=True):
        if not math.isnan(value):
            comparison.show(name, "utility", value - before, score, allowed=1e-9 * (abs(value) + abs(before)) + own)
    return comparison.verdict()
