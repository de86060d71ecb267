"""Signals, streams and limits of the process."""

import gc
import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import bndsl
from bndsl_compiler.ir.limits import cgroup_limits

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and descriptors")
COIN = "A : {u, v}\nA ~ Cat([0.3, 0.7])\n"


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_while_writing_leaves_the_old_file_and_no_other(command, monkeypatch, name):
    Path("m.bn").write_text(COIN)
    Path("out.csv").write_text("old")
    number = getattr(signal, name)
    usual = signal.signal(number, signal.SIG_DFL)  # a background job starts with some of them ignored
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    try:
        command("sample", "m.bn", "-n", "5", "-o", "out.csv", status=128 + number)
    finally:
        signal.signal(number, usual)
    assert {path.name for path in Path().iterdir()} == {"m.bn", "out.csv"}
    assert Path("out.csv").read_text() == "old"


def dropped_by_the_collector():
    def callback(*_):
        gc.callbacks.remove(callback)
        signal.raise_signal(signal.SIGTERM)

    gc.callbacks.append(callback)
    gc.collect()
    for _ in range(3000):
        time.sleep(0.01)
    print("the work went on")


def turned_into_another_error():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize("work", [dropped_by_the_collector, turned_into_another_error])
def test_a_signal_is_never_swallowed(command, monkeypatch, work):
    Path("m.bn").write_text(COIN)
    monkeypatch.setattr("bndsl.runner.outcomes.Outcome.verify", lambda *_: work())
    assert "went on" not in command("run", "m.bn", status=128 + signal.SIGTERM)
    assert command.notes == ""


@posix
@pytest.mark.parametrize(
    ("words", "closed", "status"),
    [
        ("run m.bn --engine exact", 1, 1),
        ("sample m.bn -n 2", 1, 1),
        ("sample m.bn -n 2 -o o.csv", 1, 0),
        ("check m.bn", 2, 0),
    ],
)
def test_a_closed_stream_is_no_crash(tmp_path, words, closed, status):
    (tmp_path / "m.bn").write_text(COIN)
    line = f'"{sys.executable}" -m bndsl {words} {closed}>&-'
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert done.stderr.count("\n") == done.stderr.count("error: the command could not finish") == status


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_results_print_on_a_narrow_stream(monkeypatch, encoding):
    model = bndsl.loads(COIN + "年 ~ N([0, 1][A], 1)")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    print(model, model.query(), model.effect("A", "年"), bndsl.run(model, engine="exact"), flush=True)
    printed = stream.buffer.getvalue().decode(encoding)
    assert "0.7000" in printed
    assert "u -> v" in printed


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slice/job/step",
            {"slice/job/step/memory.max": "max", "slice/job/memory.max": "5", "slice/memory.max": "9"},
        ),
        (
            "4:memory:/job\n3:cpu,cpuacct:/",
            {"memory/job/memory.limit_in_bytes": "5", "memory/memory.limit_in_bytes": "9"},
        ),
        ("0::/seen/from/the/host", {"memory.max": "5"}),
    ],
)
def test_the_tightest_control_group_sets_the_limit(tmp_path, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cgroup_limits(tmp_path)) == 5
