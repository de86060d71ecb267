"""Marginals for the rows of a grouped table: each one's own, averaged over NumPyro's posterior of its levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from bndsl.data.held_out import unseen
from bndsl.data.known_levels import together
from bndsl.verification.levels import require_same_method
from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import LevelPosterior, Moments, RowMarginals
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_compiler.ir.transforms.levels import loadings_input, mean_input, with_loadings
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_COPIED = 2**22  # rows
_MOST_POINTS, _MOST_ALONG, _FEWEST_ALONG = 2000, 40, 6  # of a Gauss-Hermite rule: in all, and along one axis


def averaged_marginals(
    network: Network,
    parameters: Parameters,
    training: Rows | None,
    rows: Rows,
    targets: Sequence[Target],
    of_independent: Callable[[Network, Rows, Sequence[Target]], dict[str, Any]],
    method: object,
    extended: Callable[[Rows], Rows] = lambda rows: rows,
) -> RowMarginals:
    """Return the marginals given both tables, with no log likelihoods. `method` is the one that the answer names.

    `of_independent` finds them for rows whose group variables are inputs, and which have first been `extended`.
    """
    table, at = together(network, training, rows)
    require_same_method(likelihood := Likelihood(network, parameters, table), method)
    shared = [name for name, variable in network.variables.items() if variable.groups]
    shown = {name: table.columns[name][..., at] for name in shared if name in table.columns}
    posterior = likelihood.level_posterior(at[rows.sequence_bounds[:-1]] if network.dynamic else at)
    rows = extended(replace(rows, columns={**rows.columns, **shown}, levels={}, weights=None))
    weights, values = _points(posterior, _is_linear(network, rows, targets))
    if (count := len(weights)) * rows.count > _MOST_COPIED:
        raise Unchecked(f"NumPyro would take too long to average {rows.count:,} rows over their levels")
    lengths = np.diff(rows.sequence_bounds) if network.dynamic else np.ones(rows.count, int)
    bounds = np.append(0, np.tile(lengths, count).cumsum()) if network.dynamic else None
    copies = rows.take(np.tile(np.arange(rows.count), count), bounds)
    given = {name: own.repeat(lengths, axis=-1).reshape(*own.shape[:-2], -1) for name, own in values.items()}
    copies = replace(copies, columns={**copies.columns, **given})
    own = [target for target in targets if target.name not in shared]
    found = of_independent(intervene(network, shared), copies, own) if own else {}
    found |= {
        t.label: _certain(network, t, copies.columns[t.name], bool(posterior.places)) for t in targets if t not in own
    }
    weights = weights.repeat(lengths, axis=-1)
    return RowMarginals(
        {label: _mixed(one, weights) for label, one in found.items()}, np.zeros(rows.count), posterior.approximate
    )


def predictive_logliks(
    network: Network,
    parameters: Parameters,
    training: Rows | None,
    rows: Rows,
    of_independent: Callable[[Network, Parameters, Rows], Floats],
    method: object,
) -> Floats:
    """Return each row's log likelihood given the `training` table, as a sum over the components of the posterior."""
    table, at = together(network, training, unseen(network, rows))
    require_same_method(likelihood := Likelihood(network, parameters, table), method)
    shared = [name for name, variable in network.variables.items() if variable.groups]
    shown = {name: table.columns[name][..., at] for name in shared if name in table.columns}
    posterior, network = likelihood.level_posterior(at), intervene(network, shared)
    component, row = np.nonzero(posterior.weights > 0)
    if len(row) > _MOST_COPIED:
        raise Unchecked(f"NumPyro would take too long to average {rows.count:,} rows over their levels")
    copies = replace(rows, columns={**rows.columns, **shown}, levels={}, weights=None).take(row)
    columns = {**copies.columns, **{name: own[component, row] for name, own in posterior.states.items()}}
    means = posterior.means[component, :, row].T
    if posterior.covs.any():
        variances, axes = np.linalg.eigh(posterior.covs[component, :, :, row])
        roots = axes * np.sqrt(variances.clip(min=0))[:, None]
        network, parameters = with_loadings(network, parameters, posterior.places)
        for name, place in posterior.places.items():
            columns.pop(name, None)
            columns |= {mean_input(name): means[place], loadings_input(name): roots[:, place].reshape(len(row), -1).T}
    else:
        columns |= {name: means[place] for name, place in posterior.places.items()}
    terms = np.full(posterior.weights.shape, -np.inf)
    terms[component, row] = of_independent(network, parameters, replace(copies, columns=columns))
    return np.logaddexp.reduce(terms + np.log(posterior.weights))


def _is_linear(network: Network, rows: Rows, targets: Sequence[Target]) -> bool:
    """Return whether the marginals need only two moments of the levels' numbers."""
    own = [name for name in network.nodes if not network.variables[name].groups]
    states = (rows.columns.get(name) for name in own if network.variables[name].discrete)
    linked = any(case.distribution.role is LIKELIHOOD for name in own for case in network.nodes[name])
    return not (linked or any(t.range for t in targets) or any(c is None or is_missing(c).any() for c in states))


def _points(posterior: LevelPosterior, linear: bool) -> tuple[Floats, dict[str, Any]]:
    """Replace each Gaussian by points. Return their weights, and the variables' values, which end in (points, rows)."""
    size, units = posterior.means.shape[1:]
    if not posterior.covs.any():
        offsets, shares = np.zeros((1, size)), np.ones(1)
    elif linear:
        offsets, shares = size**0.5 * np.vstack([np.eye(size), -np.eye(size)]), np.full(2 * size, 0.5 / size)
    elif (along := min(_MOST_ALONG, int(_MOST_POINTS ** (1 / size)))) >= _FEWEST_ALONG:
        line, own = np.polynomial.hermite_e.hermegauss(along)
        offsets, shares = (np.array(list(product(one, repeat=size))) for one in (line, own / own.sum()))
        shares = shares.prod(axis=1)
    else:
        raise Unchecked(f"NumPyro would take too long to integrate over {size} numbers for each row")
    # A component with no weight may be impossible, so the likeliest stands in for it.
    used = np.where(posterior.weights > 0, np.c_[: len(posterior.weights)], posterior.weights.argmax(axis=0))
    variances, axes = np.linalg.eigh(posterior.covs[used, :, :, np.arange(units)])
    numbers = np.einsum("kuij,kuj,pj->ikpu", axes, np.sqrt(variances.clip(min=0)), offsets)
    numbers += np.moveaxis(posterior.means[used, :, np.arange(units)], -1, 0)[:, :, None]
    values = {
        name: numbers[place].reshape(-1, len(used) * len(shares), units) for name, place in posterior.places.items()
    }
    values |= {name: own[used, np.arange(units)].repeat(len(shares), axis=0) for name, own in posterior.states.items()}
    return (posterior.weights[:, None] * shares[:, None]).reshape(-1, units), values


def _certain(network: Network, target: Target, cells: Any, at_points: bool) -> Any:
    """Return the marginal of a variable whose value is known."""
    if (variable := network.variables[target.name]).discrete:
        return 1.0 * (cells == np.c_[: variable.size])
    cells = cells if target.component is None else cells[[target.component]]
    if target.range and at_points:
        raise Unchecked(f"NumPyro has only points for `{target.name}`, which cannot measure a range")
    return (
        1.0 * target.range.contains(cells[0]) if target.range else Moments(cells, np.zeros((len(cells), *cells.shape)))
    )


def _mixed(marginal: Any, weights: Floats) -> Any:
    """Average over the copies, which the last axis holds one after another."""
    if not isinstance(marginal, Moments):
        return (marginal.reshape(*marginal.shape[:-1], *weights.shape) * weights).sum(axis=-2)
    mean = _mixed(marginal.mean, weights)
    offsets = marginal.mean - np.tile(mean, len(weights))
    return Moments(mean, _mixed(marginal.cov + offsets * offsets[:, None], weights))
