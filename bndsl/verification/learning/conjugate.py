"""Checks the means, standard deviations and 95% intervals of a posterior in closed form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from bndsl.verification.agreement import MEAN_TOLERANCE, ChainMeans, Quantities, Ruling, judge
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.learning.estimates import WORDS, SampledSummary, estimates, summarise
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.learning.heavy_tails import moments_from_interval
from bndsl.verification.learning.sampling import affordable_draws, new_chains
from bndsl.verification.learning.summaries import SUMMARY_KEYS, summary_json
from bndsl.verification.record import Sampling, Status, Verdict
from bndsl_compiler.exact.learning.posterior.conjugate import ConjugatePosterior, conjugate_posterior
from bndsl_compiler.ir.parameters import Flags, Floats, entry_label
from bndsl_compiler.sampling.unchecked import Unchecked

_MOMENTS_NEEDED = np.array([4, 8, 0, 0])  # for each summary's Monte Carlo error to be near normal
_DRAWS = 10_240  # of all chains, in the first run
_MOST_KEPT = 4e7  # numbers
_CONFIRMING_DRAWS, _DISCARDED = 40, 10
_WEIGHTED_WORK, _MOST_WEIGHTED_WORK = 2e8, 2e9
_GROUPS = 32
_MOST_WEIGHT_SD = 0.5


def check_summaries(analysis: FitAnalysis, answer: Answer, sampling: Sampling) -> Verdict:
    """Compare the numbers of `posterior.exact` with NumPyro's posterior.

    The exact engine supplies only starting points, and says which moments are finite.
    """
    network, rng = analysis.network, np.random.default_rng(sampling.seed)
    if not (exact := conjugate_posterior(network, analysis.rows, analysis.fit)):
        raise Unchecked("this posterior has no closed form")
    claims = _ClaimedPosterior(analysis, answer, exact)
    if fault := claims.check_heavy_tails():
        return Verdict(Status.DISAGREE, fault)
    if by_chains := affordable_draws(analysis) >= _DRAWS:
        ruling, draws = _by_chains(claims, exact, sampling, rng)
        sampler = "{} chains of {:,} draws".format(*claims.shape)
    else:
        ruling, draws = _by_weights(claims, rng), {}
        sampler = "importance sampling, as MCMC would take too long"
    json = {"mcmc" if by_chains else "approximate": summary_json(network, claims.summaries)}
    found = estimates(network, claims.summaries, claims.claimed)
    reason = "the same posterior" if ruling.status is Status.AGREE else ruling.reason
    return Verdict(ruling.status, f"{reason} ({sampler})", found, json, draws)


class _ClaimedPosterior:
    """The numbers that the answer claims, by parameter in the shape (4, *shape), and which of them draws can test."""

    def __init__(self, analysis: FitAnalysis, answer: Answer, exact: ConjugatePosterior) -> None:
        self.analysis, self.answer = analysis, answer
        declared = analysis.network.parameters
        self.claimed = {
            name: np.stack([answer[name][key].numbers(declared[name].shape) for key in SUMMARY_KEYS])
            for name, _ in answer.items()
            if name in declared
        }
        self._moments = {name: marginal.moments for name, marginal in exact.marginals().items()}
        self._tested: dict[str, Flags] = {}
        for name, claimed in self.claimed.items():
            light = ~np.greater_equal.outer(_MOMENTS_NEEDED, self._moments.get(name, claimed[0] + np.nan))
            self._tested[name] = np.isfinite(claimed) & light
        self.summaries: dict[str, SampledSummary] = {}
        self.shape = (0, 0)  # of the draws behind `summaries`

    def check_heavy_tails(self) -> str:
        """Compare the moments that draws cannot test with the interval, which they can. Describe a fault, if any."""
        for name, claimed in self.claimed.items():
            if not (heavy := np.isfinite(claimed) & ~self._tested[name]).any():
                continue
            parameter = self.analysis.network.parameters[name]
            moments, (lower, upper) = claimed[:2], claimed[2:]
            # The maximum is a multiple of the posterior's scale matrix, unless `regularize` has moved it.
            tested_mean = np.where(self._tested[name][0], moments[0], np.nan)
            proportional = tested_mean if parameter.regularizer else self.analysis.fit.parameters[name]
            least, most = moments_from_interval(parameter, lower, upper, self._moments[name], proportional)
            slack = rounding(moments) + (rounding(lower) + rounding(upper))
            if (wrong := heavy[:2] & ((moments < least - slack) | (moments > most + slack))).any():
                place = tuple(np.argwhere(wrong)[0])
                both = f"{claimed[place]:.6g}, but its interval implies {(least + most)[place] / 2:.3g}"
                return f"{self._name(name, place)} is {both}"
            self._list_unchecked(name, heavy[:2] & np.isnan(least), "too few rows inform it to test this moment")
        return ""

    def summarised(self, points: Floats, weights: Floats | None = None) -> dict[str, SampledSummary]:
        density, unidentified = self.analysis.density, self.analysis.unidentified
        return {
            name: summarise(
                draws, unidentified[name], None if weights is None else weights[..., density.block_of[name]]
            )
            for name, draws in density.values(points).items()
        }

    def adopt(self, points: Floats, weights: Floats | None = None) -> ChainMeans:
        """Make these the draws that are reported. The first ones settle which numbers are compared."""
        is_first = not self.summaries
        self.summaries = self.summarised(points, weights)
        self.shape = points.shape[:2]
        if is_first:
            for name, tested in self._tested.items():
                varies = np.isfinite(self.summaries[name].sigma) if name in self.summaries else np.zeros_like(tested)
                self._list_unchecked(name, tested & ~varies, "the sampler holds it at its learned value")
                tested &= varies
        if not any(map(np.any, self._tested.values())):
            raise Unchecked("the rows are too few for it to be sampled")
        return self.means(self.summaries, points)

    def means(self, summaries: Mapping[str, SampledSummary], points: Floats) -> ChainMeans:
        chosen = [summaries[name].by_chain[:, tested] for name, tested in self._tested.items() if tested.any()]
        return ChainMeans(np.hstack(chosen), math.prod(points.shape[:2]))

    def quantities(self) -> Quantities:
        tested = {name: flags for name, flags in self._tested.items() if flags.any()}
        names = [self._name(name, tuple(place)) for name, flags in tested.items() for place in np.argwhere(flags)]
        claimed = np.concatenate([self.claimed[name][flags] for name, flags in tested.items()])
        sigma = np.concatenate([self.summaries[name].sigma[flags] for name, flags in tested.items()])
        return Quantities(names, claimed, sigma, MEAN_TOLERANCE * sigma, rounding(claimed))

    def _name(self, name: str, place: tuple[int, ...]) -> str:
        return f"the posterior {WORDS[place[0]]} of `{entry_label(self.analysis.network.parameters[name], place[1:])}`"

    def _list_unchecked(self, name: str, flags: Flags, reason: str) -> None:
        for key, own in zip(SUMMARY_KEYS, flags, strict=False):
            if own.any():
                self.answer[name][key].unchecked(reason)


def _by_chains(
    claims: _ClaimedPosterior, exact: ConjugatePosterior, sampling: Sampling, rng: np.random.Generator
) -> tuple[Ruling, dict[str, Floats]]:
    """Judge by Hamiltonian Monte Carlo. Also return the draws."""
    density = claims.analysis.density
    chains = new_chains(claims.analysis, rng)
    points = chains.draw(sampling.draws or math.ceil(_DRAWS / chains.count)).points
    first = claims.adopt(points)

    def runs() -> Iterator[ChainMeans]:
        nonlocal points
        yield first
        while 2 * points.size <= _MOST_KEPT:
            points = np.concatenate([points, chains.draw(points.shape[1]).points], axis=1)
            yield claims.adopt(points)

    def confirm() -> ChainMeans:
        """Run chains from exact posterior draws. They start stationary, so poor mixing cannot bias them."""
        count = chains.count * math.ceil(_DRAWS / _CONFIRMING_DRAWS / chains.count)
        drawn = chains.draw_from(density.points(exact.draw(count, rng)), _DISCARDED + _CONFIRMING_DRAWS)
        kept = drawn.points[:, _DISCARDED:]
        return claims.means(claims.summarised(kept), kept)

    return judge(claims.quantities(), runs(), confirm), density.values(points)


def _by_weights(claims: _ClaimedPosterior, rng: np.random.Generator) -> Ruling:
    """Correct the Laplace approximation by importance sampling. With many rows it is close, so few weights suffice."""
    analysis = claims.analysis
    density, approximation, work = analysis.density, analysis.approximation, analysis.likelihood.work
    draws = 2 * _DRAWS // _GROUPS  # in each group
    weighted = int(np.clip(_WEIGHTED_WORK / work / _GROUPS, 2, 64))  # of those draws
    if weighted * _GROUPS * work > _MOST_WEIGHTED_WORK or _GROUPS * draws * density.size > _MOST_KEPT:
        raise Unchecked("sampling it would take too long")
    blocks = np.repeat(np.eye(len(approximation.sizes)), approximation.sizes, axis=0)

    def sample() -> tuple[Floats, Floats]:
        noise = rng.normal(size=(_GROUPS, draws, len(blocks)))
        points = approximation.points(noise)
        logs = density.at(points[:, :weighted].reshape(-1, density.size), posterior=True).values
        logs = logs.reshape(_GROUPS, weighted, -1) + noise[:, :weighted] ** 2 @ blocks / 2
        weights = np.exp(logs - logs.max(axis=(0, 1)))
        weights /= weights.mean(axis=(0, 1))
        if not weights.std(axis=(0, 1)).max() < _MOST_WEIGHT_SD:
            raise Unchecked("MCMC would take too long, and the posterior is too far from normal for a shorter check")
        return points, weights

    def confirm() -> ChainMeans:
        points, weights = sample()
        return claims.means(claims.summarised(points, weights), points)

    first = claims.adopt(*sample())
    ruling = judge(claims.quantities(), [first], confirm, "in two independent samples")
    if ruling.status is Status.INCONCLUSIVE:
        raise Unchecked("sampling it precisely enough would take too long")
    return ruling
