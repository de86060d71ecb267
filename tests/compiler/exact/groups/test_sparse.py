"""The sparse factor equals a dense one, whichever kinds of round the levels call for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.groups.sparse import SparsePattern


def crossed(*sizes):
    return lambda rng, rows: [rng.integers(size, size=rows) for size in sizes]


def nested(rng, rows):
    inner = rng.integers(300, size=rows)
    return [inner // 3, inner, inner, inner // 30]


def chained(rng, rows):
    one = rng.integers(400, size=rows)
    return [one, one + rng.integers(3, size=rows)]


@pytest.mark.parametrize(
    ("levels", "rows"),
    [
        pytest.param(crossed(5, 7), 40, id="small"),
        pytest.param(crossed(200), 300, id="one-group-with-empty-levels"),
        pytest.param(nested, 900, id="nested-with-slopes"),
        pytest.param(crossed(300, 90, 4), 9000, id="crossed-densely"),
        pytest.param(crossed(300, 20), 9000, id="crossed-with-a-small-group"),
        pytest.param(crossed(500, 400), 900, id="crossed-thinly"),
        pytest.param(chained, 1500, id="neighbours"),
    ],
)
def test_the_factor_matches_a_dense_inverse(levels, rows):
    rng = np.random.default_rng(0)
    codes = np.array(levels(rng, rows))
    ends = (codes.max(axis=1) + 1).cumsum()
    cliques, size = codes + np.append(0, ends[:-1])[:, None], ends[-1]
    loadings = rng.normal(size=cliques.shape)
    blocks, dense = loadings[:, None] * loadings, np.eye(size)
    np.add.at(dense, (cliques[:, None], cliques), blocks)

    factor, right = SparsePattern(cliques, size).factor(blocks), rng.normal(size=(size, 3))

    assert factor.log_det == pytest.approx(np.linalg.slogdet(dense)[1], rel=1e-12)
    assert_allclose(factor.solve(right), np.linalg.solve(dense, right), atol=1e-12)
    assert_allclose(factor.covariances(), np.linalg.inv(dense)[cliques[:, None], cliques], atol=1e-12)
