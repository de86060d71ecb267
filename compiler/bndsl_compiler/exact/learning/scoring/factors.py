"""The profile likelihood of a factor analysis, as a function of its unique variances alone (Jöreskog, 1967).

The rows are x = B·u + W·z + noise, for known values u and independent factors z, where every weight is learned. The
best B is that of least squares. At any noise variances Ψ, the best W comes from the leading eigenvectors of the
residuals' covariance S. So scoring has one coordinate for each column, rather than one for each weight as well.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.kernels.gaussian import LOG_SQRT_2PI
from bndsl_compiler.exact.kernels.kalman_score import KNOWN, NOISE
from bndsl_compiler.exact.learning.notes import open_signs
from bndsl_compiler.exact.learning.scoring.coordinates import Coordinates
from bndsl_compiler.exact.learning.scoring.equations import Equations, Score, Unsuitable
from bndsl_compiler.exact.learning.scoring.static import inverse_cholesky, summed_pairs
from bndsl_compiler.exact.learning.statistics.scatter import moment_sqrt, scatter_of
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_COLLINEAR = 1e-6  # the least share of a column's length that the known columns may leave unexplained
_NEGLIGIBLE = 1e-3  # a weight, in standard deviations, that is too small to choose a sign by
_CLEAR = 1.2  # an eigenvalue this many times the largest of pure noise is a factor's


class FactorScore:
    """Raises `Unsuitable` for any other model, for missing cells, and where a learned value has a given start."""

    def __init__(
        self, network: Network, equations: Equations, weights: Floats, coordinates: Coordinates, supplied: Parameters
    ) -> None:
        if coordinates.correlated or len(equations.cells) > 1 or not np.all(equations.applies):
            raise Unsuitable
        variable, place, _, _, last = np.array(equations.lines).T
        self._labels = [(name, label) for name in network.nodes for label in network.variables[name].labels]
        written = [span.start if (span := network.nodes[name][0].span) else 0 for name, _ in self._labels]
        order = np.argsort(np.take(written, variable), kind="stable")  # the lines, in the order of the model's text
        observed, hidden = order[place[order] >= 0], np.flatnonzero(place < 0)
        self._children, self._factors = variable[observed], variable[hidden]
        places, known = _weight_places(equations, observed, self._factors)
        noises = equations.term_table.start[last - 1]  # the last term of a line is its noise
        self._weight_places = places[:, len(known) :]  # of W among the numbers, (columns, factors)
        self._noise_places = noises[observed]  # of Ψ, (columns,)

        self._supplied, self._numbers = supplied, coordinates.numbers_of(supplied)
        self.coordinates = coordinates.of_variances()
        self._ids = self.coordinates.ids[self._noise_places]  # the coordinate of each column's variance
        self._factor_stds = np.sqrt(self._numbers[noises[hidden]])
        each_once = np.array_equal(np.sort(coordinates.ids[places], axis=None), np.flatnonzero(~coordinates.positive))
        unstarted = np.isnan(coordinates.position(self._numbers)).all()
        if not (each_once and unstarted and (self._ids >= 0).all() and (self._factor_stds > 0).all()):
            raise Unsuitable
        self._sharing = np.bincount(self._ids)  # how many columns have each variance

        columns = np.array([*equations.multipliers[1:], *(equations.observed[own] for own in place[observed])])
        coefficients, residuals = _regression(columns, weights, known, len(observed))
        self._numbers[places[:, : len(known)]] = coefficients
        self._count = float(weights.sum())
        self._sqrt = residuals.T / np.sqrt(self._count)
        self.cov: Floats = self._sqrt @ self._sqrt.T  # S
        self._last: tuple[bytes, Floats, Floats] | None = None  # the latest argument and result of `_eigenvectors`

    def __call__(self, numbers: Floats) -> Score | None:
        variances, n = numbers[self._noise_places], self._count
        try:
            axes, strengths = self._eigenvectors(variances)
        except np.linalg.LinAlgError:
            return None
        loadings = axes * np.sqrt(strengths[:-1])
        # The eigenvalues would give all of this directly, but with no digits left where a variance nears 0.
        cov = loadings @ loadings.T + np.diag(variances)
        if (whiteners := inverse_cholesky(cov[None])) is None:
            return None
        whitener = whiteners[0]
        errors = whitener @ self._sqrt
        adjoint = whitener.T @ errors
        loglik = n * float(np.log(whitener.diagonal()).sum() - np.vdot(errors, errors) / 2 - LOG_SQRT_2PI * len(cov))
        gradient = n / 2 * (np.vecdot(adjoint, adjoint) - np.vecdot(whitener.T, whitener.T))

        def information() -> Floats:
            """It is n/2 times the squared entries of the precision, once the factors' axes are projected out."""
            basis = whitener @ axes[:, strengths[:-1] > 0]
            projected = whitener - basis @ (basis.T @ whitener)
            return summed_pairs(n / 2 * (projected.T @ projected) ** 2, self._ids, self.coordinates.count)

        score = np.asarray(np.bincount(self._ids, gradient, self.coordinates.count), float)
        cancelled = float((cov.diagonal() * whitener.diagonal() ** 2).max())
        return Score(loglik, score, information, cancelled)

    def values(self, numbers: Floats) -> Parameters:
        """Return the variances among these numbers, with their best weights."""
        return self.values_at(numbers[self._noise_places])

    def values_at(self, variances: Floats) -> Parameters:
        """Return these variances of the columns, with their best weights."""
        numbers, loadings = self._numbers.copy(), self.loadings(variances)
        signs = np.sign(loadings[self._leading(loadings)].diagonal())
        numbers[self._weight_places] = loadings * signs / self._factor_stds
        position = np.empty(self.coordinates.count)
        position[self._ids] = variances
        return self.coordinates.values(self.coordinates.moved(numbers, position), self._supplied)

    def loadings(self, variances: Floats) -> Floats:
        """Return the best weights on factors of variance 1, the strongest factor first."""
        axes, strengths = self._eigenvectors(variances)
        return axes * np.sqrt(strengths[:-1])

    def pooled(self, variances: Floats) -> Floats:
        """Average over the columns that share a variance."""
        return (np.bincount(self._ids, variances) / self._sharing)[self._ids]

    def in_doubt(self, numbers: Floats) -> bool:
        """Return whether the rows show more factors than the model has, or fewer. There may then be other maxima."""
        _, strengths = self._eigenvectors(numbers[self._noise_places])
        weakest, further = 1 - strengths[-2:]  # 1/λ of the last factor, and of the one that would come next
        # The largest eigenvalue of pure noise (Marchenko and Pastur, 1967).
        of_noise = (1 + np.sqrt(len(self.cov) / self._count)) ** 2
        is_clear = weakest * _CLEAR**2 < 1 / of_noise < further * _CLEAR
        return len(self._sharing) > 1 and not is_clear  # with one shared variance, there is only one maximum

    def sign_notes(self, numbers: Floats) -> list[Note]:
        chosen: dict[str, dict[str, str]] = {}
        loadings = self.loadings(numbers[self._noise_places])
        for factor, leading, own in zip(self._factors, self._leading(loadings), loadings.T, strict=True):
            if own.any():
                name, label = self._labels[factor]
                chosen.setdefault(name, {})[label] = self._labels[self._children[leading]][1]
        return [open_signs(name, children) for name, children in chosen.items()]

    def _leading(self, loadings: Floats) -> Ints:
        """Return the first column on which each factor has a weight. That weight is made positive."""
        return np.asarray((loadings**2 > _NEGLIGIBLE**2 * self.cov.diagonal()[:, None]).argmax(axis=0))

    def _eigenvectors(self, variances: Floats) -> tuple[Floats, Floats]:
        """Return an axis for each factor, and the strengths 1 - 1/λ of the factors and of one more.

        S·v = λ·Ψ·v is solved as Ψ·v = (S + Ψ)·v / (1 + λ), which is accurate even if S or Ψ is singular.
        """
        from scipy.linalg.lapack import dsygvx

        if not (self._last and self._last[0] == variances.tobytes()):
            noise, wanted = np.diag(variances), len(self._factors) + 1
            shares, vectors, *_, failed = dsygvx(noise.T, (self.cov + noise).T, range="I", iu=wanted)
            if failed:
                raise np.linalg.LinAlgError
            signal = np.maximum(1 - shares[:wanted], 0.5)  # λ / (1 + λ); a factor with λ below 1 has no weights
            axes = self.cov @ vectors / np.sqrt(signal)
            self._last = variances.tobytes(), axes[:, :-1], np.minimum(2 - 1 / signal, 1)
        return self._last[1:]


def _weight_places(equations: Equations, observed: Ints, factors: Ints) -> tuple[Ints, Ints]:
    """Return the places of each observed line's weights, on known columns and then on factors, and those columns.

    Every such line must have a plain term for each, and the factors must have a mean of 0.
    """
    _, place, _, first, last = np.array(equations.lines).T
    parent, _, multiplier, _, start, _ = equations.term_table
    lengths = (last - first - 1)[observed]  # the number of terms in each mean
    in_factor_mean = np.repeat(place < 0, last - first) & (parent != NOISE)
    has_plain_scales = (np.array(equations.scales) == np.where(in_factor_mean, 0.0, 1.0)).all()
    if not has_plain_scales or multiplier[parent != KNOWN].any():
        raise Unsuitable
    if not 0 < len(factors) < len(observed) or np.ptp(lengths):
        raise Unsuitable
    columns = np.where(parent == KNOWN, multiplier, len(equations.multipliers) + parent)
    terms = first[observed, None] + np.arange(lengths[0])
    terms = np.take_along_axis(terms, columns[terms].argsort(axis=1), axis=1)
    known = multiplier[terms[0]][parent[terms[0]] == KNOWN]
    wanted = np.append(known, len(equations.multipliers) + factors)
    if lengths[0] != len(wanted) or (columns[terms] != wanted).any():
        raise Unsuitable
    return start[terms], known


def _regression(columns: Floats, weights: Floats, known: Ints, size: int) -> tuple[Floats, Floats]:
    """Regress the last `size` of [1, columns] on the `known` ones. Return the weights and a root of the scatter."""
    if not np.isfinite(columns).all():
        raise Unsuitable
    sqrt = moment_sqrt(scatter_of(np.zeros(1, dtype=int), None, weights[None], columns[None], None))[0]
    regressors, targets = sqrt[:, known], sqrt[:, -size:]
    basis, triangle = np.linalg.qr(regressors)
    explained = basis.T @ targets
    residuals = targets - basis @ explained
    lengths = np.linalg.norm(sqrt, axis=0)
    unexplained = np.append(np.abs(triangle.diagonal()), np.linalg.norm(residuals, axis=0))
    if not (unexplained > _COLLINEAR * np.append(lengths[known], lengths[-size:])).all():
        raise Unsuitable
    return np.linalg.solve(triangle, explained).T, residuals
