"""Runs R's lme4 in one process that stays open, so that a fit is timed without R's start."""

import io
import shutil
import subprocess
from functools import cache

import pandas as pd
import timing

from jobs import NotInstalled

_SERVER = """
suppressMessages(library(lme4))
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
    start <- proc.time()
    suppressMessages(suppressWarnings(eval(parse(text = line))))
    cat("\\nseconds", sum((proc.time() - start)[1:2]), "\\n")
}
"""


@cache
def _process():
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True).returncode
    ):
        raise NotInstalled("R with lme4 is not on the PATH")
    return subprocess.Popen(["Rscript", "-e", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def evaluate(code):
    """Return what the code prints, and add its CPU time to ours."""
    process, lines = _process(), []
    print(code, file=process.stdin, flush=True)
    while not (line := process.stdout.readline()).startswith("seconds"):
        assert line, f"R stopped at `{code}`"
        lines.append(line)
    timing.REPORTED.append(float(line.split()[1]))
    return "".join(lines)


def data_set(name):
    return pd.read_csv(io.StringIO(evaluate(f"write.csv({name}, row.names = FALSE)")))


def loglik(call):
    return float(evaluate(f"cat(format(logLik({call})[1], digits = 15))"))
