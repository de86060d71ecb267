"""Each engine as a function from values to a term for each row, planned once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Request
from bndsl_compiler.exact.dynamic.inference import Inference
from bndsl_compiler.exact.dynamic.series import series_logliks
from bndsl_compiler.exact.dynamic.substitution import substituted
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.groups.mixed.integrals import GaussHermite
from bndsl_compiler.exact.groups.mixed.mode import Design, Mode, find_mode
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.posterior.diagnostics import log_sum
from bndsl_compiler.exact.quadrature.batch import TABLE_NODES, row_marginals
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE, QUADRATURE, Effort
from bndsl_compiler.exact.quadrature.rules import hermite_grid
from bndsl_compiler.exact.static.errors import NotExactInSeries
from bndsl_compiler.ir.groups import Grouping, group_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows

_NODES = 900  # this gives the orders 30, 9 and 5 for one, two and three effects

Run = Callable[[Parameters], tuple[Floats, str]]


def of_table(count: int, network: Network, rows: Rows) -> Run:
    """An integral gets the effort that it would in a table of `count` rows."""

    def run(values: Parameters) -> tuple[Floats, str]:
        found = row_marginals(network, values, rows, (), Effort.shared(TABLE_NODES, count))
        return found.logliks, found.approximate

    return run


def of_series(point: Parameters, network: Network, rows: Rows) -> Run:
    with suppress(NotExactInSeries):
        inference = Inference(TwoSlice(substituted(network, point, rows), rows, {}), Request(frozenset()))
        return lambda values: inference.run(values)[:2]
    return partial(series_logliks, network, rows=rows)


def of_groups(network: Network, rows: Rows) -> Run:
    """One of the rows that share their levels has the term for them all."""
    model = GroupedModel(network, rows)

    def run(values: Parameters) -> tuple[Floats, str]:
        solution = model.solve(values)
        return solution.by_row, solution.total.approximate

    return run


def of_mixed(point: Parameters, order: int, network: Network, rows: Rows) -> Run:
    """The same for a mixed model, by quadrature of this order, or else Laplace's method."""
    model, noises = mixed_model(network, point, rows), list[Floats]()
    assert model and model.rows.lines is not None
    at, effects = model.rows.lines, model.effects
    homes = np.zeros(effects.size, dtype=np.intp)  # a row for each noise
    homes[effects.cliques] = at

    def run(values: Parameters) -> tuple[Floats, str]:
        mode = effects_mode(model, values, noises[0] if noises else np.zeros(effects.size))
        noises[:] = noises or [mode.noise]
        logs = np.concatenate([own.logliks(values, mode.predictor[span]) for span, own in model.spans]) * model.weights
        found = sums(homes, -mode.factor.log_pivots / 2, rows.count)
        if not order:
            found += sums(at, logs, rows.count) - sums(homes, mode.noise**2 / 2, rows.count)
            return found, "" if model.gaussian else PLAIN_LAPLACE
        first = next(iter(effects.groupings.values())).first
        found += sums(at, logs - mode.expansion[0], rows.count)
        return found + sums(at[first], GaussHermite(mode, order).by_level, rows.count), QUADRATURE

    return run


def given_the_others(point: Parameters, by_quadrature: bool, network: Network, rows: Rows) -> Run:
    """Each row's log likelihood given the other rows, in a mixed model with at most one observation in a row.

    That is its harmonic mean under the effects' posterior. With Laplace's method, the row's own share is taken out of
    its predictor's posterior instead (Vehtari and others, 2016), which is exact in a Gaussian model.
    """
    model = mixed_model(network, point, rows)
    assert model and model.rows.lines is not None
    at, order = model.rows.lines, max(int(_NODES ** (1 / (len(model.effects.cliques) + 1))), 3)

    def run(values: Parameters) -> tuple[Floats, str]:
        design = (mode := effects_mode(model, values, np.zeros(model.effects.size))).design
        logs = np.hstack([own.logliks(values, mode.predictor[span]) for span, own in model.spans])

        def changes(predictors: Floats) -> Floats:
            return np.fmax((model.expansion(values, predictors)[0] - mode.expansion[0]) / model.weights, -1e300)

        if by_quadrature:
            weights, noise, _ = GaussHermite(mode, order).posterior(slice(None))
            logs -= log_sum((np.log(weights) - changes(design.offset + (noise * design.loadings).sum(axis=1))).T)
        else:
            variances = (matvec(mode.factor.covariances(), design.loadings) * design.loadings).sum(axis=0)
            (nodes,), log_weights = hermite_grid(1 if model.gaussian else 9, 1)
            (slopes, bends), moves = mode.expansion[1:] / model.weights, np.outer(nodes, np.sqrt(variances))
            terms = changes(mode.predictor + moves) - slopes * moves + bends * moves**2 / 2
            logs += log_sum((terms + (log_weights - nodes**2 / 2)[:, None]).T) - np.log(2 * np.pi) / 2
            logs += (np.log(left := 1 - bends * variances) - slopes**2 * variances / left) / 2
        return sums(at, logs, rows.count), ""

    return run


def mixed_model(network: Network, point: Parameters, rows: Rows) -> MixedModel | None:
    """Return the model, whose observations have the number of their row as their line."""
    return MixedModel.of(network, point, replace(rows, lines=np.arange(rows.count)))


def effects_mode(model: MixedModel, values: Parameters, start: Floats) -> Mode:
    predictors, effects = model.predictors(values), model.effects
    loadings = model.loadings(
        predictors.departures, {n: effects.conditional(n, values).cov_sqrt for n in effects.places}
    )
    design = Design(model, values, predictors.offset, loadings, np.zeros((0, model.rows.count)), np.zeros((0, 1)))
    return find_mode(design, np.zeros(0), start, False)


def outermost(network: Network, rows: Rows) -> tuple[tuple[str, ...], Grouping] | None:
    """Return the grouping in whose levels all the others are nested, or None if some are crossed."""
    groupings = {groups: Grouping.of(rows, groups) for groups in group_variables(network)}
    groups, outer = min(groupings.items(), key=lambda item: item[1].size)
    nested = all(np.array_equal(outer.codes[own.first][own.codes], outer.codes) for own in groupings.values())
    return (groups, outer) if nested else None
