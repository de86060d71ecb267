"""Comparisons of variables that are not Gaussian have closed forms, which are held to sums over SciPy's densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl

MODEL = """
Kind ~ Bernoulli(0.3)
V | Kind = 0 ~ Poisson(2)
V | Kind = 1 ~ NegBinomial(mean = 6, shape = 3)
Many := V > 4
Some := 1 <= V < 7
Alarm ~ Bernoulli([0.1, 0.8][Many])
"""
V = np.arange(300)
JOINT = np.array([0.7 * stats.poisson(2).pmf(V), 0.3 * stats.nbinom(3, 3 / 9).pmf(V)])


@pytest.mark.parametrize(
    ("evidence", "likelihood"),
    [
        pytest.param({}, 1.0, id="nothing"),
        pytest.param({"Many": "yes"}, V > 4, id="comparison"),
        pytest.param({"Many": "yes", "Some": "no"}, V >= 7, id="two-comparisons"),
        pytest.param({"Some": "no"}, (V < 1) | (V >= 7), id="both-tails"),
        pytest.param({"Alarm": 1, "V": ">= 4"}, np.where(V > 4, 0.8, 0.1) * (V >= 4), id="child-and-range"),
    ],
)
def test_comparisons_of_a_count_equal_enumeration(evidence, likelihood):
    found = bndsl.loads(MODEL).query(["Kind", "Many", "Some", "V", "V > 5"], evidence)
    weights = JOINT * likelihood
    counts = weights.sum(axis=0) / weights.sum()
    assert not found.exact.approximate
    assert_allclose(found.log_evidence, np.log(weights.sum()), atol=1e-12)
    marginals = found.exact.marginals
    assert_allclose(marginals["Kind"], weights.sum(axis=1) / weights.sum())
    assert_allclose(marginals["Many"][1], counts[5:].sum())
    assert_allclose(marginals["Some"][1], counts[1:7].sum(), atol=1e-14)
    assert_allclose(marginals["V > 5"], counts[6:].sum())
    assert_allclose(marginals["V"].mean, counts @ V)
    assert_allclose(found["V"].pdf(V[:10]), counts[:10], atol=1e-14)


def test_a_comparison_of_a_censored_time_with_a_covariate():
    model = bndsl.loads("""
        input age
        input alive : {no, yes}
        time ~ Weibull(shape = 1.4, scale = exp(8 - 0.03·age)) censored if alive = yes
        Survived := time > 365
    """)
    peer = stats.weibull_min(1.4, scale=np.exp(8 - 1.8))
    found = model.query("Survived", {"age": 60, "time": 200, "alive": "yes"})
    assert_allclose(found.exact.marginals["Survived"][1], peer.sf(365) / peer.sf(200))
    with pytest.raises(bndsl.Error, match="impossible"):
        model.query("time", {"age": 60, "time": "> 400", "Survived": "no"})


@pytest.mark.parametrize("threshold", ["365", "year\nyear = 365"])
def test_predict_integrates_up_to_the_threshold(threshold):
    model = bndsl.loads(f"""
        input alive : {{no, yes}}
        time ~ Weibull(shape = 1.4, scale = 500) censored if alive = yes
        Survived := time > {threshold}
    """)
    with pytest.warns(UserWarning, match="quadrature"):
        table = model.predict({"time": [None, 200, 200], "alive": ["no", "yes", "no"]}, "Survived")
    peer = stats.weibull_min(1.4, scale=500)
    assert_allclose(table["Survived=yes"], [peer.sf(365), peer.sf(365) / peer.sf(200), 0], rtol=1e-6)


def test_a_comparison_below_an_unobserved_gaussian():
    model = bndsl.loads("x ~ N(0, 1)\ntime ~ Uniform(0, 500 + 10·x)\nSurvived := time > 365")
    expected = stats.norm.expect(lambda x: 1 - 365 / (500 + 10 * x), lb=-9, ub=9)
    assert_allclose(model.query("x", {"Survived": "yes"}).log_evidence, np.log(expected), rtol=1e-6)
