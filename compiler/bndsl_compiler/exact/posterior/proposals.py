"""Mixtures of Student's t distributions, and their fit to weighted draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.posterior.diagnostics import log_sum
from bndsl_compiler.exact.posterior.mode import Mode, shares_of
from bndsl_compiler.ir.parameters import Flags, Floats

_HEAVY_DF, _HEAVY_SHARE = 3.0, 0.1  # a part of each component has far heavier tails, which bounds the weights
_EM_STEPS = 8
_GUARD_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Proposal:
    shares: Floats  # (components,)
    centres: Floats  # (components, size)
    bases: Floats  # (components, size, size): square roots of the scale matrices

    @classmethod
    def around(cls, modes: Sequence[Mode]) -> Proposal:
        shares = np.maximum(shares_of(modes), 0.1)
        return cls(shares / shares.sum(), np.array([m.centre for m in modes]), np.array([m.basis for m in modes]))

    @property
    def _df(self) -> float:
        """In many dimensions, heavy tails would put most draws at the wrong distance."""
        return 6.0 + 2 * self.centres.shape[1]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        df = np.where(rng.random(count) < _HEAVY_SHARE, _HEAVY_DF, self._df)
        points = rng.normal(size=(count, self.centres.shape[1])) * np.sqrt(df / rng.chisquare(df))[:, None]
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        for number, (centre, basis) in enumerate(zip(self.centres, self.bases, strict=True)):
            points[chosen == number] = centre + points[chosen == number] @ basis.T
        return points

    def log_density(self, points: Floats) -> Floats:
        return log_sum(self._by_component(points)[0].T)

    def refitted(self, points: Floats, weights: Floats) -> Proposal:
        """Run EM. Each change is shrunk by the share of it that chance would explain (James and Stein, 1961)."""
        found, size, (_, whitened) = self, points.shape[1], self._by_component(points)
        for _ in range(1 if len(self.shares) == 1 else _EM_STEPS):
            logs = found._by_component(points)[0]
            masses, centres, bases = weights * np.exp(logs - log_sum(logs.T)) + 1e-300, [], []
            for mass, own, centre, basis in zip(masses, whitened, self.centres, self.bases, strict=True):
                share = mass / mass.sum()
                mean, noise = share @ own, share @ share
                change = (share * (own - mean).T) @ (own - mean) - np.eye(size)
                mean *= max(1 - noise * size / (mean @ mean), 0.0)
                change *= min(max(1 - noise * size * (size + 1) / (change**2).sum(), 0.0), 1 - min(size * noise, 0.9))
                centres.append(centre + basis @ mean)
                bases.append(basis @ np.linalg.cholesky(np.eye(size) + change))
            shares = np.maximum(masses.sum(axis=1), 0.06)
            found = Proposal(shares / shares.sum(), np.array(centres), np.array(bases))
        return found

    def extended(self, centre: Floats) -> Proposal:
        """Add a small component, with the shape of the one that is densest there."""
        basis = self.bases[self._by_component(centre[None])[0].argmax()]
        return Proposal(
            np.append(0.9 * self.shares, 0.1), np.vstack([self.centres, centre]), np.vstack([self.bases, basis[None]])
        )

    def _by_component(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the log of each component's share of the density, and the points in its own coordinates."""
        whitened, size = (points - self.centres[:, None]) @ np.linalg.inv(self.bases).mT, points.shape[1]
        squares = np.vecdot(whitened, whitened)

        def student(df: float, share: float) -> Floats:
            constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
            return math.log(share) + constant - (df + size) / 2 * np.log1p(squares / df)

        logs = np.logaddexp(student(self._df, 1 - _HEAVY_SHARE), student(_HEAVY_DF, _HEAVY_SHARE))
        return logs + (np.log(self.shares) - np.linalg.slogdet(self.bases)[1])[:, None], whitened


class Guard(NamedTuple):
    """A wide proposal that keeps within a box (2, size). `kept` is the share of its draws that do."""

    proposal: Proposal
    box: Floats
    kept: float = 1.0

    def holds(self, points: Floats) -> Flags:
        return np.asarray(((points > self.box[0]) & (points < self.box[1])).all(axis=1))


class Guarded(NamedTuple):
    """A defensive mixture (Hesterberg, 1995). The main proposal stands in for a draw that leaves the guard's box."""

    main: Proposal
    guard: Guard

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        wide = self.guard.proposal.draw(count, rng)
        chosen = (rng.random(count) < _GUARD_SHARE) & self.guard.holds(wide)
        return np.where(chosen[:, None], wide, self.main.draw(count, rng))

    def log_density(self, points: Floats) -> Floats:
        wide = np.where(self.guard.holds(points), self.guard.proposal.log_density(points), -np.inf)
        main = math.log(1 - _GUARD_SHARE * self.guard.kept) + self.main.log_density(points)
        return np.logaddexp(main, math.log(_GUARD_SHARE) + wide)
