"""Integrates over unobserved numeric parents that are not Gaussian, by completing each row with weighted values.

The likelihood of a completed row comes from the rest of the engine. A count is summed. Continuous values are mapped
from the whole line to their support, and the rules of `rules.py` adapt to that integrand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.node_scope import (
    NodeScope,
    case_eta,
    case_numbers,
    linear_gaussian,
    linear_terms,
    node_scope_of,
    sample_numeric,
)
from bndsl_compiler.exact.quadrature.gaps import censored_rows, nonlinear_links
from bndsl_compiler.exact.quadrature.groups import ragged_range, with_values
from bndsl_compiler.exact.quadrature.integrand import Factor, Integrand, log_normal, log_sums
from bndsl_compiler.exact.quadrature.methods import QUADRATURE, Effort
from bndsl_compiler.exact.quadrature.rules import integrate
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.equations import possible
from bndsl_compiler.ir.distributions import Support
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Distribution, Network, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows

Logliks = Callable[[Network, Rows], Floats]

_LEVELS = (0.0, 1e-7, 0.16, 0.5, 0.84, 1 - 1e-7, 1.0)
_FARTHEST = 200.0  # on the log or logit scale
_NEGLIGIBLE = 1e-10  # of a row's likelihood
_MOST_WIDENINGS = 12


class Completion(NamedTuple):
    network: Network  # in which the completed values are not censored
    rows: Rows
    owners: Ints  # the row that each of them completes
    weights: Floats  # which add up to 1 for each owner
    logliks: Floats  # of the original rows
    errors: Floats
    method: str


class _Outline(NamedTuple):
    """Roughly where a variable lies before its children are seen. The last axis is the rows."""

    quantiles: Floats  # (levels, configurations of its discrete parents, rows); NaN for an impossible configuration
    low: Floats  # with `high`, the ends of its support, narrowed by censoring or a range
    high: Floats
    thresholds: Floats  # (any, rows): where a comparison that reads it changes

    def span(self, level: int) -> tuple[Floats, Floats]:
        return np.fmin.reduce(self.quantiles[level]), np.fmax.reduce(self.quantiles[-1 - level])

    def unbounded(self, x: Floats) -> Floats:
        above, below = np.log(x - self.low), np.log(self.high - x)
        finite_low, finite_high = np.isfinite(self.low), np.isfinite(self.high)
        return np.where(finite_low | finite_high, np.where(finite_low, above, 0) - np.where(finite_high, below, 0), x)

    def placement(self) -> tuple[Floats, Floats]:
        """Return a centre and a scale for `unbounded` values."""
        first, last = self.span(2)
        start, stop = self.unbounded(first), self.unbounded(last)
        inside, sides = np.isfinite(stop - start) & (stop > start), np.isfinite(self.low) * 1 - np.isfinite(self.high)
        beyond = np.nan_to_num(sides * np.log(last - first), posinf=0.0, neginf=0.0)
        centre = np.where(inside, (start + stop) / 2, np.where(np.isinf(self.low) & np.isinf(self.high), first, beyond))
        return centre, np.where(inside, (stop - start) / 2, 1.0)


def complete(
    network: Network, parameters: Parameters, rows: Rows, names: Sequence[str], logliks: Logliks, effort: Effort
) -> Completion:
    """Complete the first of the variables, which every row lacks, and with a continuous one all those up to a count."""
    continuous = tuple(takewhile(lambda name: not network.variables[name].is_count, names))
    names = continuous or tuple(names[:1])
    columns, exact = [(name, 0) for name in names], _never_censored(network, names)
    plain = replace(
        rows, weights=None, ranges={key: within for key, within in rows.ranges.items() if key not in columns}
    )

    def completed(owners: Ints, values: Floats) -> Rows:
        numbers = len(owners) * (1 + sum(np.size(cells) for cells in rows.columns.values()) / rows.count)
        require_memory(32 * numbers, f"summing over the missing values of `{names[0]}`")
        return with_values(network, plain.take(owners), columns, values)

    def log_joint(owners: Ints, values: Floats) -> Floats:
        return logliks(exact, completed(owners, values))

    with np.errstate(all="ignore"):
        outlines = _outlines(network, parameters, rows, names)
        owners, values, logs, errors, method = (
            _integrated(outlines, log_joint, effort) if continuous else _summed(outlines[0], log_joint)
        )
        totals = log_sums(owners, logs, rows.count)
        weights = np.exp(logs - totals[owners])
    kept = np.flatnonzero(weights > _NEGLIGIBLE / 100)
    found = completed(owners[kept], values[:, kept])
    return Completion(exact, found, owners[kept], weights[kept], totals, errors, method)


def _summed(outline: _Outline, log_joint: Callable[[Ints, Floats], Floats]) -> tuple[Ints, Floats, Floats, Floats, str]:
    """Sum over a window of counts, which is widened at each end until the terms there are negligible."""
    low, high = (np.clip(end, outline.low, outline.high) for end in outline.span(1))
    count, parts = len(low), []
    totals, edges, added = np.full(count, -np.inf), np.full((2, count), -np.inf), [(low, high)]
    for _ in range(_MOST_WIDENINGS):
        for first, last in added:
            sizes = np.maximum(last - first + 1, 0)
            require_memory(64 * sizes.sum(), "summing over the values of a missing count")
            if sizes.any():
                owners, steps = ragged_range(sizes.astype(int))
                logs = log_joint(owners, (values := first[owners] + steps)[None])
                parts.append((owners, values, logs))
                totals = np.logaddexp(totals, log_sums(owners, logs, count))
                for edge, end in zip(edges, (low, high), strict=True):
                    edge[owners[values == end[owners]]] = logs[values == end[owners]]
        width = (high - low) // 2 + 2
        tails = np.where([low > outline.low, high < outline.high], np.fmin(np.exp(edges - totals) * width, 1.0), 0.0)
        if not (wider := tails > 10 * _NEGLIGIBLE).any():
            break
        lower, higher = (
            np.maximum(low - width * wider[0], outline.low),
            np.minimum(high + width * wider[1], outline.high),
        )
        added, low, high = [(lower, low - 1), (high + 1, higher)], lower, higher
    owners, values, logs = map(np.concatenate, zip(*parts or [(np.arange(0), low[:0], low[:0])], strict=True))
    return owners, values[None], logs, tails.sum(axis=0), QUADRATURE


def _integrated(
    outlines: Sequence[_Outline], log_joint: Callable[[Ints, Floats], Floats], effort: Effort
) -> tuple[Ints, Floats, Floats, Floats, str]:
    """Integrate over z. The unbounded value is centre + scale · 2·sinh(z/2), which reaches far into heavy tails."""
    centre, scale = np.array([outline.placement() for outline in outlines]).swapaxes(0, 1)
    low, high = np.array([(outline.low, outline.high) for outline in outlines]).swapaxes(0, 1)
    size, count = centre.shape

    def values_at(owners: Ints, z: Floats) -> tuple[Floats, Floats]:
        x, log_slope = _bounded(
            centre[:, owners] + 2 * scale[:, owners] * np.sinh(z / 2), low[:, owners], high[:, owners]
        )
        return x, (log_slope + np.log(scale[:, owners] * np.cosh(z / 2))).sum(axis=0)

    def log_ratio(sources: Ints, z: Floats) -> Floats:
        owners = sources.repeat(z.shape[2])
        x, logs = values_at(owners, np.clip(z, -100, 100).swapaxes(0, 1).reshape(size, -1))
        return (logs + log_joint(owners, x)).reshape(len(z), -1) - log_normal(z)

    # Where a discrete parent is missing, each of its states may give a peak of its own.
    marks = np.full((count, size, max(len(one.quantiles[3]) + len(one.thresholds) for one in outlines)), np.nan)
    for axis, outline in enumerate(outlines):
        medians = np.where(np.isfinite(outline.quantiles[3]).sum(axis=0) > 1, outline.quantiles[3], np.nan)
        places = outline.unbounded(np.vstack([medians, outline.thresholds]))
        marks[:, axis, : len(places)] = 2 * np.arcsinh((places - centre[axis]) / scale[axis] / 2).T
    factor = Factor(log_ratio, np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1)), marks)
    if size == 1:  # it may jump at the edge of a child's support, and panels need the fewest passes of the engine
        factor = factor._replace(
            marks=np.where(np.isfinite(marks), marks, 0.0), bounds=np.tile([-np.inf, np.inf], (count, 1, 1))
        )
    (owners, z, logs), errors, method = integrate(Integrand([factor], np.arange(count), size), effort)
    return owners, values_at(owners, z.T)[0], logs, errors, method


def _bounded(t: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Invert `_Outline.unbounded`, and return the log of the derivative as well."""
    has_low, has_high, near = np.isfinite(low), np.isfinite(high), np.clip(t, -_FARTHEST, _FARTHEST)
    kinds, grown = [has_low & has_high, has_low, has_high], np.exp(near)
    x = np.select(kinds, [low + (high - low) * grown / (1 + grown), low + grown, high - 1 / grown], t)
    log_slope = np.select(kinds, [np.log(high - low) + near - 2 * np.log1p(grown), near, -near], 0.0)
    inside = np.clip(x, np.nextafter(low, np.inf), np.nextafter(high, -np.inf))
    return inside, np.where((low < high) & ((near == t) | ~(has_low | has_high)), log_slope, -np.inf)


def _outlines(network: Network, parameters: Parameters, rows: Rows, names: Sequence[str]) -> list[_Outline]:
    """Pass down the ancestors of the variables, with each missing number at the middle of its own distribution."""
    found, filled = {}, rows
    for name in filter(ancestors(network, names).__contains__, network.nodes):
        node, cells = node_scope_of(network, name), rows.columns.get(name)
        if node.variable.discrete or (name not in names and cells is not None and not np.isnan(cells).any()):
            continue
        states, reader, shape = node.grid(), Reader(filled), (*node.shape, rows.count)
        allowed = np.broadcast_to(possible(states, rows), shape)
        if node.is_likelihood:
            levels = _LEVELS if name in names else (0.5,)
            each = [sample_numeric(node, parameters, states, reader, np.full(1, level)) for level in levels]
            quantiles = np.array([np.where(allowed, one, np.nan).reshape(-1, rows.count) for one in each])
            middle = np.nanmean(quantiles[len(levels) // 2], axis=0)[None]
        else:
            offset, weights, _ = linear_gaussian(node, parameters, states, reader, allowed)
            means = sum((weights[..., i] * reader.cells(ref)[:, None] for i, ref in enumerate(node.continuous)), offset)
            middle = np.nanmean(
                np.where(allowed[..., None], means, np.nan).reshape(-1, rows.count, means.shape[-1]), 0
            ).T
        if name in names:
            settled = all(filled.columns[ref.name] is rows.columns.get(ref.name) for ref in node.continuous)
            support = np.fmin.reduce(quantiles[0]), np.fmax.reduce(quantiles[-1])
            if node.variable.is_count:  # whose distribution function rounds to 0 and 1 within its support
                support = np.zeros(1), _most_trials(node, parameters, reader, allowed)
            elif not settled:
                support = np.full(1, -np.inf), np.full(1, np.inf)
            found[name] = _Outline(
                quantiles, *_ends(network, rows, name, *support), _thresholds(network, parameters, rows, name)
            )
        values = middle if cells is None else np.where(np.isnan(cells), middle, cells)
        filled = replace(filled, columns={**filled.columns, name: values})
    return [found[name] for name in names]


def _thresholds(network: Network, parameters: Parameters, rows: Rows, name: str) -> Floats:
    """Return the values at which a comparison of the variable changes. They are NaN where it lacks another number."""
    found, reader = [np.empty((0, rows.count))], Reader(rows)
    for child in nonlinear_links(network).get((name, 0), ()):
        node = node_scope_of(network, child)
        for one in (case.distribution for case in node.cases):
            if one.range and {ref.name for ref in node.continuous} <= {name, *rows.columns}:
                rest, weights = linear_terms(
                    network, one.terms, 1, node.continuous, parameters, node.grid(), reader, False
                )
                slopes = {ref: weights[..., 0, i] for i, ref in enumerate(node.continuous)}
                slope = slopes.pop(Ref(name, component=0))
                rest = sum((weight * reader.cells(ref) for ref, weight in slopes.items()), rest[..., 0])
                for end in (one.range.low, one.range.high):
                    found.append(
                        np.broadcast_to((end - rest) / slope, (*node.shape, rows.count)).reshape(-1, rows.count)
                    )
    return np.vstack(found)


def _most_trials(node: NodeScope, parameters: Parameters, reader: Reader, allowed: Flags) -> Floats:
    """Return the greatest value of a count in each row, which is infinite unless it is binomial."""
    most, states = np.zeros(allowed.shape), node.grid()
    for number, case in enumerate(node.cases):
        applies, bounded = allowed & (case_numbers(node, states) == number), case.distribution.family == "Binomial"
        most = np.where(
            applies, case_eta(node, case, parameters, states, reader, applies)[0] if bounded else np.inf, most
        )
    return most.reshape(-1, reader.count).max(axis=0)


def _ends(network: Network, rows: Rows, name: str, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Narrow the ends of a variable's support to what each row allows."""
    variable = network.variables[name]
    low = np.fmax(low, np.full(rows.count, -np.inf if variable.support is Support.REAL else 0.0))
    high = np.fmin(high, np.full(rows.count, 1.0 if variable.support is Support.UNIT else np.inf))
    if name in rows.columns:
        (above, below), recorded = censored_rows(network, name, rows), rows.columns[name][0]
        low, high = np.where(above, np.fmax(low, recorded), low), np.where(below, np.fmin(high, recorded), high)
    for child in rows.columns.keys() & nonlinear_links(network).get((name, 0), ()):
        if all(_is_trials(name, case.distribution) for case in network.nodes[child]):
            low = np.fmax(low, rows.columns[child][0])
    if within := rows.ranges.get((name, 0)):
        low, high = np.maximum(low, within.low), np.minimum(high, within.high)
        if variable.is_count:
            low, high = np.ceil(low), np.floor(high)
            low, high = low + ~within.contains(low), high - ~within.contains(high)
    return low, high


def _is_trials(name: str, distribution: Distribution) -> bool:
    """Return whether the variable is a binomial's number of trials, and so at least its count."""
    terms = [(term.parent and term.parent.name, term.scale, term.factor) for term in distribution.arguments[0].terms]
    return distribution.family == "Binomial" and not distribution.censoring and terms == [(name, 1.0, None)]


@lru_cache(maxsize=16)
def _never_censored(network: Network, names: tuple[str, ...]) -> Network:
    """Let the conditions for censoring never hold. They stay in place, so that the statistics keep their layout."""
    nodes = dict(network.nodes)
    for name in names:
        cases = []
        for case in nodes[name]:
            never = (replace(one, condition=replace(one.condition, states=())) for one in case.distribution.censoring)
            cases.append(replace(case, distribution=replace(case.distribution, censoring=tuple(never))))
        nodes[name] = tuple(cases)
    return network if nodes == network.nodes else replace(network, nodes=nodes)
