"""The distributions of discrete variables."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.distributions.base import (
    GLM,
    Eta,
    Expansion,
    TableFamily,
    Univariate,
    quietly,
    weighted_moments,
)
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.exact.distributions.special import log1mexp, logistic, softplus, times
from bndsl_compiler.ir.parameters import Flags, Floats, Ints


class Categorical(TableFamily):
    def probs(self, values: Floats, success: int) -> Floats:
        return values


class Bernoulli(TableFamily):
    def probs(self, values: Floats, success: int) -> Floats:
        return np.stack([1 - values, values] if success else [values, 1 - values], axis=-1)


class Softmax(GLM):
    """Multinomial logistic regression: `eta` holds the logits."""

    def log_prob(self, eta: Floats, y: Floats) -> Floats:
        return (y * log_softmax(eta, -2)).sum(axis=-2, keepdims=True)

    def expansion(self, eta: Floats, y: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        logits = eta - eta.max(axis=-2, keepdims=True)
        probs = np.exp(logits)
        total = probs.sum(axis=-2, keepdims=True)
        probs /= total
        return (y * logits).sum(axis=-2, keepdims=True) - np.log(total), y - probs, probs, probs


class Logistic(GLM):
    """A softmax of two states, at half the cost: `eta` holds the log odds of the second, and `y` its proportion."""

    def log_prob(self, eta: Floats, y: Floats) -> Floats:
        return self.expansion(eta, y)[0]

    def expansion(self, eta: Floats, y: Floats) -> tuple[Floats, Floats, Floats, None]:
        logs, (score,), ((information,),) = BinaryLogit().expansion((eta,), y)
        return logs, score, information, None


class BinaryLogit(Univariate):
    """A Bernoulli variable under a link. `y` is 1 for a success and 0 for a failure, or a proportion."""

    scales = (Scale.LOGIT,)

    def valid(self, eta: Eta) -> Flags:
        return ~np.isnan(eta[0])

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        below, above = np.minimum(eta[0], 0.0), np.maximum(eta[0], 0.0)
        return times(y, below) - times(1 - y, above) - np.log1p(np.exp(below - above))

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        logit = np.minimum(np.maximum(eta[0], -1e300), 1e300)
        odds = np.exp(np.minimum(logit, 700.0))
        total = 1 + odds
        probs = odds / total
        return Expansion(y * logit - np.maximum(np.log(total), logit), (y - probs,), ((probs / total,),))

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        mean = min(max(weighted_moments(y, weights)[0], 1e-3), 1 - 1e-3)
        return (math.log(mean / (1 - mean)),)


class Ordinal(Univariate):
    """Proportional odds (McCullagh, 1980). `eta` is the predictor and the cuts `around` a state, so `y` is not read."""

    scales = (Scale.REAL, Scale.REAL, Scale.REAL)

    def around(self, cuts: Floats, states: Ints) -> tuple[Floats, Floats]:
        """Return the cuts below and above each state."""
        ends = np.concatenate([[-np.inf], cuts, [np.inf]])
        return ends[states], ends[states + 1]

    def log_table(self, predictor: Floats, cuts: Floats) -> Floats:
        """Return the log probabilities (..., states), from the cuts (..., states - 1)."""
        end = np.full((*cuts.shape[:-1], 1), np.inf)
        eta = predictor[..., None], np.concatenate([-end, cuts], axis=-1), np.concatenate([cuts, end], axis=-1)
        return self.log_prob(eta, end)

    def valid(self, eta: Eta) -> Flags:
        return np.isfinite(eta[0]) & (eta[1] <= eta[2])

    @quietly
    def log_prob(self, eta: Eta, y: Floats) -> Floats:
        predictor, lower, upper = eta
        return log1mexp(np.minimum(lower - upper, 0.0)) - softplus(predictor - upper) - softplus(lower - predictor)

    @quietly
    def expansion(self, eta: Eta, y: Floats) -> Expansion:
        predictor, lower, upper = eta
        below, above, gap = logistic(lower - predictor), logistic(predictor - upper), 1 / np.expm1(upper - lower)
        at_lower, at_upper, tie = below * (1 - below), above * (1 - above), gap * (1 + gap)
        triangle = at_lower + at_upper, -at_lower, -at_upper, at_lower + tie, -tie, at_upper + tie
        return Expansion.of(self.log_prob(eta, y), (below - above, -below - gap, above + gap), triangle)

    def start(self, y: Floats, weights: Floats) -> tuple[float, ...]:
        return (0.0,)

    def start_cuts(self, counts: Floats) -> Floats:
        """Return increasing cuts that fit the count of each state, where the predictor is 0."""
        totals = np.cumsum(np.where(counts > 0, counts, 1e-3 * counts.sum() or 1.0))
        return Scale.LOGIT.eta(totals[:-1] / totals[-1])


def log_softmax(logits: Floats, axis: int) -> Floats:
    logits = logits - logits.max(axis=axis, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=axis, keepdims=True))
