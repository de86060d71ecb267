"""`simulate`, `effect` and sampled questions with other families, against closed forms and SciPy's integrals."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import bndsl

SURVIVAL = """
input alive : {no, yes}
arm : {placebo, drug}
arm ~ Cat([0.5, 0.5])
T ~ Weibull(shape = 1.5, scale = [10, 20][arm]) censored if alive = yes
"""
RISK = "input age\nbmi ~ N(20 + 0.1·age, 9)\nill ~ Bernoulli(logistic(-8 + 0.05·age + 0.2·bmi))"
CONJUGATE = "P ~ Beta(2, 3)\nK ~ Binomial(10, P)\nA ~ Bernoulli(P)"


def risk(age):
    return integrate.quad(
        lambda x: special.expit(-8 + 0.05 * age + 0.2 * x) * stats.norm.pdf(x, 20 + age / 10, 3), 0, 60
    )[0]


def test_simulation_within_a_range_follows_the_truncated_distribution():
    rows = bndsl.loads("X ~ N(0, 1)\nY ~ N(X, 1)").sample(4000, evidence={"Y": "> 2"})
    truncated = stats.truncnorm(2 / 2**0.5, np.inf, scale=2**0.5)
    assert stats.kstest(rows["Y"], truncated.cdf).pvalue > 0.001
    assert rows["X"].mean() == pytest.approx(truncated.mean() / 2, abs=0.05)


def test_simulation_keeps_each_rows_inputs_under_evidence_below_a_link():
    ages = np.tile([30.0, 70.0], 1500)
    rows = bndsl.loads(RISK).sample(3000, evidence={"ill": 1}, inputs={"age": ages})
    assert rows["age"].to_list() == ages.tolist()
    expected = bndsl.loads(RISK).query("bmi", {"age": 30, "ill": 1})["bmi"].mean
    assert rows["bmi"].to_numpy()[::2].mean() == pytest.approx(expected, abs=0.3)


def test_evidence_too_rare_to_simulate_is_refused():
    with pytest.raises(bndsl.Error, match="too rare"):
        bndsl.loads("X ~ N(0, 1)").sample(10, evidence={"X": "> 9"})


def test_simulation_gives_true_values_and_refuses_censored_rows():
    rows = bndsl.loads(SURVIVAL).sample(2000, evidence={"arm": "drug"})
    assert set(rows["alive"]) == {"no"}
    assert stats.kstest(rows["T"], stats.weibull_min(1.5, scale=20).cdf).pvalue > 0.001
    with pytest.raises(bndsl.Error, match="censored row cannot be simulated"):
        bndsl.loads(SURVIVAL).sample(5, evidence={"alive": "yes"})


def test_new_rows_need_no_column_for_the_censoring():
    table = bndsl.loads(SURVIVAL).predict({"arm": ["drug"]}, ["T > 15"])
    assert table["T > 15"][0] == pytest.approx(stats.weibull_min(1.5, scale=20).sf(15))


def test_an_effect_on_survival():
    found = bndsl.loads(SURVIVAL).effect("arm", "T > 15", {"T": "> 5"})
    before, after = (stats.weibull_min(1.5, scale=s).sf(15) / stats.weibull_min(1.5, scale=s).sf(5) for s in (10, 20))
    assert found["drug"] == pytest.approx(after - before)
    assert found.to_dict()["approximate"] is None


def test_an_effect_through_a_hidden_gaussian_names_its_method():
    found = bndsl.loads(RISK).effect("age", "ill", data={"age": [40, 60]})
    assert found["+1"]["1"] == pytest.approx((risk(41) - risk(40) + risk(61) - risk(60)) / 2, rel=1e-5)
    assert found.to_dict()["exact"] is None
    assert "quadrature" in found.method


def test_an_effect_through_a_count():
    model = bndsl.loads("A ~ Bernoulli(0.5)\nK ~ Poisson([2, 5][A])\nCost ~ N(100·K, 25)")
    assert model.effect("A", "Cost")["1"] == pytest.approx(300, rel=1e-5)


def test_no_effect_on_a_mean_that_does_not_exist():
    with pytest.raises(bndsl.Error, match="no finite mean"):
        bndsl.loads("A ~ Bernoulli(0.5)\nY ~ StudentT(1, [0, 1][A], scale = 1)").effect("A", "Y")


def test_python_samples_where_nothing_else_can_answer():
    model, posterior = bndsl.loads(CONJUGATE), stats.beta(9, 6)
    found = model.query(["P", "P > 0.5", "A"], {"K": 7})
    assert found.method == "MCMC"
    assert found.to_dict()["exact"] is None
    assert [found["P"].mean, found["A"].probs["1"]] == pytest.approx([0.6, 0.6], abs=0.02)
    assert found["P"].sd == pytest.approx(posterior.std(), rel=0.05)
    assert found["P"].quantile([0.1, 0.9]) == pytest.approx(posterior.ppf([0.1, 0.9]), abs=0.015)
    assert [found["P > 0.5"].prob, 1 - found["P"].cdf(0.5)] == pytest.approx([posterior.sf(0.5)] * 2, abs=0.02)
    assert found.log_evidence == pytest.approx(stats.betabinom(10, 2, 3).logpmf(7), abs=0.03)
    assert model.map("A", {"K": 9}).states == {"A": "1"}
    assert model.joint(["A", "P"], {"K": 7}).probs == pytest.approx([0.4, 0.6], abs=0.02)
