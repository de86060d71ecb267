"""What the checks of `query`, `joint` and `map` share: a part of an answer, and its comparison with sums and draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.agreement import PROBABILITY_TOLERANCE, ChainMeans, Quantities, difference
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.record import Estimate, finite_or_none
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.summation.elimination import Scope

Key = tuple[str, str]  # a subject and a quantity, as in `Verdict.estimates`
Report = tuple[dict[str, Any], dict[Key, Estimate]]  # the sampler's JSON for a part, and its estimates
Name = Callable[[int], str]  # of each of some numbers, as a sentence would say it

SUMMED_TOLERANCE = 0.01  # relative to a probability or a variance, and in standard deviations for a mean
SMALL = 0.2  # a probability that the chains cannot compare to within a tenth of itself
ROUNDING = 1e-9  # relative, of a probability or an identity

_UNDERFLOW = 1e-290


@dataclass(frozen=True, eq=False)
class ChainComparison:
    """Claimed numbers, with NaN where there is none, and their estimates by independent chains."""

    name: Name
    claimed: Floats
    means: Floats  # (chains, quantities)
    tolerance: Floats | float
    rounding: Floats | float = 0.0
    sigma: Floats | float = 0.0  # the standard deviation of one draw
    negligible: Floats | float = 0.0
    at_most: bool = False
    variances: Floats | None = None  # within each chain

    def estimates(self, length: int) -> list[Estimate]:
        """Describe chains of this length, with R-hat, and the effective sample size from the chains' means."""
        chains = ChainMeans(self.means, len(self.means) * length)
        within = np.zeros(len(self.claimed)) if self.variances is None else self.variances.mean(axis=0)
        sigma = np.sqrt(within + self.means.var(axis=0)) * (within > 0)
        se = chains.standard_error(np.fmax(sigma, self.sigma))
        ess = (sigma / chains.standard_error(sigma)) ** 2
        rhat = sigma / np.sqrt(within)
        columns = chains.value, se, self.claimed, self.tolerance, rhat, np.where(ess, ess, np.nan)
        return [Estimate(*row) for row in zip(*map(finite_or_none, np.broadcast_arrays(*columns)), strict=True)]


@dataclass(frozen=True, eq=False)
class Expectation:
    """A small probability or a variance, which must be compared in proportion to its size."""

    name: str
    key: Key
    part: Answer  # that holds it
    estimate: Estimate  # by the chains, with the claimed value as `exact`
    weighted: Callable[[], QueryProblem]  # the question, times the quantity whose posterior mean this is
    is_probability: bool = True


class Claim(ABC):
    """One part of an answer, of which any number may be missing."""

    scope: Scope | None = None  # the discrete variables whose joint posterior `summed` needs
    needs_sums = False  # whether it states something that only `summed` can confirm

    def __init__(self, problem: QueryProblem, answer: Answer) -> None:
        self.problem, self.answer = problem, answer
        self.integrated: dict[Key, tuple[float, float]] = {}  # better estimates than the chains', with their errors
        self.confirmed = False  # whether any of its `expectations` was found close

    def contradictions(self) -> Iterator[str]:
        """Describe the ways in which the part contradicts itself or the question."""
        return iter(())

    @abstractmethod
    def summed(self, probs: Floats) -> Iterator[str]:
        """Describe the numbers that differ from the NumPyro model's, given the flattened posterior of the `scope`."""

    def not_summed(self, reason: str) -> None:
        """List what stays unchecked without that posterior, other than the `expectations`."""
        return

    @abstractmethod
    def expectations(self, run: Run) -> Iterator[Expectation]:
        """Yield the numbers for which the tolerances of `sampled` are too wide, or its errors unreliable."""

    @abstractmethod
    def sampled(self, run: Run) -> Iterable[ChainComparison]:
        """Compare with the chains."""

    @abstractmethod
    def report(self, run: Run) -> Report:
        """Return the sampler's own answer."""

    def best(self, key: Key, estimate: Estimate) -> Estimate:
        """Return the chains' estimate, unless there is a better one."""
        value, se = self.integrated.get(key, (estimate.value, estimate.se))
        return replace(estimate, value=value, se=se)


def named(name: str) -> Name:
    """Name a single number."""
    return lambda _: name


def frequencies(name: Name, claimed: Floats, means: Floats, at_most: bool = False) -> ChainComparison:
    """Compare probabilities with the share of each chain's draws."""
    sigma, variances = np.sqrt(np.maximum(claimed * (1 - claimed), 0)), means * (1 - means)
    slack = ROUNDING + rounding(claimed)
    return ChainComparison(
        name, claimed, means, PROBABILITY_TOLERANCE, slack, sigma, at_most=at_most, variances=variances
    )


def differences(name: Name, claimed: ArrayLike, found: ArrayLike, allowed: ArrayLike) -> Iterator[str]:
    """Describe the claimed number that is furthest from the one that was found, if any is further than allowed."""
    claimed, found, allowed = map(np.ravel, np.broadcast_arrays(claimed, found, allowed))
    distances = np.nan_to_num(np.abs(claimed - found))
    if (wrong := distances > allowed).any():
        at = int(np.where(wrong, distances / allowed, 0).argmax())
        yield f"{name(at)} is {difference(found[at], claimed[at])}"


def wrong_probabilities(name: Name, claimed: ArrayLike, probs: ArrayLike, slack: Floats | None = None) -> Iterator[str]:
    """Compare probabilities with a tolerance that is relative, however near they are to 0 or 1."""
    probs = np.asarray(probs)
    tolerance = SUMMED_TOLERANCE * np.minimum(probs, np.abs(1 - probs)) + ROUNDING * probs + _UNDERFLOW
    return differences(name, claimed, probs, tolerance + (rounding(claimed) if slack is None else slack))


def is_small(estimate: Estimate) -> bool:
    """Return whether a probability is `SMALL` as claimed, or else as sampled."""
    return (estimate.value if estimate.exact is None else estimate.exact) < SMALL


def only_roughly(reason: str) -> str:
    return f"small probabilities were compared only to within {PROBABILITY_TOLERANCE}, since {reason}"


def mixing(estimates: Iterable[Estimate]) -> dict[str, float | None]:
    """Return the largest R-hat and the smallest effective sample size among the quantities that vary."""
    varying = [(estimate.rhat, estimate.ess) for estimate in estimates if estimate.rhat and estimate.ess]
    return {"rhat": max((x for x, _ in varying), default=None), "ess": min((x for _, x in varying), default=None)}


def unequal(name: Name, claimed: ArrayLike, implied: ArrayLike, allowed: ArrayLike) -> Iterator[str]:
    """Describe the first number that differs from what other numbers of the answer imply."""
    claimed, implied = np.ravel(claimed), np.ravel(implied)
    if (wrong := np.abs(claimed - implied) > np.ravel(allowed)).any():
        at = int(wrong.argmax())
        yield f"{name(at)} is {claimed[at]:.10g}, where the rest of the answer implies {implied[at]:.10g}"


def sum_is_not_one(subject: str, probs: Floats) -> Iterator[str]:
    if abs(probs.sum() - 1) > ROUNDING + rounding(probs).sum():
        yield f"{subject} sum to {probs.sum():.10g}, not 1"


class StackedComparisons(Sequence[str]):
    """The numbers that several comparisons claim, as one list. As a sequence, it gives their names on demand."""

    def __init__(self, parts: Iterable[ChainComparison]) -> None:
        self.parts = list(parts)
        self._starts = list(accumulate((len(part.claimed) for part in self.parts), initial=0))
        self.given: Flags = ~np.isnan(self._column("claimed"))

    def __len__(self) -> int:
        return int(self.given.sum())

    def __getitem__(self, at: Any) -> Any:
        at = int(np.flatnonzero(self.given)[at])
        number = bisect_right(self._starts, at) - 1
        return self.parts[number].name(at - self._starts[number])

    def quantities(self) -> Quantities:
        fields = ("claimed", "sigma", "tolerance", "rounding", "at_most", "negligible")
        return Quantities(self, *(self._column(field)[self.given] for field in fields))

    def chains(self, length: int = 1) -> ChainMeans:
        means = np.hstack([part.means for part in self.parts])
        return ChainMeans(means[:, self.given], len(means) * length)

    def _column(self, field: str) -> Any:
        return np.hstack([[], *(np.broadcast_to(getattr(part, field), part.claimed.shape) for part in self.parts)])
