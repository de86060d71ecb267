"""Checks the approximate log likelihood of a series against independent runs of a particle filter."""

from __future__ import annotations

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.loglik import approximation_error
from bndsl.verification.record import Sampling, Status, Verdict
from bndsl.verification.series.passes import MOST_WORK, RUNS, total_work
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.progress import listening, report_progress
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.hoist import hoist_numbers
from bndsl_compiler.sampling.series.inference import SeriesInference
from bndsl_compiler.sampling.series.likelihood import require_known_parents
from bndsl_compiler.sampling.series.subnetworks import plan_subnetworks
from bndsl_compiler.sampling.unchecked import Unchecked

_STANDARD_ERRORS = 5.3  # Student's quantile for these runs, at one false alarm in 10,000
_MOST_SPREAD = 2.0  # among the runs' log likelihoods, beyond which the particles are too few


def check_by_particles(
    network: Network, parameters: Parameters, rows: Rows, answer: Answer, sampling: Sampling
) -> Verdict:
    """Compare `loglik` to within both Monte Carlo errors. A switching model's approximation has no stated error."""
    require_known_parents(network, rows.columns)
    network, parameters = hoist_numbers(network, parameters)
    subnets = plan_subnetworks(network, parameters, rows, simulate=True)
    if not any(subnet.simulated for subnet in subnets):
        raise Unchecked(f"the answer is approximate ({answer['approximate'].value})")
    if (work := rows.count * total_work(subnets, ())) > MOST_WORK:
        raise Unchecked(f"a particle filter would take too long over {rows.count:,} steps")
    inference, rng, totals = SeriesInference(subnets, work=work), np.random.default_rng(sampling.seed), []
    for done in range(RUNS):
        report_progress("running particles", done / RUNS)
        with listening(None):
            totals.append(rows.weighted_sum(inference.run(parameters, rows, rng).logliks))
    if not (spread := float(np.std(totals, ddof=1))) < _MOST_SPREAD:
        raise Unchecked("the runs of a particle filter differ too much to estimate the log likelihood")
    # A run is unbiased for the likelihood, so its logarithm is too low by about half its variance.
    found, error = float(np.mean(totals)) + spread**2 / 2, spread * np.sqrt((1 + spread**2 / 2) / RUNS)
    json = {"point": {"loglik": found}}
    if answer["loglik"].value is None:
        return Verdict(None, "", json=json)
    claimed = float(answer["loglik"].stated())
    allowed = _STANDARD_ERRORS * error + approximation_error(answer, rows.total_weight) + answer["loglik"].rounding
    if abs(found - claimed) > allowed:
        both = f"{found:.6g} ± {error:.2g} by a particle filter and {claimed:.6g} in the answer"
        return Verdict(Status.DISAGREE, f"the log likelihood is {both}", json=json)
    return Verdict(Status.AGREE, f"a particle filter finds the same log likelihood, ± {error:.2g}", json=json)
