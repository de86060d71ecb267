import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import random_network


@given(st.integers(0, 10_000))
def test_effects_equal_enumeration(seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 4, 3, vectors=False)
    cause, outcome, seen = map(str, rng.permutation(list(network.nodes))[:3])
    value = network.sample(rng, 1)[seen][..., 0]
    evidence = {seen: f"s{value}" if seen in network.discrete else value[0]}

    def level(setting):
        found = posterior(network, {seen: value}, do={cause: setting})
        return found.probs(outcome) if outcome in network.discrete else found.moments(outcome)[0]

    if cause in network.discrete:
        base, settings = 0, {f"s{state}": state for state in range(1, network.nodes[cause].size)}
    else:
        base = posterior(network, {seen: value}).moments(cause)[0]
        settings = {"+1": base + 1}
    effect = bndsl.loads(network.text()).effect(cause, outcome, evidence)
    assert list(effect) == list(settings)
    for key, setting in settings.items():
        found = list(effect[key].values()) if outcome in network.discrete else [effect[key]]
        assert_allclose(found, level(setting) - level(base), atol=1e-9)


def test_an_effect_is_averaged_over_the_inputs_of_the_data():
    model = bndsl.loads("""
        input x
        T ~ Bernoulli(0.5)
        y ~ N(slope[T]·x + x^2, 1)
        slope = [1, 4]
    """)
    data = {"x": [1.0, 1.0, 4.0]}
    assert model.effect("T", "y", data=data)["1"] == pytest.approx(3 * 2)
    assert model.effect("x", "y", data=data)["+1"] == pytest.approx(2.5 + 2 * 2 + 1)
    assert model.effect("T", "y", {"x": 10}, data=data)["1"] == pytest.approx(30)
    with pytest.raises(bndsl.Error, match="`x`"):
        model.effect("T", "y")


@pytest.mark.parametrize("young_frail", [0.01, 0])
def test_evidence_selects_the_rows_that_make_it_probable(young_frail):
    model = bndsl.loads(f"""
        input old : {{no, yes}}
        frail ~ Bernoulli([{young_frail}, 0.9][old])
        treat ~ Bernoulli(0.5)
        ill ~ Bernoulli([[0.1, 0.1], [0.8, 0.3]][old, treat])
    """)
    effect = model.effect("treat", "ill", {"frail": 1}, data={"old": ["no", "no", "yes"]})
    assert effect["1"]["1"] == pytest.approx(-0.5 * 0.9 / (0.9 + 2 * young_frail))
    assert effect.verify().status == "agree"


def test_rows_are_weighted_by_evidence_that_needs_an_integral():
    model = bndsl.loads("input x\nu ~ N(x, 1)\nT ~ Bernoulli(0.5)\ny ~ Bernoulli(Phi(u + [0, 1][T]))")
    grid = np.linspace(1, 12, 20001)
    density = stats.norm.pdf(grid, 0) + stats.norm.pdf(grid, 2)
    expected = np.trapezoid(density * (stats.norm.cdf(grid + 1) - stats.norm.cdf(grid))) / np.trapezoid(density)
    effect = model.effect("T", "y", {"u": "> 1"}, data={"x": [0.0, 2.0]})
    assert effect["1"]["1"] == pytest.approx(expected, abs=1e-6)
    assert effect.verify().status == "agree"


def test_an_effect_on_a_later_step():
    model = bndsl.loads("X[1] ~ N(0, 1)\nX[t] ~ N(0.5·X[t-1], 1)")
    assert model.effect("X[2]", "X[5]")["+1"] == pytest.approx(0.125)


def learned_effect(truth, model, rows=3000):
    data = bndsl.loads(truth).sample(rows, seed=1).drop("U")
    return bndsl.loads(model).learn(data).model.effect("X", "Y")


CONFOUNDED = "U ~ N(0, 1)\nZ ~ N(0, 1)\nX ~ N(U + Z, 1)\nM ~ N(X, 1)\nY ~ N(2·M + 3·U, 1)"


def test_a_hidden_confounder_is_flagged():
    effect = learned_effect(CONFOUNDED, "hidden U\nU ~ N(0, 1)\nX ~ N(a·U, vx)\nY ~ N(b·X + c·U, vy)")
    assert effect.identified is False
    assert "`U`" in effect.to_dict()["warning"]
    assert "Not identified" in repr(effect)


def test_a_front_door_is_not_flagged():
    model = "hidden U\nU ~ N(0, 1)\nX ~ N(a·U, vx)\nM ~ N(d·X, vm)\nY ~ N(b·M + c·U, vy)"
    effect = learned_effect(CONFOUNDED, model)
    assert (effect.identified, effect.warning) == (True, None)
    assert effect["+1"] == pytest.approx(2, abs=0.2)


def test_an_instrument_identifies_the_effect_by_linearity_alone():
    effect = learned_effect(CONFOUNDED, "hidden U\nU ~ N(0, 1)\ninput Z\nX ~ N(a·U + d·Z, vx)\nY ~ N(b·X + c·U, vy)")
    assert effect.identified
    assert "assumed form" in effect.warning


@pytest.mark.parametrize("outcome", ["Bernoulli(p[S, X])", "N(m[S, X], v)"])
def test_a_combination_that_no_row_shows_is_flagged_only_where_it_counts(outcome):
    model = bndsl.loads(f"S ~ Bernoulli(s)\nX ~ Bernoulli(x[S])\nY ~ {outcome}")
    data = {"S": [0, 0, 0, 0, 1, 1, 1], "X": [0, 0, 1, 1, 0, 0, 0], "Y": [0, 1, 1, 0, 0, 1, 1]}
    fitted = model.learn(data).model
    assert "no row shows" in fitted.effect("X", "Y").warning
    assert fitted.effect("X", "Y", {"S": 0}).identified


def test_an_effect_through_arithmetic_is_taken_only_at_the_rows_of_the_data():
    x = np.array([1.0, 2, 3, 4])
    fit = bndsl.loads("input x\ny ~ N(a + b·log(x), v)").learn({"x": x, "y": [1, 2.5, 3, 3.9]})
    assert fit.model.effect("x", "y")["+1"] == pytest.approx(fit.parameters["b"] * np.log(1 + 1 / x).mean())


def test_a_policy_that_rests_on_an_option_that_no_row_tried_is_flagged():
    model = bndsl.loads("S ~ Bernoulli(p)\ndecision D : {none, drug} | S\nY ~ N(mu[S, D], v)\nutility U = Y")
    data = {"S": [0, 0, 0, 0, 1, 1], "D": ["none"] * 2 + ["drug"] * 4, "Y": [10, 11, 12, 13, 6, 7]}
    assert "no row shows" in repr(model.learn(data).model.solve())
    assert not model.learn(data | {"D": ["none", "drug"] * 3}).model.solve().warning


def test_the_unit_starts_from_the_causes_mean_over_the_datas_inputs():
    model = bndsl.loads("input z\nX ~ N(z, 1)\nY ~ N(X, 1)")
    effect = model.effect("X", "Y > 100", data={"z": [98.0, 101.0, 101.0]})
    assert effect["+1"] == pytest.approx(stats.norm.cdf(1) - 0.5)


@pytest.mark.parametrize("data", [None, {"z": [1.0, 2.0]}])
def test_a_cause_with_no_values_starts_from_zero(data):
    effect = bndsl.loads("input z\nX ~ N(w·z, v)\nY ~ N(X, 1)").effect("X", "Y > 0", data=data)
    assert effect["+1"] == pytest.approx(stats.norm.cdf(1) - 0.5)
