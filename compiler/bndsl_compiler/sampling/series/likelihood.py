"""The log likelihood of series, as a function of the parameters that JAX can differentiate."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, case_refs
from bndsl_compiler.ir.parameters import Flags, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_compiler.ir.transforms.unroll import cases_at
from bndsl_compiler.sampling.executables import padded_size
from bndsl_compiler.sampling.penalties import penalised_nodes
from bndsl_compiler.sampling.series.conditionals import StepModel
from bndsl_compiler.sampling.series.forward import FilteredMixture, forward, initial_belief
from bndsl_compiler.sampling.series.packing import SeriesRow, pack
from bndsl_compiler.sampling.series.subnetworks import Subnetwork, plan_subnetworks, step_numbers
from bndsl_compiler.sampling.static.factorisation import observed_mask
from bndsl_compiler.sampling.summands import CHUNK_CELLS, Arrays, Summand
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_WORK = 3e8
_LEAST_ROWS = 1024


def series_summands(network: Network, parameters: Parameters, rows: Rows, *, tight: bool = False) -> list[Summand]:
    """Return one term for each independent subnetwork. Each reads all its values, literals too, from its arguments.

    `tight` pads the rows less, which pays if the terms are evaluated many times.
    """
    require_known_parents(network, rows.columns)
    rows = up_to_last_evidence(network, rows)
    subnets = plan_subnetworks(network, parameters, rows)
    if rows.count * sum(subnet.work for subnet in subnets) > _MOST_WORK:
        if any(subnet.histories > 1 for subnet in subnets):
            raise Unchecked("this is a switching model, whose discrete histories are too many to sum out")
        raise Unchecked(f"NumPyro would take too long over {rows.count:,} steps")
    has_evidence = _rows_with_evidence(network, rows)
    return [_summand(subnet, rows, has_evidence, tight) for subnet in subnets]


def up_to_last_evidence(network: Network, rows: Rows) -> Rows:
    """Drop the empty rows that end each sequence. They have likelihood 1, even where they could not be summed out."""
    steps, starts = step_numbers(rows), rows.sequence_bounds[:-1]
    evidence = np.zeros(rows.count, dtype=bool)
    for name in network.nodes.keys() - network.open_decisions:
        soft = (rows.likelihoods[name] != 1).any(axis=0) if name in rows.likelihoods else False
        evidence |= soft | observed_mask(network, rows, name).any(axis=0) & (
            network.variables[name].dynamic | (steps == 1)
        )
    lengths = np.maximum.reduceat(steps * evidence, starts) if evidence.any() else None
    if lengths is None or lengths.sum() == rows.count:
        return rows
    kept = steps <= lengths.repeat(np.diff(rows.sequence_bounds))
    return rows.take(np.flatnonzero(kept), np.append(0, lengths[lengths > 0].cumsum()))


def require_known_parents(network: Network, observed: Collection[str]) -> None:
    """Decline a network in which a censored value is a parent, since its recorded bound would be read as the value."""
    censored = {name for name in network.nodes if censoring_of(network, name)}
    for child in sorted(ancestors(network, observed)) if censored else ():
        if parents := sorted(censored.intersection(network.parents[child])):
            raise Unchecked(f"NumPyro cannot integrate the censored values of `{parents[0]}` out of `{child}`")


@dataclass(frozen=True, eq=False)
class _SubnetworkLikelihood:
    """The weighted log likelihood of a subnetwork. It is a dataclass so that it can be a key of compiled code."""

    step_model: StepModel

    def __call__(self, values: Arrays, penalties: Arrays, chunks: SeriesRow) -> Array:
        return self.by_row(values, penalties, chunks, {}).sum()

    def by_row(self, values: Arrays, penalties: Arrays, chunks: SeriesRow, given: Arrays) -> Array:
        """Return each step's weighted term. `given` replaces the values of some static inputs."""
        chunks = chunks._replace(cells={timed: given.get(timed.name, own) for timed, own in chunks.cells.items()})

        def through(belief: FilteredMixture, rows: SeriesRow) -> tuple[FilteredMixture, Array]:
            belief, (logliks, _) = forward(self.step_model, values, penalties, rows, belief)
            return belief, jnp.where(rows.weight > 0, rows.weight * logliks, 0)

        start = initial_belief(self.step_model.subnet)
        if len(chunks.step) == 1:
            return through(start, jax.tree.map(lambda array: array[0], chunks))[1][None]
        return jax.lax.scan(jax.checkpoint(through), start, chunks)[1]


def _summand(subnet: Subnetwork, rows: Rows, has_evidence: dict[str, Flags], tight: bool) -> Summand:
    network = subnet.network
    packed = pack(subnet, rows)
    packed = packed._replace(
        is_observed={name: flags for name, flags in packed.is_observed.items() if not flags.all()},
        has_evidence={name: flags for name, flags in has_evidence.items() if name in network.nodes},
    )
    size = padded_size(rows.count, 128) if tight else _LEAST_ROWS
    while size < rows.count:  # few lengths, so that new data seldom compiles again
        size *= 4
    size = min(size, padded_size(CHUNK_CELLS // (2 * subnet.work), 1))
    padded = packed.chunk(0, -(-rows.count // size) * size)
    chunks = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), padded)
    work = subnet.work * len(padded.step)
    has_latent = bool(subnet.states or subnet.continuous or subnet.choices or packed.is_observed)
    return Summand(_SubnetworkLikelihood(StepModel(subnet)), [chunks], frozenset(network.parameters), work, has_latent)


def _rows_with_evidence(network: Network, rows: Rows) -> dict[str, Flags]:
    """Return, for each penalised node, the rows in which it or one of its descendants is observed."""
    penalised = penalised_nodes(network)
    has_evidence = {name: observed_mask(network, rows, name).max(axis=0) for name in network.variables}
    if not all(has_evidence[name].all() for name in penalised):
        steps = step_numbers(rows).tolist()
        for row in np.arange(rows.count)[::-1].tolist():
            for name in reversed(list(network.nodes)):
                for case in cases_at(network.nodes[name], steps[row]) if has_evidence[name][row] else ():
                    for ref in case_refs(case):
                        step = ref.step or (steps[row] - ref.lag if network.variables[ref.name].dynamic else 1)
                        has_evidence[ref.name][row - steps[row] + step] = True
    return {name: has_evidence[name] for name in penalised}
