import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import bndsl
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import random_network


def bits(table):
    independent = np.outer(table.sum(axis=1), table.sum(axis=0))
    return float((table[table > 0] * np.log2(table[table > 0] / independent[table > 0])).sum())


@given(st.integers(0, 10_000))
def test_discrete_information_equals_enumeration(seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 5, 1, vectors=False, zeros=0.15)
    about, *candidates = map(str, rng.permutation(network.discrete))
    value = network.sample(rng, 1)["X0"][:, 0]
    ranking = bndsl.loads(network.text()).rank(None, about, {"X0": value[0]})
    oracle = posterior(network, {"X0": value})
    assert dict(ranking) == pytest.approx({name: bits(oracle.probs(about, name)) for name in candidates}, abs=1e-10)
    assert list(ranking.values()) == sorted(ranking.values(), reverse=True)
    assert not ranking.integrated


def mixture_information(chances, means, sds):
    def surprise(x):
        parts = stats.norm.pdf(x, means, sds) * chances
        return sum(p * math.log2(p / parts.sum() / c) for p, c in zip(parts, chances, strict=True) if p > 1e-300)

    knots = np.sort(np.ravel(np.array(means)[:, None] + np.outer(sds, [-12, -3, 0, 3, 12])))
    return sum(integrate.quad(surprise, a, b, epsabs=1e-12)[0] for a, b in pairwise(knots))


@pytest.mark.parametrize(
    ("means", "sds"),
    [
        pytest.param([0, 1.5], [1, 2], id="overlapping"),
        pytest.param([0, 0.3], [1, 1e-3], id="a-spike-inside-a-wide-one"),
        pytest.param([1e6, 1e6 + 1e-3], [1e-3, 1e-3], id="far-from-zero"),
    ],
)
def test_information_in_a_number_is_integrated_and_says_so(means, sds):
    model = bndsl.loads(f"Q ~ Bernoulli(0.3)\nX ~ N(m[Q], sd = s[Q])\nm = {means}\ns = {sds}")
    expected = mixture_information([0.7, 0.3], np.subtract(means, means[0]), sds)
    assert model.rank("X", "Q")["X"] == pytest.approx(expected, abs=1e-7)
    assert model.rank("Q", "X")["Q"] == pytest.approx(expected, abs=1e-7)
    assert model.rank("X", "Q").to_dict()["numerical"] == ["X"]


def test_a_vector_tells_what_its_one_informative_direction_tells():
    model = bndsl.loads("Q ~ Bernoulli(0.3)\nX : real[2]\nX ~ N(m[Q], 1)\nm = [[0, 0], [0.9, 1.2]]")
    assert model.rank("X", "Q")["X"] == pytest.approx(mixture_information([0.7, 0.3], [0, 1.5], [1, 1]), abs=2e-4)


def test_gaussians_have_a_closed_form_and_a_copy_tells_all():
    ranking = bndsl.loads("X ~ N(0, 4)\nY ~ N(X, 1)\nCopy ~ N(2·X, 0)\nApart ~ N(0, 1)").rank(None, "X")
    assert dict(ranking) == {"Copy": math.inf, "Y": pytest.approx(math.log2(5) / 2), "Apart": 0}
    assert not ranking.integrated
    assert ranking.to_dict()["infinite"] == ["Copy"]


def test_evidence_separates_a_child_but_joins_a_spouse():
    model = bndsl.loads("X ~ N(0, 1)\nSpouse ~ N(0, 1)\nSeen ~ N(X + Spouse, 1)\nChild ~ N(Seen, 1)")
    assert dict(model.rank(None, "X", {"Seen": 1})) == {"Spouse": pytest.approx(-math.log2(0.75) / 2), "Child": 0}
    assert dict(model.rank("Child", "X", {"Seen": 1})) == {"Child": 0}


def test_a_point_mass_gives_its_state_away():
    model = bndsl.loads("Q ~ Bernoulli(0.5)\nX ~ N(0, v[Q])\nv = [0, 1]")
    assert model.rank("X", "Q")["X"] == pytest.approx(1)


DRILLING = """
Oil : {dry, wet, soaking}
Oil ~ Cat([0.5, 0.3, 0.2])
Seismic : 1..3
Seismic ~ Cat(pattern[Oil])
decision Drill : {yes, no}
Gusher ~ Bernoulli(gush[Drill])
utility Profit = payoff[Drill, Oil]
pattern = [[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0.1, 0.4, 0.5]]
payoff = [[-70, 50, 200], 0]
gush = [0.2, 0]
"""


@pytest.mark.parametrize("variance", [1e10, 1e14, 1e17])
def test_a_precise_reading_under_a_vague_prior_has_finite_information(variance):
    model = bndsl.loads(f"X ~ N(0, {variance})\nY ~ N(X, 1e-3)\nZ ~ N(X, 1)\nCopy ~ N(3·X, 0)")
    ranking = model.rank(about="X")
    expected = {name: math.log2(1 + variance / noise) / 2 for name, noise in (("Y", 1e-3), ("Z", 1))}
    assert dict(ranking) == pytest.approx(expected | {"Copy": math.inf}, abs=1e-4)
    assert ranking.verify().status == "agree"
    assert model.rank(about="X", evidence={"Z": 2})["Copy"] == math.inf


def test_the_value_of_information_is_that_of_the_textbook():
    assert dict(bndsl.loads(DRILLING).rank()) == pytest.approx({"Oil": 35, "Seismic": 12.5, "Gusher": 0})


def test_the_value_of_information_given_evidence():
    model = bndsl.loads(DRILLING)
    assert model.rank("Oil", evidence={"Seismic": 1})["Oil"] == pytest.approx((0.09 * 50 + 0.02 * 200) / 0.41)
    with pytest.raises(bndsl.Error, match="depends on a decision"):
        model.rank("Oil", evidence={"Gusher": 1})


def test_a_component_is_ranked_against_the_others():
    model = bndsl.loads("X : real[3]\nX ~ N(0, [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]])")
    assert dict(model.rank(None, "X.1", {"X.3": 1})) == pytest.approx({"X.2": -math.log2(0.75) / 2})
    with pytest.raises(bndsl.Error, match="is given"):
        model.rank(None, "X.3", {"X.3": 1})


def test_soft_evidence_weighs_the_joint_table():
    model = bndsl.loads("A ~ Bernoulli(0.3)\nB ~ Bernoulli([0.1, 0.8][A])")
    table = np.array([[0.7 * 0.9, 0.7 * 0.1], [0.3 * 0.2, 0.3 * 0.8]]) * [0.2, 0.8]
    assert model.rank(None, "A", {"B": {0: 0.2, 1: 0.8}})["B"] == pytest.approx(bits(table / table.sum()))


def test_a_long_chain_is_ranked_on_both_sides_of_a_variable():
    lines = ["X0 ~ N(0, 1)", *(f"X{i} ~ N(X{i - 1}, 1)" for i in range(1, 150))]
    found = bndsl.loads("\n".join(lines)).rank(about="X80", evidence={"X149": 2})
    cov = np.minimum.outer(np.arange(1, 151), np.arange(1, 151))
    cov = cov - np.outer(cov[-1], cov[-1]) / cov[-1, -1]
    others = [i for i in range(149) if i != 80]
    expected = -np.log2(1 - cov[80, others] ** 2 / cov[80, 80] / cov[others, others]) / 2
    assert [found[f"X{i}"] for i in others] == pytest.approx(expected, rel=1e-9)
