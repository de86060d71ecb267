"""NumPyro's likelihood of a grouped table, against its unrolled network, a dense inverse and SciPy's quadrature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

from bndsl_compiler.check.program import check
from bndsl_compiler.ir.rows import Levels, Rows
from bndsl_compiler.sampling.groups import precision
from bndsl_compiler.sampling.groups.enumeration import DiscreteLevels, Enumeration
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from tests.oracles.unrolled_groups import ROWS, Unrolled, random_nodes, random_table, random_values, text_of


def likelihood_of(text, values, levels, columns):
    network = check(parse(Source("test.bn", text.replace("; ", "\n")))).network
    named = {group: Levels(codes, tuple(map(str, range(codes.max() + 1)))) for group, codes in levels.items()}
    columns = {name: own for name, own in columns.items() if name in network.variables}
    rows = Rows(len(next(iter(levels.values()))), columns, levels=named)
    return Likelihood(network, {n: np.reshape(values[n], p.shape) for n, p in network.parameters.items()}, rows)


def assert_gradient_matches_differences(likelihood, names):
    gradients = likelihood.evaluate({}).gradients
    for name in names:
        step = 1e-5 * np.random.default_rng(0).random(likelihood.values[name].shape) * likelihood.values[name]
        above, below = (
            likelihood.loglik({**likelihood.values, name: likelihood.values[name] + s}) for s in (step, -step)
        )
        assert (gradients[name][0] * step).sum() == pytest.approx((above - below) / 2, rel=1e-4, abs=1e-10)


@pytest.mark.parametrize("seed", [8, 19, 23])
def test_a_random_network_equals_its_unrolled_form(seed):
    nodes = random_nodes(rng := np.random.default_rng(seed))
    values, (levels, columns) = random_values(nodes, rng), random_table(nodes, rng)
    oracle, likelihood = (
        Unrolled(nodes, values, levels, columns),
        likelihood_of(text_of(nodes), values, levels, columns),
    )
    assert likelihood.loglik(likelihood.values) == pytest.approx(oracle.loglik, rel=1e-9)
    assert_gradient_matches_differences(likelihood, [name for name in likelihood.learned if name[0] != "S"])
    posterior = likelihood.level_posterior(np.arange(ROWS))
    for row in range(ROWS):
        weights = posterior.weights[:, row]
        for name, states in posterior.states.items():
            assert weights @ (states[:, row] == 0) == pytest.approx(oracle.probability(row, {name: 0}), abs=1e-9)
        if posterior.places:
            offsets = posterior.means[..., row] - (mean := weights @ posterior.means[..., row])
            cov = np.tensordot(weights, posterior.covs[..., row], 1) + weights * offsets.T @ offsets
            for found, expected in zip((mean, cov), oracle.moments(row, list(posterior.places)), strict=True):
                assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize(
    "levels",
    [
        pytest.param([[0, 1, 2], [0, 1, 2]], id="one-grouping"),
        pytest.param([[0, 0, 0, 1, 2, 2], [0, 1, 2, 3, 4, 5]], id="nested"),
        pytest.param([[0, 0, 1, 1, 2, 3], [0, 1, 0, 2, 3, 3], [0, 1, 0, 2, 3, 3], [0, 1, 1, 0, 2, 2]], id="crossed"),
        pytest.param(np.random.default_rng(0).permuted(np.arange(120) % [[70], [60]], axis=1), id="sparse"),
    ],
)
def test_the_precision_matches_a_dense_one(levels, monkeypatch):
    monkeypatch.setattr(precision, "_LARGE", 100)
    rng, levels = np.random.default_rng(0), np.array(levels)
    places = levels.T + np.append(0, (levels.max(axis=1) + 1).cumsum()[:-1])
    roots, right = rng.normal(size=(*places.shape, len(levels))), rng.normal(size=places.shape)
    dense, summed = np.eye(places.max() + 1), np.bincount(places.ravel(), right.ravel())
    np.add.at(dense, (places[:, :, None], places[:, None]), roots @ roots.mT)
    found = precision.Precision(precision.Pattern(list(levels), len(places)), (roots @ roots.mT)[None])
    assert found.log_dets.sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    assert_allclose(found.solve(right[None])[0], np.linalg.solve(dense, summed)[places], atol=1e-12)
    covs = np.linalg.inv(dense)[places[:, :, None], places[:, None]]
    assert_allclose((found.cov_sqrts @ found.cov_sqrts.mT)[0], covs, atol=1e-12)


def test_many_crossed_states_are_declined():
    cells = np.arange(1600)
    crossed = {name: DiscreteLevels(2, own, -1 - 0 * cells) for name, own in (("A", cells // 40), ("B", cells % 40))}
    with pytest.raises(Unchecked, match="sum over the states of `B`"):
        Enumeration(crossed, cells)


G, H = np.arange(24) % 4, np.arange(24) % 3
COUNTS = np.random.default_rng(0).poisson(np.exp(1 + G / 2 - H))[None] * 1.0


def test_one_grouping_under_a_link_matches_quadrature():
    text = "group g; hidden u; u[g] ~ N(m, tau); y ~ Poisson(exp(u[g]))"
    likelihood = likelihood_of(text, {"m": 0.5, "tau": 2.0}, {"g": G}, {"y": COUNTS})

    def density(u, level):
        return stats.norm.pdf(u, 0.5, 2**0.5) * stats.poisson.pmf(COUNTS[0, level == G], np.exp(u)).prod()

    expected = sum(np.log(integrate.quad(density, -4, 4, (level,), epsabs=0)[0]) for level in range(4))
    assert likelihood.loglik(likelihood.values) == pytest.approx(expected, rel=1e-9)
    assert_gradient_matches_differences(likelihood, ["m", "tau"])


def test_crossed_groupings_under_a_link_get_laplaces_approximation():
    text = "group g, h; hidden u, w; u[g] ~ N(m, tau); w[h] ~ N(0, s); y ~ Poisson(exp(u[g] + w[h]))"
    likelihood = likelihood_of(text, {"m": 0.5, "tau": 2.0, "s": 0.7}, {"g": G, "h": H}, {"y": COUNTS})
    loadings, y = np.hstack([np.eye(4)[G] * 2**0.5, np.eye(3)[H] * 0.7**0.5]), COUNTS[0]
    mode = optimize.root(lambda z: (y - np.exp(0.5 + loadings @ z)) @ loadings - z, np.zeros(7), tol=1e-13).x
    rates = np.exp(0.5 + loadings @ mode)
    log_det = np.linalg.slogdet(np.eye(7) + rates * loadings.T @ loadings)[1]
    expected = (y * np.log(rates) - rates - special.gammaln(y + 1)).sum() - (mode @ mode + log_det) / 2
    assert (likelihood.method, likelihood.loglik(likelihood.values)) == ("Laplace's method", pytest.approx(expected))
    assert_gradient_matches_differences(likelihood, ["m", "tau", "s"])
