"""Compares the numbers of an answer with those that NumPyro recomputes without sampling, to within rounding error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.agreement import difference
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.problem import Check, Problem
from bndsl.verification.record import Estimate, Sampling, Status, Verdict
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import counted

_Found = TypeVar("_Found")
_Scalar = float | Floats
_Name = str | Callable[..., str]  # of a number, or of the one at an index

_RELATIVE_ERROR = 1e-9  # always allowed
_PERTURBATIONS = 30  # the rounding error allowed, in units of the change that a perturbation makes
_MOST_ROUNDING = 1e-3  # a larger change is a discontinuity, as at a point mass


@dataclass(eq=False)
class Comparison(Generic[_Found]):
    """Collects the differences from `found`.

    Where a number differs, `recompute` runs again with the last digits of the model perturbed. That measures how much
    cancellation the number suffers, and widens its tolerance.
    """

    recompute: Callable[[np.random.Generator | None], _Found]
    count: int = 0
    faults: list[str] = field(default_factory=list)
    estimates: dict[tuple[str, str], Estimate] = field(default_factory=dict)

    @cached_property
    def found(self) -> _Found:
        return self.recompute(None)

    def numbers(self, part: Answer, select: Callable[[_Found], Any], name: _Name, allowed: ArrayLike = 0.0) -> Floats:
        """Read a part of the answer, compare it, and return it."""
        given = part.numbers(np.shape(select(self.found)))
        self.compare(given, select, name, allowed)
        return given

    def compare(self, given: Floats, select: Callable[[_Found], Any], name: _Name, allowed: ArrayLike = 0.0) -> None:
        """Compare with the numbers that `select` picks, except where either is NaN."""
        found = np.asarray(select(self.found), float)
        self.count += int((~np.isnan(given) & ~np.isnan(found)).sum())
        with np.errstate(invalid="ignore"):
            excess = np.nan_to_num(abs(given - found) - rounding(given) - allowed)
        if (wrong := self.exceeds(excess, select)).any():
            index = np.unravel_index(np.where(wrong, excess, 0).argmax(), wrong.shape)
            named = name if isinstance(name, str) else name(*map(int, index))
            self.faults.append(f"{named} is {difference(found[index], given[index])}")

    def exceeds(self, excess: ArrayLike, select: Callable[[_Found], Any]) -> Flags:
        """Flag where `excess` is more than the rounding error of the numbers that `select` picks."""
        found = np.nan_to_num(select(self.found), posinf=0)
        excess = excess - _RELATIVE_ERROR * abs(found)
        if not np.any(excess > 1e-300):
            return np.zeros(np.shape(excess), bool)
        change = abs(np.nan_to_num(select(self._perturbed), posinf=0) - found)
        return np.asarray(excess > np.minimum(_PERTURBATIONS * change, _MOST_ROUNDING * (1 + abs(found))) + 1e-300)

    def show(
        self, subject: str, quantity: str, found: _Scalar, given: _Scalar, se: _Scalar = 0.0, allowed: float = 0.0
    ) -> None:
        """Add a row to the verdict's table of estimates."""
        exact = None if np.isnan(given) else float(given)
        self.estimates[subject, quantity] = Estimate(float(found), float(se), exact, float(allowed) or None)

    def verdict(self, also: str = "", json: Mapping[str, Any] | None = None) -> Verdict:
        """Return the verdict. `also` is a clause on what else was checked."""
        if self.faults:
            return Verdict(Status.DISAGREE, "; ".join(self.faults[:2]), self.estimates, json or {})
        if not self.count:
            return Verdict(None, "no number was compared", self.estimates, json or {})
        reason = f"{counted(self.count, 'number')} recomputed from NumPyro's densities"
        return Verdict(Status.AGREE, f"{reason}; {also}" if also else reason, self.estimates, json or {})

    @cached_property
    def _perturbed(self) -> _Found:
        try:
            return self.recompute(np.random.default_rng(0))
        except Unchecked:
            return self.found


def or_unchecked(check: Check) -> Check:
    """Let a check end with no status where NumPyro cannot make it."""

    @wraps(check)
    def guarded(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
        try:
            return check(problem, answer, sampling)
        except Unchecked as reason:
            return Verdict(None, str(reason))

    return guarded
