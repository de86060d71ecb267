"""NumPyro decides what lies on a point mass as the exact engine does, and samples no evidence that is too far out."""

import jax
import numpy as np
import pytest

from bndsl_compiler.exact.dynamic.series import series_logliks
from bndsl_compiler.exact.kernels.gaussian import _ON_POINT_MASS
from bndsl_compiler.exact.static.batch import row_logliks
from bndsl_compiler.sampling import gaussians
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.queries.importance import ImportanceSampler
from bndsl_compiler.sampling.queries.metropolis import runs
from bndsl_compiler.sampling.queries.problem import prepare_query
from bndsl_compiler.sampling.queries.proposal import Proposal
from bndsl_compiler.sampling.unchecked import Unchecked
from tests.compiler.exact.dynamic.support import model, table
from tests.compiler.exact.static.helpers import question


def test_the_tolerance_is_the_same():
    assert gaussians.TOLERANCE == _ON_POINT_MASS


@pytest.mark.parametrize("size", [1, 2])
def test_each_row_is_judged_by_its_own_terms(size):
    domain = "real[2]" if size == 2 else "real"
    network, parameters = model(
        f"input a, b, c : {domain}; Y : {domain}; Q ~ Bernoulli(0.5); Y ~ N(a + b - c, v[Q]); v = [0, 1]"
    )
    cells = {"a": [0.1, 1, 1e9], "b": [0.2, 0, 0], "c": [0.3, 0, 0], "Y": [0, 1.00005, 1e9]}
    rows = table(**{name: np.tile(np.array(column, float)[:, None], size) for name, column in cells.items()})
    expected = 3 * np.log(0.5) - size * (np.log(2 * np.pi) + 0.00005**2) / 2
    assert row_logliks(network, parameters, rows).sum() == pytest.approx(expected)
    with jax.enable_x64():
        assert Likelihood(network, parameters, rows).loglik(parameters) == pytest.approx(expected)


def test_a_long_move_leaves_the_next_point_mass_in_place():
    network, parameters = model(
        "hidden Z : 1..2; hidden X; Z[t] ~ Cat([0.5, 0.5]); X[1] ~ N(0, 1e12); X[t] ~ N(X[t-1], [0, 1e12][Z[t]]);"
        "Y[t] ~ N(X[t], 0)"
    )
    rows = table(Y=[1e6, 0.1, 0.1])
    with jax.enable_x64():
        found = Likelihood(network, parameters, rows).loglik(parameters)
    assert found == pytest.approx(series_logliks(network, parameters, rows)[0].sum())


def test_the_sampler_refuses_evidence_that_rounding_would_decide():
    problem = prepare_query(*model("Q ~ Bernoulli(0.5); x ~ N([0, 1][Q], 1)"), question(["Q"], {"x": [1e17]}))
    with pytest.raises(Unchecked, match="precision"):
        next(runs(ImportanceSampler(problem, Proposal()), np.random.default_rng(0)))
