"""Sums over the unknown states of the discrete group variables, by variable elimination from the finest grouping up.

Each variable's step joins the cells that its levels link, and enumerates its levels within each part. Nested levels
have one to a part. Crossed ones have many, and the cost is exponential in their number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.sampling.groups.partitions import joined, part_sums, ranks
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_ENTRIES = 2**24  # the configurations, times the cells


class DiscreteLevels(NamedTuple):
    size: int
    levels: Ints  # of each cell
    shown: Ints  # each cell's state, or a negative number


class _Step(NamedTuple):
    merged: Ints  # for each part of the step before, the part that it joins
    parts: Ints  # of each cell
    unused: Floats  # (configurations, parts): -inf where a part has too few levels for a configuration, or else 0


class Enumeration:
    """`states` holds each variable's state in every configuration and cell. `parts` are cells that stay together."""

    def __init__(self, variables: Mapping[str, DiscreteLevels], parts: Ints) -> None:
        self._steps: list[_Step] = []
        self._sizes: tuple[int, ...] = ()  # the first step's is the last
        self.states: dict[str, Ints] = {}
        for name, (size, levels, shown) in sorted(variables.items(), key=lambda item: -item[1].levels.max()):
            unknown, wider = shown < 0, joined(parts, np.where(shown < 0, levels, -1))
            digits, counts, merged = (
                np.zeros_like(levels),
                np.zeros(wider.max() + 1, int),
                np.zeros(parts.max() + 1, int),
            )
            digits[unknown], merged[parts] = ranks(levels[unknown], wider[unknown]), wider
            np.maximum.at(counts, wider, digits + unknown)
            if (own := size ** int(counts.max())) * (before := self.count) * len(parts) > _MOST_ENTRIES:
                raise Unchecked(f"NumPyro would take too long to sum over the states of `{name}` in all its levels")
            numbers = np.arange(own)[:, None]
            self.states = {other: np.tile(states, (own, 1)) for other, states in self.states.items()}
            self.states[name] = np.where(unknown, numbers // size**digits % size, shown).repeat(before, axis=0)
            self._steps.append(_Step(merged, wider, np.where(numbers < size**counts, 0, -np.inf)))
            self._sizes, parts = (own, *self._sizes), wider
        self.parts = parts  # of each cell: they are independent

    @property
    def count(self) -> int:
        return math.prod(self._sizes)

    def summed(self, logs: Floats) -> tuple[Floats, Floats]:
        """Sum the product of the parts' factors, whose logarithms have the shape (sets, configurations, parts).

        Return the log of the sum in each of `parts`, and each configuration's posterior probability in each cell.
        """
        logs, conditionals = logs.reshape(len(logs), *self._sizes, -1), []
        for merged, parts, unused in self._steps:
            table = part_sums(logs, merged, unused.shape[1]) + unused
            logs = logsumexp(table, axis=-2)
            conditionals.append(np.exp(table - logs[..., None, :])[..., parts])
        probs = np.ones((len(logs), 1))
        for conditional in reversed(conditionals):
            probs = probs[..., None, :] * conditional
        return logs, probs.reshape(len(logs), self.count, -1)
