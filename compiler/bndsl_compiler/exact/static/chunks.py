"""Runs work on many rows a chunk at a time, so that memory stays bounded and threads can share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import call
from typing import TypeVar

import numpy as np

from bndsl_compiler.exact.threads import even_shares, map_threads
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows

Result = TypeVar("Result")

_BUFFER = 256
_WORTH_A_THREAD = 2**14  # rows
_REUSED_BYTES = 31 * 2**20


@contextmanager
def short_buffers() -> Iterator[None]:
    """NumPy copies strided operands whose rows are shorter than its buffer, which slows a chunk by up to a fifth."""
    with np.errstate():  # which restores the size as well
        np.setbufsize(_BUFFER)
        yield


def reuse_memory() -> None:
    """Free a large block, after which glibc keeps twice as much for reuse. Page faults would else triple an E step."""
    np.empty(_REUSED_BYTES, dtype=np.uint8)


def chunk_jobs(work: Callable[[Rows], Result], rows: Rows, most: int) -> list[Callable[[], Result]]:
    """Return a job for each chunk of at most `most` rows."""
    shares = max(-(-rows.count // most), min(rows.count // _WORTH_A_THREAD, 4))
    chunks = min(rows.count, even_shares(shares))
    if rows.count < _BUFFER and chunks == 1:
        return [partial(work, rows)]
    reuse_memory()

    def on_chunk(number: int) -> Result:
        part = slice(rows.count * number // chunks, rows.count * (number + 1) // chunks)
        with short_buffers():
            return work(rows if chunks == 1 else rows.take(part))

    return [partial(on_chunk, number) for number in range(chunks)]


def map_chunks(
    work: Callable[[Rows], Result], rows: Rows, most: int, activity: str = "", size: float = math.inf
) -> Iterator[Result]:
    """Yield the results for chunks of at most `most` rows, in their order.

    Given the `size` of one chunk's work in bytes, several run at once; `work` must then change nothing that it shares.
    """
    jobs = chunk_jobs(work, rows, most)
    for done, result in enumerate(map_threads(call, jobs, size), 1):
        if activity and done < len(jobs):
            report_progress(activity, done / len(jobs))
        yield result
