"""Factor analysis by its profile likelihood, held to EM, to the inference engine and to scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import zscore
from sklearn import datasets
from sklearn.decomposition import FactorAnalysis

from bndsl_compiler.exact.learning.em.objective import Objective
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.learning.fitting import fitted, program_of, rows_of

PLAIN = "hidden F : real[{}]; Y : real[{}]; F ~ N(0, 1); Y ~ N(m + W·F, S); diag S"
HEAD = "hidden F : real[2]; Y : real[6]; input x; "
WEIGHTS = np.resize([1.0, 2.5, 0.0, 0.5], 120)


def simulated(rows=120, size=7):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    points = rng.normal(size=(size, 3)) @ [*rng.normal(size=(2, rows)), 0.2 * x] + rng.normal(size=(size, rows))
    return {"Y": points[:-1], "y": points[-1], "x": x}


@pytest.mark.parametrize(
    ("text", "profiled"),
    [
        ("F ~ N(0, 1); Y ~ N(m + W·F, S); diag S", True),
        ("F ~ N(0, 1); Y ~ N(W·F, S); spherical S", True),
        ("F ~ N(0, diag([4, 0.25])); Y ~ N(W·F + b·x + m, S); diag S; y ~ N(c + w·F + d·x, sd = s)", True),
        ("F ~ N(0, 1); Y ~ N(W·F + b·x, S); diag S", True),
        ("F ~ N(0, 1); Y ~ N(m + W·F, S); diag S; y ~ N(w·F, v)", False),
        ("F ~ N(0, 1); Y ~ N(m + W·F, S); diag S; y ~ N(c + w·F, v); w = [?, 1]", False),
        ("F ~ N(0, 1); Y ~ N(m + W·F, S); diag S; y ~ N(c + w·F, 1)", False),
        ("F ~ N(1, 1); Y ~ N(W·F, S); diag S", False),
        ("F ~ N(0, 1); Y ~ N(m + 2·W·F, S); diag S", False),
    ],
)
def test_the_profile_has_the_maximum_of_em(text, profiled):
    program = program_of(HEAD + text)
    network, supplied = program.network, program.parameters
    columns = {name: column for name, column in simulated().items() if name in network.variables}
    source = LocalRows(rows_of(columns, WEIGHTS))
    assert bool(Objective(Maximiser(network, supplied), supplied, source).factors) == profiled
    if profiled:
        fit, em = (fitted(HEAD + text + prior, columns, weights=WEIGHTS) for prior in ("", "; prior W ~ N(0, 1e12)"))
        assert (fit.method, em.method) == ("Fisher scoring", "EM")
        assert fit.loglik == pytest.approx(em.loglik, abs=1e-4)
        assert fit.loglik == pytest.approx(source.loglik(network, fit.parameters), rel=1e-11)
        assert (fit.parameters["W"][0] > 0).all()


@pytest.mark.parametrize(("name", "factors"), [("diabetes", 1), ("breast_cancer", 1), ("breast_cancer", 4)])
def test_a_fit_among_several_maxima_is_as_high_as_scikit_learns_in_any_units(name, factors):
    points = getattr(datasets, f"load_{name}")().data
    text = PLAIN.format(factors, points.shape[1])
    raw, scaled = (fitted(text, {"Y": values.T}) for values in (points, zscore(points)))
    assert scaled.loglik >= FactorAnalysis(factors, random_state=0).fit(zscore(points)).loglike_[-1]
    assert raw.loglik == pytest.approx(scaled.loglik - len(points) * np.log(points.std(axis=0)).sum(), abs=1e-4)


def test_more_columns_than_rows():
    points = simulated(30, 81)["Y"]
    fit, peer = fitted(PLAIN.format(2, 80), {"Y": points}), FactorAnalysis(2, tol=1e-10, svd_method="lapack")
    assert_allclose(fit.parameters["S"].diagonal(), peer.fit(points.T).noise_variance_, rtol=1e-4)


def test_more_factors_than_the_columns_identify_fit_the_covariance_exactly():
    points = simulated()["Y"][:4]
    values = fitted(PLAIN.format(3, 4), {"Y": points}).parameters
    assert_allclose(values["W"] @ values["W"].T + values["S"], np.cov(points, bias=True), atol=1e-4)


@pytest.mark.parametrize("weight", [0, 2], ids=["constant", "repeated"])
def test_a_column_with_no_variance_of_its_own_is_an_error(weight):
    points = simulated()["Y"]
    points[1] = 3 + weight * points[0]
    with pytest.raises(Error, match="`S"):
        fitted(PLAIN.format(2, 6), {"Y": points})
