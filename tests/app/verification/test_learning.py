import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from bndsl.data import datasets
from bndsl.steps.learn import restore
from bndsl.steps.result import strict_json
from bndsl.verification.answer import Answer
from bndsl.verification.checks import verify
from bndsl.verification.learning import conjugate, fit_analysis, sampling
from bndsl.verification.record import Sampling, Status
from bndsl_compiler.exact.learning.api import source_of
from bndsl_compiler.sampling.static import packing
from tests.fitting import mixture_table, regression_table, with_holes

TABLE = regression_table()
LINE = "input x\ny ~ N(b + w·x, v)\n"
EXPERTS = "input Q : {a, b}\ninput x\nY : real[2]\nY ~ N(mu[Q] + W[Q]·x, S[Q])\n"
MIXTURE = "hidden K : 1..2\nK ~ Cat(p)\ny ~ N(m[K], v[K])\n"


@pytest.fixture
def no_chains(monkeypatch):
    monkeypatch.setattr(sampling, "_CHAIN_WORK", 0)


def learned(text, table, **options):
    return bndsl.loads(text).learn(table, **options)


def verdict_of(text, table, **options):
    return learned(text, table, **options).verify()


def checked(result, **changes):
    """The verdict on the result's entry with these keys replaced. A posterior is left out unless it is given."""
    entry = {key: value for key, value in result.to_dict().items() if key != "posterior"}
    return verify(result.problem, entry | changes, Sampling(keep_draws=False))


def moved(fit, **changes):
    """The keys of a wrong fit, whose log likelihood is nonetheless that of its values."""
    values = {name: np.asarray(change(fit.exact.parameters[name]), float) for name, change in changes.items()}
    loglik = source_of(fit.data.source).loglik(fit.model.network, {**fit.exact.parameters, **values})
    return {"parameters": {**fit.parameters, **values}, "loglik": loglik}


def with_posterior(fit, name, key, change):
    posterior = fit.to_dict()["posterior"]
    posterior["exact"][name][key] = change({k: np.array(v, float) for k, v in posterior["exact"][name].items()})
    return checked(fit, posterior=posterior)


def test_exact_posterior_agrees_with_mcmc():
    fit = learned("Q : {a, b, c}\ninput x\nY : real[2]\nQ ~ Cat(p)\nY ~ N(mu[Q] + W[Q]·x, S[Q])", TABLE)
    verdict = fit.verify()
    assert verdict.status is Status.AGREE
    assert "chains" in verdict.reason
    shown = json.loads(json.dumps(strict_json(verdict.json), allow_nan=False))["posterior"]
    assert_allclose(shown["mcmc"]["W"]["lower"][:2], shown["exact"]["W"]["lower"][:2], atol=0.03)
    assert shown["mcmc"]["W"]["lower"][2] == shown["exact"]["W"]["lower"][2] == [None, None]
    assert "mu[c, 1]" in shown["unidentified"]
    assert ("mu[c, 1]", "mean") not in verdict.estimates
    assert verdict.estimates["p[a]", "mean"].exact == pytest.approx(31 / 63)
    assert verdict.draws["S"].shape[2:] == (3, 2, 2)
    lines, table = (block for block in fit.blocks(verdict) if hasattr(block, "rows"))
    assert lines.rows == [["Q ~ Cat(p)"], ["Y ~ N(mu[Q] + W[Q]·x, S[Q])"]]
    assert [row[:2] for row in table.rows if row[0] == "p[a]"] == [["p[a]", "0.5"]]


@pytest.mark.parametrize(
    ("rows", "name", "key", "change"),
    [
        pytest.param(60, "w", "mean", lambda s: s["mean"] + 0.2 * s["sd"], id="mean"),
        pytest.param(60, "b", "sd", lambda s: 1.2 * s["sd"], id="sd"),
        pytest.param(60, "w", "lower", lambda s: s["mean"] - 0.636 * s["sd"], id="a-47.5%-interval"),
        pytest.param(60, "v", "upper", lambda s: 1.2 * s["upper"], id="upper"),
        pytest.param(8, "v", "sd", lambda s: 1.2 * s["sd"], id="heavy-tailed-variance"),
        pytest.param(8, "w", "sd", lambda s: 1.2 * s["sd"], id="heavy-tailed-coefficient"),
    ],
)
def test_a_wrong_exact_posterior_disagrees(rows, name, key, change):
    verdict = with_posterior(learned(LINE, regression_table(rows)), name, key, change)
    assert verdict.status is Status.DISAGREE
    assert f"`{name}`" in verdict.reason


def test_a_model_with_nothing_to_learn_agrees():
    assert verdict_of("y ~ N(1, 2)", TABLE).status is Status.AGREE


def test_the_posterior_of_few_rows_is_checked_in_full():
    assert verdict_of(LINE, regression_table(8)).status is Status.AGREE


@pytest.mark.parametrize("rows", [7, 12])
def test_a_covariance_of_few_rows_is_checked_off_its_diagonal(rows):
    fit = learned("Y : real[2]\nY ~ N(m, S)", regression_table(rows))
    assert fit.verify().status is Status.AGREE
    for key in ("mean", "sd"):
        verdict = with_posterior(fit, "S", key, lambda s, key=key: s[key] + 0.3 * s["sd"] * (1 - np.eye(2)))
        assert verdict.status is Status.DISAGREE


def test_many_rows_are_compared_by_importance_sampling(monkeypatch, no_chains):
    monkeypatch.setattr(conjugate, "_WEIGHTED_WORK", 1e6)
    fit = learned(LINE, regression_table(3000))
    verdict = fit.verify()
    assert verdict.status is Status.AGREE
    assert verdict.json["posterior"]["mcmc"] is None
    assert with_posterior(fit, "w", "sd", lambda s: 1.2 * s["sd"]).status is Status.DISAGREE
    assert [part.path for part in verdict_of(LINE, regression_table(8)).unchecked] == ["posterior/exact"]


@pytest.mark.parametrize(
    ("text", "table", "changes"),
    [
        pytest.param(LINE, TABLE, {"v": lambda v: v * 60 / 59}, id="divisor"),
        pytest.param(LINE, regression_table(200_000), {"v": lambda v: v * 200_000 / 199_999}, id="divisor-many-rows"),
        pytest.param(LINE, TABLE, {"w": lambda w: w + 1e-4}, id="shifted-coefficient"),
        pytest.param(LINE, TABLE, {"v": lambda v: v * 1e12}, id="huge-variance"),
        pytest.param(MIXTURE, mixture_table(), {"v": lambda v: v * [90 / 89, 60 / 58]}, id="divisor-after-em"),
        pytest.param(MIXTURE, mixture_table(), {"m": lambda m: m + 0.02}, id="shifted-after-em"),
        pytest.param(MIXTURE, mixture_table(), {"m": lambda m: m + np.array([0, 1e3])}, id="lost-component"),
    ],
)
def test_a_fit_that_is_no_maximum_disagrees(text, table, changes):
    fit = learned(text, table)
    verdict = checked(fit, **moved(fit, **changes))
    assert verdict.status is Status.DISAGREE
    assert "not a maximum" in verdict.reason


def test_a_saddle_disagrees():
    fit = learned(MIXTURE, table := mixture_table())
    mean, variance = np.full(2, table["y"].mean()), np.full(2, table["y"].var())
    verdict = checked(fit, **moved(fit, m=lambda _: mean, v=lambda _: variance))
    assert verdict.status is Status.DISAGREE
    assert "saddle" in verdict.reason


def test_a_probability_or_a_variance_that_is_wrongly_zero_disagrees():
    fit = learned(MIXTURE, table := mixture_table())
    one = {"p": lambda _: [1, 0], "m": lambda _: [table["y"].mean(), 5], "v": lambda _: [table["y"].var(), 1]}
    assert "away from 0" in checked(fit, **moved(fit, **one)).reason
    fit = learned("hidden z\nz ~ N(0, u)\ny ~ N(z, 1)", table)
    assert checked(fit).status is Status.AGREE
    assert "away from 0" in checked(fit, **moved(fit, u=lambda _: 0)).reason


@pytest.mark.parametrize(
    ("text", "name", "value", "words"),
    [
        pytest.param("Q : {a, b}\nQ ~ Cat(p)", "p", [0.5, 0.6], "its row", id="sum"),
        pytest.param("input Q : {a, b}\ny ~ N(m[Q], 1)\nm = [?, 2]", "m", [10, 2.5], "fixes it at 2", id="fixed"),
        pytest.param("input Q : {a, b}\ny ~ N(0, v[Q])\ntied v", "v", [1, 2], "tied", id="tied"),
        pytest.param("Y : real[2]\nY ~ N(0, S)", "S", [[2, 1], [0.5, 2]], "symmetry", id="symmetric"),
        pytest.param("Y : real[2]\nY ~ N(0, S)", "S", [[2, 3], [3, 2]], "semidefinite", id="definite"),
        pytest.param("Y : real[2]\nY ~ N(0, S)\ndiag S", "S", [[2, 1], [1, 2]], "diagonal", id="diagonal"),
        pytest.param("Y : real[2]\nY ~ N(0, S)\nspherical S", "S", [[2, 0], [0, 3]], "spherical", id="spherical"),
    ],
)
def test_a_broken_constraint_disagrees(text, name, value, words):
    fit = learned(text, TABLE)
    verdict = checked(fit, parameters={name: value})
    assert verdict.status is Status.DISAGREE
    assert words in verdict.reason
    with pytest.raises(bndsl.Error, match=words):
        restore(fit.problem, Answer({"parameters": {name: value}}))


def test_the_counts_and_the_log_likelihood_are_checked():
    fit = learned(LINE, with_holes(TABLE, ["y"]))
    assert checked(fit).status is Status.AGREE
    holes = fit.to_dict()["missing"]["y"]
    logliks = ({"loglik": fit.loglik + 1e-4}, {"loglik": np.nan}, {"loglik": -1.5, "approximate": "GPB2"})
    for changes in (*logliks, {"rows": 59}, {"missing": {"y": holes + 1}}, {"missing": {}}):
        assert checked(fit, **changes).status is Status.DISAGREE


def test_a_rounded_answer_is_checked_to_its_digits():
    fit = learned(LINE, TABLE)
    values = {name: float(f"{value:.4g}") for name, value in fit.parameters.items()}
    entry = {"parameters": values, "loglik": round(fit.loglik, 3)}
    assert verify(fit.problem, entry, Sampling(keep_draws=False)).status is Status.AGREE
    assert restore(fit.problem, Answer(entry)).parameters["w"] == values["w"]
    values["w"] = round(values["w"] + 0.02, 3)
    assert verify(fit.problem, {"parameters": values}, Sampling()).status is Status.DISAGREE


def test_the_truth_may_be_relabelled_but_not_changed():
    (fit,) = bndsl.run(
        bndsl.loads(MIXTURE + "p = [0.3, 0.7]\nm = [5, 0]\nv = [1, 2]\nsimulate 150\nlearn"), engine="exact"
    ).results
    truth = {"p": [0.7, 0.3], "m": [0, 5], "v": [2, 1]}
    assert checked(fit, truth=truth).status is Status.AGREE
    for change in ({"v": [1, 2]}, {"m": [0, 5.1]}, {"m": [0, -5]}):
        assert checked(fit, truth=truth | change).status is Status.DISAGREE


@pytest.mark.parametrize("text", [pytest.param(LINE, id="compressed"), pytest.param(MIXTURE, id="read-again")])
def test_a_streamed_fit_is_checked_on_all_its_rows(monkeypatch, tmp_path, text):
    monkeypatch.setattr(datasets, "SMALL_TABLE", 2**14)
    monkeypatch.setattr(packing, "_MOST_KEPT", 100)
    monkeypatch.setattr(packing, "_CHUNK_WORK", (2**11,))
    monkeypatch.setattr(fit_analysis, "_SAMPLE_ROWS", 100)
    table = regression_table(3000) | mixture_table(3000)
    np.savetxt(path := tmp_path / "large.csv", np.c_[table["x"], table["y"]], delimiter=",", header="x,y", comments="")
    fit = learned(text, path)
    assert hasattr(fit.data.source, "parts")
    monkeypatch.setattr(fit_analysis, "_HESSIAN_WORK", 2.2e5)
    assert checked(fit).status is Status.AGREE
    assert checked(fit, **moved(fit, v=lambda v: 1.02 * v)).status is Status.DISAGREE


def test_a_fit_stopped_early_has_its_maximum_unchecked():
    fit = learned(MIXTURE + "m = [1, 2]\nv = 1\np = [0.5, 0.5]", mixture_table(), iterations=2, tolerance=0)
    verdict = fit.verify()
    assert verdict.status is Status.PARTIAL
    assert [part.path for part in verdict.unchecked] == ["parameters"]
    assert checked(fit, converged=True).status is Status.DISAGREE


@pytest.mark.parametrize(
    ("means", "tolerance", "status"),
    [([1, 2], 0.1, Status.INCONCLUSIVE), ([1, 1.01], 1e-3, Status.INCONCLUSIVE), ([1, 2], 0.01, Status.AGREE)],
)
def test_a_loose_tolerance_is_no_disagreement(means, tolerance, status):
    text, table = MIXTURE + f"m = {means}\nv = 4\np = [0.5, 0.5]", mixture_table()
    fit, tight = learned(text, table, tolerance=tolerance), learned(text, table)
    stopped_short = tight.loglik - fit.loglik > 0.01
    assert fit.converged
    assert stopped_short == (status is Status.INCONCLUSIVE)
    verdict = checked(fit)
    assert verdict.status is status
    assert ("lower `tolerance`" in verdict.reason) == stopped_short
    by_default = verify(replace(fit.problem, step=tight.problem.step), fit.to_dict(), Sampling(keep_draws=False))
    assert (by_default.status is Status.DISAGREE) == stopped_short


HOLES = with_holes(TABLE, ["Q", "Y.1", "Y.2"])
GROUPS = "Q : {a, b}\nY : real[2]\nQ ~ Cat(p)\nY ~ N(mu[Q], S[Q])\n"


@pytest.mark.parametrize(
    ("text", "table"),
    [
        pytest.param(LINE, TABLE | {"x": TABLE["x"] + 1e9}, id="far-input"),
        pytest.param(LINE, TABLE | {"y": 3 * TABLE["x"]}, id="no-noise"),
        pytest.param("input x\ny ~ N(w·x, q·x^2)", TABLE, id="variance-by-row"),
        pytest.param(EXPERTS + "tied S\nregularize S, weight = 0.5, entropic = true", TABLE, id="entropic-tied"),
        pytest.param(
            "input Q : {a, b, c}\ny ~ N(m[Q], v[Q])\nregularize v, weight = 0.5, entropic = true",
            TABLE,
            id="entropic-unseen",
        ),
        pytest.param(
            "R : {u, v, w}\nR ~ Cat(p)\ndecision Q : {a, b} | R\ny ~ N(m[Q], v)\nutility U = y", TABLE, id="decision"
        ),
        pytest.param(GROUPS + "regularize S, weight = 0.5", HOLES, id="regularized-with-holes"),
        pytest.param(
            GROUPS + "prior p ~ Dirichlet(3)\nprior mu ~ N(0, 4)\nprior S ~ InvWishart(4, 2)", HOLES, id="priors"
        ),
        pytest.param("Y : real[2]\nY ~ N(m, S)\nspherical S\nprior S ~ InvGamma(3, 2)", TABLE, id="spherical-prior"),
        pytest.param("Y : real[2]\nY ~ N(m, S)\nS = [[?, -2], [-2, ?]]", TABLE, id="partly-known-covariance"),
        pytest.param("Q : {a, b, c}\nR : {u, v, w, z}\nQ ~ Cat(p)\nR ~ Cat(T[Q])", HOLES, id="zeros-and-unseen"),
        pytest.param("R : {u, v, w}\ninput x\nR ~ Cat(softmax(b + V·x))", TABLE, id="gate"),
    ],
)
def test_right_fits_agree(text, table):
    fit = learned(text, table)
    verdict = checked(fit)
    assert verdict.status is Status.AGREE, verdict.reason
    assert "gradient" in verdict.json["point"]
    assert (verdict := fit.model.score(table).verify()).status is Status.AGREE, verdict.reason


def test_coefficients_without_noise_are_certain_and_not_unidentified():
    verdict = verdict_of(LINE, {"x": np.arange(9) / 10, "y": np.arange(-4, 5) * 0.7})
    assert verdict.status is Status.AGREE
    assert "gradient" in verdict.json["point"]
    assert verdict.json["posterior"]["unidentified"] == []


def test_a_mixture_gets_intervals_from_mcmc():
    table = mixture_table()
    verdict = verdict_of(MIXTURE, table)
    assert verdict.status is Status.AGREE
    means = verdict.json["posterior"]["mcmc"]["m"]
    # The components hardly overlap, so each is nearly a sample of its own.
    for state, part in zip(np.argsort(means["mean"]), (table["y"] < 2.5, table["y"] > 2.5), strict=True):
        expected = stats.ttest_1samp(table["y"][part], 0).confidence_interval()
        assert_allclose([means["lower"][state], means["upper"][state]], expected, atol=0.08)


@pytest.mark.usefixtures("no_chains")
def test_unidentified_parameters_get_no_interval():
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(300, 1)) * [1, 2, -1] + rng.normal(size=(300, 3))
    text = "hidden z\nY : real[3]\nz ~ N(0, u)\nY ~ N(m + L·z, S)\ndiag S"
    fit = learned(text, table := {f"Y.{k + 1}": outputs[:, k] for k in range(3)})
    for wrong in ([], ["u", "L", "m"]):
        assert checked(fit, unidentified=wrong).status is Status.DISAGREE
    # Three means and the six entries of a covariance, from ten parameters.
    score = fit.model.score(table)
    assert checked(score, free_parameters=9).status is Status.AGREE
    assert checked(score, free_parameters=10, aic=score.aic + 2, bic=None).status is Status.DISAGREE
    verdict = fit.verify()
    assert verdict.status is Status.AGREE
    assert set(verdict.json["posterior"]["unidentified"]) == {"u", "L[1]", "L[2]", "L[3]"}
    assert {subject[0] for subject, _ in verdict.estimates} == {"m", "S"}
    assert "normal approximation" in verdict.notes[0]
    assert verdict.json["posterior"]["mcmc"] is None


@pytest.mark.parametrize(
    ("text", "values", "count"),
    [
        pytest.param("y ~ Poisson(r[K])", "r = [3, 3]", 1, id="rates"),
        pytest.param("y ~ N(m[K], v[K])", "m = [3, 3]\nv = [2, 2]", 2, id="gaussians"),
    ],
)
def test_components_that_coincide_count_as_one(text, values, count):
    model = bndsl.loads(f"hidden K : 1..2\nK ~ Cat(p)\n{text}\np = [0.3, 0.7]\n{values}")
    score = model.score({"y": np.arange(50) % 7})
    assert score.free_parameters == count
    assert score.verify().status is Status.AGREE


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("hidden u\nu ~ N(0, s)\ny[t] ~ N(c + u, v)\ns = 1e-13", id="a-variance-at-0"),
        pytest.param(
            "hidden l, g\nl[1] ~ N(0, 1e12)\ng[1] ~ N(0, 1e12)\nl[t] ~ N(l[t-1] + g[t-1], v)\ng[t] ~ N(g[t-1], c)\n"
            "y[t] ~ N(l[t], r)\nr = 1",
            id="a-vague-start",
        ),
        pytest.param(
            "hidden e\ne[t] ~ N(0, v)\ny[1] ~ N(0, 9)\ny[t] ~ N(c + e[t] + w·e[t-1], 0)\nw = -1", id="unit-root"
        ),
    ],
)
def test_a_singular_point_does_not_lower_the_count(text):
    table = {"y": np.random.default_rng(0).normal(size=40), "id": np.arange(40) // 10}
    score = bndsl.loads(f"{text}\nc = 0\nv = 1").score(table, by="id")
    assert checked(score, free_parameters=3).status is Status.AGREE
    assert checked(score, free_parameters=2, aic=score.aic - 2, bic=None).status is Status.DISAGREE


def test_a_hessian_that_costs_too_much_is_listed_as_unchecked(monkeypatch):
    monkeypatch.setattr(fit_analysis, "_LARGEST_BLOCK", 2)
    fit = learned(LINE, TABLE)
    verdict = fit.verify()
    assert verdict.status is Status.PARTIAL
    assert {part.path for part in verdict.unchecked} == {"parameters", "standard_errors", "posterior/exact"}
    assert checked(fit, **moved(fit, w=lambda w: w + 0.1)).status is Status.DISAGREE


@pytest.mark.parametrize("key", ["loglik", "aic", "bic", "free_parameters", "rows"])
def test_each_number_of_a_score_is_checked(key):
    score = learned(LINE, TABLE).model.score(TABLE)
    assert score.verify().status is Status.AGREE
    assert checked(score, **{key: score.to_dict()[key] + 1}).status is Status.DISAGREE


def test_an_interval_needs_no_jax():
    script = """
import sys, bndsl
fit = bndsl.loads("y ~ Poisson(exp(m))").learn({"y": [1, 2, 4, 5, 3]})
print(fit.model.query("y", interval=0.9).interval.upper["y"], "jax" in sys.modules)
"""
    upper, imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (float(upper), imported) == (pytest.approx(4.377, abs=0.2), "False")  # the 95% point of Gamma(15, rate 5)
