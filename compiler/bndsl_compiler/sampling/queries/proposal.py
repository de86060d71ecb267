"""The distributions from which draws are proposed. None of them can change the target, which the weights define."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

INFORMED_SHARE = 0.875

_LEAST_DF = 6


@dataclass(frozen=True, eq=False)
class ConditionalTable:
    """A table from which the states of some variables are drawn, given those of others."""

    own: Mapping[str, int]  # each variable, with its number of states
    given: Mapping[str, int]
    weights: Floats  # (own configurations, given configurations); they need not sum to 1

    @cached_property
    def _totals(self) -> Floats:
        return self.weights.cumsum(axis=0)

    def draw(self, states: Mapping[str, Ints], count: int, rng: np.random.Generator) -> dict[str, Ints]:
        """Invert each draw's cumulative distribution by bisection."""
        totals, columns = self._totals, _flat_index(self.given, states)
        goal = (1 - rng.random(count)) * totals[-1, columns]
        low, high = np.zeros(count, int), np.full(count, len(totals) - 1)
        for _ in range((len(totals) - 1).bit_length()):
            middle = (low + high) // 2
            short = totals[middle, columns] < goal
            low, high = np.where(short, middle + 1, low), np.where(short, high, middle)
        return dict(zip(self.own, np.unravel_index(high, tuple(self.own.values())), strict=True))

    def log_probability(self, states: Mapping[str, Ints]) -> Floats:
        """Return the log probability that `draw` gives these states. Where all weights are 0, it gives the first."""
        rows, columns = _flat_index(self.own, states), _flat_index(self.given, states)
        totals = self._totals[-1, columns]
        return np.log(np.where(totals > 0, self.weights[rows, columns] / totals, rows == 0))


class NoiseProposal(NamedTuple):
    """Student's t distributions for the stacked noise of some nodes, one for each component of a proposal.

    Their tails are heavier than the standard normal noise that they replace, so the weights are bounded.
    """

    means: Floats  # (components, size)
    scales: Floats  # (components, size, size): lower triangular

    @property
    def _df(self) -> int:
        return _LEAST_DF + self.means.shape[1]

    def draw(self, noise: Floats, components: Ints, rng: np.random.Generator) -> Floats:
        """Turn standard normal noise of shape (draws, size) into a draw from each one's component."""
        found = noise * np.sqrt(self._df / rng.chisquare(self._df, (len(noise), 1)))
        for component, (mean, scale) in enumerate(zip(self.means, self.scales, strict=True)):
            own = components == component
            found[own] = mean + found[own] @ scale.T
        return found

    def log_ratios(self, noise: Floats) -> Floats:
        """Return the log of each component's density over the standard normal one, of shape (components, draws)."""
        df, size = self._df, noise.shape[1]
        constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df / 2)
        logs = []
        for mean, scale in zip(self.means, self.scales, strict=True):
            squares = (((noise - mean) @ np.linalg.inv(scale).T) ** 2).sum(axis=1)
            logs.append(-(df + size) / 2 * np.log1p(squares / df) - np.log(np.diag(scale)).sum())
        return np.array(logs) + constant + (noise**2).sum(axis=1) / 2


@dataclass(frozen=True, eq=False)
class Proposal:
    """The informed part of a defensive mixture (Hesterberg, 1995), whose other part is likelihood weighting.

    It draws states from `tables`, and any others in proportion to their probabilities times their `tilts`. It may be
    a mixture itself, whose components have their own tilts and noise.
    """

    tables: Sequence[ConditionalTable] = ()  # in an order in which each one's `given` variables are already drawn
    tilts: Mapping[str, Floats] = field(default_factory=dict)  # (components, states)
    noise: NoiseProposal | None = None
    shares: Floats = field(default_factory=lambda: np.ones(1))  # of the components


def draw_states(weights: Floats, uniforms: Floats) -> Ints:
    """Draw states in proportion to weights of shape (states, draws) or (states, 1)."""
    totals = weights.cumsum(axis=0)
    if weights.shape[1] == 1:
        return totals[:-1, 0].searchsorted(uniforms * totals[-1], side="right")
    return (totals[:-1] <= uniforms * totals[-1]).sum(axis=0)


def _flat_index(sizes: Mapping[str, int], states: Mapping[str, Ints]) -> Any:
    index: Any = 0
    for name, size in sizes.items():
        index = index * size + states[name]
    return index
