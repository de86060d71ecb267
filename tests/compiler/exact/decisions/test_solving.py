import itertools
from pathlib import Path

import numpy as np
import pytest

import bndsl
from tests.oracles import strategies

MODELS = Path(__file__).parents[4] / "models"


def pigs(months, extra=""):
    text = (MODELS / "pigs.bn").read_text(encoding="utf-8")
    return bndsl.loads(text.replace("Health[4]", f"Health[{months}]").replace("horizon 4", f"horizon {months}") + extra)


def action_numbers(solution):
    return {name: np.array(actions).astype(int) - 1 for name, actions in solution.policy.items()}


def test_random_diagrams_equal_trying_every_strategy():
    searched = 0
    for seed in range(200):
        diagram = strategies.random_diagram(seed)
        solution = bndsl.loads(diagram.text).solve()
        best = pytest.approx(strategies.best_expected_utility(diagram), abs=1e-10)
        assert solution.optimal, seed
        assert solution.expected_utility == best, seed
        assert strategies.expected_utility(diagram, action_numbers(solution)) == best, seed
        searched += solution.nodes > 0
    assert searched > 40  # or the search would hardly be tested


@pytest.mark.parametrize("budget", [1, 4, 12])
def test_a_small_budget_brackets_the_optimum(budget):
    for seed in range(40):
        diagram = strategies.random_diagram(seed)
        solution, best = bndsl.loads(diagram.text).solve(budget=budget), strategies.best_expected_utility(diagram)
        assert solution.expected_utility - 1e-10 <= best <= solution.bound + 1e-10
        assert solution.expected_utility == pytest.approx(
            strategies.expected_utility(diagram, action_numbers(solution))
        )
        assert not solution.optimal or solution.expected_utility == pytest.approx(best)


def pyagrum_diagram(gum, diagram):
    peer = gum.InfluenceDiagram()
    for name, size in diagram.sizes.items():
        (peer.addChanceNode if name in diagram.tables else peer.addDecisionNode)(gum.RangeVariable(name, "", 1, size))
        for parent in reversed(diagram.parents[name]):
            peer.addArc(parent, name)
        if name in diagram.tables:
            peer.cpt(name).fillWith(diagram.tables[name].ravel().tolist())
    for i, (variables, table) in enumerate(diagram.utilities):
        peer.addUtilityNode(gum.LabelizedVariable(f"U{i}", "", 1))
        for name in reversed(variables):
            peer.addArc(name, f"U{i}")
        peer.utility(f"U{i}").fillWith(table.ravel().astype(float).tolist())
    return peer


def test_random_diagrams_equal_pyagrum_unless_it_misses_the_best():
    gum = pytest.importorskip("pyagrum")
    agreed = 0
    for seed in range(200):
        diagram = strategies.random_diagram(seed, remembering=True, zeros=False)
        peer = pyagrum_diagram(gum, diagram)
        inference = gum.ShaferShenoyLIMIDInference(peer)
        inference.makeInference()
        ours, theirs = bndsl.loads(diagram.text).solve().expected_utility, inference.MEU()["mean"]
        if ours == pytest.approx(theirs):
            agreed += 1
        else:  # trying every strategy decides
            assert theirs < ours == pytest.approx(strategies.best_expected_utility(diagram)), seed
    assert agreed > 180


def test_perfect_recall_needs_no_search():
    for seed in range(30):
        diagram = strategies.random_diagram(seed, remembering=True)
        solution = bndsl.loads(diagram.text).solve()
        assert solution.nodes == 0
        assert solution.expected_utility == pytest.approx(strategies.best_expected_utility(diagram))


def test_pigs_give_the_published_strategy():
    solution = pigs(4).solve()
    assert round(solution.expected_utility) == 727
    assert [solution.policy[f"Inject[{month}]"] for month in (1, 2, 3)] == [["no", "no"], ["no", "yes"], ["no", "yes"]]


def test_twelve_months_are_proved_from_a_hundredth_of_the_strategies():
    solution = pigs(12).solve()
    assert solution.optimal
    assert solution.expected_utility == pytest.approx(651.4311, abs=5e-5)
    assert solution.nodes < 4**11 / 100


def test_past_the_budget_the_best_found_is_not_called_optimal():
    solution = pigs(12).solve(budget=3)
    assert solution.optimal is False
    assert solution.nodes <= 3
    assert solution.expected_utility <= 651.4312 < solution.bound
    assert "not proved" in repr(solution)


def test_continuous_variables_count_by_their_means():
    model = bndsl.loads("""
        decision D : {a, b}
        Q : {lo, hi}
        X : real[2]
        Q ~ Cat(p[D])
        X ~ N(m[Q], 1)
        Y | D = a ~ N(1 + w[Q]·X, 4)
        Y | D = b ~ N(X.2, 0)
        utility U = k[Q]·Y - 2·X.1 + fee[D]
        p = [[0.3, 0.7], [0.6, 0.4]]
        m = [[1, 2], [3, 5]]
        w = [[1, -1], [0.5, 2]]
        k = [2, 3]
        fee = [-20, 1]
    """)
    after_a = 0.3 * (2 * (1 + 1 - 2) - 2) + 0.7 * (3 * (1 + 1.5 + 10) - 6) - 20
    after_b = 0.6 * (2 * 2 - 2) + 0.4 * (3 * 5 - 6) + 1
    solution = model.solve()
    assert solution.to_frame()["expected_utility"].to_list() == pytest.approx([after_a, after_b])
    assert solution.policy == {"D": "b"}


def test_a_rare_large_loss_does_not_hide_a_small_gain():
    payoffs = [[6, 1, -20], [1, 5, -20], [-20, -20, 6.000001]]
    model = bndsl.loads(f"""
        decision A : 1..3
        decision B : 1..3
        Quake ~ Bernoulli(1e-15)
        utility U = u[A, B] + ruin[Quake, A]
        u = {payoffs}
        ruin = [0, -1e15]
    """)
    assert model.solve().policy == {"A": "3", "B": "3"}


def test_independent_groups_of_decisions_are_searched_apart():
    lines = ["u = [[6, 1, -20], [1, 5, -20], [-20, -20, 7]]"]
    for i in range(40):
        lines += [f"decision A{i} : 1..3", f"decision B{i} : 1..3", f"utility U{i} = u[A{i}, B{i}]"]
    solution = bndsl.loads("\n".join(lines)).solve()
    assert (solution.optimal, solution.expected_utility) == (True, pytest.approx(280))


def test_the_order_of_lines_does_not_matter():
    lines = strategies.random_diagram(7).text.splitlines()
    values = {round(bndsl.loads("\n".join(order)).solve().expected_utility, 10) for order in (lines, lines[::-1])}
    assert len(values) == 1


def test_a_policy_lists_what_it_sees_in_the_order_written():
    model = bndsl.loads("""
        A ~ Bernoulli(0.5)
        B : 1..3
        B ~ Cat([0.2, 0.3, 0.5])
        Noise ~ Bernoulli(0.5)
        decision D : {x, y} | B, Noise, A
        utility U = u[A, B, D]
        u = [[[1, 0], [0, 1], [1, 0]], [[0, 1], [0, 1], [1, 0]]]
    """)
    policy = model.solve().policy["D"]
    for a, b, noise in itertools.product(range(2), range(3), range(2)):
        assert policy[b][noise][a] == ["xyx", "yyx"][a][b]


COINS = "A ~ Bernoulli(0.3)\nB ~ Bernoulli(0.6)\n"
CHAIN = "H[1] ~ Bernoulli(0.5)\nH[t] ~ Bernoulli([0.2, 0.9][H[t-1]])\nhorizon 3\n"
PLAN = "decision D[t] : {a, b}\nhorizon 3\n"
MATCH = "[[1, 0], [0, 1]]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(
            COINS + f"L := A or B\ndecision D : 1..2 | L\nutility U = {MATCH}[B, D]", 0.6 + 0.7 * 0.4, id="sees-logic"
        ),
        pytest.param(
            COINS + "O : {o}\nO ~ Cat([1])\ndecision E : {e} | A\ndecision D : 1..2 | O, E, A\n"
            f"utility U = {MATCH}[A, D] + [2][E] + [4][O]",
            7,
            id="one-state",
        ),
        pytest.param(PLAN + "X[t] ~ N(t, t)\nutility U[t] = t·[1, 2][D[t]] + t^2·X[t]", 12 + 36, id="step-number"),
        pytest.param(
            CHAIN + f"decision D[1] : 1..2\ndecision D[t] | H[t-1], D[t-1]\nutility U[t] = {MATCH}[H[t], D[t]]",
            0.5 + (0.5 * 0.8 + 0.5 * 0.9) + (0.45 * 0.8 + 0.55 * 0.9),
            id="own-first-line",
        ),
        pytest.param(PLAN + f"utility U[t] = {MATCH}[D[t-1], D[t]]", 2, id="counts-from-step-2"),
        pytest.param(
            PLAN + f"utility U[1] = [5, 0][D[1]]\nutility U[t] = [5, 0][D[t]] + {MATCH}[D[t-1], D[t]]",
            17,
            id="own-first-utility",
        ),
    ],
)
def test_expected_utilities_worked_by_hand(text, expected):
    assert bndsl.loads(text).solve().expected_utility == pytest.approx(expected)


def test_a_lag_cannot_silently_take_the_other_terms_of_the_first_step():
    with pytest.raises(bndsl.Error, match=r"(?s)at step 1, some terms of `U`.*utility U\[1\]"):
        bndsl.loads(PLAN + f"utility U[t] = [5, 0][D[t]] + {MATCH}[D[t-1], D[t]]")


def test_a_shorter_horizon_cannot_silently_drop_a_utility():
    with pytest.raises(bndsl.Error, match="needs step 4, but the horizon is 2"):
        pigs(4).solve(horizon=2)
