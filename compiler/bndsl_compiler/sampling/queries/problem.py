"""A question as the sampler sees it: the network that matters, its generated model, and the evidence."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Likelihood, Observation, Question, intervened
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.sampling.evaluation import Choose, numpy_model


@dataclass(frozen=True, eq=False)
class QueryProblem:
    network: Network  # the targets, the evidence and their ancestors; what `do` sets is an input
    parameters: Parameters
    names: tuple[str, ...]  # of the variables asked about
    observed: Mapping[str, Any]  # of nodes and inputs: a state, or every component, with NaN for those not observed
    likelihoods: Mapping[str, Floats]  # the soft evidence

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
        """The softmax nodes and the counts."""
        nodes = self.network.nodes.items()
        return {name for name, cases in nodes if any(case.distribution.role is LIKELIHOOD for case in cases)}

    def is_discrete(self, name: str) -> bool:
        return self.network.variables[name].discrete

    def upstream(self, names: Iterable[str] = ()) -> set[str]:
        """Return the nodes among the evidence, these variables and the ancestors of both."""
        return ancestors(self.network, [*self.observed, *self.likelihoods, *names]) & self.network.nodes.keys()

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
    observed: dict[str, Any] = {}
    likelihoods: dict[str, Floats] = {}
    for item in question.evidence:
        if isinstance(item, Likelihood):
            likelihoods[item.name] = likelihoods.get(item.name, 1.0) * np.array(item.weights, float)
        elif isinstance(item, Observation) and isinstance(item.value, tuple):
            observed[item.name] = np.fmin(observed.get(item.name, np.nan), item.value)
        else:
            observed[item.name] = np.asarray(item.value)
    network = intervene(network, intervened(question.evidence) | (network.open_decisions & observed.keys()))
    names = tuple(dict.fromkeys(target.name for target in question.targets))
    relevant = _subnetwork(network, ancestors(network, [*names, *observed, *likelihoods]))
    return QueryProblem(relevant, parameters, names, observed, likelihoods)


def _subnetwork(network: Network, kept: set[str]) -> Network:
    variables = {name: variable for name, variable in network.variables.items() if name in kept}
    nodes = {name: cases for name, cases in network.nodes.items() if name in kept}
    used = {name for cases in nodes.values() for case in cases for name in case_parameters(case)}
    return Network(variables, nodes, {name: p for name, p in network.parameters.items() if name in used})
