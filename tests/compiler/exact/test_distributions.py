"""Every numeric family, held to SciPy and to finite differences."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from bndsl_compiler.exact.distributions import LIKELIHOODS, NUMERIC, TABLES
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, LIKELIHOOD, TABLE

PEERS = {"Poisson": stats.poisson}
ARGUMENTS, COUNTS = np.array([1e-3, 0.7, 12, 3e4])[:, None], np.array([0.0, 1, 9, 30_100])


def test_every_signature_has_its_numerics_and_its_keyword():
    assert {name for name, family in FAMILIES.items() if family.role is TABLE} == TABLES.keys()
    assert {name for name, family in FAMILIES.items() if family.role is LIKELIHOOD} == NUMERIC.keys() == PEERS.keys()
    grammar = (Path(__file__).parents[3] / "editors/vscode/bn.tmLanguage.json").read_text(encoding="utf-8")
    assert all(f"{word}|" in grammar for word in DISTRIBUTION_WORDS)


@pytest.mark.parametrize("name", NUMERIC)
def test_a_family_matches_scipy(name):
    family, peer = NUMERIC[name], PEERS[name](ARGUMENTS)
    assert_allclose(family.log_prob(np.log(ARGUMENTS), COUNTS), peer.logpmf(COUNTS), rtol=1e-9)
    assert_allclose(family.cdf(ARGUMENTS, COUNTS), peer.cdf(COUNTS))
    assert_allclose(family.sf(ARGUMENTS, COUNTS), peer.sf(COUNTS))
    assert_allclose(family.moments(ARGUMENTS), peer.stats())
    levels = np.array([1e-12, 0.01, 0.4, 0.9995, 1 - 1e-9])
    assert_array_equal(family.sample(ARGUMENTS, levels), peer.ppf(levels))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_score_and_the_information_match_differences(name):
    family, size = LIKELIHOODS[name], 1 if name in NUMERIC else 3
    eta = np.random.default_rng(0).normal(size=(size, 3))
    y, steps = np.array([[0.0, 1, 6]]) if size == 1 else np.eye(3), 1e-5 * np.eye(size)[..., None]
    gradient = (family.log_prob(eta + steps, y) - family.log_prob(eta - steps, y))[:, 0] / 2e-5
    logs, score, diagonal, rank_one = family.expansion(eta, y)
    assert_allclose(score, gradient, atol=1e-8)
    assert_allclose(logs - family.expansion(2 * eta, y)[0], family.log_prob(eta, y) - family.log_prob(2 * eta, y))
    information = np.eye(size)[..., None] * diagonal - (0 if rank_one is None else rank_one * rank_one[:, None])
    below, above = (family.expansion(eta + sign * steps, y)[1] for sign in (-1, 1))
    assert_allclose(information, (below - above) / 2e-5, atol=1e-8)
