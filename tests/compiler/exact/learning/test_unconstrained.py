"""Regressions under no constraint, held to statsmodels and to the general solver, which a flat prior calls in."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

from bndsl_compiler.exact.distributions.categorical import Logistic
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.learning.fitting import declared, fitted, mixed_columns

LOGISTIC = "B : 0..1; B ~ Cat(softmax(a + b·x + c·z))"


def columns_for(text):
    columns, rng = mixed_columns(300), np.random.default_rng(0)
    columns["B"] = (rng.logistic(size=300) < columns["x"] - 3 + 0.2 * columns["z"]).astype(int)
    columns["n"] = rng.poisson(columns["dt"] * np.exp(4 + 0.3 * columns["x"])).astype(float)
    words = set("".join(character if character.isalnum() else " " for character in text).split())
    return {name: column for name, column in columns.items() if name in words}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("y ~ N(c·z - 2·b·x + a, v)", id="scaled-terms-out-of-order"),
        pytest.param("Y ~ N(a[Q, R] + W[R, Q]·X, S[Q])", id="vectors-by-cell"),
        pytest.param("y ~ N(a + b·log(dt), dt·v); u | R = 1 ~ N(c, s); u | otherwise ~ N(d + e·y, s)", id="cases"),
        pytest.param(LOGISTIC, id="logistic"),
        pytest.param("C ~ Cat(softmax(a[R] + b[R]·x))", id="softmax-by-cell"),
        pytest.param("n ~ Poisson(dt·exp(a + b·x))", id="exposure"),
    ],
)
def test_a_flat_prior_changes_nothing(text):
    columns, weights = columns_for(text), np.random.default_rng(1).uniform(0.5, 2, 300)
    found, general = (fitted(declared(text + prior), columns, weights) for prior in ("", "; prior a ~ N(0, 1e14)"))
    assert found.loglik == pytest.approx(general.loglik, rel=1e-12)
    for name, value in general.parameters.items():
        assert_allclose(found.parameters[name], value, rtol=1e-7, atol=1e-9)


def test_a_logistic_regression_matches_statsmodels():
    columns = columns_for(LOGISTIC)
    fit = fitted(declared(LOGISTIC), columns)
    peer = sm.Logit(columns["B"], sm.add_constant(np.column_stack([columns["x"], columns["z"]]))).fit(disp=0)
    assert fit.loglik == pytest.approx(peer.llf, rel=1e-12)
    assert_allclose([fit.parameters[name].ravel() for name in "abc"], np.outer(peer.params, [0, 1]), rtol=1e-8)


@pytest.mark.parametrize("text", [LOGISTIC, "y ~ N(a + b·x + c·z, v)"])
def test_a_column_that_varies_only_by_rounding_is_collinear(text):
    columns = columns_for(text) | {"z": np.resize([0.3, 0.1 + 0.2, 0.3], 300)}
    with pytest.raises(Error, match="collinear"):
        fitted(declared(text), columns)


@pytest.mark.parametrize("y", [0.0, 0.3, 1.0])
def test_the_logistic_function_does_not_overflow(y):
    eta = np.array([[-1e4, -40, -1, 0, 2, 40, 705, 1e4]])
    logs, score, information, _ = Logistic().expansion(eta, np.full(eta.shape, y))
    assert_allclose(logs, y * log_expit(eta) + (1 - y) * log_expit(-eta), atol=1e-14)
    assert_allclose(score, y - expit(eta), atol=1e-15)
    assert_allclose(information, expit(eta) * expit(-eta), atol=1e-300)
