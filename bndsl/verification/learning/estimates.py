"""Summaries of posterior draws, with the Monte Carlo error of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from bndsl.verification.agreement import MEAN_TOLERANCE
from bndsl.verification.learning.summaries import QUANTITIES, distinct_entries
from bndsl.verification.record import Estimate, finite_or_none
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, entry_label

WORDS = ("mean", "standard deviation", "2.5% quantile", "97.5% quantile")
_TAIL, _BANDWIDTH = 0.025, 0.01


@dataclass(frozen=True, eq=False)
class SampledSummary:
    """A `Summary` that is estimated from draws. An axis of length 4 runs over its mean, sd, lower and upper.

    By the delta method, each statistic is the average over the draws of its *influence*.
    """

    by_chain: Floats  # (chains, 4, *shape): the average influence in each chain
    sigma: Floats  # (4, *shape): the standard deviation of one draw's influence
    rhat: Floats  # (*shape)

    mean = property(lambda self: self.by_chain[:, 0].mean(axis=0))
    sd = property(lambda self: self.by_chain[:, 1].mean(axis=0))
    lower = property(lambda self: self.by_chain[:, 2].mean(axis=0))
    upper = property(lambda self: self.by_chain[:, 3].mean(axis=0))


@np.errstate(all="ignore")
def summarise(draws: Floats, unidentified: Flags | bool = False, weights: Floats | None = None) -> SampledSummary:
    """Summarise draws of shape (chains, draws, *shape). Entries that are `unidentified` or constant get NaN.

    `weights`, of shape (chains, a few draws) and mean 1, are the importance weights of each chain's first draws. The
    other draws then serve as a control variate.
    """
    ordered = np.sort(draws.reshape(-1, *draws.shape[2:]), axis=0)
    last, mean, sd = len(ordered) - 1, ordered.mean(axis=0), ordered.std(axis=0)
    influences = [draws, sd / 2 + (draws - mean) ** 2 / (2 * sd)]
    for level in (_TAIL, 1 - _TAIL):
        below, quantile, above = (ordered[round(last * (level + shift))] for shift in (-_BANDWIDTH, 0, _BANDWIDTH))
        beyond = draws < quantile
        influences.append(quantile + (beyond.mean(axis=(0, 1)) - beyond) * (above - below) / (2 * _BANDWIDTH))
    by_chain = np.stack([influence.mean(axis=1) for influence in influences], axis=1)
    if weights is not None:
        first = np.stack([influence[:, : weights.shape[1]] for influence in influences], axis=2)
        by_chain += np.einsum("cd,cd...->c...", weights - 1, first - by_chain.mean(axis=0)) / weights.shape[1]
    blank = np.where(unidentified | (ordered[-1] - ordered[0] <= 1e-15 * np.abs(mean)), np.nan, 0.0)
    rhat = split_gelman_rubin(draws) if draws.shape[1] >= 4 and weights is None else np.nan
    sigma = np.stack([influence.std(axis=(0, 1)) for influence in influences])
    return SampledSummary(by_chain + blank, sigma + blank, np.asarray(rhat + blank))


def estimates(
    network: Network, sampled: Mapping[str, SampledSummary], claimed: Mapping[str, Floats]
) -> dict[tuple[str, str], Estimate]:
    """Return each distinct entry's estimates. `claimed` holds the exact summaries, of shape (4, *shape)."""
    found = {}
    for name, summary in sampled.items():
        parameter, by_chain = network.parameters[name], summary.by_chain
        values, errors = by_chain.mean(axis=0), by_chain.std(axis=0, ddof=1) / np.sqrt(len(by_chain))
        exact = claimed.get(name, values + np.nan)
        for index in map(tuple, np.argwhere(distinct_entries(parameter) & np.isfinite(values[0]))):
            label, rhat = entry_label(parameter, index), finite_or_none(summary.rhat[index])
            for k, quantity in enumerate(QUANTITIES):
                value, se, claim, sigma = (float(array[k][index]) for array in (values, errors, exact, summary.sigma))
                found[label, quantity] = Estimate(value, se, finite_or_none(claim), MEAN_TOLERANCE * sigma, rhat)
    return found
