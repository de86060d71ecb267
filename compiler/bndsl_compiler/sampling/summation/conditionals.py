"""Reads each node's conditional distribution from the NumPyro model that is generated for that node alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.network import Network, Role, Term, Utility, case_refs, expression_parameters, term_refs
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.densities import log_density
from bndsl_compiler.sampling.evaluation import Choose, numpy_model
from bndsl_compiler.sampling.executables import compiled
from bndsl_compiler.sampling.gaussians import assign
from bndsl_compiler.sampling.loading import model_function
from bndsl_compiler.sampling.static.factors import bare_parameters, subnetwork
from bndsl_compiler.sampling.summands import Arrays
from bndsl_compiler.sampling.summation.elimination import Scope
from bndsl_compiler.sampling.summation.renaming import numbered
from bndsl_compiler.sampling.tails import mean_of, probability_of, variance_of
from bndsl_compiler.sampling.unchecked import Unchecked

# Known values by variable: states (rows,), or components (rows, size) with NaN for the unknown. `rows` may be 1.
Known = Mapping[str, Any]

_STEP = 2.0**200  # so long that a linear function's offset is lost beside it, and a difference gives the exact slope


class NoClosedForm(Unchecked):
    """The question has no exact answer in any engine. The message gives the reason."""


class NeedsIntegral(NoClosedForm):
    """The question has an answer, but only as an integral over unknown numbers."""


@dataclass(frozen=True)
class Site:
    """A node or a utility, in a network of its own whose inputs are its parents."""

    network: Network
    name: str
    scope: Scope  # the discrete parents that are not known
    linear: tuple[str, ...]  # the numeric parents of a Gaussian or a utility, other than inputs
    tails: tuple[Range, ...] = ()  # of a number that is not Gaussian


@dataclass(frozen=True, eq=False)
class Conditional:
    """A site, and the values of its parents at which it is evaluated."""

    site: Site
    cells: dict[str, Any]  # by parent, broadcasting to (1 + slopes, rows, combinations of the scope, *components)
    value: Floats  # (rows,): of an observed number that is not Gaussian

    @classmethod
    def of_node(cls, network: Network, name: str, known: Known, tails: Sequence[Range] = ()) -> Conditional:
        cases, variable = network.nodes[name], network.variables[name]
        local = subnetwork(network, [name], network.parents[name])
        gaussian = not variable.discrete and name not in network.non_gaussian
        site = _site(network, local, name, known, gaussian)
        for ref in (ref for case in cases for ref in case_refs(case)):
            if ref.name not in (*site.scope, *site.linear) and not is_known(known, ref.name, ref.component):
                raise NeedsIntegral(f"`{variable.written_name}` has no closed form unless `{ref.name}` is given")
        value = known[name][:, 0] if name in network.non_gaussian and name in known else np.full(1, np.nan)
        return cls(replace(site, tails=tuple(tails)), _cells(site, known), value)

    @classmethod
    def of_utility(cls, network: Network, name: str, term: Term) -> Conditional:
        local = subnetwork(network, [], [ref.name for ref in term_refs(term)])
        declared = bare_parameters(network, filter(None, [term.coefficient, *expression_parameters(term.factor)]))
        local = replace(local, parameters=declared, utilities=(Utility(name, (term,)),))
        site = _site(network, local, name, {}, True)
        return cls(site, _cells(site, {}), np.zeros(1))

    def read(self, parameters: Parameters) -> list[Floats]:
        """Return the arrays that define the distribution. Each has the leading axes (rows, *scope).

        A discrete node has its probabilities. A Gaussian has its offset, its weights on the components of the linear
        parents, and a square root of its covariance; a utility has the first two. Any other number has the log
        density of its value, its mean, the probability of each range, and its variance.
        """
        site, values = self.site, self._values(parameters)
        if any(case.distribution.role is LIKELIHOOD for case in site.network.nodes.get(site.name, ())):
            return self._run(_traced, values)
        return _arrays(site, numpy_model(site.network, values, self.cells), self.cells, self.value, np)

    def pull_back(self, parameters: Parameters, gradients: list[Floats]) -> dict[str, Floats]:
        """Turn gradients in the arrays of `read` into gradients in the parameters, by automatic differentiation."""
        values = self._values(parameters)
        return dict(zip(values, self._run(_pulled_back, values, gradients), strict=True))

    def _values(self, parameters: Parameters) -> dict[str, Floats]:
        return {name: np.asarray(parameters[name], float) for name in self.site.network.parameters}

    def _run(self, function: Callable[..., list[Any]], values: Arrays, *rest: Any) -> list[Floats]:
        """Call `function(site, values, cells, value, *rest)`, compiled once for all sites of this form."""
        site = self.site
        network, names = numbered(site.network)
        scope, linear = (tuple(names[name] for name in own) for own in (site.scope, site.linear))
        renamed = ({names[name]: array for name, array in own.items()} for own in (values, self.cells))
        numbered_site = Site(network, names[site.name], scope, linear, site.tails)
        return compiled(function, numbered_site)(*renamed, self.value, *rest)


def perturbed(array: Floats, rng: np.random.Generator | None) -> Floats:
    """Change the last digits at random. The change in a result then measures its rounding error."""
    return array * (1 + rng.uniform(-1e-13, 1e-13, array.shape)) if rng else array


def is_known(known: Known, name: str, component: int | None = None) -> bool:
    return name in known and not np.isnan(known[name] if component is None else known[name][:, component]).any()


def _site(network: Network, local: Network, name: str, known: Known, is_linear: bool) -> Site:
    parents = [network.variables[parent] for parent in local.variables if parent != name]
    if missing := [v.name for v in parents if v.role is Role.INPUT and v.name not in known]:
        raise NoClosedForm(f"nothing gives the input `{missing[0]}`")
    scope = tuple(v.name for v in parents if v.discrete and v.name not in known)
    linear = tuple(v.name for v in parents if is_linear and not v.discrete and v.role is not Role.INPUT)
    return Site(local, name, scope, linear)


def _cells(site: Site, known: Known) -> dict[str, Any]:
    variables = site.network.variables
    sizes = [variables[name].size for name in site.scope]
    grid = np.indices(sizes).reshape(len(sizes), 1, 1, math.prod(sizes))
    cells: dict[str, Any] = dict(zip(site.scope, grid, strict=True))
    slopes = sum(variables[name].size for name in site.linear)
    start = 0
    steps = _STEP * np.eye(1 + slopes, slopes, -1)[:, None, None]
    for name, variable in variables.items():
        if name in site.linear:
            cells[name] = steps[..., start : start + variable.size]
            start += variable.size
        elif name not in (site.name, *site.scope):
            cells[name] = np.nan_to_num(known[name])[None, :, None]
        if name in cells and not variable.discrete and not variable.components:
            cells[name] = cells[name][..., 0]
    return cells


def _traced(site: Site, values: Arrays, cells: Arrays, value: Any) -> list[Any]:
    """Run the model under JAX, which gradients and the methods of some distributions need."""
    model = model_function(site.network)
    return _arrays(site, lambda choose: assign(choose)(model)(cells, values), cells, value, jax.numpy)


def _arrays(site: Site, run: Callable[[Choose], None], cells: Arrays, value: Any, xp: Any) -> list[Any]:
    """Run the model, and arrange what it gives. `xp` is the array library that it runs on."""
    variables, found = site.network.variables, []

    def keep(name: str, distribution: Any) -> Any:
        found.append(distribution)
        return 0

    trace = handlers.trace(run).get_trace(keep)
    batch = np.broadcast_shapes((1, 1, 1), *(np.shape(cell)[:3] for cell in cells.values()))
    shape = (batch[1], *(variables[name].size for name in site.scope))

    def spread(array: Any, own: tuple[int, ...] = (), runs: int = 1) -> Any:
        full = xp.broadcast_to(array, (runs, *batch[1:], *own))
        return full.reshape(runs, *shape, *own)

    def affine(means: Any, size: int) -> list[Any]:
        means = spread(means, (size,), batch[0])
        return [means[0], ((means[1:] - means[0]) / _STEP).transpose(*range(1, means.ndim), 0)]

    if not found:
        return affine(trace[site.name]["value"][..., None], 1)
    [distribution] = found
    variable = variables[site.name]
    if variable.discrete:
        return [spread(distribution.probs, (variable.size,))[0]]
    if site.name in site.network.non_gaussian:
        batch = np.broadcast_shapes(batch, (len(value), 1))
        shape = (batch[1], *shape[1:])
        logs = log_density(distribution, xp.nan_to_num(value[:, None], nan=0.5 * (not variable.is_count)))
        tails = [probability_of(distribution, tail) for tail in site.tails]
        parts = [logs, mean_of(distribution), *tails, jax.lax.stop_gradient(variance_of(distribution))]
        return [spread(part)[0] for part in parts]
    size = variable.size
    mean = distribution.loc if variable.components else xp.expand_dims(distribution.loc, -1)
    root = distribution.scale_tril if variable.components else xp.expand_dims(distribution.scale, (-2, -1))
    return [*affine(mean, size), spread(root[:1] if root.ndim == 5 else root, (size, size))[0]]


def _pulled_back(site: Site, values: Arrays, cells: Arrays, value: Any, gradients: list[Any]) -> list[Any]:
    [found] = jax.vjp(lambda own: _traced(site, own, cells, value), values)[1](gradients)
    return [found[name] for name in site.network.parameters]
