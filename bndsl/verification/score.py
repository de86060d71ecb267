"""The check of `score`: the log likelihood, the number of free parameters, AIC and BIC."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.groups import check_groups
from bndsl.verification.learning.identification import Identified
from bndsl.verification.levels import ONLY_LAPLACE, require_same_method
from bndsl.verification.loglik import approximation_error, check_claimed_loglik, wrong_count
from bndsl.verification.particles import check_by_particles
from bndsl.verification.problem import Problem
from bndsl.verification.record import Estimate, Sampling, Status, Verdict
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.summands import LAPLACE
from bndsl_compiler.sampling.unchecked import Unchecked

TITLES = {"loglik": "log likelihood", "aic": "AIC", "bic": "BIC"}
_COUNTED = ("free_parameters", "aic", "bic")


@np.errstate(all="ignore")
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    """Check those of `rows`, `loglik`, `free_parameters`, `aic` and `bic` that the answer gives."""
    assert problem.data
    network, parameters = problem.model.network, problem.model.program.parameters
    if fault := wrong_count(answer["rows"], problem.data.count):
        return Verdict(Status.DISAGREE, fault)
    answer.ignore("error_estimate")
    report_progress("checking the log likelihood")
    analysis = FitAnalysis.at_values(network, problem.data, parameters)
    rows, by_particles = analysis.rows, bool(answer["approximate"] and network.dynamic and not network.grouped)
    try:
        if by_particles:
            verdict = check_by_particles(network, parameters, problem.data.rows, answer, sampling)
        elif not analysis.likelihood.summands and not answer["loglik"].value:
            raise Unchecked("the rows give no value of any node")
        else:
            require_same_method(analysis.likelihood, answer["approximate"].value)
            allowed = partial(approximation_error, answer, rows.total_weight)
            of_rows = partial(analysis.likelihood.loglik, parameters)
            verdict = check_claimed_loglik(answer["loglik"], of_rows, rows.total_weight, allowed)
    except Unchecked as reason:
        return Verdict(None, f"not checked: {reason}")
    if verdict.status not in (Status.AGREE, None) or (loglik := verdict.json["point"]["loglik"]) is None:
        return verdict
    if network.grouped and (by_level := check_groups(analysis, answer)).status is Status.DISAGREE:
        return by_level
    for key in ("loglik", "aic", "bic", "groups") if network.grouped and analysis.likelihood.method == LAPLACE else ():
        answer[key].unchecked(ONLY_LAPLACE)
    found = Identified(least=0, most=sum(int(parameter.free.sum()) for parameter in network.parameters.values()))
    doubt = ""
    try:
        if by_particles:
            raise Unchecked("a particle filter has no gradient, and so cannot count the parameters")
        if answer["identification_tested"].value is False:
            raise Unchecked("the parameters were too many to test which of them the data identifies")
        if any(answer[key] for key in _COUNTED):
            found = analysis.identified
    except Unchecked as reason:
        doubt = str(reason)
    return _check_criteria(verdict, answer, loglik, rows.total_weight, found, doubt)


def _check_criteria(
    verdict: Verdict, answer: Answer, loglik: float, rows: float, found: Identified, doubt: str
) -> Verdict:
    """Check the number of parameters, AIC and BIC. `doubt` says why NumPyro did not count the parameters, if so."""
    penalties = {"aic": 2.0, "bic": math.log(rows)}  # for each parameter
    claimed = answer["free_parameters"].number()
    span = f"{found.least:,}" if found.least == found.most else f"from {found.least:,} to {found.most:,}"
    if answer["free_parameters"] and not (claimed.is_integer() and found.least <= claimed <= found.most):
        reason = f"`free_parameters` is {claimed:g}, and NumPyro counts {span}"
        return Verdict(Status.DISAGREE, reason, json=verdict.json)
    # The answer's own log likelihood, which agreed, may differ from NumPyro's by more than the last digits.
    allowed = 2 * abs(np.nan_to_num(answer["loglik"].number() - loglik)) + 2e-9 * max(abs(loglik), rows)
    estimates = {(TITLES["loglik"], ""): Estimate(loglik, 0, answer["loglik"].value)}
    for key, penalty in penalties.items():
        if answer[key].value is None:
            continue
        given = float(answer[key].stated())
        if math.isnan(claimed):  # take the number of parameters that the criterion implies
            claimed = float(np.clip(np.round((given + 2 * loglik) / (penalty or 1)), found.least, found.most))
        value = penalty * claimed - 2 * loglik
        if abs(value - given) > allowed + answer[key].rounding:
            reason = f"{TITLES[key]} is {value:.12g} in NumPyro and {given:.12g} in the answer"
            return Verdict(Status.DISAGREE, reason, json=verdict.json)
        estimates[TITLES[key], ""] = Estimate(value, 0, given)
    if math.isnan(claimed):
        return replace(verdict, estimates=estimates)
    if doubt or found.least < found.most:
        for key in _COUNTED:
            answer[key].unchecked(doubt or f"NumPyro can only bound the number of parameters, {span}")
        return replace(verdict, estimates={key: e for key, e in estimates.items() if key[0] == TITLES["loglik"]})
    reason = "NumPyro finds the same log likelihood and number of parameters"
    return replace(verdict, status=Status.AGREE, reason=reason, estimates=estimates)
