"""The NumPyro side's likelihood of series, against the static engine on the unrolled network."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpyro.infer import Predictive

import bndsl
from bndsl.verification.record import Status
from bndsl_compiler.sampling.executables import double_precision
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.loading import load_module
from bndsl_compiler.sampling.series import likelihood
from bndsl_compiler.sampling.series.subnetworks import plan_subnetworks
from bndsl_compiler.sampling.series.weights import Weights, survival_probs
from bndsl_compiler.sampling.source import numpyro_source
from bndsl_compiler.sampling.unchecked import Unchecked
from tests.compiler.exact.dynamic.support import drawn, model, sequences, table, unrolled_marginals
from tests.compiler.exact.dynamic.zoo import MODELS


def unrolled_loglik(network, parameters, rows):
    return sum(
        rows.weights[start] * unrolled_marginals(network, parameters, rows, [], start, steps, steps).log_evidence
        for start, steps in sequences(rows)
    )


@pytest.mark.parametrize(("name", "moved"), [("input-output", "V"), ("seasons", "q"), ("switching-level", "a")])
def test_value_and_derivative_match_the_unrolled_network(monkeypatch, name, moved):
    monkeypatch.setattr(likelihood, "CHUNK_CELLS", 1500)  # several chunks, the last of them not full
    network, parameters = model(MODELS[name])
    rows = replace(drawn(network, parameters, [4, 2, 5], holes=0.2), weights=np.repeat([2.0, 0.0, 0.5], [4, 2, 5]))
    direction = np.random.default_rng(0).normal(size=parameters[moved].shape)

    def along(step):
        return parameters | {moved: parameters[moved] + step * direction}

    found = Likelihood(network, parameters, rows).evaluate({})
    value, derivative = found.logliks.sum(), (found.gradients[moved][0] * direction).sum()
    below, here, above = (unrolled_loglik(network, along(step), rows) for step in (-1e-6, 0, 1e-6))
    assert value == pytest.approx(here, rel=1e-10)
    assert derivative == pytest.approx((above - below) / 2e-6, rel=1e-5)


def test_histories_grow_only_within_a_gap():
    network, parameters = model(MODELS["switching-autoregression"])
    cells = np.ones(50)
    assert plan_subnetworks(network, parameters, table(Y=cells))[0].histories == 1
    cells[[5, 20, 21, 22, 40, 41]] = np.nan
    assert plan_subnetworks(network, parameters, table(Y=cells))[0].histories == 2**3


@pytest.mark.parametrize(
    ("output", "merges"),
    [
        pytest.param("mu[S[t-1]] - w[S[t]]·e[t]", True, id="lagged-state-and-weights"),
        pytest.param("mu[S[t]] + e[t] + 0.5·e[t-1]", False, id="moving-average"),
    ],
)
def test_histories_merge_where_a_noiseless_output_determines_the_hidden_gaussian(output, merges):
    network, parameters = model(
        "hidden S : 1..2; hidden e; S[1] ~ Cat(p); S[t] ~ Cat(A[S[t-1]]); e[1..2] ~ N(0, 1);"
        f"e[t] ~ N(a·e[t-1] + b·e[t-2], v); Y[1] ~ N(e[1], 0); Y[t] ~ N({output}, 0)"
    )
    rows = replace(drawn(network, parameters, [8]), weights=np.ones(8))
    assert (plan_subnetworks(network, parameters, rows)[0].histories == 1) == merges
    rows.columns["Y"][0, 3] = np.nan
    found = Likelihood(network, parameters, rows).loglik(parameters)
    assert found == pytest.approx(unrolled_loglik(network, parameters, rows), rel=1e-9)


def test_every_possible_history_may_survive_and_the_heavy_ones_must():
    logs = np.array([0.0, -1, -5, -6, -7, -2000, -1e30])
    with double_precision():
        probs = np.asarray(survival_probs(Weights(logs, np.zeros(7, int)), 3))
    assert probs.sum() == pytest.approx(3)
    assert probs[:2].tolist() == [1, 1]
    assert probs[5] > 0 == probs[6]
    assert probs[2] / probs[3] == pytest.approx(np.e)


def test_a_long_switching_series_is_left_unchecked_with_a_reason():
    network, parameters = model(MODELS["switching-level"])
    with pytest.raises(Unchecked, match="histories are too many"):
        Likelihood(network, parameters, drawn(network, parameters, [100]))


def test_a_regularized_fit_with_gaps_is_a_maximum():
    rng = np.random.default_rng(0)
    cells = np.repeat([0.0, 4, 0, 4], 15) + rng.normal(size=60)
    cells[[3, 20, 21, 59]] = np.nan
    text = "hidden Z : 1..2\nZ[1] ~ Cat([0.5, 0.5])\nZ[t] ~ Cat(A[Z[t-1]])\nY[t] ~ N(mu[Z[t]], v[Z[t]])\n"
    verdict = bndsl.loads(text + "regularize v, weight = 0.5\nmu = [0, 3]").learn({"Y": cells}).verify(draws=20)
    assert verdict.status is Status.AGREE, verdict.reason
    assert verdict.json["point"]["gradient"] < 0.01


def test_the_printed_module_draws_series_by_itself():
    network, parameters = model(MODELS["level"], m=2, p=1, c=0, a=1, q=0.5, r=1)
    draws = Predictive(load_module(numpyro_source(network, parameters)).model, num_samples=4000)(jax.random.key(0))
    assert np.asarray(draws["Y"]).mean(axis=0) == pytest.approx(np.full(10, 2), abs=0.15)
    assert np.asarray(draws["Y"]).var(axis=0) == pytest.approx(2 + 0.5 * np.arange(10), rel=0.1)
