"""Every family and link, held to SciPy, to dense sums and to finite differences."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from bndsl_compiler.exact.distributions import NUMERIC, ORDINAL, TABLES, UNIVARIATE
from bndsl_compiler.exact.distributions.categorical import Softmax
from bndsl_compiler.exact.distributions.links import Scale, link_expansion, to_eta, to_predictor
from bndsl_compiler.exact.distributions.truncation import truncated_moments
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, LIKELIHOOD, TABLE, Link
from bndsl_compiler.ir.ranges import Range

# Each family's peer, and some arguments.
PEERS = {
    "Normal": (lambda m, v: stats.norm(m, v**0.5), [(1, 4), (-300, 1e4)]),
    "Binomial": (stats.binom, [(12, 0.3), (500, 0.98)]),
    "Poisson": (stats.poisson, [(0.7,), (12,), (3e3,)]),
    "NegBinomial": (lambda m, k: stats.nbinom(k, k / (k + m)), [(3, 0.6), (40, 700)]),
    "StudentT": (stats.t, [(4.5, 1, 2), (900, -50, 0.1)]),
    "LogNormal": (lambda m, v: stats.lognorm(v**0.5, scale=np.exp(m)), [(0.5, 0.3), (-4, 1)]),
    "Gamma": (lambda k, m: stats.gamma(k, scale=m / k), [(0.7, 3), (250, 0.01)]),
    "GammaByRate": (lambda k, r: stats.gamma(k, scale=1 / r), [(2.5, 3)]),
    "Exponential": (lambda m: stats.expon(scale=m), [(400,)]),
    "ExponentialByRate": (lambda r: stats.expon(scale=1 / r), [(0.2,)]),
    "Weibull": (lambda k, s: stats.weibull_min(k, scale=s), [(1.3, 400), (0.6, 0.1)]),
    "Beta": (stats.beta, [(2, 5), (0.6, 40)]),
    "BetaByMean": (lambda m, k: stats.beta(m * k, (1 - m) * k), [(0.3, 7), (0.02, 40)]),
    "Uniform": (lambda a, b: stats.uniform(a, b - a), [(-2, 7)]),
}
LEVELS = np.array([1e-9, 0.011, 0.3, 0.62, 0.97, 1 - 1e-7])
families = pytest.mark.parametrize(
    ("name", "arguments"), [(name, one) for name, (_, cases) in PEERS.items() for one in cases], ids=str
)


def build(name, arguments):
    family = UNIVARIATE[name]
    eta = [scale.eta(np.array([float(value)])) for scale, value in zip(family.scales, arguments, strict=True)]
    return family, eta, PEERS[name][0](*arguments) if name in PEERS else None


def assert_expands(expansion, logs, eta, units, varying):
    """Hold the score to differences of `logs`, and the information to differences of the score."""
    found = expansion(eta)
    for i in varying:
        step = 1e-4 * units[i]
        above, below = ([value + sign * step * (j == i) for j, value in enumerate(eta)] for sign in (1, -1))
        assert_allclose(found.log_prob - expansion(above).log_prob, logs(eta) - logs(above), atol=1e-9)
        assert_allclose((logs(above) - logs(below)) / 2e-4, found.score[i] * units[i] + 0 * logs(eta), 2e-5, 1e-6)
        for j in varying:
            change = (expansion(below).score[j] - expansion(above).score[j]) / 2e-4 * units[j]
            assert_allclose(
                found.information[i][j] * units[i] * units[j] - change, 0, atol=1e-4 * (1 + abs(change).max())
            )


def test_every_signature_has_its_numerics_and_its_keyword():
    assert {name for name, family in FAMILIES.items() if family.role is TABLE} == TABLES.keys()
    assert {name for name, family in FAMILIES.items() if family.role is LIKELIHOOD} == {*NUMERIC, "Ordinal", "Within"}
    assert NUMERIC.keys() == PEERS.keys()
    grammar = (Path(__file__).parents[3] / "editors/vscode/bn.tmLanguage.json").read_text(encoding="utf-8")
    assert all(f"{word}|" in grammar for word in DISTRIBUTION_WORDS)


@families
def test_a_family_matches_scipy(name, arguments):
    family, eta, peer = build(name, arguments)
    assert_allclose(family.quantile(eta, LEVELS), peer.ppf(LEVELS), rtol=1e-7)
    y = np.append(peer.ppf(LEVELS), [-1e3, peer.median() + 0.5, np.inf, -np.inf])
    assert_allclose(family.log_prob(eta, y[:-2]), (peer.logpmf if family.whole else peer.logpdf)(y[:-2]), rtol=1e-9)
    assert_allclose(np.exp(family.log_cdf(eta, y)), peer.cdf(y), rtol=1e-7, atol=1e-300)
    assert_allclose(np.exp(family.log_sf(eta, y)), peer.sf(y), rtol=1e-7, atol=1e-300)
    assert_allclose(np.ravel(family.moments(eta)), peer.stats())


@families
def test_the_score_and_the_information_match_differences(name, arguments):
    family, eta, peer = build(name, arguments)
    y = peer.ppf(LEVELS[1:-1])
    units = [peer.std() if scale is Scale.REAL and name != "LogNormal" else 0.2 for scale in family.scales]
    varying, within = range(name == "Binomial", len(eta)), Range(y[1], y[3], includes_high=True)
    assert_expands(lambda at: family.expansion(at, y), lambda at: family.log_prob(at, y), eta, units, varying)
    assert_expands(
        lambda at: family.range_expansion(at, within), lambda at: family.log_within(at, within), eta, units, varying
    )
    for below in (False, True):
        assert_expands(
            lambda at, below=below: family.tail_expansion(at, y, below),
            lambda at, below=below: family.log_tail(at, y, below),
            eta,
            units,
            varying,
        )


@families
def test_a_truncated_family_matches_a_dense_sum(name, arguments):
    family, eta, peer = build(name, arguments)
    for low, high in [peer.ppf([0.3, 0.97]), (peer.ppf(0.9), np.inf), (-np.inf, peer.ppf(0.4))]:
        if family.whole:
            y = np.arange(max(low + 1, 0), min(high, peer.isf(1e-15)) + 1)
            sums = [peer.pmf(y) @ y**power for power in range(3)]
        else:
            level = integrate.tanhsinh(
                lambda u, power: peer.ppf(u) ** power, *peer.cdf([low, high]), args=(np.arange(3),)
            )
            sums = level.integral
        mean, bounds = sums[1] / sums[0], (np.array(low), np.array(high))
        assert_allclose(np.exp(family.log_between(eta, *bounds)), sums[0], rtol=1e-8)
        assert_allclose(
            np.ravel(family.moments_between(eta, *bounds)), [mean, sums[2] / sums[0] - mean**2], 1e-5, 1e-12
        )


@families
def test_samples_lead_back_to_a_start_near_their_arguments(name, arguments):
    family, eta, peer = build(name, arguments)
    y = family.quantile(eta, np.random.default_rng(0).random(2000))
    assert abs(y.mean() - peer.mean()) < 4 * peer.std() / 2000**0.5
    start = [*map(np.array, family.start(y / arguments[0] if name == "Binomial" else y, np.ones(2000)))]
    start[0] = eta[0] if name == "Binomial" else start[0]
    assert (family.log_prob(eta, y) - family.log_prob(start, y)).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "arguments", "y", "below"),
    [
        ("Poisson", (3,), 900, False),
        ("Poisson", (5000,), 100, True),
        ("NegBinomial", (3, 2.5), 4000, False),
        ("NegBinomial", (9000, 800), 10, True),
        ("Binomial", (5000, 0.5), 4800, False),
        ("Binomial", (5000, 0.5), 300, True),
        ("Gamma", (2.5, 1), 600, False),
        ("Gamma", (400, 1), 0.01, True),
        ("Beta", (3, 900), 0.8, False),
        ("StudentT", (600, 0, 1), -120, True),
        ("Weibull", (90, 1), 1e-4, True),
        ("LogNormal", (0, 0.01), 100, False),
    ],
)
def test_a_tail_too_small_for_a_float_keeps_its_digits(name, arguments, y, below):
    family, eta, _ = build(name, arguments)
    at, side = family.log_prob(eta, np.array(float(y)))[0], -1 if below else 1
    if family.whole:
        expected = special.logsumexp(family.log_prob(eta, y + side * np.arange(500.0)))
    else:
        ratio = integrate.quad(lambda x: np.exp(family.log_prob(eta, np.array(y + side * abs(y) * x))[0] - at), 0, 1)
        expected = at + np.log(abs(y) * ratio[0])
    assert expected < -745
    assert_allclose(family.log_tail(eta, np.array(float(y)), below), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "arguments", "low", "high", "mean", "variance"),
    [
        pytest.param("Exponential", (2,), 1e7, np.inf, 1e7 + 2, 4, id="memoryless"),
        pytest.param("Normal", (0, 1), -np.inf, -1e4, -1e4 - 1e-4, 1e-8, id="far-below"),
        pytest.param("Weibull", (1.4, 600), 300, 300.0001, 300.00005, 1e-8 / 12, id="narrow"),
        pytest.param("StudentT", (1, 0, 1), 0, 1e-5, 5e-6, 1e-10 / 12, id="narrow-at-the-mode"),
        pytest.param("NegBinomial", (3, 1), 1e6, 1e6 + 2, 1e6 + 10 / 7, 12 / 49, id="two-counts"),
        pytest.param("Beta", (1, 0.5), 0.999, np.inf, 1 - 1e-3 / 3, 4e-6 / 45, id="singular-end"),
    ],
)
def test_a_narrow_or_distant_range_keeps_its_variance(name, arguments, low, high, mean, variance):
    family, eta, _ = build(name, arguments)
    found = truncated_moments(family, eta, np.array([low], float), np.array([high], float))
    assert_allclose([(found[0] - mean) / variance**0.5, found[1] / variance - 1], 0, atol=1e-6)


def test_a_large_shape_approaches_the_limiting_family_smoothly():
    y, k = np.array([0.0, 1, 7]), 1e8
    expansion = NUMERIC["NegBinomial"].expansion((np.log([3.0]), np.log([k])), y)
    excess = ((y - 3) ** 2 - y) / (2 * k)
    assert_allclose(NUMERIC["NegBinomial"].log_prob(np.log([[3.0], [k]]), y) - stats.poisson.logpmf(y, 3), excess, 1e-5)
    assert_allclose([expansion.score[1], expansion.information[1][1]], [-excess, -excess], rtol=1e-5)
    expansion = NUMERIC["StudentT"].expansion((np.log([k]), np.zeros(1), np.zeros(1)), y)
    excess = (y**4 - 2 * y**2 - 1) / (4 * k)
    assert_allclose([expansion.score[0], expansion.information[0][0]], [-excess, -excess], rtol=1e-5)


def test_a_heavy_tail_has_infinite_or_undefined_moments():
    family, eta = NUMERIC["StudentT"], (np.log([0.5, 1, 2]), np.ones(1), np.zeros(1))
    assert_allclose(family.moments(eta), [[np.nan, np.nan, 1], [np.inf] * 3])
    mean, variance = family.moments_between(eta, np.array(2.0), np.array(np.inf))
    assert_allclose([mean, variance], [[np.inf, np.inf, stats.t(2, 1).expect(lb=2, conditional=True)], [np.inf] * 3])
    for df, mean, variance in zip([0.5, 1, 2], *family.moments_between(eta, np.array(0.0), np.array(9.0)), strict=True):
        expected = [stats.t(df, 1).expect(lambda x, n=n: x**n, lb=0, ub=9, conditional=True) for n in (1, 2)]
        assert_allclose([mean, variance + mean**2], expected)


def test_the_discrete_families_match_their_definitions_and_differences():
    predictor, cuts, states = np.array([-1.0, 0.3, 2, 0.1]), np.array([-0.5, 0.2, 1.5]), np.arange(4)
    expected = np.diff(special.expit(cuts - predictor[:, None]), prepend=0, append=1)
    assert_allclose(np.exp(ORDINAL.log_table(predictor, cuts)), expected)
    assert_allclose(
        np.exp(ORDINAL.log_table(np.array(0.0), ORDINAL.start_cuts(np.array([1.0, 3, 6])))), [0.1, 0.3, 0.6]
    )
    y = 1.0 * (states % 2)
    assert_allclose(
        UNIVARIATE["Bernoulli"].log_prob((predictor,), y), stats.bernoulli.logpmf(y, special.expit(predictor))
    )
    for family, eta in (ORDINAL, [predictor, *ORDINAL.around(cuts, states)]), (UNIVARIATE["Bernoulli"], [predictor]):
        expansion, logs = (lambda at, method=method: method(at, y) for method in (family.expansion, family.log_prob))
        assert_expands(expansion, logs, eta, [1, 1, 1], range(len(eta)))


def test_a_softmax_matches_differences():
    family, eta, y = Softmax(), np.random.default_rng(0).normal(size=(3, 3)), np.eye(3)
    steps = 1e-5 * np.eye(3)[..., None]
    logs, score, diagonal, rank_one = family.expansion(eta, y)
    assert_allclose(score, (family.log_prob(eta + steps, y) - family.log_prob(eta - steps, y))[:, 0] / 2e-5, atol=1e-8)
    assert_allclose(logs, family.log_prob(eta, y))
    below, above = (family.expansion(eta + sign * steps, y)[1] for sign in (-1, 1))
    assert_allclose(np.eye(3)[..., None] * diagonal - rank_one * rank_one[:, None], (below - above) / 2e-5, atol=1e-8)


INVERSES = {Link.IDENTITY: np.positive, Link.LOG: np.exp, Link.LOGIT: special.expit, Link.PROBIT: special.ndtr}


@pytest.mark.parametrize(("scale", "link", "multiplier"), list(itertools.product(Scale, INVERSES, [1.0, 0.4, 1.1])))
def test_a_link_and_its_derivatives(scale, link, multiplier):
    x = np.array([0.1, 0.6]) if link is Link.IDENTITY else np.array([-3.0, -0.4])
    eta, first, second = link_expansion(scale, link, x, multiplier)
    assert_allclose(INVERSES[scale.value](eta), multiplier * INVERSES[link](x))
    assert_allclose(to_predictor(scale, link, to_eta(scale, link, x)), x)
    above, below = (to_eta(scale, link, x + step, multiplier) for step in (1e-4, -1e-4))
    assert_allclose((above - below) / 2e-4, 1 if first is None else first + 0 * x, rtol=1e-6)
    assert_allclose((above - 2 * eta + below) / 1e-8, 0 if second is None else second + 0 * x, rtol=1e-5, atol=1e-6)


def test_a_probit_keeps_its_digits_far_out():
    x = np.array([-60.0, 60.0])
    eta, first, _ = link_expansion(Scale.LOGIT, Link.PROBIT, x)
    assert_allclose(UNIVARIATE["Bernoulli"].log_prob((eta,), np.array([1.0, 0.0])), special.log_ndtr(-60))
    assert_allclose(first, 60 + 1 / 60, rtol=1e-6)
