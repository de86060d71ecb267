"""Compares and estimates small probabilities and heavy variances where there are no sums, by importance sampling."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from bndsl.verification.answer import rounding
from bndsl.verification.queries.claims import Claim, Expectation, only_roughly
from bndsl_compiler.sampling.queries.integrals import Integrals
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.unchecked import Unchecked

_TOLERANCE, _LEAST_FLAGGED = 0.1, 0.01  # relative to the number
_STANDARD_ERRORS = 6
_UNDERFLOW = 1e-280
_PRECISE = 0.03  # a relative standard error of the chains that needs no improving


def wrong_expectations(claim: Claim, run: Run, integrals: Integrals | None, reason: str, error: float) -> Iterator[str]:
    """Describe the claim's expectations that differ from NumPyro's, and list those that cannot be compared closely.

    `reason` says why there are no sums, and `error` is what an approximate answer admits to.
    """
    for expectation in claim.expectations(run):
        if (claimed := expectation.estimate.exact) is None:
            continue
        try:
            if not integrals:
                raise Unchecked(reason)
            if not (claimed and _is_close(claimed, expectation.estimate.value, expectation.estimate.se)):
                yield from _integrated(claim, expectation, claimed, integrals, error)
            elif integrals.has_time:
                with suppress(Unchecked):
                    yield from _integrated(claim, expectation, claimed, integrals, error)
            claim.confirmed = True
        except Unchecked as cause:
            roughly = only_roughly(str(cause)) if expectation.is_probability else f"{cause} on so heavy a tail"
            expectation.part.unchecked(roughly)


def refined(claim: Claim, run: Run, integrals: Integrals) -> Iterator[str]:
    """Improve the estimates that the chains give only roughly. Yield a note on each variance that may not exist."""
    for expectation in claim.expectations(run):
        if expectation.estimate.se < _PRECISE * expectation.estimate.value:
            continue
        with suppress(Unchecked):
            claim.integrated[expectation.key] = integrals.expectation(expectation.weighted())
        if not (expectation.is_probability or expectation.key in claim.integrated):
            subject = expectation.key[0]
            yield f"`{subject}` has so heavy a tail that its mean and variance may not exist. Trust its quantiles."


def _integrated(
    claim: Claim, expectation: Expectation, claimed: float, integrals: Integrals, error: float
) -> Iterator[str]:
    """A difference counts only if a second sampler, adapted anew, finds it too."""
    admitted = error * (1 if expectation.is_probability else 2 * claimed) + float(rounding(claimed)) + _UNDERFLOW
    for _ in range(2):
        value, se = claim.integrated[expectation.key] = integrals.expectation(expectation.weighted())
        if not value or abs(value - claimed) <= max(_STANDARD_ERRORS * se, _LEAST_FLAGGED * value) + admitted:
            if _is_close(claimed, value, se):
                return
            raise Unchecked("the estimates are too rough" if value else "the sampler never met the event")
    yield f"{expectation.name} is {value:.6g} ± {se:.2g} sampled and {claimed:.6g} in the result, in two separate runs"


def _is_close(claimed: float, value: float, se: float) -> bool:
    return abs(value - claimed) + 3 * se <= _TOLERANCE * claimed + float(rounding(claimed)) + _UNDERFLOW
