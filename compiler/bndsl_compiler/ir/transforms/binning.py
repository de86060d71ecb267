"""Replaces comparisons of an unobserved variable that is not Gaussian, such as `Many := V > 4`, by discrete nodes.

The thresholds cut the line into bins. A new discrete node says which bin holds V, with probabilities from V's
distribution function, and each comparison is a function of it. This is exact if nothing else reads V.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Argument, Case, Condition, Distribution, Network, Ref, Term, Variable, case_terms
from bndsl_compiler.ir.questions import Evidence, Likelihood, Observation, Question, Within
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.transforms.censoring import as_likelihoods, settled

_Cut = tuple[float, bool]  # a threshold, and whether the cut is just above it rather than just below


@dataclass(frozen=True)
class Binned(Distribution):
    """A numeric family. A discrete node is the bin that holds its value; a numeric node is truncated to its one bin."""

    bins: tuple[Range, ...] = ()


def resolved(network: Network, question: Question) -> tuple[Network, Evidence]:
    """Return the network and the evidence that are `settled`, with bins wherever those are exact."""
    network, evidence = settled(network, question.evidence)
    if not network.non_gaussian or not _comparisons(network):
        return network, evidence
    targets = {target.name for target in question.targets}
    informed = ancestors(network, [item.name for item in evidence])
    relevant = informed | ancestors(network, targets)
    observed = {item.name for item in evidence if isinstance(item, Observation)}
    for name in binnable(network, relevant):
        truncated = name in targets and name in informed
        parents = {term.parent.name for case in network.nodes[name] for term in case_terms(case) if term.parent}
        if name in observed or (truncated and not parents <= observed):
            continue
        known = next((item for item in evidence if isinstance(item, Within) and item.name == name), None)
        network, bins = with_bins(network, name, truncated, known.range if known else Range())
        if known:
            weights = tuple(float(_covers(known.range, one)) for one in bins)
            soft = Likelihood(_bin_name(name), weights, known.text, known.span)
            evidence = tuple(soft if item is known else item for item in evidence)
    return network, evidence


def binnable(network: Network, relevant: Collection[str]) -> list[str]:
    """Return the variables that some `relevant` nodes read, all of which compare them with constants."""
    found = []
    for name, comparisons in _comparisons(network).items():
        readers = {child for child in relevant if name in network.parents[child]}
        if readers and readers <= comparisons.keys():
            found.append(name)
    return found


@lru_cache(maxsize=64)
def with_bins(network: Network, name: str, truncated: bool, also: Range) -> tuple[Network, Sequence[Range]]:
    """Cut a variable at the ends of its comparisons and of `also`. Unless it is `truncated`, it ignores its bin."""
    comparisons, own = _comparisons(network)[name], Ref(_bin_name(name))
    cuts = sorted({cut for within in (Range(), also, *comparisons.values()) for cut in _ends(within)})
    bins = tuple(Range(low, high, not above_low, above_high) for (low, above_low), (high, above_high) in pairwise(cuts))
    cases = as_likelihoods(network, frozenset([name])).nodes[name]

    def binned(case: Case, among: tuple[Range, ...], *guard: Condition) -> Case:
        distribution = Binned(case.distribution.family, case.distribution.arguments, bins=among)
        return replace(case, distribution=distribution, guard=(*case.guard, *guard))

    nodes = {}
    for other, lines in network.nodes.items():
        if other == name:
            nodes[own.name] = tuple(binned(case, bins) for case in cases)
            if truncated:
                lines = tuple(binned(c, (one,), Condition(own, (k,))) for c in cases for k, one in enumerate(bins))
        elif other in comparisons:
            inside = Condition(own, tuple(k for k, one in enumerate(bins) if _covers(comparisons[other], one)))
            lines = (replace(_constant(lines[0], True), guard=(inside,)), _constant(lines[0], False))
        nodes[other] = lines
    variable = Variable(own.name, tuple(one.written(name) for one in bins), hidden=True, auxiliary=True)
    return replace(network, variables={**network.variables, own.name: variable}, nodes=nodes), bins


@lru_cache(maxsize=16)
def _comparisons(network: Network) -> Mapping[str, Mapping[str, Range]]:
    """Return, for each variable that is not Gaussian, the nodes that compare it alone with constants."""
    found: dict[str, dict[str, Range]] = {}
    for name, (case, *others) in network.nodes.items():
        if (within := case.distribution.range) and not others and len(terms := case_terms(case)) == 1:
            parent = terms[0].parent
            if parent and parent.name in network.non_gaussian and terms[0] == Term(parent=parent):
                found.setdefault(parent.name, {})[name] = within
    return found


def _constant(comparison: Case, holds: bool) -> Case:
    """Return a comparison that reads no variable: whether 1, or else -1, is positive."""
    argument = Argument(terms=(Term(1.0 if holds else -1.0),))
    return replace(comparison, distribution=replace(comparison.distribution, arguments=(argument,), range=Range(0.0)))


def _bin_name(name: str) -> str:
    return f"the bin of {name}"


def _ends(within: Range) -> tuple[_Cut, _Cut]:
    return (
        (within.low, math.isinf(within.low) or not within.includes_low),
        (within.high, math.isfinite(within.high) and within.includes_high),
    )


def _covers(outer: Range, inner: Range) -> bool:
    (start, stop), (first, last) = _ends(outer), _ends(inner)
    return start <= first and last <= stop
