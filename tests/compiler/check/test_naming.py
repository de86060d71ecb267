"""Lines whose names contradict their meaning are refused, and their neighbours are not."""

import pytest

from bndsl_compiler.ir.network import success_states
from tests.compiler.check.reading import checked, diagnostics

AFFIRMATIVE_FIRST = [
    *("present, absent", "on, off", "T, F", "y, n", "POS, NEG", "Positive, Negative", "success, failure"),
    *("X, notX", "rain, no_rain", "smoker, nonsmoker", 'smoker, "non-smoker"', "employed, unemployed", "pass, fail"),
    *("test_positive, test_negative", '"HIV+", "HIV-"', '"+", "−"', 'A, "¬A"', "fever, none", "ja, nein"),
    *("Cancer, NoCancer", "has_cancer, no_cancer", "active, inactive", "heavy_rain, noheavy_rain"),
]
OTHERS = [
    *("absent, present", "off, on", "F, T", "ok, failed", "ok, failure", "low, high", "a, b", "m, f", "y, z"),
    *("heads, tails", "normal, abnormal", "no_rain, rain", "south, north", "on_time, late", '"-1", "-2"', "2, 3"),
    *('"0-9", "10-19"', '"<65", "65+"', '"young", "middle-aged"', "3, -3"),
]
LINES = ["D ~ Bernoulli(0.1{})", "D ~ NoisyOr(0.1{})", "D[t] ~ Bernoulli(p{})"]


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("states", AFFIRMATIVE_FIRST)
def test_an_affirmative_first_state_needs_success(states, line):
    [diagnostic] = diagnostics(f"D : {{{states}}}; {line.format('')}")
    assert "success =" in diagnostic.message and "fmt --upgrade" in diagnostic.hint
    for number, state in enumerate(states.split(", ")):
        network = checked(f"D : {{{states}}}; {line.format(f', success = {state}')}").network
        assert success_states(network, "D") == {2: network.variables["D"].states[number]}


@pytest.mark.parametrize("states", OTHERS)
def test_other_pairs_mean_the_second_state(states):
    assert checked(f"D : {{{states}}}; D ~ Bernoulli(0.1)").network.nodes["D"][0].distribution.success == 1


@pytest.mark.parametrize("name", ["sd", "SD", "std", "stdev", "std_dev", "sd_y", "y_sd", "noiseSD", "sdy", "sd1"])
@pytest.mark.parametrize("form", ["{}", "{}[Q]", "2·{}", "{}·x"])
def test_a_standard_deviation_is_not_taken_for_a_variance(name, form):
    spread, head = form.format(name), "input x; input Q : {a, b}; "
    [diagnostic] = diagnostics(f"{head}Y ~ N(0, {spread})")
    assert (
        f"`sd = {spread}`" in diagnostic.hint
        and f"`var = {spread}`" in diagnostic.hint
        and "fmt --upgrade" in diagnostic.hint
    )
    assert checked(f"{head}Y ~ N(0, var = {spread})") and checked(f"{head}Y ~ N(0, sd = {spread})")


@pytest.mark.parametrize("name", ["sigma", "σ", "σ₁", "sigma_y", "sigma1", "se", "scale", "prec", "y_precision"])
def test_other_names_that_are_no_variance(name):
    for head in ("", f"input {name}; "):
        [diagnostic] = diagnostics(f"{head}Y ~ N(0, {name})")
        assert "is a variance" in diagnostic.message


@pytest.mark.parametrize(
    "spread",
    ["Sigma", "Σ", "sigma2", "σ2", "sigma2_y", "sigma_sq", "s", "tau", "v_sd", "prec_var", "sd^2", "se^2", "se·se"],
)
def test_names_that_may_be_a_variance(spread):
    assert checked(f"input se; Y ~ N(se, {spread})")


SORTED = "Q ~ Cat(p); p = {bad: 0.2, ok: 0.3, good: 0.5}; "


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("D : {a, b}; D ~ Bernoulli(0.1, success = c)", "not a state"),
        ("D ~ Bernoulli(0.1, success = present)", "D : {present, …}"),
        ("D ~ Bernoulli(0.1, sucess = 1)", "Did you mean `success`"),
        ("D ~ NoisyOr(0.1, success = 1, success = 0)", "set twice"),
        ("D : {a, b}; D ~ Cat(p, success = a)", "not an option"),
        ("A ~ Bernoulli(0.1); D : {pos, neg}; D := A", "{neg, pos}"),
        ("A : {on, off}; A ~ Bernoulli(0.1, success = on); D := A", "neither true nor false"),
        ("Y ~ N(m, 1); prior m ~ N(0, sd)", "named like a standard deviation"),
        (SORTED + "query Q | Q ~ likelihood([1, 2, 3])", "likelihood({bad: …, good: …, ok: …})"),
        (SORTED + "simulate 5 | Q ~ likelihood([1, 2, 1/3])", "map"),
        (SORTED + "query Q | Q in bad..good", "range"),
        ("Q ~ Cat(p); D ~ NoisyOr(0.5 if Q in bad..good)", "range"),
    ],
)
def test_faults(text, words):
    [diagnostic] = diagnostics(text)
    assert words in f"{diagnostic.message} {diagnostic.hint}"


def test_sorted_integers_have_ranges():
    assert checked("K ~ Cat(p); p = {10: 0.2, 2: 0.3, 1: 0.5}; query K | K in 2..10")
