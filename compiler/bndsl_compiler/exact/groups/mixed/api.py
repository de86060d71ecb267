"""The log likelihood, the posterior and the fit of a mixed model."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import congruence, matvec
from bndsl_compiler.exact.groups.mixed.identification import identify_mixed
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective, Point
from bndsl_compiler.exact.groups.mixed.search import fit_mixed
from bndsl_compiler.exact.groups.mixed.standard_errors import mixed_standard_errors
from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.exact.learning.derivatives.standard_errors import StandardErrors
from bndsl_compiler.exact.learning.nonlinear.structure import with_freedom
from bndsl_compiler.exact.learning.source import RowSource, decisions_as_inputs, source_of
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints, Parameters
from bndsl_compiler.ir.priors import in_priors
from bndsl_compiler.ir.results import Fit, GroupedLoglik, LevelPosterior
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import error, listing


@np.errstate(all="ignore")
def mixed_loglik(network: Network, values: Parameters, rows: Rows) -> GroupedLoglik | None:
    """Return None unless this is a mixed model whose effects have a mode."""
    if not (found := _integrated(network, values, rows, np.zeros(0, dtype=np.intp))):
        return None
    objective, point, error = found
    return GroupedLoglik(objective.loglik(point), objective.method, error)


@np.errstate(all="ignore")
def mixed_posterior(network: Network, values: Parameters, rows: Rows, at: Ints) -> LevelPosterior | None:
    if not (found := _integrated(network, values, rows, at)):
        return None
    objective, point, error = found
    effects, asked = objective.model.effects, objective.model.asked
    weights, noise, covs = point.integral.posterior(asked)
    means, loadings = (part if part.shape[-1] == 1 else part[..., asked] for part in effects.affine(values))
    covs = np.broadcast_to(congruence(loadings, covs), (len(weights), *loadings.shape[:2], len(at)))
    return LevelPosterior(weights, {}, effects.places, means + matvec(loadings, noise), covs, objective.method, error)


@np.errstate(all="ignore")
def learn_mixed(
    network: Network,
    supplied: Parameters,
    rows: Rows | RowSource,
    options: LearnOptions,
    rng: np.random.Generator,
    starts: Sequence[Parameters] = (),
) -> Fit | None:
    """Return None unless this is a mixed model. REML is refused for any other."""
    model = _model(network, supplied, rows)
    if options.reml and not (model and model.gaussian and all(r.number is not None for _, r in model.spans)):
        hint = "It needs Gaussian effects and scalar Gaussian responses, all other parents observed, and no `[t]`."
        raise error("REML is only for linear mixed models and regressions", hint=f"{hint} Leave out `reml`.")
    fixed = model.linear_parameters if options.reml and model else ()
    if names := sorted(n for n in fixed if network.parameters[n].prior or n in in_priors(network.parameters)):
        hint = "Leave out `reml`, or the prior."
        raise error(f"REML integrates out {listing(names)} under a flat prior, so it can have no other", hint=hint)
    if not model:
        return None
    fit = fit_mixed(model, supplied, options, rng, starts)
    return replace(fit, parameters=with_derived(network.parameters, fit.parameters))


@np.errstate(all="ignore")
def mixed_errors(
    network: Network, fit: Fit, rows: Rows | RowSource, unidentified: Collection[str]
) -> StandardErrors | None:
    model = _model(network, fit.parameters, rows) if fit.converged else None
    return mixed_standard_errors(model, fit, unidentified) if model else None


@np.errstate(all="ignore")
def mixed_identification(network: Network, values: Parameters, rows: Rows | RowSource) -> Identification | None:
    unpenalised = {name: parameter.without_prior() for name, parameter in network.parameters.items()}
    model = _model(replace(network, parameters=unpenalised), values, rows)
    return identify_mixed(model, values) if model and model.has_exogenous_columns else None


def _model(network: Network, values: Parameters, rows: Rows | RowSource) -> MixedModel | None:
    return MixedModel.of(decisions_as_inputs(network), values, source_of(rows).gathered("a mixed model"))


def _integrated(
    network: Network, values: Parameters, rows: Rows, at: Ints
) -> tuple[Objective, Point, float | None] | None:
    if not (
        model := MixedModel.of(with_freedom(decisions_as_inputs(network), (), network.parameters), values, rows, at)
    ):
        return None
    objective = Objective(model, values)
    return (objective, *objective.refined(point)) if (point := objective.at(objective.space.start)) else None
