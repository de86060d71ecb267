"""Exports of links, derived names and the other families: a table where one exists, and otherwise a refusal by name."""

import pytest
from numpy.testing import assert_allclose

import bndsl
from bndsl_grammar.diagnostics import Error

COIN = "Q : {a, b}\nQ ~ Cat([0.3, 0.7])\n"


def exported(tmp_path, text):
    (tmp_path / "m.bn").write_text(COIN + text, encoding="utf-8")
    model = bndsl.load(tmp_path / "m.bn")
    model.save(tmp_path / "m.xdsl")
    return model, bndsl.load(tmp_path / "m.xdsl")


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        ("Y ~ Gamma(shape = 1, rate = 2)", "Gamma variables"),
        ("Y | Q = a ~ N(0, 1)\nY | Q = b ~ StudentT(3, 0, scale = 1)", "StudentT variables"),
        ("Y ~ N(0, 1) censored if Q = a", "censored variables"),
        ("X ~ N(0, 1)\nY ~ N(exp(X), 1)", "Gaussians with a link"),
        ("X ~ N(0, 1)\nY ~ Bernoulli(logistic(X))", "logistic nodes with continuous parents"),
        ("X ~ N(0, 1)\nY := X > 1 or Q = a", "comparisons of numbers"),
        ("P ~ Beta(1, 1)\nY ~ Bernoulli(P)", "Bernoulli nodes with continuous parents"),
        ("Y[t] ~ Bernoulli([0.1, 0.2][t % 2])", "cycles"),
        ("input Y[1]\nY[t] ~ Bernoulli([0.1, 0.2][Y[t-1]])", "steps that are inputs"),
    ],
)
def test_what_a_format_cannot_hold_is_named(tmp_path, text, feature):
    with pytest.raises(Error, match=f"cannot hold {feature}: `Y`"):
        exported(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "Y : {no, yes}\nY ~ Bernoulli(Phi([-1, 2][Q]))",
        "Y : {no, mid, yes}\nY ~ Ordinal([0, 1][Q], [-1, 0.5])",
        "Y : {no, yes}\nY ~ Bernoulli(p[Q])\np[Q] := 1 - exp(-lam[Q])\nlam = [1, 2]",
        "Y : {no, yes}\nY ~ NoisyOr(logistic(k) if Q = a, 0.1·k)\nk = 0.5",
    ],
)
def test_a_node_with_discrete_parents_is_written_as_its_table(tmp_path, text):
    model, again = exported(tmp_path, text)
    assert_allclose(again.query("Y")["Y"].probs["yes"], model.query("Y")["Y"].probs["yes"], rtol=1e-9)
