"""Learning, scoring and predicting from rows that need integration, against likelihoods written out on grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, log_expit, logsumexp

import bndsl
from bndsl_compiler.exact.quadrature.methods import LAPLACE, QUADRATURE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
STATES = np.array(["no", "yes"])


def holes(values, share, rng):
    return np.where(rng.random(len(values)) < share, np.nan, values)


def words(values):
    return [None if np.isnan(value) else STATES[int(value)] for value in values]


def log_bernoulli(y, logit):
    return np.where(np.isnan(y), 0.0, log_expit((2 * y - 1) * logit))


def nodes(cells, mean, variance, z=Z):
    """A Gaussian's values at the nodes, which are its cell where it has one, and the log density of that cell."""
    values = np.where(np.isnan(cells), mean + np.sqrt(variance) * z, cells)
    return values, np.where(np.isnan(cells), 0.0, stats.norm.logpdf(cells, mean, np.sqrt(variance)))


def missing_covariate(rng, count=150):
    age = rng.normal(size=count)
    x = 1 + 0.5 * age + rng.normal(size=count)
    y, x, weights = 1.0 * (rng.random(count) < expit(x - age - 1)), holes(x, 0.4, rng), rng.integers(0, 3, count)

    def loglik(m, w, v, a, b, c):
        values, logs = nodes(x[:, None], m + w * age[:, None], v)
        return weights @ logsumexp(logs + log_bernoulli(y[:, None], a + b * age[:, None] + c * values), 1, WEIGHTS)

    text = "input age\nY : {no, yes}\nX ~ N(m + w·age, v)\nY ~ Bernoulli(logistic(a + b·age + c·X))"
    return text, {"age": age, "X": x, "Y": words(y), "n": weights}, loglik


def several_covariates(rng, count=80):
    g = 1.0 * (rng.random(count) < 0.4)
    u = g + rng.normal(size=count)
    x = 0.5 * u + rng.normal(size=count)
    y = holes(1.0 * (rng.random(count) < expit(u - x + g)), 0.1, rng)
    g, u, x = (holes(values, 0.25, rng) for values in (g, u, x))

    def loglik(p, m, v, w, s, a, b, c):
        state = np.arange(2)[:, None, None, None]
        first, logs = nodes(u[:, None, None], m[state], v, Z[:, None])
        second, more = nodes(x[:, None, None], w * first, s)
        logs = logs + more + log_bernoulli(y[:, None, None], a[state] + b * first + c * second)
        allowed = np.isnan(g[:, None, None]) | (g[:, None, None] == state)
        return logsumexp(logs, (0, 2, 3), allowed * np.array([1 - p, p])[state] * np.outer(WEIGHTS, WEIGHTS)).sum()

    text = (
        "G, Y : {no, yes}\nG ~ Bernoulli(p)\nU ~ N(m[G], v)\nX ~ N(w·U, s)\nY ~ Bernoulli(logistic(a[G] + b·U + c·X))"
    )
    return text, {"G": words(g), "U": u, "X": x, "Y": words(y)}, loglik


def item_response(rng, count=400):
    y = 1.0 * (
        rng.random((4, count)) < expit([[0], [1], [-1], [0.5]] + [[1], [1.5], [0.8], [1]] * rng.normal(size=count))
    )
    y = np.array([holes(item, 0.1, rng) for item in y])

    def loglik(a0, b0, a1, b1, a2, b2, a3, b3):
        logits = np.array([a0, a1, a2, a3])[:, None, None] + np.array([b0, b1, b2, b3])[:, None, None] * Z
        return logsumexp(log_bernoulli(y[..., None], logits).sum(axis=0), 1, WEIGHTS).sum()

    lines = "".join(f"Y{i} : {{no, yes}}\nY{i} ~ Bernoulli(logistic(a{i} + b{i}·F))\n" for i in range(4))
    return "hidden F\nF ~ N(0, 1)\n" + lines, {f"Y{i}": words(item) for i, item in enumerate(y)}, loglik


def poisson_lognormal_mixture(rng, count=300):
    y = rng.poisson(np.exp(3 * (rng.random(count) < 0.4) + 0.4 * rng.normal(size=count)))
    x = np.linspace(-5, 7, 601)

    def loglik(p, m, v):
        prior = np.array([1 - p, p]) @ stats.norm.pdf(x, m[:, None], np.sqrt(v)) * 0.02
        return np.log(stats.poisson.pmf(y[:, None], np.exp(x)) @ prior).sum()

    return "hidden S : {no, yes}\nhidden X\nS ~ Bernoulli(p)\nX ~ N(m[S], v)\nY ~ Poisson(exp(X))", {"Y": y}, loglik


def missing_count(rng, count=100):
    k = rng.poisson(3, count)
    y, k, every = 1 + 0.5 * k + rng.normal(size=count), holes(k, 0.3, rng), np.arange(50)

    def loglik(r, a, b, v):
        logs = stats.poisson.logpmf(every, r) + stats.norm.logpdf(y[:, None], a + b * every, np.sqrt(v))
        return logsumexp(logs, 1, np.isnan(k[:, None]) | (k[:, None] == every)).sum()

    return "K ~ Poisson(r)\nY ~ N(a + b·K, v)", {"K": k, "Y": y}, loglik


def skewed_covariate(rng, count=80):
    x = rng.gamma(3, 1 / 3, count)
    y, x, every = rng.poisson(np.exp(x))[:, None], holes(x, 0.25, rng)[:, None], np.exp(np.linspace(-9, 2, 551))

    def loglik(k, m, a, b):
        values = np.where(np.isnan(x), every, x)
        logs = stats.gamma.logpdf(values, k, scale=m / k) + stats.poisson.logpmf(y, np.exp(a + b * values))
        return logsumexp(logs, 1, np.where(np.isnan(x), 0.02 * every, 1 / len(every))).sum()

    return "X ~ Gamma(shape = k, mean = m)\nY ~ Poisson(exp(a + b·X))", {"X": x[:, 0], "Y": y[:, 0]}, loglik


def gamma_frailty(rng, count=50):
    x = rng.normal(size=count)
    y = rng.poisson(rng.gamma(1.5, 1 / 1.5, count) * np.exp(1 + 0.5 * x))

    def loglik(k, a, b):
        return stats.nbinom.logpmf(y, k, k / (k + np.exp(a + b * x))).sum()

    return "input x\nhidden G\nG ~ Gamma(shape = k, mean = 1)\nY ~ Poisson(G·exp(a + b·x))", {"x": x, "Y": y}, loglik


def censored_covariate(rng, count=100):
    x = rng.normal(size=count)
    y, low = 1 + x + rng.normal(size=count), x < -0.5

    def loglik(m, v, a, b, s):
        total = s + b**2 * v
        whole = stats.norm.logpdf(x, m, np.sqrt(v)) + stats.norm.logpdf(y, a + b * x, np.sqrt(s))
        below = stats.norm.logcdf(-0.5, m + b * v * (y - a - b * m) / total, np.sqrt(v * s / total))
        return np.where(low, below + stats.norm.logpdf(y, a + b * m, np.sqrt(total)), whole).sum()

    text = "input C : {no, yes}\nX ~ N(m, v) censored below if C = yes\nY ~ N(a + b·X, s)"
    return text, {"C": STATES[1 * low], "X": np.maximum(x, -0.5), "Y": y}, loglik


@pytest.mark.parametrize(
    "problem",
    [
        missing_covariate,
        several_covariates,
        item_response,
        poisson_lognormal_mixture,
        missing_count,
        skewed_covariate,
        gamma_frailty,
        censored_covariate,
    ],
)
def test_fit_is_the_maximum_of_the_integrated_likelihood(problem):
    text, table, loglik = problem(np.random.default_rng(1))
    options = {"weight": "n"} if "n" in table else {}
    fit = bndsl.loads(text).learn(table, restarts=1, **options)
    values = {name: np.array(fit.exact.parameters[name]) for name in fit.model.parameters}
    assert (fit.exact.approximate, fit.exact.converged) == (QUADRATURE, True)
    score = fit.model.score(table, **options)
    assert_allclose([fit.loglik, score.loglik], loglik(**values), atol=1e-5, rtol=0)
    assert (score.approximate, score.error_estimate < 1e-4) == (QUADRATURE, True)
    for name, value in values.items():
        for step in 1e-4 * np.eye(value.size).reshape(-1, *value.shape):
            ahead, behind = (loglik(**values | {name: value + sign * step}) for sign in (1, -1))
            assert abs(ahead - behind) / 2e-4 < 0.02, name


def test_five_hidden_gaussians_are_learned_by_importance_sampling():
    rng, x = np.random.default_rng(0), np.linspace(-6, 6, 121)
    counts = rng.poisson(np.exp(1 + 0.7 * rng.normal(size=20) + 0.5 * rng.normal(size=(5, 20))))

    def loglik(m, v):
        given_level = stats.poisson.pmf(counts[..., None], np.exp(x)) @ stats.norm.pdf(x[:, None], x, 0.5) * 0.1
        return np.log(given_level.prod(axis=0) @ stats.norm.pdf(x, m, np.sqrt(v)) * 0.1).sum()

    lines = "".join(f"hidden X{i}\nX{i} ~ N(F, 0.25)\nY{i} ~ Poisson(exp(X{i}))\n" for i in range(5))
    fit = bndsl.loads("hidden F\nF ~ N(m, v)\n" + lines).learn({f"Y{i}": y for i, y in enumerate(counts)}, restarts=1)
    m, v = (float(fit.exact.parameters[name]) for name in "mv")
    assert (fit.exact.approximate, fit.exact.converged) == (LAPLACE, True)
    assert_allclose(fit.loglik, loglik(m, v), atol=0.1)
    assert all(loglik(m + dm, v + dv) < loglik(m, v) for dm, dv in [(0.01, 0), (-0.01, 0), (0, 0.01), (0, -0.01)])


CHAIN = "Y : {no, yes}\nK ~ Poisson(2)\nX ~ N(0.3·K, 1)\nY ~ Bernoulli(logistic(X))\nV ~ Poisson(exp(0.5·X))"


def test_predict_fills_each_row_and_says_which_are_integrated():
    table = {
        "K": [1, 1, None, None],
        "X": [0.5, None, None, 2],
        "Y": [None, "yes", "no", "no"],
        "V": [None, 3, None, 0],
    }
    found = bndsl.loads(CHAIN).predict(table)
    k, x = np.arange(30)[:, None], np.linspace(-9, 14, 461)
    prior = stats.poisson.pmf(k, 2) * stats.norm.pdf(x, 0.3 * k) * 0.05
    second, third = prior * (k == 1) * expit(x) * stats.poisson.pmf(3, np.exp(x / 2)), prior * expit(-x)
    assert_allclose(found["loglik"][1:3], np.log([second.sum(), third.sum()]), atol=1e-7)
    assert_allclose(found["X.mean"][1:3], [(one * x).sum() / one.sum() for one in (second, third)], atol=1e-7)
    assert_allclose(
        [found["K.mean"][2], found["V.mean"][2]], [(third * f).sum() / third.sum() for f in (k, np.exp(x / 2))]
    )
    assert list(found["approximate"]) == [None, *[QUADRATURE] * 3]
    tail = bndsl.loads(CHAIN).predict(table, "V > 1")
    assert_allclose(tail["V > 1"][2], (third * stats.poisson.sf(1, np.exp(x / 2))).sum() / third.sum(), atol=1e-7)


def test_regularized_variance_is_penalised_in_the_integrated_rows_too():
    text, table, loglik = missing_covariate(np.random.default_rng(1), 80)
    fit = bndsl.loads(text + "\nregularize v, weight = 0.5").learn(table, weight="n")
    values = {name: float(fit.exact.parameters[name]) for name in fit.model.parameters}
    slope = (loglik(**values | {"v": values["v"] + 1e-4}) - loglik(**values | {"v": values["v"] - 1e-4})) / 2e-4
    assert_allclose(slope, -table["n"].sum() * 0.25 / values["v"] ** 2, rtol=1e-3)


def test_missing_binomial_count_is_summed_up_to_its_trials():
    model, k = bndsl.loads("hidden K\nK ~ Binomial(60, 0.05)\nY ~ N(K, 0.25)"), np.arange(61)
    logs = stats.binom.logpmf(k, 60, 0.05) + stats.norm.logpdf([[2], [70]], k, 0.5)
    assert_allclose(model.score({"Y": [2, 70]}).loglik, logsumexp(logs, axis=1).sum())


def test_number_of_trials_is_at_least_the_count():
    model = bndsl.loads("hidden N\nN ~ Poisson(2)\nK ~ Binomial(N, 0.3)")
    assert_allclose(model.score({"K": [0, 3, 40]}).loglik, stats.poisson.logpmf([0, 3, 40], 0.6).sum())


def test_partitions_give_the_fit_of_the_whole_table():
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    text, table, _ = missing_covariate(np.random.default_rng(0), 60)
    frame = pd.DataFrame(table).sort_values("X", ignore_index=True)  # so that one partition needs no integration
    whole, split = (bndsl.loads(text).learn(data) for data in (frame, dd.from_pandas(frame, npartitions=3)))
    assert_allclose(split.loglik, whole.loglik, atol=1e-6)
    methods = whole.model.predict(dd.from_pandas(frame, npartitions=3)).compute()["approximate"]
    assert list(methods.notna()) == list(frame["X"].isna())


def test_overflowing_link_is_the_problem_of_its_row_alone():
    found = bndsl.loads("input x\nY ~ Poisson(exp(b·x))\nb = 1").predict({"x": [0, 1e4, 1]}, "Y")
    assert_allclose(found["Y.mean"], [1, np.nan, np.e])
    assert [problem and "overflows" in problem for problem in found["problem"]] == [None, True, None]


def test_censored_target_has_no_rmse():
    model = bndsl.loads("input C : {no, yes}\nT ~ Exponential(mean = 2) censored if C = yes")
    score = model.score({"T": [1, 3], "C": ["no", "yes"]}, "T")
    assert (score.rmse, score.loglik) == (None, pytest.approx(-np.log(2) - 2))
    assert "no RMSE" in " ".join(str(score).split())


def test_cross_validation_names_the_method():
    text, table, _ = missing_covariate(np.random.default_rng(0), 60)
    score = bndsl.loads(text).score(table, "Y", folds=2)
    assert (score.approximate, score.accuracy > 0.5) == (QUADRATURE, True)
