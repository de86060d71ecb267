"""Finds the most probable path of some discrete variables (MAP decoding).

Viterbi's algorithm maximises over the whole interface, so it is exact only where the interface holds no latent variable
but the targets. Otherwise the others must be summed out first, which in general takes exponential time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Outcome, Request
from bndsl_compiler.exact.dynamic.chain import Chain
from bndsl_compiler.exact.dynamic.inference import Inference
from bndsl_compiler.exact.dynamic.marginals import require_resolved, row_marginals
from bndsl_compiler.exact.dynamic.parts import Part, independent_parts
from bndsl_compiler.exact.dynamic.substitution import substituted
from bndsl_compiler.exact.dynamic.switching import Switching
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.exact.precision import FAR, RESOLUTION, TRIALS
from bndsl_compiler.exact.static.query import most_probable
from bndsl_compiler.ir.limits import limit_memory, memory_limit
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Evidence, Likelihood, Observation, Question, Target
from bndsl_compiler.ir.results import Path
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.unroll import step_name, unroll
from bndsl_grammar.diagnostics import Error, listing

_UNROLLED_NODES = 10_000  # with the memory below, a few seconds of the static engine
_UNROLLED_MEMORY = 2**27


def decode_series(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> Path:
    """Return the targets' jointly most probable states, with every other latent variable summed out."""
    names = list(dict.fromkeys(target.name for target in targets))
    network = substituted(network, parameters, rows)
    slices = TwoSlice(network, rows, dict.fromkeys(names, np.ones(rows.count, dtype=bool)))
    parts = independent_parts(slices.structure)
    states = {name: rows.columns[name] for name in names if name not in slices.latent}
    if len(parts) == 1 and not (parts[0].continuous or _also_maximised(slices, parts[0], names)):
        engine = Chain(slices, parts[0], Request(), [name for name in names if name not in states])
        found, log_joint = engine.decode(slices.with_constants(parameters))
        if log_joint > FAR:  # then no row is impossible or far out, so the likelihood can wait until it is read
            return Path(states | found, partial(_log_probabilities, network, parameters, rows, states | found))
    logliks, approximate, _ = _filtered(network, parameters, rows)
    far, methods = logliks.min() < FAR, [approximate]
    for part in parts:
        if own := [name for name in names if name in part.choices]:
            found, method = _best_path(network, parameters, slices, part, own, 0)
            for trial in TRIALS if far else ():
                other = _best_path(network, parameters, slices, part, own, trial)[0]
                require_resolved(np.any([found[name] != other[name] for name in own], axis=0), logliks, slices)
            states |= {name: found[name] for name in own}
            methods.append(method)
    shares = _far_log_shares(parameters, slices, states, logliks) if far else None
    scores = partial(_log_probabilities, network, parameters, rows, states, logliks, shares)
    return Path(states, scores, " and ".join(dict.fromkeys(filter(None, methods))))


def _filtered(network: Network, parameters: Parameters, rows: Rows) -> Outcome:
    return Inference(TwoSlice(network, rows, {}), Request()).run(parameters)


def _log_probabilities(
    network: Network,
    parameters: Parameters,
    rows: Rows,
    states: dict[str, Ints],
    logliks: Floats | None = None,
    shares: Floats | None = None,
) -> tuple[float, float]:
    """Return log p(data) and log p(path | data). The terms of each, row by row, may be known already."""
    if logliks is None:
        logliks = _filtered(network, parameters, rows).logliks
    if shares is None:
        shares = _filtered(network, parameters, replace(rows, columns={**rows.columns, **states})).logliks - logliks
    return rows.weighted_sum(logliks), min(0.0, rows.weighted_sum(shares))


def _also_maximised(slices: TwoSlice, part: Part, names: list[str]) -> list[str]:
    """Return the variables other than the targets that the part's engine cannot sum out."""
    maximised = part.choices if part.continuous else [slot.name for slot in part.discrete]
    owners = dict.fromkeys(slices.structure.holders.get(name, name) for name in maximised)
    return [name for name in owners if name not in names]


def _far_log_shares(parameters: Parameters, slices: TwoSlice, states: dict[str, Ints], logliks: Floats) -> Floats:
    """Return each row's term of the path's log probability, where subtracting log likelihoods would lose it.

    The path is given as likelihoods, so that both runs compute the same densities, and their levels cancel exactly.
    """
    network, rows, timeline = slices.network, slices.timeline.rows, slices.timeline
    likelihoods = dict(rows.likelihoods)
    for name in states.keys() & slices.latent:
        on_path = states[name] == np.arange(network.variables[name].size)[:, None]
        likelihoods[name] = on_path * likelihoods.get(name, np.ones(1))
    everywhere = dict.fromkeys(states, np.ones(rows.count, dtype=bool))
    decoded = TwoSlice(network, replace(rows, likelihoods=likelihoods), everywhere)

    def in_trial(trial: int) -> Floats:
        joint, whole = (Inference(own, Request(trial=trial)).run(parameters).parts for own in (decoded, slices))
        return np.array([math.fsum(terms) for terms in np.array([*joint, *(-part for part in whole)]).T.tolist()])

    shares = in_trial(0)
    for trial in TRIALS:
        moved = np.add.reduceat(in_trial(trial) - shares, timeline.starts)
        require_resolved(timeline.repeated(np.abs(moved) > RESOLUTION), logliks, slices)
    return shares


def _best_path(
    network: Network, parameters: Parameters, slices: TwoSlice, part: Part, names: list[str], trial: int
) -> tuple[dict[str, Ints], str]:
    rows, others = slices.timeline.rows, _also_maximised(slices, part, names)
    if others and len(names) == 1 and not network.variables[names[0]].dynamic:
        target, everywhere = Target(names[0], names[0]), np.ones(rows.count, dtype=bool)
        found = row_marginals(network, parameters, replace(rows, weights=None), [target], True, everywhere)
        probs = np.asarray(found.marginals[target.label])[:, slices.timeline.starts]
        return {target.name: slices.timeline.repeated(probs.argmax(axis=0))}, found.approximate
    if others and (exact := _by_unrolling(network, parameters, rows, names)):
        return exact, ""
    request, parameters = Request(trial=trial), slices.with_constants(parameters)
    if part.continuous:
        with np.errstate(all="ignore"):
            states, method = Switching(slices, part, request).decode(parameters)
    else:
        states, method = Chain(slices, part, request, names).decode(parameters)[0], ""
    if others:
        method = f"{method or 'Viterbi'} over {listing(others)} as well"
    return states, method


def _by_unrolling(network: Network, parameters: Parameters, rows: Rows, names: list[str]) -> dict[str, Ints] | None:
    """Decode the unrolled network with the static engine, or return None if that would be slow."""
    if rows.count * len(network.variables) > _UNROLLED_NODES:
        return None
    states = {name: np.zeros(rows.count, dtype=int) for name in names}
    for start, stop in pairwise(rows.sequence_bounds.tolist()):
        cells = {_unrolled(network, name, row - start): (name, row) for name in names for row in range(start, stop)}
        question = Question(tuple(Target(cell, cell) for cell in cells), _evidence(network, rows, start, stop))
        try:
            with limit_memory(min(memory_limit(), _UNROLLED_MEMORY)):
                best = most_probable(unroll(network, stop - start), parameters, question).states
        except Error:  # too large, or too far out: the data is already known to be possible
            return None
        for name in names:
            states[name][start:stop] = [best[_unrolled(network, name, step)] for step in range(stop - start)]
    return states


def _evidence(network: Network, rows: Rows, start: int, stop: int) -> Evidence:
    items: dict[tuple[str, bool], Observation | Likelihood] = {}
    for row in reversed(range(start, stop)):
        for name, column in rows.columns.items():
            cell, value = _unrolled(network, name, row - start), column[..., row]
            if value != MISSING_STATE if column.ndim == 1 else not np.isnan(value).all():
                items[cell, True] = Observation(cell, int(value) if column.ndim == 1 else tuple(value.tolist()))
        for name, weights in rows.likelihoods.items():
            cell = _unrolled(network, name, row - start)
            items[cell, False] = Likelihood(cell, tuple(weights[:, row].tolist()))
    return tuple(items.values())


def _unrolled(network: Network, name: str, earlier_steps: int) -> str:
    return step_name(name, earlier_steps + 1) if network.variables[name].dynamic else name
