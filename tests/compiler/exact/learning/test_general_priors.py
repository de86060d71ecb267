"""The posterior's mode under general priors, and its curvature, against a SciPy optimiser."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bndsl
from bndsl_compiler.ir.priors import effective_priors

RNG = np.random.default_rng(3)
X, G = RNG.normal(size=48), np.arange(48) % 6
Y = 1 - 0.5 * X + np.array([-3, -1, 0, 1, 2, 4.0])[G] + RNG.normal(size=48)
B, C = RNG.random(48) < special.expit(Y / 3), RNG.poisson(np.exp(np.arange(6) / 2)[G])
TWO = np.where(G < 3, X - 2, X / 2 + 3)
SAME = (G[:, None] == G) * 1.0
LAGS = np.minimum.outer(np.arange(48), np.arange(48))
PAIRS = np.stack([X, Y], axis=1)
normal, half_cauchy = stats.norm.logpdf, stats.halfcauchy.logpdf


def gaussian(mean, cov):
    return -(np.linalg.slogdet(cov)[1] + (Y - mean) @ np.linalg.solve(cov, Y - mean)) / 2


def correlated(v):
    cov = np.array([[v[0], v[1]], [v[2], v[3]]])
    sds = np.sqrt(cov.diagonal())
    cov[1, 0] = cov[0, 1]
    prior = 3 * np.log(1 - (v[1] / sds.prod()) ** 2) + normal(sds, 0, 0.5).sum() - (v[2] - v[1]) ** 2 * 1e4
    return stats.multivariate_normal.logpdf(PAIRS, [0, 0], cov).sum() + prior


# Each has its columns, its parameters, and the log posterior of their entries.
MODELS = {
    "input x; y ~ N(a + b·x, sd = s); prior a ~ Cauchy(0, 0.3); prior b ~ N(0, 1); prior s ~ HalfNormal(0.5)": (
        {"x": X, "y": Y},
        "a b s",
        lambda v: (
            normal(Y, v[0] + v[1] * X, v[2]).sum()
            + half_cauchy(abs(v[0]), 0, 0.3)
            + normal(v[1])
            + normal(v[2], 0, 0.5)
        ),
    ),
    "y ~ Poisson(r); prior r ~ Gamma(shape = 20, rate = 10)": (
        {"y": C},
        "r",
        lambda v: stats.poisson.logpmf(C, v[0]).sum() + stats.gamma.logpdf(v[0], 20, scale=0.1),
    ),
    "y : 0..1; y ~ Bernoulli(p); prior p ~ N(0.2, sd = 0.1)": (
        {"y": B * 1},
        "p",
        lambda v: stats.bernoulli.logpmf(B, v[0]).sum() + normal(v[0], 0.2, 0.1),
    ),
    "input x; y : 0..1; y ~ Bernoulli(logistic(b·x)); prior b ~ StudentT(3, 0, scale = 2.5)": (
        {"x": X, "y": (X > 0) * 1},
        "b",
        lambda v: special.log_expit(v[0] * abs(X)).sum() + stats.t.logpdf(v[0], 3, 0, 2.5),
    ),
    "input G : 0..5; y ~ N(b[G], v); prior b ~ N(mu, sd = tau); prior mu ~ N(0, 4); prior tau ~ HalfCauchy(1)": (
        {"G": G, "y": Y},
        "b v mu tau",
        lambda v: (
            normal(Y, v[G], v[6] ** 0.5).sum() + normal(v[:6], *v[7:]).sum() + normal(v[7], 0, 2) + half_cauchy(v[8])
        ),
    ),
    "input G : 0..5; y ~ Poisson(r[G]); prior r ~ Gamma(shape = 2, mean = m)": (
        {"G": G, "y": C},
        "r m",
        lambda v: stats.poisson.logpmf(C, v[G]).sum() + stats.gamma.logpdf(v[:6], 2, scale=v[6] / 2).sum(),
    ),
    "hidden K : 1..2; K ~ Cat([0.5, 0.5]); y ~ N(m[K], sd = s[K]); ordered m; prior s ~ LogNormal(0, sd = 0.2)": (
        {"y": TWO},
        "m s",
        lambda v: np.logaddexp(*normal(TWO[:, None], v[:2], v[2:]).T).sum() + stats.lognorm.logpdf(v[2:], 0.2).sum(),
    ),
    "hidden Z; Z[1] ~ N(0, 4); Z[t] ~ N(Z[t-1], sd = q); y[t] ~ N(Z[t], v); prior q ~ Gamma(shape = 5, rate = 9)": (
        {"y": Y},
        "q v",
        lambda v: gaussian(0, 4 + v[0] ** 2 * LAGS + v[1] * np.eye(48)) + stats.gamma.logpdf(v[0], 5, scale=1 / 9),
    ),
    "group g; input x; hidden u; u[g] ~ N(0, sd = tau); y ~ N(a + b·x + u[g], v); prior tau, b ~ Cauchy(0, 0.5)": (
        {"g": G, "x": X, "y": Y},
        "a b tau v",
        lambda v: (
            gaussian(v[0] + v[1] * X, v[2] ** 2 * SAME + v[3] * np.eye(48)) + half_cauchy(abs(v[1:3]), 0, 0.5).sum()
        ),
    ),
    "plate i : 1..2; y[i] ~ N(m[i], 1); prior m ~ N(mu, sd = 0.2)": (
        {"y[1]": X, "y[2]": Y},
        "m mu",
        lambda v: normal(PAIRS, v[:2]).sum() + normal(v[:2], v[2], 0.2).sum(),
    ),
}


def learned(text, columns):
    return bndsl.loads(text.replace("; ", "\n")).learn(columns)


def flat(values, names):
    return np.concatenate([np.ravel(values[name]) for name in names.split()])


@pytest.mark.parametrize("text", MODELS)
def test_the_mode_and_its_standard_errors(text):
    columns, names, density = MODELS[text]
    fit = learned(text, columns)
    found = flat(fit.model.parameters, names)
    best = optimize.minimize(
        lambda v: -density(v), found * 1.02, method="SLSQP", tol=1e-10, bounds=[sorted((x / 2, 2 * x)) for x in found]
    )
    assert_allclose(found, best.x, rtol=1e-3, atol=1e-4)
    steps = 1e-4 * np.eye(len(found))
    hessian = [
        [
            density(found + a + b) - density(found + a - b) - density(found - a + b) + density(found - a - b)
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.linalg.inv(-np.array(hessian) / 4e-8).diagonal())
    assert_allclose(flat(fit.standard_errors, names), errors, rtol=0.01)


def test_the_mode_under_lkj_is_that_of_the_correlation_and_the_standard_deviations():
    fit = learned("V : real[2]; V ~ N(0, S); prior S ~ LKJ(4); prior S ~ HalfNormal(0.5)", {"V": PAIRS})
    found = flat(fit.model.parameters, "S")
    assert_allclose(found, optimize.minimize(lambda v: -correlated(v), found * 1.02).x, rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "edge"),
    [
        ("input x; y ~ N(a + b·x, v); prior b ~ HalfNormal(1)", 0),
        ("input x; y ~ N(a + b·x, v); prior b ~ Uniform(-9, -3)", -3),
        ("input x; y ~ N(a + w·x, sd = b); prior b ~ Uniform(0, 1)", 1),
        ("input x; B : 0..1; B ~ Bernoulli(b); y ~ N(0, 1); prior b ~ Uniform(0.9, 1)", 0.9),
        ("group g; input x; hidden u; u[g] ~ N(0, sd = b); y ~ N(u[g], v); prior b ~ Uniform(0.1, 0.5)", 0.5),
    ],
)
def test_a_mode_on_the_edge_of_a_support_is_reached(text, edge):
    fit = learned(text, {"x": X, "y": Y, "g": G, "B": B * 1})
    assert fit.model.parameters["b"] == pytest.approx(edge, abs=1e-9) and np.isnan(fit.standard_errors["b"])


def test_an_ordered_mode_stops_just_short_of_both_ends():
    fit = learned("input G : 0..5; y ~ N(b[G], 1); ordered b; prior b ~ Uniform(-1, 4)", {"G": G, "y": Y})
    assert_allclose(fit.model.parameters["b"], (np.bincount(G, Y) / 8).clip(-1, 4), atol=1e-4)
    assert "edge" in fit.notes[0]


def test_a_local_mode_beside_a_funnel_is_noted_and_a_fitted_file_keeps_the_priors(tmp_path):
    fit = learned("input G; y ~ N(b[G], 1); prior b ~ N(0, sd = tau)", {"G": np.array([*"abcdef"])[G], "y": Y})
    fit.model.save(tmp_path / "fit.bn")
    assert "only local" in fit.notes[0]
    assert bndsl.load(tmp_path / "fit.bn").network.parameters["b"].general_prior.text == "N(0, sd = tau)"


def defaults(text, columns, with_fit=True):
    fit = learned(text, columns)
    unset = bndsl.loads(text.replace("; ", "\n")).program.parameters
    return effective_priors(fit.model.network, unset, fit.data.rows, fit.exact if with_fit else None)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_the_default_for_the_variance_of_effects_follows_the_units_of_the_data(unit):
    text = "group g; input x; hidden u : real[2]; u[g] ~ N(0, S); y ~ N(a + u[g].1 + u[g].2·x, v)"
    priors = defaults(text, {"g": G, "x": X / unit, "y": Y * unit})
    assert (priors["S"].family, priors["S"].power, priors["S"].eta, priors["v"].family) == (
        "StudentT",
        0.5,
        1,
        "InvGamma",
    )
    assert_allclose(priors["S"].arguments[2], unit * Y.std() * np.array([1, unit / X.std()]))


def test_a_variance_has_a_proper_default_at_zero_and_without_a_fit():
    text = "hidden Z; Z[1] ~ N(0, 4); Z[t] ~ N(Z[t-1], q); y[t] ~ N(Z[t], v)"
    columns = {"y": (-1.0) ** np.arange(20)}
    assert [prior.family for prior in defaults(text, columns).values()] == ["StudentT", "InvGamma"]
    assert_allclose([prior.arguments for prior in defaults(text, columns, False).values()], [[3, 0, 1]] * 2)


@pytest.mark.parametrize(
    "text",
    [
        "input G : 0..5; x ~ N(b[G], 4); prior b ~ N(mu, sd = tau); prior tau ~ HalfCauchy(1)",
        "input G : 0..5; x ~ N(b[G], 4); prior b ~ N(0, var = w)",
        "input G : 0..5; B : 0..1; B ~ Bernoulli(p[G]); prior p ~ Beta(mean = m, precision = k)",
        "zero ~ Poisson(r); prior r ~ Gamma(shape = 0.5, rate = 1)",
        "group g; input G : 0..5; hidden u; u[g] ~ N(0, 1); x ~ N(b[G] + u[g], 4); prior b ~ N(0, sd = tau)",
    ],
)
def test_a_posterior_with_no_mode_is_refused(text):
    with pytest.raises(bndsl.Error, match="no mode") as caught:
        learned(text, {"G": G, "g": np.arange(48) // 6, "x": X, "B": (X > 0) * 1, "zero": 0 * G})
    assert "`infer`" in caught.value.diagnostics[0].hint
