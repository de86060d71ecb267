"""General and hierarchical priors: what the checker makes of them, and both back ends' densities against SciPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.ir.priors import bounds, effective_priors, is_covariance
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.posterior import priors as sampling
from bndsl_grammar.diagnostics import Error
from tests.compiler.check.reading import checked

FAMILIES = {
    "N(-1, sd = 2)": stats.norm(-1, 2),
    "StudentT(4, 0.5, scale = 2)": stats.t(4, 0.5, 2),
    "LogNormal(0.2, sd = 1/2)": stats.lognorm(0.5, scale=math.exp(0.2)),
    "Gamma(shape = 3, rate = 2)": stats.gamma(3, scale=0.5),
    "Gamma(shape = 3, mean = 2)": stats.gamma(3, scale=2 / 3),
    "Exponential(rate = 2)": stats.expon(scale=0.5),
    "Exponential(mean = 2)": stats.expon(scale=2),
    "Weibull(shape = 1.5, scale = 2)": stats.weibull_min(1.5, scale=2),
    "Beta(2, 3)": stats.beta(2, 3),
    "Beta(mean = 0.4, precision = 5)": stats.beta(2, 3),
    "Uniform(-1, 3)": stats.uniform(-1, 4),
    "InvGamma(3, 2)": stats.invgamma(3, scale=2),
    "HalfNormal(2)": stats.halfnorm(scale=2),
    "HalfCauchy(scale = 2)": stats.halfcauchy(scale=2),
    "Cauchy(1, 2)": stats.cauchy(1, 2),
}
PLACES = {
    "y ~ N(a, 1)": (-np.inf, np.inf),
    "y ~ N(0, a)": (0, np.inf),
    "y ~ N(0, sd = a)": (0, np.inf),
    "y ~ Poisson(a)": (0, np.inf),
    "y ~ Bernoulli(a)": (0, 1),
}
G = "input G : 1..3\n"
V = "V : real[3]\nV ~ N(0, S)\n"
HIERARCHIES = {
    "means": G + "y ~ N(b[G], 1)\nprior b ~ N(mu, sd = tau)\nprior mu ~ N(0, 4)\nprior tau ~ N(0, 1)",
    "truncated": G + "y ~ N(0, sd = s[G])\nprior s ~ StudentT(k, m - 1, scale = 2·c)\nprior k, m, c ~ HalfNormal(2)",
    "rates": G
    + "y ~ Poisson(r[G])\nprior r ~ Gamma(shape = a, mean = exp(m))\nprior a ~ InvGamma(3, 3)\nprior m ~ N(0, 1)",
    "shares": G
    + "y ~ Bernoulli(p[G])\nprior p ~ Beta(mean = m, precision = k)\nprior k ~ Uniform(5, 9)\nprior m ~ Beta(9, 9)",
    "tables": G + "Q : 1..3\nQ ~ Cat(T[G])\nprior T ~ Dirichlet(k·q)\nprior q ~ Dirichlet(9)\nprior k ~ Uniform(9, 20)",
    "partly known": "Q : 1..3\nQ ~ Cat(T)\nT = [?, 0.4, ?]\nprior T ~ Dirichlet(k)\nprior k ~ Uniform(2, 3)",
    "indexed": G + "input H : 1..2\ny ~ N(b[G, H], 1)\nprior b[G, H] ~ N(m[G], [1, 2, 3])\nprior m ~ Cauchy(0, 1)",
    "list": G + "y ~ N(b[G], 1)\nprior b ~ N([m, 0, -m], 1)\nprior m ~ N(0, 1)",
    "tied": G + "y ~ N(0, v[G])\ntied v\nprior v ~ Exponential(rate = r)\nprior r ~ LogNormal(0, sd = 1)",
    "bound": "y ~ N(b, 1)\nprior b ~ Uniform(-w, w)\nprior w ~ Weibull(shape = 3, scale = 1)",
    "squares": G + "y ~ N(0, sd = s[G])\nprior s ~ InvGamma(3, b)\nprior b ~ HalfNormal(1)",
    "plate": "plate i : 1..3\ny[i] ~ N(b[i], 1)\nprior b ~ N(m[i], sd = tau)\nprior m, tau ~ N(0, 1)",
    "ordered": G + "y ~ N(b[G], 1)\nordered b\nprior b ~ N(m, 1)\nprior m ~ N(0, 1)",
    "correlations": V + "prior S ~ LKJ(2)\nprior S ~ LogNormal([0, 1, 2], sd = c)\nprior c ~ Uniform(0.2, 1)",
    "wishart": V + "prior S ~ InvWishart(6, diag([c, c, c]))\nprior c ~ Gamma(shape = 3, rate = 1)",
    "diagonal": V + "diag S\nprior S ~ Gamma(shape = 3, rate = r)\nprior r ~ HalfNormal(1)",
    "spherical": V + "spherical S\nprior S ~ HalfNormal(1)",
}


def joint(text):
    program = checked(text)
    declared, priors = program.network.parameters, effective_priors(program.network, program.parameters, Rows(1, {}))
    return program, JointPrior(declared, priors), sampling.JointPrior(declared, priors)


def log_density(text, **values):
    program, ours, theirs = joint(text)
    values = {**program.parameters, **values}
    found = ours.log_density(values)
    assert_allclose(theirs.at(values)[0], found, atol=2e-4 if "ordered" in text else 1e-10)
    return found


@pytest.mark.parametrize("place", PLACES)
def test_each_family_is_truncated_to_each_range(place):
    (low, high), x = PLACES[place], np.array([-0.5, 0.3, 0.9, 2.5, 4])
    for text, family in FAMILIES.items():
        power = 2 if "sd" in place and "Inv" in text else 1
        expected = family.logpdf(x**power) + np.log(power * np.abs(x) ** (power - 1))
        expected = np.where((x > low) & (x < high), expected - np.log(family.cdf(high) - family.cdf(low)), -np.inf)
        program, ours, theirs = joint(f"{place}\nprior a ~ {text}")
        assert_allclose(ours.log_density({"a": x}), expected, err_msg=text)
        assert_allclose(theirs.at({"a": x})[0], expected, err_msg=text)
        slope = (ours.log_density({"a": x[1:3] + 1e-6}) - ours.log_density({"a": x[1:3] - 1e-6})) / 2e-6
        for gradient in ours.gradient({"a": x[1:3]}), theirs.at({"a": x[1:3]})[1]:
            assert_allclose(gradient["a"], slope, atol=1e-6, err_msg=text)
        drawn = ours.draws(program.parameters, 500, np.random.default_rng(0))["a"]
        levels = (family.cdf(drawn**power) - family.cdf(low)) / (family.cdf(high) - family.cdf(low))
        assert stats.kstest(levels, "uniform").pvalue > 0.001, text


@pytest.mark.parametrize("name", HIERARCHIES)
def test_the_back_ends_agree_on_a_hierarchy_and_its_gradient(name):
    program, ours, theirs = joint(HIERARCHIES[name])
    rng = np.random.default_rng(1)
    values, other = (ours.draws(program.parameters, 4, rng) for _ in range(2))
    total, gradients = theirs.at(values)
    assert ours.normalised and np.isfinite(total).all()
    assert_allclose(ours.log_density(values), total)
    for key, gradient in ours.gradient(values).items():
        step = 1e-7 * (other[key] - values[key])
        below, above = (ours.log_density({**values, key: values[key] + sign * step}) for sign in (-1, 1))
        for own in gradient, gradients[key]:
            assert_allclose((own * step).reshape(4, -1).sum(axis=1), (above - below) / 2, rtol=1e-4, atol=1e-13)


def test_hierarchies_equal_scipy():
    b, matrix = np.array([0.1, 0.3, 0.6]), np.array([[2, 1, 0], [1, 3, -1], [0, -1, 1.0]])
    expected = stats.norm(1, 2).logpdf(b).sum() + stats.norm(0, 2).logpdf(1) + stats.halfnorm.logpdf(2)
    assert_allclose(log_density(HIERARCHIES["means"], b=b, mu=1.0, tau=2.0), expected)
    expected = 3 * stats.dirichlet(10 * b).logpdf(b) + stats.dirichlet([9] * 3).logpdf(b) - math.log(11)
    assert_allclose(log_density(HIERARCHIES["tables"], T=np.tile(b, (3, 1)), q=b, k=10.0), expected)
    expected = stats.invwishart(6, 2 * np.eye(3)).logpdf(matrix) + stats.gamma(3).logpdf(2)
    assert_allclose(log_density(HIERARCHIES["wishart"], S=matrix, c=2.0), expected)
    assert log_density(HIERARCHIES["means"], b=b, mu=1.0, tau=-2.0) == -np.inf


@pytest.mark.parametrize("prior", ["N(0, 1)", "N([1, 0], [1, 4])", "Gamma(shape = [2, 5], rate = 2)", "N([4, 0], 1)"])
def test_an_ordered_prior_integrates_to_one(prior):
    first, gap = np.meshgrid(np.linspace(-8, 12, 401), np.linspace(0, 16, 321))
    points = np.stack([first.ravel(), (first + gap).ravel()], axis=1)
    density = np.exp(log_density(f"input G : 1..2\ny ~ N(b[G], 1)\nordered b\nprior b ~ {prior}", b=points))
    assert integrate.simpson(integrate.simpson(density.reshape(first.shape), dx=0.05), dx=0.05) == pytest.approx(
        1, 1e-3
    )


def test_an_lkj_prior_integrates_to_one_and_draws_the_right_correlations():
    program, ours, _ = joint(V + "prior S ~ LKJ(3)\nprior S ~ LogNormal(0, sd = 0.3)")
    proposal = stats.wishart(6, np.eye(3) / 5)
    matrices = proposal.rvs(4000, random_state=0)
    weights = np.exp(ours.log_density({"S": matrices}) - proposal.logpdf(matrices.T))
    assert weights.mean() == pytest.approx(1, 0.1)
    drawn = ours.draws(program.parameters, 2000, np.random.default_rng(0))["S"]
    correlations = drawn[:, 2, 1] / np.sqrt(drawn[:, 1, 1] * drawn[:, 2, 2])
    assert stats.kstest((correlations + 1) / 2, stats.beta(3.5, 3.5).cdf).pvalue > 0.01


def test_a_prior_narrows_the_range_of_its_parameter():
    text = G + V + "y ~ N(a + b[G], v)\nprior a ~ HalfNormal(1)\nprior b, v ~ Uniform(-1, 3)\nprior S ~ Uniform(1, 2)"
    declared = checked(text).network.parameters
    assert declared["b"].anchored is None and is_covariance(declared["S"])
    assert_allclose([bounds(declared[name]) for name in "av"], [[0, np.inf], [0, 3]])
    assert_allclose([end.diagonal() for end in bounds(declared["S"])], [[1] * 3, [4] * 3])


def test_only_proper_priors_are_called_so():
    _, prior, _ = joint("y ~ N(m, sd = s)\nB ~ Bernoulli(p)\nprior s, p ~ Flat()")
    assert prior.improper == ["m", "s"] and not prior.normalised


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("prior m ~ N(a, 1)\nprior a ~ N(m, 1)", "depends on itself"),
        ("prior m ~ N(m, 1)", "depends on itself"),
        ("prior m ~ N(y, 1)", "`y` is a variable"),
        ("prior s ~ Uniform(-2, -1)", "no range"),
        ("prior m ~ Uniform(2, 1)", "no range"),
        ("prior s ~ HalfCauchy(-1)", "positive"),
        ("prior s ~ HalfCauchy(0, 1)", "takes 1 argument"),
        ("prior s ~ Gamma(2, 1)", "needs a name"),
        ("prior s ~ Poisson(1)", "`Poisson` is not a prior"),
        ("prior s ~ LKJ(1)", "not a prior for `s`"),
        ("prior m ~ N(0, sd = tua)\nprior tau ~ HalfNormal(1)", "no line uses it"),
        (V + "prior S ~ LKJ(k)", "cannot read a parameter"),
        (V + "diag S\nprior S ~ LKJ(1)", "not learned in every entry"),
        (V + "prior S ~ LKJ(1)\nprior S ~ InvWishart(5, 1)", "twice"),
    ],
)
def test_a_misused_prior_is_refused(lines, message):
    with pytest.raises(Error, match=message):
        checked(f"y ~ N(m, sd = s)\n{lines}")
