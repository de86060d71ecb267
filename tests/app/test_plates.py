"""Plates, held to their lines written out and to closed forms."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from bndsl.report.diagram import build_diagram
from bndsl.report.graph import dot_of, svg_of
from bndsl_compiler.exact.static.observation_pattern import pattern_of_evidence
from bndsl_compiler.exact.static.plan import plan_marginals

PUMPS = """
plate i : 1..{n}
Supply : {{clean, dirty}}
Pump : {{ok, failed}}
Supply ~ Cat([0.9, 0.1])
Pump[i] ~ Cat(wear[Supply])
wear = {{clean: [0.9, 0.1], dirty: [0.4, 0.6]}}
"""
SENSORS = """
plate site : {north, south, east}
Level ~ N(10, 4)
Reading[site] ~ N(Level + bias[site], v[site])
Total := sum(Reading[site])
"""


def numbers(result):
    """Return every probability and moment of a query, by target."""
    found = result.to_dict()["exact"]
    return {
        name: [*own["probs"].values()] if "probs" in own else [own["mean"], own["cov"]] for name, own in found.items()
    }


def assert_same(one, other):
    """The written-out model names the member `X[1]` as `X_1`."""
    plated = {name.replace("[", "_").replace(", ", "_").replace("]", ""): own for name, own in numbers(one).items()}
    written = {name.replace("[", "_").replace("]", ""): own for name, own in numbers(other).items()}
    assert plated.keys() == written.keys()
    for name, own in plated.items():
        assert_allclose(own, written[name], atol=1e-9, err_msg=name)
    assert one.log_evidence == pytest.approx(other.log_evidence)


@settings(max_examples=25, deadline=None)
@given(st.integers(1, 4), st.integers(0, 2**31), st.sampled_from(["<", "<=", "=", "!=", ">=", ">"]), st.data())
def test_a_plate_equals_its_lines_written_out(n, seed, comparator, data):
    rng, members = np.random.default_rng(seed), range(1, n + 1)
    own, k = data.draw(st.integers(0, n)), data.draw(st.integers(0, n))  # member 0 does not exist
    p, w, v = rng.uniform(0.1, 0.9, (n, 2)).tolist(), rng.normal(size=n).tolist(), rng.uniform(0.5, 2, n).tolist()
    common = "Q ~ Bernoulli(0.4)\nZ ~ N(1, 2)\nm = [0, 1.5]\n"
    plated = f"""{common}plate i : 1..{n}
        S[i] ~ Bernoulli(p[i, Q])
        X[i] ~ N(m[S[i]] + w[i]·Z, v[i])
        {f"X[{own}] ~ N(m[Q], 3)" * bool(own and n > 1)}
        T := sum(w[i]·X[i] + 1)
        D := count(S[i] = 1) {comparator} {k}
        A := any(S[i] = 1 and Q = 0)
        p = {p}\nw = {w}\nv = {v}"""
    truth = {
        "<": np.less,
        "<=": np.less_equal,
        "=": np.equal,
        "!=": np.not_equal,
        ">=": np.greater_equal,
        ">": np.greater,
    }
    holds = truth[comparator](np.indices([2] * n).sum(axis=0), k).astype(int).tolist()
    written = common + "\n".join(
        [
            *(f"S_{m} ~ Bernoulli({p[m - 1]}[Q])" for m in members),
            *(
                f"X_{m} ~ N(m[Q], 3)" if m == own and n > 1 else f"X_{m} ~ N(m[S_{m}] + {w[m - 1]}·Z, {v[m - 1]})"
                for m in members
            ),
            "T := " + " + ".join(f"{w[m - 1]}·X_{m} + 1" for m in members),
            f"D : {{no, yes}}\nD ~ Bernoulli({holds}[{', '.join(f'S_{m}' for m in members)}])",
            "A := " + " or ".join(f"(S_{m} = 1 and Q = 0)" for m in members),
        ]
    )
    seen = {m: float(rng.normal()) for m in data.draw(st.sets(st.sampled_from(members)))}
    assert_same(
        bndsl.loads(plated).query(None, {f"X[{m}]": x for m, x in seen.items()}),
        bndsl.loads(written).query(None, {f"X_{m}": x for m, x in seen.items()}),
    )


@pytest.mark.parametrize(
    ("plated", "written"),
    [
        pytest.param(
            "plate j : 1..2\nX[i, j] ~ N(m[i, j], 1)\nR[i] := sum(X[i, j])\nC[j] := sum(X[i, j])\nm = [[1, 2], [3, 5]]",
            "X_a_1 ~ N(1, 1)\nX_a_2 ~ N(2, 1)\nX_b_1 ~ N(3, 1)\nX_b_2 ~ N(5, 1)\n"
            "R_a := X_a_1 + X_a_2\nR_b := X_b_1 + X_b_2\nC_1 := X_a_1 + X_b_1\nC_2 := X_a_2 + X_b_2",
            id="two-plates",
        ),
        pytest.param(
            "plate j : {a, b}\nX[i] ~ N(1, 2)\nY[i] ~ N(sum(W[i, j]·X[j]), 1)\nW = [[1, 2], [3, 5]]",
            "X_a ~ N(1, 2)\nX_b ~ N(1, 2)\nY_a ~ N(X_a + 2·X_b, 1)\nY_b ~ N(3·X_a + 5·X_b, 1)",
            id="plates-with-the-same-members",
        ),
        pytest.param(
            "X[i] ~ N(m[i], 1)\nD[i] := X[i] - sum(X)/2\nm = [1, 4]",
            "X_a ~ N(1, 1)\nX_b ~ N(4, 1)\nD_a := X_a - (X_a + X_b)/2\nD_b := X_b - (X_a + X_b)/2",
            id="a-sum-over-the-line's-own-plate",
        ),
        pytest.param(
            "X[a] ~ N(m[b], 1)\nX[i] ~ N(r[i]·X[a], s)\nm = [1, 4]\nr[i] := exp(m[i]/4)\ns := sum(m[i]^2)",
            "X_a ~ N(4, 1)\nX_b ~ N(exp(1)·X_a, 17)",
            id="one-member-and-derived-parameters",
        ),
        pytest.param(
            "Q : {a, b}\nQ ~ Cat([0.3, 0.7])\nX[i] ~ N(m[i], 1)\nY ~ N(m[Q], 1)\nm = [1, 4]",
            "Q : {a, b}\nQ ~ Cat([0.3, 0.7])\nX_a ~ N(1, 1)\nX_b ~ N(4, 1)\nY ~ N([1, 4][Q], 1)",
            id="a-variable-indexes-the-same-axis",
        ),
        pytest.param(
            "S[i] ~ Bernoulli(0.3)\nK := count(S[i])\nY ~ N(b·K + count(not S[i]), 1)\n"
            "E := K > 1\nF := all(S = 1)\nb = 3",
            "S_a ~ Bernoulli(0.3)\nS_b ~ Bernoulli(0.3)\nK : 0..2\nY ~ N([2, 4, 6][K], 1)\n"
            "E := K = 2\nF := S_a and S_b\n"
            "K ~ Cat([[[1, 0, 0], [0, 1, 0]], [[0, 1, 0], [0, 0, 1]]][S_a, S_b])",
            id="a-count-as-a-number",
        ),
        pytest.param(
            "horizon 3\nX[i, 1] ~ N(m[i], 1)\nX[i, t] ~ N(0.5·X[i, t-1], 1)\nX[b, t] ~ N(X[a, t-1], 2)\n"
            "T[t] := sum(X[i, t])\nm = [1, 4]",
            "horizon 3\nX_a[1] ~ N(1, 1)\nX_b[1] ~ N(4, 1)\nX_a[t] ~ N(0.5·X_a[t-1], 1)\nX_b[t] ~ N(X_a[t-1], 2)\n"
            "T[t] := X_a[t] + X_b[t]",
            id="time",
        ),
        pytest.param(
            "horizon 3\nS[i, 1] ~ stationary\nS[i, t] ~ Bernoulli(p[i, S[i, t-1]])\nD[1] := any(S[i, 1])\n"
            "D[t] := count(S[i, t-1] = 1) = 2\np = [[0.1, 0.7], [0.4, 0.5]]",
            "horizon 3\nS_a[1] ~ stationary\nS_b[1] ~ stationary\nS_a[t] ~ Bernoulli([0.1, 0.7][S_a[t-1]])\n"
            "S_b[t] ~ Bernoulli([0.4, 0.5][S_b[t-1]])\nD[1] := S_a[1] or S_b[1]\nD[t] := S_a[t-1] and S_b[t-1]",
            id="a-count-in-time",
        ),
    ],
)
def test_forms_equal_their_lines_written_out(plated, written):
    assert_same(bndsl.loads(f"plate i : {{a, b}}\n{plated}").query(), bndsl.loads(written).query())


@pytest.mark.parametrize(
    ("test", "counts"),
    [
        (">= 3", range(3, 61)),
        (">= 23", range(23, 61)),
        ("< 59", range(59)),
        ("in 4..7", range(4, 8)),
        ("!= 37", [*range(37), *range(38, 61)]),
    ],
)
def test_a_count_is_binomial(test, counts):
    model = bndsl.loads(PUMPS.format(n=60) + f"Down := count(Pump[i] = failed) {test}\nK := count(Pump = failed)")
    probs = 0.9 * stats.binom.pmf(range(61), 60, 0.1) + 0.1 * stats.binom.pmf(range(61), 60, 0.6)
    assert model.query("Down")["Down"].probs["yes"] == pytest.approx(probs[counts].sum(), rel=1e-12)
    assert_allclose([*model.query("K")["K"].probs.values()], probs, rtol=1e-10)
    assert model.query("Supply", {"K": ">= 20"}).log_evidence == pytest.approx(np.log(probs[20:].sum()))


def test_a_count_stops_at_its_threshold():
    network = bndsl.loads(PUMPS.format(n=500) + "A := count(Pump[i] = failed) >= 3\nB := all(Pump[i] = ok)").network
    assert max(variable.size for variable in network.variables.values()) == 4


def test_a_wide_gaussian_sum_is_taken_in_links():
    n, w = 150, np.linspace(0.5, 2, 150)
    model = bndsl.loads(f"plate i : 1..{n}\nZ ~ N(1, 4)\nX[i] ~ N(Z, 1)\nT ~ N(sum(w[i]·X[i]), 3)\nw = {w.tolist()}")
    cov = 4 + np.eye(n)
    variance = w @ cov @ w + 3
    found = model.query("X", {"T": 50})
    assert_allclose([own.mean for own in found["X"].values()], 1 + cov @ w * (50 - w.sum()) / variance)
    assert_allclose([own.cov for own in found["X"].values()], 5 - (cov @ w) ** 2 / variance)
    assert found.log_evidence == pytest.approx(stats.norm.logpdf(50, w.sum(), variance**0.5))
    (plan,) = plan_marginals(model.network, pattern_of_evidence(found.question.evidence), found.question.targets)
    assert max(block.width for block in plan.groups) < 16
    draws = model.sample(3, evidence={"T": 50})
    assert draws.columns == ["Z", *(f"X[{m}]" for m in range(1, n + 1)), "T"]


@pytest.mark.parametrize(
    ("text", "python"),
    [
        ("Pump = failed", {"Pump": "failed"}),
        ("Pump[1..3] = failed", {"Pump[1..3]": ["failed"] * 3}),
        ("Pump = [failed, failed, failed]", {"Pump": {1: "failed", 2: "failed", 3: "failed"}}),
    ],
)
def test_a_bare_name_means_every_member(text, python):
    model = bndsl.loads(PUMPS.format(n=3) + f"query Supply | {text}")
    expected = 0.1 * 0.6**3 / (0.1 * 0.6**3 + 0.9 * 0.1**3)
    assert model.query("Supply", python)["Supply"].probs["dirty"] == pytest.approx(expected)
    assert [item.name for item in model.program.steps[0].question.evidence] == ["Pump[1]", "Pump[2]", "Pump[3]"]
    assert list(model.query("Pump[2..3]")) == ["Pump[2]", "Pump[3]"]


def test_equal_members_are_shown_once():
    assert "Pump[2] to Pump[50] have the same probabilities as Pump[1]" in repr(bndsl.loads(PUMPS.format(n=50)).query())


@pytest.fixture(scope="module")
def readings():
    rng = np.random.default_rng(0)
    level = rng.normal(10, 2, 50)
    return {"Level": level} | {f"Reading[{site}]": level + rng.normal(size=50) for site in ("north", "south", "east")}


def test_a_parameter_is_learned_in_closed_form_and_saved_whole(readings, tmp_path):
    fit = bndsl.loads(SENSORS).learn(readings)
    errors = np.array([*readings.values()][1:]) - readings["Level"]
    entry = json.loads(json.dumps(fit.to_dict()))
    assert fit.method == "closed form"
    assert_allclose(entry["parameters"]["bias"], errors.mean(axis=1))
    assert_allclose(entry["parameters"]["v"], errors.var(axis=1))
    assert_allclose(entry["standard_errors"]["bias"], errors.std(axis=1) / 50**0.5, rtol=1e-6)
    assert fit.to_frame()["parameter"].to_list()[:2] == ["bias[north]", "bias[south]"]
    fit.model.save(tmp_path / "fitted.bn")
    again = bndsl.load(tmp_path / "fitted.bn")
    assert SENSORS in again.text
    assert "learned bias, v" in again.text
    assert (again.parameters["bias"] == fit.parameters["bias"]).all()
    assert again.with_values(bias={"north": 1, "south": 2, "east": 3}).query("Total")["Total"].mean == pytest.approx(36)


def test_a_column_for_a_long_sum_is_checked_and_adds_nothing():
    model = bndsl.loads("plate i : 1..70\nX[i] ~ N(m, 1)\nT := sum(X[i])")
    values = np.random.default_rng(0).normal(size=(70, 5))
    table = {f"X[{m + 1}]": column for m, column in enumerate(values)}
    fit = model.learn(table | {"T": values.sum(axis=0)})
    assert fit.method == "closed form"
    assert fit.loglik == pytest.approx(stats.norm.logpdf(values, values.mean()).sum())
    with pytest.raises(bndsl.Error, match="impossible"):
        model.learn(table | {"T": values.sum(axis=0) + 1})


def test_constraints_hold_across_members(readings):
    errors = np.array([*readings.values()][1:]) - readings["Level"]
    fit = bndsl.loads(SENSORS + "tied v\nbias = [0, ?, ?]").learn(readings)
    bias = errors.mean(axis=1) * [0, 1, 1]
    assert_allclose(fit.parameters["bias"], bias)
    assert_allclose(fit.parameters["v"], [((errors - bias[:, None]) ** 2).mean()] * 3)
    fit = bndsl.loads(SENSORS + "Reading[south] ~ N(Level, 1)").learn(readings)
    assert_allclose(fit.parameters["bias"], errors.mean(axis=1) * [1, 0, 1])


def test_the_members_share_the_states_of_all_their_columns():
    table = {"S[1]": ["a", "a", "b"], "S[2]": ["c", "a", "a"], "K": [1, 2, 1]}
    fit = bndsl.loads("plate i : 1..2\nS[i] ~ Cat(p)\nK := count(S[i] = a)").learn(table)
    assert fit.method == "closed form"
    assert_allclose(fit.parameters["p"], [4 / 6, 1 / 6, 1 / 6])
    assert "S : {a, b, c}" in fit.model.text


def test_decisions_and_utilities_repeat():
    solution = bndsl.loads("""
        plate i : 1..3
        Bad[i] ~ Bernoulli(0.3)
        decision Fix[i] : {no, yes} | Bad[i]
        utility Cost[i] = cost[Fix[i], Bad[i]]
        utility Cost[3] = 0.5·cost[Fix[3], Bad[3]]
        utility Fee = -fee·count(Fix[i] = yes)
        cost = [[0, -10], [-2, -2]]
        fee = 1
    """).solve()
    assert solution.expected_utility == pytest.approx(-0.3 * (3 + 3 + 2))


def test_the_graph_has_one_node_for_each_line():
    text = PUMPS.format(n=200) + "Down := any(Pump[i] = failed)\ngroup g, h\nu[g] ~ N(0, 1)\nw[h] ~ N(u[g], 1)"
    diagram = build_diagram(bndsl.loads(text).network)
    assert {node.label: node.boxes for node in diagram.nodes} == {
        "Supply": (),
        "Pump[i]": ("i : 1..200",),
        "Down": (),
        "u[g]": ("g",),
        "w[h]": ("g", "h"),
    }
    assert len(diagram.arrows) == dot_of(diagram).count("subgraph") == svg_of(diagram).text.count('class="box"') == 3


def test_the_keywords_stay_good_names():
    model = bndsl.loads("plate ~ N(1, 1)\ngroup ~ N(plate, 1)\ncount ~ N(group, 1)\nall ~ N(count, 1)")
    assert model.query("all")["all"].cov == pytest.approx(4)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Y ~ N(X[i], 1)", "`X[i]` stands for several members"),
        ("Y ~ N(b[i], 1)", "`i` stands for several members"),
        ("Y ~ N(X[501], 1)", "`501` is not a member of `i`"),
        ("Y[i] ~ N(X[i-1], 1)", "`i-1` is not a member of `i`"),
        ("Y[1] ~ N(0, 1)\nZ := sum(Y[i])", "`Y[2]` has no line"),
        ("X[1..3] ~ N(1, 1)\nX[3..5] ~ N(2, 1)", "`X` is defined twice for some members"),
        ("X[i] ~ N(1, 1)", "`X[i]` is defined twice"),
        ("Y[i] ~ N(Z[i], 1)\nZ[i] ~ N(Y[i], 1)", "the network has a cycle"),
        ("Y ~ N(sum(m[Typo[i]]), 1)", "no line declares or defines the variable `Typo`"),
        ("D := count(X[i] = a) > 1", "`X` is continuous"),
        ("Q ~ Bernoulli(0.5)\nD := any(Q = 1)", "has no plate to run over"),
        ("L ~ N(0, 1)\nY[i] ~ N(L[i], 1)", "`L` has no value for each `i`"),
        ("Y[t, i] ~ N(0, 1)", "something other than a plate comes before one"),
        ("plate j : 1..2\nY[j] ~ N(X[j], 1)", "`X` runs over `i`, not `j`"),
        ("plate j : 1..500\nY[i, j] ~ N(0, 1)", "stands for 250,000 copies"),
        ("plate j : 1..1000000", "this plate has 1,000,000 members"),
        ("plate i : 1..2", "declared twice"),
        ("i ~ N(0, 1)", "both a plate and a variable"),
        ("Height[i] ~ N(0, 1)\nY[i] ~ N(Heigth[i], 1)", "spelt nearly like a variable"),
        ("plate j : 1..\nY[j] ~ N(0, 1)", "ends too early"),
        ("query | X = a", "is continuous"),
        ('data "f.csv" with X = "a"', "gives several members one column"),
        ("query X[0]", "`0` is not a member of `i`"),
        ("query X[1] | X = [1, 2]", "has 2 entries"),
    ],
)
def test_an_error_is_reported_once(lines, message):
    with pytest.raises(bndsl.Error) as caught:
        bndsl.loads(f"plate i : 1..500\nX[i] ~ N(0, 1)\n{lines}")
    (diagnostic,) = caught.value.diagnostics
    assert message in diagnostic.message
    assert diagnostic.span
