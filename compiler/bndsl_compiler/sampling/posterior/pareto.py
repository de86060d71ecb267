"""Generalised Pareto fits to the tails of draws, and Pareto-smoothed importance weights (Vehtari and others, 2024)."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import logsumexp, softmax

from bndsl_compiler.ir.parameters import Floats

_GRID = 40


def tail_size(count: int) -> int:
    return int(min(count / 5, 3 * math.sqrt(count)))


@np.errstate(all="ignore")
def tail_fit(largest: Floats) -> tuple[Floats, Floats]:
    """Return each column's shape and scale above its first row, by Zhang and Stephens (2009). The rows must rise."""
    excesses, count = largest[1:] - largest[0], len(largest) - 1
    spacing = 1 - np.sqrt(_GRID / (np.arange(_GRID)[:, None] + 0.5))
    thetas = 1 / excesses[-1] + spacing / (3 * excesses[max(round(count / 4) - 1, 0)])
    shapes = np.array([np.log1p(-theta * excesses).mean(axis=0) for theta in thetas])
    theta = (thetas * softmax(count * (np.log(-thetas / shapes) - shapes), axis=0)).sum(axis=0)
    shape = np.log1p(-theta * excesses).mean(axis=0)
    return (count * shape + 5) / (count + 10), -shape / theta


@np.errstate(all="ignore")
def smoothed_log_weights(logs: Floats) -> tuple[Floats, Floats]:
    """Smooth and normalise each column of log weights. Return also its shape, which is NaN if its tail has ties."""
    logs, size = logs - logs.max(axis=0), tail_size(len(logs))
    places = np.argsort(logs, axis=0)[-size - 1 :]
    largest = np.exp(np.take_along_axis(logs, places, axis=0))
    shape, scale = tail_fit(largest)
    beyond = (np.arange(size, 0, -1)[:, None] - 0.5) / size
    expected = np.minimum(largest[0] + scale / shape * (beyond**-shape - 1), 1)
    np.put_along_axis(logs, places[1:], np.log(np.where(np.isfinite(expected), expected, largest[1:])), axis=0)
    return logs - logsumexp(logs, axis=0), shape
