"""Timing helpers for the benchmarks. Import this first, since it pins every library to one thread."""

import os
import resource
import time
from importlib.util import find_spec
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "1"

# The networks of the bnlearn repository, as pgmpy ships them.
NETWORKS = Path(find_spec("pgmpy").origin).parent / "utils" / "example_models"


REPORTED = []  # CPU times that a peer's process, which is still running, has measured itself


def cpu_seconds():
    """Return the CPU time of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime + sum(REPORTED)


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
