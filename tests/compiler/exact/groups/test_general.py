"""Grouped models of any kind, against enumeration, a dense joint Gaussian and SciPy's quadrature."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.check.program import check
from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.rows import Levels, Rows
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from tests.oracles.unrolled_groups import ROWS, Unrolled, random_nodes, random_table, random_values, text_of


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

    posterior = GroupedModel(network, rows, every=True).posterior(values, np.arange(ROWS))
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
