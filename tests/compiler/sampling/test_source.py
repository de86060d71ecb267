"""The generated module, held to densities that SciPy computes from the plain description of each model."""

import ast
import sys
from itertools import pairwise

import jax
import numpy as np
import numpyro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import special, stats

import bndsl
from bndsl_compiler.sampling.executables import compiler_options, double_precision
from bndsl_compiler.sampling.generator.helpers import cholesky
from bndsl_compiler.sampling.generator.text import Identifiers, string
from bndsl_compiler.sampling.loading import load_module
from bndsl_compiler.sampling.source import numpyro_source
from tests.oracles.random_networks import Discrete, random_network


@pytest.fixture(autouse=True)
def in_double_precision():
    with double_precision():
        yield


def quickly(function):
    """One compilation, where running op by op would make hundreds."""
    return jax.jit(function, compiler_options=compiler_options(0))


def source_of(text):
    return numpyro_source(*bndsl.loads(text).acting)


def density(text, data):
    return quickly(lambda: log_density(bndsl.loads(text).to_numpyro(), (data,), {}, {})[0])()


def sites(text, **arguments):
    model = numpyro.handlers.seed(bndsl.loads(text).to_numpyro(), 0)
    trace = numpyro.handlers.trace(model).get_trace
    return jax.device_get(quickly(lambda: {name: site["value"] for name, site in trace(**arguments).items()})())


def normal(x, mean, variance):
    return stats.norm.logpdf(x, mean, np.sqrt(variance)).sum()


@pytest.mark.parametrize("seed", range(3))
def test_density_of_a_random_network(seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, cases=0.5)
    columns, expected = network.sample(rng, 4), 0.0
    for row in range(4):
        for name, node in network.nodes.items():
            index = tuple(columns[parent][row] for parent in node.parents)
            if isinstance(node, Discrete):
                expected += np.log(node.table[index][columns[name][row]])
            else:
                mean = node.offset[index] + sum(w[index] @ columns[p][:, row] for p, w in node.weights.items())
                expected += stats.multivariate_normal.logpdf(columns[name][:, row], mean, node.cov[index])
    data = {
        name: column.T if column.ndim == 2 and len(column) > 1 else column.ravel() for name, column in columns.items()
    }
    assert_allclose(density(network.text(), data), expected, rtol=1e-12)


def test_density_with_inputs_gates_and_deviations():
    text = """
        input x
        input G : {u, v}
        Rain : {yes, no}
        K : 1..3
        V : real[2]
        Rain ~ Bernoulli(0.2)
        Y ~ N(a[G] - 2·log(x) + x^2, q·x)
        K ~ Cat(softmax(b + w·Y))
        V ~ N([1, 2]·Y, sd = [0.5, 3])
        Z ~ N(V.2 - Y, sd = 2)
        a = [1, 4]
        q = 0.3
        b = [0, 1, -1]
        w = [0, 0.5, 1]
    """
    expected = np.log(0.2) + normal(5.0, 4 - 2 * np.log(1.5) + 2.25, 0.45) + special.log_softmax([0, 3.5, 4])[1]
    expected += normal([4, 9], [5, 10], [0.25, 9]) + normal(1, 4, 4)
    data = {"x": 1.5, "G": 1, "Rain": 0, "Y": 5.0, "K": 1, "V": np.array([4.0, 9.0]), "Z": 1.0}
    assert_allclose(density(text, data), expected, rtol=1e-12)


SERIES = """
    Z : {calm, storm}
    input U
    level ~ N(0, 4)
    Z[1] ~ Cat([0.6, 0.4])
    Z[t] ~ Cat(A[Z[t-1]])
    Y[1..2] ~ N(level, 100)
    Y[t] ~ N(level + mu[Z[t]] + 0.5·Y[t-1] - 0.25·Y[t-2] + 2·U[t-1] + 0.1·t, v[Z[t]])
    A = [[0.9, 0.1], [0.3, 0.7]]
    mu = [0, 3]
    v = [1, 2]
"""


def test_density_of_sequences_with_lags_first_steps_and_a_static_parent():
    rng = np.random.default_rng(0)
    z, (y, u), level = rng.integers(2, size=(6, 3)), rng.normal(size=(2, 6, 3)), rng.normal(size=3)
    means = level + 3 * z[2:] + 0.5 * y[1:-1] - 0.25 * y[:-2] + 2 * u[1:-1] + 0.1 * np.arange(3, 7)[:, None]
    expected = normal(level, 0, 4) + normal(y[:2], level, 100) + normal(y[2:], means, 1 + z[2:])
    expected += np.log([0.6, 0.4])[z[0]].sum() + np.log([[0.9, 0.1], [0.3, 0.7]])[z[:-1], z[1:]].sum()
    assert_allclose(density(SERIES, {"Z": z, "Y": y, "U": u, "level": level}), expected, rtol=1e-12)


def test_empty_cells_are_drawn_and_the_rest_kept():
    drawn = sites(SERIES, data={"U": np.zeros(3), "Y": np.array([1.0, np.nan, 2.0]), "Z": np.array([-1, 1, 1])})
    assert drawn["Y"][[0, 2]].tolist() == [1, 2] and np.isfinite(drawn["Y"][1])
    assert drawn["Z"][0] in (0, 1) and drawn["Z"][1:].tolist() == [1, 1]


def test_utilities_are_deterministic_sites():
    text = """
        H : {ill, well}
        decision D[t] : {treat, wait} | H[t]
        H[1] ~ Cat([0.5, 0.5])
        H[t] ~ Cat(T[H[t-1], D[t-1]])
        utility Cost[t] = cost[D[t]]
        utility Sale = price[H[3]]
        T = [[[0.5, 0.5], [0.9, 0.1]], [[0.1, 0.9], [0.2, 0.8]]]
        cost = [-100, 0]
        price = [300, 1000]
        horizon 3
    """
    drawn = sites(text, rows=40)
    assert set(drawn["D"].ravel()) == {0, 1}
    assert_allclose(drawn["Cost"], np.array([-100, 0])[drawn["D"]])
    assert_allclose(drawn["Sale"], np.array([300, 1000])[drawn["H"][2]])


@pytest.mark.filterwarnings("ignore:.*draws are arbitrary")
def test_unset_parameters_are_drawn_within_their_constraints():
    text = """
        Q : 1..3
        X, Y, Z : real[2]
        Q ~ Cat(pi)
        X ~ N(m[Q], S[Q])
        Y ~ N(A·X, R)
        Z ~ N(Y, F)
        pi = [0.2, ?, ?]
        A = [[1, 1], [0, ?]]
        tied S
        diag S
        spherical R
        prior m ~ N(50, 0.01)
    """
    values = load_module(source_of(text)).parameter_values
    drawn = jax.device_get(quickly(numpyro.handlers.seed(values, 0))())
    pi, m, tied, weights, spherical, full = map(drawn.get, ["pi", "m", "S", "A", "R", "F"])
    assert_allclose([pi[0], pi.sum()], [0.2, 1])
    assert m.shape == (3, 2) and np.abs(m - 50).max() < 0.5
    assert_allclose(tied, np.broadcast_to(np.diag(np.diag(tied[0])), (3, 2, 2)))
    assert weights.ravel()[:3].tolist() == [1, 1, 0]
    assert_allclose(spherical, spherical[0, 0] * np.eye(2))
    assert full[0, 1] != 0 and np.linalg.eigvalsh(full).min() > 0


def test_singular_noise_keeps_draws_on_their_line():
    drawn = sites("X : real[2]\nX ~ N([0, 1], [[1, 2], [2, 4]])\nY ~ N(X.2 - 2·X.1, 0)", rows=50)
    assert_allclose(drawn["Y"], 1, rtol=1e-12)
    assert drawn["X"].std() > 0.5


@given(st.integers(0, 1000), st.integers(0, 4))
def test_cholesky_of_any_rank_and_units(seed, rank):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-6, 7, 4)
    root = rng.integers(-3, 4, (4, rank)) * units[:, None]
    found = np.asarray(jax.jit(cholesky)(root @ root.T))
    assert_allclose((found @ found.T - root @ root.T) / np.outer(units, units), 0, atol=1e-10)
    assert np.count_nonzero(np.diag(found)) == (rank and np.linalg.matrix_rank(root / units[:, None]))


AWKWARD = [
    "lambda",
    "None",
    "jnp",
    "given",
    "sum",
    "__debug__",
    "rows_0",
    "ﬁ",
    "fi",
    "ℌ",
    "H",
    "2x",
    "a b",
    "a_b",
    "年龄",
]
AWKWARD += ['"); raise SystemExit("', "'''", '"""', "{x}", "back\\slash", "# no"]


def test_names_stay_text():
    lines = [f"`{AWKWARD[0]}` ~ N(0, 0)", 'Q : {"it\'s", "\\"}', "Q ~ Cat([0, 1])"]
    lines += [f"`{name}` ~ N(`{before}` + 1, 0)" for before, name in pairwise(AWKWARD)]
    lines += ['Y | Q = "\\" ~ N(`ﬁ` - `fi`, 0)', "Y | otherwise ~ N(7, 0)"]
    drawn = sites("\n".join(lines), rows=1)
    assert [drawn[name].item() for name in AWKWARD] == list(range(len(AWKWARD)))
    assert drawn["Y"] == -1


@given(st.lists(st.text(), unique=True))
def test_any_names_give_distinct_identifiers_and_faithful_literals(names):
    identifiers = Identifiers([])
    scope = {}
    exec("\n".join(f"{identifiers.of(name)} = {string(name)}" for name in names), {}, scope)
    assert list(scope.values()) == names


def test_the_module_imports_nothing_of_ours():
    tree = ast.parse(source_of(SERIES))
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"jax", "numpy", "numpyro"}


@pytest.mark.filterwarnings("ignore:.*draws are arbitrary")
def test_the_header_runs_with_an_input_a_hidden_state_and_an_empty_cell():
    module = load_module(source_of("input x\nQ ~ Bernoulli(0.5)\ny ~ N(m[Q] + w·x, 0.01)\nm = [0, 50]"))
    x = np.linspace(-1, 1, 10)
    y = np.where(np.arange(10) == 3, np.nan, 50 * (np.arange(10) % 2) + 2 * x)
    script = "\n".join(line.strip() for line in module.__doc__.splitlines() if line.startswith("    "))
    scope = vars(module) | {"inputs": {"x": x}, "columns": {"x": x, "y": y}}

    def run():
        exec(script.replace("numpyro.enable_x64()", "").replace("samples=500", "samples=50, progress_bar=False"), scope)
        return scope["draws"]["y"], scope["mcmc"].get_samples()["w"]

    draws, slopes = jax.device_get(quickly(run)())
    assert draws.shape == (1000, 10)
    assert slopes.mean() == pytest.approx(2, abs=0.1)


def test_a_long_sum_compiles():
    names = [f"x{i}" for i in range(1200)]
    text = "\n".join([f"input {name}" for name in names] + [f"Y ~ N({' + '.join(names)}, 0)"])
    assert sites(text, data=dict.fromkeys(names, 1.0))["Y"] == 1200
