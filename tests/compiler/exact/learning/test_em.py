import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.decomposition import FactorAnalysis
from sklearn.mixture import GaussianMixture

from bndsl_grammar.diagnostics import Error
from tests.compiler.exact.learning.fitting import fitted
from tests.oracles.em_step import em_step
from tests.oracles.random_networks import random_network, with_holes

SEEDS = st.integers(0, 10**6)
MIXTURE = "hidden K : 1..3; X : real[2]; K ~ Cat(pi); X ~ N(mu[K], S[K])"
SCALARS = "hidden K : 1..2; K ~ Cat(pi); x ~ N(mu[K], v[K])"
FACTORS = "hidden Z : real[2]; X : real[6]; Z ~ N(0, 1); X ~ N(m + W·Z, S)"


def blobs(count=300):
    rng = np.random.default_rng(1)
    states = rng.integers(3, size=count)
    return (np.array([[0, 0], [4, 1], [1, 5]])[states] + rng.normal(size=(count, 2)) * (0.6 + 0.3 * states[:, None])).T


def factored(count=400):
    rng = np.random.default_rng(2)
    return 5 + rng.normal(size=(6, 2)) @ rng.normal(size=(2, count)) + rng.normal(size=(6, count)) * 0.7


def incomplete_network(seed, count):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 2, 2, most_parents=1, cases=0)
    return network, with_holes(network.sample(rng, count), rng, 0.25), rng


def without_values(text):
    return "\n".join(line for line in text.splitlines() if " = " not in line)


@pytest.mark.filterwarnings("ignore:Best performing initialization")
@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_ten_steps_equal_scikit_learn(kind):
    means = [[1.0, 1.0], [2.0, 0.0], [0.0, 3.0]]
    precisions = {"full": [np.eye(2)] * 3, "tied": np.eye(2), "diag": np.ones((3, 2)), "spherical": np.ones(3)}[kind]
    start = {"weights_init": [0.2, 0.3, 0.5], "means_init": means, "precisions_init": precisions}
    peer = GaussianMixture(3, covariance_type=kind, reg_covar=0, tol=0, max_iter=10, **start).fit(blobs().T)
    text = f"{MIXTURE}; pi = [0.2, 0.3, 0.5]; mu = {means}; S = 1" + f"; {kind} S" * (kind != "full")
    fit = fitted(text, {"X": blobs()}, iterations=10, tolerance=0)
    covariances = fit.parameters["S"]
    ours = {"tied": covariances[1], "diag": covariances.diagonal(0, 1, 2), "spherical": covariances[:, 1, 1]}
    assert_allclose(ours.get(kind, covariances), peer.covariances_, rtol=1e-7)
    assert_allclose(fit.parameters["mu"], peer.means_, rtol=1e-7)
    assert_allclose(fit.parameters["pi"], peer.weights_, rtol=1e-7)
    assert fit.loglik == pytest.approx(300 * peer.score(blobs().T), rel=1e-10)
    assert (fit.iterations, len(fit.trace), fit.restarts, fit.converged) == (10, 10, 1, False)


def test_the_defaults_find_the_best_mixture():
    peer = GaussianMixture(3, reg_covar=0, tol=1e-12, max_iter=5000, n_init=3, random_state=0).fit(blobs().T)
    fit = fitted(MIXTURE, {"X": blobs()})
    assert fit.loglik == pytest.approx(300 * peer.score(blobs().T), abs=1e-6)
    assert fit.converged


def test_factor_analysis_reaches_scikit_learn():
    peer = FactorAnalysis(2, tol=1e-10, max_iter=10000, svd_method="lapack").fit(factored().T)
    assert fitted(f"{FACTORS}; diag S", {"X": factored()}).loglik == pytest.approx(peer.loglike_[-1], abs=1e-5)


def test_probabilistic_pca_reaches_its_closed_form():
    eigenvalues, vectors = np.linalg.eigh(np.cov(factored(), bias=True))
    noise = eigenvalues[:4].mean()
    values = fitted(f"{FACTORS}; spherical S", {"X": factored()}).parameters
    assert_allclose(values["S"], noise * np.eye(6), rtol=1e-5)
    assert_allclose(
        values["W"] @ values["W"].T, vectors[:, 4:] * (eigenvalues[4:] - noise) @ vectors[:, 4:].T, atol=1e-3
    )


def test_experts_that_cross_are_told_apart():
    rng = np.random.default_rng(3)
    x = rng.normal(size=300)
    y = np.where(rng.random(300) < 1 / (1 + np.exp(-x)), 2 * x, -x) + 0.2 * rng.normal(size=300)
    text = "input x; hidden K : 1..2; K ~ Cat(softmax(b + V·x)); y ~ N(a[K] + w[K]·x, v[K])"
    fit = fitted(text, {"x": x, "y": y})
    assert_allclose(sorted(fit.parameters["w"]), [-1, 2], atol=0.06)
    assert abs(fit.parameters["V"][1]) == pytest.approx(1, abs=0.4)


@settings(max_examples=12)
@given(SEEDS)
def test_one_step_equals_brute_force(seed):
    network, columns, rng = incomplete_network(seed, 150)
    weights = rng.uniform(0.5, 2, 150)
    loglik, expected = em_step(network, columns, weights)
    fit = fitted(network.text(), columns, weights, iterations=1, tolerance=0)
    assert fit.trace == pytest.approx([loglik], rel=1e-10)
    for name, value in expected.items():
        assert_allclose(fit.parameters[name], value, rtol=1e-7, atol=1e-9)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([0, 1e-10]))
def test_the_objective_never_falls(seed, tolerance):
    network, columns, _ = incomplete_network(seed, 150)
    del columns["Q0"]
    text = f"{network.text()}regularize v_X0, weight = 0.1, entropic = true; regularize v_X1, weight = 0.01"
    text += "; prior p_Q1 ~ Dirichlet(2); prior m_X1 ~ N(0, 4)"
    trace = np.array(fitted(text, columns, iterations=8, tolerance=tolerance).trace)
    assert (np.diff(trace) >= -1e-12 * np.abs(trace[1:])).all()
    assert trace[-1] > trace[0]


@settings(max_examples=6)
@given(SEEDS)
def test_units_rescale_the_fit_and_change_nothing_else(seed):
    network, columns, _ = incomplete_network(seed, 400)
    del columns["Q0"]
    text, units = without_values(network.text()), {"X0": 1e4, "X1": 1e-4}
    plain = fitted(text, columns, iterations=6, restarts=1)
    scaled = fitted(text, columns | {n: unit * columns[n] for n, unit in units.items()}, iterations=6, restarts=1)
    shift = sum(np.log(unit) * np.isfinite(columns[name]).sum() for name, unit in units.items())
    assert_allclose(np.array(scaled.trace) + shift, plain.trace, rtol=1e-8)
    for name, value in plain.parameters.items():
        kind, node, *parent = name.split("_")
        unit = units.get(node, 1) ** (1 + (kind == "v")) / (units[parent[0]] if parent else 1)
        assert_allclose(scaled.parameters[name] / unit, value, rtol=1e-5, atol=1e-7)


def test_acceleration_converges_where_plain_em_is_slow():
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(size=500) + 1.5 * (rng.random(500) < 0.3)}
    text = f"{SCALARS}; tied v; pi = [0.5, 0.5]; mu = [-1, 1]; v = 1"
    fast = fitted(text, columns)
    assert fast.converged
    assert fast.loglik > fitted(text, columns, iterations=2 * fast.iterations, tolerance=0).loglik + 1e-5
    assert not fitted(text, columns, iterations=3).converged


AWKWARD = {
    "repeated-rows": np.repeat(blobs(4), 25, axis=1),
    "constant-column": blobs(60) * [[1], [0]] + 0.1,
    "more-components-than-points": blobs(2),
    "one-row": blobs(1),
    "all-on-a-line": blobs(60)[[0, 0]] * [[1], [3]],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_collapse_is_an_error_that_regularize_fixes(name):
    with pytest.raises(Error, match="regularize S"):
        fitted(MIXTURE, {"X": AWKWARD[name]})
    fit = fitted(f"{MIXTURE}; regularize S, weight = 0.01", {"X": AWKWARD[name]}, iterations=30, restarts=2)
    assert np.isfinite([fit.loglik, *np.concatenate([value.ravel() for value in fit.parameters.values()])]).all()


def test_a_start_that_collapses_is_discarded():
    rng = np.random.default_rng(0)
    fit = fitted(SCALARS, {"x": np.concatenate([rng.normal(size=40), rng.normal(8, 1, 40), [25.0]])}, restarts=10)
    assert fit.parameters["v"].min() > 0.1
    assert any("discarded" in note for note in fit.notes)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"{SCALARS}; pi = [0.3, 0.7]; mu = 0; v = 1", "mu"),
        ("hidden K : 1..2; K ~ Cat(pi); x ~ N(mu[K], v); mu = 0", "mu"),
        ("hidden K : 1..3; K ~ Cat(pi); x ~ N(mu[K], 1); mu = [1, 5, 1]", "mu"),
        ("hidden K : 1..2; K ~ Cat(p); x | K = 1 ~ N(a, v); x | otherwise ~ N(b, v); a = 0; b = 0", "a"),
        (f"{FACTORS}; diag S; W = 0", "W"),
        (f"{FACTORS}; diag S; m = 0; S = 1; W = {[[1, 1]] * 6}", "W"),
    ],
)
def test_a_symmetric_start_is_refused(text, name):
    with pytest.raises(Error, match=f"`{name}`.*symmetry"):
        fitted(text, {"x": blobs()[0] - blobs()[0].mean(), "X": factored(300)})


def test_a_start_that_something_else_tells_apart_is_not_symmetric():
    best = fitted(SCALARS, {"x": blobs()[0]}).loglik
    assert fitted(f"{SCALARS}; mu = 0", {"x": blobs()[0]}).loglik == pytest.approx(best)


def test_a_few_labels_name_the_clusters():
    points = blobs()
    labels = np.full(300, -1)
    labels[[points[0].argmax(), points[1].argmax()]] = [0, 2]
    fit = fitted(MIXTURE.replace("hidden ", ""), {"X": points, "K": labels})
    assert_allclose(fit.parameters["mu"], [[4, 1], [0, 0], [1, 5]], atol=0.4)


def test_a_hidden_softmax_that_separates_its_states_says_so():
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    text = "input x; hidden K : 1..2; K ~ Cat(softmax(b + V·x)); y ~ N(a[K], v); a = [0, 3]; v = 1; b = 0; V = 0"
    assert "separated" in fitted(text, {"x": x, "y": 3 * (x > 0) + 0.2 * noise}).notes[-1]


def test_collinear_parents_are_refused_in_em_too():
    x, y = blobs()
    with pytest.raises(Error, match="`x` and `z` are collinear"):
        fitted("input x, z; hidden K : 1..2; K ~ Cat(p); y ~ N(a[K] + b·x + c·z, v)", {"x": x, "z": -x, "y": y})


def test_a_row_that_the_start_rules_out_is_named():
    with pytest.raises(Error, match=r"row 3.*impossible"):
        fitted("A ~ Bernoulli(a); B ~ Bernoulli(b[A]); b = 0", {"A": [0, -1, 1], "B": [0, 0, 1]})


def test_a_state_that_no_row_can_have_keeps_its_value():
    text = "input Q : 1..3; u ~ N(m, s); y ~ N(a[Q] + w·u, v); a = [0, 0, 7]"
    u, y = blobs()
    fit = fitted(text, {"Q": np.arange(300) % 2, "u": np.where(u > 4, np.nan, u), "y": y})
    assert fit.parameters["a"][2] == 7
    assert "`a[3]`" in fit.notes[0]


def test_a_state_whose_rows_are_all_missing_below_it_is_uniform_or_fitted_to_all_rows():
    u, y = blobs()
    states = np.arange(300) % 3
    columns = {"Q": states, "u": np.where(u > 4, np.nan, u), "z": u + y**2, "y": np.where(states == 2, np.nan, y)}
    columns["B"] = np.where(states == 2, -1, y > 1)
    text = "input Q : 1..3; u ~ N(m, s); z ~ N(w·u, r); y ~ N(a[Q], v[Q]); B ~ Bernoulli(p[Q])"
    fit = fitted(text, columns)
    ours = [fit.parameters[name][2] for name in "avp"]
    assert_allclose(ours, [y[states < 2].mean(), y[states < 2].var(), 0.5], rtol=1e-6)
    assert fit.notes == (
        "No row informs `a[3]` and `v[3]`, so they are fitted to all rows.",
        "No row informs `p[3]`, so it is uniform.",
    )


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("input Q : 1..3; u ~ N(m, s); y ~ N(a[Q] + w·u, v); a = [0, 0, 7]", id="shared-slope"),
        pytest.param("input Q : 1..3; u ~ N(m, s); y | Q = 3 ~ N(a, v); y | otherwise ~ N(w·u, v); a = 7", id="case"),
        pytest.param("input Q : 1..3; u[t] ~ N(m, s); y[t] ~ N(a[Q[t]] + w·u[t], v); a = [0, 0, 7]", id="series"),
    ],
)
def test_a_state_observed_only_above_missing_values_keeps_its_value_and_is_listed(text):
    (u, y), states = blobs(), np.arange(300) % 3
    fit = fitted(text, {"Q": states, "u": np.where(u > 4, np.nan, u), "y": np.where(states == 2, np.nan, y)})
    assert fit.parameters["a"].ravel()[-1] == 7
    assert "left as given" in fit.notes[0]


@pytest.mark.parametrize("count", [300, 90_000])
def test_a_state_that_a_missing_value_may_be_is_informed(count):
    """Even by one row, which the sample of a large table is likely to lack."""
    states, observed = np.arange(count) % 3, np.arange(count) // 3 % 2
    observed[states == 2], states[1] = -1, -1
    text = "Q : 1..3; Q ~ Cat(q); B ~ Bernoulli(p[Q]); q = [0.3, 0.3, 0.4]; p = 0.5"
    fit = fitted(text, {"Q": states, "B": observed}, iterations=2)
    assert fit.parameters["p"][2] < 0.5
    assert fit.notes == ("Only rows with missing values inform `p[3]`.",)


@pytest.mark.parametrize("step", ["", "[t]"])
def test_a_missing_decision_is_called_a_decision(step):
    text = f"decision D{step} : 1..2; y{step} ~ N(m[D{step}], v); utility U{step} = y{step}"
    with pytest.raises(Error, match=r"row 3.*the decision `D` is missing"):
        fitted(text, {"D": [0, 1, -1, 0, 1], "y": np.arange(5.0)})
