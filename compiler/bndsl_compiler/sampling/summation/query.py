"""A static network with its evidence, in rows that are separate problems."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Evidence
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.evidence import sorted_evidence
from bndsl_compiler.sampling.summation.conditionals import Known


@dataclass(frozen=True, eq=False)
class Query:
    """A network in which the variables that `do` sets are inputs, and the evidence on it."""

    network: Network
    parameters: Parameters
    known: Known
    likelihoods: Mapping[str, Floats] = field(default_factory=dict)
    ranges: Mapping[str, Mapping[int, Range]] = field(default_factory=dict)
    perturbation: np.random.Generator | None = None  # see `perturbed`

    @classmethod
    def of(cls, network: Network, parameters: Parameters, evidence: Evidence) -> Query:
        network, observed, likelihoods, ranges = sorted_evidence(network, evidence)
        return cls(network, parameters, {name: value[None] for name, value in observed.items()}, likelihoods, ranges)

    def within(self, name: str) -> Range:
        """Return the range that the evidence sets for a scalar."""
        return self.ranges.get(name, {0: Range()})[0]

    def given(self, known: Known) -> Query:
        return replace(self, known={**self.known, **known})

    @property
    def rows(self) -> int:
        return max(map(len, self.known.values()), default=1)
