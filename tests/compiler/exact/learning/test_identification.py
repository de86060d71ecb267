from dataclasses import replace

import numpy as np
import pytest

from bndsl_compiler.exact.learning.degenerate.identification import identify
from tests.compiler.exact.learning.fitting import declared, mixed_columns, program_of, rows_of, simulated

COLUMNS = mixed_columns()
CLASSES = "hidden K : 1..2; K ~ Cat(p); A ~ Bernoulli(a[K]); B ~ Bernoulli(b[K])"
FACTORS = "hidden Z : real[{}]; X : real[{}]; Z ~ N(0, 1); X ~ N(m + W·Z, S); {} S"


@pytest.mark.parametrize(
    ("text", "count", "unidentified"),
    [
        pytest.param("hidden K : 1..3; X : real[2]; K ~ Cat(p); X ~ N(m[K], S[K])", 17, "", id="mixture"),
        pytest.param("hidden K : 1..3; X : real[2]; K ~ Cat(p); X ~ N(m[K], S[K]); tied S", 11, "", id="tied"),
        pytest.param(FACTORS.format(3, 8, "diag"), 8 + 24 + 8 - 3, "W", id="factors-rotate"),
        pytest.param(FACTORS.format(2, 5, "spherical"), 5 + 10 + 1 - 1, "W", id="components-rotate"),
        pytest.param(FACTORS.format(2, 3, "diag"), 3 + 6, "WS", id="more-factors-than-moments"),
        pytest.param(FACTORS.format(7, 30, "diag"), 30 + 210 + 30 - 21, "W", id="many-rotations-among-many"),
        pytest.param("hidden K : 1..2; K ~ Cat(p); C ~ Poisson(r[K]); D ~ Poisson(exp(a[K]))", 5, "", id="counts"),
        pytest.param(CLASSES, 3, "pab", id="two-symptoms-are-too-few"),
        pytest.param(f"{CLASSES}; C ~ Bernoulli(c[K])", 7, "", id="three-are-enough"),
        pytest.param("hidden z; z ~ N(m, v); x ~ N(z, s)", 2, "vs", id="only-a-sum-of-variances"),
        pytest.param("hidden z; x ~ N(m, s); z ~ N(w·x, v)", 2, "", id="nothing-below"),
        pytest.param("hidden z; z[1] ~ N(0, 9); z[t] ~ N(z[t-1], q); y[t] ~ N(z[t], r)", 2, "", id="local-level"),
        pytest.param("hidden z; z[1] ~ N(0, u); z[t] ~ N(a·z[t-1], q); y[t] ~ N(c·z[t], r)", 4, "uqc", id="no-scale"),
        pytest.param("x ~ N(m, s); hidden K : 1..2; K ~ Cat(softmax(b + V·x)); y ~ N(a[K], v)", 7, "", id="softmax"),
    ],
)
def test_hidden_variables(text, count, unidentified):
    network, values, rows = simulated(text)
    found = identify(network, values, rows)
    assert (found.count, set(found.unidentified)) == (count, set(unidentified))


@pytest.mark.parametrize(
    ("text", "changes", "count", "unidentified"),
    [
        ("y ~ N(a[Q] + b[R] + w·x, v)", {}, 6, ""),
        ("Y ~ N(m[Q] + W·X, S[R]); diag S; W = [[?, 0], [1, ?]]", {}, 12, ""),
        ("C ~ Cat(T[Q, R])", {"R": COLUMNS["Q"] // 2}, 6, ""),
        ("C ~ Cat(softmax(b + V·x))", {}, 4, ""),
        ("y ~ N(a + b·x + c·z, v); prior b ~ N(0, 1)", {"z": 2 * COLUMNS["x"]}, 3, "bc"),
        ("y ~ N(3, 1)", {}, 0, ""),
    ],
)
def test_complete_rows(text, changes, count, unidentified):
    program = program_of(declared(text))
    values = {name: np.where(np.isnan(value), 0.3, value) for name, value in program.parameters.items()}
    found = identify(program.network, values, rows_of(COLUMNS | changes))
    assert (found.count, set(found.unidentified)) == (count, set(unidentified))


def test_columns_that_are_never_observed_together():
    network, values, rows = simulated("X : real[2]; X ~ N(m, S)")
    apart = np.where(np.arange(rows.count) % 2 == [[0], [1]], np.nan, rows.columns["X"])
    found = identify(network, values, replace(rows, columns={"X": apart}))
    assert (found.count, found.unidentified) == (4, ("S",))


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_change_nothing(unit):
    network, values, rows = simulated(FACTORS.format(2, 6, "diag"))
    values = {**values, "m": (values["m"] + 1e4) * unit, "W": values["W"] * unit, "S": values["S"] * unit**2}
    assert identify(network, values, replace(rows, columns={"X": (rows.columns["X"] + 1e4) * unit})).count == 23
