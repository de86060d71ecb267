"""Direct searches that end where a shape has run off, or where a hidden state is degenerate."""

import numpy as np
import pytest
from scipy import stats

from bndsl_compiler.exact.learning.api import identify
from bndsl_compiler.exact.learning.degenerate.diagnostics import _rows
from tests.compiler.exact.learning.fitting import fitted, program_of, rows_of

CHAIN = "hidden Z : 1..2; Z[1] ~ stationary; Z[t] ~ Cat(A[Z[t-1]])"
COUNTS = f"{CHAIN}; y[t] ~ NegBinomial(mean = m[Z[t]], shape = k[Z[t]])"
STATES = np.repeat([0, 1] * 4, 12)


@pytest.mark.parametrize("start", ["", "; k = [1e18, 1e18]"])
@pytest.mark.parametrize("seed", range(2))
def test_counts_without_overdispersion(seed, start):
    y = 1.0 * np.random.default_rng(seed).binomial(np.where(STATES, 80, 6), 0.5)
    fit = fitted(COUNTS + start, {"y": y}, seed=seed)
    np.testing.assert_allclose(fit.parameters["k"], 1e8)
    np.testing.assert_allclose(np.sort(fit.parameters["m"]), [y[state == STATES].mean() for state in (0, 1)], rtol=1e-4)
    assert any("a Poisson distribution fits as well" in note for note in fit.notes)


@pytest.mark.parametrize("seed", range(2))
def test_light_tails(seed):
    x, noise = np.random.default_rng(seed).uniform(-1, 1, (2, 100))
    y = np.exp(x) + noise
    fit = fitted("input x; y ~ StudentT(df, a·exp(b·x), scale = s)", {"x": x, "y": y}, seed=seed)
    residuals = y - fit.parameters["a"] * np.exp(fit.parameters["b"] * x)
    assert fit.parameters["df"] == pytest.approx(1e8)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(residuals, 0, np.sqrt(np.mean(residuals**2))).sum())
    assert any("a Gaussian distribution fits as well" in note for note in fit.notes)


@pytest.mark.parametrize("seed", range(3))
def test_a_state_of_zeros_is_no_collinearity(seed):
    y = 1.0 * STATES * np.random.default_rng(0).binomial(40, 0.5, len(STATES))
    fit = fitted(COUNTS, {"y": y}, seed=seed)
    assert np.isclose(fit.parameters["m"], y[STATES == 1].mean(), rtol=1e-4).any()


def test_a_state_that_is_never_entered_is_not_counted():
    text = f"{CHAIN}; y[t] | Z[t] = 1 ~ Poisson(0); y[t] | otherwise ~ Poisson(m[Z[t]])"
    columns = {"y": 1.0 + np.random.default_rng(0).poisson(9, 50)}
    fit = fitted(text, columns)
    # They are the rate, and the probability of leaving state 2, which is on the boundary.
    assert identify(program_of(text).network, fit.parameters, rows_of(columns)).count == 2


@pytest.mark.parametrize(("count", "text"), [(1227.2293685, "1,227 rows"), (2.4999, "2.5 rows"), (1.00001, "1 row")])
def test_fractional_counts_are_rounded(count, text):
    assert _rows(count) == text
