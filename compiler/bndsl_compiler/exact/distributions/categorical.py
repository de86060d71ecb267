"""The distributions of discrete variables."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions.base import GLM, TableFamily
from bndsl_compiler.ir.parameters import Floats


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
        odds = np.exp(np.minimum(eta, 700.0))
        total = 1 + odds
        probs = odds / total
        return y * eta - np.maximum(np.log(total), eta), y - probs, probs / total, None


def log_softmax(logits: Floats, axis: int) -> Floats:
    logits = logits - logits.max(axis=axis, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=axis, keepdims=True))
