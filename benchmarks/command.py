"""The whole `bndsl run` command, against a plain NumPyro script for the same model (4 chains of 1,000 + 1,000).

python benchmarks/command.py [REPEATS]

Times are the least CPU seconds of the child process. Cold is with an empty compilation cache.
The first run may also compile Python's bytecode, so repeat it on a new installation.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
TARGETS = {"cold": 1.0, "cached": 0.6}


def cpu_seconds(arguments: list[str | Path], cache: str) -> float:
    before = os.times()
    environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def measure(name: str) -> tuple[float, float, float]:
    command: list[str | Path] = ["-m", "bndsl", "run", "--strict", HERE.parent / "models" / f"{name}.bn"]
    with tempfile.TemporaryDirectory() as cache:
        plain = cpu_seconds([HERE / "plain_numpyro" / f"{name}.py"], cache)
        return plain, cpu_seconds(command, cache), cpu_seconds(command, cache)


def main(repeats: int) -> None:
    print("model       NumPyro      run    bndsl   ratio  target")
    for name in ("waste", "penguins"):
        plain, *ours = map(min, zip(*(measure(name) for _ in range(repeats)), strict=True))
        for (run, target), seconds in zip(TARGETS.items(), ours, strict=True):
            print(f"{name:10} {plain:8.1f} {run:>8} {seconds:8.1f} {seconds / plain:7.2f} {target:7.1f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
