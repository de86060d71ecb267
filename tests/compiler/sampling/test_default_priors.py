"""The generated module's priors, held to the posterior that the verdict and the intervals use."""

import warnings

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn
from scipy import stats

import bndsl
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl_compiler.sampling.executables import double_precision
from bndsl_compiler.sampling.loading import load_module
from bndsl_compiler.sampling.source import numpyro_source
from tests.compiler.sampling.test_source import quickly

HEAD = "input x\ninput G : 0..2\ninput H : 0..1\n"
VECTOR = "V : real[2]\n"
MODELS = {
    "tables": "Q : 0..2\nQ ~ Cat(T[H])\nB ~ Bernoulli(p[G])\np = [?, 0.5, ?]\nprior T ~ Dirichlet([1, 2, 3])",
    "tied tables": "Q : 0..2\nQ ~ Cat(T[H])\nB ~ Bernoulli(p[G])\ntied T, p",
    "regression": "y ~ N(b[G] + w[G]·x, v[G])\nv = [?, 2, ?]\nb = [0, ?, ?]",
    "anchored": "y ~ N(a[G] + b[H], v)",
    "deviations": VECTOR + "y ~ N(m, sd = s[G])\nV ~ N(c, sd = r)\nprior r ~ InvGamma(2, 3)\nprior m ~ N(1, 4)",
    "spherical deviation": VECTOR + "V ~ N(0, sd = r[H])\nspherical r",
    "full": VECTOR + "V ~ N(m[H] + w[H]·x, S[H])",
    "tied": VECTOR + "V ~ N(m[G], S[G])\ny ~ N(w[H]·x, v[H])\ntied S, v, w",
    "one matrix known": VECTOR + "V ~ N(0, S[H])\nS = [[[?, ?], [?, ?]], [[2, 1], [1, 2]]]",
    "diagonal": VECTOR + "V ~ N(m[H], S[H])\ndiag S",
    "spherical": VECTOR + "V ~ N(m[H], S[H])\nspherical S",
    "one variance known": VECTOR + "V ~ N(m, S)\nS = diag([?, 2])",
    "block": "W : real[3]\nW ~ N(0, S)\nS = [[?, ?, 0], [?, ?, 0], [0, 0, 2]]",
    "block with a prior": "W : real[3]\nW ~ N(0, S)\nS = [[?, ?, 0], [?, ?, 0], [0, 0, 2]]\nprior S ~ InvWishart(5, 2)",
    "full with a prior": VECTOR + "V ~ N(0, S[H])\nprior S ~ InvWishart(4, [[2, 1], [1, 3]])",
    "diagonal with a prior": VECTOR + "V ~ N(0, S)\ndiag S\nprior S ~ InvWishart(4, [[2, 1], [1, 3]])",
    "spherical with a prior": VECTOR + "V ~ N(0, S)\nspherical S\nprior S ~ InvWishart(4, [[2, 1], [1, 3]])",
    "gate": VECTOR + "Q : 0..2\nQ ~ Cat(softmax(b + w·x))\ny ~ N(m[Q], sd = s[H])\nV ~ N(0, S[H])\ntied S",
    "shared mean": VECTOR + "V ~ N(m, S[H])\ny ~ N(c, v[G])\nv = [?, 2, ?]",
    "regularize": VECTOR + "V ~ N(m, S)\ndiag S\nregularize S, weight = 0.1",
    "series": "y[1] ~ N(0, 1)\ny[t] ~ N(b + w·y[t-1], v)",
}


@pytest.fixture(autouse=True)
def in_double_precision():
    with double_precision():
        yield


def columns_of(model, rows=40):
    """The same random rows, as the module and as a table take them."""
    rng, arrays, table = np.random.default_rng(0), {}, {}
    for name, variable in model.network.variables.items():
        if variable.components:
            arrays[name] = rng.normal(size=(rows, variable.size))
            table |= dict(zip(variable.labels, arrays[name].T, strict=True))
        else:
            table[name] = arrays[name] = (
                rng.integers(variable.size, size=rows) if variable.states else rng.normal(size=rows)
            )
    return arrays, table


@pytest.mark.parametrize("name", MODELS)
def test_the_log_density_is_that_of_the_verdict_up_to_a_constant(name):
    model = bndsl.loads(MODELS[name] if name == "series" else HEAD + MODELS[name])
    data, table = columns_of(model)
    fit = model.learn(table)
    network, rows, learned = model.network, fit.data.source, fit.model.parameters
    density = FitAnalysis(network, rows, fit.exact).density
    arguments = {"data": data, "learned": learned if fit.exact.iterations or name == "regularize" else None}
    function = model.to_numpyro()

    def start():
        trace = handlers.trace(handlers.seed(function, 0)).get_trace(**arguments)
        drawn = {key: site["value"] for key, site in trace.items() if not site.get("is_observed", True)}
        return unconstrain_fn(function, (), arguments, drawn)

    origin, unravel = ravel_pytree(quickly(start)())
    assert len(origin) == density.size

    @quickly
    def evaluate(point):
        values = constrain_fn(function, (), arguments, unravel(point), return_deterministic=True)
        return -potential_energy(function, (), arguments, unravel(point)), values

    gaps = []
    for point in np.random.default_rng(1).uniform(-1, 1, (4, density.size)):
        # The two have different coordinates, so their densities differ by a Jacobian.
        step = 1e-5 * np.eye(density.size)
        heights, values = zip(*map(evaluate, [point, *(point + step), *(point - step)]), strict=True)
        theirs = density.points({key: np.stack([value[key] for value in values]) for key in density.transforms})
        for key, value in density.values(theirs[0]).items():
            assert_allclose(values[0][key], value, atol=1e-12)
        jacobian = (theirs[1 : 1 + density.size] - theirs[1 + density.size :]) / 2e-5
        found, gradients = density.at(theirs, posterior=True)
        gaps.append(heights[0] - found[0].sum() - np.linalg.slogdet(jacobian)[1])
        slopes = np.subtract(*np.split(found[1:].sum(axis=1), 2)) / 2e-5
        assert_allclose(jacobian @ gradients[0], slopes, rtol=1e-5, atol=1e-4)
    assert_allclose(gaps, gaps[0], atol=1e-6, rtol=0)


def test_unknown_probabilities_are_flat_on_what_the_known_ones_leave():
    function = bndsl.loads("Q : 1..3\nQ ~ Cat(p)\np = [0.2, ?, ?]").to_numpyro()
    drawn = np.asarray(quickly(Predictive(function, num_samples=2000))(jax.random.key(0))["p"])
    assert_allclose(drawn[:, 0], 0.2)
    assert stats.kstest(drawn[:, 1], stats.uniform(0, 0.8).cdf).pvalue > 0.01


def inference_lines(module):
    return [line.strip() for line in module.__doc__.partition("To infer")[2].splitlines() if line.startswith("    ")]


def test_the_header_samples_a_mixture_in_large_units():
    model = bndsl.loads("hidden Q\nQ ~ Bernoulli(p)\ny ~ N(m[Q], v[Q])")
    groups = np.random.default_rng(0).normal([[3000], [7000]], 400, (2, 20))
    module = load_module(numpyro_source(*model.acting))
    columns = {"y": groups.ravel()}
    scope = vars(module) | {"columns": columns, "learned": model.learn(columns).model.parameters}
    exec("\n".join(inference_lines(module)[1:]).replace("samples=500", "samples=500, progress_bar=False"), scope)
    means = np.sort(scope["mcmc"].get_samples()["m"])
    assert_allclose(means.mean(axis=0), groups.mean(axis=1), atol=25)
    assert_allclose(means.std(axis=0), stats.sem(groups, axis=1), rtol=0.25)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_header_gives_the_classical_posterior_in_any_units(unit):
    rng, rows = np.random.default_rng(0), 20
    length = rng.normal(200, 14, rows)
    grams = unit * (50 * length - 5800 + rng.normal(0, 400, rows))
    module = load_module(numpyro_source(*bndsl.loads("input x\ny ~ N(b + w·x, v)").acting))
    script = "\n".join(line for line in inference_lines(module) if "Gibbs" not in line)
    scope = vars(module) | {"columns": {"x": length, "y": grams}}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(script.replace("num_samples=500", "num_samples=3000, progress_bar=False"), scope)
    drawn, line = scope["mcmc"].get_samples(), stats.linregress(length, grams)
    squares = np.sum((grams - line.intercept - line.slope * length) ** 2)
    exact = {
        "b": stats.t(rows - 2, line.intercept, line.intercept_stderr),
        "w": stats.t(rows - 2, line.slope, line.stderr),
        "v": stats.invgamma((rows - 2) / 2, scale=squares / 2),
    }
    for name, posterior in exact.items():
        assert_allclose(posterior.cdf(np.quantile(drawn[name], [0.1, 0.5, 0.9])), [0.1, 0.5, 0.9], atol=0.06)


def test_draws_without_data_say_that_an_improper_prior_has_none():
    function = bndsl.loads("y ~ N(m, v)\nprior v ~ InvGamma(3, 2)").to_numpyro()
    with pytest.warns(UserWarning, match="'m' has no value .* arbitrary"):
        assert np.isfinite(Predictive(function, num_samples=3)(jax.random.key(0))["y"]).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Predictive(function, num_samples=3)(jax.random.key(0), parameters={"m": 1})
        Predictive(function, {"m": np.zeros(3), "v": np.ones(3)})(jax.random.key(0))


def test_incomplete_data_asks_for_the_learned_variances():
    function = handlers.seed(bndsl.loads("Q ~ Bernoulli(0.5)\ny ~ N(m[Q], v[Q])").to_numpyro(), 0)
    with pytest.warns(UserWarning, match="pass `learned=`"):
        function({"y": np.zeros(3)})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        function({"y": np.zeros(3)}, learned={"v": [1, 2]})
