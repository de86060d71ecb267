"""The check of the components that an answer lists for a mixture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl.verification.answer import Answer, rounding
from bndsl.verification.queries.claims import (
    ROUNDING,
    SUMMED_TOLERANCE,
    differences,
    sum_is_not_one,
    unequal,
    wrong_probabilities,
)
from bndsl_compiler.ir.parameters import Floats, Ints

_ALIKE = 0.1  # in tolerances; the weights of components as close as this are compared as one
_OF_SCALE = 1e-12  # the rounding error of a mean


def moment_name(labels: Sequence[str], at: int) -> str:
    """Name one of the means, which the flattened covariance matrix follows."""
    if at < len(labels):
        return f"the mean of `{labels[at]}`"
    i, j = divmod(at - len(labels), len(labels))
    return f"the variance of `{labels[i]}`" if i == j else f"the covariance of `{labels[i]}` and `{labels[j]}`"


def flattened(means: Floats, covs: Floats) -> Floats:
    return np.concatenate([means, covs.reshape(*covs.shape[:-2], -1)], axis=-1)


def moment_units(covs: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Return the unit of each flattened moment, which is a standard deviation or a product of two, and its error.

    That is the rounding error of numbers whose size is `scale`.
    """
    sd = np.sqrt(np.abs(np.diagonal(covs, axis1=-2, axis2=-1)))
    error = np.broadcast_to(_OF_SCALE * scale, sd.shape)
    return flattened(sd, _outer(sd, sd)), flattened(error, _outer(sd + error, error) + _outer(error, sd))


def mixture_moments(weights: Floats, means: Floats, covs: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the covariance, for weights that need not sum to 1."""
    used, origin = weights != 0, means[weights.argmax()]
    weights, offsets = weights[used] / weights.sum(), means[used] - origin
    shift = weights @ offsets
    offsets -= shift
    return origin + shift, np.tensordot(weights, covs[used], 1) + (weights * offsets.T) @ offsets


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
        return cls(labels, *(np.array([part[key].stated(shape) for part in parts]) for key, shape in shapes.items()))

    def contradictions(self, moments: Floats) -> Iterator[str]:
        """Check the weights' sum, and the claimed moments by the law of total variance."""
        yield from sum_is_not_one(f"the weights of the mixture for `{', '.join(self.labels)}`", self.weights)
        mean, cov = mixture_moments(self.weights, self.means, self.covs)
        implied, offsets, errors = flattened(mean, cov), self.means - mean, rounding(self.means)
        about_mean = flattened(offsets, self.covs + _outer(offsets, offsets) - cov)
        own = flattened(
            errors, rounding(self.covs) + _outer(abs(offsets) + errors, errors) + _outer(errors, abs(offsets))
        )
        units, error = moment_units(cov, self.weights @ np.abs(self.means))
        allowed = 2 * (rounding(self.weights) @ np.abs(about_mean) + self.weights @ own) + rounding(moments) + error
        yield from unequal(lambda at: moment_name(self.labels, at), moments, implied, allowed + 10 * ROUNDING * units)

    @cached_property
    def moments(self) -> Floats:
        return flattened(self.means, self.covs)

    def differences(self, probs: Floats, means: Floats, covs: Floats, scale: Floats) -> Iterator[str]:
        """Compare each component with the nearest stratum, and its weight with those of the strata nearest to it."""
        strata = flattened(means, covs)
        if not np.isfinite(strata).all():  # a moment that does not exist is matched as if it were 0
            own_means, own_covs, means, covs = (
                np.where(np.isfinite(a), a, 0) for a in (self.means, self.covs, means, covs)
            )
            yield from replace(self, means=own_means, covs=own_covs).differences(probs, means, covs, scale)
            return
        count, width = self.moments.shape
        subject = f"the mixture for `{', '.join(self.labels)}`"
        slack = rounding(self.moments)

        def allowed(covs: Floats) -> Floats:
            units, error = moment_units(covs, scale)
            return SUMMED_TOLERANCE * units + error + slack + np.finfo(float).tiny

        tolerances = allowed(np.nan_to_num(self.covs))
        nearest, leaders, owners = self._matched(strata, tolerances)
        yield from differences(
            lambda at: f"{moment_name(self.labels, at % width)} in component {1 + at // width} of its mixture",
            self.moments,
            strata[nearest],
            allowed(covs[nearest]),
        )
        unmatched = (np.abs(strata - self.moments[owners]) > tolerances[owners]).any(axis=1)
        if (lost := probs[unmatched].sum()) > ROUNDING + rounding(self.weights).sum():
            yield f"{subject} lacks components that have a weight of {lost:.6g} by NumPyro"
        yield from wrong_probabilities(
            lambda at: f"the weight of component {1 + at} of {subject}",
            np.bincount(leaders, self.weights, count),
            np.bincount(leaders[owners], probs, count),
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
            owners[distances < least] = number
            least = np.minimum(least, distances)
            alike = np.fmax.reduce(np.abs(listed[:, : number + 1] - own) / unit, initial=0) <= _ALIKE
            leaders[number] = number if alike.argmax() == number else leaders[alike.argmax()]
        return nearest, leaders, owners


def _outer(one: Floats, other: Floats) -> Floats:
    return one[..., :, None] * other[..., None, :]
