"""The invertible moving average that has the same autocovariances as a given one.

A hidden node's noise reaches the observed nodes through a linear filter, which is invertible if none of its zeros lies
inside the unit circle. Reflecting a zero in the circle (multiplying by a Blaschke factor) changes no autocovariance.
The transfer function is read from the model's equations and the free weights are fitted to the reflected one, so any
way of writing the model works. The first steps, a constraint or a prior may break the symmetry, so the result is only a
proposal, which the caller compares by its objective.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product

import numpy as np
from numpy.typing import NDArray

from bndsl_compiler.exact.learning.m_step.design import Unknowns
from bndsl_compiler.exact.learning.m_step.variances import covariances, free_pattern, from_covariances
from bndsl_compiler.exact.node_scope import component_refs
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.network import Distribution, Network, Ref
from bndsl_compiler.ir.parameters import Floats, Parameters, Structure

Complexes = NDArray[np.complex128]

_INTERIOR_POINT = 0.37  # any point inside the circle at which an invertible filter has a real, regular value
_MAX_SIZE = 400  # the limit on a filter's degree, or the combinations of states that index it


def filters(network: Network, hidden: Collection[str]) -> Iterator[Filter]:
    """Yield a filter for each hidden series and each combination of the static states that index its weights."""
    gaussians = {
        name: general[0]
        for name, cases in network.nodes.items()
        if len(general := [case.distribution for case in cases if not case.steps]) == 1
        and network.variables[name].dynamic
        and general[0].role is LINEAR_GAUSSIAN
    }
    children = {
        name: [
            child
            for child, gaussian in gaussians.items()
            if any(t.parent and t.parent.name == name for t in gaussian.terms)
        ]
        for name in gaussians
    }
    for source in (name for name in gaussians if name in hidden):
        reached = reachable([source], children, cut=gaussians.keys() - hidden)
        own = {name: gaussian for name, gaussian in gaussians.items() if name in reached}
        inner = [name for name in own if name in hidden]
        terms = [
            term for gaussian in own.values() for term in gaussian.terms if term.parent and term.parent.name in inner
        ]
        refs = list(dict.fromkeys([*own[source].noise.indexes, *(ref for term in terms for ref in term.indexes)]))
        sizes = [network.variables[ref.name].size for ref in refs]
        time_invariant = not any(term.factor is not None or (term.parent and term.parent.step) for term in terms)
        if (
            time_invariant
            and not any(network.variables[ref.name].dynamic for ref in refs)
            and np.prod(sizes) <= _MAX_SIZE
        ):
            for states in product(*map(range, sizes)):
                if (found := Filter(network, own, inner, source, dict(zip(refs, states, strict=True)))).may_have_zeros:
                    yield found


class Filter:
    """The linear filter from the noise of `source`, through the `inner` nodes, to the means of the other nodes."""

    def __init__(
        self,
        network: Network,
        gaussians: dict[str, Distribution],
        inner: list[str],
        source: str,
        states: dict[Ref, int],
    ) -> None:
        self.source, self._network, self._unknowns = source, network, Unknowns(network)
        nodes = [*inner, *(name for name in gaussians if name not in inner)]
        rows = [(name, component) for name in nodes for component in range(network.variables[name].size)]
        self._inner, self._size = sum(name in inner for name, _ in rows), len(rows)
        self._sources = np.array([row for row, (name, _) in enumerate(rows) if name == source])
        noise = gaussians[source].noise
        self._variance = network.parameters[noise.parameter]
        cell = tuple(states[ref] for ref in noise.indexes)
        self._cell = int(np.ravel_multi_index(cell, self._variance.shape[: len(cell)])) if cell else 0
        self._terms = []  # each with its coefficient's cell, and its place among the weights
        for name, gaussian in gaussians.items():
            for term in gaussian.terms:
                if term.parent and term.parent.name in inner:
                    own = [row for row, (node, _) in enumerate(rows) if node == name]
                    read = [rows.index((ref.name, ref.component or 0)) for ref in component_refs(network, term.parent)]
                    self._terms.append((term, tuple(states[ref] for ref in term.indexes), term.parent.lag, own, read))
        self._last: tuple[Parameters, Complexes] = {}, np.zeros(0, dtype=complex)
        self._lags = 1 + max((lag for _, _, lag, _, _ in self._terms), default=0)
        self._degree = sum(
            max((lag for _, _, lag, _, read in self._terms if column in read), default=0)
            for column in range(self._inner)
        )

    @property
    def may_have_zeros(self) -> bool:
        """False for the usual state-space model: one series, read at one lag, with noise in every component."""
        read_at = {lag for _, _, lag, own, _ in self._terms if own[0] >= self._inner}
        noisy = self._inner == 1 or free_pattern(self._variance).any(axis=2).all()
        all_noisy = noisy and len(self._sources) == self._inner
        return 0 < self._degree <= _MAX_SIZE and bool(read_at) and not (all_noisy and len(read_at) == 1)

    def zeros(self, values: Parameters) -> Complexes:
        """Return the zeros that all the outputs share, except those at 0, which are only delays."""
        if values is not self._last[0]:  # the end of a run asks about one point several times
            self._last = values, self._zeros(values)
        return self._last[1]

    def _zeros(self, values: Parameters) -> Complexes:
        noisy = self._sources[self._covariance(values).diagonal() > 0]
        outputs = self._size - self._inner
        if not 0 < len(noisy) <= outputs:
            return np.zeros(0, dtype=complex)
        # The determinant of the system matrix is a polynomial. Spare outputs are mixed, which keeps shared zeros.
        weights = self._weights(values)
        units = np.abs(weights[:, self._inner :]).max(axis=(0, 2))
        mixture = np.random.default_rng(0).normal(size=(len(noisy), outputs)) / np.where(units > 0, units, 1)
        spectrum = np.fft.fft(weights, max(self._degree + 1, self._lags), axis=0)
        system = np.zeros((len(spectrum), *(self._inner + len(noisy),) * 2), dtype=complex)
        system[:, : self._inner, : self._inner] = np.eye(self._inner) - spectrum[:, : self._inner]
        system[:, self._inner :, : self._inner] = mixture @ spectrum[:, self._inner :]
        system[:, noisy, self._inner + np.arange(len(noisy))] = 1
        polynomial = np.fft.ifft(np.linalg.det(system)).real
        zeros = np.roots(np.where(np.abs(polynomial) > 1e-12 * np.abs(polynomial).max(), polynomial, 0)[::-1])
        zeros = zeros[zeros != 0].astype(complex)
        if outputs > len(noisy) and len(zeros):
            here, near = (
                np.linalg.svd(self._transfer_function(values, zeros * k, noisy))[1][:, -1] for k in (1 + 1e-12, 1.01)
            )
            zeros = zeros[here < 1e-4 * near]
        return zeros

    def invertible(self, values: Parameters) -> bool:
        return bool((np.abs(self.zeros(values)) > 1 - 1e-9).all())

    def invertible_equivalent(self, values: Parameters, margin: float = 0.0) -> Parameters | None:
        """Return the values nearest to the reflected filter, whose zeros are at least `margin` outside the circle.

        Return None if there is no zero to reflect, or if the reflection fails numerically.
        """
        zeros = self.zeros(values)
        if not len(zeros := zeros[np.abs(zeros) < 1 + margin - 1e-9]):
            return None
        covariance = self._covariance(values)
        noisy = covariance.diagonal() > 0
        count = 2 * self._degree + 2
        points = np.append(_INTERIOR_POINT, np.exp(1j * np.pi * (np.arange(count) + _INTERIOR_POINT) / count))
        with suppress(np.linalg.LinAlgError):
            cov_sqrt = np.linalg.cholesky(covariance[np.ix_(noisy, noisy)]).astype(float)
            everywhere = np.append(points, zeros * (1 + 1e-9))  # a repeated zero must not meet its own reflection
            target = self._transfer_function(values, everywhere, self._sources[noisy]) @ cov_sqrt
            for place, zero in enumerate(zeros, len(points)):
                null = np.linalg.svd(target[place])[2][-1].conj()
                reflected = zero.conj() / max(1, abs(zero) * (1 + margin))
                factors = (1 - reflected * everywhere) / (everywhere - zero)
                target += (factors - 1)[:, None, None] * (target @ np.outer(null, null.conj()))
            # The noise can be rotated freely. Take the rotation nearest to the present filter, which is real.
            present = self._transfer_function(values, points[:1], self._sources[noisy])[0] @ cov_sqrt
            left, _, right = np.linalg.svd(target[0].conj().T @ present)
            return self._fit_transfer_function(values, points, target[: len(points)] @ left @ right, noisy, cov_sqrt)
        return None

    def _fit_transfer_function(
        self, values: Parameters, points: Complexes, target: Complexes, noisy: np.ndarray, cov_sqrt: Floats
    ) -> Parameters:
        """Fit the response to unit noise to `target` by least squares. The variance changes only if it has to."""
        from scipy.optimize import least_squares

        unknowns, size = self._unknowns, len(cov_sqrt)
        ids = [unknowns.ids[str(t.coefficient)][cell] for t, cell, *_ in self._terms if t.coefficient in unknowns.ids]
        chosen = np.unique(np.concatenate([[-1], *map(np.ravel, ids)]))[1:]
        units = np.abs(target).max(axis=(0, 2), keepdims=True)

        def stepped(step: Floats) -> Parameters:
            return unknowns.moved(values, np.bincount(chosen, step[: len(chosen)], unknowns.count).astype(float))

        def residuals(step: Floats) -> Floats:
            rescaling = step[len(chosen) :].reshape(size, size) if len(step) > len(chosen) else np.eye(size)
            gap = (
                self._transfer_function(stepped(step), points, self._sources[noisy]) @ cov_sqrt - target @ rescaling
            ) / units
            return np.concatenate([gap.real.ravel(), gap.imag.ravel()])

        def solved(start: Floats) -> tuple[Floats, float]:
            found = least_squares(residuals, start, x_scale="jac", ftol=1e-14, xtol=1e-14, gtol=1e-14, max_nfev=60)
            return found.x, found.cost

        if not len(chosen):
            return values
        step, cost = solved(np.zeros(len(chosen)))
        free = free_pattern(self._variance)[self._cell]
        if cost < 1e-14 or not free.any():
            return stepped(step)
        step = solved(np.append(np.zeros(len(chosen)), np.eye(size)))[0]
        cov_sqrt = cov_sqrt @ np.linalg.inv(step[len(chosen) :].reshape(size, size))
        covariance, variance = np.zeros((len(noisy),) * 2), self._variance
        covariance[np.ix_(noisy, noisy)] = cov_sqrt @ cov_sqrt.T
        if len(free) < len(noisy) or variance.structure is Structure.SPHERICAL:
            covariance = covariance.diagonal().mean() * np.eye(len(free))
        matrices = covariances(variance, values[variance.name]).copy()
        matrices[slice(None) if variance.tied else self._cell] = np.where(free, covariance, matrices[self._cell])
        return {**stepped(step), variance.name: from_covariances(variance, matrices)}

    def _covariance(self, values: Parameters) -> Floats:
        matrix = covariances(self._variance, values[self._variance.name])[self._cell]
        return matrix if len(matrix) == len(self._sources) else matrix * np.eye(len(self._sources))

    def _weights(self, values: Parameters) -> Floats:
        """Return the lag matrices, with shape (lags, all components, inner components)."""
        weights = np.zeros((self._lags, self._size, self._inner))
        for term, cell, lag, own, read in self._terms:
            shape = len(own), len(read)
            plain = np.eye(len(own)) if len(own) == len(read) else np.ones(shape)
            block = values[term.coefficient][cell].reshape(shape) if term.coefficient else plain
            weights[lag][np.ix_(own, read)] += term.scale * block
        return weights

    def _transfer_function(self, values: Parameters, points: Complexes, sources: np.ndarray) -> Complexes:
        """Evaluate at these values of the lag operator, with shape (points, outputs, sources)."""
        weights = np.tensordot(points[:, None] ** np.arange(self._lags), self._weights(values), 1)
        identity = np.eye(self._inner)
        return weights[:, self._inner :] @ np.linalg.solve(identity - weights[:, : self._inner], identity[:, sources])
