"""The verdict on filter, smooth, forecast and decode: right answers agree, and planted errors do not."""

import json
import math
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest

import bndsl
from bndsl.data.datasets import Data
from bndsl.steps.decode import Decoding
from bndsl.steps.series import Series
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling, Status
from bndsl.verification.series import decoding
from bndsl.verification.series import verify as marginals
from bndsl_compiler.exact.dynamic import series as engine
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.steps import SeriesStep
from bndsl_compiler.sampling import executables
from tests.compiler.exact.dynamic.support import chance_variables, drawn, model, targets
from tests.compiler.exact.dynamic.zoo import MODELS

HORIZON = 3
ABOVE = Target("X > 0.5", "X", range=Range.tail(">", 0.5))


class Study:
    def __init__(self, name, kind, names=None, lengths=(6, 4), holes=0.25, extra=(), **values):
        self.network, parameters = model(MODELS[name], **values)
        self.model = bndsl.loads(MODELS[name].replace(";", "\n")).revalue(parameters)
        self.rows = drawn(self.network, parameters, lengths, holes=holes)
        self.targets = (*targets(*(names or chance_variables(self.network))), *extra)
        self.kind = kind

    def ask(self, kind=None, horizon=HORIZON):
        kind = kind or self.kind
        step = SeriesStep(kind, self.targets, horizon * (kind == "forecast"))
        return (Decoding if kind == "decode" else Series).ask(self.model, Data(self.rows), step)

    def verdict(self, entry=None):
        result = self.ask()
        return verify(result.problem, entry or result.entry(), Sampling())

    def changed(self, *path, by):
        """The entry, after `by` has changed the part at the end of the path."""
        entry = part = self.ask().to_dict()
        for key in path[:-1]:
            part = part[key]
        part[path[-1]] = by(part[path[-1]])
        return entry

    def with_path(self, name, change):
        """Another path, with its own true log probability, so that only its being worse can give it away."""
        result = self.ask()
        path = result.exact.states[name].copy()
        path[change] = (path[change] + 1) % 2
        given = replace(self.rows, columns={**self.rows.columns, name: path})
        joint = engine.series_logliks(*self.model.acting, given)[0].sum()
        other = replace(result.exact, states={name: path}, score=lambda: (result.loglik, joint - result.loglik))
        return replace(result, exact=other).entry()


def paths_to_numbers(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_to_numbers(item, (*path, key))
    elif isinstance(value, int | float):
        yield path


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("second-order", "smooth"),
        ("input-output", "filter"),
        ("seen-class", "smooth"),
        ("first-state-remembered", "filter"),
        ("no-observation-noise", "smooth"),
        ("random-intercept", "forecast"),
        ("switching-autoregression", "smooth"),
        ("sticky-price", "filter"),
    ],
)
def test_right_marginals_agree(name, kind):
    verdict = Study(name, kind).verdict()
    assert verdict.status is Status.AGREE, verdict.reason
    assert all(e.value == pytest.approx(e.exact, abs=1e-8) for e in verdict.estimates.values())


def test_a_vague_start_far_from_zero_raises_no_false_alarm():
    study = Study("level", "smooth", extra=[ABOVE], lengths=[200], m=1e6, p=1e12, a=1, c=0, q=1e-4, r=1e-2)
    assert study.verdict().status is Status.AGREE


@pytest.mark.parametrize(
    ("name", "kind"), [("hmm", "filter"), ("hmm", "forecast"), ("hmm", "decode"), ("level", "smooth")]
)
def test_a_change_to_any_one_number_disagrees(name, kind):
    study = Study(name, kind, ["Z"] if kind == "decode" else None, (3, 2), 0, [ABOVE] * (name == "level"))
    assert study.verdict(study.ask().to_dict()).status is Status.AGREE
    for path in paths_to_numbers(study.ask().to_dict()):
        entry = study.changed(*path, by=lambda x: x + 0.0312345678901 * (1 + abs(x)))
        assert study.verdict(entry).status is Status.DISAGREE, path


def test_a_disagreement_names_the_number_and_a_small_probability_counts():
    study = Study("hmm", "filter", ["Z"], holes=0, mu=[[0, 0], [9, 9], [-9, 9]], S=[np.eye(2)] * 3)
    probs = study.ask().to_dict()["exact"]["Z"]["probs"]
    rarest = min(probs, key=lambda state: probs[state][2])
    assert probs[rarest][2] < 1e-15
    verdict = study.verdict(study.changed("exact", "Z", "probs", rarest, 2, by=lambda p: 10 * p))
    assert verdict.status is Status.DISAGREE
    assert f"`Z[3] of sequence 1` ({rarest}) is {probs[rarest][2]:.6g} in NumPyro" in verdict.reason
    entry = study.changed("exact", "Z", "probs", rarest, 2, by=lambda p: 1e6 * p)
    entry["exact"]["Z"]["probs"][max(probs, key=lambda state: probs[state][4])][4] = 0.5
    assert "`Z[5] of sequence 1`" in study.verdict(entry).reason


def test_an_answer_worked_by_hand_may_be_rounded_and_leave_parts_out():
    study = Study("level", "smooth", extra=[ABOVE])
    result = study.ask()
    means = [float(f"{mean:.3g}") for mean in result["X"].mean]
    entry = {"loglik": round(result.loglik, 2), "exact": {"X": {"mean": means}}}
    assert study.verdict(entry).status is Status.AGREE
    assert study.verdict({"exact": {"X": {"mean": [None, *means[1:]]}}}).status is Status.PARTIAL
    assert study.verdict({"exact": {"X": {"mean": np.array([np.nan, *means[1:]])}}}).status is Status.DISAGREE
    with pytest.raises(bndsl.Error, match="`exact/X/mean` must be 10"):
        study.verdict({"exact": {"X": {"mean": means[1:]}}})


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_disagrees(number):
    marginals, path = Study("hmm", "filter", ["Z"]), Study("hmm", "decode", ["Z"])
    for study, *keys in [(marginals, "loglik"), (marginals, "exact", "Z", "probs", "1", 4), (path, "log_prob")]:
        assert study.verdict(study.changed(*keys, by=lambda _: number)).status is Status.DISAGREE, keys


def test_filtering_passed_off_as_smoothing_disagrees():
    study = Study("level", "smooth", extra=[ABOVE])
    assert study.verdict(study.ask("filter").entry()).status is Status.DISAGREE


def test_a_forecast_three_steps_too_far_disagrees():
    study = Study("level", "forecast", extra=[ABOVE], lengths=[9], a=0.9)
    far = study.ask(horizon=HORIZON + 3)["Y"]
    assert study.verdict({"exact": {"Y": {"mean": far.mean[:3], "cov": far.cov[:3]}}}).status is Status.AGREE
    assert study.verdict({"exact": {"Y": {"mean": far.mean[3:], "cov": far.cov[3:]}}}).status is Status.DISAGREE


def test_rows_that_hold_only_inputs_are_the_steps_ahead():
    study = Study("input-output", "forecast", lengths=(9, 7), holes=0)
    study.rows.columns["Y"][0, [4, 5, 6, 7, 8, 13, 14, 15]] = np.nan
    assert study.verdict().status is Status.AGREE


def test_weights_count_in_the_log_likelihood():
    study = Study("hmm", "filter")
    study.rows = replace(study.rows, weights=np.repeat([2.0, 0.5], [6, 4]))
    assert study.verdict().status is Status.AGREE


@pytest.mark.parametrize(
    ("name", "target"), [("hmm-of-mixtures", "Z"), ("switching-level", "Z"), ("classes-of-chains", "C")]
)
def test_the_best_path_agrees_and_a_worse_one_does_not(name, target):
    study = Study(name, "decode", [target])
    assert study.verdict().status is Status.AGREE
    assert study.verdict(study.with_path(target, slice(6) if target == "C" else 2)).status is Status.DISAGREE


def test_a_path_of_unknown_states_is_an_error():
    study = Study("hmm", "decode", ["Z"])
    with pytest.raises(bndsl.Error, match="`exact/Z` must be a list of 10 states"):
        study.verdict(study.changed("exact", "Z", 0, by=lambda state: "fog"))


def test_the_steps_of_a_file_share_one_compiled_function_for_any_data_and_values(monkeypatch, tmp_path):
    keys, executable = set(), executables._executable
    monkeypatch.setattr(executables, "_executable", lambda key, *rest: keys.add(key) or executable(key, *rest))
    for length, stay in [(20, 0.9), (1300, 0.8)]:  # the longer takes several chunks
        (path := tmp_path / "chain.bn").write_text(
            f"hidden Z : 1..2\nZ[1] ~ Bernoulli({stay})\nZ[t] ~ Bernoulli(p[Z[t-1]])\nY[t] ~ N(mu[Z[t]], 1)\n"
            f"p = [0.1, {stay}]\nmu = [0, 2]\nsimulate 1, length = {length}\n"
            "filter Z\nsmooth Z\ndecode Z\nforecast Z, Y, horizon = 2\n",
            encoding="utf-8",
        )
        assert [entry["verdict"] for entry in bndsl.run(path).to_dict()["steps"]] == ["agree"] * 4
    assert len(keys) == 1


@pytest.mark.parametrize("kind", ["filter", "smooth"])
def test_rows_outside_a_window_are_unchecked(monkeypatch, kind):
    monkeypatch.setattr(marginals, "MOST_WORK", 20_000)
    study = Study("level", kind, extra=[ABOVE], lengths=[300], a=0.5, q=1, r=1)
    verdict = study.verdict()
    assert verdict.status is Status.PARTIAL
    assert {part.path for part in verdict.unchecked} == {"exact", "loglik"}
    assert f"steps 1 to {verdict.json['mcmc_window'][1]} of 300" in verdict.reason
    wrong = study.verdict(study.changed("exact", "X", "mean", 2, by=lambda mean: mean + 1))
    assert wrong.status is (Status.DISAGREE if kind == "filter" else Status.INCONCLUSIVE)


def test_a_forecast_is_confirmed_from_the_end_of_a_series_that_forgets(monkeypatch):
    monkeypatch.setattr(marginals, "MOST_WORK", 20_000)
    verdict = Study("level", "forecast", extra=[ABOVE], lengths=[300], a=0.5, q=1, r=1).verdict()
    assert [part.path for part in verdict.unchecked] == ["loglik"]
    assert verdict.status is Status.PARTIAL


def test_a_path_is_checked_in_the_sequences_that_fit(monkeypatch):
    monkeypatch.setattr(decoding, "MOST_WORK", 20_000)
    study = Study("hmm", "decode", ["Z"], lengths=[20] * 30)
    assert study.verdict().status is Status.PARTIAL
    assert study.verdict(study.with_path("Z", 2)).status is Status.DISAGREE
    assert Study("hmm", "decode", ["Z"], lengths=[600]).verdict().status is Status.INCONCLUSIVE


def test_a_series_that_never_forgets_is_not_blamed_for_its_window(monkeypatch):
    monkeypatch.setattr(marginals, "MOST_WORK", 20_000)
    assert Study("level", "smooth", extra=[ABOVE], lengths=[300], a=1, q=0).verdict().status is Status.INCONCLUSIVE


def test_particles_confirm_a_smoothed_tail_and_catch_a_fault():
    study = Study("switching-level", "smooth", ["Z"], extra=[ABOVE], lengths=[11])
    verdict = study.verdict()
    assert verdict.status is Status.AGREE
    assert "particles" in verdict.reason
    for path, change in [(("X > 0.5", "prob", 9), 0.05), (("Z", "probs", "1", 9), 1e-4)]:
        entry = study.changed("exact", *path, by=lambda p, change=change: abs(p - change))
        assert study.verdict(entry).status is Status.DISAGREE


def test_particles_with_few_ancestors_do_not_blame_a_right_smoother():
    model = bndsl.loads(
        "hidden S : 1..2\nhidden e, x\nS[1] ~ Bernoulli(0.5)\nS[t] ~ Bernoulli(p[S[t-1]])\n"
        "e[1] ~ N(0, 1)\ne[t] ~ N(0.4·e[t-1], 0.5)\nx[t] ~ N(mu[S[t]] + e[t], 0)\ny[t] ~ N(x[t], 0)\n"
        "p = [0.1, 0.8]\nmu = [1.5, -1.5]"
    )
    result = model.smooth(model.sample(1, length=80, seed=0).select("y"), "e")
    verdict = result.verify()
    assert not result.approximate
    assert "particles" in verdict.reason
    assert verdict.status is not Status.DISAGREE
    entry = result.to_dict()
    entry["exact"]["e"]["mean"][20] += 4
    assert verify(result.problem, entry, Sampling()).status is Status.DISAGREE


@pytest.mark.parametrize("kind", ["filter", "decode"])
def test_an_approximate_answer_gets_estimates_and_no_status(kind):
    study = Study("switching-level", kind, ["Z"], lengths=[40])
    verdict = study.verdict()
    assert study.ask().approximate
    assert verdict.status is None
    assert "loglik" in {part.path for part in verdict.unchecked}
    assert all(e.value == pytest.approx(e.exact, abs=0.5) for e in verdict.estimates.values())
    assert verdict.estimates["log likelihood", "total"].se > 0


def test_json_has_every_row_in_the_form_of_the_exact_answer(tmp_path):
    path = tmp_path / "level.bn"
    path.write_text(
        "hidden X : real[2]\nX[1] ~ N(0, 1)\nX[t] ~ N(0.5·X[t-1], 1)\nY[t] ~ N(X.1[t] + X.2[t], 1)\n"
        "simulate 1, length = 5\nsmooth X, Y > 0\n",
        encoding="utf-8",
    )
    (entry,) = json.loads(json.dumps(bndsl.run(path).to_dict(), allow_nan=False))["steps"]
    assert entry["verdict"] == "agree"
    np.testing.assert_allclose(entry["mcmc"]["X"]["cov"], entry["exact"]["X"]["cov"])
    assert entry["mcmc"]["Y > 0"] == entry["exact"]["Y > 0"]


@pytest.fixture(scope="module")
def lagged_counts(tmp_path_factory):
    """The results of a count autoregression, on weighted sequences that end in one, no and three empty rows."""
    folder = tmp_path_factory.mktemp("counts")
    sequences = {"a": [5, 7, 6, ""], "b": [3, 9, 4, 8, 7], "c": [4, 6, "", "", ""]}
    cells = [f"{name},{y},{1 + (name == 'b')}" for name, values in sequences.items() for y in values]
    (folder / "counts.csv").write_text("\n".join(["id,y,w", *cells]), encoding="utf-8")
    (folder / "counts.bn").write_text(
        'input y[1]\ny[t] ~ Poisson(exp(a + b·y[t-1]))\na = 1.5\nb = 0.06\ndata "counts.csv" by "id" weight "w"\n'
        "forecast y, y > 8, horizon = 2\nsmooth y\nscore\nlearn\n",
        encoding="utf-8",
    )
    return {result.keyword: result for result in bndsl.run(folder / "counts.bn", engine="exact").results}


@pytest.mark.parametrize("keyword", ["forecast", "smooth", "score", "learn"])
def test_sequences_that_end_in_empty_rows_agree(lagged_counts, keyword):
    assert lagged_counts[keyword].verify().status is Status.AGREE


@pytest.mark.parametrize(
    ("path", "factor"),
    [
        pytest.param(("approximate", "y", "mean", 1), 1.1, id="mean"),
        pytest.param(("approximate", "y", "cov", 4), 1.3, id="variance"),
        pytest.param(("approximate", "y > 8", "prob", 3), 1.4, id="probability"),
        pytest.param(("loglik",), 1.0001, id="loglik"),
    ],
)
def test_a_changed_number_in_a_simulated_forecast_disagrees(lagged_counts, path, factor):
    result = lagged_counts["forecast"]
    entry = result.to_dict()
    reduce(getitem, path[:-1], entry)[path[-1]] *= factor
    assert verify(result.problem, entry, Sampling()).status is Status.DISAGREE
