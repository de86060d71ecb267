"""Hamiltonian Monte Carlo (Neal, 2011), in coordinates whitened by the Laplace approximation."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.posterior.laplace import LaplaceApproximation

WARMUP = 12
_QUARTER_TURN = math.pi / 2  # the time after which a standard normal's position is independent of its start
_MOST_LEAPFROGS = 12
_ACCEPTANCE = 0.8
_DIVERGENT = 1000  # an error in the energy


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
    """Vectorised HMC chains, started from the Laplace approximation.

    They are driven from NumPy, so they compile nothing beyond the likelihood's gradient. Each independent block of
    the density has its own step size, which all chains share, and is accepted or rejected on its own.
    """

    def __init__(
        self, density: Density, approximation: LaplaceApproximation, count: int, rng: np.random.Generator
    ) -> None:
        self.density, self.approximation, self.count, self._rng = density, approximation, count, rng
        sizes = np.array(approximation.sizes)
        self._owners = np.repeat(np.arange(len(sizes)), sizes)
        self._members = 1.0 * (self._owners[:, None] == np.arange(len(sizes)))
        self._steps = np.minimum(1.5 * np.maximum(sizes, 1) ** -0.25, _QUARTER_TURN / 2)
        self._state = self._state_at(0.7 * rng.normal(size=(count, sizes.sum())))
        for done in range(WARMUP):
            report_progress("warming up the chains", done / WARMUP)
            self._state, acceptance, _ = self._advanced(self._state)
            change = np.exp(2 * (acceptance.mean(axis=0) - _ACCEPTANCE) / math.sqrt(done + 1))
            self._steps = np.minimum(self._steps * change, _QUARTER_TURN / 2)

    def draw(self, count: int) -> Draws:
        """Return the next `count` draws of each chain."""
        self._state, draws = self._run(self._state, count)
        return draws

    def draw_from(self, points: Floats, count: int) -> Draws:
        """Run new chains, starting from these points."""
        return self._run(self._state_at(self.approximation.whitened(points)), count)[1]

    def _run(self, state: _State, count: int) -> tuple[_State, Draws]:
        results = []
        for done in range(count):
            report_progress("sampling the posterior", done / count)
            state, _, diverged = self._advanced(state)
            results.append((state.position, state.log_density.sum(axis=1), diverged))
        position, log_density, diverged = (np.stack(arrays, axis=1) for arrays in zip(*results, strict=True))
        return state, Draws(self.approximation.points(position), log_density, diverged)

    @np.errstate(all="ignore")
    def _advanced(self, start: _State) -> tuple[_State, Floats, Flags]:
        """Make one transition. Return the state, each block's acceptance probability, and which chains diverged."""
        rng, owners = self._rng, self._owners
        leapfrogs = min(round(_QUARTER_TURN / self._steps.min()), _MOST_LEAPFROGS)
        # A jittered step size can enter narrow regions, and avoids periodic trajectories.
        steps = np.minimum(self._steps, _QUARTER_TURN / leapfrogs) * rng.uniform(0.7, 1.2, start.log_density.shape)
        step, initial = steps[:, owners], rng.normal(size=start.position.shape)
        end, momentum, finite = start, initial, np.ones(steps.shape, dtype=bool)
        for _ in range(leapfrogs):
            momentum = momentum + step / 2 * end.gradient
            end = self._state_at(end.position + step * momentum)
            momentum = momentum + step / 2 * end.gradient
            # A block that leaves the support waits at its start, so that its NaNs do not spread.
            finite &= np.isfinite(end.log_density) & (~(np.abs(momentum) < 1e100) @ self._members == 0)
            if not finite.all():
                end, momentum = _chosen(finite, owners, end, start), np.where(finite[:, owners], momentum, 0)
        kinetic = (momentum**2 - initial**2) @ self._members / 2
        log_ratio = np.nan_to_num(np.where(finite, end.log_density - start.log_density - kinetic, -np.inf), nan=-np.inf)
        acceptance = np.exp(log_ratio.clip(max=0))
        state = _chosen(rng.random(acceptance.shape) < acceptance, owners, end, start)
        return state, acceptance, np.asarray((log_ratio < -_DIVERGENT).any(axis=1))

    def _state_at(self, position: Floats) -> _State:
        values, gradients = self.density.at(self.approximation.points(position), posterior=True)
        return _State(position, values, self.approximation.whitened_gradients(gradients))


def _chosen(flags: Flags, owners: np.ndarray, new: _State, old: _State) -> _State:
    """Take the flagged blocks of each chain from `new`, and the others from `old`."""
    return _State(
        np.where(flags[:, owners], new.position, old.position),
        np.where(flags, new.log_density, old.log_density),
        np.where(flags[:, owners], new.gradient, old.gradient),
    )
