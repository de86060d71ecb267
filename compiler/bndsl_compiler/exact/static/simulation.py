"""Ancestral sampling given evidence: its ancestors are drawn from their exact posterior, and the rest forwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.node_scope import linear_gaussian, node_scope_of, sample_numeric, table
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.chunks import map_chunks
from bndsl_compiler.exact.static.conflicts import impossible_row, unresolved_evidence
from bndsl_compiler.exact.static.equations import block_system
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.static.filtering import draw_system
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.observation_pattern import (
    ObservationPattern,
    evidence_row,
    fix_decisions,
    pattern_of_rows,
)
from bndsl_compiler.exact.static.partition import plan_row_groups
from bndsl_compiler.exact.static.plan import Plan, plan_inference
from bndsl_compiler.exact.static.query import run_query
from bndsl_compiler.exact.static.relevance import has_evidence, require_inputs
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Role
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Evidence, Observation, Within
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.censoring import settled
from bndsl_grammar.diagnostics import error

Columns = dict[str, NDArray[Any]]

_CHUNK_NUMBERS = 2**20
_TRIAL_DRAWS = 2**12
_MOST_REJECTED = 2**29  # numbers that rejection sampling may need


def simulate(
    network: Network,
    parameters: Parameters,
    count: int,
    rng: np.random.Generator,
    evidence: Evidence = (),
    inputs: Rows | None = None,
) -> Rows:
    """Draw every variable, latent ones included.

    Inputs and decisions that the evidence does not give come from `inputs`: row for row where there are `count` of
    them, and otherwise from rows drawn at random.
    """
    width = sum(1 if variable.discrete else variable.size for variable in network.variables.values())
    require_memory(16.0 * count * width, f"simulating {count:,} rows")
    network, evidence = settled(network, evidence)
    ranges = tuple(item for item in evidence if isinstance(item, Within))
    others = tuple(item for item in evidence if not isinstance(item, Within))
    outside = _outside_columns(network, evidence_row(others)[1], inputs, count, rng)
    try:
        return _accepted(partial(_draw, network, parameters, others, rng), outside, ranges, width, rng)
    except NotExact:
        states = tuple(item for item in others if item.name in network.nodes and network.variables[item.name].discrete)
        if not states:
            raise
        others = tuple(item for item in others if item not in states)
        return _accepted(partial(_draw, network, parameters, others, rng), outside, ranges + states, width, rng)


def _accepted(
    draw: Callable[[Rows], Rows], outside: Rows, tests: Evidence, width: int, rng: np.random.Generator
) -> Rows:
    """Rejection sampling: draw each row again, with its own inputs, until it passes the tests."""
    rows = draw(outside)
    if not tests:
        return rows
    columns = {name: cells.copy() for name, cells in rows.columns.items()}
    pending, tries, spent = np.flatnonzero(~_passes(rows, tests, rng)), 1, 0
    while len(pending):
        tries = max(1, min(2 * tries, _CHUNK_NUMBERS // (width * len(pending))))
        spent += tries * len(pending) * width
        done = rows.count - len(pending)
        if spent * (len(pending) + done) > _MOST_REJECTED * (done + 1) and spent > _MOST_REJECTED // 20:
            message = "this evidence is too rare to simulate: nearly every draw fails it"
            raise error(message, tests[0].span, "Widen the range, or ask a `query` instead.")
        places = np.tile(pending, tries)
        fresh = draw(outside.take(places))
        passed = np.flatnonzero(_passes(fresh, tests, rng))
        filled, first = np.unique(places[passed], return_index=True)
        for name, cells in columns.items():
            cells[..., filled] = fresh.columns[name][..., passed[first]]
        pending = np.setdiff1d(pending, filled, assume_unique=True)
    return Rows(rows.count, columns)


def _passes(rows: Rows, tests: Evidence, rng: np.random.Generator) -> Flags:
    passes = np.ones(rows.count, dtype=bool)
    for item in tests:
        cells = rows.columns[item.name]
        if isinstance(item, Within):
            passes &= item.range.contains(cells[item.component])
        elif isinstance(item, Observation):
            passes &= cells == item.value
        else:
            passes &= rng.random(rows.count) * max(item.weights) < np.array(item.weights)[cells]
    return passes


def _draw(
    network: Network, parameters: Parameters, evidence: Evidence, rng: np.random.Generator, outside: Rows
) -> Rows:
    """Draw a row for each row of inputs."""
    count, (row, pattern) = outside.count, evidence_row(evidence)
    told = pattern_of_rows(network, outside)
    pattern = pattern._replace(
        observed=pattern.observed | told.observed, always_observed=pattern.always_observed | told.always_observed
    )
    network = fix_decisions(network, pattern)
    require_inputs(network, set(network.variables), pattern)
    columns = {name: np.repeat(cells, count, axis=-1) for name, cells in row.columns.items()} | dict(outside.columns)
    likelihoods = {name: np.broadcast_to(weights, (len(weights), count)) for name, weights in row.likelihoods.items()}
    rows = replace(outside, columns=columns, likelihoods=likelihoods)
    if count and has_evidence(network, pattern):
        columns |= _posterior(network, parameters, evidence, pattern, rows, rng)
    for name in network.nodes:
        if name not in columns:
            columns[name] = _forward(network, parameters, name, rows, bool(outside.columns), rng)
    return Rows(count, {name: columns[name] for name in network.variables})


def _outside_columns(
    network: Network, pattern: ObservationPattern, inputs: Rows | None, count: int, rng: np.random.Generator
) -> Rows:
    names = [
        name
        for name, variable in network.variables.items()
        if (variable.role is Role.INPUT or name in network.open_decisions) and name not in pattern.observed
    ]
    if inputs is None or not inputs.count or not (names := [name for name in names if name in inputs.columns]):
        return Rows(count, {})
    inputs = replace(inputs, columns={name: inputs.columns[name] for name in names}, likelihoods={})
    if inputs.count == count and inputs.weights is None:
        return inputs
    probs = None if inputs.weights is None else inputs.weights / inputs.total_weight
    return inputs.take(rng.choice(inputs.count, count, p=probs))


def _posterior(
    network: Network,
    parameters: Parameters,
    evidence: Evidence,
    pattern: ObservationPattern,
    rows: Rows,
    rng: np.random.Generator,
) -> Columns:
    """Draw the evidence's ancestors: first the discrete ones from the tree, then each block given those."""
    row, alone = evidence_row(evidence)
    if ancestors(network, alone.observed).isdisjoint(pattern.observed - alone.observed):
        inference, collected = run_query(plan_inference(network, alone), parameters, row, evidence)
        if inference.unresolved(collected, partial(_trial_draws, inference)).any():
            raise unresolved_evidence(evidence)
        drawn: Columns = dict(collected.draw(rows.count, rng))
    else:
        plan = plan_inference(network, pattern, rows=rows.count)
        drawn = _joined(map_chunks(partial(_draw_states, plan, parameters, rng), rows, plan.chunk_rows, "simulating"))
    return _with_continuous(network, parameters, pattern, rows, drawn, rng)


def draw_missing(
    network: Network, parameters: Parameters, rows: Rows, rng: np.random.Generator
) -> Iterator[tuple[Ints, Columns]]:
    """Yield the places of some of the rows, and a draw of what is missing in each, given its other cells."""

    def planner(pattern: ObservationPattern, count: int) -> list[Plan]:
        return [plan_inference(network, pattern._replace(observed=frozenset(rows.columns)), rows=count)]

    for places, group, plan in plan_row_groups(network, rows, planner):
        work = partial(_draw_states, plan, parameters, rng)
        drawn = _joined(map_chunks(work, group, plan.chunk_rows)) if plan.tree.homes else {}
        yield places, _with_continuous(network, parameters, plan.pattern, group, drawn, rng)


def _with_continuous(
    network: Network,
    parameters: Parameters,
    pattern: ObservationPattern,
    rows: Rows,
    states: Columns,
    rng: np.random.Generator,
) -> Columns:
    """Add a draw of each block, given the `states` that were drawn."""
    given = replace(rows, columns={**rows.columns, **states})
    pattern = pattern._replace(always_observed=pattern.always_observed | states.keys())
    if not (plan := plan_inference(network, pattern, rows=rows.count)).evidence_blocks:
        return states
    work = partial(_draw_blocks, plan, parameters, rng)
    return states | _joined(map_chunks(work, given, plan.chunk_rows, "simulating"))


def _draw_states(plan: Plan, parameters: Parameters, rng: np.random.Generator, rows: Rows) -> Columns:
    inference = Inference(plan, parameters, rows)
    collected = inference.collect()
    if (failed := np.isneginf(collected.log_total)).any() or (
        failed := inference.unresolved(collected, partial(_trial_draws, inference))
    ).any():
        raise impossible_row(plan.network, parameters, rows, int(failed.argmax()))
    return dict(collected.draw(rows.count, rng))


def _trial_draws(inference: Inference, trial: int) -> list[Floats]:
    """Draw the states from the same random numbers in every trial, with a last axis of rows."""
    collected, rows = inference.collect(trial=trial), inference.rows.count
    drawn = collected.draw(rows * -(-_TRIAL_DRAWS // rows), np.random.default_rng(0))
    return [states.reshape(-1, rows).astype(float) for states in drawn.values()]


def _draw_blocks(plan: Plan, parameters: Parameters, rng: np.random.Generator, rows: Rows) -> Columns:
    drawn = {}
    for block in plan.evidence_blocks:
        values = draw_system(block_system(block, parameters, Reader(rows)), block.members, rng)[0]
        for family in (own.family for own in block.members if own.family.variable.name in plan.network.variables):
            start = block.numbers[family.variable.name, 0]
            drawn[family.variable.name] = values[start : start + family.variable.size]
    return drawn


def _forward(
    network: Network, parameters: Parameters, name: str, rows: Rows, placed: bool, rng: np.random.Generator
) -> NDArray[Any]:
    """Draw a node, given the columns of its parents."""
    family = node_scope_of(network, name)
    size = family.variable.size
    needed = replace(rows, columns={parent: rows.columns[parent] for parent in network.parents[name]}, likelihoods={})

    def draw(chunk: Rows) -> NDArray[Any]:
        reader = Reader(chunk, placed=placed)
        states = family.states_in(reader)
        if family.variable.discrete:
            rising = table(family, parameters, states, reader).cumsum(axis=-1)
            goal = (1 - rng.random(chunk.count)) * rising[:, -1]
            return rising[0].searchsorted(goal) if len(rising) == 1 else (goal > rising.T).sum(axis=0)
        if family.is_likelihood:
            return sample_numeric(family, parameters, states, reader, rng.random(chunk.count))[None]
        offset, weights, noise_sqrt = (
            np.moveaxis(a, 0, -1) for a in linear_gaussian(family, parameters, states, reader)
        )
        parents = np.array([reader.cells(ref) for ref in family.continuous]).reshape(-1, chunk.count)
        return offset + matvec(weights, parents) + matvec(noise_sqrt, rng.standard_normal((size, chunk.count)))

    varies = family.discrete or family.is_likelihood or any(case.distribution.factors for case in family.cases)
    each_row = size if varies else 1  # otherwise all rows share one table or covariance
    numbers = each_row if family.variable.discrete else size * (each_row + len(family.continuous))
    empty = np.zeros(0, dtype=int) if family.variable.discrete else np.zeros((size, 0))
    return np.concatenate([empty, *map_chunks(draw, needed, max(1, _CHUNK_NUMBERS // numbers))], axis=-1)


def _joined(chunks: Iterable[Columns]) -> Columns:
    parts = list(chunks)
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}
