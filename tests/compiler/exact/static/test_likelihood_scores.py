"""The scores of likelihood nodes, held to differences of each row's log likelihood."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.exact.node_scope import node_scope_of
from bndsl_compiler.exact.static.batch import row_logliks
from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.exact.static.plan import plan_inference
from bndsl_compiler.exact.static.scores import family_query, node_scores
from bndsl_compiler.ir.parameters import Kind
from tests.compiler.exact.static.helpers import compiled, rows_of

START = "input x\ninput lost : {no, yes}\nK : {a, b}\nK ~ Cat([0.3, 0.7])\nc = [-0.5, 0.4]\nb = 0.3\n"
NUMBERS, STATES = [1.0, 3, np.nan, 2], [0, 1, -1, 1]


@pytest.mark.parametrize(
    ("lines", "y"),
    [
        ("Y ~ Weibull(shape = k, scale = x·exp(c[K] + b·x)) censored if lost = yes\nk = 1.5", NUMBERS),
        ("Y ~ N(c[K] + b·x, sd = s) censored below if lost = yes\ns = 1.5", NUMBERS),
        (
            "Y | K = a ~ Binomial(5, p)\nY | K = b ~ NegBinomial(mean = exp(c[K] + b·x), shape = k)\nk = 2\np = 0.3",
            NUMBERS,
        ),
        ("Y ~ Bernoulli(Phi(c[K] + b·x))", STATES),
        ("Y : 1..3\nY ~ Ordinal(c[K] + b·x, cuts)\ncuts = [0, 1]", [0, 1, -1, 2]),
    ],
)
def test_scores_match_differences(lines, y):
    network, parameters = compiled(START + lines + "\n")
    rows, node = rows_of(x=[0.5, 1, 2, 1.5], lost=[0, 1, 0, 0], Y=y), node_scope_of(network, "Y")
    plan = plan_inference(network, pattern_of_rows(network, rows), [family_query(node)], rows=rows.count)
    inference, wanted = Inference(plan, parameters, rows), {n for n, p in network.parameters.items() if not p.literal}
    found = node_scores(inference, 0, node, parameters, wanted, inference.collect().beliefs()[plan.sources[0].scope])
    assert {name for name, _ in found} == wanted
    for name, scores in found:
        value = parameters[name]
        if network.parameters[name].kind is Kind.PROBABILITY:
            scores = scores[..., 1] / value - scores[..., 0] / (1 - value)
        for step, score in zip(1e-5 * np.eye(value.size), scores.reshape(rows.count, -1).T, strict=True):
            moved = ({**parameters, name: value + sign * step.reshape(value.shape)} for sign in (1, -1))
            above, below = (row_logliks(network, one, rows) for one in moved)
            assert_allclose(score, (above - below) / 2e-5, atol=1e-7)
