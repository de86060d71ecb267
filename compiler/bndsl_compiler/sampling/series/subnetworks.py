"""Splits a dynamic network into independent subnetworks, and finds the interface that each carries between steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.distributions import LIKELIHOOD, LINEAR_GAUSSIAN, UNDECIDED
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Case, Network, Ref, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Ints, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.generator.bodies import carried
from bndsl_compiler.sampling.static.factorisation import linked_groups, observed_mask
from bndsl_compiler.sampling.static.factors import subnetwork
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_NODES = 60  # compiling takes time in proportion
_MOST_ROW_WORK = 4e6
_MOST_HISTORIES = 2**30
_MOST_REMEMBERED = 256  # combinations of past states, kept because they determine a hidden Gaussian
_PARTICLES = 4096  # a power of two
_STEP_WORK = 60  # the overhead of one loop iteration, in array elements


class TimedVariable(NamedTuple):
    """A variable as one time step refers to it: at the current step, at a lag, or at a numbered step."""

    name: str
    lag: int = 0
    step: int = 0

    @property
    def source(self) -> TimedVariable:
        """Return the previous step's name for the same value."""
        return self._replace(lag=max(0, self.lag - 1))


@dataclass(frozen=True, eq=False)
class Subnetwork:
    """A set of nodes that are coupled by hidden or missing values.

    A belief has `histories` weighted Gaussians for each combination of the interface's discrete states. A *branch* is
    one of those Gaussians together with a combination of the step's choices.
    """

    network: Network  # its nodes, with their other parents as inputs
    states: tuple[TimedVariable, ...]  # the discrete interface: latent values that a step receives from the one before
    continuous: tuple[TimedVariable, ...]  # the continuous interface
    choices: tuple[TimedVariable, ...]  # the step's own latent discrete values, except those that nothing reads
    observed: tuple[str, ...]  # the Gaussian nodes that some row observes
    switching: bool  # whether Gaussians that cross steps depend on the choices
    determined_by: Mapping[str, str] = field(default_factory=dict)  # for a latent Gaussian, its noiseless child
    histories: int = 1
    resamples: bool = False  # whether there are fewer histories than exact inference needs
    latent: frozenset[str] = frozenset()  # of one that is `simulated`: the nodes that some row does not observe

    @property
    def simulated(self) -> bool:
        """Whether it has no closed form, so that its histories are particles, which draw every hidden value."""
        return bool(self.latent)

    def sizes(self, timed_variables: Iterable[TimedVariable]) -> list[int]:
        return [self.network.variables[timed.name].size for timed in timed_variables]

    @cached_property
    def dropped(self) -> tuple[TimedVariable, ...]:
        """Return the discrete values that no later step reads."""
        outgoing = {timed.source for timed in self.states}
        return tuple(timed for timed in (*self.states, *self.choices) if timed not in outgoing)

    @property
    def numeric(self) -> list[str]:
        return [name for name in self.network.nodes if not self.network.variables[name].discrete]

    @property
    def particles(self) -> int:
        return self.histories * (1 if self.simulated else math.prod(self.sizes(self.states)))

    @property
    def branches(self) -> int:
        return self.particles * math.prod(self.sizes(self.choices))

    @property
    def work(self) -> int:
        """Estimate the number of array elements that one row processes."""
        if self.simulated:
            return self.histories * sum(self.sizes(map(TimedVariable, self.network.nodes)))
        kept, measured = sum(self.sizes(self.continuous)), sum(self.sizes(map(TimedVariable, self.observed)))
        noise = kept + sum(self.sizes(map(TimedVariable, self.numeric)))
        iterations = 1 if self.states else 0
        if kept:
            iterations = 1 + measured + kept
        return _STEP_WORK * iterations + self.branches * (len(self.network.nodes) + noise * (measured + kept) ** 2)


def plan_subnetworks(
    network: Network, parameters: Parameters, rows: Rows, wanted: Collection[str] = (), *, simulate: bool = False
) -> list[Subnetwork]:
    """Return the independent subnetworks, each with enough histories to be exact. Barren nodes are left out.

    If one has no closed form, it is `simulated`, provided that the caller allows that.
    """
    is_observed = {
        name: observed_mask(network, rows, name)
        for name, cases in network.nodes.items()
        if cases[0].distribution.role is not UNDECIDED
    }
    relevant = ancestors(
        network, [*wanted, *rows.likelihoods, *(name for name in is_observed if is_observed[name].any())]
    )
    nodes = [name for name in is_observed if name in relevant]
    if len(nodes) > _MOST_NODES:
        raise Unchecked(f"NumPyro would take too long to compile {len(nodes):,} nodes (the limit is {_MOST_NODES})")
    latent = {name for name in nodes if not is_observed[name].all()}
    numbers = {name for name in latent if not network.variables[name].discrete}
    nonlinear = {n for n in nodes if any(case.distribution.role is LIKELIHOOD for case in network.nodes[n])}
    hard = {n: p for n in nodes for p in network.parents[n] if p in numbers and not nonlinear.isdisjoint((n, p))}
    if hard and not simulate:
        name, parent = next(iter(hard.items()))
        raise Unchecked(f"NumPyro cannot integrate the missing values of `{parent}` out of `{name}`")
    groups = linked_groups({name: latent & {name, *network.parents[name]} for name in nodes})
    simulated = [_simulated(network, rows, group, latent) for group in groups if not hard.keys().isdisjoint(group)]
    latent -= network.non_gaussian.keys()
    subnets = [_subnetwork(network, rows, g, latent.intersection(g)) for g in groups if hard.keys().isdisjoint(g)]
    subnets = [_with_determined(subnet, parameters, latent) if subnet.switching else subnet for subnet in subnets]
    if widest := [subnet.branches for subnet in subnets if subnet.work > _MOST_ROW_WORK]:
        cause = f"{max(widest):,} combinations of states" if max(widest) > 1 else "so many continuous hidden variables"
        raise Unchecked(f"NumPyro would take too long over {cause} at each step")
    return [*(replace(subnet, histories=_histories(subnet, rows)) for subnet in subnets), *simulated]


def carry_variables(network: Network) -> list[list[TimedVariable]]:
    """Return the variables that each array in the carry of the generated `scan` holds."""
    lags, numbered = carried(network)
    past = [[TimedVariable(name, lag) for lag in range(1, most + 1)] for name, most in lags.items()]
    return past + [[TimedVariable(name, step=step)] for name, step in numbered]


def step_numbers(rows: Rows) -> Ints:
    bounds = rows.sequence_bounds
    return np.arange(1, rows.count + 1) - np.repeat(bounds[:-1], np.diff(bounds))


def source_rows(timed: TimedVariable, steps: Ints) -> tuple[Ints, Flags]:
    """Return, for each row, the row that holds this variable (clipped to the data) and whether that step has come."""
    here = np.arange(len(steps))
    if timed.step:
        return np.minimum(here - steps + timed.step, len(steps) - 1), steps >= timed.step
    return np.maximum(here - timed.lag, 0), steps > timed.lag


def merging_rows(subnet: Subnetwork, rows: Rows) -> Flags:
    """Flag the rows after which the past matters only through the interface's discrete states."""
    steps = step_numbers(rows)
    open_ended = np.any([_missing(subnet, rows, timed.source, steps) for timed in subnet.continuous], axis=0)
    return ~(open_ended & subnet.switching) | (np.roll(steps, -1) == 1)


def _subnetwork(network: Network, rows: Rows, nodes: list[str], latent: set[str]) -> Subnetwork:
    parents = dict.fromkeys(parent for name in nodes for parent in network.parents[name])
    own, variables = subnetwork(network, nodes, [name for name in parents if name not in nodes]), network.variables
    static = [TimedVariable(name) for name in nodes if not variables[name].dynamic]
    interface = [
        timed
        for timed_variables in (static, *carry_variables(own))
        for timed in timed_variables
        if timed.name in latent
    ]
    discrete = {name for name in latent if variables[name].discrete}
    choices = [n for n in nodes if n in discrete and variables[n].dynamic and (n in parents or n in rows.likelihoods)]
    continuous = tuple(timed for timed in interface if timed.name not in discrete)
    gaussians = [name for name in nodes if not variables[name].discrete and name not in network.non_gaussian]
    uncertain = (name for name in gaussians if (latent - discrete) & {name, *network.parents[name]})
    return Subnetwork(
        network=own,
        states=tuple(timed for timed in interface if timed.name in discrete),
        continuous=continuous,
        choices=tuple(map(TimedVariable, choices)),
        observed=tuple(name for name in gaussians if observed_mask(network, rows, name).any()),
        switching=bool(continuous) and any(set(choices).intersection(network.parents[name]) for name in uncertain),
    )


def _simulated(network: Network, rows: Rows, nodes: list[str], latent: set[str]) -> Subnetwork:
    for name in nodes:
        if ((mask := observed_mask(network, rows, name)).any(axis=0) != mask.all(axis=0)).any():
            raise Unchecked(f"particles cannot be conditioned on a part of the vector `{name}`")
    own = latent.intersection(nodes)
    subnet = _subnetwork(network, rows, nodes, own)
    return replace(subnet, choices=(), switching=True, histories=_PARTICLES, resamples=True, latent=frozenset(own))


def _with_determined(subnet: Subnetwork, parameters: Parameters, latent: set[str]) -> Subnetwork:
    """Add to the interface the past states that, with a noiseless observation, determine its Gaussians.

    In Hamilton's `y[t] ~ N(mu[S[t]] + e[t], 0)`, histories with the same `S[t]` have the same `e[t]`, and can merge.
    """
    network, states = subnet.network, list(subnet.states)
    determined_by = {}
    for name in subnet.observed:
        parents = {_determined_parent(network, parameters, latent, name, case) for case in network.nodes[name]}
        if len(parents) == 1 and (parent := parents.pop()):
            determined_by[parent] = name
    for timed in subnet.continuous:
        cases = network.nodes[determined_by[timed.name]] if timed.name in determined_by else ()
        for ref in (ref for case in cases for ref in case_refs(case)):
            if TimedVariable(ref.name) in subnet.choices and not ref.step:
                states += [TimedVariable(ref.name, lag) for lag in range(1, timed.lag + ref.lag + 1)]
    states = list(dict.fromkeys(states))
    if math.prod(subnet.sizes(states)) > _MOST_REMEMBERED:
        return subnet
    return replace(subnet, states=tuple(states), determined_by=determined_by)


def _determined_parent(network: Network, parameters: Parameters, latent: set[str], name: str, case: Case) -> str | None:
    """Return the one latent Gaussian of this step that a noiseless line reads, if the line can be solved for it."""
    if case.distribution.role is not LINEAR_GAUSSIAN:
        return None
    noise, terms = (
        case.distribution.noise.parameter,
        [t for t in case_terms(case) if t.parent and t.parent.name in latent],
    )
    if not noise or network.parameters[noise].free.any() or np.any(parameters[noise]) or len(terms) != 1:
        return None
    (term,), own = terms, network.variables[name]
    assert term.parent
    parent = network.variables[term.parent.name]
    alike = term.parent == Ref(parent.name) and parent.dynamic and parent.size == own.size
    invertible = not term.coefficient or (own.size == 1 and np.all(parameters[term.coefficient]))
    return parent.name if alike and invertible and term.scale and not term.factor else None


def _histories(subnet: Subnetwork, rows: Rows) -> int:
    """Count the histories needed. Between two merging rows, each latent state that is dropped multiplies them."""
    if not subnet.switching:
        return 1
    steps, merging = step_numbers(rows), merging_rows(subnet, rows)
    growth = np.zeros(rows.count)
    for timed, size in zip(subnet.dropped, subnet.sizes(subnet.dropped), strict=True):
        growth += math.log(size) * _missing(subnet, rows, timed, steps)
    total = growth.cumsum()
    most = (total - np.maximum.accumulate(total * merging)).max()
    return round(math.exp(min(most, math.log(_MOST_HISTORIES))))


def _missing(subnet: Subnetwork, rows: Rows, timed: TimedVariable, steps: Ints) -> Flags:
    indices, reached = source_rows(timed, steps)
    known = observed_mask(subnet.network, rows, timed.name).min(axis=0)
    if timed.name in subnet.determined_by and not timed.step:
        known |= observed_mask(subnet.network, rows, subnet.determined_by[timed.name]).min(axis=0)
    return reached & ~known[indices]
