"""Laplace's method with importance sampling, against a filter on a dense grid and against the Kalman filter."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bndsl
from bndsl_compiler.exact.dynamic.series import filter_series, forecast_series, score_series, smooth_series
from bndsl_compiler.exact.quadrature.methods import LAPLACE
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import is_missing
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import drawn, model, table, targets
from tests.oracles.grid_filter import grid_filter, grid_moments

GRID = np.linspace(-7, 7, 401)
LEVEL, MOVES = "hidden x; x[1] ~ N(0, 1); x[t] ~ N(0.9·x[t-1], 0.1)", (0, 0.9, 0.1)
COUNTS = f"{LEVEL}; Y[t] ~ Poisson(exp(1 + x[t]))"


def ordinal(y, x):
    return special.expit(np.array([-1, 1, np.inf])[y] - x) - special.expit(np.array([-np.inf, -1, 1])[y] - x)


def softmax(y, x):
    return np.exp(np.array([0, 1, -2])[y] * x) / (1 + np.exp(x) + np.exp(-2 * x))


OUTPUTS = {
    "counts": ("Y[t] ~ Poisson(exp(1 + x[t]))", lambda y, x: stats.poisson.pmf(y, np.exp(1 + x))),
    "probit": ("Y[t] ~ Bernoulli(Phi(x[t]))", lambda y, x: stats.bernoulli.pmf(y, special.ndtr(x))),
    "volatility": ("Y[t] ~ N(0, exp(x[t] - 8))", lambda y, x: stats.norm.pdf(y, 0, np.exp(x / 2 - 4))),
    "heavy-tails": ("Y[t] ~ StudentT(4, 900 + 50·x[t], scale = 40)", lambda y, x: stats.t.pdf(y, 4, 900 + 50 * x, 40)),
    "two-signals": ("Y[t] ~ N(x[t], exp(x[t]))", lambda y, x: stats.norm.pdf(y, x, np.exp(x / 2))),
    "ordinal": ("Y : {a, b, c}; Y[t] ~ Ordinal(x[t], [-1, 1])", ordinal),
    "softmax": ("Y : {a, b, c}; Y[t] ~ Cat(softmax([0, 1, -2]·x[t]))", softmax),
}


def on_grid(rows, likelihood, first=(0, 1), moves=MOVES):
    y = rows.columns["Y"].reshape(-1, 1)
    return grid_filter(GRID, first, moves, np.where(is_missing(y), 1, likelihood(y, GRID)))


def assert_near(found, mean, sd, tolerance=0.08):
    assert np.abs((found.mean[0] - mean) / sd).max() < tolerance
    assert_allclose(found.cov[0, 0] ** 0.5, sd, rtol=tolerance)


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_match_a_grid_filter(name):
    network, parameters = model(f"{LEVEL}; {OUTPUTS[name][0]}")
    rows = drawn(network, parameters, [50], holes=0.1)
    loglik, *expected = on_grid(rows, OUTPUTS[name][1])
    for step, probs in zip((filter_series, smooth_series), expected, strict=True):
        found = step(network, parameters, rows, [*targets("x"), Target("middle", "x", range=Range(-0.5275, 0.5275))])
        assert found.approximate == LAPLACE and found.error < 0.08
        assert_allclose(found.logliks.sum(), loglik, atol=0.03)
        assert_near(found.marginals["x"], *grid_moments(GRID, probs), max(3 * found.error, 0.08))
        assert_allclose(found.marginals["middle"], probs @ (np.abs(GRID) < 0.5275), atol=0.04)


def test_the_weights_of_a_long_series_do_not_degenerate():
    network, parameters = model(COUNTS)
    rows = drawn(network, parameters, [4000])
    found, (loglik, _, smoothed) = (
        smooth_series(network, parameters, rows, targets("x")),
        on_grid(rows, OUTPUTS["counts"][1]),
    )
    assert found.approximate == LAPLACE and abs(found.logliks.sum() - loglik) < 3 * found.error < 0.3
    assert_near(found.marginals["x"], *grid_moments(GRID, smoothed), 0.15)


def test_a_filter_reads_no_later_row():
    network, parameters = model(COUNTS)
    rows = drawn(network, parameters, [60])
    whole, part = (filter_series(network, parameters, own, targets("x")) for own in (rows, rows.take(slice(0, 50))))
    assert_allclose(whole.marginals["x"].mean[:, :50], part.marginals["x"].mean, atol=1e-6)


def test_a_forecast_of_counts_matches_the_grid():
    network, parameters = model(COUNTS)
    rows = drawn(network, parameters, [30])
    loglik, filtered, _ = on_grid(table(Y=np.append(rows.columns["Y"], [np.nan] * 6)), OUTPUTS["counts"][1])
    found = forecast_series(network, parameters, rows, [*targets("Y"), Target("few", "Y", range=Range(0, 4))], 6)
    probs = filtered[30:] @ stats.poisson.pmf(np.arange(400), np.exp(1 + GRID[:, None]))
    assert_near(found.marginals["Y"], *grid_moments(np.arange(400), probs), 0.02)
    assert_allclose(found.marginals["few"], probs[:, 1:4].sum(axis=1), atol=0.01)
    assert_allclose(found.logliks.sum(), loglik, atol=0.02)


def test_censored_values_are_bounds():
    network, parameters = model(f"{LEVEL}; input C : {{no, yes}}; Y[t] ~ N(x[t], 0.25) censored below if C[t] = yes")
    y = np.maximum(np.random.default_rng(0).normal(size=25), 0)[:, None]
    each = np.where(y == 0, stats.norm.cdf(y, GRID, 0.5), stats.norm.pdf(y, GRID, 0.5))
    loglik, _, smoothed = grid_filter(GRID, (0, 1), MOVES, each)
    found = smooth_series(network, parameters, table(Y=y, C=1 * (y[:, 0] == 0)), targets("x", "Y"))
    assert_allclose(found.logliks.sum(), loglik, atol=0.02)
    assert_near(found.marginals["x"], *grid_moments(GRID, smoothed))
    below = GRID - 0.5 * stats.norm.pdf(GRID / 0.5) / stats.norm.cdf(-GRID / 0.5)
    assert_allclose(found.marginals["Y"].mean[0], np.where(y[:, 0] == 0, smoothed @ below, y[:, 0]), atol=0.01)


STRUCTURES = {
    "vague-trend-and-fixed-season": (
        "hidden x, b, s; b ~ N(0, 1e7); x[1] ~ N(0, 1e7); x[t] ~ N(x[t-1] + b, 0.1); s[1..3] ~ N(0, 1e7); "
        "s[t] ~ N(-sum(s[t-3..t-1]), 0); Y[t] ~ <x[t] + s[t]>"
    ),
    "no-interface": "hidden x; x[t] ~ N(1, 2); Y[t] ~ <x[t]>",
    "fixed-step-and-cycle": f"{LEVEL}; Y[1] ~ <x[1]>; Y[t] ~ <x[t-1] - 0.5·x[1] + s[t % 3]>",
    "gaps-in-a-parent": "x[1] ~ N(0, 1); x[t] ~ N(0.5·x[t-1], 1); input u; Y[t] ~ <u[t]·x[t]>; W[t] ~ N(x[t], 1)",
    "beside-a-mixture": f"{LEVEL}; Y[t] ~ <x[t]>; hidden Z; Z[t] ~ Bernoulli(p); W[t] ~ N(m[Z[t]], 1)",
    "cases": f"{LEVEL}; input G : {{a, b}}; Y[t] | G[t] = a ~ <x[t]>; Y[t] | G[t] = b ~ <3>",
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_log_normal_output_matches_the_kalman_filter_on_its_logs(name):
    texts = (STRUCTURES[name].replace("<", f"{family}(").replace(">", ", var = 0.5)") for family in ("N", "LogNormal"))
    (gaussian, parameters), (network, values) = map(model, texts)
    rows = drawn(gaussian, parameters, [45, 8], holes=0.2)
    rows = replace(rows, columns={**rows.columns, "Y": (logs := np.sin(rows.columns["Y"]))})
    for step in (smooth_series, filter_series):
        expected = step(gaussian, parameters, rows, targets("x"))
        found = step(network, values, replace(rows, columns={**rows.columns, "Y": np.exp(logs)}), targets("x"))
        assert found.approximate == LAPLACE
        assert_allclose(found.logliks.sum(), expected.logliks.sum() - np.nansum(logs), atol=1e-3)
        one, other = found.marginals["x"], expected.marginals["x"]
        assert_allclose(one.mean, other.mean, atol=2e-3, rtol=1e-3)
        assert_allclose(one.cov, other.cov, atol=1e-6, rtol=5e-3)


def test_learning_reaches_the_maximum_of_the_grid_filter():
    text = "hidden x\nx[1] ~ N(0, 1)\nx[t] ~ N(0.9·x[t-1], q)\nY[t] ~ Poisson(exp(a + x[t]))"
    y = drawn(*model(COUNTS), [80]).columns["Y"][0]

    def loss(point):
        each = stats.poisson.pmf(y[:, None], np.exp(point[0] + GRID[::2]))
        return -grid_filter(GRID[::2], (0, 1), (0, 0.9, np.exp(point[1])), each)[0]

    best, fit = optimize.minimize(loss, [1, -2], tol=1e-3), bndsl.loads(text).learn({"Y": y}).exact
    assert fit.approximate == LAPLACE and abs(fit.loglik + best.fun) < 0.05
    assert loss([fit.parameters["a"], np.log(fit.parameters["q"])]) - best.fun < 0.01


def test_the_result_names_its_method_and_its_error():
    entry = bndsl.loads(COUNTS.replace("; ", "\n")).smooth({"Y": [1, 4, 2]}, "x").entry()
    assert entry["exact"] is None and entry["method"] == LAPLACE
    assert len(entry["approximate"]["x"]["mean"]) == 3 and 0 < entry["error_estimate"] < 0.05


def test_uneven_weights_are_reported():
    text = "hidden x; x[t] ~ N(0, 100)" + "".join(f"; {name}[t] ~ StudentT(1, x[t], scale = 0.01)" for name in "YW")
    assert "not reliable" in score_series(*model(text), table(Y=np.zeros(60), W=np.ones(60))).approximate


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "hidden Z : {a, b}; Z[t] ~ Cat(p); Y[t] ~ Poisson(exp(m[Z[t]] + x[t]))",
            "the discrete `Z` is not always observed",
        ),
        ("Y[1] ~ Poisson(1); Y[t] ~ Poisson(exp(x[t] + 0.1·Y[t-1]))", "which is Poisson and not observed"),
        ("Y[t] ~ Uniform(x[t], 9)", "the likelihood of `Y` is not smooth"),
        ("Y[t] ~ Binomial(2, logistic(x[t]))", "row 3.*impossible|row 3.*trials"),
    ],
)
def test_what_it_cannot_answer_is_an_error(lines, message):
    with pytest.raises(Error, match=message):
        score_series(*model(f"{LEVEL}; {lines}"), table(Y=[1, np.nan, 3]))


def test_a_posterior_that_is_cut_off_is_reported():
    vague = model("hidden x; x[1] ~ N(0, 1e7); x[t] ~ N(x[t-1], 0.05); Y[t] ~ Poisson(exp(x[t]))")
    assert score_series(*vague, table(Y=np.zeros(40))).approximate.endswith("(not reliable near row 1)")


def test_a_steep_likelihood_far_from_zero_is_found():
    text, y = (
        "hidden x; x[1] ~ N({}, 1); x[t] ~ N(x[t-1], 0.1); Y[t] ~ Weibull(shape = 5, scale = exp(x[t]))",
        [1, 3, 2.0],
    )
    near, far = (score_series(*model(text.format(at)), table(Y=np.exp(at) * np.array(y))) for at in (0, 25))
    assert_allclose(far.logliks.sum(), near.logliks.sum() - 75, atol=0.01)
