"""Maps a linear predictor, through its link and multiplier, to the unconstrained scale of an argument."""

from __future__ import annotations

from enum import Enum

import numpy as np

from bndsl_compiler.exact.distributions.special import LOG_SQRT_2PI, log1mexp, logistic, softplus
from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.parameters import Floats


class Scale(Enum):
    """How an argument is made unconstrained. The value is the link under which `eta` is the predictor itself."""

    REAL = Link.IDENTITY
    LOG = Link.LOG
    LOGIT = Link.LOGIT

    @np.errstate(all="ignore")
    def eta(self, value: Floats) -> Floats:
        """Return an argument on this scale. It is NaN where the argument is out of range."""
        if self is Scale.REAL:
            return value
        return np.log(value) if self is Scale.LOG else np.log(value) - np.log1p(-value)

    def natural(self, eta: Floats) -> Floats:
        return _inverse(self.value, eta)


@np.errstate(all="ignore")
def to_eta(scale: Scale, link: Link, predictor: Floats, multiplier: Floats | float = 1.0) -> Floats:
    """Return multiplier · link⁻¹(predictor) on the scale, without forming a probability that rounds to 0 or 1."""
    plain = _is_one(multiplier)
    if link is scale.value and plain:
        return predictor
    if _is_plain_probit(scale, link, predictor, multiplier):
        return _probit_logit(predictor)[0]
    if scale is Scale.REAL or link is Link.IDENTITY:
        return scale.eta(multiplier * _inverse(link, predictor))
    logs = _log_inverse(link, predictor) + np.log(multiplier)
    return logs if scale is Scale.LOG else logs - _log_complement(link, predictor, multiplier, logs)


@np.errstate(all="ignore")
def link_expansion(
    scale: Scale, link: Link, predictor: Floats, multiplier: Floats | float = 1.0
) -> tuple[Floats, Floats | None, Floats | None]:
    """Return `to_eta` and its first two derivatives in the predictor, which are None where they are 1 and 0."""
    if link is scale.value and _is_one(multiplier):
        return predictor, None, None
    if _is_plain_probit(scale, link, predictor, multiplier):
        eta, tail, rest = _probit_logit(predictor)
        first = np.exp(-0.5 * predictor * predictor - LOG_SQRT_2PI) / (tail * rest)
        return eta, first, first * (first * np.copysign(rest - tail, predictor) - predictor)
    eta = to_eta(scale, link, predictor, multiplier)
    if link is scale.value and scale is Scale.LOG:
        return eta, None, None
    if link is Link.IDENTITY:
        if scale is Scale.REAL:
            return eta, np.asarray(multiplier), np.zeros(1)
        odds = np.exp(eta) if scale is Scale.LOGIT else np.zeros(1)
        first = (1 + odds) / predictor
        return eta, first, first * (odds - 1) / predictor
    log_slope, bend = _log_inverse_slope(link, predictor)
    if scale is Scale.LOGIT:
        first = np.exp(log_slope + softplus(eta))
        return eta, first, first * (bend + first * logistic(eta))
    slope = np.exp(log_slope)
    return (eta, slope, slope * bend) if scale is Scale.LOG else (eta, eta * slope, eta * slope * (slope + bend))


@np.errstate(all="ignore")
def to_predictor(scale: Scale, link: Link, eta: Floats) -> Floats:
    """Invert `to_eta` for a start. A value that the link cannot reach is moved into its range."""
    if link is scale.value:
        return eta
    value = scale.natural(eta)
    if link is Link.IDENTITY:
        return value
    if link is Link.LOG:
        return np.log(np.where(value > 0, value, 1e-3))
    value = np.where(value <= 0, 1e-3, np.where(value >= 1, 1 - 1e-3, value))
    if link is Link.LOGIT:
        return Scale.LOGIT.eta(value)
    from scipy.special import ndtri

    return ndtri(value)


def _is_one(multiplier: Floats | float) -> bool:
    return getattr(multiplier, "size", 1) == 1 and bool(multiplier == 1)


def _is_plain_probit(scale: Scale, link: Link, predictor: Floats, multiplier: Floats | float) -> bool:
    """Return whether the argument is a probability Φ(predictor) whose smaller tail does not underflow."""
    plain = link is Link.PROBIT and scale is Scale.LOGIT and _is_one(multiplier)
    return plain and bool(np.abs(predictor).max(initial=0.0) < 30)


def _probit_logit(predictor: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the logit of Φ(predictor), and the smaller and the larger tail, from one evaluation of Φ."""
    from scipy.special import ndtr

    tail = ndtr(-np.abs(predictor))
    rest = 1 - tail
    return np.copysign(np.log(rest / tail), predictor), tail, rest


@np.errstate(all="ignore")
def _inverse(link: Link, predictor: Floats) -> Floats:
    if link is Link.IDENTITY:
        return predictor
    return logistic(predictor) if link is Link.LOGIT else np.exp(_log_inverse(link, predictor))


def _log_inverse(link: Link, predictor: Floats) -> Floats:
    if link is Link.PROBIT:
        from scipy.special import log_ndtr

        return log_ndtr(predictor)
    return predictor if link is Link.LOG else -softplus(-predictor)


def _log_inverse_slope(link: Link, predictor: Floats) -> tuple[Floats, Floats]:
    """Return log l′ and l″ / l′, where l is `_log_inverse`."""
    if link is Link.PROBIT:
        logs = -0.5 * predictor**2 - LOG_SQRT_2PI - _log_inverse(link, predictor)
        return logs, -predictor - np.exp(logs)
    return (np.zeros(1), np.zeros(1)) if link is Link.LOG else (-softplus(predictor), -logistic(predictor))


def _log_complement(link: Link, predictor: Floats, multiplier: Floats | float, logs: Floats) -> Floats:
    """Return log(1 - p), where p = exp(logs). Both links to (0, 1) are symmetric, which keeps the digits near 1."""
    if link is Link.LOG:
        return log1mexp(logs)
    mirrored = _log_inverse(link, -predictor)
    if _is_one(multiplier):
        return mirrored
    return np.where(multiplier <= 1, np.logaddexp(np.log1p(-multiplier), np.log(multiplier) + mirrored), log1mexp(logs))
