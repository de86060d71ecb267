"""What the sampler can say of a fit's posterior in bounded time. Budgets count work, so one seed gives one output."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from bndsl.verdict.learning_conjugate import Comparison
from bndsl.verdict.learning_exact import distinct_entries, summary_json
from bndsl.verdict.learning_report import estimates, summarise
from bndsl.verdict.record import Sampling, Verdict
from bndsl_compiler.exact.learning.conjugate import ConjugatePosterior, conjugate_posterior
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, entry_label
from bndsl_compiler.ir.priors import weak_priors
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.posterior.curvature import Laplace, Peak, examine, laplace, undetermined
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.posterior.likelihood import (
    Summand,
    Unchecked,
    independent_groups,
    log_likelihood,
    loglik_function,
    parameters_of,
)
from bndsl_compiler.sampling.posterior.nuts import WARMUP, Chains
from bndsl_compiler.sampling.posterior.relabelling import relabelled
from bndsl_grammar.diagnostics import listing

MOST_DIFFERENTIATED = 40  # nodes; compiling takes time in proportion
_MOST_SAMPLED = 6  # nodes
_MOST_ENTRIES = 100  # of the parameters that NUTS compares
_NUTS_WORK = 3e7  # the draws of all chains, times the work of one evaluation
_CHAINS, _DRAWS = 32, 500
_FEWEST_CHAINS, _FEWEST_DRAWS = 4, 250
_SUBSAMPLE = 1000
_NORMAL_DRAWS = 4000
_MIXED = 1.05  # the R-hat of the log density
_ADRIFT = 1.2  # the R-hat of an entry, after relabelling
_DIVERGENT = 0.02  # the share of the draws


@dataclass(frozen=True, eq=False)
class Sample:
    """Draws from a posterior that has no closed form."""

    values: Mapping[str, Floats]  # (chains, draws, *shape)
    nuts: bool  # else they are from the normal approximation
    note: str


@dataclass(frozen=True, eq=False)
class Study:
    """Some independent part of a fit, or all of it."""

    network: Network
    rows: Rows
    fit: Fit
    summands: Sequence[Summand]

    @cached_property
    def density(self) -> Density:
        declared = self.network.parameters.items()
        moving = {name: p.free if p.anchored is None else p.free & ~p.anchored for name, p in declared}
        return Density(self.network, self.fit.parameters, self.summands, moving, weak_priors(self.network, self.fit))

    @cached_property
    def peak(self) -> Peak:
        return examine(self.density, self.rows.total_weight)

    @cached_property
    def approximation(self) -> Laplace:
        return laplace(self.density, self.peak)

    @cached_property
    def unidentified(self) -> dict[str, Flags]:
        return undetermined(self.density, self.peak) if self.peak.whole else {}

    @property
    def nodes(self) -> int:
        return sum(summand.nodes for summand in self.summands)

    def within(self, nodes: int, entries: float, seed: int) -> Study:
        """The independent groups that have something to learn, as many as fit, in a seeded order."""
        sizes = {name: int(p.free.sum()) for name, p in self.network.parameters.items() if p.free.any()}
        groups, kept = independent_groups(self.summands, sizes), set()
        for place in np.random.default_rng(seed).permutation(len(groups)):
            read = parameters_of(groups[place])
            own_nodes, own_entries = sum(s.nodes for s in groups[place]), sum(sizes.get(name, 0) for name in read)
            if own_nodes <= nodes and 0 < own_entries <= entries:
                kept.update(groups[place])
                nodes, entries = nodes - own_nodes, entries - own_entries
        return (
            self if len(kept) == len(self.summands) else replace(self, summands=[s for s in self.summands if s in kept])
        )

    @property
    def learned(self) -> list[str]:
        """The learned parameters that the summands read."""
        read = parameters_of(self.summands)
        return [name for name, parameter in self.network.parameters.items() if parameter.free.any() and name in read]

    def lacking(self, whole: Study) -> str:
        """For a sentence: what the whole study learns and this part of it does not."""
        learned = set(self.learned)
        return listing((name for name in whole.learned if name not in learned), most=5)

    def affordable_draws(self) -> float:
        """Of all chains together, warm-up included."""
        return _NUTS_WORK / (self.density.work + self.density.size**2 / 10)


def posterior_verdict(study: Study, sampling: Sampling) -> Verdict:
    """Its status is None unless an exact posterior was compared."""
    network = study.network
    exact = conjugate_posterior(network, study.rows, study.fit)
    try:
        verdict = _compared(study, exact, sampling) if exact else _described(study, sampling)
    except Unchecked as reason:
        verdict = Verdict(None, "", notes=(f"The posterior was not sampled: {reason}.",))
    labels = [
        entry_label(network.parameters[name], tuple(index))
        for name, flags in study.unidentified.items()
        for index in np.argwhere(flags & distinct_entries(network.parameters[name]))
    ]
    notes = (f"No interval for {listing(labels, most=6)}, which the data does not determine.",) if labels else ()
    summaries = {"exact": exact and summary_json(network, exact.marginals()), "mcmc": None, **verdict.json}
    return replace(verdict, json={"posterior": summaries | {"unidentified": labels}}, notes=verdict.notes + notes)


def sample_posterior(study: Study, sampling: Sampling) -> Sample:
    """By NUTS where there is time for it. Directions that the data does not determine stay at the fit."""
    if study.nodes > MOST_DIFFERENTIATED:
        raise Unchecked(f"{study.nodes:,} nodes are too many to differentiate")
    if not study.density.size:
        raise Unchecked("each parameter is either certain or not determined")
    if not study.peak.whole:
        raise Unchecked(f"{study.density.size:,} parameters are too many for this data")
    if not study.approximation.size:
        raise Unchecked("each parameter is either certain or not determined")
    density, rng = study.density, np.random.default_rng(sampling.seed)
    normal = density.values(study.approximation.draw(_NORMAL_DRAWS, rng))
    budget = study.affordable_draws()
    count = min(_CHAINS // 2, int(budget // (WARMUP + _FEWEST_DRAWS)))
    if count < _FEWEST_CHAINS or study.nodes > 2 * _MOST_SAMPLED:
        note = "The intervals are from a normal approximation on all the rows, as NUTS would take too long."
        return Sample({name: v.reshape(4, -1, *v.shape[1:]) for name, v in normal.items()}, False, note)
    chains = Chains(density, study.approximation, count, rng)
    draws = chains.draw(max(4, sampling.draws or _FEWEST_DRAWS))
    rhat, diverged = float(split_gelman_rubin(draws.log_density)), draws.diverged.mean()
    if not (rhat < _MIXED and diverged < _DIVERGENT):
        raise Unchecked(f"NUTS did not mix (R-hat of the log density {rhat:.2f}, {diverged:.0%} of draws divergent)")
    loglik, shape = loglik_function(study.summands), draws.log_density.shape
    values = relabelled(
        study.network,
        study.fit.parameters,
        density.values(draws.points.reshape(-1, density.size)),
        {name: drawn.std(axis=0) for name, drawn in normal.items()},
        lambda parameters: loglik(parameters, None),
    )
    values = {name: drawn.reshape(*shape, *drawn.shape[1:]) for name, drawn in values.items()}
    if adrift := [n for n, drawn in values.items() if (summarise(drawn, study.unidentified[n]).rhat > _ADRIFT).any()]:
        raise Unchecked(f"the chains of NUTS drift apart in {listing(adrift)}, as when the data sets no bound on it")
    note = f"The intervals are from NUTS: {count} chains of {shape[1]:,} draws, R-hat of the log density {rhat:.2f}."
    return Sample(values, True, note)


def _described(study: Study, sampling: Sampling) -> Verdict:
    sample = sample_posterior(study, sampling)
    summaries = {name: summarise(draws, study.unidentified[name]) for name, draws in sample.values.items()}
    if not sample.nuts:
        summaries = {name: replace(summary, rhat=summary.rhat + np.nan) for name, summary in summaries.items()}
    json = {"mcmc" if sample.nuts else "approximate": summary_json(study.network, summaries)}
    draws = sample.values if sample.nuts else {}
    return Verdict(None, "", estimates(study.network, summaries, {}), json, draws, (sample.note,))


def _compared(whole: Study, exact: ConjugatePosterior, sampling: Sampling) -> Verdict:
    network, rng, notes = whole.network, np.random.default_rng(sampling.seed), []
    study = whole.within(_MOST_SAMPLED, _MOST_ENTRIES, sampling.seed)
    if not study.summands:  # every independent group is large, so allow for one
        study = whole.within(_MOST_SAMPLED, 4 * _MOST_ENTRIES, sampling.seed)
    if not study.summands or not study.density.size:
        raise Unchecked("it has too many parameters that depend on each other")
    if left_out := study.lacking(whole):
        notes.append(f"NUTS sampled a seeded choice of the parameters, leaving out {left_out}.")
    subsampled = study.affordable_draws() < _FEWEST_CHAINS * (WARMUP + _DRAWS) and study.rows.count > _SUBSAMPLE
    if subsampled:
        study, exact = _subsample(study, rng)
        notes.append(
            f"The posteriors were compared on a seeded subsample of {_SUBSAMPLE:,} rows, whose intervals are not shown."
            " `--json` has the exact posterior of all the rows."
        )
    budget = max(study.affordable_draws(), 2 * _FEWEST_CHAINS * (WARMUP + _DRAWS))
    count = min(_CHAINS, int(budget // (WARMUP + _DRAWS)))
    comparison = None
    if study.peak.whole and study.approximation.size:
        comparison = Comparison(exact, Chains(study.density, study.approximation, count, rng), rng)
    if not (comparison and comparison.moves_everything()):
        raise Unchecked("the rows are too few for its moments to be compared")
    ruling = comparison.ruling(sampling.draws or _DRAWS, math.ceil(4 * budget / count))
    reason = f"of the exact posterior against NUTS, {ruling.reason}"
    if subsampled:
        return Verdict(ruling.status, reason, notes=tuple(notes))
    draws, marginals = study.density.values(comparison.points), exact.marginals()
    summaries = {name: summarise(drawn, whole.unidentified.get(name, False)) for name, drawn in draws.items()}
    json = {"mcmc": summary_json(network, summaries)}
    return Verdict(ruling.status, reason, estimates(network, summaries, marginals), json, draws, tuple(notes))


def _subsample(study: Study, rng: np.random.Generator) -> tuple[Study, ConjugatePosterior]:
    """The same parameters, on fewer rows."""
    network = study.network
    rows = study.rows.take(np.sort(rng.choice(study.rows.count, _SUBSAMPLE, replace=False)))
    if network.dynamic or not (exact := conjugate_posterior(network, rows, study.fit)):
        raise Unchecked("the rows are too many, and a subsample of them does not determine it")
    summands = log_likelihood(network, study.fit.parameters, rows)
    return Study(network, rows, study.fit, [s for s in summands if s.parameters & study.density.charts.keys()]), exact
