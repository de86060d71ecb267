"""Fisher scoring: its derivatives held to the inference engine's likelihood, and its maxima to a dense Gaussian's."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, zscore
from sklearn.decomposition import FactorAnalysis

from bndsl_compiler.exact.learning.initialise.random_values import random_values
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.scoring.choice import likelihood_for_scoring
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.learning.fitting import declared, fitted, mixed_columns, program_of, rows_of

FACTOR = "hidden F : real[2]; F ~ N(0, 1); Y ~ N(m + W·F, S); y ~ N(w·F, v)"
SLOPES = "hidden U : real[2]; U ~ N(0, S); y[t] ~ N(a + b·t + U.1 + t·U.2, v)"


def likelihood_of(text, missing=0.25):
    """A model's likelihood on 24 weighted rows with gaps, which are three sequences if it is dynamic."""
    program, rng = program_of(declared(text)), np.random.default_rng(0)
    network = program.network
    columns = {name: column for name, column in mixed_columns(24).items() if name in network.variables}
    for name in columns.keys() & network.nodes.keys():
        columns[name] = np.where(
            np.random.default_rng(ord(name)).random(columns[name].shape) < missing, np.nan, columns[name]
        )
    rows = rows_of(columns, np.repeat([1.0, 2.5, 0.5], [9, 2, 13]), [0, 9, 11, 24] if network.dynamic else None)
    values = random_values(network, program.parameters, (), rng)
    maximiser = Maximiser(network, program.parameters)
    return network, values, rows, likelihood_for_scoring(maximiser, program.parameters, LocalRows(rows))


@pytest.mark.usefixtures("both_modes")
@pytest.mark.parametrize(
    "text",
    [
        pytest.param(f"{FACTOR}; diag S", id="factors"),
        pytest.param("Y ~ N(m[Q] + w·x, dt·S[R]); y ~ N(k·Y + Y.1·z, sd = s[Q]); tied s", id="missing-parents"),
        pytest.param("hidden h; h ~ N(c, 2); y | Q = 1 ~ N(w·h, v); y | otherwise ~ N(h - w·x, 3·v)", id="cases"),
        pytest.param("hidden h, g; h ~ N(0, v); g ~ N(a·h, 0); Y ~ N(w·g, S); spherical S; u ~ N(g, v)", id="chain"),
        pytest.param("hidden h; h ~ N(0, 1); Y ~ N(w·h, [[1, 2], [2, 4]]); w = [?, 0.1]", id="fixed-singular-noise"),
        pytest.param(SLOPES, id="random-slopes"),
        pytest.param(
            "hidden e; e[t] ~ N(0, v); y[1] ~ N(0, 9); y[t] ~ N(c + e[t] + a·e[t-1] + b·y[t-1], 0)", id="arma"
        ),
        pytest.param(
            "hidden s; s[1..3] ~ N(m, 9); s[t] ~ N(-sum(s[t-3..t-1]), dt[t]·q); "
            "y[t] ~ N(s[t] + a[Q[t]] + b[R[t]], v[R[t]])",
            id="season",
        ),
        pytest.param("Y[1] ~ N(0, S); Y[t] ~ N(A·Y[t-1] + w·x[t-1], S)", id="vector-autoregression"),
    ],
)
def test_the_score_is_the_derivative_of_the_engines_likelihood(text):
    network, values, rows, (coordinates, score_of) = likelihood_of(text)
    values = coordinates.values(numbers := coordinates.numbers_of(values), values)

    def loglik(move):
        moved = coordinates.moved(numbers, coordinates.position(numbers) + move)
        return LocalRows(rows).loglik(network, coordinates.values(moved, values))

    score = score_of(numbers)
    assert score.loglik == pytest.approx(loglik(0), rel=1e-10)
    for move in 1e-6 * np.random.default_rng(1).normal(size=(2, coordinates.count)):
        assert score.gradient @ move == pytest.approx((loglik(move) - loglik(-move)) / 2, rel=1e-5)


def test_the_static_information_is_the_variance_of_the_score():
    program, rng = program_of(declared(f"{FACTOR}; diag S")), np.random.default_rng(0)
    values, maximiser = (
        random_values(program.network, program.parameters, (), rng),
        Maximiser(program.network, program.parameters),
    )
    loadings = np.vstack([values["W"], values["w"]])
    cov_sqrt = np.linalg.cholesky(loadings @ loadings.T + np.diag([*values["S"].diagonal(), values["v"]]))
    # The score is quadratic in a row, so three Gauss-Hermite points on each axis give its variance exactly.
    points, weights = np.polynomial.hermite_e.hermegauss(3)
    expected = 0
    for index in map(list, np.ndindex(3, 3, 3)):
        row = (np.append(values["m"], 0) + cov_sqrt @ points[index])[:, None]
        coordinates, score_of = likelihood_for_scoring(
            maximiser, values, LocalRows(rows_of({"Y": row[:2], "y": row[2]}))
        )
        score = score_of(coordinates.numbers_of(values))
        expected += np.prod(weights[index] / weights.sum()) * np.outer(score.gradient, score.gradient)
    assert_allclose(score.information(), expected, atol=1e-10)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("hidden K : 1..2; K ~ Cat(p); y ~ N(m[K], v)", id="hidden-state"),
        pytest.param("y ~ N(m, v); u ~ N(y, s); prior m ~ N(0, 1)", id="prior"),
        pytest.param("Y ~ N(m, S); S = [[1, ?], [?, 1]]", id="patterned-covariance"),
        pytest.param("hidden h; h[1] ~ N(0, 1); h[t] ~ N(w·h[1], 1); y[t] ~ N(h[t], v)", id="fixed-step"),
    ],
)
def test_other_models_are_left_to_em(text):
    assert likelihood_of(text)[-1] is None


@pytest.mark.parametrize("prior", ["", "; prior a ~ N(0, 1e12)"], ids=["scoring", "em"])
@pytest.mark.parametrize("seed", range(3))
def test_random_slopes_reach_a_singular_maximum_whose_correlation_has_either_sign(seed, prior):
    rng, design = np.random.default_rng(seed), np.column_stack([np.ones(6), np.arange(1, 7)])
    y = rng.normal(size=(12, 1)) * (design @ [-0.3, 0.7]) + 0.8 * rng.normal(size=(12, 6))

    def loss(p):
        loadings = design @ [[p[2], 0], [p[3], p[4]]]
        return -multivariate_normal.logpdf(y, design @ p[:2], loadings @ loadings.T + p[5] ** 2 * np.eye(6)).sum()

    fit = fitted(SLOPES + prior, {"y": y.ravel()}, bounds=np.arange(0, 73, 6))
    assert fit.converged
    assert fit.loglik == pytest.approx(-minimize(loss, [0, 0, -0.3, 0.7, 0.1, 0.8]).fun, abs=1e-5)


@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-6, 0), (1e4, 1e3)])
def test_a_variance_whose_best_value_is_zero_takes_few_steps(unit, level):
    y = unit * (level + np.diff(np.random.default_rng(0).normal(size=101)))
    fit = fitted("hidden x; x[1] ~ N(m, 0); x[t] ~ N(x[t-1], q); y[t] ~ N(x[t], r)", {"y": y})
    assert fit.iterations < 15
    assert fit.parameters["m"] == pytest.approx(y.mean(), abs=1e-6 * y.std())
    assert fit.parameters["r"] / y.var() == pytest.approx(1)
    assert 0 < fit.parameters["q"] < 1e-9 * y.var()


def test_a_first_variance_too_vague_for_scoring_gives_the_same_fit():
    y = 1e-3 * (np.random.default_rng(0).normal(size=(2, 60)) * [[0.5], [1]])
    text, columns = "hidden x; x[1] ~ N(0, {}); x[t] ~ N(x[t-1], q); y[t] ~ N(x[t], r)", {"y": y[0].cumsum() + y[1]}
    usual, *vague = (fitted(text.format(variance), columns) for variance in (1, 1e6, 1e12))
    for fit, variance in zip(vague, (1e6, 1e12), strict=True):
        assert_allclose([fit.parameters[name] for name in "qr"], [usual.parameters[name] for name in "qr"], rtol=2e-3)
        assert fit.loglik == pytest.approx(usual.loglik - np.log(variance) / 2, abs=1e-4)


def test_parents_that_are_nearly_or_exactly_collinear():
    columns = {name: mixed_columns(60)[name] for name in "xy"}
    text, bounds = "input x; hidden h; h ~ N(0, s); y[t] ~ N(a + b·x[t] + h, v)", np.arange(0, 61, 5)
    near, far = (fitted(text, columns | {"x": columns["x"] + shift}, bounds=bounds) for shift in (0, 1e8))
    assert far.loglik == pytest.approx(near.loglik, abs=1e-5)
    with pytest.raises(Error, match="collinear"):
        fitted(text, columns | {"x": np.full(60, 2.0)}, bounds=bounds)


@pytest.mark.parametrize(("name", "factors"), [("randhie", 2), ("anes96", 4)])
def test_a_heywood_case_among_several_maxima(name, factors):
    points = zscore(getattr(sm.datasets, name).load_pandas().data.to_numpy(float)[:3000])
    text = f"hidden F : real[{factors}]; Y : real[{points.shape[1]}]; F ~ N(0, 1); Y ~ N(m + W·F, S); diag S"
    fit, peer = fitted(text, {"Y": points.T}), FactorAnalysis(factors, random_state=0).fit(points)
    assert fit.method == "Fisher scoring"
    assert fit.loglik >= peer.loglike_[-1]
