"""The whole command `bndsl run asia.bn --engine exact`, against a pyAgrum script that answers the same queries.

python benchmarks/startup.py
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from numpy.testing import assert_allclose

import bndsl

MODEL = Path(__file__).parents[1] / "models" / "asia.bn"
PEER = """
import sys
import pyagrum as gum
engine = gum.LazyPropagation(gum.loadBN(sys.argv[1]))
for more in ({}, {"Xray": "yes"}):
    engine.setEvidence({"Asia": "yes", "Breathless": "yes", **more})
    print([engine.posterior(name)[1] for name in ("Tuberculosis", "Cancer", "Bronchitis")])
"""
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def timed(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=ENVIRONMENT)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def main():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        bndsl.load(MODEL).save(bif := Path(folder, "asia.bif"))
        ours, theirs = ("-m", "bndsl", "run", MODEL, "--engine", "exact"), ("-c", PEER, bif)
        steps = json.loads(timed(*ours, "--json")[1])["steps"]
        found = [[marginal["probs"]["yes"] for marginal in step["exact"].values()] for step in steps]
        assert_allclose(found, [json.loads(line) for line in timed(*theirs)[1].splitlines()], atol=1e-6)
        our_time, their_time = map(min, zip(*((timed(*ours)[0], timed(*theirs)[0]) for _ in range(15)), strict=True))
    figures = f"{our_time * 1e3:.0f} ms, pyAgrum {their_time * 1e3:.0f} ms: {their_time / our_time:.2f}×"
    print(f"the whole command on asia: {figures}   target 0.5×")


if __name__ == "__main__":
    main()
