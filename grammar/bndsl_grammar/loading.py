"""What makes a lark parser quick to start and to run."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lark import Lark


def load_parser(grammar: Path, **options: Any) -> Lark:
    """An LALR parser. Its tables are kept in the user's own cache folder."""
    folder = _private_cache_folder()
    cache = str(folder / f"{grammar.stem}.{sys.implementation.cache_tag}.parser") if folder else False
    return Lark(grammar.read_text(encoding="utf-8"), parser="lalr", cache=cache, **options)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A tree has no cycles, yet looking for them as it grows would take half of a parser's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _private_cache_folder() -> Path | None:
    """The tables are a pickle, which could run code: use only a folder in which nobody else can write."""
    try:
        home = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
        folder = (Path(home) if Path(home).is_absolute() else Path.home() / ".cache") / "bndsl" / "parsers"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022) else None
