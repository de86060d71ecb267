"""Learning with expressions and `ordered`, against statsmodels and SciPy's optimisers on plain likelihoods."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit
from statsmodels.tools.numdiff import approx_hess3

import bndsl
from bndsl_compiler.exact.learning.api import standard_errors

RNG = np.random.default_rng(0)
X, NOISE, UNIFORM = RNG.uniform(0.05, 1.2, 60), RNG.normal(size=60), RNG.random(60)
GROUP = np.arange(60) % 2
CURVE = 2 * X / (0.2 + X) + 0.1 * NOISE
EVENTS = 1 - np.exp(-1.5 * X) > UNIFORM
COUNTS = stats.poisson.ppf(UNIFORM, 20 * X / (0.2 + X))


def learned(text, columns, **options):
    return bndsl.loads(text.replace("; ", "\n")).learn(columns, **options)


def errors_of(fit):
    return standard_errors(fit.model.network, fit.exact, fit.data.source, fit.unidentified).values


def flat(values, names):
    return np.concatenate([np.ravel(values[name]) for name in names.split()])


def normal(y, mean, variance):
    return stats.norm.logpdf(y, mean, np.sqrt(variance)).sum()


def assert_is_the_maximum(fit, names, objective, start):
    """The fit is where a simplex search from the true values ends, and has the errors of a numerical Hessian."""
    best = minimize(lambda p: -objective(*p), start, method="Nelder-Mead", options={"xatol": 1e-7, "maxfev": 4000})
    estimate = flat(fit.exact.parameters, names)
    assert fit.converged
    assert objective(*estimate) > -best.fun - 1e-8
    assert_allclose(estimate, best.x, rtol=1e-4)
    hessian = approx_hess3(estimate, lambda p: objective(*p), epsilon=2e-4 * np.abs(estimate))
    assert_allclose(flat(errors_of(fit), names), np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-4)


MODELS = {
    "michaelis-menten": (
        "input x; y ~ N(top·x/(half + x), v)",
        CURVE,
        "top half v",
        lambda top, half, v: normal(CURVE, top * X / (half + X), v),
        [2, 0.2, 0.01],
    ),
    "decay-with-a-prior-and-a-clamp": (
        "input x; y ~ N(c + a·exp(-k·x), v); c = 2; clamp c; prior k ~ N(2, 0.1)",
        CURVE,
        "a k v",
        lambda a, k, v: normal(CURVE, 2 + a * np.exp(-k * X), v) + normal(k, 2, 0.1),
        [-2, 2, 0.01],
    ),
    "meta-analysis": (
        "input x; y ~ N(m, tau2 + x^2)",
        1 + NOISE,
        "m tau2",
        lambda m, tau2: normal(1 + NOISE, m, tau2 + X**2),
        [1, 0.5],
    ),
    "variance-under-a-link": (
        "input x; y ~ N(m, exp(a + b·x))",
        1 + NOISE * X,
        "m a b",
        lambda m, a, b: normal(1 + NOISE * X, m, np.exp(a + b * X)),
        [1, -3, 3],
    ),
    "failures": (
        "input x; y ~ Bernoulli(1 - exp(-lam·x))",
        1 * EVENTS,
        "lam",
        lambda lam: stats.bernoulli.logpmf(EVENTS, 1 - np.exp(-lam * X)).sum(),
        [1.5],
    ),
    "saturating-counts": (
        "input x; y ~ Poisson(top·x/(half + x))",
        COUNTS,
        "top half",
        lambda top, half: stats.poisson.logpmf(COUNTS, top * X / (half + X)).sum(),
        [20, 0.2],
    ),
    "median-dose": (
        "input x; y ~ Bernoulli(logistic((x - median)/spread))",
        1 * EVENTS,
        "median spread",
        lambda median, spread: stats.bernoulli.logpmf(EVENTS, expit((X - median) / spread)).sum(),
        [0.5, 0.4],
    ),
    "derived-shape-and-mean": (
        "k := 1/cv^2; m := exp(a); y ~ Gamma(shape = k, mean = m); cv = 1",
        CURVE,
        "cv a",
        lambda cv, a: stats.gamma.logpdf(CURVE, cv**-2, scale=np.exp(a) * cv**2).sum(),
        [0.3, 0.3],
    ),
}


@pytest.mark.parametrize(("text", "y", "names", "objective", "start"), MODELS.values(), ids=MODELS)
def test_the_maximum_and_its_errors(text, y, names, objective, start):
    assert_is_the_maximum(learned(text, {"x": X, "y": y}), names, objective, start)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-7, 1e9), (1e6, 1e-5)])
def test_units_only_rescale_the_fit(x_unit, y_unit):
    text, units = MODELS["michaelis-menten"][0], [y_unit, x_unit, y_unit**2]
    plain, scaled = learned(text, {"x": X, "y": CURVE}), learned(text, {"x": X * x_unit, "y": CURVE * y_unit})
    assert_allclose(flat(scaled.parameters, "top half v"), flat(plain.parameters, "top half v") * units, rtol=1e-6)
    assert_allclose(flat(errors_of(scaled), "top half v"), flat(errors_of(plain), "top half v") * units, rtol=1e-6)


def test_many_coefficients_beside_an_expression_with_weights():
    columns = {"x": X, "G": np.arange(60) % 8, "y": NOISE * X, "n": 1 + GROUP}
    fit = learned("input x, G; y ~ N(m[G], exp(a + b·x))", columns, weight="n")

    def loglik(p):
        return columns["n"] @ stats.norm.logpdf(columns["y"], p[columns["G"]], np.exp((p[8] + p[9] * X) / 2))

    estimate = flat(fit.parameters, "m a b")
    assert fit.loglik == pytest.approx(-minimize(lambda p: -loglik(p), np.zeros(10)).fun, abs=1e-7)
    expected = np.sqrt(np.diag(np.linalg.inv(-approx_hess3(estimate, loglik, epsilon=1e-4))))
    assert_allclose(flat(errors_of(fit), "m a b"), expected, rtol=1e-5)


def test_a_mixture_of_curves_is_labelled_by_its_means():
    y = np.exp(-X * (1 + 4 * GROUP)) + 0.02 * NOISE
    fit = learned("input x; hidden Z : {low, high}; Z ~ Bernoulli(p); y ~ N(exp(-k[Z]·x), v)", {"x": X, "y": y})

    def loglik(p, first, second, v):
        return np.log(stats.norm.pdf(y[:, None], np.exp(-np.outer(X, [first, second])), v**0.5) @ [1 - p, p]).sum()

    assert_is_the_maximum(fit, "p k v", loglik, [0.5, 5, 1, 4e-4])


def test_a_hidden_series_with_uneven_steps():
    y = np.cumsum(NOISE[:30] * X[:30]) + UNIFORM[:30]
    text = "input dt; hidden x; x[1] ~ N(0, 1); x[t] ~ N(exp(-k·dt[t])·x[t-1], q·dt[t]); y[t] ~ N(x[t], 0.1)"

    def loglik(k, q):
        factor = np.linalg.inv(np.eye(30) - np.diag(np.exp(-k * X[1:30]), -1)) * np.sqrt([1, *(q * X[1:30])])
        return stats.multivariate_normal.logpdf(y, cov=factor @ factor.T + 0.1 * np.eye(30))

    assert_is_the_maximum(learned(text, {"dt": X[:30], "y": y}), "k q", loglik, [0.2, 1])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_hamiltons_switching_autoregression():
    from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp

    lags = " + ".join(f"p{lag}·(Y[t-{lag}] - mu[S[t-{lag}]])" for lag in range(1, 5))
    chain = "hidden S : {low, high}; S[1] ~ stationary; S[t] ~ Cat(T[S[t-1]])"
    fit = learned(f"{chain}; input Y[1..4]; Y[t] ~ N(mu[S[t]] + {lags}, v)", {"Y": np.array(rgnp)})
    reference = sm.tsa.MarkovAutoregression(rgnp, k_regimes=2, order=4, switching_ar=False)
    estimate, errors = (
        np.append(own["T"][:, 0], flat(own, "mu v p1 p2 p3 p4")) for own in (fit.exact.parameters, errors_of(fit))
    )
    assert fit.loglik == pytest.approx(-181.26339, abs=1e-5)  # Hamilton (1989)
    assert fit.loglik == pytest.approx(reference.loglike(estimate), abs=1e-9)
    assert_allclose(estimate[2:4], [-0.3588, 1.1635], atol=1e-4)
    assert_allclose(errors, reference.smooth(estimate, cov_type="approx").bse, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("Y[t] ~ N(mu + phi·(Y[t-1] - mu), v)", (1, 0, 0)),
        ("hidden e; e[t] ~ N(0, v); Y[t] ~ N(mu + phi·(Y[t-1] - mu) + e[t] + w·e[t-1], 0)", (1, 0, 1)),
    ],
    ids=["ar", "arma"],
)
def test_a_stationary_start(text, order):
    y = 1000 + sm.tsa.arma_generate_sample([1, -0.7], [1, 0.4], 60, distrvs=lambda size: NOISE)
    fit, reference = learned(f"Y[1] ~ stationary; {text}", {"Y": y}), sm.tsa.ARIMA(y, order=order).fit()
    assert fit.loglik == pytest.approx(reference.llf, abs=1e-5)
    assert_allclose(flat(fit.parameters, "mu phi w v" if order[2] else "mu phi v"), reference.params, rtol=2e-3)


def test_given_steps_keep_fisher_scoring():
    y = np.where(np.arange(60) == 30, np.nan, np.cumsum(NOISE))
    text = "input Y[1]; Y[t] ~ N(c[t % 2] + phi·Y[t-1], v)"
    scored, plain = learned(text, {"Y": y}), learned(text, {"Y": y}, tolerance=0, iterations=40)
    assert scored.method == "Fisher scoring"
    assert scored.loglik == pytest.approx(plain.loglik, abs=1e-7)


def test_a_product_is_identified_though_its_factors_are_not():
    fit = learned("input x; a = 1; b = -1; y ~ N(c + a·b·x, v); ab := a·b", {"x": X, "y": CURVE})
    reference = sm.OLS(CURVE, sm.add_constant(X)).fit()
    assert set(fit.unidentified) == {"a", "b"}
    assert_allclose(flat(fit.exact.parameters, "c ab"), reference.params, rtol=1e-6)
    assert_allclose(flat(errors_of(fit), "c ab a b"), [*reference.bse * np.sqrt(58 / 60), np.nan, np.nan], rtol=1e-5)


def test_a_maximum_at_zero():
    fit = learned("input x; y ~ N(m, tau2 + x^2)", {"x": X, "y": 0.5 * X * NOISE})
    assert fit.parameters["tau2"] < 1e-10
    assert any("`tau2` at 0" in note for note in fit.exact.notes)
    assert_allclose(flat(errors_of(fit), "m tau2"), [(X**-2).sum() ** -0.5, np.nan], rtol=1e-5)


def test_a_regularized_variance():
    fit = learned("input x; y ~ N(exp(-k·x), v); regularize v, weight = 0.01", {"x": X, "y": np.exp(-X)})
    assert_allclose(flat(fit.parameters, "k v"), [1, 0.01], rtol=1e-6)


def test_a_maximum_at_the_edge_of_a_derived_probability():
    y = np.where(GROUP, 1, EVENTS)
    fit = learned(
        "input G : 0..1; q := p + d; y | G = 0 ~ Bernoulli(p); y | G = 1 ~ Bernoulli(q)", {"G": GROUP, "y": y}
    )
    assert fit.converged
    assert_allclose(flat(fit.exact.parameters, "p q"), [y[::2].mean(), 1], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "y", "words"),
    [
        ("input x; y : 0..1; y ~ Bernoulli(1 - exp(-lam·x))", np.ones(60, dtype=int), "`lam` would grow without bound"),
        ("v := -1 - exp(a); y ~ N(m, v)", NOISE, "no values of `a`"),
        ("input x; y ~ N(exp(-k·x), v)", np.exp(-X), "`v` collapsed"),
        ("low := m - 1; high := m + 1; y ~ Uniform(low, high)", UNIFORM, "bound of a `Uniform`"),
    ],
)
def test_what_has_no_maximum_is_an_error(text, y, words):
    with pytest.raises(bndsl.Error, match=words):
        learned(text, {"x": X, "y": y})


@pytest.mark.parametrize(
    ("probability", "y", "names"),
    [
        ("1 - exp(-exp(a + b·x))", X > 0.6, "`a` and `b`"),
        ("1 - exp(-exp(a + b·x + c·z))", EVENTS | (GROUP == 0), "`a` and `c`"),
        ("logistic(b·(x - m))", X > 0.6, "`b`"),
    ],
    ids=["complete", "one-group", "threshold"],
)
def test_separation_is_an_error_under_any_link(probability, y, names):
    with pytest.raises(bndsl.Error, match=f"{names} would grow without bound"):
        learned(f"input x, z; y : 0..1; y ~ Bernoulli({probability})", {"x": X, "z": GROUP * 1.0, "y": y * 1})


def test_probabilities_that_the_order_ties_have_the_error_of_their_pool():
    fit = learned("input G : 0..1; y : 0..1; y ~ Bernoulli(p[G]); ordered p", {"G": GROUP, "y": (GROUP < X) * 1})
    share = np.mean(GROUP < X)
    assert_allclose(fit.parameters["p"], share, rtol=1e-5)
    assert_allclose(fit.standard_errors["p"], [np.sqrt(share * (1 - share) / 60), np.nan], rtol=1e-4)


def test_ordered_means_are_an_isotonic_regression():
    level = np.arange(60) % 5
    y = np.array([0, 2, 1, 3, 2.5])[level] + 0.2 * NOISE
    fit = learned("input G : 0..4; y ~ N(mu[G], v); ordered mu", {"G": level, "y": y})
    assert_allclose(fit.parameters["mu"], isotonic_regression(np.bincount(level, y) / 12).x, atol=1e-6)
    assert np.isnan(errors_of(fit)["mu"]).tolist() == [False, False, True, False, True]


def test_an_unseen_state_stays_in_order():
    fit = learned("input G : 0..2; y ~ N(mu[G], v); ordered mu", {"G": GROUP, "y": 5 * GROUP + NOISE})
    assert_allclose(fit.parameters["mu"][:2], np.bincount(GROUP, 5 * GROUP + NOISE) / 30, atol=1e-6)
    assert fit.parameters["mu"][2] >= fit.parameters["mu"][1]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("extra", ["", "; p = [0.4, 0.6]"], ids=["exchangeable", "told-apart-by-a-start"])
def test_ordered_renames_the_states(extra, seed):
    y, text = 10 * GROUP + NOISE * (2 - 1.5 * GROUP), "hidden Z : {a, b}; Z ~ Cat(p); y ~ N(mu[Z], v[Z])"
    plain, ordered = learned(text, {"y": y}), learned(f"{text}; ordered v{extra}", {"y": y}, seed=seed)
    assert_allclose(ordered.parameters["mu"], plain.parameters["mu"][::-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("line", "y", "name", "rising"),
    [
        ("Exponential(rate = r[Z])", -np.log(UNIFORM) * 100.0**GROUP, "r", False),
        ("Binomial(20, q[Z])", stats.binom.ppf(UNIFORM, 20, 0.2 + 0.6 * GROUP), "q", True),
        ("LogNormal(m[Z], sd = s)", np.exp(NOISE + 8 * GROUP), "m", True),
        ("N(m[Z], v); m[Z] := 10 - r[Z]^3", NOISE + 8 * GROUP, "r", False),
    ],
)
def test_states_go_by_their_childs_mean(line, y, name, rising):
    for seed in range(2):
        fit = learned(f"hidden Z : {{a, b}}; Z ~ Cat(p); y ~ {line}", {"y": y}, seed=seed)
        assert (np.diff(fit.parameters[name])[0] > 0) == rising


@pytest.mark.parametrize("sign", [1, -1])
def test_cuts_absorb_the_renaming_of_states(sign):
    columns = {"w": NOISE + 8 * sign * GROUP, "y": np.digitize(2 * GROUP + stats.logistic.ppf(UNIFORM), [0, 2])}
    text = "hidden Z : {a, b}; Z ~ Cat(p); y : 0..2; w ~ N(m[Z], v); y ~ Ordinal(f[Z], cuts)"
    for seed in range(2):
        fit = learned(text, columns, seed=seed)
        assert np.diff(fit.parameters["m"])[0] > 0
        assert np.sign(fit.parameters["f"]).tolist() == [0, sign]


def test_the_sign_of_a_factor_changes_with_that_of_its_offsets():
    columns = {"y": 1 + NOISE + UNIFORM, "z": 3 - NOISE + X}
    fit = learned("hidden u; u ~ N(0, 1); y ~ N(b·(u - d), v); z ~ N(m + c·u, v); b = -1", columns, restarts=1)
    assert fit.parameters["b"] < 0  # a given value tells the signs apart
    for seed in range(2):
        fit = learned("hidden u; u ~ N(0, 1); z ~ N(m + c·u, v); y ~ N(b·(u - d), v)", columns, seed=seed)
        assert fit.parameters["c"] > 0 > fit.parameters["b"]
        assert -fit.parameters["b"] * fit.parameters["d"] == pytest.approx(columns["y"].mean())


def test_a_collapsed_shape_gets_the_hint_of_its_own_family():
    x = np.arange(1.0, 30)
    with pytest.raises(bndsl.Error, match=r"its `Gamma` shrinks(?s:.*)`clamp k`"):
        learned("input x; y ~ Gamma(shape = k, mean = exp(a)·x/(exp(h) + x))", {"x": x, "y": 2 * x / (3 + x)})
