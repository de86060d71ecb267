"""The verdict on all marginals of large networks, and its time.

python benchmarks/networks.py [NETWORK ...]

Each run observes other variables, at values drawn from the network, and gives the sampler another seed.
"""

import sys
from collections.abc import Iterator

from timing import NETWORKS, cpu_seconds  # isort: skip

import numpy as np

import bndsl
from bndsl.verification.record import Status

RUNS = 3
OBSERVATIONS = {
    "alarm": 8,
    "insurance": 6,
    "win95pts": 15,
    "hepar2": 14,
    "andes": 40,
    "pathfinder": 8,
    "ecoli70": 10,
    "pigs": 80,
    "munin1": 30,
}


def queries(name: str) -> Iterator:
    model = bndsl.load(next(NETWORKS.glob(f"{name}.*")))
    for seed in range(RUNS):
        observed = np.random.default_rng(seed).choice(list(model.variables), OBSERVATIONS.get(name, 10), replace=False)
        (row,) = model.sample(1, seed=seed).select(observed.tolist()).to_dicts()
        yield model.query(evidence={key: cell if type(cell) is float else str(cell) for key, cell in row.items()})


def main(names: list[str]) -> bool:
    statuses = set()
    print(f"{'':12}{'marginals':>10}{'CPU seconds':>13}  verdict")
    for name in names:
        for seed, result in enumerate(queries(name)):
            start, verdict = cpu_seconds(), result.verify(seed)
            seconds, why = cpu_seconds() - start, verdict.unchecked[0].reason if verdict.unchecked else verdict.reason
            print(f"{name:12}{len(result):10}{seconds:13.1f}  {verdict.status}: {why}", flush=True)
            statuses.add(verdict.status)
    return statuses == {Status.AGREE}


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(OBSERVATIONS)))
