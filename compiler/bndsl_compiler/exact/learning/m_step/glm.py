"""The M step of a likelihood node: Newton's method for a generalised linear model (McCullagh and Nelder, 1989).

Every argument has linear predictors of its own, as in a vector generalised linear model (Yee, 2015). A bare parameter
is an intercept under a link. Where the log likelihood is not concave, its curvatures count by their magnitude.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.least_squares import SUSPECT
from bndsl_compiler.exact.learning.m_step.likelihood_rows import Batch, LikelihoodData, batches, thinned
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_FEWEST_THINNED = 2000  # rows


class Expansion(NamedTuple):
    """The log likelihood to second order in the standardised coefficients that `Design.active` flags."""

    value: float  # up to a constant; -inf if it or a derivative is not finite
    gradient: Floats  # (cells, active)
    information: Floats  # (cells, active, active): minus the Hessian


class GLMRegression(ABC):
    """One case and its rows. It works in standardised columns, so that neither units nor a large mean cost digits."""

    concave = True  # whether the log likelihood is known to be concave in the coefficients
    canonical = True  # whether the link is the canonical one, so that separated states take steps of one length
    exact_values = True  # whether an `Expansion`'s value is the log likelihood itself, with no constant left out

    def __init__(self, design: Design, data: LikelihoodData) -> None:
        self.design, self.count, self._data = design, data.count, data
        self._learned = design.active[:, 1:].any(axis=0)  # the other columns stay exact, as whole numbers must
        self._centre, self._spread = data.mean * self._learned, np.where(self._learned, data.spread, 1.0)
        self._basis = np.zeros((design.width, design.width))  # [1, columns] = standard columns · basis
        self._basis[0, 0], self._basis[0, 1:] = 1.0, self._centre
        self._basis.ravel()[design.width + 1 :: design.width + 1] = self._spread
        self._expansions: dict[bytes, Expansion] = {}
        self.maximum: tuple[Floats, float] | None = None  # the best `Design.matrix` and its log likelihood, if known
        self._held = [batch for rows in data.held for batch in batches(rows, data.cells, self._centre, self._spread)]
        data.held = []  # the batches take their place

    def loglik(self, parameters: Parameters) -> float:
        """Return the log likelihood. It is not finite if a row is impossible or certain."""
        if self.maximum and self.maximum[0] is self.design.matrix(parameters):
            return self.maximum[1]
        return self._loglik(parameters)

    @abstractmethod
    def _loglik(self, parameters: Parameters) -> float:
        """Sum the log likelihood over the rows."""

    @abstractmethod
    def _add_batch(self, batch: Batch, coefficients: Floats, gradient: Floats, information: Floats) -> float:
        """Add a batch's derivatives to an `Expansion`'s, and return its value."""

    @abstractmethod
    def _typical_predictors(self, coefficients: Floats) -> Floats:
        """Return predictors that roughly fit the rows of each cell, (cells, predictors)."""

    @cached_property
    def units(self) -> Floats:
        """A typical change of each predictor, (predictors, 1). Only one that has the data's units needs its own."""
        return np.ones((self.design.layout.height, 1))

    @property
    def columns_vary(self) -> bool:
        """Whether no column is so nearly constant that it may be collinear with the intercept."""
        return bool((self._spread > SUSPECT * np.abs(self._centre)).all())

    def batches(self) -> Iterator[Batch]:
        yield from self._held
        for fetch in self._data.stored:
            yield from batches(fetch(), self._data.cells, self._centre, self._spread)

    def thinned(self) -> Self | None:
        """Return the regression on a small part of the rows, whose maximum is a start near this one's, if that pays."""
        size = self._data.size
        if (
            size < _FEWEST_THINNED
            or (step := int(size / max(8 * size**0.5, 40 * self.design.active.sum() * len(self.count)))) < 6
        ):
            return None
        thin = copy(self)
        thin.count, thin._expansions, thin._data = self.count / step, {}, copy(self._data)
        thin._data.stored, thin._data.size, thin._held = [], size // step, thinned(self.batches(), step)
        return thin

    def block_ids(self) -> tuple[Ints, int]:
        ids = self.design.unknown_ids
        return ids.reshape(len(ids), -1)[:, self.design.learned_weights], len(self.design.active_entries[0])

    def standardised(self, parameters: Parameters) -> Floats:
        """Return the coefficients of the standardised columns, (cells, predictors, width)."""
        return self.design.matrix(parameters) @ self._basis.T

    def unstandardised(self, coefficients: Floats) -> Floats:
        """Return the weights on [1, columns]. No column may be constant."""
        matrix = coefficients / self._basis.diagonal()
        matrix[..., 0] -= matrix[..., 1:] @ self._centre
        return matrix

    def start(self, parameters: Parameters, fresh: bool) -> Floats:
        """Return `standardised`, and for a `fresh` start with intercepts that roughly fit the rows."""
        coefficients = self.standardised(parameters)
        if fresh:
            fixed = coefficients[..., 1:] @ (self._data.mean - self._centre)
            learned = self.design.active[:, 0]
            coefficients[:, learned, 0] = (self._typical_predictors(coefficients) - fixed)[:, learned]
        return coefficients

    def start_equations(self, parameters: Parameters, fresh: bool) -> tuple[Floats, Floats]:
        """Return the step to `start` as least squares, for coefficients under constraints."""
        rows, columns = self.design.active_entries
        weights = np.sqrt(self.count)[:, None] / self.units[rows, 0]
        change = (self.start(parameters, fresh) - self.standardised(parameters))[:, rows, columns]
        return weights[..., None] * self.jacobian, weights * change

    def moves(self, before: Parameters, after: Parameters) -> Floats:
        """Return how far the standardised coefficients move, in `units`."""
        return np.abs(self.standardised(after) - self.standardised(before)) / self.units

    def contributions(self, step: Floats) -> Floats:
        """Return how far each unknown's step moves the standardised coefficients, in the shape of `unknown_ids`."""
        return np.abs(np.append(step, 0.0)[self.design.unknown_ids]) * np.abs(self._learned_basis).sum(axis=0)

    def loss(self, parameters: Parameters) -> float:
        """Return minus the log likelihood, up to a constant."""
        return -self.expansion(self.standardised(parameters)).value

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        """Return one Newton step as least squares: a square root of each cell's information, and the targets."""
        _, gradient, information = self.expansion(self.standardised(parameters))
        units = self.units[self.design.active_entries[0]]
        eigenvalues, vectors = np.linalg.eigh(information * units * units.T)
        sizes = np.abs(eigenvalues)
        floor = 1e-13 * np.maximum(sizes.max(axis=1, keepdims=True), 1e-2 * self.count[:, None])
        projected = (gradient[:, None] @ (vectors * units))[:, 0]
        # A slope with no curvature, as where a spread shrinks without end, must still be followed.
        sloping = np.abs(projected) > np.maximum(100 * floor, 1e-6 * self.count[:, None])
        kept = (sizes > floor) | (sloping & (not self.canonical))
        scales = np.sqrt(np.where(kept, np.maximum(sizes, floor), 1.0))
        return (scales * kept)[..., None] * (vectors / units).mT @ self.jacobian, projected * kept / scales

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        """Return the unknowns, the log likelihood's gradient in each, and the rough size of its information."""
        if not len(self.design.learned_weights):
            return self.block_ids()[0], np.zeros(1), np.zeros(1)
        _, gradient, information = self.expansion(self.standardised(parameters))
        sizes = np.abs(information.diagonal(axis1=1, axis2=2))
        return self.block_ids()[0], gradient @ self.jacobian, sizes @ self.jacobian**2

    def information(self, parameters: Parameters) -> Floats:
        """Return the observed information in the unknowns of each block of `block_ids`."""
        return self.jacobian.T @ self.expansion(self.standardised(parameters)).information @ self.jacobian

    def expansion(self, coefficients: Floats) -> Expansion:
        """Take one pass over the rows. A step of Newton's method asks about each point several times."""
        if (key := coefficients.tobytes()) not in self._expansions:
            cells, side = len(coefficients), len(self.design.active_entries[0])
            value, sums = 0.0, np.zeros((cells, side + 1, side))
            gradient, information = sums[:, 0], sums[:, 1:]
            for batch in self.batches():
                value += self._add_batch(batch, coefficients, gradient, information)
            if not math.isfinite(value + np.add.reduce(sums, None)):
                value, sums[:] = -math.inf, 0.0
            if len(self._expansions) > 1:
                del self._expansions[next(iter(self._expansions))]
            self._expansions[key] = Expansion(value, gradient, information)
        return self._expansions[key]

    @cached_property
    def _learned_basis(self) -> Floats:
        return self._basis[:, self.design.learned_columns] * self.design.learned_scales

    @cached_property
    def jacobian(self) -> Floats:
        """The derivatives of the active standardised coefficients in the learned weights of one cell."""
        rows, columns = self.design.active_entries
        own_rows, own_columns = np.divmod(self.design.learned_weights, max(len(self.design.learned_columns), 1))
        return self._learned_basis[columns[:, None], own_columns] * (rows[:, None] == own_rows)
