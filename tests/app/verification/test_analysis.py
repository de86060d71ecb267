"""The checks of `effect`, `rank` and `sensitivity`: right answers agree, and any changed number disagrees."""

import copy
import math
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import bndsl
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import random_network

MIXED = """
Q : {a, b, c}
X : real[2]
Q ~ Cat(p)
X ~ N(m[Q], S)
Y ~ N(w·X + 2·Z + 1, sd = s[Q])
Z ~ N(0.5, 2)
W ~ N(Y - X.1, 0.5)
p = [0.2, 0.8, 0]
m = [[0, 1], [2, -1], [1, 1]]
S = [[1, 0.3], [0.3, 2]]
w = [0.5, -1]
s = [1, 2, 0.5]
"""
COUNTS = "K ~ Bernoulli(0.3)\nx ~ N(K0[K], 1)\nn ~ Poisson(exp(0.2·x + [0, 1][K]))\ny ~ Poisson(r[K])\n"
COUNTS += "B : {u, v}\nB ~ Cat(softmax([0, 1]·x + [[0, 0], [0, 1]][K]))\nK0 = [0, 1]\nr = [0, 3]\n"
INPUTS = """
input x
input g : {u, v}
T ~ Bernoulli([0.2, 0.7][g])
y ~ N([1, 4][T]·x + x^2, 1)
z ~ N(y, 1)
data "d.csv"
"""
CHAIN = """
S[1] ~ Bernoulli(0.5)
S[t] ~ Bernoulli([0.2, 0.9][S[t-1]])
Y[1] ~ N(1, 1)
Y[t] ~ N([0.5, 0.9][S[t]]·Y[t-1], 1)
"""
TIED = """
X : real[2]
R : 1..3
Q ~ Bernoulli(0.4)
X ~ N(m[Q], V[Q])
R ~ Cat(T[Q])
m = [0, [1, 2]]
V = 2
T = [[0.2, 0.3, 0.5], [0.2, 0.3, 0.5]]
"""
DRILLING = (
    "Oil ~ Bernoulli(0.4)\nA ~ Bernoulli([0.2, 0.7][Oil])\nB ~ Bernoulli([0.1, 0.6][Oil])\ndecision D : {yes, no}\n"
    "utility U = [[-70, 90], 0][D, Oil]\n"
)

STEPS = {
    "effect-of-states": MIXED + "effect Q on Y, X, Y > 1 | W = 2",
    "effect-from-a-mean": MIXED + "effect Z on Q, Y > 1 | W = 2, X.2 = 0",
    "effect-lost-in-the-noise": "T ~ Bernoulli(0.5)\nY ~ N([0, 1e-4][T], 100)\neffect T on Y",
    "effect-on-a-rare-state": "T ~ Bernoulli(0.5)\nY ~ Bernoulli([1e-9, 3e-9][T])\nZ ~ N([0, 1][Y], 1)\neffect T on Z",
    "effect-on-a-count": COUNTS + "effect K on n, y > 2, B | x = 1",
    "effect-of-a-count": "K ~ Poisson(2.5)\nY ~ N(1 + 2·K, 1)\neffect K on Y > 8",
    "effect-over-rows": INPUTS + "effect T on y | z = 3",
    "effect-of-an-input": INPUTS + "effect x on y",
    "effect-of-a-discrete-input": INPUTS + "effect g on y",
    "effect-in-a-series": CHAIN + "effect Y[2] on Y[5] | S[3] = 1",
    "effect-under-a-policy": DRILLING.replace("no}", "no} | A") + "solve\neffect Oil on D",
    "rank-for-a-state": MIXED + "rank for Q | W = 2",
    "rank-for-a-number": MIXED + "rank Q, Y for X.1 | W = 2",
    "rank-gaussians": "X ~ N(0, 4)\nY ~ N(X, 1)\nCopy ~ N(2·X, 0)\nrank for X",
    "rank-beside-a-vague-prior": "X ~ N(0, 1e20)\nY ~ N(X, 1e-6)\nZ ~ N(X, 1e-6)\nrank for X | Y = 1",
    "rank-a-point-mass": "Q ~ Bernoulli(0.5)\nX ~ N(0, [0, 1][Q])\nY ~ N(0, [1e-6, 1][Q])\nrank for Q",
    "rank-a-rare-fault": "Q ~ Bernoulli(1e-5)\nX ~ N([0, 3][Q], 1)\nA ~ Bernoulli([0.1, 0.9][Q])\nrank for Q",
    "rank-for-utility": DRILLING + "rank Oil, B for utility | A = 1",
    "sensitivity-of-a-state": MIXED + "sensitivity Q = a | W = 2, X.2 = 0",
    "sensitivity-of-a-tail": MIXED + "sensitivity Y > 1 | W = 2, do(Z = 1)",
    "sensitivity-with-counts": COUNTS + "sensitivity y > 0 | x = 1, n = 2, B = v",
    "sensitivity-in-a-series": CHAIN + "sensitivity Y[2] | Y[4] = 1",
    "sensitivity-without-noise": "Q ~ Bernoulli(0.3)\nX ~ N([1, 2][Q], 0)\nY ~ N([3, 4][Q], 1)\nsensitivity Y | X = 1",
    "sensitivity-of-the-impossible": "A ~ Bernoulli(0.3)\nB ~ Bernoulli([0, 0.5][A])\nC ~ Bernoulli([0, 0.5][B])\n"
    "sensitivity C = 1 | A = 0",
    "sensitivity-when-tied": TIED + "tied T, V\nspherical V\nsensitivity R = 1 | X = [1, 1], R in {1, 2}",
}


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(item, (*path, key))
    elif isinstance(value, float) and abs(value) > 1e-10:
        yield path


@pytest.mark.parametrize("text", STEPS.values(), ids=STEPS)
def test_a_right_answer_agrees_and_a_changed_number_does_not(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d.csv").write_text("x,g\n1,u\n1,u\n4,v\n2,u\n")
    result = bndsl.run(bndsl.loads(text), engine="exact").outcomes[-1].result
    entry, found = result.to_dict(), result.verify()
    assert (found.status, found.unchecked) == ("agree", ())
    every = list(paths(entry))
    for number in np.random.default_rng(0).permutation(len(every))[:5]:
        changed, (*above, key) = copy.deepcopy(entry), every[number]
        reduce(getitem, above, changed)[key] *= -1 if number % 2 else 1.2
        assert verify(result.problem, changed, Sampling()).status == "disagree", every[number]


def verdict(text, **entry):
    model = bndsl.loads(text)
    return bndsl.verify(model, {"steps": [{"step": model.program.steps[-1].keyword, **entry}]}).outcomes[0].verdict


@pytest.mark.parametrize("seed", range(8))
def test_levels_equal_enumeration(seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 3, 3, vectors=False)
    seen, outcome = map(str, rng.permutation(network.continuous)[:2])
    value = network.sample(rng, 1)[seen][:, 0]
    levels = {
        f"s{state}": posterior(network, {seen: value}, do={"Q0": state}).moments(outcome)[0][0]
        for state in range(network.nodes["Q0"].size)
    }
    assert verdict(f"{network.text()}\neffect Q0 on {outcome} | {seen} = {value[0]}", levels=levels).status == "agree"


def test_an_effect_is_shown_beside_its_sampled_estimate(command):
    Path("m.bn").write_text("U ~ N(0, 1)\nT ~ Bernoulli(0.5)\nY ~ N(U + [0, 0.5][T], [1, 4][T])\neffect T on Y")
    assert "MCMC" in command("run", "m.bn")
    [estimate] = bndsl.load("m.bn").effect("T", "Y").verify().estimates.values()
    assert 0 < abs(estimate.value - 0.5) < 5 * estimate.se < 0.1


def test_answers_worked_by_hand():
    gaussians = "X ~ N(m, 3)\nY ~ N(X, 1)\nCopy ~ N(2·X, 0)\nm = 0\n"
    assert verdict(gaussians + "sensitivity X | Y = 2", value=1.5, exact={"m": 0.25}).status == "agree"
    assert verdict(gaussians + "rank for X", exact={"Y": 1}, infinite=["Copy"]).status == "agree"
    assert verdict(gaussians + "rank for X", exact={"Copy": 30}).status == "disagree"
    assert verdict(gaussians + "rank for X", infinite=["Y"]).status == "disagree"
    assert verdict(gaussians + "effect Y on Copy", exact={"+1": 0}).status == "agree"
    assert verdict(gaussians + "rank for Copy | Y = 0", exact={"X": math.inf}).status is None
    assert verdict(DRILLING + "rank for utility", exact={"Oil": 36}, expected_utility=0).status == "agree"


def without(entry, label, *keys):
    return {key: {k: v for k, v in entry[key].items() if k != label} for key in keys}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda entry: {"order": entry["order"][::-1]}, "is ranked above"),
        (lambda entry: {"order": ["Oil", "Oil", "A"]}, "exactly once"),
        (lambda entry: without(entry, "Oil", "exact") | {"order": entry["order"][1:]}, "exactly once"),
        (lambda entry: without(entry, "Oil", "exact"), "leaves out the score of `Oil`"),
    ],
)
def test_a_ranking_must_be_whole_and_in_order(edit, words):
    entry = bndsl.loads(DRILLING).rank().to_dict()
    assert words in verdict(DRILLING + "rank for utility", **entry | edit(entry)).reason


def test_a_whole_list_of_derivatives_may_leave_out_none():
    entry = bndsl.loads(MIXED).sensitivity("Y", evidence={"W": 2}).to_dict()
    found = verdict(MIXED + "sensitivity Y | W = 2", **entry | without(entry, "s[b]", "exact", "parameters"))
    assert found.reason == "the result leaves out the derivative in `s[b]`"


@pytest.mark.parametrize(
    ("text", "identified"),
    [
        pytest.param("hidden U\nU ~ N(0, 1)\nX ~ N(a·U, v)\nY ~ N(b·X + c·U, w)", False, id="hidden-confounder"),
        pytest.param("hidden U\nX ~ N(a, v)\nU ~ N(c·X, u)\nY ~ N(b·U, w)", True, id="hidden-mediator"),
        pytest.param("S ~ Bernoulli(0.5)\ninput X\nY ~ N(b[S]·X, w)", False, id="a-state-that-no-row-shows"),
    ],
)
def test_whether_an_effect_is_identified_is_checked(text, identified):
    data = bndsl.loads("S ~ Bernoulli(0)\nX ~ N(0, 1)\nY ~ N(2·X, 1)").sample(100, seed=0)
    result = bndsl.loads(text).learn(data).model.effect("X", "Y")
    for claim in (True, False):
        found = verify(result.problem, result.to_dict() | {"identified": claim}, Sampling())
        assert found.status == ("agree" if claim == identified else "disagree")


def test_a_disagreement_names_the_number_with_both_values():
    found = verdict("A ~ Bernoulli(p)\nB ~ Bernoulli(p)\nC := A and B\np = 0.3\nsensitivity C = yes", exact={"p": -0.6})
    assert found.reason == "the derivative in `p` is 0.6 by NumPyro and -0.6 in the result"


def test_a_question_with_no_closed_form_is_unchecked():
    found = verdict("K ~ Poisson(2)\nY ~ N(K, 1)\nsensitivity Y", value=2)
    assert (found.status, [part.path for part in found.unchecked]) == (None, ["value"])


@pytest.mark.parametrize("step", ["sensitivity Q = a", "rank for Q"])
def test_a_label_that_the_model_lacks_is_an_error(step):
    with pytest.raises(bndsl.Error, match="`exact/nothing` must be"):
        verdict(MIXED + step, exact={"nothing": 1})
