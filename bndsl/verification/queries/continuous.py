"""The checks of numeric answers: moments, quantiles, mixtures and tails.

A stratum is one configuration of the discrete variables on which a target depends. Where the strata can be listed and
their probabilities summed, they give every number, and the chains check only the means and the quantiles again.
Otherwise the chains check all that they can.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from bndsl.render.marginals import QUANTILES
from bndsl.verification.agreement import MEAN_TOLERANCE, variance_tolerance
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.queries.claims import (
    SUMMED_TOLERANCE,
    ChainComparison,
    Claim,
    Expectation,
    Name,
    Report,
    differences,
    frequencies,
    is_small,
    mixing,
    named,
    wrong_probabilities,
)
from bndsl.verification.queries.mixtures import Mixture, flattened, mixture_moments, moment_name, moment_units
from bndsl.verification.queries.strata import Strata
from bndsl.verification.record import finite_or_none
from bndsl_compiler.ir.distributions import FAMILIES
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.quantiles import in_range
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.queries.problem import QueryProblem

_MOST_CORRELATED = 32  # components, past which the chains compare only variances
_LIGHT_KURTOSIS = 30
_MOST_MATCHING = 2e9  # array elements
_WITHOUT_VARIANCE = 1e-4  # stands for a standard deviation that does not exist, relative to the mean
_HEAVY_COVARIANCE = 5  # tolerances, within which heavy tails may explain a difference
_SUMMED_LEVEL, _SAMPLED_LEVEL = 2.5e-4, 0.01  # the tolerances of the probability beyond a quantile


class _NumericClaim(Claim):
    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer, strata: Strata | None) -> None:
        super().__init__(problem, answer)
        self.targets, self.strata = targets, strata
        self.scope = strata.switches if strata and answer else None

    def values(self, run: Run) -> Floats:
        """Return the draws of the stacked targets, of shape (components, chains, draws)."""
        parts = [run.draws[t.name][..., slice(None) if t.component is None else [t.component]] for t in self.targets]
        return np.concatenate([np.moveaxis(part, -1, 0) for part in parts])

    def scale(self, values: Floats) -> Floats:
        return self.strata.scale(self.targets) if self.strata else np.quantile(np.abs(values), 0.99, axis=(1, 2))

    def is_rounded(self, target: Target) -> bool:
        """Whether the draws are sums, whose rounding error goes with their `scale`. Others may span many decades."""
        return target.name not in self.problem.network.non_gaussian


class TailClaim(_NumericClaim):
    def __init__(self, problem: QueryProblem, target: Target, answer: Answer, strata: Strata | None) -> None:
        super().__init__(problem, [target], answer, strata)
        assert target.range
        self.target, self.tail, self.key = target, target.range, (target.label, "prob")
        self.claimed = answer["prob"].stated((1,))
        self._summed: float | None = None

    def summed(self, probs: Floats) -> Iterator[str]:
        assert self.strata
        self._summed = float(probs @ self.strata.tail(self.target, self.tail))
        return wrong_probabilities(self._name, self.claimed, self._summed)

    def expectations(self, run: Run) -> Iterator[Expectation]:
        if is_small(estimate := self.sampled(run)[0].estimates(run.length)[0]):
            weighted = partial(self.problem.with_range, self.target.name, self.target.component or 0, self.tail)
            yield Expectation(self._name(0), self.key, self.answer["prob"], estimate, weighted)

    def sampled(self, run: Run) -> list[ChainComparison]:
        values = self.values(run)
        inside = in_range(values, self.tail, self.scale(values) * self.is_rounded(self.target))
        return [frequencies(self._name, self.claimed, inside.mean(axis=2).T)]

    def report(self, run: Run) -> Report:
        estimate = self.best(self.key, *self.sampled(run)[0].estimates(run.length))
        estimates = {self.key: replace(estimate, summed=self._summed)}
        return {"prob": estimate.value, "se": estimate.se} | mixing([estimate]), estimates

    def _name(self, _: int) -> str:
        return f"the probability of `{self.target.label}`"


class MomentsClaim(_NumericClaim):
    """The moments of stacked targets, with their mixture and the quantiles of each component."""

    def __init__(
        self, problem: QueryProblem, targets: Sequence[Target], answer: Answer, strata: Strata | None, joint: bool
    ) -> None:
        super().__init__(problem, targets, answer, strata)
        variables = [problem.network.variables[target.name] for target in targets]
        self.scalars = [
            Target(label, target.name, i if target.component is None else target.component)
            for target, variable in zip(targets, variables, strict=True)
            for i, label in enumerate(target.labels(variable))
        ]
        self.labels = [scalar.label for scalar in self.scalars]
        size = len(self.labels)
        self.joint = joint
        self.vector = joint or (targets[0].component is None and variables[0].components is not None)
        self.families = {case.distribution.family for case in problem.network.nodes.get(targets[0].name, ())}
        self.claimed = flattened(answer["mean"].stated((size,)), answer["cov"].stated((size, size)))
        above = ancestors(problem.network, [target.name for target in targets]) & problem.free.keys()
        self.is_linear = above.isdisjoint(problem.network.non_gaussian)
        if not self.is_linear:  # then a moment may not exist
            self.claimed[np.isinf(self.claimed)] = np.nan
        self.quantiles = {key: answer["quantiles"][key].stated((size,)) for key in QUANTILES}
        self.mixture = Mixture.read(answer["mixture"], self.labels) if answer["mixture"] else None
        self.needs_sums = self.mixture is not None
        self._summed: Floats | None = None  # the flattened moments, once `summed` has checked every number

    def contradictions(self) -> Iterator[str]:
        if np.isinf(np.hstack([self.claimed, *self.quantiles.values()])).any():
            yield f"a moment or a quantile of `{', '.join(self.labels)}` is not a finite number"
        if (listed := self.answer["components"]) and (labels := [label.value for label in listed]) != self.labels:
            yield f"the components are labelled {labels}, where the question has {self.labels}"
        for part in self.answer["mixture"]:
            if part["family"] and (word := part["family"].value) not in (FAMILIES[f].word for f in self.families):
                yield f"`{self.labels[0]}` has no {word} among its distributions"
        if self.mixture:
            yield from self.mixture.contradictions(self.claimed)

    def summed(self, probs: Floats) -> Iterator[str]:
        assert self.strata
        components = self.strata.components(self.targets)
        scale = self.strata.scale(self.targets)
        mean, cov = mixture_moments(probs, *components)
        self._summed = flattened(mean, cov)
        for at in np.flatnonzero(np.isfinite(self.claimed) & ~np.isfinite(self._summed)).tolist():
            yield f"{self._name(at)} does not exist by NumPyro, and is {self.claimed[at]:.6g} in the result"
        units, error = moment_units(np.where(np.isfinite(cov), cov, (_WITHOUT_VARIANCE * scale) ** 2), scale)
        allowed = SUMMED_TOLERANCE * units + error + rounding(self.claimed)
        yield from differences(self._name, self.claimed, self._summed, allowed)
        for name, i, tail, level in self._outside_quantiles(error):
            outside = probs @ self.strata.tail(self.scalars[i], tail)
            yield from differences(name, level, np.fmax(outside, level), _SUMMED_LEVEL)
        if self.mixture and self.mixture.moments.size * len(probs) > _MOST_MATCHING:
            self.answer["mixture"].unchecked("it has too many components to match one by one")
        elif self.mixture:
            yield from self.mixture.differences(probs, *components, scale)

    def not_summed(self, reason: str) -> None:
        self.answer["mixture"].unchecked(reason)
        if len(self.labels) > _MOST_CORRELATED:
            self.answer["cov"].unchecked("the chains compare only the diagonal of so large a matrix")

    def expectations(self, run: Run) -> Iterator[Expectation]:
        """Yield the variances that a tail may make up, unless the draws show that they are light."""
        if self.is_linear:
            return
        size = len(self.labels)
        places = np.r_[:size, size : size + size**2 : size + 1]
        values = self.values(run)
        found, light = self._sampled_moments(values, places)[0].estimates(run.length), _has_light_tails(values)
        for i, (scalar, mean, variance) in enumerate(zip(self.scalars, found, found[size:], strict=False)):
            if variance.exact is None and mean.exact is not None and not light[i]:
                self.answer["mean"].unchecked("draws cannot confirm a mean that has no variance")
            if scalar.name in self.problem.free and variance.value:
                centres = {scalar.name: (scalar.component or 0, mean.value)}
                weighted, key = partial(replace, self.problem, centres=centres), (scalar.label, "variance")
                yield Expectation(self._name(places[size + i]), key, self.answer["cov"], variance, weighted, False)

    def sampled(self, run: Run) -> Iterator[ChainComparison]:
        values, size = self.values(run), len(self.labels)
        places = self._sampled_places if self._summed is None else np.arange(size)
        if not self.is_linear:  # `expectations` covers the variances
            variances = (self.claimed if self._summed is None else self._summed)[size :: size + 1]
            covariances = places[size:][(places[size:] - size) % (size + 1) > 0]
            places = np.r_[:size, covariances]
        moments = self._sampled_moments(values, places)[0]
        if not self.is_linear:
            moments.claimed[:size][~(np.isfinite(variances) | _has_light_tails(values))] = np.nan
            moments = replace(moments, negligible=moments.tolerance * (places >= size) * _HEAVY_COVARIANCE)
        yield moments
        for name, i, tail, level in self._outside_quantiles(moment_units(np.eye(size), self.scale(values))[1]):
            outside = frequencies(name, level, in_range(values[i], tail, 0).mean(axis=1)[:, None], at_most=True)
            yield replace(outside, tolerance=_SAMPLED_LEVEL)

    def report(self, run: Run) -> Report:
        values, size = self.values(run), len(self.labels)
        comparison, cov = self._sampled_moments(values, self._sampled_places)
        found = dict(zip(self._sampled_places.tolist(), comparison.estimates(run.length), strict=True))
        if self._summed is not None:
            found = {at: replace(estimate, summed=float(self._summed[at])) for at, estimate in found.items()}
        for i, label in enumerate(self.labels):
            found[size + i * (size + 1)] = variance = self.best((label, "variance"), found[size + i * (size + 1)])
            cov[i, i] = variance.value if self.integrated else cov[i, i]
        means, variances = [found[i] for i in range(size)], [found[size + i * (size + 1)] for i in range(size)]
        estimates = {(label, "mean"): estimate for label, estimate in zip(self.labels, means, strict=True)}
        for at, estimate in found.items():
            i, j = divmod(at - size, size)
            if 0 <= i <= j:
                estimates[self.labels[i], "variance" if i == j else f"covariance with {self.labels[j]}"] = estimate

        def plain(numbers: Any) -> Any:
            array = np.asarray(numbers, float)
            return finite_or_none(array if self.vector else array.reshape(()))

        json = {"mean": plain([estimate.value for estimate in means]), "cov": plain(cov)}
        if not self.joint:
            ends = np.quantile(values.reshape(size, -1), [*QUANTILES.values()], axis=1, method="inverted_cdf")
            json["quantiles"] = dict(zip(QUANTILES, map(plain, ends), strict=True))
        json["se"] = {"mean": plain([e.se for e in means]), "variance": plain([e.se for e in variances])}
        return json | mixing(found.values()), estimates

    @cached_property
    def _sampled_places(self) -> Ints:
        """The flattened moments that the chains estimate."""
        size = len(self.labels)
        return np.r_[:size, size + np.arange(0, size**2, 1 if size <= _MOST_CORRELATED else size + 1)]

    def _sampled_moments(self, values: Floats, places: Ints) -> tuple[ChainComparison, Floats]:
        """Compare some of the flattened moments, with the means first. Also return the covariance of the draws."""
        size, origin = len(values), values[:, :1, :1]
        offsets = values - origin
        shift = offsets.mean(axis=(1, 2), keepdims=True)
        offsets -= shift
        flat = offsets.reshape(size, -1)
        cov = flat @ flat.T / flat.shape[1]
        products = (offsets[i] * offsets[j] for i, j in zip(*np.divmod(places[size:] - size, size), strict=True))
        by_quantity = np.array([(draws.mean(axis=1), draws.var(axis=1)) for draws in chain(offsets, products)])
        means, variances = by_quantity.transpose(1, 2, 0)  # each of shape (chains, quantities)
        sigma = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
        means[:, :size] += (origin + shift).ravel()
        # The draws may miss a rare, far component that the strata or the claim include.
        moments = np.fmax(cov.ravel(), self.claimed[size:]) if self._summed is None else self._summed[size:]
        spread = np.where(np.isfinite(moments), moments, cov.ravel()).reshape(size, size)
        sigma[:size] = np.sqrt(np.abs(np.diag(spread)))
        units, error = (limit[places] for limit in moment_units(spread, self.scale(values)))
        tolerance = np.r_[MEAN_TOLERANCE * units[:size], variance_tolerance(units[size:], sigma[size:])]
        claimed = self.claimed[places]
        slack = error + rounding(claimed)

        def name(at: int) -> str:
            return self._name(places[at])

        return ChainComparison(name, claimed, means, tolerance, slack, sigma, variances=variances), cov

    def _outside_quantiles(self, error: Floats) -> Iterator[tuple[Name, int, Range, Floats]]:
        """Yield a name, a component, a tail and its largest possible probability, for both sides of each quantile."""
        for key, level in QUANTILES.items():
            errors = error[: len(self.labels)] * list(map(self.is_rounded, self.scalars))
            slack = errors + 1e-12 * np.abs(self.quantiles[key]) + rounding(self.quantiles[key])
            for i in np.flatnonzero(~np.isnan(self.quantiles[key])).tolist():
                value = self.quantiles[key][i]
                for side, operator, sign, most in (("below", "<", -1, level), ("above", ">", 1, 1 - level)):
                    name = f"the probability {side} {value:.6g}, the {key} quantile of `{self.labels[i]}`,"
                    yield named(name), i, Range.tail(operator, value + sign * slack[i]), np.array([most])

    def _name(self, at: int) -> str:
        return moment_name(self.labels, at)


def _has_light_tails(values: Floats) -> Flags:
    """Flag the components whose draws show that they have a variance, for an answer that leaves it out."""
    squares = (values - values.mean(axis=(1, 2), keepdims=True)) ** 2
    return np.asarray((squares**2).mean(axis=(1, 2)) <= _LIGHT_KURTOSIS * squares.mean(axis=(1, 2)) ** 2)
