import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run in several processes, which gain nothing from more threads each.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `bndsl` in an empty folder. Gives its output, or its messages if it fails; `command.notes` has those too."""
    from bndsl.cli.main import main

    monkeypatch.chdir(tmp_path)

    def call(*words, status=0):
        assert main(words) == status
        printed = capsys.readouterr()
        call.notes = printed.err
        return printed.err if status == 1 else printed.out

    return call


@pytest.fixture(params=["interpreted", "compiled"])
def both_modes(request):
    """Runs a test with the kernels as plain Python, and again compiled."""
    from bndsl_compiler.exact.kernels.compilation import kernel_mode

    with kernel_mode(request.param):
        yield request.param
