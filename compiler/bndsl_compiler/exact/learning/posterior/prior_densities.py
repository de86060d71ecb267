"""The density of one parameter's prior, with its gradient and its draws. Every array has a first axis of sets."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.special import betaln, digamma, gammaln, multigammaln, xlogy

from bndsl_compiler.exact.distributions import NUMERIC
from bndsl_compiler.exact.distributions.links import Scale
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Parameter, Parameters, Structure
from bndsl_compiler.ir.priors import distinct_entries, is_covariance, is_proper, support

_STEP = 1e-5  # of a difference in an argument, on its own scale
_LEVELS = 1000  # quantiles of each entry, over which the probability of an order is summed

# The derivative of each log density in the value.
_SLOPES: Mapping[str, Callable[..., Floats]] = {
    "Normal": lambda y, mean, variance: (mean - y) / variance,
    "StudentT": lambda y, df, location, scale: (df + 1) * (location - y) / (df * scale**2 + (y - location) ** 2),
    "LogNormal": lambda y, location, variance: ((location - np.log(y)) / variance - 1) / y,
    "Gamma": lambda y, shape, mean: _over(shape - 1, y) - shape / mean,
    "GammaByRate": lambda y, shape, rate: _over(shape - 1, y) - rate,
    "Exponential": lambda y, mean: -1 / mean + 0 * y,
    "ExponentialByRate": lambda y, rate: -rate + 0 * y,
    "Weibull": lambda y, shape, scale: _over(shape - 1, y) - shape / scale * (y / scale) ** (shape - 1),
    "Beta": lambda y, a, b: _over(a - 1, y) - _over(b - 1, 1 - y),
    "BetaByMean": lambda y, mean, size: _over(mean * size - 1, y) - _over((1 - mean) * size - 1, 1 - y),
    "Uniform": lambda y, low, high: 0 * y,
    "InvGamma": lambda y, a, b: (b / y - a - 1) / y,
    "Flat": lambda y: 0 * y,
}


def density_of(parameter: Parameter, prior: GeneralPrior) -> Density:
    return {"Dirichlet": _Dirichlet, "InvWishart": _InverseWishart}.get(prior.family, _Entrywise)(parameter, prior)


class Density(ABC):
    """`jacobian` makes it a density of the values. Without it, it is that of what the prior's family is on."""

    def __init__(self, parameter: Parameter, prior: GeneralPrior) -> None:
        self.parameter, self.prior, self.counted = parameter, prior, distinct_entries(parameter)
        self.proper = is_proper(parameter, prior)

    @abstractmethod
    def log_density(self, values: Parameters, jacobian: bool) -> Floats: ...

    @abstractmethod
    def gradients(self, values: Parameters, jacobian: bool) -> dict[str, Floats]:
        """Return the gradient in the parameter, and in each argument that is a derived parameter."""

    @abstractmethod
    def drawn(self, values: Parameters, rng: np.random.Generator) -> Floats:
        """Return the parameter's values with the counted entries drawn anew, in no order."""

    def log_order(self) -> float:
        """Return the log probability that draws rise along the last axis."""
        return -float(self.counted[..., 0].sum()) * math.lgamma(self.counted.shape[-1] + 1)

    def is_exchangeable(self, values: Parameters) -> bool:
        """Return whether all entries along the last axis have the same prior, so that sorted draws are exact."""
        arguments = (values[a] if isinstance(a, str) else a for a in self.prior.arguments)
        return bool(self.parameter.free.all()) and all((own == own[..., :1]).all() for own in arguments)

    def repeated(self, values: Floats) -> Floats:
        """Copy the first cell of a tied parameter to the others."""
        first = (slice(1),) * len(self.parameter.indexes) * self.parameter.tied
        return np.broadcast_to(values[:, *first], values.shape)

    def _arguments(self, values: Parameters, chosen: np.ndarray) -> list[Floats]:
        return [values[a][:, chosen] if isinstance(a, str) else a[None, chosen] for a in self.prior.arguments]


class _Entrywise(Density):
    """A family of numbers on each entry, or on a covariance's diagonal, with an LKJ prior on any correlations."""

    def __init__(self, parameter: Parameter, prior: GeneralPrior) -> None:
        super().__init__(parameter, prior)
        self._family = NUMERIC.get("GammaByRate" if prior.family == "InvGamma" else prior.family)
        self._low, self._high = support(parameter, prior)
        on_the_line = prior.family in ("Normal", "StudentT", "Uniform")
        self._truncated = self._low == 0 if on_the_line else self._high == 1 and not prior.family.startswith("Beta")
        where = np.nonzero(self.counted.reshape(self.counted.shape or (1,)))
        self._places = np.ravel_multi_index(where, self.counted.shape or (1,))
        if is_covariance(parameter):
            self._places = self._places * parameter.shape[-1] + where[-1]
        self._constant: Floats | None = None  # the log mass, if no argument varies
        self._cells = self.counted.any(axis=-1) if prior.eta is not None else None

    def log_density(self, values: Parameters, jacobian: bool) -> Floats:
        x, power = self._entries(values), self.prior.power
        y = x**power if power != 1 else x
        logs = np.where(
            (y >= self._low) & (y <= self._high), self._logs(y, self._arguments(values, self.counted)), -np.inf
        )
        if jacobian and power != 1:
            logs = logs + math.log(power) + (power - 1) * np.log(x)
        return logs.sum(axis=1) + self._lkj(values, jacobian)[0]

    def gradients(self, values: Parameters, jacobian: bool) -> dict[str, Floats]:
        x, power, arguments = self._entries(values), self.prior.power, self._arguments(values, self.counted)
        y, name = x**power, self.parameter.name
        own = np.zeros((len(x), self.parameter.free.size))
        own[:, self._places] = _SLOPES[self.prior.family](y, *arguments) * power * x ** (power - 1)
        if jacobian and power != 1:
            own[:, self._places] += (power - 1) / x
        found = {name: own.reshape(values[name].shape) + self._lkj(values, jacobian, True)[1]}
        for place, argument in enumerate(self.prior.arguments):
            if isinstance(argument, str):
                found[argument] = np.zeros(values[argument].shape)
                found[argument][:, self.counted] = self._by_argument(y, arguments, place)
        return found

    def drawn(self, values: Parameters, rng: np.random.Generator) -> Floats:
        value = np.array(values[self.parameter.name])
        levels = rng.random((len(value), len(self._places)))
        entries = self._quantile(self._arguments(values, self.counted), levels) ** (1 / self.prior.power)
        value.reshape(len(value), -1)[:, self._places] = entries
        if not is_covariance(self.parameter):
            spherical = self.parameter.structure is Structure.SPHERICAL and self.parameter.own_axes
            return np.broadcast_to(value[..., :1], value.shape) if spherical else value
        size, variances = value.shape[-1], value.diagonal(axis1=-2, axis2=-1)
        if self.parameter.structure is Structure.SPHERICAL:
            variances = variances[..., :1] + np.zeros(size)
        value = np.where(np.eye(size, dtype=bool), variances[..., None], np.nan_to_num(value))
        if self._cells is not None and self.prior.eta is not None:
            # The correlations of a Wishart matrix with 2·eta + size - 1 degrees of freedom are LKJ(eta).
            roots = _bartlett(np.tile(2 * self.prior.eta[self._cells] + size - 1, (len(value), 1)), size, rng)
            roots *= np.sqrt(variances[:, self._cells] / (roots**2).sum(axis=-1))[..., None]
            value[:, self._cells] = roots @ roots.mT
        return value

    def log_order(self) -> float:
        if not (rows := [a[self.counted[..., 0]] for a in self.prior.arguments if not isinstance(a, str)]) or all(
            (own == own[:, :1]).all() for own in rows
        ):
            return super().log_order()
        return sum(self._log_rising([own[:, None] for own in row]) for row in zip(*rows, strict=True))

    def _log_rising(self, arguments: Sequence[Floats]) -> float:
        """Integrate the entries out one by one, by the trapezoidal rule between all their quantiles."""
        levels = 1 / (1 + np.exp(np.linspace(30, -30, _LEVELS) ** 3 / 900))
        grid = np.unique(self._quantile(arguments, levels[None]))
        grid = np.concatenate([[self._low], grid[np.isfinite(grid)], [self._high]])
        shares = np.nan_to_num(np.exp(self._log_between(arguments, grid[:-1], grid[1:]) - self._log_mass(arguments)))
        below, total = np.ones(len(grid)), 0.0
        for own in shares:
            below = np.append(0.0, np.cumsum(own * (below[1:] + below[:-1]) / 2))
            total, below = total + float(np.log(below[-1])), below / below[-1]
        return total

    def _entries(self, values: Parameters) -> Floats:
        value = values[self.parameter.name]
        return value.reshape(len(value), -1)[:, self._places]

    def _eta(self, arguments: Sequence[Floats]) -> list[Floats]:
        assert self._family
        return [scale.eta(argument) for scale, argument in zip(self._family.scales, arguments, strict=True)]

    def _logs(self, y: Floats, arguments: Sequence[Floats]) -> Floats:
        if not self._family:
            return np.zeros(y.shape)
        if self.prior.family == "InvGamma":
            a, b = arguments
            logs = -(a + 1) * np.log(y) - b / y + (a * np.log(b) - gammaln(a) if self.proper else 0.0)
        else:
            logs = self._family.log_prob(self._eta(arguments), y)
        if not self._truncated:
            return logs
        if any(isinstance(argument, str) for argument in self.prior.arguments):
            return logs - self._log_mass(arguments)
        if self._constant is None:
            self._constant = self._log_mass(arguments)
        return logs - self._constant

    def _log_mass(self, arguments: Sequence[Floats]) -> Floats:
        return (
            self._log_between(arguments, np.array(self._low), np.array(self._high)) if self._truncated else np.zeros(1)
        )

    def _log_between(self, arguments: Sequence[Floats], low: Floats, high: Floats) -> Floats:
        assert self._family
        low, high = (1 / high, 1 / low) if self.prior.family == "InvGamma" else (low, high)
        return self._family.log_between(self._eta(arguments), low, high)

    def _quantile(self, arguments: Sequence[Floats], levels: Floats) -> Floats:
        if not self._family:
            return levels
        eta = self._eta(arguments)
        if self.prior.family == "InvGamma":
            return 1 / self._family.quantile(eta, 1 - levels * np.exp(self._log_mass(arguments)))
        if not self._truncated:
            return self._family.quantile(eta, levels)
        mass = np.exp(self._log_mass(arguments))
        found = self._family.quantile(eta, np.exp(self._family.log_cdf(eta, np.array(self._low))) + levels * mass)
        if self.prior.family in ("Normal", "StudentT"):  # only the lower tail has all its digits
            centre, beyond = arguments[-2], np.exp(self._family.log_sf(eta, np.array(self._high)))
            found = np.where(centre < 0, 2 * centre - self._family.quantile(eta, beyond + (1 - levels) * mass), found)
        return np.clip(found, self._low, self._high)

    def _by_argument(self, y: Floats, arguments: Sequence[Floats], place: int) -> Floats:
        assert self._family
        if self.prior.family == "Uniform":
            low, high = np.clip(np.broadcast_arrays(*arguments), self._low, self._high)
            return (1 - 2 * place) * (arguments[place] == (low, high)[place]) / (high - low) + 0 * y
        own, scale = arguments[place], self._family.scales[place]
        spread = arguments[-1] if self.prior.family == "StudentT" else np.sqrt(arguments[-1])
        step = _STEP * (spread if scale is Scale.REAL else own if scale is Scale.LOG else own * (1 - own))
        ends = own - step, own + step
        below, above = (self._logs(y, [*arguments[:place], end, *arguments[place + 1 :]]) for end in ends)
        return (above - below) / (ends[1] - ends[0])

    def _lkj(self, values: Parameters, jacobian: bool, slopes: bool = False) -> tuple[Floats | float, Floats | float]:
        """Return the log density of the correlations (Lewandowski, Kurowicka and Joe, 2009), and its gradient."""
        if self._cells is None or self.prior.eta is None:
            return 0.0, 0.0
        value, eta = values[self.parameter.name], self.prior.eta[self._cells]
        matrices, size = value[:, self._cells], value.shape[-1]
        variances, k = matrices.diagonal(axis1=-2, axis2=-1), np.arange(1, size)
        power = eta - 1 + jacobian * (size - 1) / 2
        logdet, inverse = _inverted(matrices)
        half = eta[:, None] + (k - 1) / 2
        constant = (k * ((2 * half - 1) * math.log(2) + betaln(half, half))).sum()
        logs = np.where(eta == 1, 0.0, (eta - 1) * logdet) - xlogy(power[:, None], variances).sum(axis=-1)
        gradient = np.zeros(value.shape if slopes else ())
        if slopes:
            own = np.where((eta == 1)[:, None, None], 0.0, (eta - 1)[:, None, None] * inverse)
            gradient[:, self._cells] = own - np.eye(size) * _over(power[:, None], variances)[..., None]
        return np.where(np.isnan(logdet) & jacobian, -np.inf, logs).sum(axis=1) - constant, gradient


class _Dirichlet(Density):
    """The free entries of a row share what its fixed entries leave."""

    def _parts(self, values: Parameters) -> tuple[Floats, Floats, Floats, np.ndarray]:
        rows = self.counted.sum(axis=-1) > 1
        free, (alpha,) = self.counted[rows], self._arguments(values, rows)
        probs = values[self.parameter.name][:, rows]
        left = 1 - np.where(free, 0.0, probs).sum(axis=-1, keepdims=True)
        return np.where(free, probs / left, 1.0), np.where(free, np.where(alpha > 0, alpha, np.nan), 1.0), left, rows

    def log_density(self, values: Parameters, jacobian: bool) -> Floats:
        shares, alpha, left, rows = self._parts(values)
        free = self.counted[rows]
        logs = (xlogy(alpha - 1, shares) - gammaln(alpha)).sum(axis=-1) + gammaln((alpha * free).sum(axis=-1))
        return (logs - (free.sum(axis=-1) - 1) * np.log(left[..., 0])).sum(axis=1)

    def gradients(self, values: Parameters, jacobian: bool) -> dict[str, Floats]:
        shares, alpha, left, rows = self._parts(values)
        name, (argument,), free = self.parameter.name, self.prior.arguments, self.counted[rows]
        found = {name: np.zeros(values[name].shape)}
        found[name][:, rows] = _over(alpha - 1, shares * left)
        if isinstance(argument, str):
            found[argument] = np.zeros(values[name].shape)
            total = digamma((alpha * free).sum(axis=-1, keepdims=True))
            found[argument][:, rows] = free * (np.log(shares) - digamma(alpha) + total)
        return found

    def drawn(self, values: Parameters, rng: np.random.Generator) -> Floats:
        value, rows = np.array(values[self.parameter.name]), np.asarray(self.counted.any(axis=-1))
        free, old = self.counted[rows], value[:, rows]
        alpha = self._arguments(values, rows)[0] + np.zeros(old.shape)
        logs = np.log(rng.gamma(alpha + 1)) + np.log(rng.random(old.shape)) / alpha  # a plain gamma can underflow
        logs = np.where(free, logs, -np.inf)
        shares = np.exp(logs - logs.max(axis=-1, keepdims=True))
        left = 1 - np.where(free, 0.0, old).sum(axis=-1, keepdims=True)
        value[:, rows] = np.where(free, left * shares / shares.sum(axis=-1, keepdims=True), old)
        return value


class _InverseWishart(Density):
    def _parts(self, values: Parameters) -> tuple[Floats, Floats, Floats, np.ndarray]:
        cells = np.asarray(self.counted.any(axis=-1) if self.parameter.tied else self.parameter.free.any(axis=(-2, -1)))
        df, scale = self._arguments(values, cells)
        return values[self.parameter.name][:, cells], df, scale, cells

    def log_density(self, values: Parameters, jacobian: bool) -> Floats:
        matrices, df, scale, _ = self._parts(values)
        (logdet, inverse), size = _inverted(matrices), matrices.shape[-1]
        logs = -((df + size + 1) * logdet + (inverse * scale).sum(axis=(-2, -1))) / 2
        if self.proper:
            logs = logs + df / 2 * _inverted(scale / 2)[0] - multigammaln(df / 2, size)
        return logs.sum(axis=1)

    def gradients(self, values: Parameters, jacobian: bool) -> dict[str, Floats]:
        matrices, df, scale, cells = self._parts(values)
        name, inverse, df = self.parameter.name, _inverted(matrices)[1], df[..., None, None]
        found = {name: np.zeros(values[name].shape)}
        found[name][:, cells] = (inverse @ scale @ inverse - (df + matrices.shape[-1] + 1) * inverse) / 2
        if isinstance(argument := self.prior.arguments[1], str):
            found[argument] = np.zeros(values[name].shape)
            found[argument][:, cells] = (df * _inverted(scale)[1] - inverse) / 2
        return found

    def drawn(self, values: Parameters, rng: np.random.Generator) -> Floats:
        matrices, df, scale, cells = self._parts(values)
        value, bartlett = (
            np.array(values[self.parameter.name]),
            _bartlett(df.repeat(len(matrices), 0), scale.shape[-1], rng),
        )
        roots = np.linalg.cholesky(scale) @ np.linalg.inv(bartlett).mT
        value[:, cells] = roots @ roots.mT
        return np.where(self.parameter.free, value, values[self.parameter.name])


def _over(numerator: Floats, denominator: Floats) -> Floats:
    """Divide, with 0 for 0/0."""
    return numerator / np.where(numerator == 0, 1.0, denominator)


def _inverted(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the log determinants and the inverses, which are NaN unless a matrix is positive definite."""
    units = np.diagonal(matrices, axis1=-2, axis2=-1) ** -0.5
    units = units[..., None] * units[..., None, :]
    eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(matrices * units, posinf=0.0, neginf=0.0))
    eigenvalues = np.where(eigenvalues[..., :1] > 0, eigenvalues, np.nan)
    logdet = (np.log(eigenvalues) - np.log(units.diagonal(axis1=-2, axis2=-1))).sum(axis=-1)
    return logdet, vectors / eigenvalues[..., None, :] @ vectors.mT * units


def _bartlett(df: Floats, size: int, rng: np.random.Generator) -> Floats:
    """Draw the Cholesky factors of standard Wishart matrices."""
    below = np.tril(rng.standard_normal((*df.shape, size, size)), -1)
    return below + np.eye(size) * np.sqrt(rng.chisquare(df[..., None] - np.arange(size)))[..., None]
