"""Short series must equal the static engine on the unrolled network."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bndsl_compiler.exact.dynamic import chain, kalman
from bndsl_compiler.exact.dynamic.series import (
    decode_series,
    filter_series,
    forecast_series,
    series_logliks,
    smooth_series,
)
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.exact.static.query import most_probable
from bndsl_compiler.ir.network import Role
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.dynamic.support import (
    assert_same_marginal,
    cell,
    chance_variables,
    drawn,
    evidence,
    model,
    sequences,
    targets,
    unrolled_marginals,
)
from tests.compiler.exact.dynamic.zoo import MODELS, SWITCH, SWITCHING, random_text

NAMED = pytest.mark.parametrize("name", MODELS)


def check_smoothing_and_filtering(network, parameters, rows):
    names = chance_variables(network)
    smoothed = smooth_series(network, parameters, rows, targets(*names))
    filtered = filter_series(network, parameters, rows, targets(*names))
    logliks, approximate = series_logliks(network, parameters, rows)
    assert not (smoothed.approximate or filtered.approximate or approximate)
    assert_allclose(smoothed.logliks, logliks, atol=1e-9)
    for start, length in sequences(rows):
        for found, until in ((smoothed, length), (filtered, (length + 1) // 2)):
            expected = unrolled_marginals(network, parameters, rows, names, start, until, until)
            assert logliks[start : start + until].sum() == pytest.approx(expected.log_evidence, abs=1e-8)
            for step in range(1 if found is smoothed else until, until + 1):
                for name in names:
                    marginal = expected.marginals[cell(network, name, step)]
                    assert_same_marginal(found.marginals[name], start + step - 1, marginal)


def check_decoding(network, parameters, rows, names):
    path, log_prob = decode_series(network, parameters, rows, targets(*names)), 0.0
    for start, length in sequences(rows):
        cells = dict.fromkeys(cell(network, name, step) for name in names for step in range(1, length + 1))
        question = Question(tuple(targets(*cells)), evidence(network, rows, start, length, length))
        log_prob += np.log(most_probable(unroll(network, length), parameters, question).prob)
    assert not path.approximate
    assert path.log_prob == pytest.approx(log_prob, abs=1e-8)  # the chance of the path itself, so ties cannot matter


def check_learning(network, parameters, rows):
    """The sequences have one length, and become the rows of the unrolled network."""
    length = sequences(rows)[0][1]
    columns = {
        cell(network, name, step): column[..., step - 1 :: length]
        for name, column in rows.columns.items()
        for step in range(1, length + 1)
    }
    options, rng = LearnOptions(iterations=1, tolerance=0), np.random.default_rng(0)
    flat = Rows(rows.count // length, columns, rows.weights[::length])
    found = learn(network, parameters, rows, options, rng)
    expected = learn(unroll(network, length), parameters, flat, options, rng)
    assert not found.approximate
    assert_allclose(found.trace, expected.trace, rtol=1e-9)
    for name, value in expected.parameters.items():
        assert_allclose(found.parameters[name], value, rtol=1e-6, atol=1e-8, err_msg=name)


def weighted(network, parameters, holes, seed=0):
    rows = drawn(network, parameters, [4] * 60, seed, holes)
    return replace(rows, weights=np.repeat(np.random.default_rng(seed).integers(1, 4, 60), 4).astype(float))


@NAMED
@pytest.mark.parametrize("holes", [0.0, 0.3], ids=["complete", "holes"])
def test_marginals(name, holes):
    network, parameters = model(MODELS[name])
    check_smoothing_and_filtering(
        network, parameters, drawn(network, parameters, [5, 1, 3] if holes else [4], holes=holes)
    )


def test_a_fixed_step_that_is_also_read_as_a_lag():
    """`X[1]` is `X[t]` at step 1, and `X[t-1]` at step 2."""
    network, parameters = model(
        SWITCH + "hidden X; X[1] ~ N(m, 1); X[t] ~ N(a·X[t-1] + b·X[1], q); Y[t] ~ N(c[Z[t]] + X[t] + w·X[1], r)"
    )
    for length in 1, 4:
        check_smoothing_and_filtering(network, parameters, drawn(network, parameters, [length]))
    check_learning(network, parameters, weighted(network, parameters, 0.2))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in SWITCHING][::2])
def test_a_series_cut_into_pieces_and_lanes(name, monkeypatch):
    monkeypatch.setattr(chain, "_MOST_PIECE", 23)
    monkeypatch.setattr(kalman, "_OPERATIONS_PER_CALL", 2000)
    network, parameters = model(MODELS[name], seed=2)
    check_smoothing_and_filtering(network, parameters, drawn(network, parameters, [70], holes=0.1))


@NAMED
def test_forecast(name):
    network, parameters = model(MODELS[name])
    rows, names = drawn(network, parameters, [5, 6], seed=1), chance_variables(network)
    inputs = [name for name, variable in network.variables.items() if variable.role is Role.INPUT]
    ahead = np.isin(np.arange(11), [3, 4, 9, 10])
    if inputs:
        blank = {n: np.where(ahead, -1 if c.ndim == 1 else np.nan, c) for n, c in rows.columns.items()}
        data = replace(rows, columns=blank | {name: rows.columns[name] for name in inputs})
    else:
        data = rows.take(np.flatnonzero(~ahead), np.array([0, 3, 7]))
    found, loglik = forecast_series(network, parameters, data, targets(*names), 2), 0.0
    for number, (start, length) in enumerate(sequences(rows)):
        expected = unrolled_marginals(network, parameters, rows, names, start, length, length - 2)
        loglik += expected.log_evidence
        for name in names:
            for step in (0, 1):
                marginal = expected.marginals[cell(network, name, length - 1 + step)]
                assert_same_marginal(found.marginals[name], 2 * number + step, marginal)
    assert (len(found.logliks), found.approximate) == (data.count, "")
    assert found.logliks.sum() == pytest.approx(loglik)


@NAMED
def test_decoding(name):
    network, parameters = model(MODELS[name])
    rows = drawn(network, parameters, [4, 2], holes=0.3)
    names = [name for name in chance_variables(network) if network.variables[name].discrete]
    for chosen in dict.fromkeys([tuple(names), *zip(names)] if names else []):
        check_decoding(network, parameters, rows, chosen)


@NAMED
def test_a_step_of_learning(name):
    """A matrix under singular noise moves by a search, whose direction unrolling changes."""
    held = "; A = [[0.2, 0.6], [0.3, 0.3]]; clamp A" if name == "singular-noise" else ""
    network, parameters = model(MODELS[name] + held)
    check_learning(network, parameters, weighted(network, parameters, 0.2))


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.25]))
def test_random_networks(seed, holes):
    network, parameters = model(random_text(np.random.default_rng(seed)), seed)
    rows = drawn(network, parameters, [4, 2], seed, holes)
    check_smoothing_and_filtering(network, parameters, rows)
    if names := [name for name, variable in network.variables.items() if variable.discrete]:
        check_decoding(network, parameters, rows, names)


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_learning_in_random_networks(seed):
    """With nothing hidden: the unrolled network would leave out a hidden variable's last steps, where EM fills in."""
    network, parameters = model(random_text(np.random.default_rng(seed)).replace("hidden ", ""), seed)
    try:
        check_learning(network, parameters, weighted(network, parameters, 0.3, seed))
    except Error as failure:
        assume(
            "collapsed" not in str(failure) and "collinear" not in str(failure)
        )  # a combination of states with too few rows
        raise
