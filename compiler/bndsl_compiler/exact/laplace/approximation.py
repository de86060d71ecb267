"""The linear Gaussian model that approximates a non-Gaussian one (Durbin and Koopman, 2012, chapter 10).

Each output is replaced by a Gaussian function of its signals, a *site*, which the Kalman smoother takes as a
pseudo-observation. Newton's method first finds the posterior mode, which gives Laplace's approximation. A few sweeps
of expectation propagation (Minka, 2001) then fit the sites to the posterior's width, which evens out the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.kalman import Run
from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.exact.kernels.kalman import Carried, Equations, Steps, Trace
from bndsl_compiler.exact.laplace.model import Model, Output
from bndsl_compiler.exact.laplace.roots import eigh, gauss_hermite, reciprocal, roots, stds_of
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows

_MOST_STEPS = 100
_AT_MODE = 1e-3  # a step of Newton's method, in standard deviations
_STEP = 1e-2  # of the differences, likewise
_FEWEST_SWEEPS, _MOST_SWEEPS, _DAMPING = 4, 60, 0.8
_SETTLED = 0.05  # what a sweep may still move a signal, in standard deviations
_MOST_CHANGE = 4.0  # the factor by which one refinement may change a variance
_FLAT = 1e-4  # the least curvature over a standard deviation, since a pseudo-observation needs a positive precision
_SCANS = 4.0 * np.arange(-12, 13), 0.5 * np.arange(-7, 8)
_PULL = 0.25  # towards 0, which stops a scan where the likelihood levels off
_WIDEST = 2.0  # a step or a standard deviation of a signal without units, beyond which a link may overflow


class Site(NamedTuple):
    """The function exp(shiftᵀ·θ - θᵀ·precision·θ / 2) of an output's signals θ, in each row."""

    precision: Floats  # (rows, signals, signals)
    shift: Floats  # (rows, signals, 1)

    def observation(self) -> tuple[Floats, Floats]:
        """Return F and z such that the site is proportional to the density of z ~ N(F·θ, I)."""
        root, inverse = roots(self.precision)
        return root.mT, inverse @ self.shift


class Approximation:
    """The approximating model of some `rows` of the data, which `bounds` splits into sequences.

    `mean` (rows, k) and `cov` (rows, k, k) are the smoothed moments of the incoming state and of each row's Gaussians.
    `unsettled` flags the rows in which the sweeps did not converge.
    """

    def __init__(
        self, model: Model, parameters: Parameters, rows: Ints, bounds: Ints, start: Carried | None = None
    ) -> None:
        self.model, self.parameters, self.rows, self.bounds, self._start = model, parameters, rows, bounds, start
        self._extend()
        sites = self._at_mode()
        places = [place for output in model.outputs for place in output.places]
        for sweep in range(1, _MOST_SWEEPS + 1):
            before = self.mean[:, places], stds_of(self.cov)[:, places]
            sites = list(map(self._refined, model.outputs, sites))
            self._smooth(sites)
            stds = stds_of(self.cov)[:, places]
            moves = (np.abs(self.mean[:, places] - before[0]) + np.abs(stds - before[1])) * reciprocal(stds)
            self.unsettled = moves.max(axis=1) > _SETTLED
            if sweep >= _FEWEST_SWEEPS and not self.unsettled.any():
                break

    def log_ratios(self, places: Ints, gaussians: Floats) -> Floats:
        """Return the log of the likelihood over the pseudo-observations' density, (places, draws).

        `gaussians`, of shape (places, k, draws), are values at some places among the rows.
        """
        total = np.zeros((len(places), gaussians.shape[-1]))
        for output, (design, values) in zip(self.model.outputs, self._observations, strict=True):
            rows, signals = self.rows[places], gaussians[:, output.places]
            times = np.multiply if len(output.places) == 1 else np.matmul
            squares = np.square(values[places] - times(design[places], signals)).sum(axis=1)
            constants = len(output.places) * LOG_SQRT_2PI * output.observed[rows, None]
            total += output.log_likelihoods(self.parameters, rows, signals) + 0.5 * squares + constants
        return total

    def filtered_states(self, places: Ints) -> tuple[Floats, Floats]:
        """Return the mean and the covariance of the state that leaves these places, given the sites so far."""
        trace, n = self._run(smooth=False), self.model.gaussians.size
        return trace.means[places, :n], trace.covs[places, :n, :n]

    def _first_points(self, output: Output) -> Floats:
        """Scan each signal without units for a high likelihood, since Newton's method is slow on an exponential."""
        points = output.start[self.rows]
        for signal, offsets in product(range(points.shape[1]), _SCANS):
            if (unitless := output.unitless[self.rows, signal] & output.observed[self.rows]).any():
                tried = points[..., None].repeat(len(offsets), axis=-1)
                tried[:, signal] += offsets
                logs = output.log_likelihoods(self.parameters, self.rows, tried) - _PULL * np.abs(tried[:, signal])
                points[:, signal] += offsets[logs.argmax(axis=1)] * unitless
        return points

    def _at_mode(self) -> list[Site]:
        """Run Newton's method with a bound on each signal's step, which grows while the signal keeps its direction."""
        outputs, rows = self.model.outputs, self.rows
        points = np.hstack(list(map(self._first_points, outputs)))
        unitless = np.hstack([output.unitless[rows] for output in outputs])
        places = [place for output in outputs for place in output.places]
        ends = np.cumsum([len(output.places) for output in outputs])[:-1]
        stds, widest = np.where(unitless, 1.0, 0.01 * (1 + np.abs(points))), np.where(unitless, _WIDEST, np.inf)
        bound, last = 1.0 * unitless, np.zeros(points.shape)
        for number in range(_MOST_STEPS):
            by_output = (np.split(array, ends, axis=1) for array in (points, np.minimum(stds, widest)))
            sites = list(map(self._expansion, outputs, *by_output))
            self._smooth(sites)
            stds, move = stds_of(self.cov)[:, places], self.mean[:, places] - points
            move *= (stds > 0) & np.hstack([o.observed[rows, None].repeat(len(o.places), 1) for o in outputs])
            if (np.abs(move) <= _AT_MODE * stds).all():
                break
            bound = np.where(move * last < 0, np.abs(last) / 2, 2 * bound)
            bound = np.minimum(np.maximum(bound, 0.8**number * stds), widest)
            last = np.clip(move, -bound, bound)
            points = points + last
        return sites

    def _expansion(self, output: Output, points: Floats, stds: Floats) -> Site:
        """Expand the log likelihood to second order by differences, and make its curvature positive."""
        nodes, weights = gauss_hermite(len(output.places), 3)
        logs = output.log_likelihoods(self.parameters, self.rows, points[..., None] + _STEP * stds[..., None] * nodes)
        usable = (np.isfinite(logs).all(axis=1) & output.observed[self.rows])[:, None]
        logs = np.where(usable, logs - (logs @ weights)[:, None], 0.0) * weights
        curvature = _mapped(-(logs[:, None] * nodes) @ nodes.T / _STEP**2, lambda own: np.maximum(np.abs(own), _FLAT))
        inverse = (reciprocal(stds) * usable)[..., None] * np.eye(len(nodes))
        return _site(points[..., None], inverse, curvature, (logs @ nodes.T / _STEP)[..., None])

    def _refined(self, output: Output, site: Site) -> Site:
        """Move the site so that the signals get the moments that they would have with the likelihood in its place."""
        mean, size = self.mean[:, output.places, None], len(output.places)
        (root, inverse), (nodes, weights) = (
            roots(self.cov[:, output.places][:, :, output.places]),
            gauss_hermite(size, 24 * size**2),
        )
        curvature, gradient = root.mT @ site.precision @ root, root.mT @ (site.shift - site.precision @ mean)
        logs = output.log_likelihoods(self.parameters, self.rows, mean + root @ nodes)
        logs += ((0.5 * curvature @ nodes - gradient) * nodes).sum(axis=1)
        tilted = weights * np.nan_to_num(np.exp(logs - logs.max(axis=1, keepdims=True)), nan=1.0)
        tilted /= tilted.sum(axis=1, keepdims=True)
        centre = (tilted @ nodes.T)[..., None]
        cov = (tilted[:, None] * nodes) @ nodes.T - centre * centre.mT
        change = _mapped(cov, lambda variances: 1 / np.clip(variances, 1 / _MOST_CHANGE, _MOST_CHANGE) - 1)
        fitted = _mapped(curvature + _DAMPING * change, lambda own: np.maximum(own, _FLAT))
        gradient = gradient + _DAMPING * (centre + (fitted - curvature) @ centre)
        return _site(mean, inverse * output.observed[self.rows, None, None], fitted, gradient)

    def _extend(self) -> None:
        """Give each row matrices of its own, with room for the pseudo-observations after the Gaussians."""
        plan, rows, extra = self.model.plan, self.rows, sum(len(output.places) for output in self.model.outputs)
        base, k = plan.equations(self.model.with_constants(self.parameters)), len(self.model.gaussians.slots)
        require_memory(120.0 * len(rows) * (k + extra) ** 2, f"Laplace's method on {len(rows):,} steps")
        kinds, added = plan.steps.kinds[rows], np.arange(k, k + extra)

        def widened(array: np.ndarray, *more: int) -> np.ndarray:
            return np.pad(array, [(0, 0), *((0, count) for count in more)])

        weights, noise = (widened(array, extra, extra)[kinds] for array in (base.weights, base.noise_sqrt))
        noise[:, added, added] = 1.0
        observed = np.append(base.observed, added)
        self._equations = Equations(
            weights, widened(base.input_weights, extra, 0)[kinds], noise, observed, base.reported
        )
        own_kinds, values = np.arange(len(rows), dtype=np.int32), widened(plan.steps.values[rows], extra)
        self._steps = Steps(values, plan.steps.inputs[rows], own_kinds, np.zeros(len(rows), dtype=bool))
        self._singular, data = widened(plan.singular(base), extra)[kinds], self.model.slices.rows
        self.places = Rows(data.count, {}, origin=data.origin, lines=data.lines).take(rows, self.bounds)

    def _smooth(self, sites: Sequence[Site]) -> None:
        self._observations = [site.observation() for site in sites]
        k, first = len(self.model.gaussians.slots), 0
        values = self._steps.values[:, len(self.model.gaussians.observed) :]
        for output, (design, pseudo) in zip(self.model.outputs, self._observations, strict=True):
            stop = first + len(output.places)
            self._equations.weights[:, k + first : k + stop, output.places] = design
            values[:, first:stop], first = np.where(output.observed[self.rows, None], pseudo[..., 0], np.nan), stop
        trace, order = self._run(smooth=True), np.argsort(self.model.reported)
        self.logliks, self.mean, self.cov = trace.logliks, trace.means[:, order], trace.covs[:, order[:, None], order]

    def _run(self, smooth: bool) -> Trace:
        n = self.model.gaussians.size
        return Run(self.places, self._steps, self._equations, lambda: self._singular, n, self._start).solve(
            True, smooth
        )


def _site(centre: Floats, inverse: Floats, curvature: Floats, gradient: Floats) -> Site:
    """Return the site that has this curvature and gradient at 0, as a function of inverse·(θ - centre)."""
    precision = inverse.mT @ curvature @ inverse
    return Site(precision, precision @ centre + inverse.mT @ gradient)


def _mapped(matrices: Floats, function: Callable[[Floats], Floats]) -> Floats:
    """Apply a function to the eigenvalues of symmetric matrices."""
    values, vectors = eigh(matrices)
    return (vectors * function(values)[:, None]) @ vectors.mT
