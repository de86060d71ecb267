import numpy as np
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import bndsl
from bndsl_compiler.ir.transforms.hoist import hoist_numbers
from bndsl_compiler.sampling.executables import _checksum, double_precision
from bndsl_compiler.sampling.loading import model_function

TEXT = """
V : real[2]
A ~ Bernoulli({})
V ~ N([0, {}], [[1, 0], [0, 1]])
X ~ N({} - V.2, sd = 2)
Y ~ N({}·X + 3, 0.5)
"""


def hoisted(*numbers):
    model = bndsl.loads(TEXT.format(*numbers))
    return hoist_numbers(model.network, model.program.parameters)


def test_models_that_differ_in_their_numbers_share_one_network():
    network, values = hoisted(0.3, 1, 60, -0.8)
    other, others = hoisted(0.25, 2, 1, 7)
    assert _checksum(network) == _checksum(other)
    row = {"A": np.array([1]), "V": np.array([[0.5, 1.5]]), "X": np.array([2.0]), "Y": np.array([15.0])}
    with double_precision():
        found, _ = log_density(model_function(network, values), (row, others), {}, {})
    normals = stats.norm.logpdf([0.5, 1.5, 2, 15], [0, 2, 1 - 1.5, 7 * 2 + 3], [1, 1, 2, 0.5**0.5])
    assert_allclose(found, np.log(0.25) + normals.sum(), rtol=1e-12)
