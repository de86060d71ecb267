"""The log density of one factor in one row, evaluated by the NumPyro model that is generated for its nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Case, Network, Role, case_parameters
from bndsl_compiler.ir.parameters import Parameter, Parameters, Regularizer
from bndsl_compiler.sampling.densities import log_density, log_state_probability
from bndsl_compiler.sampling.gaussians import TOLERANCE, NoisePosterior, assign, condition, from_noise
from bndsl_compiler.sampling.loading import model_function
from bndsl_compiler.sampling.matrices import is_definite
from bndsl_compiler.sampling.penalties import row_penalty
from bndsl_compiler.sampling.static.factorisation import FactorSpec
from bndsl_compiler.sampling.static.integrands import log_marginal
from bndsl_compiler.sampling.summands import GRID_SHIFT, IMPOSSIBLE, POINT_MASS, Arrays

_NEARLY_SINGULAR = 1e-10


class FactorRow(NamedTuple):
    values: Arrays  # of the factor's nodes and parents
    is_observed: Arrays  # the mask of each Gaussian node that some row observes
    has_evidence: Arrays  # for each penalised node, whether its penalty counts


@dataclass(frozen=True, eq=False)
class LogFactor:
    """A factor's log density, with its missing numbers integrated out. It holds no values."""

    spec: FactorSpec
    local: Network
    may_be_deterministic: bool

    @staticmethod
    def of(network: Network, parameters: Parameters, spec: FactorSpec) -> LogFactor:
        local = subnetwork(network, spec.nodes, spec.parents)
        cases = (case for cases in local.nodes.values() for case in cases)
        return LogFactor(spec, local, any(_may_be_deterministic(local, case, parameters) for case in cases))

    def __call__(self, values: Arrays, penalties: Arrays, row: FactorRow) -> Array:
        local, nodes, parents = self.local, self.spec.nodes, self.spec.parents
        model = model_function(local)

        def run(choose: Callable[[str, Any], Array], cells: Arrays = row.values) -> None:
            inputs = {name: _as_input(local, name, cells[name]) for name in parents}
            with assign(choose):
                model(inputs, {name: values[name] for name in local.parameters})

        penalty = sum(
            row.has_evidence[name] * row_penalty(local.nodes[name], penalties, lambda ref: row.values[ref.name])
            for name in nodes
            if name in row.has_evidence
        )
        if self.spec.integrated:
            return log_marginal(local, self.spec, run, row.values, row.is_observed, values[GRID_SHIFT]) - penalty
        if local.variables[nodes[0]].discrete:
            return _log_prob(run, row)
        if nodes[0] in local.non_gaussian:
            return _log_numeric(run, row)
        continuous = [name for name in parents if not local.variables[name].discrete]
        terms = _parent_terms(run, row, continuous) if continuous and self.may_be_deterministic else {}
        if len(nodes) == 1 and not local.variables[nodes[0]].components:
            return _log_normal(run, row, terms) - penalty
        if not (self.spec.has_latent or self.may_be_deterministic):
            return _log_multivariate_normal(run, row) - penalty
        return _log_density(local, run, row, terms) - penalty


def subnetwork(network: Network, nodes: Sequence[str], parents: Sequence[str]) -> Network:
    """Return the subnetwork of these nodes, with their parents as inputs.

    It keeps only the structure, so that compiled code serves any values: a literal becomes a parameter.
    """
    lines = {name: network.nodes[name] for name in nodes}
    inputs = {name: replace(network.variables[name], role=Role.INPUT, hidden=False) for name in parents}
    used = (name for cases in lines.values() for case in cases for name in case_parameters(case))
    return Network(inputs | {name: network.variables[name] for name in nodes}, lines, bare_parameters(network, used))


def bare_parameters(network: Network, names: Iterable[str]) -> dict[str, Parameter]:
    """Return the structure of these parameters, and of those from which they are derived."""
    needed = with_sources(network.parameters, names)
    return {name: _bare(parameter) for name, parameter in network.parameters.items() if name in needed}


def _bare(parameter: Parameter) -> Parameter:
    regularizer = parameter.regularizer and Regularizer()
    return replace(parameter.without_prior(), literal=False, regularizer=regularizer)


def _as_input(network: Network, name: str, value: Array) -> Array:
    return value if network.variables[name].components else value.reshape(())


def _log_prob(run: Callable[..., None], row: FactorRow) -> Array:
    terms = []

    def choose(name: str, distribution: Any) -> Array:
        terms.append(log_state_probability(distribution, row.values[name]))
        return row.values[name]

    run(choose)
    return terms[0]


def _log_numeric(run: Callable[..., None], row: FactorRow) -> Array:
    terms = []

    def choose(name: str, distribution: Any) -> Array:
        if name in row.is_observed:
            terms.append(jnp.where(row.is_observed[name][0], log_density(distribution, row.values[name][0]), 0))
        return row.values[name][0]

    run(choose)
    return sum(terms, jnp.zeros(()))


def _may_be_deterministic(network: Network, case: Case, parameters: Parameters) -> bool:
    if case.distribution.role is not LINEAR_GAUSSIAN:  # a Gaussian beside another family may be a point mass
        return case.distribution.family == "Normal"
    if not (noise := case.distribution.noise).parameter:
        return True
    values = np.nan_to_num(parameters[noise.parameter])
    is_matrix = len(network.parameters[noise.parameter].own_axes) == 2
    return noise.factor is not None or not (is_definite(values, _NEARLY_SINGULAR) if is_matrix else values).all()


def _parent_terms(run: Callable[..., None], row: FactorRow, parents: Sequence[str]) -> Arrays:
    """Return, for each node, the sum of the absolute terms that these parents add to its mean in this row."""

    def means(cells: Arrays) -> dict[str, Array]:
        results = {}

        def choose(name: str, distribution: Any) -> Array:
            results[name] = jnp.atleast_1d(distribution.loc)
            return distribution.loc

        run(choose, {**row.values, **cells})
        return results

    cells = {name: jnp.asarray(row.values[name], float) for name in parents}
    jacobian = jax.lax.stop_gradient(jax.jacfwd(means)(cells))
    return {
        name: sum(jnp.nan_to_num(abs(own[parent] * cells[parent]), posinf=0).sum(-1) for parent in parents)
        for name, own in jacobian.items()
    }


def _log_normal(run: Callable[..., None], row: FactorRow, parent_terms: Arrays) -> Array:
    """Return the log density of one scalar Gaussian, which needs no marginalisation and so compiles much faster."""
    terms = []

    def choose(name: str, distribution: Any) -> Array:
        value, noisy = row.values[name][0], distribution.scale != 0
        if name in row.is_observed:
            density = dist.Normal(distribution.loc, jnp.where(noisy, distribution.scale, 1)).log_prob(value)
            size = abs(value) + abs(distribution.loc) + jnp.sum(parent_terms.get(name, 0.0))
            hit = abs(value - distribution.loc) <= TOLERANCE * size
            terms.append(row.is_observed[name][0] * jnp.where(noisy, density, jnp.where(hit, POINT_MASS, IMPOSSIBLE)))
        return value

    run(choose)
    return sum(terms, jnp.zeros(()))


def _log_multivariate_normal(run: Callable[..., None], row: FactorRow) -> Array:
    """Return the log density of one vector that is observed in full or not at all. This too compiles much faster."""
    terms = []

    def choose(name: str, distribution: Any) -> Array:
        terms.append(jnp.where(row.is_observed[name][0], distribution.log_prob(row.values[name]), 0))
        return row.values[name]

    run(choose)
    return terms[0]


def _log_density(local: Network, run: Callable[..., None], row: FactorRow, parent_terms: Arrays) -> Array:
    """Return the log density of the observed components of jointly Gaussian nodes."""
    ends = dict(zip(local.nodes, np.cumsum([local.variables[name].size for name in local.nodes]), strict=True))
    indices = {name: np.arange(end - local.variables[name].size, end) for name, end in ends.items()}
    observed = [name for name in local.nodes if name in row.is_observed]
    if not observed:
        return jnp.zeros(())

    def outcomes(noise: Array) -> tuple[Array, Array]:
        results = {}

        def choose(name: str, distribution: Any) -> Array:
            results[name] = from_noise(distribution, noise[indices[name][0] : ends[name]])
            return results[name]

        run(choose)
        stacked = jnp.hstack([results[name] for name in observed])
        return stacked, stacked  # the first is differentiated, and the second is returned as it is

    jacobian, means = jax.jacfwd(outcomes, has_aux=True)(jnp.zeros(max(ends.values())))
    own = jnp.stack([jacobian[k, place] for k, place in enumerate(np.concatenate([indices[n] for n in observed]))])
    values = jnp.hstack([row.values[name] for name in observed])
    is_observed = jnp.hstack([row.is_observed[name] for name in observed])
    terms = abs(means) + jnp.hstack([parent_terms[name] for name in observed]) if parent_terms else None
    posterior = condition(*jax.lax.stop_gradient((means, jacobian, own, values, is_observed, None, terms)))
    total = posterior.log_density + _first_order_change(means, jacobian, posterior)
    return jnp.where(posterior.misses > 0, IMPOSSIBLE, total + POINT_MASS * (is_observed.sum() - posterior.densities))


def _first_order_change(means: Array, jacobian: Array, posterior: NoisePosterior) -> Array:
    """Return 0, with the gradient of the log density. Differentiating the conditioning itself takes far longer.

    For the rows J that have a density, let P = (J Jᵀ)⁻¹ J, and let u be the posterior mean of the noise. The gradient
    is P u for the means, and P u uᵀ - P for J.
    """
    basis, noise = posterior.basis, posterior.mean
    has_density = (basis != 0).any(axis=1, keepdims=True)
    cov_sqrt = jnp.where(has_density, jax.lax.stop_gradient(jacobian) @ basis.T, np.eye(len(basis)))
    inverse = solve_triangular(cov_sqrt, basis, trans="T", lower=True)
    linear = (inverse @ noise) @ (means + jacobian @ noise) - (inverse * jacobian).sum()
    return linear - jax.lax.stop_gradient(linear)
