"""Where other engines go quietly wrong, each against a closed form or exact fractions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.static.query import marginals
from tests.compiler.exact.static.helpers import answer, compiled, question
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import Continuous, RandomNetwork

pytestmark = pytest.mark.filterwarnings("error")


def lines(template, numbers):
    return "".join(template.format(i=i, before=i - 1, power=2**i) + "\n" for i in numbers)


def scalar(name, deviation, **weights):
    weights = {parent: np.array([[float(weight)]]) for parent, weight in weights.items()}
    return Continuous(name, (), np.zeros(1), weights, np.array([[float(deviation)]]))


@pytest.mark.parametrize(
    ("nodes", "given"),
    [
        pytest.param([scalar("A", 1e6), scalar("B", 1e-6, A=1)], {"B": 5}, id="vague-then-sharp"),
        pytest.param(
            [scalar("A", 1e5), scalar("B", 1e-4, A=1), scalar("C", 1e-4, A=1), scalar("D", 1e-4, A=2)],
            {"B": 5, "C": 5.0001},
            id="two-sharp-readings",
        ),
        pytest.param([scalar("A", 1e-100), scalar("B", 1e-100, A=1)], {"B": 1e-100}, id="tiny"),
        pytest.param([scalar("A", 1e100), scalar("B", 1e100, A=1)], {"B": 1e100}, id="huge"),
        pytest.param(
            [scalar("X0", 1)]
            + [scalar(f"X{i}", 1, **{f"X{i - 1}": 50}) for i in range(1, 12)]
            + [scalar(f"Y{i}", 1, **{f"X{i}": 1}) for i in range(12)],
            {f"Y{i}": i % 3 for i in range(12)},
            id="explosive-but-observed",
        ),
        pytest.param(
            [scalar("A", 1), scalar("B", 3), scalar("S", 0, A=1, B=1), scalar("T", 0, A=2, B=2), scalar("U", 1, A=1)],
            {"S": 0.25, "T": 0.5, "U": 1},
            id="a-sum-given-twice",
        ),
    ],
)
def test_extreme_variances_match_exact_fractions(nodes, given):
    truth = RandomNetwork({node.name: node for node in nodes})
    given = {name: [float(value)] for name, value in given.items()}
    found = marginals(*compiled(truth.text()), question(truth.nodes, given))
    expected = posterior(truth, given, rational=True)
    assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-8)
    for name in truth.nodes:
        mean, cov = expected.moments(name)
        assert_allclose(found.marginals[name].mean, mean, rtol=1e-12, atol=1e-7 * math.sqrt(cov[0, 0]))
        assert_allclose(found.marginals[name].cov, cov, rtol=1e-7)


SPIKE = "Q ~ Bernoulli(0.999999)\nX | Q = 0 ~ N(0.1 + 0.2, 0)\nX | Q = 1 ~ N(0.3, 1e-30)\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(SPIKE + "query Q | X = 0.3", [1, 0], id="a-point-mass-outweighs-any-density"),
        pytest.param(SPIKE + "query Q | X = 0.3000001", [0, 1], id="a-point-mass-just-missed"),
        pytest.param(SPIKE + "query Q | X = 0.3, Q in {1}", [0, 1], id="a-point-mass-ruled-out"),
        pytest.param(
            "R ~ Bernoulli(0.5)\nQ ~ Bernoulli(c[R])\nc = [0, 1]\nv = [0, 1]\nw = [1, 0]\n"
            "A ~ N(0, v[R])\nB ~ N(0, w[Q])\nC ~ N(0, w[Q])\nquery Q | A = 0, B = 0, C = 0",
            [0, 1],
            id="the-fewest-densities-win-across-the-tree",
        ),
        pytest.param(
            "input a, b, c\nQ ~ Bernoulli(0.5)\nv = [0, 1]\nY ~ N(a + b - c, v[Q])\n"
            "query Q | a = 0.1, b = 0.2, c = 0.3, Y = 0",
            [1, 0],
            id="terms-that-cancel-to-rounding",
        ),
        pytest.param(
            "Q ~ Bernoulli(0.5)\nv = [0, 1]\nX ~ N(1000.1, 49)\nA ~ N(X, 0)\nB ~ N(X/3, 0)\nC ~ N(3·B, v[Q])\n"
            "query Q | A = 0.001, C = 0.001",
            [1, 0],
            id="certain-after-a-long-move",
        ),
        pytest.param(
            "Q ~ Bernoulli(0.5)\nm = [0, 1]\nY ~ N(m[Q], 1)\nquery Q | Y = 600",
            [math.exp(-599.5), 1],
            id="far-evidence-keeps-a-tiny-chance",
        ),
        pytest.param(
            "Q ~ Bernoulli(0.25)\np = [1e-200, 0.5]\nq = [0.5, 1e-200]\n"
            + lines("A{i} ~ Bernoulli(p[Q])\nB{i} ~ Bernoulli(q[Q])", range(3))
            + "query Q | A0 = 1, A1 = 1, A2 = 1, B0 = 1, B1 = 1, B2 = 1",
            [0.75, 0.25],
            id="chances-that-underflow-and-conflict",
        ),
        pytest.param(
            "Q ~ Bernoulli(0.5)\nR ~ Bernoulli(0.5)\n"
            "query Q | Q ~ likelihood([1e200, 3e200]), R ~ likelihood([1e200, 1e200])",
            [0.25, 0.75],
            id="likelihoods-that-overflow",
        ),
        pytest.param("Q ~ Bernoulli(0)\nquery Q | do(Q = 1)", [0, 1], id="do-needs-no-chance"),
        pytest.param("input Q : {a, b}\nY ~ N(0, 1)\nquery Q | Q = b", [0, 1], id="a-given-input"),
        pytest.param(
            "A : {only}\nA ~ Cat([1])\nQ ~ Cat(T[A, B])\nQ, B : {a, b}\nB ~ Cat([0.25, 0.75])\n"
            "T = [[[1, 0], [0, 1]]]\nquery Q",
            [0.25, 0.75],
            id="a-parent-of-one-state",
        ),
        pytest.param(
            "X : real[2]\nX ~ N(0, 1)\nQ : {a, b}\nQ ~ Cat(softmax(V·X.1))\nV = [0, 1]\nquery Q | X.1 = 2",
            [1 / (1 + math.e**2), 1 / (1 + math.e**-2)],
            id="a-gate-on-the-given-part-of-a-vector",
        ),
    ],
)
def test_chances(text, expected):
    assert_allclose(answer(text).marginals["Q"], expected, rtol=1e-10)


@pytest.mark.parametrize("first", [[], [(0, [0.5, 0.5])] * 2], ids=["at-once", "when-repeated"])
def test_a_query_that_underflows(first):
    network, parameters = compiled(
        "Q ~ Bernoulli(0.5)\np = [1e-200, 3e-200]\n" + lines("S{i} ~ Bernoulli(p[Q])", range(2))
    )
    for state, expected in [*first, (1, [0.1, 0.9])]:
        found = marginals(network, parameters, question(["Q"], {"S0": state, "S1": state}))
        assert_allclose(found.marginals["Q"], expected)
    assert found.log_evidence == pytest.approx(math.log(5) - 400 * math.log(10))


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("X > 0.3", 0.25),
        ("X >= 0.3", 0.75),
        ("X < 0.3", 0.25),
        ("X > 30.3", math.erfc(30 / math.sqrt(2)) / 4),
        ("X <= -29.7", math.erfc(30 / math.sqrt(2)) / 4),
    ],
)
def test_tails_count_point_masses_and_keep_their_digits(tail, expected):
    found = answer(f"Q ~ Bernoulli(0.5)\nX | Q = 0 ~ N(0.1·3, 0)\nX | Q = 1 ~ N(0.3, 1)\nquery {tail}")
    assert list(found.marginals.values()) == [pytest.approx(expected, rel=1e-10, abs=0)]


def switched_sum(count, shift):
    switches = lines("S{i} ~ Bernoulli(0.5)\na{i} = [0, " + shift + "]", range(count))
    return f"{switches}Y ~ N({' + '.join(f'a{i}[S{i}]' for i in range(count))}, 1)\nquery Y"


def test_past_the_limit_a_mixture_keeps_its_moments():
    listed, unlisted = (answer(switched_sum(count, "{power}")).marginals["Y"] for count in (12, 13))
    assert_allclose(np.sort(listed.components.means[:, 0]), np.arange(4096))
    assert unlisted.components is None
    assert_allclose([unlisted.mean[0], unlisted.cov[0, 0]], [8191 / 2, 1 + (8192**2 - 1) / 12])


def test_only_equal_components_are_listed_as_one():
    binomial = answer(switched_sum(4, "0.1")).marginals["Y"].components
    assert_allclose(binomial.weights * 16, [6, 4, 4, 1, 1])
    close = answer("Q ~ Bernoulli(0.5)\nm = [1e9, 1000000000.0001]\nY ~ N(m[Q], 1e-8)\nquery Y").marginals["Y"]
    assert len(close.components.weights) == 2


def test_a_long_chain_with_evidence():
    given = ", ".join(f"X{i} = {i}" for i in range(0, 600, 10))
    found = answer("X0 ~ N(0, 1)\n" + lines("X{i} ~ N(X{before}, 1)", range(1, 591)) + f"query | {given}").marginals
    steps = np.array([i for i in range(591) if i % 10])
    assert_allclose([found[f"X{i}"].mean[0] for i in steps], steps)
    assert_allclose([found[f"X{i}"].cov[0, 0] for i in steps], steps % 10 * (10 - steps % 10) / 10)


def test_a_long_chain_of_one_state():
    text = "".join(f"A{i} : {{only}}\n" for i in range(80)) + "A0 ~ Cat([1])\np = [[1]]\n"
    assert answer(text + lines("A{i} ~ Cat(p[A{before}])", range(1, 80)) + "query A79").marginals["A79"] == 1


def test_a_joint_across_a_long_chain():
    found = answer("X0 ~ N(0, 1)\n" + lines("X{i} ~ N(X{before}, 1)", range(1, 100)) + "joint X99, X3, X50 | X0 = 0")
    assert_allclose(found.moments.cov, np.minimum.outer([99, 3, 50], [99, 3, 50]))


def test_a_given_component_separates_its_children():
    sensors = lines("S{i} ~ Bernoulli(0.5)\nY{i} ~ N(m[S{i}] + X.1, 1)", range(40))
    given = ", ".join(f"Y{i} = 2" for i in range(40))
    found = answer(f"X : real[2]\nX ~ N(0, 1)\nm = [0, 2]\n{sensors}query S7, X | X.1 = 1, {given}").marginals
    assert_allclose(found["S7"], 0.5)
    assert_allclose(found["X"].cov, [[0, 0], [0, 1]])
