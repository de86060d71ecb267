"""The module under NumPyro's own samplers, where nodes are deterministic, missing or censored."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, Predictive, init_to_value
from numpyro.infer.util import log_density
from scipy import stats

import bndsl
from bndsl_compiler.sampling.executables import compiler_options, double_precision
from bndsl_compiler.sampling.source import numpyro_source

NAN = np.nan
GAUGE = "load ~ N(10, 4)\ngauge ~ N(load, 1)\nHigh := load > 11\n"
LOAD = stats.norm(10.8, np.sqrt(0.8))  # given that the gauge shows 11


@pytest.fixture(autouse=True)
def in_double_precision():
    with double_precision():
        yield


def quickly(function):
    return jax.device_get(jax.jit(function, compiler_options=compiler_options(0))())


def model_of(text, **data):
    model, columns = bndsl.loads(text).to_numpyro(), {name: np.array(column) for name, column in data.items()}
    return lambda: model(columns)


def means(model, gibbs=False, **start):
    kernel = NUTS(model, init_strategy=init_to_value(values=start))
    mcmc = MCMC(DiscreteHMCGibbs(kernel) if gibbs else kernel, num_warmup=300, num_samples=4000, progress_bar=False)

    def run():
        mcmc.run(jax.random.key(0))
        return {name: draws.mean(0) for name, draws in mcmc.get_samples().items()}

    return quickly(run)


def latent_sites(model):
    def run():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace()
        return {name: 0 for name, site in trace.items() if site["type"] == "sample" and not site["is_observed"]}

    return set(quickly(run))


def density(model, **latent):
    return quickly(lambda: log_density(model, (), {}, {name: np.array(v) for name, v in latent.items()})[0])


def test_nuts_crosses_thresholds_and_follows_sums():
    found = means(model_of(GAUGE + "Odd := load < 10 or High\nTotal := 2·load + gauge", gauge=[11.0]))
    assert_allclose(found["High"], LOAD.sf(11), atol=0.04)
    assert_allclose(found["Odd"], LOAD.sf(11) + LOAD.cdf(10), atol=0.04)
    assert_allclose(found["Total"], 2 * 10.8 + 11, atol=0.15)


def test_the_header_has_a_gibbs_step_only_for_a_model_with_a_random_state():
    assert "Gibbs" not in numpyro_source(*bndsl.loads(GAUGE).acting)
    assert "Gibbs" in numpyro_source(*bndsl.loads(GAUGE + "Q ~ Bernoulli(0.5)").acting)


def test_a_comparison_constrains_only_the_rows_that_observe_it():
    with pytest.warns(UserWarning, match="'High' is observed with no noise"):
        found = means(model_of(GAUGE, gauge=[11.0, 11.0], High=[1, -1]), load=np.full(2, 11.5))
    assert_allclose(found["High"], [1, LOAD.sf(11)], atol=0.06)
    assert_allclose(found["load"], [LOAD.expect(lb=11, conditional=True), 10.8], atol=0.1)


@pytest.mark.filterwarnings("ignore:.*observed with no noise")
@pytest.mark.parametrize("data", [{"High": [1]}, {"Total": [3.0]}])
def test_a_start_outside_a_constraint_is_refused(data):
    mcmc = MCMC(NUTS(model_of(GAUGE + "Total := load + gauge", **data)), num_warmup=1, num_samples=1)
    with pytest.raises(RuntimeError, match="valid initial parameters"):
        mcmc.run(jax.random.key(0))


@pytest.mark.filterwarnings("error")
def test_functions_of_observed_columns_add_nothing_unless_they_are_contradicted():
    text, columns = GAUGE + "Total := load + gauge", {"load": [9.0, 12.0], "gauge": [9.0, 11.0]}
    expected = stats.norm.logpdf([9, 12], 10, 2).sum() + stats.norm.logpdf([0, 1]).sum()
    for more in ({}, {"High": [0, -1], "Total": [NAN, 23]}):
        assert not latent_sites(model_of(text, **columns, **more))
        assert_allclose(density(model_of(text, **columns, **more)), expected)
    assert density(model_of(text, **columns, High=[-1, 0])) == -np.inf
    assert density(model_of(text, **columns, Total=[18, 24])) == -np.inf


def test_a_series_that_is_random_at_its_first_step_and_determined_after_it():
    text = """load[t] ~ N(10, 4)
        gauge[t] ~ N(load[t], 1)
        Was[1] ~ Bernoulli(0.3)
        Was[t] := load[t-1] > 11
        Sum[1] ~ N(5, 1)
        Sum[t] := Sum[t-1] + load[t]"""
    found = means(model_of(text, gauge=[11.0, NAN, 11.0]), gibbs=True)
    assert_allclose(found["Was"], [0.3, LOAD.sf(11), stats.norm.sf(0.5)], atol=0.04)
    assert_allclose(found["Sum"], [5, 15, 25.8], atol=0.2)


def test_gibbs_moves_through_a_table_of_zeros_and_ones():
    text = "A ~ Bernoulli(0.3)\nB : {no, yes}\nB ~ Cat(T[A])\nT = [[0, 1], [1, 0]]\ny ~ N(m[B], 1)\nm = [0, 1]"
    found = means(model_of(text + "\nx ~ N(0, 1)", y=[0.5]), gibbs=True)
    assert_allclose([found["A"], found["B"]], [[0.3], [0.7]], atol=0.04)


def test_a_singular_vector_stays_on_its_line():
    found = means(model_of("X : real[2]\nX ~ N([0, 1], [[1, 2], [2, 4]])\ny ~ N(X.1, 1)", y=[2.0]))
    assert_allclose(found["X"], [[1, 3]], atol=0.12)


@pytest.mark.parametrize("step", ["", "[t]"])
def test_a_missing_value_that_nothing_reads_adds_nothing(step):
    model = model_of(f"n{step} ~ NegBinomial(mean = 2, shape = 3)\nQ{step} ~ Bernoulli(0.2)", n=[1, NAN], Q=[NAN, 1])
    assert not latent_sites(model)
    assert_allclose(density(model), stats.nbinom.logpmf(1, 3, 0.6) + np.log(0.2), rtol=1e-6)
    draws = quickly(lambda: Predictive(model, num_samples=2000, parallel=True)(jax.random.key(0)))
    assert_allclose([draws["n"].mean(0), draws["Q"].mean(0)], [[1, 2], [0.2, 1]], atol=0.12)


def test_a_missing_value_is_not_censored_and_unused_entries_stay_finite():
    text = "input C : {no, yes}\nx ~ Gamma(shape = 3, rate = 1) censored if C = yes\nLong := x > 2"
    with pytest.warns(UserWarning, match="its children read the bound"):
        found = means(model_of(text, C=[0, 1], x=[1.0, NAN]))
    assert_allclose(found["x"], [1, 3], atol=0.15)
    assert found["x_unobserved"][0] < 5


def test_a_value_beyond_a_limit_is_read_as_the_limit():
    model = model_of("y ~ N(1, 4) censored below if y <= 0 censored if y >= 3", y=[-2, 0, 1.5, 3, 7, NAN])
    y = stats.norm(1, 2)
    assert_allclose(density(model), 2 * y.logcdf(0) + y.logpdf(1.5) + 2 * y.logsf(3))


def test_a_point_mass_beside_another_family_warns():
    model = model_of("Q ~ Bernoulli(0.5)\ny | Q = 0 ~ N(0, 0)\ny | Q = 1 ~ Gamma(shape = 2, rate = 1)", y=[0.0])
    with pytest.warns(UserWarning, match="point mass"):
        latent_sites(model)
