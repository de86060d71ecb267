from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bndsl
from bndsl_compiler.exact.static import filtering
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import RandomNetwork, random_network


def with_chance(network, name, index, step):
    """The rest of the row keeps its proportions; where it is all zeros, it shares evenly."""
    table = network.nodes[name].table.copy()
    row, others = table[index[:-1]], np.arange(table.shape[-1]) != index[-1]
    row[others] -= step * (row[others] / row[others].sum() if row[others].any() else 1 / others.sum())
    row[index[-1]] += step
    return RandomNetwork(network.nodes | {name: replace(network.nodes[name], table=table)})


@settings(max_examples=10)
@given(st.integers(0, 10_000), st.booleans())
def test_derivatives_in_tables_equal_differences_of_enumeration(seed, of_a_mean):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 3, 2, vectors=False, cases=0)
    node = network.nodes["Q1"]
    if seed % 2:  # chances of 0 and 1 take another path
        table = np.where(node.table == node.table.min(axis=-1, keepdims=True), 0, node.table)
        network = RandomNetwork(network.nodes | {"Q1": replace(node, table=table / table.sum(axis=-1, keepdims=True))})
    value = network.sample(rng, 1)["X0"][:, 0]

    def answer(changed):
        found = posterior(changed, {"X0": value})
        return found.moments("X1")[0][0] if of_a_mean else found.probs("Q0")[0]

    target = ("X1", None) if of_a_mean else ("Q0", "s0")
    found = bndsl.loads(network.text()).sensitivity(*target, {"X0": value[0]})
    assert found.value == pytest.approx(answer(network))
    for name in network.discrete:
        for index in np.ndindex(network.nodes[name].table.shape):
            step = 1e-7 if network.nodes[name].table[index] < 0.5 else -1e-7
            expected = (answer(with_chance(network, name, index, step)) - answer(network)) / step
            label = f"p_{name}[{', '.join(f's{state}' for state in index)}]"
            assert found.get(label, 0) == pytest.approx(expected, rel=1e-4, abs=1e-6), label


@pytest.mark.parametrize("stage_size", [1, 32])
@pytest.mark.parametrize(("seed", "target"), [(0, "X1"), (1, "X3"), (2, "X2 > 0.5"), (3, "X3 < 0"), (4, "Q0 = s0")])
def test_derivatives_in_gaussians_equal_differences_of_enumeration(seed, target, stage_size, monkeypatch):
    monkeypatch.setattr(filtering, "STAGE_SIZE", stage_size)
    rng = np.random.default_rng(seed)
    network = random_network(rng, 2, 5, vectors=False, cases=0)
    given = {name: cells[:, 0] for name, cells in network.sample(rng, 1).items() if name in ("X0", "X4")}

    def slope(name, field, change):
        answers = []
        for step in (1e-5, -1e-5):
            found = posterior(RandomNetwork(network.nodes | {name: replace(node, **{field: change(step)})}), given)
            asked, *tail = target.split()
            if asked == "Q0":
                answers.append(found.probs("Q0")[0])
            elif tail:
                answers.append(found.above(asked, 0, float(tail[1])) * (1 if tail[0] == ">" else -1))
            else:
                answers.append(found.moments(asked)[0][0])
        return pytest.approx((answers[0] - answers[1]) / 2e-5, rel=1e-5, abs=1e-7)

    def total(parameter):
        return sum(derivative for label, derivative in found.items() if label.partition("[")[0] == parameter)

    evidence = ", ".join(f"{name} = {value[0]}" for name, value in given.items())
    [found] = bndsl.run(bndsl.loads(f"{network.text()}sensitivity {target} | {evidence}"), engine="exact").results
    for name in network.continuous:
        node = network.nodes[name]
        assert total(f"m_{name}") == slope(name, "offset", lambda step, node=node: node.offset + step)
        assert total(f"v_{name}") == slope(name, "root", lambda step, node=node: np.sqrt(node.cov + step))
        for parent in node.weights:
            moved = slope(name, "weights", lambda step, w=node.weights, p=parent: w | {p: w[p] + step})
            assert total(f"w_{name}_{parent}") == moved


def test_a_node_without_noise_and_a_count_have_slopes_too():
    model = bndsl.loads("X ~ N(3, 1)\nY ~ N(w·X, 0)\nC ~ Poisson(r)\nZ ~ N(Y, 1)\nw = 2\nr = 4")
    assert model.sensitivity("Z")["w"] == pytest.approx(3)
    assert model.sensitivity("C")["r"] == pytest.approx(1)


def test_a_shared_chance_counts_every_use():
    model = bndsl.loads("A ~ Bernoulli(p)\nB ~ Bernoulli(p)\nBoth := A = 1 and B = 1\np = 0.3")
    assert dict(model.sensitivity("Both", "yes")) == {"p": pytest.approx(0.6)}


def test_a_chance_of_zero_has_a_slope_too():
    model = bndsl.loads("A ~ Bernoulli(a)\nB ~ Bernoulli(b[A])\na = 1e-6\nb = [0, 1]")
    assert model.sensitivity("A", 1, {"B": 1})["b[0]"] == pytest.approx(-(1 - 1e-6) / 1e-6, rel=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_derivatives_in_a_gaussian_equal_the_formula(unit):
    model = bndsl.loads(f"X ~ N(m, v)\nY ~ N(X, sd = s)\nm = 0\nv = {3 * unit**2}\ns = {unit}")
    found = model.sensitivity("X", evidence={"Y": 2 * unit})
    assert dict(found) == pytest.approx({"m": 1 / 4, "v": 2 / 16 / unit, "s": -12 / 16}, rel=1e-6)


def test_numbers_written_in_place_are_named_by_their_node_and_place():
    found = bndsl.loads("X ~ N(5, 1)\nY ~ N(2·X, 1)").sensitivity("Y")
    assert list(found.items())[:2] == [("Y at 2:7", pytest.approx(5)), ("X at 1:7", pytest.approx(2))]


PARENTS = "A ~ N(3, 1)\nB ~ N(5, 1)\n"


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        pytest.param(PARENTS + "Y ~ N(0.5·(A + B), 1)", "Y", {"Y at 3:7": 8}, id="over-a-sum"),
        pytest.param(PARENTS + "Y ~ N(0.5·(A - B), 1)", "Y", {"Y at 3:7": -2}, id="over-a-difference"),
        pytest.param(PARENTS + "Y ~ N(2·(A + 3), 1)", "Y", {"Y at 3:7 (2)": 3, "Y at 3:7 (6)": 1}, id="two-products"),
        pytest.param(
            PARENTS + "Q ~ Bernoulli(0.25)\nY ~ N([1, 2][Q]·(A + B), 1)",
            "Y",
            {"Y[1] at 4:7": 2},
            id="a-list-over-a-sum",
        ),
        pytest.param(  # the mean is c + w·c + w²·2
            "Y[1] ~ N(2, 1)\nY[t] ~ N(1 + 0.5·Y[t-1], 1)", "Y[3]", {"Y at 2:10": 1.5, "Y at 2:14": 3}, id="every-step"
        ),
    ],
)
def test_a_number_written_once_moves_everywhere_at_once(text, target, expected):
    found = bndsl.loads(text).sensitivity(target)
    assert {label: found[label] for label in expected} == pytest.approx(expected)
