"""The documented limits, and the check of memory that comes before an allocation."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from bndsl_grammar.diagnostics import error
from bndsl_grammar.spans import Span

MODEL_BYTES = 256 * 2**20
STATES = 100_000
COMPONENTS = 10_000
MEMBERS = 100_000  # the copies of one variable along its plates, and the terms of one sum over them
MIXTURE_COMPONENTS = 4096

short_lived = False  # whether the process will end with this job, so that it should not invest in later ones

_chosen_memory: ContextVar[int | None] = ContextVar("memory", default=None)


def memory_limit() -> int:
    """Return the bytes that one plan, table or simulation may take."""
    return _chosen_memory.get() or _process_memory() // 2


@contextmanager
def limit_memory(size: int | None) -> Iterator[None]:
    """Within the block, a plan, table or simulation may take `size` bytes."""
    token = _chosen_memory.set(size)
    try:
        yield
    finally:
        _chosen_memory.reset(token)


def require_memory(size: float, what: str, span: Span | None = None, hint: str = "") -> None:
    if size > memory_limit():
        message = f"{what} needs {format_bytes(size)} of memory, and the limit is {format_bytes(memory_limit())}"
        raise error(message, span, f"{hint} `--memory` sets the limit.".strip())


def format_bytes(size: float) -> str:
    for power, unit in enumerate(("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")):
        if size < 1000 * 1024**power:
            return f"{size / 1024**power:.3g} {unit}"
    return f"{size:.1e} bytes" if size < 1e300 else "over 1e300 bytes"


@cache
def _process_memory() -> int:
    """Return the least of the RAM, the control group's limit and the address-space limit."""
    if sys.platform == "win32":
        return 8 * 2**30  # the standard library cannot ask there
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in [*limits, *cgroup_limits(Path("/"))] if limit > 0)


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control group and of all above it, in cgroup v2 and v1."""
    groups = {"": "/", "memory": "/"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path(groups[controller].lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int((root / "sys/fs/cgroup" / controller / folder / file).read_text())
