"""A batch of integrals ∫ φ(z) · Π f_i(a_i + B_i·z) dz, where φ is the standard normal density, and their rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Ints

_CACHED = 2**15  # nodes at a time


class Factor(NamedTuple):
    """A likelihood, as a function of a few linear predictors."""

    log: Callable[[Ints, Floats], Floats]  # from the `sources` and predictors (integrals, p, n) to (integrals, n)
    offset: Floats  # (integrals, p)
    loadings: Floats  # (integrals, p, dimensions)
    marks: Floats | None = None  # (integrals, p, 2): where it jumps or has a narrow peak; not finite for nowhere
    bounds: Floats | None = None  # (integrals, p, 2): outside these it is 0. Every factor that jumps has them

    def take(self, index: Ints | slice) -> Factor:
        return Factor(self.log, *(None if array is None else array[index] for array in self[1:]))  # type: ignore[arg-type]

    def predictors(self, z: Floats) -> Floats:
        """Map points (integrals, dimensions, n) to (integrals, p, n)."""
        return self.offset[..., None] + (self.loadings * z if z.shape[1] == 1 else self.loadings @ z)

    @property
    def rough(self) -> Flags:
        """Flag the integrals in which it has a mark."""
        if self.marks is None:
            return np.zeros(len(self.offset), dtype=bool)
        return np.asarray(
            np.any(np.isfinite(self.marks) & (self.loadings != 0).any(axis=2, keepdims=True), axis=(1, 2))
        )


@dataclass(frozen=True, eq=False)
class Integrand:
    factors: Sequence[Factor]
    sources: Ints  # tells the factors which of their rows each integral belongs to
    dimensions: int

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, index: Ints | slice) -> Integrand:
        return Integrand([factor.take(index) for factor in self.factors], self.sources[index], self.dimensions)

    def smooth_part(self) -> Integrand:
        return replace(self, factors=[factor for factor in self.factors if factor.bounds is None])

    def log(self, z: Floats) -> Floats:
        """Return the log of the whole integrand, (integrals, n), at the points (integrals, dimensions, n)."""
        logs = log_normal(z)
        step = max(1, _CACHED // z.shape[2])
        for start in range(0, len(self), step):
            for first in range(0, z.shape[2], _CACHED):
                some, nodes = slice(start, start + step), slice(first, first + _CACHED)
                for factor in self.factors:
                    logs[some, nodes] += factor.log(self.sources[some], factor.take(some).predictors(z[some, :, nodes]))
        return np.fmax(logs, -np.inf)

    def given_first(self, owners: Ints, first: Floats) -> tuple[Floats, Integrand]:
        """Fix the first coordinate at `first`, (len(owners), n).

        Return the log of the part that is then constant, and an integral over the rest for each of the values.
        """
        varying = [factor for factor in self.factors if factor.loadings[..., 1:].any()]
        fixed = [f._replace(loadings=f.loadings[..., :1]) for f in self.factors if not f.loadings[..., 1:].any()]
        logs = Integrand(fixed, self.sources, 1).take(owners).log(first[:, None])
        each = Integrand(varying, self.sources, self.dimensions).take(owners.repeat(first.shape[1]))
        factors = [
            f._replace(offset=f.offset + f.loadings[..., 0] * first.reshape(-1, 1), loadings=f.loadings[..., 1:])
            for f in each.factors
        ]
        return logs, Integrand(factors, each.sources, self.dimensions - 1)


class Nodes(NamedTuple):
    """The nodes of many integrals, in any order. Each integral is the sum of its nodes' weights."""

    owners: Ints  # (nodes,)
    z: Floats  # (nodes, dimensions)
    log_weights: Floats  # (nodes,), all finite

    @classmethod
    def of(cls, owners: Ints, z: Floats, log_weights: Floats, least: float = -np.inf) -> Nodes:
        """Flatten points (integrals, dimensions, n). Drop those whose log weight is below the largest plus `least`."""
        integral, node = np.nonzero(log_weights > log_weights.max(axis=1, keepdims=True) + least)
        return cls(owners[integral], z[integral, :, node], log_weights[integral, node])

    @classmethod
    def joined(cls, parts: Sequence[Nodes]) -> Nodes:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: Ints | Flags) -> Nodes:
        return Nodes(self.owners[index], self.z[index], self.log_weights[index])

    def of_owners(self, owners: Ints) -> Nodes:
        """Renumber the integrals."""
        return self._replace(owners=owners[self.owners])


def log_normal(z: Floats) -> Floats:
    """Return the standard normal log density of points (integrals, dimensions, n)."""
    return -0.5 * (np.einsum("idn,idn->in", z, z) + z.shape[1] * np.log(2 * np.pi))


def log_sums(owners: Ints, logs: Floats, count: int) -> Floats:
    """Return the log of each owner's sum, which is -inf where it has no terms."""
    peaks = np.full(count, -np.finfo(float).max)
    np.maximum.at(peaks, owners, logs)
    return peaks + np.log(np.bincount(owners, np.exp(logs - peaks[owners]), count))
