"""Questions below unobserved Gaussians, against `scipy.integrate` and dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit, log_expit, log_ndtr, log_softmax, logsumexp, ndtr

import bndsl
from bndsl_compiler.exact.quadrature.api import marginals
from bndsl_compiler.exact.quadrature.methods import LAPLACE, QUADRATURE
from bndsl_compiler.exact.static.errors import NotExact

BINARY = "Y : {no, yes}\n"


def by_quad(log_density, low, high, points=()):
    """The log integral, the mean, the variance and the distribution function of an unnormalised density."""
    top = log_density(np.linspace(low, high, 20001)[1:-1]).max()

    def moment(order, centre=0.0, end=high):
        inside = [point for point in points if low < point < end] or None
        found = integrate.quad(
            lambda x: (x - centre) ** order * np.exp(log_density(x) - top),
            *(low, end),
            points=inside,
            epsabs=1e-13 * (high - low) ** (order + 1),
            limit=200,
        )
        return found[0]

    mass = moment(0)
    mean = low + moment(1, low) / mass
    return top + np.log(mass), mean, moment(2, mean) / mass, lambda x: moment(0, end=x) / mass


def normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def grid(*axes):
    return np.meshgrid(*axes, indexing="ij", sparse=True)


def summary(logs, volume, *values):
    """The log integral over a grid, and the posterior mean of each of the values."""
    weights = np.exp(logs - (total := logsumexp(logs)))
    return total + np.log(volume), *[(weights * value).sum() for value in values]


@pytest.mark.parametrize(
    ("line", "value", "log_likelihood", "limits", "points"),
    [
        pytest.param(
            BINARY + "Y ~ Bernoulli(logistic(-1 + 1.5·X))",
            "yes",
            lambda x: log_expit(1.5 * x - 1),
            (-9, 9),
            [],
            id="logistic",
        ),
        pytest.param(
            BINARY + "Y ~ Bernoulli(logistic(-700 + 1000·X))",
            "yes",
            lambda x: log_expit(1000 * x - 700),
            (0.6, 9),
            [0.7, 0.73],
            id="steep",
        ),
        pytest.param(
            BINARY + "Y ~ Bernoulli(Phi(-60 + 2·X))",
            "yes",
            lambda x: log_ndtr(2 * x - 60),
            (19, 29),
            [],
            id="far-probit",
        ),
        pytest.param(
            "Y ~ Poisson(exp(2 + 3·X))",
            10**6,
            lambda x: stats.poisson.logpmf(10**6, np.exp(2 + 3 * x)),
            (3.935, 3.942),
            [],
            id="large-count",
        ),
        pytest.param(
            "Y ~ Poisson(exp(80 + 20·X))",
            0,
            lambda x: -np.exp(80 + 20 * x),
            (-9, -3.5),
            [-4.2],
            id="no-count-at-a-vast-rate",
        ),
        pytest.param(
            "Y ~ StudentT(3, X, scale = 0.01)",
            4.5,
            lambda x: stats.t.logpdf(4.5, 3, x, 0.01),
            (-9, 12),
            [4.3, 4.5, 4.7],
            id="t-with-two-peaks",
        ),
        pytest.param("Y ~ Uniform(X - 0.5, X + 1)", 2.0, lambda x: 0 * x - np.log(1.5), (1, 2.5), [], id="uniform"),
        pytest.param(
            "Y ~ N(0, exp(2·X))", 0.01, lambda x: normal(0.01, 0, np.exp(x)), (-9, 9), [], id="hidden-variance"
        ),
        pytest.param(
            "Y ~ Weibull(shape = 3, scale = exp(X))",
            5.0,
            lambda x: stats.weibull_min.logpdf(5, 3, scale=np.exp(x)),
            (-1, 9),
            [],
            id="weibull",
        ),
        pytest.param(
            "Y : {a, b, c}\nY ~ Ordinal(4·X, [-1, 0.5])",
            "b",
            lambda x: np.log(expit(0.5 - 4 * x) - expit(-1 - 4 * x)),
            (-6, 6),
            [],
            id="ordinal",
        ),
        pytest.param(
            "Y ~ Poisson(exp(X))",
            "> 6",
            lambda x: stats.poisson.logsf(6, np.exp(x)),
            (-4, 9),
            [],
            id="range-of-a-count",
        ),
        pytest.param("Y ~ N(X, 0.25)", "> 40", lambda x: log_ndtr((x - 40) / 0.5), (27, 37), [], id="far-range"),
        pytest.param(
            "Y ~ N(X, 1)",
            "2 < Y < 2.001",
            lambda x: np.log(ndtr(2.001 - x) - ndtr(2 - x)),
            (-3.5, 7),
            [],
            id="narrow-range",
        ),
        pytest.param("Y := X > 0.3", "no", lambda x: 0 * x, (-9, 0.3), [], id="comparison"),
    ],
)
def test_one_predictor_matches_quad(line, value, log_likelihood, limits, points):
    evidence, mean, variance, cdf = by_quad(lambda x: normal(x) + log_likelihood(x), *limits, points)
    tail = f"X < {mean:.9f}"
    answer = bndsl.loads(f"X ~ N(0, 1)\n{line}").query(["X", tail], {"Y": value})
    assert (answer.method, answer.exact.error < 1e-6) == (QUADRATURE, True)
    assert_allclose(answer.log_evidence, evidence, atol=1e-6, rtol=0)
    assert_allclose([(answer["X"].mean - mean) / variance**0.5, answer["X"].cov / variance], [0, 1], atol=1e-6)
    assert_allclose(answer[tail].prob, cdf(round(mean, 9)), atol=1e-6)
    ends = answer["X"].quantile([0.025, 0.975])
    assert_allclose([cdf(end) for end in ends], [0.025, 0.975], atol=1e-6)
    assert_allclose(answer["X"].pdf(ends), np.exp(normal(ends) + log_likelihood(ends) - evidence), rtol=1e-5)
    inner = np.linspace(*ends, 9)
    assert_allclose(answer["X"].cdf(inner)[[2, 5]], [cdf(x) for x in inner[[2, 5]]], atol=3e-6)


@pytest.mark.parametrize("sd", [0.5, 4.0])
def test_poisson_lognormal_has_its_known_moments(sd):
    count = bndsl.loads(f"X ~ N(1, {sd**2})\nY ~ Poisson(exp(X))").query("Y")["Y"]
    mean = np.exp(1 + sd**2 / 2)
    assert_allclose([count.mean, count.cov], [mean, mean + mean**2 * np.expm1(sd**2)], rtol=1e-6)


def test_quantiles_of_a_large_count_are_not_lumpy():
    count = bndsl.loads("X ~ N(9, 0.25)\nY ~ Poisson(exp(X))").query("Y")["Y"]
    x = np.linspace(4, 14, 20001)
    end = float(count.quantile(0.975))
    below, at = (np.trapezoid(np.exp(normal(x, 9, 0.5)) * stats.poisson.cdf(k, np.exp(x)), x) for k in (end - 1, end))
    assert below < 0.975 <= at
    assert_allclose([count.cdf(end), count.pdf(end)], [at, at - below], rtol=1e-6)


MIXTURE = """
S : {a, b}
T : {a, b, c}
Y : {no, yes}
Z : {no, yes}
S ~ Cat([0.3, 0.7])
X ~ N(m[S], v[S])
W ~ N(2·X, 3)
T ~ Cat(softmax(k + w·X))
Y ~ Bernoulli(logistic(b[S]·X))
Z ~ Bernoulli(p[Y])
m = [-30, 2]
v = [100, 0.01]
b = [0.1, -1]
k = [0, 1, -1]
w = [0, 0.1, 0.5]
p = [0.1, 0.8]
"""


def test_mixture_with_discrete_nodes_all_around():
    x = np.array([[-30], [2]]) + np.array([[10], [0.1]]) * (z := np.linspace(-9, 9, 601))
    y = expit(np.array([[0.1], [-1]]) * x)[:, None] * [[-1], [1]] + [[1], [0]]
    t = np.exp(log_softmax(np.array([0, 1, -1]) + np.array([0, 0.1, 0.5]) * x[..., None], axis=-1))
    joint = np.einsum("s,n,syn,snt,y->sytn", [0.3, 0.7], np.exp(normal(z)) * 0.03, y, t, [0.1, 0.8])
    evidence, joint = joint.sum(), joint / joint.sum()
    mean = np.einsum("sytn,sn->", joint, x)
    variance = np.einsum("sytn,sn->", joint, (x - mean) ** 2)
    model, table = bndsl.loads(MIXTURE), joint.sum(axis=3)
    answer = model.query(["S", "Y", "T", "W"], {"Z": "yes"})
    assert_allclose(np.exp(answer.log_evidence), evidence, rtol=1e-7)
    for name, axes in ("S", (1, 2)), ("Y", (0, 2)), ("T", (0, 1)):
        assert_allclose(list(answer[name].probs.values()), table.sum(axis=axes), atol=1e-7)
    assert_allclose([answer["W"].mean, answer["W"].cov], [2 * mean, 4 * variance + 3], rtol=1e-6)
    together = model.joint(["S", "Y", "T", "X", "W"], {"Z": "yes"})
    assert_allclose(together.probs, table, atol=1e-7)
    assert_allclose(together.cov, variance * np.array([[1, 2], [2, 4]]) + np.diag([0, 3]), rtol=1e-6)
    best, pairs = model.map(["Y", "T"], {"Z": "yes"}), table.sum(axis=0)
    assert tuple(best.exact.states.values()) == np.unravel_index(pairs.argmax(), pairs.shape)
    assert_allclose(best.prob, pairs.max(), atol=1e-7)


def test_three_predictors_and_a_barren_fourth():
    model = bndsl.loads(
        "A ~ N(0, 1)\nB ~ N(0.5·A, 1)\nC ~ N(A - B, 1)\nD ~ N(B + C, 1)\nY : {no, yes}\nZ : {no, yes}\n"
        "U ~ Poisson(exp(A))\nV ~ Poisson(exp(0.5·B + 0.5·C))\nY ~ Bernoulli(logistic(2·C))\nZ ~ Bernoulli(Phi(D))"
    )
    a, b, c = grid(*[np.linspace(-8, 8, 81)] * 3)
    logs = normal(a) + normal(b, a / 2) + normal(c, a - b) + log_expit(2 * c)
    logs = logs + stats.poisson.logpmf(3, np.exp(a)) - np.exp((b + c) / 2)
    answer = model.query(["B", "Z", "D > 1"], {"U": 3, "V": 0, "Y": "yes"})
    found = answer.log_evidence, answer["B"].mean, answer["Z"].probs["yes"], answer["D > 1"].prob
    assert answer.method == QUADRATURE
    assert_allclose(found, summary(logs, 0.2**3, b, ndtr((b + c) / 2**0.5), ndtr(b + c - 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("size", "method", "tolerance"), [(2, QUADRATURE, 1e-7), (3, QUADRATURE, 1e-7), (6, LAPLACE, 2e-3)]
)
def test_orthant_of_equally_correlated_gaussians(size, method, tolerance):
    model = bndsl.loads("F ~ N(0, 1)\n" + "".join(f"X{i} ~ N(F, 1)\n" for i in range(size)))
    answer = model.query("F", {f"X{i}": "> 0" for i in range(size)})
    mean = by_quad(lambda f: normal(f) + size * log_ndtr(f), -9, 9)[1]
    assert answer.method == method
    assert_allclose([answer.log_evidence, answer["F"].mean], [-np.log(size + 1), mean], atol=tolerance)


def test_many_parents_or_many_children_make_one_axis():
    parents = "".join(f"X{i} ~ N(0, 1)\n" for i in range(9)) + "F := " + " + ".join(f"X{i}" for i in range(9))
    model = bndsl.loads(parents + "".join(f"\nY{i} ~ Poisson(exp(0.{i}·F))" for i in range(1, 8)))
    counts = np.arange(1, 8)
    evidence, mean, *_ = by_quad(
        lambda f: normal(f, 0, 3) + sum(stats.poisson.logpmf(i, np.exp(i / 10 * f)) for i in counts), -2, 7
    )
    answer = model.query("X0", {f"Y{i}": int(i) for i in counts})
    assert answer.method == QUADRATURE
    assert_allclose([answer.log_evidence, answer["X0"].mean], [evidence, mean / 9], atol=1e-7)


def test_independent_groups_do_not_add_up():
    lines = "".join(f"X{i} ~ N(m[S], 1)\nY{i} ~ Poisson(exp(X{i}))\n" for i in range(6))
    model = bndsl.loads(
        "S : {a, b}\nS ~ Cat([0.5, 0.5])\nm = [0, 1]\n" + lines + "Total := X0 + X1 + X2 + X3 + X4 + X5"
    )
    each = np.array(
        [
            [by_quad(lambda x: normal(x, m) + k * x - np.exp(x), -9, 5)[:3] for k in range(6)]  # noqa: B023
            for m in (0, 1)
        ]
    ).sum(axis=1)
    shares = np.exp(log_softmax(each[:, 0]))
    mean = shares @ each[:, 1]
    answer = model.query(["S", "Total"], {f"Y{i}": i for i in range(6)})
    assert answer.method == QUADRATURE
    found = answer["S"].probs["a"], answer["Total"].mean, answer["Total"].cov
    assert_allclose(found, [shares[0], mean, shares @ (each[:, 2] + (each[:, 1] - mean) ** 2)], atol=1e-6)


def test_count_series_by_importance_sampling_matches_a_filter_on_a_grid():
    counts, x = [0, 2, 1, 5, 9, 4, 0, 1, 3, 12], np.linspace(-7, 7, 281)
    belief = np.exp(normal(x)) * 0.05
    for step, count in enumerate(counts):
        belief = np.exp(normal(x[:, None], 0.8 * x, 0.6)) @ belief * 0.05 if step else belief
        belief = belief * stats.poisson.pmf(count, np.exp(1 + x))
    model = bndsl.loads("X[1] ~ N(0, 1)\nX[t] ~ N(0.8·X[t-1], 0.36)\nY[t] ~ Poisson(exp(1 + X[t]))")
    answer = model.query("X[10]", {f"Y[{step}]": count for step, count in enumerate(counts, 1)})
    assert (answer.method, answer.exact.error < 3e-3) == (LAPLACE, True)
    found, last = [answer.log_evidence, answer["X[10]"].mean], answer["X[10]"]
    assert_allclose(found, [np.log(belief.sum()), belief @ x / belief.sum()], atol=4 * answer.exact.error)
    assert_allclose(last.quantile(0.975), np.interp(0.975, belief.cumsum() / belief.sum(), x + 0.025), atol=0.01)


def test_targets_below_a_count_and_a_skewed_number():
    lines = "K ~ Poisson(3)\nV ~ Poisson(exp(0.2·K))\n"
    lines += "G ~ Gamma(shape = 2, mean = 1)\nY ~ Bernoulli(logistic(40·G - 30))"
    answer, k = bndsl.loads(BINARY + lines).query(["K", "V", "V > 2", "Y"]), np.arange(40)
    mean, square = (np.exp(3 * np.expm1(0.2 * order)) for order in (1, 2))
    tail = stats.poisson.pmf(k, 3) @ stats.poisson.sf(2, np.exp(0.2 * k))
    ill = np.exp(by_quad(lambda g: stats.gamma.logpdf(g, 2, scale=0.5) + log_expit(40 * g - 30), 0, 15, [0.75])[0])
    found = answer["K"].mean, answer["V"].mean, answer["V"].cov, answer["V > 2"].prob, answer["Y"].probs["yes"]
    assert answer.method == QUADRATURE
    assert_allclose(found, [3, mean, mean + square - mean**2, tail, ill], rtol=1e-6)
    assert_allclose(answer["V"].cdf(2), 1 - tail, rtol=1e-6)


def test_variance_that_lies_beyond_the_nodes_is_not_integrated():
    model = bndsl.loads("G ~ Exponential(mean = 1)\nV ~ Poisson(exp(0.6·G))\nquery V")
    with pytest.raises(NotExact, match="too imprecise"):
        marginals(model.network, model.program.parameters, model.program.steps[-1].question)


def test_point_mass_among_the_components():
    model = bndsl.loads("S : {a, b}\nS ~ Cat([0.5, 0.5])\nX ~ N(0, v[S])\nv = [0, 1]\nY ~ Poisson(exp(X))")
    spread = np.exp(by_quad(lambda x: normal(x) + x - np.exp(x), -9, 5)[0])
    answer = model.query(["S", "X"], {"Y": 1})
    assert_allclose(answer["S"].probs["a"], np.exp(-1) / (np.exp(-1) + spread), atol=1e-7)
    assert_allclose(answer["X"].quantile(0.5), 0, atol=1e-9)


def test_point_mass_of_a_child_outweighs_its_density():
    lines = "S : {a, b}\nX ~ N(0, 1)\nS ~ Bernoulli(logistic(X))\nY | S = a ~ N(0, 0)\nY | S = b ~ N(exp(X), 1)"
    answer = bndsl.loads(lines).query("S", {"Y": 0})
    assert_allclose([answer["S"].probs["a"], answer.log_evidence], [1, np.log(0.5)])


def test_argument_that_is_often_out_of_range_is_an_error():
    with pytest.raises(bndsl.Error, match="probability of `Y` is not between 0 and 1"):
        bndsl.loads(BINARY + "X ~ N(0, 1)\nY ~ Bernoulli(exp(X - 1))").query("Y")


def test_ranges_that_cannot_hold_together_are_an_error():
    with pytest.raises(bndsl.Error, match="impossible"):
        bndsl.loads("X ~ N(0, 1)\nY := 2·X").query("X", {"X": "> 1", "Y": "< 1"})


def test_a_plain_bernoulli_case_beside_a_linked_one():
    text = "G ~ Bernoulli(0.5)\nX ~ N(0, 1)\nY | G = 0 ~ Bernoulli(logistic(1 + X))\nY | G = 1 ~ Bernoulli(0.3)"
    found = bndsl.loads(BINARY + text).query("X", {"Y": "yes"})
    total, first = (
        integrate.quad(lambda x, k=k: x**k * stats.norm.pdf(x) * (expit(1 + x) + 0.3) / 2, -10, 10)[0] for k in (0, 1)
    )
    assert_allclose([found.log_evidence, found["X"].mean], [np.log(total), first / total], atol=1e-6)
