"""The whole `bndsl run` command on the gallery, in units of the least that a NumPyro script takes.

python benchmarks/command.py [--json] [MODEL ...]

The unit is a script that imports NumPyro and takes ten NUTS draws of a three-dimensional normal. Times are the CPU
seconds of the child process. Cold is with an empty cache; changed is with a tenth fewer rows, another value and another
seed, in the cache of the runs before. With `--json`, the command also samples the posterior of a fit by iteration.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

MODELS = Path(__file__).parents[1] / "models"
TARGETS = {"cold": 1.3, "again": 0.5, "changed": 0.5}
UNIT = """
import jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

def model():
    numpyro.sample("x", dist.Normal(jnp.zeros(3), 1))

mcmc = MCMC(NUTS(model), num_warmup=10, num_samples=10, progress_bar=False)
mcmc.run(jax.random.key(0))
print(mcmc.get_samples()["x"].mean())
"""


def cpu_seconds(arguments: list[str | Path], cache: Path) -> float:
    before = os.times()
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def change(model: Path) -> None:
    """Drop a tenth of the model's rows, read or simulated, and change one number of its text."""
    text = model.read_text(encoding="utf-8")
    for table in re.findall(r'^data "(.+?)"', text, re.MULTILINE):
        lines = (model.parent / table).read_text(encoding="utf-8").splitlines(keepends=True)
        (model.parent / table).write_text("".join(lines[: len(lines) - len(lines) // 10]), encoding="utf-8")
    text = re.sub(r"(?<=^simulate )\d+", lambda rows: str(int(rows[0]) - int(rows[0]) // 10), text, flags=re.MULTILINE)
    pair = r"^([^#\n]*\[)([\d.]+), ([\d.]+)"  # swapped, so that a row of probabilities still sums to 1
    swapped = re.sub(pair, r"\1\3, \2", text, count=1, flags=re.MULTILINE)
    longer = re.sub(r"^([^#\n]*\(\d\.\d+)", r"\g<1>1", text, count=1, flags=re.MULTILINE)
    model.write_text(swapped if swapped != text else longer, encoding="utf-8")


def measure(name: str, options: list[str], scratch: Path) -> list[float]:
    model, cache = shutil.copytree(MODELS, scratch / name) / f"{name}.bn", scratch / name / "cache"
    command: list[str | Path] = ["-m", "bndsl", "run", model, *options]
    times = [cpu_seconds(command, cache), cpu_seconds(command, cache)]
    change(model)
    return [*times, cpu_seconds([*command, "--seed", "1"], cache)]


def main(names: list[str], options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        units = [cpu_seconds(["-c", UNIT], scratch)]
        print(f"{'':18}{''.join(f'{run:>10}' for run in TARGETS)}")
        print(f"{'target':18}{''.join(f'{target:10.2f}' for target in TARGETS.values())}")
        for name in names:
            times = measure(name, options, scratch)
            units.append(cpu_seconds(["-c", UNIT], scratch))
            unit = mean(units[-2:])  # from just before and after, since a shared machine's speed drifts
            print(f"{name:18}{''.join(f'{seconds / unit:10.2f}' for seconds in times)}", flush=True)
        print(f"The unit is {mean(units):.2f} s on average.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=sorted(path.stem for path in MODELS.glob("*.bn")))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    main(arguments.models, ["--json"] * arguments.json)
