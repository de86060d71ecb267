"""Sorts the evidence of a question by its kind."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Evidence, Likelihood, Within
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.transforms.censoring import as_likelihoods, censoring_of, settled
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.sampling.unchecked import Unchecked


class SortedEvidence(NamedTuple):
    network: Network  # with no censoring, and in which the variables that `do` sets are inputs
    observed: dict[str, Any]  # a state, or every component, with NaN for those not observed
    likelihoods: dict[str, Floats]
    ranges: dict[str, dict[int, Range]]  # by component


def sorted_evidence(network: Network, evidence: Evidence) -> SortedEvidence:
    """An observed value becomes a range if the rest of the evidence says that it is censored."""
    network, evidence = settled(network, evidence)
    observed: dict[str, Any] = {}
    likelihoods: dict[str, Floats] = {}
    ranges: dict[str, dict[int, Range]] = {}
    for item in evidence:
        if isinstance(item, Likelihood):
            likelihoods[item.name] = likelihoods.get(item.name, 1.0) * np.array(item.weights, float)
        elif isinstance(item, Within):
            ranges.setdefault(item.name, {})[item.component] = item.range
        elif isinstance(item.value, tuple):
            observed[item.name] = np.fmin(observed.get(item.name, np.nan), item.value)
        else:
            observed[item.name] = np.asarray(item.value)
    if unsettled := [name for name in observed if censoring_of(network, name)]:
        raise Unchecked(f"whether `{unsettled[0]}` is censored depends on which of its lines applies")
    network = intervene(network, network.open_decisions & observed.keys())

    def has_closed_form(name: str) -> bool:
        """A Gaussian in a range is then like any other truncated family."""
        unknown = (parent for parent in network.parents[name] if np.isnan(observed.get(parent, np.nan)).any())
        return not network.variables[name].components and all(network.variables[p].discrete for p in unknown)

    alone = frozenset(filter(has_closed_form, ranges.keys() & network.nodes.keys()))
    return SortedEvidence(as_likelihoods(network, alone) if alone else network, observed, likelihoods, ranges)
