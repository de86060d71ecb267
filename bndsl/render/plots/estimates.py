"""Plots learned parameters with their intervals, and the objective of learning at each iteration."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bndsl.render.markup import shortened
from bndsl.render.palette import ACCENT, INK, RULE, SAMPLED, WASH
from bndsl.render.plots.panel import Panel, first_of, height_for, label_rows
from bndsl_compiler.ir.parameters import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELLED = 30
_MAX_DRAWN = 300  # levels; of more, so many are drawn, at evenly spaced ranks


class PlottedEntry(NamedTuple):
    """One entry of a parameter. A quantity that is unknown is NaN."""

    label: str
    learned: float
    true: float
    exact: tuple[float, ...]  # the ends of a 95% interval
    sampled: tuple[float, ...]


def trace_panel(trace: Sequence[float], method: str) -> Panel:
    return Panel("EM", partial(_curve, trace), remark="the objective before each iteration", heading=method)


def estimate_panel(
    name: str, entries: Sequence[PlottedEntry], count: int, sampler: str, point: str = "learned"
) -> Panel:
    """Return the panel of a parameter, which shows `entries` out of the `count` that it has."""
    bare = np.isnan([(entry.true, *entry.exact, *entry.sampled) for entry in entries]).all()
    draw, remark = partial(_intervals, entries, sampler, point), first_of(len(entries), count)
    return Panel(name, draw, height_for(len(entries)), repeats_table=bool(bare), remark=remark)


def posterior_panel(name: str, draws: Floats, weights: Floats, entry: PlottedEntry) -> Panel:
    """Return a histogram of a scalar's weighted draws, above its mean and its intervals."""
    return Panel(name, partial(_histogram, draws, weights, entry), 1.5)


def _histogram(draws: Floats, weights: Floats, entry: PlottedEntry, axes: Axes) -> None:
    ends = np.quantile(draws, [0.002, 0.998], weights=weights, method="inverted_cdf")
    heights, edges = np.histogram(draws, 30, tuple(ends), weights=weights)
    axes.stairs(heights / heights.max(), edges, fill=True, facecolor=WASH, edgecolor=ACCENT, linewidth=0.8)
    axes.hlines(-0.1, entry.exact[0], entry.exact[1], color=ACCENT, linewidth=3, alpha=0.7, label="95% interval")
    axes.plot(entry.learned, -0.1, "o", color=INK, markersize=4, label="mean")
    if np.isfinite(entry.sampled).all():
        axes.plot(entry.sampled, [-0.22] * 2, "|-", color=SAMPLED, linewidth=1, markersize=4, label="MCMC 95%")
    axes.set(yticks=[], ylim=(-0.32, 1.05))
    axes.spines["left"].set_visible(False)


def caterpillar_panel(
    name: str, group: str, levels: Sequence[str], values: Floats, ends: Sequence[Floats] = ()
) -> Panel:
    """Return a panel of the levels in the order of their values, with their 95% intervals if they have any."""
    draw = partial(_caterpillar, levels, values, ends)
    labelled = len(levels) <= _MAX_LABELLED
    remark = f"by {group}" if labelled else f"{len(levels):,} levels of {group}, in order"
    return Panel(name, draw, 0.75 * height_for(len(levels) if labelled else 16) + 0.2, remark=remark)


def _caterpillar(levels: Sequence[str], values: Floats, ends: Sequence[Floats], axes: Axes) -> None:
    order, many = np.argsort(-values, kind="stable"), len(levels) > _MAX_LABELLED
    rows = np.linspace(0, len(order) - 1, min(len(order), _MAX_DRAWN)).round().astype(int)
    if shown := [end[order[rows]] for end in ends]:
        axes.hlines(rows, *shown, color=ACCENT, linewidth=0.6 if many else 2, alpha=0.7, label="95% interval")
    axes.plot(values[order[rows]], rows, "o", color=INK, markersize=1.2 if many else 3.5, zorder=3)
    axes.axvline(values.mean(), color=RULE, linewidth=0.8, zorder=0)
    label_rows(axes, [levels[i] for i in order[: 1 if many else None]])
    if many:
        axes.set_yticks([0, len(order) - 1], [shortened(levels[i], 24) for i in order[[0, -1]]])
        axes.set_ylim(1.02 * len(order), -0.02 * len(order))


def _intervals(entries: Sequence[PlottedEntry], sampler: str, point: str, axes: Axes) -> None:
    labels, learned, true, exact, sampled = zip(*entries, strict=True)
    rows, has_exact = np.arange(len(entries)), np.isfinite(exact).any()
    axes.plot(learned, rows, "o", color=INK, markersize=4, zorder=3, label=point)
    if has_exact:
        axes.hlines(rows, *np.transpose(exact), color=ACCENT, linewidth=3, alpha=0.7, label="95% interval")
    if np.isfinite(sampled).any():
        low, high = np.transpose(sampled)
        middle, below = (low + high) / 2, rows + 0.28 * has_exact
        axes.errorbar(
            middle, below, xerr=(high - low) / 2, fmt="none", color=SAMPLED, lw=1, capsize=2, label=f"{sampler} 95%"
        )
    if np.isfinite(true).any():
        axes.plot(true, rows, "D", color=INK, markerfacecolor="none", markersize=6, markeredgewidth=0.7, label="true")
    if not np.isfinite([exact, sampled]).any():  # with no interval for a scale, any gap would look large
        axes.update_datalim([(0, 0)])
    label_rows(axes, labels)
    axes.grid(axis="y", linewidth=0.4, alpha=0.5)
    axes.margins(x=0.08)


def _curve(trace: Sequence[float], axes: Axes) -> None:
    axes.plot(range(1, len(trace) + 1), trace, color=ACCENT, marker="o" if len(trace) <= 40 else "", markersize=3)
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("iteration")
