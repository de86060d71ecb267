"""A static network with its evidence, in rows that are separate problems."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Evidence, Likelihood, intervened
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.sampling.summation.conditionals import (
    Known,
)


@dataclass(frozen=True, eq=False)
class Query:
    """A network in which the variables that `do` sets are inputs, and the evidence on it."""

    network: Network
    parameters: Parameters
    known: Known
    likelihoods: Mapping[str, Floats] = field(default_factory=dict)
    perturbation: np.random.Generator | None = None  # see `perturbed`

    @classmethod
    def of(cls, network: Network, parameters: Parameters, evidence: Evidence) -> Query:
        known: dict[str, Any] = {}
        likelihoods: dict[str, Floats] = {}
        for item in evidence:
            if isinstance(item, Likelihood):
                likelihoods[item.name] = likelihoods.get(item.name, 1) * np.array(item.weights)
            elif isinstance(item.value, tuple):
                known[item.name] = np.fmin(known.get(item.name, np.nan), [item.value])
            else:
                known[item.name] = np.array([item.value])
        set_by_hand = intervened(evidence) | (network.open_decisions & known.keys())
        return cls(intervene(network, set_by_hand), parameters, known, likelihoods)

    def given(self, known: Known) -> Query:
        return replace(self, known={**self.known, **known})

    @property
    def rows(self) -> int:
        return max(map(len, self.known.values()), default=1)
