"""Learning: bndsl beside the fastest peer, through the public API, in CPU time on one thread.

    python benchmarks/learning.py [closed_form] [mixture_em] [holes]

Answers are compared before times.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "1"

import sys
from importlib.resources import files

import pandas as pd
from numpy.testing import assert_allclose
from pgmpy.models import LinearGaussianBayesianNetwork
from static import holes, mixture_em, report, seconds

import bndsl


def closed_form(_):
    """The ecoli70 network, as pgmpy ships it: 46 regressions on a million rows."""
    path = str(files("pgmpy") / "utils" / "example_models" / "ecoli70.json")
    model = bndsl.load(path)
    frame = pd.DataFrame({column.name: column.to_numpy() for column in model.sample(1_000_000)})
    parents = model.network.parents
    peer = LinearGaussianBayesianNetwork([(parent, name) for name in parents for parent in parents[name]])
    terms = {name: "".join(f" + {parent}_{name}·{parent}" for parent in parents[name]) for name in parents}
    blank = bndsl.loads("\n".join(f"{name} ~ N(b_{name}{terms[name]}, v_{name})" for name in parents))
    ours = blank.learn(frame).parameters
    for cpd in peer.fit(frame).cpds:
        weights = [ours[f"{parent}_{cpd.variable}"] for parent in cpd.evidence]
        assert_allclose([ours[f"b_{cpd.variable}"], *weights], cpd.beta, atol=1e-8)
    report(
        "closed form, ecoli70, a million rows",
        seconds(lambda: blank.learn(frame)),
        seconds(lambda: peer.fit(frame), 2),
        "10×",
    )


if __name__ == "__main__":
    for work in (closed_form, mixture_em, holes):
        if work.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            work(None)
