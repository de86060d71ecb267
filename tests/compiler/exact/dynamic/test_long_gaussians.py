"""Long series with a Gaussian interface, against statsmodels, closed forms and exact arithmetic."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from bndsl_compiler.exact.dynamic import kalman
from bndsl_compiler.exact.dynamic.series import filter_series, series_logliks, smooth_series
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import drawn, model, table, targets

TEXT = "hidden X : real[3]; Y : real[2]; X[1] ~ N(m, P); X[t] ~ N(c + A·X[t-1], Q); Y[t] ~ N(b + C·X[t], R)"
USUAL = {
    "m": [1, 2, 3],
    "P": 4 * np.eye(3),
    "c": [0.1, 0, -0.2],
    "A": [[1, 1, 0], [0, 0.9, 0], [0, 0.2, -0.5]],
    "Q": [[0.3, 0.1, 0], [0.1, 0.2, 0], [0, 0, 0.5]],
    "b": [5, -5],
    "C": [[1, 0, 0], [0, 1, 1]],
    "R": [[1, 0.3], [0.3, 0.5]],
}
HAZARDS = {
    "usual": {},
    "no-observation-noise": {"R": np.zeros((2, 2))},
    "tiny-observation-noise": {"R": 1e-10 * np.eye(2)},
    "exact-position-of-a-smooth-path": {"R": np.diag([0, 1]), "Q": np.diag([0, 0.2, 0.5])},
    "constant-that-is-never-forgotten": {"A": np.diag([0.5, 0.9, 1]), "Q": np.diag([1, 1, 0]), "c": [1, 0, 0]},
    "slow-drift": {"A": np.diag([1, 0.5, 1]), "Q": np.diag([1e-6, 1, 1e-5])},
}


def peer(parameters, rows):
    found = KalmanSmoother(*parameters["C"].shape, tolerance=0)
    found.bind(np.ascontiguousarray(rows.columns["Y"].T))
    names = "design", "obs_intercept", "obs_cov", "transition", "state_intercept", "state_cov"
    for name, key in zip(names, "CbRAcQ", strict=True):
        found[name] = parameters[key]
    found["selection"] = np.eye(len(parameters["m"]))
    found.initialize_known(parameters["m"], parameters["P"])
    return found.smooth()


@pytest.mark.parametrize("holes", [0.0, 0.1])
@pytest.mark.parametrize("name", HAZARDS)
def test_matches_statsmodels(name, holes):
    network, parameters = model(TEXT, **USUAL | HAZARDS[name])
    rows = drawn(network, parameters, [5003], holes=holes)
    expected = peer(parameters, rows)
    smoothed, filtered = (scan(network, parameters, rows, targets("X")) for scan in (smooth_series, filter_series))
    assert_allclose(smoothed.logliks, expected.llf_obs, atol=1e-7)
    assert_allclose(filtered.marginals["X"].mean, expected.filtered_state, atol=1e-7)
    assert_allclose(filtered.marginals["X"].cov, expected.filtered_state_cov, atol=1e-7)
    assert_allclose(smoothed.marginals["X"].mean, expected.smoothed_state, atol=1e-7)
    assert_allclose(smoothed.marginals["X"].cov, expected.smoothed_state_cov, atol=1e-7)
    assert np.linalg.eigvalsh(smoothed.marginals["X"].cov.T).min() >= -1e-15


@pytest.mark.parametrize(("size", "cells"), [(2, 3), (5, 2), (9, 4)])
def test_an_unstable_system_of_any_size_keeps_its_digits(size, cells):
    rng = np.random.default_rng(size)
    text = TEXT.replace("real[2]", f"real[{cells}]").replace("X : real[3]", f"X : real[{size}]")
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
    values = {"m": np.ones(size), "c": np.ones(size), "b": np.ones(cells), "C": rng.normal(size=(cells, size))}
    values |= {"P": np.eye(size), "Q": np.eye(size), "R": np.eye(cells) + 0.5}
    network, parameters = model(text, A=1.1 * turn, **values)
    rows = drawn(*model(text, A=0.5 * turn, **values), [2500], holes=0.1)
    found, expected = smooth_series(network, parameters, rows, targets("X")), peer(parameters, rows)
    assert_allclose(found.logliks, expected.llf_obs, atol=1e-9)
    assert_allclose(found.marginals["X"].mean, expected.smoothed_state, atol=1e-9)
    assert_allclose(found.marginals["X"].cov, expected.smoothed_state_cov, atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_random_systems_with_gaps_and_far_values(seed, monkeypatch):
    """Some forget their start quickly and some hardly at all; some series open with a long gap."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(kalman, "_OPERATIONS_PER_CALL", int(rng.choice([3e4, 1e6, 1e9])))
    values = {"A": np.triu(rng.uniform(0, 0.3, (3, 3)), 1) + np.diag(rng.choice([0.3, 0.97, 1], 3))}
    values |= {"C": rng.normal(size=(2, 3)), "Q": np.eye(3) * rng.choice([0.003, 0.05, 1])}
    network, parameters = model(TEXT, **USUAL | values | {"m": np.full(3, rng.choice([0, 1e5]))})
    rows = drawn(network, parameters, [9001], holes=rng.choice([0.02, 0.4]))
    rows.columns["Y"][:, : rng.choice([0, 100])] = np.nan
    found, expected = smooth_series(network, parameters, rows, targets("X")), peer(parameters, rows)
    rounding = 1e-7 + 1e-13 * np.abs(expected.smoothed_state).max()
    assert_allclose(found.logliks, expected.llf_obs, atol=10 * rounding)
    assert_allclose(found.marginals["X"].mean, expected.smoothed_state, atol=rounding)
    assert_allclose(found.marginals["X"].cov, expected.smoothed_state_cov, rtol=1e-5, atol=1e-7)


def test_learning_is_the_same_on_covariances_and_on_square_roots(monkeypatch):
    network, parameters = model(TEXT + "; m = 0; P = 4; clamp m, P", **USUAL)
    rows, fits = drawn(network, parameters, [3000], holes=0.1), []
    for failing in False, True:
        if failing:  # at the first step, after which the square-root form is kept to the end
            monkeypatch.setattr(kalman, "_LATEST_SWITCH", 0)
            monkeypatch.setattr(kalman.Run, "_covariance_filter", lambda run, *_: np.where(run.switches, -1, 0))
        fits.append(learn(network, parameters, rows, LearnOptions(1, tolerance=0), np.random.default_rng(0)))
    for name, value in fits[0].parameters.items():
        assert_allclose(value, fits[1].parameters[name], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("gap", [slice(0, 700), slice(300, 2300)], ids=["at-the-start", "in-the-middle"])
def test_a_gap_in_which_the_variance_grows_huge_costs_no_digits(gap):
    """At the end of a gap, a random walk's precision is the sum of those from the two sides."""
    network, parameters = model("hidden X; X[1] ~ N(0, 1e6); X[t] ~ N(X[t-1], 1e4); Y[t] ~ N(X[t], 1e-9)")
    cells = np.zeros(3000)
    cells[gap] = np.nan
    found = smooth_series(network, parameters, table([0, 3000, 6000], Y=np.tile(cells, 2)), targets("X"))
    before = 1e4 * (gap.stop - gap.start) + (1e-9 if gap.start else 1e6 - 1e4)
    expected = [1 / (1 / before + 1 / (1e4 + 1e-9)), 1e-9]
    assert_allclose(
        found.marginals["X"].cov[0, 0].reshape(2, -1)[:, gap.stop - 1 : gap.stop + 1], [expected] * 2, 1e-11
    )


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_change_nothing(unit):
    network, parameters = model(TEXT, **USUAL | HAZARDS["exact-position-of-a-smooth-path"])
    rows = drawn(network, parameters, [400], holes=0.2)
    powers = {"m": 1, "c": 1, "b": 1, "P": 2, "Q": 2, "R": 2}
    scaled = {name: value * unit ** powers.get(name, 0) for name, value in parameters.items()}
    found = smooth_series(network, scaled, replace(rows, columns={"Y": unit * rows.columns["Y"]}), targets("X"))
    expected = smooth_series(network, parameters, rows, targets("X"))
    assert_allclose(found.marginals["X"].mean / unit, expected.marginals["X"].mean, atol=1e-9)
    assert_allclose(found.marginals["X"].cov / unit**2, expected.marginals["X"].cov, atol=1e-9)


def test_a_diffuse_start_costs_no_digits():
    """A straight line with a prior of 1e12, whose covariance is a 2×2 inverse in exact fractions."""
    text = "hidden X : real[2]; X[1] ~ N(0, 1e12); X[t] ~ N([[1, 1], [0, 1]]·X[t-1], 0); Y[t] ~ N(X.1[t], 0.0625)"
    found = smooth_series(*model(text), table(Y=np.arange(3000.0)), targets("X")).marginals["X"]
    a, b, d = (16 * sum(t**power for t in range(3000)) + Fraction(power != 1, 10**12) for power in range(3))
    assert_allclose(found.cov[..., 0], (np.array([[d, -b], [-b, a]]) / (a * d - b * b)).astype(float), rtol=1e-8)
    assert_allclose(found.mean[0], np.arange(3000), atol=1e-8)


def test_a_moving_average_that_is_not_invertible_has_its_twins_likelihood():
    text = "hidden e, f; f ~ N(0, v); e[t] ~ N(0, v); Y[1] ~ N(e[1] + w·f, 0); Y[t] ~ N(e[t] + w·e[t-1], 0)"
    network, parameters = model(text, w=2, v=1)
    rows = drawn(network, parameters, [3000], holes=0.01)
    twin = series_logliks(*model(text, w=0.5, v=4), rows)[0]
    assert_allclose(series_logliks(network, parameters, rows)[0], twin, atol=1e-9)


def test_many_short_sequences_are_independent():
    network, parameters = model(TEXT, **USUAL)
    rows = drawn(network, parameters, np.random.default_rng(0).integers(1, 9, 2000), holes=0.1)
    found = smooth_series(network, parameters, rows, targets("X")).marginals["X"]
    for number in (0, 777, 1999):
        own = slice(*rows.bounds[number : number + 2])
        expected = peer(parameters, rows.take(own))
        assert_allclose(found.mean[:, own], expected.smoothed_state, atol=1e-10)
        assert_allclose(found.cov[..., own], expected.smoothed_state_cov, atol=1e-10)


def test_a_certain_observation_adds_nothing_or_is_impossible():
    network, parameters = model("hidden X; X[1] ~ N(0, 1); X[t] ~ N(X[t-1] + 0.1, 0); Y[t] ~ N(X[t], 0)")
    cells = np.arange(-50, 50) / 10
    assert_allclose(series_logliks(network, parameters, table(Y=cells))[0][1:], 0)
    cells[70] += 1e-6
    with pytest.raises(Error, match="row 71: error: this row is impossible"):
        series_logliks(network, parameters, table(Y=cells))
