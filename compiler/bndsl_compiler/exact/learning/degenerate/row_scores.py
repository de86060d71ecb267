"""The scores of many sets of rows of a static network, from one pass over the rows, not an E step for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from bndsl_compiler.exact.learning.m_step.tables import free_states, table_rows
from bndsl_compiler.exact.node_scope import node_scope_of
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.exact.static.partition import plan_row_groups
from bndsl_compiler.exact.static.plan import plan_inference
from bndsl_compiler.exact.static.scores import family_query, node_scores, own_entries
from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameter, Parameters, Structure
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows

_NUMBERS_AT_ONCE = 2**19


def has_row_scores(network: Network) -> bool:
    """Return whether every likelihood node is a softmax or an uncensored Poisson."""
    distributions = (case.distribution for cases in network.nodes.values() for case in cases)
    return all(
        own.family in ("Cat", "Poisson") and not own.censoring for own in distributions if own.role is LIKELIHOOD
    )


def set_scores(network: Network, parameters: Parameters, rows: Rows, each: int, tested: Mapping[str, Flags]) -> Floats:
    """Return the weighted score of every `each` consecutive rows, (sets, tested entries), with NaN as in `scores.py`.

    `tested` flags entries in the shapes of `PositionTransform`. The scores are in the parameters' own units.
    """
    assert rows.weights is not None
    total = np.zeros((rows.count // each, sum(int(flags.sum()) for flags in tested.values())))
    for places, found in _row_scores(network, parameters, rows, tested):
        report_progress("finding what the data identifies", places[0] / rows.count)
        parts = [
            _tested(network.parameters[name], parameters[name], found[name], flags)
            if name in found
            else np.zeros((len(places), flags.sum()))
            for name, flags in tested.items()
        ]
        scores, (sets, turns) = np.concatenate(parts, axis=1), np.divmod(places, each)
        for turn in np.unique(turns):  # in one turn, no set has two rows
            total[sets[turns == turn]] += scores[turns == turn]
    return total


def _row_scores(
    network: Network, parameters: Parameters, rows: Rows, tested: Mapping[str, Flags]
) -> Iterator[tuple[Ints, dict[str, Floats]]]:
    informed = ancestors(network, pattern_of_rows(network, rows).observed)
    families = [
        node_scope_of(network, name)
        for name, cases in network.nodes.items()
        if name in informed and any(used in tested for case in cases for used in case_parameters(case))
    ]
    queries = [family_query(family) for family in families]
    width = sum(
        flags.size // flags.shape[-1] if _is_diagonal(network.parameters[name]) else flags.size
        for name, flags in tested.items()
    )
    for places, group, plan in plan_row_groups(
        network, rows, lambda pattern, count: [plan_inference(network, pattern, queries, rows=count)]
    ):
        step = max(1, min(plan.chunk_rows, _NUMBERS_AT_ONCE // width))
        for part in (slice(start, start + step) for start in range(0, group.count, step)):
            inference = Inference(plan, parameters, chunk := group.take(part), penalty=lambda _: np.zeros(1))
            beliefs, found = inference.collect().beliefs(chunk.weights), dict[str, Floats]()
            for number, family in enumerate(families):
                weights = beliefs[plan.sources[number].scope]
                for name, scores in node_scores(inference, number, family, parameters, tested, weights):
                    found[name] = found[name] + scores if name in found else scores
            yield places[part], found


def _is_diagonal(parameter: Parameter) -> bool:
    return parameter.kind.is_variance and parameter.structure is not Structure.FULL


def _tested(parameter: Parameter, value: Floats, scores: Floats, flags: Flags) -> Floats:
    """Return the scores of the flagged entries. A probability grows at the cost of the first free one in its row."""
    if parameter.kind.is_probability:
        free = free_states(parameter)
        scores = np.where(free, scores / table_rows(parameter, value), 0.0)
        scores = scores - np.take_along_axis(scores, free.argmax(axis=1)[None, :, None], axis=2)
    elif parameter.kind.is_variance:
        own = own_entries(parameter) or (np.zeros(1, dtype=int),)
        flags = flags[:, own[-1], own[0]]  # a position is a lower triangle
    if parameter.tied:
        scores = np.broadcast_to(scores.sum(axis=1, keepdims=True), scores.shape)
    scores = scores.reshape(len(scores), -1)
    return scores if flags.all() else scores.compress(flags.ravel(), axis=1)
