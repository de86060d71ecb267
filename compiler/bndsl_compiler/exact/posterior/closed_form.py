"""The answer of `infer` where the posterior is conjugate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.nonlinear.structure import varying_derived
from bndsl_compiler.exact.learning.posterior.conjugate import ConjugatePosterior
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.learning.source import RowSource
from bndsl_compiler.exact.posterior.summaries import summarised
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import GeneralPrior
from bndsl_compiler.ir.results import ParameterDraws, Summary

CLOSED_FORM = "closed form"


def closed_form(
    network: Network,
    source: RowSource,
    posterior: ConjugatePosterior,
    priors: Mapping[str, GeneralPrior],
    count: int,
    rng: np.random.Generator,
) -> ParameterDraws:
    """The draws are independent. Only the summaries of derived parameters come from them."""
    declared, derived, weights = network.parameters, varying_derived(network.parameters), np.full(count, 1 / count)
    tables = {name: replace(own, informed=own.informed | True) for name, own in posterior.tables.items()}
    posterior = replace(posterior, tables=tables)  # a row of a table that nothing informs follows its prior
    summaries = {name: Summary(*own[:4]) for name, own in posterior.marginals().items()}
    ess = {name: np.where(np.isnan(own.lower) & np.isnan(own.mean), np.nan, count) for name, own in summaries.items()}
    draws, (point, log_density) = posterior.draw(count, rng), posterior.interior()
    point = with_derived(declared, point)
    values = with_derived(
        declared, {n: np.broadcast_to(v, (count, *np.shape(v))) for n, v in point.items()} | draws, count
    )
    varying, evidence = {name: values[name] for name in declared if name in draws or name in derived}, None
    if (prior := JointPrior(declared, priors)).normalised:  # Bayes' rule holds at any point (Chib, 1995)
        evidence = source.loglik(network, point) + float(prior.log_density(point)[0]) - log_density
    found = ParameterDraws(varying, weights, point, CLOSED_FORM, summaries, ess, priors=priors, log_evidence=evidence)
    found = replace(found, log_evidence_error=None if evidence is None else 0.0)
    if not (shown := [name for name in declared if name in derived and not declared[name].literal]):
        return found
    errors = {name: Summary(*(0 * number for number in own)) for name, own in summaries.items()}
    unknown = {name: np.where(np.isnan(own) & declared[name].free, np.nan, point[name]) for name, own in ess.items()}
    unknown = dict(with_derived(declared, {**point, **unknown}))
    for name in shown:
        summaries[name], errors[name], ess[name] = summarised(values[name] + 0 * unknown[name], weights, 0)
    return replace(found, method=f"{CLOSED_FORM}, with independent draws for the derived parameters", mcse=errors)
