"""Integrates a row's density over its missing numbers, by the trapezoidal rule around the mode.

The rule converges geometrically for a smooth integrand (Trefethen and Weideman, 2014). Shifted at random it is
unbiased, so the change that a shift makes measures its error. Every function handles one row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.ir.parameters import Floats

# The log of the integrand at a point, and the part of that which is not a quadratic function of the point.
Integrand = Callable[[Array], Array]

MOST_DIMENSIONS = 3
_SPACINGS = {1: 1 / 3, 2: 0.55, 3: 0.8}  # by the grid's dimension, in standard deviations
_RADII = {1: 8.1, 2: 7.0, 3: 6.0}
_STRETCH = 3.0  # beyond this many standard deviations the grid widens exponentially, to cover a long tail
_REACH = 12.0  # roughly, of a long grid, in the coordinates' own units
_INTERLEAVING = (1, 4, 6)  # generates a rank-1 lattice, which spreads 16 copies of the grid evenly
_DIFFERENCE = 1e-3
_LONGEST_STEP, _MOST_STEPS, _TYPICAL_STEPS = 3.0, 60, 4
_CONVERGED = 1e-6  # the squared length of a Newton step, in standard deviations
_LEAST_CURVATURE = 0.01


class _Search(NamedTuple):
    point: Array  # the best so far
    height: Array
    step: Array
    whitening: Array  # its columns are one standard deviation long
    bend: Array  # the derivatives of the part that is not quadratic, whose columns span its directions
    steps_left: Array


def evaluations(size: int, dimensions: int) -> int:
    """Estimate how often `log_integral` evaluates the integrand. A step of the search costs less, with no gradient."""
    return len(_grid(dimensions)) + 2 * (size - dimensions) + len(_stencil(size)) * _TYPICAL_STEPS // 2


def grid_shifts(copies: int = 1, rng: np.random.Generator | None = None) -> Floats:
    """Return a shift for each copy of the grid. Together they make a finer grid, which `rng` moves at random."""
    interleaved = np.outer(np.arange(copies), _INTERLEAVING) / copies % 1
    return interleaved + (rng.uniform(-0.5, 0.5, MOST_DIMENSIONS) if rng else 0)


def standard_grid(dimensions: int, shifts: Floats) -> tuple[Floats, Floats]:
    """Return the points of the shifted grids, in standard deviations, and the logs of their weights."""
    places = (_grid(dimensions) + _SPACINGS[dimensions] * shifts[:, None, :dimensions]).reshape(-1, dimensions)
    log_weights = np.log(_SPACINGS[dimensions] * np.cosh(places / _STRETCH)).sum(axis=1) - math.log(len(shifts))
    return _STRETCH * np.sinh(places / _STRETCH), log_weights


def log_integral(integrand: Integrand, size: int, dimensions: int, shifts: Array) -> Array:
    """Integrate over `size` coordinates, in all but `dimensions` directions of which the integrand is Gaussian.

    Only those get a grid, with a copy for each of the `shifts`, which are fractions of its spacing. The gradient
    follows Fisher's identity, so the grid's own place needs none.
    """
    # Closure conversion would still differentiate the loop, so its inputs are cut off from the gradient.
    plain, constants = jax.closure_convert(integrand, jnp.zeros(size))
    constants = jax.lax.stop_gradient(constants)
    search = _mode(lambda point: plain(point, *constants), size)
    mode, axes = search.point + search.step, search.whitening
    if dimensions < size:
        bend = axes.T @ search.bend
        axes = axes @ jnp.linalg.eigh(bend @ bend.T)[1][:, ::-1]
    copies = _grid(dimensions) + _SPACINGS[dimensions] * shifts[:, None, :dimensions]
    stretch = _stretch(axes[:, :dimensions], shifts)
    places = copies.reshape(-1, dimensions) / stretch
    log_weights = jnp.log(_SPACINGS[dimensions] * jnp.cosh(places)).sum(axis=1) - math.log(len(shifts))
    offsets = [stretch * jnp.sinh(places) @ axes[:, :dimensions].T]
    if others := size - dimensions:
        offsets += [axes[:, dimensions:].T, -axes[:, dimensions:].T, jnp.zeros((1, size))]
    heights = jax.vmap(integrand)(mode + jnp.vstack(offsets))[:, 0]
    log_volume = jnp.log(jnp.linalg.norm(search.whitening, axis=0)).sum()
    total = jax.nn.logsumexp(heights[: len(places)] + log_weights) + log_volume
    if others:  # along each Gaussian direction, a second difference is -1, and carries the gradient of the variance
        total += (heights[len(places) : -1] - heights[-1]).sum() / 2 + others * (1 + math.log(2 * math.pi)) / 2
    return total


def _stretch(axes: Array, shifts: Array) -> Array:
    """Return where the grid starts to widen along each axis.

    Beside a cliff, the curvature at the mode says nothing of the other side's length. So a fine grid widens soon enough
    to reach all that is likely a priori. So does a shifted line, whose change then shows what the usual one leaves out.
    """
    dimensions = axes.shape[1]
    long = _RADII[dimensions] / jnp.arcsinh(_REACH / jnp.linalg.norm(axes, axis=0))
    is_long = (len(shifts) > 1) | ((dimensions == 1) & shifts[0].any())
    return jnp.where(is_long, jnp.minimum(long, _STRETCH), _STRETCH)


def _mode(integrand: Integrand, size: int) -> _Search:
    """Climb by Newton's method with step halving. Finite differences compile faster than second derivatives would."""

    def advanced(search: _Search) -> _Search:
        point = search.point + search.step
        heights = jax.vmap(integrand)(point + _DIFFERENCE * _stencil(size))
        (slope, rest_slope), (hessian, rest_hessian) = _derivatives(heights.T, size)
        curvatures, vectors = (-hessian[0], jnp.ones((1, 1))) if size == 1 else jnp.linalg.eigh(-hessian)
        whitening = vectors / jnp.sqrt(jnp.maximum(abs(curvatures), _LEAST_CURVATURE))
        step = whitening @ (slope @ whitening)
        steps_left = jnp.where(slope @ step > _CONVERGED, search.steps_left - 1, 0)
        step /= jnp.maximum(1, jnp.linalg.norm(step) / _LONGEST_STEP)
        bend = jnp.column_stack([rest_slope, rest_hessian @ whitening])
        higher = _Search(point, heights[0, 0], step, whitening, bend, steps_left)
        halved = search._replace(step=search.step / 2, steps_left=search.steps_left - 1)
        return jax.tree.map(lambda new, old: jnp.where(heights[0, 0] >= search.height, new, old), higher, halved)

    origin, lowest, steps = jnp.zeros(size), jnp.array(-np.inf, float), jnp.array(_MOST_STEPS, int)
    start = _Search(origin, lowest, origin, jnp.eye(size), jnp.zeros((size, size + 1)), steps)
    return jax.lax.while_loop(lambda search: search.steps_left > 0, advanced, start)


def _derivatives(heights: Array, size: int) -> tuple[Array, Array]:
    """Return the gradients and Hessians of functions whose values on the stencil are the rows of `heights`."""
    ahead, behind = jnp.split(heights[:, 1:] - heights[:, :1], 2, axis=1)
    second = (ahead + behind) / _DIFFERENCE**2
    rows, columns = np.triu_indices(size, 1)
    pair = np.diag(np.arange(size))
    pair[rows, columns] = pair[columns, rows] = size + np.arange(len(rows))
    own = second[:, :size]
    hessians = jnp.where(np.eye(size), own[:, None], (second[:, pair] - own[:, None] - own[..., None]) / 2)
    return (ahead - behind)[:, :size] / (2 * _DIFFERENCE), hessians


@cache
def _stencil(size: int) -> Floats:
    """Return the origin, a step along each axis and along each pair of axes, and then the opposite steps."""
    axes = np.eye(size)
    steps = np.vstack([axes, np.add(*(axes[index] for index in np.triu_indices(size, 1)))])
    return np.vstack([np.zeros(size), steps, -steps])


@cache
def _grid(dimensions: int) -> Floats:
    """Return the points of a cubic lattice that lie within a ball."""
    spacing, radius = _SPACINGS[dimensions], _RADII[dimensions]
    half = int(radius / spacing)
    points = spacing * (np.indices([2 * half + 1] * dimensions).reshape(dimensions, -1).T - half)
    return np.asarray(points[np.linalg.norm(points, axis=1) <= radius])
