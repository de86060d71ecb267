"""Hamiltonian Monte Carlo (Neal, 2011), on many chains that adapt together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.posterior.curvature import Subspace
from bndsl_compiler.sampling.posterior.density import ValuesAndGradients
from bndsl_compiler.sampling.posterior.laplace import LaplaceApproximation

WINDOWS = (12, 12, 24, 48, 96)  # of warm-up, which ends after the first that changes little
_QUARTER_TURN = math.pi / 2  # the time after which a standard normal's position is independent of its start
_MOST_LEAPFROGS = 48
_ACCEPTANCE, _CAUTIOUS_ACCEPTANCE = 0.8, 0.93
_DIVERGENT, _FEW_DIVERGENT = 1000, 0.004  # an error in the energy; a share of the transitions
_EXITS = 0.4  # the share of the paths that may leave the support
_SETTLED = 1.6  # the largest change of the metric, as a factor in some direction


class Draws(NamedTuple):
    """Each array starts with the axes (chains, draws)."""

    points: Floats
    log_density: Floats
    diverged: Flags


class _State(NamedTuple):
    position: Floats  # (chains, whitened coordinates)
    log_density: Floats  # (chains, blocks)
    gradient: Floats


class Chains:
    """Vectorised chains, which start at whitened `positions` and in the metric of a normal approximation.

    They are driven from NumPy, so they compile nothing beyond the likelihood's gradient. Each independent block of
    the density has its own metric, step size and trajectory length, which all chains share, and is accepted or
    rejected on its own. Nothing adapts after the warm-up.
    """

    def __init__(
        self,
        density: Callable[[Floats], ValuesAndGradients],
        metric: LaplaceApproximation,
        positions: Floats,
        rng: np.random.Generator,
        windows: tuple[int, ...] = WINDOWS,
    ) -> None:
        self._density, self._metric, self.count, self._rng = density, metric, len(positions), rng
        sizes = np.array(metric.sizes)
        self._owners = np.repeat(np.arange(len(sizes)), sizes)
        self._members = 1.0 * (self._owners[:, None] == np.arange(len(sizes)))
        self._steps = np.minimum(1.5 * np.maximum(sizes, 1) ** -0.25, _QUARTER_TURN / 2)
        self._times, self._acceptance = np.full(len(sizes), _QUARTER_TURN), _ACCEPTANCE
        self._reach = np.ones(len(sizes))  # the share of that time which seldom carries a path out of the support
        self._state = self._state_at(positions)
        for number, length in enumerate(windows):
            if self._warmed_up(length, may_change=number < len(windows) - 1):
                break

    @property
    def leapfrogs(self) -> int:
        return int(np.clip(np.round((self._times * self._reach / self._steps).max()), 2, _MOST_LEAPFROGS))

    def draw(self, count: int) -> Draws:
        """Return the next `count` draws of each chain."""
        self._state, draws = self._run(self._state, count)
        return draws

    def draw_from(self, points: Floats, count: int) -> Draws:
        """Run new chains, starting from these points."""
        return self._run(self._state_at(self._metric.whitened(points)), count)[1]

    @np.errstate(all="ignore")
    def _warmed_up(self, length: int, may_change: bool) -> bool:
        """Tune the step sizes, and then the metric and the trajectories. Return whether those had already settled."""
        states, divergences = [], []
        for done in range(length):
            report_progress("warming up the chains", done / length)
            self._state, acceptance, diverged = self._advanced(self._state)
            exits = (left := np.isnan(acceptance)).mean(axis=0)
            self._reach = (self._reach * np.exp((_EXITS - exits) / math.sqrt(done + 1))).clip(0.05, 1)
            error = np.where(left, 0, acceptance - self._acceptance).mean(axis=0) * math.sqrt(
                0.2 / (1 - self._acceptance)
            )
            self._steps = np.minimum(self._steps * np.exp(2 * error / math.sqrt(done + 1)), _QUARTER_TURN / 2)
            states.append(self._state)
            divergences.append(diverged)
        if not may_change:
            return True
        settled = np.mean(divergences[length // 2 :]) <= _FEW_DIVERGENT or self._acceptance == _CAUTIOUS_ACCEPTANCE
        if not settled:
            self._acceptance = _CAUTIOUS_ACCEPTANCE
        positions, logs, gradients = (np.stack(arrays) for arrays in zip(*states[length // 4 :], strict=True))
        rises = np.median(logs[-1] - logs[0], axis=0)
        subspaces, position, gradient = list(self._metric.subspaces), positions[-1].copy(), gradients[-1].copy()
        for block, subspace in enumerate(subspaces):
            if not (size := int((own := self._owners == block).sum())):
                continue
            drawn = positions[..., own].reshape(-1, size)
            root = fitted_metric(drawn, gradients[..., own].reshape(-1, size))
            noise = 1 + 2 * math.sqrt(size / len(drawn))
            factors, spread = np.linalg.svd(root, compute_uv=False), drawn - drawn.mean(axis=0)
            if max(factors[0], 1 / factors[-1]) > _SETTLED * noise or rises[block] > 1 + math.sqrt(size):
                settled, inverse = False, np.linalg.inv(root)
                subspaces[block], spread = Subspace(subspace.indices, subspace.directions @ root), spread @ inverse.T
                position[:, own], gradient[:, own] = position[:, own] @ inverse.T, gradient[:, own] @ root
                self._steps[block] = min(self._steps[block] / min(factors[-1], 1), size**-0.25, _QUARTER_TURN / 2)
            # A trajectory must cross the widest direction, which in a curved posterior is longer than the metric says.
            widest = np.linalg.norm(spread, 2) / math.sqrt(len(drawn)) / noise
            self._times[block] = _QUARTER_TURN * np.clip(widest, 1, 4)
        self._metric = LaplaceApproximation(self._metric.mode, subspaces)
        self._state = _State(position, logs[-1], gradient)
        return bool(settled)

    def _run(self, state: _State, count: int) -> tuple[_State, Draws]:
        results = []
        for done in range(count):
            report_progress("sampling the posterior", done / count)
            state, _, diverged = self._advanced(state)
            results.append((state.position, state.log_density.sum(axis=1), diverged))
        position, log_density, diverged = (np.stack(arrays, axis=1) for arrays in zip(*results, strict=True))
        return state, Draws(self._metric.points(position), log_density, diverged)

    @np.errstate(all="ignore")
    def _advanced(self, start: _State) -> tuple[_State, Floats, Flags]:
        """Make one transition. Return the state, each block's acceptance probability, and which chains diverged.

        That probability is NaN where a path left the support, which a shorter step would not have prevented.
        """
        rng, owners, leapfrogs, shape = self._rng, self._owners, self.leapfrogs, start.log_density.shape
        # A jittered step size avoids periodic trajectories, and a rare short one frees a chain from a narrow region.
        jitter = rng.uniform(0.7, 1.2, shape) * np.where(rng.random(shape) < 0.06, 0.25, 1)
        steps = np.minimum(self._steps, self._times * self._reach / leapfrogs) * jitter
        step, initial = steps[:, owners], rng.normal(size=start.position.shape)
        end, momentum, (left, broke) = start, initial, np.zeros((2, *shape), dtype=bool)
        for _ in range(leapfrogs):
            momentum = momentum + step / 2 * end.gradient
            end = self._state_at(end.position + step * momentum)
            momentum = momentum + step / 2 * end.gradient
            # A block that leaves the support waits at its start, so that its NaNs do not spread.
            left |= end.log_density == -np.inf
            broke |= ~left & (~np.isfinite(end.log_density) | (~(np.abs(momentum) < 1e100) @ self._members > 0))
            if not (finite := ~(left | broke)).all():
                end, momentum = _chosen(finite, owners, end, start), np.where(finite[:, owners], momentum, 0)
        kinetic = (momentum**2 - initial**2) @ self._members / 2
        log_ratio = np.nan_to_num(np.where(finite, end.log_density - start.log_density - kinetic, -np.inf), nan=-np.inf)
        acceptance = np.exp(log_ratio.clip(max=0))
        state = _chosen(rng.random(acceptance.shape) < acceptance, owners, end, start)
        left &= ~broke
        return state, np.where(left, np.nan, acceptance), np.asarray(((log_ratio < -_DIVERGENT) & ~left).any(axis=1))

    def _state_at(self, position: Floats) -> _State:
        values, gradients = self._density(self._metric.points(position))
        return _State(position, values, self._metric.whitened_gradients(gradients))


@np.errstate(all="ignore")
def fitted_metric(points: Floats, gradients: Floats) -> Floats:
    """Return a root of the covariance that minimises the Fisher divergence, as nutpie does.

    It is the geometric mean of the points' covariance and the inverse of their gradients', and so is exact for a
    Gaussian wherever the points lie. It is diagonal if they are few.
    """
    points, gradients = points - points.mean(axis=0), gradients - gradients.mean(axis=0)
    scales = np.sqrt(points.std(axis=0) / gradients.std(axis=0))
    scales = np.where(np.isfinite(scales) & (scales > 0), scales, 1)
    if len(points) < 3 * len(scales) or not np.isfinite(gradients).all():
        return np.diag(scales)
    of_points, of_gradients = (own.T @ own for own in (points / scales, gradients * scales))
    floor = 1e-12 * np.diag(np.maximum(of_points.diagonal(), of_gradients.diagonal()) + 1e-100)
    root = np.linalg.cholesky(of_points + floor)
    _, singular, vectors = np.linalg.svd(np.linalg.cholesky(of_gradients + floor).T @ root)
    return np.asarray(scales[:, None] * (root @ vectors.T) / np.sqrt(singular))


def _chosen(flags: Flags, owners: np.ndarray, new: _State, old: _State) -> _State:
    """Take the flagged blocks of each chain from `new`, and the others from `old`."""
    return _State(
        np.where(flags[:, owners], new.position, old.position),
        np.where(flags, new.log_density, old.log_density),
        np.where(flags[:, owners], new.gradient, old.gradient),
    )
