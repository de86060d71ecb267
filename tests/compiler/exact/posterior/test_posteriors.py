"""The posterior and the marginal likelihood, against closed forms and grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bndsl_compiler.exact.posterior import inference
from bndsl_grammar.diagnostics import Error
from tests.inferring import assert_matches, inferred, on_grid

Y = np.array([1.2, -0.4, 2.9, 0.8, 1.9, 3.4, 0.1, 1.5])
X = np.array([-1.0, -1.5, 0.9, 0.2, 0.1, 1.4, -0.6, 0.5])
EFFECTS, ERRORS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
HYPERPRIORS = "prior mu ~ N(0, sd = 5)\nprior tau ~ HalfNormal(5)\n"
normal = stats.norm.logpdf


@pytest.fixture(params=["importance sampling", "Hamiltonian Monte Carlo"])
def method(request, monkeypatch):
    if request.param != "importance sampling":
        adapted = inference.importance_sample
        monkeypatch.setattr(inference, "importance_sample", lambda *given: (None, adapted(*given)[1]))
    return request.param


def over_rows(log_density, *columns):
    return sum(log_density(*cells) for cells in zip(*columns, strict=True))


def test_a_gamma_prior_on_a_rate_has_a_closed_form():
    counts = np.array([3, 0, 4, 2, 1])
    *_, draws = inferred("y ~ Poisson(r)\nprior r ~ Gamma(shape = 2, rate = 0.5)", {"y": counts})
    posterior = stats.gamma(12, scale=1 / 5.5)
    assert draws.closed_form
    assert_allclose(draws.summaries["r"], [posterior.mean(), posterior.std(), *posterior.interval(0.95)])
    expected = special.gammaln(12) - 12 * np.log(5.5) + 2 * np.log(0.5) - special.gammaln(counts + 1).sum()
    assert draws.log_evidence == pytest.approx(expected)


def test_tables_have_a_closed_form_even_with_no_mode():
    text = "A : {a, b, c}\nA ~ Cat(p)\nB ~ Bernoulli(q[A])\nprior p ~ Dirichlet(0.5)"
    *_, draws = inferred(text, {"A": list("aaab"), "B": [1, 0, 1, 1]})
    table = special.gammaln([3.5, 1.5, 0.5]).sum() - 3 * special.gammaln(0.5) + np.log(special.poch(5.5, -4))
    assert draws.closed_form and draws.log_evidence == pytest.approx(table + np.log(1 / 12 * 1 / 2))
    assert_allclose(draws.summaries["q"].mean, [3 / 5, 2 / 3, 1 / 2])


def test_the_evidence_of_coefficients_is_a_gaussian_density():
    *_, draws = inferred("input x\ny ~ N(a + b·x, 2)\nprior a ~ N(1, 4)\nprior b ~ N(0, 9)", {"x": X, "y": Y})
    expected = stats.multivariate_normal.logpdf(Y, np.ones(8), 4 + 9 * np.outer(X, X) + 2 * np.eye(8))
    assert draws.closed_form and draws.log_evidence == pytest.approx(expected)


@pytest.mark.parametrize("spread", ["v", "sd = v"])
def test_the_evidence_of_a_variance_is_a_student_density(spread):
    *_, draws = inferred(f"y ~ N(1, {spread})\nprior v ~ InvGamma(3, 2)", {"y": Y})
    expected = stats.multivariate_t.logpdf(Y, np.ones(8), 2 / 3 * np.eye(8), df=6)
    assert draws.closed_form and draws.log_evidence == pytest.approx(expected)


def test_the_evidence_of_a_covariance_is_a_product_of_predictions():
    rows, scale, expected = np.column_stack([X, Y]), np.array([[2, 0.5], [0.5, 1]]), 0.0
    text = "Z : real[2]\nZ ~ N([0, 0], S)\nprior S ~ InvWishart(4, [[2, 0.5], [0.5, 1]])"
    for df, row in enumerate(rows, 3):
        expected, scale = (
            expected + stats.multivariate_t.logpdf(row, shape=scale / df, df=df),
            scale + np.outer(row, row),
        )
    whole = inferred(text, {"Z.1": X, "Z.2": Y})[2]
    assert whole.closed_form and whole.log_evidence == pytest.approx(expected)
    # A hidden copy leaves the same posterior, which must now be sampled.
    text = text.replace("Z ~ N([0, 0], S)", "hidden H : real[2]\nH ~ N([0, 0], S)\nZ ~ N(H, 1e-8)")
    sampled = inferred(text, {"Z.1": X, "Z.2": Y})[2]
    assert sampled.log_evidence == pytest.approx(expected, abs=4 * sampled.log_evidence_error)
    assert (abs(sampled.summaries["S"].mean - whole.summaries["S"].mean) < 4 * sampled.mcse["S"].mean).all()


def test_a_regression_with_a_prior_on_its_standard_deviation(method):
    text = "input x\ny ~ N(a + b·x, sd = s)\nprior a ~ N(1, 4)\nprior b ~ Cauchy(0, 1)\nprior s ~ Uniform(0.5, 2)"

    def density(a, b, s):
        prior = normal(a, 1, 2) + stats.cauchy.logpdf(b) - np.log(1.5)
        return prior + over_rows(lambda x, y: normal(y, a + b * x, s), X, Y)

    grid = on_grid(density, a=np.linspace(-1, 4, 50), b=np.linspace(-2, 4, 60), s=np.arange(0.505, 2, 0.01))
    *_, draws = inferred(text, {"x": X, "y": Y}, 1000)
    assert draws.method == method
    assert_matches(draws, grid)


@pytest.mark.parametrize(
    "text",
    [
        "group j\nhidden th\nth[j] ~ N(mu, sd = tau)\ny ~ N(th[j], se^2)",
        "input j : 1..8\ny ~ N(th[j], se^2)\nprior th ~ N(mu, sd = tau)",
        "input j : 1..8\ny ~ N(th[j], se^2)\nprior th ~ StudentT(1e6, mu, scale = tau)",
        "y ~ N(mu, se^2 + tau^2)",
    ],
)
def test_the_funnel_however_it_is_written(text):
    def density(mu, tau):
        prior = normal(mu, 0, 5) + stats.halfnorm.logpdf(tau, scale=5)
        return prior + over_rows(lambda y, se: normal(y, mu, np.hypot(se, tau)), EFFECTS, ERRORS)

    grid = on_grid(density, mu=np.linspace(-15, 25, 80), tau=np.arange(0.05, 25, 0.1))
    columns = {"j": np.arange(1, 9), "y": EFFECTS, "se": ERRORS}
    assert_matches(inferred(f"input se\n{text}\n{HYPERPRIORS}", columns)[2], grid)


def test_a_hierarchical_beta_prior(method):
    hits = np.array([1, 4, 2, 9, 3, 0])
    text = "input j : 1..6\ny ~ Binomial(12, p[j])\nprior p ~ Beta(a, 4)\nprior a ~ Gamma(shape = 4, rate = 2)"

    def density(a):
        return stats.gamma.logpdf(a, 4, scale=0.5) + over_rows(lambda y: stats.betabinom.logpmf(y, 12, a, 4), hits)

    *_, draws = inferred(text, {"j": np.arange(1, 7), "y": hits}, 500)
    assert_matches(draws, on_grid(density, a=np.arange(0.01, 10, 0.02)))


@pytest.mark.parametrize("order", ["", "ordered m"])
def test_overlapping_states_are_ordered_and_count_twice_in_the_evidence(order):
    def density(low, high):
        terms = over_rows(lambda y: np.logaddexp(normal(y, low), normal(y, high)) - np.log(2), Y)
        return np.where(low < high, terms + normal(low, 1, 2) + normal(high, 1, 2) + np.log(2), -np.inf)

    grid = on_grid(density, low=np.arange(-8, 8, 0.04), high=np.arange(-7.98, 10, 0.04))
    text = f"hidden K : 1..2\nK ~ Cat([0.5, 0.5])\ny ~ N(m[K], 1)\nprior m ~ N(1, 4)\n{order}"
    assert_matches(inferred(text, {"y": Y})[2], grid, low=("m", 0), high=("m", 1))


def test_separate_modes_are_covered_and_named():
    y = np.append(Y - 3, Y + 3)

    def density(one, two):
        terms = over_rows(lambda y: np.logaddexp(normal(y, one), normal(y, two)) - np.log(2), y)
        return terms + normal(one, 0, 4) + normal(two, 1, 4)

    grid = on_grid(density, one=np.arange(-5, 8, 0.05), two=np.arange(-5, 8, 0.05))
    text = "hidden K : 1..2\nK ~ Cat([0.5, 0.5])\ny ~ N(m[K], 1)\nprior m ~ N([0, 1], 16)"
    *_, draws = inferred(text, {"y": y})
    assert_matches(draws, grid, one=("m", 0), two=("m", 1))
    assert "2 separate modes" in draws.notes[0]


def test_a_free_sign_is_chosen_and_counts_twice():
    def density(w):
        return np.log(2) + normal(w, 0, 2) + over_rows(lambda y: normal(y, 0, np.hypot(w, 1)), Y)

    *_, draws = inferred("hidden F\nF ~ N(0, 1)\ny ~ N(w·F, 1)\nprior w ~ N(0, 4)", {"y": Y})
    assert_matches(draws, on_grid(density, w=np.arange(0.005, 10, 0.01)))


def test_a_local_level_with_a_gap():
    y = np.where(np.arange(8) == 3, np.nan, Y.cumsum())
    seen = np.flatnonzero(~np.isnan(y))

    @np.vectorize
    def density(q, r):
        covariance = 4 + q**2 * np.minimum.outer(seen, seen) + r**2 * np.eye(7)
        return -(y[seen] @ np.linalg.solve(covariance, y[seen]) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    axis = np.arange(0.05, 7, 0.1)
    grid = on_grid(lambda q, r: density(q, r) + stats.halfnorm.logpdf([q, r], scale=2).sum(axis=0), q=axis, r=axis)
    text = "hidden L\nL[1] ~ N(0, 4)\nL[t] ~ N(L[t-1], sd = q)\ny[t] ~ N(L[t], sd = r)\n"
    assert_matches(inferred(text + "prior q ~ HalfNormal(2)\nprior r ~ HalfNormal(2)", {"y": y})[2], grid)


def test_an_effect_under_a_link_names_its_quadrature():
    counts, (nodes, weights) = np.array([[0, 1], [4, 6], [2, 1], [9, 5]]), special.roots_hermitenorm(120)

    def density(a, s):
        rates = np.exp(a[..., None] + s[..., None] * nodes)
        levels = (stats.poisson.pmf(one, rates) * stats.poisson.pmf(two, rates) @ weights for one, two in counts)
        return sum(np.log(level / weights.sum()) for level in levels) + normal(a) + stats.halfnorm.logpdf(s)

    text = "group g\nhidden u\nu[g] ~ N(0, sd = s)\ny ~ Poisson(exp(a + u[g]))\n"
    text += "prior a ~ N(0, 1)\nprior s ~ HalfNormal(1)"
    *_, draws = inferred(text, {"g": np.arange(4).repeat(2), "y": counts.ravel()})
    assert "quadrature" in draws.method
    assert_matches(draws, on_grid(density, a=np.arange(-3, 4, 0.15), s=np.arange(0.04, 4, 0.08)))


def test_weights_are_frequencies_and_a_seed_repeats():
    text, weights = "y ~ StudentT(3, m, scale = 1)\nprior m ~ N(0, 9)", np.arange(8) % 3
    weighted, again = (inferred(text, {"y": Y, "n": weights}, weight="n")[2] for _ in range(2))
    assert weighted.log_evidence == again.log_evidence

    def density(m):
        return normal(m, 0, 3) + over_rows(lambda y: stats.t.logpdf(y, 3, m), Y.repeat(weights))

    assert_matches(weighted, on_grid(density, m=np.arange(-4, 7, 0.02)))


def test_an_entry_that_nothing_informs_is_null_or_follows_its_prior():
    text, columns = "input k : {a, b, c}\ny ~ N(m[k], sd = s)\nprior s ~ HalfNormal(1)", {"k": ["a", "b"] * 4, "y": Y}
    flat, proper = (inferred(text + prior, columns)[2] for prior in ("", "\nprior m ~ N(5, 4)"))
    assert np.isnan(flat.summaries["m"].lower).tolist() == [False, False, True] and flat.log_evidence is None
    assert_allclose([proper.summaries["m"].mean[2], proper.summaries["m"].sd[2]], [5, 2], atol=0.15)


def test_a_cauchy_tail_has_an_interval_but_no_moments():
    text = "input x\ny ~ Bernoulli(logistic(b·x))\nprior b ~ Cauchy(0, 2.5)"
    summary = inferred(text, {"x": X, "y": 1 * (X > 0)})[2].summaries["b"]
    assert np.isnan([summary.mean, summary.sd]).all() and 0 < summary.lower < 3 and summary.upper > 100


@pytest.mark.parametrize("seed", range(3))
def test_a_cone_under_separation_takes_the_variance_of_the_intercept(seed):
    """The density falls like the fourth power in a cone, so `a` has a tail of index 2, and `b` a Cauchy's."""
    text = "input x\ny ~ Bernoulli(logistic(a + b·x))\nprior a ~ Cauchy(0, 10)\nprior b ~ Cauchy(0, 2.5)"
    found = inferred(text, {"x": X / 10, "y": 1 * (X > 0)}, seed=seed)[2].summaries
    assert np.isnan([found["a"].sd, found["b"].mean]).all() and np.isfinite(found["a"].mean)


@pytest.mark.parametrize("rows", [3, 4, 5, 6])
def test_the_moments_of_a_scale_follow_its_rows(rows):
    """Under flat priors, `m` is Student's t with two degrees of freedom fewer than the rows, and `s` has that tail."""
    found = inferred("y ~ N(m, sd = s)\nprior s ~ Flat()", {"y": Y[:rows]}, 500)[2].summaries
    for name in ("m", "s"):
        assert np.isfinite([found[name].mean, found[name].sd]).tolist() == [rows > 3, rows > 4]


def test_merged_states_have_their_share():
    """On a grid of all four parameters, s has an sd of 0.226, and exceeds 1.9 with probability 0.0153."""
    y = [-259, -213, -207, -189, -203, -183, -367, -117, -257, -317, -136, -68, -151, -184, -293, 87, -112, -314, -278]
    y += [-191, -355, -183, -246, -77, -104, -21, 254, 88, 361, 267, 305, 143, 433, 452, 144, 287, 183, 248, 123, 437]
    text = "hidden z : 1..2\nz ~ Cat(p)\ny ~ N(m[z], sd = s)\nordered m\nprior m ~ N(0, 25)\nprior s ~ HalfNormal(2)"
    for seed in range(2):
        *_, draws = inferred(text, {"y": np.array(y) / 100}, seed=seed)
        assert draws.weights @ (draws.values["s"] > 1.9) == pytest.approx(0.0153, abs=0.004)
        assert draws.summaries["s"].sd == pytest.approx(0.226, abs=0.012)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("input x\ny ~ Bernoulli(logistic(b·x))", {"x": X, "y": 1 * (X > 0)}, "improper in `b`.*separation"),
        ("input x, z\ny ~ N(b·x + c·z, 1)", {"x": X, "z": 2 * X, "y": Y}, "improper in `b` and `c`"),
        ("input x\ny ~ N(b·c·x, 1)\nb = 1\nc = 1", {"x": X, "y": Y}, "improper in `b` and `c`"),
        ("y ~ N(m, sd = s)\nprior s ~ Flat()", {"y": Y[:2]}, "improper in `s`.*too few rows"),
        ("y ~ N(m, v)", {"y": Y[:1]}, "improper: `v`"),
        ("hidden K : 1..2\nK ~ Cat(p)\ny ~ N(m[K], 1)", {"y": Y}, "improper in `m.*empty"),
    ],
)
def test_an_improper_posterior_is_an_error(text, columns, message):
    with pytest.raises(Error, match=message):
        inferred(text, columns)


def test_the_hint_says_whether_a_flat_prior_is_the_default():
    for prior, words in (("", "of the default flat prior"), ("prior b ~ Flat()", r"of Flat\(\)")):
        with pytest.raises(Error, match=words):
            inferred(f"input x\ny ~ Bernoulli(logistic(b·x))\n{prior}", {"x": X, "y": 1 * (X > 0)})


@pytest.mark.parametrize("more", ["", "ordered m", "ordered m\nprior m ~ Flat()"])
def test_a_low_endless_tail_is_always_noted(more):
    text = f"hidden K : 1..2\nK ~ Cat(p)\ny ~ N(m[K], 1)\n{more}"
    assert "endless tail" in inferred(text, {"y": np.append(Y - 8, Y + 8)}, 100)[2].notes[-1]


def test_a_curved_ridge_with_proper_priors_goes_to_the_chains():
    def density(b, c):
        return normal(b, 1) + normal(c, 1) + over_rows(lambda x, y: normal(y, b * c * x, 2), X, Y)

    *_, draws = inferred("input x\ny ~ N(b·c·x, 4)\nprior b ~ N(1, 1)\nprior c ~ N(1, 1)", {"x": X, "y": Y}, 500)
    assert draws.chains
    assert_matches(draws, on_grid(density, b=np.arange(-4, 6, 0.05), c=np.arange(-4, 6, 0.05)))


@pytest.mark.parametrize("method", ["Hamiltonian Monte Carlo"], indirect=True)
def test_chains_in_separate_modes_are_not_trusted(method):
    text = "hidden K : 1..2\nK ~ Cat([0.5, 0.5])\ny ~ N(m[K], 1)\nprior m ~ N([0, 1], 64)"
    *_, draws = inferred(text, {"y": np.append(Y - 8, Y + 8)}, 200)
    assert "R-hat" in draws.problems[0] and "separate modes" in draws.problems[0] and draws.log_evidence is None
