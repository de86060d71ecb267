"""The verdict on fits beyond the Gaussian, and on their coefficient tables, with planted faults."""

import numpy as np
import pytest
from scipy import stats

import bndsl
from benchmarks.mutations import mutated, paths
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling, Status
from bndsl_compiler.exact.learning.api import source_of
from bndsl_compiler.ir.expressions import with_derived
from tests.fitting import with_holes

CLINIC = """input died : {no, yes}
input G : {a, b}
ill, smokes : {no, yes}
bmi ~ N(m, v)
ill ~ Bernoulli(logistic(a + c·bmi))
time ~ Weibull(shape = k, scale = exp(s + h[G])) censored if died = no
grade : 1..3
grade ~ Ordinal(g[G], cuts)
dose ~ Uniform(0, top)
smokes ~ Bernoulli(p)
even := -a/c
slowed := exp(h[b])·k + m
odds := exp(c)
"""
TABLE_KEYS = ("derived", "standard_errors", "intervals")


@pytest.fixture(scope="module")
def fit():
    rng, count = np.random.default_rng(0), 150
    bmi, group = rng.normal(1, 1, count), np.arange(count) % 2
    table = {
        "died": rng.choice(["no", "yes"], count, p=[0.3, 0.7]),
        "G": np.array(["a", "b"])[group],
        "bmi": bmi,
        "ill": np.where(rng.logistic(size=count) < 2 * bmi - 1, "yes", "no"),
        "time": rng.weibull(1.5, count) * (2 + group),
        "grade": 1 + np.digitize(rng.logistic(group), [-0.5, 1]),
        "dose": rng.uniform(0, 4, count),
        "smokes": rng.choice(["no", "yes"], count),
    }
    return bndsl.loads(CLINIC).learn(with_holes(table, ["bmi"]))


def checked(result, entry):
    return verify(result.problem, entry, Sampling(keep_draws=False))


def with_values(fit, **changes):
    """A wrong fit that leaves out its table, and whose log likelihood is that of its values."""
    values = {name: np.asarray(change(fit.exact.parameters[name])) for name, change in changes.items()}
    network = fit.model.network
    loglik = source_of(fit.data.source).loglik(network, with_derived(network.parameters, fit.exact.parameters | values))
    entry = {key: value for key, value in fit.to_dict().items() if key not in TABLE_KEYS}
    return entry | {"parameters": {**fit.parameters, **values}, "loglik": loglik}


def test_every_number_agrees_until_one_in_the_table_is_changed(fit):
    entry, rng = fit.to_dict(), np.random.default_rng(0)
    verdict = checked(fit, entry)
    assert (verdict.status, verdict.unchecked) == (Status.AGREE, ())
    numbers = [path for path in paths(entry) if path[0] in (*TABLE_KEYS, "loglik", "censored")]
    assert len(numbers) > 40
    for path in numbers:
        assert checked(fit, mutated(entry, path, rng)).status is Status.DISAGREE, path


def test_a_hand_worked_answer_may_round_the_table_or_leave_it_out(fit):
    def rounded(value):
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(rounded, value))
        return float(f"{value:.4g}") if isinstance(value, float) else value

    entry = rounded(fit.to_dict())
    entry["parameters"]["top"] = float(fit.parameters["top"])  # a lower bound would make a row impossible
    assert checked(fit, entry).status is Status.AGREE
    assert checked(fit, entry | {"standard_errors": None}).status is Status.AGREE
    assert checked(fit, with_values(fit)).status is Status.AGREE


def test_a_small_error_in_a_standard_error_or_one_for_a_fixed_entry_disagrees(fit):
    entry = fit.to_dict() | {"intervals": None}
    errors = entry["standard_errors"]
    for name, wrong in (("slowed", 1.03 * errors["slowed"]), ("h", [0.1, errors["h"][1]]), ("top", 0.02)):
        verdict = checked(fit, entry | {"standard_errors": errors | {name: wrong}})
        assert verdict.status is Status.DISAGREE
        assert f"the standard error of `{name}" in verdict.reason


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("c", lambda c: c + 0.1, "not a maximum"),
        ("k", lambda k: 1.03 * k, "takes `k` from"),
        ("cuts", lambda cuts: cuts + np.array([0, 0.1]), "takes `cuts"),
        ("top", lambda top: top + 0.01, "moving `top`"),
    ],
)
def test_values_off_the_maximum_disagree(fit, name, change, reason):
    verdict = checked(fit, with_values(fit, **{name: change}))
    assert verdict.status is Status.DISAGREE
    assert reason in verdict.reason


def test_cuts_out_of_order_disagree(fit):
    entry = fit.to_dict()
    entry["parameters"]["cuts"].reverse()
    assert "it is ordered" in checked(fit, entry).reason


def test_a_binding_order_agrees_unless_parting_the_values_gains():
    groups = np.arange(30) % 3
    table = {"G": groups + 1, "y": np.array([1.0, 0.0, 3.0])[groups] + np.random.default_rng(0).normal(0, 0.5, 30)}
    fit = bndsl.loads("input G : 1..3\ny ~ N(mu[G], 0.25)\nordered mu").learn(table)
    verdict = checked(fit, fit.to_dict() | {"posterior": None})
    assert (verdict.status, verdict.unchecked) == (Status.AGREE, ())
    pooled = with_values(fit, mu=lambda mu: np.full(3, table["y"].mean()))
    assert "a step that parts equal values" in checked(fit, pooled | {"posterior": None}).reason


def test_predictions_with_a_missing_covariate_are_checked():
    text = "x ~ N(m, 1)\ny ~ Bernoulli(logistic(b·x))\nm = 0.5\nb = 2"
    score = bndsl.loads(text).score({"x": [0.3, None, -1.0, None, 2.0], "y": [1, 0, 0, 1, None]}, target="y")
    entry = score.to_dict()
    verdict = checked(score, entry)
    assert (verdict.status, verdict.unchecked) == (Status.AGREE, ())
    assert "`log_loss`" in checked(score, entry | {"log_loss": entry["log_loss"] + 1e-3}).reason


def test_the_posterior_of_the_end_of_a_uniform_is_a_pareto():
    verdict = bndsl.loads("y ~ Uniform(0, top)").learn({"y": [0.5, 2.25, 1.75]}).verify()
    assert verdict.status is Status.AGREE
    found = verdict.json["posterior"]["mcmc"]["top"]
    assert found["lower"] == pytest.approx(2.25 / 0.975**0.5, rel=0.01)
    assert found["upper"] == pytest.approx(2.25 / 0.025**0.5, rel=0.3)


def test_the_posterior_of_a_shape_matches_dense_integration():
    counts = np.random.default_rng(0).negative_binomial(6, 0.5, 40)
    fit = bndsl.loads("y ~ NegBinomial(mean = m, shape = k)").learn({"y": counts})
    verdict = fit.verify()
    assert verdict.status is Status.AGREE
    m, k = np.linspace(3, 10, 141)[:, None], np.geomspace(0.3, 1000, 400)
    density = np.prod([stats.nbinom.pmf(y, k, k / (k + m)) for y in counts], axis=0) * stats.invgamma.pdf(
        k, 0.5, 0, 0.5
    )
    cdf = np.cumsum((density * k).sum(axis=0))
    summary = verdict.json["posterior"]["mcmc"]["k"]
    assert [summary["lower"], summary["upper"]] == pytest.approx(np.interp([0.025, 0.975], cdf / cdf[-1], k), rel=0.12)


def test_a_hidden_level_under_counts_is_scored_by_particles():
    model = bndsl.loads("hidden L\nL[1] ~ N(1, 1)\nL[t] ~ N(L[t-1], q)\ny[t] ~ Poisson(exp(L[t]))\nq = 0.05")
    score = model.score({"y": np.random.default_rng(0).poisson(4, 30)})
    entry = score.to_dict()
    verdict = checked(score, entry)
    assert verdict.status is Status.PARTIAL
    assert {part.path for part in verdict.unchecked} == {"free_parameters", "aic", "bic"}
    assert "by a particle filter" in checked(score, entry | {"loglik": entry["loglik"] + 1}).reason
