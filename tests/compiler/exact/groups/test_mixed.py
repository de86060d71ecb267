"""Mixed models, against a dense joint Gaussian, a grid over each level's effect, and a dense Laplace approximation."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, ndtr

import bndsl

ROWS = 90
rng = np.random.default_rng(3)
g, h, q = rng.integers(12, size=ROWS), rng.integers(7, size=ROWS), rng.integers(2, size=ROWS)
x, z = rng.normal(size=ROWS), rng.normal(size=12)[g]
eta = 0.3 + 0.5 * x + rng.normal(size=12)[g] + 0.8 * rng.normal(size=7)[h]
y = eta + rng.normal(size=12)[g] * x + rng.normal(size=(12, 7))[g, h] + rng.normal(size=ROWS)
y2 = 0.7 * eta + rng.normal(size=ROWS)
G, H, Q, ONE = g[:, None] == g, h[:, None] == h, q[:, None] == q, np.eye(ROWS)
TABLE = {"g": g, "h": h, "q": q, "x": x, "z": z, "y": y, "y2": y2}
INTERCEPT = "group g; input x; hidden u; u[g] ~ N(0, tau); "
CROSSED = "group g, h; input x; hidden u, w; u[g] ~ N(0, tau); w[h] ~ N(0, sd = s); "


def model(text):
    return bndsl.loads(text.replace("; ", "\n"))


def dense(mean, cov, values=y):
    return stats.multivariate_normal(np.broadcast_to(mean, len(values)), cov).logpdf(values)


def restricted(columns, mean, cov):
    columns = np.array(np.broadcast_arrays(*columns), float)
    return dense(mean, cov) - np.linalg.slogdet(columns @ np.linalg.solve(cov, columns.T) / (2 * np.pi))[1] / 2


def on_a_grid(tau, logs):
    """`logs` takes a column of effects, and gives the log likelihood of each row."""
    grid = np.linspace(-8, 8, 161)[:, None]
    by_level = logs(tau**0.5 * grid) @ (g[:, None] == np.arange(12)) + stats.norm.logpdf(grid) + np.log(0.1)
    return logsumexp(by_level, axis=0).sum()


def laplace(p, expansion):
    loadings = np.hstack([p.tau**0.5 * (g[:, None] == np.arange(12)), p.s * (h[:, None] == np.arange(7))])
    noise = np.zeros(19)
    for _ in range(12):
        logs, slope, bend = expansion(p.a + p.b * x + loadings @ noise)
        precision = np.eye(19) + loadings.T * bend @ loadings
        noise = noise + np.linalg.solve(precision, loadings.T @ slope - noise)
    return logs.sum() - noise @ noise / 2 - np.linalg.slogdet(precision)[1] / 2


def assert_is_the_maximum(fit, objective, reported=None):
    """The oracle has the same value, no slope, and the curvature that the standard errors claim."""
    errors = {name: np.atleast_1d(own) for name, own in fit.standard_errors.items() if name in fit.parameters}
    entries = [
        (name, index)
        for name, own in errors.items()
        for index in np.ndindex(own.shape)
        if own[index] > 0 and list(index) == sorted(index)
    ]

    def at(move):
        values = {name: np.array(value, ndmin=1) for name, value in fit.parameters.items()}
        for (name, index), step in zip(entries, move, strict=True):
            values[name][index] = values[name][index[::-1]] = values[name][index] + step * errors[name][index]
        return objective(SimpleNamespace(**{n: own.reshape(np.shape(fit.parameters[n])) for n, own in values.items()}))

    steps = 0.003 * np.eye(len(entries))
    assert fit.converged and not fit.unidentified and len(entries) > 1
    assert at(0 * steps[0]) == pytest.approx(fit.loglik if reported is None else reported(fit), abs=2e-6)
    assert_allclose([(at(step) - at(-step)) / 0.006 for step in steps], 0, atol=2e-3)
    lower = [
        [at(a + b) + at(-a - b) - at(a - b) - at(b - a) if a @ b or a.argmax() > b.argmax() else 0 for b in steps]
        for a in steps
    ]
    hessian = (np.array(lower) + np.tril(lower, -1).T) / 0.006**2
    assert_allclose(np.linalg.inv(-hessian).diagonal(), 1, rtol=3e-3)


SLOPES = np.array([np.ones(ROWS), x])
GAUSSIAN = {
    "slopes": (
        "group g; input x; hidden u : real[2]; u[g] ~ N(0, S); y ~ N(a + u[g].1 + (b + u[g].2)·x, v)",
        lambda p: ((1, x), p.a + p.b * x, G * (SLOPES.T @ p.S @ SLOPES) + p.v * ONE),
    ),
    "uncorrelated-about-a-mean": (
        "group g; input x; hidden u : real[2]; u[g] ~ N(m, sd = s); y ~ N(u[g].1 + u[g].2·x, v)",
        lambda p: ((1, x), p.m @ SLOPES, G * (SLOPES.T * p.s**2 @ SLOPES) + p.v * ONE),
    ),
    "crossed": (
        CROSSED + "input q : 0..1; y ~ N(a + c[q] + u[g] + w[h], v)",
        lambda p: ((1, q), p.a + p.c[q], p.tau * G + p.s**2 * H + p.v * ONE),
    ),
    "nested-with-a-predictor": (
        "group g, h; input z; hidden u, w; u[g] ~ N(a + c·z, tau); w[g, h] ~ N(u[g], s); y ~ N(w[g, h], v)",
        lambda p: ((1, z), p.a + p.c * z, p.tau * G + p.s * G * H + p.v * ONE),
    ),
    "variances-that-vary": (
        "group g; input x, z; hidden u; u[g] ~ N(0, tau·exp(z/3)); y ~ N(a + u[g], exp(c + d·x))",
        lambda p: ((np.ones(ROWS),), p.a, p.tau * np.exp(z / 3) * G + np.exp(p.c + p.d * x) * ONE),
    ),
    "a-loading-on-an-effect-with-a-mean": (
        "group g; input x; hidden u; u[g] ~ N(m, tau); y ~ N(u[g] + k·x·u[g], v)",
        lambda p: ((w := 1 + p.k * x,), p.m * w, p.tau * G * np.outer(w, w) + p.v * ONE),
    ),
    "an-expression": (
        "group g; input x; hidden u; ratio = 1; v = 1; u[g] ~ N(0, ratio·v); y ~ N(a + b·x + u[g], v)",
        lambda p: ((1, x), p.a + p.b * x, p.v * (p.ratio * G + ONE)),
    ),
}


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("name", GAUSSIAN)
def test_a_linear_mixed_model_maximises_the_dense_likelihood(name, reml):
    text, moments = GAUSSIAN[name]
    fit = model(text).learn(TABLE, reml=reml)
    assert not fit.exact.approximate
    assert fit.loglik == pytest.approx(dense(*moments(SimpleNamespace(**fit.parameters))[1:]), rel=1e-11)
    if reml:
        assert_is_the_maximum(fit, lambda p: restricted(*moments(p)), lambda fit: fit.exact.restricted_loglik)
    else:
        assert_is_the_maximum(fit, lambda p: dense(*moments(p)[1:]))


def test_two_responses_with_missing_cells_share_an_effect():
    shown, both = np.random.default_rng(0).random(2 * ROWS) > 0.2, np.append(y, y2)
    cells = np.where(shown, both, np.nan)
    text = INTERCEPT + "y ~ N(a + u[g], v); y2 ~ N(b + k·u[g], s)"
    fit = model(text).learn(TABLE | {"y": cells[:ROWS], "y2": cells[ROWS:]})

    def loglik(p):
        cov = np.kron(p.tau * np.outer([1, p.k], [1, p.k]), G) + np.kron(np.diag([p.v, p.s]), ONE)
        return dense(np.repeat([p.a, p.b], ROWS)[shown], cov[np.ix_(shown, shown)], both[shown])

    assert_is_the_maximum(fit, loglik)


def test_an_observed_group_variable_counts_once_for_each_level():
    fit = model("group g; hidden u; z[g] ~ N(m, s); u[g] ~ N(c·z[g], tau); y ~ N(a + u[g], v)").learn(TABLE)
    once = np.unique(z)
    assert_is_the_maximum(
        fit, lambda p: dense(p.a + p.c * z, p.tau * G + p.v * ONE) + stats.norm.logpdf(once, p.m, p.s**0.5).sum()
    )


def test_priors_give_the_posterior_mode():
    text = INTERCEPT + "y ~ N(a + b·x + u[g], v); prior b ~ N(2, 0.1); prior tau ~ InvGamma(3, 1)"

    def log_prior(p):
        return stats.norm.logpdf(p.b, 2, 0.1**0.5) + stats.invgamma.logpdf(p.tau, 3)

    assert_is_the_maximum(
        model(text).learn(TABLE),
        lambda p: dense(p.a + p.b * x, p.tau * G + p.v * ONE) + log_prior(p),
        lambda fit: fit.loglik + log_prior(SimpleNamespace(**fit.parameters)),
    )


def test_reml_of_a_regression_is_the_unbiased_variance():
    fit = model("input x; y ~ N(a + b·x, v)").learn(TABLE, reml=True)
    assert fit.parameters["v"] == pytest.approx(np.linalg.lstsq(SLOPES.T, y)[1][0] / (ROWS - 2))
    assert fit.standard_errors["b"] == pytest.approx(stats.linregress(x, y).stderr)


binary, counts, times = (y2 > 0.3) * 1, rng.negative_binomial(2, 2 / (2 + np.exp(eta))), rng.gamma(3, np.exp(eta) / 3)
grades, ended = np.digitize(y2, [-0.5, 1.0]), times > 4
LINKED = {
    "probit": (
        "Bernoulli(Phi(a + b·x + u[g]))",
        binary,
        lambda p, e: np.log(ndtr((2 * binary - 1) * (p.a + e))),
    ),
    "negative-binomial": (
        "NegBinomial(mean = exp(a + b·x + u[g]), shape = k)",
        counts,
        lambda p, e: stats.nbinom.logpmf(counts, p.k, p.k / (p.k + np.exp(p.a + e))),
    ),
    "ordinal": (
        "Ordinal(b·x + u[g], cuts); y : 0..2",
        grades,
        lambda p, e: np.log(expit(np.r_[p.cuts, np.inf][grades] - e) - expit(np.r_[-np.inf, p.cuts][grades] - e)),
    ),
    "censored-weibull": (
        "Weibull(shape = k, scale = exp(a + b·x + u[g])) censored if y >= 4",
        np.minimum(times, 4),
        lambda p, e: ~ended * np.log(p.k / times * (s := (np.minimum(times, 4) / np.exp(p.a + e)) ** p.k)) - s,
    ),
}


@pytest.mark.parametrize("name", LINKED)
def test_one_grouping_under_a_link_maximises_the_integrated_likelihood(name):
    line, values, logs = LINKED[name]
    fit = model(f"{INTERCEPT}y ~ {line}").learn(TABLE | {"y": values})
    assert fit.exact.approximate == "adaptive quadrature" and fit.exact.error < 1e-6
    assert_is_the_maximum(fit, lambda p: on_a_grid(p.tau, lambda u: logs(p, p.b * x + u)))


@pytest.mark.parametrize(
    ("line", "values", "expansion"),
    [
        pytest.param(
            "Bernoulli(logistic({}))",
            binary,
            lambda p, e: (binary * e - np.logaddexp(0, e), binary - expit(e), expit(e) * expit(-e)),
            id="logistic",
        ),
        pytest.param(
            "Gamma(shape = k, mean = exp({}))",
            times,
            lambda p, e: (stats.gamma.logpdf(times, p.k, 0, np.exp(e) / p.k), (s := p.k * times / np.exp(e)) - p.k, s),
            id="gamma",
        ),
    ],
)
def test_crossed_effects_under_a_link_maximise_laplaces_approximation(line, values, expansion):
    fit = model(f"{CROSSED}y ~ {line.format('a + b·x + u[g] + w[h]')}").learn(TABLE | {"y": values})
    assert fit.exact.approximate == "Laplace's method"
    assert_is_the_maximum(fit, lambda p: laplace(p, lambda e: expansion(p, e)))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([0.0, 2000.0]), st.booleans())
def test_a_fit_depends_on_no_order_unit_or_origin_and_a_weight_repeats_a_row(seed, unit, origin, reml):
    rng, text = np.random.default_rng(seed), GAUSSIAN["slopes"][0]
    weights = rng.integers(3, size=ROWS)
    repeated = rng.permutation(np.repeat(np.arange(ROWS), weights))
    plain = model(text).learn({name: own[repeated] for name, own in TABLE.items()}, reml=reml)
    other = model(text).learn(TABLE | {"x": (x + origin) * unit, "n": weights}, weight="n", reml=reml)
    assert other.loglik == pytest.approx(plain.loglik, abs=1e-3 if reml else 1e-6)
    assert other.standard_errors["b"] * unit == pytest.approx(plain.standard_errors["b"], rel=1e-3)
    assert not other.unidentified


def test_a_covariance_whose_maximum_is_singular_is_put_there():
    effects, noise = np.random.default_rng(1).normal(size=12), np.tile([1.0, -1, -1, 1], 12)
    table = {"g": np.arange(48) // 4, "x": np.tile([0.0, 0, 1, 1], 12)}
    table["y"] = 3 * effects[table["g"]] * (1 + table["x"]) + noise
    fit = model(GAUSSIAN["slopes"][0]).learn(table)
    assert fit.converged and np.linalg.matrix_rank(fit.parameters["S"]) == 1
    assert "`S` singular" in fit.exact.notes[0] and fit.standard_errors["b"] > 0


def test_a_shape_that_the_effects_make_needless_stops_at_its_limit():
    even = np.round(20 * np.exp(z)).astype(int)
    fit = model(INTERCEPT + "y ~ NegBinomial(mean = exp(a + u[g]), shape = k)").learn(TABLE | {"y": even})
    poisson = model(INTERCEPT + "y ~ Poisson(exp(a + u[g]))").learn(TABLE | {"y": even})
    assert fit.converged and fit.loglik == pytest.approx(poisson.loglik, abs=1e-3)
    assert np.isnan(fit.standard_errors["k"]) and "without bound" in " ".join(fit.exact.notes)
    assert fit.standard_errors["tau"] == pytest.approx(poisson.standard_errors["tau"], rel=1e-3)


@pytest.mark.parametrize(
    ("text", "levels", "names"),
    [
        pytest.param(INTERCEPT + "y ~ N(a + b·x + u[g], v)", np.arange(ROWS), {"tau", "v"}, id="a-row-for-each-level"),
        pytest.param(
            "group g; input x; hidden u; u[g] ~ N(m, tau); y ~ N(a + b·x + u[g], v)", g, {"m", "a"}, id="means"
        ),
        pytest.param(INTERCEPT + "y ~ N(a + b·x + k·u[g], v)", g, {"k", "tau"}, id="a-loading-and-a-variance"),
        pytest.param(CROSSED + "y ~ N(a + b·x + u[g] + w[h], v)", h, {"tau", "s"}, id="the-same-levels-twice"),
    ],
)
def test_what_the_data_cannot_identify_is_named(text, levels, names):
    fit = model(text).learn(TABLE | {"g": levels})
    plain = model(INTERCEPT + "y ~ N(a + b·x + u[g], v)").learn(TABLE | {"g": levels})
    assert fit.converged and set(fit.unidentified) == names and fit.loglik == pytest.approx(plain.loglik)
    assert {name for name, error in fit.standard_errors.items() if np.isnan(error)} == names
    assert fit.standard_errors["b"] == pytest.approx(plain.standard_errors["b"], rel=1e-3)


def test_a_predictor_that_shares_the_effect_is_not_identified():
    """Six parameters would have to follow from the five moments of `z` and the levels' means."""
    fit = model(INTERCEPT + "z[g] ~ N(m + k·u[g], s); y ~ N(a + b·x + c·z[g] + u[g], v)").learn(TABLE)
    assert set(fit.unidentified) == {"tau", "k", "s", "a", "c"}
    assert np.isnan(fit.standard_errors["c"]) and fit.standard_errors["b"] > 0


def test_a_model_with_nothing_to_learn_is_scored():
    score = model("group g; hidden u; u[g] ~ N(0, 2); y ~ N(1 + u[g], 3)").score(TABLE)
    assert (score.loglik, score.free_parameters) == (pytest.approx(dense(1, 2 * G + 3 * ONE)), 0)


@pytest.mark.parametrize(
    ("text", "changes", "reml", "words"),
    [
        (INTERCEPT + "y ~ N(a + u[g], v)", {"y": z}, False, "`v` collapsed"),
        (INTERCEPT + "input z; y ~ N(a + b·x + c·z + u[g], v)", {"z": 2 * x}, False, "collinear"),
        (INTERCEPT + "y ~ Bernoulli(logistic(a + b·x + u[g]))", {"y": (x > 0) * 1}, False, "without bound"),
        (INTERCEPT + "y ~ Bernoulli(logistic(a + u[g]))", {"y": (z > 0) * 1}, False, "`tau`.*without bound"),
        (INTERCEPT + "y ~ Poisson(exp(a + u[g]))", {"y": counts}, True, "REML is only for linear"),
        (INTERCEPT + "y ~ N(a + u[g], v); prior a ~ N(0, 1)", {}, True, "REML integrates out `a`"),
    ],
)
def test_a_model_with_no_maximum_is_refused(text, changes, reml, words):
    with pytest.raises(bndsl.Error, match=words):
        model(text).learn(TABLE | changes, reml=reml)
