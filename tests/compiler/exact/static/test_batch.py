"""Many rows at once, against one enumeration for each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.learning.statistics.sufficient import learned_layouts
from bndsl_compiler.exact.static import batch, partition, plan
from bndsl_compiler.exact.static.batch import Expectation, row_logliks, row_marginals
from bndsl_compiler.exact.static.condensing import condensed
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.static.helpers import compiled, row_of, rows_of, targets
from tests.oracles.enumeration import places, posterior
from tests.oracles.random_networks import random_network, with_holes

pytestmark = pytest.mark.filterwarnings("error")
CLOSE = {"rtol": 1e-8, "atol": 1e-8}


def table(seed, count=9, **options):
    """Some columns whole, some with holes and some absent."""
    rng = np.random.default_rng(seed)
    truth = random_network(rng, 3, 3, **options)
    whole = truth.sample(rng, count)
    holed = with_holes(whole, rng, 0.35)
    kinds = {name: rng.choice(3, p=[0.3, 0.5, 0.2]) for name in whole}
    columns = {name: (whole, holed)[kind][name] for name, kind in kinds.items() if kind < 2}
    return truth, Rows(count, columns, rng.integers(1, 4, count).astype(float))


@pytest.fixture(params=["whole", "in-chunks", "in-parts"])
def splitting(request, monkeypatch):
    if request.param == "in-chunks":
        monkeypatch.setattr(plan, "_MOST_ROWS", 3)
    if request.param == "in-parts":
        for threshold in ("_CELLS_WORTH_A_NODE", "_LEAST_SHARE", "_LEAST_CELLS"):
            monkeypatch.setattr(partition, threshold, 0)


def normal(x, mean, variance):
    return -(np.log(2 * np.pi * variance) + (np.asarray(x) - mean) ** 2 / variance) / 2


@pytest.mark.parametrize("zeros", [0, 0.3])
@pytest.mark.parametrize("seed", range(8))
def test_marginals_match_enumeration(seed, zeros, splitting):
    truth, rows = table(seed, zeros=zeros)
    network, parameters = compiled(truth.text())
    tail = Target("tail", truth.continuous[0], 0, Range.tail(">", 0.3))
    found = row_marginals(network, parameters, rows, (*targets(truth.nodes), tail))
    assert_allclose(row_logliks(network, parameters, rows), found.logliks, **CLOSE)
    for row in range(rows.count):
        expected = posterior(truth, row_of(rows.columns, row))
        assert expected.hit_point_mass or found.logliks[row] == pytest.approx(expected.log_evidence, abs=1e-8)
        assert_allclose(found.marginals["tail"][row], expected.above(tail.name, 0, 0.3), **CLOSE)
        for name in truth.discrete:
            assert_allclose(found.marginals[name][:, row], expected.probs(name), **CLOSE)
        for name in truth.continuous:
            mean, cov = expected.moments(name)
            assert_allclose(found.marginals[name].mean[..., row], mean, **CLOSE)
            assert_allclose(found.marginals[name].cov[..., row], cov, **CLOSE)


@pytest.mark.parametrize("seed", range(6))
def test_visiting_only_the_open_cells_matches_enumeration(seed, both_modes, monkeypatch):
    monkeypatch.setattr(batch, "sparse_cost", lambda *_: 1.0)
    rng = np.random.default_rng(seed)
    truth = random_network(rng, 6, 0, zeros=0.3)
    whole, other = truth.sample(rng, 8), truth.sample(rng, 8)
    columns = with_holes(whole, rng, 0.4) | {"Q1": other["Q1"]}  # always observed, and so at times impossible
    del columns["Q2"]
    found = row_marginals(*compiled(truth.text()), Rows(8, columns), targets(truth.nodes))
    for row in range(8):
        expected = posterior(truth, row_of(columns, row))
        assert found.logliks[row] == pytest.approx(expected.log_evidence)
        for name in truth.nodes:
            probs = expected.probs(name) if expected.log_evidence > -np.inf else np.nan
            assert_allclose(found.marginals[name][:, row], probs, **CLOSE)


def test_visiting_only_the_open_cells_loses_no_tiny_probability(monkeypatch):
    monkeypatch.setattr(batch, "sparse_cost", lambda *_: 1.0)
    lines = [f"{name} ~ Bernoulli([1e-200, 2e-200][Q])" for name in "AB"]
    network, parameters = compiled("\n".join(["Q ~ Bernoulli(0.5)", *lines]))
    found = row_marginals(network, parameters, rows_of(A=[1, 0], B=[1, -1]), targets(["Q"]))
    assert_allclose(found.marginals["Q"], [[0.2, 0.5], [0.8, 0.5]])


def enumerated_moments(truth, rows, name, layout):
    """For each cell, the expected sum of (1, columns)·(1, columns)ᵀ over the rows where the case applies."""
    index = [places(truth)[ref.name][ref.component] for ref in layout.continuous]
    sums = np.zeros((*layout.shape, 1 + len(index), 1 + len(index)))
    for row, frequency in enumerate(rows.weights):
        expected = posterior(truth, row_of(rows.columns, row))
        for weight, world in zip(expected.weights, expected.worlds, strict=True):
            mean = np.concatenate([[1], world.mean[index]])
            square = np.outer(mean, mean) + np.pad(world.cov[np.ix_(index, index)], (1, 0))
            sums[tuple(world.states[ref.name] for ref in layout.scope)] += frequency * weight * square
    return sums.reshape(-1, *sums.shape[-2:])


@pytest.mark.parametrize("seed", range(8))
def test_statistics_match_enumeration(seed, splitting):
    truth, rows = table(seed, count=5, cases=0)
    network, parameters = compiled(truth.text())
    found = Expectation(network, rows)(parameters)
    logliks = [posterior(truth, row_of(rows.columns, row)).log_evidence for row in range(rows.count)]
    assert found.objective == pytest.approx(rows.weights @ logliks)
    for key, layout in learned_layouts(network).items():
        expected = enumerated_moments(truth, rows, key[0], layout)
        if key in found.counts:
            assert_allclose(found.counts[key].ravel(), expected[:, 0, 0], **CLOSE)
        elif scatter := found.scatter(key):
            means = np.pad(scatter.mean, ((0, 0), (1, 0)), constant_values=1)
            sums = np.zeros_like(expected)
            sums[scatter.cells] = scatter.weight[:, None, None] * means[:, :, None] * means[:, None]
            sums[scatter.cells, 1:, 1:] += scatter.sqrt.swapaxes(1, 2) @ scatter.sqrt
            assert_allclose(sums, expected, **CLOSE)
        else:
            assert key[0] not in rows.columns


@pytest.mark.parametrize("continuous", [0, 3])
@pytest.mark.parametrize("seed", range(4))
def test_condensed_rows_give_the_same_statistics(seed, continuous):
    rng = np.random.default_rng(seed)
    truth = random_network(rng, 2, continuous, cases=0)
    columns = truth.sample(rng, 3000)
    for name in (truth.continuous or truth.discrete)[:2]:
        columns[name][..., rng.random(3000) < 0.3] = np.nan if continuous else -1
    rows, (network, parameters) = Rows(3000, columns, rng.exponential(size=3000)), compiled(truth.text())
    assert condensed(network, rows, pattern_of_rows(network, rows)).count < 1000
    found, plain = (Expectation(network, rows, seen)(parameters) for seen in (frozenset(), frozenset(columns)))
    assert found.objective == pytest.approx(rows.weights @ row_logliks(network, parameters, rows), rel=1e-12)
    for key, counts in plain.counts.items():
        assert_allclose(found.counts[key], counts, rtol=1e-12)
    for ours, theirs in ((found.scatter(key), plain.scatter(key)) for key in plain.scatters):
        assert_allclose(ours.count, theirs.count, rtol=1e-12)
        assert_allclose(ours.mean, theirs.mean, **CLOSE)
        assert_allclose(ours.sqrt.mT @ ours.sqrt, theirs.sqrt.mT @ theirs.sqrt, **CLOSE)


def test_a_condensed_table_still_names_its_impossible_row():
    network, parameters = compiled("X ~ N(m, 1)\nY ~ N(X, 0)\nm = 0")
    x = np.random.default_rng(0).normal(size=200)
    assert Expectation(network, rows_of(X=x, Y=x))(parameters).objective == pytest.approx(normal(x, 0, 1).sum())
    with pytest.raises(Error, match="row 150"):
        Expectation(network, rows_of(X=x, Y=x + (np.arange(200) == 149)))(parameters)


def test_each_case_gets_only_its_own_share():
    network, parameters = compiled(
        """
        Q ~ Bernoulli(0.25)
        R | Q = 0 ~ Bernoulli(p)
        R | Q = 1 ~ Bernoulli(0.5)
        Y | Q = 0 ~ N(0, 1)
        Y | Q = 1 ~ N(m, 1)
        p = 0.5
        m = 0
        """
    )
    found = Expectation(network, rows_of(Q=[0, -1, 1], R=[1, 0, 1], Y=[5.0, 4.0, -1.0]))(parameters)
    assert_allclose(found.counts["R", 0], [0.75, 1])
    assert_allclose([found.scatter(("Y", 1)).weight[0], found.scatter(("Y", 1)).mean[0, 0]], [1.25, 0], atol=1e-12)


def test_regularize_takes_from_each_row_that_shows_the_node():
    network, parameters = compiled("Q ~ Bernoulli(0.5)\nY ~ N(0, v[Q])\nv = [1, 4]\nregularize v, weight = 0.8")
    found = Expectation(network, rows_of(Y=[1.0, np.nan]))(parameters)
    shares = 0.5 * np.exp(normal(1, 0, np.array([1, 4])) - [0.4, 0.1])
    assert found.objective == pytest.approx(np.log(shares.sum()))
    assert_allclose(found.scatter(("Y", 0)).weight, shares / shares.sum())


def test_inputs_give_each_row_its_own_weights_and_noise():
    network, parameters = compiled("input x, dt\nS ~ N(1, 4)\nY ~ N(S·x + log(dt), 0.5·dt)")
    x, dt, y = np.array([1.0, -2, 0, 3]), np.array([1.0, 2, 3, 0.5]), np.array([0.3, 1, -1, 2])
    found = row_marginals(network, parameters, rows_of(x=x, dt=dt, Y=y), targets(["S"]))
    variance = 4 * x**2 + 0.5 * dt
    assert_allclose(found.logliks, normal(y, x + np.log(dt), variance))
    assert_allclose(found.marginals["S"].mean[0], 1 + 4 * x * (y - x - np.log(dt)) / variance)


@pytest.mark.parametrize(("line", "words"), [("N(log(x), 1)", "no finite value"), ("N(0, 2·x)", "negative")])
def test_bad_arithmetic_names_its_row(line, words):
    network, parameters = compiled(f"input x\nY ~ {line}")
    with pytest.raises(Error, match=f"(?s)row 2: .*{words}.*`x` is -1"):
        row_logliks(network, parameters, rows_of(x=[1.0, -1, 2], Y=[0.0, 0, 0]))


def test_arithmetic_counts_only_where_its_case_can_apply():
    network, parameters = compiled("input x\nQ ~ Bernoulli(0.5)\nY | Q = 1 ~ N(log(x), 1)\nY | Q = 0 ~ N(0, 1)")
    logliks = row_logliks(network, parameters, rows_of(x=[0.0, 1], Q=[0, -1], Y=[0.0, 0]))
    assert_allclose(logliks, normal(0, 0, 1) + np.log([0.5, 1]))


GATED = "X ~ N(0, 1)\nQ : {a, b}\nQ ~ Cat(softmax(V·X))\nV = [0, 2]\nY ~ N(m[Q], 1)\nm = [0, 3]"


@pytest.mark.parametrize("states", [None, [1, 0, -1], [1, 0, 1]])
def test_a_softmax_is_a_table_for_each_row(states):
    x, y = np.array([0.5, -1, 400]), np.array([1.0, 2, 0])
    rows = rows_of(X=x, Y=y, **({} if states is None else {"Q": states}))
    logs = np.array([-np.logaddexp(0, 2 * x) + normal(y, 0, 1), -np.logaddexp(0, -2 * x) + normal(y, 3, 1)])
    logs[(np.array(states or [-1] * 3) == [[1], [0]])] = -np.inf
    totals = np.logaddexp(*logs)
    network, parameters = compiled(GATED)
    assert_allclose(row_logliks(network, parameters, rows), totals + normal(x, 0, 1))
    (found,) = Expectation(network, rows)(parameters).likelihoods["Q", 0]
    assert_allclose((found.weights * found.response), np.exp(logs - totals), atol=1e-12)


def test_a_softmax_needs_its_parents_only_where_a_descendant_is_observed():
    network, parameters = compiled(GATED)
    rows = rows_of(X=[0.0, np.nan], Y=[1.5, np.nan])
    assert_allclose(row_logliks(network, parameters, rows), [normal(0, 0, 1) + normal(1.5, 0, 1), 0], atol=1e-12)
    assert Expectation(network, rows)(parameters).likelihoods["Q", 0][0].response.shape == (2, 1)
    with pytest.raises(NotExact, match="row 2"):
        row_marginals(network, parameters, rows, targets(["Y"]))
    with pytest.raises(NotExact, match="row 2"):
        row_logliks(network, parameters, rows_of(X=[0.0, np.nan], Y=[1.5, 1.5]))


def test_an_impossible_row():
    network, parameters = compiled("A ~ Bernoulli(0.3)\nB ~ Bernoulli(copy[A])\ncopy = [0, 1]\nY ~ N(m[B], 1)\nm = 0")
    rows = rows_of(A=[0, 0, -1], B=[0, 1, 1], Y=[0.0, 0, np.nan])
    found = row_marginals(network, parameters, rows, targets(["A", "Y"]))
    assert_allclose(found.marginals["A"], [[1, np.nan, 0], [0, np.nan, 1]])
    assert_allclose(found.marginals["Y"].cov[0, 0], [0, np.nan, 1])
    assert found.logliks[1] == -np.inf
    with pytest.raises(Error, match=r"row 2: .*impossible: `A = 0` and `B = 1`"):
        Expectation(network, rows)(parameters)
    weightless = rows_of([1, 0, 1], **rows.columns)
    assert Expectation(network, weightless)(parameters).objective == pytest.approx(found.logliks[[0, 2]].sum())


def test_a_decision_column_acts_as_an_input():
    network, parameters = compiled("decision D : {go, stay}\nY ~ N(m[D], 1)\nm = [0, 2]\nutility U = Y")
    assert_allclose(row_logliks(network, parameters, rows_of(D=[0, 1], Y=[1.0, 2.0])), normal([1, 0], 0, 1))


def test_uneven_noise_keeps_its_digits_in_a_batch():
    network, parameters = compiled("X ~ N(0, 1)\nY ~ N(X, 1e-22)\nZ ~ N(Y, 1)")
    found = row_marginals(network, parameters, rows_of(Z=[1.0, 3.0]), targets(["X"]))
    assert_allclose(found.logliks, normal([1, 3], 0, 2), rtol=1e-12)
    assert_allclose(found.marginals["X"].mean, [[0.5, 1.5]], rtol=1e-12)


def test_many_parents_that_are_each_seldom_empty():
    count, rng = 30, np.random.default_rng(0)
    text = "".join(f"Q{i} ~ Bernoulli(0.5)\na{i} = [0, 1]\n" for i in range(count))
    network, parameters = compiled(text + f"Y ~ N({' + '.join(f'a{i}[Q{i}]' for i in range(count))}, 1)")
    states, y = rng.integers(2, size=(count, 40)), rng.normal(15, 2, 40)
    states[range(count), range(count)] = -1
    rest, holed = states.clip(0).sum(axis=0), states.min(axis=0) < 0
    expected = np.logaddexp(normal(y, rest, 1), np.where(holed, normal(y, rest + 1, 1), -np.inf)) - count * np.log(2)
    assert_allclose(
        row_logliks(network, parameters, rows_of(Y=y, **{f"Q{i}": states[i] for i in range(count)})), expected
    )


def test_a_row_too_far_out_spoils_no_other():
    network, parameters = compiled("Q ~ Bernoulli(0.5)\nm = [0, 0]\nX ~ N(m[Q], 1)\nY ~ N(X, 1)")
    found = row_marginals(network, parameters, rows_of(Y=[1e300, 2.0]), targets(["X"]))
    assert_allclose(found.logliks, [-np.inf, normal(2, 0, 2)])
    assert_allclose(found.marginals["X"].mean, [[np.nan, 1]])


def test_no_rows():
    network, parameters = compiled("Y ~ N(m, 1)\nm = 0")
    rows = Rows(0, {"Y": np.zeros((1, 0))})
    assert row_logliks(network, parameters, rows).shape == (0,)
    assert row_marginals(network, parameters, rows, targets(["Y"])).marginals["Y"].mean.shape == (1, 0)
