"""The check of `solve` and of the value of information, held to trying every strategy on the full joint table."""

import numpy as np
import pytest

import bndsl
from bndsl.cli.gallery import gallery_folder
from tests.oracles import strategies

OIL = bndsl.load(gallery_folder() / "oil.bn")
PIGS = (gallery_folder() / "pigs.bn").read_text(encoding="utf-8")


def pigs(months, solve="solve"):
    text = PIGS.replace("Health[4]", f"Health[{months}]").replace("horizon 4", f"horizon {months}")
    return bndsl.loads(text.partition("\nsolve")[0] + f"\n{solve}")


def verdict(model, **entry):
    return bndsl.verify(model, {"steps": [{"step": "solve", **entry}]}).outcomes[0].verdict


@pytest.mark.parametrize("seed", range(20))
def test_any_strategy_has_its_true_value_and_only_the_best_is_optimal(seed):
    diagram, rng = strategies.random_diagram(seed, remembering=seed % 4 == 0), np.random.default_rng(seed)
    model, best = bndsl.loads(diagram.text + "\nsolve"), strategies.best_expected_utility(diagram)
    actions = {name: rng.integers(diagram.sizes[name], size=diagram.situations(name)) for name in diagram.decisions}
    value = strategies.expected_utility(diagram, actions)
    entry = {"policy": {name: (own + 1).tolist() for name, own in actions.items()}, "expected_utility": value}
    assert verdict(model, **entry, optimal=False, bound=best).status == "agree"
    assert verdict(model, **entry, optimal=False, bound=best - 0.2).status == "disagree"
    assert verdict(model, **entry, optimal=True).status == ("agree" if value > best - 1e-9 else "disagree")
    assert verdict(model, expected_utility=best, optimal=True).status == "agree"
    assert model.solve().verify().status == "agree"


def test_the_worst_policy_with_consistent_numbers_is_not_optimal():
    reversed_goal = OIL.with_values({name: -OIL.parameters[name] for name in ("fee", "payoff")})
    entry = reversed_goal.solve().to_dict()
    entry["expected_utility"] = entry["bound"] = -entry["bound"]
    for options in entry["options"].values():
        options["utilities"] = (-np.array(options["utilities"], float)).tolist()
    assert "not optimal" in verdict(OIL, **entry).reason
    assert verdict(OIL, **entry | {"optimal": False, "bound": 22.5}).status == "agree"


def test_a_local_optimum_is_not_optimal():
    model = bndsl.loads(
        "decision A : 1..3\ndecision B : 1..3\nutility U = u[A, B]\nu = [[6, 1, 0], 0, [0, 0, 7]]\nsolve"
    )
    found = verdict(model, policy={"A": "1", "B": "1"}, expected_utility=6, optimal=True)
    assert found.reason == "the policy is not optimal: it is worth 6, and another is worth 7"


def test_ignoring_a_useful_observation_is_not_optimal():
    model = bndsl.loads("S ~ Bernoulli(0.3)\ndecision D : {a, b} | S\nutility U = [[1, 0], [0, 1]][S, D]\nsolve")
    options = {"D": {"heeds": [], "chances": 1, "utilities": [0.7, 0.3]}}
    assert verdict(model, policy={"D": ["a", "a"]}, options=options, optimal=False).status == "agree"
    assert verdict(model, policy={"D": ["a", "a"]}, options=options, optimal=True).status == "disagree"


def test_a_rare_situation_is_checked_as_sharply_as_a_common_one():
    model = bndsl.loads("S ~ Bernoulli(1e-10)\ndecision D : {a, b} | S\nutility U = [[2, 0], [0, 1]][S, D]\nsolve")
    entry = model.solve().to_dict()
    assert "`D = b` when `S = 1`" in verdict(model, **entry | {"policy": {"D": ["a", "a"]}}).reason
    entry["options"]["D"]["chances"][1] = 2e-10
    assert verdict(model, **entry).status == "disagree"


def test_only_the_proof_of_a_large_policy_is_unchecked():
    model = pigs(14)
    entry = model.solve().to_dict()
    found = verdict(model, **entry)
    assert (found.status, [part.path for part in found.unchecked]) == ("partial", ["optimal", "bound"])
    entry["policy"]["Inject[13]"] = ["yes", "no"]
    assert verdict(model, policy=entry["policy"], optimal=True).status == "disagree"


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(pigs(6, "solve budget = 1"), id="stopped-early"),
        pytest.param(bndsl.loads(pigs(25).text.replace("| Test[t]", "| Health[t]")), id="long-backward-induction"),
        pytest.param(
            bndsl.loads("""
                S[t] ~ Bernoulli(0.3)
                decision D[t] : {a, b} | S[t]
                X : real[2]
                X[1] ~ N([1, 2], 1)
                X[t] ~ N(A·X[t-1] + push[D[t-1], S[t-1]], 1)
                utility U[t] = X[t].1 - 0.5·X[t].2 - [0, 0.2][D[t]]
                A = [[0.9, 0.1], [-0.2, 0.5]]
                push = [[[1, 0], [0, 1]], [[0, 0], [2, 0]]]
                horizon 25
                solve
            """),
            id="continuous-chain",
        ),
        pytest.param(
            bndsl.loads(
                "decision D : {a, b}\nX ~ N([1e9, 2e9][D], 1)\nY ~ N(0.1·X + [0.3, 0.1][D], 1)\n"
                "utility U = 10·Y - X\nsolve"
            ),
            id="cancellation",
        ),
        pytest.param(bndsl.loads("decision D : {a, b}\nQ ~ Bernoulli(0.5)\nutility U = 3\nsolve"), id="constant"),
    ],
)
def test_a_right_solution_agrees(model):
    found = bndsl.verify(model, bndsl.run(model, engine="exact").to_dict()).outcomes[0].verdict
    assert (found.status, found.unchecked) == ("agree", ())


def test_later_steps_follow_the_saved_policy():
    model = bndsl.loads(OIL.text + "effect Oil on Drill")
    policy = {"Test": "yes", "Drill": [["yes", "no", "no", "no"], ["no"] * 4]}  # drill only after a diffuse pattern
    steps = [
        {"step": "solve", "policy": policy, "expected_utility": -22.5, "optimal": False},
        {"step": "effect", "exact": {"wet": {"yes": -0.3}, "soaking": {"yes": -0.5}}},
    ]
    assert [outcome.verdict.status for outcome in bndsl.verify(model, {"steps": steps}).outcomes] == ["agree"] * 2


def test_a_policy_too_long_to_list_is_given_over_what_it_heeds():
    names = [f"C{i}" for i in range(21)]
    lines = [f"{name} ~ Bernoulli(0.4)" for name in names]
    lines += [f"decision D : {{a, b}} | {', '.join(names)}", "utility U = [[1, 0], [0, 1]][C7, D]", "solve"]
    entry = (model := bndsl.loads("\n".join(lines))).solve().to_dict()
    assert (entry["policy"], verdict(model, **entry).status) == ({"D": None}, "agree")
    entry["options"]["D"]["actions"].reverse()
    assert verdict(model, **entry).status == "disagree"


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"policy": {"Test": "maybe"}}, "`policy/Test` must be made of the actions"),
        ({"policy": {"Drill": ["yes", "no"]}}, "nested over the states of `Test` and `Seismic`"),
        ({"policy": {"Drill": [["yes"], ["no", "no"]]}}, "nested over"),
        ({"policy": {"Oil": "dry"}}, "names of decisions"),
        ({"policy": {"Test": "no"}, "options": {"Test": {"heeds": ["Oil"]}}}, "what `Test` sees"),
        ({"optimal": "yes"}, "true or false"),
    ],
)
def test_a_malformed_solution_is_an_error(entry, words):
    with pytest.raises(bndsl.Error, match=words):
        verdict(OIL, **entry)
