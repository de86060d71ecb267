"""Evaluates a numeric likelihood node: its density, its marginal and its quantiles."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.mixture import FamilyMixture, Part
from bndsl_compiler.exact.distributions.validity import require_moderate, require_trials
from bndsl_compiler.exact.node_scope.arguments import case_eta, case_family
from bndsl_compiler.exact.node_scope.linear import (
    linear_predictor,
)
from bndsl_compiler.exact.node_scope.scope import (
    NodeScope,
    States,
    by_case,
    case_numbers,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import FAMILIES, GIVEN, LINEAR_GAUSSIAN, Support
from bndsl_compiler.ir.network import Case, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.transforms.binning import Binned


def log_likelihood(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> Floats:
    """Return log p(y | parents), (*batch), of a numeric likelihood node. It is 0 where missing or not `needed`.

    For a censored value, or a range in the rows, it is the log of a probability. It is -inf where a link overflows.
    """
    name = scope.variable.name
    within, y = reader.rows.ranges.get((name, 0)), recorded(scope, reader)
    needed = needed if within else needed & ~np.isnan(y)

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats, Floats]:
        if case.distribution.role is GIVEN:
            return np.zeros(1), np.full(1, np.inf)
        eta, family = case_eta(scope, case, parameters, states, reader, applies), case_family(case)
        logs = NUMERIC[family].log_within(eta, within) if within else case_log_likelihood(case, eta, y, states)
        return logs, eta[0] if family == "Binomial" else np.full(1, np.inf)

    logs, trials = by_case(scope, states, needed, of_case, (0, 0))
    require_trials(name, y, trials, reader, needed, scope.cases[-1].span)
    return np.where(needed, np.fmax(logs, -np.inf), 0.0)


def case_log_likelihood(case: Case, eta: Eta, y: Floats, states: States) -> Floats:
    """Return the log density of a numeric case, or the log probability of a tail where it is censored."""
    family = NUMERIC[case_family(case)]
    logs = family.log_prob(eta, y)
    for below, holds in enumerate(censored(case, states) if case.distribution.censoring else ()):
        if holds.any():
            logs = np.where(holds, family.log_tail(eta, y, bool(below)), logs)
    return logs


def require_moderate_arguments(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags
) -> None:
    """Raise an error where a link of a numeric likelihood node overflows."""
    numbers = case_numbers(scope, states)
    for number, case in enumerate(scope.cases):
        if (applies := needed & (numbers == number)).any():
            eta = case_eta(scope, case, parameters, states, reader, applies)
            require_moderate(scope.variable.name, case_family(case), eta, reader, applies, case.span)


def density_counts(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> Floats | None:
    """Return 0 where `log_likelihood` is of a point mass and 1 elsewhere, or None if there is no point mass.

    A point mass outweighs any density. A censored value counts as a density, so that it never outweighs one.
    """
    if all(case_family(case) != "Normal" for case in scope.cases):
        return None
    needed = needed & ~np.isnan(recorded(scope, reader))

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case_family(case) != "Normal":
            return (np.ones(1),)
        points = NUMERIC["Normal"].is_point(case_eta(scope, case, parameters, states, reader, applies))
        return (np.where(points & applies & ~np.logical_or(*censored(case, states)), 0.0, 1.0),)

    counts = by_case(scope, states, needed, of_case, (0,))[0]
    return None if counts.all() else counts


def numeric_mixture(
    scope: NodeScope,
    parameters: Parameters,
    states: States,
    reader: Reader,
    weights: Floats,
    missing: Flags,
    checked: Flags | bool = True,
) -> FamilyMixture:
    """Return a numeric likelihood node's marginal, from the posterior `weights` of the `states`.

    It has weight in the rows that are `missing`. Any other row has its recorded value, or what censoring says of it.
    A link that overflows is an error where it is `checked`.
    """
    shape = np.broadcast_shapes(weights.shape, (reader.count,))
    y, numbers = np.where(missing, np.nan, recorded(scope, reader)), case_numbers(scope, states)
    is_recorded, known, parts = ~np.isnan(y), np.zeros(shape), []

    def flat(array: Floats) -> Floats:
        return (array if np.shape(array) == shape else np.broadcast_to(array, shape)).reshape(-1, reader.count)

    for number, case in enumerate(scope.cases):
        above, below = (flags & is_recorded for flags in censored(case, states))
        own, uncertain = weights * (numbers == number), missing | above | below
        known += np.where(is_recorded & ~uncertain, own, 0.0)
        if (needed := (own > 0) & uncertain).any():
            eta, name = case_eta(scope, case, parameters, states, reader, needed), case_family(case)
            require_moderate(scope.variable.name, name, eta, reader, needed & checked, case.span)
            bounds = _truncation(case, eta, y, above, below)
            parts.append(
                Part(name, flat(own * uncertain), [*map(flat, eta)], bounds and (flat(bounds[0]), flat(bounds[1])))
            )
    if known.any() or not parts:  # a recorded value is a Gaussian with no variance
        parts.append(Part("Normal", flat(known), (y[None], np.full((1, 1), -np.inf))))
    mixture, within = FamilyMixture(tuple(parts)), reader.rows.ranges.get((scope.variable.name, 0))
    return mixture.truncated(within) if within else mixture


def _truncation(case: Case, eta: Eta, y: Floats, above: Flags, below: Flags) -> tuple[Floats, Floats] | None:
    """Return the bounds, low < Y ≤ high, that the case's bin or its censoring sets, if there are any."""
    family = NUMERIC[case_family(case)]
    if isinstance(case.distribution, Binned):
        return family.bounds(eta, case.distribution.bins[0])
    if case.distribution.censoring and (above | below).any():
        return np.where(above, family.before(eta, y), -np.inf), np.where(below, y, np.inf)
    return None


def sample_numeric(scope: NodeScope, parameters: Parameters, states: States, reader: Reader, uniform: Floats) -> Floats:
    """Sample a numeric likelihood node, (rows,), as its quantile at a level for each row. Nothing is censored."""

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case.distribution.role is GIVEN:
            return (recorded(scope, reader),)
        if case.distribution.role is LINEAR_GAUSSIAN:  # `do` sets some steps by a copy without noise
            return (linear_predictor(scope, case, parameters, states, reader, applies)[..., 0],)
        eta, name = case_eta(scope, case, parameters, states, reader, applies), case_family(case)
        require_moderate(scope.variable.name, name, eta, reader, applies, case.span)
        values = NUMERIC[name].quantile(eta, uniform)
        if (support := FAMILIES[name].support) in (Support.POSITIVE, Support.UNIT):  # a draw may round to an open end
            values = values.clip(np.finfo(float).tiny, np.nextafter(1, 0) if support is Support.UNIT else None)
        return (values,)

    return by_case(scope, states, True, of_case, (0,))[0]


def recorded(scope: NodeScope, reader: Reader) -> Floats:
    """Return a scalar node's own column, which is NaN where it is missing."""
    name = scope.variable.name
    return reader.cells(Ref(name, component=0)) if name in reader.rows.columns else np.full(reader.count, np.nan)


def censored(case: Case, states: States) -> tuple[Flags, Flags]:
    """Flag where the variable is at least its recorded value, and where it is at most that. The first clause counts."""
    above = below = np.zeros(1, dtype=bool)
    for censoring in case.distribution.censoring:
        holds = np.isin(states[censoring.condition.ref], censoring.condition.states) & ~above & ~below
        above, below = (above, below | holds) if censoring.below else (above | holds, below)
    return above, below
