"""Plots a scalar's density over a histogram of the sampler's draws."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bndsl.render.numbers import probability
from bndsl.render.palette import ACCENT, INK, SAMPLED, SAMPLED_WASH, WASH
from bndsl.render.plots.density_curve import DensityCurve, density_curve, grid_for
from bndsl.render.plots.panel import Panel
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.results import Moments

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 48
_MAX_LABELLED_ATOMS = 6


def density_panel(name: str, moments: Moments | None, draws: Floats | None, whole: bool = False) -> Panel:
    """Return the panel of a scalar's exact density, over a histogram of the sampler's draws. Either may be absent."""
    bare = moments is not None and (
        not moments.cov.any() or not (moments.components or moments.curves or draws is not None)
    )
    return Panel(name, partial(_density, moments, draws, whole), repeats_table=bare)


def _density(marginal: Moments | None, draws: Floats | None, whole: bool, axes: Axes) -> None:
    curve = marginal and density_curve(marginal, 240, whole)
    draws = None if whole and curve else draws  # they all lie on the stems
    if draws is not None:
        _histogram(draws.ravel(), marginal if curve else None, list(curve.atoms) if curve else [], axes)
    if curve:
        axes.plot(curve.x, curve.density, color=ACCENT, linewidth=1.6, label=None if draws is None else "exact")
        if draws is None:
            axes.fill_between(curve.x, curve.density, color=WASH, linewidth=0)
        _point_masses(curve, axes)
    elif marginal:
        height = axes.get_ylim()[1] / 2
        axes.errorbar(
            marginal.mean[0], height, xerr=np.sqrt(marginal.cov[0, 0]), fmt="o", color=ACCENT, label="exact mean ± sd"
        )
    axes.set_ylim(bottom=0)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _histogram(draws: Floats, mixture: Moments | None, atoms: list[float], axes: Axes) -> None:
    """Draw the histogram. A narrow mixture component gets narrow bins, so that its bars can reach its curve."""
    if mixture:
        edges = grid_for(mixture, _BINS, np.array([-3.5, -1.5, -0.5, 0.5, 1.5, 3.5]))
    else:
        low, high = np.quantile(draws, [0.0005, 0.9995])
        edges = np.unique(np.linspace(low, high, _BINS))
    if len(edges) > 1:
        counts, _ = np.histogram(_off_atoms(draws, atoms, 1e-9 * np.ptp(edges)), edges)
        heights = counts / len(draws) / np.diff(edges)
        axes.stairs(heights, edges, fill=True, facecolor=SAMPLED_WASH, edgecolor=SAMPLED, linewidth=0.6, label="MCMC")


def _off_atoms(values: Floats, atoms: list[float], rounding: float) -> Floats:
    """Drop the samples that lie on a point mass, since they are not part of the density."""
    places = np.sort(atoms)
    return values[np.searchsorted(places, values - rounding) == np.searchsorted(places, values + rounding, "right")]


def _point_masses(curve: DensityCurve, axes: Axes) -> None:
    if not (atoms := curve.atoms):
        return
    peak, stems = curve.heights()
    heights = np.array(list(stems.values())) * (curve.density.max() / peak if curve.density.any() else 1)
    axes.vlines(list(atoms), 0, heights, color=INK, linewidth=1.2)
    axes.plot(list(atoms), heights, "o", color=INK, markersize=4, label="point mass")
    axes.set_ylim(top=max(axes.get_ylim()[1], 1.2 * heights.max()))
    for (x, prob), height in zip(atoms.items(), heights, strict=True) if len(atoms) <= _MAX_LABELLED_ATOMS else ():
        axes.annotate(probability(prob), (x, height), (0, 4), textcoords="offset points", ha="center", fontsize=8)
