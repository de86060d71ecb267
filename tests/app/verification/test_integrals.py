"""The verdict on answers that need an integral, held to SciPy's quadrature."""

import numpy as np
import polars as pl
import pytest
from scipy import integrate, optimize, special, stats

import bndsl
from bndsl.verification.learning.fit_analysis import FitAnalysis

TREATMENT = """
    bmi   ~ N(27, sd = 4)
    Scale ~ N(bmi, sd = 1)
    Obese := Scale > 30
    decision Treat : {no, yes}SEES
    ill ~ Bernoulli(logistic(-8 + 0.25·bmi + d[Treat]))
    utility U = price[Treat] + loss[ill]
    d     = [0, -1.5]
    price = [0, -20]
    loss  = [0, -100]
"""
INFORMED, BLIND = TREATMENT.replace("SEES", " | Obese"), TREATMENT.replace("SEES", "")
RISK = "x ~ N(1, 4)\ny ~ Bernoulli(logistic(x - 2))\n"


def integral(function, mean, sd):
    return integrate.quad(lambda x: function(x) * stats.norm.pdf(x, mean, sd), mean - 10 * sd, mean + 10 * sd)[0]


def worth(if_not, if_obese):
    def utility(bmi):
        options = np.array([0, -20]) - 100 * special.expit(-8 + 0.25 * bmi + np.array([0, -1.5]))
        return stats.norm.cdf(30 - bmi) * options[if_not] + stats.norm.sf(30 - bmi) * options[if_obese]

    return integral(utility, 27, 4)


def verdict(text, step, **entry):
    return bndsl.verify(bndsl.loads(text), {"steps": [{"step": step, **entry}]}).outcomes[0].verdict


@pytest.mark.parametrize("actions", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_strategy_has_its_integrated_value_and_only_the_best_is_optimal(actions):
    text, value, policy = INFORMED + "solve", worth(*actions), {"Treat": [("no", "yes")[a] for a in actions]}
    assert verdict(text, "solve", policy=policy, expected_utility=value, optimal=False).status == "agree"
    assert verdict(text, "solve", policy=policy, expected_utility=1.01 * value, optimal=False).status == "disagree"
    assert verdict(text, "solve", policy=policy, optimal=True).status == ("agree" if actions == (0, 1) else "disagree")


def test_a_constant_in_the_utility_hides_no_bad_policy():
    text = INFORMED.replace("U = ", "U = 1e6 + ") + "solve"
    assert verdict(text, "solve", policy={"Treat": ["no", "yes"]}, expected_utility=1e6 + worth(0, 1)).status == "agree"
    assert verdict(text, "solve", expected_utility=1e6 + worth(0, 1) + 0.51).status == "disagree"
    assert f"another is worth {1e6 + worth(0, 1):.7g}" in verdict(text, "solve", policy={"Treat": ["no", "no"]}).reason


def test_a_large_integrated_mean_leaves_a_close_choice_unchecked():
    text = (
        "x ~ N(1e6, 1)\ny ~ Bernoulli(logistic(x - 1e6))\ndecision D : {a, b}\nutility U = x + [[0, 1], [0, 2]][y, D]"
    )
    assert verdict(text + "\nsolve", "solve", policy={"D": "a"}).status != "agree"


def test_the_value_of_information_is_checked():
    text, value = BLIND + "rank Obese for utility", worth(0, 1) - max(worth(0, 0), worth(1, 1))
    assert verdict(text, "rank", exact={"Obese": value}).status == "agree"
    assert verdict(text, "rank", exact={"Obese": 1.1 * value}).status == "disagree"


@pytest.mark.parametrize(
    "text",
    [
        INFORMED + "solve",
        BLIND + "solve\nrank Obese for utility",
        "decision D : {a, b}\nx ~ N(m[D], 1)\nk ~ Poisson(exp(x))\nutility U = 3·x - k\nm = [0, 1]\nsolve",
        "T ~ Weibull(shape = 2, scale = 9)\nEarly := T < 3\ndecision D : {a, b} | Early\n"
        "utility U = u[D] + w[D]·T\nu = [0, 4]\nw = [1, 0]\nsolve",
    ],
    ids=["solve", "rank", "count", "lifetime"],
)
def test_right_decisions_agree(text):
    assert {outcome.verdict.status for outcome in bndsl.run(bndsl.loads(text)).outcomes} == {"agree"}


@pytest.mark.parametrize(("error", "status"), [(0, "agree"), (0.006, "disagree")])
def test_a_probability_is_checked_more_closely_than_the_chains_can(error, status):
    p = integral(lambda x: special.expit(x - 2), 1, 2) + error
    assert verdict(RISK + "query y", "query", exact={"y": {"probs": {"0": 1 - p, "1": p}}}).status == status


@pytest.mark.parametrize(("error", "status"), [(0, "agree"), (0.05, "disagree")])
def test_a_mean_is_checked_more_closely_than_the_chains_can(error, status):
    mean = integral(lambda x: x * special.expit(x - 2), 1, 2) / integral(lambda x: special.expit(x - 2), 1, 2)
    assert verdict(RISK + "query x | y = 1", "query", exact={"x": {"mean": mean + error}}).status == status


def test_a_link_inside_an_argument_is_checked_beside_gaussian_evidence():
    text = "x ~ N(0, 1)\nz ~ N(x, 1)\ny ~ Beta(mean = logistic(x), precision = 3)\nquery y | z = 1"
    assert verdict(text, "query", exact={"y": {"mean": integral(special.expit, 0.5, 0.5**0.5)}}).status == "agree"


FRAILTY = "hidden u\ninput x\nu ~ N(0, v)\nB ~ Bernoulli(logistic(a + b·x + u))\n"


def verdict_on(folder, columns, text, step, **entry):
    pl.DataFrame(columns).write_csv(folder / "rows.csv")
    return verdict(f'{text}data "{folder / "rows.csv"}"\n{step}', step, **entry)


def test_the_error_of_an_integral_at_a_huge_variance_is_no_gain(tmp_path):
    # No values beat those that give the observed share of successes.
    a = optimize.brentq(lambda a: integral(lambda u: special.expit(a + u), 0, 1) - 69 / 150, -1, 1)
    columns, loglik = {"B": [1] * 69 + [0] * 81}, -150 * stats.bernoulli.entropy(69 / 150)
    text = FRAILTY.replace("input x\n", "").replace(" + b·x", "")
    found = verdict_on(tmp_path, columns, text, "learn", parameters={"v": 1, "a": a}, loglik=loglik, iterations=7)
    assert found.status == "agree"


@pytest.mark.parametrize(("error", "status"), [(0, "agree"), (0.01, "disagree")])
def test_a_steep_link_gets_a_finer_grid(tmp_path, error, status):
    x, successes, trials = np.array([-1, 1]), np.array([15, 30]), 50
    columns = {"x": np.repeat(x, trials), "B": (np.arange(trials) < successes[:, None]).ravel() * 1}
    # The logistic noise is the narrow one, so integrating over it leaves a smooth integrand.
    p = np.array([stats.logistic.expect(lambda e, m=m: stats.norm.cdf(m + e, scale=45)) for m in -10 + 9 * x])
    loglik = successes @ np.log(p) + (trials - successes) @ np.log1p(-p)
    text = FRAILTY + "v = 2025\na = -10\nb = 9\n"
    found = verdict_on(tmp_path, columns, text, "score", loglik=loglik + error, approximate="adaptive quadrature")
    assert found.status == status


def test_the_error_of_an_integral_is_no_information(tmp_path):
    # At such a variance the link is a probit, whose scale no data can show.
    columns, text = {"x": np.linspace(-2, 2, 60), "B": np.arange(60) % 2}, FRAILTY + "v = 1e5\na = -70\nb = 60\n"
    assert verdict_on(tmp_path, columns, text, "score", free_parameters=2).status != "disagree"


def test_a_coefficient_on_its_way_to_infinity_may_be_counted(tmp_path):
    # In a cure model one class has no events, so its log rate runs off.
    times = np.random.default_rng(0).exponential(np.tile([1, 1e9], 30))
    columns = {"t": np.minimum(times, 8), "alive": 1 * (times > 8)}
    text = "input alive : 0..1\nhidden Z : 1..2\nZ ~ Cat(p)\nt ~ Exponential(rate = exp(a[Z])) censored if alive = 1\n"
    text += "p = [0.5, 0.5]\na = [0, -30]\n"
    assert verdict_on(tmp_path, columns, text, "score", free_parameters=3).status != "disagree"
    assert verdict_on(tmp_path, columns, text, "score", free_parameters=4).status == "disagree"


def test_the_standard_error_of_a_coefficient_on_its_way_to_infinity_is_unchecked(tmp_path):
    columns = {"G": [1] * 20 + [2] * 20, "y": [0, 1] * 10 + [0] * 20}
    text, entry = "input G : 1..2\ny ~ Bernoulli(logistic(a[G]))\n", {"parameters": {"a": [0, -19.4412345678]}}
    errors = 1 / np.sqrt(20 * stats.logistic.pdf(entry["parameters"]["a"]))
    found = verdict_on(tmp_path, columns, text, "learn", iterations=20, standard_errors={"a": list(errors)}, **entry)
    assert found.status != "disagree"


def test_a_cliff_beside_the_mode_hides_none_of_the_integral(tmp_path):
    # An item with a huge loading is a threshold, and the other item pushes the mode against it.
    text = "hidden u\nu ~ N(0, 1)\nA ~ Bernoulli(logistic(b·u))\nB ~ Bernoulli(logistic(3·u))\nb = 1e4\n"
    p = integrate.quad(lambda u: stats.norm.pdf(u) * special.expit(-3 * u), 0, 10)[0]
    columns, entry = {"A": [1, 0] * 5, "B": [0, 1] * 5}, {"approximate": "adaptive quadrature"}
    found = verdict_on(tmp_path, columns, text, "score", loglik=10 * np.log(p), **entry)
    assert found.status != "disagree"
    assert found.json["point"]["loglik"] == pytest.approx(10 * np.log(p), abs=0.05)
    assert verdict_on(tmp_path, columns, text, "score", loglik=10 * np.log(p) - 2, **entry).status == "disagree"


def test_a_saturated_item_of_a_latent_class_may_be_called_unidentified():
    text = "hidden Z : 1..2\nZ ~ Cat(p)\np = [0.5, 0.5]\n"
    text += "".join(f"y{k} ~ Bernoulli(logistic(a{k}[Z]))\na{k} = [-1, {1 if k else 25}]\n" for k in range(4))
    model = bndsl.loads(text)
    fit = model.learn(model.sample(200, seed=0).drop("Z", strict=False))
    values = {**fit.exact.parameters, "a0": np.array([-1.0, 25.0])}
    found = FitAnalysis.at_values(fit.model.network, fit.data, values).identified
    assert found.possibly_unidentified == {"a0"}
    assert (found.least, found.most) == (8, 9)
