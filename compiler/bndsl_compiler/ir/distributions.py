"""The signature of each family of distributions.

`FAMILIES` drives the checker, the printed equations and the editor's words. The numerics of a family are in
`exact.distributions`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import assert_never

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Kind


class InferenceRole(Enum):
    """How a distribution enters inference. The planners ask for this, and never for the family."""

    TABLE = "table"  # a conditional probability table over discrete parents
    LINEAR_GAUSSIAN = "linear Gaussian"  # can be integrated out in closed form
    LIKELIHOOD = "likelihood"  # becomes a table for each row once its continuous parents are observed
    UNDECIDED = "undecided"  # a decision that has no policy yet
    GIVEN = "given"  # steps that are conditioned on: always observed, and with nothing to add to the likelihood


TABLE = InferenceRole.TABLE
LINEAR_GAUSSIAN = InferenceRole.LINEAR_GAUSSIAN
LIKELIHOOD = InferenceRole.LIKELIHOOD
UNDECIDED = InferenceRole.UNDECIDED
GIVEN = InferenceRole.GIVEN


class Link(Enum):
    """A link function. Its value is the name of its inverse, which is what a model writes."""

    IDENTITY = ""
    LOG = "exp"
    LOGIT = "logistic"
    PROBIT = "Phi"
    SOFTMAX = "softmax"


class Support(Enum):
    """The values that a variable can take."""

    STATES = "a state"
    REAL = "a number"
    COUNT = "a whole number from 0 up"
    POSITIVE = "a number above 0"
    NON_NEGATIVE = "a number from 0 up"
    UNIT = "a number between 0 and 1"

    def excludes(self, values: Floats) -> Flags:
        """Flag the numbers that are outside the support. A missing value (NaN) is not."""
        match self:
            case Support.STATES | Support.REAL:
                return np.zeros(values.shape, dtype=bool)
            case Support.COUNT:
                return (values < 0) | (values > np.floor(values))
            case Support.POSITIVE:
                return values <= 0
            case Support.NON_NEGATIVE:
                return values < 0
            case Support.UNIT:
                return (values <= 0) | (values >= 1)
            case _:
                assert_never(self)


@dataclass(frozen=True)
class Signature:
    """One argument of a family."""

    name: str
    constraint: Kind  # the kind of a parameter that is written as the whole argument
    links: tuple[Link, ...] = ()  # under which it may be a sum of terms instead
    named: bool = False  # must be written `name = …`, since conventions differ


@dataclass(frozen=True)
class Family:
    word: str  # what a model writes after `~`. Families with one word differ in the names of their arguments
    role: InferenceRole
    support: Support
    arguments: tuple[Signature, ...]


_LINKS = (Link.LOG, Link.LOGIT, Link.PROBIT)


def _real(name: str) -> Signature:
    return Signature(name, Kind.COEFFICIENT, (Link.IDENTITY, *_LINKS))


def _positive(name: str, named: bool = True) -> Signature:
    return Signature(name, Kind.POSITIVE, _LINKS, named)


def _numeric(word: str, support: Support, *arguments: Signature) -> Family:
    return Family(word, LIKELIHOOD, support, arguments)


_PROBABILITY = Signature("probability", Kind.PROBABILITY, _LINKS)
_VARIANCE = Signature("variance", Kind.VARIANCE, _LINKS)  # a `Kind.STD` parameter is squared first
_SUM = (Link.IDENTITY,)

FAMILIES: Mapping[str, Family] = {
    "Cat": Family("Cat", TABLE, Support.STATES, (Signature("probabilities", Kind.PROBABILITIES, (Link.SOFTMAX,)),)),
    "Bernoulli": Family("Bernoulli", TABLE, Support.STATES, (_PROBABILITY,)),
    # The cuts are an `ordered` parameter, with one entry fewer than the variable has states.
    "Ordinal": Family(
        "Ordinal",
        LIKELIHOOD,
        Support.STATES,
        (Signature("predictor", Kind.COEFFICIENT, _SUM), Signature("cuts", Kind.COEFFICIENT)),
    ),
    # `Trip := Gauge > 15`: in its success state where the value lies in the distribution's `range`.
    "Within": Family("", LIKELIHOOD, Support.STATES, (Signature("value", Kind.COEFFICIENT, _SUM),)),
    # `input Y[1..4]`. The support is that of the variable's other cases, and the one argument is empty.
    "Given": Family("", GIVEN, Support.REAL, ()),
    "N": Family(
        "N",
        LINEAR_GAUSSIAN,
        Support.REAL,
        (Signature("mean", Kind.COEFFICIENT, _SUM), Signature("variance", Kind.VARIANCE)),
    ),
    # A scalar Gaussian that is censored, has a link of a variable, or is one case beside another family.
    "Normal": _numeric("N", Support.REAL, _real("mean"), _VARIANCE),
    "Binomial": _numeric("Binomial", Support.COUNT, Signature("trials", Kind.COEFFICIENT, _SUM), _PROBABILITY),
    "Poisson": _numeric("Poisson", Support.COUNT, _positive("rate", named=False)),
    "NegBinomial": _numeric("NegBinomial", Support.COUNT, _positive("mean"), _positive("shape")),
    "StudentT": _numeric("StudentT", Support.REAL, _positive("df", named=False), _real("location"), _positive("scale")),
    "LogNormal": _numeric("LogNormal", Support.POSITIVE, _real("location"), _VARIANCE),
    "Gamma": _numeric("Gamma", Support.POSITIVE, _positive("shape"), _positive("mean")),
    "GammaByRate": _numeric("Gamma", Support.POSITIVE, _positive("shape"), _positive("rate")),
    "Exponential": _numeric("Exponential", Support.NON_NEGATIVE, _positive("mean")),
    "ExponentialByRate": _numeric("Exponential", Support.NON_NEGATIVE, _positive("rate")),
    "Weibull": _numeric("Weibull", Support.POSITIVE, _positive("shape"), _positive("scale")),
    "Beta": _numeric("Beta", Support.UNIT, _positive("a", named=False), _positive("b", named=False)),
    "BetaByMean": _numeric(
        "Beta", Support.UNIT, Signature("mean", Kind.PROBABILITY, _LINKS, True), _positive("precision")
    ),
    "Uniform": _numeric("Uniform", Support.REAL, _real("low"), _real("high")),
}

# Every word that may follow `~`, with the first family that the checker may turn it into.
DISTRIBUTION_WORDS = {
    **{family.word: name for name, family in reversed(list(FAMILIES.items())) if family.word},
    "Normal": "N",
    "NoisyOr": "Bernoulli",
}
