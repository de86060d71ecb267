"""The `bndsl` program: settings that only the owner of a process may choose, and then the command."""

import atexit
import gc
import os
import sys


def program() -> int:
    # Imports and syntax trees make many objects and few cycles. Looking for those would take a tenth of a short run.
    gc.set_threshold(100_000)
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # before any library's handler, so that it runs after them all
    from bndsl.cli.main import main

    statuses.append(main())
    return statuses[0]


def _leave(statuses: list[int]) -> None:
    """Once the command has returned and its threads have ended, spare Python taking every module apart."""
    for status in statuses:
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
        os._exit(status)


if __name__ == "__main__":
    sys.exit(program())
