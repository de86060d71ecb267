"""Learning every likelihood family, held to SciPy's densities and to statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, ndtr
from statsmodels.miscmodels.ordinal_model import OrderedModel

import bndsl
from bndsl_compiler.exact.learning.em.gradient import coefficient_gradients, gradient, transforms_of
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_grammar.diagnostics import Error

INPUTS = "input x, n\ninput g : {u, v}\ninput cut : {no, yes}\n"
SUM, LINE = "a + b·x + c[g]", {"a": 0.5, "b": 0.4, "c": [0, -0.6]}


def eta(v, d):
    return v["a"] + v["b"] * d["x"] + v["c"][d["g"]]


def negative_binomial(mean, shape):
    return stats.nbinom(shape, shape / (shape + mean))


class Ordinal:
    def __init__(self, predictor, cuts):
        self.below = expit(np.array([-np.inf, *cuts, np.inf])[:, None] - predictor)

    def rvs(self, size, random_state):
        return (random_state.random(size) > self.below[1:]).sum(axis=0)

    def logpmf(self, y):
        return np.log(np.diff(self.below, axis=0)[y.astype(int), np.arange(len(y))])


# The line, the true values, and SciPy's distribution from the values `v` and the data `d`.
FAMILIES = {
    "logistic": (f"Bernoulli(logistic({SUM}))", LINE, lambda v, d: stats.bernoulli(expit(eta(v, d)))),
    "probit": (f"Bernoulli(Phi({SUM}))", LINE, lambda v, d: stats.bernoulli(ndtr(eta(v, d)))),
    "a ceiling": (f"Bernoulli(0.9·logistic({SUM}))", LINE, lambda v, d: stats.bernoulli(0.9 * expit(eta(v, d)))),
    "binomial": (f"Binomial(n, logistic({SUM}))", LINE, lambda v, d: stats.binom(d["n"], expit(eta(v, d)))),
    "bare binomial": ("Binomial(n, p[g])", {"p": [0.2, 0.7]}, lambda v, d: stats.binom(d["n"], v["p"][d["g"]])),
    "scaled binomial": ("Binomial(9, p/n)", {"p": 0.4}, lambda v, d: stats.binom(9, v["p"] / d["n"])),
    "censored poisson": ("Poisson(n·r) censored if cut = yes", {"r": 2}, lambda v, d: stats.poisson(d["n"] * v["r"])),
    "negative binomial": (
        f"NegBinomial(mean = n·exp({SUM}), shape = k[g])",
        LINE | {"k": [2, 4]},
        lambda v, d: negative_binomial(d["n"] * np.exp(eta(v, d)), v["k"][d["g"]]),
    ),
    "ordinal": (
        "Ordinal(b·x + c[g], cuts)",
        {"b": 0.8, "c": [0, 0.5], "cuts": [-1, 0.2, 1.5]},
        lambda v, d: Ordinal(eta({"a": 0} | v, d), v["cuts"]),
    ),
    "student": (
        f"StudentT(df, {SUM}, scale = s)",
        LINE | {"df": 3, "s": 0.5},
        lambda v, d: stats.t(v["df"], eta(v, d), v["s"]),
    ),
    "log-normal": (
        f"LogNormal({SUM}, sd = s) censored if cut = yes",
        LINE | {"s": 0.7},
        lambda v, d: stats.lognorm(v["s"], scale=np.exp(eta(v, d))),
    ),
    "gamma": (
        f"Gamma(shape = k, mean = exp({SUM}))",
        LINE | {"k": 3},
        lambda v, d: stats.gamma(v["k"], scale=np.exp(eta(v, d)) / v["k"]),
    ),
    "gamma by rate": (
        "Gamma(shape = k, rate = r[g]) censored if cut = yes",
        {"k": 30, "r": [2, 5]},
        lambda v, d: stats.gamma(v["k"], scale=1 / v["r"][d["g"]]),
    ),
    "exponential": (
        f"Exponential(rate = exp({SUM})) censored if cut = yes",
        LINE,
        lambda v, d: stats.expon(scale=np.exp(-eta(v, d))),
    ),
    "weibull": (
        f"Weibull(shape = k, scale = exp({SUM})) censored if cut = yes",
        LINE | {"k": 1.5},
        lambda v, d: stats.weibull_min(v["k"], scale=np.exp(eta(v, d))),
    ),
    "beta": (
        "Beta(exp(a + b·x), q[g])",
        {"a": 1, "b": 0.4, "q": [2, 5]},
        lambda v, d: stats.beta(np.exp(v["a"] + v["b"] * d["x"]), v["q"][d["g"]]),
    ),
    "symmetric beta": ("Beta(q, q)", {"q": 3}, lambda v, d: stats.beta(v["q"], v["q"])),
    "tobit": (
        f"N({SUM}, s2) censored below if cut = yes",
        LINE | {"s2": 2},
        lambda v, d: stats.norm(eta(v, d), np.sqrt(v["s2"])),
    ),
    "log variance": (
        "N(m[g], exp(a + b·x))",
        {"m": [10, 20], "a": 0.5, "b": 0.6},
        lambda v, d: stats.norm(v["m"][d["g"]], np.exp((v["a"] + v["b"] * d["x"]) / 2)),
    ),
}


def arrays(values):
    return {name: np.array(value, dtype=float) for name, value in values.items()}


def simulated(name, rows):
    """Return the model's text and rows drawn by SciPy."""
    (line, truth, peer), rng = FAMILIES[name], np.random.default_rng(0)
    data = {"x": rng.normal(size=rows), "n": rng.integers(2, 7, rows), "g": rng.integers(2, size=rows)}
    y, limit = (peer(arrays(truth), data).rvs(size=rows, random_state=rng) for _ in range(2))
    data["cut"] = ("censored" in line) & (rng.random(rows) < 0.5) & (y < limit if "below" in line else y >= limit)
    data["y"], data["w"] = np.where(data["cut"], limit, y), rng.integers(1, 3, rows)
    states = {"Ber": "y : 0..1\n", "Ord": "y : 0..3\n"}.get(line[:3], "")
    return f"{INPUTS}{states}y ~ {line}\n", data


def table(data):
    return data | {"g": np.array(["u", "v"])[data["g"]], "cut": np.where(data["cut"], "yes", "no")}


def logs(name, values, data):
    line, _, peer = FAMILIES[name]
    own, y = peer(values, data), data["y"]
    whole = isinstance(own, Ordinal) or isinstance(own.dist, stats.rv_discrete)
    found = own.logpmf(y) if whole else own.logpdf(y)
    if "censored" in line:
        found = np.where(data["cut"], own.logcdf(y) if "below" in line else own.logsf(y - whole), found)
    return found


def assert_is_maximum(objective, values, tolerance=1e-6):
    """The objective's parabola along each entry must have its top at the value."""
    top = objective(values)
    for name, value in values.items():
        for index in np.ndindex(value.shape):
            step = np.zeros(value.shape)
            step[index] = 1e-4 * abs(value[index])
            up, down = (objective(values | {name: value + sign * step}) - top for sign in (1, -1))
            assert abs(up - down) <= 2e4 * tolerance * -(up + down) + 1e-11, (name, index)


def fitted(fit, names):
    return {name: np.array(fit.model.parameters[name]) for name in names}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fit_is_the_maximum_and_recovers_the_truth(name):
    (text, data), truth = simulated(name, 4000), FAMILIES[name][1]
    fit = bndsl.loads(text).learn(table(data), weight="w")
    values = fitted(fit, truth)
    assert fit.converged
    assert fit.loglik == pytest.approx(data["w"] @ logs(name, values, data), rel=1e-10)
    assert_is_maximum(lambda own: data["w"] @ logs(name, own, data), values)
    for parameter, value in truth.items():
        assert_allclose(values[parameter], value, rtol=0.15, atol=0.1)
