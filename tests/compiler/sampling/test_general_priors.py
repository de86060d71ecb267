"""General priors in the generated module, and in the check of `learn`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.ir.priors import effective_priors
from bndsl_compiler.sampling.executables import double_precision
from bndsl_compiler.sampling.loading import load_module
from bndsl_compiler.sampling.source import numpyro_source
from tests.compiler.sampling.test_source import quickly
from tests.compiler.test_priors import FAMILIES, HIERARCHIES, V, joint
from tests.fitting import fitted

PLACES = ("N(a{}, 1)", "N(0, sd = a{})", "Bernoulli(a{})")
EVERY_FAMILY = {
    place: "\n".join(f"y{k} ~ {place.format(k)}\nprior a{k} ~ {family}" for k, family in enumerate(FAMILIES))
    for place in PLACES
}
WHOLE = ("truncated", "shares", "tables", "indexed", "bound", "wishart")


@pytest.fixture(autouse=True)
def in_double_precision():
    with double_precision():
        yield


def priors_of(program):
    return load_module(numpyro_source(program.network, program.parameters)).parameter_values


@pytest.mark.parametrize("name", [*PLACES, *WHOLE])
def test_the_module_has_the_same_log_density(name):
    program, prior, _ = joint((EVERY_FAMILY | HIERARCHIES)[name])
    drawn, function = prior.draws(program.parameters, 1, np.random.default_rng(0)), priors_of(program)
    found = quickly(lambda values: log_density(function, (), {}, values)[0])({n: v[0] for n, v in drawn.items()})
    assert_allclose(found, prior.log_density(drawn)[0])


@pytest.mark.parametrize("name", ["tied", "plate"])
def test_the_module_draws_values_that_the_prior_allows(name):
    program, prior, _ = joint(HIERARCHIES[name])
    values = quickly(handlers.seed(priors_of(program), 0))()
    if name == "plate":
        assert values["b"].shape == values["m"].shape == (3,)
    else:
        assert np.isfinite(prior.log_density({**program.parameters, **jax.tree.map(np.asarray, values)}))


def test_the_module_draws_from_a_truncated_prior_and_from_lkj():
    function = priors_of(joint(V + "y ~ N(0, v)\nprior v ~ N(-3, 1)\nprior S ~ LKJ(3)\nprior S ~ HalfNormal(2)")[0])
    drawn = quickly(jax.vmap(lambda key: handlers.seed(function, key)()))(jax.random.split(jax.random.key(0), 1000))
    deviations = np.sqrt(np.diagonal(drawn["S"], axis1=1, axis2=2))
    correlations = drawn["S"][:, 0, 2] / deviations[:, 0] / deviations[:, 2]
    assert stats.kstest(drawn["v"], stats.truncnorm(3, np.inf, -3).cdf).pvalue > 0.01
    assert stats.kstest(deviations[:, 1], stats.halfnorm(0, 2).cdf).pvalue > 0.01
    assert stats.kstest(correlations, stats.beta(3.5, 3.5, -1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    "text",
    [
        "y ~ N(b[G], sd = s)\nprior b ~ N(mu, sd = tau)\nprior tau, s ~ HalfCauchy(1)\nprior mu ~ N(0, 4)",
        "y ~ N(b[G], sd = s)\nprior b ~ Uniform(1, 3)\nprior s ~ Flat()",
    ],
)
def test_the_check_of_learn_has_the_same_mode_and_the_posterior_of_the_values(text):
    states = np.arange(30) % 3
    network, rows, fit = fitted(f"input G : 0..2\n{text}", {"G": states, "y": 2 * states + np.sin(np.arange(30))})
    density = FitAnalysis(network, rows, fit).density
    assert_allclose(density.at(np.zeros((1, density.size)), posterior=False).gradients, 0, atol=1e-4)
    points = np.random.default_rng(0).normal(0, 0.1, (3, density.size))
    values = {**fit.parameters, **density.values(points)}
    prior = JointPrior(network.parameters, effective_priors(network, fit.parameters, rows, fit))
    expected = stats.norm.logpdf(rows.columns["y"], values["b"][:, states], values["s"][:, None]).sum(axis=1)
    expected += prior.log_density(values) + np.log(values["s"] * values.get("tau", 1))
    assert np.ptp(density.at(points, posterior=True).values.sum(axis=1) - expected) < 1e-8
