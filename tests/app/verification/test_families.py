"""The sampler and the verdict beyond Gaussians, against answers from SciPy and from dense grids."""

from functools import reduce
from operator import getitem

import numpy as np
import pytest
from scipy import special, stats

import bndsl
from bndsl.data.datasets import Data
from bndsl.verification.checks import verify
from bndsl.verification.problem import Problem
from bndsl.verification.record import EVIDENCE, Sampling
from bndsl_compiler.ir.rows import Rows

NORMAL = stats.norm()
COSTS = "A ~ LogNormal(0, sd = 1)\nB ~ LogNormal(0, sd = 1)\nT := A + B"
CAUSE = "X ~ N(0, 1)\nL ~ LogNormal(X, sd = 2)\nTrip := X > 5"
SURVIVAL = "input c : {no, yes}\nT ~ Weibull(shape = 1.5, scale = 400) censored if c = yes"
SURVIVES = np.exp((365 / 400) ** 1.5 - (730 / 400) ** 1.5)
MIXED = """
    S : {a, b, c}
    S ~ Cat([0.5, 0.3, 0.2])
    A | S = a ~ Gamma(shape = 0.05, mean = 3)
    A | S = b ~ N(0, 0)
    A | otherwise ~ Weibull(shape = 0.7, scale = 2)
    B ~ StudentT(d[S], 1, scale = 2)
    C ~ Beta(0.1, 0.2)
    D ~ Uniform(1, 3)
    E ~ NegBinomial(mean = 30, shape = 0.5)
    F ~ Binomial(20, p[S])
    G ~ Exponential(mean = 3)
    d = [0.8, 1.5, 5]
    p = [0, 0.5, 1]
"""
GRID = np.linspace(-8, 8, 4001)


def verdict_on(text, entry, data=None):
    model = bndsl.loads(text)
    return verify(Problem(model, model.program.steps[-1], data), entry, Sampling())


def sum_density(total):
    first = np.linspace(0, total, 20001)
    return np.trapezoid(stats.lognorm.pdf(first, 1) * stats.lognorm.pdf(total - first, 1), first)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(
            "p ~ Beta(2, 3)\nk ~ Binomial(1000, p)\nquery p, p > 0.76 | k = 700",
            {
                ("p", "mean"): 702 / 1005,
                ("p > 0.76", "prob"): stats.beta(702, 303).sf(0.76),
                EVIDENCE: stats.betabinom.logpmf(700, 1000, 2, 3),
            },
            id="beta-binomial",
        ),
        pytest.param(
            "n ~ Poisson(50)\nk ~ Binomial(n, 0.3)\nquery n | k = 30",
            {("n", "mean"): 65, ("n", "variance"): 35, EVIDENCE: stats.poisson.logpmf(30, 15)},
            id="hidden-count",
        ),
        pytest.param(f"{COSTS}\nquery T", {("T", "variance"): 2 * np.e * (np.e - 1)}, id="heavy-sum"),
        pytest.param(
            f"{COSTS}\nquery A | T = 10", {("A", "mean"): 5, EVIDENCE: np.log(sum_density(10))}, id="observed-sum"
        ),
        pytest.param(
            "m ~ StudentT(3, 0, scale = 1)\nY ~ StudentT(3, m, scale = 1)\nquery m > 15 | Y = 30",
            {("m > 15", "prob"): 0.5},
            id="two-modes",
        ),
        pytest.param(
            "X ~ N(0, 1)\nY ~ N(0, 3)\nT := X + Y\nquery X | T > 20",
            {("X", "mean"): stats.truncnorm(10, np.inf).mean() / 2, EVIDENCE: NORMAL.logsf(10)},
            id="rare-range",
        ),
        pytest.param(
            "G ~ Bernoulli(0.001)\nX ~ N(m[G], 1)\nm = [0, 2.5]\nTrip := X > 5\nquery G | Trip = yes",
            {("G", "0"): 1 / (1 + NORMAL.sf(2.5) / NORMAL.sf(5) / 999)},
            id="light-mode",
        ),
        pytest.param(f"{CAUSE}\nquery X | Trip = yes", {EVIDENCE: NORMAL.logsf(5)}, id="rare-comparison"),
    ],
)
def test_the_sampler_answers(text, expected):
    verdict = verdict_on(text, {"exact": None})
    assert not verdict.notes
    for key, value in expected.items():
        estimate = verdict.estimates[key]
        assert abs(estimate.value - value) <= 4.5 * estimate.se <= 0.2 * abs(value)


def test_a_variance_that_may_not_exist_gets_a_note():
    (note,) = verdict_on("m ~ N(0, 1)\nY ~ StudentT(1.5, m, scale = 1)\nquery Y", {"exact": None}).notes
    assert "may not exist" in note


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        pytest.param(f"{CAUSE}\nquery Trip", lambda p: {"Trip": {"probs": {"yes": p}}}, NORMAL.sf(5), id="rare-state"),
        pytest.param(f"{CAUSE}\nquery L", lambda v: {"L": {"cov": v}}, np.exp(10) - np.exp(5), id="heavy-variance"),
        pytest.param(
            f"{CAUSE}\nquery 1e4 < L < 1e5",
            lambda p: {"1e4 < L < 1e5": {"prob": p}},
            np.diff(stats.lognorm.cdf([1e4, 1e5], 5**0.5)).item(),
            id="rare-range",
        ),
        pytest.param(f"{SURVIVAL}\nquery T > 730 | T > 365", lambda p: {"T > 730": {"prob": p}}, SURVIVES, id="range"),
        pytest.param(
            f"{SURVIVAL}\nquery T > 730 | T = 365, c = yes", lambda p: {"T > 730": {"prob": p}}, SURVIVES, id="censored"
        ),
    ],
)
def test_a_right_number_agrees_and_one_that_is_a_fifth_too_large_does_not(text, answer, right):
    verdict = verdict_on(text, {"approximate": answer(right), "error_estimate": 1e-12})
    assert (verdict.status, verdict.unchecked) == ("agree", ())
    assert verdict_on(text, {"approximate": answer(1.2 * right), "error_estimate": 1e-12}).status == "disagree"


def test_an_approximation_that_admits_its_error_neither_agrees_nor_disagrees():
    entry = {"approximate": {"X": {"mean": stats.truncnorm(5, np.inf).mean() + 0.04}}, "error_estimate": 0.1}
    assert verdict_on(f"{CAUSE}\nquery X | Trip = yes", entry).status == "inconclusive"


def test_a_mean_that_does_not_exist_disagrees():
    assert "does not exist" in verdict_on(f"{MIXED}\nquery B", {"exact": {"B": {"mean": 1.0}}}).reason


@pytest.mark.parametrize(
    "step",
    ["query", "query A <= 0, 3 <= E < 7, F >= 20, C < 0.001", "query S, A, B, E | A > 20, -1 < B < 3, E > 500"],
)
def test_closed_forms_of_every_family_agree(step):
    verdict = bndsl.run(bndsl.loads(f"{MIXED}\n{step}"), engine="exact").results[-1].verify()
    assert (verdict.status, verdict.unchecked) == ("agree", ())


def test_an_effect_through_a_hidden_gaussian_is_integrated():
    text = "G ~ Bernoulli(0.5)\nX ~ N(m[G], 1)\nY ~ Bernoulli(logistic(2·X))\nm = [0, 0.1]\neffect G on Y"
    change = np.trapezoid(special.expit(2 * GRID) * NORMAL.pdf(GRID - 0.1), GRID) - 0.5
    assert verdict_on(text, {"exact": {"1": {"1": change}}}).status == "agree"
    assert verdict_on(text, {"exact": {"1": {"1": 1.02 * change}}}).status == "disagree"


def test_a_smoothed_level_under_counts_is_checked_by_particles():
    text = 'hidden x\nx[1] ~ N(1, 1)\nx[t] ~ N(0.9·x[t-1], 0.1)\ny[t] ~ Poisson(exp(x[t]))\ndata "y.csv"\nsmooth x'
    counts, grid = np.array([3, 5, 2, np.nan, 0, 1, 0, 2, 4, 6, 3, 1]), GRID[::8]
    likelihoods = np.nan_to_num(stats.poisson.pmf(counts[:, None], np.exp(grid)), nan=1)
    step = stats.norm.pdf(grid, 0.9 * grid[:, None], 0.1**0.5) * (grid[1] - grid[0])
    forward, backward = [NORMAL.pdf(grid - 1) * (grid[1] - grid[0]) * likelihoods[0]], [np.ones(len(grid))]
    for early, late in zip(likelihoods[1:], likelihoods[:0:-1], strict=True):
        forward.append(forward[-1] @ step * early)
        backward.insert(0, step @ (late * backward[0]))

    def status(weights):
        mean = weights @ grid / weights.sum(axis=1)
        moments = {"mean": mean.tolist(), "cov": (weights @ grid**2 / weights.sum(axis=1) - mean**2).tolist()}
        entry = {"approximate": {"x": moments}, "loglik": np.log(forward[-1].sum()), "error_estimate": 1e-9}
        return verdict_on(text, entry, Data(Rows(len(counts), {"y": counts[None]}))).status

    assert status(np.multiply(forward, backward)) == "agree"
    assert status(np.array(forward)) == "disagree"


@pytest.mark.parametrize(
    ("text", "path"),
    [
        pytest.param(
            "p := 1 - exp(-10·lam)\nF ~ Bernoulli(p)\nT ~ Gamma(shape = 2, mean = m[F])\nlam = 0.05\nm = [1, 3]\n"
            "sensitivity 2 < T < 3 | T > 1",
            ("exact", "lam"),
            id="sensitivity",
        ),
        pytest.param(
            "decision D : {a, b}\nL ~ LogNormal(m[D], sd = 1)\nutility U = -L\nm = [0, 1]\nsolve",
            ("expected_utility",),
            id="solve",
        ),
        pytest.param(
            "hidden Z : {a, b}\nZ[1] ~ stationary\nZ[t] ~ Cat(A[Z[t-1]])\nA = [[0.8, 0.2], [0.3, 0.7]]\n"
            "Y[t] | Z[t] = a ~ N(0, 0)\nY[t] | otherwise ~ LogNormal(s[t % 2], sd = 1)\ns = [0, 1]\n"
            "simulate 1, length = 9\nforecast Y, 0 <= Y < 2, horizon = 2",
            ("exact", "0 <= Y < 2", "prob", 1),
            id="forecast",
        ),
    ],
)
def test_other_steps_agree_until_a_number_is_changed(text, path):
    result = bndsl.run(bndsl.loads(text), engine="exact").results[-1]
    entry = result.to_dict()
    assert verify(result.problem, entry, Sampling()).status == "agree"
    reduce(getitem, path[:-1], entry)[path[-1]] *= 1.01
    assert verify(result.problem, entry, Sampling()).status == "disagree"
