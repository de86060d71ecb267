import json
from pathlib import Path

import numpy as np
import pytest

import bndsl
from benchmarks.mutations import MODELS, mutated, paths
from bndsl.verification.answer import Answer, rounding

SCREENING = """Ill, Positive : {no, yes}
Ill      ~ Bernoulli(0.01)
Positive ~ Bernoulli(detect[Ill])
detect = {no: 0.05, yes: 0.9}
query Ill | Positive = yes
query Ill | Positive = no
"""
FITTED = "x ~ N(m, v)\nrandom\nsimulate 40\nlearn\nquery x\n"


def ill(probability, **more):
    return {"step": "query", "exact": {"Ill": {"probs": {"yes": probability}}}, **more}


@pytest.fixture
def verify(command):
    def call(results, *options, model=SCREENING, status=0):
        Path("m.bn").write_text(model)
        Path("r.json").write_text(results if isinstance(results, str) else json.dumps(results))
        return command("verify", "m.bn", "r.json", *options, status=status)

    return call


@pytest.mark.parametrize("name", sorted(path.stem for path in MODELS.glob("*.bn")))
def test_the_gallery_agrees_in_full_until_one_number_is_changed(name):
    model, rng = MODELS / f"{name}.bn", np.random.default_rng(list(name.encode()))
    results = json.loads(json.dumps(bndsl.run(model, engine="exact").to_dict()))
    found = bndsl.verify(model, results).to_dict()
    assert [(step["verdict"], step["unchecked"]) for step in found["steps"]] == [("agree", [])] * len(results["steps"])
    for position in rng.permutation(len(results["steps"]))[:2]:
        *earlier, entry = results["steps"][: position + 1]
        numbers = list(paths(entry))
        path = numbers[rng.integers(len(numbers))]
        kept = [step for step in earlier if step["step"] in ("learn", "solve")]
        changed = bndsl.verify(model, results | {"steps": [*kept, mutated(entry, path, rng)]})
        assert changed.outcomes[-1].status == "disagree", path


def test_a_rounded_answer_worked_by_hand_agrees(verify):
    printed = verify({"steps": [ill(0.154, line=5)]}, "--strict")  # 0.009 / (0.009 + 0.0495)
    assert "given" in printed
    assert printed.rstrip().endswith("✓ agree: 1 step compared")


def test_entries_are_paired_by_line_or_else_in_order(verify):
    verify({"steps": [ill(0.00106, line=6), ill(0.154, line=5)]})
    verify({"steps": [ill(0.154, line=50), ill(0.00106, line=60)]})
    assert "See `query` on line 5" in verify({"steps": [ill(0.00106), ill(0.154)]}, status=3)


def test_a_number_that_no_check_reads_makes_the_verdict_partial(verify):
    results = {"steps": [ill(0.154, line=5, odds=0.18)]}
    assert "~ partial: 1 step compared. Unchecked: `odds` of `query` on line 5" in verify(results)
    found = json.loads(verify(results, "--json", "--strict", status=3))
    assert found["verdict"] == found["steps"][0]["verdict"] == "partial"
    assert [part["path"] for part in found["steps"][0]["unchecked"]] == ["odds"]


def test_a_run_with_a_step_that_is_only_sampled_is_partial(command):
    Path("m.bn").write_text("X ~ Beta(2, 2)\nK ~ Binomial(5, X)\nquery K | X = 0.5\nquery X | K = 2\n")
    closing = " ".join(command("run", "m.bn", "--strict", status=3).split())
    assert closing.endswith("~ partial: 2 steps (1 agree, 1 not compared). Unchecked: all of `query` on line 4")


def test_the_output_of_a_checked_run_is_verified_with_the_same_result(command, verify):
    Path("m.bn").write_text(FITTED)
    saved = command("run", "m.bn", "--json", "--seed", "4")
    assert json.loads(verify(saved, "--json", "--seed", "4", model=FITTED)) == json.loads(saved)
    assert json.loads(verify(saved, "--json", model=FITTED))["verdict"] == "agree"  # the rows follow the saved seed


def test_the_answer_to_a_question_is_verified_after_the_model_is_fitted(command, verify):
    Path("m.bn").write_text(FITTED)
    saved = json.loads(command("query", "m.bn", "x > 0", "--json", "--engine", "exact"))
    verify(saved, "--strict", model=FITTED)
    verify(saved | {"question": "x > 0 | do(x = -1)"}, model=FITTED, status=3)


@pytest.mark.parametrize("value", [-1.0, 1e6])
def test_a_wrong_fit_disagrees_whatever_later_steps_make_of_it(verify, value):
    results = bndsl.run(bndsl.loads(FITTED), engine="exact").to_dict()
    results["steps"][0]["parameters"]["v"] = value
    assert json.loads(verify(results, "--json", model=FITTED, status=3))["steps"][0]["verdict"] == "disagree"


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ('{"steps": [\n}', "r.json:2:1: error: this is not JSON"),
        ("[" * 100_000, "cannot read this as JSON"),
        ('{"steps": [], "steps": []}', "the key `steps` stands twice"),
        ([], "no list of `steps`"),
        ({"steps": [3]}, "entry 1 of `steps` does not name its `step`"),
        ({"steps": [{"step": "learn"}]}, "1 result of `learn`, and the model has 0 such steps"),
        ({"steps": [ill(0.154)]}, "Give each its `line` in the model: `5` or `6`"),
        ({"steps": [ill(0.154, line=4)]}, "the model has no `query` on line 4"),
        ({"steps": [ill("high", line=5)]}, "r.json: error: in the result of `query`, `exact/Ill/probs/yes` must be"),
        ({"steps": [{"step": "query", "line": 5, "exact": [1]}]}, "`exact` must be an object"),
        ({"steps": [ill(0.154, line=5)], "seed": -1}, "`seed` must be a whole number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unusable_results_are_an_error_that_names_the_cause(verify, results, message):
    assert message in verify(results, status=1)


def test_what_is_not_read_is_listed_at_its_highest_path():
    answer = Answer({"a": {"b": 1.0, "c": [[2.0], [3.0]], "d": "text", "e": None}, "f": {"g": 4}, "h": 5, "i": 6})
    answer["a"]["b"].number()
    answer["a"]["c"][0].numbers()
    answer["h"].unchecked("it is too large")
    answer.ignore("i")
    assert [part.path for part in answer.left_unchecked("")] == ["h", "a/c/1", "f"]
    assert [part.path for part in answer.left_unchecked("", compared=False)] == ["h", "a", "f"]


def test_rounding_is_half_a_unit_in_the_last_of_at_least_three_digits():
    assert rounding([0.5, 0.7079, -3992.42, 0, 1 / 3, np.nan]) == pytest.approx([5e-4, 5e-5, 5e-3, 0, 0, 0])
    assert rounding([2000, 170, 0.0042, 0.00421, 0.0004]) == pytest.approx([0.5, 0.5, 5e-5, 5e-6, 5e-7])
