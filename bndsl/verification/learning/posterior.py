"""The verdict on a fit's posterior, which is compared with MCMC if it has a closed form, and otherwise summarised."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.learning.conjugate import check_summaries
from bndsl.verification.learning.estimates import estimates, summarise
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.sampling import sample_posterior
from bndsl.verification.learning.summaries import distinct_entries, summary_json
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.ir.parameters import entry_label
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing


def posterior_verdict(analysis: FitAnalysis, exact: Answer, sampling: Sampling) -> Verdict:
    """Return a verdict whose status is None unless an exact posterior was compared."""
    if not (len(exact) or analysis.density.origin):
        return Verdict(None, "")
    if not (len(exact) or sampling.keep_draws):
        return Verdict(None, "", notes=("For 95% intervals from MCMC, add `--json` or `--report out.html`.",))
    network = analysis.network
    labels = []
    try:
        labels = [
            entry_label(network.parameters[name], tuple(index))
            for name, flags in analysis.unidentified.items()
            for index in np.argwhere(flags & distinct_entries(network.parameters[name]))
        ]
        verdict = check_summaries(analysis, exact, sampling) if exact else _described(analysis, sampling)
    except Unchecked as reason:
        exact.unchecked(str(reason))
        verdict = Verdict(None, "", notes=() if exact else (f"The posterior was not sampled: {reason}.",))
    notes = (f"No interval for {listing(labels, most=6)}, which the data does not determine.",) if labels else ()
    summaries = {"exact": exact.value, "mcmc": None, **verdict.json, "unidentified": labels}
    return replace(verdict, json={"posterior": summaries}, notes=verdict.notes + notes)


def _described(analysis: FitAnalysis, sampling: Sampling) -> Verdict:
    sample = sample_posterior(analysis, sampling)
    summaries = {
        name: summarise(draws, analysis.unidentified.get(name, False)) for name, draws in sample.values.items()
    }
    if not sample.by_chains:
        summaries = {name: replace(summary, rhat=summary.rhat + np.nan) for name, summary in summaries.items()}
    json = {"mcmc" if sample.by_chains else "approximate": summary_json(analysis.network, summaries)}
    draws = sample.values if sample.by_chains else {}
    return Verdict(None, "", estimates(analysis.network, summaries, {}), json, draws, (sample.note,))
