"""Summaries of weighted draws or of chains, with their Monte Carlo errors."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.posterior.diagnostics import bulk_size, effective_size, pareto_fit, tail_length
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.results import Summary

_TAILS = (0.025, 0.975)
# A tail of index k has no variance from 1/2 and no mean from 1. The margins allow for the error in its estimate.
_NO_VARIANCE, _NO_MEAN = 0.62, 0.8
_NEARLY = 0.93  # of those bounds, for an index that is measured on the density
_FAR = 7.0  # interquartile ranges from the median, which a tail must reach to be worth a fit


@np.errstate(all="ignore")
def summarised(
    draws: Floats, weights: Floats, chains: int, known: Floats | float = np.nan
) -> tuple[Summary, Summary, Floats]:
    """Return the summary of draws (draws, *shape), its errors, and the effective sizes. A constant entry has NaN.

    So has a moment that a heavy tail lacks. The tail's index is estimated from the draws where it is not `known`.
    """
    flat = draws.reshape(len(draws), -1).T
    found = np.full((9, len(flat)), np.nan)
    if (varying := (flat != flat[:, :1]).any(axis=1) & ~np.isnan(flat).any(axis=1)).any():
        found[:, varying] = _of_entries(
            flat[varying], weights, chains, np.broadcast_to(known, draws.shape[1:]).ravel()[varying]
        )
    found = found.reshape(9, *draws.shape[1:])
    return Summary(*map(np.asarray, found[:4])), Summary(*map(np.asarray, found[4:8])), np.asarray(found[8])


def weighted_sizes(values: Floats, weights: Floats, order: Ints | None = None) -> Floats:
    """Return the effective size of each row of weighted draws: that of the mean of its ranks, and at most Kish's."""
    ranked = weights[np.argsort(values, axis=1) if order is None else order]
    return 1 / np.maximum(
        12 * ((ranked * (ranked.cumsum(axis=1) - ranked / 2 - 0.5)) ** 2).sum(axis=1), weights @ weights
    )


def _of_entries(values: Floats, weights: Floats, chains: int, known: Floats) -> list[Floats]:
    def error(terms: Floats) -> Floats:
        squares = (terms - (terms @ weights)[:, None]) ** 2
        if chains:
            return np.sqrt(squares @ weights / effective_size(terms.reshape(len(terms), chains, -1)))
        return np.sqrt(squares @ weights**2)

    def quantiles(levels: Floats) -> Floats:
        return np.array([np.interp(*own) for own in zip(levels, below, ranked, strict=True)])

    order, every = np.argsort(values, axis=1), np.ones(len(values))
    ranked, below = np.take_along_axis(values, order, axis=1), weights[order].cumsum(axis=1) - weights[order] / 2
    mean = values @ weights
    sd = np.sqrt((squares := (values - mean[:, None]) ** 2) @ weights)
    ends = [quantiles(tail * every) for tail in _TAILS]
    slips = [2 * error((values <= end[:, None]).astype(float)) for end in ends]
    errors = [(quantiles(tail + slip) - quantiles(tail - slip)) / 4 for tail, slip in zip(_TAILS, slips, strict=True)]
    size = bulk_size(values.reshape(len(values), chains, -1)) if chains else weighted_sizes(values, weights, order)
    low, median, high = quantiles(np.outer(every, [0.25, 0.5, 0.75])).T
    index = np.zeros(len(values))
    reach = np.maximum(ranked[:, -1] - median, median - ranked[:, 0])
    for entry in np.flatnonzero(np.isnan(known) & (reach > _FAR * (high - low))):
        count = max(int(size[entry]), 100)
        even = np.interp((np.arange(count) + 0.5) / count, below[entry], ranked[entry])
        far = np.sort(np.abs(even - median[entry]))[-tail_length(count) - 1 :]
        if far[-1] > _FAR * (high - low)[entry] and not _is_bounded(values[entry]):
            index[entry] = pareto_fit((far[1:] - far[0])[None])[0][0]
    has_mean, has_sd = (
        np.where((index > limit) | (known > _NEARLY / power), np.nan, 1.0)
        for power, limit in ((1, _NO_MEAN), (2, _NO_VARIANCE))
    )
    moments = [mean * has_mean, sd * has_sd]
    return [*moments, *ends, error(values) * has_mean, error(squares) / (2 * sd) * has_sd, *errors, size]


def _is_bounded(values: Floats) -> bool:
    """Whether these could be probabilities, whose moments exist however skewed they are."""
    return bool(values.min() >= 0 and values.max() <= 1)
