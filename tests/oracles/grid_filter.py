"""Filters and smooths a series with one hidden number, by holding its density on a fine grid."""

import numpy as np
from scipy.stats import norm


def grid_filter(grid, first, transition, likelihoods):
    """Return the log likelihood, and the filtered and the smoothed probabilities (steps, grid).

    `first` is a mean and a variance, `transition` is an intercept, a weight and a variance, and `likelihoods` has the
    shape (steps, grid).
    """
    spacing, (intercept, weight, variance) = grid[1] - grid[0], transition
    moves = norm.pdf(grid, intercept + weight * grid[:, None], variance**0.5) * spacing
    ahead, filtered, loglik = norm.pdf(grid, first[0], first[1] ** 0.5) * spacing, [], 0.0
    for likelihood in likelihoods:
        total = ahead @ likelihood
        filtered.append(ahead * likelihood / total)
        ahead, loglik = filtered[-1] @ moves, loglik + np.log(total)
    later, smoothed = np.ones(len(grid)), []
    for own, likelihood in zip(filtered[::-1], likelihoods[::-1], strict=True):
        smoothed.append(own * later / (own @ later))
        later = moves @ (later * likelihood)
        later /= later.max()
    return loglik, np.array(filtered), np.array(smoothed[::-1])


def grid_moments(values, probs):
    """Return the mean and the standard deviation at each step."""
    mean = probs @ values
    return mean, np.sqrt(((values - mean[:, None]) ** 2 * probs).sum(axis=1))
