"""Queries on random networks, against enumeration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.static import filtering
from bndsl_compiler.exact.static.flat import FlatTree
from bndsl_compiler.exact.static.query import joint, marginals, most_probable
from bndsl_compiler.ir.questions import Question, Target
from bndsl_compiler.ir.ranges import Range
from tests.compiler.exact.static.helpers import compiled, evidence, question, scene
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import random_network

pytestmark = pytest.mark.filterwarnings("error")
CLOSE = {"rtol": 1e-8, "atol": 1e-8}


def assert_marginals(found, expected):
    for name in expected.network.discrete:
        assert_allclose(found.marginals[name], expected.probs(name), **CLOSE)
    for name in expected.network.continuous:
        mean, cov = expected.moments(name)
        assert_allclose(found.marginals[name].mean, mean, **CLOSE)
        assert_allclose(found.marginals[name].cov, cov, **CLOSE)
    if not expected.hit_point_mass:
        assert_allclose(found.log_evidence, expected.log_evidence, **CLOSE)


@pytest.mark.parametrize("zeros", [0, 0.3])
@pytest.mark.parametrize("seed", range(40))
def test_marginals_match_enumeration(seed, zeros):
    _, truth, told = scene(seed, zeros)
    assert_marginals(marginals(*compiled(truth.text()), question(truth.nodes, *told)), posterior(truth, *told))


@pytest.mark.parametrize("zeros", [0, 0.4])
@pytest.mark.parametrize("seed", range(20))
def test_stages_of_any_length_give_one_answer(seed, zeros, monkeypatch):
    monkeypatch.setattr(filtering, "STAGE_SIZE", 1 + seed % 3)
    _, truth, told = scene(seed, zeros, discrete=2, continuous=9)
    assert_marginals(marginals(*compiled(truth.text()), question(truth.nodes, *told)), posterior(truth, *told))


@pytest.mark.parametrize("seed", range(20))
def test_the_same_variables_given_again(seed):
    rng = np.random.default_rng(seed)
    truth = random_network(rng, 7, 0, most_parents=3, zeros=0.2)
    network, parameters = compiled(truth.text())
    drawn = truth.sample(rng, 4)
    for row in range(4):
        given = {name: drawn[name][row] for name in truth.discrete[seed % 3 :: 3]}
        told = given, {truth.discrete[0]: rng.random(truth.nodes[truth.discrete[0]].size)} if seed % 2 else {}
        assert_marginals(marginals(network, parameters, question(truth.nodes, *told)), posterior(truth, *told))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("flat", [True, False], ids=["flat", "no-room-for-index-maps"])
def test_the_same_unknowns_asked_again(seed, flat, monkeypatch):
    monkeypatch.setattr(FlatTree, "fits", lambda tree: flat)
    rng = np.random.default_rng(seed)
    truth = random_network(rng, 7, 0, most_parents=3, zeros=0.2)
    network, parameters = compiled(truth.text())
    drawn, seen = truth.sample(rng, 5), truth.discrete[seed % 3 :: 3]
    unknown = [name for name in reversed(truth.discrete) if name not in seen]
    for row, values in enumerate([parameters] * 3 + [dict(parameters)] * 2):
        told = {name: drawn[name][row] for name in seen}, {unknown[0]: rng.random(truth.nodes[unknown[0]].size)}
        told = told if seed % 2 else told[:1]
        found, expected = marginals(network, values, question(unknown, *told)), posterior(truth, *told)
        assert list(found.marginals) == unknown
        assert_allclose(found.log_evidence, expected.log_evidence, **CLOSE)
        for name in unknown:
            assert_allclose(found.marginals[name], expected.probs(name), **CLOSE)


@pytest.mark.parametrize("seed", range(25))
def test_joint_matches_enumeration(seed):
    rng, truth, told = scene(seed, zeros=0.2)
    discrete, continuous = list(rng.permutation(truth.discrete)[:3]), list(rng.permutation(truth.continuous)[:2])
    found = joint(*compiled(truth.text()), question([continuous[0], *discrete, continuous[1]], *told))
    expected = posterior(truth, *told)
    mean, cov = expected.moments(*continuous)
    assert_allclose(found.probs, expected.probs(*discrete), **CLOSE)
    assert_allclose(found.moments.mean, mean, **CLOSE)
    assert_allclose(found.moments.cov, cov, **CLOSE)


@pytest.mark.parametrize("seed", range(25))
def test_map_matches_enumeration(seed):
    rng, truth, told = scene(seed, zeros=0.2, discrete=5, continuous=2)
    names = list(rng.permutation(truth.discrete)[: 1 + seed % 5])
    found = most_probable(*compiled(truth.text()), question(names, *told))
    chances = posterior(truth, *told).probs(*names)
    assert_allclose([found.prob, chances[tuple(found.states[name] for name in names)]], chances.max(), **CLOSE)


@pytest.mark.parametrize("seed", range(15))
def test_components_and_tails_match_enumeration(seed):
    _, truth, told = scene(seed)
    name, expected = truth.continuous[-1], posterior(truth, *told)
    asked = (
        Target("whole", name),
        Target("above", name, 0, Range.tail(">", 0.3)),
        Target("below", name, 0, Range.tail("<=", 0.3)),
    )
    found = marginals(*compiled(truth.text()), Question(asked, evidence(*told))).marginals
    above = expected.above(name, 0, 0.3)
    assert_allclose([found["above"], found["below"]], [above, 1 - above], **CLOSE)
    listed = found["whole"].components
    assert (np.diff(listed.weights) <= 0).all() and listed.weights[-1] > 0

    def characteristic(weights, means, covs):
        return weights @ np.exp(0.4j * means.sum(axis=1) - 0.08 * covs.sum(axis=(1, 2)))

    assert_allclose(characteristic(listed.weights, listed.means, listed.covs), characteristic(*expected.mixture(name)))


@pytest.mark.parametrize("seed", range(20))
def test_the_order_of_lines_does_not_matter(seed):
    rng, truth, told = scene(seed, zeros=0.3)
    first, second = (marginals(*compiled(truth.text(order)), question(truth.nodes, *told)) for order in (None, rng))
    assert_allclose(second.log_evidence, first.log_evidence, atol=1e-10)
    assert_marginals(second, posterior(truth, *told))


@pytest.mark.parametrize("seed", range(30))
def test_units_do_not_matter(seed):
    rng, truth, (given, soft, do) = scene(seed, zeros=0.25)
    units = {name: 10.0 ** rng.integers(-9, 10) for name in truth.continuous}
    given_there, do_there = ({name: value * units.get(name, 1) for name, value in d.items()} for d in (given, do))
    found = marginals(*compiled(truth.rescaled(units).text()), question(truth.nodes, given_there, soft, do_there))
    expected = posterior(truth, given, soft, do)
    for name in truth.discrete:
        assert_allclose(found.marginals[name], expected.probs(name), **CLOSE)
    for name, unit in units.items():
        mean, cov = expected.moments(name)
        assert_allclose(found.marginals[name].mean / unit, mean, **CLOSE)
        assert_allclose(found.marginals[name].cov / unit**2, cov, **CLOSE)
