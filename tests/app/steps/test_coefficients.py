"""The coefficient table, against statsmodels."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import bndsl

LOGISTIC = """
input x, site, sex
y ~ Bernoulli(logistic(a + b·x + c[site] + d[sex]))
half := -a/b
"""


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"x": rng.normal(size=400), "site": rng.choice(list("pqr"), 400)})
    frame["sex"] = rng.choice(["f", "m"], 400)
    frame["y"] = (rng.logistic(size=400) < 0.4 + frame.x + (frame.site == "q")).astype(int)
    frame["z"] = 2 + frame.x + rng.normal(size=400)
    return frame


def test_errors_and_intervals_are_those_of_statsmodels(frame):
    fit, peer = bndsl.loads(LOGISTIC).learn(frame), smf.logit("y ~ x + site + sex", frame).fit(disp=0)
    names = {"a": "Intercept", "b": "x", "c[q]": "site[T.q]", "c[r]": "site[T.r]", "d[m]": "sex[T.m]"}
    rows = {label: numbers for label, *numbers in fit.to_frame().rows()}
    for ours, theirs in names.items():
        assert_allclose(rows[ours], [peer.params[theirs], peer.bse[theirs], *peer.conf_int().loc[theirs]], rtol=1e-6)
    assert rows["c[p]"] == [0, None, None, None]
    a, b = peer.params[["Intercept", "x"]]
    slopes, cov = np.array([-1 / b, a / b**2]), peer.cov_params().loc[["Intercept", "x"], ["Intercept", "x"]]
    assert_allclose(rows["half"][:2], [-a / b, np.sqrt(slopes @ cov.to_numpy() @ slopes)], rtol=1e-6)
    assert set(fit.parameters) == {"a", "b", "c", "d"}


def test_an_additive_model_prints_a_row_for_each_coefficient(frame):
    fit = bndsl.loads(LOGISTIC).learn(frame)
    rows = {words[0]: words[1:] for words in map(str.split, str(fit).splitlines()) if words}
    assert "odds ratio" in str(fit)
    assert rows["c[p]"] == ["0", "reference"]
    assert len(rows["a"]) == len(rows["half"]) == 4
    assert_allclose(np.array(rows["b"][4:], float), np.exp(np.array(rows["b"], float)[[0, 2, 3]]), rtol=2e-3)
    assert str(fit).count("Bernoulli") == 1


def test_a_closed_form_keeps_its_exact_intervals(frame):
    fit = bndsl.loads("input x\nz ~ N(a + b·x, v)").learn(frame[:12])
    peer = smf.ols("z ~ x", frame[:12]).fit()
    assert_allclose(list(fit.intervals["b"].values()), peer.conf_int().loc["x"])
    assert_allclose(list(fit.intervals["v"].values()), peer.ssr / stats.chi2(10).ppf([0.975, 0.025]))
    assert fit.to_dict()["intervals"] == {}


def test_intervals_stay_within_a_parameters_range():
    fit = bndsl.loads("k ~ Exponential(mean = m)\nj ~ Binomial(3, p)").learn({"k": [1, 2, 6], "j": [3, 3, 2]})
    half_width = stats.norm.ppf(0.975) / np.sqrt(3)  # of log m
    assert_allclose(list(fit.intervals["m"].values()), 3 * np.exp([-half_width, half_width]))
    assert 0 < fit.intervals["p"]["lower"] < 8 / 9 < fit.intervals["p"]["upper"] < 1
    json.dumps(fit.to_dict(), allow_nan=False)


def test_derived_parameters_follow_new_values():
    model = bndsl.loads("p := 1 - exp(-lam·10)\nA ~ Bernoulli(p)\nlam = 0.1").with_values(lam=0.2)
    assert model.derived["p"] == pytest.approx(1 - np.exp(-2))
    assert model.query("A")["A"].probs["1"] == pytest.approx(1 - np.exp(-2))
    assert model.sensitivity("A", 1)["lam"] == pytest.approx(10 * np.exp(-2), rel=1e-5)
    with pytest.raises(bndsl.Error, match="`p`"):
        model.with_values(p=0.5)


@pytest.mark.parametrize(
    ("lines", "absent", "present"),
    [
        ("y | Z = off ~ Poisson(0)\ny | otherwise ~ Poisson(rate[Z])", ["off"], ["low", "high"]),
        ("y | Z = low ~ Poisson(rate[Z])\ny | otherwise ~ Poisson(4)", ["off", "high"], ["low"]),
        ("y | Z = off, W = a ~ Poisson(0)\ny | otherwise ~ Poisson(rate[Z])", [], ["off", "low", "high"]),
    ],
)
def test_an_entry_that_no_case_reads_is_not_shown(lines, absent, present):
    rows = {"Z": ["off", "off", "low", "low", "high", "high"], "W": list("ababab"), "y": [0, 0, 2, 4, 9, 11]}
    inputs = "input Z : {off, low, high}\n" + "input W : {a, b}\n" * ("W" in lines)
    shown = str(bndsl.loads(inputs + lines).learn(rows))
    assert all(line in shown for line in lines.splitlines())
    assert [state for state in (*absent, *present) if f"rate[{state}]" in shown] == present


def test_the_equations_of_a_large_model_leave_it_out_too():
    model = bndsl.loads(
        "input Z : {off, low, high}\nY : 1..30\nY | Z = off ~ Cat(p)\nY | otherwise ~ Cat(T[Z])",
    )
    shown = str(model.learn({"Z": ["off", "low", "high"], "Y": [1, 2, 3]})).split("Cat(T[Z])")[1]
    assert "low" in shown
    assert "off" not in shown
