"""What makes a lark parser quick to start and to run."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lark import Lark

from bndsl_grammar.cache import private_cache_folder


def load_parser(grammar: Path, **options: Any) -> Lark:
    """An LALR parser. Its tables are kept in the user's own cache folder."""
    folder = private_cache_folder("parsers")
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
