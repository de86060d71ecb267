"""Which of a script's benchmarks to run. Unlike `timing`, it leaves the number of threads alone."""

import sys


def run_chosen(*works):
    """Those named on the command line, or else all."""
    for work in works:
        if work.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            work()
