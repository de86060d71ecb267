"""Draws from a fit's posterior, for credible intervals on answers. A conjugate posterior needs no JAX."""

from __future__ import annotations

import math

import numpy as np

from bndsl.verification.record import Sampling
from bndsl_compiler.exact.learning.api import RowSource, source_of
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error


class PosteriorDraws(list[Parameters]):
    note: str  # a sentence on how they were made


def posterior_draws(
    network: Network, rows: Rows | RowSource, fit: Fit, count: int, sampling: Sampling
) -> PosteriorDraws:
    """Draw `count` complete sets of parameters. Unidentified entries mostly stay at the fit, and widen no interval."""
    rng = np.random.default_rng(sampling.seed)
    if exact := conjugate_posterior(network, rows, fit):
        values, note = exact.draw(count, rng), "The intervals are from independent draws of the exact posterior."
    else:
        pooled, note = _sampled(network, source_of(rows).gathered("an interval"), fit, sampling)
        available = len(next(iter(pooled.values())))
        chosen = np.tile(rng.permutation(available), math.ceil(count / available))[:count]
        values = {name: drawn[chosen] for name, drawn in pooled.items()}
    each = ({**fit.parameters, **{name: drawn[k, ...] for name, drawn in values.items()}} for k in range(count))
    draws = PosteriorDraws(with_derived(network.parameters, one) for one in each)
    draws.note = note
    return draws


def _sampled(network: Network, rows: Rows, fit: Fit, sampling: Sampling) -> tuple[Parameters, str]:
    from bndsl.verification.learning.fit_analysis import FitAnalysis
    from bndsl.verification.learning.sampling import sample_posterior
    from bndsl_compiler.sampling.unchecked import Unchecked

    try:
        sample = sample_posterior(FitAnalysis(network, rows, fit, for_chains=True), sampling)
    except Unchecked as reason:
        hint = "Leave out `with interval`, or give the parameters priors."
        raise error(f"there is no posterior to take an interval from: {reason}", hint=hint) from None
    return {name: drawn.reshape(-1, *drawn.shape[2:]) for name, drawn in sample.values.items()}, sample.note
