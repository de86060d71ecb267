"""General priors in the generated module, and in the check of `learn`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

from bndsl_compiler.sampling.executables import double_precision
from bndsl_compiler.sampling.loading import load_module
from bndsl_compiler.sampling.source import numpyro_source
from tests.compiler.sampling.test_source import quickly
from tests.compiler.test_priors import FAMILIES, HIERARCHIES, V, joint

PLACES = ("N(a{}, 1)", "N(0, sd = a{})", "Bernoulli(a{})")
EVERY_FAMILY = {
    place: "\n".join(f"y{k} ~ {place.format(k)}\nprior a{k} ~ {family}" for k, family in enumerate(FAMILIES))
    for place in PLACES
}
WHOLE = ("means", "truncated", "rates", "shares", "tables", "indexed", "list", "bound", "squares", "wishart")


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


@pytest.mark.parametrize("name", ["tied", "plate", "diagonal", "correlations"])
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
