"""The log likelihood of a static Gaussian network, with its gradient and its Fisher information.

The k variables are x = W·x + B·u + noise, for known values u and a diagonal noise covariance D. With M = (I - W)⁻¹, the
observed part of x has the mean M·B·u and the covariance V = M·D·Mᵀ (McArdle and McDonald, 1984). Rows that share their
matrices and missing values form a group, which needs only a square root of its sums of squares, so the cost does not
grow with the rows. The first axis of each array runs over the groups.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.m_step.variances import identity_matrix
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score
from bndsl_compiler.exact.learning.statistics.scatter import moment_sqrt, padded_groups, scatter_of
from bndsl_compiler.ir.parameters import Floats, Ints


def row_groups(equations: Equations) -> tuple[Ints, Ints]:
    """Return one row of each group, and the group of each row."""
    parent, _, multiplier, *_ = equations.term_table
    factors = (equations.multipliers[place] for place in set(multiplier[parent != KNOWN].tolist()) - {0})
    applies, missing = np.array(equations.applies), np.isnan(equations.observed)
    keys = [*applies[~applies.all(axis=1)], *equations.cells[1:]]
    keys += [np.unique(values, return_inverse=True)[1] for values in factors]
    return group_rows([*keys, *missing[missing.any(axis=1)]], len(equations.steps))


class StaticScore:
    def __init__(
        self, equations: Equations, weights: Floats, coordinates: Coordinates, example: Ints, groups: Ints
    ) -> None:
        variable, place, case, first, last = np.array(equations.lines).T
        parent, _, multiplier, cell, start, stride = equations.term_table
        child, case = np.repeat(variable, last - first), np.repeat(case, last - first)
        applies, multipliers, cells = map(np.array, (equations.applies, equations.multipliers, equations.cells))
        values = np.array(equations.observed)
        missing, known, count, k = np.isnan(values), parent == KNOWN, len(example), equations.variables

        # The columns of the matrix are the variables that others read, then the known values, then the noise.
        self._read = np.flatnonzero(np.bincount(parent[parent >= 0], minlength=k))
        h, width = len(self._read), len(self._read) + len(multipliers) + 1
        column = np.where(known, h + multiplier, np.where(parent == NOISE, width - 1, self._read.searchsorted(parent)))
        self._shape, self._observed = (count, k, width), np.empty(len(values), dtype=int)
        self._observed[place[place >= 0]] = variable[place >= 0]
        self._entries = (np.arange(count)[:, None] * k + child) * width + column
        self._places = start + stride * cells[:, example].T[:, cell]
        scales = np.where(known, 1.0, multipliers[:, example].T[:, multiplier])
        self._scales = np.array(equations.scales) * scales * applies[:, example].T[:, case]

        seen = ~missing[:, example].T
        self._seen = None if seen.all() else seen[:, None]
        sqrt = _moment_sqrts(groups, count, weights, np.concatenate([multipliers[1:], np.where(missing, 0.0, values)]))
        self._known, self._values = np.split(np.ascontiguousarray(sqrt.mT), [len(multipliers)], axis=1)
        self._counts = sqrt[:, :1, :1] ** 2
        self._constant = -LOG_SQRT_2PI * float(self._counts.ravel() @ seen.sum(axis=1))
        self._magnitudes = np.sqrt((self._values**2).sum(axis=2) / np.maximum(self._counts[:, 0], 1e-300))

        ids = coordinates.ids[self._places]
        own = np.flatnonzero((ids >= 0).any(axis=0))
        own = own[np.lexsort([ids[0, own], parent[own] == NOISE])]
        self._count, self._ids = coordinates.count, np.maximum(ids[:, own], 0)
        self._chain = self._scales[:, own] * (ids[:, own] >= 0)  # the derivative of each entry in its coordinate
        self._own_entries, self._children, self._columns = self._entries[:, own], child[own], column[own]
        self._weights = int((parent[own] != NOISE).sum())
        self._one_to_one = self._ids.tolist() == [list(range(self._count))] and bool((self._chain == 1).all())

    def __call__(self, numbers: Floats) -> Score | None:
        (count, k, width), read, observed, n = self._shape, self._read, self._observed, self._counts
        h, entries = len(read), (self._scales * numbers[self._places]).ravel()
        matrix = np.bincount(self._entries.ravel(), entries, count * k * width).reshape(self._shape)
        direct, offsets, noise = matrix[..., :h], matrix[..., h:-1], matrix[..., -1:]
        total = direct
        for _ in range(h):  # the graph has no cycles, so the series ends
            if not (direct := direct @ matrix.take(read, axis=1)[..., :h]).any():
                break
            total = total + direct
        loadings = np.zeros((count, k, k))
        loadings[..., read] = total
        loadings.reshape(count, -1)[:, :: k + 1] = 1.0
        on_observed, on_read = loadings.take(observed, axis=1), loadings.take(read, axis=1)
        cov = (on_observed * noise.mT) @ on_observed.mT
        if self._seen is not None:
            cov = np.where(self._seen & self._seen.mT, cov, identity_matrix(len(observed)))
        if (whitener := inverse_cholesky(cov)) is None:
            return None
        precisions = whitener.diagonal(axis1=1, axis2=2)
        if self._seen is not None:
            whitener = whitener * self._seen
        whitened = whitener @ on_observed
        errors = whitener @ (self._values - (on_observed @ offsets) @ self._known)
        loglik = self._constant + float(n.ravel() @ np.log(precisions).sum(axis=1) - np.vdot(errors, errors) / 2)

        precision, adjoint = whitened.mT @ whitened, whitened.mT @ errors  # Mᵀ·V⁻¹·M, and Mᵀ·V⁻¹·residuals
        shocks = noise * on_read.mT  # the covariances of the noises with the variables that are read
        cross = np.zeros((count, k, width - 1))
        cross[..., :h] = precision @ shocks
        means = np.concatenate([(on_read @ offsets) @ self._known, self._known], axis=1)
        gradient = np.empty(self._shape)
        gradient[..., :-1] = adjoint @ means.mT - n * cross
        gradient[..., :h] += adjoint @ (adjoint.mT @ shocks)
        gradient[..., -1] = (np.vecdot(adjoint, adjoint) - n[:, 0] * precision.diagonal(axis1=1, axis2=2)) / 2
        score = np.bincount(self._ids.ravel(), (self._chain * gradient.take(self._own_entries)).ravel(), self._count)

        def information() -> Floats:
            moments = means @ means.mT
            moments[:, :h, :h] += n * (shocks.mT @ cross[..., :h])
            split, columns = self._weights, self._columns[: self._weights]
            children, scaled = self._children, np.sqrt(n) * cross
            pairs = precision.take(children, axis=2).take(children, axis=1)
            of_weights = pairs[:, :split, :split]
            of_weights *= moments.take(columns, axis=2).take(columns, axis=1)
            crossed = scaled.take(columns, axis=2).take(children, axis=1)
            of_weights += crossed[:, :split] * scaled.mT.take(children[:split], axis=2).take(columns, axis=1)
            pairs[:, split:, :split] *= np.sqrt(n) * crossed[:, split:]
            pairs[:, :split, split:] = pairs[:, split:, :split].mT
            pairs[:, split:, split:] *= n / 2 * pairs[:, split:, split:]
            if self._one_to_one:
                return np.asarray(pairs[0])
            pairs *= self._chain[:, :, None] * self._chain[:, None]
            places = self._ids[:, :, None] * self._count + self._ids[:, None]
            return np.asarray(np.bincount(places.ravel(), pairs.ravel(), self._count**2), float).reshape(
                self._count, -1
            )

        cancelled = np.maximum(cov.diagonal(axis1=1, axis2=2) * precisions, self._magnitudes) * precisions
        return Score(loglik, score.astype(float, copy=False), information, float(cancelled.max()))


def _moment_sqrts(groups: Ints, count: int, weights: Floats, values: Floats) -> Floats:
    """Return, for each group, a triangular square root of the sums of products of [1, values]."""
    sqrt = np.zeros((count, len(values) + 1, len(values) + 1))
    for chosen, members, real in padded_groups(groups):
        scatter = scatter_of(chosen, None, weights[members] * real, values[:, members].swapaxes(0, 1), None)
        sqrt[scatter.cells] = moment_sqrt(scatter)
    return sqrt


def inverse_cholesky(matrices: Floats) -> Floats | None:
    """Return the inverses of the Cholesky factors, or None if a matrix is singular."""
    from scipy.linalg.lapack import dpotrf, dtrtri

    if matrices.shape[1] > 5 or len(matrices) == 1:  # NumPy is quicker on many small ones
        factors = [dpotrf(matrix.T) for matrix in matrices]
        return None if any(failed for _, failed in factors) else np.array([dtrtri(upper)[0].T for upper, _ in factors])
    with suppress(np.linalg.LinAlgError):
        return np.asarray(np.linalg.inv(np.linalg.cholesky(matrices)))
    return None
