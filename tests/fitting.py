"""Small simulated tables, and models fitted to them, for the tests of the Bayesian check."""

import numpy as np

import bndsl


def fitted(text, columns, **options):
    """(network, rows, fit)."""
    fit = bndsl.loads(text).learn(columns, **options)
    return fit.model.network, fit.data.rows, fit.exact


def regression_table(count=60, seed=0):
    """Groups `Q` and `R`, an input `x`, and correlated outputs `Y.1` and `Y.2`; `y` repeats the first."""
    rng = np.random.default_rng(seed)
    group, x = np.arange(count) % 2, rng.normal(5, 2, count)
    noise = rng.normal(size=(count, 2)) @ [[1, 0.6], [0, 0.5]] * (1 + group[:, None])
    outputs = noise + np.column_stack([2 * x + group, 10 - x])
    return {
        "Q": np.array(["a", "b"])[group],
        "R": rng.choice(["u", "v", "w"], count),
        "x": x,
        "y": outputs[:, 0],
        "Y.1": outputs[:, 0],
        "Y.2": outputs[:, 1],
    }


def mixture_table(count=150, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": rng.normal(size=count) + 5 * (rng.random(count) < 0.4)}


def with_holes(columns, names, share=0.2, seed=0):
    rng = np.random.default_rng(seed)
    return columns | {name: [None if rng.random() < share else v.item() for v in columns[name]] for name in names}
