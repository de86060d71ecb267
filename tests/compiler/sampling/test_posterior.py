import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.posterior.label_switching import relabelled
from bndsl_compiler.sampling.posterior.transforms import transform_of
from bndsl_compiler.sampling.static import packing
from bndsl_compiler.sampling.unchecked import Unchecked

MIXED = """
A : {a, b}
B : {u, v, w}
Y : real[2]
A ~ Cat([0.3, 0.7])
B ~ Cat(T[A])
x ~ N(m[B], 2)
Y ~ N(mu[A] + W·x, S[A])
T = [[0.5, 0.5, 0], [0.1, 0.3, 0.6]]
m = [-1, 0, 3]
mu = [[0, 1], [2, -2]]
W = [0.5, -1]
S = [[[1, 0.3], [0.3, 2]], [[0.5, 0], [0, 0.1]]]
"""


class Parts(list):
    def map(self, work):
        return map(work, self)


def loglik(text, rows):
    program = bndsl.loads(text).program
    return Likelihood(program.network, program.parameters, rows).loglik(program.parameters)


def mixed_rows(seed, count, missing):
    rng = np.random.default_rng(seed)
    columns = {"A": np.ones(count, dtype=int), "B": rng.integers(3, size=count)}
    columns["A"][(columns["B"] < 2) & (rng.random(count) < 0.5)] = 0
    columns |= {"x": rng.normal(size=(1, count)), "Y": rng.normal(size=(2, count))}
    for name in missing:
        columns[name][rng.random(columns[name].shape) < 0.3] = -1 if name in "AB" else np.nan
    return Rows(count, columns, weights=rng.integers(4, size=count).astype(float))


def dense_loglik(rows):
    """Return the log likelihood of `MIXED`, by enumerating the states with a joint Gaussian for each."""
    values, total = bndsl.loads(MIXED).parameters, 0.0
    for row in range(rows.count):
        cells, prob = np.concatenate([rows.columns["x"][:, row], rows.columns["Y"][:, row]]), 0.0
        is_observed = ~np.isnan(cells)
        for a, b in itertools.product(range(2), range(3)):
            if rows.columns["A"][row] in (a, -1) and rows.columns["B"][row] in (b, -1):
                loading = np.array([1, *values["W"]])
                mean, cov = loading * values["m"][b] + [0, *values["mu"][a]], 2 * np.outer(loading, loading)
                cov[1:, 1:] += values["S"][a]
                density = (
                    stats.multivariate_normal(mean[is_observed], cov[is_observed][:, is_observed]).pdf(
                        cells[is_observed]
                    )
                    if any(is_observed)
                    else 1
                )
                prob += [0.3, 0.7][a] * values["T"][a][b] * density
        total += rows.weights[row] * np.log(prob)
    return total


@pytest.mark.parametrize("missing", ["", "A", "Bx", "xY"])
def test_likelihood_matches_a_dense_sum_over_every_row(missing):
    rows = mixed_rows(1, 80, missing)
    assert_allclose(loglik(MIXED, rows), dense_loglik(rows), rtol=1e-11)


@pytest.mark.parametrize("kept", [pytest.param(10**6, id="compressed"), pytest.param(0, id="read-again")])
def test_a_split_table_gives_the_same_sum(monkeypatch, kept):
    monkeypatch.setattr(packing, "_CHUNK_WORK", (2**11,))
    monkeypatch.setattr(packing, "_MOST_KEPT", kept)
    rows = mixed_rows(0, 200, "xY")
    rows.columns["x"][:, :90] = 0.5  # so that the first part lacks the pattern of the others
    parts = Parts(rows.take(slice(start, start + 90)) for start in (0, 90, 180))
    assert_allclose(loglik(MIXED, parts), dense_loglik(rows), rtol=1e-11)


@pytest.mark.parametrize("missing", ["", "A", "xY"])
def test_the_shape_of_a_chunk_does_not_follow_the_length_of_the_table(missing):
    def shapes(count):
        program = bndsl.loads(MIXED).program
        summands = Likelihood(program.network, program.parameters, mixed_rows(count, count, missing)).summands
        return [{chunk.weights.shape for chunk in summand.chunks} for summand in summands]

    assert shapes(40) == shapes(333) == shapes(1000)


def test_an_impossible_row_counts_unless_its_weight_is_zero():
    rows = Rows(2, {"A": np.array([0, 0]), "B": np.array([0, 2])})
    assert loglik(MIXED, rows) == -np.inf
    assert_allclose(loglik(MIXED, replace(rows, weights=np.array([1.0, 0]))), np.log(0.15))


def test_a_point_mass_outweighs_a_density():
    text = "hidden K : 1..2\nK ~ Cat([0.25, 0.75])\ny | K = 1 ~ N(0, 0)\ny | K = 2 ~ N(0, 1)"
    expected = np.log(0.25) + np.log(0.75 * stats.norm.pdf(2))
    assert_allclose(loglik(text, Rows(2, {"y": np.array([[0.0, 2.0]])})), expected, rtol=1e-9)


def test_a_table_too_large_to_sum_is_refused():
    names = [f"H{k}" for k in range(45)]
    lines = [f"hidden {name} : 1..2\n{name} ~ Cat([0.5, 0.5])" for name in names]
    text = "\n".join([*lines, "y ~ N(" + " + ".join(f"m[{name}]" for name in names) + ", 1)", "m = [0, 1]"])
    with pytest.raises(Unchecked, match="memory"):
        loglik(text, Rows(1, {"y": np.zeros((1, 1))}))


VECTOR = "Y : real[3]\nY ~ N(0, P)\n"
COVARIANCE = np.array([[2, 0.5, 0.1], [0.5, 1, 0.2], [0.1, 0.2, 3]])


@pytest.mark.parametrize(
    ("text", "value", "distinct"),
    [
        pytest.param(VECTOR, COVARIANCE, [0, 3, 4, 6, 7, 8], id="full"),
        pytest.param(VECTOR + "diag P", np.diag([1.0, 2, 3]), [0, 4, 8], id="diag"),
        pytest.param(VECTOR + "spherical P", 2 * np.eye(3), [0], id="spherical"),
        pytest.param(
            VECTOR + "P = [[?, ?, 0.1], [?, 1, 0.2], [0.1, 0.2, ?]]", COVARIANCE, [0, 3, 8], id="partly-known"
        ),
        pytest.param("A : 1..4\nA ~ Cat(P)\nP = [?, 0.4, ?, ?]", np.array([0.1, 0.4, 0.2, 0.3]), [0, 2], id="table"),
        pytest.param("A ~ Bernoulli(P)", np.array(0.8), [0], id="probability"),
    ],
)
def test_transforms_invert_keep_known_entries_and_know_their_jacobian(text, value, distinct):
    parameter = bndsl.loads(text).network.parameters["P"]
    transform = transform_of(parameter, value, parameter.free)
    assert transform.size == len(distinct)
    assert_allclose(transform.value(np.zeros((1, transform.size)))[0][0], value)
    rng, steps, gaps = np.random.default_rng(0), 1e-6 * np.eye(transform.size), []
    for point in rng.normal(0, 0.3, (3, 1, transform.size)):
        moved, log_jacobian = transform.value(point)
        assert_allclose(moved[0][~parameter.free], value[~parameter.free])
        assert_allclose(transform.point(moved), point)
        ahead, behind = transform.value(point + steps), transform.value(point - steps)
        jacobian, slopes = ((a - b).reshape(transform.size, -1) / 2e-6 for a, b in zip(ahead, behind, strict=True))
        gaps.append(np.linalg.slogdet(jacobian[:, distinct])[1] - log_jacobian)
        by_value = rng.normal(size=moved.shape)
        expected = jacobian @ by_value.ravel() + slopes.ravel()
        assert_allclose(transform.gradient(point, moved, by_value, True)[0], expected, atol=1e-7)
    assert np.ptp(gaps) < 1e-7


@pytest.mark.parametrize(("extra", "undone"), [("", True), ("prior m ~ N([0, 5], 1)", False)])
def test_swapped_labels_are_undone_only_where_states_are_exchangeable(extra, undone):
    network = bndsl.loads(f"hidden K : 1..2\nK ~ Cat(p)\ny ~ N(m[K], v[K])\n{extra}").network
    fit = {"p": np.array([0.3, 0.7]), "m": np.array([0.0, 5]), "v": np.array([1.0, 2])}
    draws = {name: np.stack([value, value[::-1]]) for name, value in fit.items()}

    def at_one(values):
        return np.log(values["p"] @ stats.norm.pdf(1, values["m"], values["v"] ** 0.5))

    found = relabelled(network, fit, draws, {name: np.ones(2) for name in fit}, at_one)
    for name, value in fit.items():
        assert_allclose(found[name], [value, value if undone else value[::-1]])
