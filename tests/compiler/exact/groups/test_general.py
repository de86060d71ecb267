"""Grouped models of any kind, against enumeration, a dense joint Gaussian and SciPy's quadrature."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from bndsl_compiler.check.program import check
from bndsl_compiler.exact.groups.api import grouped_loglik, level_posterior
from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.groups.general.posterior import general_posterior
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.rows import Levels, Rows
from bndsl_grammar.diagnostics import Error
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from tests.oracles.unrolled_groups import ROWS, Unrolled, random_nodes, random_table, random_values, text_of

GRID = np.linspace(-12, 12, 24001)


def program_of(text):
    return check(parse(Source("test.bn", text.replace("; ", "\n"))))


def rows_of(levels, columns, **others):
    """Integer arrays are states."""
    named = {group: Levels(codes, tuple(map(str, range(codes.max() + 1)))) for group, codes in levels.items()}
    columns = {name: own if own.dtype.kind == "i" else np.atleast_2d(own) for name, own in columns.items()}
    return Rows(len(next(iter(levels.values()))), columns, levels=named, **others)


def shaped(network, values):
    return {name: np.reshape(values[name], parameter.shape) for name, parameter in network.parameters.items()}


@pytest.mark.parametrize("seed", range(30))
def test_a_random_network_equals_its_unrolled_form(seed):
    nodes = random_nodes(rng := np.random.default_rng(seed))
    values, (levels, columns) = random_values(nodes, rng), random_table(nodes, rng)
    network, oracle = program_of(text_of(nodes)).network, Unrolled(nodes, values, levels, columns)
    rows = rows_of(levels, {name: own for name, own in columns.items() if name in network.variables})
    found = GroupedModel(network, rows).solve(values := shaped(network, values)).total
    assert found == (pytest.approx(oracle.loglik, rel=1e-10), "", None)

    posterior = general_posterior(network, values, rows, np.arange(ROWS))
    assert {*posterior.states, *posterior.places} == set(latent_variables(network, rows))
    for row, weights in enumerate(posterior.weights.T):
        states = np.array([own[:, row] for own in posterior.states.values()]).T.reshape(len(weights), -1)
        for own in itertools.product(*(range(network.variables[name].size) for name in posterior.states)):
            expected = oracle.probability(row, dict(zip(posterior.states, own, strict=True)))
            assert weights @ (states == own).all(axis=1) == pytest.approx(expected, abs=1e-9)
        if posterior.places:
            mean, cov = oracle.moments(row, posterior.places)
            offsets = posterior.means[..., row] - mean
            assert_allclose(weights @ offsets, 0, atol=1e-8)
            assert_allclose(
                np.tensordot(weights, posterior.covs[..., row], 1) + weights * offsets.T @ offsets, cov, atol=1e-8
            )


def solved(text, levels, columns, **others):
    program, rows = program_of(text), rows_of(levels, columns, **others)
    arguments = program.network, program.parameters, rows
    return grouped_loglik(*arguments), level_posterior(*arguments, np.arange(rows.count))


def mean_of(posterior, name):
    return (posterior.weights * posterior.means[:, posterior.places[name].start]).sum(axis=0)


def on_grid(logs, values=GRID):
    """The sum of the log integrals of (levels, grid), and the mean of the values in each level."""
    return (special.logsumexp(logs, axis=1) + np.log(GRID[1] - GRID[0])).sum(), special.softmax(logs, axis=1) @ values


@pytest.mark.parametrize(
    "text",
    [
        "hidden c : 1..2; c[g] ~ Cat([0.3, 0.7]); y ~ N(m[c[g]], 1); m = [0, 1]",
        "hidden u, e; u[g] ~ N(0, 2); e ~ N(u[g], 1); y ~ N(e, 1)",
        "hidden u; hidden z : 1..2; u[g] ~ N(0, 2); z ~ Cat([0.3, 0.7]); y ~ N(m[z] + u[g], 1); m = [0, 1]",
    ],
)
def test_a_weight_repeats_a_row_within_its_level(text):
    g, y, weights = np.array([0, 1, 0, 1, 2]), np.array([0.5, -1, 2, 0, 9]), np.array([2, 1, 3, 1, 0])
    weighted, _ = solved(f"group g; {text}", {"g": g}, {"y": y}, weights=1.0 * weights)
    repeated, _ = solved(f"group g; {text}", {"g": g.repeat(weights)}, {"y": y.repeat(weights)})
    assert weighted.loglik == pytest.approx(repeated.loglik, abs=1e-6)


def test_soft_evidence_on_a_row_or_a_level_weighs_its_states():
    text = "group g; hidden c : 1..2; hidden z : 1..2; c[g] ~ Cat([0.3, 0.7]); "
    text += "z ~ Cat(T[c[g]]); T = [[0.9, 0.1], [0.2, 0.8]]"
    soft = {"c": np.array([[0.5, 0.5], [0.1, 0.1]]), "z": np.array([[1, 0.2], [0.5, 0.6]])}
    found, _ = solved(text, {"g": np.zeros(2, int)}, {}, likelihoods=soft)
    assert found.loglik == pytest.approx(np.log([0.15, 0.07] @ ([[0.9, 0.1], [0.2, 0.8]] @ soft["z"]).prod(axis=1)))


def test_a_vague_effect_far_from_its_mean_loses_no_digits():
    y = 1e6 + np.array([0.01, -0.02, 0.03])
    text = "group g; hidden u, e; u[g] ~ N(0, 1e12); e ~ N(u[g], 1e-4); y ~ N(e, 1e-4)"
    found, posterior = solved(text, {"g": np.zeros(3, int)}, {"y": y})
    within = stats.norm.logpdf(y, y.mean(), 2e-4**0.5).sum() + np.log(2 * np.pi * 2e-4 / 3) / 2
    assert found.loglik == pytest.approx(within + stats.norm.logpdf(y.mean(), 0, 1e6), abs=1e-6)
    assert_allclose(posterior.covs, 2e-4 / 3, rtol=1e-6)


def test_sequences_with_a_random_intercept_are_jointly_gaussian():
    text = (
        "group g; hidden u, x; u[g] ~ N(1, 2); x[1] ~ N(0, 1); x[t] ~ N(0.6·x[t-1], 0.64); y[t] ~ N(x[t] + u[g], 0.5)"
    )
    lengths, y = np.array([3, 2, 4]), np.random.default_rng(0).normal(size=9)
    g, sequence, seen, y[6] = np.repeat([0, 1, 0], lengths), np.repeat([0, 1, 2], lengths), np.arange(9) != 6, np.nan
    found, posterior = solved(text, {"g": g}, {"y": y}, bounds=np.append(0, lengths.cumsum()))
    shared, lags = 2.0 * (g == g[:, None]), np.abs(np.arange(9) - np.arange(9)[:, None])
    cov = (shared + 0.6**lags * (sequence == sequence[:, None]) + 0.5 * np.eye(9))[seen][:, seen]
    assert found == (pytest.approx(stats.multivariate_normal.logpdf(y[seen] - 1, cov=cov), rel=1e-11), "", None)
    assert_allclose(mean_of(posterior, "u"), 1 + shared[:, seen] @ np.linalg.solve(cov, y[seen] - 1))


def test_a_class_governs_all_the_hidden_markov_chains_of_its_level():
    moves, y = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.4, 0.6], [0.7, 0.3]]]), np.random.default_rng(0).normal(size=9)
    text = "group g; hidden c : 1..2; hidden z : 1..2; c[g] ~ Cat([0.3, 0.7]); z[1] ~ Cat([0.5, 0.5]); "
    text += f"z[t] ~ Cat(A[c[g], z[t-1]]); y[t] ~ N(z2[z[t]], 1); z2 = [0, 1]; A = {moves.tolist()}"
    found, posterior = solved(text, {"g": np.repeat([0, 1, 0], 3)}, {"y": y}, bounds=np.arange(4) * 3)
    paths = np.array(list(itertools.product([0, 1], repeat=3)))
    each = (
        moves[:, paths[:, :-1], paths[:, 1:]].prod(axis=2)
        @ stats.norm.pdf(y.reshape(3, 1, 3), paths).prod(axis=2).T
        / 2
    )
    first, second = [0.3, 0.7] * each[:, 0] * each[:, 2], [0.3, 0.7] * each[:, 1]
    assert found == (pytest.approx(np.log(first.sum() * second.sum()), rel=1e-12), "", None)
    assert_allclose(posterior.weights[:, 8], first / first.sum())


def test_a_gamma_frailty_equals_its_closed_form():
    g, y = np.repeat([0, 1, 2], [2, 30, 1]), np.append([0.0, 0], np.random.default_rng(0).poisson(9, 31))
    found, posterior = solved(
        "group g; hidden w; w[g] ~ Gamma(shape = 2, rate = 1); y ~ Poisson(w[g])", {"g": g}, {"y": y}
    )
    shapes, rates = 2 + np.bincount(g, y), 1 + np.bincount(g)
    expected = (special.gammaln(shapes) - shapes * np.log(rates)).sum() - special.gammaln(y + 1).sum()
    assert (found.loglik, found.approximate) == (pytest.approx(expected, abs=1e-6), QUADRATURE)
    assert found.error < 1e-5
    assert_allclose(mean_of(posterior, "w"), (shapes / rates)[g], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "prior", "density"),
    [
        pytest.param(
            "u[g] ~ StudentT(3, 0, scale = 0.5); y ~ N(u[g], 1)",
            stats.t(3, 0, 0.5),
            lambda y: stats.norm.pdf(y, GRID),
            id="heavy-tails",
        ),
        pytest.param(
            "u[g] ~ StudentT(20, 0, scale = 0.05); y ~ N(u[g], 0.5)",
            stats.t(20, 0, 0.05),
            lambda y: stats.norm.pdf(y, GRID, 0.5**0.5),
            id="far-in-the-tail",
        ),
        pytest.param(
            "u[g] ~ N(0, 1); y ~ N(0, exp(u[g]))",
            stats.norm(),
            lambda y: stats.norm.pdf(y, 0, np.exp(GRID / 2)),
            id="in-a-variance",
        ),
        pytest.param(
            "hidden z : 1..2; u[g] ~ N(0, 4); z ~ Cat([0.5, 0.5]); y ~ N(m[z] + u[g], 1); m = [-4, 4]",
            stats.norm(0, 2),
            lambda y: (stats.norm.pdf(y, GRID - 4) + stats.norm.pdf(y, GRID + 4)) / 2,
            id="two-modes",
        ),
    ],
)
def test_quadrature_agrees_with_a_fine_grid(text, prior, density):
    y = np.random.default_rng(0).normal([[0], [1], [3]], 1, (3, 20))
    found, posterior = solved(f"group g; hidden u; {text}", {"g": np.arange(3).repeat(20)}, {"y": y.ravel()})
    with np.errstate(divide="ignore"):
        loglik, means = on_grid(prior.logpdf(GRID) + np.log(density(y[..., None])).sum(axis=1))
    assert (found.loglik, found.approximate) == (pytest.approx(loglik, abs=1e-5), QUADRATURE)
    assert_allclose(mean_of(posterior, "u")[::20], means, atol=1e-5)


def test_classes_within_a_gaussian_effect_are_summed_at_each_of_its_nodes():
    text = "group s, g; hidden u; hidden c : 1..2; u[s] ~ N(0, 1); c[g] ~ Cat([0.3, 0.7]); "
    y, g = np.random.default_rng(0).normal(size=(2, 30, 2)), np.arange(60).repeat(2)
    found, posterior = solved(f"{text}y ~ N(m[c[g]] + u[s], 1); m = [0, 1]", {"s": g // 30, "g": g}, {"y": y.ravel()})
    joint = [p * stats.norm.pdf(y[..., None], m + GRID).prod(axis=2) for m, p in enumerate([0.3, 0.7])]
    logs = stats.norm.logpdf(GRID) + np.log(sum(joint)).sum(axis=1)
    loglik, means = on_grid(logs)
    assert (found.loglik, found.approximate) == (pytest.approx(loglik, abs=1e-6), QUADRATURE)
    assert_allclose(mean_of(posterior, "u")[::60], means, atol=1e-6)
    second = np.einsum("sgx,sx->sg", joint[1] / sum(joint), special.softmax(logs, axis=1))
    assert_allclose((posterior.weights * posterior.states["c"]).sum(axis=0)[::2], second.ravel(), atol=1e-6)


def test_crossed_effects_in_a_mean_and_a_variance_take_laplaces_method():
    g, h, y = np.arange(12) % 3, np.arange(12) % 2, np.random.default_rng(0).normal(size=12)
    text = "group g, h; hidden u, w; u[g] ~ N(0, 1); w[h] ~ N(0, 1); y ~ N(u[g], exp(w[h]))"
    found, posterior = solved(text, {"g": g, "h": h}, {"y": y})

    def cost(z):
        return -stats.norm.logpdf(z).sum() - stats.norm.logpdf(y, z[g], np.exp(z[3 + h] / 2)).sum()

    mode, (u, w) = optimize.minimize(cost, np.zeros(5), tol=1e-10).x, (np.eye(5)[own] for own in (g, 3 + h))
    gaps, precisions = y - mode[g], np.exp(-mode[3 + h])
    mixed = u.T * gaps * precisions @ w
    hessian = np.eye(5) + u.T * precisions @ u + mixed + mixed.T + w.T * gaps**2 * precisions @ w / 2
    expected = -cost(mode) - np.linalg.slogdet(hessian / 2 / np.pi)[1] / 2
    assert found == (pytest.approx(expected, abs=1e-4), "Laplace's method", None)
    assert_allclose(mean_of(posterior, "u"), mode[g], atol=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "hidden a : 1..2; hidden b : 1..2; a[g] ~ Cat(p); b[h] ~ Cat(p); y ~ N(m[a[g]] + m[b[h]], 1); "
            "m = [0, 1]; p = [0.5, 0.5]",
            "summing over `a` and `b` would take too long",
        ),
        (
            "hidden a : 1..2; hidden u; a[g] ~ Cat([0.5, 0.5]); u[h] ~ N(0, 1); y ~ N(m[a[g]] + u[h], 1); m = [0, 1]",
            "summing over `a` would take too long",
        ),
        ("hidden u, w; u[g] ~ N(0, 1); w[h] ~ Exponential(rate = 1); y ~ N(u[g] + w[h], 1)", "`w` is not Gaussian"),
        ("hidden u, w; u[g] ~ N(0, 1); w[h] ~ N(0, 1); k := u[g] + w[h] > 0; y ~ N(m[k], 1); m = [0, 1]", "`k` jumps"),
        ("hidden u; u[g] ~ N(0, 1); y ~ N(u[g], 0)", "`y` is observed without noise"),
    ],
)
def test_what_cannot_be_integrated_is_refused(text, message):
    g, h = np.indices((50, 50)).reshape(2, -1)
    with pytest.raises(NotExact, match=message):
        solved(f"group g, h; {text}", {"g": g, "h": h}, {"y": np.zeros(2500)})


def test_an_impossible_level_is_named():
    program = program_of(
        "group g; hidden c : 1..2; y : 1..2; c[g] ~ Cat([0.5, 0.5]); y ~ Cat(T[c[g]]); T = [[1, 0], [0, 1]]"
    )
    arguments = (
        program.network,
        program.parameters,
        rows_of({"g": np.array([0, 0, 1, 1])}, {"y": np.array([0, 0, 0, 1])}),
    )
    assert grouped_loglik(*arguments).loglik == -np.inf
    with pytest.raises(Error, match=r"row 3.*together impossible"):
        level_posterior(*arguments, np.arange(4))
