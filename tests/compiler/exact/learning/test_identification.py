from dataclasses import replace

import numpy as np
import pytest

from bndsl_compiler.exact.learning import api
from bndsl_compiler.exact.learning.degenerate.identification import identify
from bndsl_compiler.ir.expressions import with_derived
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


PANEL = "input x; hidden u : real[2]; u ~ N(m, G); y[t] ~ N(u.1 + u.2·x[t], v)"
TREND = (
    "hidden l, s; l[1] ~ N(0, 9); s[1] ~ N(0, 9); l[t] ~ N(l[t-1] + s[t-1], a); s[t] ~ N(s[t-1], b); y[t] ~ N(l[t], v)"
)
MOVING = "hidden e; e[t] ~ N(0, v); y[1] ~ N(0, 9); y[t] ~ N(c + e[t] + w·e[t-1], 0)"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        pytest.param("hidden u; u ~ N(0, s); y[t] ~ N(a + u, v); s = 1e-12; a = 0; v = 1", 3, id="random-intercept"),
        pytest.param(f"{PANEL}; m = [0, 0]; G = [[1e-13, 0], [0, 1e-25]]; v = 1", 6, id="random-slope"),
        pytest.param(f"{TREND}; a = 1e-14; b = 1e-18; v = 1", 3, id="straight-trend"),
        pytest.param(f"{MOVING}; c = 0; w = -1; v = 1", 3, id="unit-root"),
    ],
)
def test_a_singular_point_does_not_lower_the_count(text, count):
    program, (x, y) = program_of(text), np.random.default_rng(0).normal(size=(2, 60))
    rows = rows_of({"y": y} | ({"x": 1e6 * x} if "input" in text else {}), bounds=range(0, 61, 10))
    found = identify(program.network, program.parameters, rows)
    assert (found.count, found.unidentified) == (count, ())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("text", "count", "unidentified"),
    [
        ("u ~ N(0, v); c ~ Poisson(exp(a + b·x + u))", 3, ""),
        ("u ~ N(0, 1); c ~ Poisson(exp(a + b·x + s·u))", 3, ""),
        ("u ~ N(0, 1); c ~ Poisson(exp(a + b^3·x + s·u))", 3, ""),
        ("hidden e; u ~ N(0, 1); e ~ N(s·u, 0.001); c ~ Poisson(exp(a + b·x + e))", 3, ""),
        ("u ~ N(0, v); w ~ Weibull(shape = k, scale = exp(a + b·x + u))", 4, ""),
        ("u ~ N(0, v); y ~ StudentT(k, u + 1e5·x, scale = 1e5)", 2, ""),
        ("u ~ N(0, v); c ~ Binomial(20, logistic(a + b·x + u))", 3, ""),
        ("u ~ N(0, v); c ~ Poisson(exp(a + b·x + s·u))", 3, "vs"),
        ("u ~ N(0, v); w ~ LogNormal(b·x + u, var = k)", 2, "vk"),
        ("u ~ N(0, v); B ~ Bernoulli(Phi(a + b·x + u))", 2, "vab"),
        ("u ~ N(0, v); B ~ Bernoulli(logistic(a + u))", 1, "va"),
    ],
)
def test_a_vanishing_gaussian_above_another_family(text, count, unidentified, seed):
    program, rng = program_of(f"hidden u; {'input x; ' * ('·x' in text)}{text}"), np.random.default_rng(seed)
    x, given = rng.normal(size=100), {"v": 1e-13, "s": 1e-13, "a": 1.0, "b": 0.4, "k": 3.0}
    columns = {"x": x, "c": 1.0 * rng.binomial(20, np.exp(1 + 0.4 * x) / 20), "B": rng.integers(2, size=100)}
    columns |= {"w": np.exp(1 + 0.4 * x) * rng.weibull(3, 100), "y": 1e5 * (x + rng.standard_t(3, 100))}
    network = program.network
    values = {name: np.asarray(given.get(name, value)) for name, value in program.parameters.items()}
    rows = rows_of({name: column for name, column in columns.items() if name in network.variables})
    found = api.identify(network, with_derived(network.parameters, values), rows)
    assert (found.count, set(found.unidentified)) == (count, set(unidentified))
