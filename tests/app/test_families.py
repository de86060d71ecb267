"""The families in static networks, from the text to the answer, held to SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bndsl

KIND = "K : {a, b}\nK ~ Cat([0.3, 0.7])\n"
SURVIVAL = (
    KIND + "input lost : {no, yes}\nT ~ Weibull(shape = 1.4, scale = s[K]) censored if lost = yes\ns = [200, 600]\n"
)
TIMES, PRIOR = stats.weibull_min(1.4, scale=np.array([200, 600])), np.array([0.3, 0.7])
HURDLE = KIND + "Y | K = a ~ N(0, 0)\nY | K = b ~ Exponential(mean = 0.01)\n"

# Each right side, with its two components where x = 2 and c = [-0.5, 0.4].
C = np.array([-0.5, 0.4])
LINES = {
    "Binomial(10·x, Phi(c[K]))": stats.binom(20, special.ndtr(C)),
    "Binomial(9, 0.25·x·logistic(c[K]))": stats.binom(9, 0.5 * special.expit(C)),
    "NegBinomial(mean = x·exp(c[K] + 0.3·x), shape = 3)": stats.nbinom(3, 3 / (3 + 2 * np.exp(C + 0.6))),
    "StudentT(5, c[K] + x, scale = exp(c[K]))": stats.t(5, C + 2, np.exp(C)),
    "LogNormal(c[K], sd = 0.3·x)": stats.lognorm(0.6, scale=np.exp(C)),
    "Gamma(shape = 2.5, mean = exp(c[K]·x))": stats.gamma(2.5, scale=np.exp(2 * C) / 2.5),
    "Gamma(shape = x, rate = exp(c[K]))": stats.gamma(2, scale=np.exp(-C)),
    "Exponential(rate = exp(c[K]) / x)": stats.expon(scale=2 * np.exp(-C)),
    "Beta(exp(c[K]), 2)": stats.beta(np.exp(C), 2),
    "Beta(mean = logistic(c[K]), precision = 3·x)": stats.beta(6 * special.expit(C), 6 * special.expit(-C)),
    "Uniform(c[K], 2·x)": stats.uniform(C, 4 - C),
}


def probs(marginal):
    return list(marginal.probs.values())


def normalised(weights):
    return weights / weights.sum()


@pytest.mark.parametrize("line", LINES)
def test_a_family_is_a_target_evidence_and_a_range(line):
    model, peer = bndsl.loads(f"{KIND}input x\nY ~ {line}\nc = [-0.5, 0.4]\n"), LINES[line]
    low, y, high = (float(peer.ppf(level)[1]) for level in (0.2, 0.5, 0.9))
    answer = model.query(["Y", f"{low} < Y <= {high}"], {"x": 2})
    found, mean = answer["Y"], peer.mean() @ PRIOR
    density = (peer.pmf if found.whole else peer.pdf)(y)
    assert_allclose([found.mean, found.cov], [mean, (peer.var() + (peer.mean() - mean) ** 2) @ PRIOR])
    assert_allclose([found.pdf(y), found.cdf(y)], [density @ PRIOR, peer.cdf(y) @ PRIOR])
    assert_allclose(found.quantile(found.cdf(y) - 1e-12), y)
    assert_allclose([*answer.marginals.values()][1].prob, (peer.cdf(high) - peer.cdf(low)) @ PRIOR)
    assert_allclose(probs(model.query("K", {"x": 2, "Y": y})["K"]), normalised(density * PRIOR))
    ranged = model.query(["K", "Y"], {"x": 2, "Y": f"> {low}"})
    assert_allclose(probs(ranged["K"]), normalised(peer.sf(low) * PRIOR))
    assert_allclose(ranged["Y"].cdf(high), 1 - peer.sf(high) @ PRIOR / (peer.sf(low) @ PRIOR))
    assert "mixture of 2" in str(ranged)


def test_a_censored_value_in_a_question_is_a_range():
    model, survives = bndsl.loads(SURVIVAL), lambda t: TIMES.sf(t) @ PRIOR
    for evidence in ({"T": "> 365"}, {"T": 365, "lost": "yes"}, {"T": "> 365", "lost": "no"}):
        answer = model.query(["T", "T > 730"], evidence)
        assert_allclose(answer["T > 730"].prob, survives(730) / survives(365))
        assert_allclose(answer["T"].mean, 365 + integrate.quad(survives, 365, np.inf)[0] / survives(365))
        assert_allclose(survives(answer["T"].quantile(0.5)), survives(365) / 2)
        assert_allclose(answer.log_evidence, np.log(survives(365)))
    for evidence in ({"T": 365}, {"T": 365, "lost": "no"}):
        assert_allclose(probs(model.query("K", evidence)["K"]), normalised(TIMES.pdf(365) * PRIOR))


def test_a_row_is_censored_or_not():
    model, rows = bndsl.loads(SURVIVAL), {"T": [365, 365, np.nan], "lost": ["yes", "no", "no"]}
    likelihoods = np.array([TIMES.sf(365), TIMES.pdf(365), [1, 1]]) * PRIOR
    found, beyond = model.predict(rows), integrate.quad(lambda t: TIMES.sf(t) @ PRIOR, 365, np.inf)[0]
    assert_allclose(found["K=a"], likelihoods[:, 0] / likelihoods.sum(axis=1))
    assert_allclose(found["T.mean"], [365 + beyond / likelihoods[0].sum(), 365, TIMES.mean() @ PRIOR])
    assert_allclose(found["loglik"], np.log(likelihoods.sum(axis=1)), atol=1e-15)


def test_a_censored_gaussian_is_linear_again_where_nothing_is_censored():
    model = bndsl.loads("input low : {no, yes}\nX ~ N(1, 4)\nY ~ N(2·X, 9) censored below if low = yes\nZ ~ N(Y, 1)\n")
    assert_allclose(model.query("X", {"Y": 7})["X"].mean, 1 + 8 / 25 * 5)
    assert_allclose(model.query("Y", {"Z": 7})["Y"].mean, 2 + 25 / 26 * 5)
    assert_allclose(
        model.query("Y", {"X": 1, "Y": 0, "low": "yes"})["Y"].mean, stats.truncnorm(-np.inf, -2 / 3, 2, 3).mean()
    )


def test_a_range_on_a_gaussian():
    model, peer = bndsl.loads(KIND + "Y ~ N(m[K], 4)\nm = [0, 3]\n"), stats.norm([0, 3], 2)
    assert_allclose(probs(model.query("K", {"Y": "1 < Y < 2"})["K"]), normalised((peer.cdf(2) - peer.cdf(1)) * PRIOR))
    answer = model.query(["40 < Y < 41", "-41 < Y < -40", "-1 < Y < 2"])
    expected = [peer.sf(40) - peer.sf(41), peer.cdf(-40) - peer.cdf(-41), peer.cdf(2) - peer.cdf(-1)]
    assert_allclose([one.prob for one in answer.marginals.values()], expected @ PRIOR, rtol=1e-10)


def test_a_point_mass_outweighs_a_density():
    model = bndsl.loads(HURDLE)
    assert [probs(model.query("K", {"Y": y})["K"]) for y in (0, 0.5)] == [[1, 0], [0, 1]]
    assert_allclose(model.predict({"Y": [0, 0.5, np.nan]}, "K")["K=a"], [1, 0, 0.3])
    answer = model.query(["Y", "Y > 0", "Y >= 0", "Y < 0"])
    assert_allclose([answer[label].prob for label in ("Y > 0", "Y >= 0", "Y < 0")], [0.7, 1, 0])
    assert_allclose(answer["Y"].quantile([0.2, 0.65]), [0, 0.01 * np.log(2)])
    assert_allclose([model.query("Y", {"Y": given})["Y"].mean for given in ("> 0", ">= 0")], [0.01, 0.007])
    assert answer["Y"].plot()


def test_discrete_nodes_under_links():
    text = "input x\nB ~ Bernoulli(Phi(0.2·x))\nR : {lo, mid, hi}\nR ~ Ordinal(0.5·x, cuts)\ncuts = [0, 2]\n"
    answer = bndsl.loads(text + "X ~ N(0, 1)\nTrip := X >= 1\n").query(["B", "R", "Trip"], {"x": 3, "X": 1})
    assert_allclose(probs(answer["B"]), special.ndtr([-0.6, 0.6]))
    assert_allclose(probs(answer["R"]), np.diff(special.expit([-np.inf, -1.5, 0.5, np.inf])))
    assert probs(answer["Trip"]) == [0, 1]


def test_a_heavy_tail_is_stated():
    answer = bndsl.loads("Y ~ StudentT(1, 3, scale = 2)\n").query("Y")
    assert "undefined" in str(answer)
    assert "nan" not in str(answer).lower()
    assert (answer["Y"].cov, answer["Y"].quantile(0.75)) == (np.inf, pytest.approx(5))
    assert answer["Y"].plot()


def test_a_covariance_may_be_a_matrix_of_inputs():
    model = bndsl.loads("input d\nX : real[2]\nX ~ N([0, 0], q·[[d, 1], [1, 2]])\nq = 3\n")
    assert_allclose(model.predict({"d": [1, 4], "X.1": [np.nan] * 2, "X.2": [2, 2]})["X.1.sd"] ** 2, [1.5, 10.5])
    with pytest.raises(bndsl.Error, match=r"row 2.*positive semidefinite .* where `d` is 0\.1"):
        model.predict({"d": [1, 0.1]}, "X")


@pytest.mark.parametrize(
    ("line", "y", "message"),
    [
        ("Binomial(x, 0.5)", 4, "`Y` is 4, which is more than its 3 trials"),
        ("Binomial(x / 2, 0.5)", 1, "trials of `Y` is 1.5"),
        ("Binomial(9, (7 - x)·logistic(2))", 1, "probability of `Y` is not between 0 and 1"),
        ("Uniform(5, x)", 5.5, "low end of `Y` is 5, which is not below its high end, 3"),
        ("Gamma(shape = x - 3, mean = 1)", 1, "shape of `Y` is 0"),
        ("Gamma(shape = 1, mean = x - 4)", 1, "mean is negative .* where `x` is 3"),
    ],
)
def test_a_bad_argument_names_its_row(line, y, message):
    with pytest.raises(bndsl.Error, match=f"(?s)row 2.*{message}"):
        bndsl.loads(f"input x\nY ~ {line}\n").predict({"x": [6, 3], "Y": [y, y]})


@pytest.mark.parametrize(
    ("line", "y", "message"),
    [
        ("Poisson(exp(1800 - b·x))", 1, "rate of `Y` overflows"),
        ("Weibull(shape = 1, scale = exp(1800 - b·x))", np.nan, "scale of `Y` overflows"),
    ],
)
def test_an_overflowing_link_is_the_problem_of_its_row(line, y, message):
    model = bndsl.loads(f"input x\nY ~ {line}\nb = 300")
    with pytest.warns(UserWarning, match="1 row is"):
        first, second = model.predict({"x": [6, 3], "Y": [y, y]})["problem"]
    assert first is None
    assert message in second
    with pytest.raises(bndsl.Error, match=f"(?s)row 2.*{message}"):
        model.score({"x": [6, 3], "Y": [1, 1]}, "Y")


def test_a_utility_reads_a_mean():
    text = """
decision D : {wait, treat}
age ~ N(60, 0)
ill ~ Bernoulli(logistic(a[D] + 0.02·age))
visits ~ NegBinomial(mean = exp(0.01·age + b[ill]), shape = 2)
cost ~ N(10·visits + price[D], 5)
utility U = -cost
a = [-1, -3]
b = [0, 1.5]
price = [0, 4]
"""
    ill = special.expit(np.array([-1, -3]) + 1.2)
    utilities = -10 * np.exp(0.6) * (1 - ill + ill * np.exp(1.5)) - [0, 4]
    assert_allclose(bndsl.loads(text).solve().expected_utility, utilities.max())
    assert bndsl.loads(text).solve().method == "exact"
    nearly = bndsl.loads(text.replace("N(60, 0)", "N(60, 1e-6)")).solve()
    assert nearly.method == "adaptive quadrature"
    assert_allclose(nearly.expected_utility, utilities.max())
