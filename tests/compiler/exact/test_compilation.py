"""When numba is loaded, what it caches, and what the user sees meanwhile. Each case needs a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bndsl_compiler.exact.dynamic.series import decode_series, filter_series, smooth_series
from bndsl_compiler.exact.kernels import compilation, forward_backward, viterbi
from tests.compiler.exact.dynamic.support import drawn, model, targets
from tests.compiler.exact.dynamic.zoo import MODELS

FOLLOW = """
import numpy as np
from bndsl_compiler.exact.kernels.compilation import run_kernel
from bndsl_compiler.exact.kernels.viterbi import follow
from bndsl_compiler.exact.threads import limit_threads, map_threads
from bndsl_compiler.ir.progress import listening

def work(first):
    path = np.full(3, first)
    run_kernel(1e9, follow, np.array([[1, 0], [0, 1]]), path, False)
    return path.tolist()

heard = []
with listening(lambda activity, _: heard.append(activity)), limit_threads(2):
    assert list(map_threads(work, [0, 1])) == [[0, 1, 1], [1, 0, 0]]
print(sum("compiling" in activity for activity in heard))
"""
FULL_DISK = """
from numba.core.caching import IndexDataCacheFile

def fail(*arguments):
    raise OSError(28, "No space left on device")

IndexDataCacheFile.save = fail
"""
SMALL_JOBS = """
import sys
import bndsl

bndsl.loads("A ~ Bernoulli(0.3)\\nX ~ N([0, 1][A], 1)\\nY ~ N(X, 1)").query(evidence={"Y": 1})
chain = bndsl.loads('''hidden Z : 1..2
Z[1] ~ Cat([0.5, 0.5])
Z[t] ~ Cat([[0.9, 0.1], [0.2, 0.8]][Z[t-1]])
Y[t] ~ N([0, 3][Z[t]], 1)''')
data = chain.sample(1, length=300).select("Y")
chain.smooth(data), chain.decode(data)
print("numba" in sys.modules)
"""
FIT = """
import sys
{}

sys.argv[1:] = ["run", {!r}, "--engine", "exact"]
main()
print("numba" in sys.modules)
"""
HMM = str(Path(__file__).parents[3] / "models" / "hmm.bn")


def printed(script, cache):
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "LOCALAPPDATA": str(cache)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_small_jobs_never_import_numba(tmp_path):
    assert printed(SMALL_JOBS, tmp_path) == "False"


def test_the_command_interprets_a_fit_that_any_other_process_compiles(tmp_path):
    cache = os.environ.get("XDG_CACHE_HOME", "")  # the usual one, so that nothing is compiled twice
    assert printed(FIT.format("from bndsl.__main__ import program as main", HMM), tmp_path).endswith("False")
    assert printed(FIT.format("from bndsl.cli.main import main", HMM), cache).endswith("True")


def test_a_first_compilation_reports_progress_from_a_worker_thread_and_is_cached(tmp_path):
    assert int(printed(FOLLOW, tmp_path)) > 1
    assert printed(FOLLOW, tmp_path) == "0"


def test_kernels_are_interpreted_where_numba_is_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert printed(FOLLOW, tmp_path) == "0"


@pytest.mark.parametrize("obstacle", ["no-folder", "read-only-folder", "full-disk"])
def test_kernels_run_where_nothing_can_be_written(obstacle, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    if obstacle == "no-folder":
        cache.write_text("")
    if obstacle == "read-only-folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        compilation._cache_folder.__wrapped__().chmod(0o500)
    assert int(printed(FULL_DISK * (obstacle == "full-disk") + FOLLOW, cache)) > 0
    assert not list(Path(compilation.__file__).parent.rglob("*.nb[ic]"))


def test_each_kernel_is_compiled_for_one_signature():
    with compilation.kernel_mode("compiled"):
        for name in "hmm", "hmm-of-symbols", "factorial", "input-output", "dry-days", "sticky-price", "outliers":
            network, parameters = model(MODELS[name])
            asked = targets("O" if name == "outliers" else "Z")
            for lengths in [1], [4, 2]:
                for step in filter_series, smooth_series, decode_series:
                    step(network, parameters, drawn(network, parameters, lengths), asked)
    for function in forward_backward.forward, forward_backward.backward, viterbi.viterbi, viterbi.follow:
        assert len(compilation._dispatcher(function).signatures) == 1
