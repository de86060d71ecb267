import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl


def marginal(means, variances):
    return bndsl.loads(f"Q ~ Bernoulli(0.25)\nX ~ N(m[Q], v[Q])\nm = {means}\nv = {variances}").query("X")["X"]


def test_a_mixture_has_the_density_and_distribution_of_its_parts():
    found, x = marginal([0, 5], [1, 4]), np.array([-30, -1, 2.5, 9])
    assert_allclose(found.pdf(x), 0.75 * stats.norm.pdf(x) + 0.25 * stats.norm.pdf(x, 5, 2), rtol=1e-12)
    assert_allclose(found.cdf(x), 0.75 * stats.norm.cdf(x) + 0.25 * stats.norm.cdf(x, 5, 2), rtol=1e-12)
    assert_allclose(found.cdf(found.quantile([1e-9, 0.3, 0.99])), [1e-9, 0.3, 0.99], rtol=1e-10)
    assert_allclose(found.mixture, [(0.75, 0, 1), (0.25, 5, 4)])
    assert type(found.mean) is type(found.pdf(0)) is type(found.quantile(0.5)) is float


def test_a_point_mass_is_a_step():
    found = marginal([0, 1], [0, 1])
    assert found.cdf(0) - found.cdf(-1e-300) == pytest.approx(0.75)
    assert found.quantile(0.5) == 0
    assert found.pdf(0) == np.inf
    assert found.pdf(1) == pytest.approx(0.25 * stats.norm.pdf(0))


def test_a_vector_has_a_joint_density_and_scalar_components():
    found = bndsl.loads("X : real[a, b]\nX ~ N([1, 2], [[2, 1], [1, 3]])").query("X")["X"]
    points = [[0, 0], [1, 3]]
    assert_allclose(found.pdf(points), stats.multivariate_normal([1, 2], [[2, 1], [1, 3]]).pdf(points))
    assert found.components()["X.b"].quantile(0.975) == pytest.approx(stats.norm.ppf(0.975, 2, 3**0.5))
    with pytest.raises(bndsl.Error, match="components"):
        found.cdf(0)


def test_a_mixed_joints_frame_has_every_target_whatever_its_name():
    frame = bndsl.loads("prob ~ Bernoulli(0.25)\nX ~ N([0, 4][prob], 1)").joint(["prob", "X"]).to_frame()
    assert frame["prob"].to_list() == ["0", "1", None]
    assert frame["prob_2"].to_list()[:2] == pytest.approx([0.75, 0.25])
    assert frame["target", "mean", "cov X"].row(2) == ("X", pytest.approx(1), pytest.approx(4))
