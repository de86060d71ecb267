import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bndsl.lsp.outline import Outline
from bndsl_grammar.syntax import SETTINGS, STEPS

ROOT = Path(__file__).parents[3]
MODEL = """Z : {calm, storm}
`wind speed` : real[east, north]
Z[1] ~ Cat([0.5, 0.5])
Z[t] ~ Cat(A[Z[t-1]])
`wind speed`[t] ~ N(mu[Z[t]], 1)
"""


def suggested(line):
    return [suggestion.text for suggestion in Outline(MODEL + line).suggestions(len(MODEL + line))]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("query Z[2] | Z[1] = ", ["calm", "storm"]),
        ("Z[2] ~ Bernoulli(0.1, success = ", ["calm", "storm"]),
        ("query Z[2] | Z[1] = st", ["calm", "storm"]),
        ("query Z[2] | Z[1] in {calm, ", ["calm", "storm"]),
        ("Y[t] | Z[t-1] = ", ["calm", "storm"]),
        ("A = {calm: [1, 0], ", ["calm", "storm"]),
        ("query `wind speed`[3].", ["east", "north"]),
        ("query `wind speed`.ea", ["east", "north"]),
        ("# Z = ", []),
        ("Y[t] ~ Exponential(rate = 1) cen", ["censored if", "censored below if"]),
        ("Y[t] ~ Exponential(rate = 1) censored if Z[t] = ", ["calm", "storm"]),
    ],
)
def test_completion_follows_the_place(line, expected):
    assert suggested(line) == expected


def test_plates_and_groups_are_described():
    text = "plate i : 1..200\ngroup g\nu[i, g] ~ N(m[i], 1)\n"
    outline = Outline(text)
    found = {name: outline.hover(text.rindex(name)) for name in "igum"}
    assert found == {
        "i": "i : plate, 1..200",
        "g": "g : group",
        "u": "u : real, for each i, g",
        "m": "m : coefficient, 200 (i), no value",
    }
    assert [span.line for name in "ig" for span in outline.definitions(text.rindex(name))] == [1, 2]


def test_the_names_of_a_familys_arguments_are_suggested():
    assert {"shape =", "mean =", "rate =", "exp"} <= set(suggested("Y[t] ~ Gamma("))


TABLE = "Q : {a, b}\nR : {u, v}\nQ ~ Cat([0.5, 0.5])\nR ~ Cat(T[Q])\nY ~ N(a, 1)\n"


@pytest.mark.parametrize(
    ("typed", "rest", "expected"),
    [
        ("T = {", "", ["a", "b"]),
        ("T = {a: {", "}}", ["u", "v"]),
        ("T = [{u: 1, ", "", ["u", "v"]),
        ("T = {a: {u: 1, v: 0},  # first\n  ", "", ["a", "b"]),
        ("T = {a: {u: 1, v: 0},\n  b: {", "\nquery R", ["u", "v"]),
        ("T = {\n  ", "\n  b: [1, 0],\n}", ["a", "b"]),
    ],
)
def test_the_keys_of_a_value_are_the_states_of_their_level(typed, rest, expected):
    assert [found.text for found in Outline(TABLE + typed + rest).suggestions(len(TABLE + typed))] == expected


@pytest.mark.parametrize(("before", "after"), [("query R | Q = ", ""), ("query R | Q in {b, ", "}"), ("T = {", ": 1}")])
def test_a_state_is_not_taken_for_the_parameter_of_its_name(before, after):
    outline, offset = Outline(f"{TABLE}{before}a{after}"), len(TABLE + before)
    assert (outline.hover(offset), outline.definitions(offset)) == (None, [])
    assert outline.hover(TABLE.index("a, 1")).startswith("a : coefficient")


def test_a_query_that_lacks_a_value_is_a_fault_unless_learning_comes_first():
    [diagnostic] = Outline("x ~ N(m, 1)\nquery x").diagnostics
    assert ("needs a value for `m`" in diagnostic.message, diagnostic.span.line) == (True, 2)
    assert not Outline("x ~ N(m, 1)\nlearn\nquery x").diagnostics


def test_names_are_completed_as_they_must_be_written():
    assert {"`wind speed`", "Z", "mu", "Cat"} <= set(suggested("Y[t] ~ N("))
    assert "smooth" in suggested("smo")


def test_a_fault_elsewhere_does_not_hide_a_shape():
    assert Outline(MODEL + "Y ~ N(").hover(MODEL.index("A[")) == "A : probabilities, 2×2 (Z × Z), no value"


def test_a_variable_leads_to_each_of_its_lines_and_an_unset_parameter_to_its_use():
    outline = Outline(MODEL)
    assert [span.line for span in outline.definitions(MODEL.index("Z[t-1]"))] == [1, 3, 4]
    assert [span.line for span in outline.definitions(MODEL.index("mu"))] == [5]


@settings(max_examples=150)
@given(st.sampled_from(sorted((ROOT / "models").glob("*.bn"))), st.floats(0, 1), st.integers(0, 30))
def test_a_half_written_model_is_answered_anywhere(path, fraction, gap):
    text = path.read_text(encoding="utf-8")
    offset = int(fraction * len(text))
    outline = Outline(text[:offset] + text[offset + gap :])
    assert all(suggestion.text for suggestion in outline.suggestions(offset))
    assert bool(outline.definitions(offset)) <= bool(outline.hover(offset))


@pytest.mark.parametrize("word", STEPS + SETTINGS)
def test_the_textmate_grammar_colours_a_keyword_but_not_a_variable_of_its_name(word):
    patterns = json.loads((ROOT / "editors" / "vscode" / "bn.tmLanguage.json").read_text(encoding="utf-8"))["patterns"]
    openers = [pattern["match"] for pattern in patterns if pattern["match"].startswith("^")]
    assert any(re.match(opener, f"{word} X") for opener in openers)
    assert not any(re.match(opener, f"{word} ~ N(0, 1)") for opener in openers)
