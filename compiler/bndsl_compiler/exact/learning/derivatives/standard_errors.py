"""Standard errors from the observed information at a fit, and by the delta method for the derived parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import numpy as np

from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.information import Information, Inverse
from bndsl_compiler.exact.learning.derivatives.surface import Surface, at_maximum
from bndsl_compiler.exact.learning.m_step.tables import (
    free_states,
    from_table_rows,
    shared_out,
    table_rows,
    total_counts,
)
from bndsl_compiler.exact.learning.nonlinear.structure import all_cases, is_nonlinear
from bndsl_compiler.exact.learning.source import RowSource, decisions_as_inputs, source_of, without_determined_lags
from bndsl_compiler.exact.learning.statistics.layout import layouts
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE
from bndsl_compiler.ir.distributions import LIKELIHOOD, TABLE
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.network import Network, case_parameters, parameter_uses
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameter, Parameters
from bndsl_compiler.ir.priors import hyperparameters, with_hyperparameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows, is_missing
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_grammar.diagnostics import listing

_BUDGET = 1.5e9  # operations of about 2 ns. A block that takes few more gradients than the fit did is always allowed
_PER_INTEGRAL = 20  # times as many operations
_PER_LINE, _PER_NUMBER = 1e5, 5  # the operations of a gradient: for each line of the model, and each number it reads
_AT_ONCE = 32  # directions
_INVOLVED = 1e-4  # the least share of an entry's gradient that lies along a ridge, if the entry is not identified
_BLURRED = 1e-2  # the same, where the E step is approximate
_VAGUE, _CLEAR_FALL = 10, 0.02  # a standard error over its estimate; a fall of the objective
_ENDLESS = "There is no standard error for {}, where going further from 0 always fits at least as well."
_FLAT = "The likelihood is flat at the estimates of {}, so very different values fit as well."


@dataclass(frozen=True, eq=False)
class StandardErrors:
    values: Parameters  # NaN where an entry is fixed, anchored, on a boundary, uninformed or not identified
    reason: str = ""  # why others are missing
    approximate: str = ""  # the E step's method, where it is not exact
    _coordinates: Coordinates | None = None
    _inverses: Sequence[Inverse] = ()
    _counts: Mapping[Parameter, Floats] = field(default_factory=dict)

    def draws(self, count: int, rng: np.random.Generator) -> list[Parameters]:
        """Sample the estimates' asymptotic distribution. What has no standard error stays at its estimate."""
        if not (coordinates := self._coordinates):
            return []
        points = np.tile(coordinates.origin, (count, 1))
        for blocks, sqrt, _ in self._inverses:
            points[:, blocks] += np.moveaxis(sqrt @ rng.standard_normal((*blocks.shape, count)), 2, 0)
        with np.errstate(all="ignore"):
            return [
                {**values, **{p.name: shared_out(p, values[p.name], rng.gamma(own)) for p, own in self._counts.items()}}
                for values in map(coordinates.values, points)
            ]


@np.errstate(all="ignore")
def standard_errors(
    network: Network, fit: Fit, rows: Rows | RowSource, unidentified: Collection[str] = ()
) -> StandardErrors:
    """Invert the curvature of the log likelihood plus the log prior. `unidentified` is what `identify` names."""
    errors = {name: np.full(parameter.shape, np.nan) for name, parameter in network.parameters.items()}
    if not fit.converged:
        return StandardErrors(errors, "There are no standard errors, since the fit did not converge.")
    source, values = source_of(rows), with_derived(network.parameters, fit.parameters)
    network = without_determined_lags(decisions_as_inputs(network), values, source)
    surface = Surface(network, values, source, by_differences=fit.approximate == PLAIN_LAPLACE)
    if names := surface.at_fence(values):
        return StandardErrors(
            errors, f"There are no standard errors, since {listing(names)} is at the edge of a prior."
        )
    counts = _plain_tables(surface)
    errors |= {
        parameter.name: _multinomial(parameter, values[parameter.name], own) for parameter, own in counts.items()
    }
    held = {parameter.name for parameter in counts}
    declared = {
        name: replace(p, free=np.zeros_like(p.free)) if name in held else p for name, p in network.parameters.items()
    }
    coordinates = Coordinates(declared, values)
    labels, exact = _block_labels(surface, coordinates), surface.exact_information(coordinates)
    if exact:
        labels = 2 * labels + exact[0]
    sizes = np.bincount(labels)[labels]
    skipped = (_cost(surface, coordinates, sizes, bool(fit.approximate)) > _BUDGET) & (sizes > 2 * fit.iterations)
    skipped &= ~exact[0] if exact else True
    reason = ""
    if names := [name for name, span in coordinates.spans.items() if skipped[span].any()]:
        reason = f"The standard errors of {listing(names)} were not computed, since that would take too long."
    inverses: list[Inverse] = []
    if not skipped.all():
        surface, units, _ = at_maximum(surface, coordinates, ~skipped)
        regression = surface.complete and not (surface.prior or is_nonlinear(network, values))
        labels, known = np.where(units > 0, labels, -1), exact[0] if exact else np.zeros(len(labels), dtype=bool)
        groups = [*_groups(np.where(known, labels, -1)), *_groups(np.where(known, -1, labels))]
        inverses = Information(surface, coordinates, units, groups, exact).inverse(
            coordinates.origin, regression, bool(unidentified)
        )
        involved = _BLURRED if surface.approximate else _INVOLVED
        if not regression and (endless := _running_off(surface, coordinates, units, inverses)).any():
            units = np.where(endless, 0.0, units)
            reason = f"{reason} {_ENDLESS.format(listing(_labels(coordinates, endless)))}".lstrip()
        found, flat = delta_method(coordinates, units, inverses, unidentified, involved)
        if flat and not unidentified:
            reason = f"{reason} {_FLAT.format(listing(flat))}".lstrip()
        errors |= {name: own for name, own in found.items() if name not in held}
    return StandardErrors(errors, reason, surface.approximate, coordinates, inverses, counts)


def _plain_tables(surface: Surface) -> dict[Parameter, Floats]:
    """Return the counts of the tables that have a closed form: the rows are complete, and nothing else reads them."""
    network = surface.network
    if not surface.complete:
        return {}
    others = {n for case in all_cases(network) if case.distribution.role is not TABLE for n in case_parameters(case)}
    others |= with_sources(network.parameters, [n for n, p in network.parameters.items() if p.formula is not None])
    others |= surface.prior.names if surface.prior else set()
    tables = (p for name, p in network.parameters.items() if p.kind.is_probability and name not in others)
    return {p: total_counts(p, surface.counts.get(p.name)) for p in tables if p.any_free and not (p.tied or p.ordered)}


def _multinomial(parameter: Parameter, value: Floats, counts: Floats) -> Floats:
    shares = table_rows(parameter, value) * free_states(parameter)
    rest = shares.sum(axis=1, keepdims=True) - shares
    variances = shares * rest / counts.sum(axis=1, keepdims=True)
    return from_table_rows(parameter, np.sqrt(np.where((counts > 0) & (rest > 0), variances, np.nan)))


def _block_labels(surface: Surface, coordinates: Coordinates) -> Ints:
    """Label the coordinates so that the information between different labels is 0, and no derived value reads two.

    A line links its parameters, and a variable with missing values, or a censored parent, links the lines that mention
    it. Where all the lines index their parameters alike, each cell is a block of its own.
    """
    network, declared = surface.network, coordinates.declared
    gaps, linked, mixed = _incomplete_variables(surface), list[list[str]](), set[str]()
    for name, parameter in declared.items():
        if parameter.formula is not None or hyperparameters(parameter):
            linked.append([source for source in with_hyperparameters(declared, [name]) if source in coordinates.spans])
            mixed.update(linked[-1])
    for node, cases in network.nodes.items():
        missing = [f"#{name}" for name in (node, *network.parents[node]) if name in gaps]
        for case in cases:
            uses = [
                use for use in parameter_uses(case) if declared[use[0]].any_free or declared[use[0]].formula is not None
            ]
            names = [name for name in with_sources(declared, dict(uses)) if name in coordinates.spans]
            linked.append(names + missing)
            if missing or len({indexes for _, indexes in uses}) > 1 or any(not indexes for _, indexes in uses):
                mixed.update(names)
    mixed.update(name for name in coordinates.spans if declared[name].tied or declared[name].ordered)
    members = {*coordinates.spans, *(f"#{name}" for name in gaps)}
    labels, count = np.zeros(len(coordinates.origin), dtype=int), 0
    for component in connected_components(sorted(members), (pair for names in linked for pair in pairwise(names))):
        names = [name for name in component if name in coordinates.spans]
        for name in names:
            labels[coordinates.spans[name]] = count + coordinates.charts[name].cells * mixed.isdisjoint(names)
        count = 1 + max([count, *(labels[coordinates.spans[name]].max(initial=0) for name in names)])
    return labels


def _incomplete_variables(surface: Surface) -> Collection[str]:
    network, source = surface.network, surface.source
    if surface.complete:
        return ()
    if (rows := source.sample(network)).total_weight < source.total_weight:
        return network.nodes.keys()
    censored = {parent for parents in network.parents.values() for parent in parents if censoring_of(network, parent)}
    missing = {name for name in network.nodes if name not in rows.columns or is_missing(rows.columns[name]).any()}
    return missing | censored


def _cost(surface: Surface, coordinates: Coordinates, sizes: Ints, approximate: bool) -> Floats:
    """Estimate the operations that the information takes, if the largest block has each of these sizes."""
    network, source = surface.network, surface.source
    rows = source.sample(network)
    count = rows.count * source.total_weight / rows.total_weight
    each = 0.0
    for layout in layouts(network).values():
        width = 1 + len(layout.columns)
        each += _PER_LINE + _PER_NUMBER * width**2 * min(layout.cell_count, count)
        if not surface.complete or layout.case.distribution.role is LIKELIHOOD:
            each += _PER_NUMBER * count * (width + layout.size) * (_PER_INTEGRAL if approximate else 1)
    differenced = coordinates.of(surface.differenced).sum()
    return 2 * sizes * each * (1 + 2 * differenced) + sizes**3.0 / 3


def _groups(labels: Ints) -> Iterator[Ints]:
    """Yield the blocks of each size, (blocks, size). A negative label is in none."""
    order = np.argsort(labels, kind="stable")
    order = order[labels[order] >= 0]
    sizes = np.bincount(labels[order])[labels[order]]
    return (order[sizes == size].reshape(-1, size) for size in np.unique(sizes))


def _running_off(surface: Surface, coordinates: Coordinates, units: Floats, inverses: Sequence[Inverse]) -> Flags:
    """Flag the coefficients that fit as well at twice their size, and far worse at 0 than their curvature says."""
    origin, endless = coordinates.origin, np.zeros(len(coordinates.origin), dtype=bool)
    if all(case.distribution.role is not LIKELIHOOD for case in all_cases(surface.network)):
        return endless
    value = cache(lambda: surface.value(coordinates.values(origin)))
    for blocks, sqrt, _ in inverses:
        variances, sizes = (sqrt**2).sum(axis=2), np.abs(origin[blocks])
        vague = (np.maximum(variances**0.5, units[blocks]) > _VAGUE * sizes) & (sizes * variances > 0)
        for number, row in np.argwhere(vague & ~coordinates.bounded[blocks]):
            place, move = blocks[number, row], np.zeros(len(origin))
            move[blocks[number]] = sqrt[number] @ sqrt[number, row] * origin[place] / variances[number, row]
            if value() - surface.value(coordinates.values(origin - move)) > _CLEAR_FALL:
                endless[place] = value() - surface.value(coordinates.values(origin + move)) < 1e-4
    return endless


def _labels(coordinates: Coordinates, flags: Flags) -> list[str]:
    return [label for name, span in coordinates.spans.items() for label in coordinates.charts[name].labels(flags[span])]


def delta_method(
    coordinates: Coordinates, units: Floats, inverses: Sequence[Inverse], unidentified: Collection[str], involved: float
) -> tuple[dict[str, Floats], list[str]]:
    """Return the standard error of every value, and the free parameters that lie along a ridge.

    A value reads at most one block of a group, so those all move together.
    """
    origin, values = coordinates.origin, coordinates.values(coordinates.origin)

    def norms(directions: Sequence[Floats]) -> dict[str, Floats]:
        squares = {name: np.zeros(np.shape(value)) for name, value in values.items()}
        for inverse, own in zip(inverses, directions, strict=True):
            columns = np.flatnonzero(own.any(axis=(0, 1)))
            for start in range(0, len(columns), _AT_ONCE):
                moves = np.zeros((len(some := columns[start : start + _AT_ONCE]), len(origin)))
                moves[:, inverse.blocks] = np.moveaxis(own[..., some], 2, 0)
                for name, rates in coordinates.rates(origin, moves).items():
                    squares[name] += (rates * rates).sum(axis=0)
        return {name: np.sqrt(own) for name, own in squares.items()}

    errors, ridges = norms([own.sqrt for own in inverses]), norms([own.null for own in inverses])
    lacking = {name: np.zeros(np.shape(value), dtype=bool) for name, value in values.items()}
    if any(map(np.any, ridges.values())):
        sizes = norms([units[own.blocks][..., None] * np.eye(own.blocks.shape[1]) for own in inverses])
        lacking = {name: ridge > involved * sizes[name] for name, ridge in ridges.items()}
    marked = dict(values)
    for name, chart in coordinates.charts.items():
        # A prior gives a curvature to what the data leaves open.
        hidden_ridge = name in unidentified and not lacking[name].any()
        marked[name] = np.where(chart.entries(units[coordinates.spans[name]] == 0) | hidden_ridge, np.nan, values[name])
    marked = dict(with_derived(coordinates.declared, marked))
    for name, own in errors.items():
        errors[name] = np.where((own > 0) & np.isfinite(own + marked[name]) & ~lacking[name], own, np.nan)
    return errors, [name for name in coordinates.charts if lacking[name].any()]
