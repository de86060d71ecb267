"""A question as the sampler sees it: the network that matters, its generated model, and the evidence."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.evaluation import Choose, numpy_model
from bndsl_compiler.sampling.evidence import sorted_evidence
from bndsl_compiler.sampling.tails import intersection


@dataclass(frozen=True, eq=False)
class QueryProblem:
    network: Network  # the targets, the evidence and their ancestors; what `do` sets is an input
    parameters: Parameters
    names: tuple[str, ...]  # of the variables asked about
    observed: Mapping[str, Any]  # of nodes and inputs: a state, or every component, with NaN for those not observed
    likelihoods: Mapping[str, Floats]  # the soft evidence
    ranges: Mapping[str, Mapping[int, Range]]  # the evidence that components lie in ranges
    # A component and a number. Their squared difference weighs the draws as evidence would, to find a variance.
    centres: Mapping[str, tuple[int, float]] = field(default_factory=dict)

    @cached_property
    def run(self) -> Callable[[Choose], None]:
        """Runs the generated model once, with each site's values chosen by the argument."""
        inputs = {name: self.shaped(name, v) for name, v in self.observed.items() if name not in self.network.nodes}
        return numpy_model(self.network, self.parameters, inputs)

    @cached_property
    def free(self) -> dict[str, int]:
        """The nodes that are not wholly observed, in topological order, with their numbers of states or components."""
        unknown = (name for name in self.network.nodes if np.isnan(self.observed.get(name, np.nan)).any())
        return {name: self.network.variables[name].size for name in unknown}

    @cached_property
    def gaussians(self) -> dict[str, int]:
        """The Gaussian nodes, in topological order, with their numbers of components."""
        variables = (self.network.variables[name] for name in self.network.nodes)
        return {v.name: v.size for v in variables if not v.discrete and v.name not in self.network.non_gaussian}

    @cached_property
    def likelihood_nodes(self) -> set[str]:
        """The nodes that are neither tables nor linear Gaussian."""
        nodes = self.network.nodes.items()
        return {name for name, cases in nodes if any(case.distribution.role is LIKELIHOOD for case in cases)}

    def is_discrete(self, name: str) -> bool:
        return self.network.variables[name].discrete

    def upstream(self, names: Iterable[str] = ()) -> set[str]:
        """Return the nodes among the evidence, these variables and the ancestors of both."""
        evidence = [*self.observed, *self.likelihoods, *self.ranges, *self.centres]
        return ancestors(self.network, [*evidence, *names]) & self.network.nodes.keys()

    def with_states(self, states: Mapping[str, int | list[int]]) -> QueryProblem:
        """Add the evidence that these variables have these states, or one of them, in a form that leaves them free."""
        marked = {name: 1.0 * np.isin(range(self.network.variables[name].size), own) for name, own in states.items()}
        more = {name: weights * self.likelihoods.get(name, 1.0) for name, weights in marked.items()}
        return replace(self, likelihoods={**self.likelihoods, **more})

    def with_range(self, name: str, component: int, bounds: Range) -> QueryProblem:
        own = self.ranges.get(name, {})
        both = intersection(bounds, own.get(component, Range()))
        return replace(self, ranges={**self.ranges, name: {**own, component: both}})

    def configurations(self, names: Sequence[str]) -> dict[str, Ints]:
        """Return a column of states for each of these free variables, with a row for each combination."""
        shape = [self.free[name] for name in names]
        return dict(zip(names, np.indices(shape).reshape(len(shape), math.prod(shape)), strict=True))

    def clamped(self, name: str, values: Any) -> Any:
        """Put the observed components into values of shape (..., components)."""
        observed = self.observed.get(name)
        return values if observed is None else np.where(np.isnan(observed), values, observed)

    def shaped(self, name: str, values: Any) -> Any:
        """Drop a scalar's axis of components, which the generated model does not have."""
        variable = self.network.variables[name]
        return values if variable.discrete or variable.components else values[..., 0]

    def unshaped(self, name: str, values: Any) -> Any:
        """Give a numeric site's values a last axis of components."""
        return np.asarray(values) if self.network.variables[name].components else np.asarray(values)[..., None]

    def fixed(self, name: str) -> Any:
        """Return a site's observed value, or else a placeholder, for a site whose descendants do not matter."""
        variable = self.network.variables[name]
        if name not in self.free:
            return self.shaped(name, self.observed[name])
        if variable.discrete:
            return np.zeros((), int)
        return self.shaped(name, self.clamped(name, np.zeros(variable.size)))


def prepare_query(network: Network, parameters: Parameters, question: Question) -> QueryProblem:
    network, observed, likelihoods, ranges = sorted_evidence(network, question.evidence)
    names = tuple(dict.fromkeys(target.name for target in question.targets))
    relevant = _subnetwork(network, ancestors(network, [*names, *observed, *likelihoods, *ranges]))
    return QueryProblem(relevant, parameters, names, observed, likelihoods, ranges)


def _subnetwork(network: Network, kept: set[str]) -> Network:
    variables = {name: variable for name, variable in network.variables.items() if name in kept}
    nodes = {name: cases for name, cases in network.nodes.items() if name in kept}
    read = (name for cases in nodes.values() for case in cases for name in case_parameters(case))
    used = with_sources(network.parameters, read)
    return Network(variables, nodes, {name: p for name, p in network.parameters.items() if name in used})
