"""Finding a graph: bndsl beside pyAgrum and pgmpy, through the public API, in CPU time on one thread.

    python benchmarks/discovery.py DATA [alarm] [hepar2] [ecoli70] [mixed]

DATA is a folder that holds, at any depth, the bnlearn repository's alarm.bif, hepar2.bif and ecoli70.json, and
bnlearn's clgaussian.test.csv. What is absent is skipped. Times run from a pandas frame to a graph. One function
scores both sides' graphs.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "1"

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyagrum as gum
from static import report, seconds

import bndsl

ROWS = 10_000


def rows_from(path):
    return pd.DataFrame(bndsl.load(path).sample(ROWS).to_dict(as_series=False))


def bic_of(frame, arrows):
    """With these arrows required and all others forbidden, nothing is left to search."""
    others = [(a, b) for a in frame for b in frame if (a, b) not in arrows]
    return bndsl.discover(frame, require=arrows, forbid=others, bootstrap=0).bic


def compare(work, frame, arrows, taken, target):
    ours, theirs = bndsl.discover(frame, bootstrap=0).bic, bic_of(frame, arrows)
    print(f"{work}: BIC {ours:.1f} against {theirs:.1f} ({ours / theirs - 1:+.3%}; lower is better)")
    report(work, seconds(lambda: bndsl.discover(frame, bootstrap=0), 3), taken, target)


def against_pyagrum(path):
    frame = rows_from(path)

    def search():
        learner = gum.BNLearner(frame)
        learner.setNumberOfThreads(1)
        learner.useLocalSearchWithTabuList()
        learner.useScoreBIC()
        learner.useNoPrior()
        return {(learner.nameFromId(a), learner.nameFromId(b)) for a, b in learner.learnDAG().arcs()}

    compare(f"{path.stem}, pyAgrum's tabu search", frame, search(), seconds(search, 2), "0.67×")


def against_pgmpy(path):
    from pgmpy.estimators import HillClimbSearch

    frame, start = rows_from(path), time.process_time()
    arrows = set(HillClimbSearch(frame).estimate(scoring_method="bic-g", show_progress=False).edges())
    compare(f"{path.stem}, pgmpy's hill climbing", frame, arrows, time.process_time() - start, "10×")


def mixed(path):
    model = bndsl.discover(path, bootstrap=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "found.bn"))
        verdict = bndsl.run(file).to_dict()["verdict"]
    print(f"{path.stem}: {', '.join(f'{arrow.parent} -> {arrow.child}' for arrow in model.arrows)}; {verdict}")


WORKS = {
    "alarm": ("alarm.bif", against_pyagrum),
    "hepar2": ("hepar2.bif", against_pyagrum),
    "ecoli70": ("ecoli70.json", against_pgmpy),
    "mixed": ("clgaussian.test.csv", mixed),
}

if __name__ == "__main__":
    for chosen in sys.argv[2:] or WORKS:
        name, work = WORKS[chosen]
        if found := next(Path(sys.argv[1]).rglob(name), None):
            work(found)
        else:
            print(f"{chosen}: skipped, since there is no {name}")
