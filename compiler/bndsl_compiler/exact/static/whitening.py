"""Conditions a small block that has noise in every direction, for many rows at once.

Its equations, each divided by its noise, are a least-squares problem in the empty cells alone. So a row costs little
where few cells are empty, and one product where none is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from bndsl_compiler.exact.static.equations import Conditioned, Gaussians, System
from bndsl_compiler.ir.parameters import Floats

_CACHE = 2**18  # numbers at a time
_NEAR = 1e3  # standard deviations
_WELL_CONDITIONED = 1e-4  # the least share of an empty cell's column that the columns before it may leave


def whiten_system(system: System, groups: Sequence[Sequence[int]]) -> Conditioned | None:
    """As `filter_system`; or None where the noise is singular, or so uneven that digits would be lost."""
    if any(equation.singular for equation in system.equations):
        return None
    links, offset, whitener, log_scale = _matrices(system)
    values, size = system.values[None], len(system.values)
    root = np.zeros((1, 1, size, 0))
    if not system.given.all():
        if (solved := _empty_cells(system, whitener if links is None else whitener @ links)) is None:
            return None
        root, basis, log_volume = solved
        residuals = system.apply(whitener, (values if links is None else system.apply(links, values)) - offset)
        values = values - system.apply(root, system.apply(basis.swapaxes(-1, -2), residuals))
        log_scale = log_scale + log_volume
    constant = system.by_row(log_scale + system.given.sum(axis=0) * (math.log(math.tau) / 2))
    log_density = _squares(system, whitener, values if links is None else system.apply(links, values), offset)
    log_density *= -0.5
    log_density -= constant
    everything = list(range(size))
    posteriors = [Gaussians(values if group == everything else values[:, group], root[:, :, group]) for group in groups]
    return Conditioned(log_density, None, posteriors)


def _matrices(system: System) -> tuple[Floats | None, Floats, Floats, Floats]:
    """With whitener · (links · components - offset) standard normal; and the log determinant of the noise's root.

    `links` is None where it would be the identity.
    """
    size, equations = len(system.values), system.equations
    links = np.zeros((*np.broadcast_shapes(*(e.weights.shape[:2] for e in equations)), size, size)) + np.eye(size)
    whitener = np.zeros((*np.broadcast_shapes(*(e.root.shape[:2] for e in equations)), size, size))
    combinations, count = np.broadcast_shapes(*(e.offset.shape[::2] for e in equations))
    offset, log_scale, start = np.empty((combinations, size, count)), np.zeros((1, 1)), 0
    for equation in equations:
        own = slice(start, start := start + equation.size)
        links[:, :, own, equation.parents] = -equation.weights
        offset[:, own] = equation.offset
        units = np.abs(equation.root).max(axis=-1, keepdims=True)
        if equation.size == 1:
            whitener[:, :, own, own] = 1 / units
        else:
            whitener[:, :, own, own] = np.linalg.inv(equation.root / units) / units.swapaxes(-1, -2)
            log_scale = log_scale + np.linalg.slogdet(equation.root / units)[1]
        log_scale = log_scale + np.log(units).sum(axis=(-1, -2))
    return links if len(equations) > 1 else None, offset, whitener, log_scale


def _empty_cells(system: System, matrix: Floats) -> tuple[Floats, Floats, Floats] | None:
    """The posterior root of all components and a basis of the empty cells' columns, both (c, p, components, most
    empty), and the log volume that those columns span. A pattern with fewer empty cells is padded with unit columns.
    """
    size, patterns = system.given.shape
    most = size - int(system.given.sum(axis=0).min())
    empty = np.argsort(system.given.T, axis=1, kind="stable")[:, :most]
    pattern = np.arange(patterns)[:, None]
    real = ~system.given.T[pattern, empty]
    columns = np.zeros((len(matrix), patterns, most, size + most))
    columns[..., :size] = matrix.swapaxes(-1, -2)[:, pattern % matrix.shape[1], empty] * real[..., None]
    columns[..., size:] = np.eye(most) * ~real[..., None]
    basis, triangle = np.linalg.qr(columns.swapaxes(-1, -2))
    pivots = np.abs(np.diagonal(triangle, axis1=-2, axis2=-1))
    if not (pivots > _WELL_CONDITIONED * np.abs(triangle).max(axis=-2)).all():
        return None
    root = np.zeros((len(matrix), patterns, size, most))
    root[:, pattern, empty] = np.linalg.inv(triangle) * real[..., None]
    return root, basis[:, :, :size], np.log(pivots).sum(axis=-1)


def _squares(system: System, whitener: Floats, values: Floats, offset: Floats) -> Floats:
    """The squared length of whitener · (values - offset), (c, rows)."""
    count = values.shape[-1]
    squares = np.empty((system.combinations, count))
    step = count if whitener.shape[1] > 1 else max(256, _CACHE // (system.combinations * values.shape[1]))
    stacked = _stacked(whitener, values, offset)
    for start in range(0, count, step):
        part = slice(start, start + step)
        if stacked:
            standard = (stacked[0] @ stacked[1][:, part]).reshape(-1, values.shape[1], min(step, count - start))
        else:
            standard = system.apply(
                whitener, values[..., part] - (offset[..., part] if offset.shape[-1] > 1 else offset)
            )
        np.einsum("cnr,cnr->cr", standard, standard, out=squares[:, part])
    return squares


def _stacked(whitener: Floats, values: Floats, offset: Floats) -> tuple[Floats, Floats] | None:
    """For a mixture over shared values, two matrices whose one product standardises them for every component.

    None unless the components lie near enough to a common centre that no digit cancels.
    """
    if len(values) > 1 or len(offset) == 1 or whitener.shape[1] > 1 or offset.shape[-1] > 1:
        return None
    centre = offset.mean(axis=0)
    if (np.abs(whitener[:, 0]) @ np.abs(offset - centre)).max() > _NEAR:
        return None
    matrix = np.broadcast_to(whitener[:, 0], (len(offset), *whitener.shape[2:]))
    centred = np.empty((len(centre) + 1, values.shape[-1]))
    centred[-1] = 1.0
    np.subtract(values[0], centre, out=centred[:-1])
    return np.concatenate([matrix, matrix @ (centre - offset)], axis=-1).reshape(-1, len(centred)), centred
