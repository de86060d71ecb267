"""Peak memory on large tables, and the gain from a second thread.

    python benchmarks/scale.py [memory] [threads]

`memory` writes about 1 GB of temporary files. `threads` measures wall time, so it needs two idle cores.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

import bndsl
from bndsl.tables.writing import write_batches

TRUTH = """
K : {a, b, c}
Z : {low, high}
K ~ Cat([0.5, 0.3, 0.2])
Z ~ Cat([[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]][K])
X ~ N([0, 4][Z], 1)
Y ~ N([1, -3][Z] + 0.5·X, 0.5)
"""
BLANK = "K ~ Cat(p)\nZ ~ Cat(q[K])\nX ~ N(m[Z], v)\nY ~ N(b[Z] + w·X, s)\n"
HIDDEN = f'hidden Z : 1..2\n{BLANK}data "rows.csv"\nlearn iterations = 2, restarts = 1\n'
GATE = "input X\nZ ~ Cat(softmax(b + W·X))\n"
COMMANDS = {
    "learn, CSV": "learn blank.bn rows.csv",
    "learn, Parquet": "learn blank.bn rows.parquet",
    "learn, two steps of EM": "learn hidden.bn",
    "learn, a softmax": "learn gate.bn rows.parquet",
    "predict": "predict truth.bn rows.csv --target Z -o out.parquet",
}
# A child starts from its parent's peak, so a small process stands between this one and the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def peak_mebibytes(command, folder):
    words = [sys.executable, "-c", METER, sys.executable, "-m", "bndsl", *command.split()]
    return float(subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def memory():
    peaks = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"truth": TRUTH, "blank": BLANK, "hidden": HIDDEN, "gate": GATE}.items():
            Path(folder, f"{name}.bn").write_text(text, encoding="utf-8")
        for millions in (1, 10):
            for name in ("rows.csv", "rows.parquet"):
                write_batches((bndsl.loads(TRUTH).sample(10**6, seed=k) for k in range(millions)), Path(folder, name))
            for name, command in COMMANDS.items():
                peaks[name].append(peak_mebibytes(command, folder))
    for name, (small, large) in peaks.items():
        print(f"{name:<24} 1 million rows {small:4.0f} MiB; 10 million {large:4.0f} MiB; {large / small:.2f}×")
    print("target for learn: under 2×, and under 1,024 MiB")


def random_model(text):
    return bndsl.run(bndsl.loads(f"{text}\nrandom"), engine="exact").model


def workloads():
    """Each model is learned from its true values, so the time is that of the E steps."""
    mixture = random_model("hidden Z : 1..8\nX : real[8]\nZ ~ Cat(p)\nX ~ N(m[Z], S[Z])")
    yield "8 Gaussians, 8 dimensions, 500,000 rows", mixture, mixture.sample(500_000).drop("Z"), {}
    lines = (f"V{k} : 1..3\nV{k} ~ Cat(p{k}[{', '.join(f'V{j}' for j in range(max(k - 2, 0), k))}])" for k in range(30))
    discrete, rng = random_model("\n".join(lines).replace("[]", "")), np.random.default_rng(0)
    full = discrete.sample(200_000).cast(pl.Int64)
    holed = pl.DataFrame(column.scatter(np.flatnonzero(rng.random(len(column)) < 0.2), None) for column in full)
    yield "30 discrete nodes, a fifth empty, 200,000 rows", discrete, holed, {}
    chain = random_model("hidden S : 1..8\nS[1] ~ Cat(p)\nS[t] ~ Cat(A[S[t-1]])\nX[t] ~ N(m[S[t]], v[S[t]])")
    yield "an HMM, 1,100 sequences of 1,000 steps", chain, chain.sample(1100, length=1000).drop("S"), {"by": "sequence"}


def threads():
    for name, model, frame, reading in workloads():
        least, traces = defaultdict(lambda: math.inf), set()
        for count, steps in list(product((1, 2), (1, 7))) * 3:
            with bndsl.limits(threads=count):
                start = time.perf_counter()
                traces.add(tuple(model.learn(frame, iterations=steps, tolerance=0, **reading).trace))
                least[count, steps] = min(least[count, steps], time.perf_counter() - start)
        assert len(traces) == 2, "the number of threads changed the result"
        one, two = ((least[count, 7] - least[count, 1]) / 6 for count in (1, 2))  # without what is done once
        print(f"one EM step, {name:<48} one thread {one * 1e3:.0f} ms; two {two * 1e3:.0f} ms; {one / two:.2f}×")
    print(f"target: 1.6×; the machine's load is {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    for work in (memory, threads):
        if work.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            work()
