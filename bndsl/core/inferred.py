"""The posterior that `infer` leaves on a model, and the draws from it that one later step uses."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.results import ParameterDraws
from bndsl_compiler.ir.steps import InferOptions, Program
from bndsl_grammar.diagnostics import counted, error

_LARGE_ERROR = 0.1
_UNSTEADY = (
    "A few draws dominate this average. Either the evidence is far from what the posterior expects, "
    "or the tails are so heavy that a mean or a standard deviation may not exist."
)


@dataclass(frozen=True, eq=False)
class Inferred:
    draws: ParameterDraws
    data: Any  # the `Data` that `infer` used
    start: Program  # with the values from before `infer`
    options: InferOptions
    seed: int
    notes: tuple[Note, ...] = ()
    chosen: tuple[Ints, Floats] | None = None  # the places and weights of the draws in use, if those are not all
    memo: dict[Any, dict[int, Any]] = field(default_factory=dict)  # the latest work for each draw, shared by its copies

    @cached_property
    def sample(self) -> tuple[Ints, Floats]:
        """The places of the draws in use, in order, and their weights, which add up to 1."""
        self.require_trust()
        return self.chosen or (places := np.flatnonzero(self.draws.weights), self.draws.weights[places])

    @property
    def values(self) -> Parameters:
        """The draws in use, of the parameters that vary."""
        return {name: values[self.sample[0]] for name, values in self.draws.values.items()}

    @property
    def portable(self) -> Inferred:
        """It without its table, for sending to a cluster."""
        return replace(self, data=None, memo={})

    def method(self, inner: str) -> str:
        """Name the method of an answer that `inner` gave for each draw."""
        return f"{inner}, averaged over {counted(len(self.sample[0]), 'draw')} of the posterior"

    @staticmethod
    def warnings(error: float | None) -> list[str]:
        """Return a note if an average has so large an error, in probability or in standard deviations."""
        return [_UNSTEADY] * ((error or 0.0) > _LARGE_ERROR)

    def require_trust(self) -> None:
        if self.draws.problems:
            raise error("this step needs the posterior, whose draws cannot be trusted", hint=self.draws.problems[0])

    def thinned(self, most: int) -> Inferred:
        """Return it with at most so many draws in use, by resampling."""
        if len(self.sample[0]) <= most:
            return self
        kept, weights = resampled(self.sample[1], most)
        return replace(self, chosen=(self.sample[0][kept], weights))

    def batches(self, count: int) -> list[Inferred]:
        """Split the draws in use into runs, which are nearly independent even if the draws are a chain's."""
        runs = zip(*(np.array_split(own, min(count, len(own))) for own in self.sample), strict=True)
        return [replace(self, chosen=(places, weights / weights.sum())) for places, weights in runs]


def resampled(weights: Floats, count: int) -> tuple[Ints, Floats]:
    """Return the distinct places that stratified resampling picks, and the share of the picks that each has."""
    offsets = np.random.default_rng(0).random(count)  # equal ones would follow any period in the weights
    picks = np.searchsorted(weights.cumsum(), (np.arange(count) + offsets) / count).clip(0, len(weights) - 1)
    places, repeats = np.unique(picks, return_counts=True)
    return places, repeats / count
