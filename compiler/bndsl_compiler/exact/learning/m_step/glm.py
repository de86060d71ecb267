"""The M step of a likelihood node: Fisher scoring for a generalised linear model, which is Newton's method under a
canonical link (McCullagh and Nelder, 1989, section 2.5)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.distributions import LIKELIHOODS, NUMERIC
from bndsl_compiler.exact.distributions.categorical import Logistic
from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.least_squares import SUSPECT
from bndsl_compiler.exact.learning.statistics.scatter import padded_groups
from bndsl_compiler.exact.learning.statistics.sufficient import LikelihoodRows
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_BLOCK = 8192  # rows at a time


def joined(parts: Sequence[LikelihoodRows]) -> LikelihoodRows:
    """Concatenate the rows. A part without an offset gets zeros if another part has one."""
    if len(parts) == 1:
        return parts[0]
    height = max(len(part.offset) for part in parts)
    offsets = [part.offset if len(part.offset) == height else np.zeros((1, len(part.cells))) for part in parts]
    fields = ([getattr(part, name) for part in parts] for name in LikelihoodRows.__slots__[:-1])
    return LikelihoodRows(*(np.concatenate(arrays, axis=-1) for arrays in (*fields, offsets)))


class LikelihoodData:
    """A node's rows, some in memory and others fetched for each pass, with the mean and spread of their columns."""

    def __init__(self, parts: Sequence[LikelihoodRows | Callable[[], LikelihoodRows]]) -> None:
        held = [part for part in parts if isinstance(part, LikelihoodRows) and len(part.cells)]
        self.held = [joined(held)] if held else []
        self.stored = [part for part in parts if not isinstance(part, LikelihoodRows)]
        totals: NDArray[Any] = np.zeros(0)  # the weight of each cell
        size = 0  # the number of rows
        origin, moments = np.zeros(0), np.zeros((2, 1))  # the columns' sums and sums of squares about the origin
        for rows in chain(self.held, (fetch() for fetch in self.stored)):
            origin = origin if size else rows.columns[:, 0].copy()  # sums about one of the rows lose few digits
            size += len(rows.cells)
            offsets = rows.columns - origin[:, None]
            moments = moments + np.array([offsets.sum(axis=1), np.vecdot(offsets, offsets)])
            one_cell = len(totals) <= 1 and not rows.cells.any()
            own = rows.weights.sum(keepdims=True) if one_cell else np.bincount(rows.cells, rows.weights, len(totals))
            own[: len(totals)] += totals
            totals = own
        self.cells = totals.nonzero()[0]
        if size:
            shift, squares = moments / size
            self.count, self.mean = totals[self.cells], origin + shift
            self.spread = np.sqrt(np.maximum(squares - shift**2, 0.0))


class _Batch(NamedTuple):
    """The rows of some cells, padded to one length with rows of weight 0."""

    places: Ints | slice  # (cells,): among the design's cells
    columns: Floats  # (cells, width, rows), standardised
    weights: Floats  # (cells, 1, rows)
    response: Floats  # (cells, size, rows)
    offset: Floats  # (cells, 1 or 0, rows)


def _blocks(places: Ints | slice, arrays: Sequence[Floats]) -> Iterator[_Batch]:
    for start in range(0, arrays[0].shape[-1], _BLOCK):
        yield _Batch(places, *(array[..., start : start + _BLOCK] for array in arrays))


class Expansion(NamedTuple):
    """The log likelihood to second order in the standardised coefficients."""

    value: float  # up to a constant
    gradient: Floats  # (cells, size, width), with 0 at a state that has nothing to learn
    information: Floats  # (cells, states·width, states·width), of the states that have something to learn


class GLMRegression:
    """One case and its rows. It works in standardised columns, so that neither units nor a large mean cost digits."""

    def __init__(self, design: Design, data: LikelihoodData) -> None:
        distribution = design.layout.case.distribution
        self.design, self.count, self._data = design, data.count, data
        self.argument = distribution.arguments[0]
        self._basis = np.diag(np.append(1.0, data.spread))  # [1, columns] = standard columns · basis
        self._basis[0, 1:] = data.mean
        self._learned_basis = self._basis[:, design.learned_columns] * design.learned_scales
        first = int((design.unknown_ids >= 0).any(axis=(0, 2)).argmax())
        self.learned_states = slice(first, None)  # those after any anchored one
        self._binary = (first, design.layout.size) == (1, 2)
        self._family = Logistic() if self._binary else LIKELIHOODS[distribution.family]
        self._expansions: dict[bytes, Expansion] = {}
        self._held = [batch for rows in data.held for batch in self._batches(rows)]
        data.held = []  # the batches take their place

    @property
    def columns_vary(self) -> bool:
        """Whether no column is so nearly constant that it may be collinear with the intercept."""
        return bool((self._data.spread > SUSPECT * np.abs(self._basis[0, 1:])).all())

    def block_ids(self) -> tuple[Ints, int]:
        unknown_ids = self.design.unknown_ids
        return unknown_ids.reshape(len(unknown_ids), -1), self.design.width * unknown_ids.shape[1]

    def standardised(self, parameters: Parameters) -> Floats:
        """Return the coefficients of the standardised columns, (cells, size, width)."""
        if self.argument.parameter:
            with np.errstate(divide="ignore"):
                return np.log(parameters[self.argument.parameter].ravel()[self._parameter_cells()])[:, None, None]
        return self.design.matrix(parameters) @ self._basis.T

    def unstandardised(self, coefficients: Floats) -> Floats:
        """Return the weights on [1, columns]. No column may be constant."""
        matrix = coefficients / self._basis.diagonal()
        matrix[..., 0] -= matrix[..., 1:] @ self._basis[0, 1:]
        return matrix

    def start(self, parameters: Parameters) -> Floats:
        """Return `standardised`, with 0 at an anchored state. With no values yet, fit the intercepts alone."""
        design = self.design
        if np.isnan(np.concatenate([parameters[name] for name in design.names], axis=None)).any():
            coefficients = np.zeros((len(design.cells), design.layout.size, design.width))
            totals, exposures = np.zeros(coefficients.shape[:2]), np.zeros((len(design.cells), 1))
            for places, _, weights, response, offset in self._all_batches():
                totals[places] += np.vecdot(response, weights)
                exposures[places] += (weights * np.exp(offset) if offset.size else weights).sum(axis=2)
            coefficients[..., 0] = np.log(np.where(totals > 0, totals / exposures, 1.0))
        else:
            coefficients = self.standardised(parameters)
        return coefficients - coefficients[:, :1] if self.learned_states.start else coefficients

    def contributions(self, step: Floats) -> Floats:
        """Return how far each unknown's step moves the standardised coefficients, in the shape of `unknown_ids`."""
        return np.abs(np.append(step, 0.0)[self.design.unknown_ids]) * np.abs(self._learned_basis).sum(axis=0)

    def loglik(self, parameters: Parameters) -> float:
        batches = self._predictors(self.standardised(parameters))
        return float(sum(np.vdot(batch.weights, self._family.log_prob(eta, y)) for batch, eta, y in batches))

    def loss(self, parameters: Parameters) -> float:
        """Return minus the log likelihood, up to a constant."""
        return -self.expansion(self.standardised(parameters)).value

    def rate_statistics(self, size: int) -> Floats:
        """Return the family's `rate_statistics`, summed for each of the `size` entries of the parameter: (2, size)."""
        family, totals = NUMERIC[self.design.layout.case.distribution.family], np.zeros((2, size))
        for batch in self._all_batches():
            offset = batch.offset if batch.offset.size else np.zeros(1)
            for total, values in zip(totals, family.rate_statistics(offset, batch.response), strict=True):
                np.add.at(total, self._parameter_cells()[batch.places], (batch.weights * values).sum(axis=(1, 2)))
        return totals

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        """Return one Newton step as least squares: a square root of each cell's information, and the targets."""
        design = self.design
        _, gradient, information = self.expansion(self.standardised(parameters))
        eigenvalues, vectors = np.linalg.eigh(information)
        kept = eigenvalues > 1e-13 * np.maximum(eigenvalues[:, -1:], 1e-2 * self.count[:, None])
        scales = np.sqrt(np.where(kept, eigenvalues, 1.0))
        cells, size, width, states = len(scales), design.layout.size, design.width, self.learned_states
        rows = np.zeros((cells, size * width, size, width))
        rows[:, : scales.shape[1], states] = ((scales * kept)[..., None] * vectors.mT).reshape(*scales.shape, -1, width)
        targets = np.zeros((cells, size * width))
        targets[:, : scales.shape[1]] = (gradient[:, states].reshape(cells, 1, -1) @ vectors)[:, 0] * kept / scales
        return rows @ self._learned_basis, targets

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        """Return the unknowns, the log likelihood's gradient in each, and the rough size of its information."""
        design, basis = self.design, self._learned_basis
        if not len(design.learned_columns):
            return design.unknown_ids, np.zeros(1), np.zeros(1)
        _, gradient, information = self.expansion(self.standardised(parameters))
        weights = information.diagonal(axis1=1, axis2=2)[:, :: design.width].mean(axis=1)
        return design.unknown_ids, gradient @ basis, weights[:, None, None] * (basis**2).sum(axis=0)

    def expansion(self, coefficients: Floats) -> Expansion:
        """Take one pass over the rows. A step of Newton's method asks about each point several times."""
        if (key := coefficients.tobytes()) not in self._expansions:
            latest = dict(list(self._expansions.items())[-1:])
            self._expansions = latest | {key: self._expand(coefficients)}
        return self._expansions[key]

    def _expand(self, coefficients: Floats) -> Expansion:
        (cells, size, width), states = coefficients.shape, self.learned_states
        side = (size - states.start) * width
        learned = slice(states.start - size, None)  # from the end, since a logistic has no row for its first state
        value, gradient, information = 0.0, np.zeros((cells, size, width)), np.zeros((cells, side, side))
        for (places, columns, weights, _, _), eta, y in self._predictors(coefficients):
            logs, score, diagonal, rank_one = self._family.expansion(eta, y)
            value += float(np.vdot(weights, logs))
            gradient[places, states] += (weights * score[:, learned]) @ columns.mT
            if rank_one is not None:
                products = (rank_one[:, learned] * np.sqrt(weights))[:, :, None] * columns[:, None]
                products = products.reshape(len(eta), side, -1)
                information[places] -= products @ products.mT
            row_weights = diagonal[:, learned] * weights
            for state in range(size - states.start):
                span = slice(state * width, (state + 1) * width)
                information[places, span, span] += (columns * row_weights[:, state, None]) @ columns.mT
        return Expansion(value, gradient, information)

    def _parameter_cells(self) -> Ints:
        return self.design.places(self.argument.indexes)

    def _batches(self, rows: LikelihoodRows) -> Iterator[_Batch]:
        data, standard = self._data, np.empty((self.design.width, len(rows.cells)))
        standard[0] = 1.0
        centred = np.subtract(rows.columns, data.mean[:, None], out=standard[1:])
        centred *= 1 / np.where(data.spread > 0, data.spread, 1)[:, None]
        if len(data.cells) == 1:
            arrays = standard, rows.weights[None], rows.response, rows.offset
            yield from _blocks(slice(1), [array[None] for array in arrays])
            return
        for cells, members, real in padded_groups(rows.cells):
            columns, response, offset = (
                np.take(array, members, axis=1).swapaxes(0, 1) for array in (standard, rows.response, rows.offset)
            )
            weights = (rows.weights[members] * real)[:, None]
            yield from _blocks(np.searchsorted(self.design.cells, cells), [columns, weights, response, offset])

    def _all_batches(self) -> Iterator[_Batch]:
        yield from self._held
        for fetch in self._data.stored:
            yield from self._batches(fetch())

    def _predictors(self, coefficients: Floats) -> Iterator[tuple[_Batch, Floats, Floats]]:
        """Yield each batch with the family's linear predictor and response, (cells, size, rows)."""
        coefficients = coefficients[:, 1:] - coefficients[:, :1] if self._binary else coefficients
        for batch in self._all_batches():
            eta = coefficients[batch.places] @ batch.columns
            yield batch, eta + batch.offset if batch.offset.size else eta, batch.response[:, -eta.shape[1] :]
