"""Conditioning of linear Gaussian equations x = offset + weights · x + root · noise, and its derivatives.

The noise is standard normal, and `weights` is strictly lower triangular. Leading axes are a batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Ints

_ROUNDING = 1e-12  # a sum below this fraction of its terms is rounding error
_MATCH = 1e-12  # the tolerance for matching a point mass, relative to the terms of the residual
_MATCH_OF_DRAWS = 1e-10  # likewise for a draw, which has rounding error of its own


class Gaussians(NamedTuple):
    """Gaussian vectors mean + root · noise, which may be singular."""

    mean: Floats  # (..., size)
    root: Floats  # (..., size, noise)
    terms: Floats  # (..., size): the magnitude of what was summed into each mean, which bounds its rounding error
    root_terms: Floats  # likewise for each entry of `root`


class Conditioned:
    """The solution of the equations, given observations of some components, by Gram-Schmidt orthogonalisation.

    An observation that the earlier ones determine has no density. It either matches a point mass, or is impossible.
    """

    def __init__(self, offset: Floats, weights: Floats, root: Floats, values: Floats, observed: Iterable[int]) -> None:
        size = offset.shape[-1]
        response = np.broadcast_to(np.eye(size), weights.shape).copy()  # of each component to each offset
        for i in range(1, size):
            response[..., i, :i] = (weights[..., i, None, :i] @ response[..., :i, :i])[..., 0, :]
        mean, terms = _times(response, offset), _times(abs(response), abs(offset))
        spread_terms = abs(response) @ abs(root)
        spread = _flushed(response @ root, spread_terms)
        self._root, self._prior_mean, self._prior_root = root, mean, spread
        self.log_density = np.zeros(offset.shape[:-1])
        self.point_masses: Ints = np.zeros(offset.shape[:-1], int)  # each outweighs any density
        self._score = np.zeros(offset.shape)  # the gradient of the log density in the offsets
        self._whitened = []  # the gradient of each standardised residual in the offsets, negated
        for i in observed:
            std, residual = np.linalg.norm(spread[..., i, :], axis=-1), values[..., i] - mean[..., i]
            noisy = std > 0
            matches = ~noisy & (abs(residual) <= _MATCH * (abs(values[..., i]) + terms[..., i]))
            inverse = np.divide(1, std, out=np.zeros(std.shape), where=noisy)[..., None]
            z, direction = residual[..., None] * inverse, spread[..., i, :] * inverse
            density = -(z[..., 0] ** 2) / 2 - np.log(np.where(noisy, std * math.sqrt(2 * math.pi), 1))
            self.log_density += np.where(noisy | matches, density, -np.inf)
            self.point_masses += matches
            whitened = response[..., i, :] * inverse
            self._whitened.append(whitened)
            self._score += z * whitened
            gain, spread, spread_terms = _project_out(direction, spread, spread_terms)
            mean, terms = mean + gain * z, terms + abs(gain * z)
            response -= gain[..., None] * whitened[..., None, :]
            mean[..., i], spread[..., i, :], response[..., i, :] = values[..., i], 0, 0
        self._response = response
        self.posterior = Gaussians(mean, spread, terms, spread_terms)

    def gradients(
        self, of_log_density: Floats, component: int, of_mean: Floats, of_variance: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Differentiate a weighted sum of the log density and of one component's posterior mean and variance.

        Return its gradients in the offset, the weights and the root.
        """
        score, response = self._score, self._response[..., component, :]
        whitened = np.stack([np.zeros(score.shape), *self._whitened], axis=-1)
        in_offset = of_log_density[..., None] * score + of_mean[..., None] * response
        doubled_in_covariance = (
            of_log_density[..., None, None] * (_outer(score, score) - whitened @ whitened.mT)
            + of_mean[..., None, None] * (_outer(response, score) + _outer(score, response))
            + 2 * of_variance[..., None, None] * _outer(response, response)
        )
        in_root = doubled_in_covariance @ self._root
        return in_offset, _outer(in_offset, self._prior_mean) + in_root @ self._prior_root.mT, in_root


class Triangular:
    """Gaussians of one leading axis, with lower triangular roots. A determined component has a column of zeros."""

    def __init__(self, gaussians: Gaussians) -> None:
        mean, rest, terms, rest_terms = gaussians
        root = np.zeros((*mean.shape, mean.shape[1]))
        for i in range(mean.shape[1]):
            std = np.linalg.norm(rest[:, i], axis=-1, keepdims=True)
            root[..., i], rest, rest_terms = _project_out(rest[:, i] / np.where(std > 0, std, 1), rest, rest_terms)
        self.mean, self.root, self._terms = mean, root, terms + abs(root).sum(-1)

    def log_densities(self, points: Floats) -> tuple[Floats, Ints]:
        """Return the log densities (components, points), and the number of each component's point masses."""
        mean, root = self.mean, self.root
        residuals, stds = points.T - mean[..., None], np.einsum("kii->ki", root)[..., None]
        logs = np.zeros((len(mean), len(points)))
        for i, std in enumerate(stds.swapaxes(0, 1)):
            z = residuals[:, i] / np.where(std > 0, std, np.inf)
            logs -= z**2 / 2 + np.log(np.where(std > 0, std * math.sqrt(2 * math.pi), 1))
            if not std.all():
                allowed = _MATCH_OF_DRAWS * self._terms[:, i, None]
                logs[(std == 0) & (abs(residuals[:, i]) > allowed)] = -np.inf
            residuals[:, i + 1 :] -= root[:, i + 1 :, i, None] * z[:, None]
        return logs, (stds == 0).sum(1)


def _project_out(direction: Floats, rows: Floats, terms: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each row's coefficient on a unit vector, what is left of the rows, and the magnitude of its terms."""
    coefficients = _flushed(_times(rows, direction), _times(terms, abs(direction)))
    removed = _outer(coefficients, direction)
    terms = terms + abs(removed)
    return coefficients, _flushed(rows - removed, terms), terms


def _flushed(sums: Floats, terms: Floats) -> Floats:
    """Set to 0 what is only rounding error. Going entry by entry keeps a small noise beside a vague prior."""
    return np.where(abs(sums) > _ROUNDING * terms, sums, 0)


def _times(matrix: Floats, vector: Floats) -> Floats:
    return (matrix @ vector[..., None])[..., 0]


def _outer(one: Floats, other: Floats) -> Floats:
    return one[..., :, None] * other[..., None, :]
