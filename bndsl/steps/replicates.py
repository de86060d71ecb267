"""Lays out a posterior for ArviZ, with draws of the latent variables and replicates of the table."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from bndsl.core.state import ModelState
from bndsl.engines.choice import row_posteriors
from bndsl.render.arviz import LabelledDraws
from bndsl.steps.simulate import draw_rows
from bndsl_compiler.exact.groups.api import level_posterior
from bndsl_compiler.exact.posterior.api import pointwise_logliks
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.groups import Grouping, latent_variables, level_names
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Role, Variable
from bndsl_compiler.ir.parameters import Axis, Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import Moments
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.steps import SimulateStep
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_grammar.diagnostics import Error, listing

_CHAINS, _DRAWS = 4, 250
_MOST_LATENT = 20_000_000  # rows times draws, beyond which the hidden variables of rows are left out

_Columns = dict[str, Any]


def arviz_groups(model: ModelState, named: dict[str, Floats], draws: int | None, seed: int) -> dict[str, LabelledDraws]:
    """Return ArviZ's groups, for so many equally weighted draws in each chain. `named` has the parameters' draws."""
    assert model.posterior
    network, found, rows = model.network, model.posterior.draws, model.posterior.data.gathered("`to_arviz`")
    chains = found.chains or _CHAINS
    shape = (chains, draws or min(_DRAWS, len(found.weights) // chains))
    places = found.resampled(chains * shape[1])
    require_memory(32.0 * len(places) * rows.count * len(network.variables), "`to_arviz`", hint="Give fewer `draws`.")
    by_row = Axis("row", tuple(map(str, range(rows.count))))
    shown = [v for v in network.variables.values() if v.role is Role.CHANCE and not v.auxiliary]
    observed = [v for v in shown if v.name in rows.columns]

    def in_chains(values: Any) -> Any:
        return np.reshape(values, shape + np.shape(values)[1:])

    def labelled(variable: Variable, cells: Any, unit: Axis = by_row) -> tuple[str, Any, Sequence[Axis]]:
        """`cells` has rows last. A state is its number, from 0."""
        if variable.components:
            return variable.name, np.swapaxes(cells, -1, -2), [unit, Axis(variable.name, variable.components)]
        return variable.name, cells if variable.discrete else cells[..., 0, :], [unit]

    declared = network.written.parameters
    posterior: list[tuple[str, Any, Sequence[Axis]]]
    posterior = [(name, in_chains(values[places]), declared[name].axes) for name, values in named.items()]
    groups: dict[str, LabelledDraws] = {"posterior": posterior}
    groups["observed_data"] = [labelled(variable, _blanked(rows.columns[variable.name])) for variable in observed]
    if not isinstance(pointwise := pointwise_logliks(network, found, rows, places), str):
        part, logs = pointwise[0].split()[0], pointwise[1]
        axis = Axis(part, tuple(map(str, pointwise[2])))
        groups["log_likelihood"] = [(observed[0].name if len(observed) == 1 else part, in_chains(logs), [axis])]
        if rows.weights is not None:
            warnings.warn(
                "ArviZ counts each row once, whatever its weight. The result's own `loo` does not.", stacklevel=3
            )
    replicator = _Replicator(model, rows, np.random.default_rng(seed), len(places))
    try:
        latent, replicas = zip(*(replicator.at(found.at(place)) for place in places), strict=True)
    except Error as failure:
        warnings.warn(f"There are no replicates and no latent draws: {failure.diagnostics[0].message}.", stacklevel=3)
        return groups
    for variable in (v for v in shown if v.name in latent[0]):
        cells, unit = in_chains(np.array([one[variable.name] for one in latent])), by_row
        if variable.groups:
            first = Grouping.of(rows, variable.groups).first
            cells, unit = (
                cells[..., first],
                Axis("_".join(variable.groups), tuple(level_names(rows, variable.groups, first))),
            )
        posterior.append(labelled(variable, cells, unit))
    if left_out := [v.name for v in shown if v.hidden and v.name not in latent[0]]:
        warnings.warn(f"There are no draws of {listing(left_out)}.", stacklevel=3)
    each = ((v, in_chains(np.array([one[v.name] for one in replicas]))) for v in observed)
    return groups | {"posterior_predictive": [labelled(variable, cells) for variable, cells in each]}


class _Replicator:
    """Draws the latent variables given the table, and the table afresh given its inputs and its levels."""

    def __init__(self, model: ModelState, rows: Rows, rng: np.random.Generator, draws: int) -> None:
        network = model.network
        self._network, self._rows, self._rng = network, rows, rng
        self._shared = [name for name in network.nodes if network.variables[name].groups]
        self._given = replace(intervene(network, self._shared), groups=())
        self._model = replace(model, program=replace(model.program, network=self._given), training=None, strategy=None)
        self._units = Grouping.of(rows, network.groups) if latent_variables(network, rows) else None
        own = [v for v in network.variables.values() if v.hidden and not (v.auxiliary or v.groups)]
        drawn = [v.name for v in own if v.discrete or _is_gaussian(network, rows)]
        self._hidden = [Target(name, name) for name in drawn if draws * rows.count <= _MOST_LATENT]

    def at(self, values: Parameters) -> tuple[_Columns, _Columns]:
        latent, rows = dict(self._levels(values)), self._rows
        rows = replace(rows, columns={**rows.columns, **latent}, levels={}, weights=None)
        marginals = row_posteriors(self._given, values, rows, self._hidden).marginals if self._hidden else {}
        for name, marginal in marginals.items():
            latent[name] = self._normal(marginal) if isinstance(marginal, Moments) else self._states(marginal)
        model = replace(self._model, program=replace(self._model.program, parameters=values))
        parts = [draw_rows(model, step, self._rng, some).columns for step, some in self._runs(rows)]
        return latent, {name: np.concatenate([one[name] for one in parts], axis=-1) for name in parts[0]}

    def _runs(self, rows: Rows) -> Iterator[tuple[SimulateStep, Rows]]:
        """Yield the table or, if it is a series, each run of sequences that are equally long."""
        if not self._network.dynamic:
            yield SimulateStep(rows.count), rows
            return
        bounds = rows.sequence_bounds
        cuts = [0, *np.flatnonzero(np.diff(bounds, 2)) + 1, len(bounds) - 1]
        for own in (bounds[first : last + 1] for first, last in pairwise(cuts)):
            step = SimulateStep(len(own) - 1, length=int(own[1] - own[0]))
            yield step, rows.take(slice(own[0], own[-1]), own - own[0])

    def _levels(self, values: Parameters) -> Iterator[tuple[str, Any]]:
        if not (units := self._units):
            return
        posterior, every = level_posterior(self._network, values, self._rows, units.first), np.arange(units.size)
        chosen = self._states(posterior.weights)
        yield from ((name, states[chosen, every][units.codes]) for name, states in posterior.states.items())
        if posterior.places:
            covs = np.moveaxis(posterior.covs[chosen, :, :, every], 0, -1)
            numbers = self._normal(Moments(posterior.means[chosen, :, every].T, covs))
            yield from ((name, numbers[place][:, units.codes]) for name, place in posterior.places.items())

    def _states(self, probs: Floats) -> Ints:
        totals = probs.cumsum(axis=0)
        return (totals < self._rng.random(probs.shape[1]) * totals[-1]).sum(axis=0)

    def _normal(self, moments: Moments) -> Floats:
        variances, axes = np.linalg.eigh(np.moveaxis(moments.cov, -1, 0))
        noise = np.sqrt(np.maximum(variances, 0)) * self._rng.normal(size=variances.shape)
        return moments.mean + np.einsum("rij,rj->ir", axes, noise)


def _is_gaussian(network: Network, rows: Rows) -> bool:
    """Whether the posterior of a row's hidden numbers is normal, once its levels are drawn."""
    own = (name for name in network.nodes if not network.variables[name].groups)
    return all(
        (name in rows.columns and (rows.columns[name] != MISSING_STATE).all())
        if network.variables[name].discrete and all(network.variables[p].discrete for p in network.parents[name])
        else all(case.distribution.role is LINEAR_GAUSSIAN for case in network.nodes[name])
        for name in own
    )


def _blanked(cells: Any) -> Any:
    """Mark a missing state as NaN."""
    return np.where(cells == MISSING_STATE, np.nan, cells) if cells.dtype.kind != "f" and cells.min() < 0 else cells
