"""The posterior of a known level's variable stays within its support, held to conjugate forms and to dense sums."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from bndsl_compiler.ir.results import ParameterDraws

TIMES, COUNTS = np.array([10.0, 1.0, 5.0]), np.array([9, 1, 0])
POISSON, BINOMIAL, GAMMA = "Poisson(theta[g]*t)", "Binomial(t, theta[g])", "Gamma(shape = 0.8, rate = 1.2)"
ENDS = np.array([0.025, 0.975])


@pytest.fixture
def model(tmp_path):
    def load(prior, likelihood=POISSON, more=""):
        pl.DataFrame({"g": list("abc"), "t": TIMES, "x": COUNTS}).write_csv(tmp_path / "rows.csv")
        text = f'group g\ninput t\nhidden theta\ntheta[g] ~ {prior}\nx ~ {likelihood}\n{more}\ndata "rows.csv"\n'
        (tmp_path / "model.bn").write_text(text)
        return bndsl.load(tmp_path / "model.bn")

    return load


def ends(result):
    return result.groups["theta"].to_frame().select("theta.lower", "theta.upper").to_numpy()


@pytest.mark.parametrize(
    ("prior", "likelihood", "posterior"),
    [
        (GAMMA, POISSON, lambda t, x: stats.gamma(0.8 + x, scale=1 / (1.2 + t))),
        ("Exponential(rate = 2)", POISSON, lambda t, x: stats.gamma(1 + x, scale=1 / (2 + t))),
        ("Beta(0.7, 2)", BINOMIAL, lambda t, x: stats.beta(0.7 + x, 2 + t - x)),
    ],
)
def test_a_conjugate_posterior_is_exact(model, prior, likelihood, posterior):
    loaded = model(prior, likelihood)
    assert_allclose(loaded.query("theta", {"g": "b"})["theta"].cdf(posterior(1, 1).ppf(ENDS)), ENDS, atol=1e-5)
    assert loaded.query("theta < 0", {"g": "c"})["theta < 0"].prob == 0
    assert_allclose(ends(loaded.score()), posterior(TIMES[:, None], COUNTS[:, None]).ppf(ENDS), rtol=1e-4)


def test_a_new_count_is_negative_binomial(model):
    found = model(GAMMA).query("x > 3", {"g": "b", "t": 2})["x > 3"].prob
    assert_allclose(found, stats.nbinom.sf(3, 1.8, 2.2 / 4.2), rtol=1e-5)


def test_another_posterior_is_within_its_stated_error(model):
    line = np.exp(np.linspace(-15, 6, 20001))
    masses = stats.norm.pdf(np.log(line), 0, 1.5) * stats.poisson.pmf(0, 5 * line)
    wanted = np.interp(ENDS, (masses.cumsum() - masses / 2) / masses.sum(), line)
    found = (loaded := model("LogNormal(0, sd = 1.5)")).query("theta", {"g": "c"})
    assert np.abs(found["theta"].cdf(wanted) - ENDS).max() < found.exact.error < 1e-3
    assert_allclose(ends(loaded.score())[2], wanted, rtol=0.01)


def test_a_count_keeps_its_whole_values(model):
    loaded, values = model("Poisson(3)", "N(theta[g], 4)"), np.arange(40)
    masses = stats.poisson.pmf(values, 3) * stats.norm.pdf(1, values, 2)
    masses /= masses.sum()
    assert_allclose(loaded.query("theta >= 2", {"g": "b"})["theta >= 2"].prob, masses[2:].sum(), rtol=1e-4)
    assert_allclose(loaded.query("x", {"g": "b"})["x"].mean, masses @ values, rtol=1e-4)
    assert_allclose(ends(loaded.score())[1], masses.cumsum().searchsorted(ENDS))


def test_a_uniform_variable_answers_only_for_its_children(model):
    loaded = model("Uniform(0, 2)", "N(theta[g], 1)")
    line = np.linspace(0, 2, 2001)[1::2]
    wanted = np.average(stats.norm.sf(2, line), weights=stats.norm.pdf(1, line))
    assert_allclose(loaded.query("x > 2", {"g": "b"})["x > 2"].prob, wanted, rtol=1e-4)
    assert ((ends(loaded.score()) > 0) & (ends(loaded.score()) < 2)).all()
    with pytest.raises(bndsl.Error, match="`theta` is bounded"):
        loaded.query("theta < 0.1", {"g": "b"})


def test_the_draws_of_the_parameters_mix_their_posteriors(model, monkeypatch):
    shapes, rates, weights = np.array([0.5, 1.0, 3.0]), np.array([2.0, 0.5, 1.0]), np.array([0.2, 0.5, 0.3])
    loaded = model(
        "Gamma(shape = a, rate = b)", more="prior a ~ Exponential(rate = 1)\nprior b ~ Exponential(rate = 1)"
    )

    def infer(network, parameters, *_):
        point = {**parameters, "a": np.ones(()), "b": np.ones(())}
        return ParameterDraws({"a": shapes, "b": rates}, weights, point, "", {}, {})

    monkeypatch.setattr("bndsl_compiler.exact.posterior.api.infer", infer)
    result, each = loaded.infer(), stats.gamma(shapes + 1, scale=1 / (rates + 1))
    assert_allclose(
        result.model.query("theta < 0.05", {"g": "b"})["theta < 0.05"].prob, weights @ each.cdf(0.05), rtol=1e-4
    )
    wanted = weights @ stats.nbinom.sf(3, shapes + 1, (rates + 1) / (rates + 2))
    assert_allclose(result.model.query("x > 3", {"g": "b", "t": 1})["x > 3"].prob, wanted, rtol=1e-4)
    assert_allclose(each.cdf(ends(result)[1][:, None]) @ weights, ENDS, atol=5e-4)


def test_a_hidden_number_of_trials_is_refused_and_the_data_is_not_blamed(model):
    with pytest.raises(bndsl.Error, match="`theta` is the number of trials of `x`"):
        model("Poisson(6)", "Binomial(theta[g], 0.6)").score()
