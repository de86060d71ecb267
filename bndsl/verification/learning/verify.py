"""The check of `learn`: the counts, the constraints, the log likelihood, the maximum, and then the posterior."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bndsl.data.datasets import Data
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.learning.claims import broken_constraint, claimed_fit, claimed_values
from bndsl.verification.learning.coefficients import check_derived, check_errors
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.groups import check_groups
from bndsl.verification.learning.maximum import check_maximum
from bndsl.verification.learning.posterior import posterior_verdict
from bndsl.verification.learning.rounded import at_nearby_maximum
from bndsl.verification.learning.truth import check_truth
from bndsl.verification.levels import ONLY_LAPLACE, require_same_method
from bndsl.verification.loglik import approximation_error, check_claimed_loglik, wrong_count
from bndsl.verification.particles import check_by_particles
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Status, Verdict, worst
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Parameters, entry_label
from bndsl_compiler.ir.parts import whole_names
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import MISSING_STATE, Rows, is_missing
from bndsl_compiler.sampling.summands import LAPLACE
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing


@np.errstate(all="ignore")
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    """Make the comparisons in turn, and stop at the first that does not agree."""
    assert problem.data
    answer.ignore("iterations", "trace", "error_estimate")
    answer["posterior"].ignore("mcmc", "approximate")
    network, given = problem.model.network, problem.model.program.parameters
    data = problem.data
    fit = claimed_fit(problem, answer)
    if fault := (
        wrong_count(answer["rows"], data.count)
        or _wrong_missing(network, data, answer["missing"])
        or _wrong_censored(network, data, answer["censored"])
        or broken_constraint(network, given, fit.parameters)
    ):
        return Verdict(Status.DISAGREE, fault)
    if fit.approximate and network.dynamic and not network.grouped:
        return _check_approximate_series(problem, answer, fit, sampling)
    written = claimed_values(network, given, answer["parameters"])
    for_chains = sampling.keep_draws or len(answer["posterior"]["exact"]) > 0
    analysis = FitAnalysis.shared(network, data, fit, for_chains, written)
    verdicts: list[Verdict] = []
    try:
        for verdict in _comparisons(problem, answer, analysis, fit.converged, sampling):
            verdicts.append(verdict)
            if verdict.status not in (Status.AGREE, None):
                return replace(verdict, json=_joined_json(verdicts))
    except Unchecked as cause:
        return Verdict(None, f"not checked: {cause}")
    if analysis.likelihood.method == LAPLACE:
        _list_unchecked(answer, ONLY_LAPLACE, "loglik", "derived", "groups")
    status = worst(verdict.status for verdict in verdicts)
    return replace(verdicts[-1], status=status, reason=_joined_reason(verdicts), json=_joined_json(verdicts))


def _check_approximate_series(problem: Problem, answer: Answer, fit: Fit, sampling: Sampling) -> Verdict:
    assert problem.data
    network = problem.model.network
    try:
        verdict = check_by_particles(network, fit.parameters, problem.data.rows, answer, sampling)
    except Unchecked as reason:
        return Verdict(None, f"not checked: {reason}")
    _list_unchecked(answer, "a particle filter has no gradient, and so cannot test a maximum")
    analysis = FitAnalysis(network, problem.data.rows, fit)
    verdicts = [check_derived(analysis, answer["derived"])]
    try:
        if answer["truth"] and problem.data.truth:
            verdicts.append(check_truth(analysis, problem.data.truth, answer["truth"]))
    except Unchecked as reason:
        answer["truth"].unchecked(str(reason))
    return next((fault for fault in verdicts if fault.status), verdict)


def _comparisons(
    problem: Problem, answer: Answer, analysis: FitAnalysis, converged: bool, sampling: Sampling
) -> Iterator[Verdict]:
    assert problem.data
    report_progress("checking the log likelihood")
    require_same_method(analysis.likelihood, answer["approximate"].value)
    given = problem.model.program.parameters
    loglik = partial(analysis.likelihood.loglik, analysis.fit.parameters)
    stated = approximation_error(answer, analysis.rows.total_weight)

    def rounding_error() -> float:
        """Allow for an answer that gives the log likelihood of its values before they were rounded."""
        if not (converged and analysis.is_rounded):
            return analysis.rounding_error + stated
        at_maximum = analysis.likelihood.loglik(at_nearby_maximum(analysis).fit.parameters)
        return max(analysis.rounding_error, 1.001 * abs(at_maximum - loglik())) + stated

    yield check_claimed_loglik(answer["loglik"], loglik, analysis.rows.total_weight, rounding_error)
    if analysis.density.restricted and answer["restricted_loglik"].value is not None:
        yield _check_restricted(analysis, answer["restricted_loglik"], rounding_error)
    yield _check_unused(analysis, given)
    yield check_derived(analysis, answer["derived"])
    if answer["truth"] and problem.data.truth:
        yield check_truth(analysis, problem.data.truth, answer["truth"])
    if not converged:
        _list_unchecked(answer, "learning stopped before it reached a maximum")
        answer["posterior"]["exact"].unchecked("learning stopped before it reached a maximum")
        yield check_groups(analysis, answer)
        return
    report_progress("checking the maximum")
    try:
        maximum = check_maximum(analysis, given, problem.step.options)
    except Unchecked as reason:
        _list_unchecked(answer, str(reason))
    else:
        yield replace(maximum, json={"point": maximum.json})
        yield check_errors(analysis, answer["standard_errors"], answer["intervals"])
    try:
        if answer["unidentified"] and answer["identification_tested"].value is not False:
            yield _check_unidentified(analysis, answer["unidentified"])
    except Unchecked as reason:
        answer["unidentified"].unchecked(str(reason))
    yield check_groups(analysis, answer)
    yield posterior_verdict(analysis, answer["posterior"]["exact"], sampling)


def _check_restricted(analysis: FitAnalysis, answer: Answer, rounding_error: Callable[[], float]) -> Verdict:
    density = analysis.density
    term = density.restriction.at(np.zeros((1, density.size)))[0].sum() if len(density.restriction.places) else 0.0

    def restricted(rng: np.random.Generator | None) -> float:
        return analysis.likelihood.loglik(analysis.fit.parameters, rng) + float(term)

    verdict = check_claimed_loglik(answer, restricted, analysis.rows.total_weight, lambda: rounding_error() + 1e-6)
    return Verdict(verdict.status, verdict.reason.replace("log likelihood", "restricted log likelihood"))


def _list_unchecked(answer: Answer, reason: str, *others: str) -> None:
    """List the values as unchecked, and whatever else is right only at a maximum."""
    answer["parameters"].unchecked(reason)
    for key in ("standard_errors", "intervals", *others):
        if answer[key].has_number:
            answer[key].unchecked(reason)


def _joined_reason(verdicts: list[Verdict]) -> str:
    findings = [verdict.reason.removeprefix("NumPyro finds ") for verdict in verdicts if verdict.reason]
    if not findings:
        return "not checked: no maximum"
    *others, last = findings
    return f"NumPyro finds {', '.join(others)} and {last}" if others else f"NumPyro finds {last}"


def _joined_json(verdicts: list[Verdict]) -> dict[str, Any]:
    json: dict[str, Any] = {}
    for verdict in verdicts:
        for key, part in verdict.json.items():
            json[key] = json.get(key, {}) | part
    return json


def _wrong_missing(network: Network, data: Data, answer: Answer) -> str:
    """Count the missing cells of each column that has a value in some row, or that the answer names."""
    counts, claimed = data.totals(partial(_missing_cells, network)), dict(answer.items())
    faults = [wrong_count(part, counts[label]) for label, part in claimed.items()]
    faults += [
        f"`{answer.place}` leaves out `{label}`, which is missing in {count:,} of the rows"
        for label, count in counts.items()
        if answer and label not in claimed and 0 < count < data.count
    ]
    return next(filter(None, faults), "")


def _wrong_censored(network: Network, data: Data, answer: Answer) -> str:
    counts = data.totals(partial(_censored_cells, network)) if len(answer) else Counter()
    return next(filter(None, (wrong_count(part, counts[name]) for name, part in answer.items())), "")


def _censored_cells(network: Network, rows: Rows) -> dict[str, int]:
    """Count the rows in which each variable has a value, and one of its censoring conditions holds."""
    flags: dict[str, Flags] = {}
    for name in network.nodes.keys() & rows.columns.keys():
        for condition in (one.condition for case in network.nodes[name] for one in case.distribution.censoring):
            states = np.roll(rows.columns.get(condition.ref.name, MISSING_STATE), condition.ref.lag)
            holds = np.isin(states, condition.states) & ~is_missing(rows.columns[name][0])
            flags[name] = holds | flags.get(name, False)
    return {name: int(own.sum()) for name, own in flags.items()}


def _missing_cells(network: Network, rows: Rows) -> dict[str, int]:
    return {
        label: int(np.count_nonzero(mask))
        for name, column in rows.columns.items()
        for label, mask in zip(network.variables[name].labels, np.atleast_2d(is_missing(column)), strict=True)
    }


def _check_unused(analysis: FitAnalysis, given: Parameters) -> Verdict:
    """Check that the parameters on which the objective does not depend kept the values that they had."""
    for name, parameter in analysis.network.parameters.items():
        if name in analysis.density.origin or parameter.formula is not None:
            continue
        value = analysis.fit.parameters[name]
        changed = np.argwhere(np.abs(value - given[name]) > rounding(value) + 1e-9 * np.abs(value))
        if len(changed):
            index = tuple(changed[0])
            both = f"{value[index]:.12g}, but no row informs it, and it was {given[name][index]:.12g}"
            return Verdict(Status.DISAGREE, f"`{entry_label(parameter, index)}` is {both}")
    return Verdict(None, "")


def _check_unidentified(analysis: FitAnalysis, answer: Answer) -> Verdict:
    """Check the list of the parameters that the data does not identify."""
    claimed = {part.value for part in answer if isinstance(part.value, str)}
    if len(claimed) != len(answer):
        raise answer.malformed("a list of the names of parameters")
    # At a maximum of the likelihood itself, the Hessian shows when there is nothing to find.
    penalised = any(p.has_prior or p.regularizer for p in analysis.network.parameters.values())
    flat = analysis.density.size and any(subspace.directions.size for subspace in analysis.curvature.flat)
    if claimed or penalised or flat:
        found = analysis.identified
        if names := sorted({*whole_names(analysis.network, found.surely_unidentified)} - claimed):
            return Verdict(Status.DISAGREE, f"other values of {listing(names)} fit as well, which the answer omits")
        if names := sorted(claimed - {*whole_names(analysis.network, found.possibly_unidentified)}):
            return Verdict(Status.DISAGREE, f"the data identifies {listing(names)}, which the answer denies")
    return Verdict(None, "")
