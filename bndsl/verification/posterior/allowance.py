"""Compares two estimates that both have Monte Carlo errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.agreement import difference
from bndsl.verification.answer import rounding
from bndsl.verification.record import Estimate
from bndsl_compiler.ir.parameters import Floats

LEAST_DRAWS = 200  # the effective size that is asked of any answer, whatever it claims
ERRORS = 5.5  # the standard errors that are allowed
BATCHES = 16  # of whole chains, which are independent


@dataclass(eq=False)
class Differences:
    parts: list[str] = field(default_factory=list)  # what was compared
    faults: list[str] = field(default_factory=list)
    estimates: dict[tuple[str, str], Estimate] = field(default_factory=dict)

    def compare(
        self, name: str | Callable[..., str], given: Floats, found: Floats, error: ArrayLike, least: ArrayLike = 0.0
    ) -> None:
        """`error` is the standard error of the difference, and `least` is allowed besides."""
        allowed = ERRORS * np.asarray(error) + least + rounding(given) + 1e-9 * np.abs(found) + 1e-14
        if isinstance(name, str) and not given.ndim and np.isfinite(given):
            self.estimates[name.removeprefix("the "), ""] = Estimate(
                *map(float, (found, np.max(error), given, allowed))
            )
        if (wrong := np.abs(given - found) > allowed).any():
            index = tuple(np.argwhere(wrong)[0])
            named = name if isinstance(name, str) else name(*map(int, index))
            self.faults.append(f"{named} is {difference(found[index], given[index])}")


def mean_error(terms: Floats, others: float) -> Floats:
    """Return the standard error of the difference between the mean of some terms and an answer's from `others` draws.

    The terms' first axis holds one chain after another.
    """
    batches = np.array([own.mean(axis=0) for own in np.array_split(terms, BATCHES)])
    variance = terms.var(axis=0)
    return np.sqrt(np.maximum(batches.var(axis=0, ddof=1) / BATCHES, variance / len(terms)) + variance / others)
