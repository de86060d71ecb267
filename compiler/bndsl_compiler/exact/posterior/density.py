"""The log posterior density in unconstrained coordinates, with its gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.exact.posterior.likelihoods import Likelihood, some_of
from bndsl_compiler.exact.posterior.space import Space
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters
from bndsl_compiler.ir.priors import is_covariance
from bndsl_compiler.ir.progress import listening

_STEP, _ROUGH_STEP = 1e-5, 1e-3  # in standard deviations: for a smooth function, and for an approximate likelihood
_FEW = 6  # coordinates, for which differences always do
_NUMBERS_AT_ONCE = 2**21


class Density:
    """A `mode.Target`. `read` are the varying parameters that the nodes read, and `surface` may give their slopes."""

    def __init__(
        self,
        space: Space,
        prior: JointPrior,
        likelihood: Likelihood,
        read: Mapping[str, Parameter],
        surface: Callable[[], Surface | None],
    ) -> None:
        self.space, self.prior, self.likelihood, self._read, self._make_surface = (
            space,
            prior,
            likelihood,
            read,
            surface,
        )
        self.width, self.sloped = likelihood.width, False
        self.with_moments = set[str]()  # the parameters whose tails are known to be light
        self.rule: Callable[[Parameters], Flags] | None = None  # which chooses among equivalent labellings
        self._most = max(_NUMBERS_AT_ONCE // sum((parameter.free.size for parameter in read.values()), 1), 1)

    def __call__(self, points: Floats) -> Floats:
        starts = range(0, len(points), self._most)
        return np.concatenate([self._logs(*self._with_prior(points[start : start + self._most])) for start in starts])

    def logliks(self, points: Floats) -> Floats:
        sets, logs = self.space.sets(points)
        return self._logs(sets, np.where(np.isfinite(logs), 0.0, -np.inf))

    def labelled(self, points: Floats) -> Flags:
        return self.rule(self.space.sets(points)[0]) if self.rule else np.ones(len(points), dtype=bool)

    def gradient(self, points: Floats, basis: Floats) -> tuple[Floats, Floats]:
        """Take forward differences, of the density itself or with a plane in place of the likelihood."""
        step = _ROUGH_STEP if self.likelihood.approximate and not self.sloped else _STEP
        moves = np.vstack([np.zeros(len(basis)), step * basis.T])
        if self.sloped:
            starts = range(0, len(points), count := max(self._most // len(moves), 1))
            logs, changes = map(
                np.concatenate, zip(*(self._planes(points[n : n + count], moves) for n in starts), strict=True)
            )
        else:
            found = self((points[:, None] + moves).reshape(-1, len(basis))).reshape(len(points), -1)
            logs, changes = found[:, 0], found[:, 1:] - found[:, :1]
        return logs, np.where(np.isfinite(changes), changes / step, 0.0)

    def use_slopes(self, point: Floats, basis: Floats) -> None:
        """Take the likelihood's slopes from an E step, if that saves time and agrees with a difference."""
        if len(point) > max(_FEW, 2 * self.width) and self._surface:
            move = basis @ np.sin(np.arange(1.0, len(point) + 1)) / len(point) ** 0.5
            below, middle, above = self(point + np.outer([0.499, 0.5, 0.501], move))
            (log,), ((change,),) = self._planes((point + move / 2)[None], np.outer([0, _STEP], move))
            self.sloped = bool(np.allclose([log - middle, change / _STEP], [0, (above - below) / 0.002], 0.01, 1e-3))

    @cached_property
    def _surface(self) -> Surface | None:
        return self._make_surface()

    def _with_prior(self, points: Floats) -> tuple[Parameters, Floats]:
        sets, logs = self.space.sets(points)
        return sets, np.fmax(logs + self.prior.log_density(sets), -np.inf)

    def _logs(self, sets: Parameters, logs: Floats) -> Floats:
        valid = np.isfinite(logs)
        for name, parameter in self._read.items():
            if parameter.formula is not None:
                valid &= _is_valid(parameter, sets[name])
        if valid.any():
            logs[valid] += self.likelihood(sets if valid.all() else some_of(sets, valid))
        return np.where(valid & np.isfinite(logs), logs, -np.inf)

    def _planes(self, points: Floats, moves: Floats) -> tuple[Floats, Floats]:
        assert self._surface
        sets, logs = self._with_prior((points[:, None] + moves).reshape(-1, points.shape[1]))
        logs = logs.reshape(len(points), -1)
        changes = logs[:, 1:] - logs[:, :1]
        for number in map(int, np.flatnonzero(np.isfinite(logs[:, 0]))):
            with listening(None):
                loglik, slopes = self._surface.slopes(some_of(sets, start := number * len(moves)))
            logs[number, 0] += loglik
            for name, (slope, _) in slopes.items():
                own = sets[name][start : start + len(moves)].reshape(len(moves), -1)
                slope = slope[:, 1] - slope[:, 0] if self.space.declared[name].kind is Kind.PROBABILITY else slope
                changes[number] += (own[1:] - own[0]) @ slope.ravel()
        return logs[:, 0], changes


def _is_valid(parameter: Parameter, values: Floats) -> Flags:
    """Flag the sets in which a derived value meets its constraints."""
    valid = np.isfinite(values)
    if is_covariance(parameter):
        eigenvalues = np.linalg.eigvalsh(np.where(valid, values, 0.0))
        valid &= (eigenvalues >= -1e-12 * eigenvalues[..., -1:])[..., None]
    elif parameter.kind is not Kind.COEFFICIENT:
        valid &= (values >= 0) & (values <= (1 + 1e-12 if parameter.kind.is_probability else np.inf))
    if parameter.ordered and parameter.shape:
        valid &= np.diff(values, prepend=-np.inf) >= 0
    return np.asarray(valid.reshape(len(values), -1).all(axis=1))
