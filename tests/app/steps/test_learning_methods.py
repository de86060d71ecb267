"""`learn` names the optimiser that ran."""

import numpy as np
import pytest

import bndsl

HIDDEN = "hidden h\nh ~ N(0, 1)\nx ~ N(h, v)\ny ~ N(w·h, 1)"


@pytest.mark.parametrize(
    ("text", "options", "method"),
    [
        ("input x\ny ~ N(b + w·x, v)", {}, "closed form"),
        ("x ~ N(m, s)\ny ~ N(m, v)", {}, "weighted least squares"),
        ("input x\nK : 0..1\nK ~ Cat(softmax(b + w·x))", {}, "Newton's method"),
        (HIDDEN, {}, "Fisher scoring"),
        (HIDDEN, {"tolerance": 0, "iterations": 2}, "EM"),
        (HIDDEN + "\nprior w ~ N(0, 1)", {}, "EM"),
    ],
)
def test_the_output_names_the_method(text, options, method):
    common, x, y, noise = np.random.default_rng(0).normal(size=(4, 80))
    fit = bndsl.loads(text).learn({"x": common + x, "y": common + y, "K": 1 * (x > noise)}, **options)
    assert fit.method == method
    assert method in repr(fit)
