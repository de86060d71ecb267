import os
import subprocess
import sys

import numpy as np
import pytest

import bndsl
from bndsl_compiler.sampling import executables
from bndsl_compiler.sampling.executables import compiled

SCRIPT = """
import sys, jax.numpy as jnp, numpy as np
from bndsl_compiler.sampling.executables import compiled

def root(factor, matrix):
    print("traced")
    return factor * jnp.linalg.cholesky(matrix)[0, 0]

print(compiled(root, 2)(float(sys.argv[1]) * np.eye(2)))
"""


def output(cache, value):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    return subprocess.check_output([sys.executable, "-c", SCRIPT, str(value)], env=environment, text=True).split()


def scaled(structure, x):
    return x * len(repr(structure))


def count_of_nodes(network, x):
    return x * len(network.nodes)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(executables, "_loaded", {})
    (tmp_path / "bndsl" / "jax").mkdir(parents=True, mode=0o700)
    return tmp_path / "bndsl" / "jax"


def test_another_process_runs_new_values_without_tracing(tmp_path):
    assert output(tmp_path, 4) == ["traced", "4.0"]
    assert output(tmp_path, 9) == ["6.0"]


def test_each_structure_and_shape_has_its_own_executable(folder):
    structures = [1, 1.0, True, "1", (1,), [1, 1], {"a": 1}, {1}, None, np.ones(1), np.ones((1, 1))]
    for structure in structures:
        assert compiled(scaled, structure)(2.0) == 2 * len(repr(structure))
    assert compiled(scaled, 1)(np.ones(3)).dtype == np.float64
    assert len(list(folder.iterdir())) == len(structures) + 1


def test_a_network_is_known_by_its_structure_and_not_by_its_layout(folder):
    texts = ["X ~ N(0, 1)", "# a comment\nX ~ N(0,   1)", "X ~ N(0, 1)\nY ~ N(X, 1)"]
    assert [compiled(count_of_nodes, bndsl.loads(text).network)(1.0) for text in texts] == [1, 1, 2]
    assert len(list(folder.iterdir())) == 2


def test_a_closure_is_refused_since_its_values_would_be_stored():
    with pytest.raises(TypeError, match="cache key"):
        compiled(lambda x: x)


def test_a_damaged_executable_is_compiled_again(folder):
    compiled(scaled, 12)(1.0)
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20])
    executables._loaded.clear()
    assert compiled(scaled, 12)(3.0) == 6


def test_the_least_recently_used_executables_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(executables, "_MOST_BYTES_KEPT", 1_000_000)
    (old := folder / "old").write_bytes(bytes(1_000_000))
    os.utime(old, (0, 0))
    compiled(scaled, 12)(1.0)
    assert [entry == old for entry in folder.iterdir()] == [False]


@pytest.mark.skipif(sys.platform == "win32", reason="has no such modes")
def test_compiled_code_is_not_kept_where_others_can_write(folder):
    folder.chmod(0o777)
    assert compiled(scaled, 12)(21.0) == 42
    assert not any(folder.iterdir())
