"""Counts, held to SciPy, statsmodels, hmmlearn and enumeration."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from hmmlearn.hmm import PoissonHMM
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bndsl
from bndsl_compiler.exact.analysis.api import hidden_confounders

MIXTURE = "K : {a, b}\nK ~ Cat([0.3, 0.7])\nY ~ Poisson(r[K])\nr = [2, 9]\n"
CHAIN = "hidden Z : 1..2\nZ[1] ~ Cat(pi)\nZ[t] ~ Cat(A[Z[t-1]])\ny[t] ~ Poisson(r[Z[t]])\n"
VALUES = "pi = [0.4, 0.6]\nA = [[0.9, 0.1], [0.3, 0.7]]\nr = [1.5, 6]\n"
START, TRANSITIONS, RATES = np.array([0.4, 0.6]), np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([1.5, 6])
REGRESSION = "input x, years\ninput g : {u, v}\ny ~ Poisson(years·exp(a + b·x + c[g]))\n"


def regression_data(rows=200, exposure=1.0):
    rng = np.random.default_rng(0)
    x, years, g = rng.normal(50, 10, rows), rng.uniform(0.5, 3, rows), rng.integers(2, size=rows)
    y = rng.poisson(years * np.exp(-1 + 0.04 * x + 0.5 * g)).astype(float)
    return {"x": x, "years": exposure * years, "g": np.array(["u", "v"])[g], "y": y}


def test_a_target_is_a_mixture_of_poissons():
    answer = bndsl.loads(MIXTURE).query(["Y", "Y > 4", "Y >= 4", "Y < 4.5", "Y <= -1", "Y > 150"])
    counts = np.arange(400)
    pmf = stats.poisson.pmf(counts[:, None], [2, 9]) @ [0.3, 0.7]
    found, levels = answer["Y"], np.array([1e-9, 0.05, 0.3, 0.5, 0.999999])
    assert_allclose([found.mean, found.cov], [pmf @ counts, pmf @ counts**2 - (pmf @ counts) ** 2])
    assert_allclose(found.pdf([-1, 0, 2.5, 7]), [0, pmf[0], 0, pmf[7]])
    assert_allclose(found.cdf([-0.5, 0, 3.9, np.inf]), [0, pmf[0], pmf[:4].sum(), 1])
    assert found.quantile(levels).tolist() == np.searchsorted(pmf.cumsum(), levels).tolist()
    tails = [answer[label].prob for label in ("Y > 4", "Y >= 4", "Y < 4.5", "Y <= -1", "Y > 150")]
    assert_allclose(tails, [pmf[5:].sum(), pmf[4:].sum(), pmf[:5].sum(), 0, pmf[151:].sum()], rtol=1e-10)
    assert found.to_dict()["mixture"][0] == {"weight": pytest.approx(0.7), "mean": 9, "cov": 9, "family": "Poisson"}


def test_an_observed_count_is_evidence_and_a_parent():
    model = bndsl.loads(MIXTURE + "X ~ N(1 + [0.5, 0.2][K]·Y, 4)\nW ~ Poisson(exp(0.1·Y + 0.2·X))")
    answer = model.query(["K", "W", "Y"], {"Y": 5, "X": 2.5})
    joint = [0.3, 0.7] * stats.poisson.pmf(5, [2, 9]) * stats.norm.pdf(2.5, [3.5, 2], 2)
    assert_allclose(list(answer["K"].probs.values()), joint / joint.sum())
    assert_allclose([answer["W"].mean, answer["Y"].mean, answer["Y"].cov], [np.e, 5, 0])
    assert answer.log_evidence == pytest.approx(np.log(joint.sum()))
    assert model.query("K", do={"Y": 5})["K"].probs["a"] == pytest.approx(0.3)


@pytest.mark.parametrize("exposure", [1.0, 1e6, 1e-6])
def test_a_regression_with_weights_and_missing_counts_matches_statsmodels(exposure):
    data = regression_data(exposure=exposure)
    data["y"][::7], data["n"] = np.nan, 1.0 + np.arange(200) % 3
    kept, fit = ~np.isnan(data["y"]), bndsl.loads(REGRESSION).learn(data, weight="n")
    design = np.column_stack([np.ones(200), data["x"], data["g"] == "v"])
    options = {"exposure": data["years"][kept], "freq_weights": data["n"][kept]}
    peer = sm.GLM(data["y"][kept], design[kept], sm.families.Poisson(), **options).fit(tol=1e-12)
    values = fit.model.parameters
    assert_allclose([values["a"], values["b"], values["c"][1]], peer.params, rtol=1e-8)
    assert fit.loglik == pytest.approx(peer.llf) == fit.model.score(data, weight="n").loglik
    assert_allclose(fit.model.predict(data, "y")["y.mean"], data["years"] * np.exp(design @ peer.params))


def test_rates_have_a_closed_form_even_at_zero():
    data = {"g": list("uuvvww"), "years": [1, 2, 3, 0, 1, 1], "y": [3, 4, 6, 0, 0, 0]}
    model = "input years\ninput g : {u, v, w, z}\ny ~ Poisson(2·years·r[g])\n"
    fit = bndsl.loads(model).learn(data)
    assert_allclose(fit.model.parameters["r"], [7 / 6, 1, 0, 13 / 16])  # an unseen group gets the pooled rate
    assert fit.iterations == 0
    assert fit.loglik == pytest.approx(stats.poisson.logpmf([3, 4, 6], [7 / 3, 14 / 3, 6]).sum())
    assert_allclose(bndsl.loads(model + "tied r").learn(data).model.parameters["r"], 13 / 16)


def test_em_reaches_the_maximum_of_a_mixture_and_orders_its_states():
    rng = np.random.default_rng(1)
    y = rng.poisson(np.where(rng.random(300) < 0.4, 8, 2)).astype(float)
    z = np.where(np.arange(300) % 5, 1 + 0.5 * y + rng.normal(size=300), np.nan)
    y[::10] = np.nan
    model = bndsl.loads("hidden K : 1..2\nK ~ Cat(pi)\ny ~ Poisson(r[K])\nz ~ N(a + b·y, v)")
    fit, seen, both = model.learn({"y": y, "z": z}), y[~np.isnan(y)], ~np.isnan(z)

    def loss(point):
        return -np.log(stats.poisson.pmf(seen[:, None], point[1:]) @ [point[0], 1 - point[0]]).sum()

    peer = optimize.minimize(loss, [0.5, 2, 8], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-10})
    line = sm.OLS(z[both], sm.add_constant(y[both])).fit()
    assert_allclose([fit.model.parameters["pi"][0], *fit.model.parameters["r"]], peer.x, rtol=1e-3)
    assert fit.loglik == pytest.approx(line.llf - peer.fun, abs=1e-4)


def test_baum_welch_matches_hmmlearn():
    model = bndsl.loads(CHAIN + VALUES)
    y = model.sample(1, length=300, seed=0)["y"].to_numpy()
    peer = PoissonHMM(2, n_iter=5, tol=-np.inf, init_params="")
    peer.startprob_, peer.transmat_, peer.lambdas_ = START, TRANSITIONS, RATES[:, None]
    counts = y.astype(int)[:, None]
    assert model.score({"y": y}).loglik == pytest.approx(peer.score(counts))
    assert_allclose(model.smooth({"y": y}, "Z")["Z"].probs["2"], peer.predict_proba(counts)[:, 1], atol=1e-10)
    values = model.learn({"y": y}, iterations=5, tolerance=0).model.parameters
    assert_allclose(values["r"], peer.fit(counts).lambdas_[:, 0])
    assert_allclose(values["A"], peer.transmat_)
    assert_allclose(bndsl.loads(CHAIN).learn({"y": y}).model.parameters["r"], RATES, rtol=0.2)


@pytest.mark.parametrize("level", [False, True], ids=["hmm", "switching"])
def test_a_missing_or_future_count_matches_enumeration(level):
    text = CHAIN + VALUES + "hidden X\nX[1] ~ N(0, 1)\nX[t] ~ N(X[t-1], [1, 3][Z[t]])\nw[t] ~ N(X[t], 1)" * level
    y, w = np.array([0, np.nan, 7, 4, np.nan]), np.array([0.3, 1, -2, 0.5, np.nan])
    model, data = bndsl.loads(text), {"y": y[:4], "w": w[:4]} if level else {"y": y[:4]}
    paths = np.array(list(product(range(2), repeat=5)))

    def enumerated(step, known):
        probs = START[paths[:, 0]] * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(axis=1)
        probs *= np.nanprod(stats.poisson.pmf(y[:known], RATES[paths[:, :known]]), axis=1)
        for number, path in enumerate(paths if level else ()):
            variances = np.cumsum([1, *(1 + 2 * path[1:known])])
            cov = np.minimum.outer(variances, variances) + np.eye(known)
            probs[number] *= stats.multivariate_normal(cov=cov).pdf(w[:known])
        probs, rates = probs / probs.sum(), RATES[paths[:, step]]
        return probs @ rates, probs @ (rates + rates**2) - (probs @ rates) ** 2, probs @ stats.poisson.sf(3, rates)

    targets = ["y", "y > 3"]
    for answer, row, expected in (
        (model.filter(data, targets), 1, enumerated(1, 2)),
        (model.smooth(data, targets), 1, enumerated(1, 4)),
        (model.smooth(data, targets), 2, (7, 0, 1)),
        (model.forecast(data, targets, horizon=1), 0, enumerated(4, 4)),
    ):
        assert_allclose([answer["y"].mean[row], answer["y"].cov[row], answer["y > 3"].prob[row]], expected)


@pytest.mark.parametrize("rate", [0, 0.2, 30, 1e9])
def test_samples_follow_the_distribution(rate):
    y = bndsl.loads(f"y ~ Poisson({rate})").sample(4000, seed=0)["y"].to_numpy()
    assert (y == np.floor(y)).all()
    assert abs((np.sort(y)[:, None] <= y[:50]).mean(axis=0) - stats.poisson.cdf(y[:50], rate)).max() < 0.03


def test_an_autoregression_is_recovered_from_its_own_samples():
    text = "y[1] ~ Poisson(2)\ny[t] ~ Poisson(exp(a + b·y[t-1]))\n"
    model = bndsl.loads(text + "a = 1.2\nb = -0.15")
    values = bndsl.loads(text).learn(model.sample(1, length=3000, seed=2)).model.parameters
    assert_allclose([values["a"], values["b"]], [1.2, -0.15], atol=0.06)
    assert model.sample(3, length=4, do={"y[2]": 40}, seed=0)["y"].to_list()[1::4] == [40] * 3


@pytest.mark.parametrize(
    ("text", "table", "words"),
    [
        ("input x\ny ~ Poisson(a + b·x)", "", "exp(a + b·x)"),
        ("X ~ N(0, 1)\ny ~ Poisson(X)", "", "exp("),
        ("y ~ Poisson(-2)", "", "negative"),
        ("y ~ Poisson(r)\nr = -1", "", "negative"),
        ("y : real[2]\ny ~ Poisson(2)", "", "vector"),
        ("y : {a, b}\ny ~ Poisson(2)", "", "discrete"),
        ("K ~ Bernoulli(0.5)\ny | K = 0 ~ N(0, 1)\ny | K = 1 ~ Poisson(2)", "", "all counts, or all continuous"),
        (MIXTURE + "query K | Y = 2.5", "", "`Y = 2.5` is impossible"),
        ("y ~ Poisson(0)\nK ~ Bernoulli(0.5)\nquery K | y = 1", "", "`y = 1` cannot happen"),
        ("y ~ Poisson(r)\nlearn", "y\n1\n-3\n", "d.csv:3"),
        ("input x\ny ~ Poisson(r·x)\nlearn", "x,y\n1,2\n-1,0\n", "rate is negative"),
        ("input x\ny ~ Poisson(r·x)\nlearn", "x,y\n1,2\n0,4\n", "d.csv:3"),
        ("input g : {u, v}\ny ~ Poisson(exp(a[g]))\nlearn", "g,y\nu,2\nv,0\nv,0\n", "0 in every row"),
        ("input x\ny ~ Poisson(exp(b·x))\nb = 1\nquery y | x = 1000", "", "overflows"),
        (MIXTURE + "rank Y for K", "", "`rank` has no entropy"),
    ],
)
def test_what_cannot_be_answered_says_why(command, text, table, words):
    Path("d.csv").write_text(table)
    Path("m.bn").write_text('data "d.csv"\n' * bool(table) + text)
    assert words in command("run", "m.bn", "--engine", "exact", status=1)


def test_a_parameter_may_multiply_the_link():
    table = {"x": [0, 0, 1, 1], "y": [1, 3, 5, 7]}
    found = bndsl.loads("input x\ny ~ Poisson(r·exp(b·x))").learn(table).model.parameters
    assert_allclose([found["r"], found["b"]], [2, np.log(3)], rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "table"),
    [
        pytest.param("y ~ Poisson(2)\nz ~ N(y, 1)", {"y": [None], "z": [3]}, id="missing"),
        pytest.param("hidden y\ny ~ Poisson(2)\nz ~ N(y, 1)", {"z": [3]}, id="hidden"),
    ],
)
def test_an_unobserved_count_is_summed_out_of_its_child(text, table):
    counts = np.arange(60)
    assert_allclose(
        bndsl.loads(text).score(table).loglik, np.log(stats.poisson(2).pmf(counts) @ stats.norm.pdf(3 - counts))
    )


@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        pytest.param("hidden x\nx ~ N(0, 1)\ny ~ Poisson(exp(x))", 1e-6, id="static"),
        pytest.param("hidden x\nx[t] ~ N(0, 1)\ny[t] ~ Poisson(exp(x[t]))", 0.02, id="series"),
    ],
)
def test_an_unobserved_gaussian_is_integrated_out_of_a_count(text, tolerance):
    expected = sum(
        np.log(stats.norm.expect(lambda x, y=y: stats.poisson.pmf(y, np.exp(x)), lb=-9, ub=9)) for y in (1, 2)
    )
    assert bndsl.loads(text).score({"y": [1, 2]}).loglik == pytest.approx(expected, abs=tolerance)


def test_a_forecast_sums_over_the_counts_before_it():
    model = bndsl.loads("y[1] ~ Poisson(2)\ny[t] ~ Poisson(exp(0.1·y[t-1]))")
    first = np.exp(0.1)
    found = model.forecast({"y": [1]}, "y", horizon=2)["y"].mean
    assert_allclose(found, [first, np.exp(first * np.expm1(0.1))], atol=0.005)


def test_the_utility_of_a_count_with_a_random_rate_is_a_lognormal_mean():
    model = bndsl.loads("decision D : {a, b}\nx ~ N([1, 2][D], 1)\ny ~ Poisson(exp(x))\nutility U = y")
    assert_allclose(model.solve().expected_utility, np.exp(2.5), rtol=1e-6)


def test_a_comparison_of_a_count_is_exact(command):
    Path("m.bn").write_text(MIXTURE + "B := Y > 0\nquery B")
    assert json.loads(command("run", "m.bn", "--engine", "exact", "--json"))["steps"][0]["exact"]
    assert_allclose(bndsl.load("m.bn").query("B").exact.marginals["B"][0], np.exp([-2, -9]) @ [0.3, 0.7])


@pytest.mark.parametrize("step", ["query X", "query K | X = 2", "joint K, Y"])
def test_a_missing_count_is_never_taken_for_a_gaussian(command, step):
    Path("m.bn").write_text(f"{MIXTURE}X ~ N(Y, 1)\n{step}")
    assert json.loads(command("run", "m.bn", "--engine", "exact", "--json"))["steps"][0]["exact"] is None


def test_a_fitted_file_reads_back_and_other_formats_refuse(command):
    fit = bndsl.loads(REGRESSION + "w ~ Poisson(r[g]·(1 + years))").learn(regression_data() | {"w": np.arange(200) % 4})
    fit.model.save("fitted.bn")
    assert all(np.array_equal(bndsl.load("fitted.bn").parameters[name], fit.model.parameters[name]) for name in "abcr")
    assert "Poisson(years·exp(a + b·x + c[g]))" in str(fit)
    Path("m.bn").write_text(MIXTURE + "query Y")
    assert "Poisson variables" in command("convert", "m.bn", "m.xdsl", status=1)
    assert "mixture of 2" in command("run", "m.bn", "--engine", "exact", "--report", "m.html")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(MIXTURE + "X ~ N(0.5·Y, 4)\nquery Y, Y > 4\nquery K, X | Y = 5", id="queries"),
        pytest.param(
            "hidden K : {a, b}\nK ~ Cat(p)\nx ~ N(0, 1)\ny | K = a ~ Poisson(0)\ny | K = b ~ Poisson(exp(c + d·x))\n"
            "w ~ Poisson(r)\np = [0.3, 0.7]\nc = 1\nd = 0.5\nr = 3\nsimulate 300\nlearn",
            id="zero-inflated",
        ),
        pytest.param(f"{CHAIN}{VALUES}simulate 1, length = 60\nsmooth Z\nforecast y, y > 3, horizon = 2", id="series"),
    ],
)
def test_numpyro_agrees(command, text):
    Path("m.bn").write_text(text)
    steps = json.loads(command("run", "m.bn", "--engine", "both", "--json"))["steps"]
    assert {step["verdict"] for step in steps if step["step"] != "simulate"} == {"agree"}


def test_the_numpyro_module_samples_counts_and_fills_in_missing_ones():
    import jax
    from numpyro.infer import Predictive

    model = bndsl.loads(CHAIN + VALUES).to_numpyro()
    y = np.asarray(Predictive(model, num_samples=2000)(jax.random.key(0), steps=2)["y"])
    assert y[:, 0].mean() == pytest.approx(START @ RATES, abs=0.25)
    y = Predictive(bndsl.loads(MIXTURE).to_numpyro(), num_samples=2000)(jax.random.key(0), {"Y": [3, np.nan]})["Y"]
    assert_allclose(np.asarray(y).mean(axis=0), [3, 6.9], atol=0.3)


def test_the_sampler_answers_what_is_not_exact(command):
    Path("m.bn").write_text("X ~ N(1, 1)\nY ~ Poisson(exp(0.5·X))\nW ~ N(X + Y, 4)\nquery X | Y = 4\nquery Y | W = 7")
    first, second = json.loads(command("run", "m.bn", "--engine", "both", "--json"))["steps"]
    x, y = np.linspace(-6, 8, 1001)[:, None], np.arange(60)
    joint = stats.norm.pdf(x, 1) * stats.poisson.pmf(y, np.exp(x / 2))
    given_w = (joint * stats.norm.pdf(7, x + y, 2)).sum(axis=0)
    assert first["mcmc"]["X"]["mean"] == pytest.approx(np.average(x[:, 0], weights=joint[:, 4]), abs=0.03)
    assert second["mcmc"]["Y"]["mean"] == pytest.approx(np.average(y, weights=given_w), abs=0.08)


GROUPS = {"g": list("uuuuvvvv"), "y": [1, 2, 3, 2, 0, 0, 0, 0]}


@pytest.mark.parametrize("sampled", [False, True], ids=["conjugate", "sampled"])
def test_a_rate_of_zero_has_a_gamma_posterior(sampled):
    text = "input g : {u, v, unseen}\ny ~ Poisson(1e6·r[g])\n" + "w ~ Poisson(exp(a))" * sampled
    model = bndsl.loads(text).learn(GROUPS | ({"w": [3] * 8} if sampled else {})).model
    for group, events in (("u", 8), ("v", 0)):
        interval = model.query("y", {"g": group}, interval=0.95).interval
        levels = stats.gamma.cdf([interval.lower["y"], interval.upper["y"]], events + 1, scale=1 / 4)
        assert_allclose(levels, [0.025, 0.975], atol=0.015)
        assert ("exact posterior" not in interval.bounds.method) == sampled


def test_the_gamma_posterior_agrees_with_nuts(command):
    Path("d.csv").write_text("g,y,w\nu,1,4\nu,3,0\nv,0,2\nv,0,1\n")
    Path("m.bn").write_text('input g : {u, v}\ny ~ Poisson(r[g])\nw ~ Poisson(s[g])\ntied s\ndata "d.csv"\nlearn')
    step = json.loads(command("run", "m.bn", "--engine", "both", "--json"))["steps"][-1]
    assert step["verdict"] == "agree"
    assert not step["posterior"]["unidentified"]
    for engine in ("exact", "mcmc"):
        assert_allclose(step["posterior"][engine]["r"]["mean"], [5 / 2, 1 / 2], rtol=0.1)
        assert_allclose(step["posterior"][engine]["s"]["mean"], [2, 2], rtol=0.1)


@pytest.mark.parametrize(("target", "exposure"), [("y", 1), ("y > 0", 1), ("y > 0", 1e5)])
def test_sensitivity_includes_a_rate_of_zero(target, exposure):
    model = bndsl.loads(f"input g : {{u, v}}\ny ~ Poisson({exposure}·r[g])").learn(GROUPS).model
    assert model.sensitivity(target, evidence={"g": "v"})["r[v]"] == pytest.approx(exposure, rel=1e-5)


def test_the_effect_of_a_count_starts_from_a_whole_number():
    effect = bndsl.loads("K ~ Poisson(2.7)\nY ~ N(1 + 2·K, 1)").effect("K", "Y > 8")
    assert effect["+1"] == pytest.approx(stats.norm.sf(8, 9) - stats.norm.sf(8, 7))
    assert "starts from 3, the whole number nearest its mean" in str(effect)


def test_the_band_of_a_forecast_stops_at_zero():
    forecast = bndsl.loads(CHAIN + VALUES).forecast({"y": [0, 1, 0]}, "y", horizon=3)
    assert (forecast["y"].mean < 2 * forecast["y"].sd).all()
    for plotted in (forecast, forecast["y"]):
        assert plotted.plot().axes[0].collections[0].get_paths()[0].vertices[:, 1].min() == 0


def test_samples_of_a_count_are_integers(command):
    Path("m.bn").write_text(MIXTURE)
    command("sample", "m.bn", "-n", "5", "-o", "d.csv")
    assert "." not in Path("d.csv").read_text()
    assert bndsl.load("m.bn").sample(5)["Y"].dtype.is_integer()


@pytest.mark.parametrize(
    ("line", "column", "expected"),
    [
        ("K ~ Poisson(exp(X))", "K.mean", np.exp([1, 0.5, 3])),
        ("K : {a, b}\nK ~ Cat(softmax([0, 1]·X))", "K=b", 1 / (1 + np.exp([-1, 0, -3]))),
    ],
)
def test_predict_integrates_the_rows_that_lack_a_continuous_parent(line, column, expected):
    model = bndsl.loads(f"X ~ N(0, 1)\n{line}")
    with pytest.warns(UserWarning, match="by adaptive quadrature"):
        table = model.predict({"X": [1, None, 3]}, "K")
    assert_allclose(table[column], expected)
    assert not any(table["problem"])
    assert list(table["approximate"]) == [None, "adaptive quadrature", None]


@pytest.mark.parametrize(
    ("text", "table", "words"),
    [
        (MIXTURE + "query Y = 0", "", "`Y <= 0`"),
        (
            "input x\ninput g : {u, v}\ny ~ Poisson(exp(a[g] + b·x))\nprior b ~ N(0, 100)\nlearn",
            "g,x,y\nu,1,2\nu,2,5\nu,3,4\nv,1,0\nv,4,0\n",
            "so `a` would grow without bound",
        ),
        ("K ~ Poisson(2)\nY ~ N(K, 1)\nsensitivity K | Y = 1", "", "cannot be inferred exactly from an observed child"),
        ("K ~ Poisson(2)\nY ~ N(K, 1)\nsensitivity Y", "", "nor summed out of a queried one"),
        (MIXTURE + "map Y", "", "`Y` is a count"),
        ("input x\ny ~ Poisson(r·x)\nlearn", "x,y\n1,2\n0,4\n", "a rate of 0"),
        ("input x\ny ~ Poisson(2·x)\nscore", "x,y\n1,2\n0,4\n", "a rate of 0"),
        ("input x\ny[t] ~ Poisson(r·x[t])\nlearn", "x,y\n1,2\n0,4\n", "a rate of 0"),
    ],
)
def test_a_message_names_the_cause_and_the_fix(command, text, table, words):
    Path("d.csv").write_text(table)
    Path("m.bn").write_text('data "d.csv"\n' * bool(table) + text)
    assert words in " ".join(command("run", "m.bn", "--engine", "exact", status=1).split())


def test_only_a_hidden_variable_on_a_back_door_path_is_a_confounder():
    model = bndsl.loads(CHAIN + VALUES).learn({"y": [0, 1, 7, 8, 2, 0, 9, 6]}, iterations=3).model
    assert model.effect("Z[1]", "y[2]").confounders == []
    lines = "hidden A, U, M, H\nA ~ N(0, 1)\nH ~ N(0, 1)\nU ~ N(A, 1)\nX ~ N(U, 1)\nM ~ N(X, 1)\nY ~ N(U + M + H, 1)"
    assert hidden_confounders(bndsl.loads(lines).network, "X", ["Y"]) == ["U"]
