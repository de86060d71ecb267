"""The log likelihood of a static Gaussian network, with its gradient and its Fisher information.

The k variables are x = W·x + B·u + noise, for known values u and a diagonal noise covariance D. With M = (I - W)⁻¹, the
observed part of x has the mean M·B·u and the covariance V = M·D·Mᵀ (McArdle and McDonald, 1984). Rows that share their
matrices and missing values form a group, which needs only a square root of its sums of squares, so the cost does not
grow with the rows. The first axis of each array runs over the groups.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.m_step.variances import identity_matrix
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score
from bndsl_compiler.exact.learning.statistics.scatter import moment_sqrt, padded_groups, scatter_of
from bndsl_compiler.ir.parameters import Flags, Floats, Ints

_SMALL_MATRIX = 5  # up to this size, NumPy inverts a stack of matrices faster than a loop over LAPACK does


def row_groups(equations: Equations) -> tuple[Ints, Ints]:
    """Return one row of each group, and the group of each row."""
    terms = equations.term_table
    factors = (equations.multipliers[place] for place in set(terms.multiplier[terms.parent != KNOWN].tolist()) - {0})
    applies, missing = np.array(equations.applies), np.isnan(equations.observed)
    keys = [*applies[~applies.all(axis=1)], *equations.cells[1:]]
    keys += [np.unique(values, return_inverse=True)[1] for values in factors]
    return group_rows([*keys, *missing[missing.any(axis=1)]], len(equations.steps))


class _Moments(NamedTuple):
    """What the gradient and the information share. The regressors are the h parents and then the known values."""

    precision: Floats  # (groups, k, k): P = Mᵀ·V⁻¹·M
    noise_cov: Floats  # (groups, k, h): C = D·Mᵀ, the covariance of the noises with the parents
    cross: Floats  # (groups, k, regressors): P·C, and 0 for the known values
    means: Floats  # (groups, regressors, r): the regressors' means in the r rows of the square root


class StaticScore:
    """Each group has one matrix [W, B, diag D]. W has columns only for the h variables that are parents."""

    def __init__(
        self, equations: Equations, weights: Floats, coordinates: Coordinates, examples: Ints, groups: Ints
    ) -> None:
        """`examples` and `groups` are those of `row_groups`."""
        children, columns = self._place_terms(equations, examples)
        self._summarise_rows(equations, weights, examples, groups)
        self._select_learned(coordinates, children, columns, equations.term_table.parent == NOISE)

    def __call__(self, numbers: Floats) -> Score | None:
        h, n = len(self._parents), self._counts
        entries = (self._scales * numbers[self._places]).ravel()
        sums = np.bincount(self._entries.ravel(), entries, math.prod(self._shape))
        matrix = np.asarray(sums, float).reshape(self._shape)
        offsets, noise = matrix[..., h:-1], matrix[..., -1:]
        effects = self._total_effects(matrix)
        on_observed, on_parents = effects.take(self._observed, axis=1), effects.take(self._parents, axis=1)

        cov = (on_observed * noise.mT) @ on_observed.mT
        if self._seen is not None:  # a missing value gets a variance of 1, and then a weight of 0
            cov = np.where(self._seen & self._seen.mT, cov, identity_matrix(len(self._observed)))
        if (whitener := inverse_cholesky(cov)) is None:
            return None
        inverse_stds = whitener.diagonal(axis1=1, axis2=2)
        if self._seen is not None:
            whitener = whitener * self._seen
        errors = whitener @ (self._values - (on_observed @ offsets) @ self._known)
        loglik = self._constant + float(n.ravel() @ np.log(inverse_stds).sum(axis=1) - np.vdot(errors, errors) / 2)
        cancelled = np.maximum(cov.diagonal(axis1=1, axis2=2) * inverse_stds, self._magnitudes) * inverse_stds

        whitened = whitener @ on_observed
        moments = self._moments(whitened, on_parents, offsets, noise)
        gradient = self._gradient(moments, whitened.mT @ errors)
        return Score(loglik, gradient, partial(self._information, moments), float(cancelled.max()))

    def _place_terms(self, equations: Equations, examples: Ints) -> tuple[Ints, Ints]:
        """Plan how the terms fill the matrices. Return each term's row and column."""
        variable, _, case, first, last = np.array(equations.lines).T
        parent, _, multiplier, cell, start, stride = equations.term_table
        children, cases = np.repeat(variable, last - first), np.repeat(case, last - first)
        applies = np.array(equations.applies)[:, examples].T
        multipliers = np.array(equations.multipliers)[:, examples].T
        cells = np.array(equations.cells)[:, examples].T
        k, known = equations.variables, parent == KNOWN
        self._parents = np.flatnonzero(np.bincount(parent[parent >= 0], minlength=k))
        h = len(self._parents)
        width = h + len(equations.multipliers) + 1
        columns = np.where(parent == NOISE, width - 1, self._parents.searchsorted(parent))
        columns = np.where(known, h + multiplier, columns)
        self._shape = len(examples), k, width
        # Each of these is (groups, terms). A term adds scale · numbers[place] to an entry of the flattened matrices.
        self._entries = (np.arange(len(examples))[:, None] * k + children) * width + columns
        self._places = start + stride * cells[:, cell]
        self._scales = np.array(equations.scales) * np.where(known, 1.0, multipliers[:, multiplier]) * applies[:, cases]
        return children, columns

    def _summarise_rows(self, equations: Equations, weights: Floats, examples: Ints, groups: Ints) -> None:
        """Replace each group's rows by r rows that have the same sums of products."""
        variable, place, *_ = np.array(equations.lines).T
        values, multipliers = np.array(equations.observed), np.array(equations.multipliers)
        self._observed = np.empty(len(values), dtype=int)
        self._observed[place[place >= 0]] = variable[place >= 0]
        missing = np.isnan(values)
        seen = ~missing[:, examples].T
        self._seen = None if seen.all() else seen[:, None]  # (groups, 1, observed)
        columns = np.concatenate([multipliers[1:], np.where(missing, 0.0, values)])
        sqrt = _moment_sqrts(groups, len(examples), weights, columns)
        # These are (groups, known, r) and (groups, observed, r).
        self._known, self._values = np.split(np.ascontiguousarray(sqrt.mT), [len(multipliers)], axis=1)
        self._counts = sqrt[:, :1, :1] ** 2
        self._constant = -LOG_SQRT_2PI * float(self._counts.ravel() @ seen.sum(axis=1))
        self._magnitudes = np.sqrt((self._values**2).sum(axis=2) / np.maximum(self._counts[:, 0], 1e-300))

    def _select_learned(self, coordinates: Coordinates, children: Ints, columns: Ints, is_noise: Flags) -> None:
        """Plan the chain rule from the learned terms, of which the weights come first, to the coordinates."""
        ids = coordinates.ids[self._places]
        learned = np.flatnonzero((ids >= 0).any(axis=0))
        learned = learned[np.lexsort([ids[0, learned], is_noise[learned]])]
        self._count = coordinates.count
        self._ids = np.maximum(ids[:, learned], 0)
        self._chain = self._scales[:, learned] * (ids[:, learned] >= 0)  # each entry's derivative in its coordinate
        self._learned_entries = self._entries[:, learned]
        self._children = children[learned]
        self._regressors = columns[learned[~is_noise[learned]]]  # of the weights
        self._one_to_one = self._ids.tolist() == [list(range(self._count))] and bool((self._chain == 1).all())

    def _total_effects(self, matrix: Floats) -> Floats:
        """Return M = I + W + W² + …, (groups, k, k). The series ends, since the graph has no cycles."""
        (count, k, _), h = self._shape, len(self._parents)
        total = power = matrix[..., :h]
        for _ in range(h):
            power = power @ matrix.take(self._parents, axis=1)[..., :h]
            if not power.any():
                break
            total = total + power
        effects = np.zeros((count, k, k))
        effects[..., self._parents] = total
        effects.reshape(count, -1)[:, :: k + 1] = 1.0
        return effects

    def _moments(self, whitened: Floats, on_parents: Floats, offsets: Floats, noise: Floats) -> _Moments:
        """The first two arguments are the whitened observed rows of M, and its parents' rows."""
        count, k, width = self._shape
        precision, noise_cov = whitened.mT @ whitened, noise * on_parents.mT
        cross = np.zeros((count, k, width - 1))
        cross[..., : len(self._parents)] = precision @ noise_cov
        means = np.concatenate([(on_parents @ offsets) @ self._known, self._known], axis=1)
        return _Moments(precision, noise_cov, cross, means)

    def _gradient(self, moments: _Moments, adjoint: Floats) -> Floats:
        """With the adjoint A = Mᵀ·V⁻¹·residuals, it is A·meansᵀ + (A·Aᵀ - n·P)·C in W, and (A·Aᵀ - n·P) / 2 in D."""
        (precision, noise_cov, cross, means), n = moments, self._counts
        of_entries = np.empty(self._shape)
        of_entries[..., :-1] = adjoint @ means.mT - n * cross
        of_entries[..., : len(self._parents)] += adjoint @ (adjoint.mT @ noise_cov)
        of_entries[..., -1] = (np.vecdot(adjoint, adjoint) - n[:, 0] * precision.diagonal(axis1=1, axis2=2)) / 2
        of_terms = self._chain * of_entries.take(self._learned_entries)
        return np.bincount(self._ids.ravel(), of_terms.ravel(), self._count).astype(float, copy=False)

    def _information(self, moments: _Moments) -> Floats:
        """Return the expected information. With X = P·C and S = means·meansᵀ + n·Cᵀ·X, that of each pair is:

        W[i, a] with W[j, b]:  P[i, j]·S[a, b] + n·X[i, b]·X[j, a]
        D[i] with W[j, b]:     n·P[i, j]·X[i, b]
        D[i] with D[j]:        n·P[i, j]² / 2
        """
        (precision, noise_cov, cross, means), n = moments, self._counts
        children, regressors, h = self._children, self._regressors, len(self._parents)
        weights, noises = slice(len(regressors)), slice(len(regressors), None)
        squares = means @ means.mT
        squares[:, :h, :h] += n * (noise_cov.mT @ cross[..., :h])
        scaled = np.sqrt(n) * cross
        crossed = scaled.take(regressors, axis=2).take(children, axis=1)

        pairs = precision.take(children, axis=2).take(children, axis=1)
        of_weights = pairs[:, weights, weights]
        of_weights *= squares.take(regressors, axis=2).take(regressors, axis=1)
        of_weights += crossed[:, weights] * scaled.mT.take(children[weights], axis=2).take(regressors, axis=1)
        pairs[:, noises, weights] *= np.sqrt(n) * crossed[:, noises]
        pairs[:, weights, noises] = pairs[:, noises, weights].mT
        pairs[:, noises, noises] *= n / 2 * pairs[:, noises, noises]
        if self._one_to_one:
            return np.asarray(pairs[0])
        pairs *= self._chain[:, :, None] * self._chain[:, None]
        return summed_pairs(pairs, self._ids, self._count)


def summed_pairs(pairs: Floats, ids: Ints, count: int) -> Floats:
    """Sum the information of pairs of terms, (..., terms, terms), by their coordinates `ids`, (..., terms)."""
    places = ids[..., :, None] * count + ids[..., None, :]
    return np.asarray(np.bincount(places.ravel(), pairs.ravel(), count**2), float).reshape(count, count)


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

    if matrices.shape[1] > _SMALL_MATRIX or len(matrices) == 1:
        factors = [dpotrf(matrix.T) for matrix in matrices]
        return None if any(failed for _, failed in factors) else np.array([dtrtri(upper)[0].T for upper, _ in factors])
    with suppress(np.linalg.LinAlgError):
        return np.asarray(np.linalg.inv(np.linalg.cholesky(matrices)))
    return None
