"""Switching linear models: exact wherever the histories are few, and else GPB2, with its label."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from bndsl_compiler.exact.dynamic.series import (
    decode_series,
    filter_series,
    forecast_series,
    series_logliks,
    smooth_series,
)
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.steps import LearnOptions
from tests.compiler.exact.dynamic.support import drawn, model, table, targets
from tests.compiler.exact.dynamic.zoo import MODELS

VALUES = {"pi": [0.5, 0.5], "A": [[0.9, 0.1], [0.3, 0.7]], "m": 0, "c": [0, 2], "a": 0.7, "q": [0.2, 1], "r": 0.5}


def gpb2(cells, pi, A, m, c, a, q, r):
    """The textbook's scalar filter, and Kim's smoother: logliks, and the level's filtered and smoothed means."""
    A, c, q = np.array(A), np.array(c), np.array(q)
    logliks, steps = [], []
    chance = mean = var = None
    for cell in cells:
        if steps:
            prior, ahead, spread = chance[:, None] * A, c + a * mean[:, None], q + a * a * var[:, None]
        else:
            prior, ahead, spread = np.array([pi]), np.full((1, 2), m), np.ones((1, 2))
        joint = prior * norm.pdf(cell, ahead, np.sqrt(spread + r))
        means, variances = ahead + spread / (spread + r) * (cell - ahead), spread * r / (spread + r)
        logliks.append(np.log(joint.sum()))
        chance, share = joint.sum(axis=0) / joint.sum(), joint / joint.sum(axis=0)
        mean = (share * means).sum(axis=0)
        var = (share * (variances + (means - mean) ** 2)).sum(axis=0)
        steps.append((chance, mean, var, share, ahead, spread))
    smoothed, mean = [chance @ mean], means  # the last step has no need to blend
    for (_, filtered, var, *_), (*_, share, ahead, spread) in zip(steps[-2::-1], steps[:0:-1], strict=True):
        pairs, means = share * chance, filtered[:, None] + a * var[:, None] / spread * (mean - ahead)
        chance, mean = pairs.sum(axis=1), (pairs * means).sum(axis=1) / pairs.sum(axis=1)
        smoothed.append(chance @ mean)
    return logliks, [step[0] @ step[1] for step in steps], smoothed[::-1]


def test_a_long_series_is_gpb2_and_says_so():
    network, parameters = model(MODELS["switching-level"], **VALUES)
    rows, level = drawn(network, parameters, [40]), targets("X")
    logliks, filtered, smoothed = gpb2(rows.columns["Y"][0], **VALUES)
    results = [scan(network, parameters, rows, level) for scan in (filter_series, smooth_series)]
    assert_allclose(results[0].logliks, logliks, rtol=1e-10)
    assert_allclose([result.marginals["X"].mean[0] for result in results], [filtered, smoothed], rtol=1e-9)
    results += [
        decode_series(network, parameters, rows, targets("Z")),
        forecast_series(network, parameters, rows, level, 2),
        learn(network, parameters, rows, LearnOptions(1, tolerance=0), np.random.default_rng(0)),
    ]
    assert {result.approximate for result in results} == {"GPB2"} == {series_logliks(network, parameters, rows)[1]}


def test_a_dozen_steps_are_exact():
    network, parameters = model(MODELS["switching-level"], **VALUES)
    assert series_logliks(network, parameters, drawn(network, parameters, [12]))[1] == ""


def test_a_change_point_has_few_histories():
    network, parameters = model(MODELS["switching-level"], **VALUES | {"pi": [1, 0], "A": [[0.97, 0.03], [0, 1]]})
    rows = drawn(network, parameters, [30])
    found = smooth_series(network, parameters, rows, targets("Z"))
    text = MODELS["switching-level"].replace("hidden Z", "Z")
    seen, values = model(text, **{name: parameters[name] for name in VALUES})
    paths = [table(Y=rows.columns["Y"][0], Z=1 * (np.arange(30) >= change)) for change in range(1, 31)]
    chances = np.exp([series_logliks(seen, values, path)[0].sum() for path in paths])
    assert found.approximate == ""
    assert_allclose(found.marginals["Z"][1, 1:], chances.cumsum()[:-1] / chances.sum(), atol=1e-12)


def test_short_gaps_and_a_far_forecast_stay_exact_in_a_long_autoregression():
    values = {"A": [[0.9, 0.1], [0.3, 0.7]], "mu": [0, 4], "w": [0.5, 0.5], "v": [1, 2]}
    network, parameters = model(MODELS["switching-autoregression"], **values)
    found = forecast_series(network, parameters, drawn(network, parameters, [5000], holes=0.1), targets("Y"), 70)
    assert found.approximate == ""
    assert found.marginals["Y"].mean[0, -1] == pytest.approx(0.25 * 4 / 0.5)  # the long-run mean


def test_a_tail_comes_from_the_whole_mixture():
    values = {"pi": [0.5, 0.5], "A": [[0.5, 0.5], [0.5, 0.5]], "mu": [0, 10], "w": [1, 1], "v": [1, 1]}
    network, parameters = model(MODELS["switching-autoregression"], **values)
    found = forecast_series(network, parameters, table(Y=[0.0]), [Target("tail", "Y", None, Range.tail(">", 21))], 3)
    expected = np.array([1, 3, 3, 1]) / 8 @ norm.sf(21, [0, 10, 20, 30], np.sqrt(3))
    assert (found.marginals["tail"][-1], found.approximate) == (pytest.approx(expected), "")
