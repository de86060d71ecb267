"""The `bndsl` program."""

import gc
import sys


def program() -> int:
    """Run the command line, with settings that only the owner of the process may choose."""
    # Imports and syntax trees make many objects and few cycles, so frequent collections would slow a short run.
    gc.set_threshold(100_000)
    from bndsl.cli.main import main
    from bndsl_compiler.ir import limits

    limits.short_lived = True
    status = main()
    gc.freeze()  # the process is ending, so spare it a last search of every module's objects for cycles
    return status


if __name__ == "__main__":
    sys.exit(program())
