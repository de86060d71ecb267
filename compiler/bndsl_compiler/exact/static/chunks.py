"""Work on many rows, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import Rows

Result = TypeVar("Result")


def map_chunks(work: Callable[[Rows], Result], rows: Rows, most: int, activity: str = "") -> Iterator[Result]:
    """The results for chunks of at `most` so many rows, in their order. `work` must change nothing that it shares."""
    chunks = -(-rows.count // most)
    for number in range(chunks):
        if activity and number:
            report_progress(activity, number / chunks)
        part = slice(rows.count * number // chunks, rows.count * (number + 1) // chunks)
        yield work(rows if chunks == 1 else rows.take(part))
