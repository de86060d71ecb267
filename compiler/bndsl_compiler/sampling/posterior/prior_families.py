"""The log density of each family of priors. Derivatives of a family of numbers are by the complex step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Parameter
from bndsl_compiler.ir.priors import distinct_entries, is_covariance, is_proper, support
from bndsl_compiler.sampling.matrices import is_definite, logdet_and_inverse

_TINY, _STEP = 1e-100, 1e-5
_POINTS = 20_000  # over which the probability of an order is summed

_log_gamma = special.loggamma


class Terms(NamedTuple):
    logs: Floats  # to be summed over all axes but the first
    by_value: Floats
    by_argument: Mapping[int, Floats]  # of those that read parameters, by their place


class _Family(NamedTuple):
    log_density: Callable[..., Floats]
    below: Callable[..., Floats]  # the distribution function


def _gamma(shape: Callable[..., Floats], rate: Callable[..., Floats]) -> _Family:
    def log_density(y: Floats, *given: Floats) -> Floats:
        a, b = shape(*given), rate(*given)
        return a * np.log(b) + _log_power(y, a - 1) - b * y - _log_gamma(a)

    return _Family(log_density, lambda y, *given: special.gammainc(shape(*given), rate(*given) * y))


def _beta(shapes: Callable[..., tuple[Floats, Floats]]) -> _Family:
    def log_density(y: Floats, *given: Floats) -> Floats:
        a, b = shapes(*given)
        return _log_power(y, a - 1) + _log_power(1 - y, b - 1) + _log_gamma(a + b) - _log_gamma(a) - _log_gamma(b)

    return _Family(log_density, lambda y, *given: special.betainc(*shapes(*given), y))


def _log_power(y: Floats, power: Floats) -> Floats:
    return power * np.log(np.where(power == 0, 1.0, y))


def _normal(y: Floats, mean: Floats, variance: Floats) -> Floats:
    return -((y - mean) * (y - mean) / variance + np.log(2 * math.pi * variance)) / 2


def _student(y: Floats, df: Floats, location: Floats, scale: Floats) -> Floats:
    constant, z = _log_gamma((df + 1) / 2) - _log_gamma(df / 2) - np.log(math.pi * df) / 2, (y - location) / scale
    return constant - np.log(scale) - (df + 1) / 2 * np.log(1 + z * z / df)


_FAMILIES = {
    "Normal": _Family(_normal, lambda y, mean, variance: special.ndtr((y - mean) / np.sqrt(variance))),
    "StudentT": _Family(_student, lambda y, df, location, scale: special.stdtr(df, (y - location) / scale)),
    "LogNormal": _Family(
        lambda y, mean, variance: _normal(np.log(y), mean, variance) - np.log(y),
        lambda y, mean, variance: special.ndtr((np.log(y) - mean) / np.sqrt(variance)),
    ),
    "Gamma": _gamma(lambda shape, _: shape, lambda shape, mean: shape / mean),
    "GammaByRate": _gamma(lambda shape, _: shape, lambda _, rate: rate),
    "Exponential": _gamma(np.ones_like, lambda mean: 1 / mean),
    "ExponentialByRate": _gamma(np.ones_like, lambda rate: rate),
    "Weibull": _Family(
        lambda y, shape, scale: np.log(shape / scale) + _log_power(y / scale, shape - 1) - (y / scale) ** shape,
        lambda y, shape, scale: -np.expm1(-((y / scale) ** shape)),
    ),
    "Beta": _beta(lambda a, b: (a, b)),
    "BetaByMean": _beta(lambda mean, precision: (mean * precision, (1 - mean) * precision)),
    "Uniform": _Family(
        lambda y, low, high: np.where((low.real <= y.real) & (y.real <= high.real), -np.log(high - low), -np.inf),
        lambda y, low, high: np.clip((y - low) / (high - low), 0, 1),
    ),
    "InvGamma": _Family(
        lambda y, a, b: a * np.log(b) - _log_gamma(a) - (a + 1) * np.log(y) - b / y,
        lambda y, a, b: special.gammaincc(a, b / y),
    ),
    "Flat": _Family(lambda y: 0 * y, lambda y: y),
}


def log_terms(
    parameter: Parameter, prior: GeneralPrior, value: Floats, arguments: Sequence[Floats], jacobian: bool
) -> Terms:
    if prior.family == "Dirichlet":
        return _dirichlet(parameter, prior, value, arguments[0])
    if prior.family == "InvWishart":
        return _inverse_wishart(parameter, prior, value, *arguments)
    if not is_covariance(parameter):
        return _entrywise(parameter, prior, value, arguments, jacobian)
    variances, size = value.diagonal(axis1=-2, axis2=-1), value.shape[-1]
    logs, by_variance, by_argument = _entrywise(parameter, prior, variances, arguments, jacobian)
    logs, by_value = logs.sum(axis=-1), by_variance[..., None] * np.eye(size)
    if (eta := prior.eta) is not None:
        cells, k = np.asarray(distinct_entries(parameter).any(axis=-1)), np.arange(1, size)
        top, power = eta[..., None] + (size - 1) / 2, (1 - eta - jacobian * (size - 1) / 2)[..., None]
        constant = (k / 2 * math.log(math.pi) + special.gammaln(top - k / 2) - special.gammaln(top)).sum(axis=-1)
        logdet, inverse = logdet_and_inverse(np.where((cells & (eta != 1))[..., None, None], value, np.eye(size)))
        logs = logs + np.where(cells, (eta - 1) * logdet + _log_power(variances, power).sum(axis=-1) - constant, 0)
        logs = np.where(cells & jacobian & ~is_definite(np.nan_to_num(value), 0.0), -np.inf, logs)
        slope = (eta - 1)[..., None, None] * inverse + np.where(power, power / variances, 0)[..., None] * np.eye(size)
        by_value = by_value + np.where(cells[..., None, None], slope, 0)
    return Terms(logs, by_value, by_argument)


def _entrywise(
    parameter: Parameter, prior: GeneralPrior, value: Floats, arguments: Sequence[Floats], jacobian: bool
) -> Terms:
    counted, (low, high), power = distinct_entries(parameter), support(parameter, prior), prior.power
    family, proper = _FAMILIES[prior.family].log_density, is_proper(parameter, prior)

    def log_density(x: Floats, *given: Floats) -> Floats:
        y = x if power == 1 else x**power
        logs = family(y, *given) if proper or not given else -(given[0] + 1) * np.log(y)
        return logs + np.log(power * y / x) if jacobian and power != 1 else logs

    logs = log_density(value, *arguments) - _log_mass(prior, low, high, arguments)
    logs = np.where((value >= low) & (value <= high), logs, -np.inf)
    by_argument = {}
    for place, own in enumerate(arguments):
        if isinstance(prior.arguments[place], str):
            before, after = arguments[:place], arguments[place + 1 :]
            step = _STEP * _unit(prior.family, arguments, place)
            masses = [_log_mass(prior, low, high, [*before, own + sign * step, *after]) for sign in (-1, 1)]
            slope = log_density(value, *before, np.asarray(own + 1j * _TINY), *after).imag / _TINY
            by_argument[place] = np.where(counted, slope - (masses[1] - masses[0]) / (2 * step), 0)
    by_value = log_density(np.asarray(value + 1j * _TINY), *arguments).imag / _TINY
    return Terms(np.where(counted, logs, 0), np.where(counted, by_value, 0), by_argument)


def _unit(family: str, arguments: Sequence[Floats], place: int) -> Floats:
    """Return the size of a change in an argument that matters."""
    if family == "Uniform":
        return arguments[1] - arguments[0]
    if family in ("Normal", "LogNormal", "StudentT") and place == len(arguments) - 2:
        return arguments[-1] if family == "StudentT" else np.sqrt(arguments[-1])
    return arguments[place]


def _log_mass(prior: GeneralPrior, low: float, high: float, arguments: Sequence[Floats]) -> Floats:
    """Return the log probability of the parameter's range, which starts at 0 unless it is the whole line."""
    symmetric, below = prior.family in ("Normal", "StudentT"), _FAMILIES[prior.family].below
    if low < 0 or prior.family == "Flat" or (high > 1 and not symmetric and prior.family != "Uniform"):
        return np.zeros(1)
    if prior.family == "Normal" and high > 1:
        return special.log_ndtr(arguments[0] / np.sqrt(arguments[1]))
    mass = below(high, *arguments) - below(np.zeros(1), *arguments)
    if symmetric:  # by reflection, an upper tail keeps its digits
        centre = arguments[-2]
        mass = np.where(centre < 0, below(2 * centre, *arguments) - below(2 * centre - high, *arguments), mass)
    return np.log(mass)


def _dirichlet(parameter: Parameter, prior: GeneralPrior, value: Floats, alpha: Floats) -> Terms:
    counted = distinct_entries(parameter)
    counted = counted & (counted.sum(axis=-1, keepdims=True) > 1)
    used, alpha = counted.any(axis=-1, keepdims=True), np.where(counted, alpha, 1)
    total = np.where(used, (alpha * counted).sum(axis=-1, keepdims=True), 1)
    left = np.where(used, (value * counted).sum(axis=-1, keepdims=True), 1)
    logs = (_log_power(value, alpha - 1) - _log_gamma(alpha)).sum(axis=-1, keepdims=True)
    by_alpha = {}
    if isinstance(prior.arguments[0], str):
        by_alpha[0] = np.where(counted, np.log(value / left) + special.psi(total) - special.psi(alpha), 0)
    by_value = np.where(alpha == 1, 0, (alpha - 1) / value)
    return Terms(logs + _log_gamma(total) - (total - 1) * np.log(left), by_value, by_alpha)


def _inverse_wishart(parameter: Parameter, prior: GeneralPrior, value: Floats, df: Floats, scale: Floats) -> Terms:
    cells = distinct_entries(parameter).any(axis=-1) if parameter.tied else parameter.free.any(axis=(-2, -1))
    size, chosen = value.shape[-1], np.asarray(cells)[..., None, None]
    logdet, inverse = logdet_and_inverse(np.where(chosen, value, np.eye(size)))
    logs, by_scale = -((df + size + 1) * logdet + (inverse * scale).sum(axis=(-2, -1))) / 2, {}
    if is_proper(parameter, prior):
        own, precision = logdet_and_inverse(np.where(chosen, scale, np.eye(size)))
        logs = logs + df / 2 * (own - size * math.log(2)) - special.multigammaln(df / 2, size)
        if isinstance(prior.arguments[1], str):
            by_scale[1] = chosen * (df[..., None, None] * precision - inverse) / 2
    by_value = chosen * (inverse @ scale @ inverse - (df + size + 1)[..., None, None] * inverse) / 2
    return Terms(np.where(cells, logs, 0), by_value, by_scale)


def log_order(parameter: Parameter, prior: GeneralPrior) -> float:
    """Return the log probability that draws from the prior rise along the last axis."""
    rows, (low, high) = distinct_entries(parameter)[..., 0], support(parameter, prior)
    numbers = [argument[rows] for argument in prior.arguments if not isinstance(argument, str)]
    if all((own == own[:, :1]).all() for own in numbers):
        return -float(rows.sum()) * math.lgamma(parameter.shape[-1] + 1)
    total, below = 0.0, _FAMILIES[prior.family].below
    for row in zip(*numbers, strict=True):
        arguments = [own[:, None] for own in row]
        # Start from points of every magnitude, and split each interval that holds much of some entry's probability.
        far = 10.0 ** np.arange(-300, 301)
        grid = np.unique(np.clip(np.concatenate([-far, far]), low, high))
        for _ in range(60):
            cdf = below(grid, *arguments)
            shares = np.diff(cdf) / (cdf[:, -1:] - cdf[:, :1])
            tails = np.minimum(np.cumsum(shares, axis=1), np.cumsum(shares[:, ::-1], axis=1)[:, ::-1])
            wide = (shares > np.clip(tails / 100, 1e-14, 10 / _POINTS)).any(axis=0)
            if not wide.any():
                break
            grid = np.union1d(grid, (grid[:-1] + grid[1:])[wide] / 2)
        above = np.ones(shares.shape[1] + 1)
        for own in shares[::-1]:
            above = np.append(np.cumsum((own * (above[1:] + above[:-1]) / 2)[::-1])[::-1], 0)
        total += float(np.log(above[0]))
    return total
