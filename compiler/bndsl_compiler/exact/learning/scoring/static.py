"""The log likelihood of a static Gaussian network, with its gradient and its Fisher information.

The k variables are x = W·x + B·u + noise, for known values u and a diagonal noise covariance D. With M = (I - W)⁻¹, the
observed part of x has the mean M·B·u and the covariance V = M·D·Mᵀ (McArdle and McDonald, 1984). Rows that share their
matrices and missing values form a group, which needs only a square root of its sums of squares, so the cost does not
grow with the rows. The first axis of each array runs over the groups.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score, Unsuitable
from bndsl_compiler.exact.learning.statistics.scatter import moment_sqrt, padded_groups, scatter_of
from bndsl_compiler.ir.parameters import Floats, Ints

# The most pairs of learned terms, and the most multiplications in a product of matrices, over all the groups.
_MAX_PAIRS, _MAX_PAIRS_OF_GROUPS, _MAX_PRODUCTS = 4e6, 2e5, 5e7


class StaticScore:
    def __init__(self, equations: Equations, weights: Floats, coordinates: Coordinates) -> None:
        variable, place, case, first, last = np.array(equations.lines).T
        parent, _, multiplier, cell, start, stride = np.array(equations.terms).T
        child, case = np.repeat(variable, last - first), np.repeat(case, last - first)
        applies, multipliers, cells = map(np.array, (equations.applies, equations.multipliers, equations.cells))
        values = np.array(equations.observed)
        missing, known = np.isnan(values), parent == KNOWN
        varying = [np.unique(multipliers[m], return_inverse=True)[1] for m in set(multiplier[~known].tolist()) - {0}]
        keys = [*applies[~applies.all(axis=1)], *cells[1:], *varying, *missing[missing.any(axis=1)]]
        example, groups = group_rows(keys, len(weights))
        count, k, learned = len(example), equations.variables, int((coordinates.ids[start] >= 0).sum())
        if count * learned**2 > (_MAX_PAIRS if count == 1 else _MAX_PAIRS_OF_GROUPS) or count * k**3 > _MAX_PRODUCTS:
            raise Unsuitable

        # The columns of `_matrix` are the variables that others read, then the known values, then the noise.
        self._read = np.flatnonzero(np.bincount(parent[parent >= 0], minlength=k))
        h, width = len(self._read), len(self._read) + len(multipliers) + 1
        column = np.where(known, h + multiplier, np.where(parent == NOISE, width - 1, self._read.searchsorted(parent)))
        self._shape, self._observed = (count, k, width), np.empty(len(values), dtype=int)
        self._observed[place[place >= 0]] = variable[place >= 0]
        self._entries = (np.arange(count)[:, None] * k + child) * width + column
        self._places = start + stride * cells[:, example].T[:, cell]
        scales = np.where(known, 1.0, multipliers[:, example].T[:, multiplier])
        self._scales = equations.scales * scales * applies[:, example].T[:, case]

        self._seen = ~missing[:, example].T
        self._pairs_seen = self._seen[:, :, None] & self._seen[:, None]
        sqrt = _moment_sqrts(groups, count, weights, np.concatenate([multipliers[1:], np.where(missing, 0.0, values)]))
        self._known, self._values = sqrt.mT[:, : len(multipliers)], sqrt.mT[:, len(multipliers) :]
        self._counts = sqrt[:, :1, :1] ** 2
        self._constant = -LOG_SQRT_2PI * float(self._counts.ravel() @ self._seen.sum(axis=1))
        self._magnitudes = (self._values**2).sum(axis=2) / np.maximum(self._counts[:, 0], 1e-300)

        ids = coordinates.ids[self._places]
        own = np.flatnonzero((ids >= 0).any(axis=0))
        own = own[np.argsort(parent[own] == NOISE, kind="stable")]
        self._count, self._ids = coordinates.count, np.maximum(ids[:, own], 0)
        self._chain = self._scales[:, own] * (ids[:, own] >= 0)  # the derivative of each entry in its coordinate
        self._own_entries, self._children, self._columns = self._entries[:, own], child[own], column[own]
        self._weights = int((parent[own] != NOISE).sum())
        self._pair_ids = (self._ids[:, :, None] * self._count + self._ids[:, None]).ravel()

    def __call__(self, numbers: Floats) -> Score | None:
        (count, k, width), read, observed, n = self._shape, self._read, self._observed, self._counts
        h, entries = len(read), (self._scales * numbers[self._places]).ravel()
        matrix = np.bincount(self._entries.ravel(), entries, count * k * width).reshape(self._shape)
        direct, offsets, noise = matrix[..., :h], matrix[..., h:-1], matrix[..., -1:]
        total = direct
        for _ in range(h):  # the graph has no cycles, so the series ends
            if not (direct := direct @ matrix[:, read, :h]).any():
                break
            total = total + direct
        loadings = np.zeros((count, k, k))
        loadings[..., read] = total
        loadings.reshape(count, -1)[:, :: k + 1] = 1.0
        on_observed, on_read = loadings[:, observed], loadings[:, read]
        cov = np.where(self._pairs_seen, (on_observed * noise.mT) @ on_observed.mT, np.eye(len(observed)))
        try:
            cov_sqrt = np.linalg.cholesky(cov)
        except np.linalg.LinAlgError:
            return None
        pivots = cov_sqrt.diagonal(axis1=1, axis2=2)
        whitener = _inverse_triangles(cov_sqrt) * self._seen[:, None]
        whitened = whitener @ on_observed
        errors = whitener @ (self._values - (on_observed @ offsets) @ self._known)
        loglik = self._constant - float(n.ravel() @ np.log(pivots).sum(axis=1) + np.vdot(errors, errors) / 2)

        precision, adjoint = whitened.mT @ whitened, whitened.mT @ errors  # Mᵀ·V⁻¹·M, and Mᵀ·V⁻¹·residuals
        shocks = noise * on_read.mT  # the covariances of the noises with the variables that are read
        cross = np.zeros((count, k, width - 1))
        cross[..., :h] = precision @ shocks
        means = np.concatenate([(on_read @ offsets) @ self._known, self._known], axis=1)
        gradient = np.empty(self._shape)
        gradient[..., :-1] = adjoint @ means.mT - n * cross
        gradient[..., :h] += adjoint @ (adjoint.mT @ shocks)
        gradient[..., -1] = ((adjoint**2).sum(axis=2) - n[:, 0] * precision.diagonal(axis1=1, axis2=2)) / 2
        gradient = np.bincount(self._ids.ravel(), (self._chain * gradient.take(self._own_entries)).ravel(), self._count)

        def information() -> Floats:
            moments = means @ means.mT
            moments[:, :h, :h] += n * (shocks.mT @ cross[..., :h])
            split, columns = self._weights, self._columns[: self._weights]
            pairs = precision.take(self._children, axis=1).take(self._children, axis=2)
            crossed = (np.sqrt(n) * cross).take(self._children, axis=1).take(columns, axis=2)
            pairs[:, :split, :split] *= moments.take(columns, axis=1).take(columns, axis=2)
            pairs[:, :split, :split] += crossed[:, :split] * crossed[:, :split].mT
            pairs[:, split:, :split] *= np.sqrt(n) * crossed[:, split:]
            pairs[:, :split, split:] = pairs[:, split:, :split].mT
            pairs[:, split:, split:] *= n / 2 * pairs[:, split:, split:]
            pairs *= self._chain[:, :, None]
            pairs *= self._chain[:, None]
            return np.bincount(self._pair_ids, pairs.ravel(), self._count**2).reshape(self._count, -1)

        cancelled = np.maximum(cov.diagonal(axis1=1, axis2=2), np.sqrt(self._magnitudes) * pivots) / pivots**2
        return Score(loglik, gradient, information, float(cancelled.max()))


def _moment_sqrts(groups: Ints, count: int, weights: Floats, values: Floats) -> Floats:
    """Return, for each group, a triangular square root of the sums of products of [1, values]."""
    sqrt = np.zeros((count, len(values) + 1, len(values) + 1))
    for chosen, members, real in padded_groups(groups):
        scatter = scatter_of(chosen, None, weights[members] * real, values[:, members].swapaxes(0, 1), None)
        sqrt[scatter.cells] = moment_sqrt(scatter)
    return sqrt


def _inverse_triangles(matrices: Floats) -> Floats:
    from scipy.linalg.lapack import dtrtri

    return np.array([dtrtri(matrix.T)[0].T for matrix in matrices])
