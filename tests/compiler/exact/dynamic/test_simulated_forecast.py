"""Forecasts through lagged counts and links, against sums over the counts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bndsl_compiler.exact.dynamic.series import filter_series, forecast_series
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import model, table, targets

COUNTS = np.arange(80)
MOVES, LEVELS = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.5, 2.0])
REGIMES = f"""hidden Z : {{a, b}}; Z[1] ~ stationary; Z[t] ~ Cat({MOVES.tolist()}[Z[t-1]]); input Y[1]
Y[t] ~ Poisson(exp({LEVELS.tolist()}[Z[t]] - 0.1·Y[t-1] + [0, 0.3][t % 2])); W[t] ~ N(2·Y[t], 1)"""


def test_a_switching_count_autoregression_matches_the_sum_over_counts():
    (network, parameters), rows = model(REGIMES), table([0, 4, 5], Y=[1.0, 3, 6, 4, 9])
    many = Target("many", "Y", range=Range(low=3))
    found = forecast_series(network, parameters, rows, [*targets("Y", "Z", "W"), many], 3)
    filtered = filter_series(network, parameters, rows, targets("Z"))
    assert found.approximate == "simulation of the steps ahead" and found.error < 0.01
    assert_allclose(found.logliks, filtered.logliks, atol=1e-12)
    for sequence, (row, length) in enumerate([(3, 4), (4, 1)]):
        joint = np.outer(filtered.marginals["Z"][:, row], rows.columns["Y"][0, row] == COUNTS)
        for step in range(3):
            rates = np.exp(LEVELS[:, None] - 0.1 * COUNTS + 0.3 * ((length + step + 1) % 2))
            joint = np.einsum("zy,zs,syn->sn", joint, MOVES, stats.poisson.pmf(COUNTS, rates[..., None]))
            probs, at = joint.sum(axis=0), 3 * sequence + step
            mean, variance = probs @ COUNTS, probs @ COUNTS**2 - (probs @ COUNTS) ** 2
            for name, moments in (("Y", (mean, variance)), ("W", (2 * mean, 4 * variance + 1))):
                own = found.marginals[name]
                assert_allclose([own.mean[0, at], own.cov[0, 0, at]], moments, rtol=0.04)
            assert_allclose(found.marginals["Z"][:, at], joint.sum(axis=1), atol=0.01)
            assert_allclose(found.marginals["many"][at], probs[4:].sum(), atol=0.01)


def test_a_hidden_level_beside_a_lagged_count_allows_one_step():
    level = "hidden x; x[1] ~ N(0, 1); x[t] ~ N(x[t-1], 0.1)"
    arguments = *model(f"{level}; input Y[1]; Y[t] ~ Poisson(exp(x[t] - 0.1·Y[t-1]))"), table(Y=[1.0, 2]), targets("Y")
    assert forecast_series(*arguments, 1).approximate.startswith("Laplace")
    with pytest.raises(Error, match="give `horizon = 1`"):
        forecast_series(*arguments, 2)


def test_a_gate_on_a_lagged_gaussian_is_forecast_and_a_gap_in_it_is_refused():
    gate = "hidden Z; Z[1] ~ Bernoulli(0.5); Z[t] ~ Bernoulli(Phi(Y[t-1])); Y[t] ~ N([-1, 2][Z[t]], 1)"
    found = forecast_series(*model(gate), table(Y=[0.0]), targets("Z"), 2).marginals["Z"]
    assert_allclose(found[1], [0.5, stats.norm.cdf(np.array([-1, 2]) / 2**0.5).mean()], atol=0.01)
    with pytest.raises(Error, match=r"`Y`, which is not observed \(row 2\)"):
        forecast_series(*model(gate), table(Y=[0.0, np.nan, 1]), targets("Z"), 2)
