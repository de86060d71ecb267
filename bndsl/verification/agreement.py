"""The statistical test of whether sampled chains agree with exact expectations.

They agree if every estimate is within tolerance by three standard errors (an equivalence test). They disagree if a
Bonferroni-corrected t test finds a difference, and a second, independent run confirms it. Otherwise the result is
inconclusive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from bndsl.verification.answer import Answer
from bndsl.verification.record import Status
from bndsl_compiler.ir.parameters import Flags, Floats

PROBABILITY_TOLERANCE = 0.02
MEAN_TOLERANCE = 0.1  # in standard deviations
DOUBLINGS = 3  # of the chains' length, before the result is inconclusive

_SIGNIFICANCE = 1e-4  # the family-wise error rate of one run
_LEAST_FLAGGED = 0.025  # in standard deviations; a smaller difference is never a disagreement
_STATED_ERRORS = 5  # an approximation's own estimate of its error may be one standard error
_SLACK = 1e-12  # the relative rounding error that is always allowed


def stated_error(answer: Answer) -> float:
    """Return how far an approximate answer admits that it may be off. That prevents `disagree`, and nothing else."""
    return _STATED_ERRORS * float(np.nan_to_num(answer["error_estimate"].number())) if answer["approximate"] else 0.0


def variance_tolerance(variance: ArrayLike, sigma: ArrayLike) -> Floats:
    """Return 10% of the variance, or more if `sigma`, the standard deviation of squared residuals, is large."""
    return np.maximum(0.1 * np.asarray(variance), 0.07 * np.asarray(sigma))


def difference(found: float, given: float) -> str:
    """Return both values, with enough digits to tell them apart."""
    digits = 6
    if not math.isinf(found - given):
        while digits < 17 and f"{found:.{digits - 1}g}" == f"{given:.{digits - 1}g}":
            digits += 1
    return f"{found:.{digits}g} by NumPyro and {given:.{digits}g} in the result"


@dataclass(frozen=True, eq=False)
class Quantities:
    """The exact engine's expectations and their tolerances. Arrays have the shape (quantities,)."""

    names: Sequence[str]  # as a sentence would say them: "the mean of `X`"
    exact: Floats
    sigma: Floats  # the standard deviation of one draw
    tolerance: Floats
    rounding: Floats | float = 0.0  # of the draws, and of a hand-worked value; 1e-12 of the value is always allowed
    at_most: Flags | bool = False  # where `exact` is only an upper bound
    negligible: Floats | float = 0.0  # a difference that is never flagged, for an estimate that has no `sigma`
    error: Floats | float = 0.0  # the standard error of `exact`, where that is itself an estimate

    @property
    def slack(self) -> Floats:
        return _SLACK * np.abs(self.exact) + self.rounding

    def admitting(self, error: float) -> Quantities:
        """Never flag a difference of this size: in a probability or a log likelihood, or else in units of `sigma`."""
        units = np.maximum(self.sigma, np.isin(self.tolerance, (PROBABILITY_TOLERANCE, PROBABILITY_TOLERANCE / 2)))
        return replace(self, negligible=np.maximum(self.negligible, error * units))

    def tightened(self, factor: float) -> Quantities:
        """Return the test for an estimate that is this many times as precise. Nothing within tolerance is flagged."""
        tolerance = self.tolerance / factor
        negligible = np.maximum(self.negligible, tolerance)
        return replace(self, sigma=self.sigma / factor, tolerance=tolerance, negligible=negligible)

    def distance(self, values: Floats) -> Floats:
        return np.where(self.at_most, np.maximum(values - self.exact, 0), np.abs(values - self.exact))


@dataclass(frozen=True, eq=False)
class ChainMeans:
    """The means of two or more independent chains of equal length."""

    means: Floats  # (chains, quantities)
    draws: float  # of all chains together

    @classmethod
    def of(cls, draws: Floats) -> ChainMeans:
        """Average draws of shape (chains, draws, quantities)."""
        return cls(draws.mean(axis=1), draws.shape[0] * draws.shape[1])

    @property
    def value(self) -> Floats:
        return self.means.mean(axis=0)

    def standard_error(self, sigma: Floats) -> Floats:
        """Return the between-chain standard error, but at least that of independent draws.

        Without that floor, chains that all miss a rare state would seem certain.
        """
        between = self.means.std(axis=0, ddof=1) / np.sqrt(len(self.means))
        return np.maximum(between, sigma / np.sqrt(self.draws))


@dataclass(frozen=True, eq=False)
class Ruling:
    """The outcome of the test."""

    status: Status
    reason: str  # a clause, in lower case and with no full stop
    chains: ChainMeans  # the last run that was judged


def flagged(quantities: Quantities, chains: ChainMeans) -> Flags:
    """Flag the differences that neither Monte Carlo error nor rounding explains."""
    t = -stdtrit(len(chains.means) - 1, _SIGNIFICANCE / (2 * max(1, len(quantities.exact))))
    allowed = np.maximum(
        t * np.hypot(chains.standard_error(quantities.sigma), quantities.error), _LEAST_FLAGGED * quantities.sigma
    )
    return quantities.distance(chains.value) > np.maximum(allowed, quantities.negligible) + quantities.slack


def judge(
    quantities: Quantities,
    runs: Iterable[ChainMeans],
    confirm: Callable[[], ChainMeans | None] | None = None,
    confirmed: str = "in chains started from the exact engine's draws",
) -> Ruling:
    """Test longer and longer runs until they agree or disagree. `runs` doubles in length, and is read lazily.

    `confirm` makes a second run that poor mixing cannot bias, and `confirmed` describes it in the message. Without
    `confirm`, the result is never a disagreement.
    """
    for chains in islice(runs, 1 + DOUBLINGS):
        if confirm and flagged(quantities, chains).any():
            second = confirm()
            confirm = None  # a second attempt would raise the error rate
            if second and (flags := flagged(quantities, second)).any():
                return Ruling(Status.DISAGREE, f"{_worst(quantities, second, flags)}, {confirmed}", chains)
        close = _within_tolerance(quantities, chains)
        if close.all():
            count = "the quantity is" if len(close) == 1 else f"all {len(close):,} quantities are"
            return Ruling(Status.AGREE, f"{count} within tolerance", chains)
    cause = "the sampler mixes too slowly" if flagged(quantities, chains).any() else "the draws are too few to tell"
    return Ruling(Status.INCONCLUSIVE, f"{_worst(quantities, chains, ~close)}, and {cause}", chains)


def _within_tolerance(quantities: Quantities, chains: ChainMeans) -> Flags:
    """Flag the quantities that agree. An infinite value never does, although its tolerance is infinite."""
    margin = _margin(quantities, chains)
    return np.isfinite(margin) & (margin <= quantities.tolerance + quantities.slack + 3 * quantities.error)


def _margin(quantities: Quantities, chains: ChainMeans) -> Floats:
    return quantities.distance(chains.value) + 3 * chains.standard_error(quantities.sigma)


def _worst(quantities: Quantities, chains: ChainMeans, among: Flags) -> str:
    """Describe the quantity, among those flagged, that exceeds its tolerance by the largest factor."""
    with np.errstate(all="ignore"):
        excess = _margin(quantities, chains) / (quantities.tolerance + quantities.slack)
    at = int(np.argmax(np.where(among, excess, -1)))
    value, se = chains.value[at], chains.standard_error(quantities.sigma)[at]
    bound = "at most " if np.broadcast_to(quantities.at_most, among.shape)[at] else ""
    error = f" ± {se:.2g}" if se > _SLACK * abs(value) else ""
    return f"{quantities.names[at]} is {value:.6g}{error} sampled and {bound}{quantities.exact[at]:.6g} in the result"
