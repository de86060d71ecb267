"""Hidden Gaussians that noiseless outputs determine are exact at any length."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

from bndsl_compiler.exact.dynamic.series import describe_method, forecast_series, series_logliks
from bndsl_compiler.exact.learning.degenerate.identification import identify
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.ir.steps import LearnOptions
from tests.compiler.exact.dynamic.support import drawn, model, targets
from tests.compiler.exact.dynamic.test_against_unrolling import check_decoding, check_smoothing_and_filtering
from tests.compiler.exact.dynamic.zoo import SWITCH

FIRST_ORDER = "hidden e; e[1] ~ N(0, 2); e[t] ~ N(a·e[t-1], v);"
DETERMINED = {
    "first-order": FIRST_ORDER + "Y[t] ~ N(mu[Z[t]] + e[t], 0)",
    "switching-weights": "hidden e; e[1] ~ N(0, 2); e[2] ~ N(g·e[1], 1);"
    "e[t] ~ N(a[Z[t]]·e[t-1] + b·e[t-2], v[Z[t-1]]); Y[t] ~ N(mu[Z[t]] - 2·e[t], sd = 0)",
    "inputs-and-time": FIRST_ORDER + "input U; Y[t] ~ N(mu[Z[t]] + w·log(U[t]) + g[Z[t]]·t + e[t], 0)",
    "guards-and-steps": "hidden e; e[1] ~ N(0, 2); e[t] | Z[t] = 1 ~ N(a·e[t-1], v); e[t] | otherwise ~ N(c, u);"
    "Y[1..2] ~ N(e[t], 0); Y[t] | Z[t-1] = 2 ~ N(m + e[t] + w·Y[t-2], 0); Y[t] | otherwise ~ N(n - e[t], 0)",
    "vectors": "hidden e : real[2]; Y : real[2]; e[1..2] ~ N(0, 2); e[t] ~ N(B·e[t-1] + w·e[t-2].2, S);"
    "Y[t] ~ N(mu[Z[t]] + e[t], 0)",
    "a-second-output": FIRST_ORDER + "Y[t] ~ N(mu[Z[t]] + e[t], 0); W[1] ~ N(0, 1); W[t] ~ N(w·e[t] + u·e[t-1], r)",
    "the-mean-as-a-node": FIRST_ORDER + "hidden m; m[t] ~ N(mu[Z[t]], 0); Y[t] ~ N(m[t] + e[t], 0)",
    "lags-of-the-mean": "hidden m; m[t] ~ N(mu[Z[t]], 0); Y[1] ~ N(m[t], 2); Y[t] ~ N(m[t] + a·Y[t-1] - a·m[t-1], v)",
}
UNDETERMINED = {
    "a-moving-average": "hidden e; e[t] ~ N(0, v); Y[1] ~ N(e[t], 0); Y[t] ~ N(mu[Z[t]] + e[t] + w·e[t-1], 0)",
    "a-path-around-the-arc": FIRST_ORDER + "W[t] ~ N(e[t], r); Y[t] ~ N(mu[Z[t]] + W[t] + e[t], 0)",
}


@pytest.mark.parametrize("name", DETERMINED | UNDETERMINED)
def test_short_series_equal_the_unrolled_network(name):
    network, parameters = model(SWITCH + (DETERMINED | UNDETERMINED)[name])
    for holes in (0.0, 0.3):
        rows = drawn(network, parameters, [5, 1, 3], holes=holes)
        check_smoothing_and_filtering(network, parameters, rows)
    check_decoding(network, parameters, rows, ["Z"])


@pytest.mark.parametrize("name", DETERMINED)
def test_a_long_series_with_gaps_and_its_forecast_are_exact(name):
    network, parameters = model(SWITCH + DETERMINED[name].replace("input U", "").replace("w·log(U[t]) + ", ""))
    rows = drawn(network, parameters, [300], holes=0.02)
    assert not forecast_series(network, parameters, rows, targets("Y"), 20).approximate
    assert describe_method(network, parameters).startswith("Forward-backward")


@pytest.mark.filterwarnings("ignore")
def test_hamiltons_model_has_the_likelihood_and_the_maximum_of_statsmodels():
    """statsmodels conditions on the first rows, and starts the chain in its stationary distribution."""
    text = "hidden e; e[1..2] ~ N(0, 1e8); e[t] ~ N(a·e[t-1] + b·e[t-2], v); Y[t] ~ N(mu[Z[t]] + e[t], 0)"
    text += "; pi = [0.5, 0.5]; clamp pi"
    values = {"A": [[0.9, 0.1], [0.2, 0.8]], "mu": [-1, 2], "a": 0.5, "b": -0.3, "v": 0.6}
    rows = drawn(*model(SWITCH + text.replace("1e8", "1"), **values), [140])
    peer = MarkovAutoregression(rows.columns["Y"][0], 2, 2, switching_ar=False).fit([0.9, 0.2, -1, 2, 0.6, 0.5, -0.3])
    stay, back, *mu, v, a, b = peer.params
    stationary = np.array([back, 1 - stay]) / (back + 1 - stay)
    network, theirs = model(SWITCH + text, A=[[stay, 1 - stay], [back, 1 - back]], mu=mu, a=a, b=b, v=v)
    loglik = series_logliks(network, theirs | {"pi": stationary}, rows)[0].sum()
    assert loglik - 2 * norm.logpdf(0, scale=1e4) == pytest.approx(peer.llf, abs=1e-5)
    fit = learn(network, blank(network, theirs), rows, LearnOptions(), np.random.default_rng(0))
    assert fit.converged and not fit.approximate
    assert 0 < fit.loglik - series_logliks(network, theirs, rows)[0].sum() < 0.1
    for name, value in theirs.items():
        assert_allclose(fit.parameters[name], value, atol=0.02, err_msg=name)
    assert identify(network, fit.parameters, rows).count == 7
