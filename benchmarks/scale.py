"""Peak memory on large tables, and the gain from a second thread.

    python benchmarks/scale.py [--rows N] [--only {memory,threads}]

Memory is measured on N rows and on ten times as many, which by default writes about 1 GB of temporary files.
Threads are measured in wall time, so they need two idle cores.
"""

import argparse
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
from bndsl.data.tables.writing import write_batches

EM_STEPS = 6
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
SOFTMAX = "input X\nZ ~ Cat(softmax(b + W·X))\n"
COMMANDS = {
    "learn, CSV": "learn blank.bn rows.csv",
    "learn, Parquet": "learn blank.bn rows.parquet",
    "learn, two steps of EM": "learn hidden.bn",
    "learn, a softmax": "learn softmax.bn rows.parquet",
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


def memory(rows):
    peaks = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"truth": TRUTH, "blank": BLANK, "hidden": HIDDEN, "softmax": SOFTMAX}.items():
            Path(folder, f"{name}.bn").write_text(text, encoding="utf-8")
        for batches in (1, 10):
            for name in ("rows.csv", "rows.parquet"):
                write_batches((bndsl.loads(TRUTH).sample(rows, seed=k) for k in range(batches)), Path(folder, name))
            for name, command in COMMANDS.items():
                peaks[name].append(peak_mebibytes(command, folder))
    for name, (small, large) in peaks.items():
        print(f"{name:<24} {rows:,} rows {small:4.0f} MiB; ten times as many {large:4.0f} MiB; {large / small:.2f}×")
    print("target for learn: under 2×, and under 1,024 MiB")


def random_model(text):
    return bndsl.run(bndsl.loads(f"{text}\nrandom"), engine="exact").model


def mixture_of_gaussians(count):
    model = random_model("hidden Z : 1..8\nX : real[8]\nZ ~ Cat(p)\nX ~ N(m[Z], S[Z])")
    return f"8 Gaussians, 8 dimensions, {count:,} rows", model, model.sample(count).drop("Z")


def incomplete_chain(count):
    """Return a chain in which each node has the two before it as parents, and rows with missing values."""
    lines = (f"V{k} : 1..3\nV{k} ~ Cat(p{k}[{', '.join(f'V{j}' for j in range(max(k - 2, 0), k))}])" for k in range(30))
    model, rng = random_model("\n".join(lines).replace("[]", "")), np.random.default_rng(0)
    full = model.sample(count).cast(pl.Int64)
    incomplete = pl.DataFrame(column.scatter(np.flatnonzero(rng.random(count) < 0.2), None) for column in full)
    return f"30 discrete nodes, a fifth missing, {count:,} rows", model, incomplete


def many_sequences(count):
    model = random_model("hidden S : 1..8\nS[1] ~ Cat(p)\nS[t] ~ Cat(A[S[t-1]])\nX[t] ~ N(m[S[t]], v[S[t]])")
    return f"an HMM, {count:,} sequences of 1,000 steps", model, model.sample(count, length=1000).drop("S")


def seconds_by_threads(model, frame, threads=(1, 2), repeats=5):
    """Return the wall time of one more EM step from the true values, for each number of threads."""
    least, traces = defaultdict(lambda: math.inf), set()
    reading = {"by": "sequence"} if "sequence" in frame.columns else {}
    for count, steps in list(product(threads, (1, 1 + EM_STEPS))) * repeats:
        with bndsl.limits(threads=count):
            start = time.perf_counter()
            traces.add(tuple(model.learn(frame, iterations=steps, tolerance=0, **reading).trace))
            least[count, steps] = min(least[count, steps], time.perf_counter() - start)
    assert len(traces) == 2, "the number of threads changed the result"
    return [(least[count, 1 + EM_STEPS] - least[count, 1]) / EM_STEPS for count in threads]


def threads():
    for name, model, frame in (mixture_of_gaussians(500_000), incomplete_chain(200_000), many_sequences(1100)):
        one, two = seconds_by_threads(model, frame)
        print(f"one EM step, {name:<48} one thread {one * 1e3:.0f} ms; two {two * 1e3:.0f} ms; {one / two:.2f}×")
    print(f"the machine's load is {os.getloadavg()[0]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10**6, metavar="N")
    parser.add_argument("--only", choices=("memory", "threads"))
    options = parser.parse_args()
    if options.only != "threads":
        memory(options.rows)
    if options.only != "memory":
        threads()


if __name__ == "__main__":
    main()
