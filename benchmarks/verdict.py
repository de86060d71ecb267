"""How often the verdict agrees, and how often it raises a false alarm, when the exact answer is right.

python benchmarks/verdict.py [RUNS]

Each run checks one step of the gallery under a new seed, and the kinds of step take turns. The seed also changes the
simulated data, and so the fits.
"""

import sys
import time
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path

import bndsl
from bndsl.verification.record import Status

MODELS = Path(__file__).parents[1] / "models"
# The gallery has no `joint`, and few of some other steps.
MORE = {
    "asia": "joint Cancer, Bronchitis | Xray = yes\nmap Smoker, Cancer | Breathless = yes\neffect Smoker on Xray",
}


def load(path: Path) -> bndsl.Model:
    return bndsl.loads(f"{path.read_text()}\n{MORE[path.stem]}") if path.stem in MORE else bndsl.load(path)


def main(runs: int) -> bool:
    steps = defaultdict(list)
    for path in sorted(MODELS.glob("*.bn")):
        model = load(path)
        for position, result in enumerate(bndsl.run(model, engine="exact").results):
            steps[result.keyword].append((path.stem, model, position))
    total: Counter[Status] = Counter()
    print(f"{'':12}{''.join(f'{status:>14}' for status in Status)}  CPU seconds")
    for keyword, found in steps.items():
        start, counts = time.process_time(), Counter[Status]()
        turns = sorted(islice(cycle(range(len(found))), -(-runs // len(steps))))  # so that each compiles once
        for seed, (name, model, position) in enumerate((found[turn] for turn in turns), 1):
            verdict = bndsl.run(model, engine="exact", seed=seed).results[position].verify(seed)
            counts[verdict.status] += 1
            if verdict.status is not Status.AGREE:
                print(f"  {name}, seed {seed}: {verdict.status}: {verdict.reason}")
        seconds = time.process_time() - start
        print(f"{keyword:12}{''.join(f'{counts[status]:14}' for status in Status)}  {seconds:11.0f}", flush=True)
        total += counts
    print(f"{'all':12}{''.join(f'{total[status]:14}' for status in Status)}")
    return total[Status.DISAGREE] <= max(1, runs // 1000) and total[Status.AGREE] >= 0.95 * total.total()


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000))
