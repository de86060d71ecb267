"""The results of the back ends. A scalar is a vector of one component here; `bndsl` drops that axis for users."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Ints, Parameters


@dataclass(frozen=True, eq=False)
class Components:
    """The components of a mixture, in order of decreasing weight. None has weight 0."""

    weights: Floats  # (k,)
    means: Floats  # (k, size)
    covs: Floats  # (k, size, size)
    families: tuple[str, ...] = ()  # the word for each, unless they are all whole Gaussians
    cov_sqrts: Floats | None = None  # (k, size, any): of Gaussians; they keep twice the digits of a thin direction


class Curve(Protocol):
    """The distribution of a scalar. For a count, `pdf` is the probability."""

    def pdf(self, x: Floats) -> Floats: ...

    def cdf(self, x: Floats) -> Floats: ...

    def quantile(self, level: Floats) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Moments:
    """A numeric marginal. In results over rows, both arrays have a last axis of rows.

    With a heavy tail, a mean or a variance may be infinite. A mean that is undefined is NaN.
    """

    mean: Floats  # (size,)
    cov: Floats  # (size, size)
    components: Components | None = None  # None over rows, and past `limits.MIXTURE_COMPONENTS`
    curves: tuple[Curve, ...] | None = None  # of each scalar in it, where it is not a finite mixture of Gaussians


# A marginal is the probability of each state, of shape (states,), continuous moments, or a tail probability.
Marginal = Floats | Moments | float


class DiscreteMarginals(Mapping[str, Floats]):
    """Discrete marginals by label, concatenated in one array so that all of them can be read at once."""

    def __init__(self, states: Mapping[str, tuple[str, ...]], joined: Floats) -> None:
        self.states, self.joined = states, joined

    def __getitem__(self, label: str) -> Floats:
        return self._apart[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def _apart(self) -> dict[str, Floats]:
        bounds = pairwise(accumulate(map(len, self.states.values()), initial=0))
        return {label: self.joined[start:end] for label, (start, end) in zip(self.states, bounds, strict=True)}


@dataclass(frozen=True, eq=False)
class Marginals:
    marginals: Mapping[str, Marginal]  # by the target's label
    log_evidence: float
    approximate: str = ""  # the method's name, where the answer is not exact
    error: float | None = None  # that method's estimate of its error


@dataclass(frozen=True, eq=False)
class Joint:
    probs: Floats | None  # an axis for each discrete target, in order
    moments: Moments | None  # of the continuous targets, stacked in order
    log_evidence: float
    approximate: str = ""
    error: float | None = None


@dataclass(frozen=True)
class Explanation:
    """A MAP assignment, and its joint probability given the evidence."""

    states: Mapping[str, int]
    prob: float
    log_evidence: float
    approximate: str = ""
    error: float | None = None


@dataclass(frozen=True, eq=False)
class RowMarginals:
    """Marginals with a last axis of rows, or of steps. An impossible row has loglik -inf, and NaN marginals."""

    marginals: Mapping[str, Floats | Moments]  # by the target's label; a tail probability has the shape (rows,)
    logliks: Floats  # each row's, unweighted; in a series, conditional on the earlier rows
    approximate: str = ""  # the method's name, where the answer is not exact
    error: float | None = None


@dataclass(frozen=True, eq=False)
class Path:
    """The Viterbi path: the jointly most probable states of a series."""

    states: Mapping[str, Ints]  # (rows,)
    score: Callable[[], tuple[float, float]]  # finds the two logs below, which can take longer than the path did
    approximate: str = ""

    @cached_property
    def _logs(self) -> tuple[float, float]:
        return self.score()

    @property
    def loglik(self) -> float:
        """The log likelihood of the data."""
        return self._logs[0]

    @property
    def log_prob(self) -> float:
        """The log probability of the path, given the data."""
        return self._logs[1]


class Method(StrEnum):
    """The optimiser that made a fit."""

    CLOSED_FORM = "closed form"
    ALTERNATING = "weighted least squares"
    NEWTON = "Newton's method"
    SCORING = "Fisher scoring"
    EM = "EM"
    QUASI_NEWTON = "BFGS"


@dataclass(frozen=True, eq=False)
class Fit:
    parameters: Parameters
    loglik: float
    iterations: int = 0  # 0 for closed form
    converged: bool = True
    trace: tuple[float, ...] = ()  # the objective before each step
    restarts: int = 0
    notes: tuple[str, ...] = ()  # sentences for the user: unobserved combinations, shared and anchored parameters
    caveats: tuple[Note, ...] = ()  # those of the notes that later answers must repeat
    approximate: str = ""
    method: Method = Method.CLOSED_FORM
    error: float | None = None  # the approximation's estimate of its error in `loglik`
    restricted_loglik: float | None = None  # what REML maximised
    rivals: tuple[Parameters, ...] = ()  # where the next best starts ended, in any labelling


class Summary(NamedTuple):
    """A posterior's mean, standard deviation and 95% interval, each in the parameter's shape.

    A number is NaN where the entry is fixed, where neither a row nor a prior informs it, or where it does not exist.
    """

    mean: Floats
    sd: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class ParameterDraws:
    """The posterior of the parameters, as weighted draws."""

    values: Parameters  # of those that vary, derived ones included, with a first axis of draws
    weights: Floats  # (draws,); they add up to 1
    point: Parameters  # a value for every parameter, near the posterior's centre
    method: str
    summaries: Mapping[str, Summary]  # of those in `values` that have a name
    ess: Parameters  # the effective number of draws of each entry
    mcse: Mapping[str, Summary] | None = None  # the Monte Carlo errors of the summaries; None in closed form
    chains: int = 0  # after MCMC, the draws are those of each chain in turn
    diagnostics: Mapping[str, float] = field(default_factory=dict)  # such as `pareto_k`, `r_hat` and `divergences`
    problems: tuple[str, ...] = ()  # why the draws cannot be trusted, each with its likely cause
    notes: tuple[str, ...] = ()
    priors: Mapping[str, GeneralPrior] = field(default_factory=dict)  # of every free parameter, written or default
    log_evidence: float | None = None  # None unless every prior is proper
    log_evidence_error: float | None = None
    approximate: str = ""  # the method's name, where the likelihood itself is not exact
    # Of a posterior that repeats itself in several `copies`, it is the one in which each list of entries rises.
    # An entry is a name and a flat index, and an empty name stands for 0.
    labelling: tuple[tuple[tuple[str, int], ...], ...] = ()
    copies: int = 1

    @property
    def closed_form(self) -> bool:
        return self.mcse is None

    @property
    def default_priors(self) -> dict[str, GeneralPrior]:
        return {name: prior for name, prior in self.priors.items() if prior.default}

    def resampled(self, count: int) -> Ints:
        """Return the places of this many equally weighted draws, by systematic resampling, which needs no seed."""
        return np.searchsorted(self.weights.cumsum(), (np.arange(count) + 0.5) / count).clip(0, len(self.weights) - 1)

    def at(self, place: int) -> Parameters:
        """Return the values of all the parameters in one draw."""
        return {**self.point, **{name: np.asarray(values[place]) for name, values in self.values.items()}}


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """Cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""

    unit: str  # what is left out: "row", "sequence", or "level of" and a group
    elpd: float
    se: float
    p_loo: float
    pointwise: Floats  # (units,): each one's `elpd`, for a single copy of a weighted unit
    pareto_k: Floats  # (units,)
    threshold: float  # a larger k means that a unit's estimate cannot be trusted
    draws: int
    numbers: Ints  # (units,): the place of each among all. One that adds nothing to the likelihood is not a unit


class GroupedLoglik(NamedTuple):
    """The log likelihood of rows that share group variables. It is not a sum over the rows."""

    loglik: float
    approximate: str = ""
    error: float | None = None


@dataclass(frozen=True, eq=False)
class LevelPosterior:
    """For each of some rows, the joint posterior of its latent group variables given the whole table.

    It is a mixture of Gaussians. Quadrature gives a component with no variance for each node. Some weights may be 0.
    """

    weights: Floats  # (components, rows)
    states: Mapping[str, Ints]  # of each discrete variable, (components, rows)
    places: Mapping[str, slice]  # of each numeric variable, along the axes of length `size`
    means: Floats  # (components, size, rows)
    covs: Floats  # (components, size, size, rows)
    approximate: str = ""
    error: float | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    """One decision's policy. A *situation* is a configuration of its requisite observations."""

    requisite: tuple[str, ...]  # the observed variables that can affect the choice, in the order written
    actions: Ints  # (*situation)
    probs: Floats  # (*situation): its probability under the whole strategy
    utilities: Floats  # (*situation, action): the expected total; NaN where the situation cannot arise


@dataclass(frozen=True, eq=False)
class Strategy:
    rules: Mapping[str, Rule]  # by the decision's name in the unrolled network
    expected_utility: float
    optimal: bool  # True only when proved
    bound: float  # no strategy does better
    nodes: int = 0  # how many nodes branch and bound visited; 0 for backward induction
    approximate: str = ""  # the method that integrated out the continuous variables, where no closed form did
    error: float | None = None
