"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bndsl.render.blocks import Block
from bndsl.render.terminal import styled_text
from bndsl_compiler.ir.progress import listening

if TYPE_CHECKING:
    from rich.live import Live
    from rich.progress import Task


@contextmanager
def showing_progress(patience: float = 0.3, preview: Callable[[], Iterable[Block]] = list) -> Iterator[None]:
    """Show what the work in the block reports, once it has taken `patience` seconds.

    The blocks of `preview` stand above the bar, as far as the screen has room, and are cleared with it.
    """
    display: tuple[Live, Task] | None = None
    due = time.monotonic() + patience

    def listen(activity: str, fraction: float | None) -> None:
        nonlocal display
        if display is None and time.monotonic() < due:
            return
        live, task = display = display or _display(preview())
        task.description, task.total, task.completed = activity, None if fraction is None else 1, fraction or 0
        if not live.is_started:
            live.start(refresh=True)

    try:
        with listening(listen if sys.stderr.isatty() else None):
            yield
    finally:
        if display is not None:
            display[0].stop()


def _display(preview: Iterable[Block]) -> tuple[Live, Task]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    bar = Progress(SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn())
    bar.add_task("", total=None)
    text = styled_text(preview, max(shutil.get_terminal_size().lines - 3, 0))
    text.no_wrap = True
    shown = Group(text, "", bar) if text else bar
    return Live(shown, console=Console(stderr=True), transient=True, redirect_stdout=False), bar.tasks[0]
