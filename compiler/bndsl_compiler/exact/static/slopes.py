"""The derivatives of a likelihood node's log probability in each of its arguments, before their links."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC, ORDINAL, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.links import link_expansion
from bndsl_compiler.exact.node_scope import (
    NodeScope,
    States,
    argument_multiplier,
    argument_value,
    case_eta,
    case_log_table,
    censored,
    recorded,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.network import Case, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters


@np.errstate(all="ignore")
def argument_slopes(
    scope: NodeScope, case: Case, parameters: Parameters, states: States, reader: Reader, needed: Flags
) -> list[Floats]:
    """Return the derivative in each `argument_value`, (*batch, size). It is NaN where there is none."""
    distribution, name = case.distribution, case.distribution.family
    if not scope.variable.discrete and (scope.variable.name, 0) not in reader.rows.ranges:
        needed = needed & ~np.isnan(recorded(scope, reader))
    eta = case_eta(scope, case, parameters, states, reader, needed)
    multipliers = [argument_multiplier(case, reader, needed, parameters, number) for number in range(len(eta))]
    own = states.get(Ref(scope.variable.name), np.zeros(1, dtype=int))
    if name == "Within":
        return [np.full((1, 1), np.nan)]
    if name == "Cat":
        return [(own[..., None] == np.arange(scope.variable.size)) - np.exp(case_log_table(case, eta))]
    if name == "Ordinal":
        return [slopes * by[:, None] for slopes, by in zip(_ordinal_scores(eta, own), multipliers, strict=True)]
    if scope.variable.discrete:
        scores: Eta = UNIVARIATE[name].expansion(eta, 1.0 * (own == distribution.success)).score
    else:
        scores = _numeric_scores(scope, case, eta, states, reader)
    found = []
    for number, (argument, scale) in enumerate(zip(distribution.arguments, UNIVARIATE[name].scales, strict=True)):
        value = argument_value(scope, case, parameters, states, reader, needed, number)
        _, slope, _ = link_expansion(scale, argument.link, value, multipliers[number])
        found.append(np.where(needed, scores[number] if slope is None else scores[number] * slope, 0.0)[..., None])
    return found


def _numeric_scores(scope: NodeScope, case: Case, eta: Eta, states: States, reader: Reader) -> Eta:
    family, y = NUMERIC[case.distribution.family], recorded(scope, reader)
    if within := reader.rows.ranges.get((scope.variable.name, 0)):
        return family.range_expansion(eta, within).score
    scores: Eta = family.expansion(eta, y).score
    for below, holds in enumerate(censored(case, states)):
        if holds.any():
            tail = family.tail_expansion(eta, y, bool(below)).score
            scores = [np.where(holds, new, old) for new, old in zip(tail, scores, strict=True)]
    return scores


def _ordinal_scores(eta: Eta, own: Ints) -> tuple[Floats, Floats]:
    predictor, cuts = eta
    places = np.arange(cuts.shape[-1])
    is_lower, is_upper = own[..., None] == places + 1, own[..., None] == places
    lower, upper = np.where(is_lower, cuts, -np.inf).max(axis=-1), np.where(is_upper, cuts, np.inf).min(axis=-1)
    shift, of_lower, of_upper = (
        score[..., None] for score in ORDINAL.expansion((predictor, lower, upper), lower).score
    )
    return shift, is_lower * of_lower + is_upper * of_upper
