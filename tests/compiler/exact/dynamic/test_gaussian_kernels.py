"""The Gaussian kernels, interpreted and compiled, against one dense joint Gaussian in exact fractions.

The static engine and the Kalman filter share their conditioning, so each is held to that oracle.
"""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bndsl_compiler.exact.dynamic import kalman
from bndsl_compiler.exact.dynamic.series import filter_series, smooth_series
from bndsl_compiler.exact.kernels.compilation import kernel_mode
from bndsl_compiler.exact.static import filtering
from tests.compiler.exact.dynamic.support import drawn, model, table, targets, unrolled_marginals
from tests.compiler.exact.dynamic.zoo import MODELS
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import Continuous, RandomNetwork

TEXT = "hidden X : real[2]; Y : real[2]; X[1] ~ N(0, P); X[t] ~ N(A·X[t-1], Q); Y[t] ~ N(C·X[t], R)"
STEPS = 9
USUAL = {  # with square roots for P, Q and R
    "A": [[1, 1], [0, 0.75]],
    "C": [[1, 0], [0.5, 1]],
    "P": 2 * np.eye(2),
    "Q": [[0.5, 0], [0.25, 0.5]],
    "R": [[1, 0], [0.5, 0.75]],
}
ONE_SENSOR = {"C": [[1, 0], [0, 0]], "R": np.eye(2)}
HAZARDS = {
    "usual": {},
    "vague-start": {"P": 2.0**20 * np.eye(2)},
    "vaguer-start-and-one-sensor": {"P": 2.0**30 * np.eye(2)} | ONE_SENSOR,
    "vague-start-and-sharp-sensors": {"P": 2.0**30 * np.eye(2), "R": 2.0**-20 * np.eye(2)},
    "exact-sensor": {"R": np.diag([0, 1])},
    "singular-noise": {"Q": [[0.5, 0], [1, 0]]},
    "straight-line": {"A": [[1, 1], [0, 1]], "P": 2.0**20 * np.eye(2), "Q": np.zeros((2, 2))} | ONE_SENSOR,
    "explosive": {"A": [[64, 1], [0, 32]]},
    "told-only-by-the-next-row": {"A": [[0, 1], [0, 0]], "Q": np.diag([2.0**-16, 1])}
    | ONE_SENSOR
    | {"R": 2.0**-16 * np.eye(2)},
}
GAPS = {"complete": [], "gaps": [(0, 0), (0, 1), (1, 1), (4, 0), (5, 0), (5, 1), (8, 1)]}


@cache
def scene(hazard, gaps):
    """The model, its rows, and the oracle's posteriors given the first five rows and given all of them."""
    values = {name: np.array(value, dtype=float) for name, value in (USUAL | HAZARDS[hazard]).items()}
    cells = np.random.default_rng(0).integers(-20, 20, (STEPS, 2)) / 4
    for place in GAPS[gaps]:
        cells[place] = np.nan
    nodes = {}
    for t in range(STEPS):
        weights, noise = ({f"X{t - 1}": values["A"]}, values["Q"]) if t else ({}, values["P"])
        nodes[f"X{t}"] = Continuous(f"X{t}", (), np.zeros(2), weights, noise)
        nodes[f"Y{t}"] = Continuous(f"Y{t}", (), np.zeros(2), {f"X{t}": values["C"]}, values["R"])
    given = ({f"Y{t}": cells[t] for t in range(until)} for until in (5, STEPS))
    expected = [posterior(RandomNetwork(nodes), own, rational=True) for own in given]
    return *model(TEXT, **values | {name: values[name] @ values[name].T for name in "PQR"}), table(Y=cells), *expected


def assert_moments(mean, cov, expected):
    """To a billionth of each variable's own posterior standard deviation, or to the rounding of the data."""
    stds = np.sqrt(np.diagonal(expected[1]))
    assert (np.abs(mean - expected[0]) <= 1e-9 * stds + 1e-13).all()
    assert (np.abs(cov - expected[1]) <= 1e-9 * np.outer(stds, stds)).all()


@pytest.mark.parametrize("gaps", GAPS)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_kalman_filter_and_smoother_match_exact_fractions(hazard, gaps, both_modes):
    network, parameters, rows, so_far, expected = scene(hazard, gaps)
    filtered, smoothed = (step(network, parameters, rows, targets("X", "Y")) for step in (filter_series, smooth_series))
    assert_allclose(smoothed.logliks.sum(), expected.log_evidence, rtol=1e-9)
    for name in "XY":
        found = filtered.marginals[name]
        assert_moments(found.mean[:, 4], found.cov[..., 4], so_far.moments(f"{name}4"))
        found = smoothed.marginals[name]
        for t in range(STEPS):
            assert_moments(found.mean[:, t], found.cov[..., t], expected.moments(f"{name}{t}"))


@pytest.mark.parametrize("stage", [3, 32])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_static_engine_matches_exact_fractions(hazard, stage, both_modes, monkeypatch):
    monkeypatch.setattr(filtering, "STAGE_SIZE", stage)
    network, parameters, rows, _, expected = scene(hazard, "gaps")
    found = unrolled_marginals(network, parameters, rows, ["X"], 0, STEPS, STEPS)
    assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-9)
    for t in range(STEPS):
        marginal = found.marginals[f"X[{t + 1}]"]
        assert_moments(marginal.mean, marginal.cov, expected.moments(f"X{t}"))


@pytest.mark.parametrize("name", ["vectors", "no-observation-noise", "drifting-slope", "switching-level"])
def test_both_modes_give_the_same_bits(name):
    network, parameters = model(MODELS[name])
    results = []
    for mode in "interpreted", "compiled":
        with kernel_mode(mode):
            rows = drawn(network, parameters, [6, 1] if name == "switching-level" else [80, 1, 7], holes=0.03)
            found = smooth_series(network, parameters, rows, targets("X"))
        results.append([rows.columns["Y"], found.logliks, found.marginals["X"].mean, found.marginals["X"].cov])
    for interpreted, compiled in zip(*results, strict=True):
        assert_array_equal(interpreted, compiled)


@pytest.mark.parametrize(("start", "most"), [(4, 0), (1e12, 8)])
def test_a_vague_start_costs_only_a_few_square_root_steps(start, most):
    network, parameters = model(MODELS["level"], p=start, a=1, q=1, r=1)
    rows = drawn(network, parameters, [300, 200], holes=0.1)
    runs, solve = [], kalman.Run.solve
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kalman.Run, "solve", lambda run, **options: runs.append(run) or solve(run, **options))
        smooth_series(network, parameters, rows, targets("X", "Y"))
    assert (runs[0].switches - runs[0].starts).max() <= most


def test_small_gaussian_jobs_do_not_import_numba():
    script = """
import sys, bndsl
bndsl.loads("A ~ N(0, 1)\\nB ~ N(A, 1)").query(evidence={"B": 1.0})
level = bndsl.loads("hidden X\\nX[1] ~ N(0, 1e12)\\nX[t] ~ N(X[t-1], 1)\\nY[t] ~ N(X[t], 1)")
level.smooth({"Y": [float(t % 7) for t in range(100)]})
sys.exit("numba" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
