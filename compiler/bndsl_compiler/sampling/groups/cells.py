"""The log density of each cell's data given its group variables, which is the only compiled code for a grouped table.

A *cell* is the rows that have the same level in every group. Its latent numbers are functions of standard normal
noise (the non-centred parameterisation), so a variance of 0 needs no special case. A group variable's own density
counts in the first cell of its level. The rows' terms are an ordinary table's, with the group variables as inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.groups import Grouping, latent_variables
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.rows import MISSING_STATE, Levels, Rows
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_compiler.sampling.densities import log_density, log_state_probability
from bndsl_compiler.sampling.executables import compiled, padded_size, tight_size
from bndsl_compiler.sampling.gaussians import assign
from bndsl_compiler.sampling.groups.enumeration import DiscreteLevels
from bndsl_compiler.sampling.loading import model_function
from bndsl_compiler.sampling.penalties import penalised_nodes, row_penalty
from bndsl_compiler.sampling.static.factorisation import linked_groups, observed_mask
from bndsl_compiler.sampling.static.factors import subnetwork
from bndsl_compiler.sampling.static.integrands import ABRUPT, LOG_SQRT_2PI, gaussian_components, on_support
from bndsl_compiler.sampling.static.likelihood import row_summands
from bndsl_compiler.sampling.summands import Arrays
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_AT_ONCE = 256
_CELL = "#cell"


class CellData(NamedTuple):
    """The arrays that the compiled code reads. Padding repeats the first cell, and counts for nothing."""

    values: Arrays  # of the group variables and their inputs: states (cells,), or components (cells, size)
    is_observed: Arrays  # (cells, size), of each numeric group variable
    is_first: Arrays  # (cells,): whether each group variable's density counts here
    chunks: list[Any]  # for each of the rows' terms
    cells: list[Ints]  # the cell of each row of those


class Heights(NamedTuple):
    """The results at points of shape (sets, configurations, points, cells, noise)."""

    logs: Floats  # without the last axis
    slopes: Floats  # the gradient of the weighted logs in the noise
    numbers: Floats  # the latent numeric variables, stacked along the last axis
    gradients: tuple[dict[str, Floats], dict[str, Floats]]  # of their sum in each set: by parameter, and by penalty


class Cells:
    """A grouped table, ready to be evaluated at any values of its latent group variables."""

    def __init__(self, network: Network, parameters: Parameters, rows: Rows) -> None:
        groups = {name: own for name in network.nodes if (own := network.variables[name].groups)}
        self.of_row, first = Grouping.of(rows, tuple(dict.fromkeys(g for own in groups.values() for g in own)))
        self.count, latent, firsts = len(first), latent_variables(network, rows), rows.take(first)
        levels = {name: Grouping.of(firsts, own) for name, own in groups.items()}
        network = replace(
            network, variables={n: replace(v, groups=()) for n, v in network.variables.items()}, groups=()
        )
        variables, numeric = network.variables, [name for name in latent if not network.variables[name].discrete]
        inputs = list(dict.fromkeys(p for name in groups for p in network.parents[name] if p not in groups))
        _require_integrable(network, groups, numeric, inputs)
        noisy = [name for name in numeric if not _is_determined(network, parameters, name)]
        self.places, self.noise_levels = (
            _places(network, numeric),
            [levels[name].codes for name in noisy for _ in range(variables[name].size)],
        )
        self.groupings = {groups[name] for name in noisy}
        self.is_quadratic = _is_quadratic(network, rows, groups, numeric)
        values = {name: _filled(network, firsts, name) for name in (*inputs, *groups)}
        self.discrete = {
            name: DiscreteLevels(variables[name].size, levels[name].codes, values[name])
            for name in latent
            if name not in numeric
        }

        given = {name: np.maximum(values[name], 0)[self.of_row].T for name in latent}
        rows = replace(rows, columns={**rows.columns, **given}, levels={_CELL: Levels(self.of_row, ())})
        within = replace(
            network,
            variables={
                n: replace(v, role=Role.INPUT, hidden=False) if n in groups else v for n, v in variables.items()
            },
            nodes={name: cases for name, cases in network.nodes.items() if name not in groups},
        )
        if network.dynamic:
            from bndsl_compiler.sampling.series.likelihood import series_summands, up_to_last_evidence

            rows = up_to_last_evidence(within, rows)
            summands = series_summands(within, parameters, rows, tight=True)
            chunks = [next(iter(summand.chunks)) for summand in summands]
            sources = [np.arange(chunk.step.size).reshape(chunk.step.shape) % rows.count for chunk in chunks]
        else:
            summands, sources = row_summands(within, parameters, rows)
            chunks = [next(iter(summand.chunks)) for summand in summands]
        self._padded = np.append(np.arange(self.count), np.zeros(tight_size(self.count) - self.count, int))
        self.data = CellData(
            {name: own[self._padded] for name, own in values.items()},
            {n: observed_mask(network, firsts, n).T[self._padded] for n in groups if not variables[n].discrete},
            {name: np.isin(np.arange(len(self._padded)), own.first) for name, own in levels.items()},
            chunks,
            [rows.levels[_CELL].codes[source] for source in sources],
        )
        of_levels = subnetwork(network, list(groups), inputs)
        terms = tuple(summand.evaluate for summand in summands)
        self._model = _CellModel(of_levels, tuple(latent), _places(network, noisy), terms)
        self.parameters = frozenset(of_levels.parameters).union(*(summand.parameters for summand in summands))
        self.work = len(self._padded) * len(groups) + sum(summand.chunk_work for summand in summands)  # of one point
        self.has_latent = bool(latent) or any(summand.has_latent for summand in summands)
        self.integrates = any(summand.integrates for summand in summands)

    def evaluator(self, states: Mapping[str, Ints], work: float, batch: float) -> Callable[..., Heights]:
        """Return a function of the learned values and penalties, by set, the other values, the data and the points.

        `states` has the shape (configurations, cells). `work` is that of all the calls to come, and the compiled code
        takes roughly `batch` points at once.
        """
        function = compiled(_logs_and_gradients, self._model, work=work)
        at_once = min(padded_size(math.ceil(batch), 1), _MOST_AT_ONCE)
        states = {name: own[:, self._padded].astype(np.int32) for name, own in states.items()}

        def evaluate(
            learned: Arrays, penalties: Arrays, fixed: Arrays, data: CellData, points: Floats, weights: Any = 1.0
        ) -> Heights:
            shape, count = points.shape[:3], int(np.prod(points.shape[:3]))
            weights = np.broadcast_to(weights, points.shape[:4]).reshape(count, self.count)
            points, found = points.reshape(count, *points.shape[3:]), []
            for start in range(0, count, at_once):
                taken = np.arange(start, start + at_once).clip(max=count - 1)
                sets, configurations, _ = np.unravel_index(taken, shape)
                own = [{name: array[sets] for name, array in arrays.items()} for arrays in (learned, penalties)]
                chosen = {name: array[configurations] for name, array in states.items()}
                noise, padded = (array[taken].take(self._padded, axis=1) for array in (points, weights))
                padded[:, self.count :] = 0
                found.append(function(fixed, data, *own, noise, chosen, padded))
            (*gradients, slopes), (logs, numbers) = jax.tree.map(
                lambda *arrays: np.concatenate(arrays)[:count].reshape(shape + arrays[0].shape[1:]), *found
            )
            by_set = jax.tree.map(lambda array: array.sum(axis=(1, 2)), tuple(gradients))
            real = np.s_[:, :, :, : self.count]
            return Heights(logs[real], slopes[real], numbers[real], by_set)

        return evaluate


@dataclass(frozen=True, eq=False)
class _CellModel:
    """The structure that the compiled code is traced from."""

    levels: Network  # of the group variables alone
    latent: tuple[str, ...]
    noise: Mapping[str, slice]
    terms: tuple[Any, ...]  # of the rows; each has `by_row`

    def __call__(
        self, values: Arrays, penalties: Arrays, data: CellData, noise: Array, states: Arrays
    ) -> tuple[Array, Array]:
        """Return each cell's log density, and its latent numbers."""
        own = {**data.values, **states}, data.is_observed, data.is_first, noise
        logs, drawn = jax.vmap(self._of_cell, (None, None, 0, 0, 0, 0))(values, penalties, *own)
        for term, chunk, cells in zip(self.terms, data.chunks, data.cells, strict=True):
            given = {name: drawn[name][cells] for name in self.latent}
            logs += jax.ops.segment_sum(term.by_row(values, penalties, chunk, given).ravel(), cells.ravel(), len(logs))
        return logs, jnp.hstack([noise[:, :0], *(drawn[name] for name in self.latent if name not in states)])

    def _of_cell(
        self, values: Arrays, penalties: Arrays, known: Arrays, is_observed: Arrays, is_first: Arrays, noise: Array
    ) -> tuple[Array, Arrays]:
        network, drawn, logs = self.levels, dict(known), []

        def as_read(name: str) -> Array:
            return drawn[name] if network.variables[name].components else drawn[name].reshape(())

        def choose(name: str, distribution: Any) -> Array:
            variable, value = network.variables[name], known[name]
            own = noise[self.noise[name]] if name in self.noise else None
            if variable.discrete:
                log = log_state_probability(distribution, value)
            elif name not in network.non_gaussian:
                drawn[name], log = gaussian_components(distribution, value, is_observed[name], own)
            elif own is None:
                log = log_density(distribution, value[0])
            else:
                number, log_jacobian = on_support(variable, distribution, own[0], value[0], jnp.zeros(()))
                drawn[name] = jnp.where(is_observed[name], value, number)
                log = log_density(distribution, drawn[name][0]) + jnp.where(is_observed[name][0], 0, log_jacobian)
            if own is not None:  # the caller adds the noise's own density
                log += jnp.where(is_observed[name], 0, own**2 / 2 + LOG_SQRT_2PI).sum()
            if name in penalised_nodes(network):
                log -= row_penalty(network.nodes[name], penalties, lambda ref: known[ref.name])
            logs.append(jnp.where(is_first[name], log, 0))
            return as_read(name)

        inputs = {name: as_read(name) for name in network.variables if name not in network.nodes}
        with assign(choose):
            model_function(network)(inputs, {name: values[name] for name in network.parameters})
        return jnp.asarray(sum(logs)), drawn


def _logs_and_gradients(model: _CellModel, fixed: Arrays, data: CellData, *by_point: Any) -> Any:
    def total(learned: Arrays, penalties: Arrays, noise: Array, states: Arrays, weights: Array) -> tuple[Array, Any]:
        found = model({**fixed, **learned}, penalties, data, noise, states)
        return (weights * found[0]).sum(), found

    return jax.vmap(jax.grad(total, (0, 1, 2), has_aux=True))(*by_point)


def _places(network: Network, names: list[str]) -> dict[str, slice]:
    ends = np.cumsum([0, *(network.variables[name].size for name in names)]).tolist()
    return {name: slice(*ends[k : k + 2]) for k, name in enumerate(names)}


def _filled(network: Network, rows: Rows, name: str) -> Any:
    """Return a column with rows first, and with a number that every support holds in place of a missing one."""
    if (variable := network.variables[name]).discrete:
        return rows.columns.get(name, np.full(rows.count, MISSING_STATE)).astype(np.int32)
    return np.nan_to_num(rows.columns.get(name, np.full((variable.size, rows.count), np.nan)), nan=0.5).T


def _is_determined(network: Network, parameters: Parameters, name: str) -> bool:
    """Return whether it is a Gaussian whose variance is fixed at 0, as in a line with `:=`."""
    if name in network.non_gaussian:
        return False
    noises = [case.distribution.noise.parameter for case in network.nodes[name]]
    fixed = (network.parameters[own] for own in noises if own)
    return all(noises) and not any(p.any_free or p.formula is not None or np.any(parameters[p.name]) for p in fixed)


def _require_integrable(network: Network, groups: Mapping[str, Any], numeric: list[str], inputs: list[str]) -> None:
    read = {parent for parents in network.parents.values() for parent in parents}
    for name in groups:
        if censoring_of(network, name) and (name in read or name in numeric):
            raise Unchecked(f"NumPyro cannot integrate over the censored values of `{name}`")
        if name in numeric and network.variables[name].is_count:
            raise Unchecked(f"NumPyro cannot sum over the missing counts of `{name}`")
    for name in (name for name in inputs if network.variables[name].dynamic):
        raise Unchecked(f"NumPyro cannot give the series `{name}` to a group variable")


def _is_quadratic(network: Network, rows: Rows, groups: Mapping[str, Any], numeric: list[str]) -> bool:
    """Return whether a cell's log density is a quadratic function of its noise. Decline one that jumps."""
    shown = {name: observed_mask(network, rows, name) for name in network.nodes}
    relevant = ancestors(network, [*groups, *(name for name, mask in shown.items() if mask.any())])
    missing = {name for name, mask in shown.items() if name not in groups and not mask.all()}
    links = {name: missing & {name, *network.parents[name]} for name in network.nodes if name in relevant}
    reading = (
        nodes for nodes in linked_groups(links) if any({n, *network.parents[n]}.intersection(numeric) for n in nodes)
    )
    lines = [(name, case.distribution) for nodes in reading for name in nodes for case in network.nodes[name]]
    for name in (name for name, line in lines if line.family in ABRUPT):
        raise Unchecked(f"NumPyro cannot integrate over the group variables, as the density of `{name}` jumps")
    return all(line.role is LINEAR_GAUSSIAN or line.family == "Given" for _, line in lines)
