"""Integrates the noise of the numeric group variables out of each copy of the rows.

Laplace's method takes its derivatives from central differences in each cell. Where the log likelihood is quadratic,
those have no truncation error however wide they are, and the result is exact.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.groups.general.conditional import Conditional
from bndsl_compiler.exact.groups.sparse import SparseFactor, SparsePattern, sums
from bndsl_compiler.exact.quadrature.integrand import Factor, Integrand, log_sums
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE, Effort
from bndsl_compiler.exact.quadrature.peaks import find_peaks, stencil
from bndsl_compiler.exact.quadrature.rules import has_panels, integrate
from bndsl_compiler.ir.parameters import Floats, Ints

_MOST_STEPS, _MOST_HALVINGS = 100, 40
_DIFFERENCE = 0.01  # standard deviations, where the log likelihood is not quadratic
_SETTLED = 1e-14  # twice the gain that one more step promises, for each noise
_SLACK = 1e-6  # a step may descend so far, since the differences place the mode a little off
_SCAN = np.concatenate([-3 * 1.5 ** np.arange(20)[::-1], [0], 3 * 1.5 ** np.arange(20)])  # standard deviations
_REACH, _NEGLIGIBLE = 9.0, -25.0  # of the noise; the log of a mode's height, relative to the first
_COUNT_MARKS = np.linspace(-3, 3, 25)
_MAGNIFIED = 1e3  # the most by which extrapolating from the differences may multiply the rounding error


class Integral(NamedTuple):
    """The log integral of each copy, and each cell's posterior of the noise as a mixture of Gaussians."""

    logs: Floats  # (copies,)
    cells: Ints  # (components,)
    weights: Floats  # (components,), which add up to 1 in each cell
    means: Floats  # (noises, components)
    sqrts: Floats  # (noises, noises or 0, components): of the covariances
    method: str = ""
    errors: Floats | None = None  # (copies,), relative


def without_noise(conditional: Conditional) -> Integral:
    copies, cells = conditional.cells.copies, np.arange(count := conditional.cells.count)
    logs = sums(copies.copies, conditional.logliks(cells, np.zeros((0, count))), copies.count)
    return Integral(logs, cells, np.ones(count), np.zeros((0, count)), np.zeros((0, 0, count)))


def by_quadrature(conditional: Conditional, effort: Effort, scan: bool, fine: bool = False) -> Integral:
    """No two cells may share a noise. With `scan`, it looks for more than one mode. With `fine`, nodes are dense."""
    copies, count, size = conditional.cells.copies, conditional.cells.count, len(conditional.noises)

    def log(cells: Ints, noise: Floats) -> Floats:
        logs = conditional.logliks(cells.repeat(noise.shape[2]), noise.swapaxes(0, 1).reshape(size, -1))
        return logs.reshape(len(cells), -1)

    factor = Factor(log, np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1)))
    whole = Integrand([factor], np.arange(count), size)
    marks = _other_modes(whole) if scan and size <= effort.dimensions else np.full((count, size, 1), np.nan)
    doubtful = np.isfinite(marks).any(axis=(1, 2))
    if any(counts := [conditional.cells.numeric[name][1].variable.is_count for name in conditional.noises]):
        steps = np.where(np.array(counts)[:, None], _COUNT_MARKS, np.nan)  # a count jumps as its noise grows
        marks = np.concatenate([marks, np.tile(steps, (count, 1, 1))], axis=2)
    elif fine and size == 1:  # any mark calls for panels
        marks = np.concatenate([marks, np.zeros((count, 1, 1))], axis=2)
    (cells, noise, logs), errors, method = integrate(replace(whole, factors=[factor._replace(marks=marks)]), effort)
    errors[doubtful & (not has_panels(size, effort))] = 1.0
    totals, sqrts = log_sums(cells, logs, count), np.zeros((size, 0, len(cells)))
    of_copies, errors = (sums(copies.copies, own, copies.count) for own in (totals, errors**2))
    return Integral(of_copies, cells, np.exp(logs - totals[cells]), noise.T, sqrts, method, errors**0.5)


def _other_modes(whole: Integrand) -> Floats:
    """Look along each axis from one mode for others, as a mixture has. Return them (cells, noises, any), or NaN."""
    peaks, size = find_peaks(whole), whole.dimensions
    found = np.full((len(whole), size, len(_SCAN) - 2), np.nan)
    for axis in range(size):
        points = peaks.points(np.eye(size)[:, axis, None] * _SCAN)
        near = np.abs(points - peaks.mode[..., None]).max(axis=1) < _REACH
        cell, place = np.nonzero(near)
        logs = np.full(near.shape, np.nan)
        logs[near] = whole.take(cell).log(points[cell, :, place, None])[:, 0]
        # The vertex of the parabola through each three neighbours.
        slopes, middles = np.diff(logs) / np.diff(_SCAN), (_SCAN[1:] + _SCAN[:-1]) / 2
        bends = np.diff(slopes) / np.diff(middles)
        vertices = middles[:-1] - slopes[:, :-1] / bends
        heights = logs[:, 1:-1] - bends * (vertices - _SCAN[1:-1]) ** 2 / 2 - logs[:, _SCAN == 0]
        modes = (slopes[:, :-1] > 0) & (slopes[:, 1:] < 0) & (_SCAN[1:-1] != 0) & (heights > _NEGLIGIBLE)
        found = np.where(modes[:, None], peaks.points(np.eye(size)[:, axis, None] * vertices[:, None]), found)
    return np.sort(found, axis=2)[..., : max(np.isfinite(found).sum(axis=2).max(), 1)]


class Laplace:
    """The plan for these `noises`, each named by its variable."""

    def __init__(self, conditional: Conditional, quadratic: bool) -> None:
        copies, self._quadratic = conditional.cells.copies, quadratic
        levels = [copies.levels(name) for name in conditional.noises]
        starts = np.cumsum([0, *(own.size for own in levels)])
        self._cliques = np.array([start + own.codes for start, own in zip(starts, levels, strict=False)])
        self._pattern = SparsePattern(self._cliques, int(starts[-1]))
        self._of_noises = np.concatenate([copies.copies[own.first] for own in levels])
        self._of_cells, self._count = copies.copies, copies.count

    def __call__(self, conditional: Conditional) -> Integral | None:
        """Find the mode by Newton's method, or return None if that does not settle."""
        cliques, size, cells = self._cliques, self._pattern.size, np.arange(len(self._of_cells))
        noise, stds = np.zeros(size), np.ones(cliques.shape)
        for number in range(_MOST_STEPS):
            widths = stds if self._quadratic else _DIFFERENCE * stds
            logliks, slopes, curvatures, largest = _differences(conditional, noise[cliques], widths)
            logs, gradient = self._log_joints(logliks, noise), sums(cliques, slopes, size) - noise
            factor = self._factor(curvatures)
            step, covs = factor.solve(gradient), factor.covariances()
            gains = sums(self._of_noises, step * gradient, self._count) / 2
            stds = np.sqrt(covs.diagonal().T)
            if self._quadratic:
                rounding = largest @ (1 + ((step[cliques] / widths) ** 2).sum(axis=0))
                settled = number > 1 or rounding < _MAGNIFIED * np.abs(np.nan_to_num(logs + gains, neginf=0.0)).sum()
            else:
                settled = number > 0 and 2 * gains.sum() < _SETTLED * size
                step = step if settled else self._shortened(conditional, noise, step, logs)
            noise = noise + step
            if settled or (number and not step.any()):
                break
        else:
            return None
        logs = logs + gains - sums(self._of_noises, factor.log_pivots, self._count) / 2
        sqrts = np.moveaxis(covariance_sqrt(np.moveaxis(covs, -1, 0)), 0, -1)
        return Integral(
            logs, cells, np.ones(len(cells)), noise[cliques], sqrts, "" if self._quadratic else PLAIN_LAPLACE
        )

    def at_means(self, conditional: Conditional, integral: Integral) -> Integral:
        """Move from the mode to the mean, to first order. The E step then has the slope of the log determinant too."""
        size, count = integral.means.shape
        widths = _DIFFERENCE * np.linalg.norm(integral.sqrts, axis=1)
        offsets = np.hstack([np.eye(size), -np.eye(size)])[..., None] * widths[:, None]

        def slopes(noise: Floats) -> Floats:
            logs = conditional.logliks(np.tile(integral.cells, 2 * size), (noise[:, None] + offsets).reshape(size, -1))
            return np.subtract(*logs.reshape(2, size, count)) / 2 / widths

        _, centre, curvatures, _ = _differences(conditional, integral.means, widths)
        around = np.mean([slopes(noise) for noise in np.split(sigma_points(integral)[2], 2 * size, axis=1)], axis=0)
        shift = self._factor(curvatures).solve(sums(self._cliques, np.nan_to_num(around - centre), self._pattern.size))
        return integral._replace(means=integral.means + shift[self._cliques])

    def _log_joints(self, logliks: Floats, noise: Floats) -> Floats:
        return sums(self._of_cells, logliks, self._count) - sums(self._of_noises, noise**2, self._count) / 2

    def _factor(self, curvatures: Floats) -> SparseFactor:
        """Away from a mode the sum may not be positive definite. Then each cell keeps its positive eigenvalues."""
        try:
            return self._pattern.factor(curvatures)
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(curvatures.T)
            return self._pattern.factor(((vectors * np.maximum(values, 0)[:, None]) @ vectors.mT).T)

    def _shortened(self, conditional: Conditional, noise: Floats, step: Floats, logs: Floats) -> Floats:
        """Halve each copy's step until it does not descend."""
        for _ in range(_MOST_HALVINGS):
            logliks = conditional.logliks(np.arange(len(self._of_cells)), (noise + step)[self._cliques])
            if not (lower := self._log_joints(logliks, noise + step) < logs - _SLACK - 1e-12 * np.abs(logs)).any():
                return step
            step = np.where(lower[self._of_noises], step / 2, step)
        return np.where(lower[self._of_noises], 0.0, step)


def sigma_points(integral: Integral) -> tuple[Ints, Floats, Floats]:
    """Return cells, weights and noises that have each Gaussian's mean and covariance (Julier and Uhlmann, 1997)."""
    if not (size := integral.sqrts.shape[1]):
        return integral.cells, integral.weights, integral.means
    offsets = size**0.5 * np.concatenate([integral.sqrts, -integral.sqrts], axis=1)
    noise = (integral.means[:, None] + offsets).reshape(size, -1)
    return np.tile(integral.cells, 2 * size), np.tile(integral.weights / (2 * size), 2 * size), noise


def _differences(conditional: Conditional, noise: Floats, widths: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each cell's log likelihood, its gradient, minus its Hessian, and the largest number that they came from.

    An impossible cell has no derivatives.
    """
    (size, count), offsets = noise.shape, stencil(len(noise))
    points = (noise[:, None] + widths[:, None] * offsets[..., None]).reshape(size, -1)
    logs = conditional.logliks(np.tile(np.arange(count), offsets.shape[1]), points).reshape(-1, count)
    finite = np.where(possible := np.isfinite(logs).all(axis=0), logs, 0.0)
    ahead, behind = np.split(finite[1:] - finite[0], 2)
    second, (one, other) = ahead + behind, np.triu_indices(size, 1)
    hessian = second[:size] * np.eye(size)[..., None]
    hessian[one, other] = hessian[other, one] = (second[size:] - second[one] - second[other]) / 2
    slopes, curvatures = (ahead - behind)[:size] / 2 / widths, -hessian / widths / widths[:, None]
    return np.where(possible, logs[0], -np.inf), slopes, curvatures, np.abs(finite).max(axis=0)
