"""The generated model has the same density on NumPy arrays as under JAX."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats

import bndsl
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.sampling.evaluation import log_probability, numpy_model
from bndsl_compiler.sampling.executables import double_precision
from bndsl_compiler.sampling.loading import model_function
from bndsl_compiler.sampling.quantiles import range_probability

EVERY_KIND = """
    Q, K : {a, b}
    X, Y : real[2]
    input u
    Q ~ Bernoulli(0.3)
    X ~ N([1, -1], [[2, 0.5], [0.5, 1]])
    Y | Q = a ~ N(W·X, sd = [1, 2])
    Y | otherwise ~ N(X + log(u)·[1, 2], [[2, 1], [1, 2]])
    Z ~ N([1, 2]·Y, v[Q])
    K ~ Cat(softmax([0, 1] + [0, 0.3]·Z))
    C ~ Poisson(exp(r[K] + 0.1·X.1))
    W = [[1, 0], [0.5, 2]]
    v = [1, 4]
    r = [0, 1]
"""


def test_every_site_has_the_density_that_numpyro_gives_it():
    network, parameters = bndsl.loads(EVERY_KIND).acting
    rng, inputs = np.random.default_rng(0), {"u": np.array(3.0)}
    values = {"X": rng.normal(size=(5, 2)), "Y": rng.normal(size=(5, 2)), "Z": rng.normal(size=5)}
    values |= {"Q": np.array([0, 1, 1, 0, 1]), "K": np.array([1, 1, 0, 0, 1]), "C": np.arange(5.0)}
    found = {}

    def choose(name, distribution):
        found[name] = distribution
        return values[name]

    numpy_model(network, parameters, inputs)(choose)
    with double_precision():
        for name, site in handlers.trace(model_function(network, parameters)).get_trace(inputs | values).items():
            if site["type"] == "sample":
                own = found[name].log_prob if name in "XYZ" else lambda x, d=found[name]: log_probability(d, x)
                np.testing.assert_allclose(own(values[name]), site["fn"].log_prob(site["value"]), rtol=1e-12)
    assert isinstance(found["Y"].loc, np.ndarray)


@pytest.mark.parametrize(("rate", "threshold"), [(3, 4), (3, 40), (1e6, 1.01e6), (0, 0)])
def test_an_upper_tail_keeps_its_digits(rate, threshold):
    found = range_probability(dist.Poisson(np.array(float(rate))), Range.tail(">", threshold))
    assert found == pytest.approx(stats.poisson.sf(threshold, rate), rel=1e-3, abs=0)
