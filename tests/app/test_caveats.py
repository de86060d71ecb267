"""An answer repeats the notes of `learn` on the values that it uses, and no others."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bndsl
from bndsl.steps.queries import POINT_ESTIMATES

COLLIDER = 'A : {a, b}\nB : {u, "v w", never}\nC : {no, yes}\nA ~ Cat(p)\nB ~ Cat(q)\nC ~ Cat(T[A, B])\n'
ROWS = {"A": list("aaaabb"), "B": ["u", "u", "v w", "v w", "u", "u"], "C": ["no", "yes"] * 3}
UNSEEN = "T[b, v w]"


def caveats(result):
    """Return the notes, but for the one that every query of a fitted model has."""
    return [note for note in result.notes if note != POINT_ESTIMATES]


@pytest.fixture(params=["learned", "reopened"])
def reopened(request):
    return (lambda model: model) if request.param == "learned" else (lambda model: bndsl.loads(model.text))


@pytest.mark.parametrize(
    ("ask", "named"),
    [
        pytest.param(lambda m: m.query("C", {"A": "b", "B": "v w"}), UNSEEN, id="observed"),
        pytest.param(lambda m: m.query("C"), UNSEEN, id="summed-over"),
        pytest.param(lambda m: m.query("C", {"A": "a"}, do={"B": "never"}), "T[a, never]", id="do"),
        pytest.param(lambda m: m.query("A", {"C": "yes"}), UNSEEN, id="through-the-evidence"),
        pytest.param(lambda m: m.joint(["A", "C"]), UNSEEN, id="joint"),
        pytest.param(lambda m: m.map(["C"], {"B": "v w"}), UNSEEN, id="map"),
        pytest.param(lambda m: m.effect("A", "C"), UNSEEN, id="effect"),
        pytest.param(lambda m: m.rank(["C"], "A"), UNSEEN, id="rank"),
        pytest.param(lambda m: m.sensitivity("C", "yes"), UNSEEN, id="sensitivity"),
        pytest.param(lambda m: m.score({"A": ["b"], "B": ["v w"], "C": ["no"]}), UNSEEN, id="score"),
        pytest.param(lambda m: m.query("A"), None, id="above-it"),
        pytest.param(lambda m: m.query("C", {"B": "u"}), None, id="another-combination"),
        pytest.param(lambda m: m.query("C", {"A": "a"}), None, id="a-combination-of-probability-0"),
        pytest.param(lambda m: m.query("A", do={"C": "yes"}), None, id="cut-off"),
        pytest.param(lambda m: m.score(ROWS), None, id="the-rows-themselves"),
    ],
)
def test_a_combination_that_no_row_shows(reopened, ask, named):
    result = ask(reopened(bndsl.loads(COLLIDER).learn(ROWS).model))
    assert result.to_dict()["notes"] == result.notes
    if named:
        [note] = caveats(result)
        assert f"`{named}`" in note
        assert "No row informs" in " ".join(str(result).split())
    else:
        assert caveats(result) == []


@given(st.integers(0, 10**6))
def test_a_query_is_noted_exactly_when_the_starting_values_change_it(seed):
    rng, names = np.random.default_rng(seed), "ABCD"
    text = "A, B, C, D : 0..2\nA ~ Cat(a)\nB ~ Cat(b[A])\nC ~ Cat(c[A, B])\nD ~ Cat(d[C])"
    rows, model = {name: rng.integers(3, size=5) for name in names}, bndsl.loads(text)
    starts = [{k: rng.dirichlet([1] * 3, v.shape[:-1]) for k, v in model.parameters.items()} for _ in range(2)]
    one, other = (model.with_values(start).learn(rows).model for start in starts)
    target, observed, set_ = rng.permutation(list(names))[:3].tolist()
    question = target, {observed: int(rows[observed][0])}, {set_: int(rows[set_][0])} if seed % 2 else {}
    answers = [list(fitted.query(*question)[target].probs.values()) for fitted in (one, other)]
    assert bool(caveats(one.query(*question))) == (not np.allclose(*answers, rtol=0, atol=1e-12))


def test_an_unidentified_parameter(reopened):
    model = bndsl.loads("hidden z\nz ~ N(0, u)\ny ~ N(z, v)\nx ~ N(m, 1)\nu = 1\nv = 2")
    fitted = reopened(model.learn({"y": [1, -2, 3, 0.5], "x": [1, 2, 3, 4]}).model)
    assert "cannot identify `u` and `v`" in fitted.query("z", {"y": 1}).notes[0]
    assert fitted.query("x", {"y": 1}).notes == [POINT_ESTIMATES]


def test_an_unconverged_fit_and_an_ignored_column(reopened):
    model = bndsl.loads("hidden Z : 1..2\nZ[1] ~ Cat([0.5, 0.5])\nZ[t] ~ Cat(A[Z[t-1]])\ny[t] ~ N(m[Z[t]], 1)")
    table = {"y": np.random.default_rng(0).normal(size=40), "Z": [1] * 40}
    fitted, new = reopened(model.learn(table, iterations=2).model), {"y": [0.0, 1.0]}
    for result in (fitted.query("Z[2]"), fitted.smooth(new), fitted.decode(new), fitted.forecast(new)):
        assert any("did not converge" in note for note in result.notes)
        assert any("`Z` is ignored" in note for note in result.notes)


def test_sample_and_predict_warn_only_of_the_values_that_their_rows_use(reopened):
    fitted = reopened(bndsl.loads(COLLIDER).learn(ROWS).model)
    with pytest.warns(UserWarning, match=r"uses `T\[b, v w\]`\."):
        fitted.sample(200)
    with pytest.warns(UserWarning, match=r"uses `T\[b, v w\]`\."):
        fitted.predict({"A": ["a", "b"], "B": ["u", "v w"]}, "C")
    with warnings.catch_warnings(action="error"):
        fitted.sample(200, do={"A": "a"})
        fitted.predict({"A": ["a", "b"], "B": ["v w", "u"]}, "C")


@pytest.mark.parametrize("model", ["m.bn", "fitted.bn"])
def test_each_command_gives_the_note(command, model):
    Path("m.bn").write_text(COLLIDER + 'data "rows.csv"\nlearn\n')
    Path("rows.csv").write_text("\n".join(map(",".join, [ROWS, *zip(*ROWS.values(), strict=True)])))
    Path("new.csv").write_text("A,B\nb,v w\n")
    command("learn", "m.bn", "-o", "fitted.bn")
    assert UNSEEN in command("query", model, "C | A = b", "--engine", "exact")
    [step] = json.loads(command("query", model, "C | A = b", "--engine", "exact", "--json"))["steps"]
    assert UNSEEN in step["notes"][0]
    for words in (["predict", "new.csv", "--target", "C"], ["sample", "-n", "200"], ["convert", "m.net"]):
        command(words[0], model, *words[1:])
        assert UNSEEN in command.notes


def test_new_values_and_a_new_fit_end_the_notes_that_they_outdate():
    fitted = bndsl.loads(bndsl.loads(COLLIDER).learn(ROWS).model.text)
    table = fitted.parameters["T"].copy()
    table[1, 1] = [0.1, 0.9]
    edited = bndsl.loads(fitted.with_values(T=table).text)
    assert caveats(edited.query("C")) == []
    assert caveats(edited.query("C", do={"B": "never"}))
    full = {"A": list("aaabbb"), "B": ["u", "v w", "never"] * 2, "C": ["no"] * 6}
    assert "note" not in fitted.learn(full).model.text
    assert caveats(bndsl.loads(fitted.text + "clamp T\n").learn(full).model.query("C"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("note rough", "in quotes"),
        ('note "x" for Q', "not a parameter"),
        ('note "x" for T[a]', "2 indexes"),
        ('note "x" for T[a, z]', "`z`"),
    ],
)
def test_a_faulty_note_is_refused(line, message):
    with pytest.raises(bndsl.Error, match=message):
        bndsl.loads(COLLIDER + line)


def test_note_is_still_a_good_name():
    assert bndsl.loads('note ~ N(m, 1)\nm = 3\nnote "Rough." for m').query()["note"].mean == 3


def test_assigned_names_are_noted_only_where_they_show(reopened):
    values = np.random.default_rng(0).normal(size=60) + 8 * (np.arange(60) % 2)
    fitted = reopened(bndsl.loads("hidden Z : {u, v}\nZ ~ Cat(p)\ny ~ N(m[Z], 1)").learn({"y": values}).model)
    assert "names were assigned" in fitted.query("y", {"Z": "u"}).notes[0]
    assert caveats(fitted.query("y")) == fitted.score({"y": values}).notes == []


def test_a_missing_value_does_not_hide_a_combination_that_no_row_shows(reopened):
    model = bndsl.loads("S, D, C : {no, yes}\nS ~ Cat(s)\nD ~ Cat(d[S])\nC ~ Cat(T[D, S])")
    counts = {"S": [1, 1, 1, 1, 0, 0, 0], "D": [1, 1, 0, 0, 0, 0, None], "C": [1, 0, 1, 0, 1, 0, 1]}
    table = {name: [None if k is None else ["no", "yes"][k] for k in cells] for name, cells in counts.items()}
    fitted = model.learn(table | {"n": [40, 10, 60, 180, 70, 630, 1]}, weight="n").model
    result = reopened(fitted).query("C", do={"D": "yes"})
    assert result["C"].probs["yes"] == pytest.approx((290 * 0.8 + 701 * 0.5) / 991)
    assert "`T[yes, no]`" in result.notes[0]
    assert fitted.effect("D", "C").identified is False


def test_a_state_that_only_a_missing_value_could_have(reopened):
    model = bndsl.loads("g : {a, b, c}\ng ~ Cat([0.4, 0.4, 0.2])\ny ~ N(m[g], v)")
    fitted = reopened(model.learn({"g": [*"aaabbb", None], "y": [1, 2, 3, 11, 12, 13, 30]}).model)
    assert "Only rows with missing values inform `m[c]`" in fitted.query("y", {"g": "c"}).notes[0]
    assert caveats(fitted.query("y", {"g": "a"})) == []
