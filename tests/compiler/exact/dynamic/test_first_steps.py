"""Stationary starts, given steps, cycles and expressions in series, against statsmodels and direct sums."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bndsl_compiler.exact.dynamic.series import filter_series, forecast_series, series_logliks, smooth_series
from bndsl_compiler.exact.dynamic.simulation import simulate_series
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import assert_same_marginal, drawn, model, table, targets, unrolled_marginals

Y = np.random.default_rng(0).normal(1, 1.5, 30)
GAPS = np.where(np.isin(np.arange(30), [0, 2, 9, 10]), np.nan, Y)


def loglik(text, rows):
    found, approximate = series_logliks(*model(text), rows)
    assert not approximate
    return found.sum()


@pytest.mark.parametrize("y", [Y, GAPS], ids=["complete", "gaps"])
@pytest.mark.parametrize(
    ("ar", "ma"), [([0.7], []), ([0.5, -0.3, 0.2], []), ([0.6], [0.4]), ([0.5, 0.2], [-0.3]), ([], [0.4, 0.3])]
)
def test_stationary_arma_matches_statsmodels(ar, ma, y):
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    lags = "".join(f" + ({w})·{name}[t-{lag}]" for name, own in (("Y", ar), ("e", ma)) for lag, w in enumerate(own, 1))
    line = f"hidden e; e[t] ~ N(0, 2); Y[t] ~ N(0.8 + e[t]{lags}, 0)" if ma else f"Y[t] ~ N(0.8{lags}, 2)"
    expected = SARIMAX(y, order=(len(ar), 0, len(ma)), trend="c", tolerance=0).loglike([0.8, *ar, *ma, 2])
    assert_allclose(loglik(f"{line}; Y[1..{max(len(ar), len(ma))}] ~ stationary", table(Y=y)), expected, rtol=1e-9)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(
            "X : real[2]; X[1] ~ stationary; X[t] ~ N([1, 2] + [[0.5, 0.3], [-0.2, 0.6]]·X[t-1], [[2, 1], [1, 3]])",
            id="vector",
        ),
        pytest.param(
            "X : real[2]; X[1..2] ~ stationary; X[t] ~ N(0.5·X[t-1] + [[0, 0.3], [-0.2, 0]]·X[t-2], sd = [1, 2])",
            id="vector-of-order-2",
        ),
        pytest.param(
            "X[1] ~ stationary; X[t] ~ N(1 + 0.5·X[t-1] - 0.2·W[t-1], 1); W[1..2] ~ stationary; "
            "W[t] ~ N(X[t] + 0.3·W[t-2], 2)",
            id="feedback",
        ),
        pytest.param(
            "hidden u; G : {a, b}; G ~ Cat([0.3, 0.7]); u ~ N(1, 2); X[1] ~ stationary; "
            "X[t] ~ N(u + [0.2, 0.6][G]·X[t-1], [1, 3][G])",
            id="static-parents",
        ),
        pytest.param(
            "X : {a, b, c}; X[1] ~ stationary; X[t] ~ Cat([[0.5, 0.5, 0], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]][X[t-1]])",
            id="chain",
        ),
        pytest.param(
            "X : {a, b, c}; X[1] ~ stationary; X[t] ~ Cat([[0.5, 0.5, 0], [0, 0.6, 0.4], [0, 0.3, 0.7]][X[t-1]])",
            id="transient-state",
        ),
        pytest.param(
            "X[1..2] ~ stationary; X[t] ~ Bernoulli([[0.1, 0.6], [0.3, 0.8]][X[t-1], X[t-2]])", id="chain-of-order-2"
        ),
        pytest.param(
            "X[1] ~ stationary; W[1] ~ stationary; "
            "X[t] ~ Bernoulli([[0.1, 0.6], [0.3, 0.8]][X[t-1], W[t-1]]); "
            "W[t] ~ Bernoulli([[0.2, 0.5], [0.7, 0.9]][X[t], W[t-1]])",
            id="coupled-chains",
        ),
    ],
)
def test_a_stationary_process_has_the_same_marginals_at_every_step(text):
    network, parameters = model(text)
    names = [name for name in "XW" if name in network.variables]
    found = unrolled_marginals(network, parameters, Rows(5, {}), names, 0, 5, 0).marginals
    for name, step in product(names, range(2, 6)):
        first, later = found[f"{name}[1]"], found[f"{name}[{step}]"]
        for part in ("mean", "cov") if hasattr(first, "cov") else ():
            assert_allclose(getattr(first, part), getattr(later, part), atol=1e-10)
        if isinstance(first, np.ndarray):
            assert_allclose(first, later, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("X[t] ~ N(X[t-1], q)", "root of size 1"),
        ("X : {a, b}; X[t] ~ Cat([[1, 0], [0, 1]][X[t-1]])", "several stationary distributions"),
        ("input u; X[t] ~ N(0.5·X[t-1] + u[t], 1)", "varies with the input `u`"),
        ("X[t] ~ N(0.5·X[t-1] + b·t, 1)", "varies with `t`"),
        ("X[t] ~ N(0.5·X[t-1] + s[t % 4], 1)", "varies with a cycle"),
        ("X[t] ~ Poisson(exp(0.1·X[t-1]))", "no closed form"),
        ("W[1] ~ N(0, 1); W[t] ~ N(0.5·W[t-1], 1); X[t] ~ N(W[t-1], 1)", "`W` has first steps that are not stationary"),
        ("S[t] ~ Bernoulli(0.5); X[t] ~ N(m[S[t]] + 0.5·X[t-1], 1)", "`S`, which is discrete"),
    ],
)
def test_stationary_is_refused_with_a_reason(text, message):
    with pytest.raises(Error, match=message):
        model(f"X[1] ~ stationary; {text}")


HAMILTON = """hidden S : {low, high}; input Y[1..4]; S[1] ~ stationary; S[t] ~ Cat(A[S[t-1]])
Y[t] ~ N(mu[S[t]] + a·(Y[t-1] - mu[S[t-1]]) + b·(Y[t-2] - mu[S[t-2]])
    + c·(Y[t-3] - mu[S[t-3]]) + d·(Y[t-4] - mu[S[t-4]]), v)
A = [[0.75, 0.25], [0.1, 0.9]]; mu = [-0.4, 1.2]; a = 0.1; b = -0.06; c = -0.25; d = -0.2; v = 0.6"""


def test_hamiltons_model_matches_statsmodels():
    from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

    values = np.array([0.75, 0.1, -0.4, 1.2, 0.6, 0.1, -0.06, -0.25, -0.2])
    expected = MarkovAutoregression(Y, k_regimes=2, order=4, switching_ar=False).smooth(values)
    found = smooth_series(*model(HAMILTON), table(Y=Y), targets("S"))
    assert not found.approximate
    assert_allclose(found.logliks, [0, 0, 0, 0, *expected.llf_obs], atol=1e-10)
    assert_allclose(found.marginals["S"][:, 4:].T, expected.smoothed_marginal_probabilities, atol=1e-10)


SHAPES = {
    "given-gaussian": "input Y[1..2]; Y[t] ~ N(a·Y[t-1] + b·Y[t-2], v)",
    "given-state": "input Y[1]; Y : {a, b, c}; Y[t] ~ Cat(A[Y[t-1]])",
    "given-vector": "input Y[1]; Y : real[2]; hidden x; x[t] ~ N(0, 1); Y[t] ~ N(W·Y[t-1] + c·x[t], V)",
    "cycle-in-a-level": "hidden x; x[1] ~ N(0, 9); x[t] ~ N(x[t-1], q[t % 2]); Y[t] ~ N(x[t] + s[t % 3], v)",
    "cycle-in-a-table": "hidden Z : {a, b}; Z[1] ~ Cat(p); Z[t] ~ Cat(A[t % 2, Z[t-1]]); Y[t] ~ N(m[Z[t], t % 3], v)",
    "decay": (
        "input dt; hidden x; x[1] ~ N(0, 9); "
        "x[t] ~ N(exp(-k·dt[t])·x[t-1] + m·(1 - exp(-k·dt[t])), q·dt[t]); Y[t] ~ N(x[t], v); k = 0.4; "
        "m = 2"
    ),
    "matrix-noise": (
        "input dt; hidden X : real[2]; X[1] ~ N(0, 9); "
        "X[t] ~ N([[1, dt[t]], [0, 1]]·X[t-1], q·[[dt[t]^3/3, dt[t]^2/2], [dt[t]^2/2, dt[t]]]); "
        "Y[t] ~ N(X[t].1, v)"
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_series_match_the_unrolled_network(name):
    network, parameters = model(SHAPES[name])
    rows = drawn(network, parameters, [7, 5], holes=0.3)
    names = [own for own, variable in network.variables.items() if own in network.nodes and not variable.auxiliary]
    found = smooth_series(network, parameters, rows, targets(*names))
    for start, steps in ((0, 7), (7, 5)):
        expected = unrolled_marginals(network, parameters, rows, names, start, steps, steps)
        assert_allclose(found.logliks[start : start + steps].sum(), expected.log_evidence, atol=1e-9)
        for own, step in product(names, range(2, steps)):
            assert_same_marginal(found.marginals[own], start + step, expected.marginals[f"{own}[{step + 1}]"])


def test_a_given_count_adds_nothing():
    y = np.array([3.0, 1, 4, 1, 5])
    expected = stats.poisson.logpmf(y[1:], np.exp(0.5 + 0.1 * y[:-1])).sum()
    assert_allclose(loglik("input Y[1]; Y[t] ~ Poisson(exp(0.5 + 0.1·Y[t-1]))", table(Y=y)), expected)


def test_a_missing_given_step_is_named():
    with pytest.raises(Error, match=r"row 1.*`Y\[1\]` is an input, and has no value"):
        loglik(SHAPES["given-gaussian"], table(Y=GAPS))


def test_given_steps_are_simulated_from_evidence_or_data():
    (network, parameters), rng = model("input Y[1]; Y[t] ~ N(Y[t-1] + 1, 0)"), np.random.default_rng(0)
    assert_allclose(simulate_series(network, parameters, 1, 3, rng, inputs=table(Y=[5.0])).columns["Y"], [[5, 6, 7]])
    with pytest.raises(Error, match="needs a value at each step that is an input"):
        simulate_series(network, parameters, 1, 3, rng)


def test_a_forecast_continues_the_cycle():
    network, parameters = model("Y[t] ~ N(s[t % 3], 1); s = [10, 11, 12]")
    found = forecast_series(network, parameters, table([0, 4, 6], Y=np.zeros(6)), targets("Y"), 3)
    assert_allclose(found.marginals["Y"].mean, [[12, 10, 11, 10, 11, 12]])
    assert list(unroll(network, 2).variables) == ["Y[1]", "Y[2]"]


OUTPUTS = {
    "NegBinomial(mean = [2, 7][Z[t]], shape = 3)": lambda z: stats.nbinom(3, 3 / (3 + (2, 7)[z])),
    "Binomial(9, [0.2, 0.6][Z[t]])": lambda z: stats.binom(9, (0.2, 0.6)[z]),
    "StudentT(4, [0, 3][Z[t]], scale = 2)": lambda z: stats.t(4, (0, 3)[z], 2),
    "Gamma(shape = 2, mean = [1, 5][Z[t]])": lambda z: stats.gamma(2, scale=(0.5, 2.5)[z]),
    "Weibull(shape = 1.5, scale = [2, 6][Z[t]])": lambda z: stats.weibull_min(1.5, scale=(2, 6)[z]),
}


@pytest.mark.parametrize("output", OUTPUTS)
def test_censored_outputs_of_a_hidden_chain_match_enumeration(output):
    y, cut, moves = np.array([1, 4, np.nan, 6, 2]), np.array([0, 1, -1, 0, 1]), np.array([[0.8, 0.2], [0.3, 0.7]])
    chain = f"hidden Z : {{a, b}}; input C : {{no, yes}}; Z[1] ~ Cat([0.5, 0.5]); Z[t] ~ Cat({moves.tolist()}[Z[t-1]])"
    network, parameters = model(f"{chain}; Y[t] ~ {output} censored if C[t] = yes")
    laws = [OUTPUTS[output](z) for z in range(2)]
    counts = hasattr(laws[0].dist, "pmf")
    tails = np.array([law.sf(y - counts) for law in laws])
    each = np.nan_to_num(np.where(cut == 1, tails, [(law.pmf if counts else law.pdf)(y) for law in laws]), nan=1)
    paths = np.array(list(product(range(2), repeat=5)))
    joint = 0.5 * moves[paths[:, :-1], paths[:, 1:]].prod(axis=1) * each[paths, np.arange(5)].prod(axis=1)
    probs = np.array([joint @ (paths == z) for z in range(2)]) / joint.sum()
    between = Target("range", "Y", range=Range(4.5, 7.5))
    found = smooth_series(network, parameters, table(Y=y, C=cut), [*targets("Z", "Y"), between])
    assert_allclose(found.logliks.sum(), np.log(joint.sum()))
    assert_allclose(found.marginals["Z"], probs)
    assert_allclose(found.marginals["Y"].mean[0, [0, 2]], [1, probs[:, 2] @ [law.mean() for law in laws]])
    inside = np.array([law.cdf(7.5) - law.cdf(4.5) for law in laws])
    assert_allclose(found.marginals["range"][:4], [0, probs[:, 1] @ (inside / tails[:, 1]), probs[:, 2] @ inside, 1])
    ahead = forecast_series(network, parameters, table(Y=y, C=cut), targets("Y"), 1).marginals["Y"]
    assert_allclose(ahead.mean[0], probs[:, -1] @ moves @ [law.mean() for law in laws])


def test_a_point_mass_of_a_hurdle_decides_the_state():
    chain = "hidden Z : {dry, wet}; Z[1] ~ Cat([0.5, 0.5]); Z[t] ~ Cat([[0.8, 0.2], [0.3, 0.7]][Z[t-1]])"
    network, parameters = model(f"{chain}; Y[t] | Z[t] = dry ~ N(0, 0); Y[t] | Z[t] = wet ~ Exponential(mean = 2)")
    found = filter_series(network, parameters, table(Y=[0.0, 1.5, 0.0]), targets("Z"))
    assert_allclose(found.marginals["Z"][0], [1, 0, 1])


def test_a_censored_value_cannot_be_read_as_a_lag():
    text = "input C : {no, yes}; Y[1] ~ N(0, 1); Y[t] ~ N(0.5·Y[t-1], 1) censored if C[t] = yes"
    assert np.isfinite(loglik(text, table(Y=Y[:3], C=[0, 0, 1])))
    with pytest.raises(Error, match="no exact answer"):
        loglik(text, table(Y=Y[:3], C=[0, 1, 0]))
