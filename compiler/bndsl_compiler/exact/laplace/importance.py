"""Importance sampling from the approximating model, with antithetic draws (Durbin and Koopman, 2012, chapter 11).

The weights of whole paths degenerate as a series grows. So a long one is cut into overlapping *windows*, each drawn
and weighted alone. A window answers for its *core*, and its margins reach as far as the signals are correlated.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import frequencies, require_possible
from bndsl_compiler.exact.laplace.approximation import Approximation
from bndsl_compiler.exact.laplace.roots import reciprocal, roots, stds_of, symmetric_roots
from bndsl_compiler.exact.quadrature.methods import LAPLACE
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.progress import report_progress

_MARGINS = (4, 8, 16, 32, 64)
_FORGOTTEN = 0.01  # the share of a signal's variance that the state at the far end of a margin may explain
_DRAWS, _FILTER_DRAWS = (256, 8192), 2048
_BATCH_CELLS = 2**20
_FEWEST_EFFECTIVE = 20  # draws, below which the weights' own error estimate means little


class Windows(NamedTuple):
    """Places among the rows of an approximation, with starts ≤ firsts < lasts ≤ stops. The core is firsts:lasts."""

    starts: Ints
    firsts: Ints
    lasts: Ints
    stops: Ints


@dataclass
class Accuracy:
    """What the weights say about the error."""

    variance: float = 0.0  # of the log likelihood
    spread: float = 0.0  # the largest standard error of a mean, in standard deviations, or of a probability
    doubt: str = ""  # the first place where the weights cannot be trusted

    @property
    def error(self) -> float:
        return max(math.sqrt(self.variance), self.spread)

    @property
    def method(self) -> str:
        return f"{LAPLACE} (not reliable near {self.doubt})" if self.doubt else LAPLACE


class Sample(NamedTuple):
    """Weighted draws of the Gaussians at some places."""

    approximation: Approximation
    places: Ints
    deviations: Floats  # (places, k, draws), from the approximation's mean
    weights: Floats  # (places, draws), which add up to 1

    @property
    def rows(self) -> Ints:
        return self.approximation.rows[self.places]

    def take(self, index: Ints) -> Sample:
        return Sample(self.approximation, self.places[index], self.deviations[index], self.weights[index])

    def unweighted(self, variables: Sequence[int]) -> tuple[Floats, Floats]:
        """Return the approximation's own mean (places, variables, 1) and covariance."""
        own = np.array(variables, dtype=int)
        mean, cov = self.approximation.mean, self.approximation.cov
        return mean[self.places[:, None], own, None], cov[self.places[:, None, None], own[:, None], own]

    def draws(self, variables: Sequence[int]) -> Floats:
        """Return draws whose unweighted moments are the approximation's exactly, so that only the weights add noise."""
        mean, cov = self.unweighted(variables)
        root, inverse = roots(cov)
        standard = inverse @ self.deviations[:, variables]
        return mean + root @ symmetric_roots(standard @ standard.mT / standard.shape[-1])[1] @ standard

    def moments(self, draws: Floats) -> tuple[Floats, Floats]:
        """Return the posterior mean (variables, places) and covariance (variables, variables, places)."""
        mean = draws @ self.weights[..., None]
        centred = draws - mean
        return mean[..., 0].T, ((centred * self.weights[:, None]) @ centred.mT).transpose(1, 2, 0)


class Sampler:
    """The smoothed Gaussians form a Markov chain, so a path is drawn forwards by regression on the incoming state."""

    def __init__(self, approximation: Approximation, accuracy: Accuracy) -> None:
        self.approximation, self.accuracy, self.logliks = approximation, accuracy, approximation.logliks.copy()
        n, cov = approximation.model.gaussians.size, approximation.cov
        self._n, self._outgoing = n, approximation.model.gaussians.outgoing
        self._state_root, inverse = roots(cov[:, :n, :n])
        cross = cov[:, n:, :n] @ inverse.mT
        self._regression = cross @ inverse
        self._noise_root = roots(cov[:, n:, n:] - cross @ cross.mT, stds_of(cov)[:, n:])[0]

    def smoothed(self, numbers: int) -> Iterator[Sample]:
        """Yield samples of about so many `numbers` in all, which cover every row once. Then `logliks` is corrected."""
        draws = 2 * int(np.clip(numbers / self.approximation.mean.size, *_DRAWS) / 2)
        yield from self._samples(self._windows(), draws, np.random.default_rng(0))
        require_possible(self.logliks, self.approximation.places)

    def at_ends(self) -> Iterator[Sample]:
        """Yield samples of the last row of each sequence. All share their noise, so none depends on the others."""
        bounds = self.approximation.bounds
        return self._samples(Windows(bounds[:-1], bounds[1:] - 1, bounds[1:], bounds[1:]), _FILTER_DRAWS, None)

    def _windows(self) -> Windows:
        bounds = self.approximation.bounds
        lengths, margin = np.diff(bounds), self._margin
        counts = np.maximum(-(-lengths // (2 * margin)) - 1, 1)  # a core at either end takes in the unused margin
        sequence = np.arange(len(lengths)).repeat(counts)
        number, begin, end = (
            np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence],
            bounds[sequence],
            bounds[sequence + 1],
        )
        starts = begin + 2 * margin * number
        lasts = np.where(number == counts[sequence] - 1, end, starts + 3 * margin)
        return Windows(starts, starts + margin * (number > 0), lasts, np.minimum(lasts + margin, end))

    @cached_property
    def _margin(self) -> int:
        """The number of steps after which the signals have all but forgotten the state."""
        approximation = self.approximation
        signals, bounds = [p for output in approximation.model.outputs for p in output.places], approximation.bounds
        places = np.linspace(0, len(self.logliks) - 1, 61).astype(int)
        ends, loadings = bounds[np.searchsorted(bounds, places, side="right")], self._state_root[places]
        for lag in range(1, _MARGINS[-2] + 1):
            loadings = np.concatenate([loadings, self._regression[places] @ loadings], axis=1)
            if lag in _MARGINS:
                variances = approximation.cov[places[:, None], signals, signals]
                if (np.square(loadings[:, signals]).sum(axis=2) * reciprocal(variances)).mean() < _FORGOTTEN:
                    return lag
            if not (going := places + 1 < ends).any():
                break
            places, ends, loadings = places[going] + 1, ends[going], loadings[going][:, self._outgoing]
        return _MARGINS[-1]

    def _samples(self, windows: Windows, draws: int, rng: np.random.Generator | None) -> Iterator[Sample]:
        lengths = windows.stops - windows.starts
        order, done = np.argsort(-lengths, kind="stable"), 0
        while done < len(order):
            report_progress("weighting", done / len(order))
            size = 1 + _BATCH_CELLS // int(lengths[order[done]] * self.approximation.mean.shape[1] * draws)
            batch, done = order[done : done + size], done + size
            yield self._sample(Windows(*(own[batch] for own in windows)), draws, rng)

    def _sample(self, windows: Windows, draws: int, rng: np.random.Generator | None) -> Sample:
        approximation, (starts, firsts, lasts, stops) = self.approximation, windows
        places = starts + np.arange((stops - starts).max())[:, None]  # (steps, windows)
        inside, core = places < stops, (places >= firsts) & (places < lasts)
        places = np.minimum(places, stops - 1)
        deviations = self._paths(places, draws // 2, rng)
        deviations = np.concatenate([deviations, -deviations], axis=-1)
        logs, own = np.zeros((1 + len(places), len(starts), draws)), places[inside]
        logs[1:][inside] = approximation.log_ratios(own, deviations[inside] + approximation.mean[own, :, None])
        np.cumsum(logs, axis=0, out=logs)
        peaks = logs.max(axis=-1, keepdims=True)
        weights = np.exp(logs - peaks)
        totals = weights.sum(axis=-1, keepdims=True)
        gains = np.diff(np.where(peaks == -np.inf, peaks, peaks + np.log(totals))[..., 0], axis=0)
        self.logliks[places[core]] += gains[core]
        if len(impossible := places[gains == -np.inf]):
            require_possible(np.array([-np.inf]), approximation.places, int(impossible.min()))
        every = np.arange(len(starts))
        before, after, whole = (weights[j - starts, every] / totals[j - starts, every] for j in (firsts, lasts, stops))
        self._assess(after - before, whole, firsts, (approximation.unsettled[places] & core).any(axis=0))
        return Sample(approximation, places[core], deviations[core], whole[core.nonzero()[1]])

    def _paths(self, places: Ints, count: int, rng: np.random.Generator | None) -> Floats:
        """Draw deviations from the mean, (steps, windows, k, count). With no `rng`, the windows share their noise."""
        n, k = self._n, self.approximation.mean.shape[1]
        width, rng = (places.shape[1], rng) if rng else (1, np.random.default_rng(0))
        paths = np.empty((*places.shape, k, count))
        state = self._state_root[places[0]] @ rng.standard_normal((width, n, count))
        paths[:, :, n:] = self._noise_root[places] @ rng.standard_normal((len(places), width, k - n, count))
        for step, regression in zip(paths, self._regression[places], strict=True):
            step[:, :n] = state
            step[:, n:] += regression @ state
            state = step[:, self._outgoing]
        return paths

    def _assess(self, changes: Floats, weights: Floats, firsts: Ints, unsettled: Flags) -> None:
        accuracy, draws = self.accuracy, weights.shape[1]
        pairs = changes[:, : draws // 2] + changes[:, draws // 2 :]
        repeats = frequencies(self.approximation.model.slices.rows, self.approximation.rows[firsts])
        accuracy.variance += float((np.square(pairs).sum(axis=1) * repeats**2).sum())
        squares = np.square(weights).sum(axis=1)
        accuracy.spread = max(accuracy.spread, math.sqrt(max(squares.max() - 1 / draws, 0.0)))
        if not accuracy.doubt and (doubtful := unsettled | (squares * _FEWEST_EFFECTIVE > 1)).any():
            accuracy.doubt = self.approximation.places.place(int(firsts[doubtful].min()))
