"""Censoring by a comparison with a number, held to SciPy and to the same model with a column of flags."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl

TOBIT = "y ~ N(1, 1) censored below if y <= 0 censored if y >= 2\n"


@pytest.mark.parametrize(
    ("text", "table", "expected"),
    [
        (TOBIT, {"y": [0, 0.5, 2, 7]}, 3 * stats.norm.logcdf(-1) + stats.norm.logpdf(0.5)),
        ("y ~ LogNormal(0, sd = 1) censored below if y <= 0.5", {"y": [0, 0.25]}, 2 * stats.norm.logcdf(np.log(0.5))),
        ("y ~ Poisson(2) censored if y >= 5", {"y": [5, 1]}, stats.poisson.logsf(4, 2) + stats.poisson.logpmf(1, 2)),
        (
            "input x\ny ~ N(0, 1) censored if x > 1",
            {"x": [1, 2], "y": [3, 3]},
            stats.norm.logpdf(3) + stats.norm.logsf(3),
        ),
    ],
)
def test_a_value_beyond_a_limit_is_known_only_to_reach_it(text, table, expected):
    assert_allclose(bndsl.loads(text).score(table).loglik, expected)


def test_evidence_at_a_limit_is_a_range():
    model = bndsl.loads("K : {a, b}\nK ~ Cat([0.5, 0.5])\ny ~ N([0, 1][K], 1) censored below if y <= 0")
    odds = stats.norm.cdf(0) / stats.norm.cdf(-1)
    for value in (0, -3):
        assert_allclose(model.query("K", {"y": value})["K"].probs["a"], odds / (1 + odds))


def test_simulated_values_are_cut_off_at_the_limits():
    y = np.asarray(bndsl.loads(TOBIT).sample(200, seed=1)["y"])
    assert (y.min(), y.max()) == (0, 2)


def test_a_derived_condition_needs_no_column():
    table = {"x": [0, 1, 2, 3], "y": [0.1, 1.4, 0.3, 0.9]}
    derived = bndsl.loads("input x\nHigh := x > 2\ny ~ N(m, 1) censored if High").learn(table)
    direct = bndsl.loads("input x\ny ~ N(m, 1) censored if x > 2").learn(table)
    assert "log likelihood" in str(derived)
    assert_allclose(derived.parameters["m"], direct.parameters["m"], atol=1e-4)
