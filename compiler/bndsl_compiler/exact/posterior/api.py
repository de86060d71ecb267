"""The public interface of `infer`."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.api import RowSource, learn, source_of
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.exact.quadrature.batch import row_logliks
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.priors import weak_priors
from bndsl_compiler.ir.results import LeaveOneOut, ParameterDraws, Summary
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import InferOptions, LearnOptions
from bndsl_grammar.diagnostics import error


def infer(
    network: Network,
    parameters: Parameters,
    rows: Rows | RowSource,
    options: InferOptions,
    seed: int | np.random.Generator,
) -> ParameterDraws:
    """Return the posterior on all the rows. `parameters` holds the values that the user supplied, and NaN elsewhere."""
    rng = np.random.default_rng(seed)
    fit = learn(network, parameters, rows, LearnOptions(restarts=options.restarts), rng)
    if not (posterior := conjugate_posterior(network, rows, fit)):
        raise error("this posterior has no closed form")
    count = options.draws
    summaries = {name: Summary(*own[:4]) for name, own in posterior.marginals().items()}
    ess = {name: np.where(np.isnan(own.lower), np.nan, count) for name, own in summaries.items()}
    draws, weights, priors = posterior.draw(count, rng), np.full(count, 1 / count), weak_priors(network, fit)
    return ParameterDraws(draws, weights, fit.parameters, "closed form", summaries, ess, default_priors=priors)


def pointwise_logliks(
    network: Network, draws: ParameterDraws, rows: Rows | RowSource, places: Ints
) -> tuple[str, Floats] | str:
    """Return the unit, and its unweighted log likelihoods (places, units) at some draws; or why there are none."""
    table = source_of(rows).gathered("the log likelihood of each row")
    return "row", np.array([row_logliks(network, draws.at(place), table) for place in places])


def leave_one_out(network: Network, draws: ParameterDraws, rows: Rows | RowSource) -> LeaveOneOut | str:
    """Return PSIS-LOO, or a sentence that says why there is none."""
    return "It is not computed for this model."
