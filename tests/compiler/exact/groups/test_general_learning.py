"""Fits of grouped models, against SciPy's optimiser and a numerical Hessian of plain likelihoods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from bndsl_compiler.exact.groups.api import grouped_loglik
from bndsl_compiler.exact.learning.api import identify, learn, standard_errors
from bndsl_compiler.ir.results import Method
from bndsl_compiler.ir.steps import LearnOptions
from tests.compiler.exact.groups.test_general import program_of, rows_of

LEVELS, EACH = 60, 4
RNG = np.random.default_rng(0)
CLASSES, EFFECTS, TIMES = RNG.random((LEVELS, 1)) < 0.4, RNG.normal(size=(LEVELS, 1)), np.arange(1.0 * EACH)
NOISE, X = RNG.normal(size=(2, LEVELS, EACH))
GAPS = np.where(RNG.random((LEVELS, EACH)) < 0.2, np.nan, X)
MISSING = "hidden u; u[g] ~ N(0, tau); x ~ N(0, 1); y ~ N(a + b·x + u[g], v)"


def fitted(text, **columns):
    """Each column has a line for each level. The rows are shuffled."""
    order, program = np.random.default_rng(1).permutation(LEVELS * EACH), program_of(f"group g; {text}")
    columns = {name: np.broadcast_to(own, (LEVELS, EACH)).ravel()[order] for name, own in columns.items()}
    rows = rows_of({"g": order // EACH}, columns)
    return program.network, learn(program.network, program.parameters, rows, LearnOptions(), 0), rows


def raters():
    labels = (np.where(CLASSES, 0.8, -0.9) > NOISE) * 1

    def loglik(p, q):
        return np.log(stats.bernoulli.pmf(labels[..., None], q).prod(axis=1) @ [1 - p, p]).sum()

    return "hidden c : {no, yes}; l : {no, yes}; c[g] ~ Bernoulli(p); l ~ Bernoulli(q[c[g]])", {"l": labels}, loglik


def growth_mixture():
    y = 4 * CLASSES + EFFECTS + TIMES * CLASSES + NOISE

    def loglik(p, m, tau, b, v):
        each = [stats.multivariate_normal.pdf(y, m[k] + b[k] * TIMES, tau + v * np.eye(EACH)) for k in range(2)]
        return np.log((1 - p) * each[0] + p * each[1]).sum()

    text = "input x; hidden c : {no, yes}; hidden u; c[g] ~ Bernoulli(p); u[g] ~ N(m[c[g]], tau); "
    return f"{text}y ~ N(u[g] + b[c[g]]·x, v)", {"x": TIMES, "y": y}, loglik


def missing_covariate(y=2 + X + EFFECTS + NOISE):
    def loglik(tau, a, b, v):
        covs, gaps = tau + (v + b**2 * np.isnan(GAPS))[:, None] * np.eye(EACH), y - a - b * np.nan_to_num(GAPS)
        squares = np.sum(gaps * np.linalg.solve(covs, gaps[..., None])[..., 0])
        return np.nansum(stats.norm.logpdf(GAPS)) - (squares + np.linalg.slogdet(2 * np.pi * covs)[1].sum()) / 2

    return MISSING, {"x": GAPS, "y": y}, loglik


def expression():
    text, columns, loglik = missing_covariate()
    return text.replace("a + b·x", "exp(a) + b·x"), columns, lambda tau, a, b, v: loglik(tau, np.exp(a), b, v)


def beta_binomial():
    y = 1.0 * np.random.default_rng(2).binomial(3, special.expit(EFFECTS), (LEVELS, EACH))

    def loglik(a, b):
        levels = special.betaln(a + y.sum(axis=1), b + (3 - y).sum(axis=1)) - special.betaln(a, b)
        return levels.sum() + np.log(special.binom(3, y)).sum()

    return "hidden w; w[g] ~ Beta(a, b); y ~ Binomial(3, w[g])", {"y": y}, loglik


def of_vector(loglik, network, fit):
    """The log likelihood as a function of one vector, and the function that lays out parameters so."""
    names = [name for name, parameter in network.parameters.items() if parameter.any_free]
    ends = np.cumsum([np.size(fit.parameters[name]) for name in names])[:-1]

    def function(vector):
        return loglik(**{name: own.squeeze() for name, own in zip(names, np.split(vector, ends), strict=True)})

    return function, lambda values: np.concatenate([np.ravel(values[name]) for name in names])


@pytest.mark.filterwarnings("ignore:invalid value")  # SciPy tries a probability outside 0 to 1
@pytest.mark.parametrize("case", [raters, growth_mixture, missing_covariate, expression, beta_binomial])
def test_the_fit_and_its_standard_errors_are_those_of_the_likelihood(case):
    text, columns, loglik = case()
    network, fit, rows = fitted(text, **columns)
    function, flat = of_vector(loglik, network, fit)
    best = optimize.minimize(lambda vector: -function(vector), 0.99 * flat(fit.parameters), method="SLSQP", tol=1e-11)
    assert fit.converged
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-5)
    assert_allclose(flat(fit.parameters), best.x, atol=2e-3)
    assert (fit.error is None) == (not fit.approximate) == (case is not beta_binomial)

    steps = 1e-4 * np.eye(len(best.x))
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(i * j * function(best.x + i * one + j * other) for i, j in signs) for one in steps] for other in steps
    ]
    expected = np.sqrt(np.linalg.inv(-np.array(hessian) / 4e-8).diagonal())
    assert_allclose(flat(standard_errors(network, fit, rows).values), expected, rtol=5e-3)
    found = identify(network, fit.parameters, rows)
    assert (found.count, found.unidentified) == (len(best.x), ())


def test_a_maximum_at_no_variance_is_reached_and_can_be_left_again():
    text, columns, loglik = missing_covariate(X + NOISE - 0.8 * NOISE.mean(axis=1, keepdims=True))
    network, fit, _ = fitted(text, **columns)
    assert fit.parameters["tau"] == 0
    assert fit.loglik == pytest.approx(loglik(**{name: fit.parameters[name] for name in ("tau", "a", "b", "v")}))
    assert "`tau` at 0" in fit.notes[0]
    _, other, rows = fitted(text, **missing_covariate()[1])
    assert learn(network, fit.parameters, rows, LearnOptions(), 0).loglik == pytest.approx(other.loglik)


def test_a_regularized_fit_maximises_the_penalised_likelihood():
    y = NOISE * np.where(CLASSES, 0.3, 1.5)
    text = "hidden c : 1..2; c[g] ~ Cat([0.5, 0.5]); y ~ N(0, v[c[g]]); regularize v, weight = 0.2"

    def cost(v):
        return -special.logsumexp((stats.norm.logpdf(y[..., None], 0, v**0.5) - 0.1 / v).sum(axis=1), axis=1).sum()

    expected = optimize.minimize(cost, [0.3, 2], method="Nelder-Mead", tol=1e-9).x
    assert_allclose(fitted(text, y=y)[1].parameters["v"], expected, rtol=1e-3)


def test_an_observed_group_variable_counts_once_for_each_level():
    network, fit, rows = fitted("c : 1..2; c[g] ~ Cat(p); l : 1..2; l ~ Cat(T[c[g]])", c=CLASSES * 1, l=(X > 0) * 1)
    share = CLASSES.mean()
    assert fit.method is Method.CLOSED_FORM
    assert_allclose(fit.parameters["p"], [1 - share, share])
    assert_allclose(standard_errors(network, fit, rows).values["p"], (share * (1 - share) / LEVELS) ** 0.5)


def test_two_ratings_of_each_item_do_not_identify_two_classes():
    text, columns, _ = raters()
    network, fit, rows = fitted(text, l=np.where(TIMES < 2, columns["l"], -1))
    found = identify(network, fit.parameters, rows)
    assert (found.count, set(found.unidentified)) == (2, {"p", "q"})


def test_a_fit_by_laplaces_method_is_the_maximum_of_that_approximation():
    program = program_of("group g, h; hidden u, w; u[g] ~ N(0, 1); w[h] ~ N(0, 1); y ~ N(u[g], exp(a + w[h]))")
    rows = rows_of({"g": np.arange(24) % 6, "h": np.arange(24) % 4}, {"y": 3 * NOISE[:6].ravel()})
    fit = learn(program.network, program.parameters, rows, LearnOptions(), 0)
    best = optimize.minimize_scalar(
        lambda a: -grouped_loglik(program.network, {**fit.parameters, "a": np.array(a)}, rows).loglik, (1, 3), tol=1e-4
    )
    assert (fit.loglik, fit.approximate) == (pytest.approx(-best.fun, abs=1e-3), "Laplace's method")
