"""Compares two estimates that both have Monte Carlo errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.agreement import difference
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.record import Estimate
from bndsl_compiler.ir.parameters import Floats

LEAST_DRAWS = 200  # the effective size that is asked of any answer, whatever it claims
ERRORS = 5.5  # the standard errors that are allowed
_RARE = 0.005
BATCHES = 16  # of whole chains, which are independent


@dataclass(eq=False)
class Differences:
    parts: list[str] = field(default_factory=list)  # what was compared
    count: int = 0  # of the numbers
    faults: list[str] = field(default_factory=list)
    estimates: dict[tuple[str, str], Estimate] = field(default_factory=dict)

    def compare(
        self, name: str | Callable[..., str], given: Floats, found: Floats, error: ArrayLike, least: ArrayLike = 0.0
    ) -> None:
        """`error` is the standard error of the difference, and `least` is allowed besides."""
        allowed = ERRORS * np.asarray(error) + least + rounding(given) + 1e-9 * np.abs(found) + 1e-14
        self.count += int(np.isfinite(given + found + allowed).sum())
        if isinstance(name, str) and not given.ndim and np.isfinite(given):
            self.estimates[name.removeprefix("the "), ""] = Estimate(
                *map(float, (found, np.max(error), given, allowed))
            )
        if (wrong := np.abs(given - found) > allowed).any():
            index = tuple(np.argwhere(wrong)[0])
            named = name if isinstance(name, str) else name(*map(int, index))
            self.faults.append(f"{named} is {difference(found[index], given[index])}")

    def compare_averages(
        self,
        part: Answer,
        name: str,
        given: Floats,
        found: Floats,
        error: Floats,
        least: ArrayLike,
        probabilities: bool,
    ) -> None:
        """Compare averages over the posterior, of which some may rest on too few draws to have a known error."""
        if (vague := np.isfinite(given) & np.isfinite(found) & ~np.isfinite(error)).any():
            part.unchecked("some batches of NumPyro's draws give it no finite value")
        if probabilities and (rare := (ERRORS * error > 2 * np.minimum(found, 1 - found)) & (error > 1e-12)).any():
            part.unchecked(f"so few draws make up a small probability that it was compared only to within {_RARE}")
            least = np.asarray(least) + _RARE * rare
        self.compare(name, np.where(vague, np.nan, given), found, error, least)


def mean_error(terms: Floats, others: float) -> Floats:
    """Return the standard error of the difference between the mean of some terms and an answer's from `others` draws.

    The terms' first axis holds one chain after another.
    """
    batches = np.array([own.mean(axis=0) for own in np.array_split(terms, BATCHES)])
    variance = terms.var(axis=0)
    return np.sqrt(np.maximum(batches.var(axis=0, ddof=1) / BATCHES, variance / len(terms)) + variance / others)
