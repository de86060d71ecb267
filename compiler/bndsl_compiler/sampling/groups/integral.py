"""Integrates the latent group variables out of a table's likelihood.

For each configuration of their states, Newton's method finds the mode of the noise. A Gaussian integrand then has a
closed form. Any other takes the trapezoidal rule for one grouping, and Laplace's method for several. The gradient is
the posterior mean of the cells' gradients (Fisher's identity), and second derivatives are differences of first ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.results import LevelPosterior
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.groups.cells import CellData, Cells, Heights
from bndsl_compiler.sampling.groups.enumeration import Enumeration
from bndsl_compiler.sampling.groups.precision import Pattern, Precision, cholesky
from bndsl_compiler.sampling.static.integrands import LOG_SQRT_2PI
from bndsl_compiler.sampling.static.quadrature import MOST_DIMENSIONS, grid_shifts, standard_grid
from bndsl_compiler.sampling.summands import (
    GRID_SHIFT,
    IMPOSSIBLE,
    LAPLACE,
    LEAST_POSSIBLE,
    TRAPEZOIDAL,
    Arrays,
    Summand,
)
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_WORK = 1e9
_CALL_WORK, _MANY_CALLS = 2**14, 1000  # enough to outweigh the fixed cost of a call; as in MCMC
_MOST_ENTRIES = 2**25  # of the dense part of the precision, or of the points
_OPERATIONS_PER_ELEMENT = 8000  # those of dense linear algebra take this much less time than `work`
_SHORT, _SHORT_IN_ERRORS = 1e-4, 2e-3  # differences: in the noise, and in its posterior standard deviations
_MOST_STEPS, _TYPICAL_STEPS = 60, 4
# The squared length of a Newton step, in standard deviations. A quadratic takes another only if rounding may spoil it.
_CONVERGED = {"": 1e4, TRAPEZOIDAL: 1e-4, LAPLACE: 1e-16}
_NEGLIGIBLE = 1e-18  # a point's weight

_Evaluate = Callable[..., Heights]  # of points, and perhaps their weights


class _Mode(NamedTuple):
    point: Floats  # (sets, configurations, cells, noise)
    heights: Floats  # (sets, configurations, components): of the integrand, relative to the noise's density at 0
    precision: Precision


class _Posterior(NamedTuple):
    logliks: Floats  # (sets, independent parts)
    mode: _Mode
    probs: Floats  # (sets, configurations, cells or 1)
    grid: tuple[Floats, Floats] | None  # the points, and their weights within a configuration


class GroupIntegral:
    """The log likelihood of a grouped table. `calls` estimates how many sets of values it will be given."""

    def __init__(self, network: Network, parameters: Parameters, rows: Rows, calls: float = 1) -> None:
        cells = self._cells = Cells(network, parameters, rows)
        self.size = len(cells.noise_levels)
        self._pattern = Pattern(cells.noise_levels, cells.count)
        self._enumeration = Enumeration(cells.discrete, self._pattern.components)
        one_grouping = len(cells.groupings) == 1 and self.size <= MOST_DIMENSIONS
        self.method = "" if cells.is_quadratic or not self.size else TRAPEZOIDAL if one_grouping else LAPLACE
        # A quadratic needs only forward differences.
        axes = np.eye(self.size)
        self._stencil = np.vstack([np.zeros((1, self.size)), axes, *([-axes] if self.method else [])])

        steps, configurations = _TYPICAL_STEPS if self.method else 1, self._enumeration.count
        points = len(standard_grid(self.size, grid_shifts())[0] if self.method == TRAPEZOIDAL else self._stencil)
        self._point_work = configurations * cells.work * (points + steps * len(self._stencil)) / 2
        work = self._point_work + configurations * steps * self._pattern.operations / _OPERATIONS_PER_ELEMENT
        entries = configurations * max(self._pattern.entries, points * cells.count * (1 + self.size))
        if work > _MOST_WORK or entries > _MOST_ENTRIES:
            raise Unchecked(f"NumPyro would take too long to integrate over the levels of {rows.count:,} rows")
        integrates = bool(self.method) or cells.integrates
        self.summand = Summand(self, [cells.data], cells.parameters, work, cells.has_latent, 1, integrates)
        at_once = _CALL_WORK * (4 if calls > _MANY_CALLS else 1) / cells.work
        self._evaluate = cells.evaluator(self._enumeration.states, self._point_work * calls, at_once)
        self._last: Precision | None = None
        self._start = np.zeros((1, configurations, cells.count, self.size))

    @np.errstate(all="ignore")
    def __call__(self, learned: Arrays, penalties: Arrays, fixed: Arrays, chunks: list[CellData], _: Any) -> Any:
        """Return the log likelihood of each set of learned values, and its gradients in those and in the penalties."""
        evaluate = partial(self._evaluate, learned, penalties, fixed, *chunks)
        sets, shifts = len(next(iter(learned.values()), [0])), fixed.get(GRID_SHIFT, grid_shifts())
        logliks, mode, probs, grid = self._posterior(evaluate, sets, shifts)
        if not learned:
            return logliks.sum(axis=1, keepdims=True), {}, {}
        points, weights = grid or self._sigma_points(evaluate, mode, shifts)
        return logliks.sum(axis=1, keepdims=True), *evaluate(points, probs[:, :, None] * weights).gradients

    @np.errstate(all="ignore")
    def by_part(self, learned: Arrays, penalties: Arrays, fixed: Arrays) -> tuple[Floats, Ints]:
        """Return the log likelihood of each set and each independent part of the table, and the part of each row."""
        evaluate = partial(self._evaluate, learned, penalties, fixed, self._cells.data)
        found = self._posterior(evaluate, len(next(iter(learned.values()))), fixed.get(GRID_SHIFT, grid_shifts()))
        return found.logliks, self._enumeration.parts[self._cells.of_row]

    @np.errstate(all="ignore")
    def level_posteriors(self, learned: Arrays, penalties: Arrays, fixed: Arrays, at: Ints) -> list[LevelPosterior]:
        """Return the posterior of the latent group variables of the rows `at`, under each set of values."""
        evaluate = partial(self._evaluate, learned, penalties, fixed, self._cells.data)
        sets = len(next(iter(learned.values()), [0]))
        _, mode, probs, grid = self._posterior(evaluate, sets, fixed.get(GRID_SHIFT, grid_shifts()))
        cells, weights = self._cells.of_row[at], np.broadcast_to(probs, mode.point.shape[:3])[:, :, None]
        numbers = evaluate(grid[0] if grid else self._around(mode, self._stencil[: 1 + self.size])).numbers[
            ..., cells, :
        ]
        if grid:
            weights, loadings = weights * grid[1], np.zeros((*numbers.shape, 0))
        else:
            offsets = numbers[:, :, 1:] - numbers[:, :, :1]
            numbers, loadings = numbers[:, :, :1], np.moveaxis(offsets, 2, -1)[:, :, None]
        shape, each = (sets, weights.shape[1] * weights.shape[2], *numbers.shape[3:]), weights.shape[2]
        states = {name: own[:, cells].repeat(each, axis=0) for name, own in self._enumeration.states.items()}
        means, covs = numbers.reshape(shape), (loadings @ loadings.mT).reshape(*shape, shape[-1])
        return [
            LevelPosterior(own, states, self._cells.places, mean.mT, cov.transpose(0, 2, 3, 1), self.method)
            for own, mean, cov in zip(weights[..., cells].reshape(shape[:3]), means, covs, strict=True)
        ]

    def _posterior(self, evaluate: _Evaluate, sets: int, shifts: Floats) -> _Posterior:
        mode, grid, pattern = self._mode(evaluate, sets), None, self._pattern
        logs = mode.heights
        if self.method == TRAPEZOIDAL:
            offsets, log_weights = standard_grid(self.size, shifts)
            points = self._around(mode, offsets)
            heights = np.nan_to_num(self._heights(evaluate(points).logs, points), nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
            highest = heights.max(axis=2, keepdims=True)
            weights = np.exp(heights - highest + log_weights[:, None] - self.size * LOG_SQRT_2PI)
            totals = weights.sum(axis=2, keepdims=True)
            logs, weights = (highest + np.log(totals))[:, :, 0], (weights / totals)[..., pattern.components]
            # A far point may overflow, and its gradient would then be NaN whatever its weight.
            grid = np.where(weights[..., None] > _NEGLIGIBLE, points, mode.point[:, :, None]), weights
        logliks, probs = self._enumeration.summed(logs - mode.precision.log_dets / 2)
        return _Posterior(logliks, mode, probs, grid)

    def start_at(self, learned: Arrays, penalties: Arrays, fixed: Arrays) -> None:
        """Start every later search from the mode at these values, which saves steps, and digits too."""
        if self.size:
            with np.errstate(all="ignore"):
                mode = self._mode(partial(self._evaluate, learned, penalties, fixed, self._cells.data), 1)
            if not (mode.heights - mode.precision.log_dets > LEAST_POSSIBLE).any(axis=1).all():
                raise Unchecked("NumPyro finds no mode of the group variables, as when their readers have no noise")
            self._start = np.nan_to_num(mode.point)

    def _mode(self, evaluate: _Evaluate, sets: int) -> _Mode:
        """Climb by Newton's method, halving the step of each component that it lowers. A quadratic needs one step."""
        pattern, size, spacing = self._pattern, self.size, _SHORT if self.method else 1.0
        trial, lengths = np.broadcast_to(self._start, (sets, *self._start.shape[1:])), np.ones(1)
        for done in range(_MOST_STEPS if self.method else _TYPICAL_STEPS):
            found = evaluate(trial[:, :, None] + spacing * self._stencil[:, None])
            behind = found.slopes[:, :, 1 + size :] if self.method else found.slopes[:, :, :1]
            bend = np.moveaxis(behind - found.slopes[:, :, 1 : 1 + size], 2, -1) / (4 * _SHORT if self.method else 2)
            new = trial, found.slopes[:, :, 0] - pattern.shares * trial, bend + bend.mT
            reached = self._heights(found.logs[:, :, 0], trial)
            if not done:
                heights, (point, slopes, blocks) = reached, new
            else:
                higher = reached >= heights - 1e-10 * (1 + np.abs(heights))
                heights, lengths = np.where(higher, reached, heights), np.where(higher, 1, lengths / 2)
                kept = ~higher[..., pattern.components]
                for array, old in zip(new, (point, slopes, blocks), strict=True):
                    array[kept] = old[kept]
                point, slopes, blocks = new
            precision = self._factor(_convex(blocks) if self.method else blocks)
            step = precision.solve(slopes)
            gains = pattern.sums((step * slopes).sum(axis=-1))
            if not ((gains * lengths**2 > _CONVERGED[self.method]) & (heights > IMPOSSIBLE)).any():
                break
            trial = point + step * np.broadcast_to(lengths, heights.shape)[..., pattern.components, None]
        if self.method == TRAPEZOIDAL:
            return _Mode(point, heights, precision)
        heights = np.where(gains > max(_CONVERGED[self.method], 1e-8), IMPOSSIBLE, heights + gains / 2)
        return _Mode(point + step, heights, self._factor(blocks))

    def _factor(self, blocks: Floats) -> Precision:
        """Reuse the last factorisation if only rounding has changed the blocks, as when only means have moved."""
        last = self._last
        if not (last and last.blocks.shape == blocks.shape and np.allclose(last.blocks, blocks, 1e-12, 1e-12)):
            self._last = None  # frees its memory first
            last = self._last = Precision(self._pattern, blocks)
        return last

    def _heights(self, logs: Floats, points: Floats) -> Floats:
        return self._pattern.sums(logs - (self._pattern.shares * points**2).sum(axis=-1) / 2)

    def _around(self, mode: _Mode, offsets: Floats) -> Floats:
        """Return the points at these offsets from the mode, which are in posterior standard deviations."""
        return mode.point[:, :, None] + np.moveaxis(np.nan_to_num(mode.precision.cov_sqrts) @ offsets.T, -1, 2)

    def _sigma_points(self, evaluate: _Evaluate, mode: _Mode, shifts: Floats) -> tuple[Floats, Floats]:
        """Return points and weights that give f + tr(cov · f'') / 2 at the mode, which is the mean of a quadratic f.

        The gradient of Laplace's approximation has a further term, since the Hessian changes as the mode moves.
        A shift lengthens its differences, so that the change shows their error.
        """
        if not self.method:  # the corners of a simplex have the same mean and covariance
            count = self.size + 1
            return self._around(mode, helmert(count).T * count**0.5), np.full((count, 1), 1 / count)
        spacing = _SHORT_IN_ERRORS * (1 + 4 * abs(shifts[0, 0]))
        points = self._around(mode, spacing * self._stencil)
        weights = np.append(-2.0 * self.size, np.ones(2 * self.size))[:, None] / (2 * spacing**2)
        moved = spacing * mode.precision.solve(evaluate(points, weights).slopes.sum(axis=2))
        points = np.concatenate([points, np.stack([mode.point + moved, mode.point - moved], axis=2)], axis=2)
        weights = np.vstack([weights, 0.5 / spacing, -0.5 / spacing])
        weights[0] += 1
        return points, weights


def _convex(blocks: Floats) -> Floats:
    """Turn each clearly negative eigenvalue positive, so that Newton's step goes uphill."""
    bent = np.isnan(cholesky(blocks + 1e-3 * np.eye(blocks.shape[-1]))[..., -1, -1]) & np.isfinite(blocks).all((-2, -1))
    if not bent.any():
        return blocks
    (values, vectors), blocks = np.linalg.eigh(blocks[bent]), blocks.copy()
    blocks[bent] = vectors * np.abs(values)[:, None] @ vectors.mT
    return blocks
