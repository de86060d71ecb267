"""Decisions that depend on continuous variables through links and comparisons, against SciPy's integration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bndsl


def mean_of(function, distribution, low=None, high=None):
    ends = distribution.ppf(1e-15) if low is None else low, distribution.isf(1e-15) if high is None else high
    return integrate.quad(lambda x: function(x) * distribution.pdf(x), *ends, epsabs=1e-12)[0]


@pytest.mark.parametrize(
    ("family", "peer"),
    [("N(27, sd = 4)", stats.norm(27, 4)), ("Gamma(shape = 27, rate = 1)", stats.gamma(27))],
    ids=["gaussian", "gamma"],
)
def test_a_test_and_an_outcome_that_share_a_covariate(family, peer):
    solution = bndsl.loads(f"""
        bmi ~ {family}
        Test ~ Bernoulli(logistic(-14 + 0.5·bmi))
        decision Treat : {{no, yes}} | Test
        ill ~ Bernoulli(logistic(-8 + 0.25·bmi + d[Treat]))
        utility U = price[Treat] + loss[ill]·bmi
        d = [0, -1.5]
        price = [0, -12]
        loss = [0, -3]
    """).solve()

    def weighted(test, treat):
        def utility(x):
            return -12 * treat - 3 * x * special.expit(-8 + 0.25 * x - 1.5 * treat)

        return mean_of(lambda x: special.expit((2 * test - 1) * (0.5 * x - 14)) * utility(x), peer)

    table = np.array([[weighted(test, treat) for treat in (0, 1)] for test in (0, 1)])
    entry = solution.entry()
    options = entry["options"]["Treat"]
    assert_allclose(options["chances"][:, None] * options["utilities"], table, rtol=1e-6)
    assert_allclose(solution.expected_utility, table.max(axis=1).sum(), rtol=1e-6)
    assert solution.policy == {"Treat": ["no", "yes"]}
    assert entry["method"] == "adaptive quadrature"
    assert entry["error_estimate"] < 1e-5
    assert "Computed by adaptive quadrature" in str(solution)


def test_a_decision_that_sees_a_threshold_of_a_noisy_gauge():
    solution = bndsl.loads("""
        Worn ~ Bernoulli(0.2)
        Load ~ N([10, 16][Worn], 4)
        Gauge ~ N(Load, 1)
        Trip := Gauge > 15
        decision Stop : {no, yes} | Trip
        faults ~ Poisson(exp(0.3·Load + cut[Stop]))
        utility U = price[Stop] - faults
        cut = [0, -2]
        price = [0, -60]
    """).solve()

    def weighted(side, stop, load):
        return mean_of(lambda x: special.ndtr(side * (x - 15)) * (-60 * stop - np.exp(0.3 * x - 2 * stop)), load)

    loads = {0.8: stats.norm(10, 2), 0.2: stats.norm(16, 2)}
    table = np.array([[sum(p * weighted(s, stop, x) for p, x in loads.items()) for stop in (0, 1)] for s in (-1, 1)])
    assert_allclose(solution.expected_utility, table.max(axis=1).sum(), rtol=1e-6)
    assert solution.policy == {"Stop": ["no", "yes"]}


def test_a_comparison_of_a_lifetime_is_exact():
    solution = bndsl.loads("""
        life ~ Weibull(shape = 0.7, scale = 400)
        Lasted := life > 365
        decision Keep : {no, yes} | Lasted
        utility U = gain[Keep]·life + price[Keep]
        gain = [0, 1]
        price = [0, -500]
    """).solve()
    expected = mean_of(lambda x: x - 500, stats.weibull_min(0.7, scale=400), low=365)
    assert_allclose(solution.expected_utility, expected, rtol=1e-8)
    assert solution.method == "exact"


def test_too_many_integrals_are_refused():
    tests = "".join(f"T{i} ~ Bernoulli(logistic(x))\nutility U{i} = c[T{i}, D]\n" for i in range(15))
    model = bndsl.loads(f"x ~ N(0, 1)\ndecision D : {{a, b}}\n{tests}c = [[0, 1], [1, 0]]")
    with pytest.raises(bndsl.Error, match="takes 16,384 integrals"):
        model.solve()


def test_a_load_that_exceeds_a_strength():
    solution = bndsl.loads("""
        Load ~ Gamma(shape = 3, rate = 1)
        Strength ~ Gamma(shape = 2, rate = 1)
        Fails := Load > Strength
        decision D : {a, b}
        utility U = c[Fails]
        c = [0, 1]
    """).solve()
    assert_allclose(solution.expected_utility, stats.beta(3, 2).sf(0.5), rtol=1e-6)
