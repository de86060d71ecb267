"""Pareto smoothing of importance weights (Vehtari and others, 2024), and the diagnostics of chains (2021)."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtri

from bndsl_compiler.ir.parameters import Floats

_LEAST_TAIL = 5


def log_sum(logs: Floats) -> Floats:
    """Return the log of the sum of the exponentials along the last axis."""
    top = np.maximum(logs.max(axis=-1), np.finfo(float).min)
    return top + np.log(np.exp(logs - top[..., None]).sum(axis=-1))


def tail_length(count: int) -> int:
    return math.ceil(min(count / 5, 3 * math.sqrt(count)))


def pareto_fit(excesses: Floats) -> tuple[Floats, Floats]:
    """Fit a generalised Pareto shape and scale to each row of rising excesses (Zhang and Stephens, 2009)."""
    count = excesses.shape[-1]
    size = 30 + int(math.sqrt(count))
    grid = (1 - np.sqrt(size / (np.arange(size) + 0.5))) / (3 * excesses[:, [int(count / 4 + 0.5) - 1]])
    grid += 1 / excesses[:, -1:]
    shapes = np.column_stack([np.log1p(-rates[:, None] * excesses).mean(axis=1) for rates in grid.T])
    logs = count * (np.log(-grid / shapes) - shapes - 1)
    rates = (grid * np.exp(logs - log_sum(logs)[:, None])).sum(axis=1)
    shape = np.log1p(-rates[:, None] * excesses).mean(axis=1)
    return (count * shape + 5) / (count + 10), -shape / rates


@np.errstate(all="ignore")
def pareto_smoothed(logs: Floats) -> tuple[Floats, Floats]:
    """Return normalised log weights (rows, draws), and each row's Pareto k. A tail of repeated values has k = 0."""
    logs, length = logs - logs.max(axis=1, keepdims=True), tail_length(logs.shape[1])
    if length < _LEAST_TAIL:
        return logs - log_sum(logs)[:, None], np.full(len(logs), np.inf)
    order = np.argsort(logs, axis=1)[:, -length - 1 :]
    largest = np.exp(np.take_along_axis(logs, order, axis=1))
    shape, scale = (own[:, None] for own in pareto_fit(largest[:, 1:] - largest[:, :1]))
    quantiles = scale * np.expm1(-shape * np.log1p(-(np.arange(length) + 0.5) / length)) / shape
    level = largest[:, :1] > 1 - 1e-9
    fitted = np.isfinite(quantiles).all(axis=1, keepdims=True) & ~level
    smoothed = np.where(fitted, np.minimum(largest[:, :1] + quantiles, 1.0), largest[:, 1:])
    np.put_along_axis(logs, order[:, 1:], np.log(smoothed), axis=1)
    unfitted = np.where(largest[:, [length // 2]] > 0.01, 0.0, np.inf)
    return logs - log_sum(logs)[:, None], np.where(fitted, shape, unfitted)[:, 0]


def pareto_threshold(count: int) -> float:
    """Return the largest Pareto k at which this many draws can be trusted."""
    return min(1 - 1 / math.log10(max(count, 11)), 0.7)


@np.errstate(all="ignore")
def effective_size(chains: Floats) -> Floats:
    """Return the effective size of the mean of split chains (entries, chains, draws), by Geyer's monotone sequence."""
    chains = _split(chains)
    count, total = chains.shape[2], chains[0].size
    spectra = np.abs(np.fft.rfft(chains - chains.mean(axis=2, keepdims=True), 2 * count)) ** 2
    covariances = np.fft.irfft(spectra.mean(axis=1))[:, :count] / count
    within, variance = covariances[:, :1] * count / (count - 1), covariances[:, 0] + chains.mean(axis=2).var(1, ddof=1)
    correlations = 1 - (within - covariances) / variance[:, None]
    correlations[:, 0] = 1.0
    pairs = correlations[:, : count - 1 : 2] + correlations[:, 1::2]
    time = 2 * np.minimum.accumulate(np.maximum(pairs, 0.0), axis=1).sum(axis=1) - 1
    return np.where(variance > 0, total / np.maximum(time, 1 / math.log10(total)), total)


def bulk_size(chains: Floats) -> Floats:
    return effective_size(_normal_scores(chains))


def tail_size(chains: Floats) -> Floats:
    ends = np.quantile(chains, [0.05, 0.95], axis=(1, 2), keepdims=True)
    return np.minimum(*(effective_size(1.0 * (chains <= end)) for end in ends))


@np.errstate(all="ignore")
def r_hat(chains: Floats) -> Floats:
    """Return the rank-normalised split R-hat of each entry: the larger of those for its centre and its spread."""

    def of(values: Floats) -> Floats:
        scores = _split(_normal_scores(values))
        within = scores.var(axis=2, ddof=1).mean(axis=1)
        return np.sqrt(1 - 1 / scores.shape[2] + scores.mean(axis=2).var(axis=1, ddof=1) / within)

    return np.maximum(of(chains), of(np.abs(chains - np.median(chains, axis=(1, 2), keepdims=True))))


def _split(chains: Floats) -> Floats:
    half = chains.shape[2] // 2
    return np.concatenate([chains[..., :half], chains[..., -half:]], axis=1)


def _normal_scores(chains: Floats) -> Floats:
    """Equal values, which a rejected move leaves, share their mean rank."""
    flat = chains.reshape(len(chains), -1)
    ranks = [
        own.searchsorted(row) + own.searchsorted(row, "right") for own, row in zip(np.sort(flat), flat, strict=True)
    ]
    return ndtri((np.reshape(ranks, chains.shape) / 2 + 1 / 8) / (flat.shape[1] + 1 / 4))
