"""Substitutes out the hidden Gaussians that the data and a few lags of the hidden states determine.

In Hamilton's (1989) switching autoregression, `Y[t] ~ N(mu[S[t]] + e[t], 0)` determines `e[t]`. Reversing that arc
(Shachter and Kenley, 1989) moves the noise of `e` to `Y`, and leaves `e[t] = Y[t] - mu[S[t]]`. A lag of such a node is
then recomputed within the step that reads it. No hidden Gaussian passes from step to step, so what was a
switching linear system is an HMM over lags of the states. The joint distribution and the parameters stay the same.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from graphlib import CycleError
from itertools import pairwise, product

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import reachable, topological_order
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Distribution,
    Expression,
    Network,
    Operation,
    Ref,
    StepNumber,
    Term,
    Variable,
    case_refs,
    case_terms,
)
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.unroll import cases_at

_MOST_STATES = 128  # of the HMM; beyond this, gaps and forecasts would take too much memory

Nodes = dict[str, tuple[Case, ...]]


def substituted(network: Network, parameters: Parameters, rows: Rows, wanted: Collection[str] = ()) -> Network:
    """Return an equivalent network without determined lags. It may drop a determined node that is not `wanted`."""
    if not network.dynamic:
        return network
    zeros = frozenset(
        name
        for name, parameter in network.parameters.items()
        if parameter.kind.is_variance and parameter.formula is None
        if not (parameter.indexes or parameter.any_free or parameters[name].any())
    )
    if not zeros:
        return network
    latent = frozenset(
        name
        for name, variable in network.variables.items()
        if name not in rows.columns or (variable.discrete and is_missing(rows.columns[name]).any())
    )
    return _substituted(network, zeros, latent, frozenset(wanted))


@lru_cache(maxsize=8)
def _substituted(network: Network, zeros: frozenset[str], latent: frozenset[str], wanted: frozenset[str]) -> Network:
    """`zeros` are the variances that are fixed at 0, and `latent` are the variables that some row lacks."""
    states = {name for name in latent if network.variables[name].discrete}
    nodes = dict(network.nodes)
    determined: list[str] = []
    switching = set(states)  # the states, and the determined nodes that depend on them
    while states and (found := _next_determined(network, nodes, zeros, latent - states, determined)):
        name, changed = found
        determined.append(name)
        if any(ref.name in switching for cases in changed.values() for case in cases for ref in case_refs(case)):
            switching.add(name)
        nodes |= changed
    if switching.isdisjoint(ref.name for ref in _lagged_reads(nodes, determined)):
        return network
    nodes, variables = _with_lagged_copies(network, nodes, determined)
    refs = [ref for cases in nodes.values() for case in cases for ref in case_refs(case)]
    lags = {name: max((ref.lag for ref in refs if ref.name == name), default=0) for name in states}
    if math.prod(variables[name].size ** lag for name, lag in lags.items()) > _MOST_STATES:
        return network
    unread = set(determined) - wanted - {ref.name for ref in refs}
    try:
        order = [name for name in topological_order(_parents_within_step(nodes)) if name not in unread]
    except CycleError:  # two nodes read each other's fixed steps
        return network
    variables = {name: variable for name, variable in variables.items() if name not in unread}
    return replace(network, variables=variables, nodes={name: nodes[name] for name in order})


def _with_lagged_copies(network: Network, nodes: Nodes, determined: list[str]) -> tuple[Nodes, dict[str, Variable]]:
    """Replace each lag of a determined node by an auxiliary node that recomputes it. Return the nodes and variables."""
    variables = dict(network.variables)
    while reads := _lagged_reads(nodes, determined):  # a copy may read the lags of nodes that were determined before it
        ref = max(reads, key=lambda ref: determined.index(ref.name))
        copy = _copy_name(ref)
        variables[copy] = replace(variables[ref.name], name=copy, hidden=True, auxiliary=True)
        nodes = nodes | {copy: _lagged_copy(nodes[ref.name], ref.lag, reads[ref], network)}
        nodes = {name: tuple(_reading_copy(case, ref) for case in cases) for name, cases in nodes.items()}
    return nodes, variables


def _next_determined(
    network: Network, nodes: Nodes, zeros: frozenset[str], hidden: frozenset[str], determined: Sequence[str]
) -> tuple[str, Nodes] | None:
    """Return one more hidden Gaussian that is determined, with the nodes that say how."""
    unknown, variables = hidden - set(determined), network.variables
    for name, cases in nodes.items():
        distributions = (case.distribution for case in cases)
        noiseless = all(own.role is LINEAR_GAUSSIAN and own.noise.parameter in zeros for own in distributions)
        if name in determined or not (noiseless and variables[name].dynamic):
            continue
        terms = [[t for t in case_terms(case) if t.parent and t.parent.name in unknown] for case in cases]
        parents = {term.parent.name for own in terms for term in own if term.parent}
        if name in hidden and not parents:
            return name, {name: cases}
        if name not in hidden and len(parents) == 1:
            (parent,) = parents
            is_multiple = all(len(own) == 1 and own[0] == Term(own[0].scale or 1, parent=Ref(parent)) for own in terms)
            if is_multiple and _is_reversible(network, nodes, parent, name):
                return parent, _reversed(nodes, parent, name)
    return None


def _is_reversible(network: Network, nodes: Nodes, parent: str, child: str) -> bool:
    """Return whether the parent is a Gaussian series of the child's size, and reversing the arc makes no cycle."""
    variables, parents = network.variables, _parents_within_step(nodes)
    alike = variables[parent].dynamic and variables[parent].size == variables[child].size
    only_path = parent not in reachable(set(parents[child]) - {parent}, parents)
    return alike and only_path and parent not in network.non_gaussian


def _reversed(nodes: Nodes, parent: str, child: str) -> Nodes:
    """From child = rest + s·parent, make child ~ N(rest + s·mean, s²·noise) and parent = (child - rest) / s."""

    def parts(case: Case) -> tuple[float, list[Term]]:
        terms = case_terms(case)
        return next(t.scale for t in terms if t.parent == Ref(parent)), [t for t in terms if t.parent != Ref(parent)]

    def noisy(first: Case, second: Case, steps: range | None) -> Case:
        (scale, rest), noise = parts(first), second.distribution.noise
        mean = (*rest, *_scaled(case_terms(second), scale))
        gaussian = Distribution.gaussian(mean, replace(noise, scale=noise.scale * scale**2))
        return Case(gaussian, first.guard + second.guard, steps, first.span)

    def solved(case: Case) -> Case:
        scale, rest = parts(case)
        mean = (Term(1 / scale, parent=Ref(child)), *_scaled(rest, -1 / scale))
        return replace(case, distribution=Distribution.gaussian(mean, case.distribution.noise))

    cases = [
        noisy(first, second, steps)
        for step, steps in _epochs([*nodes[child], *nodes[parent]], 1)
        for first, second in product(cases_at(nodes[child], step), cases_at(nodes[parent], step))
    ]
    return {child: tuple(cases), parent: tuple(map(solved, nodes[child]))}


def _lagged_reads(nodes: Nodes, names: Collection[str]) -> dict[Ref, int]:
    """Return the lags at which these nodes are read, each with the first step that reads it."""
    reads: dict[Ref, int] = {}
    for cases in nodes.values():
        for step, _ in _epochs(cases, 1):
            for term in (term for case in cases_at(cases, step) for term in case_terms(case)):
                if term.parent and term.parent.lag and term.parent.name in names:
                    ref = Ref(term.parent.name, term.parent.lag)
                    reads[ref] = min(step, reads.get(ref, step))
    return reads


def _lagged_copy(cases: Sequence[Case], lag: int, first: int, network: Network) -> tuple[Case, ...]:
    """Return the cases of a node that, from step `first`, equals a noiseless node `lag` steps earlier."""

    def earlier(ref: Ref) -> Ref:
        return replace(ref, lag=ref.lag + lag) if network.variables[ref.name].dynamic and ref.step is None else ref

    def earlier_input(factor: Expression) -> Expression:
        if isinstance(factor, Operation):
            return replace(factor, operands=tuple(map(earlier_input, factor.operands)))
        if isinstance(factor, StepNumber):
            return Operation("-", (factor, float(lag)))
        return earlier(factor) if isinstance(factor, Ref) else factor

    def earlier_term(term: Term) -> Term:
        parent, factor = term.parent and earlier(term.parent), term.factor and earlier_input(term.factor)
        return replace(term, indexes=tuple(map(earlier, term.indexes)), parent=parent, factor=factor)

    zero = Argument(cases[0].distribution.noise.parameter)
    copies = [
        Case(
            Distribution.gaussian(tuple(map(earlier_term, case_terms(case))), zero),
            tuple(replace(condition, ref=earlier(condition.ref)) for condition in case.guard),
            steps and range(steps.start + lag, steps.stop + lag),
            case.span,
        )
        for step, steps in _epochs(cases, first - lag)
        for case in cases_at(cases, step)
    ]
    return (Case(Distribution.gaussian((), zero), steps=range(1, first)), *copies)


def _reading_copy(case: Case, lagged: Ref) -> Case:
    def redirected(term: Term) -> Term:
        if term.parent and replace(term.parent, component=None) == lagged:
            return replace(term, parent=Ref(_copy_name(lagged), component=term.parent.component))
        return term

    return replace(case, distribution=case.distribution.map_terms(redirected))


def _copy_name(ref: Ref) -> str:
    return f"{ref.name}[t-{ref.lag}]"


def _epochs(cases: Sequence[Case], first: int) -> Iterator[tuple[int, range | None]]:
    """Yield the first step and the range of each stretch in which the same cases apply. The last has no end."""
    edges = {edge for case in cases if case.steps for edge in (case.steps.start, case.steps.stop) if edge > first}
    starts = sorted({first, *edges})
    yield from ((start, range(start, stop)) for start, stop in pairwise(starts))
    yield starts[-1], None


def _scaled(terms: Sequence[Term], scale: float) -> Iterator[Term]:
    return (replace(term, scale=scale * term.scale) for term in terms)


def _parents_within_step(nodes: Nodes) -> Mapping[str, list[str]]:
    reads = {
        name: {ref.name for case in cases for ref in case_refs(case) if not ref.lag} for name, cases in nodes.items()
    }
    return {name: sorted(own & nodes.keys() - {name}) for name, own in reads.items()}
