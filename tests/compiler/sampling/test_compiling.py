import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, jax
from bndsl_compiler.sampling.compiling import compiled, configure_process
configure_process()
logging.getLogger("jax._src.xla_bridge").warning("An NVIDIA GPU may be present")
print(compiled(lambda x: 2 * x, 0)(21))
"""


def output_with_cache_in(folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(folder)
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, stderr=subprocess.STDOUT, text=True)


def test_neither_logs_nor_a_damaged_cache_reach_the_terminal(tmp_path):
    assert output_with_cache_in(tmp_path) == "42\n"
    entries = list((tmp_path / "bndsl" / "jax").iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    assert entries
    assert output_with_cache_in(tmp_path) == "42\n"


@pytest.mark.skipif(sys.platform == "win32", reason="has no such modes")
def test_compiled_code_is_not_kept_where_others_can_write(tmp_path):
    folder = tmp_path / "bndsl" / "jax"
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert output_with_cache_in(tmp_path) == "42\n"
    assert not any(folder.iterdir())
