"""The verdict on grouped models: right answers agree, and a changed number or a fit that is no maximum does not."""

import copy
from functools import cache

import numpy as np
import pytest

import bndsl
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling

RNG = np.random.default_rng(1)
G, X = np.arange(48) % 8, RNG.normal(size=48)
U = RNG.normal(size=8)[G]
TABLE = {"g": G, "x": X, "y": 1 + X + U * (1 + X) + 0.7 * RNG.normal(size=48), "n": 0 * G + 5}
TABLE |= {"k": RNG.binomial(5, 1 / (1 + np.exp(-U))), "h": np.arange(48) // 12}
SLOPES = "group g; input x; hidden u : real[2]; u[g] ~ N(0, S); y ~ N(a + u[g].1 + (b + u[g].2)·x, v)"
LINKED = "group g, h; input n; hidden u, w; u[g] ~ N(m, tau); w[h] ~ N(0, 0.3); k ~ Binomial(n, logistic(u[g] + w[h]))"
MODELS = {
    "slopes": f"{SLOPES}; learn reml = true; query y | g = 2, x = 1; score y, folds = 2",
    "regression": "input x; y ~ N(a + b·x, v); learn reml = true",
    "linked": "group g; input n; hidden u; u[g] ~ N(m, tau); k ~ Binomial(n, logistic(u[g])); learn;"
    "query u > 0 | g = 1; score k",
    "crossed": f"{LINKED}; learn",
    "classes": "group g; hidden C : {lo, hi}; C[g] ~ Cat(p); y ~ N(mu[C[g]], 9); p = [0.4, 0.6]; mu = [0, 2]; score;"
    "sensitivity C = hi | g = 1",
    "series": "group h; hidden u; u[h] ~ N(0, 2); y[1] ~ N(u[h], 1); y[t] ~ N(u[h] + 0.5·y[t-1], 1);"
    "forecast horizon = 1",
}


@cache
def steps_of(name):
    """Return each step's inputs and its entry."""
    model = bndsl.loads(MODELS[name].replace(";", "\n"))
    data = {key: own for key, own in TABLE.items() if key in (*model.variables, *model.network.groups)}
    table = {"data": data | {"id": np.arange(48) // 4}, "by": "id"} if name == "series" else {"data": data}
    run = bndsl.run(model, engine="exact", **table)
    pairs = zip(run.outcomes, run.to_dict()["steps"], strict=True)
    return {entry["step"]: (outcome.result.problem, entry) for outcome, entry in pairs if entry["step"] != "data"}


def verdict(name, step, entry=None):
    problem, right = steps_of(name)[step]
    return verify(problem, entry or right, Sampling(keep_draws=False))


def entry_of(name, step):
    return copy.deepcopy(steps_of(name)[step][1])


@pytest.mark.parametrize(
    ("name", "step", "paths"),
    [
        ("slopes", "learn", ["restricted_loglik", "standard_errors/v", "groups/u/3/cov/1/1"]),
        ("slopes", "query", ["exact/y/mean"]),
        ("slopes", "score", ["rmse", "loglik"]),
        ("linked", "score", ["loglik"]),
        ("regression", "learn", ["restricted_loglik"]),
        ("linked", "learn", ["parameters/m", "groups/u/0/mean"]),
        ("linked", "query", ["approximate/u > 0/prob"]),
        ("classes", "score", ["bic", "groups/C/5/probs/lo"]),
        ("classes", "sensitivity", ["exact/mu[hi]"]),
        ("series", "forecast", ["exact/y/mean/2", "loglik"]),
    ],
)
def test_a_right_answer_agrees_until_a_number_is_changed(name, step, paths):
    assert verdict(name, step).status == "agree"
    for path in paths:
        holder = entry = entry_of(name, step)
        for key in path.split("/"):
            above, place = holder, int(key) if isinstance(holder, list) else key
            holder = above[place]
        above[place] *= 1.1
        assert verdict(name, step, entry).status == "disagree", path


def test_laplaces_approximation_is_confirmed_but_not_called_right():
    found = verdict("crossed", "learn")
    assert found.status == "partial"
    assert {"loglik", "parameters", "groups"} <= {part.path for part in found.unchecked}
    entry = entry_of("crossed", "learn")
    assert verdict("crossed", "learn", entry | {"loglik": entry["loglik"] + 0.01}).status == "disagree"
    assert verdict("crossed", "learn", entry | {"approximate": None}).status is None


def test_the_maximum_likelihood_fit_is_not_that_of_reml():
    values = bndsl.loads("input x\ny ~ N(a + b·x, v)").learn({"x": X, "y": TABLE["y"]}).parameters
    entry = {"step": "learn", "iterations": 0, "parameters": {name: float(value) for name, value in values.items()}}
    assert verdict("regression", "learn", entry).status == "disagree"


def test_a_singular_covariance_is_tested_too():
    model = bndsl.loads(SLOPES.replace(";", "\n"))
    # With the same intercept and slope in each level, and residuals that cancel, the best covariance is singular.
    noise = RNG.normal(size=24)
    g, x = np.tile(G[:24], 2), np.tile(X[:24], 2)
    data = {"g": g, "x": x, "y": np.tile(U[:24], 2) * (1 + x) + np.append(noise, -noise)}
    fit = model.learn(data, reml=True)
    values = {name: np.asarray(value).tolist() for name, value in fit.parameters.items()}
    assert np.linalg.det(values["S"]) == pytest.approx(0, abs=1e-9)
    assert verify(fit.problem, fit.to_dict(), Sampling(keep_draws=False)).status == "agree"
    turned = values | {"S": (np.array(values["S"]) * [[1, -1], [-1, 1]]).tolist()}
    assert verify(fit.problem, {"parameters": turned}, Sampling(keep_draws=False)).status == "disagree"
