"""The `bndsl` program: settings that only the owner of a process may choose, and then the command."""

import gc
import sys


def program() -> int:
    # Imports and syntax trees make many objects and few cycles. Looking for those would take a tenth of a short run.
    gc.set_threshold(100_000)
    from bndsl.cli.main import main

    status = main()
    gc.freeze()  # or Python would look once more on the way out
    return status


if __name__ == "__main__":
    sys.exit(program())
