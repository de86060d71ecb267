"""The compiled module's plates and groups, held to SciPy."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy.stats import bernoulli, multivariate_normal, norm

import bndsl

RNG = np.random.default_rng(0)


def density(text, data, latent=None, **options):
    model = bndsl.loads(text).to_numpyro()
    with jax.enable_x64():
        total, trace = log_density(model, (data,), options, latent or {})
    return float(total), {name for name, site in trace.items() if site["type"] == "plate"}


def test_two_plates_with_sums_and_a_line_for_one_member():
    text = """
        plate i : 1..3
        plate j : {a, b}
        plate k : 1..3
        input x
        S[i] ~ Bernoulli(p[i])
        X[j, i] ~ N(m[j, S[i]] + x[j]/(c[i] + x[j]), 1)
        X[b, 2] ~ N(0, 4)
        Y[i] ~ N(sum(X[j, i]) + sum(W[i, k]·X[a, k]) + count(S = 1), 1)
        p = [0.2, 0.5, 0.7]
        c = [3, 4, 5]
        m = [[0, 1], [2, 4]]
        W = [[1, 2, 3], [0, 1, 0], [-1, 0, 2]]
    """
    S, X, Y, x = RNG.integers(2, size=(3, 5)), RNG.normal(size=(2, 3, 5)), RNG.normal(size=(3, 5)), RNG.random((2, 5))
    mean = np.array([[0, 1], [2, 4]])[:, S] + x[:, None] / (np.array([[3], [4], [5]]) + x[:, None])
    logs = norm.logpdf(X, mean)
    logs[1, 1] = norm.logpdf(X[1, 1], 0, 2)
    expected = logs.sum() + bernoulli.logpmf(S, [[0.2], [0.5], [0.7]]).sum()
    expected += norm.logpdf(Y, X.sum(0) + np.array([[1, 2, 3], [0, 1, 0], [-1, 0, 2]]) @ X[0] + S.sum(0)).sum()
    total, plates = density(text, {"S": S, "X": X, "x": x} | {f"Y[{m + 1}]": Y[m] for m in range(3)})
    assert total == pytest.approx(expected)
    assert plates >= {"i", "j"}


def test_a_plate_in_time():
    text = "plate i : 1..2\nX[i, 1] ~ N(0, 1)\nX[i, t] ~ N(w[i]·X[i, t-1], 1)\nT[t] ~ N(sum(X[i, t]), 1)\nw = [0.5, 2]"
    X, T = RNG.normal(size=(4, 2, 3)), RNG.normal(size=(4, 3))
    expected = (
        norm.logpdf(X[0]).sum() + norm.logpdf(X[1:], X[:-1] * [[0.5], [2]]).sum() + norm.logpdf(T, X.sum(1)).sum()
    )
    assert density(text, {"X[1]": X[:, 0], "X[2]": X[:, 1], "T": T})[0] == pytest.approx(expected)


def test_members_that_read_one_another_have_a_site_each():
    total, _ = density("plate i : 1..2\nX[1] ~ N(0, 1)\nX[i] ~ N(X[1], 1)", {"X[1]": 0.3, "X[2]": 2.0})
    assert total == pytest.approx(norm.logpdf([0.3, 1.7]).sum())


def test_draws_of_a_count():
    model = bndsl.loads("plate i : 1..20\nS[i] ~ Bernoulli(0.3)\nK := count(S[i])\nD := K >= 6").to_numpyro()
    draws = Predictive(model, num_samples=30)(jax.random.key(0))
    assert (draws["K"] == draws["S"].sum(1)).all()
    assert (draws["D"] == (draws["K"] >= 6)).all()


def test_nested_groups_count_an_observed_level_once():
    text = """
        plate i : 1..2
        group batch, sample
        input z
        hidden b : real[2]
        b[batch] ~ N(0, [[2, 1], [1, 3]])
        s[sample] ~ N(b[batch].1 + z, 1)
        u[i, sample] ~ N(s[sample], 1)
        Y[i] ~ N(u[i, sample] + b[batch].2, 1)
    """
    b, s, z = RNG.normal(size=(2, 2)), RNG.normal(size=3), RNG.normal(size=3)
    u, Y = RNG.normal(size=(2, 3)), RNG.normal(size=(2, 6))
    sample, batch = np.array([2, 0, 1, 2, 0, 2]), np.array([1, 0, 0])
    data = {"sample": 10 * sample, "batch": np.array(["p", "q"])[batch[sample]], "z": z[sample], "Y": Y}
    data["s"] = np.where([0, 1, 1, 1, 1, 1], s[sample], np.nan)
    expected = multivariate_normal.logpdf(b, cov=[[2, 1], [1, 3]]).sum() + norm.logpdf(s, b[batch, 0] + z).sum()
    expected += norm.logpdf(u, s).sum() + norm.logpdf(Y, u[:, sample] + b[batch[sample], 1]).sum()
    total, plates = density(text, data, {"b": b, "u": u})
    assert total == pytest.approx(expected)
    assert plates >= {"i", "batch", "sample"}


def test_nuts_finds_the_levels_of_a_group():
    model = bndsl.loads("group g\nhidden u\nu[g] ~ N(0, 4)\nY ~ N(u[g], 1)").to_numpyro()
    data = {"g": np.array(["b", "a", "b", "b"]), "Y": np.array([2.0, -1.0, 3.0, 1.5])}
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=600, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    assert mcmc.get_samples()["u"].mean(0) == pytest.approx([-1 / 1.25, 6.5 / 3.25], abs=0.15)
    again = Predictive(model, mcmc.get_samples())(jax.random.key(1), {"g": ["b"]}, levels={"g": ["a", "b"]})
    assert again["Y"].mean() == pytest.approx(2, abs=0.2)
