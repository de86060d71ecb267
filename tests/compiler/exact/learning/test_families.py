"""Learning every likelihood family, held to SciPy's densities and to statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, ndtr
from statsmodels.miscmodels.ordinal_model import OrderedModel

import bndsl
from bndsl_compiler.exact.learning.api import identify, learn, random_values
from bndsl_compiler.exact.learning.em.gradient import coefficient_gradients, gradient, transforms_of
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.learning import fitting
from tests.compiler.exact.learning.fitting import program_of, rows_of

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
        "N(m[g], exp(a + b·x)) censored if cut = yes",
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


def as_rows(text, data):
    y = data["y"] * (1 if "\ny : " in text else 1.0)
    return rows_of({"x": data["x"], "n": data["n"] * 1.0, "g": data["g"], "cut": data["cut"] * 1, "y": y})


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


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("probit", lambda d, x: sm.Probit(d["y"], x).fit(disp=0)),
        ("binomial", lambda d, x: sm.GLM(np.c_[d["y"], d["n"] - d["y"]], x, sm.families.Binomial()).fit(tol=1e-12)),
        ("gamma", lambda d, x: sm.GLM(d["y"], x, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-12)),
        ("ordinal", lambda d, x: OrderedModel(d["y"], x[:, 1:], distr="logit").fit(method="newton", disp=0)),
    ],
)
def test_coefficients_match_statsmodels(name, peer):
    text, data = simulated(name, 300)
    values = bndsl.loads(text).learn(table(data)).model.parameters
    ours = [*([values["a"]] if "a" in values else []), values["b"], values["c"][1]]
    assert_allclose(ours, peer(data, np.c_[np.ones(300), data["x"], data["g"]]).params[: len(ours)], rtol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_e_step_gives_the_gradient_of_a_mixture(name):
    """The group is hidden, and a Gaussian child tells it in part."""
    (text, data), truth = simulated(name, 60), FAMILIES[name][1]
    program = program_of(text.replace("input g", "hidden g") + "g ~ Cat([0.4, 0.6])\nz ~ N([0, 2][g], 1)")
    z = 2 * data["g"] + np.random.default_rng(1).normal(size=60)
    columns = {key: data[key] * 1.0 for key in "xn"} | {"z": z, "cut": data["cut"] * 1}
    rows = rows_of(columns | {"y": data["y"] * (1 if "\ny : " in text else 1.0)}, data["w"] * 1.0)
    values = {**program.parameters, **arrays(truth)}

    def loglik(own):
        parts = (
            logs(name, own, data | {"g": np.full(60, g)}) + np.log(share) + stats.norm.logpdf(z, 2 * g)
            for g, share in enumerate([0.4, 0.6])
        )
        return data["w"] @ np.logaddexp(*parts)

    maximiser = Maximiser(program.network, values)
    statistics, transforms = LocalRows(rows).expectation(program.network)(values), transforms_of(maximiser, values)
    problem = maximiser.problem(statistics)
    found = gradient(maximiser, transforms, problem, values, coefficient_gradients(maximiser, problem, values))
    assert statistics.objective == pytest.approx(loglik(values), rel=1e-10)
    for key, transform in transforms.items():
        move = 1e-5 * np.random.default_rng(2).normal(size=transform.shape)
        up, down = (loglik(values | {key: transform.moved(values[key], sign * move)}) for sign in (1, -1))
        assert (found[key][0] * move).sum() == pytest.approx((up - down) / 2, rel=1e-5)


@pytest.mark.parametrize("name", ["probit", "negative binomial", "ordinal", "symmetric beta", "tobit"])
def test_the_information_is_the_derivative_of_the_gradient(name):
    text, data = simulated(name, 60)
    program, rows = program_of(text), as_rows(text, data)
    values = {**program.parameters, **arrays(FAMILIES[name][1])}
    maximiser = Maximiser(program.network, values)
    problem, unknowns = maximiser.problem(LocalRows(rows).complete(program.network)), maximiser.unknowns
    up, down = (
        np.array([coefficient_gradients(maximiser, problem, unknowns.moved(values, step))[0] for step in steps])
        for steps in (1e-5 * np.eye(unknowns.count), -1e-5 * np.eye(unknowns.count))
    )
    assert_allclose(maximiser.information(problem, values), (down - up) / 2e-5, rtol=1e-5, atol=1e-6)


MIXTURE = "hidden K : 1..3; K ~ Cat(p); y ~ {}"
CHAIN = "hidden K : 1..2; K[1] ~ Cat([0.5, 0.5]); K[t] ~ Cat(A[K[t-1]]); y[t] ~ {}"


@pytest.mark.parametrize(
    "text",
    [
        MIXTURE.format("Binomial(20, q[K])"),
        MIXTURE.format("StudentT(df, m[K], scale = s[K])"),
        MIXTURE.format("LogNormal(m[K], sd = s[K])"),
        MIXTURE.format("Beta(a[K], b[K])"),
        CHAIN.format("NegBinomial(mean = m[K[t]], shape = k[K[t]])"),
        CHAIN.format("Gamma(shape = k[K[t]], rate = r[K[t]])"),
        CHAIN.format("Exponential(mean = m[K[t]])"),
        "c[t] ~ Bernoulli(0.2); " + CHAIN.format("Weibull(shape = k, scale = s[K[t]]) censored if c[t] = 1"),
        "hidden K : 1..2; K ~ Cat(p); x ~ N(0, 1); y ~ Binomial(10, Phi(a[K] + b[K]·x))",
        "hidden K : 1..2; K ~ Cat(p); x ~ N(0, 1); y : 1..4; y ~ Ordinal(b[K]·x, cuts[K]); z ~ N(m[K], v)",
        "hidden K : 1..2; K ~ Cat(p); y | K = 1 ~ Gamma(shape = k, mean = mu); y | K = 2 ~ N(m, v)",
        "hidden u; u ~ N(m, v); y ~ Poisson(exp(u))",
        "hidden u; u ~ N(0, 1); " + "; ".join(f"y{i} ~ Bernoulli(logistic(a{i} + b{i}·u))" for i in range(4)),
        "y[1] ~ N(0, 1); y[t] ~ StudentT(df, c + phi·y[t-1], scale = s)",
        "y ~ Uniform(low, high); x ~ N(0, 1); hidden K : 1..2; K ~ Cat(p); z ~ N(m[K], v)",
    ],
)
def test_the_starts_lead_as_high_as_the_truth_does(text):
    network, truth, rows = fitting.simulated(text)
    fresh, informed = (learn(network, start, rows, LearnOptions(), 0) for start in (program_of(text).parameters, truth))
    assert fresh.converged
    assert fresh.loglik > informed.loglik - 1e-3 > LocalRows(rows).loglik(network, truth)


def test_a_mixture_whose_draws_round_to_the_end_of_the_support_is_identified():
    program = program_of(MIXTURE.format("Beta(a[K], b[K]); p = [0.3, 0.3, 0.4]; a = [0.02, 5, 9]; b = [0.02, 9, 2]"))
    assert identify(program.network, program.parameters, rows_of({"y": NOISE})).count == 8


def test_random_values_keep_derived_ones_valid_and_cuts_in_order():
    program = program_of(
        "r := a - 3·b; y ~ Poisson(r); w ~ Bernoulli(a·b); z : 1..5; z ~ Ordinal(c·y, cuts); cuts = [?, 4, ?, ?]"
    )
    for seed in range(10):
        values = random_values(program.network, program.parameters, (), np.random.default_rng(seed))
        assert values["a"] >= 3 * values["b"]
        assert 0 <= values["a"] * values["b"] <= 1
        assert (np.diff(values["cuts"]) > 0).all()
        assert not any(np.isnan(value).any() for value in values.values())


def test_parameters_shared_with_other_families_and_priors_are_at_the_mode():
    text = """
    input x, n
    y ~ LogNormal(m, var = v)
    z ~ N(a + m·x, v)
    s ~ Binomial(4, p/n)
    b ~ Bernoulli(p)
    prior v ~ InvGamma(3, 2)
    prior p ~ Beta(5, 2)
    prior m ~ N(0, 0.1)
    """
    rng = np.random.default_rng(0)
    x, n, y, z = rng.normal(size=40), rng.integers(1, 4, 40), rng.lognormal(1, 1, 40), rng.normal(1, 2, 40)
    s, b = rng.binomial(4, 0.3 / n), rng.binomial(1, 0.5, 40)

    def objective(own):
        a, m, v, p = (own[name] for name in "amvp")
        rows = stats.lognorm.logpdf(y, v**0.5, scale=np.exp(m)) + stats.norm.logpdf(z, a + m * x, v**0.5)
        rows += stats.binom.logpmf(s, 4, p / n) + stats.bernoulli.logpmf(b, p)
        return rows.sum() + stats.invgamma.logpdf(v, 3, scale=2) + stats.beta.logpdf(p, 5, 2) - m**2 / 0.2

    fit = bndsl.loads(text).learn({"x": x, "n": n, "y": y, "z": z, "s": s, "b": b})
    assert_is_maximum(objective, fitted(fit, "amvp"))


def test_a_start_from_part_of_many_rows_leads_to_the_maximum():
    text, data = simulated("weibull", 12_000)
    fit = bndsl.loads(text.replace(" + c[g]", "")).learn(table(data))
    assert_is_maximum(lambda own: logs("weibull", own | {"c": np.zeros(2)}, data).sum(), fitted(fit, "abk"))


RNG = np.random.default_rng(3)
X, G, NOISE = RNG.normal(size=200), RNG.integers(2, size=200), RNG.random(200)
EVEN = RNG.binomial(10, 0.5, 200)  # less spread than any negative binomial
HIDDEN = "hidden K : 1..2; K ~ Cat(p); "


def learned(text, y):
    data = table({"x": X, "n": 1 + G, "g": G, "cut": G == 1, "y": y})
    return bndsl.loads(INPUTS + text.replace("; ", "\n")).learn(data)


@pytest.mark.parametrize(
    ("text", "y", "limit", "words"),
    [
        ("y ~ NegBinomial(mean = exp(a + b·x), shape = k)", EVEN, "y ~ Poisson(exp(a + b·x))", "a Poisson distri"),
        ("y ~ StudentT(df, a + c[g], scale = s)", NOISE, "y ~ N(a + c[g], v)", "`df` grows without bound"),
        ("y ~ NegBinomial(mean = m[g], shape = 1e7)", G * EVEN, "y ~ Poisson(m[g])", "`m[u]` at the end of its range"),
        (
            HIDDEN + "y | K = 1 ~ Poisson(0); y | K = 2 ~ Poisson(r)",
            EVEN + 1,
            "y ~ Poisson(r)",
            "`K = 1` a probability",
        ),
        (HIDDEN + "y ~ StudentT(df, m[K], scale = s)", 9 * G + NOISE, HIDDEN + "y ~ N(m[K], v)", "a Gaussian distri"),
    ],
)
def test_a_limit_is_reached_and_noted(text, y, limit, words):
    fit = learned(text, y)
    assert fit.converged
    assert fit.loglik == pytest.approx(learned(limit, y).loglik, abs=1e-4)
    assert words in " ".join(fit.notes)


def test_a_start_ignores_the_rows_that_a_component_cannot_have():
    y = np.where(G, EVEN // 3, 4 * EVEN)
    values = learned(HIDDEN + "y | K = 1 ~ Binomial(3, q); y | K = 2 ~ Poisson(r)", y).model.parameters
    assert_allclose([values["q"], values["r"]], [y[G == 1].mean() / 3, y[G == 0].mean()], rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "conjugate"),
    [
        ("y ~ Binomial(10, p[g])", True),
        ("y ~ N(a + b·x, v); product := a·b", True),
        ("y ~ N(a + exp(k)·x, v)", False),
        ("y ~ N(m[g], v); ordered m", False),
        ("r := exp(a); y ~ Poisson(r)", False),
        ("y ~ N(m, tau2 + n)", False),
        ("y ~ Poisson(r) censored if cut = yes", False),
        ("y ~ Uniform(0, high)", False),
    ],
)
def test_only_a_conjugate_model_has_a_closed_form_posterior(text, conjugate):
    program = program_of(INPUTS + text)
    rows = rows_of({"x": EVEN + X, "n": 1.0 + G, "g": G, "cut": G, "y": 1.0 * EVEN})
    fit = learn(program.network, program.parameters, rows, LearnOptions(), 0)
    assert (conjugate_posterior(program.network, rows, fit) is not None) == conjugate


def test_closed_forms_reach_the_ends_of_their_ranges():
    assert_allclose(learned("y ~ Binomial(5, p[g])", 5 * G).model.parameters["p"], [0, 1])
    values = learned("y ~ Uniform(low[g], n·high)", X).model.parameters
    assert_allclose([*values["low"], values["high"]], [X[G == 0].min(), X[G == 1].min(), (X / (1 + G)).max()])
    fit = learned("y ~ Uniform(-a, a)", X)
    assert fit.loglik == pytest.approx(-200 * np.log(2 * np.abs(X).max()))


@pytest.mark.parametrize(
    ("text", "y", "words"),
    [
        ("y ~ Bernoulli(Phi(a + b·x))", 1 * (X > 0), "are separated"),
        ("y ~ Binomial(5, logistic(a + b·x))", 5 * (X > 0), "are separated"),
        ("y : 0..2; y ~ Ordinal(b·x, cuts)", 2 * G, "no row of `y` is `1`"),
        ("y : 0..2; y ~ Ordinal(b·x, cuts); prior cuts ~ N(0, 100)", 2 * G, "no row of `y` is `1`"),
        ("y : 0..2; y ~ Ordinal(b·x, cuts[g])", EVEN % (2 + G), "is `2`, so `cuts[u]`"),
        ("y : 0..2; y ~ Ordinal(b·x, cuts)", 1 * (X > 0) + (X > 1), "are separated"),
        ("y ~ Weibull(shape = k, scale = s) censored if cut = yes", np.where(G, NOISE, np.nan), "reversed"),
        ("y ~ NegBinomial(mean = exp(a[g]), shape = k)", G * EVEN**2, "0 in every row"),
        ("y ~ NegBinomial(mean = m, shape = exp(c))", EVEN, "a Poisson distribution fits better"),
        ("y ~ Weibull(shape = k, scale = exp(a + c[g])) censored if cut = yes", NOISE, "censored in every row"),
        ("y ~ Gamma(shape = k[g], mean = m[g])", np.where(G, 2, NOISE), "`k[v]` collapsed"),
        ("y ~ LogNormal(m[g], var = v[g])", np.where(G, 2, NOISE), "InvGamma"),
        ("y ~ StudentT(df, a, scale = s)", np.where(X > -1, 3, X), "`s` collapsed"),
        ("y ~ Exponential(mean = m[g])", G * NOISE, "`m[u]` collapsed"),
        (HIDDEN + "y ~ Weibull(shape = k[K], scale = s[K])", 1 + G, "collapsed"),
        ("y ~ Gamma(shape = k, mean = exp(a + b·n + c[g]))", NOISE, "collinear"),
        ("y ~ Poisson(exp(a + 1000·x))", G, "a link that overflows"),
        ("y ~ LogNormal(m, var = v); regularize v, weight = 0.1", NOISE, "only for linear Gaussians"),
        ("y ~ Uniform(a + b·x, 10)", X, "within a sum"),
        ("y ~ Uniform(a, b)", 0 * X, "no width"),
        (HIDDEN + "y ~ Uniform(a[K], b[K])", X, "`K` is hidden"),
    ],
)
def test_a_likelihood_with_no_regular_maximum_says_why(text, y, words):
    with pytest.raises(Error) as failure:
        learned(text, y)
    assert words in " ".join(f"{own.message} {own.hint}" for own in failure.value.diagnostics)
