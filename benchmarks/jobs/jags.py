"""Runs JAGS from its command line, with its `glm` module, and reads the draws."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from jobs import NotInstalled

_SCRIPT = """
load glm
model in model.bug
data in data.R
compile, nchains(1)
parameters in starts.R
initialize
update {warm_up}
{monitors}
update {draws}
coda *
exit
"""
_SEED = '".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- 1\n'


def require():
    if not shutil.which("jags"):
        raise NotInstalled("JAGS is not on the PATH")


def sample(model, data, starts, names, draws, warm_up=1000):
    """Return one chain of draws for each entry of the named nodes."""
    script = _SCRIPT.format(warm_up=warm_up, draws=draws, monitors="\n".join(f"monitor {name}" for name in names))
    files = {"model.bug": model, "data.R": _dumped(data), "starts.R": _dumped(starts) + _SEED, "run.cmd": script}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        ran = subprocess.run(["jags", "run.cmd"], cwd=folder, capture_output=True, text=True)
        assert Path(folder, "CODAindex.txt").exists(), f"JAGS failed: {ran.stderr}"
        labels = [line.split()[0] for line in Path(folder, "CODAindex.txt").read_text().splitlines()]
        chains = np.loadtxt(Path(folder, "CODAchain1.txt"), usecols=1).reshape(len(labels), draws)
    return dict(zip(labels, chains, strict=True))


def _dumped(values):
    def written(value):
        numbers = f"c({', '.join(map(str, value.ravel('F').tolist()))})"
        return f"structure({numbers}, .Dim = c{value.shape})" if value.ndim > 1 else numbers

    return "".join(f'"{name}" <- {written(np.asarray(value))}\n' for name, value in values.items())
