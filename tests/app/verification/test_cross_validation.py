"""The verdict on `score` with folds or a target."""

import numpy as np
import pytest

import bndsl
from bndsl.data.folds import Folds
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling, Status

RNG = np.random.default_rng(0)
CLASSES = RNG.integers(2, size=60)
X = RNG.normal(size=(60, 2)) + 2 * CLASSES[:, None]
TABLE = {"C": CLASSES, "X": np.where(RNG.random((60, 2)) < 0.1, np.nan, X)}
CLASSIFIER = "C ~ Cat(pi)\nX : real[2]\nX ~ N(m[C], S[C])\ndiag S"
COIN = "Y ~ Bernoulli(p)"


def verdict_on(result, **changes):
    return verify(result.problem, result.to_dict() | changes, Sampling())


@pytest.mark.parametrize(
    ("text", "data", "target", "options"),
    [
        pytest.param(CLASSIFIER, TABLE, "C", {"folds": 3}, id="missing-cells"),
        pytest.param(CLASSIFIER, TABLE, "X.2", {"folds": np.arange(60) // 20}, id="component-and-labels"),
        pytest.param(COIN, {"Y": [0, 1], "n": [7.5, 12]}, "Y", {"folds": 4, "weight": "n"}, id="weights"),
        pytest.param(COIN, {"Y": [0, 0, 0, 1]}, "Y", {"folds": 4}, id="impossible-row"),
        pytest.param(COIN + "\np = 0.5", {"Y": [0, 1, 1]}, "Y", {}, id="no-folds-and-a-tie"),
        pytest.param(
            "y[1] ~ N(0, 1)\ny[t] ~ N(w·y[t-1], v)",
            {"y": X[:, 0], "id": np.arange(60) // 10},
            "y",
            {"folds": 2, "by": "id"},
            id="sequences",
        ),
    ],
)
def test_a_right_score_agrees_and_each_wrong_number_does_not(text, data, target, options):
    result = bndsl.loads(text).score(data, target, **options)
    verdict = verdict_on(result)
    assert verdict.status is Status.AGREE, verdict.reason
    for key, value in result.to_dict().items():
        if type(value) in (int, float):
            wrong = value + (1 if type(value) is int or not options else 0.0123456789)
            assert verdict_on(result, **{key: wrong}).status is Status.DISAGREE, key


def test_a_wrong_accuracy_is_named_and_a_rounded_one_agrees():
    result = bndsl.loads(CLASSIFIER).score(TABLE, "C", folds=3)
    assert f"`accuracy` is {result.accuracy:.6g} by NumPyro and 0.02" in verdict_on(result, accuracy=0.02).reason
    assert verdict_on(result, accuracy=round(result.accuracy, 3)).status is Status.AGREE


def test_folds_that_leak_disagree(monkeypatch):
    splits = Folds.splits
    monkeypatch.setattr(Folds, "splits", lambda self: ((self._rows, held_out) for _, held_out in splits(self)))
    verdict = bndsl.loads(CLASSIFIER).score(TABLE, "C", folds=3).verify()
    assert verdict.status is Status.DISAGREE
    assert "outside fold 1, the fit is not a maximum" in verdict.reason


def test_without_the_fits_nothing_is_checked():
    verdict = verdict_on(bndsl.loads(COIN).score({"Y": [0, 1] * 5}, folds=2), fits=None)
    assert verdict.status is None
    assert "loglik" in [part.path for part in verdict.unchecked]
