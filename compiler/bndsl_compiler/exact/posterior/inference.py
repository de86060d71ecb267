"""The posterior of the parameters: in closed form, else by importance sampling, else by Hamiltonian Monte Carlo."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.nonlinear.structure import varying_derived
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.learning.source import RowSource, decisions_as_inputs, source_of
from bndsl_compiler.exact.posterior.choice import Choice
from bndsl_compiler.exact.posterior.closed_form import closed_form
from bndsl_compiler.exact.posterior.density import Density
from bndsl_compiler.exact.posterior.diagnostics import bulk_size, log_sum, r_hat
from bndsl_compiler.exact.posterior.hamiltonian import MOST_DIVERGENT, hamiltonian_sample
from bndsl_compiler.exact.posterior.importance import Sample, bridged, importance_sample
from bndsl_compiler.exact.posterior.labels import Labels
from bndsl_compiler.exact.posterior.mode import Mode
from bndsl_compiler.exact.posterior.proposals import Proposal
from bndsl_compiler.exact.posterior.propriety import plateau_notes, require_identified
from bndsl_compiler.exact.posterior.search import all_modes, density_of, first_mode
from bndsl_compiler.exact.posterior.starts import Start, find_start
from bndsl_compiler.exact.posterior.summaries import summarised
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Parameters
from bndsl_compiler.ir.priors import effective_priors
from bndsl_compiler.ir.results import ParameterDraws
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import InferOptions, LearnOptions
from bndsl_grammar.diagnostics import Error, error, listing

_UNMIXED, _FEWEST = 1.05, 200  # an R-hat, and an effective size, beyond which chains cannot be trusted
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
        own = start.failure.diagnostics[0]  # complete rows have the default 1/variance, which is improper
        raise error(
            f"the posterior is improper: {own.message}", own.span, "Give the parameters proper priors.", own.place
        )
    try:
        return _sampled(network, source, start, priors, options.draws, rng)
    except Error as failure:
        if not start.failure or not failure.diagnostics[0].message.startswith("the posterior is improper"):
            raise start.failure or failure from None
        own, cause = failure.diagnostics[0], start.failure.diagnostics[0].message
        raise error(own.message, own.span, f"{own.hint} `learn` fails too: {cause}.") from None


def _sampled(
    network: Network,
    source: RowSource,
    start: Start,
    priors: Mapping[str, GeneralPrior],
    wanted: int,
    rng: np.random.Generator,
) -> ParameterDraws:
    density, notes = density_of(network, Choice(network, source, start.values), priors), list[str]()
    if not density.space.active.any():  # all that is left is integrated out, and is drawn exactly
        logs, copies, modes = density(np.zeros((1, 0))), 1, [Mode(np.zeros(0), np.eye(0), 0.0)]
        sample = Sample(np.zeros((wanted, 0)), np.full(wanted, 1 / wanted), {}, (float(logs[0]), 0.0))
        method, proposal = "independent draws", Proposal.around(modes)
        rising: tuple[tuple[tuple[str, int], ...], ...] = ()
    else:
        if not (mode := first_mode(density, start.values, priors, bool(start.failure) and not start.fit, rng)):
            hint = "Check that the priors allow values under which the rows can occur, or give starting values."
            raise error("no values were found that both the priors and the rows allow", hint=hint)
        labels = Labels(network, source.sample(network), density, mode, rng)
        modes = all_modes(network, density, mode, labels, start.fit.rivals if start.fit else ())
        notes, copies, rising = labels.notes + list(_mode_notes(density, modes)), labels.count, labels.rising
        found, proposal = importance_sample(density, Proposal.around(modes), wanted, rng)
        notes += plateau_notes(density, modes[0], proposal, priors, rng) if labels.has_states else []
        if not found:
            require_identified(network, source, density, modes[0], priors)
        if not found and len(modes) > 1 and _shares(modes)[0] > 1 - _MINOR:
            proposal = Proposal.around(modes[:1])
            notes.append("The chains stay in the largest mode.")
        sample = found or hamiltonian_sample(density, proposal, wanted, rng)
        method = "Hamiltonian Monte Carlo" if sample.chains else "importance sampling"
    if approximate := density.likelihood.approximate:
        method += f", on a likelihood by {approximate}"
    draws = _summarised(network, density, sample, modes[0], method, rng)
    problems = tuple(_problems(density, sample, modes, wanted))
    if sample.chains and not problems and (count := int(sample.diagnostics["divergences"])):
        notes.append(
            f"{count:,} of {len(sample.points):,} paths diverged, so a narrow corner may be under-represented."
        )
    draws = replace(draws, problems=problems, notes=tuple(notes), priors=priors, approximate=approximate)
    draws = replace(draws, labelling=rising, copies=copies)
    if problems or not JointPrior(network.parameters, priors).normalised:
        return draws
    integral, spread = sample.log_integral or bridged(density, proposal, sample, rng)
    if not math.isfinite(integral + spread):
        return draws
    return replace(draws, log_evidence=integral + math.log(copies), log_evidence_error=spread)


def _summarised(
    network: Network, density: Density, sample: Sample, mode: Mode, method: str, rng: np.random.Generator
) -> ParameterDraws:
    declared, space, weights, derived = (
        network.parameters,
        density.space,
        sample.weights,
        varying_derived(network.parameters),
    )
    sets = with_derived(declared, density.likelihood.completed(space.sets(sample.points)[0], rng), len(weights))
    values = {name: np.array(sets[name]) for name, p in declared.items() if p.any_free or name in derived}
    means = {name: np.asarray(np.tensordot(weights, sets[name], 1)) for name in density.likelihood.integrated}
    point = with_derived(declared, {**space.values(mode.centre), **means})
    unknown = {name: np.where(flags, np.nan, point[name]) for name, flags in space.entries(~space.active).items()}
    unknown = dict(with_derived(declared, {**point, **unknown}))
    shown = (name for name in values if declared[name].any_free or not declared[name].literal)
    found = {name: summarised(values[name] + 0 * unknown[name], weights, sample.chains) for name in shown}
    summaries, errors, sizes = ({name: own[part] for name, own in found.items()} for part in range(3))
    return ParameterDraws(values, weights, point, method, summaries, sizes, errors, sample.chains, sample.diagnostics)  # type: ignore[arg-type]


def _shares(modes: Sequence[Mode]) -> Floats:
    return np.exp((masses := np.array([mode.log_mass for mode in modes])) - log_sum(masses))


def _mode_notes(density: Density, modes: Sequence[Mode]) -> Iterator[str]:
    if len(modes) > 1:
        gaps = np.abs(modes[1].centre - modes[0].centre) / np.linalg.norm(modes[0].basis, axis=1)
        shares, labels = ", ".join(f"{share:.2g}" for share in _shares(modes)), density.space.labels(gaps == gaps.max())
        yield (
            f"The posterior has {len(modes)} separate modes, with about {shares} of its mass. They differ most in "
            f"{labels[0]}, so a mean or an interval may describe it poorly."
        )


def _problems(density: Density, sample: Sample, modes: Sequence[Mode], wanted: int) -> Iterator[str]:
    """Say why chains cannot be trusted. Importance sampling is used only where it can be."""
    if not sample.chains:
        return
    space, found = density.space, sample.diagnostics
    chains = sample.points.T.reshape(sample.points.shape[1], sample.chains, -1)

    def cause(flags: Flags) -> str:
        if len(modes) > 1:
            return "The likely cause is that the posterior has separate modes: tell them apart by a prior or `ordered`."
        if names := [name for name in density.prior.improper if name in space.names[flags]]:
            return f"The likely cause is a posterior that is improper, or nearly: give {listing(names)} a proper prior."
        return "The likely cause is a funnel, a curved ridge or a second mode: try tighter priors, or a simpler model."

    if found["r_hat"] > _UNMIXED:
        flags = ~(r_hat(chains) <= _UNMIXED)
        yield f"The chains disagree about {listing(space.labels(flags))}: R-hat is {found['r_hat']:.2f}. {cause(flags)}"
    elif found["ess_bulk"] < (fewest := min(_FEWEST, wanted / 2)):
        flags = bulk_size(chains) < fewest
        yield f"The effective size of {listing(space.labels(flags))} is only {found['ess_bulk']:.0f}. {cause(flags)}"
    if (share := found["divergences"] / len(sample.points)) > MOST_DIVERGENT:
        every = np.ones(len(chains), dtype=bool)
        yield f"{share:.1%} of the paths diverged, so the chains may miss a part of the posterior. {cause(every)}"
