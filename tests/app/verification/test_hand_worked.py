"""Answers as a student would give them: rounded, incomplete, and with the usual slips."""

import numpy as np
import pytest
from scipy import stats

import bndsl

LEAK = """Leak, Damp, Smell : {no, yes}
Leak  ~ Bernoulli(0.001)
Damp  ~ Bernoulli(d[Leak])
Smell ~ Bernoulli(s[Leak])
d = {no: 0.1, yes: 0.99}
s = {no: 0.2, yes: 0.4}
query Leak | Damp = no
joint Leak, Smell | Damp = yes
map Leak, Smell | Damp = yes
rank Smell, Damp for Leak
"""
PICNIC = """Rain, Cloud : {no, yes}
Rain  ~ Bernoulli(0.25)
Cloud ~ Bernoulli(c[Rain])
decision Go : {no, yes} | Cloud
utility Fun = fun[Rain, Go]
c = {no: 0.2, yes: 0.8}
fun = {no: {no: 0, yes: 10}, yes: {no: 0, yes: -20}}
solve
"""
RNG = np.random.default_rng(3)
YEAR = np.arange(1990.0, 2015.0)
Y = 0.3137 * YEAR - 611.4 + 0.2 * RNG.normal(size=25)
LINE = "input x\ny ~ N(a + b·x, v)\nlearn\nquery y | x = 2010 with interval = 0.95\n"


def checked(model, step, data=None, **entry):
    return bndsl.verify(bndsl.loads(model), {"steps": [{"step": step, **entry}]}, data=data)


def rounded(value, digits):
    if isinstance(value, dict):
        return {key: rounded(part, digits) for key, part in value.items()}
    if isinstance(value, list):
        return [rounded(part, digits) for part in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


@pytest.mark.parametrize("digits", [3, 4])
def test_the_rounding_of_correlated_coefficients_does_not_excuse_a_wrong_variance(digits):
    b, a = np.polyfit(YEAR, Y, 1)
    v = np.var(Y - a - b * YEAR)
    loglik = stats.norm(a + b * YEAR, np.sqrt(v)).logpdf(Y).sum()
    for variance, status in [(v, "agree"), (v * 25 / 23, "disagree")]:
        entry = rounded({"parameters": {"a": a, "b": b, "v": variance}, "loglik": loglik}, digits)
        assert checked(LINE, "learn", {"x": YEAR, "y": Y}, **entry).verdict == status


@pytest.mark.parametrize(("shares", "status"), [([0.571, 0.429, 0], "agree"), ([0.5, 0.375, 0.125], "disagree")])
def test_rounded_probabilities_may_include_a_zero(shares, status):
    model, data = "K : {a, b, c}\nK ~ Cat(p)\nlearn\n", {"K": list("aaaabbb")}
    assert checked(model, "learn", data, parameters={"p": shares}).verdict == status


def test_a_rounded_cross_validation_agrees_until_a_value_is_changed():
    model, data = "y ~ N(m, v)\nscore folds = 3\n", {"y": Y}
    (entry,) = rounded(bndsl.run(bndsl.loads(model), data=data, engine="exact").to_dict()["steps"], 4)
    assert checked(model, data=data, **entry).verdict == "agree"
    assert checked(model, data=data, **entry | {"loglik": entry["loglik"] + 0.5}).verdict == "disagree"
    entry["fits"][1]["parameters"]["v"] *= 1.01
    assert checked(model, data=data, **entry).verdict == "disagree"


@pytest.mark.parametrize(("level", "status"), [(0.95, "agree"), (0.9, "disagree"), (0.99, "disagree")])
def test_an_interval_alone_is_told_from_one_of_a_nearby_level(level, status):
    line = stats.linregress(YEAR - 2010, Y)
    low, high = stats.t(23, line.intercept, line.intercept_stderr).interval(level)
    interval = {"lower": {"y": low}, "upper": {"y": high}}
    assert checked(LINE, "query", {"x": YEAR, "y": Y}, interval=interval).verdict == status


def test_a_query_of_inputs_alone_has_no_log_evidence_and_explains_its_two_ranges():
    printed = repr(bndsl.run(bndsl.loads(LINE), data={"x": YEAR, "y": Y}, engine="exact"))
    assert "log evidence" not in printed
    assert "uncertainty of its mean" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ({"policy": {"Go": ["yes", "no"]}}, "agree"),
        ({"policy": {"Go": ["yes", "yes"]}}, "disagree"),
        ({"policy": {"Go": ["yes", "yes"]}, "expected_utility": 2.5}, "disagree"),  # 0.75·10 - 0.25·20
        ({"policy": {"Go": ["yes", "yes"]}, "expected_utility": 2.5, "optimal": False}, "agree"),
        ({"Policy": {"Go": ["yes", "yes"]}}, "partial"),
    ],
)
def test_a_policy_claims_to_be_optimal_unless_it_says_otherwise(entry, status):
    assert checked(PICNIC, "solve", **entry).verdict == status


# The joint weights given `Damp = yes` are 0.07992, 0.01998, 0.000594 and 0.000396, out of 0.10089.
TURNED = {"Smell": ["yes", "no"], "Leak": ["no", "yes"]}


@pytest.mark.parametrize(
    ("step", "entry", "status"),
    [
        ("query", {"exact": {"Leak": {"probs": {"no": 1.0, "yes": 1.11e-5}}}}, "agree"),
        ("joint", {"exact": {"probs": [[0.7921, 0.198], [0.0059, 0.0039]]}}, "agree"),
        ("joint", {"exact": {"states": TURNED, "probs": [[0.198, 0.0039], [0.7921, 0.0059]]}}, "agree"),
        ("joint", {"exact": {"states": TURNED, "probs": [[0.7921, 0.198], [0.0059, 0.0039]]}}, "disagree"),
        ("map", {"exact": {"states": {"Leak": "no", "Smell": "no"}}}, "agree"),
        ("map", {"exact": {"states": {"Leak": "no", "Smell": "yes"}}}, "disagree"),
        ("rank", {"order": ["Damp", "Smell"]}, "agree"),
        ("rank", {"order": ["Smell", "Damp"]}, "disagree"),
    ],
)
def test_the_natural_answer_to_a_step_is_judged(step, entry, status):
    assert checked(LEAK, step, **entry).verdict == status


@pytest.mark.parametrize(("weight", "status"), [(0.25, "agree"), (0.75, "disagree")])
def test_a_mixture_alone_is_judged(weight, status):
    model = "K : {a, b}\nK ~ Cat([0.25, 0.75])\nX ~ N(m[K], 1)\nm = {a: 0, b: 5}\nquery X\n"
    mixture = [{"weight": 1 - weight, "mean": 5, "cov": 1}, {"weight": weight, "mean": 0, "cov": 1}]
    assert checked(model, "query", exact={"X": {"mixture": mixture}}).verdict == status


def test_an_answer_under_a_wrong_key_is_named_and_ends_partial():
    run = checked(LEAK, "query", exact={"Leak": {"probs": {"YES": 0.5}}})
    assert run.verdict == "partial"
    assert "Unchecked: `exact/Leak/probs/YES`" in repr(run)


def test_only_the_given_numbers_are_shown_and_beside_the_sums():
    printed = repr(checked(LEAK, "query", exact={"Leak": {"probs": {"yes": 1.11e-5}}}))
    assert "1.1122e-05" in printed  # 0.00001 / 0.89911
    assert "log probability" not in printed


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"success": [{"variable": "Leak", "line": 2, "state": "no"}]}, "in the model it counts `yes`"),
        ({"question": "Leak | Damp = yes"}, "on line 7, but the file has a `question`"),
    ],
)
def test_results_that_contradict_the_model_are_an_error(more, message):
    entry = {"step": "query", "line": 7, "exact": {"Leak": {"probs": {"yes": 1.11e-5}}}}
    with pytest.raises(bndsl.Error, match=message):
        bndsl.verify(bndsl.loads(LEAK), {"steps": [entry], **more})
