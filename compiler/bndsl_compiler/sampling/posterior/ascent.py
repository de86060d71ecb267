"""Looks for a point near the fit with a higher objective. Every gain is measured by taking the step."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters
from bndsl_compiler.sampling.posterior.curvature import Curvature, Subspace
from bndsl_compiler.sampling.posterior.density import Density
from bndsl_compiler.sampling.posterior.transforms import level_pairs

_LENGTHS = 12
_TINY_VARIANCE = 1e-30
_MOST_AT_BOUNDARY = 8  # coordinates that are tried, of each block
_LADDER = np.log(10) * np.arange(1, 61, 1.25)  # from a tiny value to any that could matter
_BOTH_WAYS = np.outer([-1, 1], np.geomspace(1e-9, 10, 32)).ravel()  # relative steps
_NEGLIGIBLE = 1e-4  # a gain that is not worth confirming
_SHIFTS, _MARGIN = 4, 10  # of the grid; the multiple of their largest effect that a gain must exceed


class Ascent(NamedTuple):
    gain: float
    density: Density
    point: Floats


def newton_step(whitened: list[Subspace], gradient: Floats) -> Floats:
    step = np.zeros_like(gradient)
    for subspace in whitened:
        step[subspace.indices] = subspace.directions @ (gradient[subspace.indices] @ subspace.directions)
    return step


def linear_step(density: Density, curvature: Curvature) -> Floats:
    """Return a step up the gradient in the coordinates that have no curvature."""
    gradient = curvature.gradient
    linear = np.where(density.is_log_scale, gradient.clip(-1, 1), np.where(np.abs(gradient) > 1e-100, 1 / gradient, 0))
    return np.where(curvature.uninformed, linear, 0)


def line_search(density: Density, curvature: Curvature, steps: Floats, least: float) -> Ascent:
    """Try the steps, of shape (steps, size), at shorter and shorter lengths, until one gains more than `least`."""
    best = Ascent(0.0, density, np.zeros(density.size))
    if not len(steps):
        return best
    shortest = min(0.01, least / max(np.abs(steps @ curvature.gradient).max(), least))
    lengths = np.unique([0.3, 0.1, *np.geomspace(shortest, 1, _LENGTHS)])[::-1]
    at_once = max(1, density.likelihood.batch // len(steps))
    for start in range(0, len(lengths), at_once):
        points = (lengths[start : start + at_once, None, None] * steps).reshape(-1, density.size)
        best = max(best, _best(density, curvature.objective, points), key=lambda ascent: ascent.gain)
        if best.gain > least:
            break
    return best


def from_boundary(density: Density, curvature: Curvature, start: Parameters) -> Ascent:
    """Try raising each probability, rate and variance that is near 0, where its logarithm has no gradient.

    An entry that was 0 in `start` stays there, since learning cannot move it.
    """
    rising = curvature.uninformed & density.is_log_scale & (curvature.gradient > 0)
    chosen = rising & ~_held(density, start) if rising.any() else rising
    return _climbed(density, chosen, curvature.gradient * np.exp(density.interior_step))


def from_zero_variances(density: Density, start: Parameters) -> Ascent:
    """Try raising each learned variance that is 0, and so has no coordinate."""
    declared, lifted = density.network.parameters, {}
    for name, value in density.origin.items():
        if declared[name].kind.is_variance:
            own = np.eye(value.shape[-1], dtype=bool) if len(declared[name].own_axes) == 2 else True
            if (zero := declared[name].free & own & (value == 0) & (start[name] != 0)).any():
                lifted[name] = np.where(zero, _TINY_VARIANCE, value)
    if (
        lifted
        and (
            inside := Density(density.network, density.origin | lifted, density.likelihood, {}, density.restricted)
        ).size
    ):
        before, after = (density.likelihood.loglik(values.origin) for values in (density, inside))
        if np.isclose(before, after, rtol=1e-9, atol=1e-6):  # otherwise a point mass makes the likelihood infinite
            doubled = {name: np.where(v == density.origin[name], v, 2 * v)[None] for name, v in inside.origin.items()}
            tiny = inside.is_of_kind(Kind.VARIANCE, Kind.STD) & (inside.points(doubled)[0] > 0.5)
            return _climbed(inside, tiny, np.zeros(inside.size))
    return Ascent(0.0, density, np.zeros(density.size))


def from_level_pairs(density: Density) -> Ascent:
    """Try parting the equal neighbours of each ordered parameter, by raising the later or lowering the earlier."""
    declared, best = density.network.parameters, Ascent(0.0, density, np.zeros(density.size))
    for name in density.level:
        unordered = replace(density.network, parameters={**declared, name: replace(declared[name], ordered=False)})
        apart, value = (
            Density(unordered, density.origin, density.likelihood, {}, density.restricted),
            density.origin[name],
        )
        objective = apart.at(np.zeros((1, apart.size)), posterior=False).values[0]
        level = level_pairs(declared[name], value)
        runs, places = np.cumsum(~level).reshape(value.shape), np.arange(value.size).reshape(value.shape)
        for place in np.flatnonzero(level):
            run, sides = runs == runs.flat[place], np.where(places >= place, 1, -1)
            steps = np.multiply.outer(_BOTH_WAYS * (np.abs(value).max() or 1), run & declared[name].free)
            moved = value + steps * (steps * sides > 0)
            moved = moved[(np.diff(moved) >= np.minimum(np.diff(value), 0)).reshape(len(moved), -1).all(axis=1)]
            held = {other: np.broadcast_to(own, (len(moved), *own.shape)) for other, own in density.origin.items()}
            best = max(best, _best(apart, objective, apart.points(held | {name: moved})), key=lambda one: one.gain)
    return best


def tightened_bound(density: Density) -> tuple[float, str, tuple[int, ...]]:
    """Move each entry of a support's bounds by many lengths, either way. Return the largest gain, and its entry."""
    best, before = (0.0, "", ()), density.likelihood.loglik(density.origin)
    for name in density.bounds:
        parameter, value = density.network.parameters[name], density.origin[name]
        for index in map(tuple, np.argwhere(parameter.free) if not (parameter.prior or parameter.tied) else ()):
            moved = np.repeat(value[None], len(_BOTH_WAYS), axis=0)
            moved[:, *index] += _BOTH_WAYS * (abs(value[index]) or 1)
            gains = np.nan_to_num(density.likelihood.evaluate({name: moved}).logliks.sum(axis=1) - before, posinf=0)
            best = max(best, (float(gains.max()), name, index))
    return best


def _held(density: Density, start: Parameters) -> Flags:
    """Flag the coordinates of the probabilities and rates that learning started at 0."""
    held = np.zeros(density.size, dtype=bool)
    for name, place in density.slices.items():
        kind, value = density.network.parameters[name].kind, density.origin[name]
        if kind.is_probability or kind is Kind.POSITIVE:
            stuck = (start[name] == value) & ((value == 0) | ((value == 1) & (kind is Kind.PROBABILITY)))
            marked = {
                other: np.where(stuck, 0.5, v)[None] if other == name else v[None]
                for other, v in density.origin.items()
            }
            held[place] = density.points(marked)[0, place] > 1
    return held


def _climbed(density: Density, chosen: Flags, slopes: Floats) -> Ascent:
    """Raise the steepest of the chosen coordinates, one at a time, over many orders of magnitude."""
    best = Ascent(0.0, density, np.zeros(density.size))
    if not chosen.any():
        return best
    order = np.argsort(-slopes, kind="stable")
    by_block = [order[(chosen & (density.owners == k))[order]][:_MOST_AT_BOUNDARY] for k in range(len(density.blocks))]
    points = np.zeros((max(map(len, by_block)), len(_LADDER), density.size))
    for places in by_block:
        points[np.arange(len(places)), :, places] = _LADDER
    objective = density.at(best.point[None], posterior=False).values[0]
    return _best(density, objective, points.reshape(-1, density.size))


def _best(density: Density, objective: Floats, points: Floats) -> Ascent:
    """Combine each block's best point. A gain counts only so far as the error of an integral cannot explain it."""
    gains = np.nan_to_num(density.at(points, posterior=False).values - objective, nan=0, posinf=0).clip(min=0)
    if density.likelihood.integrates and (better := (gains > _NEGLIGIBLE).any(axis=1)).any():
        rng, ends = np.random.default_rng(0), np.vstack([np.zeros(density.size), points[better]])
        shifted = np.array([density.at(ends, posterior=False, rng=rng).values for _ in range(_SHIFTS)])
        errors = np.abs(shifted[:, 1:] - shifted[:, :1] - gains[better]).max(axis=0)
        gains[better] = np.fmax(gains[better] - _MARGIN * errors, 0)
    point = points[gains.argmax(axis=0)[density.owners], np.arange(density.size)]
    return Ascent(float(gains.max(axis=0).sum()), density, point * (gains.max(axis=0) > 0)[density.owners])
