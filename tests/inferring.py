"""Posteriors from the exact engine, and on a grid, for the tests of `infer`."""

import numpy as np
from scipy.special import logsumexp

import bndsl


def inferred(text, columns, draws=2000, seed=0, **reading):
    """(network, rows, draws)."""
    found = bndsl.loads(text).infer(columns, draws=draws, seed=seed, **reading)
    return found.model.network, found.data.rows, found.exact


def on_grid(log_density, **axes):
    """Return the log integral of a density of the named numbers, and each one's mean and standard deviation."""
    grids = dict(zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True))
    logs = log_density(**grids) + sum(np.log(np.gradient(grid, axis=axis)) for axis, grid in enumerate(grids.values()))
    weights = np.exp(logs - logsumexp(logs))
    means = {name: (weights * grid).sum() for name, grid in grids.items()}
    return logsumexp(logs), {n: (means[n], np.sqrt((weights * (g - means[n]) ** 2).sum())) for n, g in grids.items()}


def assert_matches(draws, grid, evidence=True, **entries):
    """The draws are within their own Monte Carlo errors of the grid. `entries` maps a name to (parameter, index)."""
    assert not draws.problems
    for name, (mean, sd) in grid[1].items():
        parameter, index = entries.get(name, (name, ()))
        summary, errors = draws.summaries[parameter], draws.mcse[parameter]
        assert abs(summary.mean[index] - mean) < 4 * errors.mean[index] + 0.003 * sd, name
        assert abs(summary.sd[index] - sd) < 4 * errors.sd[index] + 0.01 * sd, name
        assert errors.mean[index] < 0.06 * sd
    if evidence:
        assert abs(draws.log_evidence - grid[0]) < 4 * draws.log_evidence_error + 0.003
        assert draws.log_evidence_error < 0.05
