"""From no values at all, the defaults reach a maximum as high as the one next to the truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from bndsl_compiler.exact.learning.em.gradient import coefficient_gradients, gradient, transforms_of
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.exact.static.batch import Expectation
from bndsl_compiler.ir.steps import LearnOptions
from tests.compiler.exact.learning.fitting import fitted, program_of, simulated

CHAIN = "hidden Z : 1..3; Z[1] ~ Cat(p); Z[t] ~ Cat(A[Z[t-1]])"


@pytest.mark.parametrize(
    ("text", "sequences"),
    [
        pytest.param("hidden K : 1..6; X : real[2]; K ~ Cat(p); X ~ N(m[K], S[K])", 1, id="six-clusters"),
        pytest.param(
            "A ~ Bernoulli(0.5); B ~ Bernoulli(0.5); C ~ NoisyOr(p if A = 1, q if B = 1, r)", 1, id="noisy-or"
        ),
        pytest.param(f"{CHAIN}; y[t] ~ N(m[Z[t]], v[Z[t]])", 4, id="hidden-markov"),
        pytest.param("hidden x; x[1] ~ N(0, 9); x[t] ~ N(c + w·x[t-1], q); y[t] ~ N(x[t], r)", 2, id="state-space"),
        pytest.param("hidden u; u ~ N(0, s); y[t] ~ N(a + u, v)", 40, id="random-effect"),
        pytest.param("hidden K : 1..2; K ~ Cat(p); y[1] ~ N(0, 1); y[t] ~ N(w[K]·y[t-1], v)", 40, id="kinds-of-series"),
    ],
)
def test_the_defaults_do_as_well_as_a_start_at_the_truth(text, sequences):
    network, truth, rows = simulated(text, sequences)
    rng = np.random.default_rng(0)
    fit = learn(network, program_of(text).parameters, rows, LearnOptions(), rng)
    assert fit.converged
    assert fit.loglik > learn(network, truth, rows, LearnOptions(), rng).loglik - 1e-5


def test_a_variance_whose_maximum_is_zero_is_reached():
    """Differences that go together cannot come from noise on top of a random walk."""
    y = np.convolve(np.random.default_rng(0).normal(size=101), [1, 0.6], "valid").cumsum()
    fit = fitted("hidden x; x[1] ~ N(0, 100); x[t] ~ N(x[t-1], q); y[t] ~ N(x[t], r); q = 1; r = 1", {"y": y})
    assert fit.converged
    assert fit.iterations < 100
    assert_allclose([fit.parameters["q"], fit.parameters["r"]], [np.mean(np.diff(y) ** 2), 0], atol=1e-5)


def test_a_moving_average_whose_node_has_no_noise():
    y = np.convolve(np.random.default_rng(0).normal(size=41), [1, 0.5], "valid")
    text = "hidden e; e[t] ~ N(0, v); y[1] ~ N(0, 1); y[t] ~ N(e[t] + w·e[t-1], 0); v = 2; w = 0.1"

    def loss(p):
        return -multivariate_normal.logpdf(y[1:], cov=p[0] * toeplitz([1 + p[1] ** 2, p[1], *[0] * 37]))

    fit = fitted(text, {"y": y})
    best = minimize(loss, [1, 0.3], method="Nelder-Mead", options={"xatol": 1e-6})
    assert_allclose([fit.parameters["v"], fit.parameters["w"]], best.x, rtol=1e-3)


def test_the_gradient_equals_finite_differences():
    text = """hidden K : 1..3; X, Y, U : real[2]; x ~ N(0, sd = s); K ~ Cat(softmax(g + V·x)); C : 1..3
    X ~ N(m[K] + w[K]·x, S[K]); tied w, S; prior m ~ N(1, 2); regularize S, weight = 0.1, entropic = true
    Y ~ N(W·X, 2·E[K]); spherical E; prior E ~ InvGamma(2, 1); U ~ N(Y, P); P = [[1, ?], [?, ?]]
    B ~ Bernoulli(r[K]); prior r ~ Beta(2, 3); C ~ Cat(p); p = [?, 0.2, ?]; D : real[2]; D ~ N(U, G[K]); diag G"""
    network, values, rows = simulated(text)
    maximiser, e_step = Maximiser(network, values), Expectation(network, rows)
    transforms = transforms_of(maximiser, values)
    problem = maximiser.problem(e_step(values))
    found = gradient(maximiser, transforms, problem, values, coefficient_gradients(maximiser, problem, values))
    for name, transform in transforms.items():
        move = 1e-6 * found[name][0] / np.abs(found[name][0]).max()
        ends = [{**values, name: transform.moved(values[name], sign * move)} for sign in (1, -1)]
        above, below = (e_step(end).objective + log_prior(network, end) for end in ends)
        assert (above - below) / 2 == pytest.approx((found[name][0] * move).sum(), rel=1e-5), name
