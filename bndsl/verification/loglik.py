"""Compares the two engines' log likelihoods, of a table or of a series."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bndsl.verification.agreement import stated_error
from bndsl.verification.answer import Answer
from bndsl.verification.record import Status, Verdict, finite_or_none

_LOGLIK_TOLERANCE = 1e-9  # of the log likelihood's size, or of the number of rows
_MOST_ROUNDING = 1e-3  # for each row
_QUADRATURE, _SAMPLED = 1e-6, 1e-3  # the error of each method, for each row


def wrong_count(answer: Answer, count: int) -> str:
    """Return a clause that says how the answer differs from a count in the data, if it gives one that does."""
    if not answer or answer.number() == count:
        return ""
    return f"`{answer.place}` is {count:,} in the data and {answer.number():,.12g} in the answer"


def approximation_error(answer: Answer, rows: float) -> float:
    """Return how far the log likelihood of an answer may be off: by the error that it states, or its method's own."""
    if not answer["approximate"]:
        return 0.0
    return max(stated_error(answer), rows * (_SAMPLED if is_sampled(str(answer["approximate"].value)) else _QUADRATURE))


def is_sampled(method: str) -> bool:
    return "sampling" in method


def check_claimed_loglik(
    answer: Answer,
    loglik: Callable[[np.random.Generator | None], float],
    rows: float,
    rounding_error: Callable[[], float] = lambda: 0.0,
) -> Verdict:
    """Check an answer that may be rounded or left out. `rounding_error` is what else may make it differ."""
    found = loglik(None)
    if answer.value is not None:
        claimed = float(answer.stated())
        return check_loglik(found, claimed, rows, loglik, lambda: float(answer.rounding) + rounding_error())
    if found == -math.inf:
        return Verdict(Status.DISAGREE, "the data is impossible under these values")
    return Verdict(None, "", json={"point": {"loglik": finite_or_none(found)}})


def check_loglik(
    found: float,
    exact: float,
    rows: float,
    perturbed: Callable[[np.random.Generator], float],
    allowed: Callable[[], float] = lambda: 0.0,
) -> Verdict:
    """Compare to within rounding, which `perturbed` measures by changing the data's last digits and any grid.

    `allowed` returns a further tolerance, and is called only if that is needed.
    """
    json = {"point": {"loglik": finite_or_none(found)}}
    if math.isnan(found):
        return Verdict(Status.INCONCLUSIVE, "NumPyro's log likelihood is not a number", json=json)
    rounding = 0.0
    if math.isfinite(found) and math.isfinite(exact):
        rng, tolerance = np.random.default_rng(0), _LOGLIK_TOLERANCE * max(abs(found), rows)
        equal = abs(found - exact) <= tolerance or abs(found - exact) <= tolerance + allowed()
        if not equal:  # values that are large relative to their standard deviation cost both engines digits
            rounding = 10 * max(abs(perturbed(rng) - found) for _ in range(4))
            equal = abs(found - exact) <= tolerance + rounding
    else:
        equal = found == exact
    both = f"{found:.12g} in NumPyro and {exact:.12g} in the answer"
    if not equal:
        return Verdict(Status.DISAGREE, f"the log likelihood is {both}", json=json)
    if rounding > _MOST_ROUNDING * rows:
        reason = f"the log likelihood is {both}, and rounding or the error of an integral could explain that"
        return Verdict(Status.INCONCLUSIVE, reason, json=json)
    return Verdict(Status.AGREE, "NumPyro finds the same log likelihood", json=json)
