"""The likelihood of many sets at once against one at a time, and leave-one-out against leaving one out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.groups.api import grouped_loglik
from bndsl_compiler.exact.learning.api import LocalRows
from bndsl_compiler.exact.posterior.api import leave_one_out, pointwise_logliks
from bndsl_compiler.exact.posterior.choice import Choice
from bndsl_compiler.exact.posterior.search import density_of
from tests.inferring import inferred

_rng = np.random.default_rng(0)
G, H, K = np.arange(48) // 6, np.arange(48) % 4, np.arange(48) // 24
X, U = _rng.normal(size=48), _rng.normal(size=(3, 8))
Y = 1 + U[0, G] + (1 + U[1, G]) * X + U[2, H] + _rng.normal(size=48)
COLUMNS = {"g": G, "h": H, "k": K, "x": X, "y": Y, "z": np.exp(Y / 3), "hit": 1 * (Y > 1), "n": 1 + H % 3}
COLUMNS |= {"c": np.array(["a", "b"])[K], "gap": np.where(H == 2, np.nan, X + Y)}
EFFECT, SECOND = "group g\nhidden u\nu[g] ~ N(0, sd = s)\n", "group h\nhidden w\nw[h] ~ N(0, r)\n"
GROUPED = {
    "slopes": "group g\ninput x\nhidden u : real[2]\nu[g] ~ N(0, S)\ny ~ N(a + u[g].1 + (b + u[g].2)·x, v)",
    "crossed": EFFECT + SECOND + "input x\ny ~ N(a + b·x + u[g] + w[h], v)",
    "nested": EFFECT + "group k\nhidden w\nw[k] ~ N(0, 1)\ny ~ N(a + u[g] + w[k], v)",
    "by a state": "group g\ninput c[g], x\nhidden u\nu[g] ~ N(m[c[g]], r[c[g]])\ny ~ N(u[g], v[c[g]]·(1 + x^2))",
    "log normal": EFFECT + "z ~ LogNormal(a + u[g], var = v)",
    "a loading": "group g\nhidden u\nu[g] ~ N(0, 1)\ny ~ N(a + b·u[g], v)",
    "a link": EFFECT + "hit ~ Bernoulli(logistic(a + u[g]))",
    "classes": "group g\nhidden q : 1..2\nq[g] ~ Cat(p)\ny ~ N(m[q[g]], v)\nprior m ~ N(0, 4)",
}
MODELS = GROUPED | {
    "a crossed link": EFFECT + SECOND + "hit ~ Bernoulli(logistic(a + u[g] + w[h]))",
    "a regression": "input x, c\nhit ~ Bernoulli(logistic(a[c] + b·x + d·y + e·z))\ninput y, z\nprior d ~ N(0, 1)\n"
    "prior e ~ N(0, 1)",
    "a factor": "input x\ny ~ N(a·exp(b·x), v)",
    "gaps": "x ~ N(m, r)\ngap ~ N(b·x, q)\ny ~ N(a + d·gap, v)",
    "a chain": "hidden Z : 1..2\nZ[1] ~ Cat([0.5, 0.5])\nZ[t] ~ Cat(A[Z[t-1]])\ny[t] ~ N(m[Z[t]], 2)\n"
    "prior m ~ N(0, 4)",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_gives_what_each_set_does_alone(name):
    network, rows, draws = inferred(MODELS[name], COLUMNS, 100, weight=None if name == "a chain" else "n")
    sets = [draws.at(place) for place in draws.resampled(5)]
    likelihood = Choice(network, LocalRows(rows), draws.point).likelihood({})
    found = likelihood({name: np.stack([values[name] for values in sets]) for name in sets[0]})
    alone = [
        grouped_loglik(network, v, rows).loglik if rows.levels else LocalRows(rows).loglik(network, v) for v in sets
    ]
    assert likelihood.width > 1
    assert_allclose(found, alone, atol=2e-3 if draws.approximate else 1e-8)


@pytest.mark.parametrize("name", ["slopes", "by a state", "log normal", "a loading", "a link"])
def test_each_row_is_scored_given_the_others(name):
    network, rows, draws = inferred(GROUPED[name], COLUMNS, 100)
    unit, logs, _ = pointwise_logliks(network, draws, rows, places := draws.resampled(3))
    whole = grouped_loglik(network, values := draws.at(places[1]), rows).loglik
    rest = [grouped_loglik(network, values, rows.take(np.delete(np.arange(48), row))).loglik for row in (0, 20)]
    assert unit == "row"
    assert_allclose(logs[1, [0, 20]], whole - np.array(rest), atol=1e-4)


def test_classes_are_left_out_by_level_and_a_chain_by_sequence():
    network, rows, draws = inferred(GROUPED["classes"], COLUMNS, 100)
    assert leave_one_out(network, draws, rows).unit == "level of g"
    network, rows, draws = inferred(MODELS["a chain"], COLUMNS, 100, by="g")
    assert leave_one_out(network, draws, rows).pointwise.shape == (8,)
    network, rows, draws = inferred(MODELS["a chain"], COLUMNS, 100)
    assert "one series" in leave_one_out(network, draws, rows)


def test_leave_one_out_is_near_the_exact_answer():
    text = "input x\ny ~ N(a + b·x, 4)\nprior a ~ N(0, 4)\nprior b ~ N(0, 4)"
    network, rows, draws = inferred(text, COLUMNS)
    precision = np.linalg.inv(4 + 4 * np.outer(X, X) + 4 * np.eye(48))
    exact = (np.log(precision.diagonal() / (2 * np.pi)) - (precision @ Y) ** 2 / precision.diagonal()) / 2
    found = leave_one_out(network, draws, rows)
    assert_allclose(found.pointwise, exact, atol=0.06)
    assert found.se == pytest.approx(exact.std() * 48**0.5, rel=0.03)


def test_a_row_that_adds_nothing_is_not_a_unit():
    y = 5 + Y[:12]
    network, rows, draws = inferred("input y[1]\ny[t] ~ N(a + b·y[t-1], 4)", {"y": y}, 200)
    series = leave_one_out(network, draws, rows)
    assert series.numbers.tolist() == list(range(1, 12))
    assert series.se == pytest.approx(series.pointwise.std() * 11**0.5) and (series.pointwise < -1).all()
    network, rows, draws = inferred("y ~ N(m, 4)", {"y": [1, np.nan, 2, 3], "n": [1, 1, 0, 2]}, 200, weight="n")
    _, logs, numbers = pointwise_logliks(network, draws, rows, draws.resampled(3))
    assert logs.shape == (3, 2) and rows.columns["y"][0, numbers].tolist() == [1, 3]


def test_integrated_coefficients_give_the_same_evidence_as_sampled_ones():
    text = GROUPED["crossed"] + "\nprior a ~ {}\nprior b ~ {}"
    normal, nearly = (inferred(text.format(p, p), COLUMNS)[2] for p in ("N(1, 4)", "StudentT(1e6, 1, scale = 2)"))
    assert normal.log_evidence == pytest.approx(nearly.log_evidence, abs=0.06)
    assert_allclose(normal.summaries["a"], nearly.summaries["a"], atol=0.25)


def test_the_gradient_from_an_e_step_equals_differences():
    text = "hidden Q : 1..2\nQ ~ Cat(p)\nhit ~ Bernoulli(q[Q])\nx ~ N(m[Q], sd = s)\ngap ~ N(a + b·x, v[Q])"
    network, rows, draws = inferred(text + "\nprior m ~ N(0, 1)\nprior q ~ Beta(2, 2)", COLUMNS, 100)
    density = density_of(network, Choice(network, LocalRows(rows), draws.point), draws.priors)
    points = np.array([density.space.point(draws.at(place)) for place in (0, 1)])
    by_differences = density.gradient(points, basis := 0.1 * np.tri(points.shape[1]))
    density.width = 1
    density.use_slopes(points[0], basis)
    assert density.sloped
    for ours, theirs in zip(density.gradient(points, basis), by_differences, strict=True):
        assert_allclose(ours, theirs, atol=1e-3)
