"""The check of the components that an answer lists for a mixture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bndsl.verification.agreement import MEAN_TOLERANCE, variance_tolerance
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.queries.claims import (
    NEGLIGIBLE,
    ROUNDING,
    Comparison,
    probabilities,
    sum_is_not_one,
    unequal,
)
from bndsl_compiler.ir.parameters import Floats, Ints

_ALIKE = 0.01  # in tolerances; the weights of components as close as this are compared as one
_OF_SCALE = 1e-12  # the rounding error of a mean


def moment_name(labels: Sequence[str], at: int) -> str:
    """Name one of the means, which the flattened covariance matrix follows."""
    if at < len(labels):
        return f"the mean of `{labels[at]}`"
    i, j = divmod(at - len(labels), len(labels))
    return f"the variance of `{labels[i]}`" if i == j else f"the covariance of `{labels[i]}` and `{labels[j]}`"


def flattened(means: Floats, covs: Floats) -> Floats:
    return np.concatenate([means, covs.reshape(*covs.shape[:-2], -1)], axis=-1)


def moment_limits(covs: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Return the tolerance and the rounding error of each of the flattened moments."""
    sd = np.sqrt(np.abs(np.diagonal(covs, axis1=-2, axis2=-1)))
    error = np.broadcast_to(_OF_SCALE * scale, sd.shape)
    tolerance = flattened(MEAN_TOLERANCE * sd, variance_tolerance(_outer(sd, sd), 0))
    return tolerance, flattened(error, _outer(sd + error, error) + _outer(error, sd))


def mixture_moments(weights: Floats, means: Floats, covs: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the covariance, for weights of shape (..., components) that need not sum to 1."""
    used = np.atleast_2d(weights).any(axis=0)
    weights, means, covs = weights[..., used] / weights.sum(axis=-1, keepdims=True), means[used], covs[used]
    origin = means[np.atleast_2d(weights)[0].argmax()] if used.any() else 0
    shift = weights @ (means - origin)
    offsets = means - origin - shift[..., None, :]
    return origin + shift, np.tensordot(weights, covs, 1) + (weights[..., None] * offsets).mT @ offsets


@dataclass(frozen=True, eq=False)
class Mixture:
    labels: Sequence[str]
    weights: Floats
    means: Floats
    covs: Floats

    @classmethod
    def read(cls, answer: Answer, labels: Sequence[str]) -> Mixture:
        shapes = {"weight": (), "mean": (len(labels),), "cov": (len(labels), len(labels))}
        parts = list(answer)
        if not parts:
            raise answer.malformed("a list of all the components")
        return cls(labels, *(np.array([part[key].numbers(shape) for part in parts]) for key, shape in shapes.items()))

    def contradictions(self, moments: Floats) -> Iterator[str]:
        """Check the weights' sum, and the claimed moments by the law of total variance."""
        yield from sum_is_not_one(f"the weights of the mixture for `{', '.join(self.labels)}`", self.weights)
        mean, cov = mixture_moments(self.weights, self.means, self.covs)
        implied, offsets, errors = flattened(mean, cov), self.means - mean, rounding(self.means)
        about_mean = flattened(offsets, self.covs + _outer(offsets, offsets) - cov)
        own = flattened(
            errors, rounding(self.covs) + _outer(abs(offsets) + errors, errors) + _outer(errors, abs(offsets))
        )
        tolerance, error = moment_limits(cov, self.weights @ np.abs(self.means))
        allowed = 2 * (rounding(self.weights) @ np.abs(about_mean) + self.weights @ own) + rounding(moments) + error
        yield from unequal(
            lambda at: moment_name(self.labels, at), moments, implied, allowed + 100 * ROUNDING * tolerance
        )

    @cached_property
    def moments(self) -> Floats:
        return flattened(self.means, self.covs)

    def compared(self, probs: Floats, means: Floats, covs: Floats, scale: Floats) -> Iterator[Comparison]:
        """Compare each component with the nearest stratum, and its weight with those of the strata nearest to it."""
        strata, width = flattened(means, covs), self.moments.shape[1]
        tolerance, error = moment_limits(np.nan_to_num(self.covs), scale)
        units = tolerance + error + rounding(self.moments) + np.finfo(float).tiny
        nearest, leaders, owners = self._matched(strata, units)
        tolerance, error = moment_limits(covs[nearest], scale)
        yield Comparison(
            lambda at: f"{moment_name(self.labels, at % width)} in component {1 + at // width} of its mixture",
            self.moments.ravel(),
            np.broadcast_to(strata[nearest].ravel(), (len(probs), self.moments.size)),
            tolerance.ravel(),
            (error + rounding(self.moments)).ravel(),
            negligible=NEGLIGIBLE * tolerance.ravel(),
        )
        count = len(self.weights)
        yield probabilities(
            lambda at: f"the weight of component {1 + at} of the mixture for `{', '.join(self.labels)}`",
            np.bincount(leaders, self.weights, count).astype(float),
            np.array([np.bincount(leaders[owners], group, count) for group in probs]),
            np.bincount(leaders, rounding(self.weights), count).astype(float),
        )

    def _matched(self, strata: Floats, units: Floats) -> tuple[Ints, Ints, Ints]:
        """Return each component's nearest stratum and the first component like it, and each stratum's nearest."""
        nearest, leaders = np.zeros((2, len(self.weights)), int)
        owners, least = np.zeros(len(strata), int), np.full(len(strata), np.inf)
        strata, listed = np.nan_to_num(strata.T.copy(), nan=np.inf), self.moments.T.copy()
        for number, (own, unit) in enumerate(zip(self.moments[..., None], units[..., None], strict=True)):
            distances = np.fmax.reduce(np.abs(strata - own) / unit, initial=0)
            nearest[number] = distances.argmin()
            owners[distances < least], least = number, np.minimum(least, distances)
            alike = np.fmax.reduce(np.abs(listed[:, : number + 1] - own) / unit, initial=0) <= _ALIKE
            leaders[number] = number if alike.argmax() == number else leaders[alike.argmax()]
        return nearest, leaders, owners


def _outer(one: Floats, other: Floats) -> Floats:
    return one[..., :, None] * other[..., None, :]
