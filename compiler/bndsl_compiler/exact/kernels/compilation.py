"""Runs a kernel as plain Python while the work is small, and compiled by numba once it is not.

Loading numba takes about half a second, and compiling a kernel that is not in the cache takes some seconds. The
command, which will soon end, interprets until that has taken about as long as loading would (the ski-rental rule). It
compiles only its busiest kernels, which later runs then load. Any other process is likely to go on, so it compiles
every kernel once it has done more than a little work. Both modes do the same arithmetic in the same order, so they give
the same bits.
"""

from __future__ import annotations

import os
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar, TypeVarTuple

import numpy as np

from bndsl_compiler.ir import limits
from bndsl_compiler.ir.progress import report_progress
from bndsl_grammar.cache import private_cache_folder

Arguments = TypeVarTuple("Arguments")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])
Mode = Literal["compiled", "interpreted"]

# Python interprets about ten million operations a second.
_LITTLE_WORK = 2.5e5
_WORTH_LOADING = 2e6
_WORTH_COMPILING = 2.5e6  # of one kernel

_unregistered: list[Callable[..., Any]] = []
_options: dict[Callable[..., Any], dict[str, Any]] = {}
_lock = threading.Lock()
_operations: Counter[Callable[..., Any]] = Counter()
_ready: dict[tuple[object, ...], Any] = {}
_forced: Mode | None = None


def kernel(function: Function) -> Function:
    """Mark a function that `run_kernel` or another kernel calls.

    It must keep to the Python that numba takes, and create no array. It must work on nested lists too.
    """
    _unregistered.append(function)
    _options[function] = {"error_model": "numpy", "_nrt": False, "forceinline": False}  # a callee would inherit these
    return function


def in_place_kernel(function: Function) -> Function:
    """Mark a kernel that is compiled into its callers, so that passing arrays to it costs nothing."""
    _options[kernel(function)]["forceinline"] = True
    return function


def run_kernel(operations: float, function: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Call a kernel. `operations` is about how many multiplications and other small steps the call will take.

    Every call of a kernel must pass the same types, in contiguous and writable arrays. Only a first argument that is a
    tuple may change its length, for each of which the kernel is compiled again.
    """
    key = function, len(arguments[0]) if isinstance(arguments[0], tuple) else None  # type: ignore[misc]
    if _forced == "interpreted" or not (key in _ready or _forced or _worth_compiling(function, operations)):
        return _interpret(function, arguments)
    if key not in _ready:
        with _lock:
            _ready[key] = _load_or_compile(function, arguments)
    return _ready[key](*arguments)


@contextmanager
def kernel_mode(mode: Mode) -> Iterator[None]:
    """Within the block every kernel, on every thread, runs in this mode. It is for tests and benchmarks."""
    global _forced
    usual, _forced = _forced, mode
    try:
        yield
    finally:
        _forced = usual


def _worth_compiling(function: Callable[..., Any], operations: float) -> bool:
    with _lock:
        _operations[function] += int(operations)
        total = _operations.total()
    if not limits.short_lived:
        return total >= _LITTLE_WORK
    return _operations[function] >= _WORTH_COMPILING or (total >= _WORTH_LOADING and _is_cached(function))


def _interpret(function: Callable[..., R], arguments: tuple[object, ...]) -> R:
    """Run a kernel on nested lists, which Python indexes five times as fast as arrays, and copy back what it wrote."""
    copies: list[tuple[np.ndarray, Any]] = []

    def copied(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            copies.append((value, value.tolist()))
            return copies[-1][1]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(copied, value))
        return value

    with np.errstate(all="ignore"):
        try:
            result = function(*copied(arguments))
        except ZeroDivisionError:  # NumPy's numbers give an infinity or NaN, as compiled code does
            return function(*arguments)
    for array, lists in [(array, lists) for array, lists in copies if lists != array.tolist()]:
        array[...] = lists
    return result


@cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    import numba
    from numba.extending import register_jitable

    import_module("bndsl_compiler.exact.kernels.simd")
    while _unregistered:
        callee = _unregistered.pop()
        register_jitable(**_options[callee])(callee)
    compiled = numba.njit(nogil=True, **_options[function])(function)
    if (folder := _cache_folder()) and os.access(folder, os.W_OK):  # numba would otherwise write beside the source
        # numba reads this setting only here, so the user's own functions keep theirs.
        settings: Any = numba.config
        usual, settings.CACHE_DIR = settings.CACHE_DIR, str(folder)
        with suppress(RuntimeError):  # the installation has no source files
            compiled.enable_caching()
        settings.CACHE_DIR = usual
    return compiled


def _load_or_compile(function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    import numba
    from numba.core import event

    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return lambda *arguments: _interpret(function, arguments)
    compiled = _dispatcher(function)

    class Progress(event.Listener):
        """Reports after every compiler pass, since a display may ignore what it hears in the first moments."""

        def on_start(self, event: object) -> None: ...

        def on_end(self, event: object) -> None:
            report_progress("compiling the inner loops, which are then cached")

    # The kernel is ready before it is saved, so a full disk costs only the cache.
    with event.install_listener("numba:run_pass", Progress()), suppress(OSError):
        compiled.compile(tuple(map(numba.typeof, arguments)))
    return compiled


@cache
def _is_cached(function: Callable[..., Any]) -> bool:
    folder = _cache_folder()
    return bool(folder and any(folder.glob(f"*/*.{function.__name__}-*.nbi")))


@cache
def _cache_folder() -> Path | None:
    """numba does not notice a change to a callee in another file, so the folder is named for all of the kernels."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return private_cache_folder(f"kernels-{sys.implementation.cache_tag}-{zlib.crc32(sources):08x}")
