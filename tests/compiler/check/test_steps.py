"""Steps, and the same questions from Python."""

import numpy as np
import pytest

from bndsl_compiler.check.python_values import evidence_from_values, target_specs_from_names, targets_from_names
from bndsl_compiler.check.questions import assemble
from bndsl_compiler.ir import steps
from bndsl_compiler.ir.questions import Likelihood, Observation, Question, Target
from bndsl_compiler.ir.ranges import Range
from bndsl_grammar.diagnostics import Error
from tests.compiler.check.reading import COIN, DIE, PAIR, WALK, checked

STATIC = COIN + DIE + PAIR + "input u; Y ~ N(w·u, 1); B ~ Bernoulli(0.5); `a.b` ~ N(0, 1); "
SERIES = WALK + "hidden S : 1..2; S[t] ~ Cat(p); input U; Y : real[e, n]; Y[t] ~ N(b[S[t]]·U[t], 1); c ~ N(0, 1); "
CHOICE = COIN + DIE + "decision D : {go, stay}; utility U = u[D, Q]; "


def python_question(network, targets, evidence, do):
    return assemble(
        network, "query", target_specs_from_names(network, targets), evidence_from_values(network, evidence, do)
    )


def named(*names):
    return tuple(Target(name, name) for name in names)


def step(text):
    return checked(text).steps[-1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STATIC + "random w", steps.RandomStep(("w",))),
        (STATIC + "simulate 1e3 | u = 2", steps.SimulateStep(1000, (Observation("u", (2.0,)),))),
        (STATIC + "learn", steps.LearnStep()),
        (STATIC + "learn tolerance = 0, restarts = 2, iterations = 5", steps.LearnStep(steps.LearnOptions(5, 2, 0))),
        (STATIC + "score Q, folds = 10", steps.ScoreStep(10, *named("Q"))),
        (STATIC + "map | Q = a", steps.QueryStep("map", Question(named("R", "B"), (Observation("Q", 0),)))),
        (STATIC + "query Y, Y with interval = 0.9", steps.QueryStep("query", Question(named("Y")), 0.9)),
        (
            STATIC + "query X.2>=-1.50",
            steps.QueryStep("query", Question((Target("X.2 >= -1.50", "X", 1, Range.tail(">=", -1.5)),))),
        ),
        (STATIC + "effect u on Y, Q", steps.EffectStep(*named("u"), Question(named("Y", "Q")))),
        (STATIC + "rank for Q", steps.RankStep(*named("Q"), Question(named("R", "X", "Y", "B", "a.b")))),
        (STATIC + "sensitivity R = z", steps.SensitivityStep(Question(named("R")), 2)),
        (STATIC + "sensitivity Y", steps.SensitivityStep(Question(named("Y")))),
        (CHOICE + "rank for utility", steps.RankStep(None, Question(named("Q", "R")))),
        (CHOICE + "solve budget = 50", steps.SolveStep(50)),
        (SERIES + "filter", steps.SeriesStep("filter", named("Z", "S"))),
        (SERIES + "decode", steps.SeriesStep("decode", named("S"))),
        (SERIES + "forecast horizon = 3", steps.SeriesStep("forecast", named("Y"), 3)),
        (SERIES + "query c", steps.QueryStep("query", Question(named("c"), (), 1))),
        (
            SERIES + "query Z[2..3] | S[5] = 2",
            steps.QueryStep("query", Question(named("Z[2]", "Z[3]"), (Observation("S[5]", 1),), 5)),
        ),
        (SERIES + "joint Y.n[2]", steps.QueryStep("joint", Question((Target("Y[2].n", "Y[2]", 1),), (), 2))),
        (SERIES + "horizon 2; map", steps.QueryStep("map", Question(named("S[1]", "S[2]"), (), 2))),
        (
            SERIES + "simulate 4, length = 2 | U = 1",
            steps.SimulateStep(4, (Observation("U[1]", (1.0,)), Observation("U[2]", (1.0,))), 2),
        ),
        (
            STATIC + 'data "f.xlsx" with X.1 = "x" by "id" missing "-", -99 weight "n" time "d" every month sheet "s"',
            steps.DataStep("f.xlsx", steps.TableOptions({"X.1": "x"}, "id", ("-", "-99"), "n", "d", "month", "s")),
        ),
    ],
)
def test_step(text, expected):
    assert step(text) == expected


def test_what_is_partly_given_is_still_a_target():
    question = step(
        STATIC + "query | X.2 = 1, R in {x, z}, Q ~ likelihood({b: 2, a: 1}), do(B = 1, Y = 3), u = 0"
    ).question
    assert question.targets == named("Q", "R", "X", "a.b")
    part, *rest = question.evidence
    np.testing.assert_array_equal(part.value, [np.nan, 1])
    assert rest == [
        *(Observation("B", 1, True), Observation("Y", (3.0,), True), Observation("u", (0.0,))),
        *(Likelihood("R", (1, 0, 1)), Likelihood("Q", (1, 2))),
    ]


def test_components_make_one_observation():
    question = step(PAIR + "query | X.2 = 2, X.1 = 1").question
    assert question == Question((), (Observation("X", (1.0, 2.0)),))


@pytest.mark.parametrize(
    ("model", "written", "targets", "evidence", "do"),
    [
        (STATIC, "| Q = b, Y = 2", None, {"Q": np.str_("b"), "Y": np.float32(2)}, None),
        (STATIC, "Q | B = 1", "Q", {"B": True}, None),
        (STATIC, "Q | B = 0", ["Q"], {"B": np.False_}, None),
        (STATIC, "Q | B = 1", ["Q"], {"B": 1.0}, None),
        (STATIC, "Q | do(B = 1)", np.array(["Q"]), {}, {"B": np.int64(1)}),
        (STATIC, "Y > 3, X.1, `a.b` | X = [1, 2]", ["Y>3", "X.1", "a.b"], {"X": np.array([1, 2])}, None),
        (STATIC, "Y | X = [1, 2]", ["Y"], {"X": [1, None], "X.2": 2}, None),
        (STATIC, "Y | R in {x, z}, Q ~ likelihood([1, 2])", ["Y"], {"R": {"z", "x"}, "Q": {"b": 2, "a": 1}}, None),
        (
            SERIES,
            "Z[5], Y[2].e < 0 | Y[1] = [1, 2], U = 3",
            ["Z[5]", "Y.e[2] < 0"],
            {"Y[1]": {"n": 2, "e": 1}, "U": 3},
            {},
        ),
    ],
)
def test_python_values_mean_the_same_as_text(model, written, targets, evidence, do):
    program = checked(f"{model}query {written}")
    assert python_question(program.network, targets, evidence, do) == program.steps[0].question


@pytest.mark.parametrize(
    ("targets", "evidence", "do", "words"),
    [
        (["q"], None, None, "Did you mean `Q`"),
        ([3], None, None, "not the name"),
        (["Y[2]"], None, None, "without a time index"),
        (["Q > 1"], None, None, "no tail"),
        (None, [("Q", "a")], None, "dict"),
        (None, {"Q": "c"}, None, "not a state"),
        (None, {"Q": 0}, None, "not a state"),
        (None, {"Q": None}, None, "leave it out"),
        (None, {"Q": [0.2, 0.8]}, None, "a set"),
        (None, {"Q": set()}, None, "impossible"),
        (None, {"Q": {"a": 1}}, None, "no entry for `b`"),
        (None, {"Y": "3"}, None, "finite number"),
        (None, {"Y": np.nan}, None, "finite number"),
        (None, {"Y": [1, 2]}, None, "finite number"),
        (None, {"X": 1}, None, "vector of 2"),
        (None, {"X": [1, np.inf]}, None, "finite number"),
        (None, {"X": [None, None]}, None, "no component"),
        (None, {"X.3": 1}, None, "not a component"),
        (None, {"Q": "a"}, {"Q": "b"}, "conflicts"),
        (None, None, {"Q": {"a"}}, "one state"),
    ],
)
def test_bad_python_values(targets, evidence, do, words):
    with pytest.raises(Error, match=words):
        python_question(checked(STATIC).network, targets, evidence, do)


def test_targets_for_rows():
    network = checked(SERIES).network
    assert targets_from_names(network, ["Y.n", "c"]) == (Target("Y.n", "Y", 1), *named("c"))
    assert targets_from_names(network, None, "smooth") == named("Z", "S")
    assert targets_from_names(network, None) == ()
