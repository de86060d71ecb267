"""The sampler against enumeration and quadrature, and the verdict against planted errors."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special, stats

import bndsl
from bndsl.core.state import prepared
from bndsl.verification.checks import verify
from bndsl.verification.problem import Problem
from bndsl.verification.queries import sampling as query_sampling
from bndsl.verification.queries import strata
from bndsl.verification.record import EVIDENCE, Sampling, Status
from bndsl_compiler.sampling.queries import marginals
from bndsl_compiler.sampling.queries.problem import prepare_query
from tests.oracles import enumeration
from tests.oracles.random_networks import random_network

WASTE = (Path(__file__).parents[3] / "models" / "waste.bn").read_text(encoding="utf-8")

MIXED = """
    Q : {calm, storm}
    R : {a, b, c}
    X, Y : real[2]
    input u
    Q ~ Cat([0.7, 0.3])
    R ~ Cat(T[Q])
    X ~ N([1, -1], [[2, 0.5], [0.5, 1]])
    Y ~ N(mu[Q] + W[Q]·X, Sigma[Q])
    Days | R = a ~ N(0, 0)
    Days | otherwise ~ N(4 + u, 9)
    Bill ~ N(0.1 + 0.7·Days, 0)
    T = [[0.6, 0.4, 0], [0.1, 0.2, 0.7]]
    mu = [[0, 1], [3, -2]]
    W = [[[1, 0], [0.5, 2]], [[-1, 0.25], [0, 1]]]
    Sigma = [[[1, 1], [1, 1]], [[2, 0], [0, 2]]]
"""


NEEDLE = "F ~ Bernoulli(1e-7)\nR ~ N(m[F], 1)\nm = [0, 5.65]"
COINS = "\n".join(f"C{k} ~ Bernoulli(0.45)" for k in range(24))


def answered(text, step):
    run = bndsl.run(bndsl.loads(f"{text}\n{step}"), engine="exact")
    return Problem(run.model, run.outcomes[-1].step), run.results[-1].to_dict()


def verdict_on(text, step, changes=None, sampling=Sampling()):  # noqa: B008
    """`changes` maps paths in the entry to new values, or to functions of the old ones."""
    problem, entry = answered(text, step)
    for path, change in (changes or {}).items():
        *above, last = (int(key) if key.isdigit() and "probs" not in path else key for key in path.split("/"))
        part = reduce(getitem, above, entry)
        part[last] = change(part[last]) if callable(change) else change
    verdict = verify(problem, entry, sampling)
    json.dumps(verdict.json, allow_nan=False)
    return verdict


def sampled_only(text, step):
    return verdict_on(text, step, {"exact": None, "log_evidence": None})


def assert_near(estimate, expected, widest):
    assert estimate.se < widest
    assert abs(estimate.value - expected) <= 4.5 * estimate.se + 1e-9


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("query | u = 1", id="no-evidence"),
        pytest.param("query | u = 1, Y.2 = 0.5, X.1 = 0, X.2 = 1", id="parts-of-vectors"),
        pytest.param("query | u = 1, Q ~ likelihood([1, 5]), R in {a, c}", id="soft"),
        pytest.param("query R, Q, Bill | u = 1, Days = 0", id="point-mass-hit"),
        pytest.param("query R, Days, Days >= 3, Days > 3 | u = 1, Bill = 2.2", id="point-mass-missed"),
        pytest.param("query Q, X, Y, Days, u | u = 2, do(R = c), do(X = [1, 2]), Y.1 = 2", id="do"),
        pytest.param("query Y.1 > 3, Bill <= 0.1 | u = 1", id="tails"),
        pytest.param("joint R, Y, Q, Days | u = 1, X.1 = 0", id="joint"),
        pytest.param("map | u = 1, Y.1 = 2", id="map"),
    ],
)
def test_right_answers_agree(step):
    verdict = verdict_on(MIXED, step)
    assert verdict.status is Status.AGREE, (verdict.reason, verdict.unchecked)


def test_states_that_are_not_the_likeliest_disagree_even_with_their_right_probability():
    text = "Q : {a, b}\nQ ~ Cat([0.5001, 0.4999])"
    assert verdict_on(text, "map", {"exact/states/Q": "b", "exact/prob": 0.4999}).status is Status.DISAGREE


def test_impossible_evidence_gives_no_estimates():
    model = bndsl.loads(f"{MIXED}\nquery | u = 1, Q = calm, R = c")
    verdict = verify(Problem(model, model.program.steps[0]), {"exact": None}, Sampling())
    assert (verdict.status, verdict.estimates, verdict.json) == (None, {}, {"mcmc": None})


def test_one_seed_gives_one_output_and_nothing_is_compiled():
    def run(step, seed):
        return verdict_on(MIXED, step, sampling=Sampling(seed, draws=120))

    compiled = []

    def listen(event, *_, **__):
        compiled.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    first = run("query | u = 1, Y.1 = 2", 0)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)
    assert first.draws["X"].shape == (128, 120, 2)
    assert first.json == run("query | u = 1, Y.1 = 2", 0).json != run("query | u = 1, Y.1 = 2", 1).json
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("text", "step"),
    [
        pytest.param("A ~ N(0, 1e12)\nB ~ N(A, 1e-6)", "query A | B = 5", id="vague-and-sharp"),
        pytest.param(NEEDLE, "query F | R = 5.65", id="needle"),
        pytest.param(NEEDLE, "query R, R > 30, R < -30, R < 5", id="far-tails"),
        pytest.param("F ~ Bernoulli(1e-9)\nR ~ N([0, 1e7][F], 1)", "query R", id="variance-of-a-rare-component"),
        pytest.param("F ~ Bernoulli(0.025)\nR ~ N([0, -99][F], 1)", "query R", id="quantile-between-modes"),
        pytest.param("F ~ Bernoulli(0.5)\nA ~ N([0.1, 0][F], 0)\nB ~ N(A + [0.2, 0.3][F], 0)", "query B", id="alike"),
        pytest.param("F ~ Bernoulli(0.3)\nC ~ Poisson([1e-6, 4][F])", "query C, C > 40, C <= 0", id="counts"),
        pytest.param("F ~ Bernoulli(0.3)\nC ~ Poisson([0, 4][F])", "query F, C | C = 2", id="an-observed-count"),
        pytest.param("decision D : {a, b}\nY ~ N([0, 1][D], 1)", "query Y | D = b", id="an-observed-decision"),
        pytest.param(COINS, "joint C0, C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11", id="a-large-table"),
        pytest.param("input u\nA ~ N(0, 1)\nB ~ N(w·A + log(u), v)", "query A | do(A = 2)", id="nothing-to-draw"),
        pytest.param(
            "input u\nG ~ Bernoulli(0)\nA ~ N(0, 1)\nB | G = 0 ~ N(A, 1)\nB | otherwise ~ N(log(u)·A, 1)",
            "query A | u = 0, G = 0, B = 1",
            id="log-of-zero-in-another-case",
        ),
        pytest.param(
            "X : real[2]\nX ~ N([0, 0], [[1, 0], [0, 1]])\nK : 1..2\nK ~ Cat(softmax([0, 1] + [0, 3]·X.1))",
            "query K | X.1 = -4",
            id="softmax-of-an-observed-component",
        ),
        pytest.param(
            "F ~ Bernoulli(0.5)\nA ~ N(0, [0, 1][F])\nB ~ N([0, 1e4][F], 1)",
            "map F | A = 0, B = 1e4",
            id="a-point-mass-outweighs-far-evidence",
        ),
        pytest.param("X[1] ~ N(0, 1)\nX[t] ~ N(X[t-1] + t, 1)", "query X[2] | X[3] = 1", id="named-steps"),
    ],
)
def test_hazards_agree(text, step):
    verdict = verdict_on(text, step)
    assert verdict.status is Status.AGREE, (verdict.reason, verdict.unchecked)


def test_estimates_match_enumeration():
    rng = np.random.default_rng(3)
    network = random_network(rng, zeros=0.2)
    name, row = network.continuous[-1], network.sample(rng, 1)
    value = row[name][:, 0]
    expected = enumeration.posterior(network, {name: value})
    verdict = sampled_only(network.text(), f"query | {name} = {value.tolist() if len(value) > 1 else value[0]}")
    assert verdict.status is None
    for other in network.discrete:
        for state, prob in enumerate(expected.probs(other)):
            assert_near(verdict.estimates[other, f"s{state}"], prob, 0.01)
    for other in network.continuous[:-1]:
        mean, cov = expected.moments(other)
        found = verdict.json["mcmc"][other]
        assert np.abs(found["mean"] - mean).max() < 0.05 * np.sqrt(abs(cov).max()) + 1e-9
        assert np.abs(found["cov"] - cov).max() < 0.08 * cov.max() + 1e-9


def test_a_softmax_with_an_unknown_parent_matches_quadrature():
    text = "K : {low, high}\nX ~ N(0, 4)\nK ~ Cat(softmax([0, -3] + [0, 3]·X))\nY ~ N(m[K] + X, 1)\nm = [0, -1]"
    x = np.linspace(-12, 12, 4001)
    high = special.expit(3 * x - 3)
    prior = stats.norm.pdf(x, 0, 2) * np.array([1 - high, high])
    for step, joint in {
        "query K, X": prior,
        "query K, X | K = high": prior * [[0], [1]],
        "query K, X | Y = 1": prior * stats.norm.pdf(1, [x, x - 1]),
    }.items():
        estimates, weights = sampled_only(text, step).estimates, joint / joint.sum()
        mean = (weights * x).sum()
        assert_near(estimates["K", "high"], weights[1].sum(), 0.01)
        assert_near(estimates["X", "mean"], mean, 0.03)
        assert_near(estimates["X", "variance"], (weights * (x - mean) ** 2).sum(), 0.08)


def test_the_sampler_alone_follows_a_long_chain_of_evidence():
    text = "Z[1] ~ Bernoulli(0.5)\nZ[t] ~ Bernoulli([0.1, 0.9][Z[t-1]])\nY[t] ~ N([0, 2][Z[t]], 1)"
    values = np.random.default_rng(0).normal(np.repeat([0, 2, 0, 2], 10))
    step = "query Z[10], Z[21] | " + ", ".join(f"Y[{t}] = {y}" for t, y in enumerate(values, 1))
    exact, estimates = answered(text, step)[1], sampled_only(text, step).estimates
    assert_near(estimates[EVIDENCE], exact["log_evidence"], 0.02)
    for label, marginal in exact["exact"].items():
        assert_near(estimates[label, "1"], marginal["probs"]["1"], 0.01)


def numbers_in(value, path=()):
    if isinstance(value, float):
        yield path
    elif isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from numbers_in(value[key], (*path, key))


@pytest.mark.parametrize(
    ("text", "step"),
    [
        pytest.param(WASTE, "query Filter, Dust, Dust > 7 | Waste = industrial, CO2 = -0.9, Light = 1.1", id="query"),
        pytest.param(MIXED, "joint R, Q, Y | u = 1, X.1 = 0", id="joint"),
        pytest.param(MIXED, "map | u = 1, Y.1 = 2", id="map"),
    ],
)
def test_each_changed_number_disagrees(text, step):
    problem, entry = answered(text, step)
    paths = list(numbers_in(entry))
    assert len(paths) >= 2
    for *above, last in paths:
        part = reduce(getitem, above, entry)
        right, part[last] = part[last], 1.5 * part[last] or 0.5
        assert verify(problem, entry, Sampling()).status is Status.DISAGREE, (above, last)
        part[last] = right


RARE = "A : {no, yes}\nB : {no, yes}\nA ~ Bernoulli(3e-3)\nB ~ Bernoulli([0, 3e-3][A])"


@pytest.mark.parametrize("claim", [9e-5, 1.1e-5, 0.0])
def test_a_rare_probability_has_a_relative_tolerance(claim):
    verdict = verdict_on(RARE, "query B", {"exact/B/probs/yes": claim, "exact/B/probs/no": 1 - claim})
    assert verdict.status is Status.DISAGREE
    assert "`B = yes` is 9e-06" in verdict.reason


@pytest.fixture
def proposal_from(monkeypatch):
    """Plant a fault in the exact engine, which then proposes as if a parameter had another value."""

    def plant(**values):
        right = query_sampling.Inference
        monkeypatch.setattr(
            query_sampling, "Inference", lambda plan, own, *a, **k: right(plan, {**own, **values}, *a, **k)
        )

    return plant


@pytest.mark.parametrize("wrong", [0.5, 0.0])
def test_a_wrong_proposal_cannot_change_the_target(proposal_from, wrong):
    text, step = "A ~ Bernoulli(p)\nB ~ Bernoulli([0.5, 0.9][A])\np = {}", "query A | B = 1"
    (problem, right), (_, faulty) = answered(text.format(0.1), step), answered(text.format(wrong), step)
    proposal_from(p=np.array(wrong))
    assert verify(problem, faulty, Sampling()).status is Status.DISAGREE
    verdict = verify(problem, right, Sampling())
    assert verdict.status is not Status.DISAGREE
    assert_near(verdict.estimates["A", "1"], 0.09 / 0.54, 0.02)


def test_a_state_that_the_exact_engine_loses_is_found(proposal_from):
    text = "A ~ Bernoulli(p)\nB ~ Bernoulli([0, 0.5][A])\np = {}"
    (problem, _), (_, faulty) = answered(text.format(1e-9), "query B"), answered(text.format(0), "query B")
    proposal_from(p=np.array(0.0))
    assert verify(problem, faulty, Sampling()).status is Status.DISAGREE


def test_an_answer_worked_by_hand_may_be_rounded_and_incomplete():
    problem, _ = answered(WASTE, "query | Waste = industrial, CO2 = -0.9, Light = 1.1")
    exact = {"Filter": {"probs": {"defective": 0.000474}}, "Dust": {"mean": 3.61, "quantiles": {"2.5%": 2.95}}}
    assert verify(problem, {"exact": exact}, Sampling()).status is Status.AGREE


def test_without_strata_the_chains_check_the_moments_and_the_mixture_is_unchecked(monkeypatch):
    monkeypatch.setattr(strata, "_MOST_CONFIGURATIONS", 1)
    verdict = verdict_on(WASTE, "query Dust | CO2 = -1.3")
    assert (verdict.status, [part.path for part in verdict.unchecked]) == (Status.PARTIAL, ["exact/Dust/mixture"])
    for change in ({"exact/Dust/cov": lambda v: 1.2 * v}, {"exact/Dust/quantiles/97.5%": lambda q: q + 1}):
        verdict = verdict_on(WASTE, "query Dust | CO2 = -1.3", change | {"exact/Dust/mixture": None})
        assert verdict.status is Status.DISAGREE


def test_states_too_improbable_to_be_drawn_are_proved_the_best():
    assert verdict_on(COINS, "map").status is Status.AGREE
    changes = {"exact/states/C3": "1", "exact/prob": 0.45 * 0.55**23}
    assert verdict_on(COINS, "map", changes).status is Status.DISAGREE


def test_without_sums_small_probabilities_and_improbable_states_are_unchecked(monkeypatch):
    monkeypatch.setattr(marginals, "_MOST_CELLS", 0)
    for text, step, paths in ((RARE, "query B", ["exact/B/probs"]), (COINS, "map", ["exact/states"])):
        verdict = verdict_on(text, step)
        assert (verdict.status, [part.path for part in verdict.unchecked]) == (Status.PARTIAL, paths)
    assert verdict_on(RARE, "query B", {"exact/B/probs": {"no": 0.95, "yes": 0.05}}).status is Status.DISAGREE


@pytest.mark.parametrize("seed", range(4))
def test_sums_match_enumeration(seed, monkeypatch):
    monkeypatch.setattr(marginals, "_CHEAP_CELLS", 0)  # so that the scopes are split wherever that saves work
    rng = np.random.default_rng(seed)
    network = random_network(rng, discrete=5, zeros=0.3)
    values = {name: column[:, 0] for name, column in network.sample(rng, 1).items() if name in ("X0", "X2")}
    evidence = ", ".join(f"{name} = {v.tolist() if len(v) > 1 else v[0]}" for name, v in values.items())
    model = bndsl.loads(f"{network.text()}query | {evidence}")
    question = model.program.steps[0].question
    problem = prepare_query(*prepared(model, question), question)
    sums, expected = marginals.Summation(problem, network.discrete), enumeration.posterior(network, values)
    with np.errstate(all="ignore"):
        found = sums.marginals([(name,) for name in network.discrete])
        for name in network.discrete:
            probs = found[name,]
            assert probs == pytest.approx(expected.probs(name), rel=1e-8)
            assert sums.probability({name: 1}) == pytest.approx(probs[1], rel=1e-8)
            assert sums.greatest_probability([name]) == pytest.approx(probs.max(), rel=1e-8)


def test_a_light_component_cannot_be_dropped():
    text = "F ~ Bernoulli(1e-6)\nR ~ N([0, 1][F], 1)"
    changes = {"exact/R": {"mixture": [{"weight": 1 - 1e-13, "mean": 0, "cov": 1}]}}
    assert "lacks components" in verdict_on(text, "query R", changes).reason


@pytest.mark.parametrize("path", ["log_evidence", "exact/F/probs/1", "exact/R/cov", "exact/R/mixture/0/mean"])
def test_a_number_that_is_not_a_number_disagrees(path):
    assert verdict_on(NEEDLE, "query F, R", {path: np.nan}).status is Status.DISAGREE


def test_a_question_that_is_only_sampled_can_be_plotted():
    (result,) = bndsl.run(bndsl.loads(f"{NEEDLE}\nquery F, R, R > 1"), engine="mcmc").results
    assert len(result.plot().axes) == 3


def test_the_chains_stand_beside_the_exact_answer_and_a_fitted_model_says_so():
    run = bndsl.run(bndsl.loads("A ~ Bernoulli(p)\np = 0.3\nlearned p\nquery A"))
    (entry,) = run.to_dict()["steps"]
    assert f"{entry['exact']['A']['probs']['1']:.4f}  {entry['mcmc']['A']['probs']['1']:.4f}" in repr(run)
    assert entry["notes"] == ["This uses the point estimates of the learned parameters."]
    assert entry["mcmc"]["A"].keys() == {"probs", "se", "rhat", "ess"}
