"""The observed information at a maximum, from central differences of the gradient, and its inverse.

Blocks of coordinates that are independent of each other move together, so the number of gradients is set by the largest
block (Curtis, Powell and Reid, 1974). Directions with little information are measured again over longer steps, which
keeps the digits that collinearity would cost, and tells them from directions with none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.progress import report_progress

# In units of the coordinates' rough standard errors.
_STEP, _STEP_IF_APPROXIMATE, _STEP_OF_DIFFERENCES = 3e-4, 0.01, 0.03
_GRADIENT_STEP = 1e-4
_WEAK, _WEAK_IF_EXACT = 1e-3, 1e-8  # a smaller eigenvalue is measured again
_LEAST, _LEAST_IN_A_REGRESSION = 1e-10, 1e-20  # a smaller eigenvalue is rounding error
_MOST_NEWTON_STEPS, _MOST_LENGTHENINGS = 3, 2


class Inverse(NamedTuple):
    """The inverse of the information, for some blocks of one size. Each column is a direction in the coordinates."""

    blocks: Ints  # (blocks, size): the coordinates of each
    sqrt: Floats  # (blocks, size, size): of the covariance, in the directions that have information
    null: Floats  # (blocks, size, size): the directions that have none, each about one unit long; the others are 0


class Information:
    """Measures the information among the coordinates in `groups`, each of shape (blocks, size). The others are held.

    `exact` is the result of `Surface.exact_information`. It covers all of a group or none.
    """

    def __init__(
        self,
        surface: Surface,
        coordinates: Coordinates,
        units: Floats,
        groups: Sequence[Ints],
        exact: tuple[Flags, Floats] | None = None,
    ) -> None:
        self._surface, self._coordinates, self._groups = surface, coordinates, groups
        self._units = np.zeros(len(units))
        for blocks in groups:
            self._units[blocks] = units[blocks]
        self._exact: dict[int, Floats] = {}  # by the number of the group
        for number, blocks in enumerate(groups):
            if exact and exact[0][blocks].all():
                places, own = (exact[0].cumsum() - 1)[blocks], units[blocks]
                self._exact[number] = exact[1][places[..., None], places[:, None]] * own[..., None] * own[:, None]
        self._differenced = bool(self._units[coordinates.of(surface.differenced)].any())
        self._step = (
            _STEP_OF_DIFFERENCES if self._differenced else _STEP_IF_APPROXIMATE if surface.approximate else _STEP
        )

    def matrices(self, point: Floats, accurate: bool = True) -> list[Floats]:
        """Return the information of each group, in the units."""
        axes = [np.broadcast_to(np.eye(blocks.shape[1]), (*blocks.shape, blocks.shape[1])) for blocks in self._groups]
        axes = [own[..., :0] if number in self._exact else own for number, own in enumerate(axes)]
        if self._differenced and accurate:
            found = self._extrapolated(point, axes)[0]
        else:
            found = self._products(point, axes, self._step)
        found = [self._exact.get(number, own) for number, own in enumerate(found)]
        return [np.nan_to_num(own + own.mT) / 2 for own in found]

    def inverse(self, point: Floats, regression: bool, has_ridge: bool) -> list[Inverse]:
        """`regression` says that the point is an exact maximum, and that any ridge through it is straight.

        An approximate E step blurs a ridge, so a small eigenvalue is taken for one only if it `has_ridge` for certain.
        """
        least = _LEAST_IN_A_REGRESSION if regression else _LEAST
        least = _WEAK if has_ridge and self._surface.approximate else least
        for remaining in reversed(range(_MOST_NEWTON_STEPS + 1)):
            spectra = [np.linalg.eigh(matrices) for matrices in self.matrices(point)]
            slopes = np.zeros(len(point))
            if not (regression or self._surface.approximate) and any((own < _WEAK).any() for own, _ in spectra):
                slopes = np.nan_to_num(self._gradient(point, _GRADIENT_STEP))
            # Beside a curved ridge the gradient makes a false curvature of its own size, so it is removed first.
            floors = [least + np.linalg.norm(slopes[blocks], axis=1, keepdims=True) for blocks in self._groups]
            pairs = zip(spectra, floors, strict=True)
            doubts = ((own[:, :1] < 10 * floor) & (floor > 1e-7) for (own, _), floor in pairs)
            if not (remaining and slopes.any() and any(map(np.any, doubts))):
                break
            point = point + self._newton_step(slopes, spectra)
        lengths = [np.maximum(own, 1e-14 if regression else (self._step / 3) ** 2) ** -0.5 for own, _ in spectra]
        counts = [
            (own < (_WEAK_IF_EXACT if n in self._exact else _WEAK)).sum(axis=1) for n, (own, _) in enumerate(spectra)
        ]
        for _ in range(_MOST_LENGTHENINGS + 1):
            measured = lengths
            bases = [vectors * length[:, None] for (_, vectors), length in zip(spectra, lengths, strict=True)]
            weak = [basis[..., : count.max()] for basis, count in zip(bases, counts, strict=True)]
            products, errors = self._extrapolated(point, weak)
            lengths = [_lengthened(*part, least) for part in zip(lengths, weak, products, strict=True)]
            if not regression or all(map(np.array_equal, lengths, measured)):
                break
        parts = zip(self._groups, bases, measured, floors, products, errors, strict=True)
        return [self._inverted(*part) for part in parts]

    def _inverted(
        self, blocks: Ints, basis: Floats, lengths: Floats, floor: Floats, products: Floats, errors: Floats
    ) -> Inverse:
        """In the `basis`, the information is the identity, but for its first columns, which were measured again."""
        weak = products.shape[2]
        matrices = np.tile(np.eye(blocks.shape[1]), (len(blocks), 1, 1))
        matrices[:, :, :weak] = basis.mT @ products
        matrices[:, :weak, weak:] = matrices[:, weak:, :weak].mT
        diagonal, noise = matrices.diagonal(axis1=1, axis2=2), np.zeros(blocks.shape)
        noise[:, :weak] = 0.1 * np.abs((basis[..., :weak] * errors).sum(axis=1)) + (floor * lengths**2)[:, :weak]
        real = diagonal > noise
        scales = np.where(real, diagonal, lengths**2) ** -0.5
        matrices = np.where(real[:, None] & real[..., None], matrices + matrices.mT, 0.0) / 2
        eigenvalues, vectors = np.linalg.eigh(matrices * scales[:, None] * scales[..., None])
        directions, real = basis * scales[:, None] @ vectors, eigenvalues[:, None] > 1e-6
        sqrt = directions / np.sqrt(np.where(real, eigenvalues[:, None], np.inf))
        null = directions * ~real / np.linalg.norm(directions, axis=1, keepdims=True)
        return Inverse(blocks, *(self._units[blocks][..., None] * own for own in (sqrt, null)))

    def _newton_step(self, slopes: Floats, spectra: Sequence[tuple[Floats, Floats]]) -> Floats:
        step = np.zeros(len(slopes))
        for blocks, (eigenvalues, vectors) in zip(self._groups, spectra, strict=True):
            along = (slopes[blocks][:, None] @ vectors)[:, 0]
            trusted = eigenvalues > np.maximum(1e-7, np.abs(along))
            step[blocks] = (vectors @ (along / np.where(trusted, eigenvalues, np.inf))[..., None])[..., 0]
        return step * self._units

    def _extrapolated(self, point: Floats, directions: Sequence[Floats]) -> tuple[list[Floats], list[Floats]]:
        """Return the products by Richardson's extrapolation, and how much they changed when the step was halved."""
        long, short = (self._products(point, directions, step) for step in (self._step, self._step / 2))
        changes = [fine - coarse for coarse, fine in zip(long, short, strict=True)]
        return [fine + change / 3 for fine, change in zip(short, changes, strict=True)], changes

    def _products(self, point: Floats, directions: Sequence[Floats], step: float) -> list[Floats]:
        """Multiply the information by each group's directions, (blocks, size, any)."""
        found = [np.zeros(own.shape) for own in directions]
        count = max((own.shape[2] for own in directions), default=0)
        for column in range(count):
            report_progress("measuring the curvature of the likelihood", column / count)
            move = np.zeros(len(point))
            taking = [number for number, own in enumerate(directions) if column < own.shape[2]]
            for number in taking:
                move[self._groups[number]] = directions[number][..., column]
            move *= step * self._units
            fall = (self._gradient(point - move, step) - self._gradient(point + move, step)) / (2 * step)
            for number in taking:
                found[number][..., column] = fall[self._groups[number]]
        return found

    def _gradient(self, point: Floats, step: float) -> Floats:
        return self._surface.evaluated(self._coordinates, point, step * self._units).gradient * self._units


def _lengthened(lengths: Floats, weak: Floats, products: Floats, least: float) -> Floats:
    """Stretch the directions that proved far shorter than a standard error, over which rounding hides the curvature."""
    found, count = lengths.copy(), weak.shape[2]
    information = np.abs((weak * products).sum(axis=1))
    factors = np.where(information < 0.01, np.maximum(information, 1e-6) ** -0.5, 1.0)
    found[:, :count] = np.minimum(lengths[:, :count] * factors, least**-0.5)
    return found
