"""Long series with a discrete interface, against hmmlearn."""

import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose

from bndsl_compiler.exact.dynamic import chain
from bndsl_compiler.exact.dynamic.series import (
    SeriesExpectation,
    decode_series,
    filter_series,
    series_logliks,
    smooth_series,
)
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.ir.limits import limit_memory
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import drawn, model, table, targets

HMM = "hidden Z : 1..{}; Z[1] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-1]]); Y[t] ~ N(mu[Z[t]], v[Z[t]])"


def sticky(states, stay):
    return stay * np.eye(states) + (1 - stay) * np.random.default_rng(0).dirichlet(np.ones(states), states)


def one_way(states, move):
    return np.eye(states) - move * np.diag(np.arange(states) < states - 1) + move * np.eye(states, k=1)


def hmm(transitions, gap, start=None):
    states = len(transitions)
    start = np.full(states, 1 / states) if start is None else start
    return model(HMM.format(states), pi=start, A=transitions, mu=gap * np.arange(states), v=np.linspace(1, 2, states))


def peer(start, transitions, means, variances):
    found = GaussianHMM(len(start), covars_prior=0, n_iter=1, init_params="")
    found.startprob_, found.transmat_, found.n_features = start, transitions, 1
    found.means_, found.covars_ = means[:, None], variances[:, None]
    return found


CASES = {
    "forgetful": (sticky(4, 0.7), 2.0, None, [30_011]),
    "slow-to-forget": (sticky(4, 0.999), 0.05, None, [30_011]),
    "periodic": (np.roll(np.eye(3), 1, axis=1), 0.01, None, [3001]),
    "one-way": (one_way(4, 0.002), 3.0, np.eye(4)[0], [3001]),
    "banded": (one_way(5, 0.1) + 0.1 * (np.eye(5, k=-4) - np.diag(np.eye(5)[4])), 1.0, np.eye(5)[0], [3001]),
    "far-apart": (sticky(3, 0.9), 100.0, None, [3001]),
    "many-states": (sticky(40, 0.5), 1.0, None, [1001]),
    "many-states-one-way": (one_way(40, 0.2), 1.0, np.eye(40)[0], [301]),
    "many-states-periodic": (np.roll(np.eye(40), 1, axis=1), 0.001, None, [2403]),
    "vague-and-many-states": (sticky(12, 0.0), 0.01, None, [1031]),
    "many-sequences": (sticky(3, 0.8), 2.0, None, np.random.default_rng(0).integers(1, 12, 700)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_hmmlearn(name, monkeypatch):
    monkeypatch.setattr(chain, "_MOST_PIECE", 30_011 if name.endswith(("forget", "forgetful")) else 2000)
    *shape, lengths = CASES[name]
    network, parameters = hmm(*shape)
    rows = drawn(network, parameters, lengths)
    expected, cells = peer(*(parameters[key] for key in ("pi", "A", "mu", "v"))), rows.columns["Y"].T
    loglik, posterior = expected.score_samples(cells, lengths)
    smoothed = smooth_series(network, parameters, rows, targets("Z"))
    assert smoothed.logliks.sum() == pytest.approx(loglik, rel=1e-11)
    assert_allclose(smoothed.marginals["Z"].T, posterior, atol=1e-8)
    path, (score, states) = decode_series(network, parameters, rows, targets("Z")), expected.decode(cells, lengths)
    assert (path.states["Z"] == states).all()
    assert path.log_prob == pytest.approx(score - loglik, abs=1e-6)
    if "one-way" not in name:
        fit = learn(network, parameters, rows, LearnOptions(1, tolerance=0), np.random.default_rng(0)).parameters
        expected.fit(cells, lengths)
        assert_allclose(fit["A"], expected.transmat_, atol=1e-8)
        assert_allclose(fit["pi"], expected.startprob_, atol=1e-8)
        assert_allclose([fit["mu"], fit["v"]], [expected.means_.ravel(), expected.covars_.ravel()], atol=1e-8)


@pytest.mark.parametrize("piece", [700, 10_000])
def test_a_state_that_underflows_comes_back(piece, monkeypatch):
    """Neither the rows before the middle nor those after it leave the true state a chance that a float could hold."""
    monkeypatch.setattr(chain, "_MOST_PIECE", piece)
    network, parameters = model(HMM.format(2), pi=[0.5, 0.5], A=np.eye(2), mu=[-1, 1], v=[1, 1])
    rows = table(Y=np.repeat([-1.0, 1.0, -1.0], [1000, 2001, 1000]))
    chances = smooth_series(network, parameters, rows, targets("Z")).marginals["Z"]
    assert_allclose(chances[1], 1 / (1 + np.exp(-2)), rtol=1e-9)


@pytest.mark.parametrize("lengths", [[3001], [700, 1, 1300]], ids=["one-sequence", "three"])
def test_many_states_with_jumps_that_the_table_forbids(lengths):
    """Only a state whose chance has underflowed can explain such a jump, so all is done in logs."""
    allowed = sticky(12, 0.5) * (np.random.default_rng(1).random((12, 12)) < 0.7) + 0.1 * np.eye(12)
    network, parameters = hmm(allowed / allowed.sum(axis=1, keepdims=True), 60.0)
    rows = drawn(*hmm(sticky(12, 0.9), 60.0), lengths)
    expected, cells = peer(*(parameters[key] for key in ("pi", "A", "mu", "v"))), rows.columns["Y"].T
    loglik, posterior = expected.score_samples(cells, lengths)
    smoothed = smooth_series(network, parameters, rows, targets("Z"))
    assert smoothed.logliks.sum() == pytest.approx(loglik, rel=1e-11)
    assert_allclose(smoothed.marginals["Z"].T, posterior, atol=1e-8)
    fit = learn(network, parameters, rows, LearnOptions(1, tolerance=0), np.random.default_rng(0)).parameters
    assert_allclose(fit["A"], expected.fit(cells, lengths).transmat_, atol=1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_chances_at_the_edge_of_underflow(seed, monkeypatch):
    """Tiny and zero entries, as EM leaves them, with data from another chain, so that such entries are called on."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(chain, "_MOST_PIECE", int(rng.choice([150, 5000])))
    states, lengths = int(rng.integers(2, 7)), rng.integers(2, 900, rng.integers(1, 6))
    sizes = rng.choice([1, 1e-40, 1e-200, 1e-300, 0], (states + 1, states), p=rng.dirichlet([4, 1, 1, 1, 1]))
    tables = rng.random(sizes.shape) * sizes + np.eye(states + 1, states) + np.eye(states + 1, states, -states)
    tables /= tables.sum(axis=1, keepdims=True)
    gap = float(rng.choice([0.5, 3, 12, 40]))
    network, parameters = hmm(tables[:-1], gap, tables[-1])
    rows = drawn(*hmm(sticky(states, rng.choice([0.5, 0.99])), gap), lengths)
    expected, cells = peer(*(parameters[key] for key in ("pi", "A", "mu", "v"))), rows.columns["Y"].T
    loglik, posterior = expected.score_samples(cells, lengths)
    smoothed = smooth_series(network, parameters, rows, targets("Z"))
    assert smoothed.logliks.sum() == pytest.approx(loglik, rel=1e-11)
    assert_allclose(smoothed.marginals["Z"].T, posterior, atol=1e-7)
    counts = SeriesExpectation(network, rows)(parameters).counts
    assert_allclose(counts["Z", 0], posterior[np.cumsum(lengths) - lengths].sum(axis=0), atol=1e-7)
    assert_allclose(counts["Z", 0] + counts["Z", 1].sum(axis=0), posterior.sum(axis=0), atol=1e-5)


def test_a_far_observation_is_not_impossible():
    network, parameters = model(HMM.format(2), pi=[1, 0], A=np.eye(2), mu=[0, 1e4], v=[1, 1])
    found = filter_series(network, parameters, table(Y=[0.0, 1e4, 0.0]), targets("Z"))
    assert_allclose(found.logliks, np.array([0, -5e7, 0]) - np.log(2 * np.pi) / 2, rtol=1e-14)
    assert found.marginals["Z"].tolist() == [[1, 1, 1], [0, 0, 0]]


def test_an_impossible_row_is_named():
    text = "hidden Z : 1..2; O : 1..2; Z[1] ~ Cat([1, 0]); Z[t] ~ Cat(A[Z[t-1]]); O[t] ~ Cat(B[Z[t]])"
    network, parameters = model(text, A=[[0.5, 0.5], [0, 1]], B=np.eye(2))
    with pytest.raises(Error, match="row 601: error: this row is impossible"):
        series_logliks(network, parameters, table(O=np.repeat([0, 1, 0, 1], 300)))


def factorial(chains):
    lines = [f"hidden Z{i} : 1..2; Z{i}[1] ~ Cat(p{i}); Z{i}[t] ~ Cat(A{i}[Z{i}[t-1]])" for i in range(chains)]
    return model(";".join([*lines, f"Y[t] ~ N({' + '.join(f'm{i}[Z{i}[t]]' for i in range(chains))}, 1)"]))


def test_a_factorial_chain_equals_its_product():
    network, parameters = factorial(7)
    rows, start, transitions, means = drawn(network, parameters, [150, 50]), np.ones(1), np.ones((1, 1)), np.zeros(1)
    for i in range(7):
        start, transitions = np.kron(start, parameters[f"p{i}"]), np.kron(transitions, parameters[f"A{i}"])
        means = np.add.outer(means, parameters[f"m{i}"]).ravel()
    expected, cells = peer(start, transitions, means, np.ones(128)), rows.columns["Y"].T
    posterior = expected.predict_proba(cells, [150, 50])
    found = smooth_series(network, parameters, rows, targets("Z0", "Z6")).marginals
    assert_allclose(found["Z0"][0], posterior[:, :64].sum(axis=1), atol=1e-10)
    assert_allclose(found["Z6"][0], posterior[:, ::2].sum(axis=1), atol=1e-10)
    path = decode_series(network, parameters, rows, targets(*(f"Z{i}" for i in range(7)))).states
    assert (sum(path[f"Z{i}"] << (6 - i) for i in range(7)) == expected.predict(cells, [150, 50])).all()
    fit = learn(network, parameters, rows, LearnOptions(1, tolerance=0), np.random.default_rng(0)).parameters
    assert_allclose(fit["p0"][0], found["Z0"][0, [0, 150]].mean())
    for name in ("Z0", "Z6"):  # the counts of a table's columns are the smoothed chances of the later steps
        later, earlier = np.delete(found[name], [0, 150], axis=1), np.delete(found[name], [149, 199], axis=1)
        assert_allclose(earlier.sum(axis=1) @ fit[f"A{name[1]}"], later.sum(axis=1))


def test_sums_over_pairs_of_steps_do_not_depend_on_the_pieces(monkeypatch):
    network, parameters = factorial(7)
    rows = drawn(network, parameters, np.random.default_rng(0).integers(2, 20, 12))
    whole = SeriesExpectation(network, rows)(parameters).counts
    for size in range(2, 9):
        monkeypatch.setattr(chain, "_MOST_PIECE", size)
        for key, counts in SeriesExpectation(network, rows)(parameters).counts.items():
            assert_allclose(counts, whole[key], atol=1e-11)


def test_a_factorial_chain_needs_no_product_table():
    network, parameters = factorial(14)  # whose table would take 2 GiB
    with limit_memory(2**25):
        assert np.isfinite(series_logliks(network, parameters, drawn(network, parameters, [8]))[0]).all()


def test_too_wide_an_interface_is_refused():
    network, parameters = factorial(40)
    with pytest.raises(Error, match=r"following `Z0`.* needs .* of memory"):
        series_logliks(network, parameters, table(Y=[0.0, 1.0]))


def test_decoding_one_of_two_long_chains_is_labelled():
    network, parameters = factorial(2)
    rows = drawn(network, parameters, [60])
    path = decode_series(network, parameters, rows, targets("Z0"))
    assert path.approximate == "Viterbi over `Z1` as well"
    assert (path.states["Z0"] == decode_series(network, parameters, rows, targets("Z0", "Z1")).states["Z0"]).all()
