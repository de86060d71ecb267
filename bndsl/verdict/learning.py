"""The verdict on `learn` and `score`, and draws from a fit's posterior. JAX is imported only once it is needed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bndsl.verdict.record import Sampling, Status, Verdict, worst
from bndsl_compiler.exact.learning.conjugate import conjugate_posterior
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error

if TYPE_CHECKING:
    from bndsl.verdict.learning_posterior import Study


class PosteriorDraws(list[Parameters]):
    note: str  # a sentence on how they were made


def verify_score(network: Network, parameters: Parameters, rows: Rows, loglik: float) -> Verdict:
    from bndsl.verdict.learning_point import check_loglik
    from bndsl_compiler.sampling.loading import double_precision
    from bndsl_compiler.sampling.posterior.likelihood import Unchecked, log_likelihood, loglik_function

    report_progress("checking the log likelihood")
    try:
        with double_precision():
            function = loglik_function(log_likelihood(network, parameters, rows))
            return check_loglik(function, parameters, loglik, rows.total_weight)
    except Unchecked as reason:
        return Verdict(None, f"not checked: {reason}")


def verify_fit(network: Network, rows: Rows, fit: Fit, sampling: Sampling) -> Verdict:
    """The log likelihood, then the maximum, then the posterior; each only if all before it agree."""
    from bndsl.verdict.learning_point import check_loglik
    from bndsl.verdict.learning_posterior import Study
    from bndsl_compiler.sampling.loading import double_precision
    from bndsl_compiler.sampling.posterior.likelihood import Unchecked, log_likelihood, loglik_function

    if fit.approximate:
        return Verdict(None, f"not checked: the fit is approximate ({fit.approximate})")
    report_progress("checking the log likelihood")
    with double_precision(), np.errstate(all="ignore"):
        try:
            study = Study(network, rows, fit, log_likelihood(network, fit.parameters, rows))
        except Unchecked as reason:
            return Verdict(None, f"not checked: {reason}")
        verdict = check_loglik(loglik_function(study.summands), fit.parameters, fit.loglik, rows.total_weight)
        if verdict.status is not Status.AGREE:
            return verdict
        try:
            return _verify_maximum(study, verdict, sampling)
        except Unchecked as reason:
            return replace(verdict, reason=f"{verdict.reason}; that alone was compared, since {reason}")


def posterior_draws(network: Network, rows: Rows, fit: Fit, count: int, sampling: Sampling) -> PosteriorDraws:
    """Whole sets of parameters. What the data does not determine mostly stays at the fit, and so widens nothing."""
    rng = np.random.default_rng(sampling.seed)
    if exact := conjugate_posterior(network, rows, fit):
        values, note = exact.draw(count, rng), "The intervals are from independent draws of the exact posterior."
    else:
        pooled, note = _sampled(network, rows, fit, sampling)
        available = len(next(iter(pooled.values())))
        chosen = np.tile(rng.permutation(available), math.ceil(count / available))[:count]
        values = {name: drawn[chosen] for name, drawn in pooled.items()}
    draws = PosteriorDraws({**fit.parameters, **{n: v[k, ...] for n, v in values.items()}} for k in range(count))
    draws.note = note
    return draws


def _verify_maximum(whole: Study, likelihood: Verdict, sampling: Sampling) -> Verdict:
    from bndsl.verdict.learning_point import check_peak
    from bndsl.verdict.learning_posterior import MOST_DIFFERENTIATED, posterior_verdict
    from bndsl_compiler.sampling.posterior.likelihood import Unchecked

    if not whole.fit.converged:
        raise Unchecked("learning stopped before it reached a maximum")
    study = whole.within(MOST_DIFFERENTIATED, math.inf, sampling.seed)
    if whole.learned and not study.learned:
        raise Unchecked("the network is too large to differentiate")
    if not study.density.size:
        raise Unchecked("no value is free to move")
    report_progress("checking the maximum")
    point = check_peak(study.peak, study.fit, study.rows.total_weight)
    json = {"point": {**likelihood.json["point"], **point.json}}
    if point.status is not Status.AGREE:
        return replace(point, json=json)
    posterior, notes = posterior_verdict(study, sampling), []
    if left_out := study.lacking(whole):
        notes.append(f"The maximum was checked in a seeded choice of the parameters, leaving out {left_out}.")
    return replace(
        posterior,
        status=worst([point.status, posterior.status]),
        reason="; ".join(filter(None, [f"{likelihood.reason} and {point.reason}", posterior.reason])),
        json={**json, **posterior.json},
        notes=(*notes, *posterior.notes),
    )


def _sampled(network: Network, rows: Rows, fit: Fit, sampling: Sampling) -> tuple[Parameters, str]:
    from bndsl.verdict.learning_posterior import Study, sample_posterior
    from bndsl_compiler.sampling.loading import double_precision
    from bndsl_compiler.sampling.posterior.likelihood import Unchecked, log_likelihood

    try:
        with double_precision(), np.errstate(all="ignore"):
            sample = sample_posterior(
                Study(network, rows, fit, log_likelihood(network, fit.parameters, rows)), sampling
            )
    except Unchecked as reason:
        hint = "Leave out `with interval`, or give the parameters priors."
        raise error(f"there is no posterior to take an interval from: {reason}", hint=hint) from None
    return {name: drawn.reshape(-1, *drawn.shape[2:]) for name, drawn in sample.values.items()}, sample.note
