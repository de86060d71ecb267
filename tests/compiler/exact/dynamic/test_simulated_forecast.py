"""Forecasts through lagged counts and links, against sums over the counts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bndsl_compiler.exact.dynamic.series import filter_series, forecast_series, score_series, smooth_series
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


def forward(values, readings):
    """Yield the filtered joint of `Z` and `Y` in `REGIMES` at each step. `V` reads `Z` alone."""
    joint = np.outer([0.75, 0.25], values[0] == COUNTS)
    for step, (value, reading) in enumerate(zip(values, readings, strict=True), 1):
        if step > 1:
            rates = np.exp(LEVELS[:, None] - 0.1 * COUNTS + 0.3 * (step % 2))
            joint = np.einsum("zy,zs,syn->sn", joint, MOVES, stats.poisson.pmf(COUNTS, rates[..., None]))
        joint = joint * (np.isnan(value) | (value == COUNTS))
        joint = joint * (1 if np.isnan(reading) else stats.norm.pdf(reading, [[0], [2]]))
        yield (joint := joint / joint.sum())


def assert_matches(found, joints):
    probs = np.sum(joints, axis=1)
    mean = probs @ COUNTS
    assert_allclose(found.marginals["Z"].T, np.sum(joints, axis=2), atol=0.015)
    assert_allclose(found.marginals["Y"].mean[0], mean, rtol=0.02)
    assert_allclose(found.marginals["Y"].cov[0, 0], probs @ COUNTS**2 - mean**2, rtol=0.04, atol=1e-9)


GAP = np.nan
ENDINGS = [[1, 3, 6, GAP], [2, 0, 1, 5, 9], [4, GAP, GAP, GAP], [7]]


@pytest.mark.parametrize("reading", [GAP, 2.5], ids=["empty-rows", "another-column-goes-on"])
def test_a_forecast_simulates_the_missing_values_that_nothing_observed_depends_on(reading):
    arguments = model(f"{REGIMES}; V[t] ~ N([0, 2][Z[t]], 1)")
    readings = [[GAP, 0.3, GAP, reading], [GAP] * 5, [1.0, GAP, reading, GAP], [GAP]]
    rows = table([0, 4, 9, 13, 14], Y=np.concatenate(ENDINGS), V=np.concatenate(readings))
    found = forecast_series(*arguments, rows, targets("Y", "Z"), 2)
    joints = [[*forward([*y, GAP, GAP], [*v, GAP, GAP])][-2:] for y, v in zip(ENDINGS, readings, strict=True)]
    assert_matches(found, np.concatenate(joints))
    assert_allclose(found.logliks, score_series(*arguments, rows).logliks, atol=1e-12)


def test_filtering_and_smoothing_take_the_last_empty_rows_as_steps_ahead():
    arguments = *model(REGIMES), table([0, 4, 9, 13, 14], Y=np.concatenate(ENDINGS)), targets("Y", "Z")
    filtered, smoothed = filter_series(*arguments), smooth_series(*arguments)
    assert_matches(filtered, [joint for y in ENDINGS for joint in forward(y, [GAP] * len(y))])
    assert_allclose(smoothed.marginals["Y"].mean, filtered.marginals["Y"].mean)
    shorter = smooth_series(*model(REGIMES), table(Y=[1.0, 3, 6]), targets("Z"))
    assert_allclose(smoothed.marginals["Z"][:, :3], shorter.marginals["Z"])
