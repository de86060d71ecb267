"""Threads change no digit, and a missing device is told at once."""

import os
import threading
import time

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bndsl
from bndsl.cli.main import main
from bndsl_compiler.exact import sequences as grouping
from bndsl_compiler.exact.threads import map_threads, thread_limit
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.progress import listening, report_progress
from bndsl_compiler.sampling.executables import double_precision
from tests.app.scale.cases import CHAIN, HIDDEN, TRUTH, assert_same, sequences, table


def everything(text, frame, threads, **reading):
    with bndsl.limits(threads=threads):
        fit = bndsl.loads(text).learn(frame, iterations=4, restarts=2, **reading)
        predicted = fit.model.predict(frame, **reading).to_dict(as_series=False)
        drawn = fit.model.sample(100, length=5) if reading else fit.model.sample(frame.height)
        return [fit.to_dict(), fit.model.score(frame, **reading).loglik, predicted, drawn.rows()]


@pytest.mark.filterwarnings("ignore:.*hidden")
def test_rows_and_restarts_give_the_same_bits():
    frame = table(0.1, 34_000).drop("Z")
    assert everything(HIDDEN, frame, 1) == everything(HIDDEN, frame, 7)


def test_groups_of_sequences_give_the_same_bits_and_the_right_answer(monkeypatch):
    frame = sequences(400, 25)
    together = everything(CHAIN, frame, 1, by="sequence")
    monkeypatch.setattr(grouping, "GROUP_ROWS", 3300)
    apart = everything(CHAIN, frame, 1, by="sequence")
    assert apart != together and apart == everything(CHAIN, frame, 7, by="sequence")
    assert_same(apart[:3], together[:3], 1e-9)


def test_settings_reach_the_threads():
    def settings(_):
        report_progress("working")
        blas = {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}
        return threading.current_thread() is threading.main_thread(), memory_limit(), np.geterr()["over"], blas - {1}

    heard, listener = [], lambda activity, _: heard.append(activity)
    with threadpool_limits(2), bndsl.limits(threads=2, memory=999), np.errstate(over="raise"), listening(listener):
        before = threadpool_info()
        assert list(map_threads(settings, range(9))) == [(False, 999, "raise", set())] * 9
        assert threadpool_info() == before
    assert heard == ["working"] * 9


@pytest.mark.parametrize(("size", "most"), [(100, 8), (300, 3), (2000, 1)])
def test_nested_threads_keep_to_the_limits(size, most):
    running, counts = set(), []

    def leaf(_):
        running.add(threading.get_ident())
        time.sleep(0.002)
        counts.append(len(running))
        running.remove(threading.get_ident())

    with bndsl.limits(threads=8, memory=1000):
        list(map_threads(lambda _: list(map_threads(leaf, range(8), size)), range(2), size))
    assert len(counts) == 16 and max(counts) <= most


def test_the_first_error_in_order_is_raised_and_ends_the_rest():
    def work(number):
        while number > 1:
            report_progress("for ever")
        time.sleep(0.05 * (number == 0))
        raise ValueError(number)

    with bndsl.limits(threads=3), pytest.raises(ValueError, match="0"):
        list(map_threads(work, range(5)))


def test_the_default_is_the_usable_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr("bndsl_compiler.exact.threads._core_quota", lambda: 7)
    for asked, expected in {"1": 1, "4,2": 4, "64": 6, "": 6, "0": 6, "many": 6}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert thread_limit() == expected
    with pytest.raises(bndsl.Error, match="`threads` must be a whole number"), bndsl.limits(threads=0):
        pass


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this machine has an accelerator")
def test_a_missing_gpu_is_told_before_any_work(capsys):
    assert main(["run", "absent.bn", "--device", "gpu"]) == 1
    assert "cannot run on a GPU" in capsys.readouterr().err
    with pytest.raises(bndsl.Error, match="cannot run on a GPU"):
        bndsl.run(bndsl.loads(TRUTH), device="gpu")
    with pytest.raises(bndsl.Error, match="must be cpu or gpu"):
        bndsl.run(bndsl.loads(TRUTH), device="tpu")


def test_the_device_holds_within_our_own_calls_alone():
    with double_precision():
        assert jax.config.jax_default_device == jax.devices("cpu")[0]
    assert jax.config.jax_default_device is None
