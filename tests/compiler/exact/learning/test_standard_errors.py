"""Standard errors, against statsmodels and against numerical Hessians of likelihoods that are written out here."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, stats
from statsmodels.tools.numdiff import approx_hess3

import bndsl
from bndsl_compiler.exact.learning.api import standard_errors
from bndsl_compiler.exact.learning.derivatives import standard_errors as module


def fitted(text, columns, **options):
    """Return the estimates and their `StandardErrors`."""
    fit = bndsl.loads(text).learn(columns, **options)
    return fit.exact.parameters, standard_errors(fit.model.network, fit.exact, fit.data.source, fit.unidentified)


def flat(values, names):
    return np.concatenate([np.ravel(values[name]) for name in names.split()])


def numerical(loglik, estimate):
    return np.sqrt(np.diag(np.linalg.inv(-approx_hess3(estimate, loglik, epsilon=2e-4))))


def with_holes(values, share, rng):
    return np.where(rng.random(len(values)) < share, np.nan, values)


@pytest.mark.parametrize(
    ("shift", "x_unit", "y_unit", "rtol"),
    [
        pytest.param(0, 1, 1, 1e-7, id="plain"),
        pytest.param(0, 1e9, 1e-8, 1e-7, id="extreme-units"),
        pytest.param(30, 1, 1, 1e-7, id="collinear"),
        pytest.param(2000, 1, 1, 1e-5, id="a-square-of-years"),
    ],
)
def test_regression(shift, x_unit, y_unit, rtol):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 3, 50)
    x, y = (z + shift) * x_unit, (z + rng.normal(size=50)) * y_unit
    values, errors = fitted("input x\ny ~ N(a + b·x + c·x^2, v)", {"x": x, "y": y})
    inverse = np.linalg.inv(np.linalg.qr(np.vander(x / x_unit, 3, increasing=True), mode="r"))
    expected = np.sqrt(values["v"] * (inverse**2).sum(axis=1)) / x_unit ** np.arange(3)
    assert_allclose(flat(errors.values, "a b c v"), [*expected, values["v"] * np.sqrt(2 / 50)], rtol=rtol)


def test_the_delta_method_across_independent_estimates():
    y, z = np.random.default_rng(10).normal(2, 1, (2, 40))
    values, errors = fitted(
        "y ~ N(m, v)\nz ~ N(n, w)\nsize := m/sqrt(v)\ngap := m - n\ntotal := y + z", {"y": y, "z": z, "total": y + z}
    )
    expected = np.sqrt([(1 + values["size"] ** 2 / 2) / 40, (y.var() + z.var()) / 40])
    assert_allclose(flat(errors.values, "size gap"), expected, rtol=1e-7)


def test_additive_poisson_with_anchors():
    rng = np.random.default_rng(1)
    g, x = rng.integers(3, size=90), rng.normal(500, 20, 90)
    y = rng.poisson(np.exp(1 + 0.3 * g))
    _, errors = fitted(
        "input x\ninput G : {u, v, w}\ny ~ Poisson(exp(a + b[G] + c·x))",
        {"G": np.array(list("uvw"))[g], "x": x, "y": y},
    )
    reference = sm.GLM(y, np.column_stack([x**0, g == 1, g == 2, x]), sm.families.Poisson()).fit(tol=1e-14)
    assert_allclose(flat(errors.values, "a b c"), np.insert(reference.bse, 1, np.nan), rtol=1e-7)


def test_probit_and_negative_binomial_use_the_observed_information():
    rng = np.random.default_rng(9)
    x = rng.normal(size=150)
    columns = {"x": x, "y": rng.negative_binomial(2, 2 / (2 + np.exp(1 + x))), "z": 1 * (x > rng.normal(size=150))}
    text = "input x\ny ~ NegBinomial(mean = exp(a + b·x), shape = k)\nz ~ Bernoulli(Phi(c + d·x))\nalpha := 1/k"
    values, errors = fitted(text, columns)
    counts = sm.NegativeBinomial(columns["y"], sm.add_constant(x)).fit(flat(values, "a b alpha"), "newton", disp=False)
    probit = sm.Probit(columns["z"], sm.add_constant(x)).fit(disp=False)
    assert_allclose(flat(errors.values, "a b alpha c d"), [*counts.bse, *probit.bse], rtol=1e-6)


def test_tables_with_empty_cells_and_rows():
    columns = {"A": list("aaaaabbb"), "B": list("xxxyyzzz")}
    _, errors = fitted("A : {a, b, c}\nB : {x, y, z}\nA ~ Cat(p)\nB ~ Cat(T[A])", columns)
    nan, first, second = np.nan, np.sqrt(15 / 64 / 8), np.sqrt(0.24 / 5)
    assert_allclose(errors.values["p"], [first, first, nan])
    assert_allclose(errors.values["T"], [[second, second, nan], [nan] * 3, [nan] * 3])
    draws = errors.draws(2000, np.random.default_rng(0))
    assert_allclose(np.std([draw["p"][0] for draw in draws]), first, rtol=0.1)


@pytest.mark.parametrize("constraint", ["", "tied S", "diag S", "spherical S"])
def test_covariances_by_group(constraint):
    rng = np.random.default_rng(2)
    y, g = rng.normal(size=(60, 2)) @ [[1, 0.6], [0, 50]], np.arange(60) % 3 == 0
    columns = {"G": np.where(g, "b", "a"), "Y.1": y[:, 0], "Y.2": y[:, 1]}
    values, errors = fitted(f"input G : {{a, b}}\nY : real[2]\nY ~ N(m[G], S[G])\n{constraint}", columns)
    cov, counts = values["S"], np.array([40, 20])
    variances = cov.diagonal(axis1=1, axis2=2)
    assert_allclose(errors.values["m"], np.sqrt(variances / counts[:, None]), rtol=1e-7)
    counts = {"tied S": np.array([60, 60]), "spherical S": 2 * counts}.get(constraint, counts)
    expected = np.sqrt((cov**2 + variances[:, None] * variances[..., None]) / counts[:, None, None])
    assert_allclose(errors.values["S"], np.where(cov == 0, np.nan, expected), rtol=1e-7)


def test_weighted_mixture_with_a_prior():
    rng = np.random.default_rng(3)
    y, n = rng.normal(size=120) + 3 * (rng.random(120) < 0.4), rng.integers(1, 4, 120)
    text = "hidden Z : {a, b}\nZ ~ Cat(p)\ny ~ N(m[Z], sd = s[Z])\nprior m ~ N(0, 2)"
    values, errors = fitted(text, {"y": np.repeat(y, n)}, tolerance=1e-14)

    def objective(x):
        densities = stats.norm.pdf(y[:, None], x[1:3], x[3:]) @ [1 - x[0], x[0]]
        return n @ np.log(densities) - x[1:3] @ x[1:3] / 4

    expected = numerical(objective, flat(values, "p m s")[1:])
    assert_allclose(flat(errors.values, "p m s"), [expected[0], *expected], rtol=1e-5)


def test_missing_parents_beside_a_complete_node():
    rng = np.random.default_rng(4)
    x = rng.normal(size=80)
    y, x, z = x + rng.normal(size=80), with_holes(x, 0.4, rng), rng.normal(size=80)
    values, errors = fitted("x ~ N(m, u)\ny ~ N(a + b·x, v)\nz ~ N(c, w)", {"x": x, "y": y, "z": z}, tolerance=1e-14)

    def loglik(p):
        m, u, a, b, v, c, w = p
        joint = stats.norm.logpdf(x, m, u**0.5) + stats.norm.logpdf(y, a + b * x, v**0.5)
        alone = stats.norm.logpdf(y, a + b * m, (v + b * b * u) ** 0.5)
        return np.where(np.isnan(x), alone, joint).sum() + stats.norm.logpdf(z, c, w**0.5).sum()

    names = "m u a b v c w"
    assert_allclose(flat(errors.values, names), numerical(loglik, flat(values, names)), rtol=1e-5)


def test_moving_average_without_noise():
    shocks = np.random.default_rng(5).normal(size=61)
    y = 2 + shocks[1:] + 0.5 * shocks[:-1]
    text = "hidden e\ne[t] ~ N(0, v)\ny[1] ~ N(m + e[1], 0)\ny[t] ~ N(m + e[t] + w·e[t-1], 0)"
    values, errors = fitted(text, {"y": y})

    def loglik(p):
        factor = np.eye(60) + p[1] * np.eye(60, k=-1)
        return stats.multivariate_normal.logpdf(y - p[0], cov=p[2] * factor @ factor.T)

    assert_allclose(flat(errors.values, "m w v"), numerical(loglik, flat(values, "m w v")), rtol=1e-5)


def test_a_variance_on_the_boundary_is_held():
    y = np.cumsum(np.convolve(np.random.default_rng(6).normal(size=61), [1, 0.5], "valid"))
    text = "hidden x\nx[1] ~ N(0, 100)\nx[t] ~ N(d + x[t-1], q)\ny[t] ~ N(x[t], r)"
    values, errors = fitted(text, {"y": y})
    expected = [np.sqrt(values["q"] / 59), values["q"] * np.sqrt(2 / 59), np.nan]
    assert_allclose(flat(errors.values, "d q r"), expected, rtol=1e-4)


@pytest.mark.parametrize("prior", ["", "prior m ~ N(0, 1e6)"], ids=["scoring", "em"])
def test_only_what_is_identified_has_a_standard_error(prior):
    y = np.random.default_rng(7).normal(3, 2, 50)
    _, errors = fitted(f"hidden x\nx ~ N(0, 1)\ny ~ N(m + w·x, v)\n{prior}", {"y": y})
    assert_allclose(flat(errors.values, "m w v"), [y.std() / np.sqrt(50), np.nan, np.nan], rtol=1e-4)


def test_reasons_for_having_none(monkeypatch):
    y = np.random.default_rng(8).normal(size=40)
    mixture = "hidden Z : {a, b}\nZ ~ Cat(p)\ny ~ N(m[Z], 1)"
    assert "did not converge" in fitted(mixture, {"y": y}, iterations=2)[1].reason
    monkeypatch.setattr(module, "_BUDGET", 0)
    errors = fitted("y ~ N(m, v)", {"y": y})[1]
    assert "too long" in errors.reason
    assert np.isnan(errors.values["v"])


@pytest.mark.parametrize("predictor", ["mu[Z]", "a + mu[Z]"])
def test_the_log_odds_of_a_state_without_events_have_no_standard_error(predictor):
    rng = np.random.default_rng(0)
    state = rng.random(300) < 0.5
    columns = {"x": rng.normal(3.0 * state), "y": ((state & (rng.random(300) < 0.6)) * 1)}
    columns["y"][columns["x"] < 2] = 0
    text = f"hidden Z : 1..2\nZ ~ Cat(p)\nx ~ N(m[Z], 1)\ny : 0..1\ny ~ Bernoulli(logistic({predictor}))"
    _, errors = fitted(text, columns)
    assert np.isnan(errors.values["mu"]).tolist() == [True, predictor != "mu[Z]"]
    assert np.isfinite(errors.values["m"]).all()


def test_a_censored_covariate_links_its_own_line_to_the_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1, 60)
    y, low = rng.random(60) < stats.logistic.cdf(x - 1), x < 0.5
    text = "input low : 0..1\nx ~ N(m, v) censored below if low = 1\ny ~ Bernoulli(logistic(a + b·x))"
    values, errors = fitted(text, {"x": np.maximum(x, 0.5), "low": 1 * low, "y": 1 * y})

    def loglik(theta):
        def joint(x, y):
            return stats.norm.pdf(x, theta[0], theta[1] ** 0.5) * stats.logistic.cdf(
                (2 * y - 1) * (theta[2] + theta[3] * x)
            )

        tails = integrate.fixed_quad(joint, -9, 0.5, args=(y[low, None],), n=100)[0]
        return np.log(joint(x[~low], y[~low])).sum() + np.log(tails).sum()

    assert_allclose(flat(errors.values, "m v a b"), numerical(loglik, flat(values, "m v a b")), rtol=1e-3)
