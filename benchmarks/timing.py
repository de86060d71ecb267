"""Timing helpers for the benchmarks. Import this first, since it pins every library to one thread."""

import os
import resource
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "1"

# The networks of the bnlearn repository, as pgmpy ships them.
NETWORKS = Path(find_spec("pgmpy").origin).parent / "utils" / "example_models"


def cpu_seconds():
    """Return the CPU time of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def least_seconds(*works, rounds=9, budget=1.0):
    """Return each function's least CPU time over interleaved rounds. One drops out when it has spent the budget."""
    times = [[] for _ in works]
    for _ in range(rounds):
        for work, taken in zip(works, times, strict=True):
            if sum(taken) < budget:
                start = cpu_seconds()
                work()
                taken.append(cpu_seconds() - start)
    return list(map(min, times))


def seconds(*works, repeats=5):
    """Return each function's least CPU time over several interleaved rounds, so that all meet the same noise."""
    least = [float("inf")] * len(works)
    for _ in range(repeats):
        for place, work in enumerate(works):
            start = time.process_time()
            work()
            least[place] = min(least[place], time.process_time() - start)
    return least


def step_seconds(*learners, steps=5, repeats=5):
    """Return the time of one more step of each learner, which leaves out reading the table and initialising."""
    works = (partial(learn, count) for learn in learners for count in (1 + steps, 1))
    times = seconds(*works, repeats=repeats)
    return [(many - one) / steps for many, one in zip(times[::2], times[1::2], strict=True)]


def report(work, ours, theirs, target):
    print(f"{work:<50} {ours * 1e3:>10.3f} ms {theirs * 1e3:>10.3f} ms {theirs / ours:>8.2f}×   target {target}")
    return theirs / ours
