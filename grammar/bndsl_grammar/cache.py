"""Where bndsl keeps what it can work out again."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def private_cache_folder(name: str) -> Path | None:
    """Loading a pickle or compiled code runs it, so there is a folder only if nobody else can write in it."""
    try:
        home = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
        folder = (Path(home) if Path(home).is_absolute() else Path.home() / ".cache") / "bndsl" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022) else None
