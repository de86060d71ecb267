"""Targets, forecasts, faults and descriptions."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from bndsl_compiler.exact.dynamic.series import (
    SeriesExpectation,
    describe_method,
    filter_series,
    forecast_series,
    series_logliks,
    smooth_series,
)
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import drawn, model, table, targets
from tests.compiler.exact.dynamic.test_against_unrolling import check_learning, weighted
from tests.compiler.exact.dynamic.zoo import MODELS

NAN = np.nan
DRIVEN = "input U; Y[1] ~ N(0, 1); Y[t] ~ N(Y[t-1] + U[t], 1)"
GATED = "D : 1..2; Y[1] ~ N(0, 1); Y[t] ~ N(Y[t-1], 1); D[t] ~ Cat(softmax(b + V·Y[t]))"


def test_components_tails_and_given_targets():
    network, parameters = model("input U; Y : real[2]; Y[t] ~ N([0, 1]·U[t], [[1, 0.5], [0.5, 1]])")
    asked = [Target("Y.2", "Y", 1), Target("tail", "Y", 1, Range.tail(">", 2)), *targets("U")]
    found = smooth_series(network, parameters, table(U=[1.0, 2.0], Y=[[2.0, NAN], [NAN, 3.0]]), asked).marginals
    assert_allclose([found["Y.2"].mean[0], found["Y.2"].cov[0, 0]], [[2, 3], [0.75, 0]])
    assert_allclose(found["tail"], [0.5, 1])
    assert_allclose([found["U"].mean[0], found["U"].cov[0, 0]], [[1, 2], [0, 0]])


@pytest.mark.parametrize("name", ["hmm-of-symbols", "switching-autoregression"])
def test_soft_evidence_of_ones_and_zeros_is_an_observation(name):
    network, parameters = model(MODELS[name])
    rows, states = drawn(network, parameters, [6], holes=0.3), np.array([-1, 0, -1, 1, 1, -1])
    weights = np.where(states < 0, 1.0, states == np.arange(network.variables["Z"].size)[:, None])
    soft = smooth_series(network, parameters, replace(rows, likelihoods={"Z": weights}), targets("Z"))
    hard = smooth_series(network, parameters, replace(rows, columns={**rows.columns, "Z": states}), targets("Z"))
    assert_allclose(soft.marginals["Z"], hard.marginals["Z"], atol=1e-14)
    assert_allclose(soft.logliks, hard.logliks, atol=1e-14)


@pytest.mark.parametrize(("horizon", "means"), [(1, [11]), (0, [11, 111])])
def test_a_forecast_takes_trailing_inputs(horizon, means):
    rows = table(U=[0.0, 0.0, 10.0, 100.0], Y=[0.0, 1.0, NAN, NAN])
    found = forecast_series(*model(DRIVEN), rows, targets("Y"), horizon)
    assert_allclose(found.marginals["Y"].mean[0], means)
    assert_allclose(found.logliks, [norm.logpdf(0), norm.logpdf(1), 0, 0])


def test_a_forecast_needs_only_the_inputs_that_it_reads():
    rows = table(U=[0.0, 5.0], Y=[0.0, 1.0])
    lagged = model(DRIVEN.replace("U[t]", "log(U[t-1] + 1)"))
    assert forecast_series(*lagged, rows, targets("Y"), 1).marginals["Y"].mean[0, 0] == pytest.approx(1 + np.log(6))
    with pytest.raises(Error, match="needs the input `U` at step 3"):
        forecast_series(*lagged, rows, targets("Y"), 2)


def test_without_inputs_a_forecast_starts_after_trailing_gaps():
    found = forecast_series(*model("Y[1] ~ N(0, 1); Y[t] ~ N(Y[t-1], 1)"), table(Y=[1.0, NAN]), targets("Y"), 1)
    assert found.marginals["Y"].cov.item() == pytest.approx(2)


def test_a_softmax_needs_its_parents_only_where_it_counts():
    network, parameters = model(GATED, b=[0, 0], V=[0, 1])
    logliks, _ = series_logliks(network, parameters, table(Y=[0.0, NAN, 0.0], D=[0, -1, 1]))
    assert_allclose(logliks, [norm.logpdf(0) - np.log(2), 0, norm.logpdf(0, 0, np.sqrt(2)) - np.log(2)], atol=1e-15)
    found = filter_series(network, parameters, table(Y=[0.0, NAN, 0.0], D=[0, 1, 1]), ())
    assert found.approximate.startswith("Laplace")
    assert_allclose(found.logliks.sum(), logliks.sum() - np.log(2), atol=0.01)  # the gap is symmetric about 0


@pytest.mark.parametrize("name", ["hmm", "level", "switching-level"])
def test_regularize_acts_in_the_e_step(name):
    variance = {"hmm": "S", "level": "r", "switching-level": "q"}[name]
    network, parameters = model(f"{MODELS[name]}; regularize {variance}, weight = 0.5")
    check_learning(network, parameters, weighted(network, parameters, 0.2))


def test_a_sequence_of_weight_zero_may_be_impossible():
    network, parameters = model("Z : 1..2; Z[1] ~ Cat([1, 0]); Z[t] ~ Cat(A[Z[t-1]])", A=[[0.25, 0.75], [0.5, 0.5]])
    rows = replace(table([0, 2, 4], Z=[1, 1, 0, 1]), weights=np.array([0.0, 0, 2, 2]))
    assert SeriesExpectation(network, rows)(parameters).objective == pytest.approx(2 * np.log(0.75))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MODELS["factorial"], "Forward-backward over 6 states; time is linear"),
        (MODELS["seasons"], "A Kalman filter on 3 numbers; time is linear"),
        (MODELS["switching-autoregression"], "Forward-backward over 2 states"),
        (MODELS["switching-level"], "otherwise approximate (GPB2)"),
        (MODELS["autoregression"], "Each step is solved alone"),
        ("hidden Y;" + GATED, "Laplace's method"),
    ],
)
def test_description(text, words):
    assert words in describe_method(*model(text))


def test_a_far_observation_leaves_other_evidence_its_digits():
    text = MODELS["hmm-of-symbols"] + "; Y[t] ~ N(mu[Z[t]], 1); mu = 0"
    network, parameters = model(text)
    rows = drawn(network, parameters, [5])
    far = smooth_series(
        network, parameters, replace(rows, columns={**rows.columns, "Y": np.full((1, 5), 1e9)}), targets("Z")
    )
    assert_allclose(far.marginals["Z"], smooth_series(network, parameters, rows, targets("Z")).marginals["Z"])
    assert_allclose(far.logliks, -5e17)


def test_chances_add_up_after_a_far_observation_in_a_switching_model():
    found = smooth_series(*model(MODELS["switching-level"]), table(Y=[0, 1e9, 0]), targets("Z"))
    assert_allclose(found.marginals["Z"].sum(axis=0), 1)


def test_a_long_lag():
    rows = table(Y=np.arange(500.0))
    found = forecast_series(*model("Y[1..100] ~ N(0, 1); Y[t] ~ N(0.5·Y[t-100], 1)"), rows, targets("Y"), 3)
    assert_allclose([found.marginals["Y"].mean[0], found.marginals["Y"].cov[0, 0]], [[200, 200.5, 201], [1, 1, 1]])
