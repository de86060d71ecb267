"""Sorts the evidence of a question by its kind, and settles what censoring means for it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.network import Case, Condition, Network
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Evidence, Likelihood, Within, intervened
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.sampling.unchecked import Unchecked


class SortedEvidence(NamedTuple):
    network: Network  # with no censoring, and in which the variables that `do` sets are inputs
    observed: dict[str, Any]  # a state, or every component, with NaN for those not observed
    likelihoods: dict[str, Floats]
    ranges: dict[str, dict[int, Range]]  # by component


def sorted_evidence(network: Network, evidence: Evidence) -> SortedEvidence:
    """An observed value becomes a range if the rest of the evidence says that it is censored."""
    found = SortedEvidence(network, {}, {}, {})
    _, observed, likelihoods, ranges = found
    for item in evidence:
        if isinstance(item, Likelihood):
            likelihoods[item.name] = likelihoods.get(item.name, 1.0) * np.array(item.weights, float)
        elif isinstance(item, Within):
            ranges.setdefault(item.name, {})[item.component] = item.range
        elif isinstance(item.value, tuple):
            observed[item.name] = np.fmin(observed.get(item.name, np.nan), item.value)
        else:
            observed[item.name] = np.asarray(item.value)
    network = intervene(network, intervened(evidence) | (network.open_decisions & observed.keys()))
    censored = {name: cases for name, cases in network.nodes.items() if any(c.distribution.censoring for c in cases)}
    for name in censored.keys() & observed.keys():
        if bounds := _censored_range(found, name, censored[name]):
            ranges[name] = {0: bounds}
            del observed[name]
    plain = {name: tuple(map(_uncensored, cases)) for name, cases in censored.items()}
    return found._replace(network=replace(network, nodes={**network.nodes, **plain}) if plain else network)


def _censored_range(evidence: SortedEvidence, name: str, cases: tuple[Case, ...]) -> Range | None:
    def possible(condition: Condition) -> set[int]:
        own = condition.ref.name
        if own in evidence.observed:
            return {int(evidence.observed[own])}
        weights = evidence.likelihoods.get(own, np.ones(evidence.network.variables[own].size))
        return set(np.flatnonzero(weights).tolist())

    def holds(condition: Condition) -> bool:
        return possible(condition) <= set(condition.states)

    sides = set()
    for case in cases:
        if not any(possible(condition).isdisjoint(condition.states) for condition in case.guard):
            sides.add(next((one.below for one in case.distribution.censoring if holds(one.condition)), None))
        if all(map(holds, case.guard)):
            break
    if len(sides) > 1:
        raise Unchecked(f"the evidence does not settle whether the line that applies to `{name}` is censored")
    below, value = sides.pop(), float(evidence.observed[name][0])
    if below is None:
        return None
    return Range(-math.inf, value, False, True) if below else Range(value, math.inf, True, False)


def _uncensored(case: Case) -> Case:
    return replace(case, distribution=replace(case.distribution, censoring=()))
