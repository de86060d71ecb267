"""The posterior of the parameters: in closed form, else by importance sampling, else by Hamiltonian Monte Carlo."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.nonlinear.structure import varying_derived
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.learning.source import RowSource, decisions_as_inputs, source_of
from bndsl_compiler.exact.posterior.choice import Choice
from bndsl_compiler.exact.posterior.closed_form import closed_form
from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.hamiltonian import hamiltonian_sample
from bndsl_compiler.exact.posterior.importance import Sample, bridged, defensive, importance_sample
from bndsl_compiler.exact.posterior.labels import Labels
from bndsl_compiler.exact.posterior.mode import Mode, shares_of
from bndsl_compiler.exact.posterior.proposals import Proposal
from bndsl_compiler.exact.posterior.propriety import plateau_notes, ridge, short_of_plateaus
from bndsl_compiler.exact.posterior.search import all_modes, density_of, first_mode
from bndsl_compiler.exact.posterior.starts import Start, find_start
from bndsl_compiler.exact.posterior.summaries import summarised
from bndsl_compiler.exact.posterior.tails import tail_indices
from bndsl_compiler.exact.posterior.trust import mode_notes, problems_of
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import GeneralPrior, Parameters
from bndsl_compiler.ir.priors import effective_priors
from bndsl_compiler.ir.results import ParameterDraws
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import InferOptions, LearnOptions
from bndsl_grammar.diagnostics import Error, error

_MINOR = 0.02  # the share of the mass in modes that the chains may leave out


@np.errstate(all="ignore")
def infer(
    network: Network,
    parameters: Parameters,
    rows: Rows | RowSource,
    options: InferOptions,
    seed: int | np.random.Generator,
) -> ParameterDraws:
    """Return the posterior on all the rows. `parameters` holds the values that the user supplied, and NaN elsewhere."""
    rng, source = np.random.default_rng(seed), source_of(rows)
    start = find_start(network, parameters, source, LearnOptions(restarts=options.restarts), rng)
    network = decisions_as_inputs(network)
    priors = effective_priors(network, parameters, source.sample(network), None if start.failure else start.fit)
    if not priors:
        raise error("the model has no free parameter, so it has no posterior", hint="Leave a value out, or write `?`.")
    variances = [prior for name, prior in priors.items() if network.parameters[name].kind.is_variance]
    conjugate = all(prior.family.startswith("Inv") for prior in variances)  # as a default need not be
    if conjugate and start.fit and (posterior := conjugate_posterior(network, source, start.fit)):
        return closed_form(network, source, posterior, priors, options.draws, rng)
    if start.failure and variances and all(prior.default for prior in priors.values()) and source.complete(network):
        source.loglik(network, start.values)  # raises an error if the fault lies in a row
        own, hint = start.failure.diagnostics[0], "Give the parameters proper priors."  # in place of 1/variance
        raise error(f"the posterior is improper: {own.message}", own.span, hint, own.place)
    try:
        return _sampled(Choice(network, source, start.values), network, start, priors, options.draws, rng)
    except Error as failure:
        if not start.failure or start.failure.diagnostics[0].place or isinstance(failure, NotExact):
            raise start.failure or failure from None
        own, cause = failure.diagnostics[0], start.failure.diagnostics[0].message
        raise error(own.message, own.span, f"{own.hint} `learn` fails too: {cause}.") from None


class _Run(NamedTuple):
    sample: Sample
    mode: Mode
    labels: Labels | None = None
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()


def _sampled(
    choice: Choice,
    network: Network,
    start: Start,
    priors: Mapping[str, GeneralPrior],
    wanted: int,
    rng: np.random.Generator,
) -> ParameterDraws:
    density, normalised = density_of(network, choice, priors), JointPrior(network.parameters, priors).normalised
    if density.space.active.any():
        run = _run(choice, network, density, start, wanted, normalised, rng)
        method = "Hamiltonian Monte Carlo" if run.sample.chains else "importance sampling"
    else:  # all that the rows inform is integrated out, and is drawn exactly
        points, mode, method = np.zeros((wanted, 0)), Mode(np.zeros(0), np.eye(0), 0.0), "independent draws"
        run = _Run(Sample(points, np.full(wanted, 1 / wanted), {}, (float(density(points[:1])[0]), 0.0)), mode)
    if approximate := density.likelihood.approximate:
        method += f", on a likelihood by {approximate}"
    draws = _summarised(density, run.sample, run.mode, method, rng)
    draws = replace(draws, problems=tuple(run.problems), notes=tuple(run.notes), priors=priors, approximate=approximate)
    if run.labels:
        draws = replace(draws, labelling=run.labels.rising, copies=run.labels.count)
    if not (normalised and (integral := run.sample.log_integral) and math.isfinite(sum(integral))):
        return draws
    return replace(draws, log_evidence=integral[0] + math.log(draws.copies), log_evidence_error=integral[1])


def _run(
    choice: Choice,
    network: Network,
    density: Density,
    start: Start,
    wanted: int,
    with_integral: bool,
    rng: np.random.Generator,
) -> _Run:
    source = choice.source
    if not (first := first_mode(density, start.values, bool(start.failure) and not start.fit, rng)):
        hint = "Check that the priors allow values under which the rows can occur, or give starting values."
        raise error("no values were found that both the priors and the rows allow", hint=hint)
    labels = Labels(network, source.sample(network), density, first, rng)
    modes = all_modes(network, density, first, labels, start.fit.rivals if start.fit else ())
    notes, proposal = [*labels.notes, *mode_notes(density, modes)], Proposal.around(modes)
    undetermined = ridge(network, source, density, modes[0]) if choice.may_have_ridge else []
    box = short_of_plateaus(density, modes) if labels.has_states else np.array([-np.inf, np.inf])
    # States may merge, and a heavy tail may widen into a cone, far from where a proposal's own draws go.
    guard = defensive(density, proposal, box, rng) if labels.has_states or density.space.stretches else None
    sample, proposal = importance_sample(density, proposal, wanted, choice.may_have_ridge, rng, guard)
    notes += plateau_notes(density, modes[0], proposal, rng) if labels.has_states else []
    if sample and not undetermined:  # on a curved ridge, good weights may come from one short stretch of it
        return _Run(sample, modes[0], labels, notes)
    if len(modes) > 1 and shares_of(modes)[0] > 1 - _MINOR:
        proposal = Proposal.around(modes[:1])
        notes.append("The chains stay in the largest mode.")
    sample = hamiltonian_sample(density, proposal, wanted, rng)
    if problems := list(problems_of(density, sample, modes, undetermined, wanted)):
        return _Run(sample, modes[0], labels, notes, problems)
    if count := int(sample.diagnostics["divergences"]):
        notes.append(f"{count:,} of {len(sample.points):,} paths diverged, so a narrow corner may have too few draws.")
    if sample.diagnostics["ess_bulk"] < wanted:
        notes.append(f"The chains mix slowly, so they were stopped short of {wanted:,} effective draws.")
    integral = bridged(density, proposal, sample, rng) if with_integral else None
    return _Run(sample._replace(log_integral=integral), modes[0], labels, notes)


def _summarised(density: Density, sample: Sample, mode: Mode, method: str, rng: np.random.Generator) -> ParameterDraws:
    space, weights, chains = density.space, sample.weights, sample.chains
    declared, derived = space.declared, varying_derived(space.declared)
    sets = with_derived(declared, density.likelihood.completed(space.sets(sample.points)[0], rng), len(weights))
    values = {name: np.array(sets[name]) for name, p in declared.items() if p.any_free or name in derived}
    means = {name: np.asarray(np.tensordot(weights, sets[name], 1)) for name in density.likelihood.integrated}
    point = with_derived(declared, {**space.values(mode.centre), **means})
    unknown = {name: np.where(flags, np.nan, point[name]) for name, flags in space.entries(~space.active).items()}
    unknown, summaries, errors, sizes = dict(with_derived(declared, {**point, **unknown})), {}, {}, {}
    indices = tail_indices(density, sample, mode.centre)
    for name in (name for name in values if declared[name].any_free or not declared[name].literal):
        index = indices.get(name, 0.0)
        known = np.where((index > 0) | (name in density.with_moments), index, np.nan)
        summaries[name], errors[name], sizes[name] = summarised(
            values[name] + 0 * unknown[name], weights, chains, known
        )
    return ParameterDraws(values, weights, point, method, summaries, sizes, errors, chains, sample.diagnostics)
